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


def choose(flag: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, other)


def scan_cell(
    cell: Callable[[Any, Any], tuple[Any, Array]],
    initial: Any,
    rows: Rows,
    state: Any,
    method: Exact,
    prepare: Callable[[Rows], Any] = lambda rows: rows.us,
    read: Callable[[Array, Array], Array] = lambda outputs, us: outputs,
) -> tuple[Outputs, Any]:
    """`state, output = cell(state, item)` on every row. A reset returns to `initial`.

    What needs no state is done for a whole chunk at once: `prepare(rows)` gives the items,
    and `read(outputs, us)` the results.
    """

    method.check_whole("a nonlinear one")

    def advance(state: Any, row: Any) -> tuple[Any, Array]:
        item, exists, reset = row
        if reset is not None:
            state = choose(reset, initial, state)
        new, output = cell(state, item)
        return new if exists is None else choose(exists, new, state), output

    def run(rows: Rows, state: Any) -> tuple[Float[Array, "time out_size"], Any]:
        rows = rows.with_inputs(rows.blank(rows.us))
        state, outputs = lax.scan(advance, state, (prepare(rows), rows.mask, rows.reset))
        return rows.blank(read(rows.blank(outputs), rows.us)), state

    # A cell has hidden layers of its own.
    numbers = 256 + 8 * (rows.us.shape[1] + sum(map(jnp.size, jax.tree.leaves(state))))
    return scan_chunks(run, rows, state, method.rows_per_chunk(len(rows), numbers))
