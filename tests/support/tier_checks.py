"""What every test of a server with lower tiers checks."""

from servers import serve
from waiting import wait_until


def cold_server(model):
    return serve(model, "--no-prefix-cache", "--threads", 1)


def same_bits(cold, server, prompt, **fields):
    """The cache report of an answer whose tokens and log-probabilities equal the cold server's."""
    body = {"prompt": prompt, "max_tokens": 6, "logprobs": 3, "seed": 5, "ignore_eos": True} | fields
    reply = server.post("/v1/completions", **body)
    assert reply["choices"] == cold.post("/v1/completions", **body)["choices"]
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == body["max_tokens"]
    report = reply["cache_report"]
    assert sum(report["reused"].values()) + sum(report["recomputed"].values()) == len(prompt)
    return report


def account(report):
    return tuple(report["reused"][tier] for tier in ("device", "host", "storage"))


def assert_nothing_leaked(server):
    server.post("/flush_cache")
    gauges = "running", "waiting", "pages_used", "snapshots_used", "host_cache_used_bytes", "staging_used_bytes"
    wait_until(lambda: not any(map(server.metric, gauges)))
