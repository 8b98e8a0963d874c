"""The orders in which the rows of a recurrence can be taken. None is differentiated."""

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
from .._numerics.dtypes import varying_like
from .batches import is_unsplit
from .kernel import sweep_pairs
from .links import Links, Stepping
from .members import sweep_members
from .method import Exact, dividing
from .rows import Rows, States
from .state import LinearState

LONGEST_LANE = 24


class Recurrence(eqx.Module):
    stepping: Stepping
    links: Links
    elapsed: Float[Array, " time"]
    across_lane: Any  # the transition of a whole lane, if all lanes share one
    schedule: Callable = eqx.field(static=True)

    def sweep(
        self, start: LinearState, drives: States | None, reverse: bool = False
    ) -> tuple[States, Vector]:
        """Every state, and the last one's rounding error.

        In reverse it is the transposed recurrence, and must start from zero. A row is
        then reached by the next row's link; the last has none, and may take any.
        """
        if self.schedule is sweep_members:
            return sweep_members(self.stepping, self.links, start, drives, reverse)
        links, elapsed = self.links, self.elapsed
        if reverse:
            links, elapsed = jax.tree.map(
                lambda a: jnp.roll(a, -1, axis=0), (links, elapsed)
            )
        states, last = self.schedule(self, start, links, elapsed, drives, reverse)
        return states.x, last.error + (last.x - states.x[0 if reverse else -1])


def make_recurrence(
    flow: AbstractFlow,
    shared: Any,
    rows: Rows,
    drives: States | None,
    sources: States | None,
    method: Exact,
) -> tuple[Recurrence, States | None]:
    """With the schedule that suits the flow and the platform, and the drives for it."""
    schedule, across = _schedule(flow, rows, method), None
    # Uneven links need no mask: such a row has dt = 0, which already keeps the state.
    if rows.is_even:
        links = Links(None, rows.mask, rows.reset)
        if schedule is _in_lanes and rows.mask is None:
            across = flow.repeated(shared, rows.dt, _lane(len(rows)))
    elif schedule is sweep_members:
        # `Stepping.carry` restores the derivatives, a row at a time.
        transitions = lax.stop_gradient(flow).transitions(lax.stop_gradient(rows.dt))
        links = Links(transitions, None, rows.reset, sources, rows.dt)
    else:
        links = Links(flow.transitions(rows.dt), None, rows.reset)
        if sources is not None:
            held = jax.vmap(flow.integral)(links.transition, sources)
            drives = held if drives is None else held + drives
    stepping = Stepping(flow, shared)
    return Recurrence(stepping, links, rows.elapsed(), across, schedule), drives


def _schedule(flow: AbstractFlow, rows: Rows, method: Exact) -> Callable:
    is_pairs, lane = isinstance(flow, PairFlow), _lane(len(rows))
    if method.is_parallel:
        suits = is_pairs and rows.reset is None and not jax.enable_x64.value
        return _by_kernel if suits and method.uses_kernel else _as_tree
    if is_pairs and is_unsplit():
        return sweep_members
    has_lanes = len(rows) % lane == 0 and len(rows) >= 4 * lane
    return _in_lanes if flow.is_costly and has_lanes else _in_turn


def _lane(length: int) -> int:
    return dividing(length, LONGEST_LANE * 2 // 3)


def _in_turn(
    recurrence: Recurrence,
    start: LinearState,
    links: Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
    compensated: bool = True,
) -> tuple[LinearState, LinearState]:
    """Every state and the last one, row after row."""

    def body(state: LinearState, row: Any) -> tuple[LinearState, LinearState]:
        link, drive = row
        state = state if compensated else LinearState(state.x)
        state = recurrence.stepping.advance(link, state, drive, reverse)
        return state, state

    last, states = lax.scan(body, start, (links, drives), reverse=reverse)
    return states, last


def _in_lanes(
    recurrence: Recurrence,
    start: LinearState,
    links: Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
) -> tuple[LinearState, LinearState]:
    """Lanes of rows run side by side from zero, which gives their true starts, and then
    again from those.
    """
    links, elapsed, drives = jax.tree.map(
        lambda array: array.reshape(-1, _lane(len(array)), *array.shape[1:]),
        (links, elapsed, drives),
    )

    def run(
        start: LinearState, lane: tuple[Links, Array, Array]
    ) -> tuple[LinearState, LinearState]:
        # Rounding cannot add up over one short lane, only from lane to lane.
        return _in_turn(recurrence, start, *lane, reverse, compensated=False)

    zero = LinearState(jnp.zeros_like(start.x))
    _, ends = jax.vmap(run, (None, 0))(zero, (links, elapsed, drives))

    def cross(state: LinearState, lane: Any) -> tuple[LinearState, LinearState]:
        elapsed, reset, drive = lane
        reset = None if reset is None else reset.any()
        link = Links(recurrence.across_lane, None, reset)
        if link.transition is None:
            link = recurrence.stepping.span(elapsed.sum(), reset)
        return recurrence.stepping.advance(link, state, drive, reverse), state

    last, starts = lax.scan(cross, start, (elapsed, links.reset, ends.x), reverse=reverse)
    states, _ = jax.vmap(run)(starts, (links, elapsed, drives))
    return jax.tree.map(lambda array: array.reshape(-1, *start.x.shape), states), last


def _as_tree(
    recurrence: Recurrence,
    start: LinearState,
    links: Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
) -> tuple[LinearState, LinearState]:
    """All rows at once. A span of rows is just its time, whether it holds a reset, and
    the state that it makes from zero.

    A dense step branches on its time, which stalls a GPU. So a small one keeps A - I.
    """
    flow, extents = recurrence.stepping.flow, elapsed
    dense = flow if isinstance(flow, DenseFlow) and flow.is_costly else None
    if dense is not None:

        def matrix(row: Links, _: Array) -> Array:
            own = recurrence.stepping.shared if row.transition is None else row.transition
            change = dense.as_matrix(own)
            return change if row.mask is None else jnp.where(row.mask, change, 0)

        extents = jax.vmap(matrix)(links, elapsed)

    def add(first: Array, second: Array) -> Array:
        return first + second if dense is None else dense.compose((first,), (second,))[0]

    def link(extent: Array, reset: Array | None) -> Links:
        if dense is None:
            return recurrence.stepping.span(extent, reset)
        return Links(
            (extent if reset is None else jnp.where(reset, 0, extent),), None, reset
        )

    def cross(state: LinearState, span: Any) -> LinearState:
        extent, reset, drive = span
        return recurrence.stepping.advance(link(extent, reset), state, drive, reverse)

    def join(first: Any, second: Any) -> Any:
        reset = None if first[1] is None else first[1] | second[1]
        return add(first[0], second[0]), reset, cross(LinearState(first[2]), second).x

    spans = lax.associative_scan(jax.vmap(join), (extents, links.reset, drives), reverse)
    states = LinearState(spans[2]) if reverse else jax.vmap(cross, (None, 0))(start, spans)
    return states, jax.tree.map(lambda array: array[0 if reverse else -1], states)


def _by_kernel(
    recurrence: Recurrence,
    start: LinearState,
    links: Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
) -> tuple[LinearState, LinearState]:
    """Mode pairs with no resets. The user may still place this one call on the CPU."""

    def on_gpu() -> tuple[Array, LinearState]:
        flow, own = recurrence.stepping.flow, recurrence.links
        transitions, mask = own.transition, own.mask
        assert isinstance(flow, PairFlow)
        if transitions is None:
            transitions = tuple(
                part[None] if mask is None else jnp.where(mask[:, None], part[None], 0)
                for part in recurrence.stepping.shared
            )
        results = sweep_pairs(flow, transitions, elapsed, start, drives, reverse)
        return varying_like(results, (recurrence, start, drives))

    def elsewhere() -> tuple[Array, LinearState]:
        states, last = _in_turn(recurrence, start, links, elapsed, drives, reverse)
        return states.x, last

    xs, last = lax.platform_dependent(cuda=on_gpu, default=elsewhere)
    return LinearState(xs), last
