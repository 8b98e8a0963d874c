import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .expm import count_digits, scan_levels, shortest_step

_Matrix = Float[Array, "states states"]
_Scalar = Float[Array, ""]


def step_with_noise(
    matrix: _Matrix, diffusion: _Matrix, dt: _Scalar, longest: _Scalar
) -> tuple[_Matrix, _Matrix]:
    """A = exp(dt J), and Q, the integral of exp(sJ) W exp(sJ)ᵀ over the step, in float64.

    Both come from a series for a short step, and then Q(2t) = Q + A Q Aᵀ. Van Loan's block
    exponential holds exp(-dt J), and so overflows on a long step. `longest` bounds `dt`.
    """
    # The series for Q has twice the rate of that for A.
    shortest = shortest_step(matrix) / 2
    levels = count_digits(longest / shortest)
    step = jnp.where(longest < shortest * 2.0**47, dt * 0.5**levels, jnp.nan)
    scaled, identity = step * matrix, jnp.eye(len(matrix))

    def add_term(sums: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        change, added = sums
        half = scaled @ added / (k + 1)
        return (scaled @ (identity + change) / k, step * diffusion + half + half.T), None

    def double(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        change, added = pair
        A = identity + change
        return (2 * change + change @ change, added + A @ added @ A.T), None

    first, _ = lax.scan(add_term, (0 * scaled, step * diffusion), jnp.arange(14.0, 0, -1))
    (change, added), _ = scan_levels(double, first, None, levels)
    return identity + change, added
