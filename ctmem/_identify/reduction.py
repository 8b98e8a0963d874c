"""From a table of delay vectors to small state-space models, and the choice among them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .delays import DelayTable, delay_vector
from .regression import Matrix, Ridge

# Directions this far below the largest are rounding, and make no state.
_NEGLIGIBLE = 1e-11


class Candidate(NamedTuple):
    """[z; y] = system @ [z before; u; 1], and z = projection @ delay vector."""

    system: Matrix
    projection: Matrix
    delays: int
    ridge: float
    singular_values: Float[np.ndarray, " _"]


def fit_ranks(
    table: DelayTable,
    delays: int,
    rank: int | None,
    ridge: float | None,
    with_inputs: bool,
    after: bool,
) -> Iterator[Candidate]:
    """The model of this `rank`, or of each that is worth trying."""
    before, now = (table.past(lag, delays, with_inputs) for lag in (1, 0))
    outputs, inputs = np.split(np.arange(table.width), [table.out_size])
    factor = table.factor
    if after:
        long_fit = Ridge(factor[:, np.append(before, inputs)], factor[:, outputs])
        ridge = long_fit.best_ridge(table.pairs) if ridge is None else ridge
        effects = _effect_on_future(long_fit.solve(ridge)[: len(before)].T, delays)
        _, values, right = np.linalg.svd(factor[:, before] @ effects.T, full_matrices=False)
        directions = right @ effects
    else:
        _, values, directions = np.linalg.svd(factor[:, before], full_matrices=False)
    usable = values > max(_NEGLIGIBLE * values[0], 1e-300)
    # States of unit variance, unless the recipe asks for orthonormal directions.
    scales = np.sqrt(table.pairs) / np.where(usable, values, np.inf) if after else usable

    for size in [rank] if rank else _ladder(max(int(usable.sum()), 1)):
        projection = np.zeros((size, len(before)))
        projection[: len(values)] = (scales[:, None] * directions)[:size]
        regressors, targets = (
            np.hstack([both[:, lagged] @ projection.T, both[:, present]])
            for both in [np.vstack([table.means, factor])]
            for lagged, present in ((before, inputs), (now, outputs))
        )
        short_fit = Ridge(regressors[1:], targets[1:])
        used = short_fit.best_ridge(table.pairs) if ridge is None else ridge
        weights = short_fit.solve(0.0 if after else used)
        system = np.vstack([weights, targets[0] - regressors[0] @ weights]).T
        yield Candidate(system, projection, delays, used, values)


def _effect_on_future(coefficients: Matrix, delays: int) -> Matrix:
    """The block Hankel matrix of a long fit: what the past adds to each coming output."""
    width = coefficients.shape[1] // delays
    shifted = [coefficients[:, lead * width :] for lead in range(delays)]
    return np.vstack([np.pad(s, ((0, 0), (0, k * width))) for k, s in enumerate(shifted)])


def _ladder(most: int) -> list[int]:
    """Every rank up to 16, and then ever fewer."""
    sparse = np.round(16 * 1.25 ** np.arange(1, 20)).astype(int).tolist()
    return [size for size in (*range(1, 17), *sparse) if size < most] + [most]


def simulate(
    system: Matrix,
    states: Float[np.ndarray, "*batch rank"],
    us: Float[np.ndarray, "time *batch in_size"],
) -> Float[np.ndarray, "time *batch out_size"]:
    """The free run of [z; y] = system @ [z before; u; 1]."""
    rank = states.shape[-1]
    transition, rest = system[:rank, :rank].T, system[:, rank:].T
    forced = us @ rest[:-1] + rest[-1]
    earlier = np.empty((len(us), *states.shape))
    for row, drive in enumerate(forced[..., :rank]):
        earlier[row], states = states, states @ transition + drive
    return earlier @ system[rank:, :rank].T + forced[..., rank:]


def choose(
    table: DelayTable, candidates: Sequence[Candidate], with_inputs: bool
) -> Candidate:
    """The smallest model whose free runs over the data are about as good as the best's."""
    if len(candidates) == 1:
        return candidates[0]
    windows = _windows(table)
    past = windows[:, : table.delays, : None if with_inputs else table.out_size]
    ys, us = np.split(windows[:, table.delays :].swapaxes(0, 1), [table.out_size], axis=2)

    def error(candidate: Candidate) -> float:
        states = delay_vector(past[:, -candidate.delays :]) @ candidate.projection.T
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.mean((simulate(candidate.system, states, us) - ys) ** 2)
        return float(np.nan_to_num(mean, nan=np.inf, posinf=np.inf))

    errors = np.array([error(candidate) for candidate in candidates])
    ranks = np.array([len(candidate.projection) for candidate in candidates])
    # What is left below this is the rounding of the data, which no state should model.
    is_single = table.records[0].ys.dtype == np.float32
    rounding = (1e-10 if is_single else 1e-20) * np.mean(ys**2)
    return candidates[
        least_worthwhile(np.maximum(errors, rounding), ranks, ys.size, table.width)
    ]


def least_worthwhile(errors: np.ndarray, ranks: np.ndarray, count: int, width: int) -> int:
    """The index of the least mean squared error over `count` values, after a charge for
    each state: Schwarz's for its `width` + 1 parameters, and at least 1%.
    """
    charge = max((width + 1) * np.log(count) / count, 0.01)
    return int(np.argmin(np.log(errors + 1e-300) + charge * ranks))


def _windows(table: DelayTable) -> Float[np.ndarray, "windows time width"]:
    """Stretches spread evenly over the data, each a delay vector and what follows it."""
    lengths = np.array([len(record.ys) for record in table.records])
    typical = int(
        np.sort(lengths)[np.searchsorted(np.cumsum(np.sort(lengths)), lengths.sum() / 2)]
    )
    length = table.delays + min(256, max((typical - table.delays) // 2, 1))
    firsts = np.append(0, np.cumsum(np.maximum(lengths - length + 1, 0)))
    count = int(np.clip(2**16 // (length * table.width), 8, 256))
    picks = np.unique(np.linspace(0, firsts[-1] - 1, count).astype(int))
    owners = np.searchsorted(firsts, picks, side="right") - 1
    return np.stack(
        [
            table.rows(table.records[owner].cut(start, start + length))
            for owner, start in zip(
                owners.tolist(), (picks - firsts[owners]).tolist(), strict=True
            )
        ]
    )
