"""Learns a cell's voltage from its current, on uneven samples.

The cell is simulated: its charge sets an open-circuit voltage along a curve, and a
resistor and two RC pairs lower that under load. `python -m benchmarks plant battery` fits
a real one in the same way.
"""

import warnings

import jax.random as jr
import numpy as np

import ctmem


def discharge(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Volts, amperes and seconds, from full to nearly empty."""
    rng = np.random.default_rng(seed)
    dt = rng.uniform(0.5, 3.5, 1500)
    current = np.repeat(rng.normal(-2.5, 2, 150), 10)
    charge = 1 + np.cumsum(current * dt) / (2 * 3600)
    pairs, drops = np.zeros(2), []
    for step, amperes in zip(dt, current, strict=True):
        kept = np.exp(-step / np.array([8, 90]))
        pairs = kept * pairs + (1 - kept) * amperes * np.array([0.01, 0.015])
        drops.append(pairs.sum() + 0.02 * amperes)
    voltage = (
        3.4
        + 0.8 * charge
        - 0.5 * np.exp(-6 * charge)
        + drops
        + 0.001 * rng.normal(size=1500)
    )
    rows = np.minimum.accumulate(charge) > 0.15
    return voltage[rows, None], current[rows, None], dt[rows]


def main() -> None:
    ys, us, dt = map(list, zip(*map(discharge, range(4)), strict=True))
    # A refined fit would mimic the voltage's curve with a second integrator, and train
    # badly. The plain one only bends its charge mode, which is warned of and harmless.
    with warnings.catch_warnings(action="ignore"):
        linear = ctmem.DMDcMemory.from_data(
            ys, us, dt, state_size=3, refine=False, width=0, readout_width=16, key=jr.key(0)
        )
    # Every discharge starts from a full cell, so whole ones run from `init_state()`.
    trained, _ = ctmem.train(
        linear, ys, us, dt, window=None, context=0, validation=discharge(4),
        updates=1000, learning_rate=0.01, key=jr.key(1),
    )  # fmt: skip

    voltage, current, steps = discharge(5)
    for name, layer in (("Linear fit", linear), ("Trained", trained)):
        error = np.sqrt(np.mean((layer(current, steps) - voltage) ** 2))
        print(f"{name}: {1e3 * error:.1f} mV in a free run of a new discharge")
    print(ctmem.modes(trained))


if __name__ == "__main__":
    main()
