//! The shapes that real providers' responses have, and what each costs.

use serde_json::{Value, json};

use crate::real_clis::{CLAUDE, CODEX, completed};
use crate::support::model::{Model, script};
use crate::support::peer::{Peer, events, reply};
use crate::support::records::{append, claude};
use crate::support::{Fixture, Who, listed};

/// A fixture whose provider answers each request with its own body. Its prices are in `p.json`.
fn echoing() -> Fixture {
    let upstream = Peer::start(|request, out| reply(out, "200 OK", &request.body));
    let f = Fixture::with_endpoint(&upstream.url);
    let m = json!({"input_cost_per_token": 1, "output_cost_per_token": 10, "input_cost_per_token_ultrafast": 6,
        "cache_creation_input_token_cost": 2, "cache_creation_input_token_cost_above_12hr": 4,
        "provider_specific_entry": {"fast": 2, "us": 1.5}, "search_context_cost_per_query": {"search_context_size_medium": 1000}});
    let big = json!({"input_cost_per_token": 100, "output_cost_per_token": 1000, "output_cost_per_image_token": 7});
    f.write("ws/p.json", json!({"m": m, "big": big}).to_string());
    f
}

fn priced(f: &Fixture, body: &str) -> Value {
    f.agent(&["--prices", "p.json"], &format!("ask '{body}'")).ok();
    f.receipt()
}

/// The input, the output, the accuracy and the cost.
fn figures(receipt: &Value) -> String {
    let usage = &receipt["usage"];
    let accuracy = usage["accuracy"].as_str().unwrap();
    format!("{} {} {accuracy} {}", usage["input"], usage["output"], receipt["cost_usd"])
}

fn iteration(kind: &str, model: &str, input: u64, output: u64) -> Value {
    json!({"type": kind, "model": model, "input_tokens": input, "output_tokens": output})
}

#[test]
fn each_usage_is_counted_and_priced_as_its_provider_means_it() {
    let f = echoing();
    let details =
        json!({"cache_write_tokens": 3, "cache_write_tokens_details": {"ttl_12h_tokens": 2}});
    let reasoning = json!({"reasoning_tokens": 100});
    let one = json!({"input_tokens": 1, "output_tokens": 0});
    let search = |action: &str| json!({"type": "web_search_call", "action": {"type": action}});
    let refusal = |category: &str| json!({"usage": one, "stop_details": {"type": "refusal", "category": category}});
    for (mut response, expected) in [
        (
            json!({"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115, "completion_tokens_details": reasoning}}),
            "10 105 exact 1060.0",
        ),
        (
            json!({"usage": {"prompt_tokens": 10, "completion_tokens": 105, "total_tokens": 115, "completion_tokens_details": reasoning}}),
            "10 105 exact 1060.0",
        ),
        (
            json!({"usage": {"input_tokens": 4, "output_tokens": 0, "input_tokens_details": details}}),
            "1 0 exact 11.0",
        ),
        (
            json!({"usage": {"input_tokens": 1, "speed": "fast", "inference_geo": "us"}}),
            "1 0 exact 3.0",
        ),
        (
            json!({"usage": {"input_tokens": 1, "speed": "standard", "inference_geo": "global"}}),
            "1 0 exact 1.0",
        ),
        (json!({"usage": one, "service_tier": "ultrafast"}), "1 0 exact 6.0"),
        (json!({"usage": one, "service_tier": "new"}), "1 0 exact null"),
        (
            json!({"usage": one, "output": [search("search"), search("open_page")]}),
            "1 0 exact 1001.0",
        ),
        (json!({"usage": one, "output": [{"type": "code_interpreter_call"}]}), "1 0 exact null"),
        (
            json!({"usage": one, "output": [{"type": "image_generation_call"}], "tools": [{"type": "image_generation", "model": "big"}],
            "tool_usage": {"image_gen": {"input_tokens": 2, "output_tokens": 3}, "web_search": {"num_requests": 2}}}),
            "3 3 exact 2222.0",
        ),
        (
            json!({"usage": {"input_tokens": 0, "output_tokens": 0, "iterations": [iteration("compaction", "m", 7, 1)]}}),
            "7 1 exact 17.0",
        ),
        (refusal("cyber"), "1 0 exact 0.0"),
        (refusal("bio"), "1 0 exact 1.0"),
    ] {
        (response["id"], response["model"]) = (json!("r"), json!("m"));
        assert_eq!(figures(&priced(&f, &response.to_string())), expected, "{response}");
    }
    let response = |kind: &str, tier: &str, usage: &Value| json!({"type": kind, "response": {"id": "r", "model": "m", "service_tier": tier, "usage": usage}});
    let downgraded = [
        response("response.created", "ultrafast", &Value::Null),
        response("response.completed", "default", &one),
    ];
    assert_eq!(figures(&priced(&f, &events(&downgraded))), "1 0 exact 1.0");
}

#[test]
fn geminis_searches_cost_by_the_distinct_query_or_by_the_prompt() {
    let f = echoing();
    let once = json!({"input_cost_per_token": 1, "output_cost_per_token": 10,
        "search_context_cost_per_query": {"search_context_size_medium": 1000}});
    let mut each = once.clone();
    each["web_search_billing_unit"] = "per_query".into();
    f.write("ws/p.json", json!({"once": once, "each": each}).to_string());
    let listing = |queries: Value| json!({"groundingMetadata": {"webSearchQueries": queries}});
    let call =
        json!({"toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["a site:b"]}}});
    let maps = json!({"groundingMetadata": {"groundingChunks": [{"maps": {}}]}});
    let repeated = [listing(json!(["a", "", "b"])), listing(json!(["b", "c", "c"]))];
    // The 50 tokens that a tool fetched are free if it was a search.
    for (model, [first, mut last], cost) in [
        ("each", repeated.clone(), "3012.0"),
        ("once", repeated, "1012.0"),
        ("once", [json!({}), listing(json!([""]))], "62.0"),
        ("each", [json!({"content": {"parts": [call]}}), listing(json!(["a"]))], "1012.0"),
        ("each", [json!({}), maps], "null"),
    ] {
        last["finishReason"] = "STOP".into();
        let usage = json!({"promptTokenCount": 2, "toolUsePromptTokenCount": 50, "candidatesTokenCount": 1});
        let piece = |candidate| json!({"responseId": "r", "modelVersion": model, "candidates": [candidate], "usageMetadata": usage});
        let stream = events(&[piece(first), piece(last)]);
        assert_eq!(figures(&priced(&f, &stream)), format!("52 1 exact {cost}"), "{stream}");
    }
}

#[test]
fn an_advisor_is_counted_at_its_own_price_on_the_wire_and_in_the_transcript() {
    let f = echoing();
    let mut line = claude::block("r", "m", 10, 100, json!({"type": "text", "text": "a"}));
    line["message"]["usage"]["iterations"] =
        json!([iteration("message", "m", 10, 100), iteration("advisor_message", "big", 5000, 700)]);
    let record = append("$T", &[line.clone(), line.clone()]);
    for (gateway, ask) in [("on", format!("ask '{}'", line["message"])), ("off", String::new())] {
        f.agent(&["--prices", "p.json", "--gateway", gateway], &format!("{ask}\n{record}")).ok();
        let receipt = f.receipt();
        assert_eq!(figures(&receipt), "5010 800 exact 1201010.0", "{receipt:#}");
        assert_eq!(
            (&receipt["usage"]["responses"], &receipt["evidence"]["status"]),
            (&json!(1), &json!("complete"))
        );
        assert_eq!(
            receipt["cost_assumptions"].to_string().contains("the standard ones"),
            gateway == "off"
        );
    }
}

#[test]
fn an_attempt_that_was_declined_is_counted_and_priced_only_if_it_is_billed() {
    let f = echoing();
    for (category, output, expected) in [
        ("cyber", 2, "8 3 exact 2513.0"),
        ("cyber", 0, "8 1 exact 13.0"),
        ("bio", 0, "8 1 exact 513.0"),
    ] {
        let iterations =
            [iteration("message", "big", 5, output), iteration("fallback_message", "m", 3, 1)];
        let stream = events(&[
            json!({"type": "message_start", "message": {"id": "r", "model": "big", "usage": {"input_tokens": 5, "output_tokens": 1}}}),
            json!({"type": "content_block_start", "content_block": {"type": "fallback", "to": {"model": "m"}, "trigger": {"category": category}}}),
            json!({"type": "message_delta", "usage": {"output_tokens": 1, "iterations": iterations}}),
            json!({"type": "message_stop"}),
        ]);
        assert_eq!(figures(&priced(&f, &stream)), expected, "{category}");
    }
}

#[test]
fn a_fallback_counts_once_whether_or_not_a_line_has_the_opening_counts() {
    let f = echoing();
    let text = json!({"type": "text", "text": "a"});
    let opening = claude::block("r", "big", 5, 1, text.clone());
    let mut last = claude::block("r", "big", 3, 4, text);
    last["message"]["usage"]["iterations"] =
        json!([iteration("message", "big", 5, 2), iteration("fallback_message", "m", 3, 4)]);
    for first in [opening, last.clone()] {
        let record = append("$T", &[first, last.clone(), last.clone()]);
        f.agent(&["--prices", "p.json", "--gateway", "off"], &record).ok();
        assert_eq!(figures(&f.receipt()), "8 6 exact 2543.0");
    }
}

#[test]
fn a_failure_sent_with_status_200_used_nothing_unless_output_came_first() {
    let f = echoing();
    let created =
        json!({"type": "response.created", "response": {"id": "r", "model": "m", "usage": null}});
    let failed = json!({"type": "response.failed", "response": {"id": "r", "error": {"message": "slow down"}, "usage": null}});
    let stream = events(&[created.clone(), failed.clone()]);
    f.agent(&["--max-tokens", "9"], &format!("for n in $(seq 6); do ask '{stream}'; done")).ok();
    let receipt = f.receipt();
    assert_eq!(
        (figures(&receipt), &receipt["usage"]["responses"]),
        ("0 0 exact null".into(), &json!(0))
    );
    assert_eq!(listed(&receipt["gateway"], "errors", &["message", "count"]), ["slow down 6"]);
    let output = json!({"type": "response.output_text.delta", "delta": "a"});
    assert_eq!(priced(&f, &events(&[created, output, failed]))["usage"]["accuracy"], "lower_bound");
}

#[test]
fn a_response_that_names_no_model_is_taken_to_be_the_requested_ones() {
    let upstream = Peer::saying(r#"{"id": "r", "usage": {"input_tokens": 2, "output_tokens": 1}}"#);
    let mut f = echoing();
    f.set("ANTHROPIC_BASE_URL", &upstream.url);
    for route in ["responses/compact", "images/generations", "images/edits"] {
        let ask = format!(r#"ROUTE=/v1/{route} ask '{{"model": "m"}}'"#);
        let limits = ["--prices", "p.json", "--max-cost", "99", "--require-model", "m"];
        f.agent(&limits, &ask).ok().says("the model that was asked for is the one that answered");
        let receipt = f.receipt();
        assert_eq!(figures(&receipt), "2 1 exact 12.0");
        assert_eq!(listed(&receipt, "models", &["name", "source"]), ["m turn-context"]);
        f.agent(&["--require-model", "big"], &ask).exits(124).prints("");
    }
}

#[test]
fn claude_meets_a_fallback_an_advisor_and_a_compaction() {
    let (f, mut model) = Model::start(Who::Caller);
    let steps = script(json!([
        {"shell": "touch ran", "declined_by": "first", "model": "second"},
        {"advisor": "big", "compacts": true, "model": "second"},
    ]));
    CLAUDE
        .ask_with(&f, &["--require-model", "first"], &[&steps])
        .exits(124)
        .says("`second` answered");
    assert!(!f.exists("ws/ran"));
    model.agrees_with(&json!({"tool_calls": 1, "usage": f.receipt()["usage"]}));
    for gateway in ["on", "off"] {
        CLAUDE.ask_with(&f, &["--gateway", gateway], &[&steps]).ok();
        let mut names = listed(&completed(&f, &mut model), "models", &["name"]);
        names.sort();
        assert_eq!(names, ["big", "first", "second"]);
    }
    assert!(f.exists("ws/ran"));
}

#[test]
fn codex_goes_on_after_a_failure_sent_with_status_200() {
    let (f, mut model) = Model::start(Who::Caller);
    let steps = script(json!([{"failed": "rate_limit_exceeded", "times": 1}]));
    CODEX.ask_with(&f, &["--max-tokens", "9999"], &[&steps]).ok().prints("done");
    assert_eq!(listed(&completed(&f, &mut model)["gateway"], "errors", &["count"]), ["1"]);
}

#[test]
fn the_scripted_models_reasoning_apart_and_its_compaction_add_up() {
    let (mut f, mut model) = Model::start(Who::Caller);
    f.prepend_path(&f.at("bin"));
    let prompt = json!({"role": "user", "content": script(json!([{"reasoning_apart": true}]))});
    let request = json!({"model": "m", "tools": [{"name": "a"}], "messages": [prompt]});
    let ask = format!(
        "for to in chat/completions responses/compact; do ROUTE=/v1/$to ask '{request}'; done"
    );
    assert!(f.agent(&[], &ask).ok().stdout.contains(r#""completion_tokens":16"#));
    model.agrees_with(&json!({"tool_calls": 0, "usage": f.receipt()["usage"]}));
}
