import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._arguments import as_size
from . import _backtest
from ._clock import as_horizon
from ._fitted import (
    Fitted,
    History,
    fit_table,
    history_of,
    make_history,
    read_data,
    with_announced,
)
from ._model import Forecast
from ._queries import check_later, inputs_at, queries
from ._table import (
    as_frame,
    listed,
    read_rows,
)


@dataclasses.dataclass(init=False, repr=False, eq=False)
class Forecaster:
    """Forecasts series from their own time stamps, with no resampling and nothing to tune.

    Tables are pandas or polars frames, in any row order. NaN is a value that was not
    observed, and rows that repeat a stamp are averaged. Printing a fitted model says what
    it read and found. [`ctmem.save`][] keeps all of it, with up to 5,000 recent rows.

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
        read = read_data(self.is_duration, data, time, targets, series, known)
        self.fitted = fit_table(
            self.horizon, self.quantiles, self.seed, *read, progress=progress
        )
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
        check_later(clock, "A new row", table.series, table.times, ends, labels)
        table = with_announced(table, old.ahead)
        state = fitted.model.extend(old.state, table, len(labels))
        self.fitted = fitted._replace(
            history=make_history(labels, state, table, old.recent)
        )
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
        source, series, times, forecast = self._forecast(history, at, known)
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
        the `coverage` of the widest interval; the `points` scored; and a `verdict`.
        """
        names = {"time": None, "targets": None, "series": None, "known": ()}
        names |= {} if self.fitted is None else self.fitted.columns._asdict()
        names, clock, table, labels, repeats = read_data(
            self.is_duration, data, **(names | columns)
        )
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
        first = fit_table(
            self.horizon,
            self.quantiles,
            self.seed,
            names,
            clock,
            early,
            [None] * len(codes),
            0,
            progress,
        )
        scores = _backtest.score(
            first.model,
            first.history.state,
            table,
            moments,
            horizon,
            self.quantiles,
            progress,
        )
        scores.attrs = {"summary": first.summary, "repeats": repeats}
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
        source, series, times, forecast = self._forecast(history, at, known)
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

    def _forecast(
        self, history: Any, at: Any, known: Any
    ) -> tuple[History, np.ndarray, np.ndarray, Forecast]:
        fitted = self._fitted()
        source = fitted.history if history is None else history_of(fitted, history)
        series, times = queries(fitted, self.horizon * fitted.clock.second, source, at)
        inputs = inputs_at(fitted, source, known, series, times)
        return (
            source,
            series,
            times,
            fitted.model.forecast(source.state, series, times, inputs),
        )
