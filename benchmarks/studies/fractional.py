"""The fractional layers against a GRU and S4D, at equal parameters and at equal FLOPs."""

import pathlib
from collections.abc import Callable
from functools import partial

from ..runner import baselines
from ..runner.records import Record
from ..runner.study import Cell, Preset, by_preset
from ..runner.tables import SIZES, by_table, figure, percent, plot, tables
from ..runner.trial import supervised
from ..tasks import stored, synthetic
from . import layers

_FACTORS = (2, 4, 16)
_RATES = (5e-4, 2.5e-3, 1.25e-2)
_RNN = partial(layers.fractional_rnn, past="zero")
_LINEAR = partial(layers.fractional, past="zero")


def cells(preset: Preset) -> list[Cell]:
    length, updates = by_preset(preset, (24, 2), (40, 500), (500, 10_000))
    count, lengths = by_preset(
        preset, (50, (4, 12)), (25_000, (10, 30)), (10**5, (500, 2000))
    )
    units, batch_size = by_preset(preset, (32, 4), (256, 16), (256, 64))
    ours = {"layer": _RNN, "size": units, "hidden": 64, "encoder": 64}

    def stretched(make: Callable[[int], partial]) -> dict:
        probes = {f"x{factor}": make(factor * length) for factor in _FACTORS}
        return {"task": make(length), "probes": probes}

    retrieval = stretched(lambda rows: partial(synthetic.retrieval, length=rows))
    tasks = {
        f"Copy in {length} rows": stretched(
            lambda n: partial(synthetic.copy, blanks=n - 20)
        ),
        f"Retrieval in {length} rows": retrieval,
        f"ListOps of {lengths[0]:,} to {lengths[1]:,} tokens": {
            "task": partial(stored.listops, count=count, lengths=lengths),
            "updates": by_preset(preset, 2, 300, updates),
        },
    }
    rivals = {
        "FractionalRNN, gated": (partial(_RNN, gated=True), "parameters"),
        "FractionalMemory": (_LINEAR, "parameters"),
        "FractionalMemory, constant past": (layers.fractional, "parameters"),
        "GRU, equal parameters": (baselines.GRU, "parameters"),
        "GRU, equal FLOPs": (baselines.GRU, "flops"),
        "S4D, equal parameters": (baselines.S4D, "parameters"),
        "S4D, equal FLOPs": (baselines.S4D, "flops"),
    }
    found, trial = [], partial(supervised, updates=updates, batch_size=batch_size)
    for table, task in tasks.items():
        found.append(
            Cell(table, "FractionalRNN", partial(trial, network=ours, **task), _RATES)
        )
        for row, (kind, match) in rivals.items():
            rival = partial(trial, network=ours | {"layer": kind}, like=ours, match=match)
            found.append(Cell(table, row, partial(rival, **task), _RATES))
    for modes in (1, 2, 4, 16):
        network = ours | {"layer": partial(_LINEAR, modes=modes)}
        prepare = partial(trial, network=network, **retrieval)
        found.append(
            Cell("Retrieval by the number of modes", f"{modes} modes", prepare, _RATES)
        )
    return found


def report(records: list[Record], picture: Callable[[str], pathlib.Path]) -> list[str]:
    columns = SIZES | {"Test accuracy, %": percent("test_accuracy")}
    columns |= {f"At {factor}×": percent(f"x{factor}_accuracy") for factor in _FACTORS}
    columns["Loss at 16×"] = figure("x16_loss", ".2g")

    def losses(record: Record) -> tuple:
        names = ["test_loss", *(f"x{factor}_loss" for factor in _FACTORS)]
        return (1, *_FACTORS), list(zip(*map(record.values, names), strict=True))

    return [
        tables(records, columns),
        plot(
            picture("lengths"), by_table(r for r in records if r.table.endswith("rows")),
            losses, "Test loss against length", xlabel="Length over the training length",
            ylabel="Test loss", xscale="log", yscale="log",
        ),
    ]  # fmt: skip
