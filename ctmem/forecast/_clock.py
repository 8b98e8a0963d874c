"""Between a table's time stamps and plain numbers."""

import datetime
import math
import numbers
import re
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ._dates import as_times, compact_format

Offsets = Float[np.ndarray, " _"]
DAY, YEAR = 86400.0, 365.2425 * 86400.0
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# pandas has no such lengths. These are their longest, so that the last one is reached.
_LONG_UNITS = {r"y|yrs?|years?": 366, r"mo|mon|months?": 31, r"w|wks?|weeks?": 7}
_MOST_STEPS = 100_000


def as_horizon(horizon: Any) -> tuple[float, bool]:
    """Its length, and whether that is in seconds or in the unit of a numeric time."""
    length, is_duration = math.nan, True
    if isinstance(horizon, datetime.timedelta | np.timedelta64):
        length = pd.Timedelta(horizon) / pd.Timedelta(1, "s")
    elif isinstance(horizon, str | numbers.Real) and not isinstance(horizon, bool):
        try:
            length, is_duration = float(horizon), False
        except ValueError:
            length = _seconds(str(horizon).strip())
    if not 0 < length < math.inf:
        raise ValueError(
            "`horizon` must be a positive length such as '90min', '48h', '14D', '6 months' "
            f"or '2 years', or a number for numeric time. Got {horizon!r}."
        )
    return length, is_duration


def _seconds(text: str) -> float:
    for names, days in _LONG_UNITS.items():
        if match := re.fullmatch(rf"(\d+\.?\d*) *({names})", text, re.IGNORECASE):
            count = float(match[1])
            mean = 7 if days == 7 else YEAR / DAY / (12 if days == 31 else 1)
            return DAY * min(count * days, math.ceil(count * mean) + 2)
    try:
        # A capital M would be read as minutes, where months are as likely meant.
        spelled = re.sub(r"(?<=[\d ])d\b", "D", text.lower())
        return (
            math.nan if text.endswith("M") else pd.Timedelta(spelled) / pd.Timedelta(1, "s")
        )
    except ValueError:
        return math.nan


class Clock(NamedTuple):
    """Counts ticks from an origin in float64, which keeps what the stamps resolve.

    For dates a tick is a NumPy `unit`. For numbers that is None, and a tick is 1.
    """

    origin: int | float
    unit: str | None
    zone: str | int | None  # a name, or seconds east of UTC
    epoch_unit: str | None  # or the format, of numbers that stand for dates

    @classmethod
    def of(cls, times: pd.Series, is_duration: bool) -> "Clock":
        """For what `as_times` gives, and a horizon of this kind."""
        epoch_unit = None
        if times.dtype.kind != "M" and is_duration:
            epoch_unit = compact_format(times) or _epoch_unit(times)
            times = _from_epoch(times, epoch_unit)
        if times.dtype.kind != "M":
            return cls(times.min().item(), None, None, None)
        if not is_duration:
            raise ValueError(
                f"The column {times.name!r} holds dates, so `horizon` needs a unit, as in "
                "'48h' or '14D'."
            )
        unit, zone = "ns" if times.dt.nanosecond.any() else "us", times.dt.tz
        if zone is not None:
            name = getattr(zone, "key", None) or getattr(zone, "zone", None)
            zone = name or int(times.max().utcoffset().total_seconds())
        return cls(int(_ticks(times, unit).min()), unit, zone, epoch_unit)

    @property
    def second(self) -> float:
        """The ticks in a second, or in one unit of numeric time."""
        return float(_PER_SECOND[self.unit]) if self.unit else 1.0

    def offsets(self, values: Any, name: str) -> Offsets:
        """Dates without a zone are taken to be in the clock's."""
        times = as_times(pd.Series(values, name=name))
        if times.dtype.kind != "M" and self.epoch_unit:
            times = _from_epoch(times, self.epoch_unit)
        if (times.dtype.kind == "M") != bool(self.unit):
            kind = "dates" if self.unit else "numbers"
            raise ValueError(f"{name!r} must hold {kind}, as the model's times do.")
        if self.unit is None:
            return np.asarray(times.to_numpy() - self.origin, float)
        if times.dt.tz is None and self.zone is not None:
            times = times.dt.tz_localize(self._zone())
        elif times.dt.tz is not None and self.zone is None:
            raise ValueError(f"{name!r} has a time zone, and the model's times have none.")
        return (_ticks(times, self.unit) - self.origin).astype(float)

    def stamps(self, offsets: Offsets) -> pd.Index:
        is_whole = isinstance(self.origin, int) and bool(np.all(offsets % 1 == 0))
        if self.unit is None and not is_whole:
            return pd.Index(self.origin + offsets)
        ticks = self.origin + np.round(offsets).astype(np.int64)
        if self.unit is None:
            return pd.Index(ticks)
        index = pd.DatetimeIndex(ticks.view(f"M8[{self.unit}]"))
        return (
            index
            if self.zone is None
            else index.tz_localize("UTC").tz_convert(self._zone())
        )

    def length(self, ticks: float) -> Any:
        """As a Timedelta, or a number."""
        return pd.Timedelta(round(ticks), self.unit) if self.unit else ticks  # pyright: ignore[reportArgumentType]

    def describe(self, ticks: float) -> str:
        if self.unit is None:
            return f"{ticks:.6g}"
        seconds = ticks / self.second
        units = [
            ("year", YEAR),
            ("day", DAY),
            ("hour", 3600),
            ("minute", 60),
            ("second", 1),
        ]
        name, size = next((unit for unit in units if seconds >= 0.999 * unit[1]), units[-1])
        count = f"{seconds / size:.4g}"
        return f"{count} {name}{'s' * (count != '1')}"

    def _zone(self) -> datetime.tzinfo:
        if isinstance(self.zone, str):
            return zoneinfo.ZoneInfo(self.zone)
        return datetime.timezone(datetime.timedelta(seconds=self.zone or 0))


class Cadence(NamedTuple):
    """How the times of a default forecast follow one another."""

    step: float  # in ticks
    months: int  # the step in calendar months, or 0
    skips_weekends: bool

    @classmethod
    def of(cls, clock: Clock, offsets: Offsets, gaps: Offsets) -> "Cadence":
        # Where stamps come in bursts, the median gap is one inside a burst.
        step = float(
            np.median(gaps) if 20 * np.median(gaps) > np.mean(gaps) else np.mean(gaps)
        )
        if clock.unit is None:
            return cls(float(f"{step:.10g}"), 0, False)
        stamps: Any = clock.stamps(offsets[-10_000:])
        days = step / clock.second / DAY
        # The first or the last business day of each month is monthly too.
        is_monthly = days >= 28 and np.ptp(stamps.day) <= 5
        is_long = np.ptp(offsets) > 14 * DAY * clock.second
        skips = days <= 1 and is_long and set(stamps.day_of_week) == set(range(5))
        return cls(step, round(days * DAY / YEAR * 12) * bool(is_monthly), bool(skips))

    def after(self, clock: Clock, end: float, horizon: float, past: Offsets) -> Offsets:
        """The times after `end`, up to the horizon, and at least one. The `past` tells
        the 28th of each month from its end.
        """
        if self.months:
            return self._every_month(clock, end, horizon, past)
        offsets = self._every_day(clock, end, horizon)
        if not self.skips_weekends:
            return offsets
        later = self._every_day(clock, end, horizon + 3 * DAY * clock.second)
        stamps: Any = clock.stamps(later)
        later = later[stamps.day_of_week < 5]
        return later[: max(np.sum(later <= offsets[-1]), 1)]

    def _every_day(self, clock: Clock, end: float, horizon: float) -> Offsets:
        step = self.step * math.ceil(horizon / self.step / _MOST_STEPS)
        counts = np.arange(1, max(math.floor(horizon / step + 1e-6), 1) + 1)
        days = step / clock.second / DAY
        if clock.zone is None or days % 1 or horizon < step:
            return end + min(step, horizon) * counts
        return _on_the_wall_clock(
            clock, end, lambda last: last + pd.to_timedelta(days * counts, unit="D")
        )

    def _every_month(
        self, clock: Clock, end: float, horizon: float, past: Offsets
    ) -> Offsets:
        count = max(math.floor(horizon / clock.second / YEAR * 12 / self.months + 0.1), 1)
        stamps: Any = clock.stamps(past)

        def later(last: Any) -> pd.DatetimeIndex:
            steps = (pd.DateOffset(months=self.months * (k + 1)) for k in range(count))
            dates = pd.DatetimeIndex([last + step for step in steps])
            is_fixed_day = np.ptp(stamps.day) == 0 and not stamps.is_month_end.all()
            is_end = last.days_in_month - last.day < 3 and not is_fixed_day
            return dates + pd.offsets.MonthEnd(0) if is_end else dates

        return _on_the_wall_clock(clock, end, later)


def _on_the_wall_clock(clock: Clock, end: float, later: Callable[[Any], Any]) -> Offsets:
    """`later(end)` in local time, so that the time of day holds across its changes."""
    last: Any = clock.stamps(np.array([end]))[0]
    dates = later(last.tz_localize(None))
    summer = np.ones(len(dates), bool)
    zoned = dates.tz_localize(last.tz, ambiguous=summer, nonexistent="shift_forward")
    return clock.offsets(zoned, "time")


def _ticks(times: pd.Series, unit: str) -> np.ndarray:
    index = pd.DatetimeIndex(times)
    return (
        (index if index.tz is None else index.tz_convert(None))
        .to_numpy(f"M8[{unit}]")
        .view(np.int64)
    )


def _epoch_unit(times: pd.Series) -> str:
    """The one unit in which the numbers are Unix times between 1973 and 2128."""
    for unit, count in _PER_SECOND.items():
        if times.min() >= 1e8 * count and times.max() < 5e9 * count:
            return unit
    raise ValueError(
        f"The column {times.name!r} holds numbers such as {times.iloc[0]}, so `horizon` "
        "must be a number in the same unit. If they stand for dates, save them as dates."
    )


def _from_epoch(times: pd.Series, unit: str) -> pd.Series:
    if unit not in _PER_SECOND:
        return pd.to_datetime(times.astype(str), format=unit)
    if times.dtype.kind == "f" and unit != "ns":
        # A float64 resolves no more, and its rounding would pass for nanoseconds.
        times, unit = (times * (1e6 / _PER_SECOND[unit])).round().astype(np.int64), "us"
    return pd.to_datetime(times, unit=unit, utc=True)  # pyright: ignore[reportArgumentType]
