"""Runs one bank of decaying modes on every channel.

Each mode holds e = x - λq, the input less the mode's average of its past. That takes
only the input's jumps, e ← exp(-λ dt) (e + jump), so an offset cancels exactly. The
channels share their modes, so a group of rows is one triangular matrix times its jumps,
and two thin products to and from the modes.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._generators.bank import DecayFlow, ModeBank
from .._numerics.rounding import matmul
from .chunks import Outputs, scan_chunks
from .method import Exact, dividing
from .recurrence import shift_down, solve_recurrence
from .rows import Rows, quarantine
from .state import LinearState

Channels = Float[Array, "time channels"]


class HistoryState(eqx.Module):
    r"""The state of a fractional memory.

    **Attributes:**

    - `modes`: a [`ctmem.LinearState`][] of shape (modes, in_size) that holds
        $x - \lambda_j q_j$, the last input less each mode's average of the past.
    - `previous`: the last input.
    - `started`: whether there has been one. The first is taken as the constant past.
    """

    modes: LinearState
    previous: Float[Array, "*channels"]
    started: Bool[Array, "*batch"]


class _Group(eqx.Module):
    """The matrices of one group of rows."""

    within: Float[Array, "size size"]
    to_modes: Float[Array, "modes size"]
    from_modes: Float[Array, "size modes"]

    def __init__(self, rates: Array, shares: Array, elapsed: Array, segment: Array):
        size = len(elapsed)
        below = jnp.tri(size, dtype=elapsed.dtype)
        # Each lag is its own sum: differences of a running time would lose short steps
        # after a long one. NaN must stay in its own row, which the caller spoils.
        lags = matmul(below, below * jnp.nan_to_num(elapsed)[:, None])
        reaches = (below > 0) & (segment[:, None] == segment[None])

        decays = jnp.exp(-jnp.tensordot(rates, lags, 0))
        within = matmul(shares, decays.reshape(len(rates), -1)).reshape(size, size)
        self.within = jnp.where(reaches, within, 0)
        self.to_modes = jnp.where(reaches[-1:], jnp.exp(-jnp.outer(rates, lags[-1])), 0)
        self.from_modes = shares[None] * jnp.exp(-jnp.outer(lags[:, 0], rates))


def scan_history(
    bank: ModeBank,
    read: Callable[[Channels, Channels], Outputs] | None,
    rows: Rows,
    state: HistoryState,
    method: Exact,
) -> tuple[Outputs, HistoryState]:
    """`read(x, r / a)` for every row, if `read` is given, and the final state."""
    rates, shares = (v.astype(rows.us.dtype) for v in (bank.rates(), bank.shares()))
    flow = DecayFlow(rates[:, None])
    is_plain = rows.is_even and rows.mask is None and rows.reset is None
    # Uneven groups cost size × modes exponentials a row, which few channels do not repay.
    target = 32 if is_plain else min(32, max(8, rows.us.shape[1] // 8))
    size = dividing(len(rows), target)

    def run(rows: Rows, state: HistoryState) -> tuple[Outputs, HistoryState]:
        us = rows.blank(rows.us)
        jumps, previous, started = _jumps(rows, us, state)
        jumps, bad = quarantine(jumps)
        elapsed = rows.elapsed().reshape(-1, size)
        resets = jnp.zeros(len(rows), bool) if rows.reset is None else rows.reset
        segment = jnp.cumsum(resets.reshape(-1, size), axis=1)
        bad = bad.reshape(-1, size) | jnp.isnan(elapsed)
        spoilt = lax.cummax(jnp.where(bad, segment, -1), axis=1) == segment

        if rows.is_even and rows.mask is None and rows.reset is None:
            groups = jax.vmap(_Group, (None, None, 0, 0))(
                rates, shares, elapsed[:1], segment[:1]
            )
        else:
            groups = jax.vmap(_Group, (None, None, 0, 0))(rates, shares, elapsed, segment)
        jumps = jumps.reshape(*elapsed.shape, -1)
        within = jnp.where(spoilt[:, :, None], jnp.nan, groups.within)
        to_modes = jnp.where(spoilt[:, -1:, None], jnp.nan, groups.to_modes)
        from_modes = jnp.where(spoilt[:, :, None], jnp.nan, groups.from_modes)
        drives = matmul(to_modes, jumps)
        spans = jnp.nan_to_num(elapsed).sum(axis=1)
        outer = Rows(
            spans[:, None], spans, None, None if rows.reset is None else segment[:, -1] > 0
        )
        transitions = jax.vmap(lambda dt: flow.transition(dt, shared=False))(spans)
        es, modes = solve_recurrence(
            flow, transitions, outer, state.modes, drives, method.is_parallel
        )
        final = HistoryState(modes, previous, started)
        if read is None:
            return None, final

        carried = matmul(from_modes, shift_down(es, state.modes.x + state.modes.error))
        if rows.reset is not None:
            carried = jnp.where(segment[:, :, None] > 0, 0, carried)
        ys = read(us, (matmul(within, jumps) + carried).reshape(us.shape))
        return None if ys is None else rows.blank(ys), final

    groups = -(-len(rows) // size)
    return scan_chunks(
        run,
        rows,
        state,
        size * method.rows_per_chunk(groups, size * rows.us.shape[1], size),
    )


def _jumps(
    rows: Rows, us: Channels, state: HistoryState
) -> tuple[Channels, Float[Array, " channels"], Bool[Array, ""]]:
    """Each input less the one before, and the last input and whether there is one."""
    if rows.mask is None and rows.reset is None:
        first = jnp.where(state.started, state.previous, us[0])
        return us - shift_down(us, first), us[-1], jnp.array(True)

    index = jnp.arange(1, len(us) + 1)
    exists = True if rows.mask is None else rows.mask
    resets = False if rows.reset is None else rows.reset
    # The latest row that exists or resets, where 0 stands for the incoming state.
    latest = lax.cummax(jnp.append(0, jnp.where(exists | resets, index, 0)))
    inputs = jnp.concatenate([state.previous[None], us])[latest]
    known = jnp.append(state.started, jnp.broadcast_to(exists, len(us)))[latest]
    follows = known[:-1] & exists & ~jnp.asarray(resets)
    return jnp.where(follows[:, None], us - inputs[:-1], 0), inputs[-1], known[-1]
