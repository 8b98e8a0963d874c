"""Fits a model to a table: periods, the filter, then all that held-out folds decide."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._progress import progress_bar
from ._features import Channels, Column, Features, features, hats
from ._known import carried_forward, fit_known
from ._memory import Memory, Reading
from ._model import Filter, Model, State, Values, adjusted, feed, steps_of
from ._network import Network, fit_network
from ._pairs import Pairs, draw_pairs
from ._periods import Period, find_periods
from ._readout import BLOCKS, FOLDS, Heads, fit_readout, shares
from ._spread import fit_spread
from ._table import Table, last_not_after

_MANY_SERIES, _SHORT_SERIES = 200, 256  # from which, and up to how many rows, for a network


def fit(
    table: Table,
    count: int,
    horizon: float,
    calendar: Sequence[float],
    levels: tuple[float, ...],
    seed: int,
    progress: bool | None,
) -> tuple[Model, State]:
    """For `count` series. The `horizon` and the `calendar`'s periods are in ticks."""
    table = carried_forward(table).observed()
    step, size = float(np.median(table.gaps())), table.values.shape[1]
    spans = (table.times[table.lasts()] - table.times[table.firsts()]) / step
    span, are_few = float(np.quantile(spans[spans > 0], 0.9)), count < BLOCKS
    horizon = float(np.clip(horizon / step, min(1, span), span / 2 if are_few else span))
    periods = _periods(table, step, calendar)
    memory = Memory.design(periods, horizon, span)
    reader = Filter(step, memory, fit_known(memory, table, step))

    rows = adjusted(reader, table)
    values, starts = Values.of(rows), np.zeros(count)
    starts[rows.series[rows.firsts()]] = rows.times[rows.firsts()]
    # A long series is never forecast from its first steps, where the filter knows little.
    slowest = max([horizon, *(period.length for period in periods)])
    settling = min(span / 10, 2 * slowest) if are_few else 0.0
    pairs = draw_pairs(values, starts, size, horizon, settling, np.random.default_rng(seed))
    channels, state = _channels(table, values, pairs), State.empty(reader, None, count)
    seen = _filter(reader, state, table, pairs, channels, horizon, progress)

    leads = pairs.times - pairs.last_times
    weights = hats(leads, horizon)
    changes = (values.values[pairs.later] - seen.last) / seen.unit
    readout, heads = fit_readout(seen, weights, changes, pairs.targets, pairs.blocks, size)

    network, used = None, np.ones(len(leads), bool)
    is_short = np.median(np.bincount(table.series)) <= _SHORT_SERIES
    if size > 1 and count >= _MANY_SERIES and is_short:
        held = pairs.blocks < BLOCKS // FOLDS
        fold = pairs.take(held)
        candidate, own = _network(rows, count, horizon, fold, seed, progress)
        own = (own - seen.last[held, None]) / seen.unit[held, None]
        blocks = fold.series // BLOCKS % BLOCKS
        found = shares(heads[held], own, changes[held], fold.targets, blocks, size, True)
        if found.any():
            network, used = candidate._replace(shares=found), held
            heads[held] += found[fold.targets] * (own - heads[held])
            state = state._replace(network=_run(network, rows, count, np.zeros(0, int))[0])

    seen, errors = Features(*(part[used] for part in seen)), (changes - heads[:, 1])[used]
    independent = _independent(pairs.take(used), size, horizon)
    spread = fit_spread(
        seen, weights[used], errors, pairs.targets[used], levels, independent
    )
    reach = np.full(size, min(1.0, horizon))
    np.maximum.at(reach, pairs.targets, np.minimum(leads, pairs.times - pairs.origins + 1))
    is_positive = np.nanmin(table.values, axis=0) >= 0
    model = Model(reader, horizon, reach, is_positive, channels, readout, network, spread)
    return model, state


def _filter(
    reader: Filter,
    state: State,
    table: Table,
    pairs: Pairs,
    channels: Channels,
    horizon: float,
    progress: bool | None,
) -> Features:
    """Feeds the table to the state, and gives the features of each pair."""
    wanted, places = np.unique(pairs.earlier, return_inverse=True)
    total = int(np.sum(~np.isnan(table.values)))
    with progress_bar("Filtering", total, "value", progress) as bar:
        kept = feed(reader, None, state, table, np.maximum(wanted, 0), bar.update)
    kept.put(wanted < 0, Reading.empty(reader.memory, 1))

    def piece(rows: np.ndarray) -> Features:
        reading = kept.take(places[rows])._replace(time=pairs.last_times[rows])
        targets, times = pairs.targets[rows], pairs.times[rows]
        return features(reader.memory, channels, horizon, reading, targets, times)

    pieces = map(piece, np.array_split(np.arange(len(places)), len(places) // 8192 + 1))
    return Features(*map(np.concatenate, zip(*pieces, strict=True)))


def _independent(pairs: Pairs, size: int, horizon: float) -> Column:
    """How many errors each target has, if those within a third of a horizon are one."""
    moments = pairs.times // max(horizon / 3, 1)
    targets = np.unique([pairs.targets, pairs.series, moments], axis=1)[0].astype(int)
    return np.maximum(np.bincount(targets, minlength=size), 2.0)


def _periods(table: Table, step: float, calendar: Sequence[float]) -> list[Period]:
    """From the longest sequences, up to 32."""
    owners, times, values = Values.of(table)
    edges = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
    longest = [
        slice(*edges[k : k + 2]) for k in np.argsort(-np.diff(edges), kind="stable")[:32]
    ]
    closest = float(np.quantile(table.gaps(), 0.25)) / step
    return find_periods(
        [(times[k] / step, values[k]) for k in longest],
        [p / step for p in calendar],
        closest,
    )


def _channels(table: Table, values: Values, pairs: Pairs) -> Channels:
    size = table.values.shape[1]
    counts = np.bincount(values.owners)
    magnitudes = np.bincount(values.owners, np.abs(values.values)) / np.maximum(counts, 1)
    changes = (values.values[pairs.later] - values.values[pairs.earlier]) * (
        pairs.earlier >= 0
    )
    columns = []
    for target in range(size):
        own, moves = (
            values.values[values.owners % size == target],
            changes[pairs.targets == target],
        )
        low, high = np.quantile(
            magnitudes[target::size][counts[target::size] > 0], [0.1, 0.9]
        )
        magnitude = np.abs(own).mean() or 1.0
        scale = (
            np.sqrt(np.sum(moves**2) / max(2 * len(moves), 1))
            or own.std()
            or 1e-3 * magnitude
        )
        columns.append(
            (np.median(own), max(scale, 1e-12 * magnitude), magnitude, high <= 10 * low)
        )
    return Channels(*map(np.array, zip(*columns, strict=True)))


def _network(
    rows: Table, count: int, horizon: float, held: Pairs, seed: int, progress: bool | None
) -> tuple[Network, Heads]:
    """Trained without the first fold's series, and its forecasts of their pairs."""
    is_held = rows.series % BLOCKS < BLOCKS // FOLDS
    network, rows = fit_network(rows, horizon, is_held, seed, progress), rows.take(is_held)
    origins = last_not_after(rows.series, rows.times, held.series, held.origins)
    wanted, places = np.unique(origins, return_inverse=True)
    outlooks = _run(network, rows, count, wanted)[1][places, held.targets]
    return network, network(outlooks, held.targets, held.times - rows.times[origins])


def _run(
    network: Network, rows: Table, count: int, wanted: np.ndarray
) -> tuple[Any, np.ndarray]:
    """The state after whole series, and the `wanted` rows' outlooks."""
    state, dt = network.start(count), steps_of(rows, np.full(count, np.nan))
    return state, network.advance(state, rows, dt, wanted)
