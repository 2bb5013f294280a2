"""Keeps the queries of the fleet's Grafana dashboard in step with /metrics."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from servers import serve
from trainer_traffic import COMPLETIONS, FLAGS
from waiting import wait_until

DASHBOARD = json.loads((Path(__file__).parents[3] / "examples/fleet/grafana-dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SELECTOR = re.compile(r"([\w:]+)\{(.*?)\}")


@pytest.fixture(scope="module")
def exported(random_model, tmp_path_factory):
    """The type and the labels of each series, as Prometheus stores it."""
    with serve(random_model, *FLAGS, "--store", tmp_path_factory.mktemp("store"), "--store-size", "1G") as server:
        server.post(COMPLETIONS, prompt="a" * 40, max_tokens=1)
        server.http.post(COMPLETIONS)
        wait_until(lambda: server.metric("store_used_bytes") and server.metric("requests_total"))
        text = server.http.get("/metrics").text
    kinds, labels = {"up": "gauge"}, defaultdict(lambda: {"job", "instance"})
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            kinds[sample.name] = family.type
            labels[sample.name].update(sample.labels)
    return kinds, labels


def test_every_query_reads_series_and_labels_that_exist(exported):
    kinds, labels = exported
    own = [target for target in TARGETS if "vllm_router_" not in target["expr"]]
    assert len(own) > 30
    for target in own:
        query = target["expr"]
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        shown = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
        assert shown <= grouped or not re.search(r"(sum|max|count)\b", query), query
        selectors = SELECTOR.findall(query)
        assert selectors, query
        assert grouped | shown <= labels[selectors[0][0]], query
        for name, matchers in selectors:
            assert set(re.findall(r"(\w+)=", matchers)) <= labels[name], query
            assert (kinds[name] != "gauge") == bool(re.search(rf"(rate|increase)\({name}\{{", query)), query


def test_every_query_follows_the_variables(exported):
    variables = {each["name"]: each["query"] for each in DASHBOARD["templating"]["list"]}
    assert re.fullmatch(r"label_values\((\w+), job\)", variables["job"])[1] in exported[0]
    assert set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(DASHBOARD["panels"]))) == set(variables)
    for target in TARGETS:
        for name, matchers in SELECTOR.findall(target["expr"]):
            wanted = 'job="$router"' if name.startswith("vllm_router_") else 'job="$job", instance=~"$instance"'
            assert matchers.startswith(wanted), target["expr"]
