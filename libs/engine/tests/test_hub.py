"""Downloads, through the real client, from a stand-in for the hub on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, snapshot_download

import pinned
from samebits_engine import CheckpointError, CheckpointUnavailableError, Engine, EngineOptions, fetch_checkpoint

MODEL, OLD, NEW = "someone/model", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, urlsplit(self.path).path.split("/")
        if hub.broken(self.path):
            return self.answer(b"<html>Please log in to the network</html>")
        if parts[1] == "api" and parts[5:6] == ["tree"]:
            files = hub.commits[parts[6]].items()
            listing = [{"type": "file", "path": name, "size": len(data), "oid": etag(data)} for name, data in files]
            return self.answer(json.dumps(listing).encode())
        revision = (parts[6:] or ["main"])[0] if parts[1] == "api" else parts[4]
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        if parts[1] == "api":
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            return self.answer(json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())
        if (data := hub.commits[commit].get(parts[5])) is None:
            return self.answer(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        hub.asked_for.add(parts[5])
        return self.answer(data, 200, {"X-Repo-Commit": commit, "ETag": etag(data)})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


def config(**changes):
    return json.dumps(pinned.CONFIG | changes).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    pinned.write_model(tmp_path)
    weights = (tmp_path / "model.safetensors").read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.branches, hub.asked_for, hub.broken = {"main": OLD, "next": NEW}, set(), lambda path: False
        hub.commits = {
            OLD: {"config.json": config(), "model.safetensors": weights, "pytorch_model.bin": b"unused"},
            NEW: {"config.json": config(max_position_embeddings=512), "model.safetensors": weights},
        }
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def test_a_revision_chooses_the_commit(hub):
    assert [fetch_checkpoint(MODEL, revision=each).name for each in (None, "next", OLD)] == [OLD, NEW, OLD]
    assert hub.asked_for == {"config.json", "model.safetensors"}
    with Engine(MODEL, EngineOptions(revision="next", device="cpu", threads=1, kv_tokens=1024)) as engine:
        assert engine.context_limit == 512
    with pytest.raises(CheckpointUnavailableError, match="RevisionNotFoundError"):
        fetch_checkpoint(MODEL, revision="nxet")


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(CheckpointError, match=r"is a folder, and only a model on the hub has a revision \('v2'\)"):
        fetch_checkpoint(tmp_path, revision="v2")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_after_its_config(hub, changes, message):
    hub.commits[OLD]["config.json"] = config(**changes)
    with pytest.raises(CheckpointError, match=message):
        fetch_checkpoint(MODEL)
    assert hub.asked_for == {"config.json"}


def test_a_repository_without_a_config_is_refused(hub):
    del hub.commits[OLD]["config.json"]
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        fetch_checkpoint(MODEL)
    assert not hub.asked_for


@pytest.mark.parametrize("breaks_at", ["/", f"/tree/{NEW}"], ids=["at once", "in the middle of an update"])
def test_when_the_hub_fails_the_cached_copy_is_used(hub, breaks_at):
    cached = fetch_checkpoint(MODEL)
    hub.branches["main"], hub.broken = NEW, lambda path: breaks_at in path
    assert fetch_checkpoint(MODEL) == fetch_checkpoint(MODEL) == cached
    hub.broken = lambda path: False
    assert fetch_checkpoint(MODEL).name == NEW


@pytest.mark.parametrize("config_is_cached", [False, True])
def test_without_cached_weights_the_hubs_failure_is_one_line(hub, config_is_cached):
    if config_is_cached:
        snapshot_download(MODEL, allow_patterns=["config.json"])
    hub.broken = lambda path: True
    with pytest.raises(CheckpointUnavailableError, match=r"\A[^\n]*the hub will not give it: JSONDecodeError[^\n]*\Z"):
        fetch_checkpoint(MODEL)
