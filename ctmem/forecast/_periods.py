"""Finds the periods of uneven series, as lines that stand above the local spectrum.

Each series is interpolated on a grid. Unlike zeros in the gaps, that leaks no slow drift
into the rhythm of the sampling, such as the week of business days.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

_Values = Float[np.ndarray, " _"]
_MOST_POINTS, _OVERSAMPLING = 2**18, 4
_LEAST_CYCLES, _MOST_PERIODS = 1.9, 3


class Period(NamedTuple):
    length: float
    harmonics: tuple[int, ...]


class _Spectrum(NamedTuple):
    frequencies: _Values
    surprise: _Values  # -log of the chance that noise alone reaches the power there
    power: _Values  # over the background
    resolution: float

    def at(self, frequency: float) -> float:
        return float(np.interp(frequency, self.frequencies, self.surprise, right=0))


def find_periods(
    sequences: Sequence[tuple[_Values, _Values]], calendar: Sequence[float], closest: float
) -> list[Period]:
    """From (times, values) in typical steps. The `calendar`'s periods are tried first, on
    weaker evidence. `closest` is a short gap, which limits the harmonics.
    """
    spectra = [s for s in (_spectrum(*sequence) for sequence in sequences) if s is not None]
    if not spectra:
        return []
    spectrum, periods = _combined(spectra), []

    def accept(length: float) -> None:
        ratios = [length / other.length for other in periods]
        whole = [round(r) for r in ratios if 1.5 < r < 32 and abs(r - round(r)) < 1e-6]
        # A week needs harmonics between those of its days, and otherwise only what shows.
        shown = [k for k in range(1, 12) if spectrum.at(k / length) > 4]
        most = 20 if whole else max([6 if length in calendar else 1, *shown]) + 1
        most = 11 if length in calendar[:-1] and not whole else most
        harmonics = [k for k in range(1, most + 1) if length / k > 1.9 * closest]
        periods.append(
            Period(length, tuple(k for k in harmonics if all(k % n for n in whole)))
        )

    for length in calendar:
        lines = [k / length for k in (1, 2, 3) if length / k > 1.9 * max(closest, 1)]
        if lines and length * spectrum.resolution * _LEAST_CYCLES < 1:
            surprises = np.array([spectrum.at(line) for line in lines])
            # A few cycles can never give much evidence.
            needed = 4 if length * spectrum.resolution > 1 / 6 else 5.5
            if max(_together(surprises), surprises.max() - 1) > needed:
                accept(length)

    found = _free_lines(spectrum, periods, _MOST_PERIODS - len(periods))
    for length in sorted(found):
        # A multiple of a shorter period is exactly that, where the data cannot tell.
        for other in periods:
            multiple = other.length * round(length / other.length)
            if multiple and abs(1 / multiple - 1 / length) < spectrum.resolution / 2:
                length = multiple
        accept(length)
    return sorted(periods)


def _free_lines(spectrum: _Spectrum, periods: Sequence[Period], most: int) -> list[float]:
    frequencies, surprise, power, resolution = spectrum
    threshold = math.log(len(frequencies)) + (8 if periods else 3.5)
    is_peak = (power >= np.roll(power, 1)) & (power >= np.roll(power, -1))
    (peaks,) = np.nonzero(is_peak & (surprise > threshold) & (frequencies > 4 * resolution))
    found: list[float] = []

    def is_harmonic(frequency: float, length: float, highest: int) -> bool:
        k = round(frequency * length)
        # A strong line leaks into its neighbours, and the first few are the strong ones.
        width = max((8 if k <= 4 else 3) * resolution, 0.06 / length * (k <= 64))
        return 1 <= k <= highest and abs(frequency - k / length) < width

    def is_line(frequency: float, length: float) -> bool:
        miss = abs(frequency - round(frequency * length) / length)
        return length * resolution < 0.15 and miss < 0.7 * resolution

    for peak in peaks[np.argsort(-power[peaks])][:200]:
        below, top, above = np.log(np.pad(power, 1, "reflect")[peak : peak + 3] + 1e-300)
        shift = (above - below) / min(2 * (above + below - 2 * top), -1e-12)
        frequency = float(frequencies[peak] - shift * frequencies[1])
        lengths = [period.length for period in periods] + found
        if any(is_harmonic(frequency, length, _MOST_POINTS) for length in lengths):
            continue
        # It may be a harmonic of a few times a known period, or of a weaker, slower line.
        longer = [
            k * length
            for k in range(2, 9)
            for length in lengths
            if is_line(frequency, k * length)
        ]
        lower = [
            k / frequency
            for k in (4, 3, 2)
            if frequency / k > 3 * resolution and spectrum.at(frequency / k) > 7
        ]
        length = [*longer, *lower, 1 / frequency][0]
        found = [other for other in found if not is_harmonic(1 / other, length, 4)]
        found += [length] * (len(found) < most)
    return found


def _spectrum(times: _Values, values: _Values) -> _Spectrum | None:
    span = times[-1] - times[0]
    step = max(1.0, span / _MOST_POINTS)
    count = round(span / step) + 1
    if min(count, len(times)) < 12:
        return None
    # Spikes would raise the whole background, and hide the lines.
    low, middle, high = np.quantile(values, [0.2, 0.5, 0.8])
    if high > low:
        values = np.clip(values, middle - 2 * (high - low), middle + 2 * (high - low))
    cells = np.round((times - times[0]) / step).astype(int)
    sizes = np.bincount(cells)
    centres, means = (
        np.bincount(cells, a)[sizes > 0] / sizes[sizes > 0] for a in (times, values)
    )
    # Differences flatten the spectrum of a wandering series, and remove a trend.
    changes = np.diff(np.interp(times[0] + step * np.arange(count), centres, means))
    if np.var(np.diff(changes)) < 0.1 * np.var(changes):
        changes = np.diff(changes, prepend=changes[0])  # for a slope that wanders too
    edge = (
        np.minimum(np.arange(count - 1) + 0.5, count - 1.5 - np.arange(count - 1)) / count
    )
    taper = np.sin(np.pi / 2 * np.minimum(edge / 0.15, 1)) ** 2
    size = 2 * scipy.fft.next_fast_len(_OVERSAMPLING * count // 2)
    power = np.abs(np.fft.rfft(taper * (changes - changes.mean()), size)) ** 2
    if power.max() <= 1e-12 * count * np.sum(changes**2):
        return None

    # In bins of the unpadded transform, which are about independent.
    bins, knots = np.arange(len(power)) * count / size, np.geomspace(1, count / 2, 60)

    def background(halves: _Values) -> tuple[_Values, _Values]:
        lows = np.searchsorted(bins, np.maximum(knots - halves, 1))
        highs = np.searchsorted(bins, knots + halves)
        medians = [
            np.median(power[low:high]) for low, high in zip(lows, highs, strict=True)
        ]
        return np.array(medians) / math.log(2), (highs - lows) / _OVERSAMPLING

    # A wide window sees round a broad peak, and a narrow one follows a steep slope.
    wide, _ = background(np.maximum(0.6 * knots, 12))
    narrow, sizes = background(
        np.where(knots < 8, 12, np.clip(0.6 * knots, 0, np.maximum(0.15 * knots, 16)))
    )
    leakage = power.max() * (1e-5 * (knots / count) ** 2 + 1e-8)
    power = power / np.exp(
        np.interp(bins, knots, np.log(np.max([wide, narrow, leakage], axis=0)))
    )
    # A median of few bins is itself uncertain, which gives the ratio a heavier tail.
    freedom = np.interp(bins, knots, 0.45 * np.maximum(sizes, 16))
    surprise = freedom * np.log1p(power / freedom)
    return _Spectrum(bins / (count * step), surprise, power, 1 / (count * step))


def _combined(spectra: Sequence[_Spectrum]) -> _Spectrum:
    finest = min(spectra, key=lambda spectrum: spectrum.resolution)

    def on_finest(part: int) -> np.ndarray:
        return np.array(
            [np.interp(finest.frequencies, s.frequencies, s[part]) for s in spectra]
        )

    surprises = on_finest(1)
    # Series that move together are not independent evidence, so their sum is discounted.
    joint = _together(surprises) / len(spectra) ** 0.25
    surprise = np.maximum(joint, surprises.max(axis=0) - math.log(len(spectra)))
    return finest._replace(surprise=surprise, power=on_finest(2).mean(axis=0))


def _together(surprises: np.ndarray) -> np.ndarray:
    """Fisher's combination of independent tests, along the first axis."""
    chance = scipy.special.gammaincc(len(surprises), surprises.sum(axis=0))
    return np.asarray(-np.log(np.maximum(chance, 1e-300)))
