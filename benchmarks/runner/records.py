"""Results on disk: a JSON file for each cell, rewritten after each run."""

import dataclasses
import importlib.metadata
import json
import math
import os
import pathlib
import platform
import re
import subprocess
from typing import Any

import jax

from .study import Cell

_PACKAGES = ("jax", "jaxlib", "equinox", "optax", "numpy")


@dataclasses.dataclass
class Record:
    table: str
    row: str
    settings: dict[str, Any]
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    runs: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, folder: pathlib.Path, cell: Cell) -> "Record":
        """What has been run of the cell. Runs with other settings do not count."""
        path, empty = (
            folder / f"{cell.name}.json",
            cls(cell.table, cell.row, cell.settings()),
        )
        stored = cls(**json.loads(path.read_text("utf-8"))) if path.exists() else empty
        return stored if stored.settings == empty.settings else empty

    def write(self, folder: pathlib.Path, cell: Cell) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{cell.name}"
        fields = _rounded(dataclasses.asdict(self))
        draft.write_text(json.dumps(fields, allow_nan=False) + "\n", "utf-8")
        draft.replace(folder / f"{cell.name}.json")

    def search(self) -> dict[float, float]:
        """The first seed's least validation loss at each rate, by rising rate."""
        runs = [run for run in self.runs if run["seed"] == self.settings["seeds"][0]]
        return dict(
            sorted((run["rate"], run.get("validation_loss", math.inf)) for run in runs)
        )

    def rate(self) -> float:
        return min(self.search().items(), key=lambda item: item[1])[0]

    def pending(self) -> tuple[int, float] | None:
        """The seed and rate to run next.

        If a rate at an end of the search beats all others by a tenth, the next one beyond
        it is tried too, up to twice.
        """
        (first, *others), rates, losses = (
            self.settings["seeds"],
            self.settings["rates"],
            self.search(),
        )
        if untried := [rate for rate in rates if rate not in losses]:
            return first, untried[0]
        best, runner_up = sorted(losses.values())[:2]
        factor = {min(losses): rates[0] / rates[1], max(losses): rates[1] / rates[0]}
        if (
            self.rate() in factor
            and best < 0.9 * runner_up
            and len(losses) < len(rates) + 2
        ):
            return first, float(f"{self.rate() * factor[self.rate()]:.2g}")
        done = {run["seed"] for run in self.chosen()}
        return next(((seed, self.rate()) for seed in others if seed not in done), None)

    def chosen(self) -> list[dict[str, Any]]:
        """Each seed's run at the chosen rate."""
        return [run for run in self.runs if run["rate"] == self.rate()]

    def values(self, figure: str) -> list[Any]:
        """A figure from each chosen run that has it. One that was not finite is None."""
        return [run[figure] for run in self.chosen() if figure in run]


def _rounded(value: Any) -> Any:
    """Lists of figures to five digits, and None for what JSON cannot hold."""
    if isinstance(value, dict):
        return {
            k: v if k in ("settings", "rate") else _rounded(v) for k, v in value.items()
        }
    if isinstance(value, list):
        return [_rounded(entry) for entry in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value


def environment() -> dict[str, Any]:
    """The commit, versions and hardware. Outside a clone, set CTMEM_COMMIT."""
    command = "git describe --always --dirty --abbrev=12 --exclude=*"
    git = subprocess.run(
        command,
        shell=True,
        cwd=pathlib.Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "commit": os.environ.get("CTMEM_COMMIT") or git.stdout.strip() or None,
        "versions": {"python": platform.python_version(), **versions},
        "hardware": hardware(),
    }


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    if platform.system() != "Linux":
        return f"{os.cpu_count()} cores of {platform.processor()}"
    name = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} core{'s' * (cores > 1)} of {name[1] if name else platform.machine()}"
