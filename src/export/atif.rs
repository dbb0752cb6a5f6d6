//! The Agent Trajectory Interchange Format, version 1.8. What it has no field for is in `extra`.

use serde_json::{Value, json};

use super::conversation::{Call, Source, Step, Thread};
use super::{Run, UNREDACTED};
use crate::receipt::usage::Tokens;
use crate::text::name_of;

const TOTALS: &str = "The final metrics are the receipt's: these steps, the sub-agents' steps, \
                      and the side calls and unitemised tokens in final_metrics.extra.";

pub fn render(run: &Run) -> Value {
    let (receipt, mut root) = (&run.receipt, trajectory(run, 0));
    let figures = &receipt.figures;
    if run.threads[0].steps.is_empty() {
        // Some readers refuse a trajectory with no step.
        let ending = name_of(&receipt.ending.kind);
        let message = format!("No conversation was recorded. The run's ending is {ending}.");
        root["steps"] = json!([{"step_id": 1, "source": "system", "message": message}]);
    }
    let total = figures.counts();
    let mut totals = totals(total.map(|it| it.tokens), run.threads[0].steps.len().max(1));
    set(&mut totals, "total_cost_usd", figures.cost_usd);
    if let Some(usage) = figures.usage {
        totals["extra"]["accuracy"] = json!(usage.accuracy);
    }
    if total.is_some() {
        let side_calls = run.rest.side_calls.iter().map(|call| {
            json!({"response_id": call.id, "model_name": call.model, "metrics": metrics(call.usage.tokens)})
        });
        totals["extra"]["side_calls"] = side_calls.collect();
        totals["extra"]["unitemised"] = metrics(run.rest.unitemised);
    }
    root["final_metrics"] = totals;
    let labels = [total.map(|_| TOTALS), (!run.redacted).then_some(UNREDACTED)];
    let notes: Vec<_> =
        labels.into_iter().flatten().chain(run.notes.iter().map(String::as_str)).collect();
    set(&mut root, "notes", (!notes.is_empty()).then(|| notes.join("\n")));
    root["extra"] = json!({"redacted": run.redacted, "receipt": receipt});
    root
}

/// What is not known is left out.
fn set(object: &mut Value, key: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value {
        object[key] = value.into();
    }
}

fn mark(object: &mut Value, key: &str, value: Option<impl Into<Value>>) {
    if value.is_some() {
        set(&mut object["extra"], key, value);
    }
}

fn id(run: &Run, thread: usize) -> String {
    let main = format!("{}.{}", run.receipt.session, run.receipt.run);
    if thread == 0 { main } else { format!("{main}.{thread}") }
}

fn trajectory(run: &Run, index: usize) -> Value {
    let (Thread { steps, .. }, harness) = (&run.threads[index], run.receipt.harness.as_ref());
    let mut agent = json!({
        "name": harness.map_or("unknown", |it| &it.name),
        "version": harness.and_then(|it| it.cli_version.as_deref()).unwrap_or("unknown"),
    });
    let responses = || steps.iter().filter_map(|step| step.response.as_ref());
    set(&mut agent, "model_name", responses().next().map(|it| it.model.as_str()));
    let mut out = json!({
        "schema_version": "ATIF-v1.8",
        "session_id": run.receipt.session,
        "trajectory_id": id(run, index),
        "agent": agent,
    });
    out["steps"] = steps.iter().zip(1..).map(|(it, number)| step(run, it, number)).collect();
    let answers = steps.iter().filter(|step| step.source == Source::Agent);
    let mut used = answers.map(|step| step.response.as_ref()?.tokens);
    let sum = used.try_fold(Tokens::default(), |sum, more| Some(sum.plus(more?)));
    let has_responses = responses().next().is_some();
    out["final_metrics"] = totals(if has_responses { sum } else { None }, steps.len());
    let is_child = |child: &usize| run.threads[*child].parent.map_or(0, |it| it.thread) == index;
    let children = (index + 1..run.threads.len()).filter(is_child);
    let children: Vec<_> = children.map(|child| trajectory(run, child)).collect();
    set(&mut out, "subagent_trajectories", (!children.is_empty()).then_some(children));
    out
}

/// Here the prompt includes what was read from the cache and written to it.
fn metrics(tokens: Tokens) -> Value {
    json!({
        "prompt_tokens": tokens.prompt(),
        "completion_tokens": tokens.output,
        "cached_tokens": tokens.cache_read,
        "extra": {"cache_write_tokens": tokens.cache_write, "reasoning_tokens": tokens.reasoning},
    })
}

fn totals(tokens: Option<Tokens>, steps: usize) -> Value {
    let mut out = json!({"total_steps": steps});
    if let Some(Value::Object(metrics)) = tokens.map(metrics) {
        for (name, value) in metrics {
            out[if name == "extra" { name } else { format!("total_{name}") }] = value;
        }
    }
    out
}

fn step(run: &Run, step: &Step, number: usize) -> Value {
    let source = match step.source {
        Source::User => "user",
        Source::Agent => "agent",
        Source::System => "system",
    };
    let mut out = json!({"step_id": number, "source": source, "message": step.text.text});
    set(&mut out, "timestamp", step.at.map(|at| format!("{at:.3}")));
    mark(&mut out, "cut", step.text.is_cut.then_some(true));
    if let Some(response) = &step.response {
        (out["model_name"], out["llm_call_count"]) = (json!(response.model), json!(1));
        set(&mut out, "metrics", response.tokens.map(metrics));
        mark(&mut out, "response_id", Some(&*response.id).filter(|id| !id.is_empty()));
        mark(&mut out, "model_is_requested", response.is_requested.then_some(true));
    }
    let (mut calls, mut results) = (Vec::new(), Vec::new());
    for (call, position) in step.calls.iter().zip(1..) {
        let id =
            if call.id.is_empty() { format!("call-{number}-{position}") } else { call.id.clone() };
        results.extend(result(run, call, &id));
        calls.push(tool_call(run, call, &id));
    }
    set(&mut out, "tool_calls", (!calls.is_empty()).then_some(calls));
    set(&mut out, "observation", (!results.is_empty()).then(|| json!({"results": results})));
    out
}

fn tool_call(run: &Run, call: &Call, id: &str) -> Value {
    let mut out =
        json!({"tool_call_id": id, "function_name": call.name, "arguments": call.arguments()});
    let refusal = |&at: &usize| {
        let mut denial = json!(run.denials()[at]);
        set(&mut denial, "inferred_from", run.causes[at].map(|cause| cause.basis()));
        denial
    };
    let refusals: Vec<_> = call.refusals.iter().map(refusal).collect();
    mark(&mut out, "denials", (!refusals.is_empty()).then_some(refusals));
    mark(&mut out, "cut", call.input.is_cut.then_some(true));
    out
}

fn result(run: &Run, call: &Call, call_id: &str) -> Option<Value> {
    let mut out = json!({"source_call_id": call_id});
    let reference = |&thread: &usize| {
        let mut out = json!({"trajectory_id": id(run, thread)});
        mark(&mut out, "inferred_from", run.threads[thread].is_parent_inferred.then_some("prompt"));
        out
    };
    let agents: Vec<_> = call.agents.iter().map(reference).collect();
    set(&mut out, "subagent_trajectory_ref", (!agents.is_empty()).then_some(agents));
    set(&mut out, "content", call.result.as_ref().map(|it| it.text.as_str()));
    mark(&mut out, "is_error", call.is_error);
    mark(&mut out, "cut", call.result.as_ref().and_then(|it| it.is_cut.then_some(true)));
    (call.result.is_some() || !call.agents.is_empty()).then_some(out)
}
