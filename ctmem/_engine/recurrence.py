"""Solves x[k] = A[k] x[k-1] + b[k] over one chunk, with masks and resets.

The recurrence is a block-bidiagonal linear system. Stating it as one gives JAX its
derivatives of every order: the backward pass is the same solve in reverse, and no
loop is ever differentiated.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._generators.flow import AbstractFlow, Vector
from .._numerics.rounding import two_sum
from .rows import Rows
from .state import LinearState

States = Float[Array, "time states"]
_Change = Callable[[Any, Vector], Vector]
_Flag = Bool[Array, ""] | None


class _Links(eqx.Module):
    """What leads into each row from the one before. None stands for no such rows."""

    transitions: Any  # None for even steps, which share one
    mask: Array | None
    reset: Array | None
    elapsed: Array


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
    # A masked row of uneven steps has dt = 0, which already keeps the state.
    links = _Links(
        None if rows.is_even else transitions,
        rows.mask if rows.is_even else None,
        rows.reset,
        rows.elapsed(),
    )

    def advance(
        change: _Change, link: _Links, state: LinearState, drive: Vector
    ) -> LinearState:
        transition = transitions if rows.is_even else link.transitions
        return _advance(change, transition, link.mask, link.reset, state, drive)

    def sweep(
        change: _Change, start: LinearState, drives: States, reverse: bool
    ) -> tuple[States, LinearState]:
        if parallel:
            return _as_tree(flow, change, links, start, drives, reverse)
        return _in_turn(functools.partial(advance, change), links, start, drives, reverse)

    def left_side(unknowns: tuple[LinearState, States]) -> tuple[LinearState, States]:
        start, xs = unknowns

        def carried(link: _Links, x: Vector) -> Vector:
            return advance(flow.change, link, LinearState(x), jnp.zeros_like(x)).x

        previous = shift_down(xs, start.x + start.error)
        return start, xs - jax.vmap(carried)(links, previous)

    def solve(_: Any, right_side: tuple[LinearState, States]) -> Any:
        start, drives = right_side
        rounded = LinearState(*two_sum(start.x, start.error))
        xs, last = sweep(flow.change, rounded, drives, reverse=False)
        return (start, xs), last.error

    def solve_transposed(_: Any, right_side: tuple[LinearState, States]) -> Any:
        start, drives = right_side
        zero = jnp.zeros_like(start.x)
        xs, first = sweep(flow.change_transposed, LinearState(zero), drives, reverse=True)
        link = jax.tree.map(lambda array: array[0], links)
        through = advance(flow.change_transposed, link, first, zero).x
        return (jax.tree.map(lambda own: own + through, start), xs), zero

    (_, xs), error = lax.custom_linear_solve(
        left_side, (start, drives), solve, solve_transposed, has_aux=True
    )
    return xs, LinearState(xs[-1], lax.stop_gradient(error))


def shift_down(xs: States, first: Vector) -> States:
    """The state before every row, from the state after it."""
    return jnp.concatenate([first[None], xs[:-1]])


def _advance(
    change: _Change,
    transition: Any,
    exists: _Flag,
    reset: _Flag,
    state: LinearState,
    drive: Vector,
) -> LinearState:
    """One row, as a compensated sum."""
    if reset is not None:
        # Selected, not multiplied, so that a reset also clears NaN.
        state = jax.tree.map(lambda array: jnp.where(reset, 0, array), state)
    delta = change(transition, state.x)
    if exists is not None:
        delta = jnp.where(exists, delta, 0)
    return LinearState(*two_sum(state.x, delta + (drive + state.error)))


def _in_turn(
    advance: Callable[[_Links, LinearState, Vector], LinearState],
    links: _Links,
    start: LinearState,
    drives: States,
    reverse: bool,
) -> tuple[States, LinearState]:
    """Row after row. Indexing, unlike `lax.scan`, transposes nothing under `vmap`."""
    last = len(drives) - 1

    def row(array: Array, index: Any) -> Array:
        return lax.dynamic_index_in_dim(
            array, index, keepdims=False, allow_negative_indices=False
        )

    def body(count: Any, carry: tuple[States, LinearState]) -> Any:
        xs, state = carry
        index = last - count if reverse else count
        # In reverse a row is reached by the next row's link. The last has none, and
        # takes any, since it starts from zero.
        source = jnp.minimum(index + 1, last) if reverse else index
        link = jax.tree.map(lambda array: row(array, source), links)
        state = advance(link, state, row(drives, index))
        xs = lax.dynamic_update_index_in_dim(
            xs, state.x, index, 0, allow_negative_indices=False
        )
        return xs, state

    return lax.fori_loop(0, last + 1, body, (jnp.zeros_like(drives), start))


def _as_tree(
    flow: AbstractFlow,
    change: _Change,
    links: _Links,
    start: LinearState,
    drives: States,
    reverse: bool,
) -> tuple[States, LinearState]:
    """All rows at once. Transitions compose by adding their times, so a span of rows
    is just its time, whether it holds a reset, and the state that it makes from zero.
    """
    elapsed, reset = links.elapsed, links.reset
    if reverse:
        elapsed, reset = jax.tree.map(lambda a: jnp.roll(a, -1), (elapsed, reset))

    def cross(state: LinearState, span: Any) -> LinearState:
        elapsed, reset, drive = span
        transition = flow.transition(elapsed, shared=False)
        return _advance(change, transition, None, reset, state, drive)

    def join(first: Any, second: Any) -> Any:
        reset = None if first[1] is None else first[1] | second[1]
        return first[0] + second[0], reset, cross(LinearState(first[2]), second).x

    spans = lax.associative_scan(jax.vmap(join), (elapsed, reset, drives), reverse)
    states = jax.vmap(cross, in_axes=(None, 0))(start, spans)
    return states.x, jax.tree.map(lambda array: array[0 if reverse else -1], states)
