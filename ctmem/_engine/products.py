"""Products of many rows with one weight, arranged for the backward pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .._numerics.dtypes import mapped_like


@jax.custom_jvp
def project(
    rows: Float[Array, "time ins"], weight: Float[Array, "ins outs"]
) -> Float[Array, "time outs"]:
    return rows @ weight


@functools.partial(project.defjvp, symbolic_zeros=True)
def _project_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> Any:
    (rows, weight), (d_rows, d_weight) = primals, tangents
    terms = [] if isinstance(d_rows, SymbolicZero) else [d_rows @ weight]
    if not isinstance(d_weight, SymbolicZero):
        # One product over a whole batch transposes the rows, and keeps to one core. Where
        # they outnumber the weight, each member has its own.
        is_small = 3 * weight.size <= 2 * len(rows) * sum(weight.shape)
        if is_small and jax.default_backend() == "cpu":
            d_weight = mapped_like(d_weight, rows)
        # Or XLA folds the gradient's transposition into a product that is slower.
        terms.append(rows @ lax.optimization_barrier(d_weight.T).T)
    # Fused with what makes the cotangent, its transposition would not vectorise.
    return project(rows, weight), lax.optimization_barrier(functools.reduce(jnp.add, terms))


def spread(
    us: Float[Array, "time channels"], weight: Float[Array, "channels *layout"]
) -> Float[Array, "time *layout"]:
    """From channels to states."""
    return project(us, _flat(weight)).reshape(len(us), *weight.shape[1:])


def collect(
    xs: Float[Array, "time *layout"], weight: Float[Array, "channels *layout"]
) -> Float[Array, "time channels"]:
    """From states to channels."""
    return project(_flat(xs), _flat(weight).T)


def feed_through(
    weight: Float[Array, "..."] | None, us: Float[Array, "time in_size"], out_size: int
) -> Float[Array, "time out_size"]:
    """Du, where D is a matrix, the diagonal of one, or None."""
    if weight is None:
        return jnp.zeros((len(us), out_size), us.dtype)
    return us * weight[None] if weight.ndim == 1 else project(us, weight.T)


def _flat(vectors: Float[Array, "count *layout"]) -> Float[Array, "count size"]:
    # Fused with what makes the vectors, the reshape would keep that from vectorising.
    return lax.optimization_barrier(vectors).reshape(len(vectors), -1)
