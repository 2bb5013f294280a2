"""`samebits verify`: audits any OpenAI-compatible server for determinism and prefix reuse.

The audit sends only ordinary generating requests, and never flushes a cache. If a request is refused, its check is
reported as not observed. If the server cannot be reached, the audit ends and prints the findings so far.
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Callable

import attrs

from ..._errors import CommandError
from ..api_client import ApiClient, RefusedError, add_client_flags
from . import bits, reuse
from .findings import Finding, NotObservedError, Verdict
from .probe import Probe

CHECKS: dict[str, tuple[str, Callable[[Probe], Finding]]] = {
    "repeat": ("The same request twice", bits.repeat),
    "seed": ("The same seed twice", bits.seeded),
    "concurrent": ("Alone against concurrent", bits.concurrent),
    "arrivals": ("Alone against forced arrivals", bits.arrivals),
    "warm-prompt": ("Cold against a cached prompt", bits.warm_prompt),
    "warm-output": ("Cold against cached output", bits.warm_output),
    "scored": ("Generated against scored", bits.scored),
    "images": ("Cold against cached images", bits.images),
    "next-turn": ("Reuse for a next turn", reuse.next_turn),
    "sibling": ("Reuse for a sibling", reuse.sibling),
    "inline-system": ("Reuse past an inline system message", reuse.inline_system),
}


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("verify", help="audit any OpenAI-compatible server for determinism and reuse")
    parser.set_defaults(run=_run)
    add_client_flags(parser)
    flag = parser.add_argument
    flag("--only", nargs="+", choices=CHECKS, default=CHECKS, metavar="CHECK", help="any of %(choices)s (default: all)")
    flag("--seed", type=int, metavar="N", help="send the prompts of an earlier audit (default: new ones)")


def _run(arguments: argparse.Namespace) -> int:
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    names = [name for name in CHECKS if name in arguments.only]
    findings: dict[str, Finding] = {}
    with ApiClient(arguments.url, arguments.model, arguments.api_key) as server:
        model = server.model
        try:
            for number, name in enumerate(names, 1):
                title, check = CHECKS[name]
                print(f"[{number}/{len(names)}] {title}", file=sys.stderr)
                findings[name] = _attempt(check, Probe(server, random.Random(f"{seed} {name}")))
        finally:
            if findings:
                print((_as_json if arguments.json else _as_table)(model, seed, findings))
    verdicts = {finding.verdict for finding in findings.values()}
    if verdicts == {Verdict.NOT_OBSERVED}:
        raise CommandError("no check could be observed")
    return 1 if Verdict.FAILED in verdicts else 0


def _attempt(check: Callable[[Probe], Finding], probe: Probe) -> Finding:
    try:
        finding = check(probe)
    except (NotObservedError, RefusedError) as error:
        return Finding(Verdict.NOT_OBSERVED, str(error))
    if finding.verdict is Verdict.FAILED and probe.disturbance:
        return Finding(Verdict.NOT_OBSERVED, probe.disturbance)
    return finding


def _as_json(model: str, seed: int, findings: dict[str, Finding]) -> str:
    checks = {name: attrs.asdict(finding) for name, finding in findings.items()}
    return json.dumps({"model": model, "seed": seed, "checks": checks}, indent=2)


def _as_table(model: str, seed: int, findings: dict[str, Finding]) -> str:
    rows = [("Check", "Verdict", "Detail")]
    for name, finding in findings.items():
        rows.append((name, "FAILED" if finding.verdict is Verdict.FAILED else finding.verdict, finding.detail))
        rows += [("", "", str(difference)) for difference in finding.differences[:1]]
    counts = Counter(finding.verdict for finding in findings.values())
    total = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict)
    lines = [f"{name:<15}{verdict:<14}{detail}" for name, verdict, detail in rows]
    return "\n".join([*lines, "", f"{model!r} with --seed {seed}: {total}"])
