import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.expm import ExpTable, exp_matrices
from .._numerics.rounding import matmul
from .flow import AbstractFlow, Scalar, Vector


class DenseFlow(AbstractFlow):
    """The flow of any matrix. A transition is `dt` itself, or two matrices if shared."""

    matrix: Float[Array, "states states"]
    table: ExpTable
    is_reflected: bool = eqx.field(static=True)

    def __init__(
        self,
        matrix: Float[Array, "states states"],
        longest: Scalar,
        column_sum: float | None = None,
    ):
        """`column_sum` says what every column would sum to, but for rounding.

        A long step, or many short ones, would make mass of that rounding. So the flow then
        works in a basis whose first vector measures the mass, where the first row of the
        matrix can be set exactly. Every other mode must decay.
        """
        self.is_reflected = column_sum is not None
        if column_sum is not None:
            matrix = jax.vmap(_reflect, 1, 1)(jax.vmap(_reflect)(matrix))
            first_row = jnp.zeros_like(matrix[:1]).at[0, 0].set(column_sum)
            matrix = jnp.concatenate([first_row, matrix[1:]])
        self.matrix = matrix
        self.table = ExpTable(matrix, longest, compensated=not self.is_reflected)

    @property
    def is_costly(self) -> bool:
        # Larger products take longer than their dispatch, and lanes would double them.
        return len(self.matrix) <= 64

    def pack(self, x: Vector) -> Vector:
        return _reflect(x) if self.is_reflected else x

    def unpack(self, x: Vector) -> Vector:
        return self.pack(x)

    def transition(self, dt: Scalar, *, shared: bool) -> Any:
        return exp_matrices(self.matrix, dt, not self.is_reflected) if shared else dt

    def repeated(self, transition: Any, dt: Scalar, count: int) -> Any:
        if count == 1:
            return transition
        half = self.repeated(transition, dt, count // 2)
        whole = _compose(half, half)
        return _compose(whole, transition) if count % 2 else whole

    def change(self, transition: Any, x: Vector) -> Vector:
        if isinstance(transition, tuple):
            return matmul(x, transition[0].T)
        return self.table.change(transition, x)

    def change_transposed(self, transition: Any, v: Vector) -> Vector:
        if isinstance(transition, tuple):
            return matmul(v, transition[0])
        return self.table.transposed().change(transition, v)

    def source(self, b: Vector) -> Vector:
        return b

    def integral(self, transition: Any, source: Vector) -> Vector:
        if isinstance(transition, tuple):
            return matmul(source, transition[1].T)
        return self.table.integral(transition, source)


def _compose(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(a + b + matmul(first[0], b) for a, b in zip(first, second, strict=True))


def _reflect(x: Vector) -> Vector:
    """The Householder reflection that puts -sum(x) / sqrt(N) first."""
    normal = np.full(len(x), 1 / math.sqrt(len(x)))
    normal[0] += 1
    normal = (normal / math.sqrt(normal[0])).astype(x.dtype)
    return x - normal * jnp.sum(normal * x)
