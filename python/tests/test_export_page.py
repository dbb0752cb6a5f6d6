"""The exported page in headless Chromium."""

import json
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

AGENT = """#!/bin/bash
while [ $# -gt 0 ]; do [ "$1" = --session-id ] && id=$2; shift; done
mkdir -p ~/.claude/projects/p
cp docs/records ~/.claude/projects/p/$id.jsonl
"""
HOSTILE = "</pre></p></title>'\"><img src=x onerror=alert(1)><script>alert(1)</script><style>*{color:red}</style>"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def report(root, env, browser):
    """Opens the page of a stand-in agent's run. It must make no request, and log no complaint."""
    page, seen = browser.new_page(), []
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(message.text))

    def run(records, script=""):
        (root / "ws/docs/records").write_text("".join(json.dumps(record) + "\n" for record in records))
        (root / "ws/claude").write_text(AGENT + script)
        (root / "ws/claude").chmod(0o755)
        for args in (["run", "-q", "./claude", "-p"], ["export", "-o", "../report.html"]):
            subprocess.run(["stockade", *args], cwd=root / "ws", env=env, check=True, timeout=120)
        page.goto((root / "report.html").as_uri())
        return page

    yield run
    page.close()
    assert seen == [(root / "report.html").as_uri()]


def response(number, *content, model="model-a"):
    message = {"id": f"r{number}", "model": model, "content": content, "stop_reason": "end_turn"}
    return {"type": "assistant", "message": {**message, "usage": {"input_tokens": 100, "output_tokens": 10}}}


def step(number, text, name, arguments, result, failed=False):
    """Four events."""
    call = {"type": "tool_use", "id": f"c{number}", "name": name, "input": arguments}
    outcome = {"type": "tool_result", "tool_use_id": f"c{number}", "content": result, "is_error": failed}
    return [response(number, {"type": "text", "text": text}, call), {"type": "user", "message": {"content": [outcome]}}]


def test_nothing_from_the_agent_takes_effect(report, root):
    (root / "ws/docs/hostile").write_text(HOSTILE + "\n")
    last = response(2, {"type": "text", "text": HOSTILE}, model=HOSTILE)
    script = """name=$(tr -d / < docs/hostile); cp docs/hostile "$name"; touch "../$name"; true"""
    page = report([*step(1, HOSTILE, HOSTILE, {HOSTILE: HOSTILE}, HOSTILE), last], script)
    page.locator(".call summary").click()
    assert page.locator("img, script, body style, [onerror]").count() == 0
    assert page.locator("pre, .what > p").all_text_contents() == [HOSTILE] * 4
    assert page.locator(".added").all_text_contents() == ["+" + HOSTILE]
    for section in (".tiles", "#refusals", "#changes"):
        expect(page.locator(section)).to_contain_text("<img src=x onerror=alert(1)><script>")


def test_the_pages_policy_stops_markup_that_got_through(report, root, browser):
    report([response(1, {"type": "text", "text": "here"})])
    html = (root / "report.html").read_text().replace("<p>here</p>", "<script>document.title = 'ran'</script>")
    page = browser.new_page()
    page.set_content(html)
    assert page.locator("script").count() == 1 and page.title().startswith("completed")


def test_ten_thousand_events_load_and_a_call_opens(report):
    steps = [step(n, f"Step {n}.", "Bash", {"command": f"make {n}"}, f"made {n}", n == 1234) for n in range(2500)]
    page = report([record for records in steps for record in records])
    assert page.locator(".call").count() == 2500
    expect(page.locator(".tiles")).to_contain_text("275,000")
    last = page.locator(".call").last
    expect(last.get_by_text("made 2499")).to_be_hidden()
    last.locator("summary").click()
    expect(last.get_by_text("made 2499")).to_be_visible()
    page.locator("#trouble").check()
    assert page.locator(".step:visible summary code").all_text_contents() == ["make 1234"]


def test_it_follows_the_colour_scheme_and_fits_a_phone(report):
    wide = "w" * 400
    page = report(
        step(1, wide, wide[:80], {"command": wide}, wide), f"echo {wide} | tee {wide[:200]} ../{wide[:200]}; true"
    )
    page.locator(".call summary").click()
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        brightness[scheme] = page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert brightness["dark"] < 50 and brightness["light"] > 200
