"""From time stamps and sampled inputs to the rows that layers take."""

import datetime
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float64, Int, Real

from ._arguments import as_positive
from ._steps import as_flags

_Unit = str | float | int | datetime.timedelta | np.timedelta64 | None
_UNITS = ("W", "D", "h", "m", "s", "ms", "us", "ns")


def intervals(
    times: Any,
    previous: Any = None,
    *,
    unit: _Unit = None,
    mask: Bool[ArrayLike, " time"] | None = None,
    reset: Bool[ArrayLike, " time"] | None = None,
) -> Float64[np.ndarray, " time"]:
    """The `dt` of each row, `times[k] - times[k - 1]`.

    Call it outside `jit`. It subtracts on the host, in 64 bits, since JAX would round
    the stamps first: in float32, Unix times are 128 seconds apart.

    **Arguments:**

    - `times`: stamps that never decrease. Floats, integers, `datetime64`,
        `timedelta64`, or Python and pandas dates, with or without a zone.
    - `previous`: the stamp before the first, when continuing a stream. Without it the
        first step is 0.
    - `unit`: the length that counts as 1. For dates, a NumPy unit such as `"h"` or
        `"D"`, or a time delta, and seconds by default. For numbers, a number.
    - `mask`: False where a row does not exist. Its stamp is ignored, and the next step
        reaches back to the last row that does.
    - `reset`: True where a new series starts, with a step of 0.

    **Returns:**

    A NumPy array of float64.

    !!! example

        ```python
        days = np.array(["2024-02-27", "2024-02-28", "2024-03-01"], "datetime64[D]")
        assert ctmem.intervals(days, unit="D").tolist() == [0, 1, 2]
        ```
    """
    stamps = _as_stamps("times", times)
    if stamps.ndim != 1:
        raise ValueError(f"`times` must have shape (time,), got {stamps.shape}.")
    mask, reset = (
        as_flags(n, f, stamps.shape) for n, f in (("mask", mask), ("reset", reset))
    )
    rows = np.arange(len(stamps)) if mask is None else np.flatnonzero(mask)
    steps = np.zeros(len(stamps))
    if len(rows) == 0:
        return steps

    later = stamps[rows]
    if (missing := ~np.isfinite(later)).any():
        raise ValueError(
            f"`times` is {later[missing][0]} at row {rows[missing][0]}. Drop the row, "
            "or leave it out with `mask`."
        )
    first = later[:1] if previous is None else _as_previous(previous, later)
    earlier = np.concatenate([first, later[:-1]])
    later = later.astype(earlier.dtype)
    if reset is not None:
        starts = np.diff(np.cumsum(np.asarray(reset))[rows], prepend=0) > 0
        earlier = np.where(starts, later, earlier)
    if (backward := later < earlier).any():
        raise ValueError(
            f"`times` must not decrease, but goes from {earlier[backward][0]} to "
            f"{later[backward][0]} at row {rows[backward][0]}. Sort the rows first."
        )
    steps[rows] = _difference(later, earlier) / _ticks_per_unit(later.dtype, unit)
    return steps


class Queries(NamedTuple):
    """Times at which to ask a layer for [outputs][ctmem.AbstractMemory.outputs_at].

    **Attributes:**

    - `rows`: for each, the last row that is not later.
    - `leads`: the time since that row, in the unit of `dt`.

    !!! example

        ```python
        queries = ctmem.locate([0.0, 1.0, 4.0], [2.5])
        assert queries.rows[0] == 1 and queries.leads[0] == 1.5
        ```
    """

    rows: Int[ArrayLike, "*queries"]
    leads: Real[ArrayLike, "*queries"]


def locate(
    times: Any, at: Any, *, unit: _Unit = None, mask: Bool[ArrayLike, " time"] | None = None
) -> Queries:
    """Places query times among the stamps of one series, on the host and without loss.

    **Arguments:**

    - `times`, `unit`, `mask`: as for [`ctmem.intervals`][].
    - `at`: stamps of the same kind, in any order, and none before the first row.

    !!! example

        ```python
        times, layer = [0.0, 1.0, 4.0], ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        queries = ctmem.locate(times, at=[0.5, 2.0, 10.0])
        ys = layer.outputs_at(queries, jnp.ones((3, 3)), ctmem.intervals(times))
        ```
    """
    intervals(times, unit=unit, mask=mask)  # for its checks
    stamps, wanted = _as_stamps("times", times), np.atleast_1d(_as_stamps("at", at))
    rows = np.arange(len(stamps)) if mask is None else np.flatnonzero(mask)
    both = _together(stamps[rows], wanted)
    if both is None or wanted.ndim != 1 or not np.isfinite(wanted).all():
        raise ValueError(
            f"`at` must be a list of stamps of the same kind as `times` ({stamps.dtype}), "
            f"with none missing, got {wanted.dtype} of shape {wanted.shape}."
        )
    stamps, wanted = np.split(both, [len(rows)])
    places = np.searchsorted(stamps, wanted, side="right") - 1
    if (places < 0).any():
        raise ValueError(
            f"`at` holds {wanted[places < 0][0]}, which is before the first row."
        )
    leads = _difference(wanted, stamps[places]) / _ticks_per_unit(both.dtype, unit)
    return Queries(rows[places], leads)


def shift_inputs(
    us: Real[ArrayLike, "time in_size"],
    previous: Real[ArrayLike, " in_size"] | None = None,
) -> Real[Array, "time in_size"]:
    """Moves inputs one row later, for a control that is held *after* its sample.

    A layer holds `us[k]` over the step that *ends* at row `k`.

    **Arguments:**

    - `us`: the inputs as logged.
    - `previous`: the input in force before the first row. By default 0.

    !!! example

        ```python
        assert ctmem.shift_inputs(jnp.array([[1.0], [2.0]])).tolist() == [[0], [1]]
        ```
    """
    us = jnp.asarray(us)
    if us.ndim != 2:
        raise ValueError(f"`us` must have shape (time, in_size), got {us.shape}.")
    first = jnp.zeros(us.shape[1], us.dtype) if previous is None else jnp.asarray(previous)
    if first.shape != us.shape[1:]:
        raise ValueError(f"`previous` must have shape {us.shape[1:]}, got {first.shape}.")
    return jnp.concatenate([first[None], us])[:-1]


def _as_stamps(name: str, times: Any) -> np.ndarray:
    try:
        stamps = np.asarray(times)
    except jax.errors.TracerArrayConversionError:
        raise ValueError(
            f"`{name}` is traced. Call `ctmem.intervals` outside `jit` and `vmap`, and "
            "pass its result in."
        ) from None
    if stamps.dtype == object:
        stamps = np.reshape([_to_numpy(stamp) for stamp in stamps.flat], stamps.shape)
    kind = stamps.dtype.kind
    if kind not in "iufmM":
        raise ValueError(
            f"`{name}` must hold numbers or dates, got {stamps.dtype}. Parse text first, "
            'with `np.array(times, "datetime64")` for instance.'
        )
    if kind == "M" and np.datetime_data(stamps.dtype)[0] in ("Y", "M"):
        return stamps.astype("datetime64[D]")
    return stamps if kind in "mM" else stamps.astype(f"{kind}8")


def _to_numpy(stamp: Any) -> Any:
    if hasattr(stamp, "to_numpy"):  # pandas, whose stamps have nanoseconds
        return stamp.to_numpy()
    if isinstance(stamp, datetime.datetime) and stamp.tzinfo is not None:
        stamp = stamp.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(stamp, datetime.date):
        return np.datetime64(stamp)
    return np.timedelta64(stamp) if isinstance(stamp, datetime.timedelta) else stamp


def _as_previous(previous: Any, stamps: np.ndarray) -> np.ndarray:
    first = _as_stamps("previous", previous)
    both = _together(stamps[:1], first.ravel())
    if first.ndim or both is None or not np.isfinite(first):
        raise ValueError(
            f"`previous` must be one stamp of the same kind as `times` ({stamps.dtype}), "
            f"got {previous!r}."
        )
    return both[1:]


def _together(stamps: np.ndarray, others: np.ndarray) -> np.ndarray | None:
    """Both in one array, or None if they are of different kinds."""
    kinds = {stamps.dtype.kind, others.dtype.kind}
    if len(kinds) > 1 and kinds & set("mM"):
        return None
    # NumPy would join signed and unsigned integers as floats.
    return np.append(stamps, others.astype(stamps.dtype) if kinds == set("iu") else others)


def _difference(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    if later.dtype.kind == "f":
        return later - earlier
    # Unsigned, since a gap can exceed the largest signed integer.
    return later.view(np.uint64) - earlier.view(np.uint64)


def _ticks_per_unit(dtype: np.dtype, unit: Any) -> float:
    if dtype.kind not in "mM":
        return 1.0 if unit is None else as_positive("unit", unit)
    name, count = np.datetime_data(dtype)
    length = _to_numpy("s" if unit is None else unit)
    if isinstance(length, str) and length in _UNITS:
        length = np.timedelta64(1, length)
    if not isinstance(length, np.timedelta64) or not length > np.timedelta64(0, "s"):
        raise ValueError(
            f"`unit` must be a positive time delta or one of {', '.join(_UNITS)}, got "
            f"{unit!r}."
        )
    return float(length / np.array(count, f"timedelta64[{name}]"))
