import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Real

from .._arguments import as_dtype, as_positive
from .base import AbstractGenerator, check_square


class DenseGenerator(AbstractGenerator):
    """Any real square matrix as a generator: singular, defective or stiff.

    Every entry is trainable, and nothing keeps the matrix stable.

    !!! example

        ```python
        double_integrator = ctmem.DenseGenerator(jnp.array([[0.0, 1.0], [0.0, 0.0]]))
        ```
    """

    weight: Float[Array, "states states"]
    time_unit: float = eqx.field(static=True)

    def __init__(
        self,
        matrix: Real[ArrayLike, "states states"],
        *,
        time_unit: float | int = 1.0,
        dtype: DTypeLike | None = None,
    ):
        """**Arguments:**

        - `matrix`: $J$, per unit of `dt`.
        - `time_unit`: a typical step, in the unit of `dt`. Entries are stored in this
            unit, so that one learning rate suits them whatever the unit of `dt`.
        - `dtype`: of the parameters. By default that of `matrix`, if it is floating.
        """
        matrix = jnp.asarray(matrix)
        check_square("matrix", matrix)
        if dtype is None and jnp.issubdtype(matrix.dtype, jnp.floating):
            dtype = matrix.dtype
        self.time_unit = as_positive("time_unit", time_unit)
        self.weight = matrix.astype(as_dtype(dtype)) * self.time_unit

    @property
    def state_size(self) -> int:
        return self.weight.shape[-1]

    def matrix(self) -> Float[Array, "states states"]:
        return self.weight / self.time_unit
