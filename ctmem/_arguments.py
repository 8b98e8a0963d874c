"""Checks of constructor arguments, with errors that name the argument."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Timescales = tuple[float | int, float | int]
DEFAULT_TIMESCALES = (1.0, 1000.0)


def _plain(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python one. Settings are fixed, so none may be traced."""
    return value.item() if getattr(value, "shape", None) == () else value


def as_size(name: str, value: Any, minimum: int = 1) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}, got {value!r}."
        )
    return int(value)


def as_fraction(name: str, value: Any) -> float:
    value = _plain(value)
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be a number from 0 to 1, got {value!r}.")
    return float(value)


def as_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    value = _plain(value)
    is_finite = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
    if not is_finite or (value == 0 and not or_zero):
        raise ValueError(
            f"`{name}` must be a positive number{' or 0' * or_zero}, got {value!r}."
        )
    return float(value)


def check_option(name: str, value: Any, options: Sequence[Any]) -> None:
    value = _plain(value)
    if not any(type(value) is type(option) and value == option for option in options):
        listed = ", ".join(map(repr, options))
        raise ValueError(f"`{name}` must be one of {listed}, got {value!r}.")


def as_timescales(timescales: Any) -> tuple[float, float]:
    values = np.asarray(timescales)
    is_pair = values.shape == (2,) and values.dtype.kind in "iuf"
    if not is_pair or not 0 < values[0] <= values[1] < math.inf:
        raise ValueError(
            "`timescales` must be two numbers (shortest, longest) in the unit of `dt`, "
            f"with 0 < shortest <= longest, got {timescales!r}."
        )
    return float(values[0]), float(values[1])


def as_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The dtype of new parameters: JAX's default float unless one is asked for."""
    if dtype is None:
        return jax.dtypes.canonicalize_dtype(float)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"`dtype` must be a real floating type, got {dtype!r}.")
    if jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype):
        raise ValueError(
            f"`dtype` is {np.dtype(dtype)}, which needs "
            '`jax.config.update("jax_enable_x64", True)`.'
        )
    return np.dtype(dtype)
