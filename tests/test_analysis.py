import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import matplotlib.figure
import numpy as np
import pytest
import scipy.signal

import ctmem

from . import plants, reference
from .cases import CASES, WIDTH
from .helpers import assert_close

KEY = jr.key(0)
NAMED = {case.name: case for case in CASES}


def around(matrix, B=None):
    """A layer whose outputs are its states."""
    generator = matrix
    if not isinstance(matrix, ctmem.AbstractGenerator):
        generator = ctmem.DenseGenerator(jnp.array(matrix, float))
    identity = jnp.eye(generator.state_size)
    return ctmem.StateSpace(
        generator, identity if B is None else jnp.array(B, float), None, identity, None
    )


@pytest.mark.parametrize("name", ["spectral-chain", "own-generator", "cyclic"])
def test_responses_are_those_of_scipy(name):
    layer = NAMED[name].make()
    J, B, _, C, D = reference.evaluate(reference._matrices, layer)
    times, frequencies = np.linspace(0, 30, 61), np.geomspace(1e-3, 10, 9)
    for source in range(WIDTH):
        system = scipy.signal.StateSpace(J, B[:, [source]], C[:1], D[:1, [source]])
        for ours, theirs in (
            (ctmem.impulse_response(layer, times), scipy.signal.impulse(system, T=times)),
            (ctmem.step_response(layer, times), scipy.signal.step(system, T=times)),
        ):
            assert_close(ours[:, 0, source], theirs[1], 1e-10)
        # SciPy goes through the characteristic polynomial, and is the less accurate.
        expected = scipy.signal.freqresp(system, frequencies)[1]
        assert_close(
            ctmem.frequency_response(layer, frequencies)[:, 0, source], expected, 1e-7
        )
    y, state = ctmem.steady_state(layer, [1, 2, 3])
    assert_close(y, (D - C @ np.linalg.solve(J, B)) @ [1, 2, 3], 1e-9)
    assert_close(layer.step(np.array([1, 2, 3]), 7.0, state)[0], y, 1e-4)
    A = reference.discretize(J, 2.5)[0]
    assert ctmem.spectral_radius(layer, 2.5) == pytest.approx(
        np.abs(np.linalg.eigvals(A)).max()
    )


@pytest.mark.parametrize("name", ["spectral", "chain-impulse", "fractional"])
def test_sampled_responses_are_what_the_layer_gives(name):
    layer, dt = NAMED[name].build(timescales=(1, 5), key=KEY), 2.0
    pulse = np.outer(np.arange(3001) == 1, [0, 1, 0])
    expected, times = reference.run(layer, pulse, dt)[1:], dt * np.arange(3000)
    assert_close(ctmem.impulse_response(layer, times, dt)[..., 1], expected, 1e-9)
    assert_close(
        ctmem.step_response(layer, times + dt, dt)[..., 1], expected.cumsum(0), 1e-9
    )
    frequencies = np.array([0, 0.01, 0.4, np.pi / dt])
    spectrum = np.exp(-1j * np.outer(frequencies, times)) @ expected
    assert_close(ctmem.frequency_response(layer, frequencies, dt)[..., 1], spectrum, 1e-8)
    y, state = ctmem.steady_state(layer, [0, 1, 0], dt)
    assert_close((y, layer.step(pulse[1], dt, state)[0]), (expected.sum(0),) * 2, 1e-5)


@pytest.mark.parametrize(
    ("defective", "frequency"), [(False, 0.7), (True, 0.7), (True, 1e-6), (True, 0.0)]
)
def test_a_pair_responds_with_a_bounded_damped_oscillation(defective, frequency):
    decay = 1e-4 if frequency < 0.1 else 0.05
    pairs = ctmem.ModePairs.from_rates([decay], [frequency], defective=defective)
    times = np.linspace(0, 20 / decay, 2001)
    response = ctmem.impulse_response(around(pairs), times)
    envelope, sine = np.exp(-decay * times), times * np.sinc(frequency * times / np.pi)
    coupling = np.hypot(decay, frequency) if defective else -frequency
    assert_close(response[:, 0, 0], envelope * np.cos(frequency * times), 1e-5)
    assert_close(response[:, 0, 1], envelope * coupling * sine, 1e-5)
    assert np.linalg.norm(response, 2, axis=(1, 2)).max() <= 1 + 1e-9


def test_a_default_spectral_layer_stays_under_its_envelope():
    layer = ctmem.SpectralMemory(2, 2, 32, defective_fraction=0.5, key=KEY)
    system, times = layer.state_space(), np.geomspace(0.01, 1e5, 500)
    sizes = np.linalg.norm(ctmem.impulse_response(layer, times), 2, axis=(1, 2))
    bound = np.linalg.norm(system.readout, 2) * np.linalg.norm(system.held, 2)
    slowest = ctmem.modes(layer).rate[0]
    assert np.all(
        sizes <= bound * (1 + 2 * slowest * times) * np.exp(-slowest * times) + 1e-14
    )


def test_a_singular_generator_is_bordered():
    cycle = ctmem.MarkovCycle.from_rates([1.0, 2.0, 3.0], [0.5, 0.1, 0.2])
    for generator in (cycle, np.asarray(cycle.matrix())):
        system = around(generator, [[1], [-1], [0]])
        expected = reference.discretize(np.float64(cycle.matrix()), 30.0)[1] @ [1, -1, 0]
        assert_close(ctmem.steady_state(system, [1])[0], expected, 1e-5)
        assert_close(ctmem.frequency_response(system, 0.0)[:, 0], expected + 0j, 1e-5)
        assert_close(ctmem.steady_state(around(generator), [1, -1, 0])[0], expected, 1e-5)
        with pytest.raises(ValueError, match="No steady state exists"):
            ctmem.steady_state(around(generator), [1, -0.999, 0])
    assert_close(
        ctmem.steady_state(around(np.diag([-1e-10, -1])), [1, 1])[0],
        np.array([1e10, 1]),
        1e-6,
    )


@pytest.mark.parametrize(
    "matrix", [[[0, 0], [0, 0]], [[0, 1], [0, 0]], [[0, 1], [-1, 0]], [[1e-9, 0], [0, -1]]]
)
def test_no_steady_state(matrix):
    with pytest.raises(ValueError, match="No steady state exists"):
        ctmem.steady_state(around(matrix), [1, 1])


def test_no_gain_at_a_pole():
    with pytest.raises(ValueError, match="frequency 1"):
        ctmem.frequency_response(around([[0, 1], [-1, 0]]), [0.5, 1])


def test_the_table_of_modes():
    table = ctmem.modes(ctmem.ModePairs.from_rates([0.5, 0.1], [2.0, 3.0], time_unit=60))
    expected = np.array([[0.1, 0.5], [3, 2], np.log(2) / np.array([0.1, 0.5])])
    assert_close(np.array([table.rate, table.frequency, table.half_life]), expected, 1e-6)
    assert len(ctmem.modes(ctmem.MarkovCycle(6))) == 4


def test_what_is_not_linear_is_refused(as_a_user):
    for name, message in [
        ("spectral-selective", "state_space"),
        ("dmdc", "state_space"),
        ("stack", "one memory"),
        ("chain-impulse", "needs `dt`"),
    ]:
        with pytest.raises(ValueError, match=message):
            ctmem.step_response(NAMED[name].make(), [1.0])
    layer = NAMED["spectral"].make()
    with pytest.raises(ValueError, match="`times`"):
        ctmem.step_response(layer, [-1.0])
    with pytest.raises(ValueError, match="outside `jit`"):
        eqx.filter_jit(ctmem.modes)(layer)
    assert not jax.config.jax_enable_x64


def test_the_linear_part_of_a_dmdc_layer_is_in_the_data_units():
    us = plants.noise(300, 1)
    layer = ctmem.DMDcMemory.from_data(7 * plants.run(us) + 3, 2 * us + 1, 0.1, key=KEY)
    response = ctmem.step_response(layer.state_space(), 0.1 * np.arange(1, 51))
    assert_close(response[..., 0], 3.5 * plants.run(np.ones((50, 1))), 1e-5)


@pytest.fixture
def ax():
    yield matplotlib.figure.Figure().subplots()
    ctmem.plot.pyplot.close("all")


def test_plots_show_the_analysis_and_name_their_units(ax):
    layer, points = NAMED["spectral"].make(), np.array([0.1, 1, 2])
    assert (
        ctmem.plot.impulse_response(layer, ax, times=points, channels=[(1, 2)], unit="h")
        is ax
    )
    assert_close(
        ax.lines[0].get_ydata(), ctmem.impulse_response(layer, points)[:, 1, 2], 1e-12
    )
    assert ax.get_xlabel() == "Time (h)"
    gain, phase = ctmem.plot.bode(layer, frequencies=points)
    drawn = 10 ** (gain.lines[0].get_ydata() / 20) * np.exp(
        1j * np.radians(phase.lines[0].get_ydata())
    )
    assert_close(drawn, ctmem.frequency_response(layer, points)[:, 0, 0], 1e-9)
    assert ctmem.plot.bode(layer, ax=ax) is ax
    kernel = ctmem.plot.kernel(ctmem.ModeBank(16, order=0.25), lags=np.array([1, 16, 81]))
    for line in kernel.lines:
        assert_close(line.get_ydata(), np.array([1, 1 / 8, 1 / 27]), 0.005)
    assert kernel.get_xscale() == kernel.get_yscale() == "log"


def test_spectra(ax):
    cycle = ctmem.MarkovCycle.from_rates([1.0, 2.0, 3.0, 1.0, 2.0], [0.1] * 5)
    assert ctmem.plot.spectrum(cycle, ax) is ax
    assert_close(ax.lines[1].get_ydata()[1::2], np.asarray(cycle.envelope()), 1e-5)
    assert ax.collections[-1].get_array().tolist() == [0, 1, 1, 2, 2]
    us = plants.noise(300, 1)
    points = (
        ctmem.plot.spectrum(ctmem.dmdc(plants.run(us), us)).collections[0].get_offsets()
    )
    assert plants.distance(np.asarray(points) @ [1, 1j], np.exp(plants.POLES)) < 1e-8
