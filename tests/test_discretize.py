import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import ctmem

from . import reference
from .helpers import assert_close


def assert_exact(generator, steps, tolerance):
    matrix = generator
    if isinstance(generator, ctmem.AbstractGenerator):
        matrix = reference.evaluate(lambda g: g.matrix(), generator)
    for dt, A, K in zip(steps, *ctmem.discretize(generator, steps), strict=True):
        want_A, want_K = reference.discretize_exactly(matrix, dt)
        assert np.abs(A - want_A).max() <= tolerance * max(1, np.abs(want_A).max())
        assert_close(K, want_K, tolerance)


@pytest.mark.parametrize("frequency", [1.0, 0.7317, 1e-3, 250.0])
def test_rotations_up_to_100_radians(frequency):
    frequency = np.float32(frequency)
    dt = np.float32(np.linspace(0, 100, 2001) / frequency)
    A, K = ctmem.discretize(np.float32([[0, -frequency], [frequency, 0]]), dt)
    cos, sin = (f(np.float64(dt) * frequency) for f in (np.cos, np.sin))
    assert_close(A, np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1), 1e-6)
    integral = np.array([[sin, cos - 1], [1 - cos, sin]]).transpose(2, 0, 1) / frequency
    assert_close(K, integral, 1e-6)


@pytest.mark.parametrize("frequency", [1.0, 0.7317, 1e-3, 250.0])
def test_pairs_up_to_100_radians(frequency):
    pairs = ctmem.ModePairs.from_rates([1e-3 * frequency], [frequency])
    dt = np.float32(np.linspace(0, 100, 501) / frequency)
    expected = [reference.discretize(np.float64(pairs.matrix()), step) for step in dt]
    assert_close(ctmem.discretize(pairs, dt), tuple(np.swapaxes(expected, 0, 1)), 1e-5)


@pytest.mark.parametrize(
    "matrix",
    [
        np.zeros((2, 2)),
        np.eye(4, k=1),
        [[2, -4], [1, -2]],
        [[0, 1, 0], [0, -0.5, 1], [0, 0, -40]],
        [[-3, 1, 2], [1, -2, 1], [2, 1, -3]],
    ],
    ids=["zero", "shift", "nilpotent", "integrator", "markov"],
)
def test_singular_matrices(matrix, dtype):
    steps = np.array([0, 1e-8, 0.01, 1, 7.3, 100], dtype)
    assert_exact(np.asarray(matrix, dtype), steps, 1e-6 if dtype == np.float32 else 1e-14)


@pytest.mark.parametrize("seed", range(4))
def test_stiff_singular_matrices(seed):
    # Whole numbers, so that the columns sum to exactly 0.
    rates = np.round(10 ** np.random.default_rng(seed).uniform(0, 3.3, (5, 5)))
    rates[1, 0] = 5000
    matrix = np.float32(rates - np.diag(rates.sum(0)))
    assert np.linalg.norm(matrix, 1) >= 1e4
    assert_exact(matrix, np.float32([1e-3, 0.1, 1, 10]), 1e-4)


def test_steps_beyond_the_table():
    leaky_integrator = np.float32([[0, 1], [0, -2]])
    assert_exact(leaky_integrator, np.float32([1e8, 1e13, 1e20, 1e35]), 1e-6)
    assert np.isnan(ctmem.discretize(np.float32([[0, 1], [0, 0]]), 1e18)[0]).all()


@pytest.mark.parametrize("defective", [False, True])
@pytest.mark.parametrize("frequency", [0, 1e-8, 1e-4, 1e-2])
def test_pairs_down_to_no_frequency(defective, frequency, dtype):
    pairs = ctmem.ModePairs.from_rates([1e-2], [frequency], defective=defective)
    steps = np.array([0, 1e-8, 1, 100, 1e3, 1e8, 1e30], dtype)
    assert_exact(pairs, steps, 1e-6 if dtype == np.float32 else 1e-14)


@pytest.mark.parametrize("cells", [1, 5])
def test_chain(cells, dtype):
    steps = np.array([0, 1e-8, 1, 30, 300, 1e8, 1e30], dtype)
    assert_exact(
        ctmem.RefractoryChain(cells), steps, 2e-6 if dtype == np.float32 else 1e-14
    )


def test_block_diagonal_of_different_kinds_and_units():
    dense = ctmem.DenseGenerator(np.float32([[0, 1], [0, -1]]), time_unit=5)
    parts = [ctmem.RefractoryChain(2), ctmem.ModePairs(4, timescales=(2, 50)), dense]
    assert_exact(ctmem.BlockDiagonal(parts), np.float32([0.5, 9]), 2e-6)


@pytest.mark.parametrize("frequency", [1e-6, 1e-4, 1e-2, 1])
def test_gradient_in_the_frequency_of_a_near_defective_block(frequency):
    pairs = ctmem.ModePairs.from_rates([0.1], [frequency], defective=True)
    weights = np.random.default_rng(0).normal(size=(2, 2, 2))

    def loss(pairs):
        return jnp.sum(weights * jnp.stack(ctmem.discretize(pairs, 7.0)))

    def exact_loss(delta):
        rho = mpmath.hypot(0.1, delta)
        rows = [[-0.1, rho, 1, 0], [-(delta**2) / rho, -0.1, 0, 1], [0] * 4, [0] * 4]
        top = mpmath.expm(7 * mpmath.matrix(rows))
        return sum(w * top[i, 2 * k + j] for (k, i, j), w in np.ndenumerate(weights))

    with mpmath.workdps(40):
        slope = mpmath.diff(exact_loss, frequency, h=mpmath.mpf("1e-15"))
    expected = float(slope) * -np.expm1(-frequency)  # through the softplus
    assert_close(eqx.filter_grad(loss)(pairs).raw_delta[0], expected, 2e-5)


def test_gradient_at_a_nilpotent_matrix():
    matrix, dt = np.eye(3, k=1), 2.5
    direction = np.random.default_rng(0).normal(size=(3, 3))
    _, tangents = jax.jvp(
        lambda J: ctmem.discretize(J, dt),
        (np.float32(matrix),),
        (np.float32(direction),),
    )
    above, below = (
        np.array(reference.discretize(matrix + h * direction, dt)) for h in (1e-6, -1e-6)
    )
    assert_close(tangents, tuple((above - below) / 2e-6), 1e-5)


@pytest.mark.parametrize(
    ("matrix", "dt", "name"),
    [
        (np.ones((2, 3)), 1.0, "square"),
        (np.ones(2), 1.0, "square"),
        (np.eye(2) * 1j, 1.0, "real"),
        (np.eye(2), -1.0, "`dt`"),
        (np.eye(2), np.nan, "`dt`"),
    ],
)
def test_bad_arguments_are_named(as_a_user, matrix, dt, name):
    with pytest.raises(ValueError, match=name):
        ctmem.discretize(matrix, dt)
