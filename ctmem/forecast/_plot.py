"""The forecaster's pictures. Names from a table are drawn as text, never as mathematics."""

from typing import Any

import matplotlib.dates
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from ._clock import Clock
from ._fitted import MOST_PANELS
from ._known import carried_forward
from ._model import Forecast, State, feed
from ._table import Table

_CYCLES = 6


def draw_forecast(
    fitted: Any,
    history: Any,
    series: np.ndarray,
    times: np.ndarray,
    forecast: Forecast,
    levels: tuple[float, ...],
    ax: Any,
) -> Any:
    targets, clock = fitted.columns.targets, fitted.clock
    panels = [
        (code, k) for code in np.unique(series)[:MOST_PANELS] for k in range(len(targets))
    ]
    axes = _panels(min(len(panels), MOST_PANELS), 2.8) if ax is None else np.ravel(ax)
    for ax, (code, target) in zip(axes, panels, strict=False):
        rows = np.flatnonzero(series == code)
        rows = rows[np.argsort(times[rows])]
        end, past = history.state.ends[code], history.recent
        past = past.take((past.series == code) & ~np.isnan(past.values[:, target]))
        shown = max(np.sum(past.times >= end - 4 * (times[rows[-1]] - end)), 30)
        x, y = clock.stamps(past.times[-shown:]), past.values[-shown:, target]
        ax.plot(
            x,
            y,
            ".-",
            color="0.25",
            linewidth=0.5,
            markersize=3 if len(y) > 30 else 8,
            label="History",
        )
        x, marker = clock.stamps(times[rows]), "o" if len(rows) < 3 else None
        ax.plot(x, forecast.median[rows, target], color="C0", marker=marker, label="Median")
        for k in range(len(levels) // 2):
            low, high = forecast.quantiles[rows, target][:, [k, -1 - k]].T
            label = f"{100 * levels[k]:g}% to {100 * levels[-1 - k]:g}%"
            width = 6 if len(rows) == 1 else 0
            ax.fill_between(
                x, low, high, color="C0", alpha=0.22, linewidth=width, label=label
            )
        _label(ax, clock, targets[target], _title(fitted, history.labels[code]))
    axes[0].legend(loc="upper left", fontsize="small", ncols=3)
    axes[-1].set_xlabel(str(fitted.columns.time), parse_math=False)
    return axes[0].figure


def draw_components(fitted: Any, table: Table, target: int, label: Any) -> Any:
    model, clock = fitted.model.filter, fitted.clock
    values = np.where(np.arange(table.values.shape[1]) == target, table.values, np.nan)
    table = carried_forward(
        Table(0 * table.series, table.times, values, table.known)
    ).observed()
    if len(table.times) == 0:
        raise ValueError("No stored row has that series and target. Pass its `history`.")
    readings = feed(
        model, None, State.empty(model, None, 1), table, np.arange(len(table.times))
    )
    level, slope = model.memory.trend(readings.means)
    groups, lengths = (
        model.memory.by_group(readings.means, 0.0),
        model.memory.periods * model.step,
    )
    x, horizon = clock.stamps(table.times), fitted.model.horizon

    memory = model.memory
    is_lasting = (memory.frequencies == 0) & (memory.decays * horizon < 1)
    level = readings.first + level + groups[:, memory.groups[is_lasting]].sum(axis=1)
    axes = _panels(2 + len(model.periods), 1.9)
    axes[1].sharex(axes[0])
    axes[0].plot(
        x, table.values[:, target], ".", color="0.7", markersize=2, label="History"
    )
    axes[0].plot(x, level, label="Level")
    axes[0].legend(loc="upper left", fontsize="small", ncols=2)
    _label(axes[0], clock, fitted.columns.targets[target], _title(fitted, label))
    axes[1].plot(x, slope * horizon)
    # The first slopes are guesses from a few values, and would flatten all the rest.
    settled = slope[len(slope) // 10 :] * horizon
    if (room := 0.3 * np.ptp(settled)) > 0:
        axes[1].set_ylim(settled.min() - room, settled.max() + room)
    _label(axes[1], clock, f"Trend, per\n{clock.describe(horizon * model.step)}")
    for ax, period in zip(axes[2:], model.periods, strict=True):
        shown = table.times >= table.times[-1] - _CYCLES * period
        ax.plot(x[shown], groups[shown][:, lengths == period].sum(axis=1), linewidth=1)
        _label(ax, clock, f"Period of\n{clock.describe(period)}")
    axes[-1].set_xlabel(str(fitted.columns.time), parse_math=False)
    return axes[0].figure


def _panels(count: int, height: float) -> Any:
    size = (10, 1.2 + height * count)
    return pyplot.subplots(count, figsize=size, squeeze=False, layout="constrained")[1][
        :, 0
    ]


def _title(fitted: Any, label: Any) -> str:
    return "" if label is None else f"{fitted.columns.series} {label}"


def _label(ax: Axes, clock: Clock, name: Any, title: str = "") -> None:
    ax.set_ylabel(str(name), parse_math=False)
    ax.set_title(title, loc="left", fontsize="medium", parse_math=False)
    if clock.unit is not None:
        zone = clock.stamps(np.zeros(1))[0].tz
        locator = matplotlib.dates.AutoDateLocator(tz=zone)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(
            matplotlib.dates.ConciseDateFormatter(locator, tz=zone)
        )
    ax.margins(x=0.01, y=0.12)
