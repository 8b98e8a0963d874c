"""One sequence split over a mesh axis, inside `shard_map`.

Each shard runs from zero, which makes it one row of a short sequence that all then solve.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._generators.base import AbstractGenerator
from .method import Exact
from .recurrence import solve_recurrence
from .rows import Rows, shift_down
from .state import LinearState


def join_shards(
    generator: AbstractGenerator,
    rows: Rows,
    start: LinearState,
    made: LinearState,
    axis: str,
) -> tuple[LinearState, LinearState]:
    """The state before this shard and that after the last, from what each `made`."""
    own, count = lax.axis_index(axis), lax.axis_size(axis)

    def exchange(array: Array) -> Array:
        # Unlike `all_gather`, a sum is known to be the same on every device.
        return lax.psum(
            jnp.zeros((count, *array.shape), array.dtype).at[own].set(array), axis
        )

    drives, elapsed = exchange(made.x + made.error), exchange(rows.elapsed().sum())
    reset = None if rows.reset is None else exchange(rows.reset.sum()) > 0
    if reset is not None:
        elapsed = jnp.where(reset, 0, elapsed)
    flow = generator.flow(jnp.nan_to_num(lax.stop_gradient(elapsed)).max())
    shards, packed = Rows(drives, elapsed, None, reset), jax.tree.map(flow.pack, start)
    drives = jax.vmap(flow.pack)(drives)
    xs, end = solve_recurrence(flow, None, shards, packed, drives, Exact(parallel=False))
    before = LinearState(flow.unpack(shift_down(xs, packed.x + packed.error)[own]))
    return before, jax.tree.map(flow.unpack, end)
