import codecs
import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from agent_loop import claude_code_loop
from chat_models import ORIGINAL_TEMPLATES, merging_tokenizer, said, template_file, tool_step, write_chat_model
from samebits_chat_templates import ChatError, from_request
from samebits_chat_templates._cli import main

REQUEST = {"messages": [said("system", "Soyez bref."), said("user", "Où\u2028ça ?"), *tool_step(1)]}
LINE = json.dumps(REQUEST, ensure_ascii=False)


@pytest.fixture
def run(capsys):
    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return run_command


@pytest.fixture
def saved(tmp_path):
    def save(content):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content)).encode()
        (tmp_path / "requests.json").write_bytes(content)
        return tmp_path / "requests.json"

    return save


def test_render_prints_text_ids_and_anchors_without_torch_or_transformers(model_folder, qwen):
    command = [sys.executable, "-X", "importtime", "-m", "samebits_chat_templates", "render", model_folder, "-"]
    done = subprocess.run(command, input=LINE.encode(), capture_output=True, check=True)
    printed, prompt = json.loads(done.stdout), qwen.render(from_request(REQUEST))
    assert (printed["text"], printed["token_ids"]) == (prompt.text, prompt.token_ids)
    assert printed["anchors"] == [prompt.head_end, prompt.loop_start, prompt.fork]
    imported = set(re.findall(r"\| +(\w+)$", done.stderr.decode(), re.MULTILINE))
    assert imported & {"jinja2", "torch", "transformers"} == {"jinja2"}


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{LINE}\r\n\r\n  \r\n\ufeff{LINE}\r\n".encode(),
        f"[{LINE},\n{LINE}]".encode(),
        (json.dumps(REQUEST, indent=2) * 2).encode(),
        f"{json.dumps(REQUEST['messages'])}\r{LINE}".encode(),
        codecs.BOM_UTF16_LE + f"{LINE}\r\n{LINE}\r\n".encode("utf-16-le"),
    ],
)
def test_request_files_load_in_any_layout_and_encoding(content, run, saved, model_folder):
    _, clean = run("render", model_folder, saved([REQUEST, REQUEST]))
    assert clean.count('"token_ids"') == 2
    assert run("render", model_folder, saved(content)) == (0, clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "requests.json holds no request"),
        (f"{LINE}\n\n{{oops".encode(), "requests.json:3:2: not valid JSON"),
        (f'{LINE}\n\n{{"messages": [{{"role": "cat"}}]}}'.encode(), "requests.json:3: messages[0].role: must be"),
        (b'{"messages": "caf\xe9"}', "save it as UTF-8"),
        (b"[" * 100_000, "requests.json:1: cannot read this JSON"),
        (b'[{"role": "user", "content": "Hi."}]', "no conversation here has a second turn"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_line(content, message, run, saved, model_folder):
    status, output = run("check", model_folder, saved(content))
    assert status == 2
    assert message in output


def test_check_shows_each_break(run, saved, model_folder, qwen):
    messages = [said("user", "1"), said("assistant", "2", reasoning_content="3"), said("user", "4")]
    status, output = run("check", model_folder, saved([{"messages": messages}]))
    position = len(qwen.tokenizer.encode("<|im_start|>user\n1<|im_end|>\n<|im_start|>assistant\n"))
    before = r"'<|im_start|>user\n1<|im_end|>\n<|im_start|>assistant\n'"
    assert status == 1
    assert output.splitlines()[1:] == [
        f"  turn 1 breaks at token {position}, in the reply: 7 tokens lost",
        rf"    turn 1: {before} | '<think>\n3\n</think>\n\n2'",
        rf"    turn 2: {before} | '2<|im_end|>\n<|im_start|>user\n4<|im_end|>\n<|im_start|>assistant\n<think>\n'",
    ]


def test_check_follows_a_recorded_conversation_past_a_side_request(run, saved, model_folder):
    requests = claude_code_loop(6)
    path = saved([*requests[:2], {"messages": [said("user", "Give it a title.")]}, *requests[2:]])
    status, output = run("check", model_folder, path)
    assert (status, output.splitlines()[0]) == (0, f"{path}:1: 5 of 5 turns are a prefix of the next")
    status, output = run("check", model_folder, path, "--inline-system", "hoist")
    assert (status, re.findall(r"turn (\d) breaks .* in the (\w+)", output)) == (1, [("4", "prompt")])


@pytest.mark.parametrize(("field", "value"), [("system", "Today is Tuesday."), ("tools", [])])
def test_check_finds_a_client_that_edits_its_system_prompt_or_tools(field, value, run, saved, model_folder):
    requests = claude_code_loop(3)
    status, output = run("check", model_folder, saved([*requests[:2], requests[2] | {field: value}]))
    assert (status, re.findall(r"turn (\d) breaks .* in the (\w+)", output)) == (1, [("2", "prompt")])


def test_check_passes_a_template_that_keeps_every_prefix(run, model_folder):
    status, output = run("check", model_folder, "--template", template_file("qwen3_8"))
    assert (status, len(output.splitlines())) == (0, 5)


def test_check_makes_a_table(run, model_folder):
    names = ["qwen3_5_think", "qwen3_6", "qwen3_8", "qwen2_5", "gptoss", "phi3", "llama3", "gemma3"]
    status, output = run("check", model_folder, "--table", *map(template_file, names))
    assert status == 1
    assert output.splitlines()[2:] == [
        "| qwen2_5 | kept | kept | kept | kept | kept | JSON calls parsed |",
        "| qwen3_8 | kept | kept | kept | kept | kept | XML calls parsed |",
        "| phi3, llama3, gemma3 | kept | kept | kept | kept | kept | described; JSON calls parsed |",
        "| gptoss | reply lost | kept | kept | kept | prompt lost | calls stay text |",
        "| qwen3_5_think, qwen3_6 | reply lost | reply lost | kept | kept | prompt lost | XML calls parsed |",
    ]


def test_the_table_in_the_docs_is_what_check_makes(run, tmp_path):
    folder = write_chat_model(tmp_path, tokenizer=merging_tokenizer(corpus=[]))
    _, table = run("check", folder, "--table", *map(template_file, ORIGINAL_TEMPLATES))
    assert table.count("qwen3_8,") == 1
    assert table in (Path(__file__).parents[3] / "docs" / "templates.md").read_text(encoding="utf-8"), table


def test_parity_of_a_model_with_itself(run, model_folder):
    status, output = run("parity", model_folder, model_folder)
    assert (status, len(re.findall(r"the same \d+ tokens", output))) == (0, 5)


def test_parity_names_the_part_and_the_first_token_that_differ(run, saved, model_folder, qwen):
    path = saved([REQUEST])
    status, output = run("parity", model_folder, model_folder, path, "--template-b", template_file("qwen3_5_nothink"))
    length = len(qwen.render(from_request(REQUEST)).token_ids)
    assert status == 1
    assert re.findall("they differ in the (.*)", output) == ["template"]
    assert f"first difference at token {length - 1}, of {length} and {length + 2}" in output
    assert output.endswith("<think>' | '\\n\\n</think>\\n\\n'\n")


@pytest.fixture
def serve():
    """Starts a `/tokenize` on a free local port."""
    servers = []

    def start(template, *, key=None, with_fingerprint=True):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                status, answer = self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def answer(self, body):
                if self.path != "/tokenize" or (key and self.headers["Authorization"] != f"Bearer {key}"):
                    return 401 if key else 404, {}
                try:
                    tokens = [] if "prompt" in body else template.render(from_request(body, body["api"])).token_ids
                except ChatError as error:
                    return 400, {"error": {"message": str(error)}}
                return 200, {
                    "tokens": tokens,
                    "fingerprint": template.fingerprint.as_json() if with_fingerprint else None,
                }

            def log_message(self, *_):
                pass

        servers.append(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01]).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_parity_of_a_model_and_a_server_with_a_key(run, serve, qwen, model_folder, monkeypatch):
    url = serve(qwen, key="secret")
    monkeypatch.delenv("SAMEBITS_API_KEY", raising=False)
    assert run("parity", model_folder, url) == (
        2,
        f"samebits-template: {url}/tokenize wants another API key: set SAMEBITS_API_KEY\n",
    )
    monkeypatch.setenv("SAMEBITS_API_KEY", "secret\n")  # As read from a file.
    status, output = run("parity", model_folder, f"{url}/v1/")
    assert (status, output.count("the same")) == (0, 6)


def test_parity_of_two_servers_with_different_options(run, serve, qwen, published):
    status, output = run("parity", serve(qwen), serve(published("qwen3_5_think", inline_system="hoist")))
    assert (status, re.findall("they differ in the (.*)", output)) == (1, ["options"])
    assert re.findall("(.*): first difference", output) == ["inline system", "agent loop"]


def test_parity_with_a_server_that_has_no_fingerprint_and_refuses_tools(run, serve, from_source, model_folder):
    refusing = from_source("{% if tools %}{{ raise_exception('No tools.') }}{% endif %}{{ messages[-1].content }}")
    status, output = run("parity", model_folder, serve(refusing, with_fingerprint=False))
    assert status == 1
    assert "fingerprint: not compared" in output
    assert "tool loop: only B refuses it" in output


def test_parity_reports_a_url_that_is_not_a_tokenize_server(run, serve, qwen, model_folder):
    status, output = run("parity", model_folder, serve(qwen) + "/elsewhere")
    assert status == 2
    assert "gave no tokens: status 404" in output
