"""Linear plants with known answers, simulated on SciPy."""

import numpy as np
import pandas as pd
import scipy.linalg

POLES = np.array([-0.03 + 0.2j, -0.03 - 0.2j, -0.1 + 0.8j, -0.1 - 0.8j])
J = scipy.linalg.block_diag(*([[p.real, p.imag], [-p.imag, p.real]] for p in POLES[::2]))


def run(us, dt=1.0, J=J, out_size=1, start=None):
    """The outputs of x' = Jx + Bu and y = Cx, with B and C fixed by their shapes."""
    rng, (size, inputs) = np.random.default_rng(1), (len(J), us.shape[1])
    C, B = rng.normal(size=(out_size, size)), rng.normal(size=(size, inputs))
    augmented = np.pad(np.hstack([J, B]), ((0, inputs), (0, 0)))
    steps = scipy.linalg.expm(np.asarray(dt, float)[..., None, None] * augmented)[
        ..., :size, :
    ]
    x, xs = np.zeros(size) if start is None else np.asarray(start, float), []
    for step, u in zip(
        np.broadcast_to(steps, (len(us), size, size + inputs)), us, strict=True
    ):
        x = step @ np.append(x, u)
        xs.append(x)
    return np.array(xs) @ C.T


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def noisy(ys, share=0.05):
    return ys + share * ys.std(axis=0) * noise(*ys.shape, seed=99)


def error(actual, expected):
    """The root mean square, in deviations of each channel."""
    return np.sqrt(np.mean((np.asarray(actual) - expected) ** 2 / expected.var(axis=0)))


def distance(found, expected):
    """The farthest that any expected eigenvalue is from one that was found."""
    return np.abs(np.subtract.outer(np.asarray(found), expected)).min(axis=0).max()


def leader_and_follower(count, length, seed=0):
    """Many short series, in which b is what a was a step before."""
    a = noise(count, length + 1, seed=seed)
    ids, times = np.divmod(np.arange(count * length), length)
    return pd.DataFrame(
        {"id": ids, "time": times, "a": a[:, 1:].ravel(), "b": a[:, :-1].ravel()}
    )
