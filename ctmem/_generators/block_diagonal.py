import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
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
        flows = tuple(part.flow(longest) for part in self.parts)
        vectors = [jnp.zeros(part.state_size) for part in self.parts]
        shapes = [
            jax.eval_shape(f.pack, v).shape for f, v in zip(flows, vectors, strict=True)
        ]
        return _BlockFlow(flows, tuple(shapes))


class _BlockFlow(AbstractFlow):
    """Its vectors are those of the parts, flattened and joined."""

    parts: tuple[AbstractFlow, ...]
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @property
    def is_costly(self) -> bool:
        return any(part.is_costly for part in self.parts)

    def pack(self, x: Vector) -> Vector:
        return self._by_part(lambda i, v: self.parts[i].pack(v.ravel()), x)

    def unpack(self, x: Vector) -> Vector:
        return self._by_part(lambda i, v: self.parts[i].unpack(v), x)

    def transition(self, dt: Scalar, *, shared: bool) -> tuple[Any, ...]:
        return tuple(part.transition(dt, shared=shared) for part in self.parts)

    def change(self, transition: tuple[Any, ...], x: Vector) -> Vector:
        return self._by_part(lambda i, v: self.parts[i].change(transition[i], v), x)

    def source(self, b: Vector) -> Vector:
        return self._by_part(lambda i, v: self.parts[i].source(v), b)

    def integral(self, transition: tuple[Any, ...], source: Vector) -> Vector:
        return self._by_part(lambda i, v: self.parts[i].integral(transition[i], v), source)

    def _by_part(self, apply: Callable[[int, Array], Array], x: Vector) -> Vector:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        pieces = enumerate(jnp.split(x, ends[:-1]))
        return jnp.concatenate(
            [apply(i, v.reshape(self.shapes[i])).ravel() for i, v in pieces]
        )
