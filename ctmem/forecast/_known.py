"""The effect of inputs that are known ahead, which is taken out before all else."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from .._identify.regression import Ridge
from ._features import Matrix
from ._memory import Memory, Reading, advance
from ._table import Table

_SAMPLE = 3000  # values of each target


class Known(NamedTuple):
    """Linear in each input on either side of its median."""

    medians: Float[np.ndarray, " known"]
    weights: Float[np.ndarray, "terms targets"]

    def __call__(self, known: Matrix) -> Matrix:
        return self.terms(known) @ self.weights

    def terms(self, known: Matrix) -> Matrix:
        above = np.nan_to_num(known - self.medians)
        return np.hstack([above, np.abs(above)])


def carried_forward(table: Table, before: Matrix | None = None) -> Table:
    """Each missing input as the last of its series, or else its row of `before`."""
    if not np.isnan(table.known).any():
        return table
    known = pd.DataFrame(table.known).groupby(table.series).ffill().to_numpy()
    if before is not None:
        known = np.where(np.isnan(known), before[table.series], known)
    return table._replace(known=known)


def fit_known(memory: Memory, table: Table, step: float) -> Known:
    """By generalised least squares: the target's innovations on those of the inputs, which
    leaves out whatever trend or season they merely share.
    """
    inputs, count = table.known.shape[1], table.values.shape[1]
    known = Known(np.nanmedian(table.known, axis=0), np.zeros((2 * inputs, count)))
    for target in range(count if inputs else 0):
        rows = table.take(np.flatnonzero(~np.isnan(table.values[:, target]))[-_SAMPLE:])
        owners = np.unique(rows.series, return_inverse=True)[1]
        innovations = []
        for values in (rows.values[:, target], *known.terms(rows.known).T):
            states = Reading.empty(memory, int(owners[-1]) + 1)
            covariances = np.zeros((len(states.time), memory.size, memory.size))
            wanted = np.arange(len(values))
            readings = advance(
                memory, states, covariances, owners, rows.times / step, values, wanted
            )
            innovations.append(readings.innovation)
        targets, design = np.split(np.column_stack(innovations), [1], axis=1)
        sizes = np.linalg.norm(design, axis=0)
        sizes = np.where(sizes > 0, sizes, np.inf)
        fit = Ridge(design / sizes, targets)
        known.weights[:, target] = fit.solve(fit.best_ridge(len(design)))[:, 0] / sizes
    return known
