"""From records on any steps to a continuous-time linear model.

Everything here is in standardised channels, and in units of the typical step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._numerics.schur import clip_real_parts, nearest_logarithm
from .._records import Record, runs, with_known_inputs
from .delays import complete_runs
from .dmdc import DMDcFit, dmdc
from .reduction import least_worthwhile
from .refine import Refined, refine
from .system import System, in_dissipative_form

# The largest generator, and the fastest pole, that still behave between the samples.
_LARGEST_NORM, _FASTEST_RATE = 30.0, 6.0
_LONGEST_GAP = 16.0  # that is bridged by interpolation
_LONGEST_WINDOW, _SAMPLE = 2048, 512  # rows


class ContinuousFit(NamedTuple):
    system: System  # with states of about zero mean and unit variance
    start: Float[np.ndarray, " states"]  # before the first row
    mismatch: float  # the root mean square error that stability or continuity cost
    sample: Record  # the first rows


def fit_continuous(
    records: Sequence[Record],
    rank: int | None,
    stable: bool,
    refined: bool | None,
    **options: Any,
) -> ContinuousFit:
    """`options` are for `dmdc`."""
    records = with_known_inputs(records)
    span = max((record.dt[1:].sum() for record in records), default=1.0)
    is_grid = all(np.allclose(record.dt[1:], 1, rtol=0, atol=1e-3) for record in records)
    complete = sum(len(run.ys) for run in complete_runs(records))
    is_grid &= complete >= 0.99 * sum(len(record.ys) for record in records)
    grid = records if is_grid else [piece for r in records for piece in _resample(r)]
    ys, us = [record.ys for record in grid], [record.us for record in grid]
    fit = dmdc(ys, us, rank=rank, **options)

    slowest = 1e-6 / span
    highest = -slowest if stable else 10 / span
    system, changed = _to_continuous(fit, -slowest if stable else np.inf)
    mismatch = 0.0
    if not is_grid if refined is None else refined:
        ranks = [fit.rank] if rank or is_grid else _smaller(fit.rank)
        fits = [dmdc(ys, us, rank=size, **options) for size in ranks[:-1]] + [fit]
        starts = [_to_continuous(fit, highest)[0] for fit in fits]
        results = [_refine_in_stages(start, records, highest) for start in starts]
        errors = np.array([max(result.error, 1e-20) for result in results])
        width = sum(fit.D.shape)
        best = results[least_worthwhile(errors, np.array(ranks), results[0].size, width)]
        # Noise that drives the system has no free run to match, and would bias the poles.
        if fit.B.any() or best.error < 0.25:
            system = best.system
        if stable and np.abs(fit.eigenvalues[0]) > 1 + 0.01 / span:
            # What stability cost is the error beyond that of a model that may grow.
            free = _refine_in_stages(_to_continuous(fit, np.inf)[0], records, 10 / span)
            mismatch = float(np.sqrt(max(best.error - free.error, 0)))
    elif changed:
        system = refine(system, records, _SAMPLE, None).system
        rows = next(r for r in complete_runs(grid) if len(r.ys) > fit.delays)
        rows = rows.cut(fit.delays, fit.delays + _SAMPLE)
        mismatch = system.best_start(rows._replace(ys=fit.simulate(rows.us)))[1]

    system = in_dissipative_form(system, slowest, stable)
    first = next(record for record in records if not np.isnan(record.ys[:_SAMPLE]).all())
    sample = first.cut(0, _SAMPLE)
    return ContinuousFit(system, system.best_start(sample)[0], mismatch, sample)


def _to_continuous(fit: DMDcFit, highest: float) -> tuple[System, bool]:
    """The model with the same samples if there is one, and whether it had to change."""
    J, changed = nearest_logarithm(fit.A, _LARGEST_NORM)
    changed |= bool(np.linalg.eigvals(J).real.max() > 1e3 * abs(highest))
    J = clip_real_parts(J, highest)
    B, D = np.column_stack([fit.B, fit.drift]), np.column_stack([fit.D, fit.offset])
    A, K = np.hsplit(System(J, np.eye(len(J)), fit.C, D).step(np.ones(())), 2)
    # The fit reads its output from the state before the row, and a layer from that after.
    C = np.linalg.solve(A.T, fit.C.T).T
    return System(J, np.linalg.solve(K, B), C, D - C @ B), changed


def _smaller(rank: int) -> list[int]:
    """The ranks to try where interpolation may have added states of its own."""
    return np.unique(np.linspace(1, rank, min(rank, 8)).round().astype(int)).tolist()


def _refine_in_stages(system: System, records: Sequence[Record], highest: float) -> Refined:
    """Over long windows a wrong frequency is a local minimum, and short ones lose sight of
    slow modes. So this is the better of growing them, and of going straight to long ones.
    """
    limits, staged = (-_FASTEST_RATE, highest), system
    length = 16 * len(system.J)
    longest = min(max(len(record.ys) for record in records), _LONGEST_WINDOW)
    while length < longest:
        staged, length = refine(staged, records, length, limits).system, 8 * length
    results = [refine(start, records, longest, limits) for start in (system, staged)]
    return min(results, key=lambda result: result.error)


def _resample(record: Record) -> list[Record]:
    """On steps of 1: outputs by interpolation, and inputs by their mean over each step."""
    pieces = []
    for start, stop in runs(record.dt[1:] <= _LONGEST_GAP):
        ys, us, dt = record.cut(start, stop + 1)
        dt = np.append(0, dt[1:])
        times = np.cumsum(dt)
        grid = np.arange(np.floor(times[-1] + 1e-6) + 1)
        totals = np.cumsum(us * dt[:, None], axis=0)
        means = np.diff(
            [np.interp(grid, times, t) for t in totals.T] or np.empty((0, len(grid)))
        )
        outputs = np.array([_interpolate(grid[1:], times, y) for y in ys.T])
        pieces.append(Record(outputs.T, means.T, np.ones(len(grid) - 1)))
    return pieces


def _interpolate(grid: np.ndarray, times: np.ndarray, values: np.ndarray) -> np.ndarray:
    times, values = (array[~np.isnan(values)] for array in (times, values))
    if len(times) == 0:
        return np.full(len(grid), np.nan)
    gaps = np.diff(times, prepend=-np.inf, append=np.inf)[np.searchsorted(times, grid)]
    return np.where(gaps <= _LONGEST_GAP, np.interp(grid, times, values), np.nan)
