"""Three replicas and a store behind `vllm-router`, as docs/deployment.md starts them, beside one large server.

The large server has the sum of the replicas' pools, which just holds all the agents' histories.
"""

import contextlib
import itertools
import shutil
import signal
from unittest import mock

import pytest

from chat_models import called, function, said
from fleets import ADDED, REPLICAS, ROUTER, STORE, Fleet
from samebits_engine._runner.model_runner import ModelRunner
from sdk_agents import ChatAgent, ResponsesAgent, Team
from servers import PATIENCE, serve
from waiting import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("vllm-router"), reason="needs vllm-router on PATH"),
]

COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
KV_TOKENS, SNAPSHOTS = 4096, 6
LONG_REPLY = 300
TAIL = 48  # What follows a prompt's fork, and the grid's rounding.
ONE_TOKEN = {"max_tokens": 1, "max_output_tokens": 1}
CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}

_salts = map(str, itertools.count())


def pools(share):
    return ["--kv-tokens", share * KV_TOKENS, "--snapshots", share * SNAPSHOTS, "--max-running", share * 4]


def team(server, count=6, **options):
    return Team(server, count, system_size=40, result_size=260, salt=next(_salts), **options)


@pytest.fixture(scope="module")
def large(hybrid):
    with serve(hybrid, "--threads", 1, *pools(3)) as server:
        yield server


@pytest.fixture(scope="module")
def started(hybrid, large, tmp_path_factory):
    """After `large`, so that the kernels are compiled once."""
    with Fleet(tmp_path_factory.mktemp("fleet"), hybrid, "--threads", 1, *pools(1)) as fleet:
        fleet.run("A fleet")
        yield fleet


@pytest.fixture
def fleet(started):
    """With every replica in service, and a router that has seen nothing."""
    started.restart(*(port for port in (STORE, *REPLICAS) if started.processes[port].poll() is not None), ROUTER)
    return started


@pytest.fixture(scope="module")
def undisturbed(large):
    """Each agent's answers from the large server. The second turn is the long one, in which things go wrong."""
    agents = team(large).play().play(max_tokens=LONG_REPLY).play(2)
    return [[turn.tokens for turn in agent.turns] for agent in agents.agents]


def disturb(fleet, action):
    """Call `action` with the port of a replica that is in the middle of a reply."""
    agents = team(fleet.router).play()
    fleet.wait_for_writes()
    writing = fleet.watch_for_output()
    return agents.play(max_tokens=LONG_REPLY, meanwhile=lambda: action(writing()))


def assert_same_answers(agents, undisturbed):
    for agent, answers in zip(agents.agents, undisturbed, strict=True):
        assert [turn.tokens for turn in agent.turns] == answers[: len(agent.turns)]
        assert [len(turn.tokens) for turn in agent.turns[:3]] == [24, LONG_REPLY, 24]
        assert all(cut == turn.tokens[: len(cut)] for turn in agent.turns for cut in turn.cut)


def assert_histories_reused(agents):
    for agent in agents.agents:
        for earlier, turn in itertools.pairwise(agent.turns):
            assert turn.reused >= earlier.prompt - TAIL, turn.report


def total(fleet, metric, **labels):
    return sum(replica.metric(metric, **labels) for replica in fleet.replicas().values())


def asking(route, text):
    prompts = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}
    return prompts.get(route, {"messages": [said("user", text)]})


def test_the_fleet_reuses_nine_tenths_of_what_one_large_server_does(fleet, large):
    def play(server):
        return team(server, 7).play(4, at_once=3)

    alone, together = play(large), play(fleet.router)
    assert_histories_reused(alone)
    assert together.answers == alone.answers
    assert together.reused >= 0.9 * alone.reused
    assert total(fleet, "pages_evicted_total") > 0

    fleet.kill(STORE)
    fleet.restart(ROUTER, flags=["--policy", "round_robin"])
    scattered = play(fleet.router)
    assert scattered.answers == alone.answers
    assert scattered.reused < 0.9 * alone.reused


@pytest.mark.parametrize("api", [ChatAgent, ResponsesAgent])
def test_the_router_finds_an_agents_replica_by_its_rendered_prompt(fleet, api):
    agents = team(fleet.router, 1, apis=[api]).play(3)
    wait_until(lambda: fleet.routed("prefix_hit") == 2)
    assert_histories_reused(agents)
    assert [turn.report["reused"]["device"] for turn in agents.turns] == [turn.reused for turn in agents.turns]


def test_agents_that_share_a_system_prompt_do_not_all_go_to_one_replica(fleet):
    body = {"messages": [said("system", "Be brief. " * 20), said("user", "Hello")], "ignore_eos": True, "n": 4}
    with contextlib.ExitStack() as connections:
        for count in range(1, 9):
            connections.enter_context(fleet.router.http.stream("POST", CHAT, json=body | {"stream": True}))
            wait_until(lambda count=count: sum(fleet.loads()) == count)
        assert fleet.routed("prefix_hit") >= 4
        assert max(fleet.loads()) <= 5


FIELDS = {
    "sampling": {"temperature": 0.7123456789, "top_p": 0.9123456789, "min_p": 0.0123456789, "top_k": 50, "seed": -3},
    "penalties": {"repetition_penalty": 1.123456789, "presence_penalty": 0.123456789, "logit_bias": {"70": 1.23456789}},
    "choices": {"n": 2, "priority": -1, "top_logprobs": 2},
    "reasoning": {"thinking_token_budget": 2, "chat_template_kwargs": {"enable_thinking": True}},
    "stop": {"stop": list("aeiou"), "include_stop_str_in_output": True, "enable_thinking": False, "max_tokens": 200},
    "schema": {"structured_outputs": {"json": {"required": ["z", "a"], "type": "object"}}, "enable_thinking": False},
    "tools": {
        "tools": [function()],
        "tool_choice": "required",
        "messages": [
            said("developer", "Be brief."),
            said("user", "Hello"),
            said("assistant", "", reasoning_content="Look.", tool_calls=[CALL]),
            said("tool", "Found.", tool_call_id="1"),
        ],
    },
}


def test_a_chat_that_the_router_rewrites_gets_the_same_answer(fleet, large):
    for name, fields in FIELDS.items():
        body = {
            "messages": [said("user", "Hi")],
            "seed": 1,
            "max_tokens": 8,
            "logprobs": True,
            "return_token_ids": True,
        }
        direct, routed = (server.post(CHAT, **body | fields) for server in (large, fleet.router))
        for part in ("prompt_token_ids", "choices", "seed", "system_fingerprint"):
            assert routed[part] == direct[part], name
    assert not any(" ignores " in fleet.log(port) for port in REPLICAS)


def test_what_the_router_cannot_carry_in_a_chat_is_as_the_page_says(fleet, large):
    def prompt(server, **fields):
        return server.post(CHAT, **asking(CHAT, "Hi") | ONE_TOKEN | fields, return_token_ids=True)["prompt_token_ids"]

    def tools(definition):
        return [{"type": "function", "function": definition}]

    plain = function()["function"]
    for rewritten in (plain | {"strict": True}, dict(reversed(plain.items()))):
        assert prompt(fleet.router, tools=tools(rewritten)) == prompt(large, tools=tools(plain))
        assert prompt(large, tools=tools(rewritten)) != prompt(large, tools=tools(plain))
    history = [said("user", "Hi"), said("assistant", "Yes."), said("tool", "Found.", tool_call_id="1")]
    calling = [history[0], history[1] | {"tool_calls": [called("1", path="a")]}, history[2]]
    assert prompt(fleet.router, messages=calling) != prompt(large, messages=calling)

    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools({"name": "read"})}}
    for refused in (
        {"tools": tools({"name": "read"})},
        {"tools": [{"type": "custom", "custom": {"name": "read"}}]},
        {"tools": [function()], "tool_choice": allowed},
        {"seed": 2**63},
        {"stream": None},
    ):
        body = asking(CHAT, "Hi") | ONE_TOKEN | refused
        assert [server.http.post(CHAT, json=body).status_code for server in (large, fleet.router)] == [200, 422]


def test_salts_refusals_and_disconnects_pass_through_the_router(fleet, large):
    for route in (COMPLETIONS, CHAT, RESPONSES, MESSAGES):
        body = asking(route, "a" * 300) | ONE_TOKEN
        first, second = next(_salts), next(_salts)
        replies = [fleet.router.post(route, **body, cache_salt=salt) for salt in (first, first, second)]
        assert [any(reply["cache_report"]["reused"].values()) for reply in replies] == [False, True, False], route

        direct, routed = (server.http.post(route, json=body | {"top_p": 7}) for server in (large, fleet.router))
        assert (routed.status_code, routed.json()) == (400, direct.json())

        cancelled = total(fleet, "requests_total", outcome="cancelled")
        endless = asking(route, "a") | {"max_tokens": 4000, "ignore_eos": True, "stream": True}
        with fleet.router.http.stream("POST", route, json=endless):
            wait_until(lambda: total(fleet, "running"))
        wait_until(lambda before=cancelled: total(fleet, "requests_total", outcome="cancelled") == before + 1)


def test_the_router_passes_on_a_clients_key_for_two_apis_and_its_own_for_the_others(fleet, hybrid):
    """Which is why the page keeps the router behind a gateway."""
    with serve(hybrid, "--api-key", "secret", *pools(1)) as keyed:

        def statuses(*flags, **headers):
            fleet.restart(ROUTER, flags=["--worker-urls", keyed.url, *flags])
            return [
                fleet.router.http.post(route, json=asking(route, "a") | ONE_TOKEN, headers=headers).status_code
                for route in (COMPLETIONS, CHAT, RESPONSES, MESSAGES)
            ]

        assert statuses(authorization="Bearer secret") == [200, 200, 401, 401]
        assert statuses("--api-key", "secret") == [401, 401, 200, 200]


def test_a_killed_replica_loses_no_request_and_no_prefix(fleet, undisturbed):
    agents = disturb(fleet, fleet.kill).play()
    assert_same_answers(agents, undisturbed)
    assert_histories_reused(agents)
    retried = [turn for turn in agents.turns if turn.cut]
    assert any(turn.report["reused"]["storage"] and turn.reused >= turn.prompt - TAIL for turn in retried), retried

    (dead,) = set(REPLICAS) - fleet.replicas().keys()
    fleet.restart(dead)
    wait_until(lambda: team(fleet.router).play(max_tokens=1) and fleet.servers[dead].metric("requests_total"), PATIENCE)


def test_a_store_that_restarts_empty_loses_no_request_and_fills_again(fleet, undisturbed):
    agents = disturb(fleet, lambda _: fleet.kill(STORE))
    wait_until(lambda: total(fleet, "store_failing") == len(REPLICAS))
    fleet.restart(STORE)
    wait_until(lambda: not total(fleet, "store_failing"))
    agents.play()
    assert fleet.router.http.post("/flush_cache").status_code == 200
    agents.play()
    assert_same_answers(agents, undisturbed)
    assert not any(turn.cut for turn in agents.turns)
    for *_, earlier, last in (agent.turns for agent in agents.agents):
        assert last.reused >= earlier.prompt - TAIL
        assert last.report["reused"]["storage"] > 0


def test_an_added_replica_starts_from_the_store_and_leaves_without_a_failure(fleet, undisturbed):
    """Beside only one other, so that it is sure to be the least loaded."""
    fleet.restart(ROUTER, flags=["--worker-urls", fleet.servers[REPLICAS[0]].url])
    agents = team(fleet.router).play()
    fleet.wait_for_writes()
    fleet.run("Adding a replica")
    added = fleet.servers[ADDED]

    def leave():
        wait_until(lambda: added.metric("generated_tokens_total"))
        fleet.run("Removing a replica")
        assert added.metric("reused_tokens_total", tier="storage") > 0
        fleet.processes[ADDED].send_signal(signal.SIGTERM)

    agents.play(max_tokens=LONG_REPLY, meanwhile=leave).play()
    assert fleet.processes[ADDED].wait(PATIENCE) == 0
    assert_same_answers(agents, undisturbed)
    assert_histories_reused(agents)
    assert not any(turn.cut for turn in agents.turns)


@pytest.fixture
def doomed(fleet, hybrid):
    """A replica in this process, beside one of the page's. No health check helps the router."""
    with serve(hybrid, "--threads", 1, "--store", fleet.store_url, *pools(1)) as replica:
        urls = [replica.url, fleet.servers[REPLICAS[0]].url]
        fleet.restart(ROUTER, flags=["--worker-urls", *urls, "--health-check-interval-secs", 3600])
        yield replica


def test_streams_that_a_drain_ends_with_an_error_are_answered_elsewhere(fleet, undisturbed, doomed):
    agents = team(fleet.router).play()
    fleet.wait_for_writes()
    doomed.service.engine.pause("keep")
    agents.play(max_tokens=LONG_REPLY, meanwhile=doomed.service.engine.close).play()
    assert any(turn.cut for turn in agents.turns)
    assert_same_answers(agents, undisturbed)
    assert_histories_reused(agents)


def test_a_replica_whose_steps_fail_starts_no_stream(fleet, undisturbed, doomed, monkeypatch):
    """A stream that began with 200 would count as a success, and the idle replica would get all the retries too."""
    monkeypatch.setattr(ModelRunner, "forward", mock.Mock(side_effect=MemoryError("no room")))
    wait_until(lambda: doomed.http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 503)
    refused = doomed.metric("refusals_total", status="503")
    agents = team(fleet.router).play()
    assert not any(turn.cut for turn in agents.turns)
    assert doomed.metric("refusals_total", status="503") > refused
    assert agents.answers == [answers[0] for answers in undisturbed]


def test_a_drained_replica_finishes_its_streams(fleet, undisturbed):
    drained = []

    def drain(port):
        drained.append(fleet.processes[port])
        drained[0].send_signal(signal.SIGTERM)

    agents = disturb(fleet, drain).play()
    assert drained[0].wait(PATIENCE) == 0
    assert_same_answers(agents, undisturbed)
    assert_histories_reused(agents)
    assert not any(turn.cut for turn in agents.turns)
