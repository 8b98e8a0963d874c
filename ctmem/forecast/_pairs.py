"""The sample of past forecasts that a model is trained and judged on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ._features import Column
from ._model import Values
from ._readout import BLOCKS
from ._table import last_not_after

_Index = Int[np.ndarray, " _"]


class Pairs(NamedTuple):
    """A value to forecast and the last before an origin, sorted by target and block."""

    later: _Index
    earlier: _Index  # or -1
    times: Column  # of the later value
    last_times: Column  # of the earlier one, or of the series' start
    origins: Column
    targets: _Index
    series: _Index
    blocks: _Index

    def take(self, rows: np.ndarray) -> "Pairs":
        return Pairs(*(array[rows] for array in self))


def draw_pairs(
    values: Values,
    starts: Column,
    size: int,
    horizon: float,
    settling: float,
    rng: np.random.Generator,
) -> Pairs:
    series, targets = np.divmod(values.owners, size)
    quota = int(np.clip(20_000 * size, 60_000, 300_000)) // size
    later = []
    for target in range(size):
        (usable,) = np.nonzero(
            (targets == target) & (values.times > starts[series] + settling)
        )
        later.append(np.resize(rng.permutation(usable), min(quota, 30 * len(usable))))
    later = np.concatenate(later)
    times, series, targets = values.times[later], series[later], targets[later]
    # Some leads are even in their logarithm, or a long horizon would have few short ones.
    share = 1 - rng.random(len(later))
    leads = np.where(
        rng.random(len(later)) < 0.25, np.expm1(share * np.log1p(horizon)), share * horizon
    )
    origins = np.maximum(
        np.minimum(times - leads, np.nextafter(times, -np.inf)), starts[series] + settling
    )
    earlier = last_not_after(values.owners, values.times, values.owners[later], origins)
    last_times = np.where(earlier < 0, starts[series], values.times[earlier])
    if len(starts) >= BLOCKS:
        blocks = series % BLOCKS
    else:
        blocks = np.empty(len(later), int)
        for target in np.unique(targets):
            own = times[targets == target]
            blocks[targets == target] = (
                np.searchsorted(np.sort(own), own) * BLOCKS // len(own)
            )
    return Pairs(later, earlier, times, last_times, origins, targets, series, blocks).take(
        np.lexsort((blocks, targets))
    )
