"""The network round every layer under study."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

import ctmem

from ..tasks.task import Example
from .baselines import AbstractBaseline

Clock = Literal["true", "hidden", "feature"]


class Network(eqx.Module):
    """An optional gated encoder, the layer, and a GELU perceptron on its outputs.

    `layer(in_size, size, horizon, key)` makes the layer. `clock` says whether that gets the
    true steps, steps of 1, or steps of 1 and the true ones as an input.
    """

    encoder: eqx.nn.Linear | None
    layer: Any
    hidden: eqx.nn.Linear
    decoder: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    clock: str = eqx.field(static=True)
    reads_state: bool = eqx.field(static=True)

    def __init__(
        self,
        like: Example,
        out_size: int,
        *,
        layer: Callable[..., Any],
        size: int,
        hidden: int,
        encoder: int = 0,
        clock: Clock = "true",
        reads_state: bool = False,
        dropout: float = 0.0,
        key: PRNGKeyArray,
    ):
        keys, in_size = jr.split(key, 4), like.us.shape[1] + (clock == "feature")
        self.clock, self.reads_state = clock, reads_state
        self.encoder = eqx.nn.Linear(in_size, 2 * encoder, key=keys[0]) if encoder else None
        self.layer = layer(encoder or in_size, size, len(like.us), keys[1])
        width = size if reads_state else getattr(self.layer, "out_size", size)
        self.hidden = eqx.nn.Linear(width, hidden, key=keys[2])
        self.decoder = eqx.nn.Linear(hidden, out_size, key=keys[3])
        self.dropout = eqx.nn.Dropout(dropout)

    def __call__(
        self, example: Example, key: PRNGKeyArray | None = None
    ) -> Float[Array, "scored out_size"]:
        keys = [None] * 2 if key is None else jr.split(key)
        mask = example.mask
        count = len(example.targets if mask is None else mask)
        features = self.dropout(self.features(example, count), key=keys[0])
        hs = self.dropout(jax.nn.gelu(jax.vmap(self.hidden)(features)), key=keys[1])
        if mask is not None:
            hs = jnp.mean(hs, axis=0, keepdims=True, where=mask[:, None])
        return jax.vmap(self.decoder)(hs)

    def features(self, example: Example, count: int) -> Float[Array, "count width"]:
        """What the layer gives on the last `count` rows."""
        us, dt, layer = example.us, example.dt, self.layer
        if self.clock == "feature":
            us = jnp.column_stack([us, jnp.broadcast_to(dt, len(us))])
        if self.encoder is not None:
            gates, values = jnp.split(jax.vmap(self.encoder)(us), 2, axis=1)
            us = jax.nn.gelu(gates) * values
        if isinstance(layer, AbstractBaseline):
            return layer(us, count)
        dt = dt if self.clock == "true" else 1.0
        if self.reads_state:
            return layer.final_state(us, dt, check=False).x[None]
        is_linear = isinstance(layer, ctmem.AbstractLinearMemory | ctmem.FractionalMemory)
        if not is_linear or jnp.ndim(dt) or 4 * count > len(us):
            return layer(us, dt, check=False)[-count:]
        state = layer.final_state(us[:-count], dt, check=False)
        return layer(us[-count:], dt, state, check=False)
