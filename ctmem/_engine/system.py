import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._generators.base import AbstractGenerator


class StateSpace(eqx.Module):
    r"""The matrices of a linear layer, in the unit of `dt`. One row is

    $$x \leftarrow Ax + KBu + B_\text{impulse}u, \qquad y = Cx + Du.$$

    **Attributes:**

    - `generator`: gives $J$, and so $A$ and $K$.
    - `held`: $B$, or None.
    - `impulse`: $B_\text{impulse}$, or None.
    - `readout`: $C$.
    - `feedthrough`: $D$ as a matrix, or a vector that is its diagonal, or None.
    """

    generator: AbstractGenerator
    held: Float[Array, "states in_size"] | None
    impulse: Float[Array, "states in_size"] | None
    readout: Float[Array, "out_size states"]
    feedthrough: Float[Array, "out_size in_size"] | Float[Array, " in_size"] | None

    def direct(self, us: Float[Array, "time in_size"]) -> Float[Array, "time out_size"]:
        """$Du$ for each row."""
        if self.feedthrough is None:
            return jnp.zeros((len(us), len(self.readout)), us.dtype)
        if self.feedthrough.ndim == 1:
            return us * self.feedthrough[None]
        return us @ self.feedthrough.T
