"""Tests and benchmarks on a GPU, with random weights. Prints a report in Markdown, to be pasted into a bug report.

It runs from a bare checkout. TRITON_INTERPRET=1 rehearses it on a CPU, with tiny shapes and no timings.

The exit status is 0 if all passed, 1 if anything failed, and 3 if nothing failed but something was skipped.
A missed target is only reported.
"""

import argparse
import ast
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [str(path) for path in (*sorted(ROOT.glob("*/*/src")), ROOT / "tests" / "support")]
sys.path[1:1] = SOURCES

import harness  # noqa: E402
import machine  # noqa: E402
import plan  # noqa: E402
import summary  # noqa: E402


def engine_option(text):
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def parse_arguments():
    parser = argparse.ArgumentParser("python benchmarks/gpu", description=__doc__)
    flag = parser.add_argument
    flag(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join(plan.NAMES)} (default: all; 0.8B only if 9B does not fit)",
    )
    flag("-o", "--option", type=engine_option, action="append", default=[], metavar="NAME=VALUE", help="for engines")
    flag("--seconds", type=float, default=plan.SECONDS, help="the limit for the whole run (default: %(default)s)")
    flag("--out", type=Path, metavar="FOLDER", help="also write report.md, report.json, logs.txt and the sweep's tiles")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in plan.NAMES]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(plan.NAMES)}")
    if dict(arguments.option).get("quantize") and arguments.parts != ["serve"]:
        parser.error("only the part serve can quantize, since the others draw their weights on the GPU; see quantized")
    return arguments


def main():
    arguments, began = parse_arguments(), time.monotonic()
    options = dict(arguments.option)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    card = machine.inspect(options)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        parts = plan.choose(arguments.parts, card, options, arguments.out, arguments.seconds)
        results = harness.run(parts, Path(folder), card.free_bytes, deadline=began + arguments.seconds)
    report = summary.Report(card, options, results, time.monotonic() - began)
    if arguments.out:
        (arguments.out / "report.md").write_text(report.markdown())
        (arguments.out / "report.json").write_text(json.dumps(report.as_json(), indent=1))
        (arguments.out / "logs.txt").write_text(report.logs())
    print(report.markdown())
    return report.verdict.value


if __name__ == "__main__":
    sys.exit(main())
