import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import ctmem

from . import reference
from .helpers import assert_close, map_floats, random_rows


def test_pairs_have_the_stated_blocks():
    a, d = np.array([0.5, 1e-3]), np.array([2.0, 0.0])
    rho = np.hypot(a, d)
    for defective, upper, lower in [(False, -d, d), (True, rho, -(d**2) / rho)]:
        pairs = ctmem.ModePairs.from_rates(a, d, defective=defective, time_unit=7)
        blocks = np.array([[-a, upper], [lower, -a]]).transpose(2, 0, 1)
        expected = scipy.linalg.block_diag(*blocks)
        np.testing.assert_allclose(pairs.matrix(), expected, rtol=1e-6, atol=1e-18)
        spectrum = [-0.5 + 2j, -0.5 - 2j, -1e-3, -1e-3]
        np.testing.assert_allclose(pairs.eigenvalues(), spectrum, rtol=1e-6)


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.25, 2), (1, 8)])
def test_the_share_of_near_defective_blocks(fraction, count):
    matrix = ctmem.ModePairs(16, defective_fraction=fraction).matrix()
    assert np.sum(np.diag(matrix, 1) > 0) == count


@pytest.mark.parametrize(("longest", "floor"), [(100, 1e-4), (1e7, 1e-8)])
@pytest.mark.parametrize("kind", [ctmem.ModePairs, ctmem.RefractoryChain])
def test_the_floor_lies_below_the_longest_timescale(kind, longest, floor):
    generator = kind(8, timescales=(60, 60 * longest))
    slowest = map_floats(lambda x: jnp.full_like(x, -1e3), generator)
    assert_close(slowest.eigenvalues().real, np.full(8, -floor / 60), 1e-6)
    leak = -generator.matrix()[:, 0].sum()
    rate = -generator.eigenvalues().real.max() if kind is ctmem.ModePairs else leak
    assert rate * 60 * longest == pytest.approx(1, rel=0.01)


@given(seed=st.integers(0, 2**32 - 1), size=st.sampled_from([1, 10, 1000]))
def test_pairs_contract_for_any_parameters(seed, size):
    rng = np.random.default_rng(seed)
    pairs = ctmem.ModePairs(16, defective_fraction=0.5)
    pairs = map_floats(lambda x: jnp.float32(size * rng.normal(size=x.shape)), pairs)
    A, _ = ctmem.discretize(pairs, 10 ** rng.uniform(-8, 8, 20))
    assert np.linalg.norm(A, 2, axis=(1, 2)).max() <= 1 + 1e-6


def test_a_long_chain_is_a_poisson_process():
    chain = ctmem.RefractoryChain(40, timescales=(1, 1e4))
    J = reference.evaluate(lambda g: g.matrix(), chain)
    r, outflow, k = J[1, 0], -J[0, 0], np.arange(40)
    assert_close(J, r * np.eye(40, k=-1) - outflow * np.eye(40), 0)
    assert_close(chain.eigenvalues(), np.full(40, -outflow + 0j), 1e-6)
    A, K = ctmem.discretize(chain, 90.0)
    surviving = (r / outflow) ** k
    assert_close(A[:, 0], surviving * scipy.stats.poisson.pmf(k, 90 * outflow), 2e-5)
    tail = scipy.special.gammainc(k + 1, 90 * outflow)
    assert_close(K[:, 0], surviving * tail / outflow, 2e-5)


def test_input_enters_the_chain_at_cell_zero():
    layer = ctmem.LinearMemory(ctmem.RefractoryChain(4), 3, 2, key=jr.key(0))
    assert np.all(
        (np.asarray(layer.state_space().held) != 0).T == [True, False, False, False]
    )


class Diffusion(ctmem.AbstractGenerator):
    """Only a matrix, and a singular one."""

    rate: jax.Array

    def matrix(self):
        return self.rate * jnp.array([[-1, 1], [1, -1]])


def test_a_generator_needs_only_a_matrix():
    generator = Diffusion(jnp.array(0.5))
    assert_close(np.sort(generator.eigenvalues()), np.array([-1, 0j]), 1e-6)
    layer = ctmem.LinearMemory(generator, 3, 2, key=jr.key(0))
    us, dt, _, _ = random_rows(0, 50)
    assert_close(layer(us, dt), reference.run(layer, us, dt), 1e-5)


@pytest.mark.parametrize(
    "method", [ctmem.Exact(), ctmem.Exact(parallel=True)], ids=["cpu", "tree"]
)
def test_a_slow_mode_in_short_pieces_and_backward(method):
    pairs = ctmem.ModePairs.from_rates([1e-7], [0.0])
    layer = ctmem.LinearMemory(pairs, 1, 1, key=jr.key(0))
    us, dt = jnp.zeros((2**16, 16, 1)), np.ones(16)

    def in_pieces(x):
        def piece(state, us):
            return layer.final_state(us, dt, state, method=method), None

        return lax.scan(piece, ctmem.LinearState(x), us)[0].x[0]

    def at_once(x):
        state = ctmem.LinearState(x)
        return layer.final_state(us.reshape(-1, 1), np.ones(2**20), state, method=method).x[
            0
        ]

    expected, x = np.exp(-1e-7 * 2**20), jnp.array([1.0, 0.0])
    assert_close(jax.jit(in_pieces)(x), expected, 1e-6)
    # The gradient is rounded once between chunks, of which there are 512.
    assert_close(jax.grad(at_once)(x)[0], expected, 512 * 2.0**-24)


def test_dense_generator_stores_its_matrix_in_its_unit():
    generator = ctmem.DenseGenerator(np.array([[0, 1], [-2, -3]]), time_unit=4)
    assert_close(generator.matrix(), np.array([[0, 1], [-2, -3]]), 0)
    assert_close(eqx.filter(generator, eqx.is_array), 4 * generator.matrix(), 0)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ctmem.ModePairs(7), "`state_size` must be even"),
        (lambda: ctmem.ModePairs(8.0), "`state_size`"),
        (lambda: ctmem.ModePairs(8, timescales=(10, 1)), "`timescales`"),
        (lambda: ctmem.ModePairs(8, timescales=(0, 1)), "`timescales`"),
        (lambda: ctmem.ModePairs(8, timescales=5), "`timescales`"),
        (lambda: ctmem.ModePairs(8, defective_fraction=2), "`defective_fraction`"),
        (lambda: ctmem.ModePairs(8, dtype=int), "`dtype`"),
        (lambda: ctmem.ModePairs(8, dtype="float64"), "jax_enable_x64"),
        (lambda: ctmem.ModePairs.from_rates([0], [1]), "`decay_rates`"),
        (lambda: ctmem.ModePairs.from_rates([1], [-1]), "`frequencies`"),
        (lambda: ctmem.ModePairs.from_rates([1, 2], [1]), "one entry a pair"),
        (lambda: ctmem.RefractoryChain(0), "`state_size`"),
        (lambda: ctmem.DenseGenerator(np.eye(2), time_unit=0), "`time_unit`"),
        (lambda: ctmem.BlockDiagonal([np.eye(2)]), "`parts`"),
        (lambda: Diffusion(jnp.array(1j)).state_size, r"Diffusion.matrix\(\)"),
    ],
)
def test_bad_arguments_are_named(as_a_user, make, name):
    with pytest.raises(ValueError, match=name):
        make()


def test_crowded_frequencies_move_less_in_an_update():
    def moved(states):
        pairs = ctmem.ModePairs(states, defective_fraction=0)
        later = jax.tree.map(lambda raw: raw + 0.01, pairs)
        return (later.eigenvalues() - pairs.eigenvalues()).imag.max()

    assert 0.007 < moved(2) < 0.01 and 0.007 < 32 * moved(64) < 0.01
