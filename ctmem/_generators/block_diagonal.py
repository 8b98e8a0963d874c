from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jaxtyping import Array, Complex, Float, Int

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
    def layout(self) -> Int[np.ndarray, " states"]:
        starts = np.append(0, self._ends())
        return np.concatenate(
            [starts[i] + p.layout.ravel() for i, p in enumerate(self.parts)]
        )

    def transition(self, dt: Scalar, *, shared: bool) -> tuple[Any, ...]:
        return tuple(part.transition(dt, shared=shared) for part in self.parts)

    def change(self, transition: tuple[Any, ...], x: Vector) -> Vector:
        return self._by_part(lambda i, v: self.parts[i].change(transition[i], v), x)

    def source(self, b: Vector) -> Vector:
        return self._by_part(lambda i, v: self.parts[i].source(v), b)

    def integral(self, transition: tuple[Any, ...], source: Vector) -> Vector:
        return self._by_part(lambda i, v: self.parts[i].integral(transition[i], v), source)

    def _ends(self) -> Int[np.ndarray, " parts"]:
        return np.cumsum([part.layout.size for part in self.parts])

    def _by_part(self, apply: Callable[[int, Array], Array], x: Vector) -> Vector:
        pieces = enumerate(jnp.split(x, self._ends()[:-1]))
        return jnp.concatenate(
            [apply(i, v.reshape(self.parts[i].layout.shape)).ravel() for i, v in pieces]
        )
