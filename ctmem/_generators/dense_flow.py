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

_Matrix = Float[Array, "_ _"]


class DenseFlow(AbstractFlow):
    """The flow of any matrix. A transition is `dt` itself, or two matrices if shared."""

    matrix: _Matrix
    table: ExpTable
    conserving: bool = eqx.field(static=True)

    def __init__(self, matrix: _Matrix, longest: Scalar, leak: float | None = None):
        """A `leak` says that the matrix is a Markov generator less that multiple of I.

        A long step, or many short ones, would make mass of the rounding in its column
        sums. So the leak gets a state of its own, which makes them 0, and vectors are
        packed in a basis whose first vector measures the mass.
        """
        self.conserving = leak is not None
        if leak is not None:
            sink = jnp.full_like(matrix[:1], leak)
            matrix = jnp.pad(jnp.concatenate([matrix, sink]), ((0, 0), (0, 1)))
        self.matrix = matrix
        table = ExpTable(matrix, longest, self.conserving)
        if self.conserving:
            changes, integrals = jax.vmap(_to_mass_basis)(table.changes, table.integrals)
            powers, _ = jax.vmap(_to_mass_basis)(table.powers, table.powers)
            powers = powers.at[0].set(jnp.eye(len(matrix) - 1, dtype=matrix.dtype))
            table = eqx.tree_at(
                lambda t: (t.powers, t.changes, t.integrals),
                table,
                (powers, changes, integrals),
            )
        self.table = table

    @property
    def is_costly(self) -> bool:
        # Larger products take longer than their dispatch, and lanes would double them.
        return self.table.changes.shape[-1] <= 64

    def pack(self, x: Vector) -> Vector:
        return _reflect(x) if self.conserving else x

    def unpack(self, x: Vector) -> Vector:
        return self.pack(x)

    def transition(self, dt: Scalar, *, shared: bool) -> Any:
        if not shared:
            return dt
        matrices = exp_matrices(self.matrix, dt, self.conserving)
        return _to_mass_basis(*matrices) if self.conserving else matrices

    def repeated(self, transition: Any, dt: Scalar, count: int) -> Any:
        if count == 1:
            return transition
        half = self.repeated(transition, dt, count // 2)
        whole = self.compose(half, half)
        return self.compose(whole, transition) if count % 2 else whole

    def compose(self, first: tuple[Array, ...], second: tuple[Array, ...]) -> Any:
        """Two shared transitions as one. Each may leave out its K."""
        return tuple(
            a + b + matmul(first[0], b) for a, b in zip(first, second, strict=True)
        )

    def as_matrix(self, transition: Any) -> _Matrix:
        """A - I."""
        if isinstance(transition, tuple):
            return transition[0]
        identity = jnp.eye(self.table.changes.shape[-1], dtype=self.matrix.dtype)
        return jax.vmap(self.table.change, (None, 0), 1)(transition, identity)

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


def _to_mass_basis(change: _Matrix, integral: _Matrix) -> tuple[_Matrix, _Matrix]:
    """Drops the leak's state. Mass then changes by exactly what went there."""
    lost = jnp.mean(change[-1, :-1])
    change, integral = (
        jax.vmap(_reflect, 1, 1)(jax.vmap(_reflect)(m[:-1, :-1]))
        for m in (change, integral)
    )
    first_row = jnp.pad(-lost[None, None], ((0, 0), (0, len(change) - 1)))
    return jnp.concatenate([first_row, change[1:]]), integral


def _reflect(x: Vector) -> Vector:
    """The Householder reflection that puts -sum(x) / sqrt(N) first."""
    normal = np.full(len(x), 1 / math.sqrt(len(x)))
    normal[0] += 1
    normal = (normal / math.sqrt(normal[0])).astype(x.dtype)
    return x - normal * jnp.sum(normal * x)
