"""`samebits bench`: the speed of any OpenAI-compatible server."""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from ..._errors import CommandError
from ..._flag_types import count
from ..api_client import ApiClient, RefusedError, add_client_flags
from .replay import replay
from .workloads import Figures, decode, long_context, pace, prefill

WORKLOADS = ("prefill", "decode", "long", "pace", "replay")
_LONG_TOKENS = 16384
_RESTART_SECONDS = 600


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("bench", help="measure the speed of any OpenAI-compatible server")
    parser.set_defaults(run=_run)
    add_client_flags(parser)
    flag = parser.add_argument
    flag("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="the workloads to run (default: all)")
    flag("--repeats", type=count, default=3, metavar="N", help="report the median of N runs (default: %(default)s)")
    flag(
        "--long-tokens",
        type=count,
        default=_LONG_TOKENS,
        metavar="N",
        help="the prompt length of the long workload (default: %(default)s)",
    )
    flag("--restart", metavar="COMMAND", help="a shell command that restarts the server, run in mid-replay")


def _restart(command: str, server: ApiClient) -> None:
    if status := subprocess.run(command, shell=True, stdout=sys.stderr, check=False).returncode:
        raise CommandError(f"the restart command ended with status {status}")
    deadline = time.monotonic() + _RESTART_SECONDS
    while True:
        try:
            server.first_model()
        except CommandError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
        else:
            return


def measure(
    workload: str, server: ApiClient, restart: Callable[[], None] | None, long_tokens: int = _LONG_TOKENS
) -> Figures:
    match workload:
        case "prefill":
            return prefill(server, 512) | prefill(server, 2048)
        case "decode":
            return decode(server, 1) | decode(server, 8)
        case "long":
            return long_context(server, long_tokens)
        case "pace":
            return pace(server)
        case _:
            return replay(server, restart)


def _run(arguments: argparse.Namespace) -> int:
    figures: Figures = {}
    refusals: dict[str, str] = {}
    with ApiClient(arguments.url, arguments.model, arguments.api_key) as server:
        restart = functools.partial(_restart, arguments.restart, server) if arguments.restart else None
        prefill(server, 64)  # A server's first request may pay for lazy set-up.
        try:
            for name in arguments.only:
                print(f"Measuring {name}", file=sys.stderr)
                try:
                    runs = [measure(name, server, restart, arguments.long_tokens) for _ in range(arguments.repeats)]
                except RefusedError as error:
                    refusals[name] = str(error)
                else:
                    figures |= {label: statistics.median(run[label] for run in runs) for label in runs[0]}
        finally:  # If the server dies, the figures of earlier workloads are still printed.
            _show(figures, refusals, as_json=arguments.json)
    return 1 if refusals else 0


def _show(figures: Figures, refusals: dict[str, str], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"figures": figures, "refused": refusals}, indent=2))
    else:
        for label, value in figures.items():
            print(f"{label:<60}{value:>10.1f}")
        for name, cause in refusals.items():
            print(f"{name} was not measured: {cause}")
