import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .linear import random_weight


class GatedPerceptron(eqx.Module):
    """gate · W₂ tanh(W₁ [x; u] + b): bounded, and 0 at the start.

    Only the gate starts at 0. If W₂ did too, neither would ever get a gradient.
    """

    state_weight: Float[Array, "width states"]
    input_weight: Float[Array, "width inputs"]  # the last input is the constant 1
    output_weight: Float[Array, "out_size width"]
    gate: Float[Array, " out_size"]

    def __init__(
        self,
        states: int,
        inputs: int,
        width: int,
        out_size: int,
        dtype: np.dtype,
        key: PRNGKeyArray,
    ):
        first_key, second_key = jr.split(key)
        first = random_weight(first_key, (width, states + inputs), dtype)
        self.state_weight, self.input_weight = jnp.split(first, [states], axis=1)
        self.output_weight = random_weight(second_key, (out_size, width), dtype)
        self.gate = jnp.zeros(out_size, dtype)

    def encode(self, inputs: Float[Array, " inputs"]) -> Float[Array, " width"]:
        """The inputs' share of the hidden sums, which needs no state."""
        return inputs @ self.input_weight.T

    def __call__(
        self, x: Float[Array, " states"], encoded: Float[Array, " width"]
    ) -> Float[Array, " out_size"]:
        hidden = jnp.tanh(x @ self.state_weight.T + encoded)
        return hidden @ (self.gate[:, None] * self.output_weight).T
