"""What each penalty does to a Markov cycle's spectrum, and what it costs on the task."""

import pathlib
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

import ctmem

from ..runner.network import Network
from ..runner.records import Record
from ..runner.study import Cell, Preset, by_preset
from ..runner.tables import by_table, figure, percent, plot, spread, tables
from ..runner.trial import Figures, supervised
from ..tasks import stored, synthetic
from . import layers


class _Uniform(ctmem.AbstractGenerator):
    """The control: a cycle whose rates are trained, but are the same all round."""

    free: ctmem.MarkovCycle

    @property
    def time_unit(self) -> float:
        return self.free.time_unit

    def cycle(self) -> ctmem.MarkovCycle:
        return jax.tree.map(lambda raw: jnp.full_like(raw, raw.mean()), self.free)

    def matrix(self) -> Float[Array, "states states"]:
        return self.cycle().matrix()

    def input_gain(self) -> Float[Array, " states"]:
        return self.cycle().input_gain()

    def flow(self, longest: Float[Array, ""]) -> ctmem.AbstractFlow:
        return self.cycle().flow(longest)


def _uniform(
    in_size: int, size: int, horizon: int, key: PRNGKeyArray, **options: Any
) -> ctmem.CyclicMemory:
    layer = layers.cyclic(in_size, size, horizon, key, **options)
    return eqx.tree_at(lambda layer: layer.generator, layer, replace_fn=_Uniform)


def _cycles(network: Network) -> tuple[ctmem.MarkovCycle, ctmem.MarkovCycle]:
    """The network's cycle, and the one that it started as."""
    cycle = network.layer.generator
    cycle = cycle.cycle() if isinstance(cycle, _Uniform) else cycle
    unit = cycle.time_unit
    return cycle, ctmem.MarkovCycle(cycle.state_size, timescales=(unit, 1 / cycle.leak))


# Each limit is that of the starting cycle, and each penalty is per hop of it.
def _radius(network: Network) -> Float[Array, ""]:
    cycle, start = _cycles(network)
    radius = jnp.exp(start.time_unit * start.uniform_eigenvalues()[1].real)
    return ctmem.spectral_radius_penalty(
        cycle, start.time_unit, radius=radius, weight=100.0
    )


def _envelope(network: Network) -> Float[Array, ""]:
    cycle, start = _cycles(network)
    return ctmem.envelope_penalty(cycle, start, weight=100 * start.time_unit**2)


def _cap(network: Network) -> Float[Array, ""]:
    cycle, start = _cycles(network)
    cap, weight = start.frequency_bound(), 100 * start.time_unit**2
    return ctmem.frequency_cap_penalty(cycle, cap, weight=weight)


def _highest(network: Network) -> Float[np.ndarray, " sectors"]:
    """The largest frequency in each winding sector from 1, over the starting Ω."""
    cycle, start = _cycles(network)
    found, highest = cycle.spectrum(), np.zeros(cycle.state_size // 2 + 1)
    np.maximum.at(highest, found.sectors, np.abs(np.imag(found.eigenvalues)))
    return highest[1:] / float(start.frequency_bound())


def _watch(network: Network, penalty: Callable | None) -> Figures:
    figures = {
        "frequency": float(_highest(network).max()),
        "nonuniformity": float(_cycles(network)[0].nonuniformity()),
    }
    if penalty is not None:  # Less than this is rounding, at a limit that is just met.
        figures["active"] = bool(eqx.filter_jit(penalty)(network) > 1e-9)
    return figures


def _inspect(network: Network) -> Figures:
    cycle, start = _cycles(network)
    noise = np.random.default_rng(0).normal(size=(100_000, 1)).astype(np.float32)
    return {
        "sectors": _highest(network).tolist(),
        "envelope": (cycle.envelope() / start.frequency_bound()).tolist(),
        "state_norm": float(jnp.linalg.norm(network.layer.final_state(noise).x)),
    }


_VARIANTS = {
    "Free rates": (layers.cyclic, None),
    "Radius penalty": (layers.cyclic, _radius),
    "Envelope penalty": (layers.cyclic, _envelope),
    "Cap on Ω": (layers.cyclic, _cap),
    "Uniform rates": (_uniform, None),
}


def cells(preset: Preset) -> list[Cell]:
    size, updates = by_preset(preset, (4, 2), (32, 1000), (32, 20_000))
    # On the images, the ring starts out turning once in the length of one.
    tasks = {
        "Delayed sinusoids": (partial(synthetic.sinusoids, length=96, lags=(16, 16)), 1)
    }
    if preset != "smoke":
        tasks["Permuted MNIST"] = partial(stored.permuted_mnist, held_out=1000), 784 // size
    found = []
    for name, (task, hop) in tasks.items():
        for mode in ("held", "impulse"):
            for row, (kind, penalty) in _VARIANTS.items():
                layer = partial(kind, hop=hop, input_mode=mode)
                prepare = partial(
                    supervised, task=task, updates=updates, penalty=penalty,
                    network={"layer": layer, "size": size, "hidden": 64},
                    watch=partial(_watch, penalty=penalty), inspect=_inspect,
                )  # fmt: skip
                found.append(Cell(f"{name}, {mode}", row, prepare))
    return found


def report(records: list[Record], picture: Callable[[str], pathlib.Path]) -> list[str]:
    def kept(name: str) -> Callable[[Record], str]:
        def column(record: Record) -> str:
            logs = zip(record.values(name), record.values("validation_curve"), strict=True)
            return spread([log[np.nanargmin(np.array(c, float))] for log, c in logs], ".2f")

        return column

    def active(record: Record) -> str:
        return spread([np.mean(log[1:]) for log in record.values("active")], ".0f", 100)

    def sectors(name: str) -> Callable[[Record], tuple]:
        return lambda r: (1 + np.arange(len(r.values(name)[0])), r.values(name))

    def against_own(record: Record) -> tuple:
        sector, frequencies = sectors("sectors")(record)
        limits = np.array(record.values("envelope"))[:, :-1]  # the last is 0
        return sector[:-1], np.array(frequencies)[:, :-1] / limits

    columns = {
        "Test loss": figure("test_loss"),
        "Accuracy, %": percent("test_accuracy"),
        "Penalty active, % of checks": active,
        "Top frequency": kept("frequency"),
        "Non-uniformity": kept("nonuniformity"),
        "State norm": figure("state_norm", ".2g"),
    }
    groups = by_table(record for record in records if record.values("sectors"))
    return [
        tables(records, columns),
        plot(
            picture("sectors"), groups, sectors("sectors"), "Frequencies by winding sector",
            xlabel="Winding sector", ylabel="Largest frequency / starting Ω",
        ),
        plot(
            picture("envelope"), groups, against_own, "Frequencies against the envelope",
            xlabel="Winding sector", ylabel="Largest frequency / own envelope",
        ),
    ]  # fmt: skip
