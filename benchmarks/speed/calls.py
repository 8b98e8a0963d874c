"""All else that a user calls, on sizes drawn at random."""

import functools
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import jax.scipy.linalg
import numpy as np
import pandas as pd
from jaxtyping import Array

import ctmem
from ctmem.forecast import Forecaster

from ..plants import textbook_fits
from . import layers, rivals
from .timing import Contest, Program, compile_all

_Contests = Iterator[Contest]


def _size(rng: np.random.Generator, least: int, most: int) -> int:
    return round(np.exp(rng.uniform(np.log(least), np.log(most))))


def _contest(case: str, shape: str, runs: dict[str, Callable]) -> Contest:
    return Contest(case, shape, {name: Program(run) for name, run in runs.items()})


def step(rng: np.random.Generator) -> _Contests:
    """A hundred rows from Python, against a compiled x ← Ax + Gu with A and G at hand."""
    for kind in (ctmem.SpectralMemory, ctmem.CyclicMemory):
        width, states = _size(rng, 1, 512), 2 * _size(rng, 8, 64)
        layer = kind(width, width, states, key=jr.key(0))
        system, (A, K) = layer.state_space(), ctmem.discretize(layer.generator, 0.5)
        assert system.held is not None
        us = list(jr.normal(jr.key(1), (100, width)))
        plain = functools.partial(
            _plain_step, A, K @ system.held, system.readout, system.feedthrough
        )
        rival = functools.partial(_stream, us, jax.jit(plain), jnp.zeros(states))
        for name, advance in (
            ("Stepper", ctmem.Stepper(layer, 0.5)),
            ("step", lambda u, state, layer=layer: layer.step(u, 0.5, state)),
        ):
            ours = functools.partial(_stream, us, advance, layer.init_state())
            runs = {"ctmem": ours, "plain matrices": rival}
            yield _contest(f"{name}, {kind.__name__}", str((1, 100, width, states)), runs)


def _plain_step(A: Array, G: Array, C: Array, D: Any, u: Array, x: Array) -> Any:
    x = A @ x + G @ u
    return C @ x + D * u, x


def _stream(us: list[Array], advance: Callable, state: Any) -> Any:
    for u in us:
        _, state = advance(u, state)
    return state


def dmdc(rng: np.random.Generator) -> _Contests:
    """The textbook fit, which is the one that PyDMD makes."""
    rows, states = _size(rng, 1000, 100_000), _size(rng, 4, 64)
    ys, us = rng.normal(size=(rows, states)), rng.normal(size=(rows, 4))
    yield _contest("dmdc", f"{rows:,} rows, {states} states", textbook_fits(ys, us))


def kalman(rng: np.random.Generator) -> _Contests:
    rows, pairs = _size(rng, 100, 10_000), _size(rng, 1, 16)
    generator, readout = ctmem.ModePairs(2 * pairs), rng.normal(size=(1, 2 * pairs))
    ours = ctmem.KalmanFilter(generator, readout, diffusion=1, noise=1)
    ys, dt = rng.normal(size=(rows, 1)), rng.exponential(size=rows)

    def rival() -> Array:
        with jax.enable_x64(True):
            return rivals.kalman_means(
                np.float64(generator.matrix()), readout[0], ys[:, 0], dt
            )

    runs = {"ctmem": lambda: ours(ys, dt).means, "expm at each step": rival}
    yield _contest("KalmanFilter", f"{rows:,} rows, {2 * pairs} states", runs)


def _series(rng: np.random.Generator) -> pd.DataFrame:
    hours = np.cumsum(rng.exponential(size=_size(rng, 1000, 100_000)))
    values = np.sin(2 * np.pi * hours / 24) + 0.3 * rng.normal(size=len(hours))
    times = pd.Timestamp("2000-01-01") + pd.to_timedelta(hours.round(3), "h")
    return pd.DataFrame({"time": times, "value": values})


def forecaster(rng: np.random.Generator) -> _Contests:
    table = _series(rng)
    shape, model = f"{len(table):,} rows", Forecaster("48h").fit(table[:-500])
    later = (table[row : row + 1] for row in range(len(table) - 500, len(table)))
    yield _contest("Forecaster.fit", shape, {"ctmem": lambda: Forecaster("48h").fit(table)})
    yield _contest("Forecaster.update", shape, {"ctmem": lambda: model.update(next(later))})
    yield _contest("Forecaster.predict", shape, {"ctmem": model.predict})


def _python(*arguments: Any) -> Callable:
    command = [sys.executable, *map(str, arguments)]
    return functools.partial(subprocess.run, command, check=True, capture_output=True)


def command(rng: np.random.Generator) -> _Contests:
    table = _series(rng)
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := pathlib.Path(folder, "series.csv"), index=False)
        runs = {
            "ctmem": _python("-m", "ctmem", "forecast", path, "--horizon", "48h"),
            "floor: imports": _python("-c", "import equinox, pandas"),
        }
        yield _contest("ctmem forecast", f"{len(table):,} rows", runs)


def importing(rng: np.random.Generator) -> _Contests:
    runs = {
        "ctmem": _python("-c", "import ctmem"),
        "floor: import equinox": _python("-c", "import equinox"),
    }
    yield _contest("import ctmem", "", runs)


def growth(rng: np.random.Generator) -> _Contests:
    """Time and compile time at ten times the length, and at eight times the depth."""
    shape = layers.Shape(_size(rng, 1, 8), _size(rng, 1000, 4000), _size(rng, 8, 64), 64)
    sizes = f"({shape.batch}, {{}}, {shape.width}, {shape.states})"
    layer = ctmem.SpectralMemory(shape.width, shape.width, shape.states, key=jr.key(0))
    for factor in (1, 10, 100):
        us = jr.normal(jr.key(0), (shape.batch, factor * shape.length, shape.width))
        programs = compile_all({"ctmem": layer}, us, None, True)
        yield Contest("spectral, by length", sizes.format(us.shape[1]), programs)
    us = jr.normal(jr.key(0), shape[:3])
    for depth in (2, 4, 16):
        model = layers.stack(shape, True, jr.key(0), depth)["ctmem"]
        programs = compile_all({"ctmem": model}, us, None, True)
        yield Contest(f"stack of {depth}", sizes.format(shape.length), programs)


CALLS = {f.__name__: f for f in (step, dmdc, kalman, forecaster, command, growth)}
CALLS["import"] = importing
