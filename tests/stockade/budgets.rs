//! Limits on tokens, cost and the model, and prices.

use serde_json::{Value, json};

use crate::formats::{install, sources};
use crate::support::peer::{Peer, events, provider, reply};
use crate::support::records::{append, claude, codex};
use crate::support::{Fixture, listed};

const FOREVER: &str = "for n in $(seq 999); do ask $n >/dev/null; done; sleep 100";

fn prices(f: &Fixture, prices: Value) -> String {
    f.write("ws/prices.json", prices.to_string());
    f.at("ws/prices.json")
}

fn model_a() -> Value {
    json!({"sample_spec": {"input_cost_per_token": "a number"}, "model-a": {"input_cost_per_token": 0.001, "output_cost_per_token": 0.01}})
}

#[test]
fn the_request_after_the_limit_is_refused_and_the_overshoot_is_stated() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&upstream.url);
    f.agent(&["--max-tokens", "220"], "ask a; ask b").ok();
    assert_eq!((&f.receipt()["budget"]["exceeded"], upstream.requests().len()), (&Value::Null, 2));

    f.agent(&["--max-tokens", "250"], FOREVER).exits(124).says("330 tokens were used, 80 over");
    let receipt = f.receipt();
    assert_eq!([&receipt["ending"]["kind"], &receipt["budget"]["exceeded"]], ["budget", "tokens"]);
    assert_eq!(
        (&receipt["budget"]["overshoot_tokens"], upstream.requests().len()),
        (&json!(80), 5)
    );

    let file = prices(&f, model_a());
    f.agent(
        &["--max-cost", "0.3", "--prices", &file],
        &format!("echo {{}} >prices.json; {FOREVER}"),
    )
    .exits(124);
    let receipt = f.receipt();
    let stated =
        [&receipt["cost_usd"], &receipt["cost_source"], &receipt["budget"]["overshoot_usd"]];
    assert_eq!(
        (stated, upstream.requests().len()),
        ([&json!(0.4), &json!("price-file"), &json!(0.1)], 7)
    );
    assert_eq!(f.denials(), ["write ws/prices.json 1"]);
}

#[test]
fn the_last_answer_is_delivered_and_a_long_tool_call_is_not_waited_for() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&upstream.url);
    f.agent(&["--max-tokens", "1"], "ask a | grep -c words").exits(124).prints("1");
    f.agent(&["--max-tokens", "1"], "ask a; sleep 100").exits(124);
    assert_eq!(f.receipt()["exit"]["signal"], 15);
}

#[test]
fn the_wrong_model_fails_the_pin_and_its_answer_never_arrives() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&upstream.url);
    let script = "ask '1 model-a' >heard; ask '2 vendor/model-b' >>heard; ask '3 model-a'";
    f.agent(&["--require-model", "*-a", "--require-model", "v*b"], script).ok();
    f.agent(&["--require-model", "*-a"], script).exits(124).says("`vendor/model-b` answered");
    assert!(
        f.read("ws/heard").contains("words of model-a") && !f.read("ws/heard").contains("model-b")
    );
    let receipt = f.receipt();
    assert_eq!(listed(&receipt, "models", &["name"]), ["model-a", "vendor/model-b"]);
    assert_eq!(
        (&receipt["models"][1]["usage"]["output"], &receipt["budget"]["exceeded"]),
        (&json!(10), &json!("model"))
    );
    assert_eq!(upstream.requests().len(), 5);
}

#[test]
fn without_the_gateway_limits_are_held_from_the_transcript() {
    let f = Fixture::new();
    let other = claude::block("b", "model-b", 100, 10, json!({"type": "text", "text": ""}));
    let sub_agent = append("$P/$id/subagents/agent-1.jsonl", &[other]);
    let script = format!(
        "mkdir -p $P/$id/subagents\n{}{sub_agent}sleep 100",
        append("$T", &[claude::answer("a", 100, 10)])
    );
    let file = prices(&f, model_a());
    for (limit, why) in [
        (&["--max-tokens", "200"][..], "20 over the limit"),
        (&["--require-model", "model-a"], "`model-b` answered"),
        (&["--max-cost", "9", "--prices", &file], "no entry for `model-b`"),
    ] {
        f.agent(&[&["--gateway", "off"], limit].concat(), &script).exits(124).says(why);
        let receipt = f.receipt();
        assert_eq!((&receipt["usage"]["input"], &receipt["cost_usd"]), (&json!(200), &Value::Null));
    }
}

#[test]
fn a_configured_name_is_no_served_model() {
    let upstream = provider();
    let f = Fixture::new();
    f.write("home/.codex/config.toml", format!("openai_base_url = '{}'", upstream.url));
    let records =
        [codex::start(codex::ID, json!({})), vec![codex::usage("r", 7), codex::complete()]];
    codex::stand_in(&f, &append("$T", &records.concat()));
    f.run(&["codex", "exec"]).ok().says("the served model is unknown");
    f.run(&["--require-model", "configured-model", "codex", "exec"])
        .exits(124)
        .says("budget (the served model is unknown");
    f.run(&["--require-model", "x", "--gateway", "off", "codex", "exec"])
        .refuses("enforcement_unavailable", "served model");
}

#[test]
fn a_response_without_usage_ends_a_run_with_a_budget() {
    let upstream = Peer::start(|_, out| {
        reply(out, "200 OK", events(&[json!({"id": "r", "model": "m"})]) + "data: [DONE]\n\n")
    });
    let f = Fixture::with_endpoint(&upstream.url);
    f.agent(&["--max-tokens", "999"], FOREVER).exits(124).says("gave no usage");
    assert_eq!(upstream.requests().len(), 1);
}

#[test]
fn each_kind_of_token_has_its_price_and_none_is_invented() {
    let upstream = Peer::start(|request, out| reply(out, "200 OK", &request.body));
    let f = Fixture::with_endpoint(&upstream.url);
    let entry = json!({"input_cost_per_token": 1, "output_cost_per_token": 10, "cache_read_input_token_cost": 100,
        "cache_creation_input_token_cost": 1000, "cache_creation_input_token_cost_above_1hr": 10000,
        "input_cost_per_token_above_200k_tokens": 2, "input_cost_per_token_priority": 3});
    let file = prices(
        &f,
        json!({"vendor/m": entry, "a/split": {"input_cost_per_token": 1}, "b/split": {"input_cost_per_token": 2}}),
    );
    let cached = json!({"input_tokens": 1, "output_tokens": 2, "cache_read_input_tokens": 3,
        "cache_creation_input_tokens": 9, "cache_creation": {"ephemeral_1h_input_tokens": 5}});
    for (model, usage, cost) in [
        ("m", cached, json!(54321.0)),
        ("m", json!({"input_tokens": 200_001}), json!(400_002.0)),
        ("m", json!({"input_tokens": 5, "service_tier": "priority"}), json!(15.0)),
        ("m", json!({"input_tokens": 200_001, "output_tokens": 1}), Value::Null),
        (
            "m",
            json!({"input_tokens": 1, "server_tool_use": {"web_search_requests": 1}}),
            Value::Null,
        ),
        ("m-2026", json!({"input_tokens": 1}), Value::Null),
        ("split", json!({"input_tokens": 1}), Value::Null),
    ] {
        let response = json!({"id": "r", "model": model, "usage": usage});
        let out = f.agent(&["--prices", &file], &format!("ask '{response}'")).ok();
        assert_eq!(f.receipt()["cost_usd"], cost, "{response}");
        assert_eq!(out.stderr.contains("the price file has no"), cost.is_null());
    }
}

#[test]
fn a_limit_that_cannot_be_held_is_refused_at_launch() {
    let f = Fixture::new();
    f.write("ws/empty.json", "{}");
    f.write("ws/broken.json", "{");
    for (options, code, detail) in [
        (&["--max-cost", "1"][..], "enforcement_unavailable", "--prices"),
        (&["--max-tokens", "1", "--harness", "none"], "enforcement_unavailable", "no harness"),
        (&["--max-tokens", "0"], "invalid_arguments", "--max-tokens"),
        (&["--max-cost", "NaN"], "invalid_arguments", "--max-cost"),
        (&["--require-model", "a,b"], "invalid_arguments", "--require-model"),
        (&["--prices", "empty.json"], "invalid_price_file", "no model"),
        (&["--prices", "broken.json"], "invalid_price_file", "line 1"),
        (&["--prices", "missing.json"], "invalid_price_file", "cannot read"),
    ] {
        f.agent(options, "touch ran").refuses(code, detail);
    }
    assert!(!f.exists("ws/ran") && f.sessions() == 0);
}

#[test]
fn use_that_the_top_of_a_response_does_not_show_still_counts() {
    let upstream = Peer::start(|request, out| {
        reply(
            out,
            &format!("200 OK\r\nopenai-model: {}", request.header("x-reroute")),
            &request.body,
        )
    });
    let f = Fixture::with_endpoint(&upstream.url);
    let iterations = json!([{"type": "message", "input_tokens": 1}, {"type": "advisor_message", "model": "big", "input_tokens": 900}]);
    let advised =
        json!({"id": "r", "model": "m", "usage": {"input_tokens": 1, "iterations": iterations}});
    f.agent(&["--max-tokens", "500"], &format!("ask '{advised}'")).exits(124).says("901 tokens");
    assert_eq!(listed(&f.receipt(), "models", &["name"]), ["m", "big"]);
    f.agent(&["--require-model", "m"], &format!("ask '{advised}'"))
        .exits(124)
        .prints("")
        .says("`big` answered");

    let plain = json!({"id": "r", "model": "m", "usage": {"input_tokens": 1}});
    f.agent(&["--require-model", "m"], &format!("ask '{plain}'")).ok().prints(&plain.to_string());
    f.agent(&["--require-model", "m"], &format!("ask '{plain}' -H 'x-reroute: small'"))
        .exits(124)
        .says("`small` answered");

    let cut = events(&[json!({"type": "response.created", "response": {"id": "r"}})]);
    let zero = json!({"id": "r", "usage": {"input_tokens": 0, "output_tokens": 0}});
    for (body, allowed) in [(cut, 5), (zero.to_string(), 1)] {
        let before = upstream.requests().len();
        f.agent(&["--max-tokens", "9"], &format!("while :; do ask '{body}'; done"))
            .exits(124)
            .says("gave no usage");
        assert_eq!(upstream.requests().len() - before, allowed);
    }
}

#[test]
fn a_total_of_many_prompts_is_not_priced_as_one_long_prompt() {
    let f = Fixture::new();
    let mut files = sources("droid");
    files.iter_mut().for_each(|(_, text)| *text = text.replace(":203,", ":300000,"));
    install(&f, &files);
    f.host("mkdir store; cp -r ~/. store");
    f.script("bin/agent", "cp -r store/. ~");
    let entry = json!({"input_cost_per_token": 1, "output_cost_per_token": 0,
        "cache_read_input_token_cost": 0, "input_cost_per_token_above_200k_tokens": 2});
    let file = prices(&f, json!({"custom:requested-0": entry}));
    f.run(&["run", "--harness", "droid", "--prices", &file, "agent"]).ok();
    assert_eq!(f.receipt()["cost_usd"], 300_000.0);
}
