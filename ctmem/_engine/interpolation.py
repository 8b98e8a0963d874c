"""The input between two rows, as a polynomial through the later one and those before it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

DEGREES = {"held": 0, "linear": 1, "cubic": 3}
_Input = Float[Array, " channels"]


class Past(eqx.Module):
    """The last rows that exist, newest first, and the step that led to each."""

    us: Float[Array, "*batch degree channels"]
    dt: Float[Array, "*batch degree"]
    started: Bool[Array, "*batch"]

    @classmethod
    def empty(cls, degree: int, u: _Input) -> "Past":
        us = jnp.zeros((degree, len(u)), u.dtype)
        return cls(us, jnp.zeros(degree, u.dtype), jnp.array(False))

    def push(self, u: _Input, dt: Float[Array, ""]) -> "Past":
        us = jnp.concatenate([u[None], self.us])[:-1]
        steps = jnp.append(jnp.where(self.started, dt, 0), self.dt)[:-1]
        return Past(us, steps, jnp.ones_like(self.started))

    def interpolate(
        self, u: _Input, dt: Float[Array, ""], share: Float[Array, ""]
    ) -> _Input:
        """The input after this share of the step `dt` that ends in `u`, in Newton's form.

        An earlier row counts only while no gap is under a tenth of the step, since a
        slope from two close samples would be mostly their noise.
        """
        usable, nodes = self.started, [jnp.ones_like(dt), jnp.zeros_like(dt)]
        differences, value, basis = [u], u, 1.0
        for k, earlier in enumerate(self.us):
            if k:
                usable &= (10 * self.dt[k - 1] > dt) & (dt > 0)
                gap = jnp.where(usable, self.dt[k - 1], 1) / jnp.where(usable, dt, 1)
                nodes.append(nodes[-1] - gap)
            newer, differences = differences, [earlier]
            for j, difference in enumerate(newer):
                differences.append(
                    (difference - differences[-1]) / (nodes[k - j] - nodes[k + 1])
                )
            basis *= share - nodes[k]
            value += jnp.where(usable, basis * differences[-1], 0)
        return value


class InterpolatedState(eqx.Module):
    """A memory's state after a run with an interpolated input.

    **Attributes:**

    - `state`: the state proper.
    - `past`: the last few inputs, through which the next piece's input will pass.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        method = ctmem.ODE(interpolation="linear")
        state = layer.final_state(jnp.ones((4, 3)), method=method)
        assert state.state.x.shape == (16,)
        ```
    """

    state: PyTree
    past: Past


def without_pasts(state: PyTree) -> PyTree:
    """Every memory's state proper."""

    def is_wrapped(node: Any) -> bool:
        return isinstance(node, InterpolatedState)

    return jax.tree.map(
        lambda n: n.state if is_wrapped(n) else n, state, is_leaf=is_wrapped
    )
