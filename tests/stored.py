"""One small model of each kind. `files/` holds them as each format version wrote them, with
their outputs, and those never change. `python -m tests.stored FOLDER` writes a new set.
"""

import pathlib
import sys

import equinox as eqx
import jax.random as jr
import numpy as np

import ctmem

from . import plants
from .cases import CASES, with_open_gates
from .helpers import random_rows

FOLDER = pathlib.Path(__file__).with_name("files")
KEY = jr.key(0)


def _logs():
    us = plants.noise(200, 3)
    return 2 * plants.run(us) + 1, us


def _stream():
    layer = ctmem.FractionalMemory(3, 2, 4, key=KEY)
    method = ctmem.ODE(interpolation="linear")
    return layer, layer.final_state(*random_rows(1, 4)[:2], method=method)


def _sequential():
    dense = ctmem.LinearMemory(ctmem.DenseGenerator(plants.J), 3, 2, key=KEY)
    stack = ctmem.Stack(2, 2, 2, width=2, depth=1, bidirectional=True, dropout=0.1, key=KEY)
    return eqx.nn.inference_mode(eqx.nn.Sequential([dense, stack]))


MODELS = {case.name: case.make for case in CASES if case.name != "own-generator"} | {
    "dmdc": lambda: with_open_gates(ctmem.DMDcMemory.from_data(*_logs(), 0.5, key=KEY)),
    "dmdc-fit": lambda: ctmem.dmdc(*_logs()),
    "sequential": _sequential,
    "stream": _stream,
}


def outputs(model):
    us, dt, _, _ = random_rows(0, 6)
    if isinstance(model, ctmem.DMDcFit):
        return model.simulate(us, model.warm_up(*_logs()))
    if isinstance(model, ctmem.DMDcMemory):
        return np.asarray(model(us, dt, model.warm_up(us[:, :1], us, dt)))
    if isinstance(model, tuple):
        return np.asarray(
            model[0](us, dt, model[1], method=ctmem.ODE(interpolation="linear"))
        )
    return np.asarray(model(us) if isinstance(model, eqx.nn.Sequential) else model(us, dt))


if __name__ == "__main__":
    for name, make in MODELS.items():
        path = pathlib.Path(sys.argv[1], f"{name}.safetensors")
        if not path.exists():
            ctmem.save(path, model := make())
            np.savetxt(path.with_suffix(".txt"), outputs(model).ravel(), "%.8g")
