"""The Diffrax path, and outputs at query times."""

import diffrax
import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import jax.random as jr
import lineax as lx
import numpy as np
import pytest
import scipy.integrate

import ctmem
from ctmem._engine import semilinear

from . import reference
from .cases import CASES, WIDTH, with_open_gates
from .helpers import assert_close, assert_equal, random_rows

KEY = jr.key(0)
NAMED = {case.name: case for case in CASES}
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
in_float64 = pytest.mark.parametrize("dtype", ["float64"], indirect=True)


def lag():
    """y' = u - y."""
    layer = ctmem.LinearMemory(
        ctmem.DenseGenerator(-np.eye(1)), 1, 1, feedthrough=None, key=KEY
    )
    return eqx.tree_at(
        lambda m: (m.input_weight, m.readout), layer, (jnp.ones((1, 1)),) * 2
    )


class Formula(diffrax.AbstractPath):
    function: object
    t0: float = 0.0
    t1: float = 10.0

    def evaluate(self, t0, t1=None, left=True):
        return self.function(t0)


@eqx.filter_jit
def value_and_gradient(layer, us, dt, mask, reset, method):
    def loss(inputs):
        ys = inputs[0](*inputs[1:], mask=mask, reset=reset, method=method)
        return jnp.sum(jnp.sin(ys + 1)), ys

    slopes, ys = eqx.filter_grad(loss, has_aux=True)((layer, us, dt))
    return ys, jax.flatten_util.ravel_pytree(slopes)[0]


@pytest.mark.parametrize(
    "name", ["spectral-selective", "cyclic", "fractional-rnn", "stack"]
)
@pytest.mark.slow
def test_it_agrees_with_the_exact_path(name):
    us, dt, mask, reset = random_rows(0, 13)
    # A long step at rest, where the state's own error would allow any solver step.
    us[0], dt[0], dt[[4, 5]], mask[4] = 0, 9, 0, True
    us[~mask], dt[~mask] = np.nan, np.nan
    arguments = NAMED[name].make(), us, dt, mask, reset
    assert_close(
        value_and_gradient(*arguments, ctmem.ODE()),
        value_and_gradient(*arguments, None),
        3e-5,
    )


@in_float64
@pytest.mark.parametrize("adjoint", [None, diffrax.BacksolveAdjoint()])
@pytest.mark.slow
def test_the_error_follows_the_tolerance(dtype, adjoint):
    layer = ctmem.DMDcMemory(WIDTH, 2, 4, width=0, key=KEY)
    arguments = with_open_gates(layer), *random_rows(1, 9, dtype=dtype)
    method = ctmem.ODE(diffrax.Dopri8(), adjoint=adjoint, **TIGHT)
    assert_close(
        value_and_gradient(*arguments, method), value_and_gradient(*arguments, None), 1e-8
    )


@pytest.mark.parametrize(
    "generator",
    [
        ctmem.ModePairs(2),
        ctmem.ModePairs(6),
        ctmem.MarkovCycle(3),
        ctmem.MarkovCycle(5),
        ctmem.RefractoryChain(4),
        ctmem.ModeBank(8),
    ],
)
def test_a_generator_is_applied_by_its_bands(generator):
    J = np.float64(generator.matrix())
    x = np.cos(np.arange(len(J), dtype=np.float32))
    assert_close(semilinear._product(generator)(jnp.asarray(x)), J @ x, 1e-6)


def test_a_subclass_with_another_matrix_is_applied_whole():
    class Coupled(ctmem.ModePairs):
        def matrix(self):
            return super().matrix() + 0.25

    generator, x = Coupled(6), np.cos(np.arange(6, dtype=np.float32))
    expected = np.float64(generator.matrix()) @ x
    assert_close(semilinear._product(generator)(jnp.asarray(x)), expected, 1e-6)


def test_forward_mode_and_batches():
    layer, us = NAMED["spectral"].make(), jr.normal(KEY, (2, 5, WIDTH))

    def tangent(method):
        return jax.jvp(jax.vmap(lambda us: layer(us, method=method)), (us,), (us**2,))

    assert_close(tangent(ctmem.ODE(adjoint=diffrax.ForwardMode())), tangent(None), 1e-5)


def test_a_stiff_bank_needs_an_implicit_solver_and_says_so():
    layer, (us, dt, _, _) = NAMED["fractional"].make(), random_rows(0, 4)
    dt[2] = 1e5
    implicit = ctmem.ODE(diffrax.Kvaerno5())
    for scale in (1, 1000):
        ys = layer(scale * us, dt, method=implicit)
        assert_close(ys, scale * reference.run(layer, us, dt), 1e-5)
    with pytest.raises(Exception, match="implicit solver"):
        jax.block_until_ready(layer(us, dt, method=ctmem.ODE()))
    ys = layer(us, dt, method=ctmem.ODE(), check=False)
    assert np.isfinite(ys[:2]).all() and np.isnan(ys[2:]).all()


@in_float64
@pytest.mark.parametrize(
    ("interpolation", "order"), [("held", 1), ("linear", 2), ("cubic", 4)]
)
def test_the_order_of_an_interpolation(dtype, interpolation, order):
    def miss(count):
        share = np.linspace(0, 1, count + 1)
        times = share + 0.1 * np.sin(2 * np.pi * share) / np.pi
        method = ctmem.ODE(interpolation=interpolation, **TIGHT)
        y = lag()(times[:, None] ** 4, ctmem.intervals(times), method=method)[-1, 0]
        return abs(y - (9 - 24 / np.e))

    assert np.log2(miss(40) / miss(80)) == pytest.approx(order, abs=0.15)


@in_float64
@pytest.mark.parametrize(("solver", "order"), [(diffrax.Euler(), 1), (diffrax.Bosh3(), 3)])
def test_the_order_of_a_solver_on_a_path(dtype, solver, order):
    def miss(steps):
        y = lag()(Formula(jnp.sin), np.ones(1), method=ctmem.ODE(solver, steps=steps))
        return abs(y[0, 0] - (np.sin(1) - np.cos(1) + 1 / np.e) / 2)

    assert np.log2(miss(32) / miss(64)) == pytest.approx(order, abs=0.1)


@in_float64
@pytest.mark.parametrize("name", ["fractional", "dmdc", "stack"])
@pytest.mark.slow
def test_a_path_is_the_limit_of_its_samples(dtype, name):
    layer = (
        NAMED[name].make()
        if name != "stack"
        else ctmem.Stack(3, 2, 4, width=5, depth=1, key=KEY)
    )
    path = Formula(lambda t: jnp.sin(t * jnp.arange(1.0, 4)), t0=1.0)
    times = np.linspace(1, 3, 401)
    cubic = ctmem.ODE(interpolation="cubic", **TIGHT)
    expected = layer(jax.vmap(path.evaluate)(times), ctmem.intervals(times), method=cubic)
    assert_close(
        layer(path, np.ones(2), method=ctmem.ODE(**TIGHT)), expected[200::200], 1e-6
    )


@pytest.mark.slow
def test_diffrax_interpolation_as_a_path_with_gradients_and_an_end():
    layer, (us, dt, _, _) = NAMED["spectral"].make(), random_rows(0, 6)
    dt[0] = 0

    def by_path(us, dt=dt):
        path = diffrax.LinearInterpolation(np.cumsum(dt), us)
        return layer(path, dt, method=ctmem.ODE()).sum()

    def by_rows(us):
        return layer(us, dt, method=ctmem.ODE(interpolation="linear")).sum()

    assert_close(
        *(jax.value_and_grad(f)(jnp.asarray(us)) for f in (by_path, by_rows)), 2e-5
    )
    with pytest.raises(Exception, match="after the path's `t1`"):
        jax.block_until_ready(lag()(Formula(jnp.sin), np.full(3, 4.0), method=ctmem.ODE()))


def test_an_interpolated_stream_is_causal_and_heeds_masks_and_resets():
    layer, method = NAMED["stack"].make(), ctmem.ODE(interpolation="cubic")
    us, dt, mask, reset = rows = random_rows(3, 12)
    reset[:] = np.arange(12) == 8
    mask[8] = True

    def scan(us, dt, mask, reset, state=None):
        return layer.scan(us, dt, state, mask, reset, method=method)

    whole = scan(*rows)[0]
    first, state = scan(*(a[:6] for a in rows))
    assert_close(np.vstack([first, scan(*(a[6:] for a in rows), state)[0]]), whole, 1e-5)
    kept = np.flatnonzero(mask[:8])
    assert_close(layer(us[kept], dt[kept], method=method), whole[kept], 1e-5)
    later = (np.concatenate([a[8:], a[:2]]) for a in (us, dt, mask, np.zeros(12, bool)))
    assert_close(scan(*later)[0][:4], whole[8:], 1e-5)
    assert_equal(layer(us, dt, state), layer(us, dt, tuple(part.state for part in state)))


def test_close_samples_make_no_overshoot():
    us, dt = np.float32([[0], [1], [0], [0]]), np.float32([0, 1, 1e-6, 5])
    assert np.abs(lag()(us, dt, method=ctmem.ODE(interpolation="cubic"))).max() < 1


def test_a_generator_in_a_users_own_solves():
    generator, b = ctmem.MarkovCycle(4), jnp.arange(4.0)
    A, K = reference.discretize(np.float64(generator.matrix()), 2.0)
    for drive, forced in ((None, 0), (b, K @ b), (Formula(lambda t: b), K @ b)):
        solution = diffrax.diffeqsolve(
            generator.term(), diffrax.Tsit5(), 0, 2, 0.1, b[::-1], drive
        )
        assert_close(solution.ys[0], A @ b[::-1] + forced, 1e-5)
    x = lx.linear_solve(ctmem.ModePairs(4).operator(), b).value
    assert_close(x, np.linalg.solve(ctmem.ModePairs(4).matrix(), b), 1e-5)


@pytest.mark.parametrize(
    ("name", "method"),
    [(name, None) for name in ("cyclic", "fractional-rnn", "dmdc", "stack")]
    + [("fractional", ctmem.ODE())],
)
@pytest.mark.slow
def test_a_query_is_a_partial_step_from_the_row_before(name, method):
    layer, us = NAMED[name].make(), random_rows(0, 5)[0]
    times, mask = np.array([0, 1, 1, 2, 4.0]), np.array([True, True, True, False, True])
    dt, at = ctmem.intervals(times, mask=mask), [9.0, 0.25, 1.0, 3.0]
    queries = ctmem.locate(times, at, mask=mask)

    def after(row, u, lead):
        kept = np.flatnonzero(mask[: row + 1])
        return reference.run(layer, np.vstack([us[kept], u]), np.append(dt[kept], lead))[-1]

    on_row = reference.run(layer, us, dt, mask)[2]
    for causal, (early, late) in ((False, (1, 4)), (True, (0, 2))):
        expected = [
            after(4, us[4], 5),
            after(0, us[early], 0.25),
            on_row,
            after(2, us[late], 2),
        ]
        ys = layer.outputs_at(queries, us, dt, mask=mask, causal=causal, method=method)
        assert_close(ys, np.array(expected), 2e-5)


def test_a_query_is_no_event():
    layer, us = NAMED["chain-impulse"].make(), random_rows(0, 2)[0]
    expected = reference.run(layer, [us[0], 0 * us[0]], [0, 0.5])[-1:]
    assert_close(
        layer.outputs_at(ctmem.locate([0, 1], [0.5]), us, np.array([0, 1])), expected, 1e-5
    )


def test_queries_follow_an_interpolation_or_a_path():
    times = np.array([0, 0.5, 1, 1.5, 2.2, 3])
    at, dt = np.array([2.0, 2.9, 4.0]), ctmem.intervals(times)
    queries, method = ctmem.locate(times, at), ctmem.ODE(interpolation="linear")

    def solved(signal):
        options = {"t_eval": at, "rtol": 1e-9, "atol": 1e-11, "max_step": 0.05}
        return scipy.integrate.solve_ivp(
            lambda t, y: signal(t) - y, (0, 4), [0], **options
        ).y.T

    ys = lag().outputs_at(queries, times[:, None] ** 3, dt, method=method)
    assert_close(ys, solved(lambda t: np.interp(t, times, times**3)), 1e-5)
    assert_close(
        lag().outputs_at(queries, Formula(jnp.sin), dt, method=method), solved(np.sin), 1e-5
    )
    cubic = ctmem.ODE(interpolation="cubic")
    ys = lag().outputs_at(queries, times[:, None] ** 3, dt, method=cubic)
    last = lag()(times[:, None] ** 3, dt, method=cubic)[-1]
    assert_close(ys[2], 27 + (last - 27) / np.e, 1e-5)


def test_dates_are_located_without_loss():
    times = np.datetime64("2024-01-01", "ns") + np.array([0, 5, 9], "m8[ns]")
    rows, leads = ctmem.locate(
        times, [times[1] + np.timedelta64(1, "ns"), np.datetime64("2024-01-02")], unit="ns"
    )
    assert rows.tolist() == [1, 2] and leads.tolist() == [1, 86400e9 - 9]


def test_bad_arguments_are_named(as_a_user):
    path, us = Formula(jnp.sin), np.ones((2, 1))
    for call, message in [
        (lambda: ctmem.ODE(diffrax.Tsit5), "`solver`"),
        (lambda: ctmem.ODE(diffrax.Euler()), "`steps`"),
        (lambda: ctmem.ODE(interpolation="spline"), "`interpolation`"),
        (lambda: lag()(path, np.ones(2)), "needs `method"),
        (lambda: lag()(path, 1.0, method=ctmem.ODE()), "each row"),
        (
            lambda: ctmem.Bidirectional(lag(), lag())(path, np.ones(2), method=ctmem.ODE()),
            "path",
        ),
        (
            lambda: lag()(Formula(jnp.sin, 1.7e9, 2e9), np.ones(2), method=ctmem.ODE()),
            "Subtract",
        ),
        (lambda: lag().outputs_at(np.ones(2), us), "ctmem.locate"),
        (lambda: ctmem.locate([1, 2], [0.5]), "before the first row"),
        (lambda: ctmem.locate([1, 2], [np.datetime64("2024")]), "same kind"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(Exception, match="among these rows"):
        jax.block_until_ready(lag().outputs_at(ctmem.locate([0, 1, 2], [5]), us))
