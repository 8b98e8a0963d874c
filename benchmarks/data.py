"""Reads the public data sets from a folder."""

import pathlib
from typing import NamedTuple

import numpy as np
import scipy.io
from jaxtyping import Float


class Log(NamedTuple):
    """One experiment, as the rows that layers take."""

    ys: Float[np.ndarray, "time out_size"]
    us: Float[np.ndarray, "time in_size"]
    dt: float | Float[np.ndarray, " time"]

    def cut(self, start: int, stop: int | None) -> "Log":
        dt = self.dt if isinstance(self.dt, float) else self.dt[start:stop]
        return Log(self.ys[start:stop], self.us[start:stop], dt)


def find(folder: pathlib.Path, pattern: str) -> pathlib.Path:
    for path in sorted(folder.glob(pattern)):
        return path
    raise SystemExit(f"No file matches {folder / pattern}. The docs say where to get it.")


def silverbox(folder: pathlib.Path) -> Log:
    """Volts, and steps in seconds."""
    path = find(folder, "silverbox/SNLS80mV.csv*")
    table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1))
    return Log(table[:, 1:], table[:, :1], 1 / 610.35)


def tanks(folder: pathlib.Path) -> tuple[Log, Log]:
    """The estimation and the test record."""
    path = find(folder, "cascaded_tanks/dataBenchmark.csv")
    table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(4))
    return Log(table[:, 2:3], table[:, 0:1], 4.0), Log(table[:, 3:4], table[:, 1:2], 4.0)


def battery(folder: pathlib.Path, cycle: str) -> Log:
    """Voltage and current on the logger's own stamps."""
    path = find(folder, f"panasonic_18650pf/*25degC_{cycle}_Pan18650PF.mat")
    record = scipy.io.loadmat(path, squeeze_me=True)["meas"]
    time, current, voltage = (
        record[name].item() for name in ("Time", "Current", "Voltage")
    )
    return Log(voltage[:, None], current[:, None], np.diff(time, prepend=time[0]))


def in_seconds(log: Log) -> Log:
    """The means over each second. One with no row has no output, and the next input."""
    seconds = np.floor(np.cumsum(log.dt) + 1e-9).astype(int)
    counts = np.bincount(seconds)
    with np.errstate(invalid="ignore"):
        ys, us = (np.bincount(seconds, values[:, 0]) / counts for values in log[:2])
    following = seconds[np.searchsorted(seconds, np.arange(len(counts)))]
    return Log(ys[:, None], us[following, None], 1.0)
