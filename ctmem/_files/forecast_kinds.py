"""The stored names of a forecaster's parts, apart from the rest since they load pandas."""

from ..forecast._clock import Cadence, Clock
from ..forecast._features import Channels
from ..forecast._fitted import Fitted, History
from ..forecast._forecaster import Forecaster
from ..forecast._known import Known
from ..forecast._memory import Memory, Reading
from ..forecast._model import Filter, Model, State
from ..forecast._network import Network
from ..forecast._readout import Readout
from ..forecast._spread import Spread
from ..forecast._table import Columns, Table
from .tree import Kind

KINDS = {
    "Forecaster": Kind(Forecaster),
    "forecast.Fitted": Kind(Fitted),
    "forecast.Columns": Kind(Columns),
    "forecast.Clock": Kind(Clock),
    "forecast.Cadence": Kind(Cadence),
    "forecast.Model": Kind(Model),
    "forecast.Filter": Kind(Filter),
    "forecast.Memory": Kind(Memory),
    "forecast.Known": Kind(Known),
    "forecast.Channels": Kind(Channels),
    "forecast.Readout": Kind(Readout),
    "forecast.Network": Kind(Network),
    "forecast.Spread": Kind(Spread),
    "forecast.History": Kind(History),
    "forecast.State": Kind(State),
    "forecast.Reading": Kind(Reading),
    "forecast.Table": Kind(Table),
}
