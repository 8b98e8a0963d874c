from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arguments import check_option
from .._engine.chunks import Outputs
from .._engine.ode import Method, schedule
from .._engine.rows import Rows
from .base import (
    AbstractLayer,
    AbstractMemory,
    Flags,
    Inputs,
    Key,
    Path,
    Steps,
    split_key,
)
from .entry import enter


class Bidirectional(AbstractLayer):
    """One memory run forward in time and another run backward.

    The backward memory reaches each row after the time to the next row that exists, and
    restarts wherever the forward one does. The last row of a sequence has no next one,
    and takes its own `dt`. Outputs depend on later inputs, so there is no state, `scan`
    or `step`.

    !!! example

        ```python
        layer = ctmem.Bidirectional(
            ctmem.SpectralMemory(3, 2, 16, key=jr.key(0)),
            ctmem.SpectralMemory(3, 2, 16, key=jr.key(1)),
        )
        ys = layer(jnp.ones((100, 3)))  # shape (100, 2)
        ```
    """

    forward: AbstractMemory
    backward: AbstractMemory
    merge: str = eqx.field(static=True)

    def __init__(
        self,
        forward: AbstractMemory,
        backward: AbstractMemory,
        *,
        merge: Literal["sum", "concatenate"] = "sum",
    ):
        """**Arguments:**

        - `forward`, `backward`: memories, blocks or stacks of the same `in_size`.
        - `merge`: whether their outputs are added, or set side by side, forward first.
        """
        check_option("merge", merge, ("sum", "concatenate"))
        for name, layer in (("forward", forward), ("backward", backward)):
            if not isinstance(layer, AbstractMemory):
                raise ValueError(f"`{name}` must be a memory, got {type(layer).__name__}.")
        for size in ("in_size", "out_size") if merge == "sum" else ("in_size",):
            if getattr(forward, size) != getattr(backward, size):
                raise ValueError(
                    f"`forward` and `backward` must have the same `{size}`, got "
                    f"{getattr(forward, size)} and {getattr(backward, size)}."
                )
        self.forward, self.backward, self.merge = forward, backward, merge

    @property
    def in_size(self) -> int:
        return self.forward.in_size

    @property
    def out_size(self) -> int:
        return self.forward.out_size + (self.merge != "sum") * self.backward.out_size

    def __call__(
        self,
        us: Inputs | Path,
        dt: Steps = 1.0,
        *,
        mask: Flags = None,
        reset: Flags = None,
        method: Method | None = None,
        check: bool = True,
        key: Key = None,
    ) -> Float[Array, "time out_size"]:
        """Runs a whole sequence, with arguments as for [`ctmem.AbstractMemory.scan`][]."""
        return enter(self, us, dt, None, mask, reset, method, check, key)[0]

    def _run(
        self, rows: Rows, state: Any, method: Method, key: Key, emit: bool
    ) -> tuple[Outputs, None]:
        if rows.signal is not None:
            raise ValueError("A bidirectional layer takes `us` as an array, not as a path.")
        schedule(method).check_whole("a bidirectional one")
        keys = split_key(key, 2)
        ahead, _ = self.forward._run(rows, None, method, keys[0], True)
        back, _ = self.backward._run(_reverse(rows), None, method, keys[1], True)
        assert ahead is not None and back is not None
        if self.merge == "sum":
            return ahead + back[::-1], None
        return jnp.concatenate([ahead, back[::-1]], axis=1), None


def _reverse(rows: Rows) -> Rows:
    """The same samples with time running the other way."""
    # A reset lies between two rows, so in reverse it comes before the earlier one.
    reset = None if rows.reset is None else jnp.append(rows.reset[1:], False)
    dt = None
    if not rows.is_even:
        dt = rows.dt[rows.following()]
        dt = dt if rows.mask is None else jnp.where(rows.mask, dt, 0)
    us, dt, mask, reset = jax.tree.map(lambda a: a[::-1], (rows.us, dt, rows.mask, reset))
    return Rows(us, rows.dt if dt is None else dt, mask, reset)
