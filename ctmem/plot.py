"""Pictures of a layer's modes and responses, drawn with Matplotlib."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from . import _analysis
from ._generators.bank import ModeBank
from ._generators.cycle import MarkovCycle
from ._identify.dmdc import DMDcFit
from ._layers.dmdc import DMDcMemory

__all__ = ["bode", "impulse_response", "kernel", "spectrum"]

_UNIT = "unit of dt"
_MOST_LINES = 6


def spectrum(
    layer: Any, ax: Axes | None = None, *, dt: float | int | None = None, unit: str = _UNIT
) -> Axes:
    """Draws eigenvalues: decay rate against frequency, with a cycle's envelope and sectors.

    **Arguments:**

    - `layer`: a memory, a generator or a [`ctmem.DMDcFit`][].
    - `ax`: where to draw, by default in a new figure. It is returned.
    - `dt`: if given, the eigenvalues are those of a step of this length, beside the unit
        circle. That is the default for a DMDc fit or layer.
    - `unit`: the name of the unit of `dt`, for the labels.

    !!! example

        ```python
        ctmem.plot.spectrum(ctmem.CyclicMemory(3, 2, 16, key=jr.key(0)), unit="s")
        ```
    """
    table, ax = _analysis.modes(layer), _axes(ax)
    generator = getattr(layer, "generator", layer)
    if isinstance(layer, DMDcFit):
        if dt is not None:
            raise ValueError("A fit has only its own step, so leave out `dt`.")
        return _unit_circle(ax, layer.eigenvalues, "one row")
    if dt is None and isinstance(layer, DMDcMemory):
        dt = generator.time_unit
    if dt is not None:
        values = np.exp(dt * table.eigenvalues)
        return _unit_circle(
            ax, np.append(values, values.conj()), f"a step of {dt:.3g} ({unit})"
        )
    if isinstance(generator, MarkovCycle):
        _cycle(ax, generator)
    else:
        ax.scatter(table.rate, table.frequency, s=22)
        if table.rate[0] > 0:
            ax.set_xscale("log")
    ax.set(
        xlabel=f"Decay rate, −Re λ (1 / {unit})", ylabel=f"Frequency, |Im λ| (rad / {unit})"
    )
    return ax


def impulse_response(
    layer: Any,
    ax: Axes | None = None,
    *,
    times: Any = None,
    dt: float | int | None = None,
    channels: Any = None,
    unit: str = _UNIT,
) -> Axes:
    """Draws [`ctmem.impulse_response`][].

    **Arguments:**

    - `layer`, `dt`: as there.
    - `times`: by default, until the response has mostly faded, or for 30 turns of the
        fastest mode. Plain decays of very different speeds get a logarithmic axis.
    - `channels`: a list of (output, input) pairs, by default the first six.
    - `ax`, `unit`: as for [`ctmem.plot.spectrum`][].

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        ctmem.plot.impulse_response(layer)
        ```
    """
    table, ax = _analysis.modes(layer), _axes(ax)
    slowest, fastest = table.rate[[0, -1]]
    if times is None and not table.frequency.any() and 0 < 100 * slowest < fastest:
        times = np.geomspace(0.1 / fastest, 3 / slowest, 1000)
        ax.set_xscale("log")
    elif times is None:
        fading = np.median(table.half_life) if len(table) > 4 else table.half_life[0]
        end = min(6 * fading, 30 * table.period.min())
        times = np.linspace(0, end if math.isfinite(end) else 100 * _time_unit(layer), 1000)
    for label, values in _lines(_analysis.impulse_response(layer, times, dt), channels):
        ax.plot(times, values, linewidth=1, label=label)
    ax.axhline(0, color="0.7", linewidth=0.5, zorder=0)
    per = f" / {unit}" if dt is None else ""
    ax.set(xlabel=f"Time ({unit})", ylabel=f"Impulse response (output / input{per})")
    ax.margins(x=0)
    ax.legend(fontsize="small")
    return ax


def bode(
    layer: Any,
    ax: Any = None,
    *,
    frequencies: Any = None,
    dt: float | int | None = None,
    channels: Any = None,
    unit: str = _UNIT,
) -> Any:
    """Draws the gain and the phase of [`ctmem.frequency_response`][].

    **Arguments:**

    - `layer`, `dt`: as there.
    - `frequencies`: by default, a decade beyond the modes on each side.
    - `ax`: a pair of axes, by default new ones; or one, which gets the phase as dashed
        lines on a second scale. It is returned.
    - `channels`, `unit`: as for [`ctmem.plot.impulse_response`][].

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        ctmem.plot.bode(layer)
        ```
    """
    if frequencies is None:
        table = _analysis.modes(layer)
        speeds = np.abs(table.eigenvalues)
        speeds = (
            speeds[speeds > 1e-7 * speeds.max()]
            if speeds.any()
            else [1 / _time_unit(layer)]
        )
        highest = 10 * max(speeds) if dt is None else math.pi / dt
        grid = np.geomspace(min(min(speeds), highest) / 10, highest, 800)
        # A sharp resonance would fall between the points of any grid.
        peaks = table.frequency[:, None] + np.outer(table.rate, np.linspace(-4, 4, 17))
        peaks = peaks[(table.rate > 0) & (10 * table.rate < table.frequency)]
        frequencies = np.union1d(grid, peaks[peaks < highest])
    response = _analysis.frequency_response(layer, frequencies, dt)
    if ax is None:
        ax = pyplot.subplots(2, sharex=True, layout="constrained")[1]
    is_shared = isinstance(ax, Axes)
    upper, lower = (ax, ax.twinx()) if is_shared else ax
    for label, values in _lines(response, channels):
        with np.errstate(divide="ignore"):
            gain = 20 * np.log10(np.abs(values))
        (line,) = upper.semilogx(frequencies, gain, linewidth=1, label=label)
        phase, style = np.degrees(np.unwrap(np.angle(values))), "--" if is_shared else "-"
        lower.semilogx(frequencies, phase, style, linewidth=1, color=line.get_color())
    upper.set(ylabel="Gain (dB)")
    lower.set(ylabel="Phase (degrees" + ", dashed" * is_shared + ")")
    (upper if is_shared else lower).set(xlabel=f"Frequency (rad / {unit})")
    upper.legend(fontsize="small")
    return ax


def kernel(
    layer: Any, ax: Axes | None = None, *, lags: Any = None, unit: str = _UNIT
) -> Axes:
    """Draws a fractional memory's kernel beside its power law, on logarithmic axes.

    **Arguments:**

    - `layer`: a fractional layer, or a [`ctmem.ModeBank`][].
    - `lags`: by default, a decade beyond its `timescales` on each side.
    - `ax`, `unit`: as for [`ctmem.plot.spectrum`][].

    !!! example

        ```python
        layer = ctmem.FractionalMemory(3, 2, 16, key=jr.key(0))
        ctmem.plot.kernel(layer)
        ```
    """
    bank = getattr(layer, "generator", layer)
    if not isinstance(bank, ModeBank):
        raise ValueError(
            f"`layer` must be a fractional memory, got {type(layer).__name__}."
        )
    shortest, longest = bank.time_unit, bank.time_unit * bank.span
    lags = (
        np.geomspace(shortest / 10, 10 * longest, 300) if lags is None else np.asarray(lags)
    )
    order, ax = float(bank.order()), _axes(ax)
    law, learned = lags ** (order - 1.0), np.asarray(bank.kernel(lags))
    ax.axvspan(shortest, longest, color="0.94", label="Timescales")
    ax.loglog(lags, learned, label="Kernel")
    ax.loglog(lags, law, "k--", linewidth=1, label=f"$s^{{p-1}}$ with $p$ = {order:.3g}")
    ax.set_ylim(bottom=max(min(law.min(), learned.min()) / 2, law.min() / 100))
    ax.set(xlabel=f"Lag $s$ ({unit})", ylabel="$k(s)$")
    ax.margins(x=0)
    ax.legend(fontsize="small")
    return ax


def _axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _time_unit(layer: Any) -> float:
    return getattr(layer, "generator", layer).time_unit


def _lines(response: np.ndarray, channels: Any) -> Iterator[tuple[str, np.ndarray]]:
    if channels is None:
        channels = itertools.islice(np.ndindex(response.shape[1:]), _MOST_LINES)
    for output, source in channels:
        yield f"Input {source} to output {output}", response[:, output, source]


def _unit_circle(ax: Axes, values: np.ndarray, step: str) -> Axes:
    angles = np.linspace(0, 2 * math.pi, 361)
    ax.plot(np.cos(angles), np.sin(angles), color="0.6", linewidth=1, label="Unit circle")
    ax.scatter(
        np.real(values), np.imag(values), s=22, zorder=3, label=f"Eigenvalues of {step}"
    )
    ax.set(xlabel="Re λ", ylabel="Im λ")
    ax.set_aspect("equal", adjustable="datalim")
    ax.legend(fontsize="small", loc="center")
    return ax


def _cycle(ax: Axes, cycle: MarkovCycle) -> None:
    """Each mode in the colour of its sector, under that sector's bound."""
    values, sectors, gaps = cycle.spectrum(cycle.state_size)
    rates, frequencies = -np.real(values), np.abs(np.imag(values))
    ax.axhline(float(cycle.frequency_bound()), color="0.6", linestyle=":", label="Bound Ω")
    ax.plot(rates, frequencies + gaps, "_-", color="0.3", linewidth=0.6, label="Envelope")
    ax.vlines(rates, frequencies, frequencies + gaps, color="0.85", linewidth=1, zorder=0)
    points = ax.scatter(rates, frequencies, c=sectors, s=26, zorder=3, label="Eigenvalues")
    bar = ax.figure.colorbar(points, ax=ax, label="Winding sector")
    bar.locator = MaxNLocator(integer=True)
    ax.legend(fontsize="small", loc="best")
