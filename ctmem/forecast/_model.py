"""A fitted model, the state that it keeps of each series, and forecasts from the two.

Tables come with their times in ticks, and everything inside is in typical steps.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from ._features import Channels, Column, Matrix, features, hats
from ._known import Known, carried_forward
from ._memory import Memory, Reading, Tick, advance
from ._network import Network
from ._readout import Readout
from ._spread import Spread
from ._table import Table

_Index = Int[np.ndarray, " _"]
_MOST_BYTES = 8 * 2**30
_ROWS_AT_ONCE = 2**15


class Filter(NamedTuple):
    """The part of a model that reads a history."""

    step: float  # in ticks
    memory: Memory
    known: Known

    @property
    def periods(self) -> list[float]:
        """In ticks."""
        return [
            self.step * length
            for length in np.unique(self.memory.periods).tolist()
            if length
        ]


class State(NamedTuple):
    """Target t of series s is sequence s × targets + t."""

    readings: Reading
    covariances: Float[np.ndarray, "sequences states states"]
    lowest: Float[np.ndarray, "series targets"]
    ends: Float[np.ndarray, " series"]  # in ticks, and NaN for a series with no value yet
    known: Float[np.ndarray, "series known"]  # the last inputs
    network: Any

    @classmethod
    def empty(cls, model: Filter, network: Network | None, count: int) -> "State":
        size, targets = model.memory.size, model.known.weights.shape[1]
        if (needed := 8 * count * targets * size**2) > _MOST_BYTES:
            raise ValueError(
                f"{count:,} series of {targets} targets need {needed / 2**30:.0f} GB of "
                f"state, and the limit is {_MOST_BYTES / 2**30:.0f}. Take them in groups."
            )
        return cls(
            Reading.empty(model.memory, count * targets),
            np.zeros((count * targets, size, size)),
            np.full((count, targets), np.nan),
            np.full(count, np.nan),
            np.full((count, len(model.known.medians)), np.nan),
            None if network is None else network.start(count),
        )

    def joined(self, other: "State") -> "State":
        return jax.tree.map(lambda *parts: np.concatenate(parts), self, other)


class Values(NamedTuple):
    """A table's values, less the effect of known inputs, by sequence and then time."""

    owners: _Index
    times: Column
    values: Column

    @classmethod
    def of(cls, table: Table) -> "Values":
        rows, targets = np.nonzero(~np.isnan(table.values))
        owners = table.series[rows] * table.values.shape[1] + targets
        order = np.argsort(owners, kind="stable")
        rows, targets = rows[order], targets[order]
        return cls(owners[order], table.times[rows], table.values[rows, targets])


def adjusted(model: Filter, table: Table) -> Table:
    """In steps, and less the effect of its known inputs."""
    values = table.values - model.known(table.known) if table.known.size else table.values
    return Table(table.series, table.times / model.step, values, table.known)


def feed(
    model: Filter,
    network: Network | None,
    state: State,
    table: Table,
    wanted: _Index | None = None,
    tick: Tick | None = None,
) -> Reading:
    """Advances the state over later rows, in place. Gives the readings after the `wanted`
    ones among their `Values`.
    """
    table = carried_forward(table, state.known).observed()
    nothing, rows = np.zeros(0, int), adjusted(model, table)
    firsts, lasts, count = table.firsts(), table.lasts(), table.values.shape[1]
    series = table.series[firsts]
    is_new = np.isnan(state.ends[series])
    state.readings.time.reshape(-1, count)[series[is_new]] = rows.times[
        firsts[is_new], None
    ]
    if network is not None and len(series):
        network.advance(
            state.network, rows, steps_of(rows, state.ends / model.step), nothing
        )
    wanted = nothing if wanted is None else wanted
    kept = advance(
        model.memory, state.readings, state.covariances, *Values.of(rows), wanted, tick
    )
    state.lowest[series] = np.fmin(
        state.lowest[series], np.fmin.reduceat(table.values, firsts)
    )
    state.ends[series], state.known[series] = table.times[lasts], table.known[lasts]
    return kept


def steps_of(table: Table, ends: Column) -> Column:
    """The time since the row before, or since the series' end so far if it has one."""
    dt, firsts = np.diff(table.times, prepend=0), table.firsts()
    dt[firsts] = np.nan_to_num(table.times[firsts] - ends[table.series[firsts]])
    return dt


class Forecast(NamedTuple):
    mean: Float[np.ndarray, "rows targets"]
    median: Float[np.ndarray, "rows targets"]
    quantiles: Float[np.ndarray, "rows targets quantiles"]
    calibrated: Bool[np.ndarray, "rows targets"]


class Model(NamedTuple):
    filter: Filter
    horizon: float  # that the features are made for
    reach: Float[np.ndarray, " targets"]  # the longest lead in training
    is_positive: Bool[np.ndarray, " targets"]  # never negative in training
    channels: Channels
    readout: Readout
    network: Network | None
    spread: Spread

    def read(self, table: Table, count: int) -> State:
        """The state of `count` series after a history."""
        return self.extend(State.empty(self.filter, self.network, count), table, count)

    def extend(self, state: State, table: Table, count: int) -> State:
        """The state after later rows. It may be the one given, changed."""
        if count > len(state.ends):
            state = state.joined(
                State.empty(self.filter, self.network, count - len(state.ends))
            )
        feed(self.filter, self.network, state, table)
        return state

    def forecast(
        self, state: State, series: _Index, times: Column, known: Matrix
    ) -> Forecast:
        size = max(_ROWS_AT_ONCE // len(self.reach), 1)
        pieces = [
            self._forecast(
                state, *(array[start : start + size] for array in (series, times, known))
            )
            for start in range(0, len(series), size)
        ]
        return Forecast(*map(np.concatenate, zip(*pieces, strict=True)))

    def _forecast(
        self, state: State, series: _Index, ticks: Column, known: Matrix
    ) -> Forecast:
        count, step = len(self.reach), self.filter.step
        owners = (series[:, None] * count + np.arange(count)).ravel()
        targets, times = owners % count, np.repeat(ticks / step, count)
        reading = state.readings.take(owners)
        memory, leads = self.filter.memory, times - reading.time
        seen_at = functools.partial(
            features, memory, self.channels, self.horizon, reading, targets
        )
        seen = seen_at(times)
        weights = hats(leads, self.horizon)
        heads = seen.last[:, None] + seen.unit[:, None] * self.readout(
            seen, weights, targets
        )
        if self.network is not None:
            outlooks = state.network[1][owners // count, targets]
            own = self.network(
                outlooks, targets, times - np.repeat(state.ends[series] / step, count)
            )
            heads += self.network.shares[targets] * (own - heads)
        heads += self.filter.known(known).reshape(-1, 1)

        # Past the longest lead in training, the intervals there widen as a random walk's,
        # and by as much again as the trend has moved the forecast since.
        reach = self.reach[targets]
        beyond, excess = leads > reach * (1 + 1e-9), np.maximum(leads - reach, 0)
        drift = (
            seen.drift
            * excess
            / leads
            * (self.readout.trend * self.readout.trust[:, 1])[targets]
        )
        if beyond.any():
            seen = seen_at(np.minimum(times, reading.time + reach))
        growth = np.sqrt(1 + excess / reach + (drift / seen.typical) ** 2)
        # They also widen at a moment that is unlike any in training.
        growth *= np.maximum(
            self.readout.novelty(seen, targets) / np.maximum(seen.typical, 1), 1
        )
        lowest = state.lowest[series].ravel()
        is_positive = np.where(np.isnan(lowest), self.is_positive[targets], lowest >= 0)
        floor = np.where(is_positive, 0, -np.inf)[:, None]
        heads = np.where(beyond[:, None], np.maximum(heads, floor), heads)
        widths = self.spread(seen, weights, targets) * (seen.unit * growth)[:, None]
        results = np.maximum(np.hstack([heads, heads[:, 1:] + widths]), floor)
        results = results.reshape(len(series), count, -1)
        return Forecast(
            results[..., 0],
            results[..., 1],
            results[..., 2:],
            ~beyond.reshape(-1, count),
        )
