import functools
import shlex

import equinox as eqx
import jax.random as jr
import numpy as np
import pytest

import ctmem
from benchmarks import data
from benchmarks.__main__ import main
from benchmarks.speed import layers, rivals

from . import reference
from .cases import with_open_gates
from .helpers import assert_close, random_rows

KEY = jr.key(0)
SPECTRAL = functools.partial(ctmem.SpectralMemory, defective_fraction=0)


def residual(*sizes, key):
    return with_open_gates(ctmem.DMDcMemory(*sizes, key=key))


@pytest.mark.parametrize(
    ("rival", "kind", "even"),
    [
        (rivals.AssociativeScan, SPECTRAL, True),
        (rivals.AssociativeScan, SPECTRAL, False),
        (functools.partial(rivals.DiffraxSolves, tolerance=1e-7), SPECTRAL, False),
        (rivals.AssociativeScan, functools.partial(SPECTRAL, selective=True), False),
        (rivals.PairConvolution, SPECTRAL, True),
        (
            rivals.StackOfScans,
            functools.partial(ctmem.Stack, width=4, memory=SPECTRAL),
            True,
        ),
        (rivals.ResidualScan, residual, True),
        (rivals.ResidualScan, residual, False),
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


def test_the_rivals_of_masks_resets_and_the_filter():
    layer, (us, dt, mask, reset) = SPECTRAL(3, 3, 8, key=KEY), random_rows(0, 30)
    ys = eqx.filter_jit(rivals.AssociativeScan(layer))(us, dt, mask, reset)
    assert_close(ys, reference.run(layer, us, dt, mask, reset), 1e-5)
    kalman = ctmem.KalmanFilter(ctmem.ModePairs(2), [[1.0, 2.0]], diffusion=1, noise=1)
    means = rivals.kalman_means(kalman.generator.matrix(), np.array([1.0, 2]), us[:, 0], dt)
    assert_close(means, kalman(us[:, :1], dt).means, 1e-4)


def test_the_speed_table(capsys):
    main(shlex.split("speed --family spectral --steps uneven --shape 2 4 2 4 --repeats 1"))
    row = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert row[1:3] == ["(2, 4, 2, 4)", "associative scan"]
    assert float(row[4]) > 0


def test_random_shapes_cover_the_range():
    rng, family = np.random.default_rng(0), layers.FAMILIES["spectral"]
    shapes = np.array([layers.draw_shape(family, False, 2**24, rng) for _ in range(3000)])
    assert list(shapes.min(axis=0)[:3]) == [1, 16, 1]
    assert np.all(shapes.max(axis=0)[:3] > [250, 700_000, 500])


def test_means_over_seconds():
    ys, us = np.array([[1.0], [3], [5], [7]]), np.array([[2.0], [4], [6], [8]])
    log = data.in_seconds(data.Log(ys, us, np.array([0, 0.5, 0.5, 2.2])))
    np.testing.assert_array_equal(np.hstack(log[:2]), [[2, 3], [5, 6], [np.nan, 8], [7, 8]])


def test_a_missing_data_set_is_named(tmp_path):
    with pytest.raises(SystemExit, match="silverbox"):
        main(["plant", "silverbox", "--data-dir", str(tmp_path)])
