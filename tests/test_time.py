import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ctmem

DAYS = np.array(["2024-02-27", "2024-02-28", "2024-03-01"], "datetime64[D]")
# Clocks there went forward an hour at 02:00.
LOCAL = pd.to_datetime(["2024-03-31 01:00", "2024-03-31 04:00"]).tz_localize(
    "Europe/Berlin"
)


@pytest.mark.parametrize(
    ("times", "options", "expected"),
    [
        ([1.7e9, 1.7e9 + 0.25, 1.7e9 + 0.25], {}, [0, 0.25, 0]),
        (np.array([0, 1, 4]) + 1_700_000_000_000_000_001, {}, [0, 1, 3]),
        (np.array([-(2**63), 2**63 - 1]), {}, [0, 2.0**64]),
        (np.int8([-100, 100]), {}, [0, 200]),
        (np.uint64([2**60 + 1, 2**60 + 3]), {"previous": 2**60}, [1, 2]),
        ([1000, 3000], {"previous": 500.0, "unit": 1000}, [0.5, 2]),
        (jnp.array([1.0, 3.0]), {}, [0, 2]),
        ([], {}, []),
        (DAYS, {}, [0, 86400, 172800]),
        (
            DAYS,
            {"unit": "h", "previous": np.datetime64("2024-02-26T23:30")},
            [0.5, 24, 48],
        ),
        (DAYS, {"unit": datetime.timedelta(days=2)}, [0, 0.5, 1]),
        (
            DAYS.tolist(),
            {"unit": "D", "previous": datetime.date(2024, 2, 20)},
            [7, 1, 2],
        ),
        (DAYS.astype("datetime64[M]"), {"unit": "D"}, [0, 0, 29]),
        (DAYS - DAYS[0], {"unit": "D"}, [0, 1, 2]),
        (DAYS[0] + np.array([0, 1], "timedelta64[ns]"), {"unit": "ns"}, [0, 1]),
        (pd.Series(DAYS), {"unit": pd.Timedelta("12h")}, [0, 2, 4]),
        (pd.Series(LOCAL), {"unit": "h", "previous": LOCAL[0]}, [0, 2]),
        (list(LOCAL.to_pydatetime()), {"unit": "h"}, [0, 2]),
        ([np.nan, 1, np.nan, 5], {"mask": np.array([0, 1, 0, 1], bool)}, [0, 0, 0, 4]),
        ([5, 7, 1, 2], {"reset": np.array([0, 0, 1, 0], bool)}, [0, 2, 0, 1]),
        (
            [5, 9, 1, 2],
            {
                "mask": np.array([1, 0, 1, 1], bool),
                "reset": np.array([0, 1, 0, 0], bool),
            },
            [0, 0, 0, 1],
        ),
    ],
)
def test_intervals(times, options, expected):
    steps = ctmem.intervals(times, **options)
    assert steps.dtype == np.float64
    assert steps.tolist() == expected


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ([1, 3, 2], {}, "from 3 to 2 at row 2"),
        (np.uint8([3, 2]), {}, "must not decrease"),
        ([1, 2], {"previous": 5}, "from 5 to 1 at row 0"),
        ([1, np.nan], {}, "nan at row 1"),
        (np.array(["2024", "NaT"], "datetime64[s]"), {}, "NaT at row 1"),
        (["2024-01-01"], {}, "numbers or dates"),
        ([[1, 2]], {}, "shape"),
        (DAYS, {"previous": 3}, "`previous`"),
        ([1, 2], {"previous": [0, 1]}, "`previous`"),
        (DAYS, {"unit": "M"}, "`unit`"),
        (DAYS, {"unit": 60}, "`unit`"),
        ([1, 2], {"unit": "h"}, "`unit`"),
    ],
)
def test_bad_stamps_are_named(times, options, message):
    with pytest.raises(ValueError, match=message):
        ctmem.intervals(times, **options)


def test_stamps_must_not_be_traced():
    with pytest.raises(ValueError, match="outside `jit`"):
        jax.jit(ctmem.intervals)(jnp.arange(3.0))


def test_shift_inputs():
    us = np.array([[1.0, 2.0], [3.0, 4.0]])
    assert ctmem.shift_inputs(us).tolist() == [[0, 0], [1, 2]]
    assert ctmem.shift_inputs(us, us[1]).tolist() == [[3, 4], [1, 2]]
