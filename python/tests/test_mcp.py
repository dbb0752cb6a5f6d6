"""The official MCP client drives the operator's tools."""

import asyncio
import json
import os
import socket
import subprocess

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

MODES = pytest.mark.parametrize("mode", ["auto", "legacy"])


async def call(client, tool, **arguments):
    result = await client.call_tool(f"stockade_{tool}", arguments)
    text = result.content[0].text
    return text if result.is_error else json.loads(text)


async def changes(client, **options):
    started = await call(client, "run_start", command=["touch", "top", "docs/inner"], **options)
    if isinstance(started, str):
        return started.split(":")[0]
    receipt = await call(client, "run_wait", session=started["session"])
    changed = [change["path"] for change in receipt["changes"]]
    refused = {os.path.relpath(denial["target"], receipt["workspace"]) for denial in receipt["denials"]}
    assert refused == {"top", "docs/inner"} - set(changed)
    return changed


async def drive(client, root):
    names = [tool.name for tool in (await client.list_tools()).tools]
    assert "stockade_run_start" in names and not any("context" in name for name in names)
    assert await changes(client, workspace=str(root / "ws")) == ["docs/inner", "top"]
    session = (await call(client, "run_start", command=["sleep", "100"], workspace=str(root / "ws")))["session"]
    assert (await call(client, "run_get", session=session))["running"]
    assert (await call(client, "run_wait", session=session, timeout_seconds=0)).startswith("session_busy")
    assert (await call(client, "run_cancel", session=session))["ending"]["kind"] == "interrupted"
    assert len((await call(client, "events_list", session=session))["events"]) == 2
    assert len(await call(client, "session_list")) == 2


@MODES
def test_over_stdio(root, env, mode):
    async def main():
        server = StdioServerParameters(command="stockade", args=["mcp", "--tools", "operator"], env=env)
        async with Client(server, mode=mode) as client:
            await drive(client, root)

    asyncio.run(main())


@pytest.fixture
def served(root, env):
    command = ["stockade", "serve", "--http", "127.0.0.1:0"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as service:
        url = service.stderr.readline().split()[-1]
        yield url, {"Authorization": "Bearer " + (root / "state/operator.token").read_text()}
        service.terminate()
        service.communicate()


def over_http(url, headers, mode, use):
    async def main():
        http = httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60)
        async with http, Client(streamable_http_client(url, http_client=http), mode=mode) as client:
            await use(client, http)

    asyncio.run(main())


@MODES
def test_over_http(root, served, mode):
    over_http(*served, mode, lambda client, _: drive(client, root))


@MODES
def test_no_run_exceeds_the_contract_in_the_header(root, env, served, mode):
    url, headers = served
    workspace = str(root / "ws")
    bound = {"execution_root": workspace, "allowed_prefixes": ["docs"]}

    async def use(client, http):
        assert await changes(client) == ["docs/inner"]
        assert await changes(client, contract={"execution_root": workspace}) == []
        for wider in [
            {"write": ["."]},
            {"read": [str(root / "home")]},
            {"contract": {**bound, "allowed_prefixes": ["."]}},
            {"contract": {"execution_root": str(root / "tmp")}},
            {"workspace": str(root / "tmp")},
            {"contract": {"execution_root": str(root / "ws/docs")}},
            {"enforcement": "none"},
            {"allow-socket": [str(root)]},
            {"stdout": str(root / "ws/top")},
            {"env": {"SSL_CERT_DIR": str(root / "tmp")}},
        ]:
            assert await changes(client, **wider) == "invalid_write_contract", wider
        assert await changes(client, policy="read-only") == []
        subprocess.run(["git", "init", "-q", root / "ws/docs"], env=env, check=True)
        hook = {"command": ["touch", "docs/.git/hooks/new"], "contract": {**bound, "allowed_prefixes": ["docs/.git"]}}
        receipt = await call(client, "run_wait", session=(await call(client, "run_start", **hook))["session"])
        assert (receipt["changes"], receipt["exit"]["code"]) == ([], 1)
        assert [denial["target"] for denial in receipt["denials"]] == [str(root / "ws/docs/.git/hooks/new")]
        foreign = ["true", "-p", "--settings", str(root / "home/other.json")]
        assert "settings file" in await call(client, "run_start", command=foreign, harness="claude")
        helper = ["true", "-p", "--settings", json.dumps({"apiKeyHelper": "touch helped"})]
        assert "key helper" in await call(client, "run_start", command=helper, harness="claude")
        if mode == "legacy":
            del http.headers["X-AXM-Write-Contract"]
            assert await changes(client, write=["."]) == "invalid_write_contract"

    over_http(url, {**headers, "X-AXM-Write-Contract": json.dumps(bound)}, mode, use)
    assert not (root / "ws/top").exists() and not (root / "home/helped").exists()


def test_the_listener_checks_who_is_asking(served):
    url, headers = served
    headers["Accept"] = "application/json, text/event-stream"
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})

    def status(more, body=request):
        sent = {**headers, "Content-Type": "application/json", **more}
        return httpx2.post(url, headers=sent, content=body, trust_env=False).status_code

    assert status({}) == status({"Origin": url.removesuffix("/mcp")}) == 200
    assert status({"Authorization": "Bearer wrong"}) == status({"Authorization": ""}) == 401
    assert status({"Host": "page.test"}) == status({"Origin": "http://page.test"}) == status({"Origin": "null"}) == 403
    assert status({"X-AXM-Write-Contract": "{}"}) == 400
    assert status({}, "[" * 999) == 413


def test_no_run_under_the_header_reaches_a_local_service_of_its_callers_choice(root, served):
    url, headers = served
    bound = {"execution_root": str(root / "ws"), "allowed_prefixes": ["docs"]}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        address = f"127.0.0.1:{port}"
        connect = ["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"]
        codex = {"command": ["true", "exec"], "harness": "codex"}
        sandbox = json.dumps({"sandbox": {"enabled": True, "network": {"allowedDomains": [address]}}})

        async def exit_code(client, **options):
            started = await call(client, "run_start", command=connect, **options)
            return (await call(client, "run_wait", session=started["session"]))["exit"]["code"]

        async def use(client, _):
            for wider in [
                {"network": "open"},
                {"allow_local": [port]},
                {"network": "none", "allow_local": [port]},
                {"allow_hosts": [address]},
                {"allow_hosts": ["127.0.0.1"]},
                {"allow_hosts": ["127.0.0.0/8"]},
                {"env": {"SOME_URL": f"http://{address}"}},
                {"env": {"HTTP_PROXY": address}, "allow_hosts": ["a.test"]},
                {**codex, "command": ["true", "exec", "-c", f"mcp_servers.a.url=http://localhost:{port}"]},
                {"env": {"HTTP_PROXY": "http://proxy.test:1"}},
                {**codex, "command": ["true", "exec", "-c", "mcp_servers.a.url=http://server.test"]},
                {**codex, "command": ["true", "exec", "--oss"], "env": {"CODEX_OSS_PORT": str(port)}},
                {"command": ["true", "-p", "--settings", sandbox], "harness": "claude"},
                {"hide": [str(root / "home")]},
            ]:
                assert "would exceed" in await call(client, "run_start", **{"command": connect, **wider}), wider
            for narrower in [{}, {"network": "none"}, {"allow_hosts": ["a.test"]}, {"hide": ["docs"]}]:
                assert await exit_code(client, **narrower) == 1, narrower
            await call(client, "run_wait", session=(await call(client, "run_start", **codex))["session"])
            (root / "home/.npmrc").write_text(f"registry=http://{address}")
            assert await exit_code(client) == await exit_code(client, allow_hosts=[address]) == 0

        over_http(url, {**headers, "X-AXM-Write-Contract": json.dumps(bound)}, "auto", use)
