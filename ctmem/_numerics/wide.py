"""Float64 inside one function, whatever JAX is set to outside it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .dtypes import cast


def in_float64(function: Callable[[Any], Any], arguments: Any) -> Any:
    """`function(arguments)` on floats widened to 64 bits, with results in JAX's default.

    The setting is read when an operation is traced, and a transformation outside would
    trace them again under its own. So each transformation gets a rule that switches it.
    """
    if jax.dtypes.canonicalize_dtype(float) == np.float64:
        return function(cast(arguments, np.dtype(float)))
    # NumPy arrays have no gradient, and stay as they are until 64 bits are on.
    floats, rest = eqx.partition(
        arguments, lambda x: isinstance(x, jax.Array) and eqx.is_inexact_array(x)
    )
    # A tracer may still hold the NumPy array that it was made from, not yet rounded.
    floats = jax.tree.map(lambda x: 1 * x, floats)

    def narrowed(floats: Any) -> Any:
        results = function(cast(eqx.combine(floats, rest), np.dtype(float)))
        return cast(results, np.dtype(np.float32))

    def pull_back(floats: Any, cotangents: Any) -> tuple[Any]:
        return jax.vjp(narrowed, floats)[1](cotangents)

    run = jax.custom_vjp(_switched(narrowed))
    run.defvjp(lambda floats: (run(floats), floats), _switched(pull_back))
    with jax.enable_x64(True):
        return run(floats)


def _switched(function: Callable) -> Callable:
    """The function with 64 bits on, under `vmap` too."""

    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return batchable(*arguments)

    batchable = jax.custom_batching.custom_vmap(function)

    @batchable.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> Any:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        results = _switched(lambda *a: jax.vmap(function, axes)(*a))(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return call
