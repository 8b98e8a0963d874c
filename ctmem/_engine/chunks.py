"""Runs a sequence chunk by chunk, recomputing each in the backward pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .rows import Rows

Outputs = Float[Array, "time out_size"] | None


def scan_chunks(
    run: Callable[[Rows, Any], tuple[Outputs, Any]], rows: Rows, state: Any, size: int
) -> tuple[Outputs, Any]:
    """`run(rows, state)`, `size` rows at a time. Only the states between are kept."""
    length = len(rows)
    if length <= size:
        return jax.checkpoint(run)(rows, state)

    padding = -length % size
    mask = jnp.ones(length, bool) if padding and rows.mask is None else rows.mask

    def split(array: Array) -> Array:
        widths = [(0, padding)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths).reshape(-1, size, *array.shape[1:])

    steps = None if rows.is_even else rows.dt
    chunks = jax.tree.map(split, (rows.us, steps, mask, rows.reset))
    inputs = lax.stop_gradient(chunks[0])

    def run_chunk(state: Any, chunk: Any) -> tuple[Any, Outputs]:
        index, (us, dt, mask, reset) = chunk
        in_place = lax.dynamic_index_in_dim(
            inputs, index, keepdims=False, allow_negative_indices=False
        )
        us = _with_tangent_of(in_place, us)
        ys, state = run(Rows(us, rows.dt if dt is None else dt, mask, reset), state)
        return state, ys

    state, ys = lax.scan(
        jax.checkpoint(run_chunk, prevent_cse=False),
        state,
        (jnp.arange(len(inputs)), chunks),
    )
    return None if ys is None else ys.reshape(-1, ys.shape[-1])[:length], state


@jax.custom_jvp
def _with_tangent_of(value: Array, twin: Array) -> Array:
    """`value`, differentiated as `twin`, which equals it.

    Under `vmap`, `lax.scan` transposes its inputs and keeps that copy for the backward
    pass. Slicing them ourselves avoids it, but a slice's gradient is as large as the
    whole sequence. So values come from the slice, and gradients go through the scan.
    """
    return value


@_with_tangent_of.defjvp
def _with_tangent_of_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _with_tangent_of(*primals), tangents[1]
