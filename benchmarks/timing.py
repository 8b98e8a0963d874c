"""Compiles and times layers side by side."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Called as `layer(us, dt)` on one sequence; its floating arrays are its parameters.
Layer = Callable[[Array, Any], Array]


@dataclasses.dataclass(frozen=True)
class Cost:
    run_ms: float
    compile_s: float
    temporary_mb: float


def measure(
    layers: Sequence[Layer],
    us: Float[Array, "batch time width"],
    dt: Float[Array, "batch time"] | None,
    *,
    backward: bool,
    repeats: int,
) -> list[Cost]:
    """The cost of each layer on one batch, with steps of 1 if `dt` is None.

    The backward pass is the gradient of the mean squared output in the parameters and
    the inputs, as for a layer inside a model. The layers take turns, so a change in the
    machine's load falls on all of them, and each gets its median.
    """
    programs = [_compile(layer, us, dt, backward) for layer in layers]
    times: list[list[float]] = [[] for _ in layers]
    for _ in range(repeats):
        for (run, _, _), seconds in zip(programs, times, strict=True):
            run()  # so that each is timed with its own memory warm, as in a training loop
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    return [
        Cost(1e3 * statistics.median(seconds), compile_s, temporary_mb)
        for (_, compile_s, temporary_mb), seconds in zip(programs, times, strict=True)
    ]


def _compile(
    layer: Layer, us: Array, dt: Array | None, backward: bool
) -> tuple[Callable[[], Any], float, float]:
    parameters, rest = eqx.partition(layer, eqx.is_inexact_array)

    def outputs(parameters: Any, us: Array, dt: Array | None) -> Array:
        layer = eqx.combine(parameters, rest)
        return jax.vmap(lambda us, dt: layer(us, 1.0 if dt is None else dt))(us, dt)

    def loss(parameters: Any, us: Array, dt: Array | None) -> Array:
        return jnp.mean(outputs(parameters, us, dt) ** 2)

    function = jax.value_and_grad(loss, argnums=(0, 1)) if backward else outputs
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(function).lower(parameters, us, dt).compile()
    compile_s = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    return (
        lambda: jax.block_until_ready(compiled(parameters, us, dt)),
        compile_s,
        memory.temp_size_in_bytes / 1e6,
    )
