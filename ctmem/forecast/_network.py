"""A `Stack` across the targets, for many short series that have several.

After each row it gives, for each target, how to go from the last value and the mean so
far to a forecast. Time is in typical steps.
"""

__lazy_modules__ = ["optax"]

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._devices import shard_vmap
from .._layers.stack import Stack
from .._train.loop import minimise
from ._table import Table, last_not_after

_WINDOW, _BATCH, _CHUNK = 256, 8, 32
_TERMS = (2, 2, 3)  # mean and median; at once and at the horizon; see `_scan`
_Index = Int[np.ndarray, " _"]


class Network(NamedTuple):
    stack: Stack
    centre: Float[np.ndarray, " targets"]
    scale: Float[np.ndarray, " targets"]
    horizon: float
    shares: Float[np.ndarray, "targets 2"]  # of the way from the linear forecast to its own

    def start(self, count: int) -> Any:
        """The state of this many series before their first rows, and their outlook."""
        size = len(self.centre)
        one = (
            (self.stack.init_state(), np.zeros((3, size), np.float32)),
            np.zeros((size, 2, 2), np.float32),
        )
        return jax.tree.map(lambda a: np.repeat(np.asarray(a)[None], count, axis=0), one)

    def advance(
        self, states: Any, table: Table, dt: np.ndarray, wanted: _Index
    ) -> np.ndarray:
        """Feeds rows to their series' states, in place. Gives `wanted` rows' outlooks."""
        (carry, outlooks), firsts, lasts = states, table.firsts(), table.lasts()
        slots = np.full(len(dt), -1)
        slots[wanted] = np.arange(len(wanted))
        kept = np.empty((len(wanted), *outlooks.shape[1:]), np.float32)
        width, order = 4 if len(firsts) <= 16 else 128, np.argsort(lasts - firsts)
        for group in np.split(order, range(width, len(order), width)):
            # A short last group repeats its series, which then get the same state twice.
            group = np.resize(group, width)
            series, ends = table.series[firsts[group]], lasts[group, None]
            state = jax.tree.map(lambda array, rows=series: array[rows], carry)
            for offset in range(0, int((lasts - firsts)[group].max()) + 1, _CHUNK):
                rows = firsts[group, None] + offset + np.arange(_CHUNK)
                exists, rows = rows <= ends, np.minimum(rows, ends)
                values = self.standardised(table.values[rows])
                found, state = _scan_batch(
                    self.stack, values, np.float32(dt[rows]), exists, state
                )
                found, is_last = np.asarray(found), exists & (rows == ends)
                outlooks[table.series[rows[is_last]]] = found[is_last]
                is_wanted = exists & (slots[rows] >= 0)
                kept[slots[rows[is_wanted]]] = found[is_wanted]
            for array, new in zip(*map(jax.tree.leaves, (carry, state)), strict=True):
                array[series] = new
        return kept

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.centre) / self.scale).astype(np.float32)

    def __call__(
        self, outlooks: np.ndarray, targets: _Index, leads: np.ndarray
    ) -> np.ndarray:
        """The mean and the median, from each row's outlook for its target."""
        scaled = _at_lead(outlooks, leads[:, None] / self.horizon, np)
        return self.centre[targets, None] + self.scale[targets, None] * scaled


def _at_lead(outlooks: Any, leads: Any, xp: Any) -> Any:
    share = xp.sqrt(xp.minimum(leads, 1))
    return (1 - share) * outlooks[..., 0] + share * outlooks[..., 1]


def _scan(
    stack: Stack,
    values: Float[Array, "time targets"],
    dt: Float[Array, " time"],
    mask: Bool[Array, " time"] | None,
    state: Any,
    reset: Bool[Array, " time"] | None = None,
) -> tuple[Float[Array, "time targets 2 2"], Any]:
    """Each row's outlook: the mean and the median, at once and at the horizon."""
    seen = ~jnp.isnan(values) if mask is None else ~jnp.isnan(values) & mask[:, None]

    def summarise(summary: Array, row: Any) -> tuple[Array, Array]:
        value, seen, reset = row
        last, mean, count = summary if reset is None else jnp.where(reset, 0, summary)
        updated = jnp.array([value, mean + (value - mean) / (count + 1), count + 1])
        summary = jnp.where(seen[None], updated, jnp.array([last, mean, count]))
        return summary, summary

    summary, summaries = lax.scan(
        summarise, state[1], (jnp.nan_to_num(values), seen, reset)
    )
    last, mean, count = jnp.unstack(summaries, axis=1)
    inputs = jnp.hstack([jnp.arcsinh(last), jnp.arcsinh(mean), jnp.minimum(count, 1), seen])
    outputs, memory = stack.scan(inputs, dt, state[0], mask, reset, check=False)
    terms = 0.3 * outputs.reshape(*values.shape, *_TERMS)
    last, mean = last[..., None, None], mean[..., None, None]
    outlooks = last + terms[..., 0] + terms[..., 1] * last + terms[..., 2] * (mean - last)
    return outlooks, (memory, summary)


_scan_batch: Any = eqx.filter_jit(jax.vmap(_scan, (None, 0, 0, 0, 0)))


def fit_network(
    table: Table,
    horizon: float,
    held_out: Bool[np.ndarray, " rows"],
    seed: int,
    progress: bool | None,
) -> Network:
    """From a table whose times are in steps. Series that are `held_out` only stop it."""
    values, size = table.values, table.values.shape[1]
    limits = np.nanquantile(values[:200_000], [0.001, 0.999], axis=0)
    clipped = np.clip(values[:200_000], *limits)
    centre, scale = np.nan_to_num(np.nanmedian(clipped, axis=0)), np.nanstd(clipped, axis=0)
    model_key, train_key, check_key = jr.split(jr.key(seed), 3)
    stack = Stack(
        4 * size, math.prod(_TERMS) * size, 32, width=int(np.clip(8 * size, 24, 64)),
        depth=2, timescales=(1.0, max(4 * horizon, 8.0)), dtype=np.float32, key=model_key,
    )  # fmt: skip
    stack = eqx.tree_at(
        lambda s: (s.decoder.weight, s.decoder.bias), stack, replace_fn=jnp.zeros_like
    )
    network = Network(
        stack, centre, np.where(scale > 0, scale, 1), horizon, np.zeros((size, 2))
    )
    training, checked = (
        _flatten(network, table.take(rows)) for rows in (~held_out, held_out)
    )
    # Rare targets count for more, though not so much that their noise takes over.
    counts = np.sum(~np.isnan(values), axis=0) + 10.0
    weights = np.asarray(counts**-0.5 * counts.sum() / np.sum(counts**0.5), np.float32)
    loss = functools.partial(_loss, weights, horizon)
    check = eqx.filter_jit(
        lambda stack, data: lax.map(
            lambda key: loss(stack, data, key), jr.split(check_key, 16)
        ).mean()
    )
    updates = int(np.clip(len(values) // 200, 200, 3000))
    stack, _ = minimise(
        loss, stack, training, validate=lambda stack: check(stack, checked),
        updates=updates, check_every=max(updates // 15, 25), patience=5,
        learning_rate=4e-3, progress=progress, key=train_key,
    )  # fmt: skip
    return network._replace(stack=stack)


def _flatten(network: Network, table: Table) -> dict[str, Array]:
    """The series end to end, and for each row how many rows back its origin may be."""
    firsts, rows = table.firsts(), np.arange(len(table.times))
    start = np.repeat(firsts, np.diff(firsts, append=len(rows)))
    earliest = last_not_after(
        table.series, table.times, table.series, table.times - network.horizon
    )
    columns = {
        "values": network.standardised(table.values),
        "times": np.float32(table.times - table.times[start]),
        "choices": rows - np.maximum(earliest, start),
        "firsts": firsts,
    }
    return jax.tree.map(jnp.asarray, columns)


def _loss(
    weights: np.ndarray, horizon: float, stack: Stack, data: Any, key: PRNGKeyArray
) -> Array:
    def window(key: PRNGKeyArray) -> Array:
        start_key, origin_key = jr.split(key)
        own = jnp.arange(_WINDOW)
        rows = (jr.choice(start_key, data["firsts"]) + own) % len(data["times"])
        values, times, choices = (
            data[name][rows] for name in ("values", "times", "choices")
        )
        reset = choices == 0
        dt = jnp.where(reset, 0, jnp.diff(times, prepend=times[:1]))
        state = stack.init_state(), jnp.zeros((3, len(weights)), jnp.float32)
        outlooks, _ = _scan(stack, values, dt, None, state, reset)
        origins = jnp.maximum(own - 1 - jr.randint(origin_key, own.shape, 0, choices), 0)
        leads = jnp.maximum(times - times[origins], 0) / horizon
        errors = (
            _at_lead(outlooks[origins], leads[:, None, None], jnp)
            - jnp.nan_to_num(values)[..., None]
        )
        losses = optax.huber_loss(errors[..., 0], delta=3.0) + jnp.abs(errors[..., 1])
        counted = weights[None] * (~jnp.isnan(values) & ~reset[:, None])
        return jnp.array([jnp.sum(counted * losses), jnp.sum(counted)])

    total, count = shard_vmap(window)(jr.split(key, _BATCH)).sum(axis=0)
    return total / jnp.maximum(count, 1)
