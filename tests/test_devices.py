import os
import pathlib
import socket
import subprocess
import sys

import jax.random as jr
import numpy as np
import pytest

import ctmem

from .helpers import assert_close


def outputs(devices, *argument_lists):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.several_devices", *map(str, arguments)],
            cwd=pathlib.Path(__file__).parents[1],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for arguments in argument_lists
    ]
    try:
        printed = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return printed


@pytest.mark.slow
def test_four_devices_agree_with_one():
    forecasts = (np.float64(outputs(count, [])[0].split()) for count in (4, 1))
    assert_close(*forecasts, 1e-4)


@pytest.mark.slow
def test_two_processes_agree_with_one_device():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    outputs(2, [port, 0], [port, 1])


@pytest.mark.parametrize("kind", [ctmem.FractionalMemory, ctmem.DMDcMemory])
def test_only_linear_layers_split_their_rows(kind):
    with pytest.raises(ValueError, match="`axis_name`"):
        kind(1, 1, 4, key=jr.key(0))(np.ones((4, 1)), method=ctmem.Exact(axis_name="time"))
