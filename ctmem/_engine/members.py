"""Loops over the rows of one member of a batch after another.

They suit rows of a few elementwise operations, for which XLA makes a CPU loop one kernel.
Members side by side would need every array transposed on the way in and out.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._generators.flow import Vector
from .._numerics.dtypes import varying_like
from .batches import count_members, over_members, read, write
from .links import Links, Stepping
from .rows import States
from .state import LinearState


def sweep_members(
    stepping: Stepping,
    links: Links,
    start: LinearState,
    drives: States | None,
    reverse: bool,
) -> tuple[States, Vector]:
    """Every state, and the last one's rounding error."""
    arrays = stepping, links, start, drives
    return over_members(functools.partial(_sweep, reverse), arrays)


def sum_slopes(
    stepping: Stepping, links: Links, first: Vector, xs: States, cotangents: States
) -> Stepping:
    """The gradient in what the rows share.

    Sums over whole arrays are slower, since XLA writes out each factor.
    """
    return over_members(_sum_slopes, (stepping, links, first, xs, cotangents))


@functools.partial(jax.jit, static_argnums=0)
def _sweep(reverse: bool, arrays: Any) -> tuple[Array, Array]:
    steppings, links, starts, drives = arrays
    like = links.source if drives is None else drives
    count, length, layout = count_members(arrays), like.shape[1], like.shape[2:]

    def run(member: Array | int, results: tuple[Array, Array]) -> tuple[Array, Array]:
        stepping, start = _read((steppings, starts), member)

        def take(position: Array | int, carry: tuple[LinearState, Array]) -> Any:
            row = length - 1 - position if reverse else position
            link = _read(links, member, lax.min(row + int(reverse), length - 1))
            drive = None if drives is None else read(carry[1], member, row).reshape(layout)
            state = stepping.advance(link, carry[0], drive, reverse)
            return state, write(carry[1], state.x.ravel(), member, row)

        end, xs = lax.fori_loop(0, length, take, (varying_like(start, arrays), results[0]))
        return xs, write(results[1], end.error, member)

    xs, errors = _zeros(count, (like, starts.x))
    if drives is not None:  # Each state takes its drive's place.
        xs = jnp.broadcast_to(drives, xs.shape)
    flat = lax.collapse(xs, 2)  # or XLA stores short halves of a state number by number
    flat, errors = lax.fori_loop(0, count, run, varying_like((flat, errors), arrays))
    return flat.reshape(xs.shape), errors


@jax.jit
def _sum_slopes(arrays: Any) -> Stepping:
    steppings, links, firsts, xs, cotangents = arrays
    count = count_members(arrays)

    def run(member: Array | int, results: Stepping) -> Stepping:
        stepping, first = varying_like(_read((steppings, firsts), member), arrays)

        def take(row: Array | int, total: Stepping) -> Stepping:
            link, cotangent = _read((links, cotangents), member, row)
            x = lax.select(row > 0, read(xs, member, lax.max(row - 1, 0)), first)
            _, pull = jax.vjp(lambda stepping: stepping.carry(link, x), stepping)
            return jax.tree.map(jnp.add, total, *pull(cotangent))

        zero = jax.tree.map(jnp.zeros_like, stepping)
        total = lax.fori_loop(0, xs.shape[1], take, zero)
        return jax.tree.map(lambda whole, own: write(whole, own, member), results, total)

    return lax.fori_loop(0, count, run, varying_like(_zeros(count, steppings), arrays))


def _read(arrays: Any, *at: Any) -> Any:
    return jax.tree.map(lambda array: read(array, *at), arrays)


def _zeros(count: Any, arrays: Any) -> Any:
    return jax.tree.map(lambda a: jnp.zeros((count, *a.shape[1:]), a.dtype), arrays)
