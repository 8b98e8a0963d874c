import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from .rounding import matmul


@jax.custom_jvp
def eigenvalues(matrix: Float[Array, "n n"]) -> Complex[Array, " n"]:
    """Eigenvalues, with a derivative that is right where it exists and else bounded."""
    return jnp.linalg.eigvals(matrix)


@eigenvalues.defjvp
def _eigenvalues_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eig(*primals)
    # The derivative is the diagonal of V⁻¹ dJ V, and V is singular at a defective matrix.
    left, singular, right = jnp.linalg.svd(vectors)
    singular = jnp.maximum(singular, jnp.finfo(singular.dtype).eps ** 0.5)
    singular = singular.astype(values.dtype)
    inverse = matmul(right.conj().T / singular[None], left.conj().T)
    return values, jnp.sum(matmul(inverse, tangents[0].astype(values.dtype)) * vectors.T, 1)
