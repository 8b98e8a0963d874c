"""Eigenvalues of a Markov cycle and their winding sectors, on the host in float64.

The characteristic polynomial of the cycle is P(λ) - Πf - Πb, where P is that of a
Hermitian ring, with real roots μ. So every eigenvalue lies on the curve
Σ log|λ - μ| = log(Πf + Πb), and Σ arg(λ - μ) there is 2π times its sector.
"""

import numpy as np
import scipy
from jaxtyping import Complex, Float, Int

_Ring = Float[np.ndarray, " states"]
_Found = tuple[Complex[np.ndarray, " found"], Int[np.ndarray, " found"]]


def all_eigenvalues(diagonal: _Ring, coupling: _Ring, skew: float) -> _Found:
    """By falling real part, with their sectors.

    The matrix links states i and i + 1 by `coupling[i]` times exp(±`skew`).
    """
    matrix = _matrix(diagonal, coupling * np.exp(skew), coupling * np.exp(-skew))
    values = scipy.linalg.eigvals(matrix.toarray())
    return np.sort(values)[::-1], (np.arange(len(values)) + 1) // 2


def fastest_eigenvalues(
    diagonal: _Ring, coupling: _Ring, skew: float, count: int
) -> _Found:
    """Those nearest the highest frequency, by shift-invert Arnoldi iteration."""
    roots = _hermitian_roots(diagonal, coupling)
    size, nudge = len(diagonal), 1e-11 * np.abs(roots).max()
    level = np.log(coupling).sum() + np.logaddexp(size * skew, -size * skew)
    matrix = _matrix(diagonal, coupling * np.exp(skew), coupling * np.exp(-skew))
    values = scipy.sparse.linalg.eigs(
        matrix.astype(complex),
        k=count,
        sigma=_top_of_curve(roots, level) + 1e4j * nudge,
        v0=np.random.default_rng(0).normal(size=size),
        return_eigenvectors=False,
    )
    values = np.sort(values)[::-1]
    # A real eigenvalue can equal a root to round-off; the nudge puts it to the right.
    upper = np.real(values) + nudge + 1j * np.abs(np.imag(values))
    half_turns = np.angle(upper[:, None] - roots[None]).sum(axis=1) / np.pi
    return values, (np.round(half_turns).astype(int) + 1) // 2


def _matrix(diagonal: _Ring, forward: np.ndarray, backward: np.ndarray):
    here = np.arange(len(diagonal))
    ahead = np.roll(here, -1)
    entries = np.concatenate([diagonal, forward, backward])
    places = np.concatenate([here, ahead, here]), np.concatenate([here, here, ahead])
    return scipy.sparse.csc_array((entries, places))


def _hermitian_roots(diagonal: _Ring, coupling: _Ring) -> _Ring:
    links = coupling.astype(complex)
    links[-1] *= 1j  # a quarter turn cancels the term of the determinant that goes round
    # Taking states from both ends in turn leaves two bands below the diagonal.
    size = len(diagonal)
    order = np.stack([np.arange(size), np.arange(size)[::-1]], axis=1).ravel()[:size]
    folded = _matrix(diagonal, links, links.conj())[order][:, order]
    bands = [np.pad(folded.diagonal(-k), (0, k)) for k in range(3)]
    return scipy.linalg.eigvals_banded(np.stack(bands), lower=True)


def _top_of_curve(roots: _Ring, level: float) -> complex:
    """Arnoldi converges only from a shift that is close to the eigenvalues it seeks."""
    places = (roots[1:] + roots[:-1])[:: -max(1, len(roots) // 256)] / 2
    squares = (places[:, None] - roots[None]) ** 2
    height, step = np.zeros(len(places)), np.exp(level / len(roots))
    for _ in range(30):
        step /= 2
        potential = np.log(squares + (height[:, None] + step) ** 2).sum(axis=1) / 2
        height += step * (potential < level)
    return complex(places[height.argmax()], height.max())
