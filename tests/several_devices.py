"""Compares sharded runs with those on one device. `test_devices.py` starts it, with four
CPU devices in one process, or as `PORT RANK` with two in each of two.
"""

import sys

import jax

if len(sys.argv) > 1:
    jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, int(sys.argv[2]))

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import ctmem
from ctmem.forecast import Forecaster

from . import plants
from .helpers import assert_close, random_rows

KEY, HERE = jr.key(0), jax.local_devices()[0]


def check_a_split_sequence(layer, even):
    us, dt, mask, reset = random_rows(0, 32)
    reset[:] = np.arange(32) == 11
    state = layer.final_state(us[:3])
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("time",))
    rows, whole = jax.P("time"), jax.P()

    def run(layer, state, us, dt, mask, reset, axis_name=None):
        method = ctmem.Exact(axis_name=axis_name)
        steps = (0.5, state) if even else (dt, state, mask, reset)
        return layer.scan(us, *steps, method=method, check=False)

    sharded = jax.shard_map(
        lambda *arguments: run(*arguments, axis_name="time"),
        mesh=mesh,
        in_specs=(whole, whole, rows, rows, rows, rows),
        out_specs=(rows, whole),
    )

    def results(run, **placed):
        def loss(inputs):
            ys, last = run(*inputs, mask, reset)
            xs = [s.x for s in (last if isinstance(last, tuple) else [last])]
            return jnp.sum(jnp.sin(ys)) + jnp.sum(xs[-1] ** 2), (ys, xs)

        inputs = jax.device_get((layer, state, us, dt))
        return jax.jit(jax.grad(loss, has_aux=True), **placed)(inputs)

    everywhere = jax.NamedSharding(mesh, whole)
    found, expected = results(sharded, out_shardings=everywhere), results(run)
    # A state's rounding error has no gradient to speak of.
    assert_close(*((g[0], g[2:], values) for g, values in (found, expected)), 2e-5)
    assert_close(*(jax.tree.leaves(g[1])[0] for g, _ in (found, expected)), 2e-5)


def check_training():
    us = plants.noise(120, 3)
    layer = ctmem.SpectralMemory(3, 1, 4, key=KEY)
    options = {"window": 8, "batch_size": 6, "updates": 3, "key": KEY}
    split, history = ctmem.train(layer, plants.run(us), us, **options)
    alone, expected = ctmem.train(
        jax.device_put(layer, HERE), plants.run(us), us, **options
    )
    assert_close(history.loss, expected.loss, 1e-5)
    assert_close(history.gradient_norm, expected.gradient_norm, 1e-5)
    assert_close(split, alone, 1e-5)
    if jax.process_count() == 1:
        with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("own",))):
            assert_close(ctmem.train(layer, plants.run(us), us, **options)[0], alone, 1e-5)
    assert not eqx.tree_equal(split, layer) and split.readout.devices() == {HERE}


def check_a_batch():
    layer, us = (
        ctmem.SpectralMemory(3, 2, 4, key=KEY),
        plants.noise(7 * 5, 3).reshape(7, 5, 3),
    )
    run = jax.jit(ctmem.shard_vmap(lambda us: layer(us, check=False)))
    assert len(run(us[:4]).sharding.device_set) == 4
    assert_close(jax.jit(lambda us: run(us).sum())(us), jax.vmap(layer)(us).sum(), 1e-5)


def check_a_batch_that_the_user_split():
    layer, us = ctmem.SpectralMemory(3, 2, 4, key=KEY), jr.normal(KEY, (4, 100, 3))
    for dt in (0.5, np.linspace(0, 1, 100)):
        run = jax.jit(jax.vmap(jax.grad(lambda us, dt=dt: (layer(us, dt) ** 2).sum())))
        expected = run(us)
        for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
            with jax.set_mesh(jax.make_mesh((4,), ("batch",), (kind,))):
                split = jax.device_put(us, jax.P("batch"))
                compiled = run.lower(split).compile()
            assert "all-gather" not in compiled.as_text()
            assert_close(compiled(split), expected, 1e-5)


def check_shared_steps_in_shard_map():
    layer, us = ctmem.SpectralMemory(3, 2, 4, key=KEY), jr.normal(KEY, (4, 10, 3))
    mesh, split = jax.sharding.Mesh(jax.devices(), ("batch",)), jax.P("batch")

    def run(layer, us):
        return jax.vmap(lambda us: layer(us, np.linspace(0, 1, 10), check=False))(us)

    def slopes(run):
        return jax.jit(jax.grad(lambda layer: jnp.sin(run(layer, us)).sum()))(layer)

    sharded = jax.shard_map(run, mesh=mesh, in_specs=(jax.P(), split), out_specs=split)
    assert_close(slopes(sharded), slopes(run), 1e-5)


def check_chunks_of_a_split_ensemble(make):
    """The layers differ between the devices, and the rows do not."""
    layers, rest = eqx.partition(
        eqx.filter_vmap(make)(jr.split(KEY, 4)), eqx.is_inexact_array
    )
    us, dt, _, _ = random_rows(0, 11)
    method, split = ctmem.Exact(chunk_size=4), jax.P("members")

    @jax.vmap
    def run(layer):
        return eqx.combine(layer, rest)(us, dt, method=method, check=False)

    def slopes(run, layers):
        return jax.jit(jax.grad(lambda layers: jnp.sin(run(layers)).sum()))(layers)

    mesh = jax.sharding.Mesh(jax.devices(), ("members",))
    expected = slopes(run, layers)
    sharded = jax.shard_map(run, mesh=mesh, in_specs=split, out_specs=split)
    assert_close(slopes(sharded, layers), expected, 1e-5)
    with jax.set_mesh(jax.make_mesh((4,), ("members",), (jax.sharding.AxisType.Explicit,))):
        found = slopes(run, jax.device_put(layers, split))
    assert_close(found, expected, 1e-5)


def check_a_mesh_of_two_axes():
    layer, us = ctmem.SpectralMemory(4, 4, 4, key=KEY), jr.normal(KEY, (4, 11, 4))
    dt, method = np.linspace(0, 1, 11), ctmem.Exact(chunk_size=4)

    def run(layer, us):
        return jax.vmap(lambda us: layer(us, dt, method=method, check=False))(us)

    def slopes(run, us):
        return jax.jit(jax.grad(lambda layer, us: jnp.sin(run(layer, us)).sum()))(layer, us)

    def mesh(kind):
        return jax.make_mesh((2, 2), ("batch", "channels"), (kind, kind))

    expected, split = slopes(run, us), jax.P("batch")
    partly = jax.shard_map(
        run,
        mesh=mesh(jax.sharding.AxisType.Auto),
        in_specs=(jax.P(), split),
        out_specs=split,
        axis_names={"batch"},
    )
    assert_close(slopes(partly, us), expected, 1e-5)
    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
        found = slopes(run, jax.device_put(us, jax.P("batch", None, "channels")))
    assert_close(found, expected, 1e-5)


def check_the_kernel_in_shard_map():
    layer, us = ctmem.SpectralMemory(3, 2, 4, key=KEY), jr.normal(KEY, (4, 10, 3))
    kernel = ctmem.Exact(parallel=True, kernel=True)
    run = jax.vmap(lambda us: layer(us, method=kernel, check=False))
    mesh, split = jax.sharding.Mesh(jax.devices(), ("batch",)), jax.P("batch")
    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=split, out_specs=split))
    assert_close(sharded(us), jax.vmap(layer)(us), 1e-5)


def print_a_forecast():
    model = Forecaster(2).fit(plants.leader_and_follower(200, 6), series="id")
    assert model.fitted.model.network is not None
    print(*model.predict()["mean"][:20])


if __name__ == "__main__":
    if jax.device_count() > 1:
        check_a_split_sequence(ctmem.Stack(3, 2, 4, width=3, depth=1, key=KEY), False)
        check_a_split_sequence(ctmem.CyclicMemory(3, 2, 4, key=KEY), True)
        check_training()
        check_a_batch()
    if jax.process_count() == 1:
        if jax.device_count() > 1:
            check_a_batch_that_the_user_split()
            check_shared_steps_in_shard_map()
            for kind in (ctmem.SpectralMemory, ctmem.DMDcMemory):
                check_chunks_of_a_split_ensemble(
                    lambda key, kind=kind: kind(3, 2, 4, key=key)
                )
            check_a_mesh_of_two_axes()
            check_the_kernel_in_shard_map()
        print_a_forecast()
