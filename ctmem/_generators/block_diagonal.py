from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jaxtyping import Array, Complex, Float

from .base import AbstractGenerator
from .flow import AbstractFlow, Scalar, Vector


class BlockDiagonal(AbstractGenerator):
    """Several generators side by side, each keeping its own closed forms.

    The state is the parts' states, in order. The time unit is that of the first.

    !!! example

        ```python
        both = ctmem.BlockDiagonal([ctmem.ModePairs(16), ctmem.RefractoryChain(4)])
        ```
    """

    parts: tuple[AbstractGenerator, ...]

    def __init__(self, parts: Sequence[AbstractGenerator]):
        """**Arguments:**

        - `parts`: the generators on the diagonal.
        """
        self.parts = tuple(parts)
        if not parts or not all(isinstance(part, AbstractGenerator) for part in parts):
            raise ValueError(f"`parts` must be one or more generators, got {parts!r}.")

    @property
    def time_unit(self) -> float:
        return self.parts[0].time_unit

    @property
    def state_size(self) -> int:
        return sum(part.state_size for part in self.parts)

    def matrix(self) -> Float[Array, "states states"]:
        return jax.scipy.linalg.block_diag(*(part.matrix() for part in self.parts))

    def eigenvalues(self) -> Complex[Array, " states"]:
        return jnp.concatenate([part.eigenvalues() for part in self.parts])

    def input_gain(self) -> Float[Array, " states"]:
        return jnp.concatenate(
            [p.input_gain() * (self.time_unit / p.time_unit) for p in self.parts]
        )

    def flow(self, longest: Scalar) -> AbstractFlow:
        return _BlockFlow(tuple(part.flow(longest) for part in self.parts))


class _BlockFlow(AbstractFlow):
    parts: tuple[AbstractFlow, ...]

    @property
    def order(self) -> tuple[int, ...]:
        order = []
        for part in self.parts:
            order += [len(order) + index for index in part.order]
        return tuple(order)

    def transition(self, dt: Scalar, *, shared: bool) -> tuple[Any, ...]:
        return tuple(part.transition(dt, shared=shared) for part in self.parts)

    def change(self, transition: tuple[Any, ...], x: Vector) -> Vector:
        return self._by_part([part.change for part in self.parts], transition, x)

    def integral(self, transition: tuple[Any, ...], b: Vector) -> Vector:
        return self._by_part([part.integral for part in self.parts], transition, b)

    def _by_part(
        self, methods: list[Callable], transition: tuple[Any, ...], x: Vector
    ) -> Vector:
        ends = np.cumsum([len(part.order) for part in self.parts])
        pieces = zip(methods, transition, jnp.split(x, ends[:-1]), strict=True)
        return jnp.concatenate([method(own, piece) for method, own, piece in pieces])
