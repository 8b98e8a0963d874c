"""Sums and products that keep what rounding would lose."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact


def matmul(a: Inexact[Array, "..."], b: Inexact[Array, "..."]) -> Inexact[Array, "..."]:
    """A product at full precision; a GPU's default keeps only 10 bits of float32."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def two_sum(
    a: Float[Array, "*shape"], b: Float[Array, "*shape"]
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """The rounded sum and its exact rounding error, by Knuth's algorithm."""
    total = a + b
    return total, sum_error(*lax.stop_gradient((a, b, total)))


def sum_error(
    a: Float[Array, "*shape"], b: Float[Array, "*shape"], total: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """a + b less its rounded `total`."""
    b_kept = total - a
    return (a - (total - b_kept)) + (b - b_kept)


def two_matmul(
    a: Float[Array, "rows inner"],
    b: Float[Array, "inner columns"],
    plus: Float[Array, "rows columns"] | None = None,
) -> tuple[Float[Array, "rows columns"], Float[Array, "rows columns"]]:
    """`a @ b + plus` and most of its rounding error, for some 8 more bits."""
    plain = matmul(a, b)
    plus = jnp.zeros_like(plain) if plus is None else plus
    plain += plus
    a, b, plus, rounded = lax.stop_gradient((a, b, plus, plain))
    bits = (jnp.finfo(a.dtype).nmant - math.ceil(math.log2(len(b)))) // 2
    a_head, b_head = _leading_bits(a, bits, axis=1), _leading_bits(b, bits, axis=0)
    total, error = two_sum(matmul(a_head, b_head), plus)
    total, error = two_sum(
        total, error + matmul(a_head, b - b_head) + matmul(a - a_head, b)
    )
    return total + (plain - rounded), error  # the last term is 0, with the gradient


def power_of_two_above(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The power of two in (x, 2x] for a positive normal x, with no gradient."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(((bits >> info.nmant) + 1) << info.nmant, x.dtype)


def _leading_bits(x: Float[Array, "m n"], bits: int, axis: int) -> Float[Array, "m n"]:
    # On one coarse grid for each row or column, products and their sums are exact.
    largest = jnp.max(jnp.abs(x), axis=axis, keepdims=True)
    grid = power_of_two_above(jnp.maximum(largest, 1e-15)) * 2.0**-bits
    return jnp.round(x / grid) * grid
