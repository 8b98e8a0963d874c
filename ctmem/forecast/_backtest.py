"""Scores rolling origins beside the last value and the seasonal naive forecast."""

import itertools

import numpy as np
import pandas as pd

from .._progress import progress_bar
from ._clock import Clock
from ._features import Column
from ._known import carried_forward
from ._model import Model, State, Values
from ._table import Table, last_not_after


def choose_origins(
    table: Table, horizon: float, count: int, start: float | None, clock: Clock
) -> Column:
    times = table.observed().times
    if len(times) == 0:
        raise ValueError("The targets have no values.")
    first, last = times.min(), times.max() - horizon
    if start is None or not first < start < last:
        # With few horizons in the data, the origins start earlier, though not before half.
        start = min(
            first + 0.7 * np.ptp(times), max(last - horizon, first + 0.5 * np.ptp(times))
        )
    assert start is not None
    if start > last:
        raise ValueError(
            f"A backtest needs data over two horizons, {clock.describe(2 * horizon)}, "
            f"and these span {clock.describe(float(np.ptp(times)))}."
        )
    return np.linspace(start, last, count)


def score(
    model: Model,
    state: State,
    table: Table,
    origins: Column,
    horizon: float,
    levels: tuple[float, ...],
    progress: bool | None,
) -> pd.DataFrame:
    """`state` is that at the first origin, and is used up."""
    table, size = carried_forward(table).observed(), table.values.shape[1]
    past, parts, quantiles = Values.of(table), [], np.array(levels)
    bar = progress_bar("Backtest", len(origins), "origin", progress)
    for before, origin in itertools.pairwise([origins[0], *origins]):
        new = table.take((table.times > before) & (table.times <= origin))
        state = model.extend(state, new, int(table.series.max()) + 1)
        bar.update()
        is_due = (table.times > origin) & (table.times <= origin + horizon)
        future = table.take(is_due & ~np.isnan(state.ends[table.series]))
        if len(future.times) == 0:
            continue
        forecast = model.forecast(state, future.series, future.times, future.known)
        rows, targets = np.nonzero(~np.isnan(future.values))
        truth, owners = future.values[rows, targets], future.series[rows] * size + targets
        last = last_not_after(past.owners, past.times, owners, np.full(len(rows), origin))
        errors = truth[:, None] - forecast.quantiles[rows, targets]
        part = {
            "target": targets,
            "mae": np.abs(truth - forecast.median[rows, targets]),
            "last_value_mae": np.abs(truth - past.values[last]),
            "pinball": np.maximum(quantiles * errors, (quantiles - 1) * errors).mean(
                axis=1
            ),
            "coverage": (errors[:, 0] >= 0) & (errors[:, -1] <= 0)
            if len(levels) > 1
            else np.nan,
        }
        for period in model.filter.periods:
            twins = _nearest(past, owners, future.times[rows], last, origin, period)
            part[f"period {period}"] = np.abs(truth - past.values[twins])
        # All methods are scored on the same points, those that have a last value.
        parts.append(pd.DataFrame(part)[last >= 0])
    bar.close()
    if not parts:
        raise ValueError(
            "No value falls within the horizon of any origin. Is it too short?"
        )

    groups = pd.concat(parts).groupby("target")
    means = pd.DataFrame(groups.mean()).reindex(range(size))
    scores = means.reindex(
        columns=["mae", "last_value_mae", "seasonal_naive_mae", "pinball", "coverage"]
    )
    scores["seasonal_naive_mae"] = means.filter(like="period").min(axis=1)
    scores["points"] = groups.size().reindex(range(size), fill_value=0)
    scores["verdict"] = [_verdict(*row) for row in scores.iloc[:, :3].to_numpy(float)]
    return scores


def _nearest(
    past: Values,
    owners: np.ndarray,
    times: Column,
    last: np.ndarray,
    origin: float,
    period: float,
) -> np.ndarray:
    """The value nearest to the last time of the same phase before the origin."""
    wanted = times - period * np.ceil((times - origin) / period - 1e-9)
    before = last_not_after(past.owners, past.times, owners, wanted)
    before = np.where(before < 0, last, before)
    after = np.minimum(before + 1, last)
    return np.where(
        np.abs(past.times[after] - wanted) < np.abs(past.times[before] - wanted),
        after,
        before,
    )


def _verdict(ours: float, last_value: float, seasonal: float) -> str:
    if np.isnan(ours):
        return "has no value to score"
    name, best = (
        ("seasonal naive", seasonal)
        if seasonal < last_value
        else ("last value", last_value)
    )
    if abs(ours - best) <= 0.005 * best:
        return f"ties with {name}"
    if ours < best:
        return f"beats {name} by {1 - ours / best:.0%}"
    return f"LOSES to {name}" + (f" by {ours / best - 1:.0%}" if best else "")
