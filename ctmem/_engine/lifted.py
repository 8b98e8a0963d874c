"""Even steps with few channels: several rows become one row of matrix products.

With G = KB + B_impulse, a group of c rows is one step of length c·dt:

    x' = Aᶜ x + Σⱼ Aᶜ⁻¹⁻ʲ G u[j]        y[i] = C Aⁱ⁺¹ x + Σⱼ≤ᵢ C Aⁱ⁻ʲ G u[j] + D u[i]

Only one state in c is ever formed.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._generators.flow import AbstractFlow
from .chunks import Outputs, scan_chunks
from .method import Exact
from .recurrence import solve_recurrence
from .rows import Rows, quarantine, shift_down
from .state import LinearState
from .system import Projections, StateSpace, collect, spread

# What the elementwise work on one state costs, in multiply-adds of a matrix product.
_STATE_COST = 32


def lifted_size(system: StateSpace, rows: Rows, emit: bool) -> int:
    """How many rows to lift into one, or 1 where that would not pay."""
    if not rows.is_regular:
        return 1
    out_size, states = system.readout.shape
    # Each row pays c × in × out products for the sum within its group, and saves
    # the elementwise work on its states.
    limit = min(64, math.isqrt(len(rows)))
    if emit:
        limit = min(limit, _STATE_COST * states // (rows.us.shape[1] * out_size))
    if limit < 4:
        return 1
    divisors = [size for size in range(limit, limit // 2, -1) if len(rows) % size == 0]
    return divisors[0] if divisors else limit


def scan_lifted(
    projections: Projections,
    rows: Rows,
    state: LinearState,
    size: int,
    method: Exact,
    emit: bool,
) -> tuple[Outputs, LinearState]:
    """Runs rows whose number is a multiple of `size`."""
    flow, layout = projections.flow, state.x.shape
    lags = rows.dt * jnp.arange(size + 1, dtype=rows.dt.dtype)
    gain = projections.gain(flow.transition(rows.dt, shared=True))
    responses = _propagate(flow, flow.change, lags[:-1], gain)
    to_state = responses[::-1].reshape(-1, *layout)
    views = _propagate(flow, flow.change_transposed, lags[1:], projections.readout)
    from_state = views.reshape(-1, *layout)
    within = _toeplitz(projections, responses)
    transition = flow.transition(lags[-1], shared=True)

    def run(groups: Rows, start: LinearState) -> tuple[Outputs, LinearState]:
        drives = spread(groups.us, to_state)
        xs, state = solve_recurrence(flow, transition, groups, start, drives, method)
        if not emit:
            return None, state
        carried = collect(shift_down(xs, start.x + start.error), from_state)
        return carried + _causal_product(groups.us, within, size), state

    groups = Rows(rows.us.reshape(len(rows) // size, -1), lags[-1], None, None)
    chunk = method.rows_per_chunk(len(groups), max(state.x.size, *within.shape), size)
    ys, state = scan_chunks(run, groups, state, chunk)
    return None if ys is None else ys.reshape(len(rows), -1), state


def _propagate(
    flow: AbstractFlow,
    change: Callable,
    lags: Float[Array, " lags"],
    vectors: Float[Array, "channels *layout"],
) -> Float[Array, "lags channels *layout"]:
    def after(lag: Array) -> Array:
        transition = flow.transition(lag, shared=False)
        return vectors + jax.vmap(change, (None, 0))(transition, vectors)

    return jax.vmap(after)(lags)


def _toeplitz(
    projections: Projections, responses: Float[Array, "size in_size *layout"]
) -> Float[Array, "size*in_size outputs"]:
    """The matrix from a group's inputs to its outputs."""
    size, in_size = responses.shape[:2]
    kernel = jax.vmap(collect, (0, None))(responses, projections.readout)
    kernel = kernel.at[0].add(projections.direct(jnp.eye(in_size, dtype=kernel.dtype)))
    lag = jnp.arange(size)[None] - jnp.arange(size)[:, None]
    blocks = jnp.where((lag >= 0)[:, :, None, None], kernel[jnp.abs(lag)], 0)
    return blocks.transpose(0, 2, 1, 3).reshape(size * in_size, -1)


def _causal_product(
    groups: Float[Array, "groups inputs"], within: Float[Array, "inputs outputs"], size: int
) -> Float[Array, "groups outputs"]:
    clean, bad = quarantine(groups.reshape(len(groups), size, -1))
    ys = (clean.reshape(groups.shape) @ within).reshape(len(groups), size, -1)
    spoilt = jnp.cumsum(bad, axis=1) > 0
    return jnp.where(spoilt[..., None], jnp.nan, ys).reshape(len(groups), -1)
