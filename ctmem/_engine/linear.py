"""Runs a linear system over a sequence."""

import jax
import jax.numpy as jnp
from jax import lax

from .._generators.flow import AbstractFlow
from .._numerics.rounding import two_sum
from .chunks import Outputs, scan_chunks
from .lifted import lifted_size, scan_lifted
from .method import Exact
from .products import collect
from .recurrence import solve_recurrence
from .rows import Rows
from .shards import join_shards
from .state import LinearState
from .sweeps import LONGEST_LANE
from .system import Projections, StateSpace


def scan_linear(
    system: StateSpace, rows: Rows, state: LinearState | None, method: Exact, emit: bool
) -> tuple[Outputs, LinearState]:
    """The outputs, if `emit`, and the final state. A `state` of None is rest."""
    if method.axis_name is None:
        return _scan_whole(system, rows, state, method, emit)
    _, made = _scan_whole(system, rows, None, method, False)
    state = _or_rest(state, system, rows)
    before, last = join_shards(system.generator, rows, state, made, method.axis_name)
    return _scan_whole(system, rows, before, method, True)[0] if emit else None, last


def _or_rest(state: LinearState | None, system: StateSpace, rows: Rows) -> LinearState:
    return state or LinearState(jnp.zeros(system.readout.shape[1], rows.us.dtype))


def _scan_whole(
    system: StateSpace, rows: Rows, state: LinearState | None, method: Exact, emit: bool
) -> tuple[Outputs, LinearState]:
    lifted = lifted_size(system, rows, method, emit)
    elapsed = jnp.nan_to_num(lax.stop_gradient(rows.elapsed()))
    # Twice the most, since the same times get added in other orders.
    longest = 2 * elapsed.sum()
    if not method.is_parallel:
        longest = jnp.minimum(longest, 2 * LONGEST_LANE * lifted * elapsed.max())
    flow = system.generator.flow(longest)
    if lifted == 1 and len(rows) > 1 and not method.is_parallel:
        flow = flow._for_rows()
    projections = Projections(system, flow)
    at_rest, start = state is None, _or_rest(state, system, rows)
    end: LinearState = jax.tree.map(flow.pack, start)

    outputs = []
    grouped = 0 if lifted == 1 else len(rows) - (0 if at_rest else len(rows) % lifted)
    if grouped:
        head = rows.with_inputs(rows.us[:grouped])
        ys, end = scan_lifted(projections, head, end, at_rest, lifted, method, emit)
        outputs.append(ys)
    if grouped < len(rows):
        tail = rows.with_inputs(rows.us[grouped:])
        ys, end = _scan_rows(projections, tail, end, method, emit)
        outputs.append(ys)
    return jnp.concatenate(outputs) if emit else None, _unpack(flow, start, end, rows)


def _unpack(
    flow: AbstractFlow, start: LinearState, end: LinearState, rows: Rows
) -> LinearState:
    """Only the change is rounded on its way back from the flow's coordinates, so a slow
    mode survives a stream of calls.
    """
    if rows.reset is not None:
        forgotten = rows.reset.any()
        start = jax.tree.map(lambda array: jnp.where(forgotten, 0, array), start)
    change, rest = two_sum(end.x, -flow.pack(start.x))
    x, error = two_sum(start.x, flow.unpack(change))
    state = LinearState(*two_sum(x, error + flow.unpack(rest + end.error)))
    if rows.mask is None:
        return state
    # Selected, since a `Stepper` takes its fixed step even where `dt` is 0.
    moved = rows.mask.any()
    return jax.tree.map(lambda new, old: jnp.where(moved, new, old), state, start)


def _scan_rows(
    projections: Projections, rows: Rows, state: LinearState, method: Exact, emit: bool
) -> tuple[Outputs, LinearState]:
    """Both projections happen inside a chunk, so no large array of states exists."""
    flow = projections.flow
    shared = flow.transition(rows.dt, shared=True) if rows.is_even else None
    inflows = projections.inflows(shared)

    def run(rows: Rows, state: LinearState) -> tuple[Outputs, LinearState]:
        us = rows.blank(rows.us)
        sources, drives = inflows(us)
        xs, state = solve_recurrence(flow, shared, rows, state, drives, method, sources)
        if not emit:
            return None, state
        return rows.blank(collect(xs, projections.readout) + projections.direct(us)), state

    channels = rows.us.shape[1] + len(projections.readout)
    numbers = 2 * channels + (3 if rows.is_regular else 5) * state.x.size
    keep = method.can_keep(len(rows) * (channels + state.x.size))
    return scan_chunks(run, rows, state, method.rows_per_chunk(len(rows), numbers), keep)
