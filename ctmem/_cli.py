"""The `ctmem` command."""

import argparse
import importlib.metadata
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ._files.file import load, save
from ._writing import write_whole
from .forecast import Forecaster, read_table

_FORECAST = """examples:
  ctmem forecast load.csv --horizon 48h --out forecast.csv --plot forecast.png
  ctmem forecast sales.csv --series shop --target units --known price --horizon 14D
  ctmem forecast load.csv --horizon 48h --save load.safetensors
  ctmem forecast today.csv --model load.safetensors --update --save load.safetensors"""
_BACKTEST = """example:
  ctmem backtest load.csv --horizon 48h"""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _check_outputs(options)
        options.run(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, FloatingPointError) as error:
        _say(f"ctmem: error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ctmem", description="Forecasts unevenly sampled series."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("ctmem")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, about: str, examples: str) -> Any:
        parser = commands.add_parser(
            name, help=about, epilog=examples,
            description=f"{about[0].upper()}{about[1:]}. Messages go to standard error.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )  # fmt: skip
        parser.set_defaults(run=run)
        add = parser.add_argument
        add(
            "file",
            metavar="FILE",
            nargs="?" if run is _forecast else None,
            help="CSV or TSV, which may be compressed, or Parquet",
        )
        add(
            "--horizon",
            help="how far ahead: 90min, 48h, 14D, '6 months', or a number for numeric time",
        )
        add("--quantiles", nargs="+", type=float, metavar="Q", help="default: 0.1 0.5 0.9")
        add("--seed", type=int, help="default: 0")
        add("--out", metavar="CSV", help="default: standard output")

        add = parser.add_argument_group("columns").add_argument
        many: Any = {"action": "append", "default": [], "metavar": "COLUMN"}
        add(
            "--time",
            **many,
            help="found if it is clear; repeat for a date split over columns",
        )
        add("--target", **many, help="may be repeated; default: the only numeric column")
        add("--series", metavar="COLUMN", help="tells series apart in a long table")
        add(
            "--known",
            **many,
            help="an input known ahead, given in rows after the last target value",
        )

        group = parser.add_argument_group("where the file leaves doubt")
        add = group.add_argument
        add(
            "--na",
            action="append",
            default=[],
            metavar="VALUE",
            help="a code for a missing value, such as -200",
        )
        add(
            "--keep",
            action="append",
            default=[],
            type=float,
            metavar="VALUE",
            help="a value that only looks like one",
        )
        add(
            "--average",
            action="store_true",
            help="average rows of one time even if a column tells them apart",
        )
        add("--decimal", choices=".,", metavar="MARK", help="a point or a comma")
        add("--encoding", default="utf-8-sig", help="default: utf-8")
        add = group.add_mutually_exclusive_group().add_argument
        add("--dayfirst", action="store_const", const=True, help="03/04/2024 is in April")
        add(
            "--monthfirst",
            action="store_const",
            const=False,
            dest="dayfirst",
            help="it is in March",
        )
        return parser

    forecast = command(
        "forecast", _forecast, "write a forecast with quantiles as CSV", _FORECAST
    )
    add = forecast.add_argument_group("plots and models").add_argument
    add("--plot", metavar="IMAGE", help="draw the forecast, as .png, .svg or .pdf")
    add("--components", metavar="IMAGE", help="draw the level, the trend and each period")
    add("--save", metavar="MODEL", help="write the model")
    add(
        "--model",
        metavar="MODEL",
        help="use this model with no refit, on FILE as the history if given",
    )
    add(
        "--update",
        action="store_true",
        help="FILE holds only rows that follow the model's history",
    )
    backtest = command(
        "backtest", _backtest, "score past forecasts beside naive ones, as CSV", _BACKTEST
    )
    backtest.add_argument("--origins", type=int, default=20, help="default: 20")
    return parser


def _forecast(options: argparse.Namespace) -> None:
    history = table = None
    if options.model is None:
        if options.file is None or options.update:
            raise ValueError(
                "--update needs --model."
                if options.update
                else "Give a FILE, or a --model."
            )
        model, table = _new_model(options), _read(options)
        model.fit(table, series=options.series, known=options.known, progress=None)
    else:
        model, table = _saved_model(options)
        if options.update and table is not None:
            model.update(table)
        else:
            history = table
    _say(repr(model) if options.model is None else f"The model was fitted on:\n{model!r}")
    forecast = model.predict(history)
    if not forecast["calibrated"].all():
        _say("Some leads are longer than any in the fit, and are marked as not calibrated.")
    _write(forecast, options.out)
    if options.save:
        save(options.save, model)
    if options.plot:
        _draw(lambda: model.plot(history), options.plot)
    if options.components:
        _draw(
            lambda: model.plot_components(None if options.update else table),
            options.components,
        )
    for path in filter(None, (options.out, options.save, options.plot, options.components)):
        _say(f"Wrote {path}")


def _backtest(options: argparse.Namespace) -> None:
    model, table = _new_model(options), _read(options)
    scores = model.backtest(
        table, options.origins, series=options.series, known=options.known, progress=None
    )
    _say(f"Fitted before the first origin, on:\n{scores.attrs['summary']}")
    if repeats := scores.attrs["repeats"]:
        _say(f"In the whole file, {repeats:,} rows repeat a time and were averaged.")
    _write(scores.reset_index(), options.out)
    for target, verdict in scores["verdict"].items():
        _say(f"For {target!r}, the model {verdict}.")


def _new_model(options: argparse.Namespace) -> Forecaster:
    if options.horizon is None:
        raise ValueError(
            "Say how far ahead to forecast with --horizon, as in --horizon 48h."
        )
    return Forecaster(
        options.horizon, options.quantiles or (0.1, 0.5, 0.9), options.seed or 0
    )


def _saved_model(options: argparse.Namespace) -> tuple[Forecaster, pd.DataFrame | None]:
    """The model, and any FILE under the names of its columns."""
    for name in ("horizon", "quantiles", "seed", "target", "series", "known"):
        if getattr(options, name) not in (None, []):
            raise ValueError(f"--{name} is fixed by the --model. Leave one of the two out.")
    model = load(options.model)
    if not isinstance(model, Forecaster) or model.fitted is None:
        raise ValueError(f"{options.model} holds no fitted forecaster.")
    if options.update and options.file is None:
        raise ValueError("--update needs a FILE with the new rows.")
    if options.save and not options.update:
        raise ValueError(
            "--save with --model needs --update, since the model is otherwise unchanged."
        )
    if options.file is None:
        return model, None
    time, options.target, options.series, options.known = model.fitted.columns
    table = _read(options)
    return model, table.rename(columns={table.attrs["time"]: time})


def _read(options: argparse.Namespace) -> pd.DataFrame:
    settings = {
        name: getattr(options, name)
        for name in ("na", "keep", "dayfirst", "decimal", "encoding")
    }
    table = read_table(
        options.file,
        options.time,
        options.target,
        options.series,
        options.known,
        **settings,
    )
    if (name := table.attrs.get("series")) is not None and not options.average:
        raise ValueError(
            f"Many rows share a time, and {name!r} tells them apart. Pass --series "
            "with one column that identifies each series, or --average."
        )
    return table


def _check_outputs(options: argparse.Namespace) -> None:
    """Before any work, and so that no input or other output is overwritten."""
    paths = {
        name: getattr(options, name, None)
        for name in ("file", "model", "out", "plot", "components", "save")
    }
    taken: dict[str, str] = {}
    for name, path in paths.items():
        if path is None:
            continue
        other = taken.setdefault(os.path.realpath(path), name)
        if other != name and (other, name) != ("model", "save"):
            raise ValueError(
                f"--{name} would overwrite {path}, which this command also uses."
            )
        if name not in ("file", "model") and (
            os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or ".")
        ):
            raise ValueError(
                f"--{name} must be a file in a folder that exists, got {path}."
            )
        if name in ("plot", "components") and not re.search(
            r"\.(png|svg|pdf|jpe?g)$", path.lower()
        ):
            raise ValueError(f"--{name} must end in .png, .svg, .pdf or .jpg, got {path}.")


def _write(table: pd.DataFrame, path: str | None) -> None:
    def as_text(value: Any) -> Any:
        """A spreadsheet would run a name that starts like a formula."""
        is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value)
        return (
            f"'{value}"
            if is_formula and not re.fullmatch(r"-\d+(\.\d+)?", value)
            else value
        )

    names = {
        name: cells.map(as_text) for name, cells in table.items() if cells.dtype.kind == "O"
    }
    table = pd.DataFrame({**dict(table.items()), **names}).rename(columns=as_text)
    contents = table.to_csv(index=False, lineterminator="\n").encode()
    if path is None:
        sys.stdout.buffer.write(contents)
        sys.stdout.flush()
    else:
        write_whole(path, contents)


def _draw(plot: Any, path: str) -> None:
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    figure, image = plot(), io.BytesIO()
    figure.savefig(image, format=path.rsplit(".", 1)[1].lower(), dpi=110)
    pyplot.close(figure)
    write_whole(path, image.getvalue())


def _say(message: str) -> None:
    print(message, file=sys.stderr)
