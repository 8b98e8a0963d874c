import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Complex, Float, Real

from .._arguments import (
    DEFAULT_TIMESCALES,
    Timescales,
    as_dtype,
    as_fraction,
    as_positive,
    as_size,
    as_timescales,
    check_option,
)
from .._numerics.dtypes import to_complex
from .._numerics.oscillation import damped_oscillation, with_slopes
from .base import AbstractGenerator
from .flow import AbstractFlow, Scalar, Vector
from .rates import in_unit, stability_floor, to_raw

_Pairs = Float[Array, " pairs"]
_Transition = tuple[_Pairs, _Pairs]
_VECTOR = 8  # numbers in one instruction


class ModePairs(AbstractGenerator):
    r"""A block-diagonal generator of damped oscillators, two states each.

    A block is a damped rotation or, in the last `defective_fraction` of the pairs, a
    near-defective block:

    $$
    \begin{pmatrix} -a & -\omega \\ \omega & -a \end{pmatrix}
    \qquad\text{or}\qquad
    \begin{pmatrix} -a & \rho \\ -\delta^2/\rho & -a \end{pmatrix},
    \quad \rho = \sqrt{a^2 + \delta^2}.
    $$

    The second is $\begin{pmatrix} -a & 1 \\ -\delta^2 & -a \end{pmatrix}$ in
    coordinates where no state grows. At $\delta = 0$ it is a Jordan block, whose
    response $t e^{-at}$ peaks after a delay. $a$ is a softplus above a floor, and
    $\omega$ and $\delta$ are softplus too, so every parameter value is stable.

    !!! example

        ```python
        pairs = ctmem.ModePairs(16, timescales=(1.0, 100.0))
        yearly = ctmem.ModePairs.from_rates([1e-3], [2 * jnp.pi / 365.25])
        ```
    """

    raw_decay: _Pairs
    raw_frequency: Float[Array, " rotations"]
    raw_delta: Float[Array, " defective"]
    floor: float = eqx.field(static=True)
    time_unit: float = eqx.field(static=True)

    _is_ring = True

    def __init__(
        self,
        state_size: int,
        *,
        timescales: Timescales = DEFAULT_TIMESCALES,
        defective_fraction: float | int = 0.25,
        dtype: DTypeLike | None = None,
        _rates: tuple[np.ndarray, np.ndarray] | None = None,
    ):
        """**Arguments:**

        - `state_size`: the number of states, an even number.
        - `timescales`: the shortest and longest time to remember, in the unit of `dt`.
        - `defective_fraction`: the share of near-defective blocks, from 0 to 1.
        - `dtype`: of the parameters.
        """
        pairs, odd = divmod(as_size("state_size", state_size, 2), 2)
        if odd:
            raise ValueError(
                f"`state_size` must be even, since modes are pairs, got {state_size}."
            )
        shortest, longest = as_timescales(timescales)
        fraction = as_fraction("defective_fraction", defective_fraction)
        self.floor = stability_floor(shortest, longest)
        self.time_unit = shortest
        rotations = pairs - round(fraction * pairs)
        decay, frequency = _rates or _initial_rates(
            rotations, pairs - rotations, shortest / longest
        )
        self.raw_decay = to_raw(decay - self.floor, as_dtype(dtype))
        self.raw_frequency = to_raw(
            frequency[:rotations], as_dtype(dtype), frequency_step(rotations)
        )
        self.raw_delta = to_raw(frequency[rotations:], as_dtype(dtype))

    @classmethod
    def from_rates(
        cls,
        decay_rates: Real[ArrayLike, " pairs"] | Sequence[float | int],
        frequencies: Real[ArrayLike, " pairs"] | Sequence[float | int],
        *,
        defective: bool = False,
        time_unit: float | int = 1.0,
        dtype: DTypeLike | None = None,
    ) -> "ModePairs":
        r"""Pairs of one kind, from known numbers. Call it outside `jit`.

        **Arguments:**

        - `decay_rates`: each $a > 0$, per unit of `dt`.
        - `frequencies`: each $\omega \ge 0$ or $\delta \ge 0$, in radians per unit of
            `dt`.
        - `defective`: whether the blocks are near-defective. To mix the two kinds, use
            [`ctmem.BlockDiagonal`][].
        - `time_unit`: a typical step, in the unit of `dt`.
        - `dtype`: of the parameters.
        """
        check_option("defective", defective, (False, True))
        unit = as_positive("time_unit", time_unit)
        decay = np.asarray(decay_rates, np.float64) * unit
        frequency = np.asarray(frequencies, np.float64) * unit
        if decay.ndim != 1 or decay.size == 0 or decay.shape != frequency.shape:
            raise ValueError(
                "`decay_rates` and `frequencies` must each have one entry a pair, got "
                f"shapes {decay.shape} and {frequency.shape}."
            )
        if not np.all(np.isfinite(decay) & (decay > 0)):
            raise ValueError(
                f"`decay_rates` must be positive and finite, got {decay_rates}. For "
                "modes that do not decay, use `ctmem.DenseGenerator`."
            )
        if not np.all(np.isfinite(frequency) & (frequency >= 0)):
            raise ValueError(
                f"`frequencies` must be finite and not negative, got {frequencies}."
            )
        return cls(
            2 * len(decay),
            timescales=(unit, unit / min(1.0, float(decay.min()))),
            defective_fraction=float(defective),
            dtype=dtype,
            _rates=(decay, frequency),
        )

    @property
    def state_size(self) -> int:
        return 2 * self.raw_decay.shape[-1]

    def matrix(self) -> Float[Array, "states states"]:
        decay, _, (upper, lower) = self._blocks()
        blocks = jnp.array([[-decay, upper], [lower, -decay]]) / self.time_unit
        spread = jnp.vectorize(jnp.diag, signature="(p)->(p,p)")(blocks)
        return spread.transpose(2, 0, 3, 1).reshape(self.state_size, self.state_size)

    def eigenvalues(self) -> Complex[Array, " states"]:
        decay, frequency = (rate / self.time_unit for rate in self._rates())
        upper = to_complex(-decay, frequency)
        return jnp.stack([upper, upper.conj()], axis=1).ravel()

    def input_gain(self) -> Float[Array, " states"]:
        return jnp.repeat(jnp.sqrt(2 * self._rates()[0]), 2)

    def flow(self, longest: Scalar) -> AbstractFlow:
        decay, frequency, coupling = self._blocks()
        return PairFlow(decay, _positive(frequency, decay), coupling, self.time_unit)

    def _rates(self) -> tuple[_Pairs, _Pairs]:
        decay = jax.nn.softplus(self.raw_decay) + self.floor
        step = frequency_step(self.raw_frequency.shape[-1])
        raw = jnp.concatenate([self.raw_frequency * step, self.raw_delta], -1)
        return decay, jax.nn.softplus(raw)

    def _blocks(self) -> tuple[_Pairs, _Pairs, Float[Array, "2 pairs"]]:
        """a, d, and the two entries of N, where a block is -aI + N and N² = -d²I."""
        decay, frequency = self._rates()
        modulus, inverse = _modulus(decay, _positive(frequency, decay))
        defective = np.arange(len(decay)) >= len(self.raw_frequency)
        upper = jnp.where(defective, modulus, -frequency)
        lower = jnp.where(defective, -frequency * (frequency * inverse), frequency)
        return decay, frequency, jnp.stack([upper, lower])


def _positive(frequency: _Pairs, decay: _Pairs) -> _Pairs:
    """At least a size that is far below round-off, but enough to divide by."""
    return jnp.maximum(frequency, 1e-10 * lax.stop_gradient(decay))


@jax.custom_jvp
def _modulus(decay: _Pairs, frequency: _Pairs) -> tuple[_Pairs, _Pairs]:
    """√(a² + d²) and its inverse. Each reused quotient is a kernel to compile."""
    scale = 1 / (decay + frequency)
    inverse = scale / jnp.sqrt((scale * decay) ** 2 + (scale * frequency) ** 2)
    return 1 / inverse, inverse


@_modulus.defjvp
def _modulus_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    modulus, inverse = _modulus(*primals)
    tangent = (primals[0] * inverse) * tangents[0] + (primals[1] * inverse) * tangents[1]
    return (modulus, inverse), (tangent, -inverse * (inverse * tangent))


def frequency_step(rotations: int) -> float:
    """What a stored frequency is multiplied by, which sets how far an update moves it.

    A usual update turns the phase at a long lag by radians. So the more rotations there are
    to cover the frequencies, the less each moves. A power of two adds no rounding.
    """
    return 0.5 ** (max(rotations, 1).bit_length() - 1)


def _initial_rates(
    rotations: int, defective: int, slowest: float
) -> tuple[Float[np.ndarray, " pairs"], Float[np.ndarray, " pairs"]]:
    """Decay rates and frequencies per shortest timescale, rotations first.

    Rotations are a Fourier basis: their frequencies are evenly spaced up to the Nyquist
    limit, and they decay slowly enough for neighbours to be told apart. That is what
    recalls a delayed input. Near-defective blocks cover the timescales geometrically.
    """
    index = np.arange(rotations)
    spacing = math.pi / max(rotations, 1)
    fastest = float(np.clip(spacing / math.pi, slowest, 1))
    # Multiples of the golden ratio give every band of frequencies every decay rate.
    position = index * (math.sqrt(5) - 1) / 2 % 1
    decay = slowest * (fastest / slowest) ** position
    smooth = np.geomspace(slowest, 1, defective)
    return np.append(decay, smooth), np.append((index + 0.5) * spacing, smooth)


class PairFlow(AbstractFlow):
    """A - I = e₀I + e₁N, and K = (A - I)J⁻¹, where J is always well conditioned.

    A vector holds the first states of all pairs and then the second ones, since
    arithmetic on interleaved pairs does not vectorise.
    """

    decay: _Pairs
    frequency: _Pairs
    coupling: Float[Array, "2 pairs"]
    time_unit: float = eqx.field(static=True)
    spare: int = eqx.field(static=True, default=0)  # pairs at the end that stay at rest

    def _for_rows(self) -> "PairFlow":
        """With spare pairs to fill a CPU's last vector, if that is at least half full.

        XLA would take the pairs in it one by one.
        """
        spare = -len(self.decay) % _VECTOR
        if not 0 < spare <= _VECTOR // 2 < len(self.decay):
            return self
        decay, frequency = (
            jnp.pad(rate, (0, spare), constant_values=1)
            for rate in (self.decay, self.frequency)
        )
        coupling = jnp.pad(self.coupling, [(0, 0), (0, spare)])
        return PairFlow(decay, frequency, coupling, self.time_unit, spare)

    def pack(self, x: Float[Array, " states"]) -> Vector:
        x = x.reshape(-1, 2).T
        return jnp.pad(x, [(0, 0), (0, self.spare)]) if self.spare else x

    def unpack(self, x: Vector) -> Float[Array, " states"]:
        return x[:, : x.shape[1] - self.spare].T.ravel()

    def transition(self, dt: Scalar, *, shared: bool) -> _Transition:
        return damped_oscillation(self.decay, self.frequency, in_unit(dt, self.time_unit))

    def _as_shared(self, transition: _Transition, dt: Scalar) -> _Transition:
        return transition

    def _with_slopes(self, transition: _Transition, dt: Scalar) -> _Transition:
        dt = in_unit(dt, self.time_unit)
        return with_slopes(self.decay, self.frequency, dt, *transition)

    def change(self, transition: _Transition, x: Vector) -> Vector:
        even, odd = map(_for_both, transition)
        return even * x + odd * self.coupling * x[::-1]

    def source(self, b: Vector) -> Vector:
        return self._held((jnp.ones_like(self.decay), jnp.zeros_like(self.decay)), b)

    def integral(self, transition: _Transition, source: Vector) -> Vector:
        return self.change(transition, source)

    def _held(self, transition: _Transition, b: Vector) -> Vector:
        rates = self.decay, self.frequency, _modulus(self.decay, self.frequency)[1]
        return self.change(_over_generator(transition, *rates), self.time_unit * b)


def _over_generator(
    transition: _Transition, a: _Pairs, d: _Pairs, inverse: _Pairs
) -> _Transition:
    """Its product with J⁻¹ = -(aI + N) / (a² + d²), which has the same form."""
    even, odd = transition
    return (
        (odd * d * (d * inverse) - even * (a * inverse)) * inverse,
        -(even + odd * a) * inverse * inverse,
    )


@jax.custom_jvp
def _for_both(values: _Pairs) -> Float[Array, "2 pairs"]:
    return jnp.broadcast_to(values, (2, len(values)))


# The gradient is then one addition, and not a slow reduction over an axis of two.
_for_both.defjvps(lambda tangent, *_: jnp.stack([tangent, tangent]))
