"""What holds for every layer."""

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import ctmem

from . import reference
from .cases import MARKED, WIDTH
from .helpers import assert_close, assert_equal, in_float64, map_floats, random_rows

LENGTH = 13
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
# Chunks of 5 leave a partial one at the end of LENGTH rows.
IN_CHUNKS, AS_TREE = ctmem.Exact(chunk_size=5), ctmem.Exact(parallel=True)
seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module", params=MARKED)
def case(request):
    yield request.param
    jax.clear_caches()


@pytest.fixture(scope="module")
def layer(case):
    return case.make()


def scan(layer, us, dt, mask, reset, state=None):
    return layer.scan(us, dt, state, mask, reset)


def following_output(layer, state):
    """States are compared by what they lead to, since they may hold rounding errors."""
    us, dt, mask, _ = random_rows(99, LENGTH)
    return scan(layer, us, dt, mask, np.zeros(LENGTH, bool), state)[0]


@eqx.filter_jit
def gradient(inputs, weights, mask, reset, method):
    def loss(inputs):
        layer, us, dt = inputs
        return jnp.sum(weights * layer(us, dt, mask=mask, reset=reset, method=method))

    return eqx.filter_grad(loss)(inputs)


def test_values(case, dtype):
    layer = case.make()
    us, dt, mask, reset = random_rows(0, LENGTH, dtype=dtype)
    for steps, method in [(dt, IN_CHUNKS), (0.75, IN_CHUNKS), (dt, AS_TREE)]:
        ys = layer(us, steps, mask=mask, reset=reset, method=method)
        assert ys.dtype == dtype
        expected = reference.run(layer, us, steps, mask, reset)
        assert_close(ys, expected, TOLERANCE[dtype.name])


@pytest.mark.parametrize("length", [1, 131])
def test_lengths_one_and_prime(layer, length):
    us, dt, _, _ = random_rows(1, length)
    # Phases reach 400 radians, whose own rounding is 3e-5.
    tolerance = 1e-5 if length == 1 else 5e-5
    assert_close(layer(us), reference.run(layer, us), tolerance)
    assert_close(layer(us, dt), reference.run(layer, us, dt), tolerance)


def test_a_longer_sequence_with_masks_and_resets(layer):
    # A length with many divisors, which dense generators sweep in lanes.
    us, dt, mask, reset = random_rows(1, 96)
    reset[20:70] = False
    expected = reference.run(layer, us, dt, mask, reset)
    assert_close(scan(layer, us, dt, mask, reset)[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "steps", "method"),
    [
        ("float32", "uneven", IN_CHUNKS),
        ("float32", "even", None),
        ("float64", "uneven", AS_TREE),
    ],
    indirect=["dtype"],
    ids=["float32-uneven", "float32-even", "float64-tree"],
)
def test_gradients(case, dtype, steps, method):
    layer = case.make()
    us, dt, mask, reset = random_rows(2, LENGTH if steps == "uneven" else 19, dtype=dtype)
    if steps == "even":
        dt, mask, reset = np.asarray(0.75, dtype), None, None
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(len(us), layer.out_size)).astype(dtype)
    slopes = gradient((layer, us, jnp.asarray(dt)), weights, mask, reset, method)
    point, rest = eqx.partition(in_float64((layer, us, dt)), eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(point)

    def loss(index, shift):
        moved = [leaf + shift if i == index else leaf for i, leaf in enumerate(leaves)]
        moved = structure.unflatten([np.asarray(leaf) for leaf in moved])
        return np.sum(weights * reference.run(*eqx.combine(moved, rest), mask, reset))

    # Central differences with a step of 1e-5 are themselves good to about 1e-8.
    tolerance = {"float32": 3e-5, "float64": 1e-6}[dtype.name]
    for index, slope in enumerate(jax.tree.leaves(slopes)):
        direction = rng.normal(size=slope.shape)
        expected = (loss(index, 1e-5 * direction) - loss(index, -1e-5 * direction)) / 2e-5
        terms = np.asarray(slope) * direction
        assert abs(terms.sum() - expected) <= tolerance * max(np.abs(terms).sum(), 0.1)


@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
def test_forward_mode_second_order_and_state_gradients(case, dtype):
    layer = case.make()
    us, dt, _, _ = random_rows(3, 4, dtype=dtype)
    state = layer.scan(us, dt)[1]
    point, rest = eqx.partition((layer, us, dt, state), eqx.is_inexact_array)
    point, unravel = jax.flatten_util.ravel_pytree(point)
    direction = np.random.default_rng(0).normal(size=point.shape)

    def loss(point):
        layer, us, dt, state = eqx.combine(unravel(point), rest)
        return jnp.sum(layer(us, dt, state, method=ctmem.Exact(chunk_size=2)) ** 2)

    @jax.jit
    def derivatives(point):
        return jax.jvp(jax.value_and_grad(loss), (point,), (direction,))

    (_, slope), (forward, curvature) = derivatives(point)
    above, below = (derivatives(point + h * direction)[0] for h in (1e-6, -1e-6))
    assert_close(forward, slope @ direction, 1e-10)
    assert_close(forward, (above[0] - below[0]) / 2e-6, 1e-6)
    assert_close(curvature, (above[1] - below[1]) / 2e-6, 1e-6)


@given(seed=seeds, sizes=st.permutations([4, 4, 4, 1]))
def test_steps_and_pieces_equal_one_scan(layer, seed, sizes):
    rows = random_rows(seed, LENGTH)
    expected, final = scan(layer, *rows)
    for cuts in (np.cumsum(sizes)[:-1], np.arange(1, LENGTH)):
        state, outputs = layer.init_state(), []
        for us, dt, mask, reset in zip(*(np.split(a, cuts) for a in rows), strict=True):
            if len(us) == 1:
                ys, state = layer.step(us[0], dt[0], state, mask[0], reset[0])
            else:
                ys, state = scan(layer, us, dt, mask, reset, state)
            outputs.append(np.atleast_2d(ys))
        assert_close(np.concatenate(outputs), expected, 1e-5)
        assert_close(following_output(layer, state), following_output(layer, final), 1e-5)
        assert jax.eval_shape(lambda s: s, state) == jax.eval_shape(layer.init_state)


def test_a_stepper_is_a_scan_at_its_step(layer):
    us, _, mask, reset = random_rows(0, LENGTH)
    step, state, ys = ctmem.Stepper(layer, 0.75), layer.init_state(), []
    for u, *flags in zip(us, mask, reset, strict=True):
        y, state = step(u, state, *flags)
        ys.append(y)
    assert_close(np.array(ys), reference.run(layer, us, 0.75, mask, reset), 1e-5)


def test_final_state_continues_the_sequence(layer):
    us, dt, mask, _ = random_rows(99, LENGTH)
    past = random_rows(4, 37)[0]
    rows = np.vstack([past, us]), np.append(np.full(37, 0.5), dt)
    expected = reference.run(layer, *rows, np.append(np.ones(37, bool), mask))[37:]
    assert_close(following_output(layer, layer.final_state(past, 0.5)), expected, 1e-5)


def test_splitting_an_interval_changes_nothing(case, layer):
    if not case.held:
        pytest.skip("only for a linear layer with a held input")

    @given(seed=seeds, share=st.floats(0, 1))
    def check(seed, share):
        us, dt, _, _ = random_rows(seed, LENGTH)
        parts = np.outer(dt, [share, 1 - share]).ravel()
        assert_close(layer(np.repeat(us, 2, axis=0), parts)[1::2], layer(us, dt), 1e-5)

    check()


@given(seed=seeds, cut=st.integers(1, 130), value=st.sampled_from([1e3, np.nan, np.inf]))
def test_no_output_depends_on_a_later_row(layer, seed, cut, value):
    us, dt, _, _ = random_rows(seed, 131)
    later_us, later_dt = us.copy(), dt.copy()
    later_us[cut:, 0], later_dt[cut:] = value, 5.0
    changed = layer(later_us)
    assert_equal(changed[:cut], layer(us)[:cut])
    assert not np.allclose(changed[cut], layer(us)[cut])
    assert_equal(layer(later_us, later_dt)[:cut], layer(us, dt)[:cut])


@given(seed=seeds, cut=st.integers(1, LENGTH - 1))
def test_a_reset_forgets_everything_even_nan(layer, seed, cut):
    us, dt, mask, reset = random_rows(seed, LENGTH)
    reset[cut] = True
    spoilt = np.where(np.arange(LENGTH)[:, None] < cut, np.nan, us).astype(us.dtype)
    expected = scan(layer, us, dt, mask, reset)[0]
    assert_equal(scan(layer, spoilt, dt, mask, reset)[0][cut:], expected[cut:])


def test_masked_rows_keep_the_state_or_reset_it(layer):
    us, dt, mask, reset = random_rows(5, LENGTH)
    state = scan(layer, us, dt, mask, reset)[1]
    nothing = np.zeros(LENGTH, bool)
    ys, kept = scan(layer, us, dt, nothing, nothing, state)
    assert_equal((ys, kept), (np.zeros(ys.shape), state))
    cleared = scan(layer, us, dt, nothing, np.arange(LENGTH) == 6, state)[1]
    assert_equal(cleared, layer.init_state())
    absent = layer.step(us[0] * np.nan, np.float32("nan"), state, np.False_, np.False_)
    assert_equal(absent, (np.zeros(layer.out_size), state))


def test_nan_under_the_mask_reaches_nothing(layer):
    us, dt, mask, reset = random_rows(2, LENGTH)
    weights = np.ones((LENGTH, layer.out_size), np.float32)

    def results(us, dt):
        inputs = (layer, us, jnp.asarray(dt))
        return scan(*inputs, mask, reset), gradient(inputs, weights, mask, reset, IN_CHUNKS)

    expected = results(us, dt)
    us[~mask], dt[~mask] = np.nan, np.nan
    assert_equal(results(us, dt), expected)


def test_extreme_steps(layer):
    us, dt, mask, reset = random_rows(6, LENGTH)
    dt[[0, 5]], dt[[1, 9]], dt[[3, 10]] = 0, 1e-8, 1e8
    mask[:], reset[:] = True, False
    assert_close(scan(layer, us, dt, mask, reset)[0], reference.run(layer, us, dt), 1e-5)
    for step in (0.0, 1e-8, 1e8):
        many = random_rows(6, 131)[0]
        assert_close(layer(many, step), reference.run(layer, many, step), 1e-5)
    weights = np.ones((LENGTH, layer.out_size), np.float32)
    slopes = gradient((layer, us, jnp.asarray(dt)), weights, mask, reset, IN_CHUNKS)
    assert all(np.isfinite(slope).all() for slope in jax.tree.leaves(slopes))


@pytest.mark.slow
def test_a_slow_mode_over_a_million_steps(case, layer):
    if not case.held:
        pytest.skip("only for a linear layer with a held input")
    # The slowest rate is 1e-3, so a dt = 1e-7. The first row gives it something to lose.
    count, dt = 2**20, 1e-4
    us = np.float32([[9, -9, 9], [1, 2, -1], [-2, 1, 1]])
    expected = reference.run(layer, us, [1, 300, count * np.float32(dt)])[-1]
    state = layer.scan(us[:2], np.float32([1, 300]))[1]
    rows = np.tile(us[2], (count, 1))

    @eqx.filter_jit
    def stream(layer, state):
        return lax.scan(lambda s, u: layer.step(u, dt, s)[::-1], state, rows)[1]

    # The first rows turn the fastest modes by 700 radians, whose rounding is 5e-5.
    for ys in (
        layer(rows, dt, state),
        layer(rows, np.full(count, dt), state),
        stream(layer, state),
    ):
        assert_close(ys[-1], expected, 1e-4)


def test_each_row_of_a_batch_equals_its_solo_run(layer):
    # Batch, length and width are equal, so a mix-up of axes gives no error.
    batch = [random_rows(seed, WIDTH) for seed in range(WIDTH)]
    stacked = jax.tree.map(lambda *rows: np.stack(rows), *batch)
    ys = jax.vmap(lambda *rows: scan(layer, *rows)[0])(*stacked)
    assert_close(ys, np.stack([reference.run(layer, *rows) for rows in batch]), 1e-5)
    steps = np.float32([0.01, 1, 3])
    expected = [reference.run(layer, *row) for row in zip(stacked[0], steps, strict=True)]
    assert_close(jax.vmap(layer)(stacked[0], steps), np.stack(expected), 1e-5)


def test_ensembles(case):
    keys = jr.split(jr.key(0), 2)
    us, dt, _, _ = random_rows(7, LENGTH)
    members = eqx.filter_vmap(lambda key: case.build(timescales=(1, 99), key=key))(keys)
    ys = eqx.filter_vmap(lambda member: member(us, dt))(members)
    solo = [reference.run(case.build(timescales=(1, 99), key=key), us, dt) for key in keys]
    assert_close(ys, np.stack(solo), 1e-5)


@pytest.mark.parametrize("unit", [3600.0, 1e-9, 8.64e13])
def test_the_unit_of_time_does_not_matter(case, layer, unit):
    us, dt, mask, reset = random_rows(8, LENGTH)
    ys, _ = scan(case.make(unit), us, unit * np.float64(dt), mask, reset)
    assert_close(ys, scan(layer, us, dt, mask, reset)[0], 1e-5)


def test_bfloat16_inputs_have_a_float32_state(layer):
    us, dt, _, _ = random_rows(9, LENGTH)
    us = jnp.asarray(us, jnp.bfloat16)
    ys, state = layer.scan(us, dt)
    assert ys.dtype == jnp.bfloat16
    assert jax.eval_shape(lambda s: s, state) == jax.eval_shape(layer.init_state)
    assert_close(ys.astype(float), reference.run(layer, us, dt), 2**-8)


@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
def test_float32_stays_float32_when_64_bits_are_on(layer, dtype):
    us, dt, mask, reset = random_rows(0, 131)
    for arguments in ((0.5,), (np.float64(dt), None, mask, reset)):
        result = eqx.filter_eval_shape(layer.scan, us, *arguments)
        assert np.dtype("float64") not in {x.dtype for x in jax.tree.leaves(result)}


def test_training_changes_only_real_arrays(layer):
    parameters = eqx.filter(layer, eqx.is_inexact_array)
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(parameters))
    us, dt, mask, reset = random_rows(2, LENGTH)
    weights = np.ones((LENGTH, layer.out_size), np.float32)
    slopes = gradient((layer, us, jnp.asarray(dt)), weights, mask, reset, IN_CHUNKS)[0]
    optimiser = optax.adamw(1e-3, mask=ctmem.weight_decay_mask)
    updates, _ = optimiser.update(slopes, optimiser.init(parameters), parameters)
    trained = eqx.apply_updates(layer, updates)
    assert jax.tree.structure(trained) == jax.tree.structure(layer)
    before, after = (
        scan(model, us, dt, mask, reset)[0].sum() for model in (layer, trained)
    )
    assert after < before


def test_no_parameter_value_is_unstable(case, layer):
    if not case.always_stable:
        pytest.skip("nothing constrains this generator")

    @given(seed=seeds, size=st.sampled_from([1, 30, 1000]))
    def check(seed, size):
        rng = np.random.default_rng(seed)
        wild = map_floats(lambda x: jnp.float32(size * rng.normal(size=x.shape)), layer)
        us, dt, mask, reset = random_rows(seed, LENGTH)
        dt = np.float32(10 ** rng.uniform(-8, 8, LENGTH))
        assert np.isfinite(scan(wild, us, dt, mask, reset)[0]).all()

    check()


def test_lowers_for_a_gpu_with_no_loop_over_rows(case, layer):
    def exported(length):
        def loss(layer, us, dt, mask):
            return layer(us, dt, mask=mask, reset=~mask, method=AS_TREE, check=False).sum()

        function = jax.jit(jax.grad(loss))
        traced = function.trace(layer, *random_rows(0, length)[:3])
        assert "stablehlo" in traced.lower(lowering_platforms=("cuda",)).as_text()
        return traced.jaxpr

    assert (max(_loop_lengths(exported(64).jaxpr), default=0) < 64) == case.parallel


def _loop_lengths(jaxpr):
    for equation in jaxpr.eqns:
        assert equation.primitive.name != "while"
        if equation.primitive.name == "scan":
            yield equation.params["length"]
        for value in jax.tree.leaves(list(equation.params.values())):
            inner = getattr(value, "jaxpr", value)
            if hasattr(inner, "eqns"):
                yield from _loop_lengths(inner)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"us": np.ones((5, WIDTH + 1))}, "`us`"),
        ({"us": np.ones(5)}, "`us`"),
        ({"us": np.ones((2, 5, WIDTH))}, "vmap"),
        ({"us": np.ones((0, WIDTH))}, "`us`"),
        ({"us": np.ones((5, WIDTH), complex)}, "`us`"),
        ({"dt": np.ones(4)}, "`dt`"),
        ({"dt": np.ones((5, 1))}, "`dt`"),
        ({"dt": -1.0}, "`dt`"),
        ({"dt": np.array([1, 1, np.inf, 1, 1])}, "`dt`.*row 2"),
        ({"dt": np.ones(5, "timedelta64[s]")}, "intervals"),
        ({"mask": np.ones(4, bool)}, "`mask`"),
        ({"mask": np.ones(5)}, "`mask`"),
        ({"reset": np.ones((5, 1), bool)}, "`reset`"),
        ({"state": np.ones(99)}, "`state`"),
        ({"state": ctmem.LinearState(jnp.ones(99))}, "`state`"),
        ({"method": "fast"}, "`method`"),
        ({"check": "no"}, "`check`"),
    ],
)
def test_bad_arguments_are_named(layer, as_a_user, arguments, name):
    with pytest.raises(ValueError, match=name):
        layer.scan(**{"us": np.ones((5, WIDTH)), **arguments})


def test_a_bad_dt_under_jit(layer):
    us, dt, mask, reset = random_rows(2, LENGTH)
    mask[4], reset[4:] = True, False
    for value in (-1, np.nan, np.inf):
        dt[4] = value
        with pytest.raises(Exception, match="`dt` must be finite"):
            jax.block_until_ready(scan(layer, us, jnp.asarray(dt), mask, reset))
        ys = layer(us, dt, mask=mask, reset=reset, check=False)
        assert np.isfinite(ys[:4]).all()
        assert np.isnan(ys[4:][mask[4:]]).all()
