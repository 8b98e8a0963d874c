"""The series, the times and the known inputs of the forecasts that are asked for."""

from typing import Any

import numpy as np
import pandas as pd

from ._clock import Clock
from ._fitted import Fitted, History
from ._known import carried_forward
from ._table import (
    as_frame,
    find_column,
    has_column,
    last_not_after,
    listed,
    read_rows,
    series_codes,
)

_MOST_FORECASTS = 50_000_000


def queries(
    fitted: Fitted, horizon: float, source: History, at: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The series and the time of each forecast."""
    columns, clock, cadence = fitted[:3]
    ends = source.state.ends
    (series,) = np.nonzero(~np.isnan(ends))
    if hasattr(at, "columns"):
        frame = as_frame(at)
        at = frame[find_column(frame, columns.time)]
        if has_column(frame, columns.series):
            series, labels = series_codes(frame, columns.series, source.labels)
            ends = np.append(ends, np.full(len(labels) - len(ends), np.nan))
            if (unknown := np.isnan(ends[series])).any():
                raise ValueError(
                    f"The series {labels[series[unknown][0]]!r} has no history."
                )
            times = clock.offsets(at, "at")
            check_later(fitted.clock, "A time in `at`", series, times, ends, labels)
            return series, times
    if at is None:
        distinct, which = np.unique(ends[series], return_inverse=True)
        past = source.recent.times[-1000:]
        grids = [cadence.after(clock, end, horizon, past) for end in distinct]
        grids = [grids[k] for k in which]
    else:
        at = at.to_pandas() if hasattr(at, "to_pandas") else at
        at = at if pd.api.types.is_list_like(at) else [at]
        if len(at) == 0:
            raise ValueError("`at` holds no time.")
        grids = [clock.offsets(at, "at")] * len(series)
    if (total := sum(map(len, grids)) * len(columns.targets)) > _MOST_FORECASTS:
        raise ValueError(
            f"That is {total:,} forecasts, and the limit is {_MOST_FORECASTS:,}."
        )
    series, times = np.repeat(series, list(map(len, grids))), np.concatenate(grids)
    check_later(fitted.clock, "A time in `at`", series, times, ends, source.labels)
    return series, times


def check_later(
    clock: Clock,
    what: str,
    series: np.ndarray,
    times: np.ndarray,
    ends: np.ndarray,
    labels: list[Any],
) -> None:
    if (early := times <= ends[series]).any():
        code = series[early][0]
        time, end = clock.stamps(np.array([times[early][0], ends[code]]))
        whose = "" if labels[code] is None else f" of the series {labels[code]!r}"
        raise ValueError(
            f"{what}, {time}, is not after the end of the history{whose}, {end}."
        )


def inputs_at(
    fitted: Fitted, source: History, known: Any, series: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """The known inputs at each query."""
    columns, clock = fitted[:2]
    if not columns.known:
        if known is not None:
            raise ValueError("The model was fitted with no `known` columns.")
        return np.empty((len(times), 0))
    table, owners = source.ahead, series
    if known is not None:
        frame = as_frame(known)
        name = columns.series if has_column(frame, columns.series) else None
        table = read_rows(
            frame, columns._replace(targets=(), series=name), clock, source.labels
        )[0]
        owners = series if name is not None else np.zeros_like(series)
    table = carried_forward(table)
    rows = last_not_after(table.series, table.times, owners, times)
    following = last_not_after(table.series[::-1] * -1, -table.times[::-1], -owners, -times)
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
