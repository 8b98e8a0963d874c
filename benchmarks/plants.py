"""Identifies plants with `DMDcMemory`, and prints their free-run errors."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import scipy.linalg

import ctmem

from . import data
from .data import Log


def _errors(layer: ctmem.DMDcMemory, log: Log, context: int = 0) -> np.ndarray:
    """Of a free run, whose state comes from the first `context` rows if there are any."""
    state = layer.warm_up(*log.cut(0, context)) if context else None
    ys, us, dt = log.cut(context, None)
    return np.asarray(layer(us, dt, state)) - ys


def _rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.nanmean(errors**2)))


def _shrinkage(weight: float) -> Any:
    def penalty(layer: ctmem.DMDcMemory) -> Any:
        leaves = jax.tree.leaves((layer.residual, layer.correction))
        return weight * sum(jnp.sum(leaf**2) for leaf in leaves)

    return penalty


def linear(options: argparse.Namespace) -> None:
    """Random plants of two damped oscillators, with 5% noise on 4,000 rows."""
    for even in (True, False):
        errors = []
        for seed in range(options.seed, options.seed + 10):
            rng = np.random.default_rng(seed)
            decays, turns = (
                10 ** rng.uniform(-2, -0.7, 2),
                rng.uniform([0.05, 0.4], [0.3, 1.2]),
            )
            J = scipy.linalg.block_diag(
                *([[-a, w], [-w, -a]] for a, w in zip(decays, turns, strict=True))
            )
            augmented = np.pad(np.hstack([J, rng.normal(size=(4, 1))]), ((0, 1), (0, 0)))
            us, dt = (
                rng.normal(size=(5000, 1)),
                np.ones(5000) if even else rng.exponential(size=5000),
            )
            x, ys, readout = np.zeros(4), np.empty((5000, 1)), rng.normal(size=4)
            for row, step in enumerate(scipy.linalg.expm(dt[:, None, None] * augmented)):
                x = step[:4] @ np.append(x, us[row])
                ys[row] = readout @ x
            seen = Log(ys + 0.05 * ys.std() * rng.normal(size=ys.shape), us, dt).cut(
                0, 4000
            )
            layer = ctmem.DMDcMemory.from_data(*seen, key=jr.key(0))
            predicted = layer(us[4000:], dt[4000:], layer.warm_up(*seen))
            errors.append(_rms(np.asarray(predicted) - ys[4000:]) / ys.std())
        label = "Even steps" if even else "Uneven steps"
        print(f"{label}: median {np.median(errors):.2%}, worst {max(errors):.2%}")


def battery(options: argparse.Namespace) -> None:
    """Voltage from current. Every cycle starts from a full cell, as the layer does."""
    cycles = [f"Cycle_{k}" for k in (1, 2, 3, 4)] + ["US06", "HWFTa"] * options.test
    raw = {name: data.battery(options.data_dir, name) for name in cycles}
    binned = {name: data.in_seconds(log) for name, log in raw.items()}

    def split(logs: dict[str, Log]) -> tuple[list[Any], Log]:
        """Cycle 4 drains the cell further than any of the others. Only the part before
        that says anything about a model of them, so only that chooses the model.
        """
        charges = [-np.cumsum(log.us[:, 0] * log.dt) for log in logs.values()]
        *training, checked = list(logs.values())[:4]
        end = np.argmax(charges[3] > max(charge.max() for charge in charges[:3]))
        return [list(parts) for parts in zip(*training, strict=True)], checked.cut(
            0, int(end)
        )

    def report(label: str, layer: ctmem.DMDcMemory, logs: dict[str, Log]) -> None:
        scored = {"validation": split(logs)[1]} | dict(list(logs.items())[3:])
        errors = (
            f"{name} {1e3 * _rms(_errors(layer, log)):.1f}" for name, log in scored.items()
        )
        print(f"{label}, mV:", ", ".join(errors), flush=True)

    def trained(layer: Any, logs: dict[str, Log], updates: int, rate: float) -> Any:
        training, checked = split(logs)
        return ctmem.train(
            layer, *training, window=None, context=0, validation=tuple(checked),
            penalty=_shrinkage(1e-6), updates=options.updates or updates,
            learning_rate=rate, patience=None, key=jr.key(options.seed),
        )[0]  # fmt: skip

    layer = ctmem.DMDcMemory.from_data(
        *split(binned)[0], state_size=5, width=0, readout_width=32, key=jr.key(options.seed)
    )
    report("Means over 1 s, untrained", layer, binned)
    layer = trained(layer, binned, 10_000, 2e-2)
    report("Means over 1 s", layer, binned)
    report("Raw stamps, the same model", layer, raw)
    report("Raw stamps, trained further on them", trained(layer, raw, 200, 1e-3), raw)


def silverbox(options: argparse.Namespace) -> None:
    """A Duffing oscillator. The last ninth of the training rows validates."""
    log = data.silverbox(options.data_dir)
    training, checked = log.cut(40650, 98650), log.cut(98650, 105712)
    logs = {"validation": checked}
    if options.test:
        logs["multisine"] = log.cut(105712, 127400)
        logs["arrow"], logs["arrow within range"] = log.cut(100, 40575), log.cut(100, 32100)

    def report(label: str, layer: ctmem.DMDcMemory) -> None:
        errors = (
            f"{name} {1e3 * _rms(_errors(layer, log, 50)):.2f}"
            for name, log in logs.items()
        )
        print(f"{label}, mV:", ", ".join(errors), flush=True)

    key = jr.key(options.seed)
    layer = ctmem.DMDcMemory.from_data(
        *training, state_size=4, width=32, readout_width=0, refine=True, key=key
    )
    report("Untrained", layer)
    layer, _ = ctmem.train(
        layer, *training, window=256, context=10, batch_size=8, validation=tuple(checked),
        updates=options.updates or 20_000, learning_rate=1e-2, patience=None, key=key,
    )  # fmt: skip
    report("Trained", layer)


def tanks(options: argparse.Namespace) -> None:
    """Two overflowing tanks, from 1,024 rows: the mean of several small models.

    Without the test record, a third of the outputs are hidden from training in turn.
    """
    (log, test), context = data.tanks(options.data_dir), 5

    def trained(hidden: np.ndarray, seed: int) -> ctmem.DMDcMemory:
        key = jr.key(options.seed + seed)
        seen = log._replace(ys=np.where(hidden[:, None], np.nan, log.ys))
        layer = ctmem.DMDcMemory.from_data(
            *seen, state_size=2, width=4, readout_width=2, refine=True, key=key
        )
        return ctmem.train(
            layer, *seen, window=None, context=context, validation=None,
            penalty=_shrinkage(3e-6), updates=options.updates or 8000, learning_rate=3e-2,
            key=key,
        )[0]  # fmt: skip

    rows = np.arange(len(log.ys))
    folds = np.where(rows < context, -1, rows // 86 % 3)

    def errors(seed: int) -> np.ndarray:
        if options.test:
            return _errors(trained(rows < 0, seed), test, context)
        runs = [_errors(trained(folds == k, seed), log, context) for k in range(3)]
        return np.choose(folds[context:, None], runs)

    members = np.array([errors(seed) for seed in range(10 if options.test else 3)])
    print(
        "Test" if options.test else "Hidden rows",
        f"V: mean of the models {_rms(members.mean(axis=0)):.3f}",
        sep=", ",
    )
    print("Each model:", *(f"{error:.3f}" for error in sorted(map(_rms, members))))


def textbook_fits(ys: np.ndarray, us: np.ndarray) -> dict[str, Callable[[], Any]]:
    """The eigenvalues of the one fit that PyDMD makes, by each library."""
    import pydmd

    snapshots, controls = np.ascontiguousarray(ys.T), np.ascontiguousarray(us[1:].T)
    plain: Any = {
        "ridge": 0,
        "delay_inputs": False,
        "reduce": "before",
        "standardise": False,
    }
    return {
        "ctmem": lambda: (
            ctmem.dmdc(ys, us, delays=1, rank=ys.shape[1], **plain).eigenvalues
        ),
        "PyDMD": lambda: pydmd.DMDc(svd_rank=-1).fit(snapshots, controls).eigs,
    }


def fit_speed(options: argparse.Namespace) -> None:
    """`ctmem.dmdc` beside PyDMD, on 100,000 rows of 64 states and 4 inputs."""
    rng = np.random.default_rng(options.seed)
    A, us = 0.95 * np.linalg.qr(rng.normal(size=(64, 64)))[0], rng.normal(size=(100_000, 4))
    ys = us @ rng.normal(size=(4, 64))
    for row in range(1, len(ys)):
        ys[row] += A @ ys[row - 1]
    same = textbook_fits(ys, us)
    fits = {
        "PyDMD": same["PyDMD"],
        "ctmem, the same fit": same["ctmem"],
        "ctmem, choosing everything": lambda: ctmem.dmdc(ys, us).eigenvalues,
    }
    times: dict[str, list[float]] = {name: [] for name in fits}
    found = {}
    for name in [*fits] * 5:
        start = time.perf_counter()
        found[name] = fits[name]()
        times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        miss = (
            np.abs(np.subtract.outer(found[name], np.linalg.eigvals(A))).min(axis=0).max()
        )
        print(f"{name}: {statistics.median(seconds):.2f} s, eigenvalues within {miss:.0e}")


_PLANTS = {
    f.__name__.replace("_", "-"): f for f in (linear, battery, silverbox, tanks, fit_speed)
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=_PLANTS)
    data.add_arguments(parser)
    parser.add_argument("--updates", type=int, help="in place of the plant's own number")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    _PLANTS[options.name](options)
    seconds = time.perf_counter() - start
    print(f"{seconds:.0f} s on {os.cpu_count()} cores, jax {jax.__version__}")
