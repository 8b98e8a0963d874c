"""Fits a model to a table: periods, the filter, then all that held-out folds decide."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from tqdm.auto import tqdm

from ._features import Channels, Column, Features, features, hats
from ._known import carried_forward, fit_known
from ._memory import Memory, Reading
from ._model import Filter, Model, State, Values, adjusted, feed, steps_of
from ._network import Network, fit_network
from ._periods import Period, find_periods
from ._readout import BLOCKS, FOLDS, Heads, fit_readout, shares
from ._spread import fit_spread
from ._table import Table, last_not_after

_Index = Int[np.ndarray, " _"]
_MANY_SERIES, _SHORT_SERIES = 200, 256  # from which, and up to how many rows, for a network


class _Pairs(NamedTuple):
    """A value to forecast and the last before an origin, sorted by target and block."""

    later: _Index
    earlier: _Index  # or -1
    origins: Column
    targets: _Index
    series: _Index
    blocks: _Index

    def take(self, rows: np.ndarray) -> "_Pairs":
        return _Pairs(*(array[rows] for array in self))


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
    span = float(np.quantile(spans[spans > 0], 0.9))
    horizon = float(
        np.clip(horizon / step, min(1, span), span * (0.5 if count < BLOCKS else 1))
    )
    periods = _periods(table, step, calendar)
    memory = Memory.design(periods, horizon, span)
    model = Filter(step, memory, fit_known(memory, table, step))

    rows = adjusted(model, table)
    values, starts = Values.of(rows), np.zeros(count)
    starts[rows.series[rows.firsts()]] = rows.times[rows.firsts()]
    # A long series is never forecast from its first steps, where the filter knows little.
    settling = min(span / 10, 2 * max([horizon, *(p.length for p in periods)])) * (
        count < BLOCKS
    )
    pairs = _draw_pairs(
        values, starts, size, horizon, settling, np.random.default_rng(seed)
    )
    channels = _channels(table, values, pairs)
    state, (wanted, places) = (
        State.empty(model, None, count),
        np.unique(pairs.earlier, return_inverse=True),
    )
    hidden = None if progress is None else not progress
    with tqdm(
        total=len(values.values),
        desc="Filtering",
        unit="value",
        unit_scale=True,
        disable=hidden,
    ) as bar:
        kept = feed(model, None, state, table, np.maximum(wanted, 0), bar.update)
    kept.put(wanted < 0, Reading.empty(memory, 1))

    times, truth = values.times[pairs.later], values.values[pairs.later]
    last_times = np.where(
        pairs.earlier < 0, starts[pairs.series], values.times[pairs.earlier]
    )
    pieces = [
        features(
            memory,
            channels,
            horizon,
            kept.take(places[k])._replace(time=last_times[k]),
            pairs.targets[k],
            times[k],
        )
        for k in np.array_split(np.arange(len(times)), len(times) // 8192 + 1)
    ]
    seen, leads = (
        Features(*map(np.concatenate, zip(*pieces, strict=True))),
        times - last_times,
    )
    changes, weights = (truth - seen.last) / seen.unit, hats(leads, horizon)
    readout, heads = fit_readout(seen, weights, changes, pairs.targets, pairs.blocks, size)

    network, used = None, np.ones(len(times), bool)
    lengths = np.bincount(table.series)
    if size > 1 and count >= _MANY_SERIES and np.median(lengths) <= _SHORT_SERIES:
        held = pairs.blocks < BLOCKS // FOLDS
        network, own = _network(
            rows, count, horizon, pairs.take(held), times[held], seed, progress
        )
        own = (own - seen.last[held, None]) / seen.unit[held, None]
        found = shares(
            heads[held],
            own,
            changes[held],
            pairs.targets[held],
            pairs.series[held] // BLOCKS % BLOCKS,
            size,
            pooled=True,
        )
        network = network._replace(shares=found) if found.any() else None
        if network is not None:
            heads[held] += found[pairs.targets[held]] * (own - heads[held])
            used, state = held, state._replace(network=network.start(count))
            network.advance(
                state.network,
                rows,
                steps_of(rows, np.full(count, np.nan)),
                np.zeros(0, int),
            )

    # Errors within a third of a horizon are about one error.
    cells = np.unique(
        [values.owners[pairs.later][used], times[used] // max(horizon / 3, 1)], axis=1
    )
    independent = np.maximum(np.bincount(cells[0].astype(int) % size, minlength=size), 2.0)
    calibration = (
        Features(*(part[used] for part in seen)),
        weights[used],
        (changes - heads[:, 1])[used],
    )
    spread = fit_spread(*calibration, pairs.targets[used], levels, independent)
    reach = np.full(size, min(1.0, horizon))
    np.maximum.at(reach, pairs.targets, np.minimum(leads, times - pairs.origins + 1))
    is_positive = np.nanmin(table.values, axis=0) >= 0
    return Model(
        model, horizon, reach, is_positive, channels, readout, network, spread
    ), state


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


def _draw_pairs(
    values: Values,
    starts: Column,
    size: int,
    horizon: float,
    settling: float,
    rng: np.random.Generator,
) -> _Pairs:
    series, targets = np.divmod(values.owners, size)
    quota = int(np.clip(20_000 * size, 60_000, 300_000)) // size
    later = []
    for target in range(size):
        (usable,) = np.nonzero(
            (targets == target) & (values.times > starts[series] + settling)
        )
        later.append(np.resize(rng.permutation(usable), min(quota, 30 * len(usable))))
    later = np.concatenate(later)
    times, series, targets = values.times[later], series[later], targets[later]
    # Some leads are even in their logarithm, or a long horizon would have few short ones.
    share = 1 - rng.random(len(later))
    leads = np.where(
        rng.random(len(later)) < 0.25, np.expm1(share * np.log1p(horizon)), share * horizon
    )
    origins = np.maximum(
        np.minimum(times - leads, np.nextafter(times, -np.inf)), starts[series] + settling
    )
    earlier = last_not_after(values.owners, values.times, values.owners[later], origins)
    if len(starts) >= BLOCKS:
        blocks = series % BLOCKS
    else:
        blocks = np.empty(len(later), int)
        for target in np.unique(targets):
            own = times[targets == target]
            blocks[targets == target] = (
                np.searchsorted(np.sort(own), own) * BLOCKS // len(own)
            )
    return _Pairs(later, earlier, origins, targets, series, blocks).take(
        np.lexsort((blocks, targets))
    )


def _channels(table: Table, values: Values, pairs: _Pairs) -> Channels:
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
    rows: Table,
    count: int,
    horizon: float,
    held: _Pairs,
    times: Column,
    seed: int,
    progress: bool | None,
) -> tuple[Network, Heads]:
    """Trained without the first fold's series, and its forecasts of their pairs."""
    is_held = rows.series % BLOCKS < BLOCKS // FOLDS
    network, rows = fit_network(rows, horizon, is_held, seed, progress), rows.take(is_held)
    origins = last_not_after(rows.series, rows.times, held.series, held.origins)
    wanted, places = np.unique(origins, return_inverse=True)
    outlooks = network.advance(
        network.start(count), rows, steps_of(rows, np.full(count, np.nan)), wanted
    )
    return network, network(
        outlooks[places, held.targets], held.targets, times - rows.times[origins]
    )
