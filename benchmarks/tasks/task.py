"""What every task gives a network."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.random as jr
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

TRAINING, VALIDATION, TEST = range(3)


class Example(NamedTuple):
    """`targets` are classes or numbers for the last rows. If there is a `mask`, one class
    belongs to all the rows that it marks.
    """

    us: Float[Array, "time in_size"]
    targets: Int[Array, " scored"] | Float[Array, "scored out_size"]
    dt: float | Float[Array, " time"] = 1.0
    mask: Bool[Array, " time"] | None = None


class Task(eqx.Module):
    """`example(split, index)` for each index below `sizes[split]`."""

    example: Callable[[int, Int[Array, ""]], Example]
    out_size: int
    sizes: tuple[int, int, int]


def generated(draw: Callable[[PRNGKeyArray], Example], out_size: int) -> Task:
    """A task with no end of training examples. Each split has its own random stream."""

    def example(split: int, index: Int[Array, ""]) -> Example:
        return draw(jr.fold_in(jr.key(split), index))

    return Task(example, out_size, (2**31 - 1, 256, 1024))
