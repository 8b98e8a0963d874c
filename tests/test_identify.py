import tracemalloc

import numpy as np
import pandas as pd
import pydmd
import pytest
import scipy.signal

import ctmem

from .plants import POLES, distance, error, noise, noisy, run

PLAIN = {"delay_inputs": False, "reduce": "before", "standardise": False}


def free_run(fit, ys, us, cut):
    return fit.simulate(us[cut:], fit.warm_up(ys[:cut], us[:cut]))


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 2)])
def test_clean_data_give_the_plant_with_nothing_set(inputs, outputs):
    us = noise(600, inputs)
    ys = run(us, out_size=outputs)
    fit = ctmem.dmdc(ys[:400], us[:400])
    assert fit.rank == ctmem.dmdc(np.float32(ys), np.float32(us)).rank == 4
    assert distance(fit.eigenvalues, np.exp(POLES)) < 1e-9
    assert error(free_run(fit, ys, us, 400), ys[400:]) < 1e-9
    assert error(fit.simulate(us[fit.delays :]), ys[fit.delays :]) < 1e-9


@pytest.mark.parametrize("options", [{}, {"delays": 20, "rank": 4}])
def test_noisy_data(options):
    us = noise(5000, 1)
    ys = run(us)
    fit = ctmem.dmdc(noisy(ys)[:4000], us[:4000], **options)
    assert fit.rank == 4
    assert error(free_run(fit, noisy(ys), us, 4000), ys[4000:]) < 0.01


def test_the_plain_recipe_is_its_formula():
    us, delays, rank, ridge = noise(200, 2), 3, 4, 0.7
    ys = noisy(run(us, out_size=2))
    fit = ctmem.dmdc(ys, us, delays=delays, rank=rank, ridge=ridge, **PLAIN)
    vectors = np.vstack([ys[delays - 1 - k : len(ys) - k].T for k in range(delays)])
    basis = np.linalg.svd(vectors[:, :-1], full_matrices=False)[0][:, :rank]
    basis *= np.sign(np.diag(fit.projection @ basis))
    states = basis.T @ vectors
    omega = np.vstack([states[:, :-1], us[delays:].T])
    expected = states[:, 1:] @ omega.T @ np.linalg.inv(omega @ omega.T + ridge * np.eye(6))
    np.testing.assert_allclose(np.hstack([fit.A, fit.B]), expected, atol=1e-10)
    np.testing.assert_allclose(fit.initial_state, states[:, 0], atol=1e-10)


def test_the_plain_recipe_agrees_with_pydmd():
    us = noise(300, 2)
    ys = noisy(run(us, out_size=4))
    theirs = pydmd.DMDc(svd_rank=-1).fit(ys.T, us[1:].T)
    fit = ctmem.dmdc(ys, us, delays=1, rank=4, ridge=0, **PLAIN)
    assert distance(fit.eigenvalues, theirs.eigs) < 1e-10
    np.testing.assert_allclose(fit.projection.T @ fit.B, theirs.B, atol=1e-10)


def test_an_ill_conditioned_fit_keeps_its_poles():
    us = noise(500, 1)
    ys = run(us, out_size=4) * [1, 1e-3, 1e-6, 1e-9]
    fit = ctmem.dmdc(ys, us, delays=1, rank=4, ridge=0, **PLAIN)
    assert distance(fit.eigenvalues, np.exp(POLES)) < 1e-5


def test_the_matrices_are_those_of_scipy():
    us = noise(300, 2)
    fit = ctmem.dmdc(run(us), us, standardise=False)
    expected = scipy.signal.dlsim((fit.A, fit.B, fit.C, fit.D, 1), us, x0=np.ones(4))[1]
    np.testing.assert_allclose(fit.simulate(us, np.ones(4)), expected, atol=1e-10)


def test_no_pair_crosses_a_boundary_or_a_gap():
    us = [noise(length, 1, seed=length) for length in (90, 3, 150, 0, 40)]
    ys = [
        run(u, start=100 * noise(4, seed=len(u))).reshape(-1, 1) if len(u) else u
        for u in us
    ]
    ys[0][30:33], us[2][70] = np.nan, np.nan
    assert distance(ctmem.dmdc(ys, us).eigenvalues, np.exp(POLES)) < 1e-8


@pytest.mark.parametrize("level", [None, 0.0, 0.1])
def test_no_input_or_a_constant_one(level):
    us = np.full((200, 1), level or 0.0)
    ys = run(us, start=[1, 2, 3, 4])
    us = None if level is None else us
    fit = ctmem.dmdc(ys, us)
    assert distance(fit.eigenvalues, np.exp(POLES)) < 1e-8
    later = 200 - fit.delays if us is None else us[fit.delays :]
    assert error(fit.simulate(later), ys[fit.delays :]) < 1e-7


def test_a_constant_output():
    fit = ctmem.dmdc(np.full(50, 0.1), noise(50))
    np.testing.assert_allclose(fit.simulate(noise(9, seed=1)), np.full((9, 1), 0.1))


def test_offsets_and_scales():
    us = noise(600, 2)
    ys = run(us, out_size=2) * [1e-9, 1e7] + [1e-6, -1e12]
    us = us * [1e5, 1e-8] + [3e8, 0]
    fit = ctmem.dmdc(ys[:400], us[:400])
    assert error(free_run(fit, ys, us, 400), ys[400:]) < 1e-7


def test_wide_snapshots_need_few_rows():
    ys = run(np.zeros((30, 1)), out_size=500, start=[1, 2, 3, 4])
    fit = ctmem.dmdc(ys, delays=1, rank=4, reduce="before")
    assert distance(fit.eigenvalues, np.exp(POLES)) < 1e-8


def test_a_million_rows_in_bounded_memory():
    us = noise(10**6)
    ys = scipy.signal.lfilter([1], [1, -1.6, 0.8], us)
    tracemalloc.start()
    fit = ctmem.dmdc(ys, us, delays=24)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert distance(fit.eigenvalues, np.roots([1, -1.6, 0.8])) < 1e-9
    assert peak < ys.nbytes + us.nbytes  # the delay vectors would take 25 times that


def test_modes():
    us = noise(300, 1)
    fit = ctmem.dmdc(run(us, J=np.diag([0.01, -0.5, -0.02, -0.1])), us)
    np.testing.assert_allclose(fit.modes(0.5).rate, [-0.02, 0.04, 0.2, 1], rtol=1e-6)
    np.testing.assert_allclose(
        fit.slow_modes(2).half_life, np.log(2) / np.array([0.02, 0.1]), rtol=1e-6
    )
    modes = ctmem.dmdc(run(us), us).modes()
    np.testing.assert_allclose(modes.period, 2 * np.pi / POLES[::2].imag)
    assert str(modes).splitlines()[1].split() == ["0.03", "0.2", "31.416", "23.105"]


def test_too_little_data_says_how_much_is_needed():
    us = noise(32, 1)
    with pytest.raises(ValueError, match="needs 32 rows"):
        ctmem.dmdc(run(us)[:31], us[:31], delays=10)
    assert (
        distance(ctmem.dmdc(run(us), us, delays=10, rank=4).eigenvalues, np.exp(POLES))
        < 1e-6
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"us": noise(49, 1)}, "`us` must have a row for each"),
        ({"us": [noise(50), noise(50)]}, "trajectories"),
        ({"ys": [noise(50, 1), noise(50, 2)]}, "same number of channels"),
        ({"ys": noise(2, 50, 1)}, r"list\(ys\)"),
        ({"ys": np.full(50, np.nan)}, "NaN in every row"),
        ({"ys": np.append(noise(49), np.inf)}, "infinite at row 49"),
        ({"ys": np.array(["a"] * 50)}, "real numbers"),
        ({"ys": []}, "at least one row"),
        ({"ys": noise(3, 50), "us": None}, "time on the first axis"),
        ({"rank": 5, "delays": 2}, "`delays` of at least 5"),
        ({"ridge": -1}, "`ridge`"),
        ({"reduce": "never"}, "`reduce`"),
    ],
)
def test_bad_arguments_are_named(as_a_user, arguments, message):
    with pytest.raises(ValueError, match=message):
        ctmem.dmdc(**{"ys": noise(50, 1), "us": noise(50, 1), **arguments})


@pytest.mark.parametrize(("row", "share"), [(6, 0), (20, 0), (50, 0), (50, 0.01)])
def test_a_step_early_in_the_record(row, share):
    us = 1.0 * (np.arange(600) >= row)[:, None]
    fit = ctmem.dmdc(noisy(ys := run(us), share), us)
    assert error(fit.simulate(us[fit.delays :]), ys[fit.delays :]) < 1e-6 + 5 * share
    gain = fit.C @ np.linalg.solve(np.eye(fit.rank) - fit.A, fit.B) + fit.D
    assert gain[0, 0] == pytest.approx(ys[-1, 0], rel=1e-5 + 5 * share)


def test_masked_arrays_and_frames_of_mixed_columns():
    us = pd.DataFrame({"a": noise(300), "on": noise(300, seed=1) > 0})
    ys = run(us.to_numpy(float))
    ys[100] = -999
    fit = ctmem.dmdc(np.ma.masked_equal(ys, -999), us)
    assert distance(fit.eigenvalues, np.exp(POLES)) < 1e-8
