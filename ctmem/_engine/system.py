from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._generators.base import AbstractGenerator
from .._generators.flow import AbstractFlow
from .rows import States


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
    held: Float[Array, "in_size *layout"] | None
    impulses: Float[Array, "in_size *layout"] | None
    readout: Float[Array, "out_size *layout"]
    feedthrough: Float[Array, "out_size in_size"] | Float[Array, " in_size"] | None

    def __init__(self, system: StateSpace, flow: AbstractFlow):
        held, impulse = jax.tree.map(_with_one_gradient, (system.held, system.impulse))
        pack = jax.vmap(flow.pack)
        self.flow = flow
        self.held = None if held is None else pack(held.T)
        self.impulses = None if impulse is None else pack(impulse.T)
        self.readout = pack(system.readout)
        self.feedthrough = system.feedthrough

    def gain(self, transition: Any) -> Float[Array, "in_size *layout"]:
        """(KB + B_impulse)ᵀ: on even steps, all pathways are one projection."""
        if self.held is None:
            assert self.impulses is not None
            return self.impulses
        held = jax.vmap(self.flow._held, (None, 0))(transition, self.held)
        return held if self.impulses is None else held + self.impulses

    def inflows(
        self, shared: Any
    ) -> Callable[[Array], tuple[States | None, States | None]]:
        """What gives each row's source and drive. `shared` is None on uneven steps."""
        if shared is not None:
            gain = self.gain(shared)
            return lambda us: (None, spread(us, gain))
        source = None if self.held is None else jax.vmap(self.flow.source)(self.held)

        def uneven(us: Float[Array, "time in_size"]) -> tuple[States | None, States | None]:
            sources, impulses = jax.tree.map(
                lambda weight: spread(us, weight), (source, self.impulses)
            )
            # Or XLA computes this product's cotangent twice, once in transposed order.
            return lax.optimization_barrier(sources), impulses

        return uneven

    def direct(self, us: Float[Array, "time in_size"]) -> Float[Array, "time out_size"]:
        """Du."""
        return feed_through(self.feedthrough, us, len(self.readout))


@jax.custom_jvp
def _with_one_gradient(weight: Array) -> Array:
    """Or XLA transposes its gradient again for each parameter that it depends on."""
    return weight


_with_one_gradient.defjvps(lambda tangent, *_: lax.optimization_barrier(tangent))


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
    return (us @ _flat(weight)).reshape(len(us), *weight.shape[1:])


def collect(
    xs: Float[Array, "time *layout"], weight: Float[Array, "channels *layout"]
) -> Float[Array, "time channels"]:
    """From states to channels."""
    return _flat(xs) @ _flat(weight).T


def _flat(vectors: Float[Array, "count *layout"]) -> Float[Array, "count size"]:
    # Fused with what makes the vectors, the reshape would keep that from vectorising.
    return lax.optimization_barrier(vectors).reshape(len(vectors), -1)
