"""Each layer beside its rivals, on a shape."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import ctmem

from . import rivals
from .timing import Layer

PROJECTIONS = "floor: the projections"


class Shape(NamedTuple):
    batch: int
    length: int
    width: int
    states: int


class Family(NamedTuple):
    layers: Callable[[Shape, bool, PRNGKeyArray], dict[str, Layer]]  # ours comes first
    # The numbers that the most wasteful rival holds for a row, on even or uneven steps.
    cost: Callable[[Shape, bool], int] = lambda shape, even: max(shape.width, shape.states)
    states: tuple[int, int] = (16, 256)


def draw_shape(family: Family, even: bool, largest: int, rng: np.random.Generator) -> Shape:
    """Log-uniform in every size, among those that cost `largest` / 1024 to `largest`."""
    while True:
        limits = np.log([(1, 257), (16, 2**20 + 1), (1, 513), family.states])
        sizes = np.exp(rng.uniform(limits[:, 0], limits[:, 1]))
        batch, length, width, states = sizes.astype(int).tolist()
        shape = Shape(batch, length, width, 4 * math.ceil(states / 4))
        if largest / 1024 <= batch * length * family.cost(shape, even) <= largest:
            return shape


def _pairs(shape: Shape, key: PRNGKeyArray, **options: Any) -> tuple[Any, Any]:
    """Our layer, and the one of rotations alone that the diagonal rivals can run."""
    make = functools.partial(ctmem.SpectralMemory, shape.width, shape.width, shape.states)
    return make(**options, key=key), make(defective_fraction=0, **options, key=key)


def _spectral(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    layer, rotations = _pairs(shape, key)
    layers = {"ctmem": layer, "associative scan": rivals.AssociativeScan(rotations)}
    if even:
        layers["FFT convolution"] = rivals.PairConvolution(rotations)
        layers |= rivals.discretax_mixers(shape.width, shape.states, key)
    floors = {PROJECTIONS: rivals.Projections, "floor: the bytes moved": rivals.Traffic}
    return layers | {name: floor(layer) for name, floor in floors.items()}


class _Flagged(eqx.Module):
    """A tenth of the rows are masked, or one in fifty is reset, as their inputs say."""

    layer: Any
    flag: str = eqx.field(static=True)

    def __call__(self, us: Array, dt: Any) -> Array:
        flags = us[:, 0] > {"mask": -1.28, "reset": 2.05}[self.flag]
        return self.layer(us, dt, **{self.flag: flags})


def _flagged(flag: str, shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    layer, rotations = _pairs(shape, key)
    return {
        "ctmem": _Flagged(layer, flag),
        "associative scan": _Flagged(rivals.AssociativeScan(rotations), flag),
        f"floor: no {flag}": layer,
    }


def _selective(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    layer, rotations = _pairs(shape, key, selective=True)
    rival, floor = rivals.AssociativeScan(rotations), rivals.Projections(layer)
    return {"ctmem": layer, "associative scan": rival, PROJECTIONS: floor}


def _dense(layer: Any, even: bool) -> dict[str, Layer]:
    name = "scan with one expm" if even else "expm at each step"
    return {
        "ctmem": layer,
        name: rivals.DenseScan(layer),
        PROJECTIONS: rivals.Projections(layer),
    }


def _chain(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    return _dense(_pairs(shape, key, refractory_size=4)[0], even)


def _cyclic(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    return _dense(ctmem.CyclicMemory(shape.width, shape.width, shape.states, key=key), even)


def _fractional(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    layer = ctmem.FractionalMemory(shape.width, shape.width, shape.states, key=key)
    name = "FFT convolution" if even else "associative scan"
    rival = rivals.BankConvolution(layer) if even else rivals.BankScan(layer)
    return {"ctmem": layer, name: rival, PROJECTIONS: eqx.Partial(_read_only, layer)}


def _read_only(layer: ctmem.FractionalMemory, us: Array, dt: Any) -> Array:
    return rivals.read_bank(layer, us, us)


def _dmdc(shape: Shape, even: bool, key: PRNGKeyArray) -> dict[str, Layer]:
    layer = ctmem.DMDcMemory(shape.width, shape.width, shape.states, key=key)
    name = "scan with one expm" if even else "expm at each step"
    return {"ctmem": layer, name: rivals.ResidualScan(layer)}


def stack(shape: Shape, even: bool, key: PRNGKeyArray, depth: int = 4) -> dict[str, Layer]:
    make = functools.partial(
        ctmem.Stack, shape.width, shape.width, shape.states, width=max(shape.width, 2),
        depth=depth, key=key,
    )  # fmt: skip
    rotations = make(memory=functools.partial(ctmem.SpectralMemory, defective_fraction=0))
    return {"ctmem": make(), "associative scans": rivals.StackOfScans(rotations)}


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

    layers: dict[str, Layer] = {"ctmem": layer}
    for name, make in (
        ("Diffrax", functools.partial(rivals.DiffraxSolves, layer)),
        ("ctmem.ODE", through_ctmem),
    ):
        for tolerance in (1e-4, 1e-5, 1e-6, 1e-7):
            if error(make(tolerance)) <= 2 * error(layer) or tolerance == 1e-7:
                layers[name] = make(tolerance)
                break
    return layers


def _matrices(shape: Shape, even: bool) -> int:
    """A matrix exponential for each row keeps many matrices for its backward pass."""
    return max(shape.width, shape.states if even else 4 * shape.states**2)


FAMILIES = {
    # discretax's S4D holds a mode of every channel for each lag.
    "spectral": Family(
        _spectral,
        lambda s, even: max(s.width, s.states, even * s.width * s.states // s.batch // 4),
    ),
    "masks": Family(functools.partial(_flagged, "mask")),
    "resets": Family(functools.partial(_flagged, "reset")),
    "selective": Family(_selective),
    "chain": Family(_chain, _matrices, (8, 64)),
    "fractional": Family(
        _fractional, lambda s, even: s.width * (1 if even else s.states), (8, 32)
    ),
    "cyclic": Family(_cyclic, _matrices, (8, 64)),
    "dmdc-layer": Family(_dmdc, _matrices, (4, 32)),
    "stack": Family(stack, lambda s, even: 4 * max(s.width, s.states)),
    "diffrax": Family(_diffrax, lambda s, even: 256 * max(s.width, s.states), (16, 64)),
}
