"""Splits a batch over devices, by JAX's own `shard_map`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree


def shard_vmap(function: Callable) -> Callable:
    """`jax.vmap`, with the batch split over all devices, in every process.

    Call the result inside `jit`. What `function` closes over, such as a model, is copied
    to every device, and its gradient is summed. The batch may have any size. Layers inside
    need `check=False`. Under `jax.set_mesh` placement is yours, and this is plain `vmap`.

    **Arguments:**

    - `function`: of one example. Each argument gets a leading batch axis.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        run = ctmem.shard_vmap(lambda us: layer(us, check=False))
        ys = jax.jit(run)(jnp.ones((10, 100, 3)))
        ```
    """
    if jax.device_count() == 1 or jax.sharding.get_abstract_mesh().axis_names:
        return jax.vmap(function)
    mesh, split = jax.sharding.Mesh(np.array(jax.devices()), ("batch",)), jax.P("batch")
    sharded = jax.shard_map(
        jax.vmap(function), mesh=mesh, in_specs=split, out_specs=split, check_vma=False
    )

    def mapped(*arguments: PyTree) -> PyTree:
        count = len(jax.tree.leaves(arguments)[0])
        # Real examples fill the last shard, since zeros could give NaN gradients.
        filler = np.zeros(-count % mesh.size, int)
        whole = jax.tree.map(lambda a: jnp.concatenate([a, a[filler]]), arguments)
        return jax.tree.map(lambda results: results[:count], sharded(*whole))

    return mapped


def is_placed(tree: PyTree) -> bool:
    """Whether the user has chosen devices for any of these arrays."""
    return any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(tree))


def placed_like(tree: PyTree, original: PyTree) -> PyTree:
    """Brings back the arrays that a sharded computation has copied to every device."""

    def place(leaf: jax.Array, was: jax.Array) -> jax.Array:
        if was.committed or len(leaf.sharding.device_set) == 1:
            return leaf
        everywhere = jax.NamedSharding(leaf.sharding.mesh, jax.P())  # pyright: ignore[reportAttributeAccessIssue]
        return jnp.asarray(np.asarray(jax.device_put(leaf, everywhere)))

    return jax.tree.map(place, tree, original)
