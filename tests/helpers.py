import equinox as eqx
import jax
import numpy as np


def assert_close(actual, expected, tolerance):
    """Every leaf is finite, and within `tolerance` of the expected leaf's largest entry."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got), np.asarray(want) * 1.0
        assert got.shape == want.shape
        assert np.isfinite(got).all()
        assert np.abs(got - want).max(initial=0) <= tolerance * np.abs(want).max(initial=0)


def assert_equal(actual, expected):
    assert_close(actual, expected, 0)


def map_floats(function, tree):
    return jax.tree.map(lambda x: function(x) if eqx.is_inexact_array(x) else x, tree)


def in_float64(tree):
    return map_floats(lambda x: np.asarray(x, np.float64), tree)


def random_rows(seed, length, width=3, dtype=np.float32):
    """`us`, `dt`, `mask` and `reset`, with an existing first row."""
    rng = np.random.default_rng(seed)
    us = rng.normal(size=(length, width)).astype(dtype)
    dt = rng.exponential(size=length).astype(dtype)
    mask, reset = rng.random(length) > 0.25, rng.random(length) < 0.1
    mask[0] = True
    return us, dt, mask, reset
