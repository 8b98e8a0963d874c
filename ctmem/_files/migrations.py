"""Brings the description in an older file up to the present format."""

import json
from typing import Any

# For each version, the fields that it added, with values under which a model is unchanged.
_ADDED = {
    2: {"ModePairs": {"frequency_step": 1.0}, "FractionalMemory": {"zero_past": False}}
}


def migrated(text: str, version: int) -> Any:
    def complete(node: dict[str, Any]) -> dict[str, Any]:
        for since, added in _ADDED.items():
            for kind, fields in added.items():
                if version < since and node.get("kind") == kind and "fields" in node:
                    node["fields"] |= fields
        return node

    return json.loads(text, object_hook=complete)
