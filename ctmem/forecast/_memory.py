"""The Kalman filter that every target of every series runs through.

Its gains depend only on the times, so it takes values in their own units, less the first.
Time is in typical steps.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, Int

from .._filter import Belief, KalmanFilter
from .._generators.block_diagonal import BlockDiagonal
from .._generators.pairs import ModePairs
from ._periods import Period

_Pairs = Float[np.ndarray, " pairs"]
_NOISE = 0.05
_BLOCK = 2048  # rows in one compiled call
Tick = Callable[[int], Any]


class Memory(NamedTuple):
    """Damped rotations, each read by its first state, and then a level with its slope.

    A plain decay is a rotation of frequency 0. The modes of a group are summed in features.
    """

    decays: _Pairs
    frequencies: _Pairs
    variances: _Pairs
    groups: Int[np.ndarray, " pairs"]
    periods: Float[np.ndarray, " groups"]  # of each group, and 0 for a plain decay
    trend_time: float
    windows: Float[np.ndarray, " windows"]  # the lengths of the running means

    @classmethod
    def design(cls, periods: Sequence[Period], horizon: float, span: float) -> "Memory":
        longest = max(4.0, min(32 * horizon, span / 2))
        times = np.geomspace(1, longest, int(np.clip(math.log(longest) + 1.5, 3, 8)))
        groups: Any = [(0.0, [1 / time], [0.0], [0.8 / len(times)]) for time in times]
        for length, harmonics in periods:
            k = np.array(harmonics)
            share = 0.6 * (0.3 if len(k) < k[-1] else 1) / k / np.sum(1 / k)
            for cycles in (4, 64):
                decays = np.full(len(k), 1 / (cycles * length))
                groups.append(
                    (
                        length,
                        decays,
                        2 * math.pi * k / length,
                        share * math.sqrt(cycles / 64),
                    )
                )
        lengths, *rates = zip(*groups, strict=True)
        owners = np.repeat(np.arange(len(groups)), [len(part) for part in rates[0]])
        windows = np.append(
            np.maximum(horizon * np.array([0.25, 1, 8]), [2, 6, 24]), np.inf
        )
        decays, frequencies, variances = map(np.concatenate, rates)
        return cls(
            decays,
            frequencies,
            variances,
            owners,
            np.array(lengths),
            float(longest),
            windows,
        )

    @property
    def size(self) -> int:
        return 2 * len(self.decays) + 2

    @property
    def trend_decay(self) -> float:
        """So slow that the near-defective block is a double integrator."""
        return 1e-4 / self.trend_time

    def prior(self) -> Float[np.ndarray, " states"]:
        """The variances before the first value, which alone sets the level."""
        slope = (self.trend_time * self.trend_decay) ** -2
        return np.concatenate([self.variances, [1e4], self.variances, [slope]])

    def rotations(
        self, means: Float[np.ndarray, "rows states"]
    ) -> Complex[np.ndarray, "rows pairs"]:
        pairs = len(self.decays)
        return means[:, :pairs] + 1j * means[:, pairs + 1 : -1]

    def trend(
        self, means: Float[np.ndarray, "rows states"]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The level and the slope."""
        return means[:, len(self.decays)], self.trend_decay * means[:, -1]

    def by_group(
        self, means: Float[np.ndarray, "rows states"], leads: Any
    ) -> Float[np.ndarray, "rows groups"]:
        """Each group's share of the forecast."""
        distinct, which = np.unique(leads, return_inverse=True)
        turns = np.exp(np.outer(distinct, 1j * self.frequencies - self.decays))[
            which.ravel()
        ]
        return (
            np.real(self.rotations(means) * turns) @ np.eye(len(self.periods))[self.groups]
        )


class Reading(NamedTuple):
    """All that a forecast uses, for some sequences or some moments of them."""

    means: Float[np.ndarray, "rows states"]
    sums: Float[
        np.ndarray, "rows windows 3"
    ]  # fading sums of 1, the value and |innovation|
    innovation: Float[np.ndarray, " rows"]
    time: Float[np.ndarray, " rows"]  # of the last value, or else of the series' start
    last: Float[np.ndarray, " rows"]
    first: Float[np.ndarray, " rows"]

    @classmethod
    def empty(cls, memory: Memory, count: int) -> "Reading":
        shapes = (memory.size,), (len(memory.windows), 3), (), (), (), ()
        return cls(*(np.zeros((count, *shape)) for shape in shapes))

    @property
    def count(self) -> Float[np.ndarray, " rows"]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.sums[:, -1, 0]

    def take(self, rows: Any) -> "Reading":
        return Reading(*(array[rows] for array in self))

    def put(self, rows: Any, other: "Reading") -> None:
        for array, values in zip(self, other, strict=True):
            array[rows] = values


def advance(
    memory: Memory,
    readings: Reading,
    covariances: Float[np.ndarray, "sequences states states"],
    owners: Int[np.ndarray, " values"],
    times: Float[np.ndarray, " values"],
    values: Float[np.ndarray, " values"],
    wanted: Int[np.ndarray, " wanted"],
    tick: Tick | None = None,
) -> Reading:
    """Feeds values, sorted by owner and time, to their owners' states, in place.

    Returns the reading after each of the `wanted` values, which are sorted.
    """
    (firsts,) = np.nonzero(np.diff(owners, prepend=-1))
    new = firsts[readings.count[owners[firsts]] == 0]
    readings.first[owners[new]], readings.time[owners[new]] = values[new], times[new]
    covariances[owners[new]] = np.diag(memory.prior())
    dt = np.diff(times, prepend=0)
    dt[firsts] = times[firsts] - readings.time[owners[firsts]]
    centred, kept = values - readings.first[owners], Reading.empty(memory, len(wanted))
    slots, start = int(np.clip(2**16 // memory.size**2, 1, 512)), 0

    while start < len(values):
        later = firsts[np.searchsorted(firsts, start, side="right") :][:slots]
        stop = min(start + _BLOCK, len(values), *later[slots - 1 :])
        edges = np.r_[start, later[later < stop], stop]
        active = owners[edges[:-1]]
        states = readings.means, covariances, readings.sums
        # Small steps in turn are a CPU's work, even where there is a GPU.
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            results = _run_block(
                _kalman(
                    *(a.tobytes() for a in memory[:3]),
                    memory.trend_time,
                    memory.trend_decay,
                ),
                memory.windows,
                [_padded(array[active], slots) for array in states],
                np.pad(edges - start, (0, slots - len(active)), "edge"),
                *(_padded(array[start:stop], _BLOCK) for array in (dt, centred)),
            )
        ends, rows = jax.tree.map(np.asarray, results)
        for array, end in zip(states, ends, strict=True):
            array[active] = end[: len(active)]
        readings.innovation[active] = rows[2][edges[1:] - 1 - start]
        readings.time[active], readings.last[active] = (
            times[edges[1:] - 1],
            values[edges[1:] - 1],
        )
        places = slice(*np.searchsorted(wanted, [start, stop]))
        chosen = wanted[places]
        means, sums, innovation = (part[chosen - start] for part in rows)
        kept.put(
            places,
            Reading(
                means,
                sums,
                innovation,
                times[chosen],
                values[chosen],
                readings.first[owners[chosen]],
            ),
        )
        if tick is not None:
            tick(int(stop - start))
        start = stop
    return kept


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((length - len(array), *array.shape[1:]))])


@functools.lru_cache(8)
def _kalman(
    decays: bytes, frequencies: bytes, variances: bytes, time: float, slow: float
) -> KalmanFilter:
    rates, turns, sizes = map(np.frombuffer, (decays, frequencies, variances))
    parts = [_pairs(rates, turns, 0), _pairs(np.array([slow]), np.zeros(1), 1)]
    # The block holds the slope divided by its decay rate.
    diffusion = np.append(
        np.repeat(2 * rates * sizes, 2), [0.1 / time, 30 * time**-3 / slow**2]
    )
    readout = np.tile([[1.0, 0.0]], len(rates) + 1)
    return KalmanFilter(BlockDiagonal(parts), readout, diffusion=diffusion, noise=_NOISE)


def _pairs(decays: np.ndarray, frequencies: np.ndarray, defective: int) -> ModePairs:
    """As `from_rates`, but with one floor for all, so that models share a program."""
    return ModePairs(
        2 * len(decays),
        timescales=(1, 1e30),
        defective_fraction=defective,
        _rates=(decays, frequencies),
    )


@jax.jit
def _run_block(
    kalman: KalmanFilter,
    windows: Array,
    states: Any,
    edges: Array,
    dt: Array,
    values: Array,
) -> Any:
    """The loops' lengths are data, so that one program serves a fit and one new row."""
    step = kalman._stepper(None)

    def row(index: Array, carry: Any) -> Any:
        (mean, covariance, sums), rows = carry
        result = step(Belief(mean, covariance), values[index][None], dt[index])
        innovation = (values[index] - result.predictions[0]) / jnp.sqrt(result.variances[0])
        signals = jnp.array([1, values[index], jnp.abs(innovation)])
        sums = jnp.exp(-dt[index] / windows)[:, None] * sums + signals[None]
        rows = [
            all.at[index].set(one)
            for all, one in zip(rows, (result.means, sums, innovation), strict=True)
        ]
        return (*result.state, sums), rows

    def sequence(slot: Array, carry: Any) -> Any:
        states, rows = carry
        start = tuple(array[slot] for array in states)
        end, rows = lax.fori_loop(edges[slot], edges[slot + 1], row, (start, rows))
        return [all.at[slot].set(one) for all, one in zip(states, end, strict=True)], rows

    rows = [
        jnp.zeros((len(dt), *shape))
        for shape in (states[0].shape[1:], states[2].shape[1:], ())
    ]
    return lax.fori_loop(0, jnp.sum(edges[1:] > edges[:-1]), sequence, (states, rows))
