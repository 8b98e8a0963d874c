"""Recovers the order of a creeping material from unevenly spaced measurements.

Under a stress x, its strain is the integral of s^(p-1) x(t - s). The data are that
integral in closed form, with noise.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import ctmem

TRUE_ORDER = 0.3

rng = np.random.default_rng(0)
times = np.cumsum(rng.exponential(1.0, 500))
dt = ctmem.intervals(times)
stress = np.append(0, np.repeat(rng.normal(size=25), 20)[1:])  # at rest, then held loads
lags = np.maximum(times[:, None] - times[None, :-1], 0)
strain = lags**TRUE_ORDER / TRUE_ORDER @ np.diff(stress) + 0.1 * rng.normal(size=500)

layer = ctmem.FractionalMemory(
    1,
    1,
    16,
    order=0.7,
    timescales=(0.1, 1000),
    learn_order=True,
    learn_rates=False,
    learn_weights=False,
    key=jr.key(0),
)
optimiser = optax.adam(optax.cosine_decay_schedule(0.1, 300))


def loss(layer: ctmem.FractionalMemory) -> jax.Array:
    relative = layer.relative_history(stress[:, None], dt)[:, 0]
    return jnp.mean(jnp.abs(layer.generator.total() * stress - relative - strain))


@eqx.filter_jit
def update(layer: ctmem.FractionalMemory, moments: optax.OptState) -> tuple:
    change, moments = optimiser.update(eqx.filter_grad(loss)(layer), moments)
    return eqx.apply_updates(layer, change), moments


moments = optimiser.init(eqx.filter(layer, eqx.is_inexact_array))
for _ in range(300):
    layer, moments = update(layer, moments)
print(f"Learned order {layer.generator.order():.3f}, true order {TRUE_ORDER}")
