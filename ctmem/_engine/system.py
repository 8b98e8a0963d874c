from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array, Float

from .._generators.base import AbstractGenerator
from .._generators.flow import AbstractFlow
from .products import feed_through, spread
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
        return lambda us: jax.tree.map(lambda w: spread(us, w), (source, self.impulses))

    def direct(self, us: Float[Array, "time in_size"]) -> Float[Array, "time out_size"]:
        """Du."""
        return feed_through(self.feedthrough, us, len(self.readout))


@jax.custom_jvp
def _with_one_gradient(weight: Array) -> Array:
    """Or XLA transposes its gradient again for each parameter that it depends on."""
    return weight


_with_one_gradient.defjvps(lambda tangent, *_: lax.optimization_barrier(tangent))
