"""The usual sequence layers. Each gives the outputs of its last `count` rows.

`horizon` is the length of the task, which they may use as ctmem uses `timescales`.
"""

import abc
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import scipy.fft
from jax import lax
from jaxtyping import Array, Complex, Float, PRNGKeyArray

_Inputs = Float[Array, "time in_size"]
_Outputs = Float[Array, "count out_size"]


def _states(advance: Callable, start: Array, inputs: Array) -> Array:
    return lax.scan(lambda x, u: (new := advance(x, u), new), start, inputs)[1]


class AbstractBaseline(eqx.Module):
    @abc.abstractmethod
    def __call__(self, us: _Inputs, count: int) -> _Outputs: ...

    @abc.abstractmethod
    def spectral_radius(self) -> float | None:
        """Of one step, if the layer is linear."""


class GRU(AbstractBaseline):
    """Equinox's cell, whose update gates start with timescales up to the horizon
    (Tallec and Ollivier, 2018).
    """

    cell: eqx.nn.GRUCell

    def __init__(self, in_size: int, size: int, horizon: int, key: PRNGKeyArray):
        cell_key, gate_key = jr.split(key)
        keep = jnp.log(jr.uniform(gate_key, (size,), minval=1, maxval=horizon))
        cell = eqx.nn.GRUCell(in_size, size, key=cell_key)
        bias = jnp.zeros(3 * size).at[size : 2 * size].set(keep)
        self.cell = eqx.tree_at(lambda cell: cell.bias, cell, bias)

    def __call__(self, us: _Inputs, count: int) -> _Outputs:
        start = jnp.zeros(self.cell.hidden_size)
        return _states(lambda h, u: self.cell(u, h), start, us)[-count:]

    def spectral_radius(self) -> None:
        return None


class S4D(AbstractBaseline):
    """S4D-Lin (Gu et al., 2022): `size` channels, each with 32 complex modes, a trained
    step and a zero-order hold, applied as a convolution.
    """

    encoder: eqx.nn.Linear
    log_step: Float[Array, "channels 1"]
    log_decay: Float[Array, "channels modes"]
    frequency: Float[Array, "channels modes"]
    readout: Float[Array, "2 channels modes"]
    skip: Float[Array, "1 channels"]

    def __init__(self, in_size: int, size: int, horizon: int, key: PRNGKeyArray):
        keys = jr.split(key, 4)
        self.encoder = eqx.nn.Linear(in_size, size, use_bias=False, key=keys[0])
        # The published range, 0.001 to 0.1, suits about 1,000 rows.
        self.log_step = jr.uniform(
            keys[1], (size, 1), minval=-math.log(max(horizon, 20)), maxval=math.log(0.1)
        )
        self.log_decay = jnp.full((size, 32), math.log(0.5))
        self.frequency = jnp.tile(jnp.pi * jnp.arange(32.0), (size, 1))
        self.readout = jr.normal(keys[2], (2, size, 32)) * 0.5**0.5
        self.skip = jr.normal(keys[3], (1, size))

    def rates(self) -> Complex[Array, "channels modes"]:
        return lax.complex(-jnp.exp(self.log_decay), self.frequency)

    def kernel(self, length: int) -> Float[Array, "channels time"]:
        exponents = self.rates() * jnp.exp(self.log_step)
        weights = lax.complex(*self.readout) * jnp.expm1(exponents) / self.rates()
        # A lag is a coarse one plus a fine one, which saves most of the exponentials.
        lags = np.arange(math.isqrt(length) + 1.0)[None, None]
        coarse, fine = (jnp.exp(exponents[..., None] * s * lags) for s in (lags.size, 1))
        kernel = jnp.einsum("cm,cmi,cmj->cij", weights, coarse, fine)
        return 2 * kernel.real.reshape(len(kernel), -1)[:, :length]

    def __call__(self, us: _Inputs, count: int) -> _Outputs:
        xs, kernel = jax.vmap(self.encoder)(us), self.kernel(len(us))
        if count == 1:
            ys = jnp.einsum("ct,ci,ti->c", kernel[:, ::-1], self.encoder.weight, us)[None]
        else:
            padded = scipy.fft.next_fast_len(len(us) + count - 1, real=True)
            spectrum = jnp.fft.rfft(xs.T, padded) * jnp.fft.rfft(kernel, padded)
            ys = jnp.fft.irfft(spectrum, padded)[:, len(us) - count : len(us)].T
        return ys + self.skip * xs[-count:]

    def spectral_radius(self) -> float:
        return float(jnp.exp(self.rates().real * jnp.exp(self.log_step)).max())


class Dense(AbstractBaseline):
    """x ← Ax + Bu with a free A, which starts as a random rotation that fades over the
    horizon. A is stored scaled up, since a usual update of it would overflow the state.
    """

    weight: Float[Array, "states states"]
    encoder: eqx.nn.Linear
    horizon: int = eqx.field(static=True)

    def __init__(self, in_size: int, size: int, horizon: int, key: PRNGKeyArray):
        matrix_key, input_key = jr.split(key)
        self.horizon = horizon
        self.weight = jr.orthogonal(matrix_key, size) * math.exp(-1 / horizon) * horizon
        self.encoder = eqx.nn.Linear(in_size, size, use_bias=False, key=input_key)

    def __call__(self, us: _Inputs, count: int) -> _Outputs:
        matrix = self.weight.T / self.horizon
        drives = jax.vmap(self.encoder)(us) * math.sqrt(6 / self.horizon)
        start = jnp.zeros(len(matrix))
        return _states(lambda x, b: x @ matrix + b, start, drives)[-count:]

    def spectral_radius(self) -> float:
        return float(np.abs(np.linalg.eigvals(self.weight)).max()) / self.horizon
