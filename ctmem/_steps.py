"""Checks of the arrays that describe rows: their dtypes, and the values of `dt`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

_BAD_DT = "`dt` must be finite and not negative on every row that exists"


def as_real(name: str, value: Any) -> Array | np.ndarray:
    """An array of real numbers, left on the host if that is where it is."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        remedy = "Convert it, with `.to_numpy(float)` if it is a table."
        if name == "dt":
            remedy = "`ctmem.intervals` gives steps from time stamps."
        raise ValueError(f"`{name}` must hold real numbers, got {array.dtype}. {remedy}")
    return array


def as_flags(name: str, value: Any, shape: tuple[int, ...]) -> Array | np.ndarray | None:
    if value is None:
        return None
    flags = value if isinstance(value, jax.Array) else np.asarray(value)
    if flags.dtype != bool or flags.shape != shape:
        raise ValueError(
            f"`{name}` must be boolean with shape {shape}, one flag a row, got "
            f"{flags.dtype} with shape {flags.shape}."
        )
    return flags


def prepare_dt(
    dt: Array | np.ndarray,
    mask: Array | np.ndarray | None,
    dtype: np.dtype,
    check: bool,
) -> tuple[Array | np.ndarray, bool]:
    """Casts `dt`, and checks it at once if it is on the host, which needs no callback.

    Returns `dt`, and whether `guard_dt` must still check it.
    """
    with np.errstate(over="ignore"):
        dt = dt.astype(dtype)
    if not check or isinstance(dt, jax.Array) or isinstance(mask, jax.Array):
        return dt, check
    bad = ~(np.isfinite(dt) & (dt >= 0))
    if mask is not None and mask.shape == dt.shape:
        bad &= mask
    if bad.any():
        where = f" at row {bad.argmax()}" if dt.ndim == 1 else ""
        raise ValueError(f"{_BAD_DT}, got {dt[bad][0]}{where}.")
    return dt, False


def guard_dt(
    dt: Float[Array, "*time"], mask: Bool[Array, "..."] | None, check: bool
) -> Float[Array, "*time"]:
    """`dt` with 0 on masked rows. A bad step is an error if `check`, and else NaN."""
    if mask is not None and mask.shape == dt.shape:
        dt = jnp.where(mask, dt, 0)
    bad = ~(jnp.isfinite(dt) & (dt >= 0))
    if check:
        dt = eqx.error_if(dt, bad, f"{_BAD_DT}.")
    return jnp.where(bad, jnp.nan, dt)
