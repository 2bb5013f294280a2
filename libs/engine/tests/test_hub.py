"""Downloads, through the real client, from a stand-in for the hub on the loopback address."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, snapshot_download

import pinned
from checkpoints import llama_model, write_checkpoint
from gguf_files import convert
from samebits_engine import CheckpointError, CheckpointUnavailableError, Engine, EngineOptions, fetch_checkpoint
from vision_checkpoints import write_vision_checkpoint
from vision_files import convert_language_model, convert_mmproj, load_weights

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
        if (data := hub.commits[commit].get(name := "/".join(parts[5:]))) is None:
            return self.answer(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        hub.asked_for.add(name)
        if self.headers["Range"] and not self.path.endswith("?storage"):  # The hub sends a client on for large files.
            return self.answer(b"", 302, {"Location": f"{self.path}?storage"})
        headers, status = {"X-Repo-Commit": commit, "ETag": etag(data)}, 200
        if (wanted := self.headers["Range"]) and hub.has_ranges:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            headers["Content-Range"], data, status = f"bytes {first}-{last}/{len(data)}", data[first : last + 1], 206
        hub.bytes_sent += len(data) if self.command == "GET" else 0
        return self.answer(data, status, headers)

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # A client may hang up once it has what it needs.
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
        hub.has_ranges, hub.bytes_sent = True, 0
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
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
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


SPLIT = [f"UD-Q4_K_XL/model-UD-Q4_K_XL-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture(scope="module")
def gguf_repository(tmp_path_factory):
    """The tags say nothing true of these files. Their headers need several requests."""
    folder = write_checkpoint(tmp_path_factory.mktemp("gguf"), llama_model(vocab_size=4000))

    def files(name, **options):
        def edit(metadata, tensors):
            metadata["general.name"] = name
            tensors["rope_freqs.weight"] = 2 + 0 * tensors["output_norm.weight"][:8]

        (path := folder / name).parent.mkdir(exist_ok=True)
        convert(folder, path, "F32", edit=edit, **options)
        return {str(each.relative_to(folder)): each.read_bytes() for each in path.parent.glob(f"{path.stem}*")}

    found = files("UD-Q4_K_XL/model-UD-Q4_K_XL.gguf", split_max_tensors=15)
    for name in ("model-BF16.gguf", "model-F16.gguf", "model.q8_0.gguf", "model-Q4_K_M.gguf"):
        found |= files(name)
    others = "mmproj-F16.gguf", "imatrix-Q4_K_M.gguf", "dflash-model-Q4_K_M.gguf", "README.md"
    return found | dict.fromkeys(others, b"no model") | {"config.json": config()}


@pytest.fixture
def gguf_hub(hub, gguf_repository):
    hub.commits = {OLD: dict(gguf_repository), NEW: dict(gguf_repository)}
    return hub


@pytest.mark.parametrize(
    ("tag", "without", "files"),
    [
        (":q4_k_m", [], ["model-Q4_K_M.gguf"]),
        (":Q8_0", [], ["model.q8_0.gguf"]),
        (":F16", [], ["model-F16.gguf"]),
        (":model-BF16.gguf", [], ["model-BF16.gguf"]),
        (":UD-Q4_K_XL", [], SPLIT),
        (":Q4_K_XL", [], SPLIT),
        ("", [], ["model-Q4_K_M.gguf"]),
        (":latest", ["model-Q4_K_M.gguf"], ["model.q8_0.gguf"]),
        ("", ["model-Q4_K_M.gguf", "model.q8_0.gguf", "config.json"], SPLIT),
    ],
)
def test_a_tag_downloads_only_its_model(gguf_hub, tag, without, files):
    for name in without:
        del gguf_hub.commits[OLD][name]
    path = fetch_checkpoint(MODEL + tag)
    assert str(path).endswith(f"{OLD}/{files[0]}")
    assert path.read_bytes() == gguf_hub.commits[OLD][files[0]]
    assert gguf_hub.asked_for == set(files)
    gguf_hub.bytes_sent = 0
    assert fetch_checkpoint(MODEL + tag) == path
    assert gguf_hub.bytes_sent == 0


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_split_set_of_a_revision_loads_from_the_cache(gguf_hub, has_ranges):
    gguf_hub.has_ranges, gguf_hub.commits[OLD] = has_ranges, {}
    options = EngineOptions(revision="next", device="cpu", threads=1, kv_tokens=1024)
    with Engine(f"{MODEL}:UD-Q4_K_XL", options) as engine:
        digests = sorted(hashlib.sha256(gguf_hub.commits[NEW][name]).hexdigest() for name in SPLIT)
        assert engine.numerics["weights"] == " ".join(digests)
    gguf_hub.broken = lambda path: True
    assert str(fetch_checkpoint(f"{MODEL}:UD-Q4_K_XL", revision="next")).endswith(f"{NEW}/{SPLIT[0]}")


def test_only_the_best_mmproj_that_fits_is_downloaded_and_only_if_it_is_wanted(hub, tmp_path, caplog):
    folder, files = write_vision_checkpoint(tmp_path / "vision"), hub.commits[OLD]
    files["small/tiny-Q8_0.gguf"] = convert_language_model(folder, tmp_path / "tiny.gguf").read_bytes()
    for kind, size in (("BF16", 2048), ("F16", 96), ("F32", 96)):
        misfit = {"clip.vision.projection_dim": size}
        path = convert_mmproj(folder, tmp_path / "mmproj", kind, lambda keys, _, misfit=misfit: keys.update(misfit))
        files[f"mmproj-{kind}.gguf"] = path.read_bytes()
    model = fetch_checkpoint(f"{MODEL}:Q8_0")
    assert hub.asked_for == {"small/tiny-Q8_0.gguf"}
    hub.broken = lambda path: "mmproj-F16" in path
    assert fetch_checkpoint(f"{MODEL}:Q8_0", mmproj=True) == model
    assert "mmproj-F16.gguf from someone/model cannot be used" in caplog.text
    assert load_weights(model).tower is None
    for hub.broken in (lambda path: False, lambda path: True):
        assert fetch_checkpoint(f"{MODEL}:Q8_0", mmproj=True) == model
        assert [*model.parent.parent.glob("mmproj*")] == [load_weights(model).tower.config.mmproj]
    assert load_weights(model).tower.config.mmproj.name == "mmproj-F16.gguf"


def test_an_unknown_tag_lists_the_known(gguf_hub):
    with pytest.raises(CheckpointError, match=r"the tag 'Q4_K'; it has UD-Q4_K_XL, BF16, F16, Q4_K_M, q8_0$"):
        fetch_checkpoint(f"{MODEL}:Q4_K")
    assert not gguf_hub.asked_for


def test_without_a_tag_safetensors_come_first(hub, gguf_repository):
    with pytest.raises(CheckpointError, match="someone/model holds no model in GGUF format"):
        fetch_checkpoint(f"{MODEL}:Q4_K_M")
    hub.commits[OLD] |= gguf_repository
    assert fetch_checkpoint(MODEL).name == OLD
    assert hub.asked_for == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        (0, lambda data: data.replace(b"llama", b"gemma"), "the architecture 'gemma' is not supported"),
        (1, lambda data: data[:-40], "00002-of-00002.gguf is cut short"),
        (1, lambda data: data.replace(b"output_norm", b"output_nrom"), "the tensor output_norm.weight is missing"),
        (1, None, "lacks UD-Q4_K_XL/model-UD-Q4_K_XL-00002-of-00002.gguf"),
    ],
)
def test_a_gguf_model_that_cannot_be_served_is_refused_after_its_headers(gguf_hub, part, damage, message):
    files = gguf_hub.commits[OLD]
    data = files.pop(SPLIT[part])
    if damage:
        files[SPLIT[part]] = damage(data)
    with pytest.raises(CheckpointError, match=message):
        fetch_checkpoint(f"{MODEL}:UD-Q4_K_XL")
    assert gguf_hub.bytes_sent < len(files[SPLIT[0]]) / 5


@pytest.mark.parametrize("breaks_at", ["/", f"{NEW}/{SPLIT[1]}"], ids=["at once", "in the middle of an update"])
def test_when_the_hub_fails_the_cached_gguf_model_is_used(gguf_hub, breaks_at):
    cached = fetch_checkpoint(f"{MODEL}:UD-Q4_K_XL")
    gguf_hub.branches["main"], gguf_hub.broken = NEW, lambda path: breaks_at in path
    assert fetch_checkpoint(f"{MODEL}:ud-q4_k_xl") == cached
    gguf_hub.broken = lambda path: True
    assert fetch_checkpoint(MODEL) == cached
    for tag, revision in (("Q8_0", None), ("UD-Q4_K_XL", "next")):
        with pytest.raises(CheckpointUnavailableError, match="the hub will not give it"):
            fetch_checkpoint(f"{MODEL}:{tag}", revision=revision)


def test_a_cached_gguf_model_outlives_the_download_of_another_from_a_newer_commit(gguf_hub):
    cached = fetch_checkpoint(f"{MODEL}:Q8_0")
    gguf_hub.branches["main"] = NEW
    assert fetch_checkpoint(f"{MODEL}:F16").parent.name == NEW
    gguf_hub.broken = lambda path: True
    assert fetch_checkpoint(f"{MODEL}:Q8_0") == cached
