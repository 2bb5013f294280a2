"""`samebits serve` as a user runs it."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from gguf_files import published_gguf, tiny_gguf
from samebits_chat_templates import ChatTemplate, from_request
from samebits_engine import CheckpointUnavailableError, fetch_checkpoint
from samebits_server._errors import CommandError
from samebits_server._http.server import HttpServer
from samebits_server._serve import launcher, loading
from samebits_server.cli import main
from servers import SERVE, serve, serve_in_process

ROOT = Path(__file__).parents[1]
QWEN = "Qwen/Qwen3.5-0.8B"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_POOLS = ["--kv-tokens", 4096, "--max-running", 4]


def failure(*flags):
    result = subprocess.run([*SERVE, "--port", "0", *map(str, flags)], capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    last = result.stderr.splitlines()[-1]
    assert last.startswith("samebits: error: ")
    return last


def imports_torch(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "samebits_server", *map(str, arguments)]
    imported = [
        line.rpartition("|")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    ]
    assert "samebits_server.cli" in imported
    return "torch" in imported


def test_a_real_model_knows_the_capital_of_france(tmp_path):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serve_in_process(tmp_path / "log", SMOL, *SMALL_POOLS) as server:
        [choice] = server.openai.chat.completions.create(model=SMOL, messages=question, temperature=0).choices
    assert "The capital of France is Paris" in choice.message.content


def test_a_real_model_in_a_4_bit_gguf_file_knows_it_too(tmp_path):
    model = published_gguf(SMOL, tmp_path / "Smol LM2: Q4_0.GGUF", "Q4_0", pre="smollm")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(model, *SMALL_POOLS) as server:
        [choice] = server.openai.chat.completions.create(model=SMOL, messages=question, temperature=0).choices
    assert "The capital of France is Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert model.stat().st_size < 135e6 * 5 / 8


def test_a_gguf_file_is_served_with_its_own_tokenizer_and_no_http_client_is_imported(tmp_path):
    log, model = tmp_path / "log", tiny_gguf(tmp_path, "llama", "BF16")
    chat = {"messages": [{"role": "user", "content": "Héllo <|im_end|>"}]}
    schema = {"type": "json_schema", "json_schema": {"name": "mood", "schema": {"enum": ["gai 🙂", "ému"]}}}
    with serve_in_process(log, model, *SMALL_POOLS, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        tokens = server.post("/tokenize", **chat)["tokens"]
        reply = server.post("/v1/chat/completions", **chat, response_format=schema, reasoning_effort="none")
    assert tokens == ChatTemplate.load(tmp_path / "original").render(from_request(chat)).token_ids
    assert json.loads(reply["choices"][0]["message"]["content"]) in ("gai 🙂", "ému")
    imported = {line.rpartition("|")[2].strip() for line in log.read_text().splitlines()}
    assert imported & {"torch", "httpx", "huggingface_hub.errors", "valkey"} == {"torch"}


def test_the_key_comes_from_the_environment_and_sigterm_drains(hybrid, tmp_path):
    log, flags = tmp_path / "log", ["--model", hybrid, "--snapshots", 0, *SMALL_POOLS]
    body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with serve_in_process(log, *flags, env=os.environ | {"SAMEBITS_API_KEY": "sesame"}) as server:
        assert server.http.post("/v1/completions", json=body).status_code == 401
        with server.http.stream("POST", "/v1/completions", json=body, headers={"x-api-key": "sesame"}) as response:
            server.process.send_signal(signal.SIGTERM)
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(60) == 0
    text = log.read_text()
    assert "output 1000, length" in text
    assert "sesame" not in text
    assert any("WARNING" in line and "snapshot" in line for line in text.splitlines())


@pytest.mark.parametrize("project", ["pyproject.toml", "apps/server/pyproject.toml"])
def test_the_version_is_that_of_both_distributions_that_install_the_command(project, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"samebits {tomllib.loads((ROOT / project).read_text())['project']['version']}\n"


def test_help_does_not_import_torch():
    assert not imports_torch("serve", "--help")


def test_a_port_in_use_is_found_before_anything_is_loaded(hybrid):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--model", hybrid, "--port", taken.getsockname()[1]]
        assert "Address already in use" in failure(*flags)
        assert not imports_torch("serve", *flags)


@pytest.mark.parametrize(
    ("edit", "causes"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, ["mamba"]),
        ({"intermediate_size": 192}, ["192", "176", "mlp"]),
    ],
)
def test_a_config_that_cannot_be_served_names_the_cause(hybrid, tmp_path, edit, causes):
    config = shutil.copytree(hybrid, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    message = failure("--model", config.parent)
    assert [cause for cause in causes if cause not in message] == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--chunk-tokens", 8], "16"),
        (["--threads", 0], "threads"),
        (["--port", 70_000], "port 70000"),
        (["--template", "/no/such.jinja"], "/no/such.jinja"),
        (["--model", "/no/such/folder"], "/no/such/folder"),
    ],
)
def test_a_bad_flag_names_the_cause(hybrid, flags, cause):
    assert cause in failure("--model", hybrid, *flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "key is empty"),
        (["--date", "May"], "not a date"),
        (["--served-model-name", "a", ""], "--served-model-name: the name is empty"),
        ([""], "MODEL: the name is empty"),
        (["--model", ""], "--model: the name is empty"),
        (["--revision", ""], "--revision: the name is empty"),
    ],
)
def test_a_bad_value_is_refused_with_the_usage(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *flags])
    assert cause in capsys.readouterr().err


def test_the_template_and_its_date_can_be_replaced(hybrid, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text('{{ strftime_now("%Y") }}{% for message in messages %} {{ message.content }}{% endfor %}')
    with serve(hybrid, "--template", template, "--date", "2031-04-09") as server:
        rendered = server.post("/tokenize", messages=[{"role": "user", "content": "Hi"}])
        assert rendered["tokens"] == server.post("/tokenize", prompt="2031 Hi")["tokens"]


@pytest.mark.parametrize(
    ("words", "model"),
    [
        ("", None),
        ("org/a", "org/a"),
        ("--model org/a", "org/a"),
        ("--port 0 org/a --threads 1", "org/a"),
        ("org/a --model org/a", "org/a"),
        ("org/a --served-model-name x y", "org/a"),
        ("--served-model-name x y --model org/a", "org/a"),
        ("--served-model-name x y --port 0 org/a", "org/a"),
        ("--served-model-name x", None),
    ],
)
def test_the_model_is_positional_or_a_flag(monkeypatch, words, model):
    served = []
    monkeypatch.setattr(launcher, "serve", lambda arguments: served.append(arguments.model))
    assert (main(["serve", *words.split()]), served) == (0, [model])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("org/a --model org/b", "two models were given, org/a and --model org/b"),
        ("--served-model-name x org/a", "--served-model-name takes all the words after it (x org/a)"),
    ],
)
def test_an_ambiguous_model_is_refused(monkeypatch, capsys, words, cause):
    monkeypatch.setattr(launcher, "serve", lambda arguments: pytest.fail("a server was started"))
    assert main(["serve", *words.split()]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--max-model-len", 10**9], "above the model's context"), (["--revision", "v1"], "is a folder")],
)
def test_a_flag_that_does_not_suit_the_model_is_refused(hybrid, flags, cause):
    with pytest.raises(CommandError, match=cause), serve(hybrid, *flags):
        pass


@pytest.mark.parametrize(("file", "cause"), [("tokenizer.json", "tokenizer"), ("chat_template.jinja", "template")])
def test_a_bad_tokenizer_or_template_is_refused_before_the_weights_load(hybrid, tmp_path, monkeypatch, file, cause):
    monkeypatch.setattr(loading, "Engine", lambda *arguments: pytest.fail("the weights were loaded"))
    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / file).write_text("{% if")
    with pytest.raises(CommandError) as caught, serve(folder):
        pass
    assert cause in str(caught.value).replace(str(folder), "")


@pytest.fixture
def hub(hybrid, monkeypatch):
    """A hub without the default model. It gives `hybrid` for any other, and records each (name, revision)."""
    fetched = []

    def fetch(name, *, revision=None, mmproj=False):
        fetched.append((name, revision))
        if name == QWEN:
            raise CheckpointUnavailableError(f"the hub will not give {name}")
        return hybrid

    monkeypatch.setattr(loading, "fetch_checkpoint", fetch)
    return fetched


def test_only_the_default_model_falls_back(hybrid, hub, caplog):
    assert loading._fetch(None, None) == (SMOL, hybrid)
    assert f"will not give {QWEN}" in caplog.text
    assert f"Serving {SMOL} instead" in caplog.text
    with pytest.raises(CheckpointUnavailableError):
        loading._fetch(QWEN, None)


def test_a_revision_of_the_default_model_has_no_fallback(hub):
    with pytest.raises(CheckpointUnavailableError):
        loading._fetch(None, "v1")
    assert hub == [(QWEN, "v1")]


def test_the_revision_is_fetched_and_served_under_the_models_name(hub):
    with serve("org/a", "--revision", "v1", *SMALL_POOLS) as server:
        assert server.post("/v1/completions", prompt="a", max_tokens=1)["model"] == "org/a"
    assert hub == [("org/a", "v1")]


@pytest.mark.parametrize(
    ("flags", "wanted"), [([], True), (["--language-model-only"], False), (["--mmproj", "tower.gguf"], False)]
)
def test_an_mmproj_is_downloaded_only_if_it_will_be_used(monkeypatch, flags, wanted):
    def fetch(name, *, revision, mmproj):
        raise CheckpointUnavailableError(f"mmproj is {mmproj}")

    monkeypatch.setattr(loading, "fetch_checkpoint", fetch)
    with pytest.raises(CommandError, match=f"mmproj is {wanted}"), serve("org/a:Q4_K_M", *flags):
        pass


def test_a_follower_under_torchrun_loads_the_same_model_and_revision(monkeypatch):
    followed = []
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(launcher, "follow", loading.follow_service)  # Leaves this process's signals and log alone.
    monkeypatch.setattr(loading, "follow_leader", lambda model, **options: followed.append((model, options)))
    assert main(["serve", "org/a", "--revision", "v1", "--tensor-parallel", "2", "--served-model-name", "x"]) == 0
    assert followed == [("org/a", {"revision": "v1", "rank_timeout": None})]


def test_a_follower_joins_before_it_downloads_the_default_model(hybrid, hub, monkeypatch):
    followed = []
    monkeypatch.setattr(loading, "follow_leader", lambda model, **options: followed.append(model))
    loading.follow_service(argparse.Namespace(model=None, revision=None, rank_timeout=None))
    assert hub == []
    assert fetch_checkpoint(*followed) == hybrid
    assert hub == [(QWEN, None), (SMOL, None)]


@pytest.mark.parametrize("events", ["leaves", "leaves, SIGINT", "SIGTERM, leaves"])
def test_a_rank_that_leaves_fails_every_rank_unless_the_server_is_told_to_stop_too(events):
    engine, server = mock.MagicMock(), HttpServer(None, 1, None)
    engine.stats().tiers.lost_blocks = 0
    shutdown = launcher._Shutdown(engine, lambda: server.signalled)
    shutdown.stop_on_failure(server)
    for event in events.split(", "):
        if event == "leaves":
            engine.on_rank_leaving.call_args.args[0]("rank 1 was told to stop")
        else:
            server.handle_exit(signal.Signals[event], None)
    assert (server.should_exit, server.force_exit) == (True, False)
    fails = events == "leaves"
    with pytest.raises(CommandError, match="rank 1 was told") if fails else contextlib.nullcontext():
        shutdown.finish()
    assert engine.__exit__.call_args.args[0] is (CommandError if fails else None)


def test_a_follower_that_fails_does_not_wait_for_its_download():
    script = """if True:
        import concurrent.futures, sys, threading, types
        from samebits_server import _errors, _serve, cli

        def fail(arguments):
            concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait)  # As the hub's library does.
            raise _errors.CommandError("rank 0 has died")

        sys.modules[f"{_serve.__name__}.loading"] = types.SimpleNamespace(follow_service=fail)
        sys.exit(cli.main(["serve", "org/a", "--tensor-parallel", "2"]))
    """
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "test", "RANK": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stderr) == (1, "samebits: error: rank 0 has died\n")
