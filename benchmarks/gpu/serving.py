"""The real `samebits serve` on a small random checkpoint, audited by `samebits verify`.

An audit by itself finds its prefixes on the device. To make it go through the host cache or the store, it is repeated
through a relay that empties the tiers above before each request. A rehearsal serves from the CPU's kernels, since the
interpreter would take an hour.
"""

import contextlib
import http.server
import importlib.util
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

from checkpoint import write_checkpoint
from device import REHEARSAL, model_named, size
from rows import Row, Status, check

_NEEDS = "httpx", "jinja2", "llguidance", "prometheus_client", "starlette", "tokenizers", "uvicorn"
_SAMEBITS = sys.executable, "-m", "samebits_server"
_KV_TOKENS = 8192
_SWITCHES = {"cuda_graphs": "--enforce-eager", "prefix_cache": "--no-prefix-cache", "adaptive_drafts": "--fixed-drafts"}
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def audit(options):
    if missing := [name for name in _NEEDS if not importlib.util.find_spec(name)]:
        yield Row("samebits serve", f"not installed: {', '.join(missing)}", Status.SKIPPED)
        return
    with tempfile.TemporaryDirectory() as temporary, _serving(Path(temporary), options) as (url, log):
        if not REHEARSAL:
            yield check("samebits serve", "Self-test passed" in log, "answers, after its self-test")
        yield _verify("samebits verify", url)

        def evict():
            filler = random.choices(range(256), k=_KV_TOKENS - 2)
            _post(f"{url}/v1/completions", json.dumps({"prompt": filler, "max_tokens": 1}).encode())

        relays = ("the host cache", "host", evict), ("a store", "storage", lambda: _post(f"{url}/flush_cache", b""))
        for title, tier, empty_the_tiers_above in relays:
            name, before = f"samebits verify, through {title}", _reused(url, tier)
            with _relaying(url, empty_the_tiers_above) as relay:
                row = _verify(name, relay, "--only", "warm-prompt", "warm-output", "next-turn")
            if not (reused := _reused(url, tier) - before) and row.status is Status.PASSED:
                yield check(name, False, "nothing came from there")
            else:
                yield Row(name, f"{row.result}; tokens from there: {reused}", row.status)


@contextlib.contextmanager
def _serving(folder, options):
    """Gives the server's address, and its log up to then."""
    write_checkpoint(model_named("served"), folder / "model")
    pools = {"kv_tokens": _KV_TOKENS, "snapshots": 8, "max_running": 8, "device": size("cuda", "cpu")}
    tiers = {"host_cache": "1G", "store": folder / "store", "prefetch_threshold": 16}
    # The checkpoint has no MTP module, and a CPU refuses the settings of a GPU.
    left_out = {"speculate", "draft_tokens", "adaptive_drafts"} if options.get("speculate") == "mtp" else set()
    given = {name: value for name, value in size(options, {}).items() if name not in left_out}
    command = [*_SAMEBITS, "serve", folder / "model", "--port", "0", *_flags(given | pools | tiers)]
    server, log = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True), ""
    try:
        lines = _echoed(server.stdout)
        for line in lines:
            log += line
            if announced := re.search(r"Serving \S+ at (http://\S+)", line):
                break
        else:
            raise RuntimeError(f"the server exited with status {server.wait()}")
        threading.Thread(target=list, args=[lines], daemon=True).start()
        yield announced[1], log
    finally:
        server.kill()
        server.wait()


def _echoed(lines):
    """Copies the server's log into this part's, but for the line that each request gets."""
    for line in lines:
        if " INFO /v1/" not in line:
            print(line, end="")
        yield line


def _flags(options):
    for name, value in options.items():
        if name in _SWITCHES:
            yield from [] if value else [_SWITCHES[name]]
        elif value is not None:
            yield f"--{name.replace('_', '-')}={value}"


def _verify(name, url, *flags):
    audited = subprocess.run([*_SAMEBITS, "verify", url, "--json", "--seed", "1", *flags], stdout=subprocess.PIPE)
    checks = json.loads(audited.stdout or '{"checks": {}}')["checks"]
    checks.pop("images", None)  # The checkpoint has no vision tower.
    print(json.dumps(checks))
    if audited.returncode and not any(finding["verdict"] == "failed" for finding in checks.values()):
        return check(name, False, f"exited with status {audited.returncode}")
    for verdict, status in (("failed", Status.FAILED), ("not observed", Status.SKIPPED)):
        if names := [each for each, finding in checks.items() if finding["verdict"] == verdict]:
            return Row(name, f"{verdict}: {', '.join(names)}; {checks[names[0]]['detail']}", status)
    return check(name, True, f"all {len(checks)} checks")


@contextlib.contextmanager
def _relaying(url, before_each_request):
    class Relay(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with _open(url + self.path) as reply:
                self._answer(reply.read())

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            before_each_request()
            self._answer(_post(url + self.path, body))

        def _answer(self, content):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}"
        finally:
            relay.shutdown()


def _post(url, body):
    with _open(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as reply:
        return reply.read()


def _reused(url, tier):
    with _open(f"{url}/metrics") as reply:
        return int(float(re.search(rf'samebits_reused_tokens_total{{tier="{tier}"}} (\S+)', reply.read().decode())[1]))
