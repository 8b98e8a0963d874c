"""Keeps stable the DMDc layers whose matrices are free."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree, Real

from ._layers.dmdc import DMDcMemory
from ._numerics.schur import clip_real_parts
from ._penalties import spectral_radius_penalty


def project_stable(model: PyTree) -> PyTree:
    r"""The model with no growing mode in any [`ctmem.DMDcMemory`][] whose `stability` is
    `"projection"`. Apply it after each update.

    It clips the diagonal of the real Schur form of $J$ at 0, which clips $|\lambda|$ of
    every step at 1. That runs on the host, by a callback under `jit`, and has no gradient.

    !!! example

        ```python
        layer = ctmem.DMDcMemory(3, 2, 8, stability="projection", key=jr.key(0))
        layer = ctmem.project_stable(layer)
        ```
    """

    def project(weight: Array) -> Array:
        like = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
        return jax.pure_callback(_clip, like, weight, vmap_method="expand_dims")

    def weights(model: PyTree) -> list[Any]:
        return [layer.generator.weight for layer in _layers(model, "projection")]

    return eqx.tree_at(weights, model, replace_fn=project)


def stability_penalty(
    model: PyTree, *, weight: Real[ArrayLike, ""] = 1.0
) -> Float[Array, ""]:
    r"""$\alpha \sum_k \max(0, |\lambda_k| - 1)^2$ over every [`ctmem.DMDcMemory`][] in the
    model whose `stability` is `"penalty"`, for the eigenvalues of its typical step.

    The gradient is right wherever it exists, and bounded at a defective matrix.

    !!! example

        ```python
        layer = ctmem.DMDcMemory(3, 2, 8, stability="penalty", key=jr.key(0))
        assert ctmem.stability_penalty(layer, weight=100.0) == 0
        ```
    """
    generators = [layer.generator for layer in _layers(model, "penalty")]
    terms = [spectral_radius_penalty(g, g.time_unit, weight=weight) for g in generators]
    return jnp.asarray(sum(terms, 0.0))


def _layers(model: PyTree, stability: str) -> list[Any]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, DMDcMemory))
    return [n for n in nodes if isinstance(n, DMDcMemory) and n.stability == stability]


def _clip(weights: Any) -> np.ndarray:
    def clip(matrix: np.ndarray) -> np.ndarray:
        # A diverged matrix is left for the training loop to report.
        return clip_real_parts(matrix, 0.0) if np.isfinite(matrix).all() else matrix

    clipped = np.vectorize(clip, signature="(n,n)->(n,n)")(np.asarray(weights, float))
    return clipped.astype(weights.dtype)
