"""Continuous-time memory layers for JAX."""

import importlib as _importlib

from ._analysis import frequency_response as frequency_response
from ._analysis import impulse_response as impulse_response
from ._analysis import modes as modes
from ._analysis import spectral_radius as spectral_radius
from ._analysis import steady_state as steady_state
from ._analysis import step_response as step_response
from ._devices import shard_vmap as shard_vmap
from ._engine.history import HistoryState as HistoryState
from ._engine.interpolation import InterpolatedState as InterpolatedState
from ._engine.method import Exact as Exact
from ._engine.ode import ODE as ODE
from ._engine.state import LinearState as LinearState
from ._engine.system import StateSpace as StateSpace
from ._files.file import load as load
from ._files.file import save as save
from ._filter import Belief as Belief
from ._filter import Filtered as Filtered
from ._filter import KalmanFilter as KalmanFilter
from ._generators.bank import ModeBank as ModeBank
from ._generators.bank import fractional_coefficient as fractional_coefficient
from ._generators.base import AbstractGenerator as AbstractGenerator
from ._generators.block_diagonal import BlockDiagonal as BlockDiagonal
from ._generators.chain import RefractoryChain as RefractoryChain
from ._generators.cycle import CycleSpectrum as CycleSpectrum
from ._generators.cycle import MarkovCycle as MarkovCycle
from ._generators.dense import DenseGenerator as DenseGenerator
from ._generators.discretize import discretize as discretize
from ._generators.dissipative import DissipativeGenerator as DissipativeGenerator
from ._generators.flow import AbstractFlow as AbstractFlow
from ._generators.pairs import ModePairs as ModePairs
from ._identify.dmdc import DMDcFit as DMDcFit
from ._identify.dmdc import dmdc as dmdc
from ._layers.base import AbstractMemory as AbstractMemory
from ._layers.bidirectional import Bidirectional as Bidirectional
from ._layers.block import Block as Block
from ._layers.cyclic import CyclicMemory as CyclicMemory
from ._layers.dmdc import DMDcMemory as DMDcMemory
from ._layers.fractional import FractionalMemory as FractionalMemory
from ._layers.fractional_rnn import FractionalRNN as FractionalRNN
from ._layers.linear import AbstractLinearMemory as AbstractLinearMemory
from ._layers.linear import LinearMemory as LinearMemory
from ._layers.spectral import SpectralMemory as SpectralMemory
from ._layers.stack import Stack as Stack
from ._modes import ModeTable as ModeTable
from ._penalties import damping_penalty as damping_penalty
from ._penalties import envelope_penalty as envelope_penalty
from ._penalties import frequency_cap_penalty as frequency_cap_penalty
from ._penalties import spectral_radius_penalty as spectral_radius_penalty
from ._stability import project_stable as project_stable
from ._stability import stability_penalty as stability_penalty
from ._stepper import Stepper as Stepper
from ._time import Queries as Queries
from ._time import intervals as intervals
from ._time import locate as locate
from ._time import shift_inputs as shift_inputs
from ._train.loop import DivergenceError as DivergenceError
from ._train.loop import History as History
from ._train.loop import minimise as minimise
from ._train.windows import train as train
from ._weight_decay import weight_decay_mask as weight_decay_mask


def __getattr__(name: str) -> object:
    # These load Matplotlib and pandas, so they wait until they are asked for.
    if name in ("plot", "forecast"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
