from typing import Any

import jax
from jaxtyping import PyTree

from ._generators.base import AbstractGenerator


def weight_decay_mask(parameters: PyTree) -> PyTree:
    """False on the parameters of every generator, and True on all others.

    Weight decay pulls a stored rate towards 0, where its softplus is a fast decay, and
    so erodes a layer's long memory.

    !!! example

        ```python
        optimiser = optax.adamw(1e-3, weight_decay=0.01, mask=ctmem.weight_decay_mask)
        ```
    """

    def is_generator(node: Any) -> bool:
        return isinstance(node, AbstractGenerator)

    def decays(node: Any) -> PyTree:
        return jax.tree.map(lambda _: not is_generator(node), node)

    return jax.tree.map(decays, parameters, is_leaf=is_generator)
