import argparse

from . import forecasts, plants, speed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True)
    for name, module in (("speed", speed), ("plant", plants), ("forecast", forecasts)):
        about = module.__doc__
        module.add_arguments(commands.add_parser(name, description=about, help=about))
    options = parser.parse_args(arguments)
    options.run(options)


if __name__ == "__main__":
    main()
