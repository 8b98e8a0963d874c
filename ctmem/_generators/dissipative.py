import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Real

from .._arguments import as_dtype, as_positive
from .._numerics.rounding import matmul
from .base import AbstractGenerator, check_square
from .rates import LEAST_RATE, to_raw

_Matrix = Float[Array, "states states"]


class DissipativeGenerator(AbstractGenerator):
    r"""A dense generator under which no state ever grows, whatever its parameters.

    $$J = S\,(W - W^T - LL^T - E)\,S$$

    Every stable matrix has this form in some basis, and so has an integrator or an
    undamped oscillator. $S$ is a positive diagonal that holds the speed of each state, so
    that one learning rate suits fast and slow modes. $E$ is a diagonal of a few units of
    round-off, which keeps $J + J^T \le 0$ true in floating point.

    !!! example

        ```python
        generator = ctmem.DissipativeGenerator(np.array([[0.0, 1.0], [-1.0, -0.5]]))
        ```
    """

    raw_speed: Float[Array, " states"]
    skew: _Matrix
    factor: _Matrix
    floor: float = eqx.field(static=True)
    time_unit: float = eqx.field(static=True)

    def __init__(
        self,
        matrix: Real[ArrayLike, "states states"],
        *,
        time_unit: float | int = 1.0,
        dtype: DTypeLike | None = None,
    ):
        r"""**Arguments:**

        - `matrix`: the $J$ to start from, per unit of `dt`, with $J + J^T \le 0$.
        - `time_unit`: a typical step, in the unit of `dt`.
        - `dtype`: of the parameters.
        """
        check_square("matrix", np.asarray(matrix))
        dtype = as_dtype(dtype)
        self.time_unit = as_positive("time_unit", time_unit)
        self.floor = 2 * float(jnp.finfo(jnp.promote_types(dtype, "float32")).eps)
        J = np.asarray(matrix, float) * self.time_unit
        speeds = np.maximum(np.linalg.norm(J, axis=1), 1e-12)
        scaled = J / np.sqrt(np.outer(speeds, speeds))
        damping, vectors = np.linalg.eigh(-(scaled + scaled.T) / 2)
        if not damping[0] >= -1e-5:
            raise ValueError(
                "`matrix` plus its transpose must have no positive eigenvalue. Change its "
                "basis, or use `ctmem.DenseGenerator`."
            )
        self.raw_speed = to_raw(speeds, dtype)
        self.skew = jnp.asarray((scaled - scaled.T) / 4, dtype)
        self.factor = jnp.asarray(
            (vectors * np.sqrt(np.maximum(damping, 0))) @ vectors.T, dtype
        )

    @property
    def state_size(self) -> int:
        return self.raw_speed.shape[-1]

    def matrix(self) -> _Matrix:
        turning, size = self.skew - self.skew.T, jnp.abs(self.factor)
        rounding = jnp.sum(jnp.abs(turning) + matmul(size, size.T), axis=1)
        inner = (
            turning - matmul(self.factor, self.factor.T) - jnp.diag(self.floor * rounding)
        )
        root = jnp.sqrt(jax.nn.softplus(self.raw_speed) + LEAST_RATE)
        return jnp.outer(root, root / self.time_unit) * inner
