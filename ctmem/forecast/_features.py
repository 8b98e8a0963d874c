"""What the readout and the model of the spread see of a reading, at some lead."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ._memory import Memory, Reading

Column = Float[np.ndarray, " _"]
Matrix = Float[np.ndarray, "_ _"]
KNOTS = 5


class Channels(NamedTuple):
    """What the training data say of each target, over all series."""

    centre: Float[np.ndarray, " targets"]
    scale: Float[np.ndarray, " targets"]  # of a change over the horizon
    size: Float[np.ndarray, " targets"]  # the mean magnitude
    is_alike: Any  # whether its series are of one magnitude, so that one informs another


class Features(NamedTuple):
    """All but `last`, `unit` and `spread` are in multiples of `unit`."""

    last: Column  # the last value, or the channel's centre if there is none
    unit: Column
    filtered: Column  # the filter's forecast without its slope, less `last`
    drift: Column  # what the slope adds
    anomaly: Column  # how far `last` is from what is usual
    linear: Matrix  # for the correction to that
    spread: Matrix  # for the logarithm of the error's size
    typical: Column  # a first guess of that size


def hats(leads: Column, horizon: float) -> Matrix:
    """Weights on knots that are even in log(1 + lead), and held beyond the horizon."""
    position = (KNOTS - 1) * np.minimum(np.log1p(leads) / math.log1p(horizon), 1)
    return np.maximum(1 - np.abs(position[:, None] - np.arange(KNOTS)), 0)


def features(
    memory: Memory,
    channels: Channels,
    horizon: float,
    reading: Reading,
    targets: Int[np.ndarray, " rows"],
    times: Column,
) -> Features:
    centre, scale, size, is_alike = (part[targets] for part in channels)
    leads, count, seen = times - reading.time, reading.count, reading.count > 0
    last, offset = (
        np.where(seen, reading.last, centre),
        np.where(seen, reading.first, centre),
    )
    weights, totals, surprises = np.moveaxis(reading.sums, 2, 0)
    averages = offset[:, None] + totals / np.maximum(weights, 1)
    # Series of different magnitudes are each measured by their own.
    own = np.maximum(np.abs(averages[:, 2]), np.abs(last)) + surprises[:, -1] / np.maximum(
        count, 1
    )
    unit = scale * np.where(is_alike, 1, np.maximum(own / size, 1e-6))

    level, slope = memory.trend(reading.means)
    level = level + offset
    ahead, now = memory.by_group(reading.means, leads), memory.by_group(reading.means, 0.0)
    is_plain = memory.periods == 0
    seasons, fading = ahead[:, ~is_plain], ahead[:, is_plain].sum(axis=1)
    forecast = level + slope * leads + ahead.sum(axis=1)
    # The first value is no surprise, and a short record leans on the channel's scale.
    overall = (surprises[:, -1] + unit) / np.maximum(count, 1)
    recent = (surprises[:, :-1] + 0.5 * overall[:, None]) / (weights[:, :-1] + 0.5)
    limit = 2 * recent[:, -1]
    anomaly = last - averages[:, 2] - now[:, ~is_plain].sum(axis=1)
    linear = [
        now,
        fading,
        seasons,
        slope * np.minimum(leads, 2 * horizon),
        averages - level[:, None],
        last - forecast,
        reading.innovation,
        # Large surprises may fade faster than small ones, and rises faster than falls.
        np.clip(reading.innovation, -limit, limit),
        np.clip(anomaly, -limit, limit),
        np.abs(anomaly),
        is_alike * (centre - level) / np.maximum(count, 1),
        ~seen * unit,
    ]
    spread = [
        hats(leads, horizon),
        np.log(recent / overall[:, None]),
        np.log(overall / unit),
    ]
    spread += [1 / np.maximum(count, 1), np.log1p(np.maximum(leads / horizon - 1, 0))]
    spread += [
        np.arcsinh(x / overall)
        for x in (np.abs(reading.innovation), np.abs(anomaly), anomaly)
    ]
    spread += [
        np.tanh(
            np.log(
                np.maximum(np.abs(forecast), 1e-3 * overall)
                / (np.abs(averages[:, 2]) + overall)
            )
        )
    ]
    if seasons.size:
        swing = np.sqrt(
            np.sum(
                np.abs(memory.rotations(reading.means)[:, memory.frequencies > 0]) ** 2,
                axis=1,
            )
        )
        shape = np.tanh(seasons.sum(axis=1) / (swing + 1e-3 * overall))
        # A departure from the profile may be larger near its peaks than in its troughs.
        linear += [
            shape * anomaly,
            shape * (averages[:, 1] - averages[:, 2]),
            shape * swing,
            np.abs(shape) * swing,
        ]
        spread += [shape, shape**2]
        for period in np.unique(memory.periods[~is_plain]):
            phases = 2 * math.pi * np.outer(times / period % 1, [1, 2])
            spread += [np.cos(phases), np.sin(phases)]
    return Features(
        last,
        unit,
        (forecast - slope * leads - last) / unit,
        slope * leads / unit,
        np.abs(anomaly) / unit,
        np.column_stack(linear) / unit[:, None],
        np.column_stack(spread),
        overall / unit,
    )
