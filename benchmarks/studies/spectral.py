"""The spectral layer against S4D, a GRU and a dense linear model, and without its parts."""

import pathlib
from collections.abc import Callable
from functools import partial

import numpy as np

import ctmem

from ..runner import baselines
from ..runner.network import Network
from ..runner.records import Record
from ..runner.study import Cell, Preset, by_preset
from ..runner.tables import SIZES, by_table, figure, learning_curve, percent, plot, tables
from ..runner.trial import Figures, supervised
from ..tasks import stored, synthetic
from . import layers

_BASELINES = {"S4D": baselines.S4D, "GRU": baselines.GRU, "Dense": baselines.Dense}
_ABLATIONS = {
    "Held boundary (default)": {},
    "Impulse boundary": {"boundary": "impulse"},
    "No boundary": {"boundary": None},
    "No near-defective blocks": {"defective_fraction": 0},
}


def _inspect(network: Network) -> Figures:
    layer = network.layer
    if isinstance(layer, baselines.AbstractBaseline):
        radius = layer.spectral_radius()
        return {} if radius is None else {"radius": radius}
    # The size of the whole response, since no one channel means anything.
    response = ctmem.impulse_response(layer, np.arange(150), 1.0)
    sizes = np.linalg.norm(response, axis=(1, 2))
    return {"radius": ctmem.spectral_radius(layer), "response": sizes.tolist()}


def cells(preset: Preset) -> list[Cell]:
    blanks, length, delay = by_preset(preset, (4, 8, 2), (100, 200, 20), (1000, 1000, 40))
    updates = by_preset(preset, 2, 800, 10_000)
    ours = {"layer": layers.spectral, "size": by_preset(preset, 8, 64, 64), "hidden": 64}
    adding = partial(synthetic.adding, length=length)
    tasks = {
        f"Copy across {blanks:,} blanks": partial(synthetic.copy, blanks=blanks),
        f"Adding at length {length:,}": adding,
        f"Copy at a delay of {delay}": partial(
            synthetic.delayed_copy, delay=delay, length=3 * delay
        ),
    }
    if preset != "smoke":
        tasks["Permuted MNIST"] = partial(stored.permuted_mnist, held_out=1000)
    trial = partial(supervised, updates=updates, inspect=_inspect)

    def network(task: partial, layer: Callable) -> dict:
        # A linear memory cannot form the product of a value and its mark.
        return ours | {"layer": layer, "encoder": 8 * (task.func is synthetic.adding)}

    found = []
    for table, task in tasks.items():
        like = network(task, layers.spectral)
        found.append(Cell(table, "Spectral", partial(trial, task=task, network=like)))
        found += [
            Cell(
                table,
                row,
                partial(trial, task=task, network=network(task, kind), like=like),
            )
            for row, kind in _BASELINES.items()
        ]
    delayed = partial(synthetic.sinusoids, length=4 * delay, lags=(delay // 2, delay // 2))
    for name, even_task in (("adding", adding), ("delayed sinusoids", delayed)):
        for steps in ("even", "uneven"):
            task = partial(even_task, uneven=steps == "uneven")
            for row, options in _ABLATIONS.items():
                ablated = network(task, partial(layers.spectral, **options))
                prepare = partial(trial, task=task, network=ablated)
                found.append(Cell(f"Ablation: {name}, {steps} steps", row, prepare))
    return found


def report(records: list[Record], picture: Callable[[str], pathlib.Path]) -> list[str]:
    ablations = [record for record in records if record.table.startswith("Ablation")]
    compared = [record for record in records if record not in ablations]
    columns = SIZES | {
        "Validation accuracy, %": percent("validation_accuracy"),
        "Last loss": figure("last_loss"),
        "Gradient norm": figure("gradient_norm", ".2g"),
        "Spectral radius": figure("radius", ".4f"),
    }

    def response(record: Record) -> tuple:
        return np.arange(150), record.values("response")

    return [
        tables(compared, columns),
        plot(
            picture("curves"), by_table(compared), learning_curve, "Validation loss",
            xlabel="Updates", ylabel="Validation loss", yscale="log",
        ),
        plot(
            picture("responses"), by_table(r for r in compared if r.row == "Spectral"),
            response, "Trained impulse responses", xlabel="Lag, rows",
            ylabel="Norm of the impulse response",
        ),
        tables(ablations, {"Test loss": figure("test_loss")}),
    ]  # fmt: skip
