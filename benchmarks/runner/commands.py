"""`list` and `run`."""

import argparse
import fnmatch
import pathlib
import time

import jax
from tqdm import tqdm

import ctmem

from ..studies import STUDIES, cells_of
from .records import Record, environment
from .study import PRESETS, Cell

RESULTS = pathlib.Path(__file__).parents[1] / "results"


def add_results(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS, metavar="FOLDER")


def add_list(parser: argparse.ArgumentParser) -> None:
    """Lists the studies, and how many of their cells are finished."""
    parser.add_argument("study", nargs="?", choices=STUDIES, help="list its cells")
    add_results(parser)
    parser.set_defaults(run=_list)


def add_run(parser: argparse.ArgumentParser) -> None:
    """Runs what is left of a study."""
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--preset", choices=PRESETS, help="by default that of the device")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'adding-*'")
    parser.add_argument("--data-dir", type=pathlib.Path, default=pathlib.Path("data"))
    add_results(parser)
    parser.set_defaults(run=_run)


def _list(options: argparse.Namespace) -> None:
    for name in [options.study] if options.study else STUDIES:
        print(f"{name}: {(STUDIES[name].__doc__ or '').splitlines()[0]}")
        for preset in PRESETS:
            folder, cells = options.results / preset / name, cells_of(name, preset)
            done = [cell for cell in cells if Record.read(folder, cell).pending() is None]
            print(f"  {preset}: {len(done)} of {len(cells)} cells finished")
            for cell in cells if options.study else ():
                print(f"    {cell.name}{' (finished)' * (cell in done)}")


def _run(options: argparse.Namespace) -> None:
    preset = options.preset or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    cells = cells_of(options.study, preset)
    cells = [cell for cell in cells if fnmatch.fnmatch(cell.name, options.only)]
    if not cells:
        raise SystemExit(f"No cell matches {options.only!r}. See `list {options.study}`.")
    for cell in tqdm(cells, options.study, unit="cell", disable=None):
        run_cell(cell, options.results / preset / options.study, options.data_dir)


def run_cell(cell: Cell, folder: pathlib.Path, data: pathlib.Path) -> None:
    """Makes the runs that the cell's record lacks, and stores each as it ends."""
    record = Record.read(folder, cell)
    if record.pending() is None:
        return
    trial, where = cell.prepare(data), environment()
    record.sizes, counts = trial.sizes, trial.sizes
    tqdm.write(
        f"{cell.name}: {counts['parameters']:,} parameters, {counts['flops']:,} FLOPs a row"
    )
    while (pending := record.pending()) is not None:
        (seed, rate), start = pending, time.perf_counter()
        try:
            figures = trial.run(seed, rate)
            outcome = f"validation loss {figures['validation_loss']:.3g}"
        except ctmem.DivergenceError as error:
            figures, outcome = {"diverged": str(error)}, "diverged"
        seconds = time.perf_counter() - start
        record.runs.append(
            {"seed": seed, "rate": rate, "seconds": seconds} | where | figures
        )
        if jax.process_index() == 0:
            record.write(folder, cell)
        tqdm.write(f"  seed {seed}, rate {rate:g}: {outcome}, {seconds:.0f} s")
    jax.clear_caches()
