import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._numerics.expm import ExpTable
from .._numerics.rounding import matmul

Vector = Float[Array, "*layout"]
Scalar = Float[Array, ""]


class AbstractFlow(eqx.Module):
    r"""The exact step of a generator, prepared once for a whole sequence.

    A step of length $\Delta$ with the drive $b$ held is
    $x \leftarrow x + (A - I)x + Kb$, where $A = e^{\Delta J}$ and
    $K = \int_0^\Delta e^{sJ}\,ds$. A flow applies $A - I$ and not $A$, since $A$
    rounds to $I$ for a slow mode.

    The methods take one vector and one step; the engine maps them over rows.
    """

    @property
    @abc.abstractmethod
    def layout(self) -> Int[np.ndarray, "..."]:
        """How the flow arranges a vector: as `x[layout]`, of any shape."""

    @abc.abstractmethod
    def transition(self, dt: Scalar, *, shared: bool) -> Any:
        """Whatever `change` and `integral` need for a step of length `dt`, as a pytree
        of arrays. `shared` says that many vectors will take this same step.
        """

    @abc.abstractmethod
    def change(self, transition: Any, x: Vector) -> Vector:
        """$(A - I)x$."""

    @abc.abstractmethod
    def source(self, b: Vector) -> Vector:
        """A linear factor of $K$ that no step changes. The engine folds it into $B$."""

    @abc.abstractmethod
    def integral(self, transition: Any, source: Vector) -> Vector:
        """$Kb$, from `source(b)`."""

    def change_transposed(self, transition: Any, v: Vector) -> Vector:
        """$(A - I)^T v$."""
        return jax.linear_transpose(lambda x: self.change(transition, x), v)(v)[0]

    def pack(self, x: Float[Array, "*rows states"]) -> Float[Array, "..."]:
        """Arranges the last axis in the flow's layout."""
        return _take(x, self.layout.ravel()).reshape(*x.shape[:-1], *self.layout.shape)

    def unpack(self, x: Float[Array, "..."]) -> Float[Array, "*rows states"]:
        """The inverse of `pack`."""
        flat = x.reshape(*x.shape[: x.ndim - self.layout.ndim], -1)
        return _take(flat, self.layout.ravel().argsort())


def _take(x: Float[Array, "*shape"], order: np.ndarray) -> Float[Array, "*shape"]:
    if np.all(order == np.arange(len(order))):
        return x
    return x.at[..., order].get(unique_indices=True)


class DenseFlow(AbstractFlow):
    """The flow of any matrix. A transition is `dt` itself, or two matrices if shared."""

    table: ExpTable

    @property
    def layout(self) -> Int[np.ndarray, " states"]:
        return np.arange(len(self.table.scaled))

    def transition(self, dt: Scalar, *, shared: bool) -> Any:
        return transposed_matrices(self, dt) if shared else dt

    def change(self, transition: Any, x: Vector) -> Vector:
        if isinstance(transition, tuple):
            return matmul(x, transition[0])
        return self.table.change(transition, x)

    def source(self, b: Vector) -> Vector:
        return b

    def integral(self, transition: Any, source: Vector) -> Vector:
        if isinstance(transition, tuple):
            return matmul(source, transition[1])
        return self.table.integral(transition, source)


def transposed_matrices(
    flow: AbstractFlow, dt: Scalar
) -> tuple[Float[Array, "states states"], Float[Array, "states states"]]:
    """(A - I)ᵀ and Kᵀ."""
    transition = flow.transition(dt, shared=False)
    basis = flow.pack(jnp.eye(flow.layout.size, dtype=dt.dtype))
    change = jax.vmap(lambda x: flow.change(transition, x))(basis)
    integral = jax.vmap(lambda b: flow.integral(transition, flow.source(b)))(basis)
    return flow.unpack(change), flow.unpack(integral)
