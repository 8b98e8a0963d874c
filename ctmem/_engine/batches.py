"""Ways to see the batch that `vmap` hides."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree


def is_unsplit() -> bool:
    """Whether no array can be split over devices behind our back."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.are_all_axes_manual if mesh.axis_names else jax.device_count() == 1


def over_members(function: Callable[[Any], PyTree], arrays: PyTree) -> PyTree:
    """`function(arrays)`, with every `vmap` round it folded into one new leading axis.

    There an array of size 1 is shared by all members. It cannot be differentiated.
    """
    folded = jax.custom_batching.custom_vmap(function)

    @folded.def_vmap
    def fold(size: Any, batched: Any, arrays: PyTree) -> tuple[PyTree, PyTree]:
        whole = jax.tree.map(lambda a, has: a if has else a[None], arrays, batched[0])
        inner = count_members(whole, axis=1)

        def flat(array: Array) -> Array:
            batch = (1, 1) if array.shape[:2] == (1, 1) else (size, inner)
            return lax.collapse(jnp.broadcast_to(array, batch + array.shape[2:]), 0, 2)

        if size == 0:
            one = jax.tree.map(lambda a: jnp.zeros((1, *a.shape[2:]), a.dtype), whole)
            results = jax.tree.map(lambda array: array[:0], folded(one))
        else:
            results = folded(jax.tree.map(flat, whole))
        return (
            jax.tree.map(
                lambda array: array.reshape(size, inner, *array.shape[1:]), results
            ),
            jax.tree.map(lambda _: True, results),
        )

    results = folded(jax.tree.map(lambda array: array[None], arrays))
    return jax.tree.map(functools.partial(lax.squeeze, dimensions=(0,)), results)


def batch_size(arrays: PyTree) -> int:
    """The number of members of every `vmap` over the arrays.

    One of symbolic size, or outside a `jit` or a loop, is not counted, so this may guide
    only speed.
    """
    sizes = []

    @jax.custom_batching.custom_vmap
    def probe(arrays: list) -> tuple:
        return ()

    @probe.def_vmap
    def note(size: Any, batched: Any, arrays: list) -> tuple[tuple, tuple]:
        sizes.append(1 if jax.export.is_symbolic_dim(size) else size)
        return probe(arrays), ()

    if traced := [a for a in jax.tree.leaves(arrays) if isinstance(a, jax.core.Tracer)]:  # pyright: ignore[reportAttributeAccessIssue]
        probe(lax.stop_gradient(traced))
    return max(1, math.prod(sizes))


def count_members(arrays: PyTree, axis: int = 0) -> Any:
    sizes = (array.shape[axis] for array in jax.tree.leaves(arrays))
    return next((size for size in sizes if size != 1), 1)


def read(array: Array, member: Any, *at: Any) -> Array:
    """`array[member, *at]`, where the array may be shared."""
    at = (0 * member if array.shape[0] == 1 else member, *at)
    rest = array.shape[len(at) :]
    sizes = (1,) * len(at) + rest
    part = lax.dynamic_slice(array, _corner(array, at), sizes, allow_negative_indices=False)
    return part.reshape(rest)


def write(array: Array, value: Array, *at: Any) -> Array:
    """`array.at[at].set(value)`, with no check of the bounds."""
    value = lax.expand_dims(value, range(len(at)))
    return lax.dynamic_update_slice(
        array, value, _corner(array, at), allow_negative_indices=False
    )


def _corner(array: Array, at: tuple) -> tuple:
    return at + (0,) * (array.ndim - len(at))
