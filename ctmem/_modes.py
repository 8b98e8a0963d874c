import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Complex, Float

_Column = Float[np.ndarray, " modes"]


@dataclasses.dataclass(frozen=True, repr=False)
class ModeTable:
    r"""Modes $e^{\lambda t}$ from the slowest to decay, with a conjugate pair as one row.

    Printing it gives a table, and indexing it selects rows. Times are in the unit of `dt`.

    **Attributes:**

    - `eigenvalues`: each continuous-time $\lambda$, as a NumPy array.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        print(ctmem.modes(layer))
        ```
    """

    eigenvalues: Complex[np.ndarray, " modes"]

    @classmethod
    def _of(cls, eigenvalues: Any) -> "ModeTable":
        values = np.asarray(eigenvalues, complex)
        values = values[np.imag(values) >= 0]
        return cls(values[np.lexsort((np.imag(values), -np.real(values)))])

    @property
    def rate(self) -> _Column:
        r"""$-\operatorname{Re}\lambda$, which is negative for a mode that grows."""
        return 0.0 - np.real(self.eigenvalues)

    @property
    def frequency(self) -> _Column:
        r"""$\operatorname{Im}\lambda$, in radians."""
        return np.abs(np.imag(self.eigenvalues))

    @property
    def period(self) -> _Column:
        """The time of one turn, or infinity."""
        return _over(2 * math.pi, self.frequency)

    @property
    def half_life(self) -> _Column:
        """The time in which a mode halves, or infinity."""
        return _over(math.log(2), self.rate)

    def __len__(self) -> int:
        return len(self.eigenvalues)

    def __getitem__(self, rows: Any) -> "ModeTable":
        return ModeTable(np.atleast_1d(self.eigenvalues[rows]))

    def __repr__(self) -> str:
        names = ("rate", "frequency", "period", "half_life")
        rows = zip(*(getattr(self, name) for name in names), strict=True)
        lines = ["".join(f"{value:12.5g}" for value in row) for row in rows]
        return "\n".join(["".join(f"{name:>12}" for name in names), *lines])


def _over(numerator: float, values: _Column) -> _Column:
    return np.divide(numerator, values, out=np.full(len(values), np.inf), where=values > 0)
