"""Times everything beside its best rival and its floor, and prints Markdown tables."""

import argparse
import collections
import concurrent.futures
import itertools
import platform
import statistics
import sys
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

from ..runner.records import hardware
from ..runner.tables import markdown
from .calls import CALLS
from .layers import FAMILIES, Shape, draw_shape
from .timing import Contest, Program, compile_all, milliseconds


class _Result(NamedTuple):
    case: str
    shape: str
    times: dict[str, float]  # in milliseconds
    costs: dict[str, Program]  # without their arrays

    def floors(self) -> list[str]:
        return [name for name in self.times if name.startswith("floor")]

    def best(self) -> str | None:
        rivals = [name for name in self.times if name not in ("ctmem", *self.floors())]
        return min(rivals, key=self.times.__getitem__, default=None)

    def lead(self, name: str | None) -> float:
        return np.inf if name is None else self.times[name] / self.times["ctmem"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    everything, steps = [*FAMILIES, *CALLS], ["even", "uneven"]
    parser.add_argument("--family", choices=everything, nargs="+", default=everything)
    parser.add_argument("--steps", choices=steps, nargs="+", default=steps)
    parser.add_argument("--draws", type=_positive, default=2, help="shapes for each layer")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes")
    parser.add_argument(
        "--shape",
        type=_positive,
        nargs=4,
        action="append",
        metavar=("BATCH", "LENGTH", "WIDTH", "STATES"),
        help="time this shape and not random ones; may be repeated",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        nargs="+",
        default=["float32"],
        help="of the inputs",
    )
    parser.add_argument(
        "--forward", action="store_true", help="leave out the backward pass"
    )
    parser.add_argument("--repeats", type=_positive, default=15, help="most timed runs")
    parser.set_defaults(run=_run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text}")
    return int(text)


def _contests(name: str, options: argparse.Namespace) -> Iterator[Contest]:
    rng = np.random.default_rng([options.seed, zlib.crc32(name.encode())])
    if name in CALLS:
        yield from CALLS[name](rng)
        return
    family, largest = FAMILIES[name], 2**24 if jax.default_backend() == "cpu" else 2**27
    keys = jr.split(jr.key(0), 3)

    def contest(steps: str, shape: Shape, dtype: str) -> Contest:
        even = steps == "even"
        us = jr.normal(keys[0], shape[:3], jnp.dtype(dtype))
        dt = None if even else jr.exponential(keys[1], shape[:2])
        programs = compile_all(
            family.layers(shape, even, keys[2]), us, dt, not options.forward
        )
        case = f"{name}, {steps}" + f", {dtype}" * (dtype != "float32")
        return Contest(case, str(tuple(shape)), programs)

    jobs = [
        (steps, Shape(*shape), dtype)
        for steps in options.steps
        for shape in options.shape
        or [draw_shape(family, steps == "even", largest, rng) for _ in range(options.draws)]
        for dtype in options.dtype
    ]
    if jax.default_backend() == "cpu":
        yield from itertools.starmap(contest, jobs)
        return
    # A GPU's compiler is slow, so all are compiled at once, before any is timed.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield from list(pool.map(lambda job: contest(*job), jobs))


def _run(options: argparse.Namespace) -> None:
    results = []
    for name in options.family:
        for case, shape, programs in _contests(name, options):
            medians = milliseconds(list(programs.values()), options.repeats)
            times = dict(zip(programs, medians, strict=True))
            costs = {key: program._replace(run=tuple) for key, program in programs.items()}
            results.append(_Result(case, shape, times, costs))
            print(
                case,
                shape,
                *(f"{k} {v:.3g} ms;" for k, v in times.items()),
                file=sys.stderr,
            )
    print(
        f"{hardware()}, Python {platform.python_version()}, jax {jax.__version__}, "
        f"{'forward' if options.forward else 'with backward'}.\n"
    )
    titles = "Case", "Shape", "Best rival", "ctmem, ms", "Lead", "Over the floor"
    results.sort(key=lambda result: result.lead(result.best()))
    print(markdown([*titles, "Compile, s", "Temporary, MB"], map(_cells, results), 3))
    if means := list(_means(results)):
        titles = "Case", "Against", "Shapes", "Geometric mean lead", "Least", "Compile time"
        print("\n" + markdown(titles, means, 2))


def _cells(result: _Result) -> list[str]:
    rival = result.best()

    def both(field: str, style: str) -> str:
        values = (
            getattr(result.costs[n], field) for n in ("ctmem", rival) if n is not None
        )
        return " / ".join(f"{value:{style}}" for value in values if value is not None)

    return [
        result.case,
        result.shape,
        rival or "",
        f"{result.times['ctmem']:,.{2 if result.times['ctmem'] < 10 else 0}f}",
        "" if rival is None else f"{result.lead(rival):.2f}",
        " / ".join(f"{1 / result.lead(floor):.1f}" for floor in result.floors()),
        both("compile_s", ".1f"),
        both("temporary_mb", ",.0f"),
    ]


def _means(results: list[_Result]) -> Iterator[list[str]]:
    """For each case with several shapes, against each rival and the best of discretax."""
    groups = collections.defaultdict(list)
    for result in results:
        names = {name: name for name in result.times if name != "ctmem"}
        if mixers := [name for name in names if name.startswith("discretax")]:
            names["the fastest of discretax"] = min(mixers, key=result.lead)
        for label, name in names.items():
            ours, theirs = (result.costs[n].compile_s for n in ("ctmem", name))
            groups[result.case, label].append(
                (result.lead(name), theirs and ours and theirs / ours)
            )
    for (case, label), pairs in sorted(groups.items()):
        leads, compiles = zip(*pairs, strict=True)
        if len(leads) > 2:
            compiled = f"{statistics.geometric_mean(compiles):.2f}" if all(compiles) else ""
            mean = f"{statistics.geometric_mean(leads):.2f}"
            yield [case, label, str(len(leads)), mean, f"{min(leads):.2f}", compiled]
