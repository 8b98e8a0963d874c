"""Runs x' = Jx + f(x, u), exactly in J and with f held over each step.

    x ← x + (A - I)x + K f(x, u)

K weights f by the step, so this converges as the step shrinks. If f is bounded, so is the
state at any step, but for a marginal mode, which grows at most linearly with time.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._generators.base import AbstractGenerator
from .._generators.discretize import step_matrices
from .._numerics.dtypes import cast
from .._numerics.kalman import condition
from .._numerics.rounding import matmul
from .cell import choose, in_turn, scan_cell
from .changes import solve_changes
from .chunks import Outputs
from .method import Exact
from .ode import ODE, Interval, Method, scan_ode
from .products import feed_through
from .rows import Rows
from .state import LinearState
from .system import StateSpace

_Vector = Float[Array, " states"]
_Matrix = Float[Array, "states states"]
_Gaussian = tuple[_Vector, _Matrix]


class Semilinear(eqx.Module):
    """x' = Jx + drive(x, encode(u)), and y = read(x, u), each for one row."""

    generator: AbstractGenerator
    encode: Callable[[Array], Any]
    drive: Callable[[_Vector, Any], _Vector]
    read: Callable[[_Vector, Array], Array]
    jump: Callable[[Array], _Vector] | None = None  # added after a step, on the ODE path


def scan_semilinear(
    system: Semilinear, rows: Rows, state: Any, method: Method
) -> tuple[Outputs, Any]:
    """The outputs and the final state."""
    if isinstance(method, ODE):
        initial = LinearState(jnp.zeros(system.generator.state_size, rows.us.dtype))
        return scan_ode(_integrator(system), initial, rows, state, method)
    prepare, change = _steps(system, rows)
    sweep = functools.partial(solve_changes, change)
    return scan_cell(sweep, rows, state, method, prepare, jax.vmap(system.read))


def _integrator(system: Semilinear) -> Callable:
    product = _product(system.generator)

    def field(x: _Vector, u: Array) -> _Vector:
        return product(x) + system.drive(x, system.encode(u))

    def advance(
        state: LinearState, u: Array, interval: Interval
    ) -> tuple[LinearState, Array]:
        x = interval.solve(field, state.x + state.error)
        x = x if system.jump is None else x + system.jump(u)
        return LinearState(x), system.read(x, u)

    return advance


def _product(generator: AbstractGenerator) -> Callable[[_Vector], _Vector]:
    """x ↦ Jx. A dense J has a dense gradient in every stage of a solver's step."""
    J = jnp.asarray(generator.matrix())
    # Not inherited, since a subclass may have another matrix.
    if not vars(type(generator)).get("_is_ring") or len(J) < 3:
        return lambda x: matmul(J.astype(x.dtype), x)
    own = np.arange(len(J))
    bands = [J[own, np.roll(own, k)] for k in (-1, 0, 1)]

    def product(x: _Vector) -> _Vector:
        above, diagonal, below = cast(bands, x.dtype)
        return above * jnp.roll(x, -1) + diagonal * x + below * jnp.roll(x, 1)

    return product


def as_semilinear(system: StateSpace) -> Semilinear:
    """A linear system, for the ODE path."""
    held, impulse, readout = system.held, system.impulse, system.readout
    return Semilinear(
        system.generator,
        lambda u: u,
        lambda x, u: jnp.zeros_like(x) if held is None else held @ u,
        lambda x, u: (
            readout @ x + feed_through(system.feedthrough, u[None], len(readout))[0]
        ),
        None if impulse is None else lambda u: impulse @ u,
    )


def filter_semilinear(
    system: Semilinear,
    rows: Rows,
    prior: _Gaussian,
    diffusion: Callable[[Array], _Vector],
    noise: Float[Array, " out_size"],
) -> tuple[Outputs, _Gaussian]:
    """An extended Kalman filter over rows of [y, u]: its innovations, and its last belief.

    A step of dt adds the variances `diffusion(dt)`. NaN in y is a value not seen, and NaN
    in u returns to the `prior`.
    """
    size = len(noise)
    prepare_step, change = _steps(system, rows)
    # Enough to keep a covariance positive through its own rounding.
    jitter = 4 * jnp.finfo(rows.us.dtype).eps

    def prepare(rows: Rows) -> Any:
        ys, us = jnp.split(rows.us, [size], axis=1)
        known = ~jnp.isnan(us).any(axis=1)
        us = jnp.nan_to_num(us)
        return prepare_step(rows.with_inputs(us)), ys, us, known, rows.elapsed()

    def cell(belief: _Gaussian, item: Any) -> tuple[_Gaussian, Array]:
        (x, covariance), (step, y, u, known, dt) = belief, item
        x, slope = _with_jacobian(lambda x: x + change(x, step), x)
        covariance = matmul(matmul(slope, covariance), slope.T)
        covariance += jnp.diag(diffusion(dt) + jitter * jnp.diag(covariance))
        expected, readout = _with_jacobian(lambda x: system.read(x, u), x)
        shift, covariance, _ = condition(covariance, readout, noise, y - expected)
        return choose(known, (x + shift, covariance), prior), y - expected

    return scan_cell(in_turn(cell, prior), rows, prior, Exact(chunk_size=4096), prepare)


def _steps(system: Semilinear, rows: Rows) -> tuple[Callable, Callable]:
    """What gives a chunk's items, and what gives the change of x over an item."""
    size = system.generator.state_size
    flow = system.generator.flow(jnp.nan_to_num(lax.stop_gradient(rows.elapsed())).max())

    def matrices(dt: Array) -> Float[Array, "both states"]:
        return jnp.hstack(step_matrices(flow, size, dt, shared=rows.is_even)).T

    shared = matrices(rows.dt) if rows.is_even else None

    def prepare(rows: Rows) -> Any:
        own = None if rows.is_even else jax.vmap(matrices)(rows.dt)
        return own, jax.vmap(system.encode)(rows.us)

    def change(x: _Vector, item: Any) -> _Vector:
        own, encoded = item
        both = jnp.concatenate([x, system.drive(x, encoded)])
        return matmul(both, own if shared is None else shared)

    return prepare, change


def _with_jacobian(function: Callable[[Array], Array], x: _Vector) -> tuple[Array, Array]:
    value, linear = jax.linearize(function, x)
    return value, jax.vmap(linear, out_axes=1)(jnp.eye(len(x), dtype=x.dtype))
