"""The exponential of a dense matrix and its integral, for any number of steps.

With E(t) = exp(tJ) - I and K(t) the integral of exp(sJ) from 0 to t, this is scaling
and squaring of the augmented matrix [[J, I], [0, 0]], block by block:

    E(2t) = 2 E + E E        K(2t) = 2 K + E K

Every square is kept. A step then takes one product for each binary digit of its
length, and a short series for the rest. Nothing is inverted or diagonalised.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .rounding import matmul, power_of_two_above, two_matmul, two_sum

_Matrix = Float[Array, "states states"]
_Vector = Float[Array, " states"]
_Scalar = Float[Array, ""]

_FIRST_NORM = 2.0**-3  # of τJ, at most, where τ is the shortest tabulated step
_GROUPS, _GROUP_SIZE = 6, 8
_LEVELS = _GROUPS * _GROUP_SIZE


class ExpTable(eqx.Module):
    """E and K at the steps τ, 2τ, 4τ, ..., as far as `longest` needs them."""

    scaled: _Matrix  # τJ
    shortest: _Scalar  # τ
    changes: Float[Array, "levels states states"]
    integrals: Float[Array, "levels states states"]  # in units of τ
    levels: Int[Array, ""]

    def __init__(self, matrix: _Matrix, longest: _Scalar):
        norm = jnp.max(jnp.sum(jnp.abs(matrix), axis=0))
        # τ is a power of two, so τJ and the digits of a step are exact.
        self.shortest = _FIRST_NORM / power_of_two_above(jnp.maximum(norm, 1e-18))
        self.scaled = matrix * self.shortest
        lengths = 2.0 ** jnp.arange(_LEVELS, dtype=matrix.dtype)
        needed = jnp.sum(lengths <= longest / self.shortest, dtype=jnp.int32)
        self.levels = _largest_in_batch(needed)

        def double(entry: tuple[Array, ...], _: Any) -> tuple[Any, Any]:
            return _double(*entry), (entry[0], entry[2])

        _, (self.changes, self.integrals) = _scan_levels(
            double, _first_entry(self.scaled), None, self.levels
        )

    def change(self, dt: _Scalar, x: _Vector) -> _Vector:
        """E(dt) x."""
        return self._apply(
            dt,
            matmul(x, self.scaled.T),
            lambda total, change, _: matmul(total + x, change.T),
        )

    def integral(self, dt: _Scalar, b: _Vector) -> _Vector:
        """K(dt) b."""
        within = self._apply(
            dt,
            b,
            lambda total, change, integral: matmul(total, change.T) + matmul(b, integral.T),
        )
        beyond = jnp.maximum(dt - self._reach(), 0)
        return self.shortest * within + beyond * (b + matmul(b, self.changes[-1].T))

    def _reach(self) -> _Scalar:
        return self.shortest * 2.0 ** (_LEVELS - 1)

    def _apply(
        self, dt: _Scalar, slope: _Vector, gain: Callable[[Array, Array, Array], Array]
    ) -> _Vector:
        # Past the table, exp(tJ) is its last entry if that has settled, else unknown.
        last = lax.stop_gradient(self.changes[-2:])
        settled = jnp.max(jnp.abs(last[1] - last[0])) < 1e-5
        limit = jnp.where(settled, self._reach(), jnp.nan)
        steps = jnp.where(dt > self._reach(), limit, dt) / self.shortest
        whole = jnp.floor(lax.stop_gradient(steps))

        def add_digit(carry: tuple[Array, Array], entry: Any) -> tuple[Any, None]:
            total, digits = carry
            higher = jnp.floor(0.5 * digits)
            total = jnp.where(digits > 2 * higher, total + gain(total, *entry), total)
            return (total, higher), None

        start = _series(self.scaled, steps - whole, slope, first_term=1)
        (total, _), _ = _scan_levels(
            add_digit, (start, whole), (self.changes, self.integrals), self.levels
        )
        return total


def _scan_levels(body: Callable, carry: Any, xs: Any, levels: Int[Array, ""]) -> Any:
    """`lax.scan` over the first `levels` levels, with zeros as the others' outputs.

    Its length is fixed, so that it can be reversed, and it skips by whole groups.
    """

    def if_needed(run: Callable) -> Callable:
        def guarded(carry: Any, item: Any) -> Any:
            like = jax.eval_shape(run, carry, item)[1]
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
            needed = item[0].ravel()[0] < levels
            return lax.cond(needed, run, lambda carry, _: (carry, zeros), carry, item)

        return guarded

    level = if_needed(lambda carry, item: body(carry, item[1]))
    group = if_needed(lambda carry, items: lax.scan(level, carry, items))
    items = jax.tree.map(
        lambda x: x.reshape(_GROUPS, _GROUP_SIZE, *x.shape[1:]),
        (np.arange(_LEVELS, dtype=np.int32), xs),
    )
    carry, ys = lax.scan(jax.checkpoint(group, prevent_cse=False), carry, items)
    return carry, jax.tree.map(lambda y: y.reshape(_LEVELS, *y.shape[2:]), ys)


def _series(
    scaled: _Matrix,
    t: _Scalar | float,
    v: Float[Array, "*rows states"],
    first_term: int,
) -> Float[Array, "*rows states"]:
    """The sum of tᵏ (τJ)ᵏ⁻¹ v / k! from k = `first_term`, to round-off for t <= 1."""
    total = v
    for k in range(11 if v.dtype == jnp.float64 else 6, first_term, -1):
        total = v + (t / k) * matmul(total, scaled.T)
    return t * total


def _first_entry(scaled: _Matrix) -> tuple[_Matrix, _Matrix, _Matrix]:
    higher = 0.5 * _series(scaled, 1.0, scaled.T, first_term=2).T
    change, error = two_sum(scaled, matmul(scaled, higher))
    return change, error, jnp.eye(len(scaled), dtype=scaled.dtype) + higher


def _double(
    change: _Matrix, error: _Matrix, integral: _Matrix
) -> tuple[_Matrix, _Matrix, _Matrix]:
    # Each doubling doubles the error in a mode that does not decay, so E is held as
    # the sum of two floats.
    square, rest = two_matmul(change, change)
    rest += 2 * error + matmul(change, error) + matmul(error, change)
    doubled, rounding = two_sum(2 * change, square)
    return *two_sum(doubled, rest + rounding), 2 * integral + matmul(change, integral)


@jax.custom_batching.custom_vmap
def _largest_in_batch(count: Int[Array, ""]) -> Int[Array, ""]:
    """Under `vmap`, one count for the whole batch, so that a `cond` on it still skips."""
    return count


@_largest_in_batch.def_vmap
def _largest_in_batch_vmap(
    axis_size: int, in_batched: Any, counts: Int[Array, "..."]
) -> tuple[Int[Array, ""], bool]:
    return _largest_in_batch(jnp.max(counts, initial=0)), False
