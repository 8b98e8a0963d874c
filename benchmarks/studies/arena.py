"""A deep stack on the Long Range Arena's own ListOps and Pathfinder, if you have them."""

from functools import partial

from ..runner.study import Cell, Preset, by_preset
from ..runner.trial import supervised
from ..tasks import stored
from . import layers
from .targets import report as report


def cells(preset: Preset) -> list[Cell]:
    depth, width, updates = by_preset(preset, (1, 4, 2), (2, 32, 1000), (6, 128, 100_000))
    network = {"layer": partial(layers.stack, depth=depth), "size": width, "hidden": width}
    trial = partial(supervised, network=network, updates=updates)
    return [
        Cell(name, f"Stack of {depth}", partial(trial, task=task), (3e-4, 1e-3, 3e-3))
        for name, task in (
            ("ListOps", stored.arena_listops),
            ("Pathfinder", stored.pathfinder),
        )
    ]
