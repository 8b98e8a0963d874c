"""GRU-D (Che et al., 2018) with a decoder for any later time, as a baseline on PhysioNet.

Missing inputs decay from their last value towards the mean, and the hidden state decays
too, each at trained rates. It is trained on the benchmark's own error.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pandas as pd
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

import ctmem

_HIDDEN, _BATCH, _PAST_ROWS = 64, 32, 96


class _GRUD(eqx.Module):
    input_decay: Float[Array, "2 channels"]
    hidden_decay: eqx.nn.Linear
    cell: eqx.nn.GRUCell
    decoder: eqx.nn.MLP
    skip: Float[Array, " channels"]

    def __init__(self, size: int, key: PRNGKeyArray):
        keys = jr.split(key, 3)
        self.input_decay = jnp.full((2, size), 0.1)
        self.hidden_decay = eqx.nn.Linear(size, _HIDDEN, key=keys[0])
        self.cell = eqx.nn.GRUCell(2 * size, _HIDDEN, key=keys[1])
        self.decoder = eqx.nn.MLP(_HIDDEN + size + 1, size, 2 * _HIDDEN, 2, key=keys[2])
        self.skip = jnp.full(size, 0.5)

    def __call__(
        self, past: Float[Array, "rows columns"], at: Float[Array, " queries"]
    ) -> Array:
        """Rows are a time in days and standardised values, and all NaN for padding."""

        def step(carry: Any, row: Array) -> tuple[Any, None]:
            hidden, last, since = carry
            time, values, seen = (
                jnp.nan_to_num(row[0]),
                jnp.nan_to_num(row[1:]),
                ~jnp.isnan(row[1:]),
            )
            fading = jnp.exp(
                -jax.nn.relu(self.input_decay[0] * (time - since) + self.input_decay[1])
            )
            inputs = jnp.concatenate(
                [jnp.arcsinh(jnp.where(seen, values, fading * last)), seen]
            )
            new = self.cell(
                inputs,
                hidden * jnp.exp(-jax.nn.relu(0.1 * self.hidden_decay(time - since))),
            )
            hidden = jnp.where(seen.any(), new, hidden)
            return (
                hidden,
                jnp.where(seen, values, last),
                jnp.where(seen, time, since),
            ), None

        zeros = jnp.zeros_like(self.skip)
        (hidden, last, _), _ = lax.scan(step, (jnp.zeros(_HIDDEN), zeros, zeros), past)
        # The last values also go straight to the decoder, which helps.
        summary = jnp.concatenate([hidden, jnp.arcsinh(last)])
        return jax.vmap(
            lambda t: self.decoder(jnp.append(summary, t - 1)) + self.skip * last
        )(at)


def forecast(
    training: Any, checked: Any, past: Any, future: Any, names: Sequence[str], rate: float
) -> np.ndarray:
    """A row for each of `future`. The tables have the columns stay, time and `names`."""
    mean, scale = (
        training[names].mean().to_numpy(),
        training[names].std().replace(0, 1).to_numpy(),
    )

    def padded(table: Any, stays: Any, length: int | None = None) -> np.ndarray:
        """Each stay's last rows, then NaN."""
        table = table[table["stay"].isin(stays)]
        table = table if length is None else table.groupby("stay").tail(length)
        places = (
            pd.Index(stays).get_indexer(table["stay"]),
            table.groupby("stay").cumcount(),
        )
        rows = np.full(
            (len(stays), places[1].max() + 1, len(names) + 1), np.nan, np.float32
        )
        rows[places] = np.column_stack([table["time"] / 24, (table[names] - mean) / scale])
        return rows

    def arrays(table: Any) -> tuple[Array, Array, Array]:
        early, late = table[table["time"] < 24], table[table["time"] >= 24]
        stays = np.intersect1d(early["stay"], late["stay"])
        weights = (
            scale**2 * len(stays) / np.maximum(late[names].notna().sum().to_numpy(), 1)
        )
        return jax.tree.map(
            jnp.asarray, (padded(early, stays, _PAST_ROWS), padded(late, stays), weights)
        )

    def error(model: _GRUD, early: Array, late: Array, weights: Array) -> Array:
        misses = model(early, jnp.nan_to_num(late[:, 0])) - jnp.nan_to_num(late[:, 1:])
        return jnp.sum(weights[None] * jnp.where(jnp.isnan(late[:, 1:]), 0, misses) ** 2)

    def loss(model: _GRUD, data: Any, key: PRNGKeyArray) -> Array:
        stays = jr.randint(key, (_BATCH,), 0, len(data[0]))
        return jax.vmap(error, (None, 0, 0, None))(
            model, data[0][stays], data[1][stays], data[2]
        ).mean()

    @eqx.filter_jit
    def score(model: _GRUD, data: Any) -> Array:
        return lax.map(
            lambda rows: error(model, rows[0], rows[1], data[2]), data[:2], batch_size=128
        ).mean()

    held, model = arrays(checked), _GRUD(len(names), jr.key(0))
    model, _ = ctmem.minimise(
        loss, model, arrays(training), validate=lambda model: score(model, held),
        updates=2000, check_every=100, patience=6, learning_rate=rate, key=jr.key(1),
    )  # fmt: skip
    stays = future["stay"].unique()
    at = padded(future, stays)[..., 0]
    predicted = jax.vmap(model)(padded(past, stays, _PAST_ROWS), np.nan_to_num(at))
    return mean + scale * np.asarray(predicted)[~np.isnan(at)]
