import argparse

import pytest

from samebits_server._flag_types import origins
from servers import serve

BODY = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
FRIEND, FOE = "https://app.example", "https://foe.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def keyed(random_model):
    flags = ["--api-key", "sesame", "--allowed-origins", f'["{FRIEND}/"]', "chrome-extension://*"]
    with serve(random_model, *flags) as server:
        yield server


def shared_with(response):
    return response.headers.get("access-control-allow-origin")


@pytest.mark.parametrize(
    ("origin", "host"),
    [
        (FOE, None),
        ("null", None),
        ("", None),
        ("http://[", None),
        ("http://localhost.foe.example", None),
        ("http://127.0.0.1.foe.example", None),
        ("http://rebound.example:8000", "rebound.example:8000"),
        ("http://192.0.2.7:3000", "192.0.2.7:8000"),
    ],
)
def test_a_foreign_page_cannot_drive_or_flush_a_keyless_server(server, origin, host):
    headers = {"origin": origin} | ({"host": host} if host else {})
    before = server.metric("prompt_tokens_total")
    for route in ("/v1/completions", "/flush_cache", "/v1/messages"):
        response = server.http.post(route, json=BODY, headers=headers)
        assert (response.status_code, shared_with(response)) == (403, None)
        assert "--allowed-origins" in response.json()["error"]["message"]
    assert response.json()["error"]["type"] == "permission_error"
    assert server.metric("prompt_tokens_total") == before


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:5173", "https://127.0.0.2", "http://[::1]:80", "tauri://localhost", "http://192.0.2.7:8000"],
)
def test_a_page_on_this_machine_or_at_the_servers_own_address_needs_no_flag(server, origin):
    response = server.http.post("/v1/completions", json=BODY, headers={"origin": origin, "host": "192.0.2.7:8000"})
    assert (response.status_code, shared_with(response)) == (200, origin)


@pytest.mark.parametrize("origin", [FRIEND, "chrome-extension://abc"])
def test_an_allowed_origin_gets_cors_on_preflights_streams_and_errors(keyed, origin):
    preflight = keyed.http.options("/v1/completions", headers=PREFLIGHT | {"origin": origin})
    assert (preflight.status_code, shared_with(preflight)) == (200, origin)
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    for key, fields, status in [("sesame", {"stream": True}, 200), ("sesame", {"top_p": 7}, 400), ("wrong", {}, 401)]:
        response = keyed.http.post("/v1/completions", json=BODY | fields, headers={"origin": origin, "x-api-key": key})
        assert (response.status_code, shared_with(response)) == (status, origin)


def test_an_internal_error_can_be_read_by_the_page(keyed, monkeypatch):
    monkeypatch.setattr(keyed.service, "encode", None)
    headers = {"origin": FRIEND, "x-api-key": "sesame", "connection": "close"}
    response = keyed.http.post("/tokenize", json=BODY, headers=headers)
    assert (response.status_code, shared_with(response)) == (500, FRIEND)


@pytest.mark.parametrize("origin", [FOE, f"{FRIEND}.foe.example", "https://appxexample"])
def test_with_a_key_a_foreign_origin_is_judged_by_its_key_and_gets_no_cors(keyed, origin):
    assert keyed.http.options("/v1/completions", headers=PREFLIGHT | {"origin": origin}).status_code == 403
    for key, status in [("sesame", 200), ("wrong", 401)]:
        response = keyed.http.post("/v1/completions", json=BODY, headers={"origin": origin, "x-api-key": key})
        assert (response.status_code, shared_with(response)) == (status, None)


def test_origins_are_read_as_browsers_write_them():
    assert origins('["*", "HTTPS://App.Example:443/", "http://[::1]:81"]') == ["*", FRIEND, "http://[::1]:81"]
    for bad in ("app.example", f"{FRIEND}/chat", "[oops", "[1]", "Qwen/Qwen3.5-0.8B"):
        with pytest.raises(argparse.ArgumentTypeError):
            origins(bad)
