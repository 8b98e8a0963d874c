"""Learns to delay an unevenly sampled wave, with every frequency of the memory capped."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import ctmem

DELAY, CAP = 10.0, 0.5

layer = ctmem.CyclicMemory(1, 1, 16, timescales=(1, 50), max_frequency=CAP, key=jr.key(0))
optimiser = optax.adam(optax.cosine_decay_schedule(0.05, 300))


def error(layer: ctmem.CyclicMemory, key: jax.Array) -> jax.Array:
    step_key, wave_key = jr.split(key)
    dt = jr.exponential(step_key, (60,))
    frequency, phase = jr.uniform(wave_key, (2,)) * jnp.array([0.2, 2 * jnp.pi])
    angle = frequency * jnp.cumsum(dt) + phase
    ys = layer(jnp.sin(angle)[:, None], dt)[:, 0]
    return jnp.mean((ys - jnp.sin(angle - frequency * DELAY))[20:] ** 2)


@eqx.filter_jit
def update(layer: ctmem.CyclicMemory, moments: optax.OptState, key: jax.Array) -> tuple:
    def loss(layer: ctmem.CyclicMemory) -> jax.Array:
        return jnp.mean(jax.vmap(lambda key: error(layer, key))(jr.split(key, 16)))

    value, gradient = eqx.filter_value_and_grad(loss)(layer)
    change, moments = optimiser.update(gradient, moments)
    return eqx.apply_updates(layer, change), moments, value


moments, errors = optimiser.init(eqx.filter(layer, eqx.is_inexact_array)), []
for key in jr.split(jr.key(1), 300):
    layer, moments, value = update(layer, moments, key)
    errors.append(value)

spectrum = layer.generator.spectrum()
print(f"Mean squared error {errors[-1]:.3f}, from {errors[0]:.3f}")
print(f"Highest frequency {spectrum.eigenvalues.imag.max():.3f}, cap {CAP}")
print("Sector  Frequency  Gap to the envelope")
for value, sector, gap in zip(*(column[1::2] for column in spectrum), strict=True):
    print(f"{sector:6}  {abs(value.imag):9.3f}  {gap:19.3f}")
