"""The GPU kernel: lowered anywhere, and run where there is a card for it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import ctmem
from ctmem._engine import kernel

from . import reference
from .helpers import assert_close, in_float64, random_rows

on_a_card = pytest.mark.skipif(
    not ctmem.Exact().uses_kernel, reason="needs an H100 or H200"
)
KERNEL = ctmem.Exact(parallel=True, kernel=True)


def loss(inputs, mask=None, method=KERNEL):
    layer, us, dt, x = inputs
    ys, state = layer.scan(us, dt, ctmem.LinearState(x), mask, method=method, check=False)
    return jnp.sum(jnp.sin(ys)) + jnp.sum(state.x**2)


def make(states, length, even=False):
    layer = ctmem.SpectralMemory(64, 64, states, timescales=(1, 100), key=jr.key(0))
    us, dt, mask, _ = random_rows(0, length, 64)
    return (
        layer,
        us,
        jnp.asarray(0.75 if even else dt),
        jr.normal(jr.key(1), states),
    ), mask


@pytest.mark.parametrize(("states", "length"), [(20, 37), (256, 150)])
def test_it_lowers_for_cuda(states, length):
    traced = jax.jit(jax.grad(loss)).trace(make(states, length)[0])
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_call_on_the_cpu_still_works():
    (layer, us, dt, _), mask = make(8, 20)
    layer, us, dt = jax.device_put((layer, us, dt), jax.devices("cpu")[0])
    ys = layer(us, dt, mask=mask, method=KERNEL)
    assert_close(ys, reference.run(layer, us, dt, mask), 1e-5)


def plain_launch(lane, reverse, emit, *arrays):
    """What the kernel's threads do, as a loop over the rows."""

    def member(even, odd, coupling, drives, starts):
        rows = jnp.arange(len(drives))

        def advance(x, position):
            row = len(drives) - 1 - position if reverse else position
            link = jnp.minimum(row + reverse, len(even) - 1)
            x = jnp.where(position % lane == 0, starts[position // lane].sum(axis=0), x)
            x += even[link][None] * x + odd[link][None] * coupling * x[::-1] + drives[row]
            return x, x

        xs = jax.lax.scan(advance, drives[0], rows)[1]
        ends = xs[jnp.minimum(lane * jnp.arange(1, len(starts) + 1), len(xs)) - 1]
        return [jnp.stack([ends, 0 * ends], axis=1), xs[::-1] if reverse else xs][
            : 1 + emit
        ]

    batch = max(map(len, arrays))
    return jax.vmap(member)(*(jnp.broadcast_to(a, (batch, *a.shape[1:])) for a in arrays))


@pytest.mark.parametrize("length", [301, 70_001])  # lanes, and lanes of lanes
def test_lanes_and_batches_round_the_kernel(length, monkeypatch):
    layer = ctmem.SpectralMemory(1, 1, 6, timescales=(1, 300), key=jr.key(0))
    us, dt = jr.normal(jr.key(1), (2, length, 1)), jr.exponential(jr.key(2), (length,))

    def results(method):
        run = jax.grad(lambda us: loss((layer, us, dt, jnp.ones(6)), method=method))
        return jax.jit(jax.vmap(run))(us)

    expected = results(ctmem.Exact(parallel=False))
    monkeypatch.setattr(kernel, "_launch", plain_launch)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, default: cuda())
    assert_close(results(KERNEL), expected, 1e-4)


@on_a_card
@pytest.mark.parametrize(
    ("states", "length", "even", "masked"),
    [
        (20, 5, False, False),
        (128, 131, True, False),
        (192, 1000, True, True),
        (512, 1001, False, True),
        (64, 100_003, False, False),
    ],
)
def test_values_and_gradients_against_float64(states, length, even, masked):
    inputs, mask = make(states, length, even)
    mask, run = mask if masked else None, eqx.filter_jit(jax.value_and_grad(loss))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(
            run(in_float64(inputs), mask, ctmem.Exact(parallel=False))
        )
    assert_close(run(inputs, mask)[1], expected[1], 1e-4)


@on_a_card
def test_nested_batches_larger_than_a_grid():
    layers = eqx.filter_vmap(lambda key: ctmem.SpectralMemory(1, 1, 4, key=key))(
        jr.split(jr.key(0))
    )
    us = jr.normal(jr.key(1), (70_000, 3, 1))
    ys = eqx.filter_vmap(lambda layer: jax.vmap(layer)(us))(layers)
    last = jax.tree.map(lambda array: array[1], layers)
    assert_close(ys[1, -1], reference.run(last, np.asarray(us[-1])), 1e-5)


@on_a_card
def test_reduced_precision_does_not_add_up_over_a_long_run():
    for layer in (make(128, 1)[0][0], ctmem.CyclicMemory(64, 64, 32, key=jr.key(0))):
        us, dt, _, _ = random_rows(0, 100_000, 64)
        with jax.default_matmul_precision("tensorfloat32"):
            ys = layer(us, dt)
        # One rounding of each projection's operands to 11 bits.
        assert_close(ys[-1000:], layer(us, dt)[-1000:], 2e-3)
