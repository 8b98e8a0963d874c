"""A Mosaic GPU kernel that sweeps mode pairs along the rows, one thread for each pair.

XLA has no loop inside a kernel, and its tree passes over the states some eight times. This
passes once, or twice where the rows are cut into lanes. It is never differentiated: the
backward pass is the same kernel in reverse.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._generators.pairs import PairFlow
from .._numerics.rounding import sum_error
from .batches import count_members, is_unsplit, over_members, read
from .state import LinearState

_GROUP = 16  # rows whose loads are in flight together
_SHORT = 128  # rows that are quicker in one lane
_WARP = 32

_States = Float[Array, "time 2 pairs"]


def has_kernel() -> bool:
    """Whether the default device can run it."""
    device = jax.local_devices()[0]
    return is_unsplit() and getattr(device, "compute_capability", None) == "9.0"


def sweep_pairs(
    flow: PairFlow,
    transitions: tuple[Float[Array, "links pairs"], ...],
    elapsed: Float[Array, " time"],
    start: LinearState,
    drives: _States,
    reverse: bool,
) -> tuple[_States, LinearState]:
    """Every state, and the last one. There is one transition, or one for each row."""
    coupling = flow.coupling[::-1] if reverse else flow.coupling

    def sweep(
        transitions: Any, elapsed: Array, start: LinearState, drives: Array, reverse: bool
    ) -> tuple[Array, Array]:
        lane = _GROUP * math.ceil(2 * math.sqrt(len(drives)) / _GROUP)
        lane = lane if len(drives) > _SHORT else _SHORT
        lanes = math.ceil(len(drives) / lane)
        run = functools.partial(_run, lane, reverse, *transitions, coupling, drives)
        starts = jnp.stack([start.x, start.error])[None]
        if lanes == 1:
            ends, xs = run(starts, emit=True)
            return xs, ends[0]
        # Lanes run from zero, and are then the rows of a sweep that gives their starts.
        (ends,) = run(jnp.zeros((lanes, *starts.shape[1:]), starts.dtype), emit=False)
        elapsed = elapsed[::-1] if reverse else elapsed
        spans = jnp.pad(elapsed, (0, lanes * lane - len(elapsed))).reshape(lanes, -1).sum(1)
        across = flow.transitions(spans)
        reached, last = sweep(across, spans, start, ends.sum(axis=1), False)
        reached = jnp.stack([reached, jnp.zeros_like(reached)], axis=1)
        return run(jnp.concatenate([starts, reached[:-1]]), emit=True)[1], last

    xs, last = sweep(transitions, elapsed, start, drives, reverse)
    return xs, LinearState(*last)


def _run(lane: int, reverse: bool, *arrays: Array, emit: bool) -> list[Array]:
    """Each lane's end and, if `emit`, all states. A warp needs its full share of pairs."""
    pairs = arrays[0].shape[-1]
    padded = [
        jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -pairs % _WARP)])
        for array in arrays
    ]

    def launch(arrays: list[Array]) -> list[Array]:
        if not jax.export.is_symbolic_dim(count := count_members(arrays)):
            return _launch(lane, reverse, emit, *arrays)
        # A grid cannot have a symbolic size.
        return lax.map(
            lambda member: [r[0] for r in launch([read(a, member)[None] for a in arrays])],
            jnp.arange(count),
        )

    # Pallas would give a batch another axis of the grid, which ends at 65,535.
    return [result[..., :pairs] for result in over_members(launch, padded)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _launch(
    lane: int,
    reverse: bool,
    emit: bool,
    even: Float[Array, "#batch links pairs"],
    odd: Float[Array, "#batch links pairs"],
    coupling: Float[Array, "#batch 2 pairs"],
    drives: Float[Array, "#batch time 2 pairs"],
    starts: Float[Array, "#batch lanes 2 2 pairs"],
) -> list[Array]:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    arrays = even, odd, coupling, drives, starts
    batch, lanes = count_members(arrays), starts.shape[1]
    (length, _, pairs), is_shared = drives.shape[1:], even.shape[1] == 1
    width = math.gcd(pairs, 4 * _WARP)
    # A block has four warps. With fewer pairs than threads, the rest repeat the work.
    spare = 4 * _WARP // width
    warps = (-3,) * (spare < 4) + (plgpu.Replicated(spare),) * (spare > 1)
    tiling = plgpu.Tiling(((width,),) * (spare < 4) + ((_WARP,), (1,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=(-2,), vector_dim=-1)

    def body(
        even: Any, odd: Any, coupling: Any, drives: Any, starts: Any, *out: Any
    ) -> None:
        index = lax.axis_index("block")
        columns = pl.ds(lax.rem(index, pairs // width) * width, width)
        index = lax.div(index, pairs // width)
        member, own = lax.div(index, lanes), lax.rem(index, lanes)

        def load(array: Any, *at: Any) -> Array:
            part = array.at[member if array.shape[0] > 1 else 0, *at, columns]
            return plgpu.load(part, layout=layout, optimized=False)  # pyright: ignore[reportCallIssue]

        shared = load(even, 0), load(odd, 0)
        couplings = [load(coupling, k) for k in (0, 1)]

        def fetch(position: Array) -> tuple[Array, Any, list[Array]]:
            row = length - 1 - position if reverse else position
            # In reverse a row is reached by the next one's link.
            link = jnp.minimum(row + 1, length - 1) if reverse else row
            step = shared if is_shared else (load(even, link), load(odd, link))
            return row, step, [load(drives, row, k) for k in (0, 1)]

        def advance(state: list, row: Array, step: Any, drive: list[Array]) -> list:
            after = []
            for k, (x, error) in enumerate(state):
                change = step[0] * x + step[1] * couplings[k] * state[1 - k][0]
                change += drive[k] + error
                after.append((x + change, sum_error(x, change, x + change)))
                if emit:
                    out[1][member, row, k, columns] = after[k][0]
            return after

        def take(count: int, first: Array, index: Array, state: list) -> list:
            for row in [fetch(first + index * count + k) for k in range(count)]:
                state = advance(state, *row)
            return state

        first, state = (
            own * lane,
            [(load(starts, own, 0, k), load(starts, own, 1, k)) for k in (0, 1)],
        )
        rows = jnp.minimum(lane, length - first)
        groups = lax.div(rows, _GROUP)
        if length >= _GROUP:
            state = lax.fori_loop(0, groups, functools.partial(take, _GROUP, first), state)
        if length % _GROUP:
            rest = functools.partial(take, 1, first)
            state = lax.fori_loop(groups * _GROUP, rows, rest, state)
        for k in (0, 1):
            out[0][member, own, 0, k, columns], out[0][member, own, 1, k, columns] = state[
                k
            ]

    shapes = [(batch, *array.shape[1:]) for array in (starts, drives)[: 1 + emit]]
    return list(
        plgpu.kernel(
            body,
            out_type=[jax.ShapeDtypeStruct(shape, drives.dtype) for shape in shapes],
            grid=(batch * lanes * (pairs // width),),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
        )(*arrays)
    )
