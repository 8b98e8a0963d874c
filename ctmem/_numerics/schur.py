"""Changes to a spectrum through the real Schur form, on the host.

Moving eigenvalues in V Λ V⁻¹ can change a nearly defective matrix beyond recognition. In
the Schur form, the matrix changes by no more than they do.
"""

import itertools
import warnings

import numpy as np
import scipy
from jaxtyping import Float

_Matrix = Float[np.ndarray, "n n"]


def clip_real_parts(matrix: _Matrix, limit: float) -> _Matrix:
    """Moves every eigenvalue whose real part is above `limit` back to it."""
    # LAPACK gives a conjugate pair's block its real part twice on the diagonal.
    triangle, basis = scipy.linalg.schur(matrix)[:2]
    excess = np.maximum(np.diag(triangle) - limit, 0)
    return matrix - (basis * excess) @ basis.T


def nearest_logarithm(matrix: _Matrix, bound: float) -> tuple[_Matrix, bool]:
    """A real logarithm with a norm within `bound`, and whether `matrix` had to change.

    An eigenvalue at or below 0 has no real logarithm, and a cluster round 0, as in a pure
    delay, has only enormous ones. So small singular values are raised to a floor, negative
    eigenvalues are made small and positive, and the floor rises until the logarithm is
    small enough. Modes that can be parted from such a cluster stay as they are.
    """
    bases, blocks = zip(*split_by_speed(matrix), strict=True)
    logarithms, changed = zip(*(_mend(block, bound) for block in blocks), strict=True)
    basis = np.hstack(bases)
    return basis @ scipy.linalg.block_diag(*logarithms) @ np.linalg.inv(basis), any(changed)


def _mend(matrix: _Matrix, bound: float) -> tuple[_Matrix, bool]:
    left, values, right = np.linalg.svd(matrix)
    found = []
    for floor in (0.002, 0.01, 0.03, 0.06, 0.1, 0.2, 0.4, 0.7):
        raised = np.maximum(values, floor)
        if values[-1] < floor and np.linalg.det(left @ right) < 0:
            raised[-1] *= -1  # an exponential has a positive determinant
        triangle, basis = scipy.linalg.schur((left * raised) @ right)[:2]
        paired = np.diag(triangle, -1) != 0
        single = ~(np.append(paired, False) | np.append(False, paired))
        (negative,) = np.nonzero(single & (np.diag(triangle) <= 0))
        triangle[negative, negative] = max(floor, 0.05)
        logarithm = basis @ _logarithm(triangle) @ basis.T
        found.append((np.linalg.norm(logarithm, 2), logarithm))
        if found[-1][0] <= bound:
            return logarithm, bool(values[-1] < floor or len(negative))
    return min(found, key=lambda entry: entry[0])[1], True


def _logarithm(triangle: _Matrix) -> _Matrix:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an inaccurate result is too large to be chosen
        return np.real(scipy.linalg.logm(triangle))


def split_by_speed(
    matrix: _Matrix,
) -> list[tuple[Float[np.ndarray, "n _"], Float[np.ndarray, "_ _"]]]:
    """Bases V and blocks J with `matrix @ V = V @ J`, from the slowest.

    Modes stay in one block where parting them would need an ill-conditioned basis.
    """
    moduli = np.sort(np.abs(np.linalg.eigvals(matrix)))
    for slower, faster in itertools.pairwise(moduli):
        if faster <= 1.001 * slower:
            continue
        between = (slower + faster) / 2
        triangle, basis, count = scipy.linalg.schur(
            matrix, sort=lambda real, imaginary, r=between: np.hypot(real, imaginary) < r
        )
        if not 0 < count < len(matrix):
            continue
        first, second = triangle[:count, :count], triangle[count:, count:]
        coupling = scipy.linalg.solve_sylvester(first, -second, -triangle[:count, count:])
        if np.linalg.norm(coupling, 2) <= 10:
            rest = basis[:, :count] @ coupling + basis[:, count:]
            later = [(rest @ part, block) for part, block in split_by_speed(second)]
            return [(basis[:, :count], first), *later]
    return [(np.eye(len(matrix)), matrix)]
