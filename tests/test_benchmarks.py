import functools

import equinox as eqx
import jax.random as jr
import numpy as np
import pytest

import ctmem
from benchmarks import data, rivals
from benchmarks.__main__ import main

from . import reference
from .helpers import assert_close, random_rows

KEY = jr.key(0)
SPECTRAL = functools.partial(ctmem.SpectralMemory, defective_fraction=0)


@pytest.mark.parametrize(
    ("rival", "kind", "even"),
    [
        (rivals.AssociativeScan, SPECTRAL, True),
        (rivals.AssociativeScan, SPECTRAL, False),
        (functools.partial(rivals.DiffraxSolves, tolerance=1e-7), SPECTRAL, False),
        (rivals.BankConvolution, ctmem.FractionalMemory, True),
        (rivals.BankScan, ctmem.FractionalMemory, False),
        (rivals.DenseScan, ctmem.CyclicMemory, True),
        (rivals.DenseScan, ctmem.CyclicMemory, False),
    ],
)
def test_a_rival_computes_the_same_layer(rival, kind, even):
    layer = kind(3, 3, 8, key=KEY)
    us, dt, _, _ = random_rows(0, 7)
    dt = 0.5 if even else dt
    assert_close(eqx.filter_jit(rival(layer))(us, dt), reference.run(layer, us, dt), 1e-5)


def test_the_speed_table(capsys):
    main(
        [
            "speed",
            "--family",
            "spectral",
            "--steps",
            "uneven",
            "--shape",
            "2",
            "4",
            "2",
            "4",
            "--repeats",
            "1",
        ]
    )
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[1] for row in rows] == ["ctmem", "associative scan"]
    assert float(rows[1][4]) > 0


def test_means_over_seconds():
    ys, us = np.array([[1.0], [3], [5], [7]]), np.array([[2.0], [4], [6], [8]])
    log = data.in_seconds(data.Log(ys, us, np.array([0, 0.5, 0.5, 2.2])))
    np.testing.assert_array_equal(np.hstack(log[:2]), [[2, 3], [5, 6], [np.nan, 8], [7, 8]])


def test_a_missing_data_set_is_named(tmp_path):
    with pytest.raises(SystemExit, match="silverbox"):
        main(["plant", "silverbox", "--data-dir", str(tmp_path)])
