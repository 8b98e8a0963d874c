"""The stored names. They and their fields are the file format, and never change without a
migration, wherever the classes move.
"""

from typing import Any

import equinox as eqx
import jax.random as jr

from .._engine.history import HistoryState
from .._engine.interpolation import InterpolatedState, Past
from .._engine.state import LinearState
from .._engine.system import StateSpace
from .._filter import Belief, KalmanFilter
from .._generators.bank import ModeBank
from .._generators.block_diagonal import BlockDiagonal
from .._generators.chain import RefractoryChain
from .._generators.cycle import MarkovCycle
from .._generators.dense import DenseGenerator
from .._generators.dissipative import DissipativeGenerator
from .._generators.pairs import ModePairs
from .._identify.dmdc import DMDcFit
from .._layers.bidirectional import Bidirectional
from .._layers.block import Block
from .._layers.cyclic import CyclicMemory
from .._layers.dmdc import DMDcMemory
from .._layers.fractional import FractionalMemory
from .._layers.fractional_rnn import FractionalRNN
from .._layers.frame import Frame
from .._layers.linear import LinearMemory
from .._layers.perceptron import GatedPerceptron
from .._layers.spectral import Pathway, SpectralMemory
from .._layers.stack import Stack
from .tree import Kind


def _foreign(cls: type, names: tuple[str, ...], make: Any) -> Kind:
    """An Equinox class by its public attributes, so that no version of it is assumed."""

    def from_fields(**fields: Any) -> Any:
        arrays = [
            name
            for name in names
            if name in ("weight", "bias") and fields[name] is not None
        ]
        empty = eqx.filter_eval_shape(lambda: make(**fields))
        # An ensemble has more axes in front.
        shapes = {name: getattr(empty, name).shape for name in arrays}
        if any(
            fields[name].shape[-len(shape) :] != shape for name, shape in shapes.items()
        ):
            raise ValueError(f"The arrays of a {cls.__name__} do not have its sizes.")
        return eqx.tree_at(
            lambda m: [getattr(m, n) for n in arrays], empty, [fields[n] for n in arrays]
        )

    return Kind(cls, lambda module: {n: getattr(module, n) for n in names}, from_fields)


def _linear(weight: Any, bias: Any, in_features: Any, out_features: Any) -> eqx.nn.Linear:
    return eqx.nn.Linear(in_features, out_features, bias is not None, key=jr.key(0))


def _layer_norm(weight: Any, bias: Any, shape: Any, eps: Any) -> eqx.nn.LayerNorm:
    return eqx.nn.LayerNorm(shape, eps, weight is not None, bias is not None)


KINDS = {
    "ModePairs": Kind(ModePairs),
    "RefractoryChain": Kind(RefractoryChain),
    "ModeBank": Kind(ModeBank),
    "MarkovCycle": Kind(MarkovCycle),
    "DenseGenerator": Kind(DenseGenerator),
    "DissipativeGenerator": Kind(DissipativeGenerator),
    "BlockDiagonal": Kind(BlockDiagonal),
    "LinearMemory": Kind(LinearMemory),
    "SpectralMemory": Kind(SpectralMemory),
    "Pathway": Kind(Pathway),
    "FractionalMemory": Kind(FractionalMemory),
    "FractionalRNN": Kind(FractionalRNN),
    "CyclicMemory": Kind(CyclicMemory),
    "DMDcMemory": Kind(DMDcMemory),
    "Frame": Kind(Frame),
    "GatedPerceptron": Kind(GatedPerceptron),
    "DMDcFit": Kind(DMDcFit),
    "Block": Kind(Block),
    "Stack": Kind(Stack),
    "Bidirectional": Kind(Bidirectional),
    "KalmanFilter": Kind(KalmanFilter),
    "Belief": Kind(Belief),
    "StateSpace": Kind(StateSpace),
    "LinearState": Kind(LinearState),
    "HistoryState": Kind(HistoryState),
    "InterpolatedState": Kind(InterpolatedState),
    "Past": Kind(Past),
    "Linear": _foreign(
        eqx.nn.Linear, ("weight", "bias", "in_features", "out_features"), _linear
    ),
    "LayerNorm": _foreign(
        eqx.nn.LayerNorm, ("weight", "bias", "shape", "eps"), _layer_norm
    ),
    "Dropout": _foreign(eqx.nn.Dropout, ("p", "inference"), eqx.nn.Dropout),
    "Sequential": Kind(
        eqx.nn.Sequential, lambda m: {"layers": m.layers}, eqx.nn.Sequential
    ),
}
