"""`report`."""

import argparse
import collections
import pathlib
import re

from ..studies import STUDIES, cells_of
from .commands import RESULTS, add_results
from .records import Record
from .study import PRESETS, Preset


def add_report(parser: argparse.ArgumentParser) -> None:
    """Writes the tables and plots in the docs from the stored results."""
    parser.add_argument("--docs", type=pathlib.Path, default=RESULTS.parents[1] / "docs")
    add_results(parser)
    parser.set_defaults(run=_report)


def _report(options: argparse.Namespace) -> None:
    """Fills each page between `<!-- results STUDY PRESET -->` and `<!-- end -->`."""
    if not (pages := sorted(options.docs.glob("studies/*.md"))):
        raise SystemExit(f"There is no page in {options.docs / 'studies'}.")
    for page in pages:
        (page.parent / "plots").mkdir(exist_ok=True)

        def fill(found: re.Match, page: pathlib.Path = page) -> str:
            text = _section(found[2], found[3], options.results, page.parent / "plots")
            return f"{found[1]}\n\n{text}\n\n<!-- end -->"

        marked = rf"(<!-- results (\w+) ({'|'.join(PRESETS)}) -->).*?<!-- end -->"
        page.write_text(re.sub(marked, fill, page.read_text("utf-8"), flags=re.S), "utf-8")
        print(f"Wrote {page}")


def _section(name: str, preset: Preset, results: pathlib.Path, plots: pathlib.Path) -> str:
    study = STUDIES[name]
    records = [
        Record.read(results / preset / name, cell) for cell in cells_of(name, preset)
    ]
    unfinished = {record.table for record in records if record.pending() is not None}
    records = [record for record in records if record.table not in unfinished]
    if not records:
        return f"The `{preset}` preset has not been run."
    seconds = collections.Counter()
    for run in (run for record in records for run in record.runs):
        seconds[f"{run['hardware']} with jax {run['versions']['jax']}"] += run["seconds"]
    spent = " and ".join(f"{s / 60:.0f} min on {where}" for where, s in seconds.items())
    commits = dict.fromkeys(str(run["commit"]) for record in records for run in record.runs)
    command = f"python -m benchmarks run {name} --preset {preset}"
    method = f"From `{command}`: {spent}, at {', '.join(commits)}."
    if unfinished:
        method += f" Not run: {'; '.join(sorted(unfinished))}."
    parts = study.report(records, lambda picture: plots / f"{name}-{preset}-{picture}.png")
    return "\n\n".join(filter(None, [method, *parts]))
