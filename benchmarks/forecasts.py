"""Scores the forecaster, with its default settings, on public data."""

import argparse
import pathlib
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy.signal

from ctmem.forecast import Forecaster, read_table

from . import data, gru_d

# MAE and pinball loss of Chronos-2 on the same origins, from series resampled on a grid.
_CHRONOS = {
    "co2": (0.0481, 0.0153),
    "travel time": (0.8193, 0.2916),
    "air quality": (0.4205, 0.1317),
    "load, thinned": (0.4066, 0.1273),
    "ETTh1, thinned": (0.4026, 0.1272),
}
_LEVELS = np.array([0.1, 0.5, 0.9])


def _uneven_series(folder: pathlib.Path) -> dict[str, tuple[pd.DataFrame, str]]:
    def read(pattern: str, **options: Any) -> pd.DataFrame:
        table = read_table(data.find(folder, f"user_files/{pattern}"), **options)
        times = table.pop(table.attrs["time"]).rename("time").dt.as_unit("ns")
        return pd.DataFrame(table.groupby(times).mean())

    load, transformer = read("EKPC_hourly.csv*"), data.etth1(folder).set_index("time")
    tables = [
        (read("co2_weekly_mlo.csv", targets="average", na=[-999.99]), "728D"),
        (read("TravelTime_387.csv"), "6h"),
        (read("AirQualityUCI.csv*", targets=["CO(GT)", "NO2(GT)", "T"], na=[-200]), "24h"),
        (load[np.random.default_rng(0).random(len(load)) >= 0.6], "48h"),
        (transformer.mask(np.random.default_rng(0).random(transformer.shape) < 0.5), "96h"),
    ]
    return {
        name: (t.dropna(how="all"), h)
        for name, (t, h) in zip(_CHRONOS, tables, strict=True)
    }


def _rolled(table: pd.DataFrame, horizon: str, count: int) -> dict[str, float]:
    """Fits on the first 70% of the time. Errors are in the training rows' deviations."""
    times, reach = table.index, pd.Timedelta(horizon)
    done = (times[0] + 0.7 * (times[-1] - times[0])).floor("s")
    start, deviations = time.perf_counter(), table[times <= done].std().to_numpy()
    model = Forecaster(horizon).fit(table[times <= done])
    fit_seconds, errors, lags = time.perf_counter() - start, [], []
    for origin in pd.date_range(done, times[-1] - reach, periods=count).floor("s"):
        new, future = (
            table[(times > a) & (times <= b)]
            for a, b in ((done, origin), (origin, origin + reach))
        )
        if len(future):
            start, done = time.perf_counter(), origin
            forecast = model.update(new).predict(at=future.index)
            lags.append(time.perf_counter() - start)
            quantiles = (
                forecast[["q0.1", "q0.5", "q0.9"]].to_numpy().reshape(*future.shape, 3)
            )
            errors.append((future.to_numpy()[..., None] - quantiles) / deviations[:, None])
    low, middle, high = np.moveaxis(errors := np.concatenate(errors), 2, 0)

    def mean(values: np.ndarray) -> float:
        return float(np.mean(values, axis=0, where=~np.isnan(middle)).mean())

    return {
        "mae": mean(np.abs(middle)),
        "pinball": mean(np.maximum(_LEVELS * errors, (_LEVELS - 1) * errors).mean(axis=2)),
        "coverage": mean((low >= 0) & (high <= 0)),
        "fit": fit_seconds,
        "update": statistics.median(lags),
    }


def cases(options: argparse.Namespace) -> None:
    """Five uneven series: errors over 20 origins, and coverage and latency over 200."""
    print(
        "| Series | MAE | Chronos-2 | Pinball | Chronos-2 | Coverage | Fit, s | "
        "Update and predict, ms |"
    )
    ratios = []
    for name, (table, horizon) in _uneven_series(options.data_dir).items():
        jax.clear_caches()  # so that each fit compiles
        few, many = (_rolled(table, horizon, count) for count in (20, 200))
        mae, pinball = _CHRONOS[name]
        ratios.append((few["mae"] / mae, few["pinball"] / pinball))
        errors = (f"{e:.3f}" for e in (few["mae"], mae, few["pinball"], pinball))
        rest = f"{many['coverage']:.0%}", f"{few['fit']:.1f}", f"{1e3 * many['update']:.0f}"
        print("|", " | ".join([name, *errors, *rest]), "|", flush=True)
    mae, pinball = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"Geometric mean against Chronos-2: MAE {mae:.3f}, pinball {pinball:.3f}")


def etth1(options: argparse.Namespace) -> None:
    """The usual split and z-scores, and every window of the test or validation rows."""
    table = data.etth1(options.data_dir).set_index("time")[:14400]
    table = (table - table[:8640].mean()) / table[:8640].std(ddof=0)
    first, end = (11520, 14400) if options.test else (8640, 11520)
    for horizon in (96, 192, 336, 720):
        model, done, errors = Forecaster(f"{horizon}h").fit(table[:first]), first, []
        for origin in range(first, end - horizon + 1, options.stride):
            future = table[origin : origin + horizon]
            forecast = model.update(table[done:origin]).predict(at=future.index)
            errors.append(
                np.mean((forecast["mean"].to_numpy() - future.to_numpy().ravel()) ** 2)
            )
            done = origin
        print(
            f"Horizon {horizon}: MSE {np.mean(errors):.3f} over {len(errors)} windows",
            flush=True,
        )


def physionet(options: argparse.Namespace) -> None:
    """From the first 24 hours of a stay to the rest, beside GRU-D on the same splits."""
    table, scores = data.physionet(options.data_dir), {"ctmem": [], "GRU-D": []}
    names = [name for name in table if name not in ("stay", "time")]
    for split in options.splits:
        stays = np.random.default_rng(split).permutation(table["stay"].unique())
        parts = np.split(stays, [len(stays) * 3 // 5, len(stays) * 4 // 5])
        masks = [table["stay"].isin(part) for part in parts]
        low, high = (getattr(table.loc[~masks[2], names], end)() for end in ("min", "max"))
        scaled = table.assign(**((table[names] - low) / (high - low).replace(0, 1)))
        training, checked, test = (scaled[mask] for mask in masks)
        scored = test if options.test else checked
        past = scored[scored["time"] < 24]
        future = scored[(scored["time"] >= 24) & scored["stay"].isin(past["stay"])]

        start = time.perf_counter()
        model = Forecaster(24).fit(
            scaled[~masks[2]] if options.test else training, series="stay"
        )
        forecast = model.predict(past, at=future)
        found = {
            "ctmem": [
                forecast[k].to_numpy().reshape(len(future), -1) for k in ("mean", "q0.5")
            ]
        }
        print(f"Split {split}: ctmem took {time.perf_counter() - start:.0f} s", end="")
        if options.baseline:
            found["GRU-D"] = [
                gru_d.forecast(training, checked, past, future, names, options.rate)
            ] * 2
        for name, (mean, median) in found.items():
            misses = (mean - future[names]) ** 2, (median - future[names]).abs()
            scores[name].append(
                [1e3 * misses[0].mean().mean(), 1e2 * misses[1].mean().mean()]
            )
            print(
                "; {} MSE {:.2f}e-3, MAE {:.2f}e-2".format(name, *scores[name][-1]), end=""
            )
        print(flush=True)
    for name, values in scores.items():
        if values:
            print(
                "Mean: {} MSE {:.2f}e-3, MAE {:.2f}e-2".format(
                    name, *map(statistics.fmean, zip(*values, strict=True))
                )
            )


def _fit_generated(series: int, rows: int, targets: int, gap: str, horizon: str) -> None:
    """Daily and weekly cycles under wandering noise, at exponential gaps."""
    rng = np.random.default_rng(0)
    days = rng.exponential(pd.Timedelta(gap) / pd.Timedelta("1D"), (series, rows)).cumsum(
        axis=1
    )
    columns: Any = {"id": np.repeat(np.arange(series), rows)}
    columns["time"] = np.datetime64("2020-01-01") + (86400e3 * days.ravel()).astype(
        "m8[ms]"
    )
    for k in range(targets):
        noise = scipy.signal.lfilter([0.3], [1, -0.95], rng.normal(size=days.shape))
        columns[f"y{k}"] = (np.sin(2 * np.pi * days + k) + (days % 7 > 5) + noise).ravel()
    start = time.perf_counter()
    model = Forecaster(horizon).fit(pd.DataFrame(columns), series="id")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{model}\nFit in {time.perf_counter() - start:.0f} s, with a peak of {peak:.1f} GB"
    )


_STUDIES: dict[str, Callable[[argparse.Namespace], None]] = {
    "cases": cases,
    "etth1": etth1,
    "physionet": physionet,
    "million-rows": lambda _: _fit_generated(1, 10**6, 1, "5min", "24h"),
    "many-series": lambda _: _fit_generated(10_000, 50, 3, "12h", "3D"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=_STUDIES)
    data.add_arguments(parser)
    parser.add_argument("--stride", type=int, default=1, help="between ETTh1's windows")
    parser.add_argument(
        "--splits", type=int, nargs="+", default=range(5), help="PhysioNet's seeds"
    )
    parser.add_argument("--rate", type=float, default=3e-3, help="GRU-D's learning rate")
    parser.add_argument("--no-baseline", dest="baseline", action="store_false")
    parser.set_defaults(run=lambda options: _STUDIES[options.name](options))
