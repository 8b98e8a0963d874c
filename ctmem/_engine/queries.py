"""Outputs between the rows and after them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .cell import choose
from .interpolation import DEGREES, Past
from .ode import ODE, Method, schedule
from .rows import Rows, Signal

_Run = Callable[[Rows, Any], tuple[Any, Any]]


def scan_queries(
    run: _Run,
    branch: _Run,
    rows: Rows,
    state: Any,
    indices: Int[Array, " queries"],
    leads: Float[Array, " queries"],
    method: Method,
    causal: bool,
) -> Float[Array, "queries out_size"]:
    """Each query is a `branch` from the state after its row, which no later row sees."""
    schedule(method).check_whole("`outputs_at`")
    signal, dt = rows.signal, rows.elapsed()
    degree = DEGREES[method.interpolation] if isinstance(method, ODE) else 0

    def one_row(
        u: Array, dt: Array, start: Any, mask: Any = None, reset: Any = None
    ) -> Rows:
        own = None if signal is None else Signal(signal.evaluate, start[None], dt[None])
        return Rows(*jax.tree.map(lambda a: a[None], (u, dt, mask, reset)), signal=own)

    def advance(carry: Any, item: Any) -> tuple[Any, Any]:
        (state, past), (u, dt, _, mask, reset) = carry, item
        ys, state = run(one_row(*item), state)
        past = past if reset is None else choose(reset, Past.empty(degree, u), past)
        past = past.push(u, dt) if mask is None else choose(mask, past.push(u, dt), past)
        return (state, past), (ys[0], state, past)

    us, starts = rows.blank(rows.us), None if signal is None else signal.starts
    items = (us, dt, starts, rows.mask, rows.reset)
    first = jax.tree.map(lambda array: array[0], items)
    # Interpolation adds its past to the state, so the loop starts with the same structure.
    state = run(one_row(*first[:3], mask=jnp.array(False)), state)[1]
    _, stored = lax.scan(advance, (state, Past.empty(degree, us[0])), items)
    following = rows.following()

    def answer(index: Array, lead: Array) -> Array:
        y, state, past = jax.tree.map(lambda array: array[index], stored)
        later = following[index]
        held = causal | (later == index)
        if signal is None:
            share = lead / jnp.where(dt[later] > 0, dt[later], 1)
            u = jnp.where(held, us[index], past.interpolate(us[later], dt[later], share))
            state, start = _straightened(state, held), None
        else:
            start = signal.starts[index] + signal.spans[index]
            u = signal.evaluate(start + lead)
        return jnp.where(lead == 0, y, branch(one_row(u, lead, start), state)[0][0])

    return jax.vmap(answer)(indices, leads)


def _straightened(state: Any, flag: Array) -> Any:
    """If `flag`, every interpolation goes on in a straight line."""

    def straighten(node: Any) -> Any:
        if not isinstance(node, Past):
            return node
        return Past(node.us, jnp.where(flag, 0, node.dt), node.started)

    return jax.tree.map(straighten, state, is_leaf=lambda node: isinstance(node, Past))
