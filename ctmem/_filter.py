"""The continuous-discrete Kalman filter over a generator."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ._generators.base import AbstractGenerator
from ._generators.block_diagonal import BlockDiagonal
from ._generators.dense import DenseGenerator
from ._generators.pairs import ModePairs, PairFlow
from ._numerics.gramian import step_with_noise
from ._numerics.kalman import condition
from ._numerics.wide import in_float64
from ._steps import as_real, guard_dt, prepare_dt

_Vector = Float[Array, " states"]
_Matrix = Float[Array, "states states"]


class Belief(NamedTuple):
    """A Gaussian state: its `mean` and its `covariance`.

    !!! example

        ```python
        kalman = ctmem.KalmanFilter([[-0.1]], [[1.0]], diffusion=0.2, noise=0.01)
        result = kalman(np.ones((5, 1)), state=ctmem.Belief(np.zeros(1), 100 * np.eye(1)))
        ```
    """

    mean: Any
    covariance: Any


class Filtered(NamedTuple):
    """The result of [`ctmem.KalmanFilter`][].

    **Attributes:**

    - `means`: of the state after each row, with shape (time, states).
    - `predictions`, `variances`: of each row's outputs, noise included, from the rows
        before it. Their shape is (time, out_size).
    - `log_likelihood`: of all the values that were seen.
    - `state`: the [`ctmem.Belief`][] after the last row.

    !!! example

        ```python
        kalman = ctmem.KalmanFilter([[-0.1]], [[1.0]], diffusion=0.2, noise=0.01)
        result = kalman(np.ones((5, 1)))
        assert result.means.shape == result.predictions.shape == (5, 1)
        ```
    """

    means: Float[Array, "*time states"]
    predictions: Float[Array, "*time out_size"]
    variances: Float[Array, "*time out_size"]
    log_likelihood: Float[Array, "*batch"]
    state: Belief


class KalmanFilter(eqx.Module):
    r"""Estimates the state of $dx = Jx\,dt + dw$ from $y = Cx + v$, seen at any times.

    A step of length $\Delta$ adds the covariance
    $\int_0^\Delta e^{sJ}We^{sJ^T}ds$, exactly and for any $J$. A row costs $N^2$
    operations if the generator is made of [`ctmem.ModePairs`][] and $W$ is diagonal, and
    else $N^3$.

    The arithmetic is in float64 whatever JAX is set to, and results have JAX's default
    dtype. With 64 bits off, gradients are of the first order and in reverse mode only.

    !!! example

        ```python
        swing = ctmem.ModePairs.from_rates([0.1], [1.0])
        kalman = ctmem.KalmanFilter(swing, [[1.0, 0.0]], diffusion=0.2, noise=0.01)
        result = kalman(np.array([[1.0], [np.nan], [0.2]]), np.array([0.0, 0.3, 1.1]))
        ```
    """

    generator: AbstractGenerator
    readout: Any
    diffusion: Any
    noise: Any

    def __init__(
        self,
        generator: Any,
        readout: Any,
        *,
        diffusion: Any,
        noise: Any,
    ):
        """**Arguments:**

        - `generator`: a generator, or the matrix $J$.
        - `readout`: $C$, of shape (out_size, states).
        - `diffusion`: $W$, the covariance that $w$ gains per unit of `dt`: a matrix, its
            diagonal, or one number.
        - `noise`: the positive variance of $v$, as one number or one for each output.
        """
        if not isinstance(generator, AbstractGenerator):
            matrix = as_real("generator", generator) * 1.0
            dense = DenseGenerator(np.zeros(matrix.shape))
            generator = eqx.tree_at(lambda g: g.weight, dense, matrix)  # not yet rounded
        self.generator, size = generator, generator.state_size
        self.readout = as_real("readout", readout)
        if self.readout.ndim != 2 or self.readout.shape[1] != size:
            raise ValueError(
                f"`readout` must have shape (out_size, {size}), got {self.readout.shape}."
            )
        self.readout = _as_floats("readout", readout, [self.readout.shape])
        self.diffusion = _as_variances("diffusion", diffusion, [(), (size,), (size, size)])
        self.noise = _as_variances("noise", noise, [(), (len(self.readout),)])
        if isinstance(self.noise, np.ndarray) and not self.noise.all():
            raise ValueError(f"`noise` must be positive, got {noise}.")

    def __call__(
        self, ys: Any, dt: Any = 1.0, state: Belief | None = None, *, check: bool = True
    ) -> Filtered:
        """Filters a sequence, or the next piece of one.

        **Arguments:**

        - `ys`: of shape (time, out_size). NaN is a value that was not seen, so rows of NaN
            give forecasts.
        - `dt`, `check`: as for [`ctmem.AbstractMemory.scan`][].
        - `state`: the belief before the first row, by default a mean of 0 and a covariance
            of $I$.
        """
        size, ys, dt = self.generator.state_size, as_real("ys", ys), as_real("dt", dt)
        if (
            ys.ndim != 2
            or ys.shape[1] != len(self.readout)
            or dt.shape not in ((), ys.shape[:1])
        ):
            raise ValueError(
                f"`ys` must have shape (time, {len(self.readout)}), and `dt` must be a "
                f"scalar or have shape (time,). Got {ys.shape} and {dt.shape}."
            )
        if check and isinstance(dt, np.ndarray):
            dt, _ = prepare_dt(dt, None, np.dtype(float), True)
        elif isinstance(dt, np.ndarray):
            dt = np.where(np.isfinite(dt) & (dt >= 0), dt.astype(float), np.nan)
        else:
            dt = guard_dt(jnp.asarray(dt) * 1.0, None, check)
        mean, covariance = (np.zeros(size), np.eye(size)) if state is None else state
        state = Belief(
            _as_floats("state.mean", mean, [(size,)]),
            _as_variances("state.covariance", covariance, [(size, size)]),
        )
        return in_float64(_filter, (self, _as_floats("ys", ys, [ys.shape]), dt, state))

    def _stepper(self, longest: Any) -> Callable[[Belief, Array, Array], Filtered]:
        """One row, as `step(belief, y, dt)`, on a belief in the order of `_order()`."""
        diffusion, order = self.diffusion, self._order()
        if diffusion.ndim < 2:
            diffusion = jnp.broadcast_to(diffusion, order.shape)
        if pairs := self._pairs():
            predict = _pair_predictor(pairs, diffusion)
        else:
            matrix = jnp.diag(diffusion) if diffusion.ndim == 1 else diffusion
            predict = _dense_predictor(self.generator.matrix(), matrix, longest)
        readout = self.readout[:, order]
        noise = jnp.broadcast_to(self.noise, (len(readout),))

        def step(belief: Belief, y: Array, dt: Array) -> Filtered:
            mean, covariance = predict(belief, dt)
            expected = readout @ mean
            variances = (
                jnp.sum(readout * jax.vmap(lambda row: covariance @ row)(readout), axis=1)
                + noise
            )
            shift, covariance, density = condition(covariance, readout, noise, y - expected)
            belief = Belief(mean + shift, covariance)
            return Filtered(belief.mean, expected, variances, density, belief)

        return step

    def _pairs(self) -> list[Any]:
        """The generator's parts, if the closed form for pairs applies."""
        generator = self.generator
        parts = generator.parts if isinstance(generator, BlockDiagonal) else [generator]
        applies = self.diffusion.ndim < 2 and all(isinstance(p, ModePairs) for p in parts)
        return list(parts) if applies else []

    def _order(self) -> np.ndarray:
        """The states as the steps hold them: for pairs, first ones and then second."""
        states = np.arange(self.generator.state_size)
        return states.reshape(-1, 2).T.ravel() if self._pairs() else states


@eqx.filter_jit
def _filter(arguments: tuple[KalmanFilter, Array, Array, Belief]) -> Filtered:
    kalman, ys, dt, state = arguments
    step, order = kalman._stepper(jnp.nanmax(dt, initial=0)), kalman._order()

    @jax.checkpoint
    def advance(belief: Belief, row: Any) -> tuple[Belief, Any]:
        result = step(belief, row[0], row[1] if dt.ndim else dt)
        return result.state, result[:4]

    def arranged(belief: Belief, order: np.ndarray) -> Belief:
        return Belief(belief.mean[order], belief.covariance[order][:, order])

    rows, back = (ys, dt if dt.ndim else None), np.argsort(order)
    state, (means, expected, variances, densities) = lax.scan(
        advance, arranged(state, order), rows
    )
    return Filtered(
        means[:, back], expected, variances, densities.sum(), arranged(state, back)
    )


def _dense_predictor(J: _Matrix, diffusion: _Matrix, longest: Any) -> Callable:
    def predict(belief: Belief, dt: Array) -> Belief:
        A, added = step_with_noise(J, diffusion, dt, longest)
        covariance = A @ belief.covariance @ A.T + added
        return Belief(A @ belief.mean, (covariance + covariance.T) / 2)

    return predict


def _pair_predictor(parts: list[ModePairs], diffusion: _Vector) -> Callable:
    """A step adds to each block the part of its stationary covariance S that has faded."""
    per_part = [[rate / part.time_unit for rate in part._blocks()] for part in parts]
    decay, frequency, coupling = (
        jnp.concatenate(r, axis=-1) for r in zip(*per_part, strict=True)
    )
    flow, (upper, lower) = PairFlow(decay, frequency, coupling, 1.0), coupling
    # The solution of J S + S Jᵀ + W = 0 for each block.
    first, second = diffusion.reshape(-1, 2).T
    cross = (lower * first + upper * second) / (4 * (decay**2 + frequency**2))
    stationary = jnp.array(
        [
            [(first / 2 + upper * cross) / decay, cross],
            [cross, (second / 2 + lower * cross) / decay],
        ]
    )
    units, both = np.eye(2)[:, :, None] * np.ones(len(decay)), (0, 1)

    def product(left: Array, right: Array) -> Array:
        return left[:, :1] * right[None, 0] + left[:, 1:] * right[None, 1]

    def predict(belief: Belief, dt: Array) -> Belief:
        transition = flow.transition(dt, shared=False)
        change = jax.vmap(functools.partial(flow.change, transition), out_axes=1)(
            jnp.asarray(units)
        )
        # S - A S Aᵀ, in terms of A - I so that a short step loses nothing.
        moved = product(change, stationary)
        added = -moved - product(stationary + moved, change.swapaxes(0, 1))
        # Or XLA works out the sines again for every entry of the covariance.
        A, added = lax.optimization_barrier((units + change, added))
        # Written out by quarters, the step is one pass over the matrix.
        old = belief.covariance.reshape(2, len(decay), 2, len(decay))
        left = [
            [
                A[i, 0, :, None] * old[0, :, k] + A[i, 1, :, None] * old[1, :, k]
                for k in both
            ]
            for i in both
        ]
        new = [
            [
                left[i][0] * A[None, j, 0]
                + left[i][1] * A[None, j, 1]
                + jnp.diag(added[i, j])
                for j in both
            ]
            for i in both
        ]
        return Belief(product(A, belief.mean.reshape(2, 1, -1)).ravel(), jnp.block(new))

    return predict


def _as_floats(name: str, value: Any, shapes: list[tuple[int, ...]]) -> Any:
    array = as_real(name, value)
    if array.shape not in shapes:
        raise ValueError(f"`{name}` must have a shape among {shapes}, got {array.shape}.")
    return array if eqx.is_inexact_array(array) else array.astype(float)


def _as_variances(name: str, value: Any, shapes: list[tuple[int, ...]]) -> Any:
    array = _as_floats(name, value, shapes)
    if isinstance(array, np.ndarray):
        diagonal = np.diag(array) if array.ndim == 2 else array
        if not (np.isfinite(array).all() and np.all(diagonal >= 0)):
            raise ValueError(f"`{name}` must hold finite variances, none negative.")
    return array
