"""The report: the machine, the ends of the logs of parts that failed, the table and the verdict."""

import enum
import re
from collections import Counter
from pathlib import Path

import attrs
from harness import Result
from machine import Machine
from rows import Status

_ROOT = Path(__file__).resolve().parents[2]
_REPORT_CHARACTERS = 11_000
"""Logs are cut so that the report is about this long at most."""
_SHORTEST_EXCERPT, _LONGEST_EXCERPT = 200, 2500
_LONGEST_CELL = 300


class Verdict(enum.Enum):
    """The values are exit statuses."""

    PASSED = 0
    FAILED = 1
    INCOMPLETE = 3


@attrs.frozen
class Report:
    machine: Machine
    options: dict
    results: list[Result]
    seconds: float

    @property
    def rows(self):
        return [row for result in self.results for row in result.rows]

    @property
    def verdict(self):
        statuses = {row.status for row in self.rows}
        if Status.FAILED in statuses:
            return Verdict.FAILED
        return Verdict.INCOMPLETE if Status.SKIPPED in statuses or not statuses else Verdict.PASSED

    def markdown(self):
        head, table, verdict = self._head(), self._table(), self._verdict_line()
        failed = [each for each in self.results if any(row.status is Status.FAILED for row in each.rows)]
        room = (_REPORT_CHARACTERS - len(head + table + verdict)) // max(len(failed), 1) - 50
        size = min(max(room, _SHORTEST_EXCERPT), _LONGEST_EXCERPT)
        excerpts = [
            f"The log of `{each.name}` ends:\n\n````text\n{without_paths(each.log).strip()[-size:]}\n````"
            for each in failed
        ]
        return "\n\n".join([head, *excerpts, table, verdict]) + "\n"

    def as_json(self):
        parts = [
            {
                "name": each.name,
                "seconds": round(each.seconds, 1),
                "rows": [attrs.asdict(row) | {"result": without_paths(row.result)} for row in each.rows],
            }
            for each in self.results
        ]
        machine = attrs.asdict(self.machine)
        return {"verdict": self.verdict.name, "machine": machine, "options": self._options(), "parts": parts}

    def logs(self):
        return "".join(f"===== {each.name}\n{without_paths(each.log)}\n" for each in self.results)

    def _options(self):
        return without_paths(", ".join(f"{name}={value}" for name, value in self.options.items()))

    def _head(self):
        machine = self.machine
        lines = [
            f"## samebits at commit {machine.commit}, with random weights\n",
            f"- GPU: {machine.card}; driver {machine.driver}; {machine.cores} CPU cores",
            f"- {', '.join(f'{name} {version}' for name, version in machine.versions.items())}",
            f"- Engine options: {self._options() or 'the defaults'}",
            "- A rehearsal on tiny shapes, which says nothing of a GPU"
            if machine.rehearsal
            else "- Times are medians after a warm-up. The targets are set for an H100 or H200",
        ]
        return "\n".join(lines)

    def _table(self):
        cells = [("Check", "Result", "Verdict"), ("---",) * 3, *((r.name, r.result, r.status) for r in self.rows)]
        return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in cells)

    def _verdict_line(self):
        counts = Counter(row.status for row in self.rows)
        totals = ", ".join(f"{counts[status]} {status.lower()}" for status in Status if counts[status])
        return f"**{'Rehearsal ' * self.machine.rehearsal}{self.verdict.name}**: {totals}, in {self.seconds:.0f} s."


def without_paths(text):
    """Paths in the checkout or in a package become relative, and others keep only their last name."""
    text = text.replace(f"{_ROOT}/", "")
    if Path.home().name:
        text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}\b", "~", text)
    text = re.sub(r"""[^\s"'(=]*/(site|dist)-packages/""", "", text)
    return re.sub(r"(?<![\w:/])(~|\.\.(/\.\.)*)?(/[\w.@+-]+)+/", ".../", text)


def _cell(text):
    return " ".join(without_paths(text).split())[:_LONGEST_CELL].replace("|", r"\|")
