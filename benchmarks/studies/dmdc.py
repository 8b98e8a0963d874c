"""A start from the DMDc fit against a random start, and the ways to keep it stable."""

import functools
import pathlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float

import ctmem

from ..data import Log
from ..runner import sizes
from ..runner.records import Record
from ..runner.study import Cell, Preset, by_preset
from ..runner.tables import SIZES, by_table, figure, learning_curve, number, plot, tables
from ..runner.trial import Figures, Trial, course
from ..tasks import logs

_RANDOM = "Random start"
_VARIANTS = {
    _RANDOM: (False, "projection"),
    "DMDc, unconstrained": (True, None),
    "DMDc, projection": (True, "projection"),
    "DMDc, penalty": (True, "penalty"),
}


def _standardised(splits: logs.Splits) -> logs.Splits:
    """In z-scores of the training rows, which only the random start has need of."""
    training, validation, test = splits
    pooled = [np.concatenate([log[k] for log in training]) for k in (0, 1)]

    def scale(log: Log) -> Log:
        ys, us = (
            (a - np.nanmean(b, 0)) / np.nanstd(b, 0)
            for a, b in zip(log, pooled, strict=False)
        )
        return Log(ys, us, log.dt)

    return list(map(scale, training)), scale(validation), scale(test)


@eqx.filter_jit
def _free_runs(
    layer: ctmem.DMDcMemory,
    ys: Float[Array, "runs time out_size"],
    us: Float[Array, "runs time in_size"],
    context: int,
) -> Float[Array, "runs scored"]:
    """The squared error on each row after the `context`."""

    def run(ys: Array, us: Array) -> Array:
        state = layer.warm_up(ys[:context], us[:context], check=False)
        return jnp.mean((layer(us[context:], 1.0, state) - ys[context:]) ** 2, axis=1)

    return jax.vmap(run)(ys, us)


def _trial(
    folder: pathlib.Path,
    *,
    plant: Callable[[pathlib.Path], logs.Splits],
    fitted: bool,
    stability: Any,
    states: int,
    window: int,
    context: int,
    updates: int,
) -> Trial:
    training, validation, test = _standardised(plant(folder))
    ys, us = [log.ys for log in training], [log.us for log in training]
    length = context + 50 * window
    starts = np.linspace(0, len(test.ys) - length, 16).astype(int)
    rows = starts[:, None] + np.arange(length)

    @functools.cache
    def start(seed: int) -> ctmem.DMDcMemory:
        options = {"state_size": states, "stability": stability, "key": jr.key(seed)}
        if not fitted:
            channels = us[0].shape[1], ys[0].shape[1]
            return ctmem.DMDcMemory(*channels, timescales=(1, 10 * window), **options)
        with warnings.catch_warnings(action="ignore"):  # `mismatch` is recorded instead
            return ctmem.DMDcMemory.from_data(ys, us, **options)

    def run(seed: int, rate: float) -> Figures:
        layer, history = ctmem.train(
            start(seed), ys, us, window=window, context=context, batch_size=16,
            validation=tuple(validation), updates=updates, learning_rate=rate,
            check_every=-(-updates // 25), patience=None, key=jr.key(seed),
        )  # fmt: skip
        errors = np.asarray(
            _free_runs(layer, jnp.array(test.ys[rows]), jnp.array(test.us[rows]), context),
            float,
        )
        seen = ~np.isnan(test.ys[rows][:, context:].sum(axis=2))
        figures = {
            f"x{k}_loss": float(errors[:, : k * window][seen[:, : k * window]].mean())
            for k in (1, 10, 50)
        }
        figures |= {"radius": ctmem.spectral_radius(layer), "mismatch": layer.mismatch}
        return course(history) | figures

    inputs = jnp.zeros((window, start(0).in_size))
    flops = sizes.flops(lambda layer, us: layer(us), start(0), inputs) // window
    return Trial({"parameters": sizes.parameters(start(0)), "flops": flops}, run)


def cells(preset: Preset) -> list[Cell]:
    rows, states, updates = by_preset(
        preset, (300, 4, 2), (3000, 12, 500), (30_000, 32, 10_000)
    )
    plants: dict[str, tuple[Callable, int]] = {
        name.capitalize(): (partial(plant, rows=rows), by_preset(preset, 4, 32, 64))
        for name, plant in (
            ("copy", logs.copy),
            ("adding", logs.adding),
            ("Lorenz", logs.lorenz),
        )
    }
    if preset != "smoke":
        plants |= {"ETTh1": (logs.etth1, 48), "Battery": (logs.battery, 64)}
    trial = partial(
        _trial, states=states, context=by_preset(preset, 2, 16, 32), updates=updates
    )
    found = []
    for table, (plant, window) in plants.items():
        rows = {
            row: {"fitted": fitted, "stability": way}
            for row, (fitted, way) in _VARIANTS.items()
        }
        if table in ("ETTh1", "Battery"):
            # Early in a long run the learning rate is still high, and so is the loss.
            short = {"fitted": True, "stability": "projection", "updates": updates // 5}
            rows["DMDc, projection, a fifth of the updates"] = short
        for row, options in rows.items():
            prepare = partial(trial, plant=plant, window=window, **options)
            found.append(Cell(table, row, prepare, (1e-3, 5e-3, 2.5e-2)))
    return found


def report(records: list[Record], picture: Callable[[str], pathlib.Path]) -> list[str]:
    goals = {r.table: r.values("last_loss") for r in records if r.row == _RANDOM}

    def catches_up(record: Record) -> str:
        """For each seed, the first check as good as the random start's mean at its end."""
        if record.row == _RANDOM or not goals.get(record.table):
            return ""
        checks, curves = learning_curve(record)
        reached = np.array(curves, float) <= np.mean(np.array(goals[record.table], float))
        return ", ".join(str(checks[r.argmax()]) if r.any() else "never" for r in reached)

    def variance(record: Record) -> str:
        """At one rate for all, the middle one of the search."""
        run = next(r for r in record.runs if r["rate"] == record.settings["rates"][1])
        return (
            number(run["gradient_variance"], ".2g")
            if run.get("gradient_variance")
            else "diverged"
        )

    columns = SIZES | {
        "Validation loss": figure("validation_loss"),
        "Updates to catch up": catches_up,
        "Variance of the gradient norm": variance,
        "Spectral radius": figure("radius", ".4f"),
        "Test loss": figure("x1_loss", ".2g"),
        "At 10×": figure("x10_loss", ".2g"),
        "At 50×": figure("x50_loss", ".2g"),
    }
    return [
        tables(records, columns),
        plot(
            picture("curves"), by_table(records), learning_curve, "Validation loss",
            xlabel="Updates", ylabel="Validation loss", yscale="log",
        ),
    ]  # fmt: skip
