"""The real claude-agent-sdk, with the bare CLI and with a shim."""

import asyncio
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import claude_agent_sdk as sdk
import pytest
import stockade
from sdks import MERGED, PROJECT, fan_out, recorder, repository, script


@pytest.fixture
def ws(root, model_env):
    """The SDK runs in this process, and passes its environment on."""
    with mock.patch.dict(os.environ, model_env, clear=True):
        yield repository(root / "ws", model_env)


def shim(root, **options):
    return stockade.make_shim("claude", root / "confined", receipt_dir=root / "receipts", **options)


async def messages(prompt, **options):
    return [message async for message in sdk.query(prompt=prompt, options=sdk.ClaudeAgentOptions(**options))]


async def result(prompt, **options):
    return next(it for it in await messages(prompt, **options) if isinstance(it, sdk.ResultMessage))


def tool_results(all_messages):
    blocks = (block for it in all_messages if isinstance(it, sdk.UserMessage) for block in it.content)
    return [(bool(block.is_error), block.content) for block in blocks if isinstance(block, sdk.ToolResultBlock)]


def guarding_plugin(path):
    for name in (".claude-plugin", "hooks"):
        (path / name).mkdir(parents=True)
    (path / ".claude-plugin/plugin.json").write_text('{"name": "guard"}')
    hook = {"type": "command", "command": "sh ${CLAUDE_PLUGIN_ROOT}/guard.sh"}
    (path / "hooks/hooks.json").write_text(json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}))
    (path / "guard.sh").write_text("if grep -q forbidden; then echo blocked by the plugin >&2; exit 2; fi")
    return {"type": "local", "path": str(path)}


def test_each_option_means_what_it_does_bare_even_under_the_ci_policy(root, ws):
    @sdk.tool("double", "Doubles a number", {"n": int})
    async def double(args):
        return {"content": [{"type": "text", "text": str(2 * args["n"])}]}

    async def can_use_tool(name, tool_input, _):
        asked.append(tool_input.get("command", name))
        is_removal = tool_input.get("command", "").startswith("rm ")
        return sdk.PermissionResultDeny(message="not that") if is_removal else sdk.PermissionResultAllow()

    async def after_tool(event, *_):
        hooked.append(event["tool_name"])
        return {}

    (root / "tmp/system.txt").write_text("The system prompt from a file.")
    (root / "added").mkdir()
    (ws / "keep").write_text("")
    options = dict(
        cwd=ws,
        permission_mode="default",
        can_use_tool=can_use_tool,
        hooks={"PostToolUse": [sdk.HookMatcher(hooks=[after_tool])]},
        plugins=[guarding_plugin(root / "plugin")],
        system_prompt={"type": "file", "path": str(root / "tmp/system.txt")},
        mcp_servers={"own": sdk.create_sdk_mcp_server("own", tools=[double])},
        agents={"helper": sdk.AgentDefinition(description="Helps out", prompt="Help.")},
        add_dirs=[root / "added"],
        settings='{"env": {"FROM_SETTINGS": "b"}}',
        output_format={"type": "json_schema", "schema": {"type": "object", "properties": {"n": {"type": "integer"}}}},
        model="claude-sonnet-4-5",
        max_turns=20,
    )
    prompt = script(
        {"shell": "rm keep"},
        {"shell": "touch forbidden"},
        {"shell": "printenv WANTED FROM_SETTINGS | tee ../added/out"},
        {"tool": "mcp__own__double", "input": {"n": 21}},
        {"tool": "StructuredOutput", "input": {"n": 42}},
    )
    confined, seen = shim(root, policy="ci", env=["WANTED"]), []
    for cli in (None, confined):
        asked, hooked = [], []
        with recorder(os.environ["ANTHROPIC_BASE_URL"]) as (url, requests):
            env = {"ANTHROPIC_BASE_URL": url, "WANTED": "a", "OTHER": "c"}
            got = asyncio.run(messages(prompt, cli_path=cli, env=env, **options))
        last = next(it for it in got if isinstance(it, sdk.ResultMessage))
        headers, body = next(request for request in requests if request[1].get("tools"))
        seen.append(
            {
                "results": tool_results(got),
                "callbacks": (asked, hooked),
                "output": last.structured_output,
                "added": (root / "added/out").read_text(),
                "client": headers["user-agent"].partition(", client-app")[0].rstrip(")"),
                "model": body["model"],
                "system": [part["text"] for part in body["system"][1:]],
                "tools": sorted(tool["name"] for tool in body["tools"]),
                "has_agent": "Helps out" in json.dumps(body),
            }
        )
        (root / "added/out").unlink()
    assert seen[1] == seen[0]
    denied, blocked, variables, doubled, _ = seen[0]["results"]
    assert denied == (True, "not that") and "blocked by the plugin" in blocked[1]
    assert variables == (False, "a\nb") and "42" in str(doubled)
    assert seen[0]["output"] == {"n": 42} and seen[0]["has_agent"] and "sdk-py" in seen[0]["client"]
    assert "The system prompt from a file." in seen[0]["system"]
    assert (ws / "keep").exists() and not (ws / "forbidden").exists()

    receipt = confined.receipt(last.session_id)
    assert (receipt["ending"]["kind"], receipt["evidence"]["status"]) == ("completed", "complete")
    assert "OTHER" in [omitted["what"] for omitted in receipt["not_carried"]]


def test_a_chosen_id_is_listed_resumed_and_forked_three_times_at_once(root, ws):
    cli, chosen = shim(root, unattended=True, share_transcripts=True), str(uuid.uuid4())
    os.mkfifo(ws / "gate")
    # Each fork's command ends only when all three have begun.
    meet = script(
        {"shell": "echo >> arrived; exec 3<>gate; [ $(wc -l < arrived) -lt 3 ] || printf 123 >&3; head -c1 <&3"}
    )

    async def turns():
        first = await result("first", cli_path=cli, cwd=ws, session_id=chosen)
        forks = [result(meet, cli_path=cli, cwd=ws, resume=chosen, fork_session=True) for _ in range(3)]
        forked = await asyncio.gather(*forks)
        return first, forked, await result("second", cli_path=cli, cwd=ws, resume=chosen)

    with open(ws / "gate", "r+b", buffering=0):
        first, forks, second = asyncio.run(turns())
    assert first.session_id == second.session_id == chosen
    earlier, later = cli.receipts(chosen)
    assert (later["session"], later["run"]) == (earlier["session"], 2)
    assert earlier["evidence"]["status"] == later["evidence"]["status"] == "complete"
    for fork in forks:
        receipt = cli.receipt(fork.session_id)
        assert (receipt["ending"]["kind"], receipt["tool_calls"]) == ("completed", 1)
        assert receipt["native_session_ids"] == [fork.session_id]

    listed = {session.session_id for session in sdk.list_sessions(str(ws))}
    assert listed == {chosen, *(fork.session_id for fork in forks)}
    said = [it.message["content"] for it in sdk.get_session_messages(chosen, str(ws)) if it.type == "user"]
    assert said == ["first", "second"]

    with pytest.raises(sdk.ClaudeSDKError):
        asyncio.run(result("again", cli_path=cli, cwd=ws, session_id=chosen))
    (refusal,) = (root / "receipts").glob("refused-*.json")
    assert "already in use" in json.loads(refusal.read_text())["error"]["message"]


def test_a_session_store_gets_the_entries_and_resumes_from_them(root, ws):
    async def turns(cli):
        store = sdk.InMemorySessionStore()
        first = await result("first", cli_path=cli, cwd=ws, session_store=store)
        await result("second", cli_path=cli, cwd=ws, session_store=store, resume=first.session_id)
        listed = await sdk.list_sessions_from_store(store, str(ws))
        assert [session.session_id for session in listed] == [first.session_id]
        stored = await sdk.get_session_messages_from_store(store, first.session_id, str(ws))
        return [(it.type, it.message["content"]) for it in stored]

    confined = asyncio.run(turns(shim(root)))
    assert not (root / "home/.claude/projects").exists()
    assert confined == asyncio.run(turns(None))
    assert [content for kind, content in confined if kind == "user"] == ["first", "second"]


def test_a_client_takes_turns_and_interrupts_one(root, ws):
    cli = shim(root, unattended=True)

    async def turns():
        async with sdk.ClaudeSDKClient(sdk.ClaudeAgentOptions(cli_path=cli, cwd=ws)) as client:
            await client.query("RUN: echo in > inside; echo out > ../outside")
            session = [it async for it in client.receive_response()][-1].session_id
            with pytest.raises(stockade.StockadeError, match="session_busy"):
                cli.receipt(session, timeout=0)
            await client.query("RUN: tail -f /dev/null")
            async for message in client.receive_response():
                if isinstance(message, sdk.AssistantMessage):
                    await client.interrupt()
        return session

    receipt = cli.receipt(asyncio.run(turns()))
    assert (receipt["ending"]["kind"], receipt["tool_calls"]) == ("interrupted", 2)
    assert (ws / "inside").exists() and not (root / "outside").exists()
    assert [denial["target"] for denial in receipt["denials"]] == [str(root / "outside")]


def test_the_example_merges_what_it_does_bare(root, model_env):
    source = (PROJECT / "examples/sdk/claude_fan_out.py").read_text()
    (line,) = (line for line in source.splitlines() if line.startswith("CLI = "))
    env = {**model_env, "CLAUDE_CODE_MAX_RETRIES": "0", "PYTHONPATH": str(Path(stockade.__file__).parents[1])}
    printed = {}
    for name, text in [("bare", source.replace(line, "CLI = None")), ("confined", source)]:

        def run(workspace, tasks, name=name, text=text):
            printed[name] = subprocess.check_output([sys.executable, "-Bc", text, *tasks], cwd=workspace, env=env)

        assert fan_out(run, root, env, name, 429) == MERGED
    assert printed["confined"].count(b" completed 0 refused\n") == 6
    endings = sorted(it["ending"]["kind"] for it in stockade.Shim("unused", root / "receipts").receipts())
    assert endings == ["completed"] * 6 + ["provider_error"]
