"""The usual ways to run the same layers, and other libraries' layers."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import jax.scipy.linalg
import scipy.fft
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

import ctmem

from .timing import Layer

Sequence = Float[Array, "time width"]


def _compose(first: Any, second: Any) -> tuple[Array, Array]:
    return first[0] * second[0], second[0] * first[1] + second[1]


class Projections(eqx.Module):
    """A linear layer with no recurrence at all, which nothing can beat."""

    layer: ctmem.AbstractLinearMemory

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        system = self.layer.state_space()
        assert system.held is not None and system.feedthrough is not None
        return (us @ system.held.T) @ system.readout.T + us * system.feedthrough[None]


class Traffic(eqx.Module):
    """Du alone: it reads the inputs and writes the outputs, and the same for gradients."""

    layer: ctmem.AbstractLinearMemory

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        weight = self.layer.state_space().feedthrough
        assert weight is not None
        # Or XLA fuses it with the loss, and the outputs never reach memory.
        return lax.optimization_barrier((us * weight[None]).astype(us.dtype))


def _diagonal(
    layer: ctmem.SpectralMemory,
    us: Sequence,
    dt: Any,
    solve: Callable[[Array, Array], Array],
) -> Sequence:
    """A layer of rotations with one complex state for each, and real projections.

    On even steps it discretises once and folds K into the projection. `solve` gives the
    states from the logarithms of the decays, and the drives.
    """
    system = layer.state_space()
    assert system.held is not None and system.feedthrough is not None
    rates = system.generator.eigenvalues()[None, ::2]
    weight = lax.complex(system.held[::2], system.held[1::2]).T / rates
    exponents = rates * jnp.reshape(dt, (-1, 1)).astype(rates.dtype)

    def project(weight: Array) -> Array:
        parts = us @ jnp.concatenate([weight.real, weight.imag], axis=1)
        return lax.complex(*jnp.split(parts, 2, axis=1))

    change = jnp.exp(exponents) - 1
    xs = solve(
        exponents, project(weight) * change if jnp.ndim(dt) else project(weight * change)
    )
    readout = jnp.concatenate([system.readout[:, ::2], system.readout[:, 1::2]], axis=1)
    states = jnp.concatenate([xs.real, xs.imag], axis=1)
    return states @ readout.T + us * system.feedthrough[None]


class AssociativeScan(eqx.Module):
    """A `SpectralMemory` of rotations, as a diagonal complex `lax.associative_scan`."""

    layer: ctmem.SpectralMemory

    def __call__(
        self, us: Sequence, dt: Any, mask: Any = None, reset: Any = None
    ) -> Sequence:
        if self.layer.selector is not None:
            dt = dt * jax.nn.softplus(us @ self.layer.selector) / math.log(2)

        def solve(exponents: Array, drives: Array) -> Array:
            decays = jnp.broadcast_to(jnp.exp(exponents), drives.shape)
            if mask is not None:
                decays = jnp.where(mask[:, None], decays, 1)
                drives = jnp.where(mask[:, None], drives, 0)
            if reset is not None:
                decays = jnp.where(reset[:, None], 0, decays)
            return lax.associative_scan(_compose, (decays, drives))[1]

        ys = _diagonal(self.layer, us, dt, solve)
        return ys if mask is None else jnp.where(mask[:, None], ys, 0)


class PairConvolution(eqx.Module):
    """The same layer on even steps, as an FFT convolution of each state."""

    layer: ctmem.SpectralMemory

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        def solve(exponents: Array, drives: Array) -> Array:
            kernel = jnp.exp(exponents.T * jnp.arange(len(us), dtype=jnp.float32)[None])
            padded = scipy.fft.next_fast_len(2 * len(us) - 1)
            spectrum = jnp.fft.fft(drives.T, padded) * jnp.fft.fft(kernel, padded)
            return jnp.fft.ifft(spectrum)[:, : len(us)].T

        return _diagonal(self.layer, us, dt, solve)


class StackOfScans(eqx.Module):
    """A `Stack` whose memories are associative scans."""

    stack: Any

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        hs = jax.vmap(self.stack.encoder)(us)
        for block in self.stack.blocks:
            ys = AssociativeScan(block.memory)(jax.vmap(block.norm)(hs), dt)
            hs = hs + jax.nn.glu(jax.vmap(block.mixer)(jax.nn.gelu(ys)))
        return jax.vmap(self.stack.decoder)(hs)


class BankConvolution(eqx.Module):
    """A `FractionalMemory` on even steps, as an FFT convolution with one shared kernel."""

    layer: ctmem.FractionalMemory

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        bank, length = self.layer.generator, len(us)
        decays = jnp.exp(-jnp.outer(jnp.arange(length) * dt, bank.rates()))
        kernel = decays @ (bank.shares() * -jnp.expm1(-dt * bank.rates()))
        padded = scipy.fft.next_fast_len(2 * length - 1, real=True)
        spectrum = (
            jnp.fft.rfft((us - us[:1]).T, padded) * jnp.fft.rfft(kernel, padded)[None]
        )
        return read_bank(
            self.layer, us, jnp.fft.irfft(spectrum, padded)[:, :length].T + us[:1]
        )


class BankScan(eqx.Module):
    """A `FractionalMemory` as a `lax.associative_scan`, with decays shared by channels."""

    layer: ctmem.FractionalMemory

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        bank = self.layer.generator
        steps = jnp.broadcast_to(dt, len(us))
        decays = jnp.exp(-jnp.outer(steps, bank.rates()))[:, :, None]
        jumps = jnp.diff(us, axis=0, prepend=us[:1])
        _, modes = lax.associative_scan(_compose, (decays, decays * jumps[:, None]))
        return read_bank(self.layer, us, us - jnp.einsum("m,tmc->tc", bank.shares(), modes))


def read_bank(layer: ctmem.FractionalMemory, us: Sequence, past: Sequence) -> Sequence:
    assert layer.feedthrough is not None
    return past @ layer.readout.T + us * layer.feedthrough[None]


def discretized(matrix: Array, dt: Any, columns: Array) -> tuple[Array, Array]:
    """A, and K times the columns."""
    augmented = jnp.pad(jnp.hstack([matrix, columns]), ((0, columns.shape[1]), (0, 0)))
    top = jax.scipy.linalg.expm(dt * augmented)[: len(matrix)]
    return top[:, : len(matrix)], top[:, len(matrix) :]


class DenseScan(eqx.Module):
    """A linear layer as a plain `lax.scan`, with both projections outside the loop.

    Even steps take one `expm`. Uneven steps take one for each row, of the smallest
    augmented matrix that gives K B u.
    """

    layer: ctmem.AbstractLinearMemory

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        system = self.layer.state_space()
        assert system.held is not None and system.feedthrough is not None
        matrix = system.generator.matrix()
        size, discretize = len(matrix), functools.partial(discretized, matrix)

        def even_step(x: Array, drive: Array) -> tuple[Array, Array]:
            x = x @ transition.T + drive
            return x, x

        def uneven_step(x: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            x = row[0] @ x + row[1][:, 0]
            return x, x

        if jnp.ndim(dt) == 0:
            transition, gain = discretize(dt, system.held)
            _, xs = lax.scan(even_step, jnp.zeros(size), us @ gain.T)
        else:
            rows = jax.vmap(discretize)(dt, (us @ system.held.T)[:, :, None])
            _, xs = lax.scan(uneven_step, jnp.zeros(size), rows)
        return xs @ system.readout.T + us * system.feedthrough[None]


class ResidualScan(eqx.Module):
    """A `DMDcMemory` from its random start, as a plain `lax.scan`."""

    layer: Any

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        layer, matrix = self.layer, self.layer.generator.matrix()
        us, rates = (
            jnp.pad(us, ((0, 0), (0, 1)), constant_values=1),
            jnp.array(layer.frame.rates),
        )
        discretize = functools.partial(discretized, matrix, columns=jnp.diag(rates))
        shared = None if jnp.ndim(dt) else discretize(dt)

        def step(x: Array, row: Any) -> tuple[Array, Array]:
            linear, hidden, own = row
            A, K = shared or own
            x = A @ x + K @ (linear + layer.residual(x, hidden))
            return x, x

        own = None if shared else jax.vmap(discretize)(dt)
        rows = us @ layer.input_weight.T, jax.vmap(layer.residual.encode)(us), own
        _, xs = lax.scan(step, jnp.zeros(len(matrix)), rows)
        correction = jax.vmap(layer.correction)(xs, jax.vmap(layer.correction.encode)(us))
        return xs @ layer.readout.T + us @ layer.feedthrough.T + correction


class _Discretax(eqx.Module):
    mixer: Any

    def __call__(self, us: Sequence, dt: Any) -> Sequence:
        return self.mixer(us, jr.key(0))


def discretax_mixers(width: int, states: int, key: PRNGKeyArray) -> dict[str, Layer]:
    """discretax's mixers with `states` real states (S4D: for each channel), if it is
    installed. They have no uneven steps.
    """
    if importlib.util.find_spec("discretax") is None:
        return {}
    # LRU counts complex states and LinOSS oscillators, so they get half the number.
    sizes = {"S5": states, "LRU": states // 2, "LinOSS": states // 2, "S4D": states}
    mixers: dict[str, Layer] = {}
    for name, size in sizes.items():
        module = importlib.import_module(f"discretax.sequence_mixers.{name.lower()}")
        mixer = getattr(module, f"{name}SequenceMixer")(width, key, state_dim=size)
        mixers[f"discretax {name}"] = _Discretax(mixer)
    return mixers


class DiffraxSolves(eqx.Module):
    """A spectral layer of rotations by one plain Diffrax solve for each row."""

    layer: ctmem.SpectralMemory
    tolerance: float = eqx.field(static=True)

    def __call__(
        self, us: Float[Array, "time width"], dt: Any
    ) -> Float[Array, "time width"]:
        system = self.layer.state_space()
        assert system.held is not None and system.feedthrough is not None
        J = system.generator.matrix()
        decay, turn = jnp.diag(J)[::2], jnp.diag(J, -1)[::2]

        def field(t: Any, x: Array, drive: Array) -> Array:
            return (
                jnp.array([decay * x[0] - turn * x[1], turn * x[0] + decay * x[1]]) + drive
            )

        def advance(x: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            drive, step = row
            solution: Any = diffrax.diffeqsolve(
                diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, step, step, x, drive,
                stepsize_controller=diffrax.PIDController(self.tolerance, self.tolerance),
                max_steps=512,
            )  # fmt: skip
            return solution.ys[0], solution.ys[0]

        drives = (us @ system.held.T).reshape(len(us), -1, 2).swapaxes(1, 2)
        _, xs = lax.scan(
            advance, jnp.zeros_like(drives[0]), (drives, jnp.broadcast_to(dt, len(us)))
        )
        return (
            xs.swapaxes(1, 2).reshape(len(us), -1) @ system.readout.T
            + us * system.feedthrough[None]
        )


@jax.jit
def kalman_means(J: Array, readout: Array, ys: Array, dt: Array) -> Array:
    """The textbook filter for one output and unit noises, stepped by Van Loan's method."""
    size = len(J)
    joint = jnp.block([[J, jnp.eye(size)], [jnp.zeros_like(J), -J.T]])

    def step(belief: Any, row: Any) -> Any:
        top = jax.scipy.linalg.expm(row[1] * joint)[:size]
        A = top[:, :size]
        mean, covariance = A @ belief[0], (A @ belief[1] + top[:, size:]) @ A.T
        gain = covariance @ readout / (readout @ covariance @ readout + 1)
        mean += gain * (row[0] - readout @ mean)
        return (mean, covariance - jnp.outer(gain, readout @ covariance)), mean

    return lax.scan(step, (jnp.zeros(size), jnp.eye(size)), (ys, dt))[1]
