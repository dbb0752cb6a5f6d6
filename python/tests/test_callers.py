"""The client inside a program that ignores or blocks signals, or has closed its standard descriptors."""

import subprocess
import sys
from pathlib import Path

import pytest
import stockade

PROGRAM = """
import os, pathlib, signal, stockade
{prelude}
with stockade.serve() as client:
    session = client.create_session()
    session.bind({{"execution_root": os.getcwd()}})
    session.start(["sh", "-c", "exit 3"])
    code = session.wait()["exit"]["code"]
    session.start(["sleep", "100"])
    ending = session.cancel()["ending"]["kind"]
    session.start(["sleep", "100"])
pathlib.Path("result").write_text(f"{{code}} {{ending}}")
"""


@pytest.mark.parametrize(
    "prelude",
    [
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "for name in ('SIGHUP', 'SIGINT', 'SIGTERM'): signal.signal(getattr(signal, name), signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
        "os.closerange(0, 3)",
        "os.environ['STOCKADE_LOG'] = 'trace'",
    ],
)
def test_a_service_starts_works_and_ends(root, env, prelude):
    library = str(Path(stockade.__file__).parents[1])
    command = [sys.executable, "-Bc", PROGRAM.format(prelude=prelude)]
    subprocess.run(command, env={**env, "PYTHONPATH": library}, cwd=root / "ws", check=True, timeout=120)
    assert (root / "ws/result").read_text() == "3 interrupted"
    shown = subprocess.check_output(["stockade", "show"], env=env, cwd=root / "ws", text=True)
    assert shown.startswith("interrupted")
