"""The fixed numbers of a DMDc layer, and its random start."""

import math
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from .._records import Scaling

_Numbers = tuple[float, ...]


class Frame(NamedTuple):
    """The fixed numbers that make a layer's parameters of order 1."""

    input_offset: _Numbers
    input_scale: _Numbers
    output_offset: _Numbers
    output_scale: _Numbers
    centre: _Numbers  # the mean state
    rates: _Numbers  # per time unit, the drive that moves each state by about 1
    noise: _Numbers  # for `warm_up`, the variance of each scaled output's error
    disturbance: float  # and the share of a state's variance that no input explains


def rotations(size: int, slowest: float) -> Float[np.ndarray, "states states"]:
    """Damped rotations over the timescales, and one decay if `size` is odd."""
    speeds = np.geomspace(slowest, 1, size // 2)
    blocks = [[[-speed / 2, -speed], [speed, -speed / 2]] for speed in speeds]
    return scipy.linalg.block_diag(*blocks, *[[[-math.sqrt(slowest)]]] * (size % 2))


def drive_rates(
    J: Float[np.ndarray, "states states"], slowest: float
) -> Float[np.ndarray, " states"]:
    """Between a state's decay rate, which limits a resonance, and its whole speed."""
    decay, speed = np.abs(np.diag(J)), np.linalg.norm(J, axis=1)
    return np.maximum(np.sqrt(np.maximum(decay, speed / 100) * speed), slowest)


def make_frame(
    inputs: Scaling, outputs: Scaling, centre: np.ndarray, rates: np.ndarray
) -> Frame:
    noise = np.full(len(outputs.scale), 0.01)
    numbers = [tuple(a.tolist()) for a in (*inputs, *outputs, centre, rates, noise)]
    return Frame._make([*numbers, 0.01])


def plain_frame(J: np.ndarray, in_size: int, out_size: int) -> Frame:
    inputs, outputs = map(Scaling.identity, (in_size, out_size))
    return make_frame(inputs, outputs, np.zeros(len(J)), drive_rates(J, 0.0))
