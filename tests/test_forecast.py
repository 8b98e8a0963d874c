import copy
import io

import jax
import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.signal

from ctmem.forecast import Forecaster

from .helpers import assert_close
from .plants import leader_and_follower, noise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
START = pd.Timestamp("2024-01-01")


def uneven(count, seed=0):
    return np.random.default_rng(seed).exponential(size=count).cumsum()


def table(times, **columns):
    return pd.DataFrame({"time": times, **columns})


def daily(count=1500):
    hours = np.round(uneven(count), 2)
    wander = scipy.signal.lfilter([0.1], [1, -0.9], noise(count))
    y = 10 + np.sin(np.pi * hours / 12) + wander
    z = np.where(noise(count, seed=2) > 0, np.nan, -2 * y)
    return table(
        START + pd.to_timedelta(np.round(3600 * hours), "s"), y=y, z=z
    ).drop_duplicates("time")


def numbers(forecast):
    return forecast.filter(regex=r"mean|q0").to_numpy()


@pytest.fixture(scope="module")
def model():
    return Forecaster("12h", quantiles=(0.9, 0.01, 0.1, 0.5, 0.51)).fit(daily()[:1000])


def test_the_table_of_a_forecast(model):
    out = model.predict()
    assert list(out) == [
        "time",
        "target",
        "mean",
        "q0.01",
        "q0.1",
        "q0.5",
        "q0.51",
        "q0.9",
        "calibrated",
    ]
    end = daily()["time"].iloc[999]
    assert end < out["time"].min() and pd.Timedelta("11h") < out[
        "time"
    ].max() - end <= pd.Timedelta("12h")
    assert out["calibrated"][out["target"] == "y"].all()
    assert np.all(np.diff(numbers(out)[:, 1:]) >= 0)
    hours = (out["time"] - START) / pd.Timedelta("1h")
    expected = (10 + np.sin(np.pi * hours / 12)) * np.where(out["target"] == "y", 1, -2)
    assert np.abs(out["q0.5"] / expected - 1).max() < 0.05
    assert model.periods == [pd.Timedelta("1D")] and not jax.config.jax_enable_x64


def test_intervals_go_on_widening_and_say_that_they_are_not_calibrated(model):
    at = daily()["time"].iloc[999] + pd.to_timedelta([3, 30, 300, 3000], "D")
    out = model.predict(at=at)[::2]
    assert not out["calibrated"].any() and np.all(np.diff(out["q0.9"] - out["q0.1"]) > 0)


def test_an_update_equals_a_new_history(model):
    rows, updated = daily(), copy.deepcopy(model)
    for piece in (rows[1000:1001], rows[:0], rows[1001:1200]):
        updated.update(piece)
    assert_close(numbers(updated.predict()), numbers(model.predict(rows[:1200])), 1e-9)
    before = updated.predict()
    with pytest.raises(ValueError, match="not after the end of the history"):
        updated.update(rows[1199:1300])
    with pytest.raises(ValueError, match="not after the end of the history"):
        updated.predict(at=rows["time"][1199:1300])
    assert updated.predict().equals(before)


def test_nothing_after_an_origin_changes_a_forecast_from_it():
    # One origin, and a last row that is too late to be scored.
    rows = table(np.arange(201.0), y=np.sin(np.arange(201) / 2) + 0.1 * noise(201))
    early = Forecaster(10).fit(rows[:141])
    expected = np.abs(
        early.predict()["q0.5"].to_numpy() - (truth := 50 * noise(10, seed=1))
    )
    changed = rows.assign(y=np.concatenate([rows["y"][:141], truth, np.full(50, -1e6)]))
    assert_close(Forecaster(10).backtest(changed, 1)["mae"].iloc[0], expected.mean(), 1e-9)
    assert_close(
        Forecaster(10).fit(changed).backtest(changed, 1)["mae"].iloc[0],
        expected.mean(),
        1e-9,
    )


def test_a_backtest_beats_the_naive_forecasts_and_covers():
    scores = Forecaster("12h").backtest(daily(4000), 200)
    assert scores["coverage"].between(0.74, 0.88).all()
    assert (scores["mae"] < scores["seasonal_naive_mae"]).all()
    assert scores["verdict"].str.startswith("beats seasonal naive").all()


def test_a_backtest_says_when_the_model_loses():
    times = np.arange(300)
    y = np.where(times < 205, np.sin(np.pi * times / 6), 0) + 0.01 * noise(300)
    scores = Forecaster(6).backtest(table(times, y=y), 2).iloc[0]
    assert scores["verdict"].startswith("LOSES to last value")
    misses = [y[origin + 1 : origin + 7] - y[origin] for origin in (209, 293)]
    assert scores["last_value_mae"] == pytest.approx(np.abs(misses).mean())


@pytest.mark.parametrize("expected", [[], [17.3], [24, 168]])
def test_periods_in_numeric_time(expected):
    times = uneven(3000)
    y = 0.1 * noise(3000).cumsum() + 0.3 * noise(3000, seed=1)
    for period in expected:
        y += 2 * (times % period < 0.3 * period)
    found = Forecaster(10).fit(table(times, y=y)).periods
    np.testing.assert_allclose(found, expected, rtol=0.002)


def test_business_days_are_no_period_and_are_kept():
    days = pd.bdate_range("2020-01-01", periods=1000)
    model = Forecaster("7D").fit(table(days, y=100 + noise(1000).cumsum()))
    assert model.periods == []
    assert (
        model.predict()["time"].tolist() == pd.bdate_range(days[-1], periods=6)[1:].tolist()
    )


def test_a_random_walk_is_forecast_as_well_as_by_its_last_value():
    walks = [
        table(uneven(600, seed), y=noise(600, seed=seed).cumsum()) for seed in range(8)
    ]
    scores = pd.concat(Forecaster(10).backtest(walk, 30) for walk in walks)
    assert scores["mae"].sum() < 1.02 * scores["last_value_mae"].sum()


def test_a_trend_extrapolates():
    times = uneven(300)
    out = Forecaster(50).fit(table(times, y=1e9 + 2 * times + noise(300))).predict()
    assert np.abs(out["q0.5"] - 1e9 - 2 * out["time"]).max() < 3


def test_noise_grows_no_trend():
    for seed in range(6):
        out = (
            Forecaster(200).fit(table(np.arange(30), y=50 + noise(30, seed=seed))).predict()
        )
        assert np.abs(out["q0.5"] - 50).max() < 3


@pytest.mark.parametrize(("rows", "level"), [(3, 30), (1, 1000)])
def test_an_unprecedented_jump_widens_the_band(rows, level):
    y = np.where(np.arange(200) >= 200 - rows, level, 10) + noise(200, seed=1)
    out = Forecaster(10).fit(table(np.arange(200), y=y)).predict()
    assert out["q0.5"].between(9, 1.1 * level).all()
    assert (out["q0.9"] - out["q0.1"]).min() > 0.1 * level


def test_what_is_never_negative_stays_so():
    times = np.arange(200)
    out = Forecaster(50).fit(table(times, y=(201 - times + noise(200)).clip(0))).predict()
    assert numbers(out).min() == 0


@pytest.mark.parametrize("value", [0.0, -7.3])
def test_a_constant(value):
    assert np.all(numbers(Forecaster(5).fit(table(uneven(30), y=value)).predict()) == value)


def test_units_row_order_repeats_and_the_kind_of_frame_change_nothing(model):
    rows, expected = daily()[:1000], numbers(model.predict())
    twice = pd.concat([rows.assign(y=rows["y"] + 1), rows.assign(y=rows["y"] - 1)])
    for twin in (
        twice.sample(frac=1, random_state=0),
        pl.from_pandas(rows),
        rows.set_index("time"),
    ):
        assert_close(numbers(model.predict(twin)), expected, 1e-12)
    for unit in (1e-12, 1e12):
        scaled = Forecaster("12h", model.quantiles).fit(rows.assign(y=unit * rows["y"]))
        assert_close(numbers(scaled.predict())[::2] / unit, expected[::2], 1e-5)


def test_stamps_keep_their_zone_calendar_and_precision():
    def following(times, horizon):
        return Forecaster(horizon).fit(table(times, y=noise(len(times)))).predict()["time"]

    for step, horizon in (
        ("D", "3D"),
        ("h", "3h"),
        ("ME", "3 months"),
        ("QS", "9 months"),
        ("YS", "3y"),
    ):
        end = "2024-03-31 04:00" if step == "h" else "2024-04-01"
        times = pd.date_range(end=end, periods=33, freq=step, tz="Europe/Berlin")
        found = following(times[:-3], horizon)
        assert found.tolist() == times[-3:].tolist() and str(found.dt.tz) == "Europe/Berlin"
    late = pd.date_range("2021-01-01", periods=31, freq="MS") + pd.Timedelta("27D")
    assert following(late[:28], "3 months").tolist() == late[28:].tolist()
    fridays = pd.bdate_range(end="2024-03-01", periods=30)
    assert following(fridays, "1D").tolist() == [pd.Timestamp("2024-03-04")]
    assert following(2024011000 + np.arange(20), "1h").tolist() == [
        pd.Timestamp("2024-01-10 20:00")
    ]
    ticks = 2**62 + 3 * np.arange(32)
    assert following(ticks[:30], 6).tolist() == ticks[30:].tolist()
    epochs = 1_700_000_000_000 + 60_000 * np.arange(30)
    assert following(epochs, "1min").tolist() == [
        pd.Timestamp(epochs[-1] + 60_000, unit="ms", tz="UTC")
    ]


def test_known_inputs():
    heat = 3 * noise(420, seed=1)
    y = 0.1 * noise(420).cumsum() + 2 * np.abs(heat - 0.1)
    rows = table(np.arange(420), y=y, heat=heat)
    model = Forecaster(10).fit(rows[:400], targets="y", known="heat")
    out = model.predict(known=rows[400:])
    assert np.abs(out["q0.5"] - y[400:410]).max() < 1
    announced = rows.assign(y=rows["y"].where(rows["time"] < 400))
    assert_close(numbers(model.predict(announced)), numbers(out), 1e-9)
    for known in (None, rows[400:405]):
        with pytest.raises(ValueError, match="'heat' are not known at 40"):
            model.predict(known=known)
    model = (
        Forecaster(10)
        .fit(announced, known="heat")
        .update(rows[400:405].assign(heat=np.nan))
    )
    assert_close(
        numbers(model.predict()), numbers(model.predict(rows[:405], known=rows[405:])), 1e-9
    )


def test_series_of_all_sizes_and_unseen_ones():
    times = np.arange(67)

    def shop(k):
        sales = 10.0 ** (k % 5) * (5 + (times + k) % 7 + 0.2 * noise(67, seed=k))
        return table(START + pd.to_timedelta(times, "D"), shop=f"s{k}", sales=sales)

    model = Forecaster("7D").fit(pd.concat(shop(k)[:60] for k in range(30)), series="shop")
    for k in (40, 44):
        out, truth = model.predict(shop(k)[:60]), shop(k)["sales"][60:].to_numpy()
        assert np.abs(out["q0.5"] / truth - 1).max() < 0.15
        assert ((out["q0.9"] - out["q0.1"]) / 10.0 ** (k % 5)).between(0.25, 1.5).all()
    asked = pd.concat([shop(40)[65:], shop(3)[62:63]])
    updated = model.update(shop(40)[:60]).predict(at=asked)
    assert updated["shop"].tolist() == ["s40", "s40", "s3"]
    assert_close(numbers(updated)[:2], numbers(model.predict(shop(40)[:60]))[5:], 1e-9)
    assert len(model.predict(at=asked.rename(columns={"shop": "Shop"}))) == 3
    with pytest.raises(ValueError, match="'s99' has no history"):
        model.predict(at=shop(99))


@pytest.mark.slow
def test_a_network_finds_what_one_target_says_of_another():
    model = Forecaster(1).fit(leader_and_follower(300, 8), series="id")
    rows = leader_and_follower(50, 40, seed=1)
    out = model.predict(rows[rows["time"] < 6])
    errors = np.abs(
        out["q0.5"].to_numpy().reshape(-1, 2) - rows[rows["time"] == 6][["a", "b"]]
    ).mean()
    assert errors["b"] < 0.3 * errors["a"] and "Network" in repr(model)
    rows = rows.assign(id=rows["id"] + 1000).query("id < 1003")
    model.update(rows[rows["time"] < 37]).update(
        rows[rows["time"] >= 37].astype({"id": str})
    )
    assert_close(numbers(model.predict())[-6:], numbers(model.predict(rows)), 1e-5)
    lonely = model.predict(rows.assign(b=np.nan))
    assert np.isfinite(numbers(lonely)).all()


def test_plots_draw_the_forecast_and_keep_names_as_text():
    name = r"$\cost$ in $"
    model = Forecaster("12h").fit(daily(500).rename(columns={"y": name}))
    forecast, parts = model.plot(), model.plot_components(target=name)
    assert_close(
        forecast.axes[0].lines[1].get_ydata(),
        model.predict()["q0.5"][::2].to_numpy(),
        1e-12,
    )
    assert [ax.get_ylabel() for ax in parts.axes] == [
        name,
        "Trend, per\n12 hours",
        "Period of\n1 day",
    ]
    assert np.ptp(parts.axes[2].lines[0].get_ydata()) == pytest.approx(2, rel=0.3)
    for figure in (forecast, parts):
        figure.savefig(io.BytesIO())
    matplotlib.pyplot.close("all")


@pytest.mark.parametrize(
    ("horizon", "rows", "options", "message"),
    [
        ("soon", None, {}, "`horizon`"),
        ("6M", None, {}, "6 months"),
        (5, daily(50), {}, "needs a unit"),
        ("5h", table(np.arange(50), y=1), {}, "must be a number"),
        (5, table(np.arange(9), y=1), {}, "9 values"),
        (5, table(np.arange(50), y=np.nan), {}, "no values"),
        (5, table(np.arange(50), y=np.inf), {}, "inf in data row 1"),
        (5, table(np.arange(50), y="x"), {"targets": "y"}, "'x' in data row 1"),
        (5, table(np.arange(50), load=1), {"targets": "lood"}, "Is it 'load'"),
        (5, table(np.arange(50), y=1), {"known": "y", "targets": "y"}, "one role"),
        (5, table([np.nan, *range(49)], y=1), {}, "no time"),
        (5, table(np.arange(50), y=1, id=np.arange(50)), {"series": "id"}, "right column"),
        (5, [1, 2], {}, "DataFrame"),
    ],
    ids=range(13),
)
def test_bad_input_is_named(as_a_user, horizon, rows, options, message):
    with pytest.raises(ValueError, match=message):
        Forecaster(horizon).fit(rows, **options)
