from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

States = Float[Array, "time *layout"]


class Signal(eqx.Module):
    """An input that is known at all times, and each row's stretch of them."""

    evaluate: Callable[[Array], Array]
    starts: Float[Array, " time"]
    spans: Float[Array, " time"]


class Rows(eqx.Module):
    """Row k is: reset if `reset[k]`; then, if `mask[k]`, hold `us[k]` for `dt[k]`.

    `dt` is 0 on masked rows unless it is a scalar. `us` may hold anything there, so
    whatever reads it goes through `blank`.
    """

    us: Float[Array, "time channels"]
    dt: Float[Array, ""] | Float[Array, " time"]
    mask: Bool[Array, " time"] | None
    reset: Bool[Array, " time"] | None
    signal: Signal | None = None  # of which `us` are samples

    def __len__(self) -> int:
        return len(self.us)

    @property
    def is_even(self) -> bool:
        return self.dt.ndim == 0

    @property
    def is_unbroken(self) -> bool:
        return self.mask is None and self.reset is None

    @property
    def is_regular(self) -> bool:
        return self.is_even and self.is_unbroken

    def elapsed(self) -> Float[Array, " time"]:
        """The time that passes on each row."""
        dt = jnp.broadcast_to(self.dt, (len(self),))
        return dt if self.mask is None else jnp.where(self.mask, dt, 0)

    def blank(self, values: Float[Array, "time size"]) -> Float[Array, "time size"]:
        """Zeroes the masked rows, in value and in gradient."""
        return values if self.mask is None else jnp.where(self.mask[:, None], values, 0)

    def with_inputs(self, us: Float[Array, "time size"]) -> "Rows":
        return Rows(us, self.dt, self.mask, self.reset)

    def padded(self, length: int) -> "Rows":
        """With masked rows after them, up to `length`."""

        def pad(array: Array) -> Array:
            widths = [(0, length - len(self))] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, widths) if array.ndim else array

        mask = jnp.ones(len(self), bool) if self.mask is None else self.mask
        return Rows(*jax.tree.map(pad, (self.us, self.dt, mask, self.reset)))

    def map(self, function: Callable[[Array], Array]) -> "Rows":
        """The rows with a function applied to the input at each instant."""
        us, signal = jax.vmap(function)(self.blank(self.us)), self.signal
        if signal is not None:
            evaluate = signal.evaluate
            signal = Signal(lambda t: function(evaluate(t)), signal.starts, signal.spans)
        return Rows(us, self.dt, self.mask, self.reset, signal)

    def following(self) -> Int[Array, " time"]:
        """The next row that exists, or the row itself if a reset or the end comes first."""
        length = len(self)
        own = jnp.arange(length)
        existing = own if self.mask is None else jnp.where(self.mask, own, length)
        following = jnp.append(lax.cummin(existing, reverse=True)[1:], length)
        following = jnp.where(following < length, following, own)
        if self.reset is None:
            return following
        segment = jnp.cumsum(self.reset)
        return jnp.where(segment[following] == segment, following, own)


def shift_down(xs: States, first: Float[Array, "*layout"]) -> States:
    """The state before every row, from the state after it."""
    return jnp.concatenate([first[None], xs[:-1]]) if len(xs) > 1 else first[None]


def quarantine(
    values: Float[Array, "*rows size"],
) -> tuple[Float[Array, "*rows size"], Bool[Array, "*rows"]]:
    """The values with 0 for NaN and infinity, and which rows had any.

    In a triangular product, 0 × NaN would reach earlier rows. So the caller multiplies
    the clean values, and then spoils the rows that the bad ones do reach.
    """
    finite = jnp.isfinite(values)
    return jnp.where(finite, values, 0), ~jnp.all(finite, axis=-1)
