from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree


def working_dtype(*trees: Any) -> np.dtype:
    """The dtype to compute in: float64 if any array has it, and else float32."""
    arrays = filter(eqx.is_inexact_array, jax.tree.leaves(trees))
    wide = any(array.dtype == np.float64 for array in arrays)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Casts every real floating array of a pytree."""

    def cast_leaf(leaf: Any) -> Any:
        is_real = eqx.is_inexact_array(leaf) and leaf.dtype.kind != "c"
        return leaf.astype(dtype) if is_real else leaf

    return jax.tree.map(cast_leaf, tree)
