"""Sums and products that keep what rounding would lose."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def matmul(a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """A product at full precision; a GPU's default keeps only 10 bits of float32."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def two_sum(
    a: Float[Array, "*shape"], b: Float[Array, "*shape"]
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """The rounded sum and its exact rounding error, by Knuth's algorithm."""
    total = a + b
    a, b, rounded = lax.stop_gradient((a, b, total))
    b_kept = rounded - a
    error = (a - (rounded - b_kept)) + (b - b_kept)
    return total, error


def two_matmul(
    a: Float[Array, "n n"], b: Float[Array, "n n"]
) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    """`a @ b` as an exact leading part and a rest some hundred times smaller."""
    bits = (jnp.finfo(a.dtype).nmant - math.ceil(math.log2(len(a)))) // 2
    a_head, b_head = _leading_bits(a, bits, axis=1), _leading_bits(b, bits, axis=0)
    return matmul(a_head, b_head), matmul(a_head, b - b_head) + matmul(a - a_head, b)


def power_of_two_above(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The power of two in (x, 2x] for a positive normal x, with no gradient."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(((bits >> info.nmant) + 1) << info.nmant, x.dtype)


def _leading_bits(x: Float[Array, "n n"], bits: int, axis: int) -> Float[Array, "n n"]:
    # On one coarse grid for each row or column, products and their sums are exact.
    x = lax.stop_gradient(x)
    largest = jnp.max(jnp.abs(x), axis=axis, keepdims=True)
    grid = power_of_two_above(jnp.maximum(largest, 1e-15)) * 2.0**-bits
    return jnp.round(x / grid) * grid
