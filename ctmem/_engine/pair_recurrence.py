"""The recurrence of mode pairs by the GPU kernel, with derivatives of every order.

As in `recurrence.py` the tangent is a linear system. Here the tangents of the inputs are
among its unknowns, each equal to its right side. So the transposed solve is the whole
backward pass, which lets one kernel do it.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._generators.flow import Vector
from .._generators.pairs import PairFlow
from .._generators.rates import in_unit
from .._numerics.oscillation import damped_oscillation
from .kernel import GROUP, run_lanes
from .pair_lane import Arrays, Plan, change
from .rows import Rows, States, shift_down
from .state import LinearState

_SHORT = 128  # rows that are quicker in one lane


def solve_pairs(
    flow: PairFlow,
    rows: Rows,
    start: LinearState,
    drives: States | None,
    sources: States | None,
) -> tuple[States, Vector]:
    """Every state, and the last one's rounding error."""
    dt = rows.dt[None] if rows.is_even and rows.mask is None else rows.elapsed()
    arrays = {
        "modes": jnp.vstack([flow.decay, flow.frequency, flow.coupling]),
        "dt": in_unit(dt, flow.time_unit),
        "reset": None if rows.reset is None else rows.reset.astype(jnp.int32),
        "sources": sources,
        "first": start.x,
    }
    return _solve({k: v for k, v in arrays.items() if v is not None}, drives, start.error)


@eqx.filter_custom_jvp
def _solve(arrays: Arrays, drives: States | None, error: Vector) -> tuple[States, Vector]:
    given = arrays if drives is None else arrays | {"drives": drives}
    results = _sweep(given, jnp.stack([arrays["first"], error]), "states")
    xs, end = results["states"], results["ends"][-1]
    return xs, end[1]


@_solve.def_jvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    arrays, (varied, d_drives, _) = primals[0], tangents
    xs, error = _solve(*primals)
    varied = {name: tangent for name, tangent in varied.items() if tangent is not None}
    zero = jnp.zeros((2, *error.shape), error.dtype)

    def carried(d_xs: States, d_arrays: Arrays) -> States:
        def every_row(xs: States, own: Arrays) -> States:
            return _one_row_on(xs, arrays | own)

        own = {name: arrays[name] for name in d_arrays}
        return jax.jvp(every_row, (xs, own), (d_xs, d_arrays))[1]

    def solve(_: Any, right: tuple[States, Arrays]) -> tuple[States, Arrays]:
        drives = right[0] + carried(jnp.zeros_like(xs), right[1])
        return _sweep(_links(arrays) | {"drives": drives}, zero, "states")["states"], right[
            1
        ]

    def transpose_solve(_: Any, right: tuple[States, Arrays]) -> tuple[States, Arrays]:
        given = arrays | {"states": xs, "d_states": right[0]}
        wanted = [f"d_{name}" for name in ("sources", "dt") if name in varied]
        wanted += ["d_drives"] * (d_drives is not None)
        results = _sweep(given, zero, "sums", *wanted)
        if d_drives is None:  # Apart, since only higher derivatives keep this pass.
            results |= _sweep(_links(arrays) | {"d_states": right[0]}, zero, "d_drives")
        slopes = {
            "modes": results["sums"].sum(axis=0),
            "first": results["ends"][-1].sum(axis=0),
            "sources": results.get("d_sources"),
        }
        if "dt" in varied:
            slopes["dt"] = results["d_dt"].reshape(len(arrays["dt"]), -1).sum(axis=1)
        return results["d_drives"], {k: v + slopes[k] for k, v in right[1].items()}

    forcing = d_drives
    if forcing is None:
        # Zeros, but made from a tangent so that they count as linear.
        nothing = jnp.concatenate([leaf.ravel()[:0] for leaf in jax.tree.leaves(tangents)])
        forcing = jnp.pad(nothing, (0, xs.size)).reshape(xs.shape)
    d_xs, _ = lax.custom_linear_solve(
        lambda unknowns: (unknowns[0] - carried(*unknowns), unknowns[1]),
        (forcing, varied),
        solve,
        transpose_solve,
    )
    return (xs, error), (d_xs, jnp.zeros_like(error))


def _one_row_on(xs: States, arrays: Arrays) -> States:
    """Each state from the one before it, less its drive."""

    def one(x: Vector, row: Arrays) -> Array:
        decay, frequency, *coupling = arrays["modes"]
        x = jnp.where(row.get("reset", 0), 0, x)
        step = damped_oscillation(decay, frequency, row["dt"])
        return x + jnp.stack(change(step, coupling, list(x + row.get("sources", 0))))

    rows = {name: arrays[name] for name in ("reset", "sources") if name in arrays}
    rows["dt"] = jnp.broadcast_to(arrays["dt"], len(xs))
    return jax.vmap(one)(shift_down(xs, arrays["first"]), rows)


def _links(arrays: Arrays) -> Arrays:
    """What carries a state from row to row."""
    return {name: arrays[name] for name in ("modes", "dt", "reset") if name in arrays}


def _sweep(arrays: Arrays, start: Array, *wanted: str) -> Arrays:
    """The lanes' ends, and what else is wanted."""
    length = max(len(arrays.get(name, ())) for name in ("sources", "drives", "d_states"))
    lane = GROUP * math.ceil(
        max(2 * math.sqrt(length), _SHORT * (length <= _SHORT)) / GROUP
    )
    starts = start[None]
    if length > lane:
        starts = jnp.concatenate([starts, _later_starts(arrays, start, length, lane)])
    return run_lanes(Plan(length, lane, ("ends", *wanted)), arrays | {"starts": starts})


def _later_starts(arrays: Arrays, start: Array, length: int, lane: int) -> Array:
    """Lanes run from zero, and are then the rows of a sweep that gives their starts."""
    lanes, is_backward = math.ceil(length / lane), "d_states" in arrays
    if is_backward:
        arrays = _links(arrays) | {"d_states": arrays["d_states"]}
    zeros = jnp.zeros((lanes, *start.shape), start.dtype)
    ends = run_lanes(Plan(length, lane, ("ends",)), arrays | {"starts": zeros})["ends"]

    def by_lane(values: Array) -> Array:
        values = jnp.broadcast_to(values, length)[:: -1 if is_backward else 1]
        return (
            values[: (lanes - 1) * lane].reshape(-1, lane).sum(axis=1, dtype=values.dtype)
        )

    spans = {name: by_lane(arrays[name]) for name in ("dt", "reset") if name in arrays}
    decay, frequency, *coupling = arrays["modes"]
    spans["modes"] = jnp.stack([decay, frequency, *coupling[:: -1 if is_backward else 1]])
    if "reset" in spans:
        spans["dt"] = jnp.where(spans["reset"] > 0, 0, spans["dt"])  # it may be NaN
    reached = _sweep(spans | {"drives": ends[:-1].sum(axis=1)}, start, "states")["states"]
    return jnp.stack([reached, jnp.zeros_like(reached)], axis=1)
