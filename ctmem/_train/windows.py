"""Trains a layer on windows cut from logs."""

import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments import as_size
from .._devices import is_placed, shard_vmap
from .._layers.base import AbstractLayer, Key
from .._layers.dmdc import DMDcMemory
from .._numerics.dtypes import working_dtype
from .._records import Record, as_records, scalings, with_known_inputs
from .loop import History, minimise

_Index = Int[Array, ""]


class _Logs(eqx.Module):
    """Records end to end on the device. A window is `context` rows and `length` more."""

    ys: Float[Array, "rows out_size"]
    us: Float[Array, "rows in_size"]
    dt: Float[Array, ""] | Float[Array, " rows"]
    edges: Int[Array, " edges"]
    scale: Float[Array, " out_size"]
    context: int = eqx.field(static=True)
    length: int = eqx.field(static=True)
    is_ragged: bool = eqx.field(static=True)
    is_whole: bool = eqx.field(static=True)

    def __init__(
        self, records: Sequence[Record], scale: np.ndarray, context: int, window: int | None
    ):
        lengths = np.array([len(record.ys) for record in records])
        most = int(lengths.max()) - context
        self.context, self.length = context, min(window or most, most)
        self.is_ragged = bool(lengths.min() < context + self.length)
        self.is_whole = self.length == most
        ys, us, dt = (np.concatenate(parts) for parts in zip(*records, strict=True))
        self.ys, self.us, self.scale = (
            jnp.asarray(a, scale.dtype) for a in (ys, us, scale)
        )
        self.dt = jnp.asarray(dt[0] if np.all(dt == dt[0]) else dt, scale.dtype)
        self.edges = jnp.asarray(np.append(0, np.cumsum(lengths)))

    def draw(self, count: int, key: PRNGKeyArray) -> Int[Array, " windows"]:
        """Windows round random rows, so that the ends of a record get their share."""
        if self.is_whole and len(self.edges) - 1 <= count:
            return self.edges[:-1]
        rows = jr.randint(key, (count,), 0, len(self.ys))
        owners = jnp.searchsorted(self.edges, rows, side="right") - 1
        last = self.edges[owners + 1] - self.context - self.length
        first = jnp.minimum(rows - self.context - self.length // 2, last)
        return jnp.maximum(first, self.edges[owners])

    def tiles(self) -> Int[np.ndarray, " windows"]:
        """Windows that between them score every row but the records' first `context`."""
        edges, size = np.asarray(self.edges), self.context + self.length
        return np.concatenate(
            [
                np.minimum(
                    np.arange(start, stop - self.context, self.length),
                    max(stop - size, start),
                )
                for start, stop in itertools.pairwise(edges)
            ]
        )

    def error(self, model: Any, start: _Index, key: Key) -> Float[Array, " 2"]:
        """The window's sum of squared scaled errors, and their number."""
        rows = start + jnp.arange(self.context + self.length)
        stop = self.edges[jnp.searchsorted(self.edges, start, side="right")]
        dt = self.dt.at[rows].get(mode="clip") if self.dt.ndim else self.dt
        ys, us = (array.at[rows].get(mode="clip") for array in (self.ys, self.us))
        head, tail = slice(self.context), slice(self.context, None)
        if isinstance(model, DMDcMemory):
            # It is causal, so rows past the record's end need no mask.
            early, late = (dt[head], dt[tail]) if dt.ndim else (dt, dt)
            state = (
                model.warm_up(ys[head], us[head], early, check=False)
                if self.context
                else None
            )
            predicted = model(us[tail], late, state, check=False)
        else:
            mask = rows < stop if self.is_ragged else None
            predicted = model(us, dt, mask=mask, check=False, key=key)[tail]
        seen = ~jnp.isnan(ys[tail]) & (rows < stop)[tail, None]
        errors = jnp.where(seen, predicted - ys[tail], 0) / self.scale[None]
        return jnp.array([jnp.sum(errors**2), seen.sum()], errors.dtype)


class _Loss(eqx.Module):
    batch_size: int
    penalty: Callable[[Any], Any] | None
    vmap: Callable[[Callable], Callable]

    def __call__(self, model: Any, data: _Logs, key: PRNGKeyArray) -> Array:
        window_key, dropout_key = jr.split(key)
        starts = data.draw(self.batch_size, window_key)
        errors = self.vmap(functools.partial(data.error, model))
        total, count = errors(starts, jr.split(dropout_key, len(starts))).sum(axis=0)
        penalty = 0 if self.penalty is None else self.penalty(model)
        return total / jnp.maximum(count, 1) + penalty


def train(
    model: Any,
    ys: Any,
    us: Any = None,
    dt: Any = 1.0,
    *,
    window: int | None = 128,
    context: int | None = None,
    batch_size: int = 32,
    validation: float | int | tuple | None = 0.2,
    penalty: Callable[[Any], Any] | None = None,
    key: PRNGKeyArray,
    **options: Any,
) -> tuple[Any, History]:
    """Trains a layer or a stack to give `ys` from `us`, in free runs over random windows.

    The loss is the mean squared error, in deviations of each output. Each batch is split
    over all devices, unless you have placed the model by `jax.device_put`.

    **Arguments:**

    - `model`: any layer, block or stack.
    - `ys`, `us`, `dt`: as for [`ctmem.DMDcMemory.from_data`][]. NaN in `ys` is not scored,
        and no window crosses NaN in `us`.
    - `window`: the rows that are scored in each window. None takes whole trajectories.
    - `context`: the rows before those, which only set the state. A
        [`ctmem.DMDcMemory`][] gets its `warm_up` on them, and another model just runs
        through them. By default a quarter of the window, up to 32, and 32 for None.
    - `batch_size`: the windows in each update.
    - `validation`: the share of all rows, from the end, that is held out to choose the
        model; or other logs, as `(ys, us, dt)`; or None to return the last model.
    - `penalty`: `penalty(model)` is added to the loss.
    - `key`: for the windows and dropout.
    - `options`: any other keyword of [`ctmem.minimise`][], such as `updates`,
        `learning_rate`, `optimiser` or `patience`.

    **Returns:**

    The best model, and a [`ctmem.History`][].

    !!! example

        ```python
        us = np.random.default_rng(0).normal(size=(1000, 1))
        ys = np.tanh(np.convolve(us[:, 0], 0.7 ** np.arange(50))[:1000, None])
        layer = ctmem.DMDcMemory.from_data(ys[:800], us[:800], key=jr.key(0))
        layer, history = ctmem.train(layer, ys, us, updates=100, key=jr.key(1))
        ```
    """
    if not isinstance(model, AbstractLayer):
        raise ValueError(
            f"`model` must be a layer, a block or a stack, got {type(model).__name__}. "
            "`ctmem.minimise` trains any other."
        )
    window = None if window is None else as_size("window", window)
    batch_size = as_size("batch_size", batch_size)
    records, held_out = _split(as_records(ys, us, dt), validation)
    if context is None:
        longest = min(
            max(len(r.ys) for r in part) for part in (records, held_out or records)
        )
        context = min((window or longest) // 4, longest // 4, 32)
    context = as_size("context", context, 0)
    scale = scalings(records)[0].scale.astype(working_dtype(model))

    def logs(name: str, records: Sequence[Record]) -> _Logs:
        sizes = records[0].ys.shape[1], records[0].us.shape[1]
        if sizes != (model.out_size, model.in_size):
            raise ValueError(
                f"The model has {model.out_size} outputs and {model.in_size} inputs, but "
                f"the {name} `ys` and `us` have {sizes[0]} and {sizes[1]} channels."
            )
        usable = [
            r for r in with_known_inputs(records) if not np.isnan(r.ys[context:]).all()
        ]
        if not usable:
            raise ValueError(
                f"The {name} data have no output to score after `context` = {context} rows "
                "of known inputs."
            )
        return _Logs(usable, scale, context, window)

    # A penalty may read variables that have changed, so it is traced anew.
    penalty = None if penalty is None else functools.partial(penalty)
    loss = _Loss(batch_size, penalty, jax.vmap if is_placed(model) else shard_vmap)
    validate = None
    if held_out:
        checked = logs("validation", held_out)
        validate = functools.partial(_score, checked, jnp.asarray(checked.tiles()))
    return minimise(
        loss, model, logs("training", records), validate=validate, key=key, **options
    )


@eqx.filter_jit
def _score(logs: _Logs, starts: Array, model: Any) -> Float[Array, ""]:
    errors = lax.map(lambda start: logs.error(model, start, None), starts, batch_size=256)
    total, count = errors.sum(axis=0)
    return total / count


def _split(records: list[Record], validation: Any) -> tuple[list[Record], list[Record]]:
    """The records to train on, and those to validate on."""
    if isinstance(validation, tuple) and len(validation) == 3:
        return records, as_records(*validation)
    if validation is None:
        return records, []
    if not isinstance(validation, numbers.Real) or not 0 < float(validation) < 1:
        raise ValueError(
            "`validation` must be a share between 0 and 1, a tuple (ys, us, dt) or None, "
            f"got {validation!r:.60}."
        )
    edges = np.cumsum([0] + [len(record.ys) for record in records]).tolist()
    cut = min(max(round((1 - float(validation)) * edges[-1]), 1), edges[-1] - 1)
    spans = list(zip(records, edges, edges[1:], strict=False))
    return (
        [record.cut(0, cut - start) for record, start, _ in spans if start < cut],
        [
            record.cut(max(cut - start, 0), stop - start)
            for record, start, stop in spans
            if stop > cut
        ],
    )
