import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
BIN = PROJECT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        for name in ("home", "ws", "ws/docs", "tmp"):
            Path(directory, name).mkdir()
        yield Path(directory)


@pytest.fixture
def env(root):
    """All of the environment that stockade gets."""
    return {"HOME": str(root / "home"), "STOCKADE_HOME": str(root / "state"), "PATH": f"{BIN}:/usr/bin:/bin"}


@pytest.fixture
def model_env(root, env):
    """The real CLIs, with a scripted model that is also a proxy that refuses everything."""
    with subprocess.Popen(["stockade", "scripted-model"], env=env, stdout=subprocess.PIPE, text=True) as model:
        url = model.stdout.readline().strip()
        (root / "home/.codex").mkdir()
        (root / "home/.codex/config.toml").write_text(f"openai_base_url = '{url}/v1'\nfeatures.plugins = false\n")
        yield {
            **env,
            **dict.fromkeys(["ANTHROPIC_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], url),
            **dict.fromkeys(["ANTHROPIC_API_KEY", "CODEX_API_KEY"], "dummy-key-0123456789"),
            "NO_PROXY": "127.0.0.1",
            "TMPDIR": str(root / "tmp"),
            # Otherwise Claude Code runs its commands in zsh wherever that is installed.
            "SHELL": "/bin/bash",
            # Node's directory comes after ours, since it may hold another stockade.
            "PATH": f"{BIN}:{PROJECT}/.tools/node_modules/.bin:{Path(shutil.which('node')).parent}:/usr/bin:/bin",
        }
        model.kill()
