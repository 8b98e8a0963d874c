"""Layers meet other dtypes, NumPy's scalars and JAX's sharding."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import ctmem

from . import reference
from .helpers import assert_close, assert_equal, map_floats, random_rows

KEY = jr.key(0)
KINDS = [ctmem.SpectralMemory, ctmem.FractionalRNN, ctmem.CyclicMemory]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("even", "parallel"), [(True, False), (False, False), (True, True)]
)
@pytest.mark.slow
def test_gradients_inside_shard_map(kind, even, parallel):
    layer, method = (
        kind(3, 2, 4, key=KEY),
        ctmem.Exact(parallel=parallel, chunk_size=4 if parallel else 64),
    )
    us, dt, _, _ = (array[None] for array in random_rows(0, 128))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "batch")
    batch = jax.P("batch")

    def run(layer, us, dt):
        return layer(us[0], 0.5 if even else dt[0], method=method, check=False)[None]

    def slope(run):
        return jax.jit(jax.grad(lambda layer: jnp.sum(jnp.sin(run(layer, us, dt)))))(layer)

    sharded = jax.shard_map(
        run,
        mesh=mesh,
        in_specs=(jax.P(), batch, batch),
        out_specs=batch,
        check_vma=not parallel,
    )
    assert_close(slope(sharded), slope(run), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_eigenvalues_of_bfloat16_parameters(kind):
    generator = kind(3, 2, 4, dtype=jnp.bfloat16, key=KEY).generator
    expected = kind(3, 2, 4, key=KEY).generator.eigenvalues()
    assert_close(np.sort(np.abs(generator.eigenvalues())), np.sort(np.abs(expected)), 0.03)


def test_a_frozen_bank_computes_in_at_least_float32():
    options = {"learn_rates": False, "learn_weights": False, "quadrature": True, "key": KEY}
    half = ctmem.FractionalMemory(3, 2, 16, dtype=jnp.bfloat16, **options)
    us, dt, _, _ = random_rows(0, 9)
    assert_close(half(us, dt), reference.run(half, us, dt), 1e-5)
    with jax.enable_x64(True):
        rnn = map_floats(jnp.float32, ctmem.FractionalRNN(3, 2, 4, **options))
        assert rnn(us, dt).dtype == np.float32


def test_integers_as_inputs_and_as_a_state():
    layer = ctmem.SpectralMemory(1, 1, 2, key=KEY)
    us, x = np.array([[3_000_000_000], [1]]), np.array([1, 0])
    assert_equal(layer(us), layer(np.float32(us)))
    ys = [layer(us / 3e9, 1.0, ctmem.LinearState(start)) for start in (x, np.float32(x))]
    assert_equal(*ys)


def test_numpy_and_jax_scalars_as_settings(as_a_user):
    def make(dropout, flag):
        return ctmem.Stack(1, 1, 2, width=2, dropout=dropout, bidirectional=flag, key=KEY)

    assert type(make(np.float64(0.5), np.True_).blocks[0].dropout.p) is float
    assert ctmem.MarkovCycle(3, max_frequency=jnp.array(0.5)).max_frequency == 0.5
