import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.stats

import ctmem

from . import reference
from .helpers import assert_close
from .plants import noise

DT = np.array([0, 0.3, 1e-6, 2.0, 0, 40.0, 1.0])
TOLERANCE = {"float32": 3e-7, "float64": 1e-9}


def pairs():
    return ctmem.BlockDiagonal(
        [
            ctmem.ModePairs.from_rates([0.1], [2.0], time_unit=3.0),
            ctmem.ModePairs.from_rates([0.01, 0.3], [0, 0.5], defective=True),
        ]
    )


def conditioned(J, C, W, R, ys, dt, prior):
    """The likelihood and the last state, from the joint Gaussian of all the rows."""
    size, covariance = len(J), prior
    for step in dt:
        A = scipy.linalg.expm(step * J)
        Q = scipy.integrate.quad_vec(
            lambda s: scipy.linalg.expm(s * J) @ W @ scipy.linalg.expm(s * J).T,
            0,
            step,
            epsrel=1e-12,
        )[0]
        cross = A @ covariance[-size:]
        covariance = np.block([[covariance, cross.T], [cross, cross[:, -size:] @ A.T + Q]])
    seen = ~np.isnan(ys.ravel())
    H = np.kron(np.eye(len(dt) + 1)[1:], C)[seen]
    joint = H @ covariance @ H.T + np.diag(np.tile(R, len(dt))[seen])
    gain = np.linalg.solve(joint, H @ covariance[:, -size:]).T
    likelihood = scipy.stats.multivariate_normal(cov=joint).logpdf(ys.ravel()[seen])
    return (
        likelihood,
        gain @ ys.ravel()[seen],
        (covariance[-size:] - gain @ H @ covariance)[:, -size:],
    )


def outputs():
    ys = noise(len(DT), 2)
    ys[1, 0], ys[3] = np.nan, np.nan
    return ys


@pytest.mark.parametrize("kind", ["pairs", "full diffusion", "singular"])
def test_it_is_gaussian_conditioning(dtype, kind):
    generator = (
        np.eye(6, k=1) * [0, 0.1, 0, 1, 0, 0] - np.diag([0, 0, 1, 1, 50, 0])
        if kind == "singular"
        else pairs()
    )
    J = (
        generator
        if kind == "singular"
        else reference.evaluate(lambda g: g.matrix(), generator)
    )
    factor = noise(6, 3) if kind == "full diffusion" else np.diag(noise(6))
    C, W, R, prior = (
        noise(2, 6),
        factor @ factor.T,
        np.array([0.1, 0.5]),
        np.diag([1e3, 1, 1, 2, 1, 1]),
    )
    kalman = ctmem.KalmanFilter(
        generator, C, diffusion=W if kind == "full diffusion" else np.diag(W), noise=R
    )
    result = kalman(outputs(), DT, ctmem.Belief(np.zeros(6), prior))
    expected = conditioned(J, C, W, R, outputs(), DT, prior)
    assert_close((result.log_likelihood, *result.state), expected, TOLERANCE[dtype.name])
    _, mean, covariance = conditioned(J, C, W, R, outputs()[:4], DT[:4], prior)
    forecast = mean, C @ mean, np.diag(C @ covariance @ C.T) + R
    assert_close([part[3] for part in result[:3]], forecast, TOLERANCE[dtype.name])
    assert result.means.dtype == dtype == jnp.ones(1).dtype


def test_a_diffuse_prior_and_a_long_step_with_64_bits_off():
    # The level's variance falls from 1e10 to 1e-3, which float32 cannot follow.
    kalman = ctmem.KalmanFilter(
        np.diag([0.0, -1]), np.ones((1, 2)), diffusion=[0, 2e-3], noise=1e-3
    )
    ys, prior = (
        np.float32([[5], [5.1], [4.8]]),
        ctmem.Belief(np.zeros(2), np.diag([1e10, 1e-3])),
    )
    state = jax.jit(lambda ys: kalman(ys, 1e8, prior).state)(ys)
    assert_close((state.mean[0], state.covariance[0, 0]), (ys.mean(), 2e-3 / 3), 1e-3)


@pytest.mark.parametrize("kind", ["pairs", "dense"])
def test_gradients_under_jit_and_vmap(dtype, kind):
    generator, C = pairs() if kind == "pairs" else ctmem.MarkovCycle(6), noise(2, 6)
    J = reference.evaluate(lambda g: g.matrix(), generator)

    def likelihood(point, ys):
        kalman = ctmem.KalmanFilter(
            generator, point[0] * C, diffusion=point[1], noise=point[2]
        )
        return kalman(ys, point[3] * DT[:4]).log_likelihood

    def expected(point, ys):
        gain, W, R, speed = point
        return conditioned(
            J, gain * C, W * np.eye(6), np.full(2, R), ys, speed * DT[:4], np.eye(6)
        )[0]

    point, batch = np.array([1, 0.5, 0.25, 2]), np.stack([outputs()[:4], outputs()[3:]])
    total = lambda point: jax.vmap(likelihood, (None, 0))(point, batch).sum()  # noqa: E731
    slopes = [
        sum(expected(point + h, ys) - expected(point - h, ys) for ys in batch) / 2e-5
        for h in 1e-5 * np.eye(4)
    ]
    assert_close(jax.jit(jax.grad(total))(jnp.asarray(point)), np.array(slopes), 1e-5)


def test_gradients_reach_the_generator_and_pieces_equal_the_whole():
    kalman = ctmem.KalmanFilter(ctmem.ModePairs(2), noise(2, 2), diffusion=1, noise=1)
    slopes = eqx.filter_grad(lambda k: k(outputs(), DT).log_likelihood)(kalman).generator
    with jax.enable_x64(True):
        moved = [
            eqx.tree_at(
                lambda k: k.generator.raw_frequency,
                kalman,
                replace_fn=lambda x, h=h: np.float64(x) + h,
            )
            for h in (1e-6, -1e-6)
        ]
        above, below = (np.float64(k(outputs(), DT).log_likelihood) for k in moved)
    assert_close(slopes.raw_frequency[0], (above - below) / 2e-6, 1e-5)
    first = kalman(outputs()[:3], DT[:3])
    assert_close(
        kalman(outputs()[3:], DT[3:], first.state).state, kalman(outputs(), DT).state, 1e-6
    )


def test_bad_arguments_are_named(as_a_user):
    def run(readout=((1, 0),), diffusion=1, noise=1, ys=((0,),), dt=1, state=None):
        return ctmem.KalmanFilter(-np.eye(2), readout, diffusion=diffusion, noise=noise)(
            ys, dt, state
        )

    for name, value in [
        ("readout", [1, 0]),
        ("diffusion", -1),
        ("noise", 0),
        ("ys", [0]),
        ("dt", -1),
        ("state", ([0], 1)),
    ]:
        with pytest.raises(ValueError, match=f"`{name}"):
            run(**{name: value})
