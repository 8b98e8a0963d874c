from typing import Any, Literal

from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._arguments import DEFAULT_TIMESCALES, Timescales
from .._engine.system import StateSpace
from .._generators.cycle import MarkovCycle
from .linear import AbstractLinearMemory, Feedthrough, LinearMemory


class CyclicMemory(AbstractLinearMemory):
    r"""A [`ctmem.MarkovCycle`][] with projections: a leaky delay line bent into a ring.

    Choose it where frequencies must stay under a limit that can be certified.

    !!! example

        ```python
        layer = ctmem.CyclicMemory(3, 2, 32, max_frequency=0.5, key=jr.key(0))
        assert jnp.abs(layer.generator.eigenvalues().imag).max() <= 0.5001
        ```
    """

    linear: LinearMemory

    def __init__(
        self,
        in_size: int,
        out_size: int,
        state_size: int,
        *,
        timescales: Timescales = DEFAULT_TIMESCALES,
        leak: float | int | None = None,
        max_frequency: float | int | None = None,
        input_mode: Literal["held", "impulse"] = "held",
        feedthrough: Feedthrough = "auto",
        selective: bool = False,
        dtype: DTypeLike | None = None,
        key: PRNGKeyArray,
    ):
        """**Arguments:**

        - `in_size`, `out_size`: the numbers of channels.
        - `state_size`, `timescales`, `leak`, `max_frequency`: as for
            [`ctmem.MarkovCycle`][].
        - `input_mode`, `feedthrough`, `selective`: as for [`ctmem.LinearMemory`][].
        - `dtype`: of the parameters.
        - `key`: for the initial weights.
        """
        cycle = MarkovCycle(
            state_size,
            timescales=timescales,
            leak=leak,
            max_frequency=max_frequency,
            dtype=dtype,
        )
        self.linear = LinearMemory(
            cycle,
            in_size,
            out_size,
            input_mode=input_mode,
            feedthrough=feedthrough,
            selective=selective,
            dtype=dtype,
            key=key,
        )

    @property
    def generator(self) -> Any:
        """The [`ctmem.MarkovCycle`][]."""
        return self.linear.generator

    @property
    def selector(self) -> Float[Array, " in_size"] | None:
        return self.linear.selector

    @property
    def in_size(self) -> int:
        return self.linear.in_size

    @property
    def out_size(self) -> int:
        return self.linear.out_size

    def state_space(self) -> StateSpace:
        return self.linear.state_space()
