"""A column of times as dates or numbers. pandas parses; this only settles the format."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

_OFFSET = r"\d:\d\d(?:\.\d+)? ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_THREE_NUMBERS = r"(\d\d?)[-/. ](\d\d?)[-/. ](\d\d(?:\d\d)?)(?!\d)"


def as_times(column: pd.Series, dayfirst: bool | None = None) -> pd.Series:
    """Dates, 64-bit integers or floats, with none missing."""
    name, kind = column.name, column.dtype.kind
    if column.isna().any():
        row = int(np.argmax(column.isna().to_numpy()))
        raise ValueError(f"{name!r} has no time in data row {row + 1}.")
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if kind in "iuf":
        numbers = column.astype(float if kind == "f" else np.int64)
        if np.isinf(numbers).any():
            raise ValueError(f"{name!r} holds an infinite time.")
        return numbers
    if kind == "M":
        return pd.to_datetime(column) if isinstance(column.dtype, pd.ArrowDtype) else column
    if kind != "O" and not pd.api.types.is_string_dtype(column):
        remedy = " Use `.dt.total_seconds()`." * (kind == "m")
        raise ValueError(
            f"{name!r} must hold dates or numbers, got {column.dtype}.{remedy}"
        )
    text = column.astype(str).str.strip()
    numbers: Any = pd.to_numeric(text[:1], errors="coerce")
    if (
        numbers.notna().all()
        and (numbers := pd.to_numeric(text, errors="coerce")).notna().all()
    ):
        return as_times(numbers)
    # A parser would take the sign of UTC+1 in the POSIX way, as an hour behind.
    text = text.str.replace(r" ?(?:UTC|GMT)([+-])(\d)(?!\d)", r"\g<1>0\2", regex=True)
    text = text.str.replace(r" ?(?:UTC|GMT)([+-])", r"\1", regex=True)
    text = text.str.replace(r"^(\d{4}) ?M(\d\d)$", r"\1-\2", regex=True)
    return _parse(text.str.replace(r"^(\d{4}) Q", r"\1Q", regex=True), dayfirst)


def compact_format(times: pd.Series) -> str | None:
    """The format in which numbers like 20240131 or 202401311530 are all dates, if any."""
    text = times[:1].astype(str).str.cat()
    if not re.fullmatch(r"(19|20)\d\d(\d\d){1,5}", text):
        return None
    spelling, digits = "%Y%m%d%H%M%S"[: len(text) - 2], times.astype(str)
    dates = pd.to_datetime(digits, format=spelling, errors="coerce")
    return (
        spelling if dates.notna().all() and (digits.str.len() == len(text)).all() else None
    )


def _parse(text: pd.Series, dayfirst: bool | None) -> pd.Series:
    first = str(text.iloc[0])
    if (is_late := text.str.contains(r"[ T]24:00(?::00)?$")).any():
        early = _parse(
            text.where(~is_late, text.str.replace(r"([ T])24:", r"\g<1>00:", regex=True)),
            dayfirst,
        )
        return early + pd.to_timedelta(is_late.astype(int), unit="D")
    is_zoned = bool(re.search(_OFFSET, first))
    if (differs := text.str.contains(_OFFSET) != is_zoned).any():
        raise ValueError(
            f"{text.name!r} mixes times with and without a zone: {first!r} and "
            f"{text[differs].iloc[0]!r}."
        )
    dayfirst = _is_day_first(text) if dayfirst is None else dayfirst
    is_numbered = bool(re.match(_THREE_NUMBERS, first))
    with warnings.catch_warnings(action="ignore"):
        guess = guess_datetime_format(first, dayfirst=dayfirst and is_numbered)
        if is_numbered and guess and guess.startswith("%d") != dayfirst:
            guess = None
        options: Any = {"errors": "coerce", "utc": is_zoned}
        spelled = ["ISO8601"] if re.match(r"\d{4}-\d", first) else [guess, "%b-%y", "%b %y"]
        times = text
        for spelling in [*filter(None, spelled), "mixed"]:
            times = pd.to_datetime(
                text, format=spelling, dayfirst=dayfirst and is_numbered, **options
            )
            if times.notna().all():
                break
    # Without a year, a parser would supply one of its own.
    bad = times.isna() | ~text.str.contains(
        r"\d{4}|\w+[-/. ]\w+[-/. ,]+\d\d|^[A-Za-z]{3}[- ]\d\d$"
    )
    if is_numbered:
        stated = text.str.extract(f"^{_THREE_NUMBERS}")[int(dayfirst)].astype(float)
        bad |= stated > 12
    if (
        not re.search(r"\d{4}", first)
        and (times.dt.year > pd.Timestamp.now().year + 1).any()
    ):
        raise ValueError(
            f"{text.name!r} has years of two digits, as in {first!r}, whose century is in "
            "doubt. Write them in full."
        )
    if bad.any():
        row = int(np.argmax(bad.to_numpy()))
        raise ValueError(
            f"{text.name!r} holds {text.iloc[row]!r} in data row {row + 1}, which is not a "
            "date like the others, nor a number."
        )
    return (
        times.dt.tz_convert(_zone_of(text.iloc[int(times.argmax())], dayfirst))
        if is_zoned
        else times
    )


def _zone_of(text: str, dayfirst: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return pd.to_datetime(text, dayfirst=dayfirst).tz


def _is_day_first(text: pd.Series) -> bool:
    """For dates like 03/04/2024: from a number above 12, and never from a guess."""
    if not re.match(_THREE_NUMBERS, str(text.iloc[0])):
        return False
    parts = text.str.extract(f"^{_THREE_NUMBERS}").astype(float)
    if (
        (parts[2] < 32).all()
        and parts[2].nunique() > 2 * max(parts[0].nunique(), 6)
        and (parts[0] > 12).all()
    ):
        raise ValueError(
            f"In {text.name!r}, {text.iloc[0]!r} could have its year first or last. Write "
            "years in full."
        )
    if (parts[0] > 12).any() or (parts[1] > 12).any() or (parts[0] == parts[1]).all():
        return bool((parts[0] > 12).sum() > (parts[1] > 12).sum())
    example = text[parts[0] != parts[1]].iloc[0]
    raise ValueError(
        f"In {text.name!r}, {example!r} could have the day or the month first, and no row "
        "settles it. Pass --dayfirst or --monthfirst (in Python, parse the column first, "
        "or use `read_table`)."
    )
