from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray, PyTree

from .._arguments import Timescales, as_dtype, as_size, check_option
from .._engine.chunks import Outputs
from .._engine.ode import Method
from .._engine.rows import Rows
from .base import AbstractMemory, Key, split_key
from .bidirectional import Bidirectional
from .block import Block
from .spectral import SpectralMemory

_Constructor = Callable[..., AbstractMemory]


class Stack(AbstractMemory):
    """A whole model: a linear encoder, some [`ctmem.Block`][]s and a linear decoder.

    Its state is a tuple with one entry for each block.

    !!! example

        ```python
        model = ctmem.Stack(3, 2, 16, width=32, depth=2, key=jr.key(0))
        ys = model(jnp.ones((100, 3)), 0.5)

        selective = functools.partial(ctmem.SpectralMemory, selective=True)
        model = ctmem.Stack(3, 2, 16, memory=selective, key=jr.key(0))
        ```
    """

    encoder: eqx.nn.Linear
    blocks: tuple[Block, ...]
    decoder: eqx.nn.Linear
    in_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)

    def __init__(
        self,
        in_size: int,
        out_size: int,
        state_size: int,
        *,
        width: int = 64,
        depth: int = 2,
        memory: _Constructor | Sequence[_Constructor] = SpectralMemory,
        timescales: Timescales | None = None,
        bidirectional: bool = False,
        dropout: float | int = 0.0,
        dtype: DTypeLike | None = None,
        key: PRNGKeyArray,
    ):
        """**Arguments:**

        - `in_size`, `out_size`: the numbers of channels.
        - `state_size`: of each memory.
        - `width`: the number of channels between the blocks.
        - `depth`: the number of blocks.
        - `memory`: makes a block's memory, as
            `memory(width, width, state_size, dtype=dtype, key=key)`. A sequence gives
            one for each block.
        - `timescales`: passed on to `memory`, if given.
        - `bidirectional`: whether each block has a second memory that runs backward.
            Such a stack can only be called.
        - `dropout`: as for [`ctmem.Block`][].
        - `dtype`: of the parameters.
        - `key`: for the initial weights.
        """
        self.in_size = as_size("in_size", in_size)
        self.out_size = as_size("out_size", out_size)
        width, depth = as_size("width", width), as_size("depth", depth)
        check_option("bidirectional", bidirectional, (False, True))
        makers = memory if isinstance(memory, Sequence) else [memory] * depth
        if len(makers) != depth or not all(
            callable(make) and not isinstance(make, AbstractMemory) for make in makers
        ):
            raise ValueError(
                "`memory` must be a constructor such as `ctmem.SpectralMemory`, or "
                f"`depth` = {depth} of them, got {memory!r}."
            )
        dtype = as_dtype(dtype)
        options = {} if timescales is None else {"timescales": timescales}

        def block(make: _Constructor, key: PRNGKeyArray) -> Block:
            block_key, *memory_keys = jr.split(key, 3 if bidirectional else 2)
            memories = [
                make(width, width, state_size, **options, dtype=dtype, key=memory_key)
                for memory_key in memory_keys
            ]
            inner = Bidirectional(*memories) if bidirectional else memories[0]
            return Block(inner, dropout=dropout, key=block_key)

        encoder_key, decoder_key, *keys = jr.split(key, 2 + depth)
        self.encoder = eqx.nn.Linear(self.in_size, width, dtype=dtype, key=encoder_key)
        self.blocks = tuple(map(block, makers, keys))
        self.decoder = eqx.nn.Linear(width, self.out_size, dtype=dtype, key=decoder_key)

    def init_state(self) -> PyTree:
        return tuple(block.init_state() for block in self.blocks)

    def _run(
        self, rows: Rows, state: Any, method: Method, key: Key, emit: bool
    ) -> tuple[Outputs, Any]:
        depth = len(self.blocks)
        states = [None] * depth if state is None else list(state)
        keys = split_key(key, depth)
        hs, rows = None, rows.map(self.encoder)
        for index, block in enumerate(self.blocks):
            needed = emit or index < depth - 1
            hs, states[index] = block._run(rows, states[index], method, keys[index], needed)
            rows = rows if hs is None else rows.with_inputs(hs)
        ys = None if hs is None else rows.blank(jax.vmap(self.decoder)(hs))
        return ys, tuple(states)
