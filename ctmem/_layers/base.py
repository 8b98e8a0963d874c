"""The interface of every layer, and the one way into all of them."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree, Real

from .._arguments import check_option
from .._engine.chunks import Outputs
from .._engine.method import Exact
from .._engine.rows import Rows
from .._numerics.dtypes import cast, working_dtype
from .._steps import as_flags, as_real, guard_dt, prepare_dt

Inputs = Real[ArrayLike, "time in_size"]
Steps = Real[ArrayLike, ""] | Real[ArrayLike, " time"]
Flags = Bool[ArrayLike, " time"] | None
Key = PRNGKeyArray | None


class AbstractLayer(eqx.Module):
    """Anything that maps rows to outputs, causal or not."""

    in_size: eqx.AbstractVar[int]
    out_size: eqx.AbstractVar[int]

    @abc.abstractmethod
    def _run(
        self, rows: Rows, state: Any, method: Exact, key: Key, emit: bool
    ) -> tuple[Outputs, Any]:
        """Runs checked rows from `state`, or from the start if that is None.

        Outputs are 0 on masked rows, and None unless `emit`.
        """


class AbstractMemory(AbstractLayer):
    """A causal layer with a state. Every memory, block and stack has these methods.

    Row `k` of a sequence advances the state by `dt[k]` with `us[k]` held, and then
    gives `ys[k]`. A layer takes one sequence: use `jax.vmap` for a batch.
    """

    @abc.abstractmethod
    def init_state(self) -> PyTree:
        """The state before the first row, and after a reset."""

    def __call__(
        self,
        us: Inputs,
        dt: Steps = 1.0,
        state: PyTree = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        method: Exact | None = None,
        check: bool = True,
        key: Key = None,
    ) -> Float[Array, "time out_size"]:
        """The outputs of [`scan`][ctmem.AbstractMemory.scan], without the state."""
        return enter(self, us, dt, state, mask, reset, method, check, key)[0]

    def scan(
        self,
        us: Inputs,
        dt: Steps = 1.0,
        state: PyTree = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        method: Exact | None = None,
        check: bool = True,
        key: Key = None,
    ) -> tuple[Float[Array, "time out_size"], PyTree]:
        """Runs a sequence, or the next piece of one.

        **Arguments:**

        - `us`: the inputs, a row each.
        - `dt`: the time since the row before, as one number or one for each row. Even
            steps are faster as one number. See [`ctmem.intervals`][].
        - `state`: where the last piece ended. By default `init_state()`.
        - `mask`: False where a row does not exist. The state is kept, the output is 0,
            and whatever is in the row's `us` and `dt` is ignored, NaN included.
        - `reset`: True where the state returns to `init_state()` before the row,
            masked or not.
        - `method`: how to run it. By default [`ctmem.Exact`][]`()`.
        - `check`: whether a negative or non-finite `dt` is an error. Inside `jit` that
            takes a callback, which `shard_map` and `jax.export` refuse. Without the
            check, such a step gives NaN.
        - `key`: for dropout, and needed only while that is active.

        **Returns:**

        The outputs, and the state after the last row.
        """
        state = self._or_initial(state)
        return enter(self, us, dt, state, mask, reset, method, check, key)

    def final_state(
        self,
        us: Inputs,
        dt: Steps = 1.0,
        state: PyTree = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        method: Exact | None = None,
        check: bool = True,
        key: Key = None,
    ) -> PyTree:
        """The state from [`scan`][ctmem.AbstractMemory.scan], without the work of the
        outputs. For a linear layer on even steps it is little more than one matrix
        product.
        """
        state = self._or_initial(state)
        return enter(self, us, dt, state, mask, reset, method, check, key, emit=False)[1]

    def step(
        self,
        u: Real[ArrayLike, " in_size"],
        dt: Real[ArrayLike, ""],
        state: PyTree,
        mask: Bool[ArrayLike, ""] | None = None,
        reset: Bool[ArrayLike, ""] | None = None,
        *,
        check: bool = True,
        key: Key = None,
    ) -> tuple[Float[Array, " out_size"], PyTree]:
        """One row of [`scan`][ctmem.AbstractMemory.scan], for a stream.

        **Returns:**

        The row's output, and the state after it.
        """
        state = self._or_initial(state)
        return enter(self, u, dt, state, mask, reset, None, check, key, single=True)

    def _or_initial(self, state: PyTree) -> PyTree:
        return self.init_state() if state is None else state


def split_key(key: Key, count: int) -> list[Key]:
    return [None] * count if key is None else list(jr.split(key, count))


def enter(
    layer: AbstractLayer,
    us: Any,
    dt: Any,
    state: Any,
    mask: Any,
    reset: Any,
    method: Exact | None,
    check: bool,
    key: Key,
    *,
    emit: bool = True,
    single: bool = False,
) -> tuple[Any, Any]:
    """Checks a user's arguments and runs them. If `single`, they have no time axis."""
    us, dt = as_real("u" if single else "us", us), as_real("dt", dt)
    _check_shapes(layer, us.shape, dt.shape, single)
    mask = as_flags("mask", mask, us.shape[:-1])
    reset = as_flags("reset", reset, us.shape[:-1])
    check_option("check", check, (True, False))
    method = Exact() if method is None else method
    if not isinstance(method, Exact):
        raise ValueError(f"`method` must be a `ctmem.Exact`, got {method!r}.")
    dtype = working_dtype(layer, us, state)
    if us.dtype.kind in "iu":
        us = us.astype(dtype)  # before JAX wraps 64-bit integers round to 32
    dt, check = prepare_dt(dt, mask, dtype, check)
    return _run(layer, us, dt, state, mask, reset, method, check, key, emit)


@eqx.filter_jit
def _run(
    layer: AbstractLayer,
    us: Array,
    dt: Array,
    state: Any,
    mask: Array | None,
    reset: Array | None,
    method: Exact,
    check: bool,
    key: Key,
    emit: bool,
) -> tuple[Any, Any]:
    dtype, dt = dt.dtype, guard_dt(dt, mask, check)
    layer = cast(layer, dtype)
    if state is not None:
        _check_state(layer, state)
    rows: Any = (us.astype(dtype), dt, mask, reset)
    if us.ndim == 1:
        rows = jax.tree.map(lambda array: array[None], rows)
    ys, state = layer._run(Rows(*rows), cast(state, dtype), method, key, emit)
    if ys is not None:
        is_half = jnp.issubdtype(us.dtype, jnp.floating) and us.dtype.itemsize < 4
        ys = ys.reshape(*us.shape[:-1], -1).astype(us.dtype if is_half else dtype)
    return ys, state


def _check_shapes(
    layer: AbstractLayer, us: tuple[int, ...], dt: tuple[int, ...], single: bool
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
