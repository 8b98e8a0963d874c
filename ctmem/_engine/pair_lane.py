"""What one GPU thread does: it takes one mode pair along one lane of rows.

It works out each row's transition as it goes, and in the backward pass the gradients too,
so it moves nothing but the states and their inputs. The arrays of one sequence are

| Name | Shape | What it holds |
| --- | --- | --- |
| modes | 4, pairs | the decay, the frequency and the two couplings |
| dt, reset | rows | in the modes' unit of time; one `dt` may stand for all |
| sources, drives | rows, 2, pairs | s and b in x ← x + (A - I)(x + s) + b |
| states | rows, 2, pairs | x after each row |
| first | 2, pairs | x before the first row |
| starts, ends | lanes, 2, 2, pairs | what is carried, and its rounding error |
| sums | lanes, 4, pairs | the gradient in the modes |
| d_states, d_sources, d_drives | rows, 2, pairs | gradients |
| d_dt | rows, pairs | each pair's share of that gradient |
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.dtypes import varying_like
from .._numerics.oscillation import oscillation_slopes, oscillation_values
from .._numerics.rounding import sum_error
from .batches import count_members, read, write

Arrays = dict[str, Any]
_Pair = Sequence[Array]


class Plan(NamedTuple):
    """A pass over the lanes. It runs backward if it is given `d_states`."""

    length: int
    lane: int
    wanted: tuple[str, ...]

    def results(self, arrays: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        lanes, *_, pairs = arrays["starts"].shape[1:]
        shapes = {"ends": (lanes, 2, 2), "sums": (lanes, 4), "d_dt": (self.length,)}
        return {
            name: jax.ShapeDtypeStruct(
                (count_members(arrays), *shapes.get(name, (self.length, 2)), pairs),
                arrays["starts"].dtype,
            )
            for name in self.wanted
        }


def change(step: _Pair, coupling: _Pair, x: _Pair) -> list[Array]:
    """(A - I)x, or its transpose if the couplings are swapped."""
    return [step[0] * x[k] + step[1] * coupling[k] * x[1 - k] for k in (0, 1)]


def walk(
    plan: Plan,
    arrays: Arrays,
    lane: Array,
    load: Callable[..., Array],
    store: Callable[..., Any],
    results: Any,
    group: int,
) -> Any:
    """Runs a lane by `load(array, *at)` and `results = store(results, name, value, *at)`.

    Lanes are counted in the order of the pass. `group` rows are loaded at a time.
    """
    is_backward = "d_states" in arrays

    def pair(name: str, *at: Any) -> list[Array]:
        return [load(arrays[name], *at, k) for k in (0, 1)]

    modes = [load(arrays["modes"], k) for k in range(4)]
    shared = load(arrays["dt"], 0) if arrays["dt"].shape[1] == 1 else None

    def fetch(position: Array) -> tuple[Array, Arrays]:
        index = plan.length - 1 - position if is_backward else position
        names = [name for name in ("sources", "drives", "d_states") if name in arrays]
        row: Arrays = {name: pair(name, index) for name in names}
        row["dt"] = load(arrays["dt"], index) if shared is None else shared
        if "reset" in arrays:
            row["reset"] = load(arrays["reset"], index) != 0
        if "states" in arrays:
            before = zip(pair("states", jnp.maximum(index - 1, 0)), first, strict=True)
            row["before"] = [jnp.where(index > 0, *both) for both in before]
        return index, row

    def keep(results: Any, values: Arrays, *at: Any) -> Any:
        for name in filter(values.__contains__, plan.wanted):
            for path, value in jax.tree.leaves_with_path(values[name]):
                results = store(results, name, value, *at, *(key.idx for key in path))
        return results

    def take(count: int, index: Array, carry: Any) -> Any:
        state, sums, results = carry
        for at, row in [fetch(begin + index * count + k) for k in range(count)]:
            state, values = (_backward if is_backward else _forward)(modes, state, row)
            sums = sums and _add(sums, values["d_modes"])
            results = keep(results, values, at)
        return state, sums, results

    first = pair("first") if "states" in arrays else []
    sums = [0 * mode for mode in modes] if "states" in arrays else []
    carry = [pair("starts", lane, k) for k in (0, 1)], sums, results
    begin = lane * plan.lane
    rows = jnp.minimum(plan.lane, plan.length - begin)
    groups = lax.div(rows, jnp.int32(group))
    if plan.length >= group:
        carry = lax.fori_loop(0 * rows, groups, functools.partial(take, group), carry)
    if plan.length % group:
        carry = lax.fori_loop(groups * group, rows, functools.partial(take, 1), carry)
    return keep(carry[2], {"ends": carry[0], "sums": carry[1]}, lane)


def walk_all(plan: Plan, arrays: Arrays) -> Arrays:
    """Every lane of every member in turn, in plain JAX."""
    lanes = arrays["starts"].shape[1]

    def one(index: Array, results: Arrays) -> Arrays:
        member, lane = divmod(index, lanes)

        def load(array: Array, *at: Any) -> Array:
            return read(array, member, *at)

        def store(results: Arrays, name: str, value: Array, *at: Any) -> Arrays:
            return results | {name: write(results[name], value, member, *at)}

        return walk(plan, arrays, lane, load, store, results, 1)

    empty = varying_like(jax.tree.map(jnp.zeros_like, plan.results(arrays)), arrays)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count_members(arrays) * lanes), one, empty)


@jax.jit
def _forward(modes: list[Array], state: list, row: Arrays) -> tuple[list, Arrays]:
    x, error = _cleared(row, state)
    step = oscillation_values(modes[0], modes[1], row["dt"])
    delta = change(step, modes[2:], _add(x, row.get("sources")))
    state = _compensated(x, _add(delta, _add(error, row.get("drives"))))
    return state, {"states": state[0]}


@jax.jit
def _backward(modes: list[Array], state: list, row: Arrays) -> tuple[list, Arrays]:
    """The state is the gradient in the row's x from all later rows."""
    x, error = state
    total = _add(x, row["d_states"])
    primals = modes[0], modes[1], row["dt"]
    step = oscillation_values(*primals)
    values: Arrays = {"d_drives": total}
    if "before" in row:
        moved = _add(_cleared(row, row["before"]), row.get("sources"))
        d_even = total[0] * moved[0] + total[1] * moved[1]
        crossed = total[0] * moved[1], total[1] * moved[0]
        d_odd = modes[2] * crossed[0] + modes[3] * crossed[1]
        *d_rates, values["d_dt"] = (
            factor * (even * d_even + odd * d_odd)
            for factor, even, odd in oscillation_slopes(*primals, *step)
        )
        values["d_modes"] = d_rates + [step[1] * product for product in crossed]
    values["d_sources"] = change(step, modes[:1:-1], total)
    state = _compensated(x, _add(values["d_sources"], _add(error, row["d_states"])))
    return _cleared(row, state), values


def _add(first: list[Array], second: list[Array] | None) -> list[Array]:
    return first if second is None else list(map(jnp.add, first, second))


def _compensated(x: list[Array], delta: list[Array]) -> list[list[Array]]:
    total = _add(x, delta)
    return [total, list(map(sum_error, x, delta, total))]


def _cleared(row: Arrays, values: list) -> list:
    if "reset" not in row:
        return values
    return jax.tree.map(lambda value: jnp.where(row["reset"], 0, value), values)
