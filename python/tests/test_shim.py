"""Making a shim and finding its receipts, with a stand-in for the CLI."""

import copy
import shutil
import subprocess
import uuid
from subprocess import PIPE

import pytest
import stockade


def test_options_reach_the_run_and_a_killed_call_still_has_a_receipt(root, env):
    (root / "cli").write_text("#!/bin/sh\necho $GREETING; read -r line\n")
    (root / "cli").chmod(0o755)
    options = dict(env={"GREETING": "it's $HOME"}, labels={"a": "b"}, gateway=False, unattended=True, strict=False)
    shim = stockade.make_shim("claude", command=[root / "cli"], environ=env, **options)
    session = str(uuid.uuid4())
    assert copy.deepcopy(shim).receipt_dir == shim.receipt_dir
    try:
        with pytest.raises(stockade.StockadeError, match="session_not_found"):
            shim.receipt(session)
        command = [shim, "-p", "--session-id", session]
        own = {"HOME": env["HOME"]}
        with subprocess.Popen(command, cwd=root / "ws", env=own, stdin=PIPE, stdout=PIPE, text=True) as call:
            assert call.stdout.readline() == "it's $HOME\n"
            with pytest.raises(stockade.StockadeError, match="session_busy"):
                shim.receipt(session, timeout=0)
            call.kill()
            call.wait()
            receipt = shim.receipt(session)
        assert (receipt["ending"]["kind"], receipt["labels"]) == ("killed", {"a": "b"})
    finally:
        shutil.rmtree(shim.receipt_dir.parent)


def test_a_mistake_is_an_error_at_once(root, env):
    for options, code in [({"protcet": ["a"]}, "invalid_arguments"), ({"policy": "nope"}, "invalid_policy")]:
        with pytest.raises(stockade.StockadeError) as raised:
            stockade.make_shim("claude", root / "s", receipt_dir=root / "r", command=["true"], environ=env, **options)
        assert raised.value.code == code
    assert not (root / "s").exists()
