import jax.random as jr
import pytest

import ctmem
from benchmarks import rivals
from benchmarks.__main__ import main

from . import reference
from .helpers import assert_close, random_rows


@pytest.mark.parametrize("even", [True, False])
def test_the_associative_scan_computes_the_same_layer(even):
    layer = ctmem.SpectralMemory(3, 3, 8, defective_fraction=0, key=jr.key(0))
    us, dt, _, _ = random_rows(0, 7)
    dt = 0.5 if even else dt
    assert_close(rivals.AssociativeScan(layer)(us, dt), reference.run(layer, us, dt), 1e-5)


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
