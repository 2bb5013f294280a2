"""The `samebits` command.

A subcommand is a module with `add_command`, which declares its flags and sets `run`. Such a module imports what
is slow to load only inside `run`, so that `--help` and a mistyped flag answer at once.
"""

import argparse
import sys
from collections.abc import Sequence

from . import _bench, _serve
from ._errors import CommandError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="samebits", description="Serve language models, with the same bits every time."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _serve.add_command(commands)
    _bench.add_command(commands)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except CommandError as error:
        print(f"samebits: error: {error}", file=sys.stderr)
        return 1
    return status
