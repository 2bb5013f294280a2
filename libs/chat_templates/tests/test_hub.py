"""Loading by hub name, against a fake hub on the loopback interface."""

import hashlib
import http.server
import json
import threading
from urllib.parse import urlsplit

import huggingface_hub.constants
import pytest

from chat_models import write_chat_model
from samebits_chat_templates import ChatTemplate, LoadError
from samebits_chat_templates._cli import main

NAME = "acme/tiny"
COMMITS = {"main": "a" * 40, "old": "b" * 40}
FAILURES = {
    "a login page": (200, b"<html>\nPlease log in\n</html>"),
    "other JSON": (200, b"[]"),
    "forbidden": (403, b"Go\naway"),
}


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path = urlsplit(self.path).path
        revision = next((name for name, commit in COMMITS.items() if commit in path or path.endswith(name)), None)
        files = self.server.files[revision or "main"]
        if self.server.failure:
            return *self.server.failure, revision
        if "/resolve/" in path:
            self.server.downloads.add(path.rpartition("/")[2])
            return 200, files[path.rpartition("/")[2]], revision
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            return 200, json.dumps(listing).encode(), revision
        if "/revision/" in path and revision is None:
            return 404, b"{}", revision
        info = {"id": NAME, "sha": COMMITS[revision or "main"], "siblings": [{"rfilename": name} for name in files]}
        return 200, json.dumps(info).encode(), revision

    def do_GET(self):
        status, body, revision = self.answer()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMITS[revision or "main"])
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.failure, server.downloads, server.files = None, set(), {}
        for revision, template in (("main", "qwen3"), ("old", "qwen2_5")):
            folder = write_chat_model(tmp_path / revision, template)
            others = {"config.json": b"{}", "model.safetensors": b"weights"}
            server.files[revision] = {path.name: path.read_bytes() for path in folder.iterdir()} | others
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_revision_is_loaded_without_its_weights(hub, tmp_path):
    for revision, folder in ((None, "main"), ("old", "old"), (COMMITS["old"], "old")):
        expected = ChatTemplate.load(tmp_path / folder).fingerprint
        assert ChatTemplate.load(NAME, revision=revision).fingerprint == expected
    assert hub.downloads == {"config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.mark.parametrize("failure", FAILURES)
def test_when_the_hub_fails_the_cached_revision_is_used_or_the_error_is_one_line(failure, hub):
    cached = ChatTemplate.load(NAME, revision="old").fingerprint
    hub.failure = FAILURES[failure]
    assert ChatTemplate.load(NAME, revision="old").fingerprint == cached
    with pytest.raises(LoadError, match=rf"\A{NAME} is not a folder, and the hub did not give a model .*: .+\Z"):
        ChatTemplate.load(NAME)


def test_the_command_takes_a_revision_for_each_side(hub, capsys):
    assert main(["parity", NAME, NAME, "--revision", "old"]) == 0
    assert main(["parity", NAME, NAME, "--revision-b", "old"]) == 1
    assert "they differ in the template" in capsys.readouterr().out
    assert main(["check", NAME, "--revision", "absent"]) == 2
    assert "did not give revision absent" in capsys.readouterr().err
