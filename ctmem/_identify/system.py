"""A fitted continuous-time model, and changes of its coordinates."""

import warnings
from typing import NamedTuple

import numpy as np
import scipy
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


def in_dissipative_form(system: System, slowest: float, stable: bool) -> System:
    """The model in a basis where J is block diagonal, with J + Jᵀ <= 0 if it is stable.

    States of unit covariance get a mean variance of 1 in each block. A chain of
    integrators has no such basis, and if `stable` is damped just enough to have one.
    """
    columns, blocks = [], []
    for basis, block in split_by_speed(system.J):
        shift, root = _contracting_basis(block, slowest)
        columns.append(basis @ root)
        blocks.append(
            np.linalg.solve(root, block @ root) - stable * shift * np.eye(len(root))
        )
    edges = np.cumsum([len(block) for block in blocks])[:-1]
    inverses = np.split(np.linalg.inv(np.hstack(columns)), edges)
    sizes = [np.sqrt(np.sum(rows**2) / len(rows)) for rows in inverses]
    basis = np.hstack([part * size for part, size in zip(columns, sizes, strict=True)])
    return system.in_basis(basis)._replace(J=scipy.linalg.block_diag(*blocks))


def _contracting_basis(block: Matrix, slowest: float) -> tuple[float, Matrix]:
    """The least shift of the spectrum under which a Lyapunov function is well enough
    conditioned, and the basis in which that function is the squared norm.
    """
    identity, margin = np.eye(len(block)), slowest
    highest = np.linalg.eigvals(block).real.max()
    while True:
        shift = max(float(highest + margin), 0.0)
        with warnings.catch_warnings(action="ignore"):  # of a shift that is too small
            energy = scipy.linalg.solve_continuous_lyapunov(
                block.T - shift * identity, -identity
            )
        values, vectors = np.linalg.eigh(energy)
        if values[0] > 1e-9 * values[-1]:
            return shift, vectors / np.sqrt(values)
        margin *= 3
