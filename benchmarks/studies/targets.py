"""How far the spectral layer goes on the classic long tasks, given more training."""

import pathlib
from collections.abc import Callable
from functools import partial

from ..runner.records import Record
from ..runner.study import Cell, Preset, by_preset
from ..runner.tables import figure, size, spread, tables
from ..runner.trial import supervised
from ..tasks import stored, synthetic
from . import layers


def cells(preset: Preset) -> list[Cell]:
    length, updates = by_preset(preset, (8, 2), (1000, 4000), (1000, 10_000))
    network = {"layer": layers.spectral, "size": 64, "hidden": 64}
    trials = {
        f"Adding at length {length:,}": {
            "task": partial(synthetic.adding, length=length),
            "network": network | {"encoder": 8},
        },
        f"Copy across {length:,} blanks": {
            "task": partial(synthetic.copy, blanks=length),
            "network": network,
        },
    }
    trial = partial(supervised, updates=updates)
    found = [Cell(name, "64 states", partial(trial, **way)) for name, way in trials.items()]
    if preset == "smoke":
        return found
    states, hidden, dropout, batch_size = by_preset(
        preset, None, (192, 224, 0.1, 128), (768, 2048, 0.4, 256)
    )
    classifier = {
        "layer": partial(layers.spectral, out_size=1),
        "size": states,
        "hidden": hidden,
        "dropout": dropout,
        "reads_state": True,
    }
    task = partial(stored.permuted_mnist, held_out=5000)
    prepare = partial(trial, task=task, network=classifier, batch_size=batch_size)
    found.append(Cell("Permuted MNIST", f"{states} states", prepare, (1e-3, 3e-3, 1e-2)))
    return found


def report(records: list[Record], picture: Callable[[str], pathlib.Path]) -> list[str]:
    columns = {
        "Parameters": size("parameters"),
        "Test loss": figure("test_loss"),
        "Test accuracy, %": lambda r: spread(r.values("test_accuracy"), ".2f", 100),
    }
    return [tables(records, columns)]
