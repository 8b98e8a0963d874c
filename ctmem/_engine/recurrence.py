"""Solves x[k] = A[k] x[k-1] + b[k] over one chunk, with masks and resets.

Its tangent obeys the same recurrence, which is a block-bidiagonal linear system.
Stating it as one gives JAX derivatives of every order: the backward pass is the same
sweep in reverse, and no loop is ever differentiated.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._generators.dense_flow import DenseFlow
from .._generators.flow import AbstractFlow, Vector
from .._generators.pairs import PairFlow
from .._numerics.rounding import two_sum
from .kernel import sweep_pairs
from .method import Exact, dividing
from .rows import Rows
from .state import LinearState

States = Float[Array, "time *layout"]
LONGEST_LANE = 24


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
    across_lane: Any  # the transition of a whole lane, if all lanes share one
    schedule: Callable = eqx.field(static=True)
    lane: int = eqx.field(static=True)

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
        links, elapsed = self.links, self.elapsed
        if reverse:
            links, elapsed = jax.tree.map(
                lambda a: jnp.roll(a, -1, axis=0), (links, elapsed)
            )
        states, last = self.schedule(self, start, links, elapsed, drives, reverse)
        return states.x, last.error + (last.x - states.x[0 if reverse else -1])

    def span(self, elapsed: Array, reset: Array | None) -> _Links:
        """One link for many rows. Transitions of one generator compose by adding times."""
        if reset is not None:
            elapsed = jnp.where(reset, 0, elapsed)  # or an unstable mode could give inf × 0
        return _Links(self.flow.transition(elapsed, shared=False), None, reset)


def solve_recurrence(
    flow: AbstractFlow,
    transitions: Any,
    rows: Rows,
    start: LinearState,
    drives: States,
    method: Exact,
) -> tuple[States, LinearState]:
    """The state after every row, and the last one with its rounding error.

    `transitions` is one shared transition for even steps, and else one for each row.
    """
    if rows.is_even:
        shared, links = transitions, _Links(None, rows.mask, rows.reset)
    else:  # A masked row has dt = 0, which already keeps the state.
        shared, links = None, _Links(transitions, None, rows.reset)
    lane, across = dividing(len(rows), LONGEST_LANE * 2 // 3), None
    if method.is_parallel:
        has_kernel = isinstance(flow, PairFlow) and drives.dtype == jnp.float32
        schedule = (
            _by_kernel
            if has_kernel and rows.reset is None and method.uses_kernel
            else _as_tree
        )
    elif not flow.is_costly or len(rows) % lane or len(rows) < 4 * lane:
        schedule = _in_turn
    else:
        schedule = _in_lanes
        if rows.is_even and rows.mask is None:
            across = flow.repeated(transitions, rows.dt, lane)
    recurrence = _Recurrence(flow, shared, links, rows.elapsed(), across, schedule, lane)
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
    recurrence: _Recurrence,
    start: LinearState,
    links: _Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
    compensated: bool = True,
) -> tuple[LinearState, LinearState]:
    """Every state and the last one, row after row."""

    def body(state: LinearState, row: Any) -> tuple[LinearState, LinearState]:
        link, drive = row
        state = state if compensated else LinearState(state.x)
        state = recurrence.advance(link, state, drive, reverse)
        return state, state

    last, states = lax.scan(body, start, (links, drives), reverse=reverse)
    return states, last


def _in_lanes(
    recurrence: _Recurrence,
    start: LinearState,
    links: _Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
) -> tuple[LinearState, LinearState]:
    """Lanes of rows run side by side from zero, which gives their true starts, and then
    again from those.
    """
    links, elapsed, drives = jax.tree.map(
        lambda array: array.reshape(-1, recurrence.lane, *array.shape[1:]),
        (links, elapsed, drives),
    )

    def run(
        start: LinearState, lane: tuple[_Links, Array, Array]
    ) -> tuple[LinearState, LinearState]:
        # Rounding cannot add up over one short lane, only from lane to lane.
        return _in_turn(recurrence, start, *lane, reverse, compensated=False)

    zero = LinearState(jnp.zeros_like(start.x))
    _, ends = jax.vmap(run, (None, 0))(zero, (links, elapsed, drives))

    def cross(state: LinearState, lane: Any) -> tuple[LinearState, LinearState]:
        elapsed, reset, drive = lane
        reset = None if reset is None else reset.any()
        link = _Links(recurrence.across_lane, None, reset)
        if link.transition is None:
            link = recurrence.span(elapsed.sum(), reset)
        return recurrence.advance(link, state, drive, reverse), state

    last, starts = lax.scan(cross, start, (elapsed, links.reset, ends.x), reverse=reverse)
    states, _ = jax.vmap(run)(starts, (links, elapsed, drives))
    return jax.tree.map(lambda array: array.reshape(-1, *start.x.shape), states), last


def _as_tree(
    recurrence: _Recurrence,
    start: LinearState,
    links: _Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
) -> tuple[LinearState, LinearState]:
    """All rows at once. A span of rows is just its time, whether it holds a reset, and
    the state that it makes from zero.

    A dense step branches on its time, which stalls a GPU. So a small one keeps A - I.
    """
    flow, extents, add, link = recurrence.flow, elapsed, jnp.add, recurrence.span
    if isinstance(flow, DenseFlow) and flow.is_costly:

        def matrix(row: _Links, _: Array) -> Array:
            change = flow.as_matrix(
                recurrence.shared if row.transition is None else row.transition
            )
            return change if row.mask is None else jnp.where(row.mask, change, 0)

        def add(first: Array, second: Array) -> Array:
            return flow.compose((first,), (second,))[0]

        def link(change: Array, reset: Array | None) -> _Links:
            return _Links(
                (change if reset is None else jnp.where(reset, 0, change),), None, reset
            )

        extents = jax.vmap(matrix)(links, elapsed)

    def cross(state: LinearState, span: Any) -> LinearState:
        extent, reset, drive = span
        return recurrence.advance(link(extent, reset), state, drive, reverse)

    def join(first: Any, second: Any) -> Any:
        reset = None if first[1] is None else first[1] | second[1]
        return add(first[0], second[0]), reset, cross(LinearState(first[2]), second).x

    spans = lax.associative_scan(jax.vmap(join), (extents, links.reset, drives), reverse)
    states = LinearState(spans[2]) if reverse else jax.vmap(cross, (None, 0))(start, spans)
    return states, jax.tree.map(lambda array: array[0 if reverse else -1], states)


def _by_kernel(
    recurrence: _Recurrence,
    start: LinearState,
    links: _Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
) -> tuple[LinearState, LinearState]:
    """Mode pairs with no resets. The user may still place this one call on the CPU."""

    def on_gpu() -> tuple[Array, LinearState]:
        flow, (transitions, mask) = (
            recurrence.flow,
            (recurrence.links.transition, recurrence.links.mask),
        )
        assert isinstance(flow, PairFlow)
        if transitions is None:
            transitions = tuple(
                part[None] if mask is None else jnp.where(mask[:, None], part[None], 0)
                for part in recurrence.shared
            )
        return sweep_pairs(flow, transitions, elapsed, start, drives, reverse)

    def elsewhere() -> tuple[Array, LinearState]:
        states, last = _in_turn(recurrence, start, links, elapsed, drives, reverse)
        return states.x, last

    xs, last = lax.platform_dependent(cuda=on_gpu, default=elsewhere)
    return LinearState(xs), last
