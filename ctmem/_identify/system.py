"""A fitted continuous-time model, and changes of its coordinates."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from .._numerics.schur import split_by_speed
from .._records import Record
from .regression import Matrix, Ridge


class System(NamedTuple):
    """x' = Jx + B [u; 1] and y = Cx + D [u; 1]."""

    J: Matrix
    B: Matrix
    C: Matrix
    D: Matrix

    def in_basis(self, basis: Matrix) -> "System":
        """The same model in the state z, where x = basis @ z."""
        J, B = (np.linalg.solve(basis, matrix) for matrix in (self.J @ basis, self.B))
        return System(J, B, self.C @ basis, self.D)

    def about(self, mean: Float[np.ndarray, " states"]) -> "System":
        """The same model in the state x - mean."""
        B, D = self.B.copy(), self.D.copy()
        B[:, -1] += self.J @ mean
        D[:, -1] += self.C @ mean
        return System(self.J, B, self.C, D)

    def step(self, dt: Float[np.ndarray, "*steps"]) -> Float[np.ndarray, "*steps states _"]:
        """[A, KB] for each step."""
        augmented = np.pad(np.hstack([self.J, self.B]), ((0, self.B.shape[1]), (0, 0)))
        return scipy.linalg.expm(dt[..., None, None] * augmented)[..., : len(self.J), :]

    def best_start(self, record: Record) -> tuple[Float[np.ndarray, " states"], float]:
        """The state before the record that fits it best, and the error that remains."""
        size = len(self.J)
        steps, which = np.unique(record.dt, return_inverse=True)
        matrices, inputs = self.step(steps), with_constant(record.us)
        # The response to each unit state, and in the last column that to the inputs.
        states, outputs = np.eye(size, size + 1), []
        for index, u in zip(which, inputs, strict=True):
            states = matrices[index, :, :size] @ states
            states[:, -1] += matrices[index, :, size:] @ u
            outputs.append(self.C @ states)
        seen = ~np.isnan(record.ys)
        free, forced = np.split(np.array(outputs)[seen], [size], axis=1)
        targets = (record.ys - inputs @ self.D.T)[seen][:, None] - forced
        fit = Ridge(free, targets)
        # The prior is that of states of unit variance, under the noise that a fit leaves.
        start = fit.solve(float(np.mean((free @ fit.solve(0.0) - targets) ** 2)) + 1e-14)
        return start[:, 0], float(np.sqrt(np.mean((free @ start - targets) ** 2)))


def with_constant(us: Float[np.ndarray, "*rows _"]) -> Float[np.ndarray, "*rows _"]:
    return np.concatenate([us, np.ones((*us.shape[:-1], 1))], axis=-1)


def dissipative_basis(generator: Matrix, slowest: float) -> Matrix:
    """A basis in which J is block diagonal with J + Jᵀ <= 0, if J is stable.

    States of unit covariance get a mean variance of 1 in each block.
    """
    columns = []
    for basis, block in split_by_speed(generator):
        identity = np.eye(len(block))
        shift = max(np.linalg.eigvals(block).real.max() + slowest, 0)
        energy = scipy.linalg.solve_continuous_lyapunov(
            (block - shift * identity).T, -identity
        )
        values, vectors = np.linalg.eigh(energy)
        columns.append(basis @ vectors / np.sqrt(np.maximum(values, 1e-15 * values[-1])))
    inverse = np.split(
        np.linalg.inv(np.hstack(columns)), np.cumsum([c.shape[1] for c in columns])[:-1]
    )
    sizes = [np.sqrt(np.sum(rows**2) / len(rows)) for rows in inverse]
    return np.hstack([c * size for c, size in zip(columns, sizes, strict=True)])
