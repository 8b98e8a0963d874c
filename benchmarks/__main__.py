import argparse

from . import speed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True)
    speed.add_arguments(
        commands.add_parser(
            "speed", description=speed.__doc__, help="time layers beside their rivals"
        )
    )
    options = parser.parse_args(arguments)
    options.run(options)


if __name__ == "__main__":
    main()
