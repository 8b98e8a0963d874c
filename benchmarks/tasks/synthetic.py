"""Tasks that are drawn at random, on the device. None reads its data folder."""

import pathlib

import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from .task import Example, Task, generated

_SYMBOLS = 8


def _steps(key: PRNGKeyArray, length: int, uneven: bool) -> float | Float[Array, " time"]:
    return jr.exponential(key, (length,)) if uneven else 1.0


def copy(folder: pathlib.Path, *, blanks: int) -> Task:
    """Ten symbols of eight, the blanks, and then ten cues at which to repeat them."""

    def draw(key: PRNGKeyArray) -> Example:
        symbols = jr.randint(key, (10,), 0, _SYMBOLS)
        tokens = jnp.concatenate([symbols, jnp.full(blanks, -1), jnp.full(10, _SYMBOLS)])
        return Example(jax.nn.one_hot(tokens, _SYMBOLS + 1), symbols)

    return generated(draw, _SYMBOLS)


def adding(folder: pathlib.Path, *, length: int, uneven: bool = False) -> Task:
    """The sum of two marked values from [0, 1], one in each half. A guess scores 1/6."""

    def draw(key: PRNGKeyArray) -> Example:
        value_key, mark_key, step_key = jr.split(key, 3)
        values, half = jr.uniform(value_key, (length,)), length // 2
        rows = jr.randint(mark_key, (2,), 0, half) + jnp.array([0, half])
        marks = jax.nn.one_hot(rows, length).sum(axis=0)
        total = jnp.sum(values * marks)[None, None]
        # As z-scores, like the pixels of the images.
        share = 2 / length
        marks = (marks - share) / (share * (1 - share)) ** 0.5
        us = jnp.stack([(values - 0.5) * 12**0.5, marks], axis=1)
        return Example(us, total, _steps(step_key, length, uneven))

    return generated(draw, 1)


def delayed_copy(folder: pathlib.Path, *, delay: int, length: int) -> Task:
    """A symbol on every row, to be repeated `delay` rows later."""

    def draw(key: PRNGKeyArray) -> Example:
        symbols = jr.randint(key, (length,), 0, _SYMBOLS)
        return Example(jax.nn.one_hot(symbols, _SYMBOLS), symbols[:-delay])

    return generated(draw, _SYMBOLS)


def retrieval(folder: pathlib.Path, *, length: int) -> Task:
    """Four rows among blanks hold a key and a value. The last row asks for one key's."""

    def draw(key: PRNGKeyArray) -> Example:
        name_key, value_key, row_key = jr.split(key, 3)
        names = jr.permutation(name_key, _SYMBOLS)[:4]
        values = jr.randint(value_key, (4,), 0, _SYMBOLS)
        rows = jr.permutation(row_key, length - 1)[:4]
        us = jnp.zeros((length, 3, _SYMBOLS)).at[rows, 0, names].set(1)
        us = us.at[rows, 1, values].set(1).at[-1, 2, names[0]].set(1)
        return Example(us.reshape(length, -1), values[:1])

    return generated(draw, _SYMBOLS)


def sinusoids(
    folder: pathlib.Path,
    *,
    length: int,
    lags: tuple[int, int],
    uneven: bool = False,
    rate: float = 1.0,
) -> Task:
    """Three sinusoids with periods of 12 to 120, of variance 1 together, and `rate`
    samples in each unit of time for `length` units. The target, in the second half, is
    their mean between the two `lags`: a pure delay if those are equal.
    """
    rows, centre, width = round(length * rate), sum(lags) / 2, lags[1] - lags[0]

    def draw(key: PRNGKeyArray) -> Example:
        period_key, phase_key, step_key = jr.split(key, 3)
        periods = 12 * 10 ** jr.uniform(period_key, (1, 3))
        phases, dt = jr.uniform(phase_key, (1, 3)), _steps(step_key, rows, uneven) / rate
        times = jnp.cumsum(jnp.broadcast_to(dt, rows))[:, None]

        def waves(times: Array) -> Array:
            return (2 / 3) ** 0.5 * jnp.sin(2 * jnp.pi * (times / periods + phases))

        means = waves(times[rows // 2 :] - centre) * jnp.sinc(width / periods)
        return Example(waves(times).sum(1, keepdims=True), means.sum(1, keepdims=True), dt)

    return generated(draw, 1)
