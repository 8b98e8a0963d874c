from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, PyTree


def working_dtype(*trees: Any) -> np.dtype:
    """The dtype to compute in: float64 if any array has it, and else float32."""
    wide = jax.enable_x64.value and any(
        eqx.is_inexact_array(leaf) and leaf.dtype == np.float64
        for leaf in jax.tree.leaves(trees)
    )
    return np.dtype(np.float64 if wide else np.float32)


def cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Casts every real floating array of a pytree."""

    def cast_leaf(leaf: Any) -> Any:
        is_real = eqx.is_inexact_array(leaf) and leaf.dtype.kind != "c"
        return leaf.astype(dtype) if is_real else leaf

    return jax.tree.map(cast_leaf, tree)


def to_complex(
    real: Float[Array, "*shape"], imaginary: Float[Array, "*shape"]
) -> Complex[Array, "*shape"]:
    return lax.complex(*cast((real, imaginary), working_dtype(real, imaginary)))


def varying_like(tree: PyTree, data: PyTree) -> PyTree:
    """The same values, typed as differing between devices wherever `data` does.

    Inside `shard_map`, the carry of a loop must start with the type that it ends with, and
    a linear solve must close over nothing that varies less than its right side.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def axes(leaf: Any) -> frozenset:
        kind = jax.typeof(leaf) if isinstance(leaf, jax.Array) else leaf
        manual = getattr(kind, "manual_axis_type", None)
        return frozenset() if manual is None else manual.varying

    wanted = frozenset().union(*map(axes, jax.tree.leaves(data)))

    def vary(leaf: Any) -> Any:
        missing = tuple(sorted(wanted - axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if eqx.is_array(leaf) else leaf

    return jax.tree.map(vary, tree)


def mapped_like(value: Array, data: Array) -> Array:
    """The same value, with a copy for each member of a `vmap` over `data`."""
    never = False & jnp.isnan(data).any()
    return jnp.where(never, 0, value)
