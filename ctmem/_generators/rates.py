"""Positive rates, stored as free parameters in a fixed unit of time."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


def stability_floor(shortest: float, longest: float) -> float:
    """The least decay rate that training can reach, per `shortest`."""
    return min(1e-4, 0.1 * shortest / longest)


def to_raw(rates: Float[np.ndarray, "*shape"], dtype: np.dtype) -> Float[Array, "*shape"]:
    """The inverse of softplus. Zero becomes a rate too small to have any effect."""
    rates = np.maximum(rates, 1e-30)
    return jnp.asarray(rates + np.log(-np.expm1(-rates)), dtype)


def in_unit(dt: Float[Array, "*shape"], time_unit: float) -> Float[Array, "*shape"]:
    # XLA would multiply by a rounded reciprocal, and shift every phase the same way.
    return dt / lax.optimization_barrier(jnp.asarray(time_unit, dt.dtype))
