import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.expm import ExpTable
from .._numerics.rounding import matmul

Vector = Float[Array, " states"]
Scalar = Float[Array, ""]


class AbstractFlow(eqx.Module):
    r"""The exact step of a generator, prepared once for a whole sequence.

    A step of length $\Delta$ with the drive $b$ held is
    $x \leftarrow x + (A - I)x + Kb$, where $A = e^{\Delta J}$ and
    $K = \int_0^\Delta e^{sJ}\,ds$. A flow applies $A - I$ and not $A$, since $A$
    rounds to $I$ for a slow mode.

    The methods take one vector and one step; the engine maps them over rows.
    """

    order: eqx.AbstractVar[tuple[int, ...]]
    """The flow's layout: its vectors are `x[order]`, for `x` as in `matrix()`."""

    @abc.abstractmethod
    def transition(self, dt: Scalar, *, shared: bool) -> Any:
        """Whatever `change` and `integral` need for a step of length `dt`, as a pytree
        of arrays. `shared` says that many vectors will take this same step.
        """

    @abc.abstractmethod
    def change(self, transition: Any, x: Vector) -> Vector:
        """$(A - I)x$."""

    @abc.abstractmethod
    def integral(self, transition: Any, b: Vector) -> Vector:
        """$Kb$."""

    def change_transposed(self, transition: Any, v: Vector) -> Vector:
        """$(A - I)^T v$."""
        return jax.linear_transpose(lambda x: self.change(transition, x), v)(v)[0]


class DenseFlow(AbstractFlow):
    """The flow of any matrix. A transition is `dt` itself, or two matrices if shared."""

    table: ExpTable

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(range(len(self.table.scaled)))

    def transition(self, dt: Scalar, *, shared: bool) -> Any:
        return transposed_matrices(self, dt) if shared else dt

    def change(self, transition: Any, x: Vector) -> Vector:
        if isinstance(transition, tuple):
            return matmul(x, transition[0])
        return self.table.change(transition, x)

    def integral(self, transition: Any, b: Vector) -> Vector:
        if isinstance(transition, tuple):
            return matmul(b, transition[1])
        return self.table.integral(transition, b)


def transposed_matrices(
    flow: AbstractFlow, dt: Scalar
) -> tuple[Float[Array, "states states"], Float[Array, "states states"]]:
    """(A - I)ᵀ and Kᵀ, in the flow's layout."""
    transition = flow.transition(dt, shared=False)
    return jax.vmap(
        lambda v: (flow.change(transition, v), flow.integral(transition, v))
    )(jnp.eye(len(flow.order), dtype=dt.dtype))
