"""Counts parameters and FLOPs, and sizes one network to match another."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

_MOVES = (
    "broadcast", "concatenate", "convert", "copy", "dynamic", "gather", "iota", "optimiz",
    "pad", "reshape", "rev", "slice", "split", "squeeze", "stack", "stop", "transpose",
    "unstack",
)  # fmt: skip


def parameters(model: Any) -> int:
    leaves = [leaf for leaf in jax.tree.leaves(model) if hasattr(leaf, "dtype")]
    return sum(leaf.size for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact))


def flops(run: Callable[[Any, Any], Any], model: Any, inputs: Any) -> int:
    """What one more example adds to a batch of `run(model, inputs)`.

    XLA's own estimate counts a loop's body once, so this walks the program instead.
    """

    def for_batch(size: int) -> float:
        batch = jax.tree.map(
            lambda x: jnp.stack([x] * size) if eqx.is_array(x) else x, inputs
        )
        mapped = eqx.filter_vmap(run, in_axes=(None, eqx.if_array(0)))
        return _count(eqx.filter_make_jaxpr(mapped)(model, batch)[0].jaxpr)

    return round(for_batch(3) - for_batch(2))


def _count(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        inner = [getattr(v, "jaxpr", v) for v in jax.tree.leaves(list(options.values()))]
        costs = [_count(program) for program in inner if hasattr(program, "eqns")]
        arrays = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        if costs:
            total += max(costs) * options.get("length", 1)
        elif name == "dot_general":
            summed = options["dimension_numbers"][0][0]
            total += 2 * arrays[-1].size * math.prod(arrays[0].shape[i] for i in summed)
        elif name == "fft":
            total += (
                2.5 * max(a.size for a in arrays) * math.log2(options["fft_lengths"][0])
            )
        elif not name.startswith(_MOVES):
            total += max(array.size for array in arrays)
    return total


def matched(count: Callable[[int, int], int], target: int, hidden: int) -> tuple[int, int]:
    """The `size` and `hidden` whose `count` is within 3% of the target.

    The size comes first, and the perceptron's width changes only to make up the rest.
    """
    count = functools.cache(count)

    def nearest(cost: Callable[[int], int]) -> int:
        options = range(1, 8193)
        above = bisect.bisect_left(options, target, key=cost)
        return min(
            options[max(above - 1, 0) : above + 1], key=lambda n: abs(cost(n) - target)
        )

    size = nearest(lambda size: count(size, hidden))
    if abs(count(size, hidden) / target - 1) > 0.01:
        hidden = nearest(lambda hidden: count(size, hidden))
    if abs(count(size, hidden) / target - 1) > 0.03:
        raise ValueError(f"No size comes within 3% of {target}: {count(size, hidden)}.")
    return size, hidden
