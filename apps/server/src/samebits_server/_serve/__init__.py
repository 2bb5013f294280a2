"""`samebits serve`: its flags, loading the model, and the life of the process."""

import argparse
import os

from .flags import add_serve_flags, resolve_flags


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("serve", help="serve a model over OpenAI's and Anthropic's APIs")
    parser.set_defaults(run=_run)
    add_serve_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    from .launcher import follow, serve

    resolve_flags(arguments)
    (follow if arguments.torchrun and os.environ.get("RANK") != "0" else serve)(arguments)
    return 0
