import abc
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float

Vector = Float[Array, "*layout"]
Scalar = Float[Array, ""]


class AbstractFlow(eqx.Module):
    r"""The exact step of a generator, prepared once for a whole sequence.

    A step of length $\Delta$ with the drive $b$ held is
    $x \leftarrow x + (A - I)x + Kb$, where $A = e^{\Delta J}$ and
    $K = \int_0^\Delta e^{sJ}\,ds$. A flow applies $A - I$ and not $A$, since $A$
    rounds to $I$ for a slow mode.

    The methods take one vector and one step; the engine maps them over rows.

    !!! example

        ```python
        flow = ctmem.ModePairs(4).flow(longest=jnp.array(10.0))
        x = flow.pack(jnp.ones(4))
        x = flow.unpack(x + flow.change(flow.transition(jnp.array(0.5), shared=False), x))
        ```
    """

    is_costly = False
    """Whether one `change` takes so many operations that sweeping the rows twice, in
    lanes side by side, beats sweeping them once in turn.
    """

    @abc.abstractmethod
    def pack(self, x: Float[Array, " states"]) -> Vector:
        """An orthogonal map to the coordinates and shape that the other methods use."""

    @abc.abstractmethod
    def unpack(self, x: Vector) -> Float[Array, " states"]:
        """The inverse of `pack`."""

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

    def repeated(self, transition: Any, dt: Scalar, count: int) -> Any:
        """The shared transition of `count` steps, given that of one step of `dt`."""
        return self.transition(count * dt, shared=True)

    def transitions(self, steps: Float[Array, " time"]) -> Any:
        """One for each row."""
        return jax.vmap(lambda dt: self.transition(dt, shared=False))(steps)

    def change_transposed(self, transition: Any, v: Vector) -> Vector:
        """$(A - I)^T v$."""
        return jax.linear_transpose(lambda x: self.change(transition, x), v)(v)[0]

    # The rest only save time, where a flow has a shorter way.

    def _held(self, transition: Any, b: Vector) -> Vector:
        """Kb."""
        return self.integral(transition, self.source(b))

    def _as_shared(self, transition: Any, dt: Scalar) -> Any:
        """The shared transition of `dt`, given the other kind."""
        return self.transition(dt, shared=True)

    def _with_slopes(self, transition: Any, dt: Scalar) -> Any:
        """The transition of `dt`, given its value with no derivatives."""
        return self.transition(dt, shared=False)

    def _for_rows(self) -> "AbstractFlow":
        """The same flow, in the layout that suits a CPU's loop over rows."""
        return self


class AbstractPlainFlow(AbstractFlow):
    """A flow in the coordinates of its generator's matrix."""

    def pack(self, x: Vector) -> Vector:
        return x

    def unpack(self, x: Vector) -> Vector:
        return x
