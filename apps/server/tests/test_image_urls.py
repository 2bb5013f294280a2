"""Images that the server fetches: which hosts it asks, and the limits on a download."""

import contextlib
import json
import socket
from unittest import mock

from image_traffic import CHAT, GREEDY, ask, last_cause, refusal
from pictures import image_part, png, user_turn
from samebits_server._images import fetching
from servers import send_raw
from waiting import wait_until


def test_an_allowed_host_is_fetched_from(seeing, host):
    direct, moved = f"{host.url}/png/1", f"{host.url}/to//png/2"
    inline = png(200, 200, seed=3)  # With it the body is a large one, which cannot be parsed twice.
    for more in ([], [inline]):
        host.paths.clear()
        fetched = ask(seeing, image_part(direct), image_part(moved), image_part(direct), *more)
        assert fetched["choices"] == ask(seeing, png(seed=1), png(seed=2), png(seed=1), *more)["choices"]
        assert sorted(path for path in host.paths if path != "done") == ["/png/1", "/png/2", "/to//png/2"]


def test_no_other_host_is_asked(seeing, host):
    """`localhost` is the same server under a name that is not allowed."""
    other = f"http://localhost:{host.server_port}/png/1"
    for url in (other, other.replace("//", "//127.0.0.1@")):
        error = refusal(seeing, image_part(f"{host.url}/png/1"), image_part(url))
        assert error["message"].endswith("--allowed-media-domains does not name the host 'localhost'")
        assert (error["param"], host.paths) == ("messages[0].content[1]", [])
    assert "localhost" not in json.dumps(last_cause(seeing))
    assert "does not name the host" in refusal(seeing, image_part(f"{host.url}/to/{other}"))["message"]
    ftp = host.url.replace("http", "ftp")
    for url in (ftp, f"{host.url}/to/{ftp}"):
        assert "not one of http or https" in refusal(seeing, image_part(url))["message"]
    messages = [user_turn(image_part(other), png()), {"role": "assistant", "content": "Hm."}, user_turn("And now?")]
    assert seeing.post(CHAT, messages=messages, **GREEDY)["cache_report"]["images"] == 1
    assert "/png/1" not in host.paths


def test_a_download_is_limited(seeing, host, monkeypatch):
    causes = {
        "missing": "answered 404",
        "loop": "more than 5 times",
        "endless": "larger than the limit",
        "x": "not a PNG",
    }
    for action, cause in causes.items():
        assert cause in refusal(seeing, image_part(f"{host.url}/{action}/"))["message"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "the connection failed" in refusal(seeing, image_part(url))["message"]
    monkeypatch.setattr(fetching, "FETCHED_BYTES", len(png()) * 3 // 2)
    assert "together" in refusal(seeing, *(image_part(f"{host.url}/png/{seed}") for seed in (1, 2)))["message"]
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.1)
    assert "more than 0.1 s" in refusal(seeing, image_part(f"{host.url}/slow/"))["message"]


def test_slow_hosts_hold_no_thread_and_are_dropped_with_their_clients(seeing, host):
    body = {"messages": [user_turn(image_part(f"{host.url}/slow/"))]}
    with contextlib.ExitStack() as connections, mock.patch.object(fetching, "FETCH_SECONDS", 3600):
        for _ in range(5):
            connections.enter_context(send_raw(seeing, CHAT, body))
        wait_until(lambda: host.paths == ["/slow/"] * 5)
        ask(seeing, png(32, 32))
    wait_until(lambda: host.paths.count("done") == 5)
