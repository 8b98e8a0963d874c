"""A stream at one fixed step."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree, Real

from ._arguments import as_positive
from ._engine.method import Exact
from ._generators.base import AbstractGenerator
from ._generators.flow import AbstractFlow, Scalar, Vector
from ._layers.base import AbstractMemory
from ._layers.dmdc import DMDcMemory
from ._layers.linear import AbstractLinearMemory
from ._numerics.dtypes import cast, working_dtype


class Stepper:
    """A layer's [`step`][ctmem.AbstractMemory.step] at one `dt`, for a fast stream.

    It discretises once, and checks its arguments only when it compiles. It keeps the
    weights that the layer had when it was made.

    !!! example

        ```python
        layer = ctmem.CyclicMemory(3, 2, 16, key=jr.key(0))
        step, state = ctmem.Stepper(layer, 0.1), layer.init_state()
        for u in np.ones((10, 3), np.float32):
            y, state = step(u, state)
        ```
    """

    def __init__(self, layer: AbstractMemory, dt: float | int = 1.0):
        """**Arguments:**

        - `layer`: any memory, block or stack. Its dropout is switched off.
        - `dt`: the step.
        """
        if not isinstance(layer, AbstractMemory):
            raise ValueError(f"`layer` must be a memory, got {type(layer).__name__}.")
        dt = as_positive("dt", dt, or_zero=True)
        fixed = _discretised(
            eqx.nn.inference_mode(layer), jnp.asarray(dt, working_dtype(layer))
        )
        method = Exact(parallel=False)

        def step(u: Array, state: PyTree, mask: Any, reset: Any) -> tuple[Array, PyTree]:
            return fixed.step(u, dt, state, mask, reset, method=method, check=False)

        self._step = jax.jit(step)

    def __call__(
        self,
        u: Real[ArrayLike, " in_size"],
        state: PyTree,
        mask: Bool[ArrayLike, ""] | None = None,
        reset: Bool[ArrayLike, ""] | None = None,
    ) -> tuple[Float[Array, " out_size"], PyTree]:
        """The row's output, and the state after it."""
        return self._step(u, state, mask, reset)


@eqx.filter_jit
def _discretised(model: AbstractMemory, dt: Scalar) -> AbstractMemory:
    def has_generator(node: Any) -> bool:
        return isinstance(node, AbstractLinearMemory | DMDcMemory)

    def generators(model: AbstractMemory) -> list[AbstractGenerator]:
        layers = filter(has_generator, jax.tree.leaves(model, is_leaf=has_generator))
        # A selective layer's step depends on its input.
        return [n.generator for n in layers if getattr(n, "selector", None) is None]

    def fix(generator: AbstractGenerator) -> _FixedGenerator:
        flow = generator.flow(dt)
        return _FixedGenerator(
            generator, _FixedFlow(flow, flow.transition(dt, shared=True))
        )

    return eqx.tree_at(generators, cast(model, dt.dtype), replace_fn=fix)


class _FixedFlow(AbstractFlow):
    """Every step is the one that it was made with."""

    flow: AbstractFlow
    step: Any

    def pack(self, x: Float[Array, " states"]) -> Vector:
        return self.flow.pack(x)

    def unpack(self, x: Vector) -> Float[Array, " states"]:
        return self.flow.unpack(x)

    def transition(self, dt: Scalar, *, shared: bool) -> Any:
        return self.step

    def change(self, transition: Any, x: Vector) -> Vector:
        return self.flow.change(transition, x)

    def source(self, b: Vector) -> Vector:
        return self.flow.source(b)

    def integral(self, transition: Any, source: Vector) -> Vector:
        return self.flow.integral(transition, source)


class _FixedGenerator(AbstractGenerator):
    generator: AbstractGenerator
    fixed: _FixedFlow

    @property
    def time_unit(self) -> float:
        return self.generator.time_unit

    def matrix(self) -> Float[Array, "states states"]:
        return jnp.asarray(self.generator.matrix())

    def input_gain(self) -> Float[Array, " states"]:
        return self.generator.input_gain()

    def flow(self, longest: Scalar) -> AbstractFlow:
        return self.fixed
