"""Runs a linear system over a sequence."""

import jax
import jax.numpy as jnp
from jax import lax

from .chunks import Outputs, scan_chunks
from .lifted import lifted_size, scan_lifted
from .method import Exact
from .recurrence import solve_recurrence
from .rows import Rows
from .state import LinearState
from .system import Projections, StateSpace, collect, spread


def scan_linear(
    system: StateSpace, rows: Rows, state: LinearState, method: Exact, emit: bool
) -> tuple[Outputs, LinearState]:
    """The outputs, if `emit`, and the final state."""
    lifted = lifted_size(system, rows, emit)
    elapsed = jnp.nan_to_num(lax.stop_gradient(rows.elapsed()))
    # Twice the sum, since the tree adds the same times in another order.
    longest = 2 * elapsed.sum() if method.is_parallel else lifted * elapsed.max()
    flow = system.generator.flow(longest)
    projections = Projections(system, flow)
    state = jax.tree.map(flow.pack, state)

    outputs = []
    grouped = len(rows) // lifted * lifted if lifted > 1 else 0
    if grouped:
        head = rows.with_inputs(rows.us[:grouped])
        ys, state = scan_lifted(projections, head, state, lifted, method, emit)
        outputs.append(ys)
    if grouped < len(rows):
        tail = rows.with_inputs(rows.us[grouped:])
        ys, state = _scan_rows(projections, tail, state, method, emit)
        outputs.append(ys)
    return jnp.concatenate(outputs) if emit else None, jax.tree.map(flow.unpack, state)


def _scan_rows(
    projections: Projections, rows: Rows, state: LinearState, method: Exact, emit: bool
) -> tuple[Outputs, LinearState]:
    """Both projections happen inside a chunk, so no array of all states ever exists."""
    flow = projections.flow
    shared = flow.transition(rows.dt, shared=True) if rows.is_even else None
    gain = projections.gain(shared) if rows.is_even else None

    def run(rows: Rows, state: LinearState) -> tuple[Outputs, LinearState]:
        us = rows.blank(rows.us)
        if gain is not None:
            transitions, drives = shared, spread(us, gain)
        else:
            transitions = jax.vmap(lambda dt: flow.transition(dt, shared=False))(rows.dt)
            drives = projections.drives(transitions, us)
        xs, state = solve_recurrence(
            flow, transitions, rows, state, drives, method.is_parallel
        )
        if not emit:
            return None, state
        return rows.blank(collect(xs, projections.readout) + projections.direct(us)), state

    return scan_chunks(run, rows, state, method.rows_per_chunk(len(rows)))
