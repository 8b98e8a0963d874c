"""Responses, steady states and modes of linear layers.

Everything is worked out in float64, whatever JAX is set to, and returned as NumPy arrays.
"""

__lazy_modules__ = ["lineax"]

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, PyTree

from ._arguments import as_positive
from ._engine.history import HistoryState
from ._engine.products import collect, feed_through
from ._engine.state import LinearState
from ._engine.system import StateSpace
from ._generators.base import AbstractGenerator
from ._generators.discretize import step_matrices
from ._identify.dmdc import DMDcFit
from ._layers.dmdc import DMDcMemory
from ._layers.fractional import FractionalMemory
from ._layers.linear import AbstractLinearMemory
from ._modes import ModeTable
from ._numerics.bordered import solve_bordered
from ._numerics.dtypes import cast, working_dtype
from ._steps import as_real

_Response = Float[np.ndarray, "*times out_size in_size"]
_Step = float | int | None


class _Linear(NamedTuple):
    """A system from B to C, and how its response and the input make a layer's output."""

    generator: AbstractGenerator
    B: Array
    C: Array
    mixer: Array | None  # for a bank that every channel shares
    D: Array

    def outputs(self, response: Any, direct: Any) -> np.ndarray:
        """`direct` is the share of D in each."""
        mixed = np.asarray(response) * (1 if self.mixer is None else np.asarray(self.mixer))
        return mixed + np.multiply.outer(direct, np.asarray(self.D))


def _on_host[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):  # pyright: ignore[reportAttributeAccessIssue]
            name = function.__name__.lstrip("_")
            raise ValueError(f"Call `ctmem.{name}` outside `jit` and `grad`.")
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapped


@_on_host
def impulse_response(layer: Any, times: Any, dt: _Step = None) -> _Response:
    r"""$Ce^{tJ}B$: each output at a time $t$ after a pulse of unit area in each input.

    The pulse that $D$ passes on at $t = 0$ is left out.

    **Arguments:**

    - `layer`: a linear layer, or a [`ctmem.StateSpace`][].
    - `times`: any array of times from 0, in the unit of `dt`.
    - `dt`: if given, the pulse is instead one row of 1 with this step, and $t$ counts from
        that row's end, where $D$ is included. A layer with an impulse input needs it.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        assert ctmem.impulse_response(layer, np.linspace(0, 9, 50)).shape == (50, 2, 3)
        ```
    """
    system, times = _linear(layer, dt), _as_points("times", times)
    kick = system.B if dt is None else _matrices(system.generator, dt)[1] @ system.B
    response = _propagate(system, kick, times.ravel(), False)
    direct = (times == 0) * float(dt is not None)
    return system.outputs(response.reshape(times.shape + response.shape[1:]), direct)


@_on_host
def step_response(layer: Any, times: Any, dt: _Step = None) -> _Response:
    """$CK(t)B + D$: each output at a time $t$ after each input went from 0 to 1.

    Arguments are as for [`ctmem.impulse_response`][]. `dt` matters only to a layer with an
    impulse input, whose rows it spaces.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        assert ctmem.step_response(layer, np.arange(50.0)).shape == (50, 2, 3)
        ```
    """
    system, times = _linear(layer, dt), _as_points("times", times)
    response = _propagate(system, system.B, times.ravel(), True)
    response = response.reshape(times.shape + response.shape[1:])
    return system.outputs(response, np.ones(times.shape))


@_on_host
def frequency_response(
    layer: Any, frequencies: Any, dt: _Step = None
) -> Complex[np.ndarray, "*frequencies out_size in_size"]:
    r"""$C(i\omega I - J)^{-1}B + D$, the complex gain from each input to each output.

    **Arguments:**

    - `layer`: a linear layer, or a [`ctmem.StateSpace`][].
    - `frequencies`: any array of $\omega \ge 0$, in radians per unit of `dt`. At 0 the gain
        is that of [`ctmem.steady_state`][], which may not exist.
    - `dt`: if given, the gain is instead that between samples on even steps of this length.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        gains = np.abs(ctmem.frequency_response(layer, [0.01, 0.1, 1.0]))
        assert gains.shape == (3, 2, 3)
        ```
    """
    system, frequencies = _linear(layer, dt), _as_points("frequencies", frequencies)
    flat, J = frequencies.ravel(), system.generator.matrix()
    if dt is None:
        shifts, matrix, right = 1j * flat, J, system.B
    else:
        # z - A is (z - 1) - (A - I), in which neither term loses a slow mode.
        (matrix, integral), shifts = (
            _matrices(system.generator, dt),
            np.expm1(1j * flat * dt),
        )
        right = integral @ system.B
    response = np.array(_resolve(matrix, right, system.C, shifts))
    response *= 1 if dt is None else (1 + shifts)[:, None, None]
    if (flat == 0).any():
        response[flat == 0] = system.C @ _equilibrium(J, system.B, working_dtype(layer))
    if (poles := ~np.isfinite(response).all(axis=(1, 2))).any():
        raise ValueError(
            f"No steady state exists at the frequency {flat[poles][0]}, which is that of a "
            "mode that never decays."
        )
    response = response.reshape(frequencies.shape + response.shape[1:])
    return system.outputs(response, np.ones(frequencies.shape))


def steady_state(
    layer: Any, u: Any, dt: _Step = None
) -> tuple[Float[np.ndarray, " out_size"], PyTree]:
    """The output and the state that a constant input `u` leads to from rest.

    Where $J$ is singular, the solve is bordered with its null vectors. If `u` feeds an
    integrator, or a mode does not decay, there is no steady state, and that is an error.
    `layer` and `dt` are as for [`ctmem.step_response`][].

    !!! example

        ```python
        layer = ctmem.CyclicMemory(3, 2, 8, key=jr.key(0))
        y, state = ctmem.steady_state(layer, np.ones(3))
        assert np.allclose(layer.step(np.ones(3), 5.0, state)[0], y, rtol=1e-4)
        ```
    """
    dtype = working_dtype(layer)
    y, x = _steady_state(layer, u, dt, dtype)
    x = jnp.asarray(x, dtype)
    if isinstance(layer, FractionalMemory):
        return y, HistoryState(layer.init_state().modes, x, jnp.array(True))
    return y, LinearState(x)


@_on_host
def _steady_state(
    layer: Any, u: Any, dt: _Step, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    system, u = _linear(layer, dt), np.asarray(as_real("u", u), float)
    if u.shape != system.D.shape[1:]:
        raise ValueError(f"`u` must have shape {system.D.shape[1:]}, got {u.shape}.")
    if system.mixer is not None:
        return system.outputs(1.0, 1.0) @ u, u
    J = system.generator.matrix()
    x = np.asarray(
        _equilibrium(J, system.B @ u[:, None], dtype, np.abs(system.B) @ np.abs(u))
    )[:, 0]
    values, nullity = (
        modes(system.generator).eigenvalues,
        _null_spaces(J, dtype)[0].shape[1],
    )
    values = values[np.argsort(np.abs(values))][nullity:]
    if (np.real(values) >= -1e-14 * np.abs(values)).any():
        raise ValueError("No steady state exists, since a mode grows or swings for ever.")
    return np.asarray(system.C @ x + system.D @ u), x


@_on_host
def modes(layer: Any) -> ModeTable:
    """The rate, frequency and half-life of each mode of a layer or a generator.

    !!! example

        ```python
        print(ctmem.modes(ctmem.SpectralMemory(3, 2, 8, key=jr.key(0))))
        ```
    """
    if isinstance(layer, DMDcFit):
        return layer.modes()
    generator = getattr(layer, "generator", layer)
    if not isinstance(generator, AbstractGenerator):
        raise ValueError(
            f"`layer` must be a memory or a generator, got {type(layer).__name__}. In a "
            "stack, take `stack.blocks[k].memory`."
        )
    values = np.asarray(_widened(generator).eigenvalues())
    # A solver may leave a real eigenvalue just below the axis, where it would be dropped.
    return ModeTable._of(
        np.where(np.abs(np.imag(values)) < 1e-14 * np.abs(values), np.real(values), values)
    )


def spectral_radius(layer: Any, dt: float | int = 1.0) -> float:
    r"""The largest $|e^{\Delta\lambda}|$ of a layer or a generator, for a step of `dt`.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        assert ctmem.spectral_radius(layer, 0.5) < 1
        ```
    """
    if isinstance(layer, DMDcFit):
        raise ValueError("A fit has only its own step. Take `abs(fit.eigenvalues[0])`.")
    return math.exp(-as_positive("dt", dt, or_zero=True) * modes(layer).rate[0])


def _widened(tree: PyTree) -> PyTree:
    return cast(tree, np.dtype(float))


def _linear(layer: Any, dt: _Step) -> _Linear:
    dt = None if dt is None else as_positive("dt", dt)
    if isinstance(layer, FractionalMemory):
        layer, identity = _widened(layer), jnp.eye(layer.in_size)
        bank, direct = layer.generator, layer._read(identity, identity).T
        mixer = -layer._read(0 * identity, identity).T
        return _Linear(bank, bank.rates()[:, None], bank.shares()[None], mixer, direct)
    if isinstance(layer, AbstractLinearMemory) and layer.selector is None:
        layer = _widened(layer).state_space()
    if not isinstance(layer, StateSpace):
        remedy = "Take one memory, as `stack.blocks[k].memory`."
        if isinstance(layer, AbstractLinearMemory | DMDcMemory):
            remedy = "`layer.state_space()` is its linear part."
        elif isinstance(layer, DMDcFit):
            remedy = "`ctmem.DMDcMemory.from_data(...).state_space()` is a fit's."
        raise ValueError(
            f"`layer` must be a linear layer or a `StateSpace`, got "
            f"{type(layer).__name__}. {remedy}"
        )
    system = _widened(layer)
    B = 0.0 if system.held is None else system.held
    if system.impulse is not None:
        if dt is None:
            raise ValueError(
                "A layer with an impulse input needs `dt`, the step of its rows."
            )
        # The held input that has the same effect over one step.
        B += _solve(_matrices(system.generator, dt)[1], system.impulse)
    B = jnp.asarray(B)
    D = feed_through(system.feedthrough, jnp.eye(B.shape[1]), len(system.readout)).T
    return _Linear(system.generator, B, system.readout, None, D)


def _as_points(name: str, values: Any) -> np.ndarray:
    points = np.asarray(as_real(name, values), float)
    if not np.all(np.isfinite(points) & (points >= 0)):
        raise ValueError(f"`{name}` must be finite and not negative.")
    return points


def _matrices(generator: AbstractGenerator, dt: float | int) -> tuple[Array, Array]:
    """A - I and K."""

    def matrices(generator: AbstractGenerator, dt: Array) -> tuple[Array, Array]:
        return step_matrices(generator.flow(dt), generator.state_size, dt, shared=True)

    return eqx.filter_jit(matrices)(generator, jnp.asarray(float(dt)))


@eqx.filter_jit
def _propagate(system: _Linear, B: Array, times: Array, integrated: bool) -> Array:
    flow = system.generator.flow(times.max(initial=0))
    columns, C = jax.vmap(flow.pack)(B.T), jax.vmap(flow.pack)(system.C)

    def at(time: Array) -> Array:
        transition = flow.transition(time, shared=False)

        def move(b: Array) -> Array:
            if integrated:
                return flow.integral(transition, flow.source(b))
            return b + flow.change(transition, b)

        return collect(jax.vmap(move)(columns), C).T

    return lax.map(at, times, batch_size=64)


def _solve(matrix: Array, right: Array) -> Array:
    operator = lx.MatrixLinearOperator(matrix)
    solve = functools.partial(lx.linear_solve, operator, solver=lx.LU(), throw=False)
    return jax.vmap(lambda column: solve(column).value, 1, 1)(right.astype(matrix.dtype))


@jax.jit
def _resolve(matrix: Array, right: Array, C: Array, shifts: Array) -> Array:
    identity = jnp.eye(len(matrix))
    return lax.map(lambda shift: C @ _solve(shift * identity - matrix, right), shifts)


def _equilibrium(J: Array, drives: Array, dtype: np.dtype, terms: Any = None) -> Array:
    """The x with Jx + b = 0 that is reached from rest, for each column b of `drives`.

    `terms` are the sizes of what was added up to make b, which set its rounding.
    """
    left, right = _null_spaces(J, dtype)
    terms = np.abs(drives) if terms is None else terms[:, None]
    allowed = 4 * np.finfo(dtype).eps * (np.abs(left.T) @ terms) + 1e-13 * terms.max(axis=0)
    is_chain = np.any(np.linalg.svd(left.T @ right, compute_uv=False) < 1e-7)
    if is_chain or (np.abs(left.T @ drives) > allowed).any():
        raise ValueError(
            "No steady state exists: the generator is singular, and the input drives its "
            "integrator without bound."
        )
    columns, rows, totals = jnp.asarray(right), jnp.asarray(left), jnp.zeros(left.shape[1])
    return jax.vmap(lambda b: solve_bordered(J, columns, rows, -b, totals), 1, 1)(drives)


def _null_spaces(J: Array, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The left and the right. A singular value is 0 if rounding J could have made it."""
    left, values, right = np.linalg.svd(np.asarray(J))
    reach = np.einsum("ik,ij,kj->k", np.abs(left), np.abs(J), np.abs(right))
    null = values <= 4 * np.finfo(dtype).eps * reach + 1e-14 * values[0]
    return left[:, null], right[null].T
