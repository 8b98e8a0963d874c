"""Model files: safetensors, with the model's description in its metadata."""

import hashlib
import json
import os
import sys
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .._writing import write_whole
from .kinds import KINDS
from .migrations import migrated
from .tree import FormatError, Kind, decode, encode

_VERSION = 2


def save(path: str | os.PathLike, model: Any) -> None:
    """Writes a model to one file. A write that fails leaves any old file whole.

    **Arguments:**

    - `path`: the file, by convention `*.safetensors`.
    - `model`: any layer, stack, generator, state, DMDc fit or forecaster; a tuple, list or
        dictionary of those; or a module of your own, which [`ctmem.load`][] then needs a
        skeleton for.

    !!! example

        ```python
        ctmem.save("model.safetensors", ctmem.Stack(3, 2, 16, key=jr.key(0)))
        model = ctmem.load("model.safetensors")
        ```
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"`path` comes first and must be a path, got {type(path).__name__}."
        )
    description, arrays = encode(model, _kinds("ctmem.forecast" in sys.modules))
    for name, array in arrays.items():
        if array.dtype.kind in "OSUmM" or array.dtype == np.complex128:
            raise ValueError(
                f"A model file cannot hold `{name}`, an array of {array.dtype}."
            )
    text = json.dumps(description, separators=(",", ":"))
    metadata = {"ctmem": str(_VERSION), "model": text, "sha256": _checksum(text, arrays)}
    write_whole(path, safetensors.numpy.save(arrays, metadata))


def load(path: str | os.PathLike, like: Any = None) -> Any:
    """Reads what [`ctmem.save`][] wrote, bit for bit. It runs no code from the file.

    **Arguments:**

    - `path`: the file.
    - `like`: needed only for a module of your own: one of the same structure and shapes,
        which may come from `eqx.filter_eval_shape`. It supplies the classes and the
        functions, and the file supplies all arrays and plain settings.

    !!! example

        ```python
        ctmem.save("own.safetensors", eqx.nn.GRUCell(3, 8, key=jr.key(0)))
        cell = ctmem.load("own.safetensors", like=eqx.nn.GRUCell(3, 8, key=jr.key(1)))
        ```
    """
    name = os.fspath(path)
    with open(name, "rb"):  # for the usual errors, which name the file
        pass
    try:
        with safetensors.safe_open(name, "numpy") as file:
            metadata = file.metadata() or {}
            if "ctmem" not in metadata:
                raise FormatError("is a safetensors file, but not one from `ctmem.save`")
            if (version := int(metadata["ctmem"])) > _VERSION:
                raise FormatError(
                    f"has format {version}, and this ctmem reads up to {_VERSION}. "
                    "Upgrade it"
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if _checksum(metadata["model"], arrays) != metadata["sha256"]:
            raise FormatError("is damaged: its contents do not match their checksum")
        text = metadata["model"]
        return decode(
            migrated(text, arrays, version), arrays, _kinds('"Forecaster"' in text), like
        )
    except FormatError as error:
        raise ValueError(f"{name} {error}.") from None
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{name} is not a ctmem model, or is cut short ({error})."
        ) from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{name} does not describe a valid model ({error!r}).") from error


def _kinds(with_forecaster: bool) -> dict[str, Kind]:
    if not with_forecaster:
        return KINDS
    from . import forecast_kinds

    return KINDS | forecast_kinds.KINDS


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.name}{list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
