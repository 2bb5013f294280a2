"""What the tests of images through a server share: a question about pictures, and a web host that serves them."""

import contextlib
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pictures import png, user_turn

CHAT = "/v1/chat/completions"
GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": True, "ignore_eos": True}
CONTEXT, MAX_IMAGES = 4096, 20


def ask(server, *pieces, salt=None, **fields):
    return server.post(CHAT, messages=[user_turn(*pieces)], cache_salt=salt or uuid.uuid4().hex, **GREEDY | fields)


def refusal(server, *pieces, route=CHAT, status=400, **fields):
    response = server.http.post(route, json={"messages": [user_turn(*pieces)], "max_tokens": 1} | fields)
    assert response.status_code == status, response.text
    return response.json()["error"]


def last_cause(server):
    return server.http.get("/activity").json()["refusals"][0]["cause"]


class _Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, action, rest = self.path.split("/", 2)
        with contextlib.suppress(OSError):
            self.send_response({"to": 302, "loop": 302, "missing": 404}.get(action, 200))
            self.send_header("location", rest if action == "to" else self.path)
            self.end_headers()
            if action in ("png", "padded"):
                self.wfile.write(png(seed=int(rest)) + bytes(13 * 2**20 * (action == "padded")))
            while action == "endless":
                self.wfile.write(bytes(2**20))
            while action == "slow":
                self.wfile.write(b"\0")
                time.sleep(0.01)
        self.server.paths.append("done")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_host():
    """A path names an action and its argument, as in /png/SEED or /to/URL. `paths` lists what was asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Host) as running:
        running.paths, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
