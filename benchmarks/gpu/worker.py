"""The process of one part: `worker.py FOLDER`. It calls what `call.json` names, and appends rows to `rows.jsonl`."""

import faulthandler
import importlib
import json
import logging
import os
import signal
import sys
from pathlib import Path

import attrs
from rows import TIMED, Row, Status


def main(folder):
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # A part that is stopped shows where it hung.
    logging.basicConfig(format="%(relativeCreated)6d ms %(levelname)s %(message)s")
    logging.getLogger("samebits_engine").setLevel(logging.INFO)
    call = json.loads((folder / "call.json").read_text())
    module, function = call["function"].split(":")
    with (folder / "rows.jsonl").open("a") as output:
        for row in getattr(importlib.import_module(module), function)(**call["arguments"]):
            if row.status in TIMED and os.environ.get("TRITON_INTERPRET") == "1":
                row = Row(row.name, "not measured", Status.REHEARSED)
            print(json.dumps(attrs.asdict(row)), file=output, flush=True)
            print(f"{row.name}: {row.result}: {row.status}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
