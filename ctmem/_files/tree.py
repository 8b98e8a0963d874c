"""A model as a JSON description and a dictionary of arrays, and back.

It knows no model: it is given a fixed table of stored names. Decoding makes only what is
in that table or in the user's skeleton, and calls no constructor of a stored class.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

_SEQUENCES = {"tuple": tuple, "list": list}
_NOTHING = object()  # for a skeleton that was not given


class Kind(NamedTuple):
    """How one class is stored: as its fields, unless it has these two functions."""

    cls: type
    to_fields: Callable[[Any], dict[str, Any]] | None = None
    from_fields: Callable[..., Any] | None = None


class FormatError(ValueError):
    """A description that cannot become a model. The message is for the user."""


def encode(model: Any, kinds: Mapping[str, Kind]) -> tuple[Any, dict[str, np.ndarray]]:
    names, arrays = {kind.cls: name for name, kind in kinds.items()}, {}

    def store(path: str, array: Any) -> str:
        name = path.lstrip(".") or "array"
        name += f"#{len(arrays)}" * (name in arrays)
        arrays[name] = np.asarray(array, order="C")
        return name

    def each(children: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {name: visit(child, f"{path}.{name}") for name, child in children.items()}

    def visit(node: Any, path: str) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
            return {
                "kind": "key",
                "name": store(path, jr.key_data(node)),
                "impl": str(jr.key_impl(node)),
            }
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            kind = "array" if isinstance(node, jax.Array) else "numpy"
            return {
                "kind": "scalar" if isinstance(node, np.generic) else kind,
                "name": store(path, node),
            }
        if isinstance(node, np.dtype):
            return {"kind": "dtype", "name": node.name}
        if type(node) is complex:
            return {"kind": "complex", "items": [node.real, node.imag]}
        if type(node) in (tuple, list):
            items = [visit(item, f"{path}.{index}") for index, item in enumerate(node)]
            return {"kind": type(node).__name__, "items": items}
        if type(node) is dict:
            items = [[visit(k, path), visit(v, f"{path}.{k}")] for k, v in node.items()]
            return {"kind": "dict", "items": items}
        if (name := names.get(type(node))) is not None:
            return {
                "kind": name,
                "fields": each((kinds[name].to_fields or _fields)(node), path),
            }
        return {
            "kind": "own",
            "class": type(node).__name__,
            "fields": each(_fields(node), path),
        }

    return visit(model, ""), arrays


def decode(
    description: Any,
    arrays: dict[str, np.ndarray],
    kinds: Mapping[str, Kind],
    skeleton: Any,
) -> Any:
    def visit(node: Any, like: Any, path: str) -> Any:
        if not isinstance(node, dict):
            if hasattr(like, "shape") or (node is None and _fields(like)):
                raise _mismatch(path, repr(node), type(like).__name__)
            return node
        kind = node["kind"]
        if kind in ("array", "numpy", "scalar", "key"):
            # Each is taken once, so a small file cannot ask for many copies.
            array = _restore(kind, arrays.pop(node["name"]), node)
            if like is not _NOTHING and getattr(like, "shape", None) != array.shape:
                found = getattr(like, "shape", type(like).__name__)
                raise _mismatch(path, f"an array of shape {array.shape}", found)
            return array
        if kind == "dtype":
            return np.dtype(_DTYPES[node["name"]])
        if kind == "complex":
            return complex(*node["items"])
        if kind in _SEQUENCES:
            items = node["items"]
            # Tuples of settings may differ, since the file's replace them.
            is_twin = isinstance(like, tuple | list) and len(like) == len(items)
            if (
                not is_twin
                and like is not _NOTHING
                and any(isinstance(i, dict) for i in items)
            ):
                raise _mismatch(path, f"a {kind} of {len(items)}", f"{like!r:.40}")
            likes = like if is_twin else [_NOTHING] * len(items)
            pairs = enumerate(zip(items, likes, strict=True))
            return _SEQUENCES[kind](visit(*pair, f"{path}[{k}]") for k, pair in pairs)
        if kind == "dict":
            keyed = {visit(key, _NOTHING, path): value for key, value in node["items"]}
            likes = like if isinstance(like, dict) else {}
            return {
                k: visit(v, likes.get(k, _NOTHING), f"{path}[{k!r}]")
                for k, v in keyed.items()
            }
        return build(node, like, path)

    def build(node: dict, like: Any, path: str) -> Any:
        if node["kind"] == "own":
            if like is _NOTHING:
                raise FormatError(
                    f"holds a {node['class']} at {path}, which is not one of ctmem's own. "
                    "Pass a model of the same structure as `like`"
                )
            kind, name = Kind(type(like)), node["class"]
        elif (kind := kinds.get(name := node["kind"])) is None:
            raise FormatError(
                f"holds a {name!r}, which this version of ctmem does not know"
            )
        likes = {}
        if like is not _NOTHING:
            if type(like) is not kind.cls or (
                node["kind"] == "own" and name != kind.cls.__name__ and _fields(like)
            ):
                raise _mismatch(path, f"a {name}", type(like).__name__)
            likes = (kind.to_fields or _fields)(like)
            if likes.keys() != node["fields"].keys():
                raise _mismatch(path, f"a {name} of {list(node['fields'])}", list(likes))
        fields = {
            field: visit(child, likes.get(field, _NOTHING), f"{path}.{field}")
            for field, child in node["fields"].items()
        }
        if kind.from_fields is not None:
            return kind.from_fields(**fields)
        return _assemble(kind.cls, fields, like)

    return visit(description, _NOTHING if skeleton is None else skeleton, "model")


_DTYPES = {np.dtype(t).name: t for t in (jnp.bfloat16, *"?bhilBHILefdFD")}


def _restore(kind: str, array: np.ndarray, node: dict) -> Any:
    if kind == "key":
        return jr.wrap_key_data(jnp.asarray(array), impl=str(node["impl"]))
    if kind != "array":
        return array[()] if kind == "scalar" else array
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise FormatError(
            f"holds {array.dtype} arrays, which JAX would round. First call "
            '`jax.config.update("jax_enable_x64", True)`'
        )
    return jnp.asarray(array)


def _is_record(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _fields(node: Any) -> dict[str, Any]:
    """A node's named parts. What is neither data nor a pytree, as a function, has none."""
    if dataclasses.is_dataclass(type(node)):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if _is_record(type(node)):
        return node._asdict()
    if isinstance(node, enum.Enum):
        return {"name": node.name}
    if type(node) is functools.partial:
        return {"args": node.args, "keywords": node.keywords}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    fields = {jax.tree_util.keystr(path): child for path, child in children if path}
    attributes = jax.tree.leaves(dict(getattr(node, "__dict__", {})))
    if not fields and any(isinstance(a, jax.Array | np.ndarray) for a in attributes):
        raise ValueError(
            f"A {type(node).__name__} holds arrays and is no pytree, so a model file would "
            "lose them. Make it an `eqx.Module`."
        )
    return fields


def _assemble(cls: Any, fields: dict[str, Any], like: Any) -> Any:
    if _is_record(cls):
        return cls(**fields)
    if issubclass(cls, enum.Enum):
        return cls[fields["name"]]
    if cls is functools.partial:
        return functools.partial(like.func, *fields["args"], **fields["keywords"])
    if not dataclasses.is_dataclass(cls):
        structure = jax.tree.structure(like, is_leaf=lambda child: child is not like)
        return (
            structure.unflatten(fields[name] for name in _fields(like)) if fields else like
        )
    if fields.keys() != {field.name for field in dataclasses.fields(cls)}:
        raise KeyError(f"the fields of {cls.__name__}")  # pyright: ignore[reportAttributeAccessIssue]
    instance = object.__new__(cls)  # pyright: ignore[reportArgumentType]
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _mismatch(path: str, stored: Any, given: Any) -> FormatError:
    return FormatError(f"holds {stored} at {path}, where `like` has {given}")
