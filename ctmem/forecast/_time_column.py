"""Finds the time in a file's table, where it may be spread over several columns."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ._cells import is_text
from ._dates import as_times, compact_format
from ._layout import is_time_name
from ._table import find_column, listed, plain

_PARTS = {
    "year": ("year", "yr", "yyyy"),
    "month": ("month", "mo", "mon", "mm", "quarter"),
    "day": ("day", "dy", "dd"),
    "hour": ("hour", "hr", "hh"),
    "minute": ("minute", "min"),
    "second": ("second", "sec"),
}
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_CLOCK = r"\d\d?(:\d\d(:\d\d(\.\d+)?)?|\.\d\d\.\d\d)( ?[AaPp][Mm])?"
_DATE = (
    r"\d{1,4}[-/. ]\d\d?[-/. ]\d{1,4}|\d{4}[- ]?[-QM]\d\d?$|\d{8}T|.*(?:"
    + "|".join(_MONTHS)
    + r")[a-z]*[-/., ]+\d"
)


def find_time(frame: pd.DataFrame, names: Sequence[Any]) -> list[Any]:
    """The column, or a date and a time of day, or a year, a month and so on."""
    given = [find_column(frame, name) for name in names]
    if len(given) > 1:
        return given
    clocks = [name for name, cells in frame.items() if _mostly(cells, f"{_CLOCK}$")]
    dates = [
        name for name, cells in frame.items() if cells.dtype.kind == "M" or _is_dates(cells)
    ]
    if all(name in clocks for name in dates):
        # 01.02.20 is a time of day only beside a date.
        clocks = [name for name in clocks if name not in dates[:1]]
    dates, parts = [name for name in dates if name not in clocks], []
    for unit, spellings in _PARTS.items():
        found = [name for name in frame if plain(name) in spellings]
        # `min` may be a minimum, and is wanted only where the hours repeat.
        if len(found) != 1 or (unit == "minute" and not frame[parts].duplicated().any()):
            break
        parts += found
    if len(parts) > 1 and (given[0] in parts if given else not dates):
        return parts + clocks[:1] * (len(parts) == 3)
    options = [name for name in given if name not in clocks] or dates
    options = options or [
        name for name in frame if is_time_name(name) and name not in clocks
    ]
    if len(options) > 1:
        options = [
            name
            for name in options
            if plain(name) in ("time", "date", "datetime", "timestamp", "day")
        ] or options
    if len(options) != 1:
        raise ValueError(
            f"Which column holds the dates or times? Name one of "
            f"{listed(options or frame.columns)} with --time."
        )
    hours = [name for name in frame if plain(name) in _PARTS["hour"]]
    cells = frame[options[0]]
    is_bare = (
        options[0] in dates
        and cells.duplicated().any()
        and not cells[:50].astype(str).str.contains(r"\d:\d").any()
    )
    return options + (clocks or hours)[:1] * bool(is_bare)


def read_time(parts: Sequence[Any], dayfirst: bool | None) -> pd.Series:
    """From the columns that `find_time` names."""
    *dates, last = parts
    if not dates:
        spelling = compact_format(last) if _is_dates(last) else None
        return (
            pd.to_datetime(last.astype(str), format=spelling)
            if spelling
            else as_times(last, dayfirst)
        )
    if _mostly(last, f"{_CLOCK}$") or (len(dates) == 1 and _is_dates(dates[0])):
        days = read_time(dates, dayfirst).dt.strftime("%Y-%m-%d ")
        clock = last.astype(str).str.replace(r"^(\d+)\.(\d\d)\.", r"\1:\2:", regex=True)
        if clock.str.fullmatch(r"\d{1,4}").all():
            is_hours = clock.str.len().max() <= 2
            clock = (
                clock + ":00"
                if is_hours
                else clock.str.zfill(4).str.replace(r"(..)(..)", r"\1:\2", regex=True)
            )
        return as_times((days + clock).rename(last.name))
    numbers: Any = {"day": 1}
    for cells in parts:
        unit = next((u for u, names in _PARTS.items() if plain(cells.name) in names), None)
        if unit is None:
            raise ValueError(
                f"A date in parts has columns named {listed(_PARTS)}, not {cells.name!r}."
            )
        named = (
            cells.astype(str)
            .str[:3]
            .str.lower()
            .map({m: k for k, m in enumerate(_MONTHS, 1)})
        )
        numbers[unit] = (
            named if named.notna().all() else pd.to_numeric(cells, errors="coerce")
        )
        if plain(cells.name) == "quarter":
            numbers[unit] = (
                3 * pd.to_numeric(cells.astype(str).str.lstrip("Qq"), errors="coerce") - 2
            )
    if not {"year", "month"} <= numbers.keys():
        raise ValueError("A date in parts needs a year and a month.")
    times = pd.to_datetime(pd.DataFrame(numbers), errors="coerce")
    if times.isna().any():
        row = int(times.isna().argmax())
        raise ValueError(
            f"In data row {row + 1}, {listed(cells.name for cells in parts)} are "
            f"{listed(str(cells.iloc[row]) for cells in parts)}, which is no date."
        )
    return times


def _is_dates(cells: pd.Series) -> bool:
    is_compact = is_time_name(cells.name) and compact_format(cells) is not None
    return is_compact or _mostly(
        cells[:50].astype(str) if cells.dtype == object else cells, _DATE
    )


def _mostly(cells: pd.Series, pattern: str) -> bool:
    sample = cells[:50].dropna()
    return is_text(sample) and 2 * sum(
        bool(re.match(pattern, c, re.IGNORECASE)) for c in sample
    ) > len(sample)
