"""Solves x[k] = x[k-1] + change(x[k-1], item[k]) for any `change`, with masks and resets.

As in `recurrence.py`, the tangent is a linear system and no loop is differentiated. So the
backward loop carries one vector, and the weights' gradients are whole matrix products.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._generators.flow import Vector
from .._numerics.dtypes import varying_like
from .._numerics.rounding import two_sum
from .cell import Row, take_row
from .chunks import worth_keeping
from .rows import States, shift_down
from .state import LinearState

_Change = Callable[[Vector, Any], Vector]


def solve_changes(
    change: _Change, start: LinearState, rows: Row
) -> tuple[LinearState, States]:
    """The last state with its rounding error, and the state after every row."""
    item = jax.tree.map(lambda array: array[0], rows[0])
    every = start, rows, item
    start, rows, item = varying_like(every, (every, jax.eval_shape(change, start.x, item)))
    closed, weights = jax.closure_convert(change, start.x, item)
    as_tree = jax.tree_util.Partial(lambda weights, *at: closed(*at, *weights), weights)
    xs, error = _solve(as_tree, rows, LinearState(*two_sum(start.x, start.error)))
    return LinearState(xs[-1], error), xs


def _advance(change: _Change, state: LinearState, row: Row) -> tuple[LinearState, Vector]:
    def cell(state: LinearState, item: Any) -> tuple[LinearState, Vector]:
        state = LinearState(*two_sum(state.x, change(state.x, item) + state.error))
        return state, state.x

    state, _ = take_row(cell, jax.tree.map(jnp.zeros_like, state), state, row)
    return state, state.x


def _carry(change: _Change, row: Row, x: Vector) -> Vector:
    return _advance(change, LinearState(x), row)[1]


@eqx.filter_custom_jvp
def _solve(change: _Change, rows: Row, start: LinearState) -> tuple[States, Vector]:
    end, xs = lax.scan(functools.partial(_advance, change), start, rows)
    return xs, end.error


@_solve.def_jvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    change, rows, start = primals
    xs, error = _solve(*primals)
    xs = worth_keeping(xs)
    before, zero = shift_down(xs, start.x), varying_like(jnp.zeros_like(start.x), xs)

    def carry_all(change: _Change, rows: Row, start: LinearState) -> States:
        return jax.vmap(functools.partial(_carry, change))(rows, shift_down(xs, start.x))

    def pushed(row: Row, x: Vector, d_x: Vector) -> Vector:
        return jax.jvp(functools.partial(_carry, change, row), (x,), (d_x,))[1]

    def push(d_x: Vector, at: Any) -> tuple[Array, Array]:
        row, x, forcing = at
        d_x = pushed(row, x, d_x) + forcing
        return d_x, d_x

    def pull(later: Vector, at: Any) -> tuple[Array, Array]:
        row, x, own = at
        _, pulled = jax.vjp(functools.partial(_carry, change, row), x)
        return pulled(later + own)[0], later + own

    def sweep(step: Callable, b: States, reverse: bool) -> States:
        return lax.scan(step, zero, (rows, before, b), reverse=reverse)[1]

    _, forcing = eqx.filter_jvp(carry_all, primals, tangents)
    d_xs = lax.custom_linear_solve(
        lambda d_xs: d_xs - jax.vmap(pushed)(rows, before, shift_down(d_xs, zero)),
        jnp.zeros_like(xs) if forcing is None else forcing,
        solve=lambda _, b: sweep(push, b, reverse=False),
        transpose_solve=lambda _, b: sweep(pull, b, reverse=True),
    )
    return (xs, error), (d_xs, jnp.zeros_like(error))
