"""Continuous-time memory layers for JAX."""

from ._engine.method import Exact as Exact
from ._engine.state import LinearState as LinearState
from ._engine.system import StateSpace as StateSpace
from ._generators.base import AbstractGenerator as AbstractGenerator
from ._generators.block_diagonal import BlockDiagonal as BlockDiagonal
from ._generators.chain import RefractoryChain as RefractoryChain
from ._generators.dense import DenseGenerator as DenseGenerator
from ._generators.discretize import discretize as discretize
from ._generators.flow import AbstractFlow as AbstractFlow
from ._generators.pairs import ModePairs as ModePairs
from ._layers.base import AbstractMemory as AbstractMemory
from ._layers.bidirectional import Bidirectional as Bidirectional
from ._layers.block import Block as Block
from ._layers.linear import AbstractLinearMemory as AbstractLinearMemory
from ._layers.linear import LinearMemory as LinearMemory
from ._layers.spectral import SpectralMemory as SpectralMemory
from ._layers.stack import Stack as Stack
from ._time import intervals as intervals
from ._time import shift_inputs as shift_inputs
from ._weight_decay import weight_decay_mask as weight_decay_mask
