"""The kept JSON Schemas, against what the binary really writes and accepts."""

import json
import re
import subprocess

import pytest
import tomllib
from conftest import PROJECT
from jsonschema import Draft202012Validator

SCHEMAS = {
    name: json.loads((PROJECT / f"schemas/{name}.schema.json").read_text())
    for name in ("receipt", "event", "policy", "contract", "harness", "tool")
}
[STORED] = PROJECT.glob("tests/stored/1/sessions/*/runs/1")
MANUAL = (PROJECT / "docs/contracts.md").read_text()


def check(name, document):
    Draft202012Validator(SCHEMAS[name]).validate(document)


def is_valid(name, document):
    return Draft202012Validator(SCHEMAS[name]).is_valid(document)


def nodes(value):
    """Every object within a JSON value."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for inner in value if isinstance(value, list) else []:
        yield from nodes(inner)


def check_written(name, document):
    """These schemas admit any field, so being valid does not show that each is described."""
    check(name, document)
    described = {key for node in nodes(SCHEMAS[name]) for key in node.get("properties", {})}
    assert {key for node in nodes(document) if node is not document.get("labels") for key in node} <= described


def events_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def example(language):
    return re.search(f"```{language}\n(.*?)```", MANUAL, re.S)[1]


def stockade(root, env, *args, code=0):
    done = subprocess.run(
        ["stockade", *args], cwd=root / "ws", env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )
    assert done.returncode == code, done.stderr
    return (done.stdout + done.stderr).decode()


def run(root, env, *args, code=0):
    """Checks a run's receipt and events, and returns the receipt and the events' types."""
    stockade(root, env, "run", "--receipt", root / "receipt", "--events", root / "events", *args, code=code)
    receipt, events = json.loads((root / "receipt").read_text()), events_in(root / "events")
    check_written("receipt", receipt)
    for event in events:
        check_written("event", event)
    return receipt, {event["type"] for event in events}


@pytest.mark.parametrize("name", SCHEMAS)
def test_each_is_a_schema(name):
    Draft202012Validator.check_schema(SCHEMAS[name])


@pytest.mark.parametrize("cli", [["claude", "-p"], ["codex", "exec", "--skip-git-repo-check"]], ids=lambda cli: cli[0])
def test_a_real_cli_run(root, model_env, cli):
    prompt = "RUN: echo in > inside; echo out > ../outside; true"
    receipt, types = run(root, model_env, "--unattended", "--max-tokens", "9999999", "--", *cli, prompt)
    assert all(receipt[key] for key in ("models", "gateway", "budget", "changes", "denials", "seal"))
    assert types >= {"run_started", "message", "model_response", "tool_call", "tool_result", "ending", "denial"}


def test_runs_with_no_harness(root, env):
    receipt, _ = run(root, env, "--", "bash", "-c", r"touch $'\xff'")
    assert (receipt["harness"], receipt["changes"][0]["path"]) == (None, {"bytes": [255]})
    receipt, _ = run(root, env, "--enforcement", "landlock", "--", "false", code=1)
    assert receipt["changes"] is None and receipt["enforcement"]["not_enforced"]


def test_a_refused_launch(root, env):
    stockade(root, env, "run", "--receipt", root / "receipt", "--policy", "absent", "--", "true", code=125)
    refusal = json.loads((root / "receipt").read_text())
    check_written("receipt", refusal)
    check("receipt", {**refusal, "new": 1, "error": {**refusal["error"], "code": "new"}})
    assert not is_valid("receipt", {**refusal, "error": {"code": "invalid_policy"}})


def test_a_session_of_the_first_format_and_what_may_be_added_to_it():
    receipt, events = json.loads((STORED / "receipt.json").read_text()), events_in(STORED / "events.jsonl")
    for name, document in [("receipt", receipt), *(("event", event) for event in events)]:
        check_written(name, document)
        for node in list(nodes({**document, "labels": None}))[1:] + [document]:
            node.update({key: "new" for key in ("kind", "mode", "status", "operation", "accuracy") if key in node})
            node["new"] = [1]
        check(name, document)
    check("event", {"version": 1, "at": events[0]["at"], "type": "new", "text": 1})
    for node in nodes([SCHEMAS["receipt"], SCHEMAS["event"]]):
        assert not {"enum", "oneOf", "unevaluatedProperties"} & set(node)
        assert node.get("additionalProperties") is not False


def test_wrong_receipts_and_events_fail():
    receipt, event = json.loads((STORED / "receipt.json").read_text()), events_in(STORED / "events.jsonl")[1]
    error = {"code": "launch_failed", "message": "", "remedy": ""}
    for wrong in [{"run": "1"}, {"ending": {"kind": 1}}, {"changes": [{"path": "a"}]}, {"run": -1, "error": error}]:
        assert not is_valid("receipt", {**receipt, **wrong}), wrong
    for wrong in [{"type": "tool_call"}, {"type": 1}, {"usage": {"responses": "1"}}, {"offset": "0"}, {"prev": 1}]:
        assert not is_valid("event", {**event, **wrong}), wrong
    assert not is_valid("receipt", {"version": 1}) and not is_valid("event", {"version": 1, "at": ""})


def test_policies(root, env):
    held_by_every_run = {"base", "checked", "shared_tmp"}
    built_in = [path.read_text() for path in PROJECT.glob("policies/*.toml") if path.stem not in held_by_every_run]
    assert len(built_in) >= 4
    for text in [*built_in, example("toml")]:
        check("policy", tomllib.loads(text))
    for wrong in ["writes = []", "write = 'src'", "network = 'some'", "version = 2", "max_tokens = 0", "max_cost = 0"]:
        assert not is_valid("policy", tomllib.loads(wrong)), wrong
        (root / "policy.toml").write_text(wrong)
        complaint = stockade(root, env, "run", "--policy", "../policy.toml", "--", "true", code=125)
        assert "invalid_policy" in complaint and wrong.split()[0] in complaint


def test_write_contracts(root, env):
    def explain(contract, code):
        (root / "contract.json").write_text(json.dumps(contract))
        return stockade(root, env, "explain", "--contract", "../contract.json", "docs", code=code)

    contract, ws = json.loads(example("json")), str(root / "ws")
    check("contract", contract)
    for name in ("venv/bin", "venv/lib/python3.11/site-packages"):
        (root / name).mkdir(parents=True)
    (root / "venv/bin/python").touch(0o755)
    python = {"interpreter": f"{root}/venv/bin/python", "package_root": ws, "pythonpath": [ws]}
    contract |= {
        "execution_root": ws,
        "read_roots": None,
        "read_path_aliases": [["/a", ws], {"source": "/b", "target": ws}],
        "dependency_environment": python,
        "dependency_environments": [{**python, "pythonpath": f"{ws}:{ws}/docs"}],
    }
    check("contract", contract)
    assert "unknown key" not in explain(contract, 0)
    rows = re.findall(r"^\| (.*?) \|", MANUAL.partition("## The JSON write contract")[2], re.M)
    assert set(contract) == set(SCHEMAS["contract"]["properties"]) == set(re.findall(r"`(\w+)`", "".join(rows)))
    for wrong in [
        {"execution_root": " "},
        {"allowed_prefixes": "src"},
        {"protected_paths": [1]},
        {"read_path_aliases": [["/a"]]},
        {"dependency_environment": {**python, "interpreter": "python"}},
    ]:
        assert not is_valid("contract", contract | wrong), wrong
        [key], complaint = wrong, explain(contract | wrong, 125)
        assert "invalid_write_contract" in complaint and key in complaint


def test_harness_contracts(root, env):
    def problems(contract):
        (root / "own.json").write_text(json.dumps(contract))
        return stockade(root, env, "harness", "check", "../own.json", code=0 if is_valid("harness", contract) else 125)

    for row in json.loads(stockade(root, env, "harness", "list", "--json")):
        check("harness", tomllib.loads(stockade(root, env, "harness", "show", row["name"])))
    codex = json.loads(stockade(root, env, "harness", "show", "codex", "--json"))
    assert "is valid" in problems(codex)
    for wrong in [{"version": 2}, {"stores": []}, {"stores": [{"root": "a"}]}, {"settings": {"style": "ini"}}]:
        assert "invalid_harness_contract" in problems(codex | wrong), wrong

    # The complaint about an unknown key lists those that are read, the JSON form's names included.
    tables = {
        None: SCHEMAS["harness"],
        **{it: SCHEMAS["harness"]["$defs"][it.title()] for it in ("identity", "evidence")},
    }
    for table, schema in tables.items():
        complaint = problems({table: {"other": 1}} if table else {"other": 1})
        assert set(re.findall(r"`(\w+)`", complaint.partition("expected")[2])) == set(schema["properties"])
