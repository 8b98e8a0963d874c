"""Each study gives its `cells(preset)`, and a `report(records, picture)` of them."""

from ..runner.study import Cell, Preset
from . import arena, cyclic, dmdc, fractional, spectral, targets, uneven

STUDIES = {
    study.__name__.rpartition(".")[2]: study
    for study in (spectral, fractional, cyclic, dmdc, uneven, targets, arena)
}


def cells_of(study: str, preset: Preset) -> list[Cell]:
    """A smoke test takes only the first and the last, since each needs compiling."""
    cells = STUDIES[study].cells(preset)
    return [cells[0], cells[-1]] if preset == "smoke" else cells
