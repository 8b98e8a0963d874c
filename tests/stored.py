"""One small model of each kind. `files/` holds them as each format version wrote them, with
their outputs, and those never change. `python -m tests.stored FOLDER` writes a new set.
"""

import copy
import pathlib
import sys

import equinox as eqx
import jax.random as jr
import numpy as np
import pandas as pd

import ctmem
from ctmem.forecast import Forecaster
from ctmem.forecast._fitted import history_of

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


def _forecaster():
    times = pd.date_range("2024-03-01", periods=80, tz="Europe/Paris")
    price = plants.noise(80)
    sales = 9 + np.arange(80) % 7 - 2 * price + 0.1 * plants.noise(80, seed=1).cumsum()
    table = pd.DataFrame(
        {"day": times, "sales": np.where(np.arange(80) < 73, sales, np.nan)}
    )
    return Forecaster("7D").fit(table.assign(price=price), known="price")


def _panel():
    model = Forecaster(2).fit(plants.leader_and_follower(200, 6), series="id")
    # Only two series' states are kept, so that the file is small.
    history = history_of(model.fitted, plants.leader_and_follower(2, 6))
    model.fitted = model.fitted._replace(history=history)
    return model


MODELS = {case.name: case.make for case in CASES if case.name != "own-generator"} | {
    "dmdc": lambda: with_open_gates(ctmem.DMDcMemory.from_data(*_logs(), 0.5, key=KEY)),
    "dmdc-fit": lambda: ctmem.dmdc(*_logs()),
    "sequential": _sequential,
    "stream": _stream,
    "kalman": lambda: ctmem.KalmanFilter(
        plants.J, plants.noise(3, 4), diffusion=1, noise=1
    ),
    "forecaster": _forecaster,
    "forecaster-network": _panel,
}


def outputs(model):
    us, dt, _, _ = random_rows(0, 6)
    if isinstance(model, Forecaster):
        end = model.predict()["time"].iloc[0]
        row = pd.DataFrame(
            {"day": [end], "time": end, "id": 0, "sales": 9, "price": 1, "a": 1, "b": 0}
        )
        later = (
            copy.deepcopy(model).update(row).predict(at=model.predict()["time"].iloc[-1:])
        )
        return pd.concat([model.predict(), later]).filter(regex="mean|q0").to_numpy()
    if isinstance(model, ctmem.KalmanFilter):
        return np.asarray(model(us, dt).means)
    if isinstance(model, ctmem.DMDcFit):
        return model.simulate(us, model.warm_up(*_logs()))
    if isinstance(model, ctmem.DMDcMemory):
        return np.asarray(
            model(us, dt, model.warm_up(model(_logs()[1], 0.5), _logs()[1], 0.5))
        )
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
