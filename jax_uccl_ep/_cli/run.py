"""Run a script in this process, with this library under it and no edit to it."""

import argparse
import dataclasses
import importlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from typing import Self

import jax_uccl_ep as ep
from jax_uccl_ep import adapters
from jax_uccl_ep._src.core import environment
from jax_uccl_ep._src.runtime import shared_options
from jax_uccl_ep._src.runtime.settings import TRANSPORTS

_GROUP_FLAGS = {
    "backend": "{auto,simt,xla}",
    "transport": f"{{{','.join(TRANSPORTS)}}}",
    "timeout": "SECONDS",
    "buffer_bytes": "BYTES",
    "ranks_per_host": "RANKS",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # A flag of the script's could be an ambiguous prefix of ours.
    parser.add_argument(
        "--override-ragged-all-to-all",
        action="store_true",
        help="make jax.lax.ragged_all_to_all use this library",
    )
    modules = (module.name for module in pkgutil.iter_modules(adapters.__path__))
    parser.add_argument(
        "--adapter",
        action="append",
        default=[],
        choices=[name for name in modules if not name.startswith("_")],
        help="put this library's moe in place of the framework's own block",
    )
    group = parser.add_argument_group("options of shared groups, as for Group")
    for name, metavar in _GROUP_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar)
    parser.add_argument("-m", action="store_true", help="run SCRIPT as a module, as python -m does")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("args", metavar="ARGS", nargs=argparse.REMAINDER, help="its arguments")


def run(arguments: argparse.Namespace) -> int:
    Runner.from_arguments(arguments).run([arguments.script, *arguments.args])
    return 0


@dataclasses.dataclass(frozen=True)
class Runner:
    """What to do around a script. None of it starts JAX's backends or `jax.distributed`."""

    is_module: bool = False
    override: bool = False
    adapters: Sequence[str] = ()
    variables: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        if not arguments.m and not os.path.isfile(arguments.script):
            arguments.parser.error(f"there is no file {arguments.script!r}")
        given = {environment.shared_variable(n): getattr(arguments, n) for n in _GROUP_FLAGS}
        variables = {name: value for name, value in given.items() if value is not None}
        try:
            options = environment.shared_options(os.environ | variables)
            shared_options.check("the options of shared groups", options)
        except ValueError as error:
            arguments.parser.error(str(error))
        return cls(arguments.m, arguments.override_ragged_all_to_all, arguments.adapter, variables)

    def run(self, command: Sequence[str]) -> None:
        """Runs `command`, a script or module and its arguments, as Python itself would."""
        sys.argv = list(command)
        os.environ.update(self.variables)
        folder = os.getcwd() if self.is_module else os.path.dirname(os.path.abspath(command[0]))
        sys.path.insert(0, folder)
        if self.override:
            ep.override_ragged_all_to_all()
        for name in self.adapters:
            importlib.import_module(f"{adapters.__name__}.{name}").install()
        if self.is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
