"""The GPU kernel. Without a card it is lowered, and its threads' work is run in turn."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import ctmem

from . import reference
from .helpers import assert_close, in_float64, random_rows

on_a_card = pytest.mark.skipif(
    not ctmem.Exact().uses_kernel, reason="needs an H100 or H200"
)
KERNEL = ctmem.Exact(parallel=True, kernel=True)


def loss(inputs, flags=(None, None), method=KERNEL):
    layer, us, dt, x = inputs
    state = ctmem.LinearState(x)
    ys, state = layer.scan(us, dt, state, *flags, method=method, check=False)
    return jnp.sum(jnp.sin(ys)) + jnp.sum(state.x**2)


def make(states, length, even=False, width=64, **options):
    layer = ctmem.SpectralMemory(
        width, width, states, timescales=(1, 100), **options, key=jr.key(0)
    )
    us, dt, mask, reset = random_rows(0, length, width)
    reset[length // 4 : length // 2] = False  # so that some lanes have none
    inputs = layer, us, jnp.asarray(0.75 if even else dt), jr.normal(jr.key(1), states)
    return inputs, mask, reset


def in_turn_in_float64(function, inputs, *rest):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        method = ctmem.Exact(parallel=False)
        return jax.device_get(eqx.filter_jit(function)(in_float64(inputs), *rest, method))


@pytest.mark.parametrize(("states", "length", "even"), [(20, 37, True), (256, 150, False)])
def test_it_lowers_for_cuda(states, length, even):
    inputs, *flags = make(states, length, even)
    traced = jax.jit(jax.grad(loss)).trace(inputs, [None, None] if even else flags)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_with_64_bits_enabled_a_float32_layer_takes_the_tree():
    (layer, us, dt, _), _, reset = make(8, 20)
    with jax.enable_x64(True):
        ys = layer(us, dt, reset=reset, method=KERNEL)
    assert_close(ys, reference.run(layer, us, dt, reset=reset), 1e-5)


def test_a_call_on_the_cpu_still_works():
    (layer, us, dt, _), mask, _ = make(8, 20)
    layer, us, dt = jax.device_put((layer, us, dt), jax.devices("cpu")[0])
    ys = layer(us, dt, mask=mask, method=KERNEL)
    assert_close(ys, reference.run(layer, us, dt, mask), 1e-5)


@pytest.mark.parametrize(
    ("states", "length", "even", "options"),
    [
        (20, 5, False, ""),
        (128, 131, True, ""),
        (12, 301, False, "mask reset impulse"),
        (12, 301, True, "reset"),
        pytest.param(192, 1000, True, "mask", marks=on_a_card),
        pytest.param(512, 1001, False, "mask", marks=on_a_card),
        pytest.param(64, 100_003, False, "", marks=on_a_card),
    ],
)
def test_values_and_gradients_against_float64(states, length, even, options):
    boundary = "impulse" if "impulse" in options else "held"
    inputs, mask, reset = make(states, length, even, boundary=boundary)
    flags = mask if "mask" in options else None, reset if "reset" in options else None
    run = jax.value_and_grad(loss)
    expected = in_turn_in_float64(run, inputs, flags)
    assert_close(eqx.filter_jit(run)(inputs, flags), expected, 1e-4)


def test_a_batch_in_lanes_of_lanes():
    (layer, _, dt, x), _, _ = make(6, 70_001, width=1)

    def slopes(inputs, method):
        layer, us, dt, x = inputs
        return jax.vmap(jax.grad(lambda us: loss((layer, us, dt, x), method=method)))(us)

    inputs = layer, jr.normal(jr.key(1), (2, len(dt), 1)), dt, x
    expected = in_turn_in_float64(slopes, inputs)
    assert_close(eqx.filter_jit(slopes)(inputs, KERNEL), expected, 1e-4)


def test_forward_mode_and_second_order():
    inputs, *flags = make(6, 20, width=2)

    def derivatives(inputs, flags, method):
        run = jax.value_and_grad(lambda inputs: loss(inputs, flags, method))
        return jax.jvp(run, (inputs,), (jax.tree.map(lambda a: jnp.cos(3 * a), inputs),))[1]

    expected = in_turn_in_float64(derivatives, inputs, flags)
    assert_close(eqx.filter_jit(derivatives)(inputs, flags, KERNEL), expected, 1e-4)


def test_nan_reaches_no_earlier_row_and_none_after_a_reset():
    (layer, us, dt, _), _, _ = make(6, 301, width=2)
    reset, spoilt = np.arange(301) == 200, (np.arange(301) >= 70) & (np.arange(301) < 200)
    expected = reference.run(layer, us, dt, reset=reset)
    us[70], dt = np.nan, dt.at[199].set(jnp.nan)
    ys = np.asarray(layer(us, dt, reset=reset, method=KERNEL, check=False))
    assert np.isnan(ys[spoilt]).all()
    assert_close(ys[~spoilt], expected[~spoilt], 5e-5)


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
