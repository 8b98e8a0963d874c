import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._numerics.expm import ExpTable
from .flow import AbstractFlow, DenseFlow, Scalar, Vector


class ConservingFlow(AbstractFlow):
    """The flow of a matrix whose columns each sum to `-leak`.

    Rounded entries do not sum to that, and a long step or many short ones would make
    mass of the difference. So the step is taken in a basis whose first vector measures
    the mass, where the matrix's first row can be set exactly.
    """

    reflected: DenseFlow

    def __init__(self, matrix: Float[Array, "states states"], leak: float, longest: Scalar):
        matrix = jax.vmap(_reflect, 1, 1)(jax.vmap(_reflect)(matrix))
        first_row = jnp.zeros_like(matrix[:1]).at[0, 0].set(-leak)
        self.reflected = DenseFlow(
            ExpTable(jnp.concatenate([first_row, matrix[1:]]), longest)
        )

    @property
    def layout(self) -> Int[np.ndarray, " states"]:
        return self.reflected.layout

    def transition(self, dt: Scalar, *, shared: bool) -> Any:
        return self.reflected.transition(dt, shared=shared)

    def change(self, transition: Any, x: Vector) -> Vector:
        return _reflect(self.reflected.change(transition, _reflect(x)))

    def source(self, b: Vector) -> Vector:
        return _reflect(b)

    def integral(self, transition: Any, source: Vector) -> Vector:
        return _reflect(self.reflected.integral(transition, source))


def _reflect(x: Vector) -> Vector:
    """The Householder reflection that puts -sum(x) / sqrt(N) first."""
    normal = np.full(len(x), 1 / math.sqrt(len(x)))
    normal[0] += 1
    normal = (normal / math.sqrt(normal[0])).astype(x.dtype)
    return x - normal * jnp.sum(normal * x)
