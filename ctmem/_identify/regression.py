"""Least squares through a triangular factor, which never squares the condition number."""

from collections.abc import Iterable

import numpy as np
import scipy
from jaxtyping import Float

Matrix = Float[np.ndarray, "_ _"]

# Singular values this far below the largest are the rounding of dependent columns.
ROUNDING = 1e-13


def triangular_factor(blocks: Iterable[Matrix]) -> Matrix:
    """The R of a QR factorisation of the stacked blocks, holding one block at a time.

    Its columns have the inner products of the stack's, and so can stand for them in any
    least-squares problem.
    """
    factor = None
    for block in blocks:
        kept = 0 if factor is None else len(factor)
        stack = np.empty((kept + len(block), block.shape[1]), order="F")
        stack[kept:] = block
        if factor is not None:
            stack[:kept] = factor
        # The recursive QR is several times as fast as the usual one on tall matrices.
        (geqrt,) = scipy.linalg.get_lapack_funcs(["geqrt"], [stack])
        stack, _, _ = geqrt(min(32, *stack.shape), stack, overwrite_a=True)
        factor = np.triu(stack[: stack.shape[1]])
    assert factor is not None
    return factor


class Ridge:
    """The W that minimises ‖XW - Y‖² + α‖W‖², for any α, from one SVD of X."""

    def __init__(self, regressors: Matrix, targets: Matrix):
        left, values, right = np.linalg.svd(regressors, full_matrices=False)
        kept = values > ROUNDING * values.max(initial=0)
        self._values, self._right = values[kept], right[kept]
        self._parts = left[:, kept].T @ targets
        self._outside = np.sum((targets - left[:, kept] @ self._parts) ** 2)

    def solve(self, ridge: float) -> Matrix:
        gains = self._values / (self._values**2 + ridge)
        return self._right.T @ (gains[:, None] * self._parts)

    def best_ridge(self, rows: int) -> float:
        """By generalised cross-validation, where X stands for this many rows."""
        squares = self._values**2
        ridges = np.append(0, squares.max(initial=1) * np.logspace(-24, 0, 49))
        shrinkage = ridges[:, None] / (squares + ridges[:, None])
        errors = self._outside + shrinkage**2 @ np.sum(self._parts**2, axis=1)
        freedom = np.maximum(rows - np.sum(1 - shrinkage, axis=1), 1e-9)
        return float(ridges[np.argmin(errors / freedom**2)])
