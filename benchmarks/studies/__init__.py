"""Each study gives its `cells(preset)`, and a `report(records, picture)` of them."""

from . import arena, cyclic, dmdc, fractional, spectral, targets, uneven

STUDIES = {
    study.__name__.rpartition(".")[2]: study
    for study in (spectral, fractional, cyclic, dmdc, uneven, targets, arena)
}
