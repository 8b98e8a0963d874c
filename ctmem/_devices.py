"""Splits a batch over devices, by JAX's own `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree


def shard_vmap(function: Callable, *, devices: Sequence[Any] | None = None) -> Callable:
    """`jax.vmap`, with the batch split over devices. Call the result inside `jit`.

    What `function` closes over, such as a model, is copied to every device, and its
    gradient is summed over them. The batch may have any size. Layers inside need
    `check=False`.

    **Arguments:**

    - `function`: of one example. Each argument gets a leading batch axis.
    - `devices`: by default all of them, in every process.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        run = ctmem.shard_vmap(lambda us: layer(us, check=False))
        ys = jax.jit(run)(jnp.ones((10, 100, 3)))
        ```
    """
    chosen = jax.devices() if devices is None else list(devices)
    if len(chosen) == 1:
        return jax.vmap(function)
    mesh, split = jax.sharding.Mesh(np.array(chosen), ("batch",)), jax.P("batch")
    sharded = jax.shard_map(
        jax.vmap(function), mesh=mesh, in_specs=split, out_specs=split, check_vma=False
    )

    def mapped(*arguments: PyTree) -> PyTree:
        count = len(jax.tree.leaves(arguments)[0])
        # Real examples fill the last shard, since zeros could give NaN gradients.
        filler = np.zeros(-count % len(chosen), int)
        whole = jax.tree.map(lambda a: jnp.concatenate([a, a[filler]]), arguments)
        return jax.tree.map(lambda results: results[:count], sharded(*whole))

    return mapped


def devices_of(tree: PyTree) -> tuple[Any, ...]:
    """Those on which the user has placed these arrays, or else all."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and leaf.committed:
            return tuple(sorted(leaf.devices(), key=lambda device: device.id))
    return tuple(jax.devices())


def placed_like(tree: PyTree, original: PyTree) -> PyTree:
    """Brings back the arrays that a sharded computation has copied to every device."""

    def place(leaf: jax.Array, was: jax.Array) -> jax.Array:
        if was.committed or len(leaf.sharding.device_set) == 1:
            return leaf
        everywhere = jax.NamedSharding(leaf.sharding.mesh, jax.P())  # pyright: ignore[reportAttributeAccessIssue]
        return jnp.asarray(np.asarray(jax.device_put(leaf, everywhere)))

    return jax.tree.map(place, tree, original)
