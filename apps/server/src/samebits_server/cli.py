"""The `samebits` command.

A subcommand is a package with `add_command`, which declares its flags and sets `run`. Slow imports such as torch
happen only inside `run`, so that `--help` and a mistyped flag answer at once.
"""

import argparse
from collections.abc import Sequence

from . import __version__, _serve
from ._client import bench, chat, verify
from ._errors import CommandError


def _parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="samebits", description="Serve language models, with the same bits every time.")
    root.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _serve.add_command(commands)
    chat.add_command(commands)
    verify.add_command(commands)
    bench.add_command(commands)
    return root


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except CommandError as error:
        error.show()
        return 1
    except KeyboardInterrupt:
        return 130
    return status
