__lazy_modules__ = ["lineax"]

import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float


def solve_bordered(
    matrix: Float[Array, "n n"],
    columns: Float[Array, "n borders"],
    rows: Float[Array, "n borders"],
    right: Float[Array, " n"],
    totals: Float[Array, " borders"],
) -> Float[Array, " n"]:
    """The z with `matrix @ z = right` and `rows.T @ z = totals`.

    If the matrix is singular, the first equation alone leaves part of z free; solvers then
    report success with any value for it. Bordering the matrix with the second equation,
    and with `columns` that complete its range, makes it regular.
    """
    scale = jnp.maximum(jnp.max(jnp.abs(matrix)), jnp.finfo(matrix.dtype).tiny)
    corner = jnp.zeros((len(totals), len(totals)), matrix.dtype)
    operator = lx.MatrixLinearOperator(
        jnp.block([[matrix / scale, columns], [rows.T, corner]])
    )
    vector = jnp.append(right / scale, totals)
    return lx.linear_solve(operator, vector, lx.LU(), throw=False).value[: len(matrix)]


def solve_with_sum(
    matrix: Float[Array, "n n"], right: Float[Array, " n"], total: Float[Array, ""]
) -> Float[Array, " n"]:
    """The z with `matrix @ z = right` and `sum(z) = total`, for a Markov generator."""
    ones = jnp.ones((len(matrix), 1), matrix.dtype)
    return solve_bordered(matrix, ones, ones, right, total[None])
