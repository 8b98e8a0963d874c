import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Real

from .._numerics.dtypes import cast, working_dtype
from .._steps import as_real, guard_dt, prepare_dt
from .base import AbstractGenerator
from .dense import DenseGenerator
from .flow import AbstractFlow

_Matrices = Float[Array, "*steps states states"]


def discretize(
    generator: AbstractGenerator | Real[ArrayLike, "states states"],
    dt: Real[ArrayLike, "*steps"],
    *,
    check: bool = True,
) -> tuple[_Matrices, _Matrices]:
    r"""The exact step $x \leftarrow Ax + Kb$ of $x' = Jx + b$, with $b$ held.

    $$A = e^{\Delta J}, \qquad K = \int_0^\Delta e^{sJ}\,ds$$

    A structured generator uses its closed forms. Any other matrix, singular ones too,
    goes through scaling and squaring of $\begin{pmatrix} J & I \\ 0 & 0 \end{pmatrix}$.

    **Arguments:**

    - `generator`: a generator, or the matrix $J$.
    - `dt`: the step $\Delta$, or an array of steps.
    - `check`: as for [`ctmem.AbstractMemory.scan`][].

    **Returns:**

    $A$ and $K$, dense, each with the shape of `dt` in front.

    !!! example

        ```python
        A, K = ctmem.discretize(jnp.array([[0.0, 1.0], [0.0, 0.0]]), 2.0)
        ```
    """
    if not isinstance(generator, AbstractGenerator):
        if isinstance(generator, eqx.Module):
            raise ValueError(
                "`generator` must be a matrix or a generator, such as `layer.generator`, "
                f"got {type(generator).__name__}."
            )
        generator = DenseGenerator(generator)
    steps, check = prepare_dt(as_real("dt", dt), None, working_dtype(generator), check)
    return _discretize(generator, steps, check)


@eqx.filter_jit
def _discretize(
    generator: AbstractGenerator, dt: Any, check: bool
) -> tuple[_Matrices, _Matrices]:
    dt = guard_dt(dt, None, check)
    flow = cast(generator, dt.dtype).flow(jnp.nanmax(lax.stop_gradient(dt), initial=0))
    matrices = functools.partial(step_matrices, flow, generator.state_size, shared=True)
    change, integral = jnp.vectorize(matrices, signature="()->(n,n),(n,n)")(dt)
    identity = jnp.eye(generator.state_size, dtype=dt.dtype)
    return change + jnp.broadcast_to(identity, change.shape), integral


def step_matrices(
    flow: AbstractFlow, size: int, dt: Float[Array, ""], *, shared: bool
) -> tuple[_Matrices, _Matrices]:
    """A - I and K, dense."""
    transition = flow.transition(dt, shared=shared)

    def columns(unit: Array) -> tuple[Array, Array]:
        packed = flow.pack(unit)
        change = flow.change(transition, packed)
        integral = flow.integral(transition, flow.source(packed))
        return flow.unpack(change), flow.unpack(integral)

    return jax.vmap(columns, out_axes=1)(jnp.eye(size, dtype=dt.dtype))
