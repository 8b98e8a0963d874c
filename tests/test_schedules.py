"""Groups, chunks and batches change the time that a layer takes, and nothing else."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax.experimental import checkify

import ctmem
from ctmem._engine import linear
from ctmem._engine import method as methods
from ctmem._engine.batches import batch_size

from . import reference
from .cases import with_open_gates
from .helpers import assert_close, in_float64, random_rows

LAYERS = {
    "pairs": lambda: ctmem.SpectralMemory(3, 2, 8, boundary="impulse", key=jr.key(0)),
    "nonlinear": lambda: with_open_gates(ctmem.DMDcMemory(3, 2, 8, key=jr.key(0))),
    "dense": lambda: ctmem.CyclicMemory(3, 2, 8, key=jr.key(0)),
}


@pytest.fixture
def group(monkeypatch):
    """Sets the number of rows that are lifted into one."""

    def choose(size):
        jax.clear_caches()
        monkeypatch.setattr(linear, "lifted_size", lambda *_: size)

    yield choose
    jax.clear_caches()


@pytest.mark.parametrize(
    ("kind", "size", "chunk_size"),
    [("pairs", 5, None), ("pairs", 5, 10), ("pairs", 23, None), ("dense", 4, None)],
)
def test_groups_of_rows(group, dtype, kind, size, chunk_size):
    layer, us = LAYERS[kind](), random_rows(0, 46, dtype=dtype)[0]
    method, expected = ctmem.Exact(chunk_size=chunk_size), reference.run(layer, us, 0.75)

    def slopes():
        loss = eqx.filter_grad(
            lambda both: jnp.sin(both[0](both[1], 0.75, method=method)).sum()
        )
        return eqx.filter_jit(loss)((layer, us[:23]))

    if dtype == np.float64:
        group(1)
        by_rows = slopes()
        group(size)
        assert_close(slopes(), by_rows, 1e-10)
    else:
        group(size)
    state = layer.final_state(us[:23], 0.75, method=method)
    assert_close(layer(us[23:], 0.75, state, method=method), expected[23:], 1e-5)
    us[13, 1] = np.inf
    ys = layer(us[:23], 0.75, method=method)
    assert_close(ys[:13], expected[:13], 1e-5)
    assert not np.isfinite(ys[13:]).any()


def test_batches_of_layers_of_steps_and_of_inputs():
    layers = eqx.filter_vmap(lambda key: ctmem.SpectralMemory(3, 2, 6, key=key))(
        jr.split(jr.key(0))
    )
    us, dt = jr.normal(jr.key(1), (4, 9, 3)), jr.exponential(jr.key(2), (3, 9))

    @eqx.filter_jit
    @eqx.filter_vmap
    def run(layer):
        return jax.vmap(lambda dt: jax.vmap(lambda us: layer(us, dt))(us))(dt)

    ys = run(layers)
    for i, j, k in [(0, 2, 1), (1, 0, 3)]:
        layer = jax.tree.map(lambda array, i=i: array[i], layers)
        assert_close(
            ys[i, j, k], reference.run(layer, np.array(us[k]), np.array(dt[j])), 1e-5
        )


@pytest.mark.parametrize("method", [None, ctmem.Exact(parallel=True, kernel=True)])
def test_batches_of_symbolic_size_and_of_none(method):
    layer, (us, dt, _, _) = LAYERS["pairs"](), random_rows(0, 9)
    run = jax.jit(jax.vmap(lambda us: layer(us, dt, method=method, check=False)))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 9, 3"), us.dtype)
    with jax.numpy_dtype_promotion("strict"):
        exported = jax.export.export(run)(shape)
    batch = np.stack([us, -2 * us])
    assert_close(exported.call(batch)[1], reference.run(layer, batch[1], dt), 1e-5)
    assert run(batch[:0]).shape == (0, 9, 2)


def test_the_batch_is_seen_through_gradients_and_nested_maps():
    seen = []

    def note(x):
        seen.append(batch_size(x))
        return x.sum()

    note(jnp.ones(2))
    jax.jit(jax.vmap(jax.vmap(jax.grad(note))))(jnp.ones((3, 5, 2)))
    jax.grad(lambda x: jax.vmap(note)(x).sum())(jnp.ones((7, 2)))
    assert seen == [1, 15, 7]


def test_a_large_batch_keeps_no_array_of_all_its_states():
    layer, us = ctmem.SpectralMemory(2, 2, 128, key=jr.key(0)), jnp.zeros((256, 1000, 2))

    def loss(layer, us):
        return jax.vmap(lambda us: layer(us, us[:, 0] ** 2, check=False))(us).sum()

    memory = jax.jit(jax.grad(loss)).lower(layer, us).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 256 * 1000 * 128 * 4 / 2


def test_chunks_make_no_other_copy_of_a_batch():
    layer, us = ctmem.SpectralMemory(128, 128, 8, key=jr.key(0)), jnp.zeros((64, 4001, 128))

    def loss(layer, us):
        return jnp.sin(jax.vmap(lambda us: layer(us, us[:, 0] ** 2, check=False))(us)).sum()

    memory = jax.jit(jax.grad(loss, (0, 1))).lower(layer, us).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2.5 * us.nbytes  # the outputs and their gradient


def test_the_blocks_of_a_stack_share_the_room_for_their_states():
    stack, us = ctmem.Stack(2, 2, 64, width=2, depth=8, key=jr.key(0)), jnp.zeros((9000, 2))
    slopes = eqx.filter_jit(eqx.filter_grad(lambda stack: stack(us, us[:, 0] ** 2).sum()))
    memory = slopes.lower(stack).compile().compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 32e6


@pytest.mark.parametrize(("past", "chunk_size"), [("zero", None), ("constant", 70)])
def test_fractional_rows_that_fill_no_whole_group(past, chunk_size):
    layer = ctmem.FractionalMemory(3, 2, 8, past=past, key=jr.key(0))
    us, method = random_rows(0, 2 * 307)[0], ctmem.Exact(chunk_size=chunk_size)
    expected = reference.run(layer, us, 0.75)
    state = layer.final_state(us[:307], 0.75, method=method)
    assert_close(layer(us[307:], 0.75, state, method=method), expected[307:], 1e-5)
    us[100, 0] = np.nan
    ys = layer(us[:307], 0.75, method=method)
    assert_close(ys[:100], expected[:100], 1e-5)
    assert np.isnan(ys[100:]).all()


def slopes_of(layer, us, dt, mask=None, reset=None, method=None):
    def loss(inputs):
        ys, state = inputs[0].scan(*inputs[1:], None, mask, reset, method=method)
        return jnp.sin(ys).sum() + jax.tree.leaves(state)[0].sum()

    return eqx.filter_jit(eqx.filter_grad(loss))((layer, us, dt))


@pytest.mark.parametrize(("states", "even"), [(12, False), (28, True)])
def test_pairs_that_fill_no_whole_vector(states, even):
    layer = ctmem.SpectralMemory(3, 2, states, key=jr.key(0))
    us, dt, mask, reset = random_rows(0, 30)
    rows = us, np.array(0.75, np.float32) if even else dt, mask, reset
    state = layer.final_state(us[:9], dt[:9])
    assert_close(layer(us[9:], dt[9:], state), reference.run(layer, us, dt)[9:], 1e-5)
    with jax.enable_x64(True):
        tree = slopes_of(*in_float64((layer, *rows)), ctmem.Exact(parallel=True))
    assert_close(slopes_of(layer, *rows), tree, 3e-5)


@pytest.mark.parametrize("name", ["raw_frequency", "raw_delta"])
def test_the_gradient_in_one_array_of_modes_alone(name):
    layer = ctmem.LinearMemory(
        ctmem.ModePairs(8), 3, 2, input_mode="impulse", key=jr.key(0)
    )
    us, dt, _, _ = random_rows(0, 12)

    def loss(raw):
        model = eqx.tree_at(lambda m: getattr(m.generator, name), layer, raw)
        return jnp.sin(model(us, dt)).sum()

    raw = getattr(layer.generator, name)
    assert_close(jax.grad(loss)(raw), jax.jacfwd(loss)(raw), 1e-5)


@pytest.mark.parametrize("kind", ["pairs", "nonlinear"])
@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
def test_chunks_that_keep_their_states(monkeypatch, dtype, kind):
    layer, rows = LAYERS[kind](), random_rows(0, 50, dtype=dtype)
    whole = slopes_of(layer, *rows)
    monkeypatch.setattr(methods, "_WHOLE", 1500)
    monkeypatch.setattr(methods, "_CHUNK", 200)
    jax.clear_caches()
    assert "policy=<function save_only" in str(jax.make_jaxpr(lambda: layer(*rows[:2]))())
    assert_close(slopes_of(layer, *rows), whole, 1e-10)
    jax.clear_caches()


@pytest.mark.parametrize("length", [12, 14])
@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
def test_curvature_of_a_batch_in_chunks_that_may_overlap(dtype, length):
    layer, (us, dt, mask, reset) = LAYERS["pairs"](), random_rows(0, length, dtype=dtype)
    point = layer, jnp.stack([us, us[::-1]]), jnp.asarray(dt)

    def curvature(method):
        def loss(point):
            layer, batch, dt = point
            ys = jax.vmap(lambda us: layer(us, dt, None, mask, reset, method=method))(batch)
            return jnp.sin(ys).sum()

        def steepness(point):
            return sum((slope**2).sum() for slope in jax.tree.leaves(jax.grad(loss)(point)))

        return jax.jit(jax.value_and_grad(steepness))(point)

    assert_close(curvature(ctmem.Exact(chunk_size=4)), curvature(None), 1e-10)


def test_no_chunk_reaches_past_the_rows():
    layer, (us, dt, _, _) = LAYERS["pairs"](), random_rows(0, 14)
    run = functools.partial(layer, method=ctmem.Exact(chunk_size=4), check=False)
    error, ys = jax.jit(checkify.checkify(run, checkify.index_checks))(us, dt)
    assert error.get() is None
    assert_close(ys, reference.run(layer, us, dt), 1e-5)


def test_uneven_fractional_rows_in_groups():
    layer = ctmem.FractionalMemory(5, 2, 8, key=jr.key(0))
    us, dt, mask, reset = random_rows(0, 41, 5)
    expected = reference.run(layer, us, dt, mask, reset)
    assert_close(layer(us, dt, mask=mask, reset=reset), expected, 1e-5)
    expected = reference.run(layer, us, dt)
    us[19, 0] = np.nan
    ys = layer(us, dt)
    assert_close(ys[:19], expected[:19], 1e-5)
    assert np.isnan(ys[19:]).all()


@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
def test_gradients_with_jit_disabled(dtype):
    layer, (us, dt, _, _) = LAYERS["pairs"](), random_rows(0, 2, dtype=dtype)
    expected = slopes_of(layer, us, dt)
    with jax.disable_jit():
        assert_close(slopes_of(layer, us, dt), expected, 1e-10)
