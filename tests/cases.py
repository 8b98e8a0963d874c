"""The layers that `test_laws.py` checks. A new layer adds itself to `CASES`, and a
nonlinear one also registers its own loop in `reference.py`.
"""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import pytest

import ctmem

WIDTH = 3


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    build: Callable  # (timescales=, key=) to a layer with WIDTH inputs
    held: bool = True  # linear with a held input, so an interval can be split
    always_stable: bool = True  # whatever its parameters
    parallel: bool = True  # needs no loop over the rows

    def make(self, unit=1.0, seed=0):
        return self.build(timescales=(unit, 1000 * unit), key=jr.key(seed))


class Coupled(ctmem.AbstractGenerator):
    """A user's generator: a matrix, and no flow."""

    factor: jax.Array
    time_unit: float = eqx.field(static=True)

    def matrix(self):
        skew, damping = self.factor - self.factor.T, self.factor @ self.factor.T / 8
        return (skew - damping - 1e-3 * jnp.eye(len(skew))) / self.time_unit


def _coupled(*, timescales, key):
    generator = Coupled(0.5 * jr.normal(key, (4, 4)), timescales[0])
    return ctmem.LinearMemory(generator, WIDTH, 2, key=key)


def _chain(*, timescales, key):
    chain = ctmem.RefractoryChain(4, timescales=timescales)
    return ctmem.LinearMemory(
        chain, WIDTH, 2, input_mode="impulse", feedthrough=None, key=key
    )


def _block(*, timescales, key):
    memory = ctmem.SpectralMemory(WIDTH, 4, 4, timescales=timescales, key=key)
    return ctmem.Block(memory, key=key)


def with_open_gates(layer):
    """A DMDc layer whose networks have an effect."""

    def gates(layer):
        return [net.gate for net in (layer.residual, layer.correction) if net is not None]

    return eqx.tree_at(gates, layer, replace_fn=lambda gate: gate + 0.3)


def _dmdc(*, timescales, key, **options):
    # Within the reach of SciPy's expm, which is the reference.
    timescales = timescales[0], 30 * timescales[0]
    layer = ctmem.DMDcMemory(WIDTH, 2, 5, timescales=timescales, key=key, **options)
    return with_open_gates(layer)


def _spectral(out_size=2, **options):
    return functools.partial(ctmem.SpectralMemory, WIDTH, out_size, 8, **options)


def _fractional(kind, **options):
    return functools.partial(kind, WIDTH, 2, 5, order=0.3, **options)


CASES = [
    Case("spectral", _spectral(WIDTH, defective_fraction=0.5)),
    Case("spectral-chain", _spectral(refractory_size=2, boundary=None)),
    Case("spectral-selective", _spectral(selective=True, boundary="impulse"), held=False),
    Case("chain-impulse", _chain, held=False),
    Case("own-generator", _coupled, always_stable=False),
    Case(
        "fractional", _fractional(ctmem.FractionalMemory, learn_order=True, quadrature=True)
    ),
    Case(
        "fractional-rnn",
        _fractional(ctmem.FractionalRNN, gated=True, past="zero"),
        held=False,
        parallel=False,
    ),
    Case("cyclic", functools.partial(ctmem.CyclicMemory, WIDTH, 2, 5)),
    Case("dmdc", _dmdc, held=False, parallel=False),
    Case("block", _block, held=False),
    Case(
        "stack", functools.partial(ctmem.Stack, WIDTH, 2, 4, width=5, depth=3), held=False
    ),
]
# `make test` takes one of each family.
_QUICK = ("spectral", "fractional", "cyclic", "dmdc")
MARKED = [
    pytest.param(case, id=case.name, marks=() if case.name in _QUICK else pytest.mark.slow)
    for case in CASES
]
