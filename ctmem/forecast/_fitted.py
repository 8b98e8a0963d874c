"""What a fitted forecaster holds, and how a user's table becomes that."""

from typing import Any, NamedTuple

import numpy as np

from ._clock import DAY, YEAR, Cadence, Clock
from ._dates import as_times
from ._fit import fit
from ._model import Model, State
from ._table import (
    Columns,
    Table,
    as_frame,
    choose_columns,
    find_column,
    listed,
    read_rows,
    without_empty_rows,
)

_LEAST_VALUES, _RECENT_ROWS = 10, 5000

MOST_PANELS = 8  # the series that a plot shows, and so whose recent rows are kept


class History(NamedTuple):
    """What is kept of the rows so far."""

    labels: list[Any]  # of the series
    state: State
    recent: Table  # the last rows, for a plot
    ahead: Table  # rows of known inputs after a series' last value


class Fitted(NamedTuple):
    columns: Columns
    clock: Clock
    cadence: Cadence
    model: Model
    history: History
    summary: str


def read_data(
    is_duration: bool, data: Any, time: Any, targets: Any, series: Any, known: Any
) -> tuple[Columns, Clock, Table, list[Any], int]:
    frame = as_frame(data)
    columns = choose_columns(frame, time, targets, series, known)
    frame = without_empty_rows(frame, columns)
    name = find_column(frame, columns.time)
    times = as_times(frame[name])
    frame = frame.copy(deep=False)
    frame[name], clock = times, Clock.of(times, is_duration)
    return columns, clock, *read_rows(frame, columns, clock, [])


def fit_table(
    horizon: float,
    levels: tuple[float, ...],
    seed: int,
    columns: Columns,
    clock: Clock,
    table: Table,
    labels: list[Any],
    repeats: int,
    progress: bool | None,
) -> Fitted:
    counts = np.sum(~np.isnan(np.hstack([table.values, table.known])), axis=0)
    for name, count in zip((*columns.targets, *columns.known), counts, strict=True):
        if count < _LEAST_VALUES:
            raise ValueError(
                f"{name!r} has {count or 'no'} values at distinct times to fit on, and "
                f"needs at least {_LEAST_VALUES}."
            )
    seen = table.observed()
    if len(gaps := seen.gaps()) < _LEAST_VALUES - 1:
        raise ValueError(
            "Too few series have more than one time. Is `series` the right column?"
        )
    calendar = (
        [clock.second * length for length in (DAY, 7 * DAY, YEAR)] if clock.unit else []
    )
    model, state = fit(
        table, len(labels), horizon * clock.second, calendar, levels, seed, progress
    )
    cadence = Cadence.of(clock, seen.times, gaps)
    first, last = clock.stamps(np.array([seen.times.min(), seen.times.max()]))
    cells = np.isnan(table.values).sum()
    periods = ", ".join(map(clock.describe, model.filter.periods)) or "none"
    lines = [
        f"Rows:     {len(table.times) + repeats:,}"
        + f" in {len(labels):,} series" * (columns.series is not None)
        + f", of which {repeats:,} repeat a time and were averaged" * bool(repeats),
        f"Targets:  {listed(columns.targets)}"
        + f", with {cells:,} values missing" * bool(cells),
        f"Span:     {first} to {last}",
        f"Gaps:     {clock.describe(gaps.min())} to {clock.describe(gaps.max())}, "
        f"median {clock.describe(model.filter.step)}",
        f"Periods:  {periods}",
    ]
    if model.network is not None:
        lines.append(f"Network:  helps {model.network.shares.any(axis=1).sum()} targets")
    return Fitted(
        columns, clock, cadence, model, make_history(labels, state, table), "\n".join(lines)
    )


def history_of(fitted: Fitted, data: Any) -> History:
    table, labels, _ = read_rows(as_frame(data), fitted.columns, fitted.clock, [])
    if np.isnan(table.values).all():
        raise ValueError("The history has no value of any target.")
    return make_history(labels, fitted.model.read(table, len(labels)), table)


def make_history(
    labels: list[Any], state: State, table: Table, before: Table | None = None
) -> History:
    recent = table.observed() if before is None else before.join(table.observed())
    # An equal share for each of the first series, which are those that a plot shows.
    lasts = recent.lasts()[:MOST_PANELS]
    ends = np.append(lasts, -1)[np.searchsorted(lasts, np.arange(len(recent.times)))]
    back = ends - np.arange(len(ends))
    recent = recent.take((back >= 0) & (back < _RECENT_ROWS // max(len(lasts), 1)))
    is_ahead = ~(table.times <= state.ends[table.series]) & bool(table.known.size)
    return History(labels, state, recent, table.take(is_ahead))


def with_announced(table: Table, ahead: Table) -> Table:
    """New rows, with the inputs that were given earlier for their times and for others."""
    if len(ahead.times) == 0:
        return table
    both = ahead.join(table)
    (twins,) = np.nonzero((np.diff(both.series) == 0) & (np.diff(both.times) == 0))
    newer = both.known[twins + 1]
    both.known[twins + 1] = np.where(np.isnan(newer), both.known[twins], newer)
    return both.take(np.delete(np.arange(len(both.times)), twins))
