"""Markdown tables and plots of records."""

import collections
import pathlib
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .records import Record

Column = Callable[[Record], str]


def markdown(titles: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(titles) - labels)
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *rows))


def spread(values: Sequence[Any], style: str = ".3g", scale: float | int = 1) -> str:
    """The mean and the standard deviation over the seeds."""
    if None in values:
        return "not finite"
    if not values:
        return ""
    deviation = scale * statistics.stdev(map(float, values)) if len(values) > 1 else 0
    short = style if style.endswith("f") else ".1g"
    return f"{number(scale * np.mean(values), style)} ± {number(deviation, short)}"


def number(value: Any, style: str) -> str:
    """With no exponent for what is merely in the hundreds."""
    text = f"{value:{style}}"
    return f"{float(text):,.0f}" if "e+" in text and value < 1e6 else text


def figure(name: str, style: str = ".3g") -> Column:
    return lambda record: spread(record.values(name), style)


def percent(name: str) -> Column:
    return lambda record: spread(record.values(name), ".1f", 100)


def size(name: str) -> Column:
    return lambda record: f"{record.sizes[name]:,}"


SIZES = {"Parameters": size("parameters"), "FLOPs": size("flops")}


def by_table(records: Iterable[Record]) -> dict[str, list[Record]]:
    groups = collections.defaultdict(list)
    for record in records:
        groups[record.table].append(record)
    return dict(groups)


def tables(records: Iterable[Record], columns: dict[str, Column]) -> str:
    """A table for each task, without the columns that are empty in it."""

    def label(record: Record) -> str:
        diverged = sum("diverged" in run for run in record.runs)
        return record.row + f" ({diverged} of {len(record.runs)} runs diverged)" * (
            diverged > 0
        )

    columns = {"Rate": lambda record: f"{record.rate():g}", **columns}
    parts = []
    for title, group in by_table(records).items():
        cells = {name: [column(r) for r in group] for name, column in columns.items()}
        cells = {title: list(map(label, group))} | {
            n: c for n, c in cells.items() if any(c)
        }
        parts.append(markdown(list(cells), zip(*cells.values(), strict=True)))
    return "\n\n".join(parts)


def plot(
    path: pathlib.Path,
    groups: dict[str, list[Record]],
    line: Callable[[Record], tuple[Any, Any]],
    caption: str,
    **axes: Any,
) -> str:
    """Draws a panel for each group and a line for each record, and gives the image's link.

    `line(record)` is x, and a y for each seed, whose range is shaded.
    """
    if not groups:
        return ""
    across = min(len(groups), 3 if len(groups) > 4 else 2)
    down = -(-len(groups) // across)
    picture = Figure((4.4 * across, 3.2 * down), layout="constrained")
    for index, (title, group) in enumerate(groups.items()):
        panel = picture.add_subplot(down, across, index + 1, title=title, **axes)
        for record in group:
            x, ys = line(record)
            if len(ys := np.array(ys, float)):
                (drawn,) = panel.plot(x, np.median(ys, axis=0), label=record.row, lw=1.3)
                panel.fill_between(
                    x, ys.min(0), ys.max(0), color=drawn.get_color(), alpha=0.15
                )
        panel.legend(fontsize="x-small", frameon=False)
    picture.savefig(path, dpi=90)
    return f"![{caption}]({path.parent.name}/{path.name})"


def learning_curve(record: Record) -> tuple[Any, Any]:
    return next(iter(record.values("checks")), []), record.values("validation_curve")
