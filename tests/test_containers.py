"""The Dockerfile and the compose file agree with the rest of the project, and the fleet's gateway guards the router.

No image is built here. The gateway is the real HAProxy, in front of a stand-in for the router.
"""

import contextlib
import http.client
import http.server
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import threading
import tomllib
from pathlib import Path

import pytest
import yaml

from samebits_server import cli
from samebits_server._limits import BODY_BYTES

ROOT = Path(__file__).parents[1]
FLEET = ROOT / "examples" / "fleet"
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
KEY = '-a key, with "odd" $characters'


def read_yaml(name):
    """With each variable at its default."""
    return yaml.safe_load(re.sub(r"\$\{\w+:[-?]([^}]*)\}", r"\1", (FLEET / name).read_text()))


SERVICES = read_yaml("compose.yaml")["services"]
REPLICAS = [name for name in SERVICES if name.startswith("replica-")]


def instructions(target):
    """Those of a stage of the Dockerfile, after those of the stages that it is built on."""
    stages = re.findall(r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM |\Z)", DOCKERFILE, re.DOTALL | re.MULTILINE)
    for parent, name, body in stages:
        if name == target:
            return instructions(parent) + re.findall(r"^([A-Z]+) (.*)", body, re.MULTILINE)
    return []


def command_of(service, target=None):
    command = SERVICES[service]["command"]
    target = target or SERVICES[service].get("build", {}).get("target")
    entrypoint = json.loads(dict(instructions(target))["ENTRYPOINT"])[2:] if target else []
    return entrypoint + (shlex.split(command) if isinstance(command, str) else command)


def flags(command):
    found, values = {}, []
    for word in command:
        if word.startswith("--"):
            values = found[word] = []
        else:
            values.append(word)
    return found


def documented(program):
    """The first command of the fleet in the manual that starts this program."""
    section = re.search(r"^## [^\n]*fleet.*?(?=^## |\Z)", (ROOT / "docs/deployment.md").read_text(), re.S | re.M | re.I)
    return shlex.split(re.search(rf"(?m)^{program} .*", section[0].replace("\\\n", " "))[0].rstrip("& "), comments=True)


@pytest.mark.parametrize(
    ("service", "program"), [("router", "vllm-router"), ("valkey", "valkey-server"), ("replica-1", "samebits serve")]
)
def test_a_service_has_the_flags_that_the_manual_gives_it(service, program):
    def settings(command):
        addresses = {"--host", "--bind", "--port", "--prometheus-host", "--prometheus-port", "--worker-urls", "--store"}
        return {name: values for name, values in flags(command).items() if name not in addresses}

    assert settings(command_of(service)) == settings(documented(program))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_services_find_each_other(target):
    addresses = []
    for name in REPLICAS:
        replica = cli._parser().parse_args(command_of(name, target)[1:])
        assert (replica.host, replica.store) == ("0.0.0.0", "valkey://valkey:6379")
        assert f"'127.0.0.1', {replica.port})" in dict(instructions(target))["HEALTHCHECK"]
        addresses.append(f"{name}:{replica.port}")
    router = flags(command_of("router"))
    assert len(addresses) == 3
    assert router["--worker-urls"] == [f"http://{address}" for address in addresses]
    assert list(SERVICES["router"]["depends_on"]) == REPLICAS
    assert SERVICES["gateway"]["environment"]["ROUTER"] == f"router:{router['--port'][0]}"
    assert f"'127.0.0.1', {router['--port'][0]})" in dict(instructions("router"))["HEALTHCHECK"]
    jobs = {
        job["job_name"]: job["static_configs"][0]["targets"] for job in read_yaml("prometheus.yml")["scrape_configs"]
    }
    assert jobs == {"samebits": addresses, "router": [f"router:{router['--prometheus-port'][0]}"]}


def test_every_file_is_mounted_and_every_mounted_file_exists():
    volumes = [volume.partition(":")[0] for service in SERVICES.values() for volume in service.get("volumes", [])]
    files = {f"./{path.name}" for path in FLEET.glob("[!.]*") if not path.name.startswith("compose.")}
    assert {volume for volume in volumes if volume.startswith("./")} == files


def test_only_the_gateway_and_grafana_are_published_and_only_on_loopback():
    hosts = {
        name: [port.partition(":")[0] for port in each["ports"]] for name, each in SERVICES.items() if "ports" in each
    }
    assert hosts == {"gateway": ["127.0.0.1"], "grafana": ["127.0.0.1"]}


def test_each_replica_gets_a_gpu_of_its_own():
    overrides = read_yaml("compose.cuda.yaml")["services"]
    assert {name: each["build"]["target"] for name, each in overrides.items()} == dict.fromkeys(REPLICAS, "cuda")
    cards = [each["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for each in overrides.values()]
    assert cards == [["0"], ["1"], ["2"]]


@pytest.mark.parametrize(
    ("target", "packages"), [("cpu", {"torch"}), ("cuda", {"torch", "triton"}), ("router", {"vllm-router"})]
)
def test_an_image_pins_the_versions_that_are_tested(target, packages):
    pin = r"([a-z-]+)==([\d.]+)"
    tested = dict(
        re.findall(pin, str(tomllib.loads((ROOT / "hatch.toml").read_text())) + (ROOT / ".ci/run").read_text())
    )
    pinned = dict(re.findall(pin, " ".join(text for name, text in instructions(target) if name == "RUN")))
    assert pinned == {name: tested[name] for name in packages}


class _Router(http.server.BaseHTTPRequestHandler):
    """Answers with the path that it was asked for. A stream ends only once `server.seen` is set."""

    def do_POST(self):
        self.server.headers = self.headers
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if body == b"slow":
            self.server.waiting.set()
            with contextlib.suppress(ConnectionResetError):
                self.rfile.read(1)
            self.server.hung_up.set()
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.path}\n".encode())
        if body == b"stream":
            self.server.seen.wait(60)
            self.wfile.write(b"end\n")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def router():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Router) as server:
        server.seen, server.waiting, server.hung_up = (threading.Event() for _ in range(3))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def running_gateway(router, key):
    """Yields its port."""
    program = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None and not os.environ.get("CI"):
        pytest.skip("haproxy is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        environment = {"LISTEN": f"fd@{listener.fileno()}", "ROUTER": f"127.0.0.1:{router.server_port}"}
        command = [program, "-db", "-f", FLEET / "haproxy.cfg"]
        environment = os.environ | environment | {"SAMEBITS_API_KEY": key}
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.kill()


@pytest.fixture(scope="module")
def gateway(router):
    with running_gateway(router, KEY) as port:
        yield port


@contextlib.contextmanager
def reply(port, path, headers, body=b"{}"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST", path, body, headers)
        with connection.getresponse() as response:
            yield response


@pytest.mark.parametrize(
    "headers", [{"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}], ids=["bearer", "x-api-key"]
)
def test_the_gateway_passes_on_the_apis(gateway, headers):
    models = "/v1/models/Qwen/Qwen3.5-0.8B", "/v1/models/%2Fcache%2Fmodel"
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages?beta=true", *models):
        with reply(gateway, path, headers) as response:
            assert response.read().decode() == f"{path}\n"


@pytest.mark.parametrize("sent", [None, "", KEY[:-1], KEY + "s", KEY.upper()])
def test_the_gateway_refuses_any_other_key(gateway, sent):
    headers = {} if sent is None else {"Authorization": f"Bearer {sent}", "x-api-key": sent}
    with reply(gateway, "/v1/messages", headers) as response:
        assert (response.status, json.load(response)["error"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    "path",
    [
        "/add_worker?url=x",
        "/workers",
        "/flush_cache",
        "/v1/load_lora_adapter",
        "/v1/models/../../flush_cache",
        "/v1/models/a/%2e%2e/%2e%2e/%2e%2e/flush_cache",
    ],
)
def test_not_even_the_key_opens_the_routes_that_control_the_fleet(gateway, path):
    with reply(gateway, path, {"x-api-key": KEY}) as response:
        assert (response.status, json.load(response)["error"]["type"]) == (404, "not_found_error")


def test_the_gateways_health_needs_no_key_and_is_that_of_any_replica(gateway):
    """The router's own /health fails as soon as one replica is down."""
    with reply(gateway, "/health", {}) as response:
        assert response.read() == b"/readiness\n"


def test_the_gateway_does_not_hold_back_a_stream(gateway, router):
    with reply(gateway, "/v1/completions", {"x-api-key": KEY}, b"stream") as response:
        assert response.readline() == b"/v1/completions\n"
        router.seen.set()
        assert response.read() == b"end\n"


def test_an_empty_key_opens_nothing(router):
    with running_gateway(router, "") as port, reply(port, "/v1/messages", {"x-api-key": ""}) as response:
        assert response.status == 401


def test_a_client_that_leaves_before_its_reply_ends_the_request(gateway, router):
    """A replica stops generating only when it sees its connection close."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway)) as connection:
        connection.request("POST", "/v1/completions", b"slow", {"x-api-key": KEY})
        assert router.waiting.wait(30)
    assert router.hung_up.wait(30)


def test_the_key_decides_for_a_client_that_sends_an_origin(gateway, router):
    """Editors and desktop apps send one, and a replica without a key would refuse it."""
    with reply(gateway, "/v1/completions", {"x-api-key": KEY, "Origin": "vscode-file://vscode-app"}) as response:
        assert (response.status, router.headers["Origin"]) == (200, None)


def test_the_gateway_refuses_a_body_that_no_replica_would_take(gateway):
    """The router would read it into memory first."""
    with reply(gateway, "/v1/messages", {"x-api-key": KEY, "Content-Length": str(BODY_BYTES + 1)}, b"") as response:
        assert (response.status, json.load(response)["error"]["type"]) == (413, "request_too_large")
    with reply(gateway, "/v1/messages", {"x-api-key": KEY}, bytes(BODY_BYTES)) as response:
        assert response.status == 200
