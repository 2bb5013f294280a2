"""`samebits serve` as a user runs it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from samebits_engine import CheckpointUnavailableError
from samebits_server._serve import loading
from samebits_server.cli import main
from servers import SERVE, serve, serve_in_process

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
    with serve_in_process(tmp_path / "log", "--model", SMOL, *SMALL_POOLS) as server:
        [choice] = server.openai.chat.completions.create(model=SMOL, messages=question, temperature=0).choices
    assert "The capital of France is Paris" in choice.message.content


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


@pytest.mark.parametrize(("flags", "cause"), [(["--api-key", ""], "key is empty"), (["--date", "May"], "not a date")])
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


def test_only_the_default_model_falls_back(hybrid, monkeypatch, caplog):
    def hub_without_qwen(name):
        if name != SMOL:
            raise CheckpointUnavailableError(f"the hub will not give {name}")
        return hybrid

    monkeypatch.setattr(loading, "fetch_checkpoint", hub_without_qwen)
    assert loading._fetch(None) == (SMOL, hybrid)
    assert "will not give Qwen/Qwen3.5-0.8B" in caplog.text
    assert f"Serving {SMOL} instead" in caplog.text
    with pytest.raises(CheckpointUnavailableError):
        loading._fetch("Qwen/Qwen3.5-0.8B")
