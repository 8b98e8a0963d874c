import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real


class LinearState(eqx.Module):
    """The state of a linear memory.

    **Attributes:**

    - `x`: the state vector, in the coordinates of `generator.matrix()`.
    - `error`: what rounding has cut from `x`. A slow mode changes by less than one
        float's spacing in a step, and would otherwise stall or drift in a stream.

    !!! example

        ```python
        state = ctmem.LinearState(jnp.ones(16))  # to start from a known vector
        ```
    """

    x: Float[Array, "*states"]
    error: Float[Array, "*states"]

    def __init__(
        self, x: Real[ArrayLike, "*states"], error: Float[Array, "*states"] | None = None
    ):
        x = jnp.asarray(x)
        self.x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
        self.error = jnp.zeros_like(self.x) if error is None else error
