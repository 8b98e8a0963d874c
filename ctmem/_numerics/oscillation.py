"""The exponential of a damped oscillator, accurate from no time to any."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_Modes = Float[Array, " modes"]
_Step = Float[Array, ""]

# Taylor coefficients in x², of sin(x) / x, cos(x) and (1 / x - cot(x)) / x.
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(8)]
_COT = [1 / 3, 1 / 45, 2 / 945, 1 / 4725, 2 / 93555]
# In x, of (exp(x) - 1 - x) / x².
_EXP = [1 / math.factorial(k) for k in range(2, 10)]
# The first two parts of π are short, so that their multiples are exact in float32.
_PI_PARTS = (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7)


def damped_oscillation(
    decay: _Modes, frequency: _Modes, dt: _Step
) -> tuple[_Modes, _Modes]:
    """`exp(-a t) cos(d t) - 1` and `exp(-a t) sin(d t) / d`, for a, d > 0.

    The first is a sum of two negative terms, so it does not cancel at small t, and it
    is exactly -1 once the mode has died out.
    """
    values = _values(*lax.stop_gradient((decay, frequency, dt)))
    return with_slopes(decay, frequency, dt, *values)


@jax.jit  # so that transformations pass over it
def _values(a: _Modes, d: _Modes, t: _Step) -> tuple[_Modes, _Modes]:
    lost = _expm1(-a * t)
    sin, cos = _sin_cos_up_to_sign(d * (0.5 * t))
    amplitude = 2 * (1 + lost) * sin
    return lost - amplitude * sin, amplitude * cos / d


@jax.custom_jvp
def with_slopes(
    decay: _Modes, frequency: _Modes, dt: _Step, even: _Modes, odd: _Modes
) -> tuple[_Modes, _Modes]:
    """The values of `damped_oscillation`, differentiated as its results."""
    return even, odd


@jax.jit
def _slopes(
    decay: _Modes, frequency: _Modes, dt: _Step, even: _Modes, odd: _Modes
) -> list[tuple[_Step | int, _Modes, _Modes]]:
    """For each argument, a common factor and the slopes of the two values over it.

    They are written in the values, so the backward pass evaluates no function again.
    """
    cos, sin = 1 + even, frequency * odd
    # The closed form of d(odd)/d(frequency) cancels near a phase of zero.
    phase = frequency * dt
    is_small = phase < (0.1 if phase.dtype == jnp.float64 else 0.5)
    small = jnp.where(is_small, phase, 0)
    odd_slope = jnp.where(
        is_small,
        -odd * small * _polynomial(_COT, small * small),
        (dt * cos - odd) / jnp.where(is_small, 1, phase),
    )
    return [
        (dt, -cos, -odd),
        (dt, -sin, odd_slope),
        (1, -decay * cos - frequency * sin, cos - decay * odd),
    ]


@functools.partial(with_slopes.defjvp, symbolic_zeros=True)
def _with_slopes_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (decay, frequency, dt, _, _), values = primals, with_slopes(*primals)
    slopes = _slopes(decay, frequency, dt, *values)
    # With the factor taken first, a gradient is one sum over the rows and not two.
    terms = [
        (even * (scaled := factor * tangent), odd * scaled)
        for (factor, even, odd), tangent in zip(slopes, tangents[:3], strict=True)
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    ]
    return values, jax.tree.map(lambda first, *rest: sum(rest, first), *terms)


def _expm1(x: _Modes) -> _Modes:
    """For x ≤ 0. XLA's own is slow on a CPU."""
    if x.dtype == jnp.float64:
        return jnp.expm1(x)
    return jnp.where(x > -0.5, x + x * x * _polynomial(_EXP, x), jnp.exp(x) - 1)


def _sin_cos_up_to_sign(x: _Modes) -> tuple[_Modes, _Modes]:
    """±(sin x, cos x). XLA's own are several times slower on a CPU."""
    if x.dtype == jnp.float64:
        x = jnp.minimum(x, 1e300)
        return jnp.sin(x), jnp.cos(x)
    # Beyond 2²³ the spacing of floats exceeds a radian, so the phase is already lost.
    x = jnp.minimum(x, 2.0**23)
    half_turns = lax.round(x * (1 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN)
    for part in _PI_PARTS:
        x = x - half_turns * part
    x = jnp.clip(x, -1.6, 1.6)
    return x * _polynomial(_SINC, x * x), _polynomial(_COS, x * x)


def _polynomial(coefficients: Sequence[float], x: _Modes) -> _Modes:
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value
