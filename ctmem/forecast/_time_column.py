"""Finds the time in a file's table, where it may be spread over several columns."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ._cells import is_text
from ._dates import as_times
from ._layout import is_time_name
from ._table import find_column, listed, plain

_PARTS = {
    "year": ("year", "yr", "yyyy"),
    "month": ("month", "mo", "mon", "mm"),
    "day": ("day", "dy", "dd"),
    "hour": ("hour", "hr", "hh"),
    "minute": ("minute", "min"),
    "second": ("second", "sec"),
}
_MONTHS = (
    "jan",
    "feb",
    "mar",
    "apr",
    "may",
    "jun",
    "jul",
    "aug",
    "sep",
    "oct",
    "nov",
    "dec",
)
_CLOCK = r"\d\d?(:\d\d(:\d\d(\.\d+)?)?|\.\d\d\.\d\d)( ?[AaPp][Mm])?"
_DATE = (
    r"\d{1,4}[-/. ]\d\d?[-/. ]\d{1,4}|\d{4}-?[-Q]\d\d?$|\d{8}T|.*(?:"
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
    dates = [name for name in dates if name not in clocks]
    parts = []
    for spellings in _PARTS.values():
        if len(found := [name for name in frame if plain(name) in spellings]) != 1:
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
        is_digits = _is_dates(last) and _mostly(last.astype(str), r"\d+$")
        return as_times(
            last.astype(str).str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True)
            if is_digits
            else last,
            dayfirst,
        )
    if _mostly(last, f"{_CLOCK}$") or (len(dates) == 1 and _is_dates(dates[0])):
        days = read_time(dates, dayfirst).dt.strftime("%Y-%m-%d ")
        clock = last.astype(str).str.replace(r"^(\d+)\.(\d\d)\.", r"\1:\2:", regex=True)
        return as_times(
            (days + clock.where(clock.str.contains(":"), clock + ":00")).rename(last.name)
        )
    numbers: Any = {"day": 1}
    for unit, cells in zip(_PARTS, parts, strict=False):
        named = (
            cells.astype(str)
            .str[:3]
            .str.lower()
            .map({m: k for k, m in enumerate(_MONTHS, 1)})
        )
        numbers[unit] = (
            named if named.notna().all() else pd.to_numeric(cells, errors="coerce")
        )
    times = pd.to_datetime(pd.DataFrame(numbers), errors="coerce")
    if times.isna().any():
        row = int(times.isna().argmax())
        raise ValueError(
            f"In data row {row + 1}, {listed(cells.name for cells in parts)} are "
            f"{listed(str(cells.iloc[row]) for cells in parts)}, which is no date."
        )
    return times


def _is_dates(cells: pd.Series) -> bool:
    digits = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$"
    is_compact = is_time_name(cells.name) and _mostly(cells[:50].astype(str), digits)
    return is_compact or _mostly(
        cells[:50].astype(str) if cells.dtype == object else cells, _DATE
    )


def _mostly(cells: pd.Series, pattern: str) -> bool:
    sample = cells[:50].dropna()
    return is_text(sample) and 2 * sum(
        bool(re.match(pattern, c, re.IGNORECASE)) for c in sample
    ) > len(sample)
