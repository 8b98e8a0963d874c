"""What a study declares."""

import dataclasses
import functools
import json
import pathlib
import re
from collections.abc import Callable
from typing import Any, Literal

from .trial import Trial

Preset = Literal["smoke", "cpu", "gpu"]
PRESETS = ("smoke", "cpu", "gpu")


def by_preset(preset: Preset, smoke: Any, cpu: Any, gpu: Any) -> Any:
    return {"smoke": smoke, "cpu": cpu, "gpu": gpu}[preset]


@dataclasses.dataclass(frozen=True)
class Cell:
    """A row of a table. The first seed tries every rate, and the others take the best."""

    table: str
    row: str
    prepare: Callable[[pathlib.Path], Trial]
    rates: tuple[float, ...] = (3e-3, 1e-2, 3e-2)
    seeds: tuple[int, ...] = (0, 1, 2)

    @property
    def name(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", f"{self.table} {self.row}".lower()).strip("-")

    def settings(self) -> dict[str, Any]:
        """All that defines the cell, as JSON's types."""

        def describe(value: Any) -> Any:
            if isinstance(value, functools.partial):
                return {"call": value.func, **value.keywords}
            return value.__name__

        fields = {"trial": self.prepare, "rates": self.rates, "seeds": self.seeds}
        return json.loads(json.dumps(fields, default=describe))
