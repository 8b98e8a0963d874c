"""Even steps with few channels: several rows become one row of matrix products.

With G = KB + B_impulse, a group of c rows is one step of length c·dt:

    x' = Aᶜ x + Σⱼ Aᶜ⁻¹⁻ʲ G u[j]        y[i] = C Aⁱ⁺¹ x + Σⱼ≤ᵢ C Aⁱ⁻ʲ G u[j] + D u[i]

Only one state in c is ever formed.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._generators.pairs import ModePairs
from .chunks import Outputs, scan_chunks
from .method import Exact
from .products import collect, project, spread
from .recurrence import solve_recurrence
from .rows import Rows, shift_down
from .state import LinearState
from .system import Projections, StateSpace

# Costs with the backward pass, in multiply-adds of a matrix product.
_STATE = 64  # to form one state
_ROW = 1024  # to take a row of any width
_ENTRY = 64  # to set up one entry of a group's matrices
_COPY = 16  # to pad or to cut one input or output
_WIDEST = 1024


def lifted_size(system: StateSpace, rows: Rows, method: Exact, emit: bool) -> int:
    """How many rows to lift into one, or 1 where that would not pay."""
    if not rows.is_regular:
        return 1
    (length, ins), (outs, states) = rows.us.shape, system.readout.shape
    outs *= emit
    # Other flows work harder for an entry, since they have no closed form.
    entry = _ENTRY if isinstance(system.generator, ModePairs) else 4 * _ENTRY + 8 * states

    def cost(size: int) -> int:
        by_state = states * (size * (ins + outs) + _STATE) + _ROW
        if size == 1:
            return length * by_state
        # One group needs its states only for the last one, which is seldom wanted.
        group = size**2 * ins * outs + (by_state if size < length or not emit else 0)
        group += _COPY * size * (ins + outs) * (1 + 2 * (length % size > 0))
        setup = size * (entry * states * (ins + outs + 2) + _ENTRY * size * ins * outs)
        return math.ceil(length / size) * group + setup // method._batch

    return min(range(1, min(length, max(1, _WIDEST // max(ins, outs))) + 1), key=cost)


def scan_lifted(
    projections: Projections,
    rows: Rows,
    state: LinearState,
    at_rest: bool,
    size: int,
    method: Exact,
    emit: bool,
) -> tuple[Outputs, LinearState]:
    """Runs rows whose number is a multiple of `size`, or any number from rest."""
    flow, layout = projections.flow, state.x.shape
    lags = rows.dt * jnp.arange(size + 1, dtype=rows.dt.dtype)
    transitions = flow.transitions(lags)

    def shared(lag: int) -> Any:
        return flow._as_shared(jax.tree.map(lambda a: a[lag], transitions), lags[lag])

    gain, transition = projections.gain(shared(1)), shared(size)
    responses = _propagate(flow.change, transitions, slice(-1), gain)
    to_state = responses[::-1].reshape(-1, *layout)
    views = _propagate(
        flow.change_transposed, transitions, slice(1, None), projections.readout
    )
    from_state = views.reshape(-1, *layout)
    within = _toeplitz(projections, responses)

    def run(groups: Rows, start: LinearState) -> tuple[Outputs, LinearState]:
        us = groups.blank(groups.us)
        drives = spread(us, to_state)
        xs, state = solve_recurrence(flow, transition, groups, start, drives, method)
        if not emit:
            return None, state
        ys = _causal_product(us, within, size)
        if at_rest and count == 1:
            return ys, state
        before = shift_down(xs, start.x + start.error)
        return groups.blank(ys + collect(before, from_state)), state

    count = math.ceil(len(rows) / size)
    chunk = method.rows_per_chunk(count, 2 * sum(within.shape) + 3 * state.x.size, size)
    # Rows of zeros leave a state at rest, so they can fill up the first group and chunk.
    padding = -len(rows) % (size * chunk) if len(rows) % size else 0
    # In one reshape, JAX would lose the axis of a batch on an explicit mesh.
    us = jnp.pad(rows.us, [(padding, 0), (0, 0)]).ravel().reshape(-1, len(within))
    keep = method.can_keep(count * (sum(within.shape) + state.x.size))
    ys, state = scan_chunks(run, Rows(us, lags[-1], None, None), state, chunk, keep)
    if ys is None:
        return None, state
    return ys.ravel().reshape(padding + len(rows), -1)[padding:], state


def _propagate(
    change: Callable,
    transitions: Any,
    lags: slice,
    vectors: Float[Array, "channels *layout"],
) -> Float[Array, "lags channels *layout"]:
    def after(transition: Any) -> Array:
        return vectors + jax.vmap(change, (None, 0))(transition, vectors)

    return jax.vmap(after)(jax.tree.map(lambda array: array[lags], transitions))


def _toeplitz(
    projections: Projections, responses: Float[Array, "size in_size *layout"]
) -> Float[Array, "size*in_size outputs"]:
    """The matrix from a group's inputs to its outputs."""
    size, in_size = responses.shape[:2]
    kernel = jax.vmap(collect, (0, None))(responses, projections.readout)
    direct = projections.direct(jnp.eye(in_size, dtype=kernel.dtype))
    kernel = jnp.concatenate([kernel[:1] + direct[None], kernel[1:]])
    outs = kernel.shape[-1]
    line = jnp.pad(kernel.swapaxes(0, 1), [(0, 0), (0, size), (0, 0)]).ravel()
    # Copies of that line, cut one lag short, each begin one lag later. A gather would do,
    # but its gradient is a slow scatter.
    copies = lax.optimization_barrier(jnp.broadcast_to(line, (size, len(line))))
    skewed = copies.ravel()[: -size * outs].reshape(size, -1)
    skewed = jnp.pad(skewed, [(0, 0), (0, outs)]).reshape(size * in_size, -1)
    return skewed[:, : size * outs]


def _causal_product(
    groups: Float[Array, "groups inputs"], within: Float[Array, "inputs outputs"], size: int
) -> Float[Array, "groups outputs"]:
    """0 × NaN would reach earlier rows. So NaN is left out, and the later rows spoilt."""
    row_in, row_out = (
        np.arange(n, dtype=groups.dtype)[None] * size // n for n in within.shape
    )
    finite = jnp.isfinite(groups)
    first_bad = jnp.where(finite, size, row_in).min(axis=1, keepdims=True)
    return jnp.where(
        row_out < first_bad, project(jnp.where(finite, groups, 0), within), jnp.nan
    )
