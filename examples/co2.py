"""Trains a stack of memory layers to forecast Mauna Loa CO2 up to a year ahead.

Weeks with no measurement are absent from the file, so the steps are uneven. The model
reads the slope between measurements, held over each step, and after every one it
forecasts the change over each of the next 52 weeks.
"""

import argparse
import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import ctmem

LEADS = np.arange(1, 53) * np.timedelta64(7, "D")
YEAR = np.timedelta64(364, "D")  # in whole weeks, like the record
NOISE = 0.3  # ppm added to the training inputs, about the scatter from week to week


def slopes(co2: jax.Array | np.ndarray, dt: np.ndarray) -> jax.Array:
    """In ppm a week. The first row has no step, and gets 0."""
    return (7 * jnp.diff(co2, prepend=co2[:1]) / np.maximum(dt, 1))[:, None]


def values_at(dates: np.ndarray, co2: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The measurements on the wanted dates, and NaN where there is none."""
    rows = np.minimum(np.searchsorted(dates, wanted), len(dates) - 1)
    return np.where(dates[rows] == wanted, co2[rows], np.nan)


def train(dates: np.ndarray, co2: np.ndarray, updates: int, seed: int) -> ctmem.Stack:
    model_key, noise_key = jr.split(jr.key(seed))
    model = ctmem.Stack(
        1, len(LEADS), 32, width=16, depth=2, timescales=(7, 3650), key=model_key
    )
    dt = ctmem.intervals(dates, unit="D")
    future = values_at(dates, co2, dates[:, None] + LEADS)
    known = np.isfinite(future)
    future = np.nan_to_num(future)
    optimiser = optax.adamw(
        optax.cosine_decay_schedule(0.01, updates),
        weight_decay=0.1,
        mask=ctmem.weight_decay_mask,
    )

    def loss(model: ctmem.Stack, key: jax.Array) -> jax.Array:
        noise_key, reset_key = jr.split(key)
        noisy = co2 + NOISE * jr.normal(noise_key, co2.shape)
        # A reset every five years or so keeps the model from learning dates by heart.
        reset = jr.bernoulli(reset_key, 1 / 260, co2.shape)
        forecast = noisy[:, None] + model(slopes(noisy, dt), dt, reset=reset)
        return jnp.mean(jnp.abs(forecast - future), where=known)

    @eqx.filter_jit
    def update(model: ctmem.Stack, moments: optax.OptState, key: jax.Array) -> tuple:
        error, gradient = eqx.filter_value_and_grad(loss)(model, key)
        weights = eqx.filter(model, eqx.is_inexact_array)
        change, moments = optimiser.update(gradient, moments, weights)
        return eqx.apply_updates(model, change), moments, error

    moments = optimiser.init(eqx.filter(model, eqx.is_inexact_array))
    progress = tqdm(jr.split(noise_key, updates), desc="Training", unit="update")
    for key in progress:
        model, moments, error = update(model, moments, key)
        progress.set_postfix_str(f"error {error:.2f} ppm", refresh=False)
    return model


def forecasts(
    model: ctmem.Stack, dates: np.ndarray, co2: np.ndarray
) -> dict[str, np.ndarray]:
    """Each method's forecast from every row, at every lead. None looks ahead."""
    dt = ctmem.intervals(dates, unit="D")

    def year_before(wanted: np.ndarray) -> np.ndarray:
        return np.interp((wanted - YEAR).astype(float), dates.astype(float), co2)

    seasonal = year_before(dates[:, None] + LEADS)
    return {
        "ctmem Stack": co2[:, None] + np.asarray(model(slopes(co2, dt), dt)),
        "Last value": np.tile(co2[:, None], len(LEADS)),
        "Seasonal naive": seasonal,
        "Seasonal naive with drift": seasonal + (co2 - year_before(dates))[:, None],
    }


def plot(
    dates: np.ndarray, co2: np.ndarray, forecast: np.ndarray, split: np.datetime64
) -> Figure:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    ax = figure.subplots()
    start = split - 3 * YEAR
    shown = dates >= start
    ax.axvspan(start, split, color="0.93", label="End of the training years")  # pyright: ignore[reportArgumentType]
    ax.plot(dates[shown], co2[shown], ".", color="0.3", markersize=3, label="Measured")
    origins = np.searchsorted(dates, np.arange(split, dates[-1] - YEAR / 2, YEAR))
    lines = ax.plot((dates[origins, None] + LEADS).T, forecast[origins].T, color="C1")
    lines[0].set_label("Forecast for the next 52 weeks")
    ax.plot(dates[origins], co2[origins], "o", color="C0", label="Where it was made")
    ax.set(title="CO$_2$ at Mauna Loa", xlabel="Year", ylabel="CO$_2$ (ppm)")
    ax.margins(x=0)
    ax.legend(loc="upper left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", type=int, default=1991, help="first year to score")
    parser.add_argument("--end", type=int, default=2001, help="last year to score")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="co2_stack.png", help="file to write")
    options = parser.parse_args()

    path = pathlib.Path(__file__).with_name("co2.csv")
    table = np.loadtxt(path, "datetime64[D], float64", delimiter=",", skiprows=1)
    table = table[table["f0"] < np.datetime64(str(options.end + 1))]
    dates, co2 = table["f0"], table["f1"]
    split = np.datetime64(str(options.split), "D")
    early = dates < split
    model = train(dates[early], co2[early], options.updates, options.seed)

    results = forecasts(model, dates, co2)
    future = values_at(dates, co2, dates[:, None] + LEADS)
    print(f"Mean absolute error, 1 to 52 weeks ahead, {options.split} to {options.end}:")
    for name, forecast in results.items():
        print(f"  {name:<27}{np.nanmean(np.abs(forecast - future)[~early]):.2f} ppm")
    plot(dates, co2, results["ctmem Stack"], split).savefig(options.plot, dpi=110)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
