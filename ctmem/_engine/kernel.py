"""A Mosaic GPU kernel that gives each mode pair of each lane a thread.

XLA has no loop inside a kernel, and its tree passes over the states some eight times.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.dtypes import varying_like
from .batches import count_members, is_unsplit, over_members, read
from .pair_lane import Arrays, Plan, walk, walk_all

GROUP = 8  # rows whose loads are in flight together
_WARP = 32


def has_kernel() -> bool:
    """Whether the default device can run it."""
    device = jax.local_devices()[0]
    return is_unsplit() and getattr(device, "compute_capability", None) == "9.0"


def run_lanes(plan: Plan, arrays: Arrays) -> Arrays:
    """The results that the plan wants."""
    # Pallas would give a batch another axis of the grid, which ends at 65,535.
    return over_members(functools.partial(_anywhere, plan), arrays)


@functools.partial(jax.jit, static_argnums=0)
def _anywhere(plan: Plan, arrays: Arrays) -> Arrays:
    """The user may place one call on the CPU."""
    pairs, count = arrays["modes"].shape[-1], count_members(arrays)
    if jax.export.is_symbolic_dim(count):  # which a grid cannot be

        def one(member: Array) -> Arrays:
            own = jax.tree.map(lambda array: read(array, member)[None], arrays)
            return jax.tree.map(lambda array: array[0], _anywhere(plan, own))

        return lax.map(one, jnp.arange(count))

    def on_gpu() -> Arrays:
        def fill_warps(array: Array) -> Array:
            padding = -pairs % _WARP if array.ndim > 2 else 0
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padding)])

        results = _launch(plan, jax.tree.map(fill_warps, arrays))
        return varying_like(jax.tree.map(lambda a: a[..., :pairs], results), arrays)

    return lax.platform_dependent(cuda=on_gpu, default=lambda: walk_all(plan, arrays))


def _launch(plan: Plan, arrays: Arrays) -> Arrays:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    lanes, *_, pairs = arrays["starts"].shape[1:]
    width = math.gcd(pairs, 4 * _WARP)
    # A block has four warps. With fewer pairs than threads, the rest repeat the work.
    spare = 4 * _WARP // width
    warps = (-3,) * (spare < 4) + (plgpu.Replicated(spare),) * (spare > 1)
    tiling = plgpu.Tiling(((width,),) * (spare < 4) + ((_WARP,), (1,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=(-2,), vector_dim=-1)

    def body(*refs: Any) -> None:
        inputs = dict(zip(arrays, refs, strict=False))
        outputs = dict(zip(plan.wanted, refs[len(arrays) :], strict=True))
        index = lax.axis_index("block")
        columns = pl.ds(lax.rem(index, jnp.int32(pairs // width)) * width, width)
        index = lax.div(index, jnp.int32(pairs // width))
        member, lane = lax.div(index, jnp.int32(lanes)), lax.rem(index, jnp.int32(lanes))

        def load(array: Any, *at: Any) -> Array:
            at = (0 if array.shape[0] == 1 else member, *at)
            if array.ndim == 2:
                return array[at]
            return plgpu.load(array.at[*at, columns], layout=layout, optimized=False)  # pyright: ignore[reportCallIssue]

        def store(_: None, name: str, value: Array, *at: Any) -> None:
            outputs[name][member, *at, columns] = value

        walk(plan, inputs, lane, load, store, None, GROUP)

    results = plgpu.kernel(
        body,
        out_type=list(plan.results(arrays).values()),
        grid=(count_members(arrays) * lanes * (pairs // width),),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(*arrays.values())
    return dict(zip(plan.wanted, results, strict=True))
