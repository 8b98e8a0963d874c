"""From a file's cells to numbers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ._layout import MISSING

_SPACES = " '\u00a0\u202f"  # that may set off thousands


def as_numbers(cells: Any, na: Sequence[str], decimal: str) -> tuple[Any, Any]:
    """The numbers, with NaN for missing ones, and which cells are neither."""
    codes = pd.to_numeric(
        pd.Series([code.replace(",", ".") for code in na], dtype=str), errors="coerce"
    )
    if not is_text(cells):
        numbers: Any = pd.to_numeric(cells, errors="coerce")
        # In the column's own precision, since a float32 holds no exact -999.99.
        codes = np.asarray(codes, numbers.dtype if numbers.dtype == np.float32 else float)
        return numbers.mask(numbers.isin(codes)), numbers.isna() & cells.notna()
    group, point = re.escape("," if decimal == "." else "."), re.escape(decimal)
    text = cells.fillna("").str.replace("−", "-")
    is_grouped = text.str.fullmatch(_grouped(group, point))
    text = text.mask(is_grouped, text.str.replace(f"[{group}{_SPACES}]", "", regex=True))
    if decimal == ",":
        text = text.mask(text.str.contains(".", regex=False), "x").str.replace(",", ".")
    is_missing = cells.isna() | cells.str.lower().isin(MISSING) | cells.isin(na)
    numbers = pd.to_numeric(text.mask(is_missing), errors="coerce")
    is_bad = numbers.isna() & ~is_missing
    if numbers.dtype.kind == "f":
        # `to_numeric` may be off in the last digit, which a time stamp can need.
        numbers = text.where(numbers.notna()).astype(float)
    return numbers.mask(numbers.isin(codes)), is_bad


def _grouped(group: str, point: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+({point}\d*)?"


def is_text(cells: pd.Series) -> bool:
    return pd.api.types.is_string_dtype(cells.dropna()[:100]) and cells.dtype.kind in "OU"


def find_decimal(frame: pd.DataFrame, separator: str) -> str:
    """From the cells that can be read only one way, and never from a guess."""
    columns = [
        cells[:: len(cells) // 5000 + 1] for _, cells in frame.items() if is_text(cells)
    ]
    cells: Any = pd.concat([pd.Series([], dtype=str), *columns]).dropna()
    marked, proofs = {}, {}
    for mark, other in (".,", ",."):
        point = re.escape(mark)
        readable = cells.str.fullmatch(
            rf"[-+−]?\d*{point}\d+([eE][-+]?\d+)?|{_grouped(re.escape(other), point)}"
        )
        marked[mark] = cells[readable & cells.str.contains(mark, regex=False)]
        proofs[mark] = int((~marked[mark].str.fullmatch(_grouped(point, "x"))).sum())
    if any(proofs.values()):
        return max(proofs, key=lambda mark: proofs[mark])
    # Where semicolons separate, 1.234 beside 987 may well be above a thousand.
    is_doubtful = separator == ";" and cells.str.fullmatch(r"\d{3}").any()
    for mark in ",." if is_doubtful else ",":
        if len(marked[mark]):
            raise ValueError(
                f"In {marked[mark].iloc[0]!r}, the mark could be a decimal one or set off "
                "thousands. Pass --decimal , or --decimal ."
            )
    return "."


def find_code(numbers: Any, keep: Sequence[float]) -> tuple[float, int] | None:
    """A value that looks like a code for a missing one, and how often it stands."""
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if len(values) < 6:
        return None
    for end, rest in ((0, values[1:]), (-1, values[:-1])):
        value, count = float(values[end]), int(counts[end])
        low, high = np.quantile(rest, [0.01, 0.99])
        distance = np.abs(rest - value).min() / (high - low)
        is_nines = bool(re.fullmatch(r"-99+(\.9+)?|999+(\.9+)?", f"{value:.7g}"))
        is_only_negative = value <= -1 and rest[0] >= 0
        limit = 0.1 if is_only_negative else 0.5 if is_nines else 2
        # A zero is a closed shop or a still night as often as it is a code.
        if distance > limit and (count > 1 or is_nines) and value not in (0, *keep):
            return value, count
    return None
