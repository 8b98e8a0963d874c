import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from jax import lax

import ctmem

from . import reference
from .helpers import assert_close, map_floats, random_rows

KEY = jr.key(0)
from_rates = ctmem.MarkovCycle.from_rates
in_float64 = pytest.mark.parametrize("dtype", ["float64"], indirect=True)


def random_rates(seed, shape, spread=0.5):
    noise = np.random.default_rng(seed).normal(size=(2, *np.atleast_1d(shape)))
    return np.exp(spread * noise[0]), 0.2 * np.exp(spread * noise[1])


def generator_matrix(forward, backward, leak=0.0):
    size = len(forward)
    Q = np.zeros((size, size))
    for i in range(size):
        Q[(i + 1) % size, i], Q[i - 1, i] = forward[i], backward[i]
        Q[i, i] = -(forward[i] + backward[i])
    return Q - leak * np.eye(size)


@pytest.mark.parametrize("size", [3, 8])
def test_what_follows_from_the_rates(size):
    f, b = random_rates(0, size)
    cycle = from_rates(f, b, 0.25, time_unit=60)
    means = scipy.stats.gmean([f, b], axis=1)
    assert_close(cycle.matrix(), generator_matrix(f, b, 0.25), 1e-6)
    assert_close(cycle.affinity(), np.log(f.prod() / b.prod()), 1e-6)
    assert_close(cycle.geometric_means(), tuple(means), 1e-6)
    sines = np.sin(2 * np.pi * np.arange(1, size // 2 + 1) / size)
    assert_close(cycle.envelope(), abs(means[0] - means[1]) * sines, 1e-6)
    assert_close(cycle.nonuniformity(), np.sqrt(np.log([f, b]).var(axis=1).mean()), 1e-6)
    for values, rates in [
        (cycle.uniform_eigenvalues(), np.outer(means, np.ones(size))),
        (cycle.eigenvalues(), (f, b)),
    ]:
        expected = np.linalg.eigvals(generator_matrix(*rates, 0.25))
        distances = np.abs(np.subtract.outer(np.asarray(values), expected))
        assert max(distances.min(0).max(), distances.min(1).max()) < 1e-5


@in_float64
@pytest.mark.parametrize("size", [3, 4, 7, 16, 33])
def test_no_frequency_exceeds_the_envelope(size, dtype):
    rng = np.random.default_rng(size)
    forward, backward = random_rates(size, (600, size), rng.uniform(0, 1.5, (600, 1)))
    backward *= 10 ** rng.uniform(-3, 2, (600, 1))
    cycles = eqx.filter_vmap(from_rates)(forward, backward)
    envelopes = np.pad(jax.vmap(lambda c: c.envelope())(cycles), ((0, 0), (1, 0)))
    matrices = [generator_matrix(*rates) for rates in zip(forward, backward, strict=True)]
    values = np.sort(np.linalg.eigvals(matrices))[:, ::-1]
    assert np.all(np.abs(values.imag) <= envelopes[:, (np.arange(size) + 1) // 2] + 1e-9)
    assert np.abs(values.imag).max() > 1
    assert jax.vmap(ctmem.envelope_penalty)(cycles).max() < 1e-18


def test_uniform_rates_reach_the_envelope_and_uneven_ones_fall_short():
    gaps = [
        np.mean(
            [from_rates(*random_rates(s, 16, spread)).spectrum().gaps for s in range(10)]
        )
        for spread in (0, 0.1, 0.3, 1, 2)
    ]
    assert abs(gaps[0]) < 1e-12
    assert np.all(np.diff(gaps) > 0)


def test_sectors_are_the_winding_numbers_of_the_eigenvectors():
    f, b = random_rates(1, 21, 0.2)
    values, vectors = np.linalg.eig(generator_matrix(f, b))
    winding = np.abs(np.angle(np.roll(vectors, -1, 0) / vectors).sum(0) / (2 * np.pi))
    spectrum = from_rates(f, b).spectrum()
    nearest = np.abs(np.subtract.outer(spectrum.eigenvalues, values)).argmin(1)
    is_complex = np.abs(spectrum.eigenvalues.imag) > 1e-6
    assert is_complex.sum() > 10
    assert np.array_equal(
        spectrum.sectors[is_complex], winding[nearest].round()[is_complex]
    )


@pytest.mark.parametrize(
    ("spread", "backward"),
    [(0, 1), (0.3, 1), (1, 1), (0.3, 1e-9), (0.3, 5), (0.3, 50)],
)
def test_arnoldi_agrees_with_dense_at_512_states(spread, backward):
    f, b = random_rates(2, 512, spread)
    cycle = from_rates(f, b * backward, leak=0.1)
    dense, sparse = cycle.spectrum(512), cycle.spectrum()
    assert (len(dense.eigenvalues), len(sparse.eigenvalues)) == (512, 32)
    nearest = np.abs(np.subtract.outer(sparse.eigenvalues, dense.eigenvalues)).argmin(1)
    for found, expected in zip(sparse, dense, strict=True):
        np.testing.assert_allclose(found, expected[nearest], atol=1e-8)
    highest = np.abs(dense.eigenvalues.imag).max()
    assert np.abs(sparse.eigenvalues.imag).max() == pytest.approx(highest, abs=1e-8)
    assert dense.gaps.min() > -1e-9


def test_arnoldi_finds_true_eigenvalues_where_a_dense_solver_loses_digits():
    cycle = from_rates(*random_rates(2, 512, spread=2))
    f, b = ([mpmath.mpf(float(rate)) for rate in rates] for rates in cycle.rates())

    def characteristic(z):
        product = mpmath.eye(2)
        for i in range(512):
            product = mpmath.matrix([[z + f[i] + b[i], -f[i - 1] * b[i]], [1, 0]]) * product
        return product[0, 0] + product[1, 1] - mpmath.fprod(f) - mpmath.fprod(b)

    with mpmath.workdps(300):
        for value in cycle.spectrum().eigenvalues[::8]:
            here, near = (characteristic(mpmath.mpc(value) + h) for h in (0, 1e-20))
            assert abs(1e-20 * here / (near - here)) < 1e-8  # Newton's correction


@in_float64
@pytest.mark.parametrize("leak", [0, 0.01])
def test_a_step_shrinks_exactly_the_modes_that_decay(leak, dtype):
    cycle = from_rates(*random_rates(3, 9), leak)
    real = np.asarray(cycle.eigenvalues().real)
    moduli = np.sort(np.abs(np.linalg.eigvals(ctmem.discretize(cycle, 0.7)[0])))[::-1]
    assert real.max() == pytest.approx(-leak, abs=1e-12)
    assert np.array_equal(moduli < 1 - 1e-12, real < -1e-12)
    assert_close(moduli, np.exp(0.7 * real), 1e-12)


@pytest.mark.parametrize("size", [3, 32])
def test_the_singular_cycle_is_exact_for_any_step(size):
    f, b = random_rates(4, size)
    cycle, Q = from_rates(f, b), generator_matrix(f, b)
    stationary = scipy.linalg.null_space(Q)[:, 0]
    stationary /= stationary.sum()
    assert_close(cycle.stationary(), stationary, 1e-5)
    v = np.float32(np.random.default_rng(0).normal(size=size) + 1)
    layer = ctmem.LinearMemory(cycle, 1, 1, key=KEY)
    for dt in (1e-3, 1.0, 1e3, 1e8, 1e20):
        limit = np.outer(stationary, np.ones(size))
        expected = reference.discretize(Q, dt) if dt < 1e4 else (limit, limit * dt)
        assert_close(ctmem.discretize(cycle, dt), expected, 1e-5)
        assert_close(cycle.integral(v, dt), expected[1] @ v, 1e-5)
        state = layer.final_state(
            np.zeros((1, 1)), np.array([dt]), ctmem.LinearState(jnp.array(v))
        )
        assert_close(state.x, expected[0] @ v, 1e-5)


@pytest.mark.parametrize("slow", [1e-4, 1e-6])
@pytest.mark.parametrize(
    "backward", [[0, 0, 0, 0], [0, 1, 0, 1]], ids=["traps", "fast pairs"]
)
def test_a_cycle_that_nearly_falls_into_parts(slow, backward):
    f, b = np.array([1, slow, 1, slow]), np.array(backward) + slow
    steps = np.array([1, 1e4, 1e6, 1e8])
    expected = [reference.discretize_exactly(generator_matrix(f, b), dt) for dt in steps]
    layer = ctmem.LinearMemory(from_rates(f, b), 1, 1, key=KEY)
    for dt, (A, K) in zip(steps, expected, strict=True):
        assert_close(ctmem.discretize(layer.generator, dt), (A, K), 1e-5)
        state = layer.final_state(
            np.zeros((1, 1)), dt[None], ctmem.LinearState(np.eye(4)[0])
        )
        assert_close(state.x, A[:, 0], 1e-5)


def test_the_bordered_integral_with_a_leak():
    f, b = random_rates(4, 6)
    v = np.arange(6.0)
    _, K = reference.discretize(generator_matrix(f, b, 1e-3), 50)
    assert_close(from_rates(f, b, 1e-3).integral(v, 50), K @ v, 1e-5)


def test_mass_is_conserved_scanned_and_streamed():
    layer = ctmem.LinearMemory(from_rates(*random_rates(5, 7)), 1, 1, key=KEY)
    start, us = ctmem.LinearState(jnp.arange(7.0)), jnp.zeros((2**17, 1))

    def step(state, u):
        return layer.step(u, 0.9, state)[1], None

    for state in (
        layer.final_state(us, 0.9, start),
        layer.final_state(us, random_rows(0, len(us))[1], start),
        lax.scan(step, start, us)[0],
    ):
        assert_close(state.x.sum(), 21.0, 1e-6)
        assert_close(state.x, 21 * layer.generator.stationary(), 1e-5)


@pytest.mark.parametrize("steps", ["even", "uneven", "masked"])
def test_lanes_agree_with_the_reference_and_with_one_sweep(steps):
    layer = ctmem.CyclicMemory(6, 6, 4, leak=0, input_mode="impulse", key=KEY)
    us, dt, mask, reset = random_rows(0, 64, 6)
    dt = dt if steps == "uneven" else 0.5
    mask, reset = (
        (mask, reset & (np.arange(64) > 40)) if steps == "masked" else (None, None)
    )

    def run(method):
        def loss(inputs):
            ys = inputs[0](inputs[1], dt, mask=mask, reset=reset, method=method)
            return jnp.sum(jnp.sin(ys)), ys

        return jax.jit(jax.grad(loss, has_aux=True))((layer, us))

    slopes, ys = run(None)
    assert_close(ys, reference.run(layer, us, dt, mask, reset), 1e-5)
    assert_close(slopes, run(ctmem.Exact(chunk_size=32))[0], 3e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_hard_cap_holds_for_any_parameters(seed):
    rng = np.random.default_rng(seed)
    cycle = ctmem.MarkovCycle(12, timescales=(10, 1000), max_frequency=0.02)
    assert_close(cycle.frequency_bound(), 0.02, 1e-5)
    shift = rng.normal(size=2).tolist()
    wild = map_floats(lambda x: jnp.float32(rng.normal(5 * shift.pop(), 0.3, 12)), cycle)
    assert wild.frequency_bound() <= 0.02 * (1 + 1e-5)
    assert np.abs(np.linalg.eigvals(np.float64(wild.matrix())).imag).max() <= 0.02


def test_a_loose_cap_changes_nothing():
    rates = random_rates(0, 5)
    assert_close(
        from_rates(*rates, max_frequency=9).matrix(), from_rates(*rates).matrix(), 0
    )


def penalties(cycle):
    slow = from_rates(np.full(6, 0.3), np.full(6, 0.2))
    return jnp.stack(
        [
            ctmem.envelope_penalty(cycle, slow, weight=3),
            ctmem.frequency_cap_penalty(cycle, 0.1, weight=3, evenness=2),
            ctmem.damping_penalty(cycle, 1.0, weight=3),
            ctmem.spectral_radius_penalty(cycle, 0.5, radius=0.6, weight=3),
            ctmem.envelope_penalty(cycle),
        ]
    )


def reference_penalties(f, b):
    values = np.sort(np.linalg.eigvals(generator_matrix(f, b)))[::-1]
    envelope = 0.1 * np.sin(2 * np.pi * np.array([0, 1, 1, 2, 2, 3]) / 6)
    omega = abs(scipy.stats.gmean(f) - scipy.stats.gmean(b))
    return np.array(
        [
            3 * np.mean(np.maximum(np.abs(values.imag) - envelope, 0) ** 2),
            3 * max(omega - 0.1, 0) ** 2 + 2 * np.log([f, b]).var(axis=1).mean(),
            3 * np.sum(np.maximum(values[1:].real + 1, 0) ** 2),
            3 * np.sum(np.maximum(np.abs(np.exp(0.5 * values[1:])) - 0.6, 0) ** 2),
            0,
        ]
    )


@jax.jit
def penalties_and_slopes(forward, backward):
    def of_rates(*rates):
        return penalties(from_rates(*rates))

    return of_rates(forward, backward), jax.jacrev(of_rates, (0, 1))(forward, backward)


@pytest.mark.parametrize(
    "rates",
    [
        random_rates(6, 6),
        (np.full(6, 1.0), np.full(6, 0.1)),
        (np.full(6, 0.5), np.full(6, 0.5)),
        (random_rates(6, 6)[0], np.full(6, 1e-9)),
    ],
    ids=["random", "uniform", "symmetric", "one-way"],
)
def test_penalties_and_their_gradients(rates):
    values, slopes = penalties_and_slopes(*rates)
    assert_close(values, reference_penalties(*rates), 1e-5)
    direction = np.random.default_rng(0).normal(size=(2, 6)) * rates
    above, below = (reference_penalties(*(rates + h * direction)) for h in (1e-6, -1e-6))
    assert_close(np.einsum("kpi,ki->p", slopes, direction), (above - below) / 2e-6, 1e-4)


def test_penalties_are_finite_with_no_backward_rates():
    results = penalties_and_slopes(np.ones(6), np.zeros(6))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_spectral_penalties_on_other_generators():
    pairs = ctmem.ModePairs.from_rates([0.1, 2.0], [1.0, 0.0])
    assert_close(ctmem.damping_penalty(pairs, 0.5), 2 * 0.4**2, 1e-6)
    both = ctmem.BlockDiagonal([pairs, from_rates(np.ones(3), np.ones(3))])
    assert_close(ctmem.damping_penalty(both, 0.5), 2 * 0.4**2, 1e-6)
    unstable = ctmem.DenseGenerator(np.array([[0.5, 1], [0, -1]]))
    assert_close(ctmem.spectral_radius_penalty(unstable, 2.0), (np.e - 1) ** 2, 1e-6)
    jordan = ctmem.DenseGenerator(np.eye(3, k=1))
    assert not jax.grad(ctmem.spectral_radius_penalty)(jordan).weight.any()
    assert np.abs(jax.grad(ctmem.damping_penalty)(jordan, 1.0).weight).max() < 1e4


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ctmem.MarkovCycle(2), "`state_size`"),
        (lambda: ctmem.MarkovCycle(3, leak=-1), "`leak`"),
        (lambda: ctmem.MarkovCycle(3, max_frequency=-1), "`max_frequency`"),
        (lambda: from_rates([1, 1], [1, 1]), "`forward`"),
        (lambda: from_rates([1, 1, 1], [1, -1, 1]), "`backward`"),
        (lambda: from_rates([1, 1, 1], [1, 1, 1, 1]), "same length"),
        (lambda: ctmem.MarkovCycle(3).integral(np.ones(4), 1.0), "`v`"),
        (lambda: ctmem.MarkovCycle(3).integral(np.ones(3), -1.0), "`dt`"),
        (lambda: ctmem.CyclicMemory(1, 1, 3, input_mode="x", key=KEY), "`input_mode`"),
        (lambda: ctmem.envelope_penalty(ctmem.ModePairs(4)), "MarkovCycle"),
        (lambda: ctmem.frequency_cap_penalty(ctmem.ModePairs(4), 1.0), "MarkovCycle"),
        (lambda: ctmem.envelope_penalty(*map(ctmem.MarkovCycle, (3, 4))), "`reference`"),
        (lambda: ctmem.damping_penalty(np.eye(2), 1.0), "`generator`"),
    ],
)
def test_bad_arguments_are_named(as_a_user, make, name):
    with pytest.raises(ValueError, match=name):
        make()
