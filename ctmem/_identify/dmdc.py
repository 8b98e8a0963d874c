import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Complex, Float

from .._arguments import as_positive, as_size, check_option
from .._modes import ModeTable
from .._records import Record, Scaling, as_records, scalings
from .delays import DelayTable, complete_runs, count_pairs, delay_vector, input_changes
from .reduction import Candidate, choose, fit_ranks, simulate

_State = Float[np.ndarray, " rank"]
_DELAYS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_LONGEST_VECTOR = 256


@dataclasses.dataclass(frozen=True, repr=False)
class DMDcFit:
    r"""The result of [`ctmem.dmdc`][]: a linear model in the data's own units.

    $$z_k = Az_{k-1} + Bu_k + b, \qquad y_k = Cz_{k-1} + Du_k + c$$

    **Attributes:**

    - `A`, `B`, `C`, `D`: NumPy arrays of float64, as `scipy.signal.dlsim` takes them.
    - `drift`, `offset`: $b$ and $c$.
    - `projection`, `origin`: $z_k$ is `projection @ (v - origin)`, for the delay vector
        $v = (y_k, u_k, y_{k-1}, u_{k-1}, \dots)$, or without the $u$ if inputs are not
        delayed.
    - `initial_state`: $z$ for the data's first delay vector, which ends at row
        `delays - 1` unless a gap comes sooner.
    - `delays`, `ridge`: as given, or as chosen.
    - `singular_values`: those of the matrix that was truncated, from the largest.

    !!! example

        ```python
        us = np.random.default_rng(0).normal(size=(500, 1))
        ys = np.convolve(us[:, 0], 0.9 ** np.arange(500))[:500, None]
        fit = ctmem.dmdc(ys, us, rank=1)
        assert np.isclose(fit.A[0, 0], 0.9)
        ```
    """

    A: Float[np.ndarray, "rank rank"]
    B: Float[np.ndarray, "rank in_size"]
    C: Float[np.ndarray, "out_size rank"]
    D: Float[np.ndarray, "out_size in_size"]
    drift: _State
    offset: Float[np.ndarray, " out_size"]
    projection: Float[np.ndarray, "rank vector"]
    origin: Float[np.ndarray, " vector"]
    initial_state: _State
    delays: int
    ridge: float
    singular_values: Float[np.ndarray, " _"]

    @property
    def rank(self) -> int:
        """The number of states."""
        return len(self.A)

    @property
    def eigenvalues(self) -> Complex[np.ndarray, " rank"]:
        """Those of $A$, from the largest in modulus."""
        values = np.linalg.eigvals(self.A).astype(complex)
        return values[np.lexsort((-np.imag(values), -np.abs(values)))]

    def modes(self, dt: float | int = 1.0) -> ModeTable:
        """The rate, frequency and half-life of each mode, for rows that are `dt` apart."""
        step, values = as_positive("dt", dt), self.eigenvalues
        with np.errstate(divide="ignore"):
            rates = np.log(np.abs(values)) / step
        return ModeTable._of(rates + 1j * np.angle(values) / step)

    def slow_modes(self, count: int = 3, dt: float | int = 1.0) -> ModeTable:
        """The `count` stable modes whose modulus is nearest 1. A marginal one is stable."""
        modes = self.modes(dt)
        return modes[modes.rate * dt > -1e-9][: as_size("count", count)]

    def warm_up(self, ys: Any, us: Any = None) -> _State:
        """The state after the last row given, from the last `delays` rows."""
        with_inputs = len(self.origin) > self.delays * len(self.C)
        past = as_records(ys, us)[-1]
        _check_width("ys", past.ys, len(self.C))
        if with_inputs:
            _check_width("us", past.us, self.B.shape[1])
        rows = np.hstack([past.ys, past.us] if with_inputs else [past.ys])[-self.delays :]
        if len(rows) < self.delays or np.isnan(rows).any():
            raise ValueError(
                f"The past must end in `delays` = {self.delays} rows with no NaN, got "
                f"{np.sum(~np.isnan(rows).any(axis=1))} such rows."
            )
        return self.projection @ (delay_vector(rows) - self.origin)

    def simulate(self, us: Any, state: Any = None) -> Float[np.ndarray, "time out_size"]:
        """A free run.

        **Arguments:**

        - `us`: the inputs, of shape (time, in_size). For a model with no input, the
            number of rows.
        - `state`: the state before the first row, such as `warm_up` gives. By default
            `initial_state`.
        """
        us = (
            np.empty((int(us), 0))
            if isinstance(us, numbers.Integral)
            else np.asarray(us, float)
        )
        us = us[:, None] if us.ndim == 1 else us
        _check_width("us", us, self.B.shape[1])
        state = np.asarray(self.initial_state if state is None else state, float)
        if state.shape != (self.rank,):
            raise ValueError(f"`state` must have shape ({self.rank},), got {state.shape}.")
        system = np.block(
            [[self.A, self.B, self.drift[:, None]], [self.C, self.D, self.offset[:, None]]]
        )
        return simulate(system, state, us)

    def __repr__(self) -> str:
        settings = f"rank={self.rank}, delays={self.delays}, ridge={self.ridge:.3g}"
        return f"DMDcFit({settings}), with these modes per row:\n{self.modes()}"


def dmdc(
    ys: Any,
    us: Any = None,
    *,
    delays: int | None = None,
    rank: int | None = None,
    ridge: float | int | None = None,
    delay_inputs: bool = True,
    reduce: Literal["after", "before"] = "after",
    standardise: bool = True,
) -> DMDcFit:
    r"""Fits a linear model to evenly sampled logs, by dynamic mode decomposition with
    control on delay vectors. It runs on the host, in float64.

    The state $z_k$ is a projection of the last `delays` rows. With $\Omega = [Z_-; U]$,

    $$[A \; B] = Z_+\Omega^T(\Omega\Omega^T + \alpha I)^{-1},$$

    which is solved by QR and SVD. As in every layer, `us[k]` acts on `ys[k]`. For uneven
    steps, use [`ctmem.DMDcMemory.from_data`][].

    **Arguments:**

    - `ys`, `us`: outputs and inputs, each of shape (time, channels) or a list of such
        trajectories. NaN is a gap. `us` may be None.
    - `delays`, `rank`: the rows in a delay vector, and the number of states. By default
        those of the smallest model whose free runs over the data are about the best.
    - `ridge`: $\alpha$. By default it is chosen by generalised cross-validation.
    - `delay_inputs`: whether a delay vector holds inputs as well as outputs.
    - `reduce`: `"after"` first fits the next output to the whole delay vector, with the
        ridge, and keeps the directions that most affect the future. That withstands
        noise. `"before"` keeps the leading singular vectors of the delay vectors.
    - `standardise`: whether channels are centred and scaled, and the model has offsets.

    The plain recipe is `delay_inputs=False, reduce="before", standardise=False`.

    **Returns:**

    A [`ctmem.DMDcFit`][].

    !!! example

        ```python
        us = np.random.default_rng(0).normal(size=500)
        ys = np.convolve(us, 0.9 ** np.arange(500))[:500]
        assert np.allclose(ctmem.dmdc(ys, us).eigenvalues, [0.9])
        ```
    """
    check_option("delay_inputs", delay_inputs, (True, False))
    check_option("reduce", reduce, ("after", "before"))
    check_option("standardise", standardise, (True, False))
    delays = None if delays is None else as_size("delays", delays)
    rank = None if rank is None else as_size("rank", rank)
    ridge = None if ridge is None else as_positive("ridge", ridge, or_zero=True)
    records = as_records(ys, us)
    scaling = Scaling(*map(np.concatenate, zip(*scalings(records), strict=True)))
    if not standardise:
        scaling = Scaling.identity(len(scaling.scale))

    options = _feasible_delays(records, delays, rank, delay_inputs, reduce == "after")
    table = DelayTable(complete_runs(records), scaling, options[-1], standardise)
    candidates = [
        candidate
        for option in options
        for candidate in fit_ranks(
            table, option, rank, ridge, delay_inputs, reduce == "after"
        )
    ]
    return _in_data_units(choose(table, candidates, delay_inputs), table, delay_inputs)


def _feasible_delays(
    records: Sequence[Record],
    delays: int | None,
    rank: int | None,
    with_inputs: bool,
    after: bool,
) -> list[int]:
    """The numbers of delays to try, rising, or an error that says what is lacking."""
    out_size, in_size = records[0].ys.shape[1], records[0].us.shape[1]
    width = out_size + in_size * with_inputs
    fewest = -(-(rank or 1) // (out_size if after else width))
    if delays is not None and delays < fewest:
        raise ValueError(f"{rank} states need `delays` of at least {fewest}, got {delays}.")

    def unknowns(delays: int) -> int:
        return (rank if rank and not after else delays * width) + in_size + 1

    stretches, least = complete_runs(records), delays or fewest
    if (pairs := count_pairs(stretches, least)) < unknowns(least):
        raise ValueError(
            f"Too little data. With {least} delays of {out_size} outputs and {in_size} "
            f"inputs, a fit needs {unknowns(least) + least} rows in a row with no NaN, or "
            f"{unknowns(least)} runs of {least + 1} such rows, which may overlap. Got "
            f"{pairs} runs."
            + " Is time on the first axis? Wide data need `rank` and `reduce='before'`."
            * (out_size > len(records[0].ys))
        )
    # Longer vectors must leave rows to spare, and not lose most of them to gaps. Nor may
    # they swallow the first rows if those hold an input's changes, as in a step test.
    changes = input_changes(stretches, 2 * _DELAYS[-1])
    longer = [
        option
        for option in (() if delays else _DELAYS)
        if option > least
        and np.all(changes[option * (1 + (option > 8))] >= 0.3 * changes[1])
        and option * width <= max(_LONGEST_VECTOR, 2 * least * width)
        and count_pairs(stretches, option) >= max(3 * unknowns(option), pairs / 3)
    ]
    return [least, *longer]


def _in_data_units(model: Candidate, table: DelayTable, with_inputs: bool) -> DMDcFit:
    rank, out_size = len(model.projection), table.out_size
    offset, scale = table.scaling
    states, inputs, constant = np.split(model.system, [rank, -1], axis=1)
    inputs = inputs / scale[out_size:]
    constant = constant[:, 0] - inputs @ offset[out_size:]
    unit = scale[:out_size, None]
    channels = table.past(0, model.delays, with_inputs) % table.width
    first = table.rows(table.records[0].cut(0, model.delays))
    return DMDcFit(
        A=states[:rank],
        B=inputs[:rank],
        C=unit * states[rank:],
        D=unit * inputs[rank:],
        drift=constant[:rank],
        offset=unit[:, 0] * constant[rank:] + offset[:out_size],
        projection=model.projection / scale[channels],
        origin=offset[channels],
        initial_state=model.projection @ delay_vector(first[:, : channels.max() + 1]),
        delays=model.delays,
        ridge=model.ridge,
        singular_values=model.singular_values,
    )


def _check_width(name: str, rows: np.ndarray, width: int) -> None:
    if rows.ndim != 2 or rows.shape[1] != width:
        raise ValueError(f"`{name}` must have shape (time, {width}), got {rows.shape}.")
