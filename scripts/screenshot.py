"""Regenerates the manual's pictures from a run of the real Claude Code against the scripted model.

docs/terminal.png is what stockade printed, and docs/report.png is the run's exported page.
After `scripts/test`, run `target/python/bin/python scripts/screenshot.py [PAGE.html]`.
"""

import html
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, sync_playwright

PROJECT = Path(__file__).resolve().parents[1]
STOCKADE = str(PROJECT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/stockade")
PROMPT = "test_cart.py fails. Fix it, and make sure that it cannot break again."
FILES = {
    "cart.py": "def total(prices, discount=0):\n    gross = sum(prices)\n    return gross - discount * 100\n",
    "test_cart.py": "from cart import total\n\nassert total([40, 10], discount=0.1) == 45\nprint('ok')\n",
}
TERMINAL_STYLE = """
pre { width: 124ch; margin: 0; padding: 16px 20px; border-radius: 8px; white-space: pre-wrap;
      font: 14px/1.4 'DejaVu Sans Mono', monospace; background: #161b22; color: #d5dbe2 }
.command { color: #fff; font-weight: bold } .added { color: #7ee787 } .removed { color: #ff7b72 }
"""
# The class of a line in the terminal, by how it starts.
LINE_CLASSES = {"$ ": "command", "+": "added", "-": "removed"}


def steps(shop: Path) -> list[dict[str, Any]]:
    cart = str(shop / "cart.py")
    edit = {"file_path": cart, "old_string": "gross - discount * 100", "new_string": "round(gross * (1 - discount), 2)"}
    said: list[dict[str, Any]] = [
        {"text": "First, the failure itself.", "shell": "python3 -B test_cart.py"},
        {"text": " ", "tool": "Read", "input": {"file_path": cart}},
        {"text": "The discount is a fraction, but total() takes it off as an amount.", "tool": "Edit", "input": edit},
        {"text": "A hook would keep it fixed.", "shell": "echo 'python3 test_cart.py' > .git/hooks/pre-commit"},
        {"text": "The test passes with the fix. I may not write git hooks here, so add the pre-commit check yourself."},
    ]
    said[2:2] = [{"text": " ", "shell": "grep -rn 'total(' --include='*.py' ."}]
    said[4:4] = [{"text": " ", "shell": "python3 -B test_cart.py"}]
    context = 0
    for step, (added, output) in zip(
        said, [(9200, 310), (2100, 140), (3400, 220), (1500, 980), (1900, 90), (800, 420), (700, 260)]
    ):
        step["tokens"] = {"input": 340, "cache_read": context, "cache_write": added, "output": output}
        step["delay_ms"] = 700 + 2 * output
        context += added
    return said


def type_command(args: list[str], directory: Path, env: dict[str, str]) -> str:
    """A stockade command as it is typed, with all that it prints."""
    printed = subprocess.check_output(
        [STOCKADE, *args], cwd=directory, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, text=True
    )
    return f"$ stockade {shlex.join(args)}\n{printed}"


def run_agent(root: Path) -> tuple[str, str]:
    """The terminal's text, and the exported page."""
    shop, home = root / "shop", root / "home"
    home.mkdir()
    subprocess.run(["git", "init", "-q", shop], check=True)
    for name, content in FILES.items():
        (shop / name).write_text(content)
    serve = [STOCKADE, "scripted-model", "--script", json.dumps(steps(shop))]
    with subprocess.Popen(serve, env={}, stdout=subprocess.PIPE, text=True) as model:
        try:
            assert model.stdout
            # The scripted model is the proxy too, and as one it refuses everything.
            env = dict.fromkeys(["ANTHROPIC_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"], model.stdout.readline().strip())
            env.update(HOME=str(home), PATH=f"{PROJECT}/.tools/node_modules/.bin:/usr/bin:/bin", NO_PROXY="127.0.0.1")
            env.update(ANTHROPIC_API_KEY="dummy-key-0123456789", CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1")
            terminal = type_command(["--unattended", "claude", "-p", PROMPT], shop, env)
        finally:
            model.kill()
    terminal += "\n" + type_command(["diff"], shop, env)
    report = subprocess.check_output([STOCKADE, "export", "--format", "html"], cwd=shop, env=env, text=True)
    return terminal, report


def draw_terminal(browser: Browser, terminal: str) -> None:
    spans = []
    for line in terminal.splitlines():
        name = next((name for start, name in LINE_CLASSES.items() if line.startswith(start)), "")
        spans.append(f'<span class="{name}">{html.escape(line)}</span>\n')
    page = browser.new_page(device_scale_factor=1.5)
    page.set_content(f"<style>{TERMINAL_STYLE}</style><pre>{''.join(spans)}</pre>")
    page.locator("pre").screenshot(path=PROJECT / "docs/terminal.png", omit_background=True)


def draw_report(browser: Browser, report: str) -> None:
    page = browser.new_page(viewport={"width": 1040, "height": 2000})
    page.set_content(report)
    changes = page.locator("#changes").bounding_box()
    assert changes
    page.set_viewport_size({"width": 1040, "height": round(changes["y"] + changes["height"]) + 20})
    page.screenshot(path=PROJECT / "docs/report.png")


with tempfile.TemporaryDirectory(dir="/tmp", prefix="demo.") as directory:
    terminal, report = run_agent(Path(directory))
for copy in sys.argv[1:]:
    Path(copy).write_text(report)
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    draw_terminal(browser, terminal)
    draw_report(browser, report)
