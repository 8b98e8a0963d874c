import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .rounding import matmul

_Vector = Float[Array, " states"]
_Matrix = Float[Array, "states states"]
_Outputs = Float[Array, " out_size"]


def condition(
    covariance: _Matrix,
    readout: Float[Array, "out_size states"],
    noise: _Outputs,
    errors: _Outputs,
) -> tuple[_Vector, _Matrix, Float[Array, ""]]:
    """A Gaussian state after observing outputs with independent `noise` variances.

    `errors` are the observations less their predictions, and NaN where there is none.
    Returns the change of the mean, the new covariance, and the log-likelihood.
    """

    def observe(carry: tuple[Array, Array], item: tuple[Array, ...]) -> tuple:
        (shift, covariance), (row, noise, error) = carry, item
        seen = ~jnp.isnan(error)
        error = jnp.where(seen, error, 0) - matmul(row, shift)
        spread = matmul(covariance, row)
        variance = matmul(row, spread) + noise
        gain = jnp.where(seen, spread / variance, 0)
        covariance -= jnp.where(seen, 1 / variance, 0) * jnp.outer(spread, spread)
        if covariance.dtype != jnp.float64:
            # Joseph's form, which corrects the rounding of the plain one.
            covariance += jnp.outer(noise * gain - matmul(covariance, row), gain)
            covariance = (covariance + covariance.T) / 2
        density = -(error**2 / variance + jnp.log(2 * jnp.pi * variance)) / 2
        return (shift + gain * error, covariance), jnp.where(seen, density, 0)

    start = jnp.zeros_like(covariance[0]), covariance
    (shift, covariance), densities = lax.scan(
        observe, start, (readout, noise, errors), unroll=2
    )
    return shift, covariance, densities.sum()
