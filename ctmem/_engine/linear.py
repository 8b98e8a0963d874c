"""Runs a linear system over a sequence."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._generators.flow import AbstractFlow
from .chunks import Outputs, scan_chunks
from .lifted import lifted_size, scan_lifted
from .method import Exact
from .recurrence import States, solve_recurrence
from .rows import Rows
from .state import LinearState
from .system import StateSpace


def scan_linear(
    system: StateSpace, rows: Rows, state: LinearState, method: Exact, emit: bool
) -> tuple[Outputs, LinearState]:
    """The outputs, if `emit`, and the final state."""
    lifted = lifted_size(system, rows, emit)
    elapsed = lax.stop_gradient(rows.elapsed())
    # Twice the sum, since the tree adds the same times in another order.
    longest = 2 * jnp.nansum(elapsed) if method.is_parallel else lifted * jnp.nanmax(elapsed)
    flow = system.generator.flow(longest)

    order = np.array(flow.order)
    held, impulse, state = _reorder((system.held, system.impulse, state), order)
    readout = _reorder(system.readout.T, order).T
    system = StateSpace(system.generator, held, impulse, readout, system.feedthrough)

    outputs = []
    whole = len(rows) // lifted * lifted if lifted > 1 else 0
    if whole:
        gain = _even_gain(system, flow, flow.transition(rows.dt, shared=True))
        head = rows.with_inputs(rows.us[:whole])
        ys, state = scan_lifted(system, flow, gain, head, state, lifted, method, emit)
        outputs.append(ys)
    if whole < len(rows):
        tail = rows.with_inputs(rows.us[whole:])
        ys, state = _scan_rows(system, flow, tail, state, method, emit)
        outputs.append(ys)
    return jnp.concatenate(outputs) if emit else None, _reorder(state, order.argsort())


def _scan_rows(
    system: StateSpace,
    flow: AbstractFlow,
    rows: Rows,
    state: LinearState,
    method: Exact,
    emit: bool,
) -> tuple[Outputs, LinearState]:
    """Both projections happen inside a chunk, so no array of all states ever exists."""
    shared = flow.transition(rows.dt, shared=True) if rows.is_even else None
    gain = _even_gain(system, flow, shared) if rows.is_even else None

    def run(rows: Rows, state: LinearState) -> tuple[Outputs, LinearState]:
        us = rows.blank(rows.us)
        if gain is not None:
            transitions, drives = shared, us @ gain
        else:
            transitions = jax.vmap(lambda dt: flow.transition(dt, shared=False))(rows.dt)
            drives = _uneven_drives(system, flow, transitions, us)
        xs, state = solve_recurrence(
            flow, transitions, rows, state, drives, method.is_parallel
        )
        if not emit:
            return None, state
        return rows.blank(xs @ system.readout.T + system.direct(us)), state

    return scan_chunks(run, rows, state, method.rows_per_chunk(len(rows)))


def _even_gain(
    system: StateSpace, flow: AbstractFlow, transition: Any
) -> Float[Array, "in_size states"]:
    """(KB + B_impulse)ᵀ: on even steps every pathway is one projection."""
    terms = [] if system.impulse is None else [system.impulse.T]
    if system.held is not None:
        terms.append(jax.vmap(flow.integral, (None, 0))(transition, system.held.T))
    return functools.reduce(jnp.add, terms)


def _uneven_drives(
    system: StateSpace,
    flow: AbstractFlow,
    transitions: Any,
    us: Float[Array, "time in_size"],
) -> States:
    terms = [] if system.impulse is None else [us @ system.impulse.T]
    if system.held is not None:
        terms.append(jax.vmap(flow.integral)(transitions, us @ system.held.T))
    return functools.reduce(jnp.add, terms)


def _reorder(tree: Any, order: np.ndarray) -> Any:
    if np.all(order == np.arange(len(order))):
        return tree
    return jax.tree.map(lambda array: array.at[order].get(unique_indices=True), tree)
