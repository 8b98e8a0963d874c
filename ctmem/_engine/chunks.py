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
        ys, after = run_chunk(state, chunk, item)
        if ys is not None:
            outputs = window(item[0], outputs).write(outputs, ys)
        return (us, outputs, jax.tree.map(varying_like, after, state)), None

    first = jax.tree.map(lambda array: array[0], items)
    like, after = jax.eval_shape(run_chunk, state, rows.us[:size], first)
    # With a sign, or XLA makes the gradient's zeros by copying these.
    zeros = jax.tree.map(
        lambda y: lax.full((length, y.shape[1]), -0.0, y.dtype, sharding=y.sharding), like
    )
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
        # Or XLA slices again for each use.
        return lax.optimization_barrier(_slice(whole, self.start, self.size))

    def read(self, whole: Array) -> tuple[Array, Array]:
        """The chunk, and the whole to go on with."""
        return shear(_zeros(whole, self.size), whole, self._to_chunk, self._to_whole)

    def write(self, whole: Array, chunk: Array) -> Array:
        """Adds the chunk to a whole that began as zeros."""
        whole += _zeros(chunk, len(whole))
        return shear(whole, varying_like(chunk, whole), self._to_whole, self._to_chunk)[0]

    def _to_chunk(self, chunk: Array, whole: Array) -> Array:
        return chunk + self.values(whole)

    def _to_whole(self, whole: Array, chunk: Array) -> Array:
        if self.overlaps:
            chunk += _slice(whole, self.start, self.size)
        return lax.dynamic_update_slice_in_dim(
            whole, chunk, self.start, 0, allow_negative_indices=False
        )


@functools.partial(jax.jit, static_argnums=2)  # or `checkify` fails on it in a checkpoint
def _slice(whole: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(whole, start, size, allow_negative_indices=False)


def _zeros(like: Array, length: int) -> Array:
    """Rows of zeros that count as linear in `like`, and that XLA drops.

    Before jax 0.12, one side of a shear cannot have a tangent unless the other has.
    """
    return jnp.pad(like[:0], [(0, length), (0, 0)])
