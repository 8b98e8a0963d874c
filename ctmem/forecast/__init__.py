"""Forecasts of unevenly sampled series, from tables."""

from ._forecaster import Forecaster as Forecaster
from ._reading import read_table as read_table
