"""From a user's data frame to sorted arrays."""

import difflib
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ._clock import Clock

_Rows = Int[np.ndarray, " _"]


class Columns(NamedTuple):
    """The user's names, which may be any labels that a frame has."""

    time: Any
    targets: tuple[Any, ...]
    series: Any
    known: tuple[Any, ...]


class Table(NamedTuple):
    """Rows sorted by series and then time, with no time twice in a series."""

    series: Int[np.ndarray, " rows"]
    times: Float[np.ndarray, " rows"]
    values: Float[np.ndarray, "rows targets"]
    known: Float[np.ndarray, "rows known"]

    def take(self, rows: Any) -> "Table":
        return Table(*(array[rows] for array in self))

    def join(self, other: "Table") -> "Table":
        both = Table(*map(np.concatenate, zip(self, other, strict=True)))
        return both.take(np.lexsort((both.times, both.series)))

    def observed(self) -> "Table":
        return self.take(~np.isnan(self.values).all(axis=1))

    def firsts(self) -> _Rows:
        """The first row of each series."""
        return np.flatnonzero(np.diff(self.series, prepend=-1))

    def lasts(self) -> _Rows:
        return np.flatnonzero(np.diff(self.series, append=-1))

    def gaps(self) -> Float[np.ndarray, " _"]:
        return np.diff(self.times)[np.diff(self.series) == 0]


def last_not_after(
    groups: _Rows, times: np.ndarray, at_groups: _Rows, at: np.ndarray
) -> _Rows:
    """For rows sorted by group and time: each query's last row that is not later, or -1."""
    # Complex numbers sort by their real part and then by the imaginary one.
    rows = np.searchsorted(groups + 1j * times, at_groups + 1j * at, side="right") - 1
    return np.where((rows >= 0) & (np.append(groups, 0)[rows] == at_groups), rows, -1)


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas frame, with an index that is named or holds dates among its columns."""
    if isinstance(data, pd.Series):
        data = data.to_frame("value" if data.name is None else data.name)
    elif not isinstance(data, pd.DataFrame):
        if not hasattr(data, "to_pandas"):
            raise ValueError(
                f"Expected a pandas or polars DataFrame, got {type(data).__name__}. "
                "`ctmem.forecast.read_table` reads a file."
            )
        data = data.to_pandas()
    if (
        isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex)
        and data.index.name is None
    ):
        data = data.rename_axis("time")
    levels = [name for name in data.index.names if name is not None and name not in data]
    return data.reset_index(levels) if levels else data


def find_column(frame: pd.DataFrame, name: Any) -> Any:
    """The column of this name, or else the one that differs only in case and spaces."""
    matches = [column for column in frame.columns if column == name]
    matches = matches or [
        column for column in frame.columns if plain(column) == plain(name)
    ]
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} columns are called {name!r}. Rename them.")
    if not matches:
        near = difflib.get_close_matches(str(name), list(map(str, frame.columns)), 1)
        hint = f" Is it {near[0]!r}?" if near else ""
        raise ValueError(
            f"No column is called {name!r}.{hint} There are {listed(frame.columns)}."
        )
    return matches[0]


def has_column(frame: pd.DataFrame, name: Any) -> bool:
    return name is not None and plain(name) in map(plain, frame.columns)


def plain(name: Any) -> str:
    return "".join(str(name).casefold().replace("_", " ").split())


def listed(names: Any) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:20])) + f" and {len(names) - 20} more" * (
        len(names) > 20
    )


def choose_columns(
    frame: pd.DataFrame, time: Any, targets: Any, series: Any, known: Any
) -> Columns:
    def find_all(names: Any) -> tuple[Any, ...]:
        names = names if pd.api.types.is_list_like(names) else [names]
        return tuple(_label(find_column(frame, name)) for name in names)

    if time is None:
        dates = [name for name, dtype in frame.dtypes.items() if dtype.kind == "M"]
        time = frame.attrs.get("time", dates[0] if len(dates) == 1 else "time")
    (time,), known = find_all([time]), find_all(known)
    series = None if series is None else find_all([series])[0]
    if targets is None:
        targets = [
            name
            for name in frame.select_dtypes("number")
            if name not in (time, series, *known)
        ]
    columns = Columns(time, find_all(targets), series, known)
    used = [time, *columns.targets, *known] + [series] * (series is not None)
    if not columns.targets or len(set(used)) < len(used):
        raise ValueError(
            f"A forecast needs a target, and each column can have one role. Got the time "
            f"{time!r}, the targets [{listed(columns.targets)}], the series {series!r} and "
            f"the known inputs [{listed(known)}]."
        )
    return columns


def _label(value: Any) -> Any:
    """As a number or text, which a model file can hold."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if type(value) in (bool, int, float) else str(value)


def numbers_in(frame: pd.DataFrame, names: Sequence[Any]) -> Float[np.ndarray, "rows _"]:
    values = np.empty((len(frame), len(names)))
    for index, name in enumerate(names):
        column: Any = frame[find_column(frame, name)]
        if column.dtype.kind in "mMc":
            raise ValueError(f"{name!r} must hold numbers, got {column.dtype}.")
        numbers: Any = pd.to_numeric(column, errors="coerce")
        values[:, index] = numbers.to_numpy(float, na_value=np.nan)
        bad = ~np.isfinite(values[:, index]) & column.notna().to_numpy()
        if bad.any():
            raise ValueError(
                f"{name!r} holds {_label(column.iloc[bad.argmax()])!r} in data row "
                f"{bad.argmax() + 1}, which is not a finite number. If it marks a missing "
                "value, make it NaN, or name it with --na."
            )
    return values


def series_codes(
    frame: pd.DataFrame, name: Any, labels: Sequence[Any]
) -> tuple[_Rows, list[Any]]:
    """Each row's place among the labels, and the labels with any new ones at the end."""
    if name is None:
        return np.zeros(len(frame), int), [None]
    codes, found = pd.factorize(frame[find_column(frame, name)])
    if (codes < 0).any():
        raise ValueError(
            f"{name!r} names no series in data row {np.argmax(codes < 0) + 1}."
        )
    # By their text, since a file gives "7" where a frame gives 7.
    places, labels = {_text(label): k for k, label in enumerate(labels)}, list(labels)
    # Sorted, so that the order of the rows changes nothing.
    for label in sorted(map(_label, found), key=_natural):
        if places.setdefault(_text(label), len(labels)) == len(labels):
            labels.append(label)
    return np.array([places[_text(_label(label))] for label in found], int)[codes], labels


def _text(label: Any) -> str:
    """The same for labels that look the same."""
    text = str(int(label) if isinstance(label, float) and label % 1 == 0 else label)
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def _natural(label: Any) -> tuple[Any, ...]:
    """Numbers by size, even as text, so that a file and its frame agree."""
    is_number = not isinstance(label, str) or label.isdecimal()
    return not is_number, float(label) if is_number else 0, str(label)


def without_empty_rows(frame: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    names = [find_column(frame, name) for name in (columns.time, *columns.targets)]
    if frame[names[0]].isna().any():
        frame = frame.dropna(how="all", subset=names)
    if frame.empty:
        raise ValueError("The table has no rows.")
    return frame


def read_rows(
    frame: pd.DataFrame, columns: Columns, clock: Clock, labels: Sequence[Any]
) -> tuple[Table, list[Any], int]:
    """The table, the series' labels, and how many rows were averaged into others."""
    frame = without_empty_rows(frame, columns)
    series, labels = series_codes(frame, columns.series, labels)
    times = clock.offsets(frame[find_column(frame, columns.time)], str(columns.time))
    values = numbers_in(frame, (*columns.targets, *columns.known))
    order = np.lexsort((times, series))
    series, times, values = series[order], times[order], values[order]
    starts = np.flatnonzero(
        (np.diff(series, prepend=-1) != 0) | (np.diff(times, prepend=np.nan) != 0)
    )
    if len(starts) < len(times):
        with np.errstate(invalid="ignore"):
            counts = np.add.reduceat(~np.isnan(values), starts, dtype=int)
            values = np.add.reduceat(np.nan_to_num(values), starts) / counts
    parts = np.split(values, [len(columns.targets)], axis=1)
    return Table(series[starts], times[starts], *parts), labels, len(times) - len(starts)
