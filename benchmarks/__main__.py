import argparse

from . import forecasts, plants
from .runner import commands, report
from .speed import table


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    subparsers = parser.add_subparsers(required=True)
    for name, add, about in (
        ("list", commands.add_list, commands.add_list.__doc__),
        ("run", commands.add_run, commands.add_run.__doc__),
        ("report", report.add_report, report.add_report.__doc__),
        ("speed", table.add_arguments, table.__doc__),
        ("plant", plants.add_arguments, plants.__doc__),
        ("forecast", forecasts.add_arguments, forecasts.__doc__),
    ):
        add(subparsers.add_parser(name, description=about, help=about))
    options = parser.parse_args(arguments)
    options.run(options)


if __name__ == "__main__":
    main()
