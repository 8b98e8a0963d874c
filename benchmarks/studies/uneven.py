"""Each layer with the true steps, without them, and with them as an input."""

import pathlib
from collections.abc import Callable
from functools import partial

from ..runner import baselines
from ..runner.records import Record
from ..runner.study import Cell, Preset, by_preset
from ..runner.tables import SIZES, figure, tables
from ..runner.trial import supervised
from ..tasks import synthetic
from . import layers

_CLOCKS = {"true": "true steps", "hidden": "no steps", "feature": "steps as an input"}


def cells(preset: Preset) -> list[Cell]:
    length, updates = by_preset(preset, (8, 2), (48, 600), (512, 10_000))
    task = partial(synthetic.sinusoids, length=length, lags=(0, 8), uneven=True)
    probes = {"half": partial(task, rate=0.5), "double": partial(task, rate=2.0)}
    # The encoder lets a linear layer weight an input by its step.
    ours = {"layer": layers.spectral, "size": 32, "hidden": 32, "encoder": 8}
    trial = partial(supervised, task=task, probes=probes, updates=updates, batch_size=16)
    kinds = {
        "Spectral": layers.spectral,
        "Fractional": layers.fractional,
        "Fractional from zero": partial(layers.fractional, past="zero"),
        "Cyclic": layers.cyclic,
        "DMDc": layers.dmdc,
        "GRU": baselines.GRU,
    }
    return [
        Cell(
            "Mean over a window",
            f"{name}, {label}",
            partial(
                trial,
                network=ours | {"layer": kind, "clock": clock},
                like=None if kind is layers.spectral else ours,
            ),
        )
        for name, kind in kinds.items()
        for clock, label in _CLOCKS.items()
        if (kind, clock) != (baselines.GRU, "true")
    ]


def report(records: list[Record], picture: Callable[[str], pathlib.Path]) -> list[str]:
    columns = {
        "Test loss": figure("test_loss"),
        "At half the rate": figure("half_loss"),
        "At double the rate": figure("double_loss"),
    }
    return [tables(records, SIZES | columns)]
