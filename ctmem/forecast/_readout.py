"""A linear correction to the filter's forecast, as far as held-out folds support one."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ._features import KNOTS, Column, Features, Matrix

FOLDS, BLOCKS = 5, 20
_CAUTION = 0.5  # in standard errors
_RIDGES = np.array([np.inf, 10, 3, 1, 0.3, 0.1, 3e-2, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5])
_Index = Int[np.ndarray, " rows"]
_Targets = Float[np.ndarray, " targets"]
Heads = Float[np.ndarray, "rows 2"]  # the mean and the median


class Readout(NamedTuple):
    """For the mean and the median: `trust` × (the filter's change + a correction)."""

    weights: Float[np.ndarray, "targets knots features 2"]
    trend: _Targets  # the share of the filter's slope that is kept
    usual: _Targets  # the largest anomaly that training saw enough of
    limits: _Targets  # twice the most that it had to correct
    trust: Float[np.ndarray, "targets 2"]  # 0 is the last value

    def __call__(self, seen: Features, hats: Matrix, targets: _Index) -> Heads:
        changes, linear = np.empty((len(targets), 2)), self.within(seen, targets)
        for target in np.unique(targets):
            rows = targets == target
            weights, limit = self.weights[target].reshape(-1, 2), self.limits[target]
            changes[rows] = np.clip(
                _expand(linear[rows], hats[rows]) @ weights, -limit, limit
            )
        return self.trust[targets] * (self.start(seen, targets)[:, None] + changes)

    def start(self, seen: Features, targets: _Index) -> Column:
        return seen.filtered + self.trend[targets] * seen.drift

    def novelty(self, seen: Features, targets: _Index) -> Column:
        """By what factor a moment is beyond the usual ones, or 1."""
        return np.maximum(seen.anomaly / self.usual[targets], 1)

    def within(self, seen: Features, targets: _Index) -> Matrix:
        """The features, scaled down to the usual. What is beyond is left to the filter."""
        return seen.linear / self.novelty(seen, targets)[:, None]


def _expand(linear: Matrix, hats: Matrix) -> Matrix:
    return (hats[:, :, None] * linear[:, None]).reshape(len(hats), -1)


def fit_readout(
    seen: Features,
    hats: Matrix,
    changes: Column,
    targets: _Index,
    blocks: _Index,
    count: int,
) -> tuple[Readout, Heads]:
    """From rows sorted by target and block, for `count` targets. A fold is a run of
    `BLOCKS / FOLDS` blocks. Also returns each row's forecast from the other folds.
    """
    flat, sloped = (
        np.column_stack([f, f]) for f in (seen.filtered, seen.filtered + seen.drift)
    )
    trend = shares(flat, sloped, changes, targets, blocks, count)[:, 1]
    usual = np.ones(count)
    for target in np.unique(targets):
        usual[target] = max(2 * np.quantile(seen.anomaly[targets == target], 0.98), 2)
    limits = np.zeros(count)
    readout = Readout(
        np.zeros((count, KNOTS, 0, 2)), trend, usual, limits, np.zeros((count, 2))
    )
    linear, start = readout.within(seen, targets), readout.start(seen, targets)
    errors = changes - start
    np.maximum.at(limits, targets, 2 * np.abs(errors))

    sizes = np.sqrt(np.mean(linear**2, axis=0))
    sizes = np.where(sizes > 1e-9, sizes, np.inf)
    problem = _Folds(linear / sizes, hats, targets, blocks, count)
    fits = [problem.solve(errors, np.ones(len(errors)), 2)]
    # Reweighting takes least squares towards the median.
    for _ in range(2):
        misses = np.abs(errors - fits[-1][1])
        fits.append(
            problem.solve(errors, 1 / np.maximum(misses, 0.3 * np.median(misses) + 1e-9), 1)
        )
    weights, held_out = (
        np.stack(parts, axis=-1) for parts in zip(fits[0], fits[-1], strict=True)
    )
    held_out = start[:, None] + np.clip(
        held_out, -limits[targets, None], limits[targets, None]
    )
    trust = shares(np.zeros_like(held_out), held_out, changes, targets, blocks, count)
    weights = weights.reshape(count, KNOTS, -1, 2) / sizes[:, None]
    return readout._replace(weights=weights, trust=trust), trust[targets] * held_out


def shares(
    simple: Heads,
    rival: Heads,
    truth: Column,
    targets: _Index,
    blocks: _Index,
    count: int,
    pooled: bool = False,
) -> Float[np.ndarray, "targets 2"]:
    """How far to go from a simple forecast towards a rival. Of the shares that are about as
    good as the best, each target takes the least, or if `pooled` the nearest to that which
    suits all targets together.
    """
    options, result = np.linspace(0, 1, 21), np.zeros((count, 2))
    cells, counts = targets * BLOCKS + blocks, np.bincount(targets, minlength=count)
    for head, power in enumerate((2, 1)):
        miss, move = truth - simple[:, head], rival[:, head] - simple[:, head]
        sums = [
            np.bincount(cells, np.abs(miss - o * move) ** power, count * BLOCKS)
            for o in options
        ]
        losses = np.reshape(sums, (len(options), count, BLOCKS))
        weights = counts / np.maximum(losses.sum(axis=2).min(axis=0), 1e-6 * counts + 1e-12)
        start = options[_first_as_good(weights @ losses)] if pooled else 0
        order = np.argsort(np.abs(options - start))
        result[:, head] = [
            options[order[_first_as_good(losses[order, k])]] for k in range(count)
        ]
    return result


def _first_as_good(losses: Float[np.ndarray, "options blocks"]) -> int:
    """The first option that the differences between blocks cannot tell from the best."""
    excess = losses - losses[np.argmin(losses.sum(axis=1))]
    return int(
        np.argmax(excess.sum(axis=1) <= _CAUTION * np.sqrt(BLOCKS) * excess.std(axis=1))
    )


class _Folds:
    """Ridge regressions with each fold left out: one for all targets, then one for each."""

    def __init__(
        self, linear: Matrix, hats: Matrix, targets: _Index, blocks: _Index, count: int
    ):
        self.design, self.count = (
            _expand(linear.astype(np.float32), hats.astype(np.float32)),
            count,
        )
        self.blocks, folds = blocks, blocks * FOLDS // BLOCKS
        edges = np.searchsorted(targets * FOLDS + folds, np.arange(count * FOLDS + 1))
        self.parts = [slice(*edge) for edge in itertools.pairwise(edges)]

    def solve(self, errors: Column, weights: Column, power: int) -> tuple[Matrix, Column]:
        """The weights of each target, and each row's prediction from the other folds."""
        width, roots = self.design.shape[1], np.sqrt(weights)[:, None]
        grams = np.empty((self.count * FOLDS, width + 1, width + 1))
        for gram, rows in zip(grams, self.parts, strict=True):
            both = roots[rows] * np.column_stack([self.design[rows], errors[rows]])
            gram[:] = both.T @ both
        grams = grams.reshape(self.count, FOLDS, width + 1, width + 1)
        # Each fold left out in turn, and last with none left out.
        total = grams.sum(axis=1, keepdims=True)
        grams = np.concatenate([total - grams, total], axis=1)

        found = np.zeros((self.count, FOLDS + 1, width))
        for pooled in (True, False)[: 1 + (self.count > 1)]:
            gram = grams.sum(axis=0, keepdims=True) if pooled else grams
            left = gram[..., :-1, :-1]
            right = gram[..., :-1, -1:] - left @ found[: len(gram), ..., None]
            values, vectors = np.linalg.eigh(left)
            ridges = (values.mean(axis=-1)[..., None, None] + 1e-30) * _RIDGES
            options = found[..., None] + vectors @ (
                vectors.mT @ right / (values[..., None] + ridges)
            )
            predictions = self._predict(options)
            misses = np.abs(errors[:, None] - predictions) ** power
            best = _first_as_good(
                np.array([np.bincount(self.blocks, m, BLOCKS) for m in misses.T])
            )
            found, held_out = options[..., best], predictions[:, best]
        return found[:, -1], held_out  # pyright: ignore[reportPossiblyUnboundVariable]

    def _predict(self, options: Any) -> Matrix:
        options = options[:, :FOLDS].reshape(-1, *options.shape[2:]).astype(np.float32)
        return np.concatenate(
            [self.design[rows] @ o for rows, o in zip(self.parts, options, strict=True)]
        )
