"""The one way into every layer: checks a user's arguments, and makes rows of them."""

__lazy_modules__ = ["diffrax"]

import dataclasses
import typing
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._arguments import check_option
from .._engine.batches import batch_size
from .._engine.interpolation import without_pasts
from .._engine.method import Exact
from .._engine.ode import ODE, Method
from .._engine.rows import Rows, Signal
from .._numerics.dtypes import cast, working_dtype
from .._steps import as_flags, as_real, guard_dt, prepare_dt

_DEFAULT = Exact()


def enter(
    layer: Any,
    us: Any,
    dt: Any,
    state: Any,
    mask: Any,
    reset: Any,
    method: Method | None,
    check: bool,
    key: PRNGKeyArray | None,
    *,
    emit: bool = True,
    single: bool = False,
) -> tuple[Any, Any]:
    """Checks a user's arguments and runs them. If `single`, they have no time axis."""
    method = _DEFAULT if method is None else method
    if not isinstance(method, Method):
        raise ValueError(
            f"`method` must be a `ctmem.Exact` or a `ctmem.ODE`, got {method!r}."
        )
    dt, path = as_real("dt", dt), None
    if isinstance(us, eqx.Module):
        path, us = us, _stand_in(us, dt, method)
    us = as_real("u" if single else "us", us)
    _check_shapes(layer, us.shape, dt.shape, single)
    mask = as_flags("mask", mask, us.shape[:-1])
    reset = as_flags("reset", reset, us.shape[:-1])
    check_option("check", check, (True, False))
    if isinstance(method, ODE):
        method = typing.cast(ODE, eqx.tree_at(lambda m: m.throw, method, bool(check)))
    elif not single and (batch := batch_size((us, dt))) > 1:
        method = dataclasses.replace(method, _batch=batch)
    dtype = working_dtype(layer, us, state)
    if us.dtype.kind in "iu":
        us = us.astype(dtype)  # before JAX wraps 64-bit integers round to 32
    dt, unchecked = prepare_dt(dt, mask, dtype, check)
    # One step that is known on the host is the same for a whole batch, like an even one.
    is_even = dt.ndim == 0 and (not single or (isinstance(dt, np.ndarray) and mask is None))
    dt = typing.cast(Array, dt)  # as it is inside `jit`
    return _run(
        layer, us, path, dt, is_even, state, mask, reset, method, unchecked, key, emit
    )


@eqx.filter_jit
def _run(
    layer: Any,
    us: Array,
    path: Any,
    dt: Array,
    is_even: bool,
    state: Any,
    mask: Array | None,
    reset: Array | None,
    method: Method,
    unchecked: bool,
    key: PRNGKeyArray | None,
    emit: bool,
) -> tuple[Any, Any]:
    dtype, dt = dt.dtype, guard_dt(dt, mask, unchecked)
    layer = cast(layer, dtype)
    if state is not None:
        _check_state(layer, without_pasts(state))
        state = state if isinstance(method, ODE) else without_pasts(state)
    rows: Any = (us.astype(dtype), mask, reset)
    if us.ndim == 1:
        rows = jax.tree.map(lambda array: array[None], rows)
    rows = Rows(rows[0], dt if is_even else dt.reshape(-1), *rows[1:])
    if path is not None:
        rows = _sampled(path, rows, isinstance(method, ODE) and method.throw)
    ys, state = layer._run(rows, cast(state, dtype), method, key, emit)
    if ys is not None and emit:
        is_half = jnp.issubdtype(us.dtype, jnp.floating) and us.dtype.itemsize < 4
        ys = (ys[0] if us.ndim == 1 else ys).astype(us.dtype if is_half else dtype)
    return ys, state


def _stand_in(path: Any, dt: Array | np.ndarray, method: Method) -> np.ndarray:
    """An array with the shape and the dtype of a path's samples."""
    if not isinstance(path, diffrax.AbstractPath):
        raise ValueError(
            f"`us` must be an array or a Diffrax path, got {type(path).__name__}."
        )
    if not isinstance(method, ODE) or dt.ndim != 1:
        raise ValueError(
            "A path as `us` needs `method=ctmem.ODE()`, and a `dt` with an entry for each "
            f"row that is wanted. Got {type(method).__name__} and the shape {dt.shape}."
        )
    if not any(isinstance(value, jax.core.Tracer) for value in (path.t0, dt)):  # pyright: ignore[reportAttributeAccessIssue]
        start = np.asarray(path.t0, jax.dtypes.canonicalize_dtype(float))
        if np.spacing(np.abs(start)) > 0.01 * np.max(dt) > 0:
            raise ValueError(
                f"The path starts at {start:g}, where {start.dtype} cannot resolve these "
                "steps. Subtract the first time from all of them."
            )
    like = eqx.filter_eval_shape(lambda: jnp.atleast_1d(path.evaluate(path.t0)))
    return np.zeros((len(dt), *like.shape), like.dtype)


def _sampled(path: Any, rows: Rows, check: bool) -> Rows:
    """The rows with their inputs from a path."""
    spans = rows.elapsed()
    ends = path.t0 + jnp.cumsum(spans)
    # The sum of the steps may pass the end by its rounding.
    slack = 8 * jnp.finfo(spans.dtype).eps * (jnp.abs(path.t0) + jnp.abs(path.t1))

    def evaluate(t: Array) -> Array:
        u = jnp.atleast_1d(path.evaluate(jnp.where(t > path.t1, path.t1, t)))
        beyond = t > path.t1 + slack
        if check:
            u = eqx.error_if(u, beyond, "A row or a query is after the path's `t1`.")
        return jnp.where(beyond, jnp.nan, u).astype(spans.dtype)

    signal = Signal(evaluate, (ends - spans).astype(spans.dtype), spans)
    return Rows(jax.vmap(evaluate)(ends), rows.dt, rows.mask, rows.reset, signal)


def _check_shapes(
    layer: Any, us: tuple[int, ...], dt: tuple[int, ...], single: bool
) -> None:
    if single and us != (layer.in_size,):
        raise ValueError(
            f"`u` must have shape (in_size,) = ({layer.in_size},), got {us}. Use `scan` "
            "for a sequence and `jax.vmap` for a batch."
        )
    if not single and (len(us) != 2 or us[0] == 0 or us[1] != layer.in_size):
        raise ValueError(
            f"`us` must have shape (time, in_size) = (time, {layer.in_size}) with at "
            f"least one row, got {us}."
            + " Use `jax.vmap` for a batch." * (len(us) > 2)
            + " Use `us[:, None]` for one channel." * (len(us) == 1)
        )
    if dt not in ((), us[:-1]):
        per_row = "" if single else f" or have shape (time,) = {us[:-1]}"
        raise ValueError(f"`dt` must be a scalar{per_row}, got shape {dt}.")


def _check_state(layer: Any, state: Any) -> None:
    expected = jax.eval_shape(layer.init_state)
    shapes = [jax.tree.map(np.shape, tree) for tree in (state, expected)]
    if not eqx.tree_equal(*shapes):
        raise ValueError(
            f"`state` must be like this layer's `init_state()`, which is {shapes[1]} "
            f"by shape, got {shapes[0]}."
        )
