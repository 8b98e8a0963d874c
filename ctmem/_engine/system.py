from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._generators.base import AbstractGenerator
from .._generators.flow import AbstractFlow


class StateSpace(eqx.Module):
    r"""The matrices of a linear layer, in the unit of `dt`. One row is

    $$x \leftarrow Ax + KBu + B_\text{impulse}u, \qquad y = Cx + Du.$$

    **Attributes:**

    - `generator`: gives $J$, and so $A$ and $K$.
    - `held`: $B$, or None.
    - `impulse`: $B_\text{impulse}$, or None.
    - `readout`: $C$.
    - `feedthrough`: $D$ as a matrix, or a vector that is its diagonal, or None.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        assert layer.state_space().held.shape == (16, 3)
        ```
    """

    generator: AbstractGenerator
    held: Float[Array, "states in_size"] | None
    impulse: Float[Array, "states in_size"] | None
    readout: Float[Array, "out_size states"]
    feedthrough: Float[Array, "out_size in_size"] | Float[Array, " in_size"] | None


class Projections(eqx.Module):
    """A system's matrices, with their states in the layout of its flow."""

    flow: AbstractFlow
    sources: Float[Array, "in_size *layout"] | None
    impulses: Float[Array, "in_size *layout"] | None
    readout: Float[Array, "out_size *layout"]
    feedthrough: Float[Array, "out_size in_size"] | Float[Array, " in_size"] | None

    def __init__(self, system: StateSpace, flow: AbstractFlow):
        held, impulse, pack = system.held, system.impulse, jax.vmap(flow.pack)
        self.flow = flow
        self.sources = None if held is None else jax.vmap(flow.source)(pack(held.T))
        self.impulses = None if impulse is None else pack(impulse.T)
        self.readout = pack(system.readout)
        self.feedthrough = system.feedthrough

    def gain(self, transition: Any) -> Float[Array, "in_size *layout"]:
        """(KB + B_impulse)ᵀ: on even steps, all pathways are one projection."""
        return self._both(
            lambda sources: jax.vmap(self.flow.integral, (None, 0))(transition, sources),
            lambda impulses: impulses,
        )

    def drives(
        self, transitions: Any, us: Float[Array, "time in_size"]
    ) -> Float[Array, "time *layout"]:
        """KBu + B_impulse u, with a transition for each row."""

        def held(sources: Array) -> Array:
            # Or XLA computes this product's cotangent twice, once in transposed order.
            inflow = lax.optimization_barrier(spread(us, sources))
            return jax.vmap(self.flow.integral)(transitions, inflow)

        return self._both(held, lambda impulses: spread(us, impulses))

    def direct(self, us: Float[Array, "time in_size"]) -> Float[Array, "time out_size"]:
        """Du."""
        return feed_through(self.feedthrough, us, len(self.readout))

    def _both(self, held: Callable, impulse: Callable) -> Array:
        if self.impulses is None:
            return held(self.sources)
        if self.sources is None:
            return impulse(self.impulses)
        return held(self.sources) + impulse(self.impulses)


def feed_through(
    weight: Float[Array, "..."] | None, us: Float[Array, "time in_size"], out_size: int
) -> Float[Array, "time out_size"]:
    """Du, where D is a matrix, the diagonal of one, or None."""
    if weight is None:
        return jnp.zeros((len(us), out_size), us.dtype)
    return us * weight[None] if weight.ndim == 1 else us @ weight.T


def spread(
    us: Float[Array, "time channels"], weight: Float[Array, "channels *layout"]
) -> Float[Array, "time *layout"]:
    """From channels to states."""
    return (us @ weight.reshape(len(weight), -1)).reshape(len(us), *weight.shape[1:])


def collect(
    xs: Float[Array, "time *layout"], weight: Float[Array, "channels *layout"]
) -> Float[Array, "time channels"]:
    """From states to channels."""
    return xs.reshape(len(xs), -1) @ weight.reshape(len(weight), -1).T
