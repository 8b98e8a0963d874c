import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctmem

from . import reference
from .helpers import assert_close, assert_equal, random_rows

KEY = jr.key(0)


def memory(seed, in_size=3, out_size=2):
    return ctmem.SpectralMemory(in_size, out_size, 8, key=jr.key(seed))


@pytest.fixture(scope="module", params=["sum", "concatenate", "stack"])
def bidirectional(request):
    if request.param == "stack":
        return ctmem.Stack(3, 2, 4, width=5, bidirectional=True, key=KEY)
    return ctmem.Bidirectional(memory(0), memory(1), merge=request.param)


@given(seed=st.integers(0, 2**32 - 1))
def test_bidirectional_with_masks_resets_and_uneven_steps(bidirectional, seed):
    us, dt, mask, reset = random_rows(seed, 23)
    us[~mask], dt[~mask] = np.nan, np.nan
    for steps in (dt, 0.5):
        expected = reference.run(bidirectional, us, steps, mask, reset)
        assert_close(bidirectional(us, steps, mask=mask, reset=reset), expected, 1e-5)


def with_all_frequencies(slopes):
    """One δ alone has a gradient that nearly cancels, so it is no scale for its error."""

    def join(node):
        if not isinstance(node, ctmem.ModePairs):
            return node
        return node.raw_decay, jnp.concatenate([node.raw_frequency, node.raw_delta])

    return jax.tree.map(
        join, slopes, is_leaf=lambda node: isinstance(node, ctmem.ModePairs)
    )


def test_bidirectional_gradients_ignore_masked_rows():
    layer = ctmem.Bidirectional(memory(0), memory(1))
    us, dt, mask, _ = random_rows(0, 23)
    us[~mask], dt[~mask] = np.nan, np.nan
    slope = eqx.filter_grad(lambda layer, *rows, **kw: jnp.sum(layer(*rows, **kw) ** 2))
    slopes = slope(layer, us, dt, mask=mask), slope(layer, us[mask], dt[mask])
    assert_close(*map(with_all_frequencies, slopes), 1e-5)


def test_bidirectional_layers_have_no_state():
    assert not hasattr(ctmem.Bidirectional(memory(0), memory(1)), "scan")
    stack = ctmem.Stack(3, 2, 4, width=4, bidirectional=True, key=KEY)
    with pytest.raises(ValueError, match="bidirectional"):
        stack.scan(np.ones((5, 3)))


def test_dropout():
    plain = ctmem.Block(memory(0, 8), key=KEY)
    dropping = ctmem.Block(memory(0, 8), dropout=0.25, key=KEY)
    us = random_rows(0, 500, 8)[0]
    with pytest.raises(ValueError, match="`key`"):
        dropping(us)
    assert_equal(eqx.nn.inference_mode(dropping)(us), plain(us))
    branch = np.asarray(dropping(us, key=KEY) - us)
    assert np.mean(branch == 0) == pytest.approx(0.25, abs=0.03)
    assert_close(branch, np.where(branch == 0, 0, (plain(us) - us) / 0.75), 1e-5)
    assert not np.array_equal(dropping(us, key=jr.key(1)) - us, branch)


def test_a_stack_of_different_memories_with_dropout():
    selective = functools.partial(ctmem.SpectralMemory, selective=True)
    stack = ctmem.Stack(
        3, 2, 4, width=5, memory=[ctmem.SpectralMemory, selective], dropout=0.5, key=KEY
    )
    assert [block.memory.selector is None for block in stack.blocks] == [True, False]
    us, dt, _, _ = random_rows(0, 9)
    expected = reference.run(stack, us, dt)
    assert_close(eqx.nn.inference_mode(stack)(us, dt), expected, 1e-5)
    batch = jax.vmap(lambda key: stack(us, dt, key=key))(jr.split(KEY))
    assert not np.allclose(*batch)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ctmem.Bidirectional(memory(0), memory(1, 4)), "`in_size`"),
        (lambda: ctmem.Bidirectional(memory(0), memory(1, 3, 3)), "`out_size`"),
        (lambda: ctmem.Bidirectional(memory(0), memory(1), merge="max"), "`merge`"),
        (lambda: ctmem.Bidirectional(memory(0), None), "`backward`"),
        (lambda: ctmem.Block(jnp.tanh, key=KEY), "`memory`"),
        (lambda: ctmem.Block(memory(0), dropout=1, key=KEY), "`dropout`"),
        (lambda: ctmem.Stack(3, 2, 4, width=1, key=KEY), "`width`"),
        (lambda: ctmem.discretize(memory(0), 1.0), "layer.generator"),
        (lambda: ctmem.Stack(3, 2, 4, depth=0, key=KEY), "`depth`"),
        (lambda: ctmem.Stack(3, 2, 4, width=-1, key=KEY), "`width`"),
        (lambda: ctmem.Stack(3, 2, 4, memory=memory(0), key=KEY), "`memory`"),
        (
            lambda: ctmem.Stack(3, 2, 4, memory=[ctmem.SpectralMemory], key=KEY),
            "`depth`",
        ),
    ],
)
def test_bad_arguments_are_named(as_a_user, make, name):
    with pytest.raises(ValueError, match=name):
        make()
