"""Positive rates, stored as free parameters in a fixed unit of time."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# What a rate of zero becomes. It has no effect, and its logarithm and square are finite.
LEAST_RATE = 1e-18


def stability_floor(shortest: float, longest: float) -> float:
    """The least decay rate that training can reach, per `shortest`."""
    return min(1e-4, 0.1 * shortest / longest)


def to_raw(
    rates: Float[np.ndarray | Array, "*shape"],
    dtype: np.dtype,
    step: float = 1.0,
) -> Float[Array, "*shape"]:
    """The inverse of softplus over `step`, in float64 unless the rates are a JAX array."""
    xp = rates.__array_namespace__()
    rates = xp.maximum(rates, LEAST_RATE)
    return jnp.asarray((rates + xp.log(-xp.expm1(-rates))) / step, dtype)


def in_unit(dt: Float[Array, "*shape"], time_unit: float) -> Float[Array, "*shape"]:
    # XLA would multiply by a rounded reciprocal, and shift every phase the same way.
    return dt / lax.optimization_barrier(jnp.asarray(time_unit, dt.dtype))
