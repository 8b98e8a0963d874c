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
from jaxtyping import Array, Float

from .._generators.flow import AbstractFlow, Vector
from .._numerics.rounding import two_sum
from .rows import Rows
from .state import LinearState

States = Float[Array, "time *layout"]


class _Links(eqx.Module):
    """What leads into each row from the one before, or into one row."""

    transition: Any  # None where all rows share one
    mask: Array | None
    reset: Array | None


class _Recurrence(eqx.Module):
    flow: AbstractFlow
    shared: Any
    links: _Links
    elapsed: Float[Array, " time"]
    parallel: bool = eqx.field(static=True)

    def advance(
        self, link: _Links, state: LinearState, drive: Vector, transposed: bool = False
    ) -> LinearState:
        """One row, as a compensated sum."""
        if (reset := link.reset) is not None:
            # Selected, not multiplied, so that a reset also clears NaN.
            state = jax.tree.map(lambda array: jnp.where(reset, 0, array), state)
        change = self.flow.change_transposed if transposed else self.flow.change
        delta = change(self.shared if link.transition is None else link.transition, state.x)
        if link.mask is not None:
            delta = jnp.where(link.mask, delta, 0)
        return LinearState(*two_sum(state.x, delta + (drive + state.error)))

    def carry(self, link: _Links, x: Vector) -> Vector:
        """A x."""
        return self.advance(link, LinearState(x), jnp.zeros_like(x)).x

    def sweep(
        self, start: LinearState, drives: States, reverse: bool = False
    ) -> tuple[States, Vector]:
        """Every state, and the last one's rounding error.

        In reverse it is the transposed recurrence, and must start from zero. A row is
        then reached by the next row's link; the last has none, and may take any.
        """
        return (_as_tree if self.parallel else _in_turn)(self, start, drives, reverse)


def solve_recurrence(
    flow: AbstractFlow,
    transitions: Any,
    rows: Rows,
    start: LinearState,
    drives: States,
    parallel: bool,
) -> tuple[States, LinearState]:
    """The state after every row, and the last one with its rounding error.

    `transitions` is one shared transition for even steps, and else one for each row.
    """
    if rows.is_even:
        shared, links = transitions, _Links(None, rows.mask, rows.reset)
    else:  # A masked row has dt = 0, which already keeps the state.
        shared, links = None, _Links(transitions, None, rows.reset)
    recurrence = _Recurrence(flow, shared, links, rows.elapsed(), parallel)
    xs, error = _solve(recurrence, LinearState(*two_sum(start.x, start.error)), drives)
    return xs, LinearState(xs[-1], error)


def shift_down(xs: States, first: Vector) -> States:
    """The state before every row, from the state after it."""
    return jnp.concatenate([first[None], xs[:-1]])


@eqx.filter_custom_jvp
def _solve(
    recurrence: _Recurrence, start: LinearState, drives: States
) -> tuple[States, Vector]:
    return recurrence.sweep(start, drives)


@_solve.def_jvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    recurrence, start, drives = primals
    xs, error = _solve(*primals)
    zero = LinearState(jnp.zeros_like(start.x))

    def carry_all(recurrence: _Recurrence, xs: States, first: Vector) -> States:
        return jax.vmap(recurrence.carry)(recurrence.links, shift_down(xs, first))

    def right_side(varied: _Recurrence, varied_start: LinearState, drives: States) -> Array:
        link = jax.tree.map(lambda array: array[0], recurrence.links)
        entering = recurrence.carry(link, varied_start.x)
        entering = jnp.pad(entering[None], [(0, len(xs) - 1)] + [(0, 0)] * entering.ndim)
        return carry_all(varied, xs, start.x) + entering + drives

    _, forcing = eqx.filter_jvp(right_side, primals, tangents)
    d_xs = lax.custom_linear_solve(
        lambda d_xs: d_xs - carry_all(recurrence, d_xs, zero.x),
        jnp.zeros_like(drives) if forcing is None else forcing,
        solve=lambda _, b: recurrence.sweep(zero, b)[0],
        transpose_solve=lambda _, b: recurrence.sweep(zero, b, reverse=True)[0],
    )
    return (xs, error), (d_xs, jnp.zeros_like(error))


def _in_turn(
    recurrence: _Recurrence, start: LinearState, drives: States, reverse: bool
) -> tuple[States, Vector]:
    """Row after row."""

    def body(state: LinearState, row: Any) -> tuple[LinearState, Vector]:
        link, drive = row
        state = recurrence.advance(link, state, drive, reverse)
        return state, state.x

    links = _next_row(recurrence.links) if reverse else recurrence.links
    state, xs = lax.scan(body, start, (links, drives), reverse=reverse)
    return xs, state.error


def _next_row(tree: Any) -> Any:
    return jax.tree.map(lambda array: jnp.roll(array, -1, axis=0), tree)


def _as_tree(
    recurrence: _Recurrence, start: LinearState, drives: States, reverse: bool
) -> tuple[States, Vector]:
    """All rows at once. Transitions compose by adding their times, so a span of rows
    is just its time, whether it holds a reset, and the state that it makes from zero.
    """
    elapsed, reset = recurrence.elapsed, recurrence.links.reset
    if reverse:
        elapsed, reset = _next_row((elapsed, reset))

    def cross(state: LinearState, span: Any) -> LinearState:
        elapsed, reset, drive = span
        link = _Links(recurrence.flow.transition(elapsed, shared=False), None, reset)
        return recurrence.advance(link, state, drive, reverse)

    def join(first: Any, second: Any) -> Any:
        reset = None if first[1] is None else first[1] | second[1]
        return first[0] + second[0], reset, cross(LinearState(first[2]), second).x

    spans = lax.associative_scan(jax.vmap(join), (elapsed, reset, drives), reverse)
    states = jax.vmap(cross, in_axes=(None, 0))(start, spans)
    return states.x, states.error[0 if reverse else -1]
