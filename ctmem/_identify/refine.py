"""Least squares on the free-run error at the true time stamps, by Levenberg-Marquardt.

The model is held by its modes, one of each conjugate pair, so that a step and its
derivative are elementwise. Each window has an initial state of its own, which is
projected out of the problem.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Complex, Float

from .._records import Record
from .regression import ROUNDING, Matrix, Ridge, triangular_factor
from .system import System, with_constant

_Limits = tuple[float, float] | None
_MOST_ROWS = 2**15
_MOST_ENTRIES = 2**23  # of the Jacobian


class Refined(NamedTuple):
    system: System  # with states of zero mean and unit covariance
    error: float  # the mean square
    size: int  # the number of values behind it


class _Modal(NamedTuple):
    """x' = poles * x + B [u; 1] and y = Re(Cx) + D [u; 1]."""

    poles: Complex[np.ndarray, " modes"]
    B: Complex[np.ndarray, "modes inputs"]
    C: Complex[np.ndarray, "out_size modes"]
    D: Float[np.ndarray, "out_size inputs"]


class _Windows(NamedTuple):
    """Padded with steps of 0 in which nothing is seen."""

    ys: Float[np.ndarray, "windows time out_size"]
    inputs: Float[np.ndarray, "windows time inputs"]
    dt: Float[np.ndarray, "windows time"]
    seen: Bool[np.ndarray, "windows time out_size"]


class _Run(NamedTuple):
    residuals: Float[np.ndarray, "windows values"]
    states: Complex[np.ndarray, "windows time modes"]
    responses: Complex[np.ndarray, "windows time modes inputs"]  # to each input alone
    free: Float[np.ndarray, "windows values _"]  # a basis of the outputs that starts make


def refine(
    system: System,
    records: Sequence[Record],
    length: int,
    real_parts: _Limits,
) -> Refined:
    """Fits windows of `length` rows, with the poles' real parts kept within `real_parts`.
    If that is None, only B and D move.
    """
    poles, vectors = np.linalg.eig(system.J)
    kept = np.imag(poles) >= 0
    B, C = np.linalg.solve(vectors, system.B)[kept], (system.C @ vectors)[:, kept]
    real = np.imag(poles)[kept] == 0
    B, C = np.where(real[:, None], B.real, B) + 0j, C * np.where(real, 1, 2) + 0j
    model = _Modal(poles[kept] + 0j, B, C, system.D)
    rows = _MOST_ENTRIES // (2 * sum(part.size for part in model) * len(C))
    windows = _cut(records, length, int(np.clip(rows, 4096, _MOST_ROWS)))

    model, run = _descend(model, windows, real, None)
    if real_parts is not None:
        model, run = _descend(model, windows, real, real_parts)
    count = int(windows.seen.sum())
    system = _to_system(model, real, run.states[windows.seen.any(axis=2)])
    return Refined(system, float(np.sum(run.residuals**2) / count), count)


def _descend(
    model: _Modal, windows: _Windows, real: Bool[np.ndarray, " modes"], real_parts: _Limits
) -> tuple[_Modal, _Run]:
    run, damping = _run(model, windows), 1e-10 if real_parts is None else 1e-6
    for _ in range(1 if real_parts is None else 40):
        cost = np.sum(run.residuals**2)
        factor, norms = _linearise(model, windows, run, real_parts)
        problem = Ridge(factor[:, :-1] / norms, factor[:, -1:])
        while damping < 1e3:
            moved = _move(model, problem.solve(damping)[:, 0] / norms, real, real_parts)
            trial = _run(moved, windows)
            if np.sum(trial.residuals**2) < cost:
                model, run, damping = moved, trial, max(damping / 30, 1e-16)
                break
            damping *= 10
        if np.sum(run.residuals**2) >= (1 - 1e-4) * cost or cost < 1e-26 * windows.ys.size:
            break
    return model, run


def _cut(records: Sequence[Record], length: int, most_rows: int) -> _Windows:
    pieces = []
    for record in records:
        count = -(-len(record.ys) // length)
        edges = np.linspace(0, len(record.ys), count + 1).astype(int).tolist()
        pieces += [(record, *edge) for edge in itertools.pairwise(edges)]
    size = max(stop - start for _, start, stop in pieces)
    picks = np.unique(np.linspace(0, len(pieces) - 1, max(most_rows // size, 1)).round())

    def padded(array: np.ndarray, value: float | int) -> np.ndarray:
        widths = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, widths, constant_values=value)

    chosen = [record.cut(*edge) for record, *edge in (pieces[int(k)] for k in picks)]
    ys = np.stack([padded(piece.ys, np.nan) for piece in chosen])
    inputs = with_constant(np.stack([padded(piece.us, 0) for piece in chosen]))
    # A window starts in the state after its first row.
    dt = np.stack([padded(np.append(0.0, piece.dt[1:]), 0) for piece in chosen])
    return _Windows(np.nan_to_num(ys), inputs, dt, ~np.isnan(ys))


def _run(model: _Modal, windows: _Windows) -> _Run:
    growth, integral, _ = _step(model.poles, windows.dt)
    responses = _accumulate(
        growth[..., None], integral[..., None] * windows.inputs[:, :, None]
    )
    forced = np.einsum("wtmi,mi->wtm", responses, model.B)
    errors = windows.ys - (forced @ model.C.T).real - windows.inputs @ model.D.T
    errors = (errors * windows.seen).reshape(len(errors), -1, 1)

    decay = np.cumprod(growth, axis=1)
    columns = _as_columns(decay[:, :, None] * model.C, windows)
    free, values, right = np.linalg.svd(columns, full_matrices=False)
    usable = values > 1e-10 * values[:, :1]
    free = free * usable[:, None]
    parts = free.mT @ errors
    starts = (right.mT @ (parts / np.where(usable, values, 1)[..., None]))[..., 0]
    states = forced + decay * np.ascontiguousarray(starts).view(complex)[:, None]
    return _Run((errors - free @ parts)[..., 0], states, responses, free)


def _linearise(
    model: _Modal, windows: _Windows, run: _Run, real_parts: _Limits
) -> tuple[Matrix, Float[np.ndarray, " _"]]:
    """The triangular factor of [Jacobian, residuals], and a unit for each column."""
    growth, _, slope = _step(model.poles, windows.dt)
    before = np.roll(run.states, 1, axis=1)  # what wraps round meets a step of 0
    drives = windows.dt[..., None] * growth * before + slope * (windows.inputs @ model.B.T)
    own, moves = np.eye(len(model.C))[:, :, None], real_parts is not None
    slopes = [
        moves * _accumulate(growth, drives)[:, :, None] * model.C,
        run.responses[:, :, None] * model.C[:, :, None],
        moves * run.states[:, :, None, None] * own,
        windows.inputs[:, :, None, None] * own + 0j,
    ]
    jacobian = np.concatenate([_as_columns(s, windows) for s in slopes], axis=2)
    # From before the projection, so that what the starts can absorb is damped and stays.
    norms = np.linalg.norm(jacobian, axis=(0, 1))
    norms[norms <= ROUNDING * norms.max()] = np.inf
    jacobian -= run.free @ (run.free.mT @ jacobian)
    if real_parts is not None:
        # A pole that presses on its limit stays there, or it would spoil the others' step.
        columns = jacobian[:, :, : 2 * len(model.poles) : 2]
        push = np.einsum("wvm,wv->m", columns, run.residuals)
        low, high = real_parts
        columns *= np.where(
            push > 0, np.real(model.poles) < high, np.real(model.poles) > low
        )
    both = np.concatenate([jacobian, run.residuals[..., None]], axis=2)
    return triangular_factor([both.reshape(-1, both.shape[2])]), norms


def _as_columns(
    slopes: Complex[np.ndarray, "windows time out_size ..."], windows: _Windows
) -> Float[np.ndarray, "windows values _"]:
    """The change of the seen outputs with each parameter's real and imaginary part."""
    count = len(slopes)
    flat = np.ascontiguousarray(slopes.conj()).reshape(count, windows.seen[0].size, -1)
    return flat.view(float) * windows.seen.reshape(count, -1, 1)


def _move(
    model: _Modal,
    step: Float[np.ndarray, " _"],
    real: Bool[np.ndarray, " modes"],
    real_parts: _Limits,
) -> _Modal:
    changes = np.split(step.view(complex), np.cumsum([part.size for part in model])[:-1])
    poles, B, C, D = (p + c.reshape(p.shape) for p, c in zip(model, changes, strict=True))
    if real_parts is not None:
        poles = np.clip(np.real(poles), *real_parts) + 1j * np.where(
            real, 0, np.imag(poles)
        )
    return _Modal(poles, B, C, np.real(D))


def _step(
    poles: Complex[np.ndarray, " modes"], dt: Float[np.ndarray, "windows time"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """exp(λΔ), its integral over the step, and that integral's derivative in λ."""
    dt = dt[..., None]
    exponent = poles * dt
    change, small = np.expm1(exponent), np.abs(exponent) < 1e-5
    divisor = np.where(small, 1, exponent)
    mean = np.where(small, 1 + exponent / 2 + exponent**2 / 6, change / divisor)
    moment = np.where(small, 1 / 2 + exponent / 3, (1 + change - mean) / divisor)
    return 1 + change, dt * mean, dt**2 * moment


def _accumulate(growth: np.ndarray, drives: np.ndarray) -> np.ndarray:
    """x[k] = growth[k] x[k-1] + drives[k], along the second axis."""
    growth, states = (np.moveaxis(array, 1, 0).copy() for array in (growth, drives))
    for row in range(1, len(states)):
        states[row] += growth[row] * states[row - 1]
    return np.moveaxis(states, 0, 1)


def _to_system(
    model: _Modal, real: Bool[np.ndarray, " modes"], states: Complex[np.ndarray, "_ modes"]
) -> System:
    kept = np.stack([np.ones_like(real), ~real], axis=1).ravel()

    def parts(values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values).view(float)[:, kept]

    J = scipy.linalg.block_diag(
        *([[p.real, -p.imag], [p.imag, p.real]] for p in model.poles)
    )
    system = System(J[kept][:, kept], parts(model.B.T).T, parts(model.C.conj()), model.D)
    # Nearly equal poles have large states that cancel, which whitening undoes.
    xs = parts(states)
    mean, sizes = xs.mean(axis=0), np.maximum(xs.std(axis=0), 1e-100)
    spread = np.vstack(
        [(xs - mean) / (sizes * np.sqrt(len(xs))), 1e-7 * np.eye(len(sizes))]
    )
    return system.about(mean).in_basis(sizes[:, None] * triangular_factor([spread]).T)
