"""The `bwkeras` entry point: picks the subcommand, and turns failures into one line."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from bwkeras.experiments.errors import UserError

# Each module has a docstring, `add_arguments(parser)` and `run(arguments)`.
_COMMANDS = {
    name: f"bwkeras.experiments.{name}_command" for name in ("train", "diagnose", "reproduce")
}

# The `experiments` extra, by import name.
_OPTIONAL_PACKAGES = {
    "matplotlib": "matplotlib",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "tqdm": "tqdm",
}


class _UsageError(UserError):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message} (see '{self.prog} --help')")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        arguments = _parser().parse_args(argv)
        arguments.run(arguments)
    except _UsageError as error:
        return _fail(f"error: {error}", 2)
    except (UserError, OSError) as error:
        return _fail(f"error: {error}", 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bwkeras", description="Experiments with batch whitening.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module_name in _COMMANDS.items():
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            package = _OPTIONAL_PACKAGES.get(str(error.name).partition(".")[0])
            if package is None:
                raise
            raise UserError(
                f"{package} is missing: install batch-whitening with its 'experiments' extra, "
                f"or run: pip install {' '.join(_OPTIONAL_PACKAGES.values())}"
            ) from error
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _fail(message: str, status: int) -> int:
    print("bwkeras:", *message.splitlines(), file=sys.stderr)
    return status
