"""Parses the command line and runs a subcommand."""

import argparse
import sys
from collections.abc import Sequence

import jax_uccl_ep
from jax_uccl_ep._cli import bench, doctor, launch, run, tune
from jax_uccl_ep._src.core import environment


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jax-uccl-ep", description=jax_uccl_ep.__doc__)
    parser.add_argument("--version", action="version", version=jax_uccl_ep.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"launch": launch, "run": run, "doctor": doctor, "bench": bench, "tune": tune}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    argv = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_args(argv, argparse.Namespace(argv=argv))
    try:
        environment.validate()
    except ValueError as error:
        arguments.parser.error(str(error))
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
