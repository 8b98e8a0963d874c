"""Runs a sequence chunk by chunk, recomputing each in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from .._numerics.dtypes import varying_like
from .rows import Rows, States
from .tangents import shear, with_tangent_of

Outputs = Float[Array, "time out_size"] | None
_KEPT = "states"


def worth_keeping(xs: States) -> States:
    return checkpoint_name(xs, _KEPT)


def scan_chunks(
    run: Callable[[Rows, Any], tuple[Outputs, Any]],
    rows: Rows,
    state: Any,
    size: int,
    keep: bool = False,
) -> tuple[Outputs, Any]:
    """`run(rows, state)`, `size` rows at a time. It must give zeros for masked rows.

    The backward pass has the states between the chunks and, if `keep`, whatever `run` marks
    by `worth_keeping`.
    """
    length, state = len(rows), varying_like(state, rows)
    if length == size:
        return run(rows, state)
    if length < size:
        ys, state = run(rows.padded(size), state)
        return None if ys is None else ys[:length], state

    # The last chunk ends with the sequence, and masks the rows that it would repeat.
    repeated = -length % size
    starts = np.minimum(np.arange(0, length, size, dtype=np.int32), length - size)
    mask = jnp.ones(length, bool) if repeated and rows.mask is None else rows.mask

    def split(array: Array) -> Array:
        if repeated:
            head, tail = jnp.split(array, [length - length % size])
            array = jnp.concatenate([head, jnp.pad(tail, (repeated, 0))])
        return array.reshape(-1, size)

    steps = None if rows.is_even else rows.dt
    items = starts, jax.tree.map(split, (steps, mask, rows.reset))

    def window(start: Array, whole: Array) -> _Window:
        return _Window(varying_like(start, whole), size, repeated > 0)

    policy = jax.checkpoint_policies.save_only_these_names(_KEPT) if keep else None

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def run_chunk(state: Any, twin: Array, item: Any) -> tuple[Outputs, Any]:
        start, (dt, mask, reset) = item
        # What came through the loop's carry would be kept for the backward pass.
        us = with_tangent_of(window(start, rows.us).values(rows.us), twin)
        return run(Rows(us, rows.dt if dt is None else dt, mask, reset), state)

    def body(carry: Any, item: Any) -> tuple[Any, None]:
        us, outputs, state = carry
        chunk, us = window(item[0], us).read(us)
        ys, state = run_chunk(state, chunk, item)
        if ys is not None:
            outputs = window(item[0], outputs).write(outputs, ys)
        return (us, outputs, state), None

    first = jax.tree.map(lambda array: array[0], items)
    like, after = jax.eval_shape(run_chunk, state, rows.us[:size], first)
    # With a sign, or XLA makes the gradient's zeros by copying these.
    zeros = None if like is None else jnp.full((length, like.shape[1]), -0.0, like.dtype)
    us = rows.us + jnp.zeros(rows.us.shape, rows.us.dtype)  # on the mesh, if one is set
    carry = us, varying_like(zeros, like), jax.tree.map(varying_like, state, after)
    (_, ys, state), _ = lax.scan(body, carry, items)
    return ys, state


class _Window(NamedTuple):
    """The rows of a chunk within a whole sequence.

    Under `vmap`, `lax.scan` makes a transposed copy of its inputs and of its outputs.
    Slices avoid that, but each has a gradient as large as the whole. So the sequences are
    carried through the loop, where `read` and `write` are each other's backward pass.
    """

    start: Array
    size: int
    overlaps: bool  # whether any two windows do

    def values(self, whole: Array) -> Array:
        return lax.optimization_barrier(self._slice(whole))  # or each use slices again

    def read(self, whole: Array) -> tuple[Array, Array]:
        """The chunk, and the whole to go on with."""
        zeros = jnp.pad(whole[:0], [(0, self.size), (0, 0)])  # linear in it, as JAX asks
        return shear(zeros, whole, self._to_chunk, self._to_whole)

    def write(self, whole: Array, chunk: Array) -> Array:
        """Adds the chunk to a whole that began as zeros."""
        return shear(whole, varying_like(chunk, whole), self._to_whole, self._to_chunk)[0]

    def _to_chunk(self, chunk: Array, whole: Array) -> Array:
        return chunk + self.values(whole)

    def _to_whole(self, whole: Array, chunk: Array) -> Array:
        total = self._slice(whole) + chunk if self.overlaps else chunk
        return lax.dynamic_update_slice_in_dim(
            whole, total, self.start, 0, allow_negative_indices=False
        )

    def _slice(self, whole: Array) -> Array:
        return lax.dynamic_slice_in_dim(
            whole, self.start, self.size, allow_negative_indices=False
        )
