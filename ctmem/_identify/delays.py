"""The delay vectors of a set of records, as many as there are, in bounded memory."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from .._records import Record, Scaling, runs
from .regression import Matrix, triangular_factor

_Columns = Int[np.ndarray, " _"]
_BLOCK = 2**18  # numbers factorised at once


def complete_runs(records: Sequence[Record]) -> list[Record]:
    """The stretches in which nothing is missing. No delay vector reaches across two."""
    return [
        record.cut(*run)
        for record in records
        for run in runs(
            ~(np.isnan(record.ys).any(axis=1) | np.isnan(record.us).any(axis=1))
        )
    ]


def count_pairs(records: Sequence[Record], delays: int) -> int:
    """How many delay vectors have a successor."""
    return sum(max(len(record.ys) - delays, 0) for record in records)


def input_changes(records: Sequence[Record], rows: int) -> Float[np.ndarray, "_ in_size"]:
    """For each k up to `rows`, the inputs' squared changes after row k of every record."""
    totals = np.zeros((rows + 1, records[0].us.shape[1]))
    for _, us, _ in records:
        early = np.diff(us[: rows + 1], axis=0) ** 2
        totals[: len(early)] += np.cumsum(early[::-1], axis=0)[::-1]
        for start in range(rows, len(us), _BLOCK):
            totals += np.sum(np.diff(us[start : start + _BLOCK + 1], axis=0) ** 2, axis=0)
    return totals


def delay_vector(
    rows: Float[np.ndarray, "*batch delays size"],
) -> Float[np.ndarray, "*batch _"]:
    """The rows in one vector, newest first."""
    return rows[..., ::-1, :].reshape(*rows.shape[:-2], -1)


class DelayTable:
    """Stands for the table whose row k is y[k], u[k], y[k-1], u[k-1], ... u[k-delays].

    `factor` has that table's inner products, about the column `means` if `centre`.
    """

    def __init__(
        self, records: Sequence[Record], scaling: Scaling, delays: int, centre: bool
    ):
        self.records = [record for record in records if len(record.ys) > delays]
        self.scaling, self.delays = scaling, delays
        self.out_size, self.width = records[0].ys.shape[1], len(scaling.scale)
        self.pairs = count_pairs(records, delays)
        # After a leading column of ones, the rest of the factor is that of centred columns.
        factor = triangular_factor(self._blocks(float(centre)))
        self.factor = factor[int(centre) :, 1:]
        self.means = (
            factor[0, 1:] / factor[0, 0] if centre else np.zeros(factor.shape[1] - 1)
        )

    def rows(self, record: Record) -> Float[np.ndarray, "time width"]:
        return self.scaling.apply(np.hstack([record.ys, record.us]))

    def past(self, first: int, delays: int, with_inputs: bool) -> _Columns:
        """The columns of the delay vector whose newest row is `first` rows back."""
        channels = np.arange(self.width if with_inputs else self.out_size)
        return (self.width * np.arange(first, first + delays)[:, None] + channels).ravel()

    def _blocks(self, constant: float) -> Iterator[Matrix]:
        columns = 1 + self.width * (self.delays + 1)
        size = max(_BLOCK // columns, 8 * columns)
        block, filled = np.empty((min(size, self.pairs), columns), order="F"), 0
        block[:, 0] = constant
        for record in self.records:
            start = self.delays
            while start < len(record.ys):
                count = min(len(block) - filled, len(record.ys) - start)
                rows = np.asfortranarray(
                    self.rows(record.cut(start - self.delays, start + count))
                )
                for lag in range(self.delays + 1):
                    where = slice(1 + lag * self.width, 1 + (lag + 1) * self.width)
                    block[filled : filled + count, where] = rows[self.delays - lag :][
                        :count
                    ]
                start, filled = start + count, (filled + count) % len(block)
                if filled == 0:
                    yield block
        if filled:
            yield block[:filled]
