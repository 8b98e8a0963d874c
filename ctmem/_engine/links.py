"""What one row of a linear recurrence does."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._generators.flow import AbstractFlow, Vector
from .._numerics.rounding import two_sum
from .state import LinearState


class Links(eqx.Module):
    """What leads into each row from the one before, or into one row."""

    transition: Any  # None where all rows share one
    mask: Array | None
    reset: Array | None
    source: Array | None = None  # s in x + (A - I)(x + s)
    dt: Array | None = None  # if given, the transition has its derivatives from this

    def without_source(self) -> "Links":
        return dataclasses.replace(self, source=None)


class Stepping(eqx.Module):
    """What all rows share."""

    flow: AbstractFlow
    shared: Any

    def advance(
        self,
        link: Links,
        state: LinearState,
        drive: Vector | None,
        transposed: bool = False,
    ) -> LinearState:
        """One row, as a compensated sum."""
        if (reset := link.reset) is not None:
            # Selected, not multiplied, so that a reset also clears NaN.
            state = jax.tree.map(lambda array: jnp.where(reset, 0, array), state)
        change = self.flow.change_transposed if transposed else self.flow.change
        moved = state.x if link.source is None else state.x + link.source
        delta = change(self.shared if link.transition is None else link.transition, moved)
        if link.mask is not None:
            delta = jnp.where(link.mask, delta, 0)
        rest = state.error if drive is None else drive + state.error
        return LinearState(*two_sum(state.x, delta + rest))

    def carry(self, link: Links, x: Vector) -> Vector:
        """The row with no drive, for differentiating."""
        if link.dt is not None:
            transition = self.flow._with_slopes(link.transition, link.dt)
            link = dataclasses.replace(link, transition=transition)
        return self.advance(link, LinearState(x), None).x

    def span(self, elapsed: Array, reset: Array | None) -> Links:
        """One link for many rows. Transitions of one generator compose by adding times."""
        if reset is not None:
            elapsed = jnp.where(reset, 0, elapsed)  # or an unstable mode could give inf × 0
        return Links(self.flow.transition(elapsed, shared=False), None, reset)
