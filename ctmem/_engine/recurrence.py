"""Solves x[k] = A[k] x[k-1] + b[k] over one chunk, with masks and resets.

Its tangent obeys the same recurrence, which is a block-bidiagonal linear system.
Stating it as one gives JAX derivatives of every order: the backward pass is the same
sweep in reverse, and no loop is ever differentiated.
"""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .._generators.flow import AbstractFlow, Vector
from .._numerics.dtypes import varying_like
from .._numerics.rounding import two_sum
from .chunks import worth_keeping
from .links import Links, Stepping
from .members import sum_slopes
from .method import Exact
from .rows import Rows, States, shift_down
from .state import LinearState
from .sweeps import Recurrence, make_recurrence
from .tangents import shear


def solve_recurrence(
    flow: AbstractFlow,
    shared: Any,
    rows: Rows,
    start: LinearState,
    drives: States | None,
    method: Exact,
    sources: States | None = None,
) -> tuple[States, LinearState]:
    """The state after every row, and the last one with its rounding error.

    `shared` is the transition of even steps, and else None. A row's b is its drive plus,
    on uneven steps, the integral of its source.
    """
    recurrence, drives = make_recurrence(flow, shared, rows, drives, sources, method)
    recurrence, start = varying_like((recurrence, start), (recurrence, start, drives))
    xs, error = _solve(recurrence, LinearState(*two_sum(start.x, start.error)), drives)
    return xs, LinearState(xs[-1], error)


@eqx.filter_custom_jvp
def _solve(
    recurrence: Recurrence, start: LinearState, drives: States | None
) -> tuple[States, Vector]:
    return recurrence.sweep(start, drives)


@_solve.def_jvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    (recurrence, start, drives), (d_recurrence, d_start, d_drives) = primals, tangents
    xs, error = _solve(*primals)
    xs = worth_keeping(xs)
    stepping, links = recurrence.stepping, recurrence.links
    linear = dataclasses.replace(recurrence, links=links.without_source())
    zero = LinearState(jnp.zeros_like(start.x))

    def carry_all(stepping: Stepping, links: Links, xs: States, first: Vector) -> States:
        return jax.vmap(stepping.carry)(links, shift_down(xs, first))

    @jax.jit  # so that it is traced once
    def by_shared(d_stepping: Stepping) -> States | None:
        rows = functools.partial(carry_all, links=links, xs=xs, first=start.x)
        return eqx.filter_jvp(rows, (stepping,), (d_stepping,))[1]

    def right_side(varied: Stepping, own: Links, first: Vector, drives: Any) -> States:
        entering = stepping.carry(jax.tree.map(lambda a: a[0], linear.links), first)
        entering = jnp.pad(entering[None], [(0, len(xs) - 1)] + [(0, 0)] * entering.ndim)
        carried = carry_all(varied, own, xs, start.x) + entering
        return carried if drives is None else carried + drives

    d_stepping, others = d_recurrence.stepping, (d_recurrence.links, d_start.x, d_drives)
    # The shared part is summed by a loop of its own, if there is a rest to add it to.
    has_both = jax.tree.leaves(d_stepping) and jax.tree.leaves(others)
    is_apart = links.dt is not None and has_both
    together = jax.tree.map(lambda _: None, stepping) if is_apart else d_stepping
    _, forcing = eqx.filter_jvp(
        right_side, (stepping, links, start.x, drives), (together, *others)
    )
    if is_apart:
        forcing, _ = shear(
            forcing,
            d_stepping,
            lambda forcing, d_stepping: _added(forcing, by_shared(d_stepping)),
            lambda d_stepping, cotangents: _added(
                d_stepping, sum_slopes(stepping, links, start.x, xs, cotangents)
            ),
        )
    d_xs = lax.custom_linear_solve(
        lambda d_xs: d_xs - carry_all(stepping, linear.links, d_xs, zero.x),
        jnp.zeros_like(xs) if forcing is None else forcing,
        solve=lambda _, b: linear.sweep(zero, b)[0],
        transpose_solve=lambda _, b: linear.sweep(zero, b, reverse=True)[0],
    )
    return (xs, error), (d_xs, jnp.zeros_like(error))


def _added(base: Any, term: Any) -> Any:
    """Their sum, where None is zero."""
    return jax.tree.map(
        lambda a, b: a if a is None or b is None else a + b,
        base,
        term,
        is_leaf=lambda a: a is None,
    )
