"""Finds the table in a text file: its separator and its header. pandas reads it."""

import collections
import csv
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ._table import plain

MOST_ROWS = 20_000_000
TIME_NAMES = {
    "t",
    "ds",
    "ts",
    "day",
    "days",
    "year",
    "month",
    "week",
    "step",
    "period",
    "epoch",
    "seconds",
}
MISSING = {
    "",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "none",
    "<na>",
    "nat",
    "-",
    "--",
    "?",
    ".",
    "***",
    "****",
}
_DATUM = re.compile(r"[-+−$€£]?[.,]?\d|[A-Za-z]{3,9}[-.,/ ]+(\w+[, ]+)?\d.*\d$")
_SEPARATORS = ("\t", ";", "|", ",", " ")
_Row = list[str]


def is_time_name(name: Any) -> bool:
    return plain(name) in TIME_NAMES or bool(re.search("date|time|datum|zeit", plain(name)))


def read_text(path: str, encoding: str, names: Sequence[Any]) -> tuple[pd.DataFrame, str]:
    """Every cell as text, and the separator. `names` are columns that the user expects."""
    common: Any = {
        "header": None,
        "dtype": str,
        "keep_default_na": False,
        "encoding": encoding,
    }
    head = pd.read_csv(
        path,
        sep="\x1f",
        names=[0],
        nrows=2000,
        quoting=csv.QUOTE_NONE,
        skip_blank_lines=False,
        **common,
    )
    lines = head[0].fillna("").tolist()
    separator = max(_SEPARATORS, key=lambda separator: _evenness(lines, separator))
    rows = [_split(line, separator) for line in lines]
    header, start = _find_header(rows, names)
    width = max(map(len, [header, *rows[start:]]))
    body = pd.read_csv(
        path, sep=r"\s+" if separator == " " else separator, skiprows=start,
        names=range(width), skipinitialspace=True, nrows=MOST_ROWS + 1, **common,
    )  # fmt: skip
    body = pd.DataFrame({k: body[k].fillna("").str.strip() for k in range(width)})
    is_filled = body != ""
    # A row that is no more than a comment or a code fence is as good as an empty one.
    notes = body[body[0].str.match("#|```")].iloc[:, 1:]
    kept = is_filled.any(axis=1)
    kept &= ~body.index.isin(
        [k for k, *row in notes.itertuples() if not any(map(_is_datum, row))]
    )
    body, is_filled = body[kept].reset_index(drop=True), is_filled[kept]
    if (surplus := is_filled.iloc[:, len(header) :].any(axis=1).to_numpy()).any():
        raise ValueError(
            f"Data row {surplus.argmax() + 1} has more fields than the header. "
            f"Put values that hold {separator!r} in quotes."
        )
    used = [k for k, name in enumerate(header) if name or is_filled[k].any()]
    return body[used].set_axis(
        [header[k] or f"column {k + 1}" for k in used], axis=1
    ), separator


def _split(line: str, separator: str) -> _Row:
    line = " ".join(line.split()) if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _evenness(lines: Sequence[str], separator: str) -> float:
    """The share of the last lines that split alike. Ties go to the earlier separator."""
    lines = [line for line in lines if line.strip() and not line.startswith("#")][-50:]
    widths = collections.Counter(len(_split(line, separator)) for line in lines)
    share = max((n for width, n in widths.items() if width > 1), default=0) / max(
        len(lines), 1
    )
    return min(share, 0.6) * (0.5 if separator == " " else 1)


def _is_datum(cell: str) -> bool:
    return bool(_DATUM.match(cell))


def _find_header(rows: Sequence[_Row], names: Sequence[Any]) -> tuple[_Row, int]:
    """The column names, and the line on which the data start."""
    filled = [row for row in rows if any(row) and not row[0].startswith("#")]
    last = filled[-min(50, (len(filled) + 1) // 2) :]
    counts = collections.Counter(
        k for row in last for k, cell in enumerate(row) if _is_datum(cell)
    )
    columns = [k for k, count in counts.items() if 2 * count > len(last)]
    if not columns:
        raise ValueError("It holds no rows of dates or numbers.")

    def cells(row: _Row) -> _Row:
        return [row[k] if k < len(row) else "" for k in columns]

    def is_data(row: _Row) -> bool:
        is_clean = all(_is_datum(cell) or cell.lower() in MISSING for cell in cells(row))
        return is_clean and len(row) > max(columns) and _is_datum(cells(row)[0])

    first = next((k for k, row in enumerate(rows) if is_data(row)), len(rows))
    above = [
        k
        for k in range(first)
        if len(rows[k]) > max(columns) and 2 * sum(map(bool, rows[k])) >= len(columns)
    ]
    wordy = [
        k for k in above if not any(map(_is_datum, cells(rows[k]))) and any(cells(rows[k]))
    ]
    # Failing that, names may themselves be numbers, such as years.
    options = wordy[-3:] or [k for k in above[-1:] if not _is_datum(rows[k][0])]
    if not options:
        raise ValueError(
            "It has no row of column names above its data, or its rows have more fields "
            "than the header, as with decimal commas that are not in quotes."
        )

    def merit(line: int) -> tuple[int, ...]:
        row = rows[line]
        expected = len(set(map(plain, names)) & set(map(plain, row)))
        units = sum(cell[:1] in ("[", "(") for cell in row)
        return (
            expected,
            not row[0].startswith("#"),
            len(set(filter(None, row))) - units,
            any(map(is_time_name, row)),
            line,
        )

    header = rows[max(options, key=merit)]
    return [
        header[0].lstrip("# ") if header[0].startswith("# ") else header[0],
        *header[1:],
    ], options[-1] + 1
