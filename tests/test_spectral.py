import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import ctmem

from . import reference
from .helpers import assert_close, assert_equal, random_rows

KEY = jr.key(0)
IN_TURN = ctmem.Exact(parallel=False)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts the CPU's flops")


@pytest.mark.parametrize("boundary", ["held", "impulse", None])
def test_the_pathways(boundary):
    layer = ctmem.SpectralMemory(3, 2, 8, boundary=boundary, timescales=(2, 50), key=KEY)
    gain = np.sqrt(-2 * 2 * np.diag(layer.generator.matrix()))[:, None]
    _, K = reference.discretize(np.float64(layer.generator.matrix()), 0.7)
    expected = K @ (gain * layer.bulk.scale * layer.bulk.weight) / 2
    if boundary is None:
        assert layer.boundary is None
    else:
        assert not np.allclose(layer.boundary.weight, layer.bulk.weight)
        second = gain * layer.boundary.scale * layer.boundary.weight
        expected += K @ second / 2 if boundary == "held" else second
    state = jax.vmap(lambda u: layer.step(u, 0.7, layer.init_state())[1])(jnp.eye(3))
    assert_close(state.x.T, expected, 1e-6)


@on_cpu
def test_a_held_boundary_costs_no_second_projection():
    def flops(boundary):
        layer = ctmem.SpectralMemory(256, 256, 64, boundary=boundary, key=KEY)
        call = jax.jit(lambda layer, us: layer(us, np.ones(64)))
        return call.lower(layer, jnp.ones((64, 256))).cost_analysis()["flops"]

    assert flops("held") < 1.05 * flops(None) < flops("impulse") / 1.2


@pytest.mark.parametrize("longest", [10, 1e3, 1e5])
@pytest.mark.parametrize("fraction", [0, 0.25, 1])
def test_white_noise_gives_outputs_of_order_one(longest, fraction):
    layer = ctmem.SpectralMemory(
        8, 8, 64, timescales=(1, longest), defective_fraction=fraction, key=KEY
    )
    ys = layer(jr.normal(jr.key(1), (2**18, 8)))
    for end in (16, 2**10, 2**18):
        assert 0.3 < ys[end // 2 : end].std() < 2


def test_the_default_start_learns_a_long_delay():
    delay, layer = 30, ctmem.SpectralMemory(1, 1, 64, key=KEY)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.03, 600))

    def loss(layer, key):
        us = jr.normal(key, (8, 256, 1))
        return jnp.mean((jax.vmap(layer)(us)[:, delay:] - us[:, :-delay]) ** 2)

    def update(carry, key):
        layer, moments = carry
        updates, moments = optimiser.update(jax.grad(loss)(layer, key), moments)
        return (eqx.apply_updates(layer, updates), moments), None

    start = (layer, optimiser.init(layer))
    (trained, _), _ = jax.lax.scan(update, start, jr.split(jr.key(1), 600))
    assert loss(layer, jr.key(2)) > 1
    assert loss(trained, jr.key(2)) < 0.05


@pytest.mark.parametrize("sizes", [(1, 1, 16), (5, 2, 4), (12, 12, 4)])
@pytest.mark.parametrize("boundary", ["held", "impulse"])
def test_even_steps_at_other_widths(sizes, boundary):
    layer = ctmem.SpectralMemory(*sizes, boundary=boundary, feedthrough="dense", key=KEY)
    us = random_rows(0, 1009, sizes[0])[0]
    expected = reference.run(layer, us, 2**-7)
    for method in (ctmem.Exact(chunk_size=7), ctmem.Exact(parallel=True)):
        ys, state = layer.scan(us, 2**-7, method=method)
        assert_close(ys, expected, 1e-5)
    assert_close(layer.final_state(us, 2**-7).x, state.x, 1e-5)


@on_cpu
def test_the_final_state_skips_most_of_the_work():
    layer = ctmem.SpectralMemory(1, 64, 64, key=KEY)

    def flops(run):
        return jax.jit(run).lower(layer, jnp.ones((784, 1))).cost_analysis()["flops"]

    assert flops(lambda m, us: m.final_state(us)) < flops(lambda m, us: m.scan(us)) / 10


def test_the_backward_pass_keeps_no_array_of_all_states():
    layer = ctmem.SpectralMemory(2, 2, 64, key=KEY)
    slope = jax.jit(jax.grad(lambda layer, us, dt: layer(us, dt, method=IN_TURN).sum()))
    program = slope.lower(layer, jnp.ones((2**17, 2)), jnp.ones(2**17)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**17 * 64 * 4 / 3


def test_new_steps_cause_no_retrace():
    traces = []

    class Counted(ctmem.AbstractGenerator):
        def matrix(self):
            traces.append(None)
            return -jnp.eye(2)

    layer, us = ctmem.LinearMemory(Counted(), 1, 1, key=KEY), np.ones((3, 1))
    layer(us, 1.0), layer(us, np.ones(3))
    count = len(traces)
    assert not np.allclose(layer(us, 2), layer(us, 0.25))
    layer(us, np.arange(3.0))
    assert len(traces) == count


def test_the_mask_keeps_weight_decay_off_the_dynamics():
    model = ctmem.Stack(3, 2, 4, width=4, key=KEY)
    optimiser = optax.adamw(0.1, weight_decay=1.0, mask=ctmem.weight_decay_mask)
    zeros = jax.tree.map(jnp.zeros_like, model)
    decayed = eqx.apply_updates(
        model, optimiser.update(zeros, optimiser.init(model), model)[0]
    )
    before, after = model.blocks[1].memory, decayed.blocks[1].memory
    assert_equal(after.generator, before.generator)
    assert_close(after.readout, 0.9 * before.readout, 1e-6)


def test_fits_in_sequential_and_exports():
    layer = ctmem.SpectralMemory(3, 2, 8, key=KEY)
    us, dt, _, _ = random_rows(0, 9)
    model = eqx.nn.Sequential([layer, eqx.nn.Lambda(jnp.tanh)])
    assert_equal(model(jnp.asarray(us), key=KEY), jnp.tanh(layer(us)))
    exported = jax.export.export(jax.jit(lambda us, dt: layer(us, dt, check=False)))(us, dt)
    assert_close(exported.call(us, dt), reference.run(layer, us, dt), 1e-5)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"in_size": 0}, "`in_size`"),
        ({"out_size": 2.0}, "`out_size`"),
        ({"state_size": 5}, "`state_size`"),
        ({"boundary": "none"}, "`boundary`"),
        ({"feedthrough": True}, "`feedthrough`"),
        ({"selective": "yes"}, "`selective`"),
        ({"refractory_size": -1}, "`refractory_size`"),
    ],
)
def test_bad_options_are_named(as_a_user, options, name):
    sizes = {"in_size": 3, "out_size": 2, "state_size": 8}
    with pytest.raises(ValueError, match=name):
        ctmem.SpectralMemory(**sizes | options, key=KEY)


def test_other_bad_arguments_are_named(as_a_user):
    layer = ctmem.SpectralMemory(3, 2, 8, key=KEY)
    with pytest.raises(ValueError, match="`u`"):
        layer.step(np.ones((1, 3)), 1.0, layer.init_state())
    with pytest.raises(ValueError, match="`dt`"):
        layer.step(np.ones(3), np.ones(1), layer.init_state())
    with pytest.raises(ValueError, match="DenseGenerator"):
        ctmem.LinearMemory(np.eye(2), 3, 2, key=KEY)
    with pytest.raises(ValueError, match="`input_mode`"):
        ctmem.LinearMemory(layer.generator, 3, 2, input_mode="linear", key=KEY)
    with pytest.raises(ValueError, match="`chunk_size`"):
        ctmem.Exact(chunk_size=0)
