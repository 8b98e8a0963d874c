"""Brings what an older file holds up to the present format."""

import json
from typing import Any

import numpy as np

from .._generators.pairs import frequency_step


def migrated(text: str, arrays: dict[str, np.ndarray], version: int) -> Any:
    """The description, for the `arrays` as this leaves them."""

    def upgrade(node: dict[str, Any]) -> dict[str, Any]:
        if version < 2 and isinstance(node.get("kind"), str) and "fields" in node:
            _to_format_2(node["kind"], node["fields"], arrays)
        return node

    return json.loads(text, object_hook=upgrade)


def _to_format_2(kind: str, fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    if kind == "FractionalMemory":
        fields["zero_past"] = False
    if kind == "ModePairs":
        both, defective = fields["raw_frequency"], fields.pop("num_defective")
        fields["raw_delta"] = None
        if both is not None:  # A filtered tree, such as gradients, may lack it.
            name = both["name"]
            cut = arrays[name].shape[-1] - defective
            rotations, arrays[f"{name}#delta"] = np.split(arrays[name], [cut], axis=-1)
            arrays[name] = (rotations / frequency_step(cut)).astype(rotations.dtype)
            fields["raw_delta"] = both | {"name": f"{name}#delta"}
