import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._arguments import as_size, check_option
from . import _backtest
from ._clock import DAY, YEAR, Cadence, Clock, as_horizon
from ._dates import as_times
from ._fit import fit
from ._known import carried_forward
from ._model import Model, State
from ._table import (
    Columns,
    Table,
    as_frame,
    choose_columns,
    find_column,
    last_not_after,
    listed,
    read_rows,
    series_codes,
    without_empty_rows,
)

_LEAST_VALUES, _RECENT_ROWS = 10, 5000
_MOST_FORECASTS = 50_000_000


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


@dataclasses.dataclass(init=False, repr=False, eq=False)
class Forecaster:
    """Forecasts series from their own time stamps, with no resampling and nothing to tune.

    Tables are pandas or polars frames, in any row order. NaN is a value that was not
    observed, and rows that repeat a stamp are averaged. Printing a fitted model says what it
    read and found. [`ctmem.save`][] keeps all of it, with its last 5,000 rows.

    !!! example

        ```python
        hours = np.sort(np.random.default_rng(0).choice(500, 300, replace=False))
        times = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
        table = pd.DataFrame({"time": times, "load": np.sin(hours * np.pi / 12)})
        forecast = ctmem.forecast.Forecaster("48h").fit(table).predict()
        ```
    """

    horizon: float
    is_duration: bool
    quantiles: tuple[float, ...]
    seed: int
    fitted: Fitted | None

    def __init__(
        self, horizon: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9), seed: int = 0
    ):
        """**Arguments:**

        - `horizon`: how far ahead forecasts matter: text such as `"48h"`, `"14D"` or
            `"6 months"`, a Timedelta, or a number for numeric time.
        - `quantiles`: the levels to forecast, strictly between 0 and 1.
        - `seed`: for the sample of training pairs, and any network.
        """
        self.horizon, self.is_duration = as_horizon(horizon)
        levels = np.atleast_1d(quantiles)
        if (
            levels.dtype.kind != "f"
            or levels.ndim != 1
            or not (len(levels) and np.all((levels > 0) & (levels < 1)))
        ):
            raise ValueError(
                f"`quantiles` must be numbers strictly between 0 and 1, got {quantiles!r}."
            )
        self.quantiles = tuple(sorted({round(float(level), 7) for level in levels}))
        self.seed, self.fitted = as_size("seed", seed, 0), None

    def fit(
        self,
        data: Any,
        time: Any = None,
        targets: Any = None,
        series: Any = None,
        known: Any = (),
        *,
        progress: bool | None = False,
    ) -> "Forecaster":
        """Fits the model and reads the history. Returns the model.

        **Arguments:**

        - `data`: the table.
        - `time`: its column of dates or numbers, by default the only one of dates, or else
            `"time"`. An index of dates counts as a column.
        - `targets`: the columns to forecast, by default all other numeric ones.
        - `series`: the column that tells series apart, in a long table.
        - `known`: numeric columns whose future values will be known. Rows after a series'
            last target value may hold those already.
        - `progress`: whether to show bars. None shows them on a terminal.
        """
        check_option("progress", progress, (None, False, True))
        self.fitted = self._fit(*self._read(data, time, targets, series, known), progress)
        return self

    def update(self, rows: Any) -> "Forecaster":
        """Advances the stored state over new rows, with no refit. Returns the model.

        Each row must be later than its series' last value. New series may appear.
        """
        fitted = self._fitted()
        old, clock = fitted.history, fitted.clock
        if (frame := as_frame(rows)).empty:
            return self
        table, labels, _ = read_rows(frame, fitted.columns, clock, old.labels)
        ends = np.append(old.state.ends, np.full(len(labels) - len(old.labels), np.nan))
        self._check_later("A new row", table.series, table.times, ends, labels)
        table = _with_announced(table, old.ahead)
        state = fitted.model.extend(old.state, table, len(labels))
        self.fitted = fitted._replace(history=_history(labels, state, table, old.recent))
        return self

    def predict(
        self, history: Any = None, at: Any = None, known: Any = None
    ) -> pd.DataFrame:
        """Forecasts. The model does not change.

        **Arguments:**

        - `history`: a table to forecast from, in place of the stored state. It may hold
            series that the fit never saw.
        - `at`: times after the history, for every series; or a table with the time column
            and any series column. By default, typical steps over the horizon.
        - `known`: a table of the known inputs, with the time column and any series column.
            Each value holds until the next row, and the rows must span the forecast.

        **Returns:**

        A long table: any series column, `time`, `target`, `mean`, a column such as `q0.9`
        for each quantile, and `calibrated`, which is False at a longer lead than any that
        the fit saw.
        """
        fitted = self._fitted()
        source = fitted.history if history is None else self._history_of(history)
        series, times = self._queries(source, at)
        inputs = self._inputs(source, known, series, times)
        forecast = fitted.model.forecast(source.state, series, times, inputs)
        targets = fitted.columns.targets
        rows = np.repeat(np.arange(len(times)), len(targets))
        columns = {
            "time": fitted.clock.stamps(times)[rows],
            "target": pd.Index(targets)[np.tile(np.arange(len(targets)), len(times))],
            "mean": forecast.mean.ravel(),
            **{
                f"q{q:g}": forecast.quantiles[..., k].ravel()
                for k, q in enumerate(self.quantiles)
            },
            "calibrated": forecast.calibrated.ravel(),
        }
        if (name := fitted.columns.series) is not None:
            name = "series" if name in columns else name
            columns = {name: pd.Index(source.labels)[series[rows]], **columns}
        return pd.DataFrame(columns)

    def backtest(
        self, data: Any, origins: int = 20, *, progress: bool | None = False, **columns: Any
    ) -> pd.DataFrame:
        """Scores forecasts from rolling origins, beside two naive ones.

        A copy of the model is fitted to the rows up to the first origin, and then updated.
        The origins are spread evenly over the last 30% of the time, or from the end of this
        model's history if the data go a horizon beyond that. The model does not change.

        **Arguments:**

        - `data`, `progress`: as for `fit`.
        - `origins`: how many.
        - `columns`: `time`, `targets`, `series` and `known`, by default those of the fit.

        **Returns:**

        A row for each target: the `mae` of the median; `last_value_mae`;
        `seasonal_naive_mae`, for the best of the periods found; the mean `pinball` loss;
        the `coverage` of the widest interval; the `points` scored; and a `verdict` in words.
        """
        names = {"time": None, "targets": None, "series": None, "known": ()}
        names |= {} if self.fitted is None else self.fitted.columns._asdict()
        names, clock, table, labels, _ = self._read(data, **(names | columns))
        horizon, start = self.horizon * clock.second, None
        if self.fitted is not None:
            end = np.nanmax(self.fitted.history.state.ends, keepdims=True)
            start = clock.offsets(self.fitted.clock.stamps(end), str(names.time))[0]
        moments = _backtest.choose_origins(
            table, horizon, as_size("origins", origins), start, clock
        )
        early = table.take(table.times <= moments[0])
        # Series that start later must not even change the numbering of the folds.
        codes = np.unique(early.series)
        numbers = np.argsort(np.append(codes, np.setdiff1d(np.arange(len(labels)), codes)))
        table, early = (t._replace(series=numbers[t.series]) for t in (table, early))
        table = table.take(np.lexsort((table.times, table.series)))
        first = self._fit(names, clock, early, [None] * len(codes), 0, progress)
        scores = _backtest.score(
            first.model,
            first.history.state,
            table,
            moments,
            horizon,
            self.quantiles,
            progress,
        )
        scores.attrs["summary"] = first.summary
        return scores.set_axis(pd.Index(names.targets, name="target"))

    def plot(
        self, history: Any = None, at: Any = None, known: Any = None, *, ax: Any = None
    ) -> Any:
        """Draws the recent history, the median and the bands, and returns the figure.

        It has a panel for each target of each series, up to eight, or fills the axes `ax`.
        The other arguments are as for `predict`.
        """
        from ._plot import draw_forecast

        fitted = self._fitted()
        source = fitted.history if history is None else self._history_of(history)
        series, times = self._queries(source, at)
        forecast = fitted.model.forecast(
            source.state, series, times, self._inputs(source, known, series, times)
        )
        return draw_forecast(fitted, source, series, times, forecast, self.quantiles, ax)

    def plot_components(
        self, history: Any = None, *, target: Any = None, series: Any = None
    ) -> Any:
        """Draws the filter's level and trend over a history, and the last cycles of each
        period, and returns the figure.

        By default the history is the stored rows, and the target and the series are
        the first.
        """
        from ._plot import draw_components

        fitted = self._fitted()
        table, labels = fitted.history.recent, fitted.history.labels
        if history is not None:
            table, labels, _ = read_rows(
                as_frame(history), fitted.columns, fitted.clock, []
            )
        for name, wanted, options in (
            ("target", target, fitted.columns.targets),
            ("series", series, labels),
        ):
            if wanted is not None and wanted not in options:
                raise ValueError(
                    f"`{name}` must be one of {listed(options)}, got {wanted!r}."
                )
        code = table.series[0] if series is None else labels.index(series)
        column = 0 if target is None else fitted.columns.targets.index(target)
        return draw_components(
            fitted, table.take(table.series == code), column, labels[code]
        )

    @property
    def periods(self) -> list[Any]:
        """Those found, as Timedeltas, or as numbers for numeric time."""
        fitted = self._fitted()
        return [fitted.clock.length(ticks) for ticks in fitted.model.filter.periods]

    def __repr__(self) -> str:
        return "Forecaster, not fitted" if self.fitted is None else self.fitted.summary

    def _fitted(self) -> Fitted:
        if self.fitted is None:
            raise ValueError("The forecaster is not fitted. Call `fit` first.")
        return self.fitted

    def _read(
        self, data: Any, time: Any, targets: Any, series: Any, known: Any
    ) -> tuple[Columns, Clock, Table, list[Any], int]:
        frame = as_frame(data)
        columns = choose_columns(frame, time, targets, series, known)
        frame = without_empty_rows(frame, columns)
        if frame.empty:
            raise ValueError("The table has no rows.")
        name = find_column(frame, columns.time)
        times = as_times(frame[name])
        frame = frame.copy(deep=False)
        frame[name], clock = times, Clock.of(times, self.is_duration)
        return columns, clock, *read_rows(frame, columns, clock, [])

    def _fit(
        self,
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
        horizon = self.horizon * clock.second
        calendar = (
            [clock.second * length for length in (DAY, 7 * DAY, YEAR)] if clock.unit else []
        )
        model, state = fit(
            table, len(labels), horizon, calendar, self.quantiles, self.seed, progress
        )
        cadence = Cadence.of(clock, seen.times, model.filter.step)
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
            f"Gaps:     {clock.describe(gaps.min())} to {clock.describe(gaps.max())}, median {clock.describe(model.filter.step)}",
            f"Periods:  {periods}",
        ]
        if model.network is not None:
            lines.append(
                f"Network:  helps {model.network.shares.any(axis=1).sum()} targets"
            )
        return Fitted(
            columns, clock, cadence, model, _history(labels, state, table), "\n".join(lines)
        )

    def _history_of(self, data: Any) -> History:
        fitted = self._fitted()
        table, labels, _ = read_rows(as_frame(data), fitted.columns, fitted.clock, [])
        if np.isnan(table.values).all():
            raise ValueError("The history has no value of any target.")
        return _history(labels, fitted.model.read(table, len(labels)), table)

    def _queries(self, source: History, at: Any) -> tuple[np.ndarray, np.ndarray]:
        """The series and the time of each forecast."""
        columns, clock, cadence = self._fitted()[:3]
        ends = source.state.ends
        (series,) = np.nonzero(~np.isnan(ends))
        if hasattr(at, "columns"):
            frame = as_frame(at)
            at = frame[find_column(frame, columns.time)]
            if columns.series in frame:
                series, labels = series_codes(frame, columns.series, source.labels)
                ends = np.append(ends, np.full(len(labels) - len(ends), np.nan))
                if (unknown := np.isnan(ends[series])).any():
                    raise ValueError(
                        f"The series {labels[series[unknown][0]]!r} has no history."
                    )
                times = clock.offsets(at, "at")
                self._check_later("A time in `at`", series, times, ends, labels)
                return series, times
        if at is None:
            distinct, which = np.unique(ends[series], return_inverse=True)
            grids = [
                cadence.after(clock, end, self.horizon * clock.second) for end in distinct
            ]
            grids = [grids[k] for k in which]
        else:
            at = at.to_pandas() if hasattr(at, "to_pandas") else at
            at = at if pd.api.types.is_list_like(at) else [at]
            if len(at) == 0:
                raise ValueError("`at` holds no time.")
            grids = [clock.offsets(at, "at")] * len(series)
        if (total := sum(map(len, grids)) * len(columns.targets)) > _MOST_FORECASTS:
            raise ValueError(
                f"That is {total:,} forecasts, and the limit is {_MOST_FORECASTS:,}. Give fewer times."
            )
        series, times = np.repeat(series, list(map(len, grids))), np.concatenate(grids)
        self._check_later("A time in `at`", series, times, ends, source.labels)
        return series, times

    def _check_later(
        self,
        what: str,
        series: np.ndarray,
        times: np.ndarray,
        ends: np.ndarray,
        labels: list[Any],
    ) -> None:
        if (early := times <= ends[series]).any():
            code = series[early][0]
            time, end = self._fitted().clock.stamps(np.array([times[early][0], ends[code]]))
            whose = "" if labels[code] is None else f" of the series {labels[code]!r}"
            raise ValueError(
                f"{what}, {time}, is not after the end of the history{whose}, {end}."
            )

    def _inputs(
        self, source: History, known: Any, series: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """The known inputs at each query."""
        columns, clock = self._fitted()[:2]
        if not columns.known:
            if known is not None:
                raise ValueError("The model was fitted with no `known` columns.")
            return np.empty((len(times), 0))
        table, owners = source.ahead, series
        if known is not None:
            frame = as_frame(known)
            name = columns.series if columns.series in frame else None
            table = read_rows(
                frame, columns._replace(targets=(), series=name), clock, source.labels
            )[0]
            owners = series if name is not None else np.zeros_like(series)
        table = carried_forward(table)
        rows = last_not_after(table.series, table.times, owners, times)
        following = last_not_after(
            table.series[::-1] * -1, -table.times[::-1], -owners, -times
        )
        inputs = np.vstack([table.known, np.full(len(columns.known), np.nan)])[rows]
        # Before the first row given, the history's last inputs still hold.
        inputs = np.where(
            np.isnan(inputs) & (rows < 0)[:, None], source.state.known[series], inputs
        )
        if (lacking := np.isnan(inputs).any(axis=1) | (following < 0)).any():
            raise ValueError(
                f"The inputs {listed(columns.known)} are not known at "
                f"{clock.stamps(times[lacking])[0]}. Give rows that reach it, as `known` or "
                "after the last target value."
            )
        return inputs


def _history(
    labels: list[Any], state: State, table: Table, before: Table | None = None
) -> History:
    recent = table.observed() if before is None else before.join(table.observed())
    # An equal share for each of the first series, which are those that a plot shows.
    lasts = recent.lasts()[:8]
    ends = np.append(lasts, -1)[np.searchsorted(lasts, np.arange(len(recent.times)))]
    back = ends - np.arange(len(ends))
    recent = recent.take((back >= 0) & (back < _RECENT_ROWS // max(len(lasts), 1)))
    is_ahead = ~(table.times <= state.ends[table.series]) & bool(table.known.size)
    return History(labels, state, recent, table.take(is_ahead))


def _with_announced(table: Table, ahead: Table) -> Table:
    """New rows, with the inputs that were given earlier for their times and for others."""
    if len(ahead.times) == 0:
        return table
    both = ahead.join(table)
    (twins,) = np.nonzero((np.diff(both.series) == 0) & (np.diff(both.times) == 0))
    newer = both.known[twins + 1]
    both.known[twins + 1] = np.where(np.isnan(newer), both.known[twins], newer)
    return both.take(np.delete(np.arange(len(both.times)), twins))
