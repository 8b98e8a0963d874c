"""Quantiles round a forecast: a model of the error's size, and then what held-out errors
of that size did at each lead.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from ._features import KNOTS, Column, Features, Matrix

_Index = Int[np.ndarray, " rows"]


class Spread(NamedTuple):
    weights: Float[np.ndarray, "targets features"]
    limits: Float[np.ndarray, "targets 2"]  # of the modelled logarithm
    quantiles: Float[np.ndarray, "targets knots quantiles"]

    def __call__(self, seen: Features, hats: Matrix, targets: _Index) -> Matrix:
        """The quantiles less the median, in multiples of the unit. They never cross."""
        logs = np.clip(
            np.sum(seen.spread * self.weights[targets], axis=1), *self.limits[targets].T
        )
        ratios = np.einsum("rk,rkq->rq", hats, self.quantiles[targets])
        return (seen.typical * np.exp(logs))[:, None] * ratios


def fit_spread(
    seen: Features,
    hats: Matrix,
    errors: Column,
    targets: _Index,
    levels: tuple[float, ...],
    independent: Float[np.ndarray, " targets"],
) -> Spread:
    """`independent` is about how many of each target's errors are."""
    design, ratios, count = seen.spread, errors / seen.typical, len(independent)
    shared = _fit_size(design, np.abs(ratios), np.zeros(design.shape[1]), independent.sum())
    weights, limits, scaled = (
        np.tile(shared, (count, 1)),
        np.zeros((count, 2)),
        ratios.copy(),
    )
    for target in np.unique(targets):
        rows = targets == target
        weights[target] = _fit_size(
            design[rows], np.abs(ratios[rows]), shared, float(independent[target])
        )
        logs = design[rows] @ weights[target]
        limits[target] = logs.min(), logs.max()
        scaled[rows] /= np.exp(logs)

    quantiles = np.empty((count, KNOTS, len(levels)))
    for target, number in enumerate(independent):
        # Conformal ranks, since few errors understate the tails of the next one, and a
        # little more, since folds have data on both sides and the future will not.
        wanted = 0.5 + (np.array(levels) - 0.5) * (1.02 + 2 / number)
        inside = np.clip(wanted, 0.5 / max(number, 4), 1 - 0.5 / max(number, 4))
        stretch = scipy.special.ndtri(levels) / np.where(
            inside == 0.5, 1, scipy.special.ndtri(inside)
        )
        rows = targets == target if np.sum(targets == target) >= 20 else targets >= 0
        for knot in range(KNOTS):
            near = hats[rows, knot] + 1e-3
            found = np.quantile(scaled[rows], inside, weights=near, method="inverted_cdf")
            quantiles[target, knot] = found * np.maximum(stretch, 1)
    side = np.sign(np.array(levels) - 0.5)
    return Spread(weights, limits, np.sort(side * np.maximum(side * quantiles, 0), axis=-1))


def _fit_size(
    design: Matrix, sizes: Column, prior: np.ndarray, independent: float
) -> np.ndarray:
    """A log-linear model of the mean size, held towards `prior` where data are few."""
    sizes = sizes + 0.02 * sizes.mean() + 1e-12
    # The knots' weights add up to the intercept, which needs no holding.
    pull = np.where(np.arange(len(prior)) < KNOTS, 1e-4, _PULL / independent)
    inverse = np.linalg.inv(design.T @ design / len(design) + np.diag(pull))
    weights = prior + inverse @ (design.T @ (np.log(sizes) - design @ prior)) / len(design)
    for _ in range(4):
        slopes = np.minimum(sizes * np.exp(-design @ weights) - 1, 5)
        weights = weights + inverse @ (
            design.T @ slopes / len(design) - pull * (weights - prior)
        )
    return weights


_PULL = 30.0
