"""`samebits serve`: its flags, loading the model, and the life of the process."""

import argparse
import os

from .flags import add_serve_flags
from .tier_flags import check_role


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("serve", help="serve a model over OpenAI's and Anthropic's APIs")
    parser.set_defaults(run=_run)
    add_serve_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    from .launcher import follow, serve

    check_role(arguments)
    # A single-rank server that a trainer has started may have inherited torchrun's environment variables.
    several = max(arguments.pipeline_parallel or 1, arguments.tensor_parallel or 1) > 1
    arguments.torchrun = several and "TORCHELASTIC_RUN_ID" in os.environ
    (follow if arguments.torchrun and os.environ.get("RANK") != "0" else serve)(arguments)
    return 0
