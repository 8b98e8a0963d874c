import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.integrate

import ctmem

from . import reference
from .cases import with_open_gates
from .helpers import assert_close, assert_equal, map_floats
from .plants import POLES, distance, error, noise, noisy, run

KEY = jr.key(0)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fitted(ys, us, dt=1.0, **options):
    return ctmem.DMDcMemory.from_data(ys, us, dt, key=KEY, **options)


def free_run(layer, ys, us, dt, cut):
    early, late = (dt[cut - 200 : cut], dt[cut:]) if np.ndim(dt) else (dt, dt)
    state = layer.warm_up(ys[cut - 200 : cut], us[cut - 200 : cut], early)
    return layer(us[cut:], late, state)


def poles(layer):
    return np.linalg.eigvals(np.float64(layer.generator.matrix()))


@pytest.mark.slow
def test_the_untrained_layer_is_the_fit_at_any_step(dtype):
    us = noise(600, 2)
    ys, us = 50 + 7 * run(us, out_size=2), 3 * us - 10
    layer = fitted(ys[:400], us[:400], 0.1)
    tolerance = {"float32": 2e-5, "float64": 1e-8}[dtype.name]
    assert distance(poles(layer), 10 * POLES) < 10 * tolerance
    assert error(layer(us, 0.1), ys) < tolerance
    assert error(free_run(layer, ys, us, 0.1, 400), ys[400:]) < tolerance
    dt = np.random.default_rng(0).exponential(size=600)
    expected = 50 + 7 * run((us + 10) / 3, dt, out_size=2)
    assert error(layer(us, 0.1 * dt), expected) < tolerance


@pytest.mark.parametrize(("even", "bound"), [(True, 0.01), (False, 0.03)])
def test_noisy_data(even, bound):
    us, dt = noise(4000, 1), np.random.default_rng(0).exponential(size=4000)
    dt, known = (1.0, 1.0) if even else (dt, dt[:3000])
    ys = run(us, dt)
    layer = fitted(noisy(ys)[:3000], us[:3000], known, state_size=4)
    assert error(free_run(layer, noisy(ys), us, dt, 3000), ys[3000:]) < bound


def test_uneven_trajectories_with_gaps_and_repeated_stamps():
    rng = np.random.default_rng(0)
    us = [noise(length, 1, seed=length) for length in (500, 300)]
    dt = [rng.uniform(0.2, 1.8, len(u)) for u in us]
    dt[0][[100, 200]] = 0, 1e7
    ys = [
        run(u, steps, start=noise(4, seed=len(u))) for u, steps in zip(us, dt, strict=True)
    ]
    ys[0][rng.random(500) < 0.2], us[1][150] = np.nan, np.nan
    layer = fitted(ys, us, [3600 * steps for steps in dt])
    assert layer.generator.state_size == 4
    assert distance(3600 * poles(layer), POLES) < 1e-5


def test_an_output_that_is_logged_seldom():
    us = np.repeat(noise(40), 50)
    ys = run(us[:, None], J=np.diag([-0.02]))[:, 0]
    seen = np.where(np.arange(2000) % 20, np.nan, ys)
    layer = fitted(seen, us, state_size=1)
    assert (
        error(
            layer(us[1000:, None], 1.0, layer.warm_up(seen[:1000], us[:1000]))[:, 0],
            ys[1000:],
        )
        < 1e-3
    )


def test_no_input():
    dt = np.random.default_rng(0).uniform(0.5, 1.5, 300)
    ys = run(np.zeros((300, 1)), dt, J=np.array([[0, 0.5], [-0.5, 0]]), start=[1, 2]) + 5
    layer = fitted(ys[:200], None, dt[:200], state_size=2)
    state = layer.warm_up(ys[:200], None, dt[:200])
    assert error(layer(np.empty((100, 0)), dt[200:], state), ys[200:]) < 1e-3


@pytest.mark.parametrize("J", [np.diag([0, -0.3]), np.array([[0, 0.01], [0, 0]])])
def test_marginal_modes_survive(J):
    us = noise(1500, 1)
    ys = run(us, J=J)
    assert error(fitted(ys[:500], us[:500], state_size=2)(us), ys) < 1e-3


def test_a_chain_of_equal_lags():
    us = noise(600, 1)
    ys = run(us, J=0.2 * (np.eye(4, k=-1) - np.eye(4)))
    assert error(fitted(ys, us, state_size=4)(us), ys) < 1e-4


@pytest.mark.parametrize("delay", [1, 3, 4])
def test_a_pure_delay_takes_the_nearest_and_reports_the_loss(delay):
    us = noise(1000, 1)
    ys = np.roll(us, delay)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer = fitted(ys[10:], us[10:])
    lost = error(layer(us[10:])[50:], ys[60:])
    assert lost < 0.1
    assert layer.mismatch == pytest.approx(lost, rel=0.3)
    assert any("pure delay" in str(w.message) for w in caught) == (layer.mismatch > 0.01)


def test_too_many_states_do_no_harm():
    us = noise(4000, 1)
    ys = run(us)
    with warnings.catch_warnings(action="ignore"):
        layer = fitted(noisy(ys)[:3000], us[:3000], state_size=11, delays=20)
    assert error(free_run(layer, noisy(ys), us, 1.0, 3000), ys[3000:]) < 0.02
    assert error(fitted(ys, us, state_size=7)(us), ys) < 1e-4


def test_a_growing_plant_is_kept_only_on_request():
    us = noise(200, 1)
    ys = run(us, J=np.diag([0.02, -0.3]))
    assert error(fitted(ys, us, stability=None)(us), ys) < 1e-4
    with pytest.warns(UserWarning, match="growing mode"):
        assert poles(fitted(ys, us)).real.max() <= 0
    dt = np.random.default_rng(0).uniform(0.5, 1.5, 200)
    with pytest.warns(UserWarning, match="growing mode"):
        fitted(run(us, dt, J=np.diag([0.02, -0.3])), us, dt, state_size=2)


def test_nothing_blows_up_and_a_marginal_mode_grows_linearly():
    us = noise(200, 1)
    layer = fitted(run(us, J=np.diag([0, -0.3])), us)
    rng = np.random.default_rng(0)
    for size in (0, 0.01, 1, 30):
        moved = map_floats(
            lambda x, s=size: x + jnp.float32(s * rng.normal(size=x.shape)), layer
        )
        assert poles(moved).real.max() <= 0
        ys = np.abs(with_open_gates(moved)(np.ones((10_000, 1))))
        assert ys.max() <= 2.2 * ys[:5000].max() < np.inf


def test_halving_the_step_converges_to_the_neural_ode():
    layer = with_open_gates(ctmem.DMDcMemory(1, 1, 4, timescales=(1, 5), key=KEY))
    J, drive, read = reference.dmdc_parts(layer)
    u = np.ones(1)
    x = scipy.integrate.solve_ivp(
        lambda _, x: J @ x + drive(x, u), (0, 2), np.zeros(4), rtol=1e-10, atol=1e-12
    ).y[:, -1]
    errors = [abs(layer(np.ones((n, 1)), 2 / n)[-1] - read(x, u)) for n in (32, 64, 128)]
    np.testing.assert_allclose(np.divide(errors[:-1], errors[1:]), 2, rtol=0.1)
    assert_close(layer(np.ones((1, 1)), 2.0, method=ctmem.ODE())[0], read(x, u), 1e-5)


def test_without_a_residual_it_runs_on_the_linear_engine():
    us, dt = noise(300, 1), np.random.default_rng(0).exponential(size=300)
    layer = with_open_gates(fitted(run(us) + 9, us + 1, width=0))
    for steps in (dt, 0.5):
        assert_close(layer(us, steps), reference.run(layer, us, steps), 1e-5)


def test_a_closed_gate_has_a_gradient():
    layer = ctmem.DMDcMemory(1, 1, 4, key=KEY)
    slopes = eqx.filter_grad(lambda layer: jnp.sum(layer(noise(20, 1)) ** 2))(layer)
    assert np.all(slopes.residual.gate != 0) and np.all(slopes.correction.gate != 0)


def test_warm_up_of_a_nonlinear_layer_with_gaps():
    us = noise(400, 1)
    layer = with_open_gates(fitted(run(us), us))
    ys = np.array(layer(us))
    ys[210:220], seen = np.nan, us.copy()
    seen[205] = np.nan
    state = layer.warm_up(ys[200:300], seen[200:300])
    assert error(layer(us[300:], 1.0, state), ys[300:]) < 1e-3


def test_warm_up_follows_a_plant_that_noise_drives():
    us = noise(3000, 1)
    ys = run(us, J=np.diag([-0.02]))
    layer = fitted(ys, None, state_size=1)
    pasts = ys.reshape(100, 30, 1)
    states = jax.vmap(layer.warm_up)(pasts[:, :-1])
    next_ys = jax.vmap(lambda state: layer.step(np.empty(0), 1.0, state)[0])(states)
    assert error(next_ys, pasts[:, -1]) < 1.05 * error(pasts[:, -2], pasts[:, -1])


def with_matrix(matrix, stability):
    layer = ctmem.DMDcMemory(
        1, 1, len(matrix), timescales=(1, 9), stability=stability, key=KEY
    )
    return eqx.tree_at(lambda layer: layer.generator.weight, layer, jnp.float32(matrix))


def test_the_projection_barely_moves_a_defective_matrix():
    J = 0.01 * np.eye(4) + np.eye(4, k=1) + np.diag([0, 1e-6, 2e-6, -0.5])
    model = [with_matrix(J, "projection"), with_matrix(J, None)]
    projected, untouched = eqx.filter_jit(ctmem.project_stable)(model)
    assert poles(projected).real.max() < 1e-8
    assert np.abs(projected.generator.matrix() - J).max() < 0.0101
    assert_equal(untouched, model[1])


def test_the_penalty_and_its_gradient():
    def penalty(matrix):
        layer = with_matrix(matrix, "penalty")
        value, slopes = eqx.filter_value_and_grad(ctmem.stability_penalty)(
            layer, weight=3.0
        )
        return value, slopes.generator.weight

    value, slopes = penalty(np.diag([0.1, -0.2]))
    assert_close(value, 3 * np.expm1(0.1) ** 2, 1e-5)
    assert_close(slopes, np.diag([6 * np.expm1(0.1) * np.exp(0.1), 0]), 1e-5)
    assert np.abs(penalty(0.1 * np.eye(3) + np.eye(3, k=1))[1]).max() < 1e4
    assert not penalty(np.eye(3, k=1))[1].any()


def test_bad_arguments_are_named(as_a_user):
    layer = ctmem.DMDcMemory(1, 1, 4, key=KEY)
    for call, message in [
        (lambda: layer.warm_up(noise(5, 1)), "`ys` and `us`"),
        (lambda: layer.warm_up(noise(5, 1), noise(5, 1), -1.0), "`dt`"),
        (lambda: fitted(noise(50), noise(50), noise(50)), "`dt`.*row"),
        (lambda: fitted(noise(50), noise(50), 0.0), "span some time"),
        (lambda: fitted(noise(3), noise(3)), "Too little data"),
        (lambda: fitted(noise(50), noise(50), stability="yes"), "`stability`"),
        (lambda: ctmem.DissipativeGenerator(np.eye(2)), "no positive eigenvalue"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
