"""Runs a nonlinear cell row by row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .chunks import Outputs, scan_chunks
from .method import Exact
from .rows import Rows


def scan_cell(
    cell: Callable[[Any, Array, Array], tuple[Any, Array]],
    initial: Any,
    rows: Rows,
    state: Any,
    method: Exact,
) -> tuple[Outputs, Any]:
    """`state, y = cell(state, u, dt)` on every row. A reset returns to `initial`."""

    def choose(flag: Array, chosen: Any, other: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, other)

    def advance(state: Any, row: Any) -> tuple[Any, Array]:
        u, dt, exists, reset = row
        if reset is not None:
            state = choose(reset, initial, state)
        new, y = cell(state, u, dt)
        return new if exists is None else choose(exists, new, state), y

    def run(rows: Rows, state: Any) -> tuple[Float[Array, "time out_size"], Any]:
        items = (rows.blank(rows.us), rows.elapsed(), rows.mask, rows.reset)
        state, ys = lax.scan(advance, state, items)
        return rows.blank(ys), state

    return scan_chunks(run, rows, state, method.rows_per_chunk(len(rows), rows.us.shape[1]))
