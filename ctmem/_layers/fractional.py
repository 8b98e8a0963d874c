import math
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, Real

from .._arguments import DEFAULT_TIMESCALES, Timescales, as_dtype, as_size, check_option
from .._engine.chunks import Outputs
from .._engine.history import Channels, HistoryState, scan_history
from .._engine.ode import Method
from .._engine.products import feed_through, project
from .._engine.rows import Rows
from .._engine.state import LinearState
from .._generators.bank import ModeBank, fractional_coefficient
from .._numerics.dtypes import working_dtype
from .base import AbstractMemory, Flags, Inputs, Key, Steps, or_initial
from .linear import Feedthrough, make_feedthrough, random_weight


class FractionalMemory(AbstractMemory):
    r"""Power-law memory of each channel, for effects that fade with no one timescale.

    $$r(t) = \int_0^\infty k(s)\,\big(x(t) - x(t - s)\big)\,ds, \qquad
    y = C\,(x - r/a) + Dx,$$

    where $k(s) \approx s^{p-1}$ is the kernel of a [`ctmem.ModeBank`][] and $a$ its
    integral. $x - r/a$ is the kernel's average of the past. By default the first row
    after a start or a reset is taken to have been the input for ever.

    !!! example

        ```python
        layer = ctmem.FractionalMemory(3, 2, 16, order=0.3, key=jr.key(0))
        ys = layer(jnp.ones((100, 3)), 0.5)
        ```
    """

    generator: ModeBank
    readout: Float[Array, "out_size in_size"]
    feedthrough: Float[Array, "out_size in_size"] | Float[Array, " in_size"] | None
    phasor: Float[Array, "2 in_size"] | None
    in_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)
    zero_past: bool = eqx.field(static=True)

    def __init__(
        self,
        in_size: int,
        out_size: int,
        state_size: int,
        *,
        order: float = 0.5,
        timescales: Timescales = DEFAULT_TIMESCALES,
        envelope: float | int | None = None,
        learn_order: bool = False,
        learn_rates: bool = True,
        learn_weights: bool = True,
        quadrature: bool = False,
        past: Literal["constant", "zero"] = "constant",
        feedthrough: Feedthrough = "auto",
        dtype: DTypeLike | None = None,
        key: PRNGKeyArray,
    ):
        """**Arguments:**

        - `in_size`, `out_size`: the numbers of channels.
        - `state_size`: the number of modes for each channel, usually 8 to 32.
        - `order`, `timescales`, `envelope`, `learn_order`, `learn_rates`, `learn_weights`:
            as for [`ctmem.ModeBank`][].
        - `quadrature`: whether the memory is read through its
            [`phase_channels`][ctmem.FractionalMemory.phase_channels], by a trained
            `phasor` for each input that starts at the real and imaginary parts of $C_p$.
        - `past`: the input before a start or a reset. `"constant"` suits a signal that
            starts at rest. Else use `"zero"`, or the first row outweighs all that follow.
        - `feedthrough`: as for [`ctmem.LinearMemory`][].
        - `dtype`: of the parameters.
        - `key`: for the initial weights.
        """
        check_option("quadrature", quadrature, (False, True))
        check_option("past", past, ("constant", "zero"))
        self.zero_past = past == "zero"
        self.in_size = as_size("in_size", in_size)
        self.out_size = as_size("out_size", out_size)
        dtype = as_dtype(dtype)
        self.generator = ModeBank(
            state_size,
            order=order,
            timescales=timescales,
            envelope=envelope,
            learn_order=learn_order,
            learn_rates=learn_rates,
            learn_weights=learn_weights,
            dtype=dtype,
        )
        readout_key, direct_key = jr.split(key)
        self.readout = random_weight(readout_key, (out_size, in_size), dtype)
        self.feedthrough = make_feedthrough(
            feedthrough, in_size, out_size, dtype, direct_key
        )
        self.phasor = None
        if quadrature:
            start = fractional_coefficient(order)
            self.phasor = jnp.tile(jnp.array([[start.real], [start.imag]], dtype), in_size)

    def init_state(self) -> HistoryState:
        modes = jnp.zeros((self.generator.state_size, self.in_size), working_dtype(self))
        return HistoryState(LinearState(modes), modes[0], jnp.array(self.zero_past))

    def kernel(self, lags: Real[ArrayLike, "*lags"]) -> Float[Array, "*lags"]:
        """$k(s)$ at lags in the unit of `dt`."""
        return self.generator.kernel(lags)

    def relative_history(
        self,
        us: Inputs,
        dt: Steps = 1.0,
        state: PyTree = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        method: Method | None = None,
        check: bool = True,
    ) -> Float[Array, "time in_size"]:
        """$r$ at each row, with arguments as for [`scan`][ctmem.AbstractMemory.scan]."""
        history = _RelativeHistory(self)
        return history(us, dt, state, mask, reset, method=method, check=check)

    def phase_channels(
        self,
        us: Inputs,
        dt: Steps = 1.0,
        state: PyTree = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        method: Method | None = None,
        check: bool = True,
    ) -> tuple[Float[Array, "time in_size"], Float[Array, "time in_size"]]:
        r"""The in-phase and quadrature channels, $I = x$ and $Q$, for which

        $$\operatorname{Re}C_p\,I + \operatorname{Im}C_p\,Q = \omega_0^p\,(ax - r).$$

        $\omega_0$ is one over the geometric mean of `timescales`. At that frequency $Q$ is
        the input delayed by a quarter turn. Arguments are as for `relative_history`.
        """
        relative = self.relative_history(
            us, dt, state, mask, reset, method=method, check=check
        )
        inputs = jnp.asarray(us)
        if mask is not None:
            inputs = jnp.where(jnp.asarray(mask)[:, None], inputs, 0)
        past = inputs - relative / self.generator.total()
        return inputs, self._quadrature(inputs, past)

    def _centre_gain(self) -> Float[Array, ""]:
        """a ω₀ᵖ, which has no unit."""
        bank = self.generator
        return bank.total() * (bank.time_unit * math.sqrt(bank.span)) ** -bank.order()

    def _quadrature(self, us: Channels, past: Channels) -> Channels:
        coefficient = fractional_coefficient(self.generator.order())
        return (self._centre_gain() * past - coefficient.real * us) / coefficient.imag

    def _run(
        self, rows: Rows, state: Any, method: Method, key: Key, emit: bool
    ) -> tuple[Outputs, Any]:
        state = or_initial(self, state)
        read = self._read if emit else None
        return scan_history(self.generator, read, rows, state, method, self.zero_past)

    def _read(self, us: Channels, relative: Channels) -> Array:
        past = us - relative
        if self.phasor is not None:
            real, imaginary = self.phasor[:, None] / self._centre_gain()
            past = (real * us + imaginary * self._quadrature(us, past)).astype(us.dtype)
        return project(past, self.readout.T) + feed_through(
            self.feedthrough, us, self.out_size
        )


class _RelativeHistory(AbstractMemory):
    """A fractional memory with r as its output."""

    layer: FractionalMemory

    def __init__(self, layer: FractionalMemory):
        self.layer = layer

    @property
    def in_size(self) -> int:
        return self.layer.in_size

    @property
    def out_size(self) -> int:
        return self.layer.in_size

    def init_state(self) -> HistoryState:
        return self.layer.init_state()

    def _run(
        self, rows: Rows, state: Any, method: Method, key: Key, emit: bool
    ) -> tuple[Outputs, Any]:
        bank = self.layer.generator
        total = bank.total().astype(rows.us.dtype)
        state = or_initial(self, state)
        return scan_history(
            bank,
            lambda _, relative: total * relative,
            rows,
            state,
            method,
            self.layer.zero_past,
        )
