"""The page, in headless Chromium, over real traffic to a tiny hybrid with random weights."""

import contextlib
import json
import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from checkpoints import tiny_model, write_checkpoint
from page_traffic import FLAGS, SECRET, send_traffic
from redis_servers import Redis
from samebits_engine import Handoff
from samebits_engine._api.reasons import REASONS, TIERS
from samebits_hicache import Prefetch, Write
from samebits_server._generation.constraints.matcher import CompiledGrammar
from samebits_server._observability.causes import Kind
from servers import serve
from trainer_traffic import TOKENS, body_for, half_done
from waiting import wait_until

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SITES = "--host-resolver-rules=MAP *.test 127.0.0.1"
PATIENCE_MS = 30_000
POLL_SOONER = "{const set = setTimeout; window.setTimeout = (call, ms) => set(call, ms === 1000 ? 100 : ms)}"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": "Hello", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
NO_WORDS = "This page has no words"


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
        page.add_init_script(POLL_SOONER)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
    assert errors == []


def open_row(page, *texts):
    """Open the newest row that has these texts, and return its explanation."""
    rows = page.locator("li")
    for text in texts:
        rows = rows.filter(has_text=text)
    rows.first.locator("summary").click()
    return rows.first.locator(".explanation")


def await_polls(page, count=2):
    for _ in range(count):
        page.wait_for_event("requestfinished")


def show_reports(page, server, reports, **replaced):
    """Show the server's own `/activity`, but with a request for each report. Returns the text of their explanations."""
    server.post(COMPLETIONS, prompt="a", max_tokens=1)
    wait_until(lambda: server.http.get("/activity").json()["requests"])
    activity = server.http.get("/activity").json() | {"refusals": []}
    request = activity["requests"][0]
    activity["requests"] = [
        request | {"serial": -index, "cache_report": request["cache_report"] | report}
        for index, report in enumerate(reports)
    ]
    for name, value in replaced.items():
        activity[name] = activity[name] | value if isinstance(value, dict) else value
    page.route("**/activity", lambda route: route.fulfill(body=json.dumps(activity)))
    page.goto(server.url)
    expect(page.locator("li")).to_have_count(len(reports) + len(activity["refusals"]))
    return page.locator("li .explanation").all_text_contents()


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


def test_an_idle_page_explains_itself_and_offers_a_request_that_works(random_model, page):
    with serve(random_model, "--api-key", "sesame", "--max-model-len", 2000, "--snapshots", 7) as server:
        page.goto(server.url.replace("127.0.0.1", "lan.test"))  # Not a secure context, as on most networks.
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_text("No request has ended yet.")).to_be_visible()
        facts = dict(zip(*(page.locator(f"#about {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
        assert (facts["Context limit"], facts["Role"].partition(":")[0]) == ("2,000 tokens", "Standalone")
        gauges = page.locator(".gauges > div")
        assert [len(note.split()) > 5 for note in gauges.locator("small").all_inner_texts()] == [True] * 8
        expect(gauges.locator("b").filter(has_text="Off")).to_have_count(2)
        expect(page.locator("#snapshots b")).to_have_text("0 of 7")

        page.get_by_role("button", name="Copy command").press("Enter")
        expect(page.get_by_text("Copied")).to_be_visible()
        page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
        page.keyboard.press("ControlOrMeta+V")
        command = page.locator("textarea").input_value()
        assert "sesame" not in command + page.content()
        environment = {"PATH": os.environ["PATH"], "SAMEBITS_API_KEY": "sesame"}
        command = command.replace("lan.test", "127.0.0.1")
        first, second = (json.loads(subprocess.check_output(command, shell=True, env=environment)) for _ in range(2))
        assert first["choices"] == second["choices"]
        expect(page.locator("li .result > span")).to_have_text([re.compile(r"^[89][\d.]+% reused"), "0% reused"])


def test_the_replies_the_log_and_the_dashboard_show_the_same_cache_report(random_model, tmp_path, page, caplog):
    caplog.set_level(logging.INFO, "samebits.requests")
    with serve(random_model, "--store", tmp_path / "store", *FLAGS) as server:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        expect(page.locator("#storage b")).to_have_text("0 B of 64 MiB")
        reports, rows, seen = send_traffic(server), page.locator("li"), set()
        expect(rows).to_have_count(len(reports))
        for row, (name, report) in zip(rows.all(), reversed(reports.items()), strict=True):
            account = {kind: tokens for kind, tokens in (report["reused"] | report["recomputed"]).items() if tokens}
            seen |= account.keys()
            assert row.locator(".id").text_content() == name
            for shown in (".terms [data-kind]", ".entry[data-kind]"):
                parts = row.locator(shown).evaluate_all("all => all.map(part => [part.dataset.kind, part.textContent])")
                assert {kind: int(re.search(r"\d+", text.replace(",", ""))[0]) for kind, text in parts} == account
            (line,) = (message for message in caplog.messages if name in message)
            logged = re.findall(r"(\w+) (\d+)", " ".join(re.findall(r"\((.*?)\)", line)))
            assert {kind: int(tokens) for kind, tokens in logged} == account
            assert f"prefetch {report['prefetch']}" in line
            assert report["prefetch"] in row.locator(".entry", has_text="Store search").text_content()
            widths = dict(row.locator(".bar i").evaluate_all("all => all.map(i => [i.dataset.kind, i.offsetWidth])"))
            scale = sum(widths.values()) / sum(account.values())
            assert widths == pytest.approx({kind: scale * tokens for kind, tokens in account.items()}, abs=6)
        assert seen >= {"device", "host", "storage", "new", "alignment", "no_snapshot", "scoring", "prefix_changed"}
        expect(open_row(page, "No snapshot").locator(".advice").first).to_contain_text("raise --snapshots (now 16)")
        position = next(reversed(reports.values()))["divergence"]["position"]
        expect(open_row(page, "System prompt changed")).to_contain_text(f"at token {position:,}, in messages[0]")

        expect(page.locator("#pages b")).to_have_text(f"{server.metric('pages_used'):.0f} of 256")
        expect(page.locator("#host b")).to_have_text(re.compile(r"[\d.]+ [KM]iB of 32 MiB"))
        expect(page.locator("#storage b")).to_have_text(re.compile(r"[\d.]+ MiB of 64 MiB"))
        assert SECRET not in page.content() + server.http.get("/activity").text + caplog.text
        assert set(urls) == {f"{server.url}/", f"{server.url}/activity"}

        page.set_viewport_size({"width": 320, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert rows.first.locator(".bar").bounding_box()["width"] > 220

        server.post("/flush_cache")  # Or the server would write again what it still holds.
        for block in (tmp_path / "store").glob("*.block"):
            block.unlink()
        expect(page.locator("#storage b")).to_have_text("0 B of 64 MiB")


def test_every_code_has_words_and_an_unknown_one_is_shown_as_it_is(server, page):
    manual = (Path(__file__).parents[3] / "docs" / "caching.md").read_text()
    divergences = re.findall(r"^\| `(\w+)` \|", manual.partition("| `cause` |")[2].partition("\n\n")[0], re.MULTILINE)
    assert "tools" in divergences
    unknown = ["constructor", "<b>new</b>"]
    reports = [{"reused": {code: 1}} for code in (*TIERS, *unknown)]
    reports += [{"recomputed": {code: 1}} for code in (*REASONS, *unknown)]
    reports += [{"prefetch": code} for code in (*Prefetch, "not_asked", *unknown)]
    reports += [{"handoff": code} for code in (*Handoff, *unknown)]
    reports += [{"divergence": {"position": 1, "cause": code}} for code in (*divergences, *unknown)]
    refusals = [
        {"serial": index + 1, "count": 1, "ended_at": 0, "route": CHAT, "cause": {"kind": code, "status": 400}}
        for index, code in enumerate((*Kind, *unknown))
    ]
    store = {"writes": dict.fromkeys(Write, 1), "lost_blocks": 3}
    texts = show_reports(page, server, reports, refusals=refusals, store=store, settings={"store": "redis"})
    wordless = [text for text in texts if NO_WORDS in text]
    assert len(wordless) == 6 * len(unknown), wordless
    assert all(any(code in text for code in unknown) for text in wordless)
    assert not re.search(r"undefined|null|NaN|false|`", page.locator("main").text_content())
    lost, *writes = page.locator("#losses p").all_inner_texts()
    assert (lost.startswith("Lost: 3 blocks"), len(writes)) == (True, len(Write) - 1)
    assert [line for line in writes if line.partition(":")[0] in list(Write)] == []


def test_the_advice_fits_how_the_server_is_configured(server, tmp_path, page):
    reports = [{"recomputed": {"evicted": 1, "no_snapshot": 1, "declined": 1}, "prefetch": "cold"}]
    (text,) = show_reports(page, server, reports)
    assert "raise --kv-tokens (now 65,536), add --host-cache, or add --store." in text
    assert "raise --snapshots (now 256)" in text
    assert "--fork-token" in text

    for size, advice in [(None, "raise maxmemory in Redis"), (2**30, "raise --store-size (now 1 GiB)")]:
        (text,) = show_reports(page, server, reports, settings={"store": "redis", "store_size": size})
        assert f"add --host-cache, or {advice}." in text

    dense = write_checkpoint(tmp_path / "dense", tiny_model("llama"))
    with serve(dense, "--store", tmp_path / "store", *FLAGS, "--prefetch-threshold", 99) as tiered:
        cold, unsearched = show_reports(page, tiered, [*reports, reports[0] | {"prefetch": "below_threshold"}])
    assert "raise --host-cache (now 32 MiB), or raise --store-size (now 64 MiB)." in cold
    assert "lower --prefetch-threshold (now 99)" in unsearched
    assert not re.search("add --|--snapshots|--fork-token", cold + unsearched + page.locator("main").inner_text())


def test_a_prompt_counts_once_and_refusals_and_failures_show_their_causes(random_model, page, monkeypatch):
    class BrokenConstraint:
        def allowed(self):
            raise KeyError(SECRET)

    with serve(random_model, "--max-queued", 1) as server:
        page.goto(server.url)
        server.post(COMPLETIONS, prompt="A cold prompt. " * 20, n=8, max_tokens=2, priority=-3)
        expect(page.locator("#reused b")).to_have_text("0%")
        assert server.metric("reused_tokens_total") > 0, "the later choices did start from the first one's prompt"
        expect(open_row(page, "0% reused")).to_contain_text(re.compile(r"1 prompt and 8 choices.*priority was -3"))

        server.http.post(COMPLETIONS, json={"prompt": "a", "temperature": SECRET})
        expect(page.locator("li").first).to_contain_text("Bad requesttemperature: must be a number")
        server.http.post(COMPLETIONS, json={"prompt": "a" * 40_000})
        expect(open_row(page, "Prompt too long")).to_contain_text("this is the model's own limit")

        with server.http.stream("POST", COMPLETIONS, json=ENDLESS):
            expect(page.locator("#load b")).to_have_text("1 running, 0 waiting")
            expect(page.locator("#generated_tokens b")).to_have_text(re.compile(r"^[1-9][\d,]* tokens/s"))
            assert [server.http.post(CHAT).status_code for _ in range(3)] == [429] * 3
            expect(page.locator("li .times").first).to_have_text("429, 3 times")
        expect(open_row(page, "Server busy", "--max-queued")).to_contain_text("Status 429")
        expect(open_row(page, "cancelled", "5 in")).to_contain_text("The client left")
        expect(page.locator("#first-token small")).to_contain_text("of the last 2 requests")

        monkeypatch.setattr(CompiledGrammar, "start", lambda _: BrokenConstraint())
        response = server.http.post(COMPLETIONS, json={"prompt": "a", "response_format": {"type": "json_object"}})
        assert (response.status_code, SECRET in response.text) == (500, True)
        expect(page.locator("li").first).to_contain_text("Server errorthe constraint failed: KeyError")
        assert SECRET not in page.content() + server.http.get("/activity").text


def test_a_decode_server_shows_its_handoffs_and_redis_going_down_and_coming_back(random_model, tmp_path, page):
    with (
        Redis(tmp_path / "redis", password=SECRET) as redis,
        serve(random_model, "--store", redis.url, "--role", "prefill") as prefill,
        serve(random_model, "--store", redis.url, "--role", "decode", "--prefill-url", prefill.url) as decode,
    ):
        decode.post(COMPLETIONS, prompt="long " * 220, max_tokens=1)
        page.goto(prefill.url)
        expect(page.locator("#role")).to_contain_text("Prefill server")
        expect(open_row(page, "/handoff")).to_contain_text("a prompt from a decode server")
        page.goto(decode.url)
        expect(page.locator("#role")).to_contain_text("Decode server")
        expect(open_row(page, "Handed off")).to_contain_text("A prefill server computed them")
        assert (page.locator("#status").inner_text(), decode.metric("store_failing")) == ("Live", 0)

        redis.stop()
        decode.post(COMPLETIONS, prompt="down " * 220, max_tokens=1)
        expect(open_row(page, "Store down", "Handoff skipped")).to_contain_text("Check that Redis is running")
        expect(page.locator("#status")).to_have_text("Store failing")
        expect(page.locator("#store-alert")).to_contain_text(str(redis.port))
        expect(page.locator("#storage b")).to_have_text("Failing")
        assert decode.metric("store_failing") == 1
        assert SECRET not in page.content() + decode.http.get("/activity").text

        redis.start()
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator("#store-alert")).to_be_hidden()


def test_the_page_shows_a_pause_an_update_and_adapters(live, other_model, adapters, page):
    page.goto(live.url)
    expect(page.locator("#status")).to_have_text("Live")
    expect(page.locator("#paused")).to_be_hidden()
    with half_done(live, [lambda: live.post(TOKENS, **body_for(TOKENS, 200))]):
        expect(page.locator("#status")).to_have_text("Paused")
        expect(page.get_by_text("The server is paused")).to_be_visible()
        fingerprint = live.post("/update_weights", weight_dir=str(other_model))["system_fingerprint"]
        live.post("/v1/load_lora_adapter", lora_name="<b>a</b>", lora_path=adapters[0])
        expect(page.locator("#adapters")).to_have_text("<b>a</b>")
        expect(page.locator("#fingerprint")).to_have_text(fingerprint)
        expect(page.locator("#updates")).to_have_text(f"{live.metric('weight_updates_total'):.0f} since the start")
    expect(page.locator("#paused")).to_be_hidden()
    expect(open_row(page, "began again 1 time", "200 out")).to_contain_text(fingerprint)


def test_a_store_that_fails_every_write_is_shown_with_what_it_has_lost(random_model, tmp_path, page):
    with Redis(tmp_path / "redis", "--maxmemory", "1") as redis, serve(random_model, "--store", redis.url) as server:
        page.goto(server.url)
        server.post(COMPLETIONS, prompt="full " * 20, max_tokens=1)
        expect(page.locator("#store-alert")).to_contain_text("maxmemory")
        server.http.post("/flush_cache")
        lost = wait_until(lambda: server.metric("store_lost_blocks_total"))
        expect(page.locator("#losses")).to_contain_text(f"Lost: {lost:.0f} blocks")


def test_the_key_form_keeps_polling_and_the_offline_notice_stays_in_view(random_model, page, caplog):
    with serve(random_model, "--api-key", "sésame", "--served-model-name", "<img src=x>") as server:
        page.goto(server.url)
        field, error = page.get_by_label("API key"), page.locator("#key-error")
        expect(field).to_be_focused()
        expect(page.locator("main")).to_be_hidden()
        field.fill("wrong")
        page.get_by_role("button", name="Open dashboard").click()
        expect(field).to_have_accessible_description("The server did not accept that key.")
        assert 0 < error.bounding_box()["y"] - field.bounding_box()["y"] < 50
        await_polls(page, 3)
        assert sum("refused with 401" in line for line in caplog.messages) == 2, "its polls are not refused"
        page.context.set_offline(True)
        expect(page.locator("#offline")).to_be_visible()
        page.context.set_offline(False)
        expect(page.locator("#offline")).to_be_hidden()

        field.fill("sésame")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("<img src=x>")
        expect(field).to_be_hidden()
        server.http.post(CHAT)
        page.reload()
        expect(page.locator("#turned-away")).to_contain_text("Missing or wrong API key: 1 request turned away")
        page.set_viewport_size({"width": 400, "height": 400})
        page.locator("#storage").scroll_into_view_if_needed()
    expect(page.locator("#offline")).to_contain_text("The server has not answered since")
    expect(page.locator("#offline")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") > 400
    assert "fetch" not in page.locator("body").inner_text()


def test_a_row_keeps_its_selection_focus_and_place_under_traffic(server, page):
    def send(count):
        name = [server.post(COMPLETIONS, prompt=[1], max_tokens=1)["id"] for _ in range(count)][-1]
        wait_until(lambda: server.http.get("/activity").json()["requests"][0]["id"] == name)
        return name, page.locator("li", has_text=name)

    name, row = send(1)
    page.goto(server.url)
    pause = page.get_by_role("button", name="Pause list")
    pause.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    row.locator(".id").select_text()
    top = row.bounding_box()["y"]
    for count in (3, 101):  # The server then forgets the row.
        expect(send(count)[1]).to_have_count(1)
        expect(row.locator(".explanation")).to_be_visible()
        expect(row.locator("summary")).to_be_focused()
        assert page.evaluate("getSelection().toString()") == name
        assert row.bounding_box()["y"] == pytest.approx(top, abs=2)

    page.keyboard.press("Enter")
    page.evaluate("getSelection().removeAllRanges()")
    pause.focus()
    expect(row).to_have_count(0)
    page.keyboard.press("Enter")
    _, held = send(1)
    await_polls(page)
    assert held.count() == 0
    page.get_by_role("button", name="Resume list").press("Enter")
    expect(held).to_have_count(1)


@pytest.mark.parametrize(("scheme", "light_text"), [("light", False), ("dark", True)])
def test_the_colours_follow_the_system(server, page, scheme, light_text):
    page.emulate_media(color_scheme=scheme)
    page.goto(server.url)
    colours = page.evaluate("['color', 'backgroundColor'].map(name => getComputedStyle(document.body)[name])")
    text, paper = (sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in colours)
    assert (text - paper if light_text else paper - text) > 180
