"""Ways to choose a backward pass that, unlike `jax.custom_vjp`, keep the forward mode."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

_Add = Callable[[Any, Any], Any]


@jax.custom_jvp
def with_tangent_of(value: Array, twin: Array) -> Array:
    """`value`, differentiated as `twin`, which equals it and is never computed."""
    return value


@with_tangent_of.defjvp
def _with_tangent_of_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return with_tangent_of(*primals), tangents[1]


def shear(a: Array, b: PyTree, add: _Add, add_transposed: _Add) -> tuple[Array, PyTree]:
    """`add(a, b)`, which is a + Fb for a linear F, and `b` as it was.

    The backward pass is `add_transposed(b, a)`, which is b + Fᵀa. It is posed as a
    triangular system, since JAX's `linear_call` cannot be batched.
    """
    return lax.custom_linear_solve(
        lambda both: (-add(-both[0], both[1]), both[1]),
        (a, b),
        lambda _, both: (add(*both), both[1]),
        lambda _, both: (both[0], add_transposed(both[1], both[0])),
    )


def stack_trees(trees: Sequence[PyTree]) -> PyTree:
    """Their leaves along a new first axis.

    The gradient is cut apart at places that XLA cannot see, so it compiles one kernel for
    each kind of leaf and not one for each leaf.
    """
    places = lax.optimization_barrier([np.int32([k]) for k in range(len(trees))])

    def stack(*leaves: Array) -> Array:
        stacked = jnp.stack(leaves)
        if not eqx.is_inexact_array(stacked):
            return stacked
        axes = lax.ScatterDimensionNumbers(tuple(range(stacked.ndim - 1)), (0,), (0,))
        twin = jnp.zeros_like(stacked)
        for place, leaf in zip(places, leaves, strict=True):
            twin = lax.scatter_add(
                twin, place, leaf, axes, unique_indices=True, mode="promise_in_bounds"
            )
        return with_tangent_of(stacked, twin)

    return jax.tree.map(stack, *trees)
