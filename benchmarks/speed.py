"""Times each layer beside its rivals, and prints Markdown tables."""

import argparse
import dataclasses
import functools
import os
import platform
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from jaxtyping import PRNGKeyArray

import ctmem

from . import rivals
from .timing import Layer, measure


class Shape(NamedTuple):
    batch: int
    length: int
    width: int
    states: int


@dataclasses.dataclass(frozen=True)
class Family:
    shapes: list[Shape]
    layers: Callable[[Shape, bool, PRNGKeyArray], dict[str, Layer]]  # ours comes first


def _spectral(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    sizes = (shape.width, shape.width, shape.states)
    rotations = ctmem.SpectralMemory(*sizes, defective_fraction=0, key=key)
    return {
        "ctmem": ctmem.SpectralMemory(*sizes, key=key),
        "associative scan": rivals.AssociativeScan(rotations),
        **(rivals.discretax_mixers(shape.width, shape.states, key) if even else {}),
    }


def _fractional(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    layer = ctmem.FractionalMemory(shape.width, shape.width, shape.states, key=key)
    if even:
        return {"ctmem": layer, "FFT convolution": rivals.BankConvolution(layer)}
    return {"ctmem": layer, "associative scan": rivals.BankScan(layer)}


def _cyclic(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    layer = ctmem.CyclicMemory(shape.width, shape.width, shape.states, key=key)
    name = "scan with one expm" if even else "expm at each step"
    return {"ctmem": layer, name: rivals.DenseScan(layer)}


def _diffrax(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    """Each solver gets the loosest tolerance that comes within twice the exact error."""
    layer = ctmem.SpectralMemory(
        shape.width, shape.width, shape.states, defective_fraction=0, key=key
    )
    us, dt = (
        jr.normal(key, (shape.length, shape.width)),
        1.0 if even else jr.exponential(key, (shape.length,)),
    )
    with jax.enable_x64(True):
        expected = np.asarray(layer(np.float64(us), dt))

    def error(run: Layer) -> float:
        return (
            np.abs(np.asarray(eqx.filter_jit(run)(us, dt)) - expected).max()
            / np.abs(expected).max()
        )

    def through_ctmem(tolerance: float) -> Layer:
        return eqx.Partial(layer, method=ctmem.ODE(rtol=tolerance, atol=tolerance))

    layers: dict[str, Layer] = {f"ctmem, error {error(layer):.0e}": layer}
    for name, make in (
        ("Diffrax", functools.partial(rivals.DiffraxSolves, layer)),
        ("ctmem.ODE", through_ctmem),
    ):
        for tolerance in (1e-4, 1e-5, 1e-6, 1e-7):
            if (found := error(make(tolerance))) <= 2 * error(layer) or tolerance == 1e-7:
                layers[f"{name}, error {found:.0e}"] = make(tolerance)
                break
    return layers


FAMILIES = {
    "spectral": Family(
        [Shape(32, 784, 64, 64), Shape(8, 4096, 128, 128), Shape(1, 65536, 16, 64)],
        _spectral,
    ),
    "fractional": Family([Shape(8, 2048, 128, 16)], _fractional),
    "cyclic": Family([Shape(16, 256, 32, 32)], _cyclic),
    "diffrax": Family([Shape(16, 256, 32, 32)], _diffrax),
}
_COLUMNS = (
    "Shape", "Layer", "Forward, ms", "With backward, ms", "× ctmem",
    "Compile, s", "Temporary, MB",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--family", choices=FAMILIES, nargs="+", default=list(FAMILIES))
    parser.add_argument(
        "--steps", choices=("even", "uneven"), nargs="+", default=["even", "uneven"]
    )
    parser.add_argument(
        "--shape",
        type=_positive,
        nargs=4,
        action="append",
        metavar=("BATCH", "LENGTH", "WIDTH", "STATES"),
        help="time this shape and not the usual ones; may be repeated",
    )
    parser.add_argument("--repeats", type=_positive, default=15, help="timed runs of each")
    parser.set_defaults(run=_run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text}")
    return int(text)


def _run(options: argparse.Namespace) -> None:
    device = jax.devices()[0].device_kind
    print(
        f"{device} ({platform.machine()}, {os.cpu_count()} cores), Python "
        f"{platform.python_version()}, jax {jax.__version__}, float32, median of "
        f"{options.repeats}. A shape is (batch, length, width, states). Compile time and "
        "temporary memory are forward / with backward."
    )
    for name in options.family:
        family = FAMILIES[name]
        for steps in options.steps:
            print(f"\n### {name.capitalize()}, {steps} steps\n")
            _print_row(*_COLUMNS)
            _print_row("---", "---", *["--:"] * (len(_COLUMNS) - 2))
            for shape in options.shape or family.shapes:
                _compare(family, Shape(*shape), steps == "even", options.repeats)


def _compare(family: Family, shape: Shape, even: bool, repeats: int) -> None:
    layer_key, input_key, step_key = jr.split(jr.key(0), 3)
    layers = family.layers(shape, even, layer_key)
    us = jr.normal(input_key, (shape.batch, shape.length, shape.width))
    dt = None if even else jr.exponential(step_key, (shape.batch, shape.length))
    forward, backward = (
        measure(list(layers.values()), us, dt, backward=backward, repeats=repeats)
        for backward in (False, True)
    )
    for index, name in enumerate(layers):
        one, both = forward[index], backward[index]
        _print_row(
            "" if index else str(tuple(shape)),
            name,
            f"{one.run_ms:.1f}",
            f"{both.run_ms:.1f}",
            f"{both.run_ms / backward[0].run_ms:.2f}",
            f"{one.compile_s:.1f} / {both.compile_s:.1f}",
            f"{one.temporary_mb:.1f} / {both.temporary_mb:.1f}",
        )


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
