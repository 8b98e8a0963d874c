"""Reads a file as users save it."""

import csv
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._arguments import check_option
from ._cells import as_numbers, find_code, find_decimal, is_text
from ._layout import MOST_ROWS, read_text
from ._table import as_frame, find_column, listed
from ._time_column import find_time, read_time

_MOST_BYTES = 2 * 2**30
_BROKEN = (
    csv.Error,
    EOFError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_table(
    path: str | os.PathLike,
    time: Any = None,
    targets: Any = None,
    series: Any = None,
    known: Any = (),
    *,
    na: Sequence[Any] = (),
    keep: Sequence[float] = (),
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    r"""Reads delimited text, which may be compressed, or Parquet, as the command does.

    What could be read in two ways is an error that names the command's option, which is
    the argument here of the same name. The limits are 2 GB and 20 million rows.

    **Arguments:**

    - `path`: a local file.
    - `time`: its column, or a list: a date and a time of day, or a year, a month and so on.
        By default it is found.
    - `targets`: by default the only other numeric column.
    - `series`, `known`: as for [`fit`][ctmem.forecast.Forecaster.fit].
    - `na`: codes for a missing value, beyond the usual words.
    - `keep`: values that look like such a code, and are real.
    - `dayfirst`: for dates like 03/04/2024.
    - `decimal`: `"."` or `","`, for numbers like 1,234.
    - `encoding`: of the text.

    **Returns:**

    A frame of those columns, with the time first.

    !!! example

        ```python
        with open("sales.csv", "w") as file:
            file.write("day;sales\n2024-03-01;1,5\n2024-03-04;2,25\n")
        table = ctmem.forecast.read_table("sales.csv")
        ```
    """
    check_option("dayfirst", dayfirst, (None, False, True))
    check_option("decimal", decimal, (None, ".", ","))
    time, targets, known, na = (
        [] if v is None else list(v) if pd.api.types.is_list_like(v) else [v]
        for v in (time, targets, known, na)
    )
    na, labels = list(map(str, na)), [] if series is None else [series]
    frame, separator = _read(os.fspath(path), encoding, [*time, *targets, *labels, *known])
    targets, labels, known = (
        [find_column(frame, name) for name in names] for names in (targets, labels, known)
    )
    taken = [name for name in (*targets, *labels, *known) if name not in time]
    parts = find_time(frame.drop(columns=taken), time)
    others = [name for name in frame if name not in (*parts, *labels, *known)]
    decimal = decimal or find_decimal(
        frame[[*(targets or others), *known, *parts[:1] * (len(parts) == 1)]], separator
    )
    targets = targets or [_only_numeric(frame[others], na, decimal)]

    cells = [
        frame[name].mask(frame[name] == "") if is_text(frame[name]) else frame[name]
        for name in parts
    ]
    if (
        len(parts) == 1
        and is_text(cells[0])
        and not as_numbers(cells[0][:50], [], decimal)[1].any()
    ):
        numbers, is_bad = as_numbers(cells[0], [], decimal)
        cells = cells if is_bad.any() else [numbers]
    name = (
        parts[0] if len(parts) == 1 else "time" if "time" not in taken else "+".join(parts)
    )
    columns: dict[Any, Any] = {name: read_time(cells, dayfirst)}
    columns |= {label: frame[label].mask(frame[label] == "") for label in labels}
    columns |= {
        name: _checked(frame[name], na, keep, decimal) for name in (*targets, *known)
    }
    table = pd.DataFrame(columns)
    table.attrs["time"] = name
    keys, rest = table[[name, *labels]], frame[[n for n in others if n not in targets]]
    table.attrs["series"] = _hidden_series(keys, rest)
    return table


def _read(path: str, encoding: str, names: Sequence[Any]) -> tuple[pd.DataFrame, str]:
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"{path} is not a file." if os.path.exists(path) else f"{path} does not exist."
        )
    if (size := os.path.getsize(path)) > _MOST_BYTES:
        raise ValueError(f"{path} has {size / 2**30:.1f} GB, and the limit is 2.")
    if path.lower().endswith((".xlsx", ".xls", ".ods")):
        raise ValueError(f"{path} is a workbook. Save its sheet as CSV.")
    try:
        if path.lower().endswith((".parquet", ".pq")):
            frame, separator = as_frame(pd.read_parquet(path)).reset_index(drop=True), ","
        else:
            frame, separator = read_text(os.path.abspath(path), encoding, names)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Name its "
            "encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    except (ValueError, OSError, LookupError, ImportError, *_BROKEN) as error:
        raise ValueError(f"Cannot read {path}. {str(error).strip()}") from None
    if len(frame) > MOST_ROWS:
        raise ValueError(f"{path} has more than the limit of {MOST_ROWS:,} rows.")
    return frame, separator


def _only_numeric(frame: pd.DataFrame, na: Sequence[str], decimal: str) -> Any:
    found = []
    for name, cells in frame.items():
        numbers, is_bad = as_numbers(cells[:: len(cells) // 1000 + 1], na, decimal)
        # pandas and R write the row number as a column with no name.
        if (
            cells.dtype.kind != "M"
            and numbers.notna().sum() > is_bad.sum()
            and name != "column 1"
        ):
            found.append(name)
    if len(found) != 1:
        problem = (
            "Several columns hold numbers"
            if found
            else "No column but the time holds numbers"
        )
        raise ValueError(
            f"{problem}. Name the one to forecast with --target: "
            f"{listed(found or frame.columns) or 'there is none'}."
        )
    return found[0]


def _checked(
    cells: Any, na: Sequence[str], keep: Sequence[float], decimal: str
) -> pd.Series:
    numbers, is_bad = as_numbers(cells, na, decimal)
    if is_bad.any():
        row = int(is_bad.argmax())
        raise ValueError(
            f"{cells.name!r} holds {cells.iloc[row]!r} in data row {row + 1}, which is "
            "not a number. If it marks a missing value, name it with --na."
        )
    if code := find_code(numbers.to_numpy(float, na_value=np.nan), keep):
        value, count = f"{code[0]:.7g}", code[1]
        raise ValueError(
            f"{cells.name!r} is {value} in {count:,} row{'s' * (count > 1)}, far from all "
            f"its other values. If that marks a missing value, pass --na {value}. If it is "
            f"real, pass --keep {value}."
        )
    return numbers


def _hidden_series(keys: pd.DataFrame, others: pd.DataFrame) -> Any:
    """The column of labels that best tells apart many rows that share a time, if any."""
    if (repeats := keys.duplicated().sum()) <= 0.1 * len(keys):
        return None
    left = {
        name: pd.concat([keys, cells], axis=1, ignore_index=True).duplicated().sum()
        for name, cells in others.items()
        if 2 * cells.nunique() < len(cells)
    }
    best = min(left, key=lambda name: left[name], default=None)
    return best if best is not None and left[best] < 0.95 * repeats else None
