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

    def rate(self) -> float:
        """The one with the least validation loss on the first seed."""
        search = [run for run in self.runs if run["seed"] == self.settings["seeds"][0]]
        return min(search, key=lambda run: run.get("validation_loss", math.inf))["rate"]

    def pending(self) -> tuple[int, float] | None:
        """The seed and rate to run next."""
        done = {(run["seed"], run["rate"]) for run in self.runs}
        first, *others = self.settings["seeds"]
        wanted = [(first, rate) for rate in self.settings["rates"]]
        if done.issuperset(wanted):
            wanted = [(seed, self.rate()) for seed in others]
        return next((run for run in wanted if run not in done), None)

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
