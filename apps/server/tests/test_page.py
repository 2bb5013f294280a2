"""The page, in headless Chromium, over real traffic to a tiny hybrid with random weights."""

import contextlib
import logging
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from page_traffic import FLAGS, SECRET, send_traffic
from servers import serve
from waiting import wait_until

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SITES = "--host-resolver-rules=MAP *.test 127.0.0.1"
PATIENCE_MS = 30_000


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=[*QUIET, SITES]) as running:
        yield running


@pytest.fixture
def page(browser):
    with contextlib.closing(browser.new_context()) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


@pytest.fixture
def tiered(random_model, tmp_path):
    with serve(random_model, "--store", tmp_path / "store", *FLAGS) as server:
        yield server


def test_a_foreign_page_reaches_the_server_only_if_its_origin_is_allowed(browser, random_model):
    post = """async ([url, mode]) => {
        const body = JSON.stringify({prompt: "a", max_tokens: 1, stream: true});
        const headers = mode == "cors" ? {"content-type": "application/json", "x-stainless-os": "any"} : {};
        return (await fetch(url + "/v1/completions", {method: "POST", mode, headers, body})).text();
    }"""
    with serve(random_model, "--allowed-origins", "http://friend.test:*") as server:
        port, page = server.url.rpartition(":")[2], browser.new_page()
        page.goto(f"http://foe.test:{port}/health")
        page.evaluate(post, [server.url, "no-cors"])
        assert "--allowed-origins" in page.evaluate(post, ["", "cors"]), "its name has been rebound to the server"
        assert (server.metric("refusals_total", status="403"), server.metric("prompt_tokens_total")) == (2, 0)
        assert page.evaluate("async () => (await fetch('/activity')).status") == 200, "the dashboard works by any name"
        page.goto(f"http://friend.test:{port}/health")
        assert page.evaluate(post, [server.url, "cors"]).endswith("data: [DONE]\n\n")


def terms(text):
    return {name: int(count.replace(",", "")) for name, count in re.findall(r"(\w+) (\d[\d,]*\d|\d)", text)}


def test_the_replies_the_log_and_the_dashboard_show_the_same_cache_report(tiered, page, caplog):
    caplog.set_level(logging.INFO, "samebits.requests")
    reports, urls = send_traffic(tiered), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(tiered.url)
    rows = page.locator("li")
    expect(rows).to_have_count(len(reports))
    seen = set()
    for row, (name, report) in zip(rows.all(), reversed(reports.items()), strict=True):
        account = {kind: tokens for part in ("reused", "recomputed") for kind, tokens in report[part].items() if tokens}
        seen |= account.keys()
        assert row.locator(".id").inner_text() == name
        assert terms(" ".join(row.locator(".terms [data-kind]").all_inner_texts())) == account
        (line,) = (message for message in caplog.messages if name in message)
        assert terms(" ".join(re.findall(r"\((.*?)\)", line))) == account
        assert f"prefetch {report['prefetch']}" in line
        assert f"prefetch {report['prefetch']}" in row.inner_text()
        widths = dict(row.locator(".bar i").evaluate_all("all => all.map(i => [i.dataset.kind, i.offsetWidth])"))
        scale = sum(widths.values()) / sum(account.values())
        assert widths == pytest.approx({kind: scale * tokens for kind, tokens in account.items()}, abs=4)
    assert seen >= {"device", "host", "storage", "new", "alignment", "no_snapshot", "scoring"}

    expect(page.locator("#pages span")).to_have_text(f"{tiered.metric('pages_used'):.0f} of 256")
    expect(page.locator("#host span")).to_have_text(re.compile(r"[\d.]+ [KM]iB of 32 MiB"))
    expect(page.locator("#storage span")).to_have_text(re.compile(r"[\d.]+ MiB of 64 MiB"))
    assert SECRET not in page.content() + tiered.http.get("/activity").text + caplog.text
    assert set(urls) == {f"{tiered.url}/", f"{tiered.url}/activity"}

    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert rows.first.locator(".bar").bounding_box()["width"] > 240


@pytest.mark.parametrize(("scheme", "light_text"), [("light", False), ("dark", True)])
def test_the_colours_follow_the_system(server, page, scheme, light_text):
    page.emulate_media(color_scheme=scheme)
    page.goto(server.url)
    colours = page.evaluate("['color', 'backgroundColor'].map(name => getComputedStyle(document.body)[name])")
    text, paper = (sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in colours)
    assert (text - paper if light_text else paper - text) > 180


def test_the_dashboard_asks_for_the_key_follows_traffic_and_notices_a_shutdown(random_model, page):
    with serve(random_model, "--api-key", "sésame", "--served-model-name", "<img src=x>") as server:
        assert server.http.get("/activity").status_code == 401
        page.goto(server.url)
        status = page.get_by_role("status")
        for prompt, key in [("This server needs its API key", "wrong"), ("That key is wrong", "sésame")]:
            expect(status).to_have_text(prompt)
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_text("No request has ended yet.")).to_be_visible()
        expect(page.locator("#model")).to_have_text("<img src=x>")
        expect(page.get_by_text("Not in use")).to_have_count(2)

        server.http.headers = {"x-api-key": "sésame".encode()}
        body = {"prompt": "Hello", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body):
            expect(status).to_have_text("1 running, 0 waiting")
            expect(page.locator("#generated_tokens b")).to_have_text(re.compile(r"^[1-9][\d,]* tokens/s"))
        expect(page.locator("li")).to_contain_text(re.compile(r"5 in, [\d,]+ out, cancelled"))
        expect(page.locator("#first-token small")).to_contain_text("of the last 1")
        page.reload()
        expect(page.locator("li")).to_have_count(1)
    expect(status).to_contain_text("The server does not answer")


def test_only_the_latest_requests_are_kept(server):
    names = [server.post("/v1/completions", prompt=[1], max_tokens=1)["id"] for _ in range(101)]
    wait_until(lambda: server.http.get("/activity").json()["requests"][0]["id"] == names[-1])
    assert [request["id"] for request in server.http.get("/activity").json()["requests"]] == names[:0:-1]
