"""From a file's cells to numbers."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ._layout import MISSING

_NINES = r"-99+(\.9+)?|999+(\.9+)?"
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
    # Where semicolons separate, 1.234 may well be above a thousand.
    for mark in ",." if separator == ";" else ",":
        if len(marked[mark]):
            raise ValueError(
                f"In {marked[mark].iloc[0]!r}, the mark could be a decimal one or set off "
                "thousands. Pass --decimal , or --decimal ."
            )
    return "."


def find_code(numbers: Any, keep: Sequence[float]) -> tuple[float, int] | None:
    """A value that looks like a code for a missing one, and how often it stands."""
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    # Up to three codes at one end, since each would hide the others.
    for size, side in itertools.product((1, 2, 3), (1, -1)):
        codes, rest = np.split(values[::side], [size])
        numbers = counts[::side][:size]
        are_nines = [bool(re.fullmatch(_NINES, f"{code:.7g}")) for code in codes]
        if len(rest) < (2 if any(are_nines) else 5) or not np.all(
            (numbers > 1) | are_nines
        ):
            continue
        distance = abs(rest[0] - codes[-1]) / np.ptp(np.quantile(rest, [0.01, 0.99]))
        is_only_negative = codes.max() <= -1 and rest.min() >= 0
        limit = 0.1 if is_only_negative and size == 1 else 0.5 if any(are_nines) else 2
        # A zero is a closed shop or a still night as often as it is a code.
        if distance > limit and not np.isin(codes, [0, *keep]).any():
            return float(codes[0]), int(numbers[0])
    return None
