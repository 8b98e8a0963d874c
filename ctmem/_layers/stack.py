import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._arguments import Timescales, as_dtype, as_size, check_option
from .._engine.chunks import Outputs
from .._engine.method import Exact
from .._engine.ode import Method
from .._engine.rows import Rows
from .._engine.tangents import stack_trees
from .._numerics.dtypes import varying_like
from .base import AbstractMemory, Key, split_key
from .bidirectional import Bidirectional
from .block import Block
from .spectral import SpectralMemory

_Constructor = Callable[..., AbstractMemory]
_Item = tuple[Block, Any, Key]  # with its state and its key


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
        items = list(zip(self.blocks, states, split_key(key, depth), strict=True))
        rows = rows.map(self.encoder)
        if isinstance(method, Exact):
            method = dataclasses.replace(method, _depth=depth * method._depth)
        # One block is compiled and looped over, where that saves more than one.
        is_loop = depth > 2 and isinstance(method, Exact) and _are_alike(items)
        hs, states = (_in_a_loop if is_loop else _one_by_one)(items, rows, method, emit)
        if hs is None or not emit:
            return None, states
        return rows.blank(jax.vmap(self.decoder)(hs)), states


def _one_by_one(
    items: list[_Item], rows: Rows, method: Method, emit: bool
) -> tuple[Outputs, tuple]:
    hs, states = None, []
    for index, (block, state, key) in enumerate(items, 1):
        hs, state = block._run(rows, state, method, key, emit or index < len(items))
        rows = rows if hs is None else rows.with_inputs(hs)
        states.append(state)
    return hs, tuple(states)


def _in_a_loop(
    items: list[_Item], rows: Rows, method: Method, emit: bool
) -> tuple[Outputs, tuple]:
    arrays, rest = eqx.partition(items, eqx.is_array)

    def run(hs: Array, arrays: _Item) -> tuple[Outputs, Any]:
        block, state, key = eqx.combine(arrays, rest[0])
        return block._run(rows.with_inputs(hs), state, method, key, True)

    stacked = stack_trees(arrays)
    hs, states = lax.scan(run, varying_like(rows.us, rows), stacked)  # pyright: ignore[reportArgumentType]
    return hs, tuple(
        jax.tree.map(operator.itemgetter(k), states) for k in range(len(items))
    )


def _are_alike(items: list[_Item]) -> bool:
    def describe(leaf: Any) -> Any:
        return (leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf

    first, *others = (jax.tree.flatten(jax.tree.map(describe, item)) for item in items)
    return all(other == first for other in others)
