import math
from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._arguments import DEFAULT_TIMESCALES, Timescales, as_dtype, as_size, check_option
from .._engine.system import StateSpace
from .._generators.block_diagonal import BlockDiagonal
from .._generators.chain import RefractoryChain
from .._generators.pairs import ModePairs
from .linear import (
    AbstractLinearMemory,
    Feedthrough,
    make_feedthrough,
    make_selector,
    random_weight,
)


class Pathway(eqx.Module):
    """An input projection with a trained scale for the whole of it."""

    weight: Float[Array, "states in_size"]
    scale: Float[Array, ""]

    def matrix(self, gain: Float[Array, " states"]) -> Float[Array, "states in_size"]:
        return (self.scale * gain)[:, None] * self.weight


class SpectralMemory(AbstractLinearMemory):
    r"""Damped oscillators with a bulk and a boundary input. The layer to try first.

    The generator is [`ctmem.ModePairs`][], so no training can make it unstable. A row is

    $$x \leftarrow Ax + KB_\text{bulk}u + KB_\text{boundary}u, \qquad y = Cx + Du.$$

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 64, timescales=(1.0, 1000.0), key=jr.key(0))
        ys = layer(jnp.ones((4, 3)), jnp.array([1.0, 0.5, 30.0, 1.0]))
        ```
    """

    generator: ModePairs | BlockDiagonal
    bulk: Pathway
    boundary: Pathway | None
    readout: Float[Array, "out_size states"]
    feedthrough: Float[Array, "out_size in_size"] | Float[Array, " in_size"] | None
    selector: Float[Array, " in_size"] | None
    in_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)
    boundary_mode: str | None = eqx.field(static=True)

    def __init__(
        self,
        in_size: int,
        out_size: int,
        state_size: int,
        *,
        timescales: Timescales = DEFAULT_TIMESCALES,
        defective_fraction: float | int = 0.25,
        refractory_size: int = 0,
        boundary: Literal["held", "impulse"] | None = "held",
        feedthrough: Feedthrough = "auto",
        selective: bool = False,
        dtype: DTypeLike | None = None,
        key: PRNGKeyArray,
    ):
        r"""**Arguments:**

        - `in_size`, `out_size`: the numbers of channels.
        - `state_size`: the number of states in mode pairs, an even number.
        - `timescales`: the shortest and longest time to remember, in the unit of `dt`.
            Make the shortest about one typical step.
        - `defective_fraction`: the share of near-defective pairs, from 0 to 1.
        - `refractory_size`: the cells of a [`ctmem.RefractoryChain`][], whose states
            follow those of the pairs.
        - `boundary`: `"held"` as above, where both pathways add up to one projection
            and differ only in how they train. `"impulse"` adds $B_\text{boundary}u$
            whatever the step, which lets the layer count events. None leaves the
            pathway out.
        - `feedthrough`, `selective`: as for [`ctmem.LinearMemory`][].
        - `dtype`: of the parameters.
        - `key`: for the initial weights.
        """
        check_option("boundary", boundary, ("held", "impulse", None))
        self.in_size = as_size("in_size", in_size)
        self.out_size = as_size("out_size", out_size)
        self.boundary_mode = boundary
        dtype = as_dtype(dtype)
        generator = ModePairs(
            state_size,
            timescales=timescales,
            defective_fraction=defective_fraction,
            dtype=dtype,
        )
        if as_size("refractory_size", refractory_size, 0):
            chain = RefractoryChain(refractory_size, timescales=timescales, dtype=dtype)
            generator = BlockDiagonal([generator, chain])
        self.generator = generator

        keys = jr.split(key, 5)
        states = generator.state_size
        scale = 1.0 if boundary is None else math.sqrt(0.5)

        def pathway(key: PRNGKeyArray) -> Pathway:
            weight = random_weight(key, (states, in_size), dtype)
            return Pathway(weight, jnp.asarray(scale, dtype))

        self.bulk = pathway(keys[0])
        self.boundary = None if boundary is None else pathway(keys[1])
        self.readout = random_weight(keys[2], (out_size, states), dtype)
        self.feedthrough = make_feedthrough(feedthrough, in_size, out_size, dtype, keys[3])
        self.selector = make_selector(selective, in_size, dtype, keys[4])

    def state_space(self) -> StateSpace:
        gain = self.generator.input_gain()
        held, impulse = self.bulk.matrix(gain), None
        if self.boundary is not None and self.boundary_mode == "held":
            held += self.boundary.matrix(gain)
        elif self.boundary is not None:
            impulse = self.boundary.matrix(gain)
        held /= self.generator.time_unit
        return StateSpace(self.generator, held, impulse, self.readout, self.feedthrough)
