import io
import re
import signal
import subprocess
import sys

import pytest

from interrupts import interruptible
from samebits_server._client.api_client import ApiClient
from samebits_server.cli import main
from waiting import wait_until


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(url, typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return main(["chat", url, *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def replies(monkeypatch):
    """Replaces the server by lists of chunks, and records the messages that it is sent."""

    def stream(self, path, messages, **options):
        stream.sent.append(messages)
        yield from enumerate(stream.chunks.pop(0))

    stream.sent, stream.chunks = [], []
    monkeypatch.setattr(ApiClient, "stream", stream)
    return stream


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def test_each_turn_shows_its_reasoning_its_answer_and_what_it_reused(agent, chat):
    status, answers, notes = chat(agent.url, "What is the weather in the old town?\r\n\r\nAnd now?", "--seed", "0")
    assert (status, answers.count("Looking."), notes.count("I need data.\n")) == (0, 2, 2)
    figures = (
        r"\[prompt \d+ = reused (\d+).* computed \d+ \(.*new \d+.*; first token in .* s; output \d+ at .* tokens/s]"
    )
    assert int(re.findall(figures, notes)[1]) >= 32


def test_a_refused_turn_is_forgotten_and_the_chat_goes_on(small_context, chat):
    status, _, notes = chat(small_context.url, "x" * 300 + "\nHello\n", "--max-tokens", "2")
    assert status == 1
    assert notes.startswith("[error: prompt is too long: ")
    assert notes.endswith("cut at the limit]\n")


def test_history_holds_whole_replies_with_their_reasoning_and_the_screen_no_controls(server, replies, chat):
    report = {"reused": {"device": 16, "host": 0}, "recomputed": {"new": 4}}
    report["divergence"] = {"position": 17, "cause": "message", "field": "messages[1]"}
    summary = {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 3}, "cache_report": report}
    whole = [chunk(reasoning_content="Hm\x07"), chunk(content="é\x1b[2J\r\x9b\tb"), chunk("stop"), summary]
    replies.chunks += [whole, [chunk(content="Half")], whole, whole]
    _, answers, notes = chat(server.url, "a\\\nb\nlost\nc\n/clear\nd\n/exit\ne\n", "--system", "s")
    assert answers.startswith("é\\x1b[2J\\r\\x9b\tb\nHalf\n")
    assert notes.startswith("Hm\\x07\n[prompt 20 = reused 16 (device 16) + computed 4 (new 4); ")
    assert "diverges at token 17 (message, messages[1])" in notes
    assert "[error: the reply ended before it was finished]" in notes
    assert [[message["content"][0] for message in sent] for sent in replies.sent[2:]] == [list("saéc"), list("sd")]
    assert (replies.sent[2][1]["content"], replies.sent[2][2]["reasoning_content"]) == ("a\nb", "Hm\x07")


def test_ctrl_c_cancels_the_reply_and_not_the_chat(server, monkeypatch):
    monkeypatch.setattr("samebits_server._generation.sampling_params._read_bias", lambda _: {64: 100})  # It never ends.
    wait_until(lambda: server.metric("running") == 0)
    command = [sys.executable, "-m", "samebits_server", "chat", server.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with interruptible(), subprocess.Popen(command, **pipes, encoding="utf-8") as process:
        print("Go on for ever", file=process.stdin, flush=True)
        wait_until(lambda: server.metric("running") == 1)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: server.metric("running") == 0)
        assert process.poll() is None
        assert process.communicate("/exit\n")[1].endswith("[interrupted; this turn is forgotten]\n")
