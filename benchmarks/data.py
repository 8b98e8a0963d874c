"""Reads the public data sets."""

import argparse
import gzip
import io
import pathlib
import tarfile
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.io
from jaxtyping import Float, UInt8

from .download import find


class Log(NamedTuple):
    """One experiment, as the rows that layers take."""

    ys: Float[np.ndarray, "time out_size"]
    us: Float[np.ndarray, "time in_size"]
    dt: float | Float[np.ndarray, " time"]

    def cut(self, start: int, stop: int | None) -> "Log":
        dt = self.dt[start:stop] if isinstance(self.dt, np.ndarray) else self.dt
        return Log(self.ys[start:stop], self.us[start:stop], dt)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", type=pathlib.Path, default=pathlib.Path("data"))
    parser.add_argument(
        "--no-test",
        dest="test",
        action="store_false",
        help="score validation data, to choose settings",
    )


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


def mnist(
    folder: pathlib.Path, part: str
) -> tuple[UInt8[np.ndarray, "images 784"], UInt8[np.ndarray, " images"]]:
    """The pixels and labels of "train" or "t10k"."""

    def read(name: str, header: int) -> np.ndarray:
        contents = find(folder, f"mnist/{part}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(contents), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8)


def etth1(folder: pathlib.Path) -> pd.DataFrame:
    table = pd.read_csv(find(folder, "ett/ETTh1.csv*"), parse_dates=["date"])
    return table.rename(columns={"date": "time"})


def physionet(folder: pathlib.Path) -> pd.DataFrame:
    """A row for each stay and time, in hours, with repeated measurements averaged."""
    parts = []
    for name in "abc":
        with tarfile.open(find(folder, f"physionet2012/set-{name}.tar*")) as archive:
            for member in archive:
                if member.name.endswith(".txt") and (file := archive.extractfile(member)):
                    stay = pathlib.PurePath(member.name).stem
                    parts += [
                        f"{stay},{line}" for line in file.read().decode().splitlines()[1:]
                    ]
    names = ["stay", "time", "name", "value"]
    rows = pd.read_csv(io.StringIO("\n".join(parts)), names=names, keep_default_na=False)
    rows = rows[~rows["name"].isin(["RecordID", ""])]
    hours = rows["time"].str[:2].astype(int) + rows["time"].str[3:].astype(int) / 60
    return (
        rows.assign(time=hours).pivot_table("value", ["stay", "time"], "name").reset_index()
    )
