import functools
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray, PyTree

from .._arguments import as_fraction
from .._engine.chunks import Outputs
from .._engine.ode import Method
from .._engine.rows import Rows
from .._numerics.dtypes import working_dtype
from .base import AbstractLayer, AbstractMemory, Key, split_key

# Elementwise work is quicker to repeat in the backward pass than to keep.
_recomputed = functools.partial(
    jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable
)


class Block(AbstractMemory):
    r"""A residual block round a memory: norm, memory, gated channel mixer.

    $$h = \operatorname{gelu}(\text{memory}(\operatorname{norm}(u))), \qquad
    y = u + \operatorname{dropout}\big((W_1h + b_1) \odot \sigma(W_2h + b_2)\big)$$

    The norm is over the channels of one row, so the block is as causal as its memory,
    whose state is the block's.

    !!! example

        ```python
        memory = ctmem.SpectralMemory(8, 8, 16, key=jr.key(0))
        block = ctmem.Block(memory, dropout=0.1, key=jr.key(1))
        ys = block(jnp.ones((100, 8)), key=jr.key(2))
        ys = eqx.nn.inference_mode(block)(jnp.ones((100, 8)))
        ```
    """

    norm: eqx.nn.LayerNorm
    memory: AbstractLayer
    mixer: eqx.nn.Linear
    dropout: eqx.nn.Dropout | None

    def __init__(
        self, memory: AbstractLayer, *, dropout: float | int = 0.0, key: PRNGKeyArray
    ):
        """**Arguments:**

        - `memory`: any memory, whose `in_size` is the block's width. With a
            [`ctmem.Bidirectional`][] one, the block can only be called.
        - `dropout`: the probability of dropping an entry of the residual branch.
        - `key`: for the initial weights.
        """
        if not isinstance(memory, AbstractLayer):
            raise ValueError(f"`memory` must be a memory, got {type(memory).__name__}.")
        dropout = as_fraction("dropout", dropout)
        if dropout == 1:
            raise ValueError("`dropout` must be below 1, got 1.")
        if memory.in_size == 1:
            raise ValueError(
                "A block needs a `width`, its memory's `in_size`, of at least 2, since the "
                "norm of one channel is a constant. A `Stack` widens its input first."
            )
        dtype = working_dtype(memory)
        self.norm = eqx.nn.LayerNorm(memory.in_size, dtype=dtype)
        self.memory = memory
        self.mixer = eqx.nn.Linear(
            memory.out_size, 2 * memory.in_size, dtype=dtype, key=key
        )
        self.dropout = eqx.nn.Dropout(dropout) if dropout else None

    @property
    def in_size(self) -> int:
        return self.memory.in_size

    @property
    def out_size(self) -> int:
        return self.memory.in_size

    def init_state(self) -> PyTree:
        if not isinstance(self.memory, AbstractMemory):
            raise ValueError(
                "A bidirectional layer has no `state`, since it needs the whole "
                "sequence. Call it as `layer(us, dt)`."
            )
        return self.memory.init_state()

    def _run(
        self, rows: Rows, state: Any, method: Method, key: Key, emit: bool
    ) -> tuple[Outputs, Any]:
        memory_key, dropout_key = split_key(key, 2)
        us = rows.blank(rows.us)
        inner = rows.map(_recomputed(lambda u: self.norm(u)))
        hs, state = self.memory._run(inner, state, method, memory_key, emit)
        if hs is None:
            return None, state
        branch = jax.vmap(_recomputed(lambda h: jax.nn.glu(self.mixer(jax.nn.gelu(h)))))(hs)
        if self.dropout is not None:
            if key is None and not self.dropout.inference:
                raise ValueError(
                    "Dropout needs a `key`. Pass one, or switch it off with "
                    "`eqx.nn.inference_mode(model)`."
                )
            branch = self.dropout(branch, key=dropout_key)
        return rows.blank(us + branch), state
