"""Logs of plants, each as its training, validation and test records."""

import pathlib

import numpy as np
import scipy.integrate

from .. import data
from ..data import Log

Splits = tuple[list[Log], Log, Log]


def _in_thirds(log: Log) -> Splits:
    third = len(log.ys) // 3
    return [log.cut(0, third)], log.cut(third, 2 * third), log.cut(2 * third, None)


def copy(folder: pathlib.Path, *, rows: int) -> Splits:
    """Episodes of 15 rows: five random signs, five blanks, and the signs as outputs."""
    us = np.random.default_rng(0).choice([-1.0, 1.0], (3 * rows, 1))
    us[np.arange(len(us)) % 15 >= 5] = 0
    return _in_thirds(Log(np.pad(us, ((10, 0), (0, 0)))[:-10], us, 1.0))


def adding(folder: pathlib.Path, *, rows: int) -> Splits:
    """The running sum of the values from [-1, 1] that are marked, one in ten."""
    rng = np.random.default_rng(0)
    us = np.stack([rng.uniform(-1, 1, 3 * rows), rng.random(3 * rows) < 0.1], axis=1)
    parts = np.split(us, 3)
    first, second, third = (Log(np.cumsum(u.prod(1))[:, None], u, 1.0) for u in parts)
    return [first], second, third


def lorenz(folder: pathlib.Path, *, rows: int) -> Splits:
    """Lorenz's chaotic system every 0.02 of its time, with x pushed on 5% of the rows."""
    rng = np.random.default_rng(0)
    us = 100 * rng.normal(size=(3 * rows, 1)) * (rng.random((3 * rows, 1)) < 0.05)

    def field(state: np.ndarray, _: float, push: float) -> list[float]:
        x, y, z = state
        return [10 * (y - x) + push, x * (28 - z) - y, x * y - 8 / 3 * z]

    ys = [np.array([-5.0, -7.0, 20.0])]
    for push in us[:, 0].tolist():
        ys.append(scipy.integrate.odeint(field, ys[-1], [0, 0.02], (push,))[-1])
    return _in_thirds(Log(np.array(ys[1:]), us, 1.0))


def etth1(folder: pathlib.Path) -> Splits:
    """All seven channels on the usual split, with the time of day as the input."""
    ys = data.etth1(folder).drop(columns="time").to_numpy()
    angle = 2 * np.pi * np.arange(len(ys)) / 24
    log = Log(ys, np.stack([np.cos(angle), np.sin(angle)], axis=1), 1.0)
    return [log.cut(0, 8640)], log.cut(8640, 11520), log.cut(11520, 14400)


def battery(folder: pathlib.Path) -> Splits:
    """Voltage from current, in means over a second. The US06 cycle tests."""
    names = "Cycle_1", "Cycle_2", "Cycle_3", "Cycle_4", "US06"
    *training, validation, test = (data.in_seconds(data.battery(folder, n)) for n in names)
    return training, validation, test
