"""Records a release's pins: `hatch run test:python tests/released/record.py NAME`, at the released commit.

It writes the folder NAME beside this file. The tests check every such folder, and none is ever edited.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "support"))

from pin_commands import describe_commands  # noqa: E402
from pin_http import describe_server  # noqa: E402
from pin_models import CASES, run  # noqa: E402
from pin_python import describe_packages  # noqa: E402


def write_json(file, value):
    """Indented, but with each short list of plain values on one line."""
    text = json.dumps(value, indent=1, sort_keys=True)
    plain_list = r'\[(?:\n *(?:"[^\n]{0,40}"|\d+),?){1,3}\n *\]'
    file.write_text(re.sub(plain_list, lambda match: json.dumps(json.loads(match[0])), text) + "\n")


def record(release, scratch):
    release.mkdir()
    write_json(release / "python.json", describe_packages())
    write_json(release / "commands.json", describe_commands())
    write_json(release / "http.json", describe_server(scratch))
    models = {}
    for name, case in CASES.items():
        store = release / "store" if case.stored else None
        models[name] = {"bits": run(scratch / name, case, store)[0]}
        if store:
            models[name]["stored tokens"] = run(scratch / name, case, store)[1]
    write_json(release / "models.json", models)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's commit or version")
    with tempfile.TemporaryDirectory() as scratch:
        record(HERE / parser.parse_args().name, Path(scratch))
