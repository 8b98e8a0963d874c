import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import ctmem

from .helpers import assert_close, assert_equal
from .plants import error, noise, run

KEY = jr.key(0)


def descend(loss, **options):
    options = {"optimiser": optax.sgd(0.1), "updates": 20, "check_every": 3} | options
    return ctmem.minimise(lambda x, *_: loss(x), jnp.array(1.0), None, key=KEY, **options)


def test_the_updates_are_those_of_a_plain_loop():
    x, history = descend(lambda x: x**2)
    assert_close(x, 0.8**20, 1e-5)
    assert_close(history.loss, 0.64 ** np.arange(20), 1e-6)
    assert_close(history.gradient_norm, 2 * 0.8 ** np.arange(20), 1e-6)
    assert history.checks.tolist() == [0, 3, 6, 9, 12, 15, 18, 20]


def test_it_stops_early_and_returns_the_best():
    x, history = descend(lambda x: x**2, validate=lambda x: abs(x - 0.25), patience=2)
    assert_close(x, 0.8**6, 1e-5)
    assert (history.best, history.checks[-1]) == (6, 12)
    assert descend(lambda x: x**2, validate=lambda x: -x)[0] == 1


def test_divergence_is_an_error_that_keeps_the_best_model():
    with pytest.raises(ctmem.DivergenceError, match="at update 7") as caught:
        descend(lambda x: x**2 + 0 * jnp.log(x - 0.25))
    assert_close(caught.value.model, 0.8**6, 1e-5)
    with pytest.raises(ctmem.DivergenceError, match="before any update"):
        descend(lambda x: x * jnp.nan)
    with pytest.raises(ctmem.DivergenceError, match="validation score"):
        descend(lambda x: x**2, validate=lambda x: np.nan)


def test_the_progress_bar(capsys):
    descend(lambda x: x**2)
    assert capsys.readouterr().err == ""
    descend(lambda x: x**2, progress=True)
    assert "20/20" in capsys.readouterr().err


def test_a_dmdc_layer_learns_a_saturation():
    us = noise(3000, 1)
    ys = 100 * np.tanh(run(us, J=np.diag([-0.2, -0.6])))
    layer = ctmem.DMDcMemory.from_data(
        ys[:2000], us[:2000], state_size=2, readout_width=8, key=KEY
    )
    options = {"window": 32, "batch_size": 8, "learning_rate": 0.02, "updates": 1000}
    trained, _ = ctmem.train(layer, ys[:2000], us[:2000], **options, key=KEY)
    assert error(trained(us)[2000:], ys[2000:]) < error(layer(us)[2000:], ys[2000:]) / 5


def test_windows_score_the_right_rows():
    # The layer is the plant, and starts each trajectory at rest as the plant does.
    layer = ctmem.SpectralMemory(1, 1, 4, key=KEY)
    us = [noise(length, 1, seed=length) for length in (30, 9, 17)]
    dt = [np.abs(noise(len(u), seed=1)) for u in us]
    ys = [np.array(layer(*rows)) for rows in zip(us, dt, strict=True)]
    ys[0][5], ys[1][:2], ys[2][-1] = np.nan, 50, ys[2][-1] + 1
    options = {"window": None, "context": 2, "validation": (ys, us, dt), "updates": 1}
    _, history = ctmem.train(layer, ys, us, dt, **options, penalty=lambda _: 2.0, key=KEY)
    expected = 1 / np.nanvar(np.concatenate(ys)) / (56 - 3 * 2 - 1)
    assert_close(history.validation[0], expected, 1e-4)
    assert_close(history.loss[0], 2 + expected, 1e-6)


def test_the_held_out_rows_reach_no_update_and_dropout_gets_a_key():
    stack, us = ctmem.Stack(1, 1, 4, width=4, depth=1, dropout=0.1, key=KEY), noise(100, 1)
    ys, options = run(us), {"window": 8, "updates": 30, "patience": None, "key": KEY}
    changed = np.where(np.arange(100)[:, None] < 80, ys, 1e3)
    first, second = (ctmem.train(stack, y, us, **options)[1] for y in (ys, changed))
    assert_equal(first.loss, second.loss)
    assert second.validation[0] > 100 * first.validation[0]


@pytest.mark.slow
def test_each_stability_setting_holds_a_growing_plant_back():
    us = noise(100, 1)
    ys, rates = run(us, J=np.diag([0.05])), {}
    for stability in (None, "penalty", "projection"):
        options = {
            "timescales": (1, 99),
            "width": 0,
            "readout_width": 0,
            "stability": stability,
        }
        layer = ctmem.DMDcMemory(1, 1, 1, **options, key=KEY)
        options = {
            "window": None,
            "context": 0,
            "validation": None,
            "stability_weight": 1e5,
        }
        layer, _ = ctmem.train(
            layer, ys, us, **options, updates=300, learning_rate=0.01, key=KEY
        )
        rates[stability] = float(layer.generator.matrix()[0, 0])
    assert rates["projection"] == 0 < rates["penalty"] < rates[None] / 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": print}, "ctmem.minimise"),
        ({"us": noise(50, 2)}, "1 inputs"),
        ({"validation": 1.5}, "`validation`"),
        ({"context": 45}, "`context`"),
        ({"window": 0}, "`window`"),
    ],
)
def test_bad_arguments_are_named(as_a_user, arguments, message):
    layer = ctmem.SpectralMemory(1, 1, 4, key=KEY)
    with pytest.raises(ValueError, match=message):
        ctmem.train(
            **{"model": layer, "ys": noise(50), "us": noise(50), **arguments}, key=KEY
        )


def test_a_loss_function_is_traced_anew_and_a_module_is_not():
    goal, traces = [1.0], []

    def loss(x, data, key):
        traces.append(goal[0])
        return (x - goal[0]) ** 2

    def run(loss, rate):
        options = {"updates": 300, "learning_rate": rate, "key": jr.key(0)}
        return ctmem.minimise(loss, np.zeros((), np.float32), None, **options)[0]

    for goal[0] in (1.0, 2.0):
        assert run(loss, 0.1) == pytest.approx(goal[0], abs=1e-3)
    traces.clear()
    ends = [run(eqx.Partial(loss), rate) for rate in (0.1, 1e-3)]
    assert len(traces) == 1 and ends[0] > 1.99 and ends[1] < 0.2
