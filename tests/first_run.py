"""Asks a real model, in an environment that holds only what a user gets: `hatch run server:python tests/first_run.py`.

The tests' oracles hold some dependencies back, so only this meets their newest releases.
"""

import json
import re
import subprocess
import tempfile

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def announced_url(log):
    for line in log:
        print(line, end="")
        if match := re.search(r"Serving \S+ at (http://\S+)", line):
            return match[1]
    raise SystemExit("the server ended before it served")


def ask(client, **fields):
    reply = client.post("/v1/chat/completions", json=QUESTION | fields).raise_for_status().json()
    return reply["choices"][0]["message"]["content"]


def main():
    with tempfile.TemporaryDirectory() as store:
        command = ["samebits", "serve", "--model", MODEL, "--port", "0", "--store", store]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
            try:
                with httpx.Client(base_url=announced_url(server.stdout), timeout=300, trust_env=False) as client:
                    assert "Paris" in ask(client, max_tokens=20)
                    shaped = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
                    assert json.loads(ask(client, max_tokens=200, response_format=shaped)) == {"city": "Paris"}
                    assert "samebits_" in client.get("/metrics").text
            finally:
                server.terminate()
                print(server.stdout.read(), end="")
    assert server.returncode == 0


if __name__ == "__main__":
    main()
