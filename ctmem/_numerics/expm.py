"""The exponential of a dense matrix and its integral, for any number of steps.

With E(t) = exp(tJ) - I and K(t) the integral of exp(sJ) from 0 to t, this is scaling
and squaring of the augmented matrix [[J, I], [0, 0]], block by block:

    E(2t) = 2 E + E E        K(2t) = 2 K + E K

For many different steps every square is kept. A step then takes one product for each
binary digit of its length, and a short series for the rest. Nothing is inverted or
diagonalised.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .dtypes import mapped_like, varying_like
from .rounding import matmul, power_of_two_above, two_matmul, two_sum

_Matrix = Float[Array, "states states"]
_Vector = Float[Array, " states"]
_Scalar = Float[Array, ""]
_Blocks = Float[Array, "states 2*states"]
_Entry = tuple[_Blocks, _Blocks | None]  # [E, K / τ], and its rounding error if kept

_GROUPS, _GROUP_SIZE = 6, 8
_LEVELS = _GROUPS * _GROUP_SIZE


def exp_matrices(matrix: _Matrix, dt: _Scalar, conserving: bool) -> tuple[_Matrix, _Matrix]:
    """E(dt) and K(dt).

    Each doubling doubles the error in a mode that does not decay. So E and K are held as
    sums of two floats on the way, unless `conserving` says that the matrix is a Markov
    generator, where it is enough to keep E's columns summing to 0.
    """
    shortest = shortest_step(matrix)
    within = jnp.minimum(dt, _reach(shortest))
    # Each step of a batch takes its own number of halvings, but the batch loops as one.
    own = count_digits(within / shortest)
    step = within / power_of_two_above(jnp.maximum(within / shortest, 0.5))
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)

    def double(entry: _Entry, level: Array) -> tuple[_Entry, None]:
        doubled = _double(*entry)
        return jax.tree.map(lambda a, b: jnp.where(level < own, a, b), doubled, entry), None

    scaled, error = two_matmul(matrix * shortest, step / shortest * identity)
    first = _first_entry(scaled, None if conserving else error)
    (blocks, _), _ = scan_levels(double, first, np.arange(_LEVELS, dtype=np.int32), own)
    change, integral = jnp.split(blocks, 2, axis=1)
    beyond = _beyond_reach(dt, shortest, change)
    return change + 0 * beyond, step * integral + beyond * (identity + change)


class ExpTable(eqx.Module):
    """E and K at the steps τ, 2τ, 4τ, ..., as far as `longest` needs them."""

    shortest: _Scalar  # τ
    powers: Float[Array, "terms states states"]  # (τJ)ᵏ from k = 0
    changes: Float[Array, "levels states states"]
    integrals: Float[Array, "levels states states"]  # in units of τ

    def __init__(self, matrix: _Matrix, longest: _Scalar, conserving: bool):
        self.shortest = shortest_step(matrix)
        self.powers = _powers(matrix * self.shortest)

        def double(entry: _Entry, _: None) -> tuple[_Entry, Any]:
            return _double(*entry), entry[0]

        first = _first_entry(self.powers[1], None if conserving else jnp.zeros_like(matrix))
        _, blocks = scan_levels(double, first, None, count_digits(longest / self.shortest))
        self.changes, self.integrals = jnp.split(blocks, 2, axis=2)

    def transposed(self) -> "ExpTable":
        """The table of Jᵀ."""
        return jax.tree.map(lambda array: array.mT if array.ndim else array, self)

    def change(self, dt: _Scalar, x: _Vector) -> _Vector:
        """E(dt) x."""

        def gain(total: _Vector, change: _Matrix, _: _Matrix) -> _Vector:
            return matmul(total + x, change.T)

        return self._apply(dt, x, self.powers[1:], gain)

    def integral(self, dt: _Scalar, b: _Vector) -> _Vector:
        """K(dt) b."""

        def gain(total: _Vector, change: _Matrix, integral: _Matrix) -> _Vector:
            return matmul(total, change.T) + matmul(b, integral.T)

        within = self._apply(dt, b, self.powers, gain)
        beyond = _beyond_reach(dt, self.shortest, self.changes[-1])
        return self.shortest * within + beyond * (b + matmul(b, self.changes[-1].T))

    def _apply(
        self, dt: _Scalar, v: _Vector, powers: Array, gain: Callable[..., Array]
    ) -> _Vector:
        """A series in `powers` for the part of `dt` below τ, then `gain` for each digit."""
        beyond = _beyond_reach(dt, self.shortest, self.changes[-1])
        steps = jnp.minimum(dt, _reach(self.shortest)) / self.shortest + 0 * beyond
        whole = jnp.floor(lax.stop_gradient(steps))

        def add_digit(carry: tuple[Array, Array], entry: Any) -> tuple[Any, None]:
            total, digits = carry
            higher = jnp.floor(0.5 * digits)
            total = jnp.where(digits > 2 * higher, total + gain(total, *entry), total)
            return (total, higher), None

        terms = jnp.split(matmul(v, powers.reshape(-1, len(v)).T), len(powers))
        start = jnp.zeros_like(v)
        for k in range(len(terms), 0, -1):
            start = (steps - whole) / k * (terms[k - 1] + start)
        (total, _), _ = scan_levels(
            add_digit, (start, whole), (self.changes, self.integrals), count_digits(whole)
        )
        return total


def shortest_step(matrix: _Matrix) -> _Scalar:
    """τ, with ‖τJ‖ <= 1/2. As a power of two, τJ and the digits of a step are exact."""
    scale = power_of_two_above(jnp.maximum(jnp.max(jnp.abs(matrix)), 1e-18))
    unit = lax.stop_gradient(matrix) / scale
    squared_norm = jnp.max(jnp.sum(jnp.abs(matmul(unit.T, unit)), axis=0))  # or more
    return 0.5 / (scale * power_of_two_above(jnp.sqrt(jnp.maximum(squared_norm, 0.25))))


def count_digits(steps: _Scalar) -> Int[Array, ""]:
    powers = (2.0 ** np.arange(_LEVELS)).astype(steps.dtype)
    return jnp.sum(powers <= steps, dtype=jnp.int32)


def _reach(shortest: _Scalar) -> _Scalar:
    return shortest * 2.0 ** (_LEVELS - 1)


def _beyond_reach(dt: _Scalar, shortest: _Scalar, last: _Matrix) -> _Scalar:
    """The time past the last level. exp(tJ) is taken as constant there, so this is NaN
    unless `last`, the E of that level, would survive another doubling.
    """
    last = lax.stop_gradient(last)
    settled = jnp.max(jnp.abs(last + matmul(last, last))) < 1e-5
    beyond = dt - _reach(shortest)
    return jnp.where(beyond > 0, jnp.where(settled, beyond, jnp.nan), 0)


def scan_levels(body: Callable, carry: Any, xs: Any, levels: Int[Array, ""]) -> Any:
    """`lax.scan` over the first `levels` levels, with zeros as the others' outputs.

    Its length is fixed, so that it can be reversed, and it skips by whole groups.
    """

    levels = _largest_in_batch(levels)
    carry = varying_like(carry, (levels, xs))

    def if_needed(run: Callable) -> Callable:
        def guarded(carry: Any, item: Any) -> Any:
            like = jax.eval_shape(run, carry, item)[1]
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
            zeros = varying_like(zeros, carry)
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


def _powers(scaled: _Matrix) -> Float[Array, "terms states states"]:
    """Enough powers for the series of exp to reach round-off at a norm of 1/2."""
    powers = jnp.stack(
        [mapped_like(jnp.eye(len(scaled), dtype=scaled.dtype), scaled), scaled]
    )
    while len(powers) < (17 if scaled.dtype == jnp.float64 else 9):
        powers = jnp.concatenate(
            [powers, jax.vmap(matmul, (0, None))(powers[1:], powers[-1])]
        )
    return powers


def _first_entry(scaled: _Matrix, error: _Matrix | None) -> _Entry:
    """The entry for τ, from τJ and its rounding error if that is to be kept."""
    if error is not None:
        # From a quarter of the step the series' own rounding is four times smaller.
        scaled, error = scaled / 4, error / 4
    powers = _powers(scaled)[1:]
    factorials = np.cumprod(np.arange(2.0, len(powers) + 2)).astype(scaled.dtype)
    higher = jnp.sum(powers / factorials[:, None, None], axis=0)
    leading = jnp.hstack([scaled, jnp.eye(len(scaled), dtype=scaled.dtype)])
    rest = jnp.hstack([matmul(scaled, higher), higher])
    if error is None:
        return leading + rest, None
    error += (matmul(scaled, error) + matmul(error, scaled)) / 2
    entry = two_sum(leading, rest + jnp.hstack([error, 0 * error]))
    entry = lax.fori_loop(0, 2, lambda _, entry: _double(*entry), entry)
    units = np.repeat([[1, 0.25]], len(scaled), axis=1).astype(scaled.dtype)
    return entry[0] * units, entry[1] * units


def _double(blocks: _Blocks, error: _Blocks | None) -> _Entry:
    size, fixed = len(blocks), lax.stop_gradient(blocks)
    if error is None:
        return _double_conserving(*jnp.split(blocks, 2, axis=1)), None
    doubled, rounding = two_matmul(blocks[:, :size], blocks, plus=2 * blocks)
    rounding += 2 * error + matmul(fixed[:, :size], error) + matmul(error[:, :size], fixed)
    return two_sum(doubled, rounding)


def _double_conserving(change: _Matrix, integral: _Matrix) -> _Blocks:
    """In A = I + E every term is positive, and so every sum accurate."""
    diagonal = np.eye(len(change), dtype=bool)
    step = jnp.where(diagonal, 1 + change, change)
    square, later = jnp.split(matmul(step, jnp.hstack([step, integral])), 2, axis=1)
    square /= jnp.sum(square, axis=0, keepdims=True)
    # E's diagonal comes from the smaller of what leaves a state and what stays in it.
    outflow = jnp.sum(jnp.where(diagonal, 0, square), axis=0, keepdims=True)
    change = jnp.where(diagonal, jnp.where(outflow < 0.5, -outflow, square - 1), square)
    return jnp.hstack([change, integral + later])


@jax.custom_batching.custom_vmap
def _largest_in_batch(count: Int[Array, ""]) -> Int[Array, ""]:
    """Under `vmap`, one count for the whole batch, so that a `cond` on it still skips."""
    return count


@_largest_in_batch.def_vmap
def _largest_in_batch_vmap(
    axis_size: int, in_batched: Any, counts: Int[Array, "..."]
) -> tuple[Int[Array, ""], bool]:
    return _largest_in_batch(jnp.max(counts, initial=0)), False
