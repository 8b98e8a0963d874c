import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float


def solve_with_sum(
    matrix: Float[Array, "n n"], right: Float[Array, " n"], total: Float[Array, ""]
) -> Float[Array, " n"]:
    """The z with `matrix @ z = right` and `sum(z) = total`.

    A Markov generator is singular, and the first equation alone leaves the stationary
    part of z free; solvers then report success with any value for it. Bordering the
    matrix with the second equation makes it regular.
    """
    scale = jnp.max(jnp.abs(matrix))
    ones = jnp.ones((len(matrix), 1), matrix.dtype)
    bordered = jnp.block([[matrix / scale, ones], [ones.T, jnp.zeros_like(ones[:1])]])
    vector = jnp.append(right / scale, total)
    operator = lx.MatrixLinearOperator(bordered)
    return lx.linear_solve(operator, vector, lx.LU(), throw=False).value[:-1]
