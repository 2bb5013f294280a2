"""Real servers on a free loopback port: in a thread, which starts at once, or as `samebits serve` in a process."""

import argparse
import contextlib
import functools
import http.client
import json
import re
import socket
import ssl
import subprocess
import sys
import threading

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from samebits_server import _serve
from samebits_server._apis.app import create_app
from samebits_server._http.server import HttpServer
from samebits_server._serve.flags import resolve_flags
from samebits_server._serve.loading import load_service
from waiting import wait_until

SERVE = [sys.executable, "-m", "samebits_server", "serve"]
PATIENCE = 300  # A first start compiles the kernels.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Never used, and the default one is slow to load its certificates.


class Server(contextlib.ExitStack):
    """The clients of one server. They never retry, which would hide a failure."""

    def __init__(self, url, key="unused"):
        super().__init__()
        self.url, self._settings = url, {"api_key": key, "max_retries": 0, "timeout": PATIENCE}
        self.http = self.enter_context(httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=_TLS))

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    @functools.cached_property
    def openai(self):
        return self.enter_context(openai.OpenAI(base_url=f"{self.url}/v1", **self._settings))

    @functools.cached_property
    def anthropic(self):
        return self.enter_context(anthropic.Anthropic(base_url=self.url, **self._settings))

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, **fields):
        """The `openai` package marks this whole API as deprecated, so this bypasses its warning."""
        resource = self.openai.completions
        return resource.create.__wrapped__(resource, model="any", **fields)

    def events(self, path, **body):
        """The JSON of each event of a stream."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"samebits_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def send_raw(server, route, body, withheld=0):
    """Send a request, but for its last `withheld` bytes, on a connection that buffers little of the reply."""
    connection = socket.socket()
    connection.settimeout(PATIENCE)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
    connection.connect(("127.0.0.1", server.port))
    content = json.dumps(body).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content[: len(content) - withheld])
    return connection


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


@contextlib.contextmanager
def serve(model, *flags, **app_options):
    """`samebits serve --model MODEL FLAGS` in a thread. Pools are small unless the flags say otherwise."""
    parser = argparse.ArgumentParser()
    _serve.add_command(parser.add_subparsers())
    flags = ["serve", "--model", model, "--kv-tokens", 65536, "--snapshots", 256, "--max-running", 16, *flags]
    arguments = parser.parse_args([str(flag) for flag in flags])
    resolve_flags(arguments)
    with load_service(arguments) as service, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(
            service,
            api_key=arguments.api_key,
            max_queued=arguments.max_queued,
            allowed_origins=arguments.allowed_origins,
            **app_options,
        )
        runner = HttpServer(app, arguments.drain_timeout, service.engine.close, lambda: service.engine.paused)
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        with Server(f"http://127.0.0.1:{listener.getsockname()[1]}", arguments.api_key or "unused") as server:
            server.service = service
            thread.start()
            try:
                yield server
            finally:
                server.close()
                runner.should_exit = True
                thread.join()


@contextlib.contextmanager
def serve_in_process(log, *flags, env=None):
    """The real command, with its output in the file `log`."""
    with log.open("w") as output:
        process = subprocess.Popen([*SERVE, "--port", "0", *map(str, flags)], stdout=output, stderr=output, env=env)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving \S+ at (http://\S+)", log.read_text())

    try:
        with Server(wait_until(announced, PATIENCE)[1]) as server:
            server.process = process
            yield server
    finally:
        process.kill()
        process.wait()
