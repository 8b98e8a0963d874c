import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import ctmem

from . import reference
from .helpers import assert_close, assert_equal, map_floats, random_rows

KEY = jr.key(0)


def memory(modes=16, width=1, **options):
    return ctmem.FractionalMemory(width, width, modes, key=KEY, **options)


@pytest.mark.parametrize(("modes", "tolerance"), [(16, 5e-3), (32, 1e-4)])
@pytest.mark.parametrize("timescales", [(1, 1), (1, 30), (60, 6e4), (1e-3, 100)])
def test_the_kernel_is_the_power_law(modes, tolerance, timescales):
    lags = np.geomspace(*timescales, 400)
    for p in np.linspace(0.05, 0.95, 19):
        kernel = memory(modes, order=p, timescales=timescales).kernel(lags)
        assert np.abs(kernel / lags ** (p - 1) - 1).max() < tolerance


@pytest.mark.parametrize(
    ("modes", "tolerance"), [(1, 1), (2, 1), (8, 0.05), (11, 0.01), (50, 1e-4)]
)
def test_any_number_of_modes(modes, tolerance):
    layer, lags = memory(modes, order=0.3), np.geomspace(1, 1000, 50)
    assert np.median(np.abs(np.log(layer.kernel(lags) / lags**-0.7))) < 2 * tolerance
    us, dt, _, _ = random_rows(0, 9, 1)
    assert_close(layer(us, dt), reference.run(layer, us, dt), 1e-5)


def test_the_envelope():
    bank = ctmem.ModeBank(32, order=0.3, envelope=600, timescales=(2, 2000))
    lags = np.geomspace(2, 2000, 50)
    np.testing.assert_allclose(
        bank.kernel(lags), lags**-0.7 * np.exp(-lags / 600), rtol=1e-4
    )
    assert_close(bank.total(), scipy.special.gamma(0.3) * 600**0.3, 1e-4)
    assert bank.kernel(-1.0) == 0


def test_a_learned_order_changes_the_kernel():
    bank, lags = ctmem.ModeBank(32, learn_order=True), np.geomspace(1, 1000, 50)
    moved = eqx.tree_at(lambda b: b.raw_order, bank, jnp.array(-1.0))
    p = 0.05 + 0.9 * scipy.special.expit(-1)
    assert_close(moved.order(), p, 1e-6)
    np.testing.assert_allclose(moved.kernel(lags), lags ** (p - 1), rtol=1e-3)
    integral = np.sum(moved.weights() * -np.expm1(-10 * moved.rates()) / moved.rates())
    assert_close(integral, 10**p / p, 1e-3)


def test_training_finds_the_order_and_leaves_frozen_rates():
    frozen = {"learn_rates": False, "learn_weights": False}
    student = memory(order=0.6, learn_order=True, **frozen)
    us, dt, _, _ = random_rows(0, 256, 1)
    raw_order = jnp.float32(scipy.special.logit((0.25 - 0.05) / 0.9))
    teacher = eqx.tree_at(lambda m: m.generator.raw_order, student, raw_order)
    target = teacher.relative_history(us, dt)
    optimiser = optax.adamw(optax.cosine_decay_schedule(0.1, 300))

    def update(carry, _):
        layer, moments = carry
        slope = jax.grad(lambda m: jnp.abs(m.relative_history(us, dt) - target).mean())
        change, moments = optimiser.update(slope(layer), moments, layer)
        return (eqx.apply_updates(layer, change), moments), None

    (trained, _), _ = jax.lax.scan(update, (student, optimiser.init(student)), length=300)
    assert trained.generator.order() == pytest.approx(0.25, abs=0.002)
    assert_equal(trained.generator.rates(), student.generator.rates())


@given(seed=st.integers(0, 2**32 - 1), size=st.sampled_from([1, 10]))
def test_the_kernel_is_positive_and_fading_for_any_parameters(seed, size):
    rng = np.random.default_rng(seed)
    bank = ctmem.ModeBank(8, learn_order=True)
    bank = map_floats(lambda x: jnp.float32(size * rng.normal(size=x.shape)), bank)
    assert np.all(bank.weights() > 0) and np.all(bank.rates() > 0)
    assert np.all(np.diff(bank.kernel(np.geomspace(0.01, 100, 20))) <= 0)
    assert_equal(bank.matrix(), np.diag(bank.eigenvalues().real))


def test_a_constant_has_no_relative_history():
    _, dt, mask, reset = random_rows(0, 100)
    us, layer = np.full((100, 1), 1234.5, np.float32), memory()
    assert not layer.relative_history(us).any()
    assert not layer.relative_history(us, dt, mask=mask, reset=reset).any()


@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("order", [0.1, 0.9])
def test_an_offset_of_1000(even, order):
    dt = np.float32(np.full(3000, 0.1) if even else 0.1 * random_rows(0, 3000)[1])
    us = np.float32(1000 + np.sin(np.cumsum(dt)))[:, None]
    layer = memory(order=order, timescales=(0.1, 1000))
    expected = reference.relative_history(layer.generator, np.float64(us), dt)
    assert_close(layer.relative_history(us, dt[0] if even else dt), expected, 1e-5)


@pytest.mark.parametrize("p", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("quadrature", [False, True])
@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
def test_gain_and_phase_on_a_sinusoid(p, quadrature, dtype):
    layer = memory(
        32, order=p, timescales=(1e-2, 1e2), quadrature=quadrature, feedthrough=None
    )
    coefficient = ctmem.fractional_coefficient(p)
    assert_close(coefficient, scipy.special.gamma(p) * np.exp(0.5j * np.pi * p), 1e-6)
    total = layer.generator.total()
    for omega in (0.3, 1.0, 3.0):
        phase = np.arange(2**16) * 2e-3
        us = np.sin(phase)[:, None]
        basis = np.stack([np.sin(phase), np.cos(phase), phase**0, phase, phase**2], 1)

        def response(ys, basis=basis):
            fit = np.linalg.lstsq(basis[2**15 :], np.float64(ys[2**15 :, 0]))[0]
            return complex(*fit[:2])

        past = response(total * us - layer.relative_history(us, 2e-3 / omega))
        assert abs(past) == pytest.approx(scipy.special.gamma(p) * omega**-p, rel=2e-3)
        # A sample is held over the step before it, which leads by half a step.
        assert np.degrees(np.angle(past) - 1e-3) == pytest.approx(-90 * p, abs=0.1)
        # The readout starts from C_p, and so adds no phase to the kernel's own.
        output = response(layer(us, 2e-3 / omega)) * total / layer.readout[0, 0]
        assert complex(output) == pytest.approx(past, rel=2e-3)
        if quadrature and omega == 1:  # the centre of `timescales`
            channels = [response(c) for c in layer.phase_channels(us, 2e-3)]
            assert channels == pytest.approx([1, -1j], abs=0.01)
            assert_close(
                layer.phasor[:, 0], np.array([coefficient.real, coefficient.imag]), 1e-6
            )


def test_the_readout_sees_more_than_the_present():
    us = random_rows(0, 500, 1)[0]
    layer = memory(feedthrough=None)
    relative, past = layer.relative_history(us), layer(us) / layer.readout[0, 0]
    assert np.corrcoef(us[:, 0], relative[:, 0])[0, 1] > 0.99
    weights = np.diff(np.sqrt(np.arange(250)))  # of the rows so far, on average
    correlation = np.corrcoef(us[:, 0], past[:, 0])[0, 1]
    assert correlation == pytest.approx(weights[0] / np.linalg.norm(weights), abs=0.1)
    assert np.abs(past).max() <= np.abs(us).max()


@pytest.mark.parametrize(
    "make",
    [
        lambda: memory(8, 40, envelope=50, learn_rates=False, learn_weights=False),
        lambda: ctmem.FractionalRNN(3, 4, 8, key=KEY),
        lambda: ctmem.LinearMemory(ctmem.ModeBank(4), 3, 2, key=KEY),
        lambda: ctmem.Stack(
            3, 2, 4, width=4, memory=[ctmem.FractionalMemory, ctmem.FractionalRNN], key=KEY
        ),
    ],
    ids=["wide-frozen", "plain-rnn", "as-generator", "stack"],
)
def test_other_forms(make):
    layer = make()
    us, dt, mask, reset = random_rows(0, 70, layer.in_size)
    assert_close(layer(us, 0.5), reference.run(layer, us, 0.5), 1e-5)
    expected = reference.run(layer, us, dt, mask, reset)
    assert_close(layer(us, dt, mask=mask, reset=reset), expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"modes": 0}, "`state_size`"),
        ({"order": 1.0}, "`order`"),
        ({"order": 0.0}, "`order`"),
        ({"order": 0.97, "learn_order": True}, "`order`.*learned"),
        ({"envelope": -1}, "`envelope`"),
        ({"learn_rates": "no"}, "`learn_rates`"),
        ({"quadrature": 1}, "`quadrature`"),
    ],
)
def test_bad_options_are_named(as_a_user, options, name):
    with pytest.raises(ValueError, match=name):
        memory(**options)


def test_the_rnn_refuses_unknown_keywords():
    with pytest.raises(TypeError, match="oder"):
        ctmem.FractionalRNN(1, 1, 4, oder=0.3, key=KEY)
