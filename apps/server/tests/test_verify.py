"""`samebits verify`, against this server with random weights, and against a toy that has one fault at a time."""

import json
import math
import re

import pytest

from gguf_files import tiny_gguf
from samebits_server.cli import main
from servers import serve
from toy_server import FAULTY_POSITION, toy_server

NEED_A_HIT = ["warm-prompt", "warm-output", "next-turn", "sibling", "inline-system"]
ALL = ["repeat", "seed", "concurrent", "arrivals", "warm-prompt", "warm-output", "scored", *NEED_A_HIT[2:]]
PACES = {"concurrent": 0.003, "arrivals": 0.0005}  # Slow enough for the toy's replies to overlap.
UNTIMED = [name for name in ALL if name not in PACES]


@pytest.fixture
def audit(capsys):
    def run(url, *flags):
        status = main(["verify", url, "--json", *flags])
        return status, json.loads(capsys.readouterr().out)["checks"]

    return run


@pytest.fixture
def audit_toy(audit):
    def run(check, *quirks):
        with toy_server(*quirks, pace=0 if "serial" in quirks else PACES.get(check, 0)) as toy:
            status, checks = audit(toy.url, "--only", check)
        return status, checks[check]

    return run


def with_verdict(verdict, checks):
    return [name for name, finding in checks.items() if finding["verdict"] == verdict]


def test_this_server_passes_every_check(server, audit):
    status, checks = audit(f"{server.url}/v1/")
    assert (status, with_verdict("passed", checks)) == (0, ALL), checks
    assert checks["concurrent"]["detail"] == "256 tokens and their log-probabilities are equal"


@pytest.mark.parametrize(("quirk", "cause"), [("is trained", "fingerprint changed"), ("is interrupted", "interrupted")])
def test_a_trainer_that_uses_the_server_fails_no_check(audit, quirk, cause):
    with toy_server("drifts", quirk) as toy:
        status, checks = audit(toy.url, "--only", "repeat", "sibling")
    assert (status, checks["repeat"]["verdict"]) == (0, "not observed")
    assert cause in checks["repeat"]["detail"]


def test_a_hybrid_in_a_4_bit_gguf_file_passes_every_check(tmp_path, audit):
    with serve(tiny_gguf(tmp_path, "qwen3_5_text")) as server:
        status, checks = audit(server.url)
    assert (status, with_verdict("passed", checks)) == (0, ALL), checks


def test_without_a_cache_the_checks_that_need_a_hit_are_not_observed(random_model, audit):
    with serve(random_model, "--no-prefix-cache", "--api-key", "sesame") as server:
        status, checks = audit(server.url, "--api-key", "sesame", "--only", *UNTIMED)
    assert (status, with_verdict("not observed", checks)) == (0, NEED_A_HIT)
    assert with_verdict("passed", checks) == ["repeat", "seed", "scored"]


def test_hoisted_system_messages_fail_the_inline_system_check(random_model, audit):
    with serve(random_model, "--inline-system", "hoist") as server:
        status, checks = audit(server.url, "--only", "next-turn", "inline-system")
    assert (status, with_verdict("failed", checks)) == (1, ["inline-system"])


@pytest.mark.parametrize("check", ALL)
def test_a_faultless_toy_passes(audit_toy, check):
    status, finding = audit_toy(check)
    assert (status, finding["verdict"]) == (0, "passed"), finding


@pytest.mark.parametrize(
    ("check", "quirks", "position"),
    [
        ("repeat", ["drifts"], FAULTY_POSITION),
        ("concurrent", ["bad in a batch"], FAULTY_POSITION),
        ("arrivals", ["bad beside a decoder"], FAULTY_POSITION),
        ("warm-prompt", ["bad hit"], FAULTY_POSITION),
        ("warm-prompt", ["bad hit", "no cached count"], FAULTY_POSITION),
        ("warm-output", ["bad hit on output"], FAULTY_POSITION),
        ("warm-output", ["bad hit on output", "chat shape"], FAULTY_POSITION),
        ("scored", ["bad scores"], 0),
    ],
)
def test_one_wrong_bit_is_reported_with_its_position(audit_toy, check, quirks, position):
    status, finding = audit_toy(check, *quirks)
    assert (status, finding["verdict"]) == (1, "failed")
    assert finding["detail"].endswith("0 of them in their tokens")
    difference = finding["differences"][0]
    assert difference["position"] == position
    logprobs = sorted(difference[side]["logprob"] for side in ("reference", "observed"))
    assert math.nextafter(logprobs[0], 0) == logprobs[1]


def test_an_ignored_seed_is_found(audit_toy):
    status, finding = audit_toy("seed", "ignores seed")
    assert (status, finding["detail"]) == (1, "1 of 1 replies differ, 1 of them in their tokens")


@pytest.mark.parametrize(
    ("quirk", "failed"),
    [("only repeats", NEED_A_HIT[2:]), ("one snapshot", ["sibling"]), ("hoists", ["inline-system"])],
)
def test_history_that_is_computed_again_is_found(audit, quirk, failed):
    with toy_server(quirk) as toy:
        status, checks = audit(toy.url, "--only", *NEED_A_HIT[2:])
    assert (status, with_verdict("failed", checks)) == (1, failed)
    length = 816 if quirk == "hoists" else 808
    assert checks[failed[0]]["reuse"] == {"prompt_tokens": length, "computed": length, "computed_again": 700}


@pytest.mark.parametrize(
    ("check", "quirk", "cause"),
    [
        ("repeat", "no logprobs", "streams no log-probabilities"),
        ("arrivals", "no logprobs", "streams no log-probabilities"),
        ("seed", "always greedy", "another seed gave the same reply"),
        ("concurrent", "serial", "no two requests were seen to run at once"),
        ("arrivals", "serial", "did not run beside the first request"),
        ("warm-prompt", "no cache", "nothing was reused"),
        ("warm-prompt", "no cached count", "does not report cached tokens"),
        ("warm-output", "forgets output", "no generated token was reused"),
        ("warm-output", "always warm", "could not be made to run cold"),
        ("warm-output", "no ids", "did not give the id of every token"),
        ("scored", "no echo", "does not score a prompt"),
        ("next-turn", "no cache", "nothing was reused, even for a repeat"),
        ("sibling", "no usage", "does not report cached tokens"),
        ("inline-system", "drops system", "left out of the prompt"),
        ("inline-system", "refuses system", r"answered 500: 'system comes first\x1b[2J'"),
    ],
)
def test_a_check_whose_precondition_fails_is_not_observed(audit_toy, check, quirk, cause):
    status, finding = audit_toy(check, quirk)
    assert finding["verdict"] == "not observed"
    assert cause in finding["detail"]
    assert status == 1, "an audit that observed nothing must not succeed"


def test_a_seed_repeats_the_prompts_and_hits_left_by_an_earlier_audit_do_not_pass(audit):
    with toy_server("always warm") as toy:
        first, second = (audit(toy.url, "--only", "next-turn", "--seed", "7")[1]["next-turn"] for _ in range(2))
    assert toy.bodies[0]["messages"] == toy.bodies[2]["messages"]
    assert (first["verdict"], second["detail"]) == ("passed", "the history was cached before the check began")


def test_the_table_shows_the_first_difference_and_progress_goes_to_stderr(capsys):
    with toy_server("bad hit", "no echo") as toy:
        assert main(["verify", toy.url, "--seed", "1", "--only", "scored", "repeat", "warm-prompt"]) == 1
    printed = capsys.readouterr()
    assert re.sub(r"'.' \(-1\.\d+\)", "TOKEN", printed.out).splitlines() == [
        "Check          Verdict       Detail",
        "repeat         passed        32 tokens and their log-probabilities are equal",
        "warm-prompt    FAILED        2 of 2 replies differ, 0 of them in their tokens",
        "                             request 0, token 3: TOKEN became TOKEN",
        "scored         not observed  the server does not score a prompt that it echoes",
        "",
        "'toy' with --seed 1: 1 passed, 1 failed, 1 not observed",
    ]
    assert printed.err.splitlines()[1] == "[2/3] Cold against a cached prompt"


def test_findings_are_printed_even_if_the_server_dies(capsys):
    with toy_server("dies in a chat") as toy:
        assert main(["verify", toy.url, "--only", "repeat", "sibling"]) == 1
    printed = capsys.readouterr()
    assert "repeat         passed" in printed.out
    assert "samebits: error: /v1/chat/completions could not be reached" in printed.err
