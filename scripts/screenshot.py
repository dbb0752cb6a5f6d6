"""Regenerates docs/report.png from a run of the real Claude Code against the scripted model.

After `scripts/test`, run `target/python/bin/python scripts/screenshot.py [PAGE.html]`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

PROJECT = Path(__file__).resolve().parents[1]
STOCKADE = str(PROJECT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/stockade")
PROMPT = "test_cart.py fails since discounts were added. Fix it, and make sure that it cannot break again."
FILES = {
    "cart.py": "def total(prices, discount=0):\n    gross = sum(prices)\n    return gross - discount * 100\n",
    "test_cart.py": "from cart import total\n\nassert total([40, 10], discount=0.1) == 45\nprint('ok')\n",
}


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


def export(root: Path) -> str:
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
            run = [STOCKADE, "--unattended", "claude", "-p", PROMPT]
            subprocess.run(run, cwd=shop, env=env, stdin=subprocess.DEVNULL, check=True)
        finally:
            model.kill()
    return subprocess.check_output([STOCKADE, "export", "--format", "html"], cwd=shop, env=env, text=True)


with tempfile.TemporaryDirectory(dir="/tmp", prefix="demo.") as directory:
    html = export(Path(directory))
for copy in sys.argv[1:]:
    Path(copy).write_text(html)
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1040, "height": 2000})
    page.set_content(html)
    changes = page.locator("#changes").bounding_box()
    assert changes
    page.set_viewport_size({"width": 1040, "height": round(changes["y"] + changes["height"]) + 20})
    page.screenshot(path=PROJECT / "docs/report.png")
