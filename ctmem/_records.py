"""Logs of outputs and inputs as users hold them, checked and kept on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Real

from ._steps import as_real, prepare_dt

Channels = Float[np.ndarray, " _"]


class Record(NamedTuple):
    """One trajectory. NaN in `ys` or `us` is a value that was not logged."""

    ys: Real[np.ndarray, "time out_size"]
    us: Real[np.ndarray, "time in_size"]
    dt: Float[np.ndarray, " time"]

    def cut(self, start: int, stop: int) -> "Record":
        return Record(*(array[start:stop] for array in self))


class Scaling(NamedTuple):
    """The centre and the unit of each channel."""

    offset: Channels
    scale: Channels

    @classmethod
    def of(cls, arrays: Sequence[Real[np.ndarray, "_ _"]]) -> "Scaling":
        """Means and deviations. A constant channel becomes exactly 0, with a unit of 1."""
        low = np.fmin.reduce([np.fmin.reduce(array) for array in arrays]).astype(float)
        pieces = [a[k : k + 4096] for a in arrays for k in range(0, len(a), 4096)]
        count, total, squares = np.zeros((3, len(low)))
        for piece in pieces:
            above = piece - low
            missing = np.isnan(above)
            above[missing] = 0
            count += len(above) - missing.sum(axis=0)
            total += above.sum(axis=0)
            squares += np.einsum("kc,kc->c", above, above)
        mean = total / count
        deviation = np.sqrt(np.maximum(squares / count - mean**2, 0))
        return cls(low + mean, np.where(deviation > 0, deviation, 1.0))

    @classmethod
    def identity(cls, size: int) -> "Scaling":
        return cls(np.zeros(size), np.ones(size))

    def apply(
        self, values: Real[np.ndarray, "*rows size"]
    ) -> Float[np.ndarray, "*rows size"]:
        return (values - self.offset) / self.scale


def as_records(ys: Any, us: Any, dt: Any = 1.0) -> list[Record]:
    """From arrays of shape (time, channels) or (time,), or lists of them."""
    all_ys = _as_tables("ys", ys)
    all_us = [np.empty((len(y), 0)) for y in all_ys] if us is None else _as_tables("us", us)
    is_listed = _is_several(dt) or (isinstance(dt, list | tuple) and len(dt) == len(all_ys))
    all_dt = dt if is_listed else [dt] * len(all_ys)
    for name, values in (("us", all_us), ("dt", all_dt)):
        if len(values) != len(all_ys):
            raise ValueError(
                f"`{name}` must have the {len(all_ys)} trajectories of `ys`, got "
                f"{len(values)}."
            )
    if all_ys[0].shape[1] == 0:
        raise ValueError("`ys` must have at least one channel.")
    records = []
    for index, (y, u, steps) in enumerate(zip(all_ys, all_us, all_dt, strict=True)):
        steps = np.asarray(as_real("dt", steps))
        for name, shape in (("us", u.shape[:1]), ("dt", steps.shape)):
            if shape not in ((), y.shape[:1]):
                raise ValueError(
                    f"`{name}` must have a row for each of the {len(y)} rows of `ys`"
                    f"{f' in trajectory {index}' * (len(all_ys) > 1)}, got shape {shape}."
                )
        steps, _ = prepare_dt(steps, None, np.dtype(float), True)
        records.append(Record(y, u, np.broadcast_to(steps, len(y))))
    return [record for record in records if len(record.ys)]


def scalings(records: Sequence[Record]) -> tuple[Scaling, Scaling]:
    """Those of the outputs and of the inputs."""
    for name in ("ys", "us"):
        empty = np.all([np.isnan(getattr(r, name)).all(axis=0) for r in records], axis=0)
        if empty.any():
            raise ValueError(f"Channel {empty.argmax()} of `{name}` is NaN in every row.")
    return Scaling.of([r.ys for r in records]), Scaling.of([r.us for r in records])


def typical_step(records: Sequence[Record]) -> float:
    """The median of the steps that take time, or an output's if that is far longer."""
    steps = np.concatenate([record.dt[1:] for record in records])
    if not steps.any():
        raise ValueError(
            "The data must span some time: at least two rows, and a `dt` above 0."
        )
    step = slowest = float(np.median(steps[steps > 0]))
    for channel in range(records[0].ys.shape[1]):
        seen = [np.cumsum(r.dt)[~np.isnan(r.ys[:, channel])] for r in records]
        if len(gaps := np.concatenate(list(map(np.diff, seen)))):
            slowest = max(slowest, float(np.median(gaps)))
    return slowest if slowest > 8 * step else step


def runs(flags: Any) -> list[tuple[int, int]]:
    """The start and the stop of each stretch of True."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def with_known_inputs(records: Sequence[Record]) -> list[Record]:
    """Cuts out the rows that lack an input, since no simulation can cross them."""
    return [r.cut(*run) for r in records for run in runs(~np.isnan(r.us).any(axis=1))]


def _is_several(values: Any) -> bool:
    return isinstance(values, list | tuple) and any(np.ndim(v) > 0 for v in values[:1])


def _as_tables(name: str, values: Any) -> list[np.ndarray]:
    # A list of lists of numbers is one table, row by row.
    is_rows = (
        _is_several(values) and isinstance(values[0], list) and np.ndim(values[0]) == 1
    )
    tables = []
    for value in values if _is_several(values) and not is_rows else [values]:
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        elif hasattr(value, "iloc") and np.asarray(value[:1]).dtype == object:
            value = value.to_numpy(float, na_value=np.nan)  # columns of several kinds
        table = np.asarray(as_real(name, value))
        if table.dtype not in (np.float32, np.float64):
            table = table.astype(float)
        if table.ndim not in (1, 2):
            raise ValueError(
                f"`{name}` must have shape (time, channels), or be a list of such arrays, "
                f"got shape {table.shape}." + f" Use `list({name})`." * (table.ndim == 3)
            )
        table = table[:, None] if table.ndim == 1 else table
        if (infinite := np.isinf(table)).any():
            raise ValueError(
                f"`{name}` is infinite at row {infinite.any(axis=1).argmax()}. Use NaN for "
                "a value that is missing."
            )
        tables.append(table)
    if len(widths := {table.shape[1] for table in tables}) > 1:
        raise ValueError(
            f"Every trajectory of `{name}` must have the same number of channels, got "
            f"{sorted(widths)}."
        )
    if not any(map(len, tables)):
        raise ValueError(f"`{name}` must have at least one row.")
    return tables
