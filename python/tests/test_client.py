import itertools
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import stockade

PROJECT = Path(__file__).resolve().parents[2]


def test_a_run_and_its_orchestrator_pass_state(root, env):
    library = Path(stockade.__file__).parents[1]
    agent = "import stockade; own = stockade.Session.current(); own.set('out', 'sum', sum(own.get('in', 'numbers')))"
    with stockade.serve(env=env) as client:
        session = client.create_session()
        with pytest.raises(stockade.StockadeError) as refusal:
            session.start(["true"])
        assert refusal.value.code == "session_unbound"
        session.bind({"execution_root": root / "ws"})
        session.set("in", "numbers", [1, 2.5])
        run = session.start(["/usr/bin/python3", "-Bc", agent], read=[library], env={"PYTHONPATH": library})
        kinds = [item["event"]["type"] for item in session.events()]
        assert kinds == ["run_started", "run_ended"]
        assert session.wait(run)["ending"]["kind"] == "completed"
        assert (session.fork().get("out", "sum"), session.get("out", "other", "none")) == (3.5, "none")


def test_a_live_run_is_allowed_more(root, env):
    with stockade.serve(env=env) as client:
        session = client.create_session()
        session.bind({"execution_root": root / "ws"})
        run = session.start(["sh", "-c", "until touch a; do sleep 0.02; done"], timeout="1m")
        assert session.allow(write=[Path("a")])["applied"] == [{"kind": "write", "value": str(root / "ws/a")}]
        assert session.wait(run)["changes"] == [{"path": "a", "kind": "created"}]


def test_a_run_is_read_and_taken_back(root, env):
    with stockade.serve(env=env) as client:
        session = client.create_session()
        session.bind({"execution_root": root / "ws", "allowed_prefixes": ["."]})
        session.wait(session.start(["sh", "-c", "echo 1 | tee a b"]))
        assert [change["path"] for step in session.steps() for change in step["changes"]] == ["a", "b"]
        assert [file["path"] for file in session.diff(step=1, paths=[Path("b")])["files"]] == ["b"]
        assert session.undo(from_step=1, dry_run=True)["removed"] == ["a", "b"]
        assert session.undo(last_turn=True, paths=["a"])["removed"] == ["a"]
        assert not (root / "ws/a").exists()
        assert session.redo()["restored"] == ["a"]
        assert (root / "ws/a").read_text() == "1\n"


def test_a_wait_times_out_and_events_end_with_their_run(root, env):
    os.mkfifo(root / "ws/gate")
    with stockade.serve(env=env) as client:
        session = client.create_session()
        session.bind({"execution_root": root / "ws"})
        first = session.events()
        session.wait(session.start(["true"]), timeout=60)
        session.start(["cat", "gate"])
        with pytest.raises(TimeoutError) as late:
            session.wait(timeout=0.01)
        assert isinstance(late.value, stockade.StockadeError) and late.value.code == "session_busy"
        live = session.events()
        started = next(live)
        assert (started["run"], started["event"]["type"]) == (2, "run_started")
        (root / "ws/gate").write_text("")
        assert [item["event"]["type"] for item in live] == ["run_ended"]
        assert session.wait(timeout=0)["run"] == 2
        assert [item["run"] for item in first] == [item["run"] for item in session.events(run=1)] == [1, 1]
        assert [item["position"] for item in session.events(started["position"])] == [4]
        assert list(session.events(4)) == []
        everything = session.events(follow=True)
        session.start(["true"])
        assert [item["run"] for item in itertools.islice(everything, 6)] == [1, 1, 2, 2, 3, 3]


def test_a_misspelt_protection_is_refused(root, env):
    contract = {"execution_root": root / "ws", "allowed_prefixes": ["."]}
    with stockade.serve(env=env) as client:
        session = client.create_session()
        with pytest.raises(stockade.StockadeError, match="did you mean `protected_paths`"):
            session.bind({**contract, "protected_path": ["docs"]})
        with pytest.raises(stockade.StockadeError, match="`protected_paths` is not a parameter"):
            session.call("contract.bind", contract=contract, protected_paths=["docs"])
        session.bind(contract)
        with pytest.raises(stockade.StockadeError, match="`protected` is not an option"):
            session.start(["true"], protected=["docs"])


def test_an_unknown_key_is_a_warning_in_the_client_and_in_the_receipt(root, env):
    with stockade.serve(env=env) as client:
        session = client.create_session()
        with pytest.warns(stockade.StockadeWarning, match="unknown key `off_limits`") as bound:
            session.bind({"execution_root": root / "ws", "off_limits": ["docs"]})
        assert bound[0].filename == __file__
        for each in (session, session.fork()):
            with warnings.catch_warnings(record=True) as shown:
                warnings.simplefilter("always")
                each.start(["true"])
                at_launch = [str(warning.message) for warning in shown]
                receipt = each.wait()
            assert at_launch == receipt["warnings"] == [str(bound[0].message)] and len(shown) == 1
        other = stockade.Client(client._path, client._token)
        with pytest.warns(stockade.StockadeWarning, match="off_limits"):
            other.session(session.id).wait()


def test_threads_share_a_client(root, env):
    def one(number):
        session = client.create_session()
        session.bind({"execution_root": root / "ws", "allowed_prefixes": [f"{number}"]})
        session.start(["touch", "0", "1", "2", "3"])
        receipt = session.wait()
        refused = {Path(denial["target"]).name for denial in receipt["denials"]}
        assert refused == {"0", "1", "2", "3"} - {f"{number}"}
        return [change["path"] for change in receipt["changes"]]

    with stockade.serve(env=env) as client, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(one, range(4))) == [["0"], ["1"], ["2"], ["3"]]


def test_the_example_compares_the_real_clis(model_env):
    command = [sys.executable, PROJECT / "examples/compare.py", "RUN: touch made"]
    table = subprocess.run(command, env=model_env, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines()}
    assert (rows["models"], rows["changed"]) == (["scripted-model"] * 2, ["made"] * 2)
