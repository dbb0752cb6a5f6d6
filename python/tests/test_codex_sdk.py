"""The real @openai/codex-sdk, with the bare CLI and with a shim."""

import base64
import json
import subprocess

import pytest
import stockade
from sdks import CLIS, MERGED, PROJECT, fan_out, recorder, repository, script

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture
def node(root, model_env):
    """Runs a module that has the SDK, in `ws` unless it is told another directory."""
    (root / "node_modules").symlink_to(PROJECT / ".tools/sdks/node_modules")
    repository(root / "ws", model_env)

    def run(source, *args, cwd=root / "ws"):
        (root / "main.mjs").write_text(source)
        return subprocess.check_output(["node", root / "main.mjs", *args], cwd=cwd, env=model_env, text=True)

    return run


def shim(root, environ, **options):
    return stockade.make_shim(
        "codex", root / "confined-codex", receipt_dir=root / "receipts", environ=environ, **options
    )


OPTIONS = """
import { Codex } from "@openai/codex-sdk";
const [cli, baseUrl, prompt] = process.argv.slice(2);
const { HOME, PATH, HTTP_PROXY, HTTPS_PROXY, NO_PROXY } = process.env;
const env = { HOME, PATH, HTTP_PROXY, HTTPS_PROXY, NO_PROXY, WANTED: "a", OTHER: "b" };
const config = { developer_instructions: "From the config." };
const thread = new Codex({ codexPathOverride: cli, baseUrl, apiKey: "dummy-own-0123456789", env, config }).startThread({
  workingDirectory: "../project",
  additionalDirectories: ["../added"],
  sandboxMode: "danger-full-access",
  approvalPolicy: "never",
  modelReasoningEffort: "low",
  webSearchMode: "disabled",
});
const outputSchema = (name) => ({ type: "object", properties: { [name]: { type: "string" } } });
const input = [{ type: "text", text: prompt }, { type: "local_image", path: "shot.png" }];
const first = await thread.run(input, { outputSchema: outputSchema("first") });
const second = await thread.run("again", { outputSchema: outputSchema("second") });
const printed = first.items.filter((item) => item.type == "command_execution").map((item) => item.aggregated_output);
console.log(JSON.stringify({ id: thread.id, printed, answers: [first.finalResponse, second.finalResponse] }));
"""


def test_each_option_means_what_it_does_bare(root, model_env, node):
    project = repository(root / "project", model_env)
    (root / "added").mkdir()
    (root / "ws/shot.png").write_bytes(base64.b64decode(PIXEL))
    prompt = script({"shell": "pwd; echo $WANTED | tee here ../added/there; touch ../ws/beside 2>/dev/null"})
    confined, seen = shim(root, model_env, env=["WANTED"]), []
    for cli in (CLIS / "codex", confined):
        (root / "ws/beside").unlink(missing_ok=True)
        with recorder(model_env["ANTHROPIC_BASE_URL"]) as (url, requests):
            got = json.loads(node(OPTIONS, cli, f"{url}/v1", prompt))
        thread = got.pop("id")
        got["files"] = [path.read_text() for path in (project / "here", root / "added/there")]
        got["requests"] = [
            {
                "client": (headers["originator"], headers["authorization"]),
                "schema": list(body["text"]["format"]["schema"]["properties"]),
                "effort": body["reasoning"]["effort"],
                "has": [text in json.dumps(body) for text in ("data:image/png", "From the config.")],
            }
            for headers, body in requests
        ]
        seen.append(got)
        for path in (project / "here", root / "added/there"):
            path.unlink()
    assert seen[1] == seen[0]
    assert seen[0]["printed"] == [f"{project}\na\n"]
    assert [(it["schema"], it["has"]) for it in seen[0]["requests"]] == [
        ([name], [True, True]) for name in ("first", "first", "second")
    ]

    first, second = confined.receipts(thread)
    assert not (root / "ws/beside").exists()
    assert [denial["target"] for denial in first["denials"]] == [str(root / "ws/beside")]
    assert (first["workspace"], second["session"], second["run"]) == (str(project), first["session"], 2)
    for receipt in (first, second):
        assert receipt["warnings"] == [
            "not carried in: OTHER: set for this call. Make the shim with `--env NAME` for each that the agent needs."
        ]
        assert "OTHER" in [omitted["what"] for omitted in receipt["not_carried"]]


ENDINGS = """
import { Codex } from "@openai/codex-sdk";
const [cli, failing, endless] = process.argv.slice(2);
const thread = new Codex({ codexPathOverride: cli }).startThread();
await thread.run(failing).catch(() => {});
for await (const event of (await thread.runStreamed("SCRIPT: []")).events) {
  if (event.type == "turn.completed") break;
}
for await (const event of (await thread.runStreamed(endless)).events) {
  if (event.type == "item.started") break;
}
await thread.run("SCRIPT: []");
console.log(thread.id);
"""


def test_each_turn_has_its_own_ending_and_the_next_waits_for_it(root, model_env, node):
    cli = shim(root, model_env)
    thread = node(ENDINGS, cli, script({"http_error": 400}), "RUN: tail -f /dev/null").strip()
    receipts = cli.receipts(thread)
    assert [(it["run"], it["ending"]["kind"]) for it in receipts] == [
        (1, "provider_error"),
        (2, "completed"),
        (3, "interrupted"),
        (4, "completed"),
    ]
    assert receipts[0]["ending"]["http_status"] == 400
    assert sorted(path.suffix for path in (root / "receipts").iterdir()) == [".json"] * 4


LIMITS = """
import { Codex } from "@openai/codex-sdk";
const codex = new Codex({ codexPathOverride: process.argv[2] });
let id;
const turns = [["read-only"], ["workspace-write", true], ["workspace-write", false]];
for (const [sandboxMode, networkAccessEnabled] of turns) {
  const options = { sandboxMode, networkAccessEnabled };
  const thread = id ? codex.resumeThread(id, options) : codex.startThread(options);
  await thread.run(`RUN: echo ${networkAccessEnabled} >> file`);
  id = thread.id;
}
console.log(id);
"""


def test_each_turn_has_its_own_limits_under_a_wider_shim(root, model_env, node):
    cli = shim(root, model_env, unattended=True, network="open")
    _, online, offline = cli.receipts(node(LIMITS, cli).strip())
    assert (online["network"]["mode"], offline["network"]["mode"]) == ("open", "none")
    assert (root / "ws/file").read_text() == "true\nfalse\n"


def test_the_example_merges_what_it_does_bare(root, model_env, node):
    source = (PROJECT / "examples/sdk/codex_fan_out.mjs").read_text()
    cli = shim(root, model_env)
    bare = source.replace('"../confined-codex"', json.dumps(str(CLIS / "codex")))
    for name, text in [("bare", bare), ("confined", source)]:
        merged = fan_out(
            lambda workspace, tasks, text=text: node(text, *tasks, cwd=workspace), root, model_env, name, 400
        )
        assert merged == MERGED
    assert sorted(it["ending"]["kind"] for it in cli.receipts()) == ["completed"] * 6 + ["provider_error"]
