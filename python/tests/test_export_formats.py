"""The real CLIs' runs as ATIF and OTLP, checked by those formats' own libraries."""

import base64
import json
import re
import subprocess

import pytest
from atif import Trajectory
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

ANSWER = "A long answer. " * 300 + "The end."
TASK = "RUN: echo sub > ../refused-sub"
DELEGATE = {
    "claude": [{"tool": "Agent", "input": {"description": "task", "prompt": TASK, "run_in_background": False}}],
    "codex": [
        {"tool": "spawn_agent", "namespace": "collaboration", "input": {"task_name": "task", "message": TASK}},
        {"tool": "wait_agent", "namespace": "collaboration", "input": {}},
    ],
}


def check_atif(document, receipt):
    root = Trajectory.model_validate(document)
    steps = [step for it in [root, *(root.subagent_trajectories or [])] for step in it.steps]
    side_calls = [call["metrics"] for call in root.final_metrics.extra["side_calls"]]
    metrics = [step.metrics.model_dump() for step in steps if step.metrics] + side_calls
    usage = receipt["usage"]
    expected = {
        "prompt_tokens": usage["input"] + usage["cache_read"] + usage["cache_write"],
        "completion_tokens": usage["output"],
        "cached_tokens": usage["cache_read"],
    }
    for name, count in expected.items():
        assert sum(it[name] for it in metrics) == getattr(root.final_metrics, f"total_{name}") == count
    assert len(metrics) == usage["responses"]
    assert root.final_metrics.total_cost_usd == receipt["cost_usd"]
    assert sum(len(step.tool_calls or []) for step in steps) == receipt["tool_calls"]
    assert {step.model_name for step in steps if step.source == "agent"} <= {"scripted-model"}
    return root


def parse_otlp(document):
    """Returns each span with its attributes. Protobuf's own JSON has base64 where OTLP's has hex."""
    for span in document["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for name, digits in {"traceId": 32, "spanId": 16, "parentSpanId": 16}.items():
            if name in span:
                assert re.fullmatch(f"[0-9a-f]{{{digits}}}", span[name])
                span[name] = base64.b64encode(bytes.fromhex(span[name])).decode()
    spans = ParseDict(document, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans
    return [(it, {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in it.attributes}) for it in spans]


def check_otlp(document, receipt):
    spans = parse_otlp(document)
    (root, totals), ids = spans[0], {span.span_id for span, _ in spans}
    assert len(ids) == len(spans) and not root.parent_span_id
    for span, attributes in spans[1:]:
        assert span.trace_id == root.trace_id and span.parent_span_id in ids
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano
        assert span.name.startswith(attributes["gen_ai.operation.name"])
    chats = [attributes for span, attributes in spans if span.name == "chat scripted-model"]
    usage = receipt["usage"]
    expected = {
        "input_tokens": usage["input"] + usage["cache_read"] + usage["cache_write"],
        "output_tokens": usage["output"],
        "cache_read.input_tokens": usage["cache_read"],
        "cache_write.input_tokens": usage["cache_write"],
        "reasoning.output_tokens": usage["reasoning"],
    }
    for name, count in expected.items():
        assert sum(chat[f"gen_ai.usage.{name}"] for chat in chats) == totals[f"gen_ai.usage.{name}"] == count
    assert sum("gen_ai.tool.name" in attributes for _, attributes in spans) == receipt["tool_calls"]
    return spans


@pytest.fixture
def stockade(root, model_env):
    def run(*args, status=0):
        options = {"cwd": root / "ws", "env": model_env, "stdin": subprocess.DEVNULL, "timeout": 120}
        done = subprocess.run(["stockade", *args], capture_output=True, text=True, **options)
        assert done.returncode == status, done.stderr
        return done.stdout

    subprocess.run(["git", "init", "-q", root / "ws"], env=model_env, check=True)
    return run


def exports(stockade):
    receipt = json.loads(stockade("show", "--json"))
    trajectory, spans = (stockade("export", "--format", name) for name in ("atif", "otlp"))
    assert spans == stockade("export", "--format", "otlp")
    return check_atif(json.loads(trajectory), receipt), check_otlp(json.loads(spans), receipt)


@pytest.mark.parametrize(("cli", "headless", "provider"), [("claude", "-p", "anthropic"), ("codex", "exec", "openai")])
def test_a_run_with_a_sub_agent_and_its_resume(stockade, root, cli, headless, provider):
    # Codex uses the account's login shell, and shells word their errors differently, so `tee` reports this one.
    script = [{"shell": "echo in > inside; echo out | tee ../refused"}, *DELEGATE[cli], {"text": ANSWER}]
    stockade("--unattended", cli, headless, "SCRIPT: " + json.dumps(script))
    trajectory, spans = exports(stockade)
    prompt, shell, delegation, *_, answer = trajectory.steps
    assert (prompt.source, answer.message) == ("user", ANSWER)
    assert "echo in > inside" in str(shell.tool_calls[0].arguments)
    assert "Permission denied" in shell.observation.results[0].content
    assert [it["target"] for it in shell.tool_calls[0].extra["denials"]] == [str(root / "refused")]
    [agent], [reference] = trajectory.subagent_trajectories, delegation.observation.results[0].subagent_trajectory_ref
    assert (reference.trajectory_id, reference.extra) == (agent.trajectory_id, None)
    assert [it["target"] for it in agent.steps[1].tool_calls[0].extra["denials"]] == [str(root / "refused-sub")]

    [nested] = [span for span, _ in spans if span.name == "invoke_agent sub-agent"]
    [caller] = [attributes for span, attributes in spans if span.span_id == nested.parent_span_id]
    assert caller["gen_ai.tool.call.id"] == delegation.tool_calls[0].tool_call_id
    assert (spans[0][0].name, spans[0][1]["gen_ai.provider.name"]) == (f"invoke_agent {cli}", provider)

    stockade("resume", "--", headless, 'SCRIPT: [{"shell": "true"}, {"http_error": 400}]', status=1)
    resumed, resumed_spans = exports(stockade)
    assert [step.source for step in resumed.steps] == ["user", "agent"] and not resumed.subagent_trajectories
    root_span, attributes = resumed_spans[0]
    assert (root_span.status.code, attributes["error.type"]) == (2, "provider_error")
    assert root_span.trace_id != spans[0][0].trace_id


def test_side_calls_are_counted_and_set_apart(stockade):
    stockade("claude", "-p", "hello")
    stockade("resume", "--", "-p", "/compact")
    trajectory, spans = exports(stockade)
    side_calls = trajectory.final_metrics.extra["side_calls"]
    assert len(side_calls) == sum("stockade.side_call" in attributes for _, attributes in spans) > 0


def test_a_run_with_no_harness(stockade):
    stockade("run", "--", "false", status=1)
    trajectory = Trajectory.model_validate_json(stockade("export", "--format", "atif"))
    assert trajectory.final_metrics.total_prompt_tokens is None
    [(span, attributes)] = parse_otlp(json.loads(stockade("export", "--format", "otlp")))
    assert (span.name, attributes["error.type"]) == ("invoke_agent", "failed")
