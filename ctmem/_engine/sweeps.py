"""The orders in which the rows of a recurrence can be taken. None is differentiated."""

import dataclasses
import functools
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
from .._numerics.rounding import two_sum
from .batches import count_members, is_unsplit, over_members, read, write
from .kernel import sweep_pairs
from .method import Exact, dividing
from .rows import Rows, States
from .state import LinearState

LONGEST_LANE = 24


class _Links(eqx.Module):
    """What leads into each row from the one before, or into one row."""

    transition: Any  # None where all rows share one
    mask: Array | None
    reset: Array | None
    source: Array | None = None  # s in x + (A - I)(x + s)


class Recurrence(eqx.Module):
    flow: AbstractFlow
    shared: Any
    links: _Links
    elapsed: Float[Array, " time"]
    across_lane: Any  # the transition of a whole lane, if all lanes share one
    schedule: Callable | None = eqx.field(static=True)  # None is `_by_member`
    lane: int = eqx.field(static=True)

    def advance(
        self,
        link: _Links,
        state: LinearState,
        drive: Vector | None,
        transposed: bool = False,
    ) -> LinearState:
        """One row, as a compensated sum."""
        if (reset := link.reset) is not None:
            # Selected, not multiplied, so that a reset also clears NaN.
            state = jax.tree.map(lambda array: jnp.where(reset, 0, array), state)
        change = self.flow.change_transposed if transposed else self.flow.change
        moved = state.x if link.source is None else state.x + link.source
        delta = change(self.shared if link.transition is None else link.transition, moved)
        if link.mask is not None:
            delta = jnp.where(link.mask, delta, 0)
        rest = state.error if drive is None else drive + state.error
        return LinearState(*two_sum(state.x, delta + rest))

    def carry(self, link: _Links, x: Vector) -> Vector:
        """The row with no drive."""
        return self.advance(link, LinearState(x), None).x

    def without_sources(self) -> "Recurrence":
        return dataclasses.replace(self, links=dataclasses.replace(self.links, source=None))

    def sweep(
        self, start: LinearState, drives: States | None, reverse: bool = False
    ) -> tuple[States, Vector]:
        """Every state, and the last one's rounding error.

        In reverse it is the transposed recurrence, and must start from zero. A row is
        then reached by the next row's link; the last has none, and may take any.
        """
        if self.schedule is None:
            return _by_member(self, start, drives, reverse)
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


def make_recurrence(
    flow: AbstractFlow,
    shared: Any,
    rows: Rows,
    drives: States | None,
    sources: States | None,
    method: Exact,
) -> tuple[Recurrence, States | None]:
    """With the schedule that suits the flow and the platform, and the drives for it."""
    lane, across = dividing(len(rows), LONGEST_LANE * 2 // 3), None
    if method.is_parallel:
        suits = (
            isinstance(flow, PairFlow) and rows.reset is None and not jax.enable_x64.value
        )
        schedule = _by_kernel if suits and method.uses_kernel else _as_tree
    elif isinstance(flow, PairFlow) and is_unsplit():
        schedule = None
    elif not flow.is_costly or len(rows) % lane or len(rows) < 4 * lane:
        schedule = _in_turn
    else:
        schedule = _in_lanes
        if rows.is_even and rows.mask is None:
            across = flow.repeated(shared, rows.dt, lane)
    transitions = None if rows.is_even else flow.transitions(rows.dt)
    if sources is not None and schedule is not None:
        assert transitions is not None
        held, sources = jax.vmap(flow.integral)(transitions, sources), None
        drives = held if drives is None else held + drives
    # A masked uneven row has dt = 0, which already keeps the state.
    links = _Links(transitions, rows.mask if rows.is_even else None, rows.reset, sources)
    return Recurrence(flow, shared, links, rows.elapsed(), across, schedule, lane), drives


def _by_member(
    recurrence: Recurrence, start: LinearState, drives: States | None, reverse: bool
) -> tuple[States, Vector]:
    """Row after row, and one member of a batch after another.

    It suits rows of a few elementwise operations, for which XLA makes the loop one kernel.
    Members side by side would need every array transposed on the way in and out.
    """
    constants = dataclasses.replace(recurrence, links=_Links(None, None, None))
    return over_members(
        functools.partial(_each_member, reverse),
        (constants, recurrence.links, start, drives),
    )


@functools.partial(jax.jit, static_argnums=0)
def _each_member(reverse: bool, arrays: Any) -> tuple[Array, Array]:
    constants, links, starts, drives = arrays
    length, count = constants.elapsed.shape[1], count_members(arrays)

    def run(member: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        recurrence, start = jax.tree.map(lambda a: read(a, member), (constants, starts))

        def take(position: Array, carry: tuple[LinearState, Array]) -> Any:
            row = length - 1 - position if reverse else position
            link = jax.tree.map(lambda a: read(a, member, row + int(reverse)), links)
            drive = jax.tree.map(lambda a: read(a, member, row), drives)
            state = recurrence.advance(link, carry[0], drive, reverse)
            return state, write(carry[1], state.x, member, row)

        end, xs = lax.fori_loop(0, length, take, (varying_like(start, arrays), results[0]))
        return xs, write(results[1], end.error, member)

    like, dtype = starts.x.shape[1:], starts.x.dtype
    empty = jnp.zeros((count, length, *like), dtype), jnp.zeros((count, *like), dtype)
    return lax.fori_loop(0, count, run, varying_like(empty, arrays))


def _in_turn(
    recurrence: Recurrence,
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
    recurrence: Recurrence,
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
    recurrence: Recurrence,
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
    flow, extents = recurrence.flow, elapsed
    dense = flow if isinstance(flow, DenseFlow) and flow.is_costly else None
    if dense is not None:

        def matrix(row: _Links, _: Array) -> Array:
            own = recurrence.shared if row.transition is None else row.transition
            change = dense.as_matrix(own)
            return change if row.mask is None else jnp.where(row.mask, change, 0)

        extents = jax.vmap(matrix)(links, elapsed)

    def add(first: Array, second: Array) -> Array:
        return first + second if dense is None else dense.compose((first,), (second,))[0]

    def link(extent: Array, reset: Array | None) -> _Links:
        if dense is None:
            return recurrence.span(extent, reset)
        return _Links(
            (extent if reset is None else jnp.where(reset, 0, extent),), None, reset
        )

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
    recurrence: Recurrence,
    start: LinearState,
    links: _Links,
    elapsed: Array,
    drives: Array,
    reverse: bool,
) -> tuple[LinearState, LinearState]:
    """Mode pairs with no resets. The user may still place this one call on the CPU."""

    def on_gpu() -> tuple[Array, LinearState]:
        flow, own = recurrence.flow, recurrence.links
        transitions, mask = own.transition, own.mask
        assert isinstance(flow, PairFlow)
        if transitions is None:
            transitions = tuple(
                part[None] if mask is None else jnp.where(mask[:, None], part[None], 0)
                for part in recurrence.shared
            )
        results = sweep_pairs(flow, transitions, elapsed, start, drives, reverse)
        return varying_like(results, (recurrence, start, drives))

    def elsewhere() -> tuple[Array, LinearState]:
        states, last = _in_turn(recurrence, start, links, elapsed, drives, reverse)
        return states.x, last

    xs, last = lax.platform_dependent(cuda=on_gpu, default=elsewhere)
    return LinearState(xs), last
