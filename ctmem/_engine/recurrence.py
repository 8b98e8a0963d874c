"""Solves x[k] = A[k] x[k-1] + b[k] over one chunk, with masks and resets.

Its tangent obeys the same recurrence, which is a block-bidiagonal linear system.
Stating it as one gives JAX derivatives of every order: the backward pass is the same
sweep in reverse, and no loop is ever differentiated.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._generators.flow import AbstractFlow, Vector
from .._numerics.rounding import two_sum
from .method import Exact
from .rows import Rows, States, shift_down
from .state import LinearState
from .sweeps import Recurrence, make_recurrence


def solve_recurrence(
    flow: AbstractFlow,
    shared: Any,
    rows: Rows,
    start: LinearState,
    drives: States | None,
    method: Exact,
    sources: States | None = None,
) -> tuple[States, LinearState]:
    """The state after every row, and the last one with its rounding error.

    `shared` is the transition of even steps, and else None. A row's b is its drive plus,
    on uneven steps, the integral of its source.
    """
    recurrence, drives = make_recurrence(flow, shared, rows, drives, sources, method)
    xs, error = _solve(recurrence, LinearState(*two_sum(start.x, start.error)), drives)
    return xs, LinearState(xs[-1], error)


@eqx.filter_custom_jvp
def _solve(
    recurrence: Recurrence, start: LinearState, drives: States | None
) -> tuple[States, Vector]:
    return recurrence.sweep(start, drives)


@_solve.def_jvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    recurrence, start, _ = primals
    xs, error = _solve(*primals)
    zero, linear = LinearState(jnp.zeros_like(start.x)), recurrence.without_sources()

    def carry_all(recurrence: Recurrence, xs: States, first: Vector) -> States:
        return jax.vmap(recurrence.carry)(recurrence.links, shift_down(xs, first))

    def right_side(varied: Recurrence, varied_start: LinearState, drives: Any) -> Array:
        link = jax.tree.map(lambda array: array[0], linear.links)
        entering = linear.carry(link, varied_start.x)
        entering = jnp.pad(entering[None], [(0, len(xs) - 1)] + [(0, 0)] * entering.ndim)
        return carry_all(varied, xs, start.x) + entering + (0 if drives is None else drives)

    _, forcing = eqx.filter_jvp(right_side, primals, tangents)
    d_xs = lax.custom_linear_solve(
        lambda d_xs: d_xs - carry_all(linear, d_xs, zero.x),
        jnp.zeros_like(xs) if forcing is None else forcing,
        solve=lambda _, b: linear.sweep(zero, b)[0],
        transpose_solve=lambda _, b: linear.sweep(zero, b, reverse=True)[0],
    )
    return (xs, error), (d_xs, jnp.zeros_like(error))
