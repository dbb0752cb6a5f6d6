//! The figures and endings that transcripts come to, live and read afterwards.

use std::fs::File;
use std::io::{BufWriter, Write};

use serde_json::{Value, json};

use crate::support::records::{append, claude, codex, lines, with};
use crate::support::{Fixture, problem_codes, text};

/// Runs a stand-in, checks that `read` agrees with the receipt afterwards, and returns the receipt.
#[track_caller]
fn receipt_of(f: &Fixture, name: &str) -> Value {
    f.run(&[name]);
    let receipt = f.receipt();
    let read = f.json(&["read", "--harness", name, "--home", text(&receipt["paths"]["home"])]);
    assert_eq!(read["usage"], receipt["usage"]);
    receipt
}

#[track_caller]
fn claude_receipt(records: &[Value], then: &str) -> Value {
    let f = Fixture::new();
    claude::stand_in(&f, &format!("{}{then}", append("$T", records)));
    receipt_of(&f, "claude")
}

#[test]
fn only_a_run_that_really_completed_is_a_success() {
    let retry = json!({"type": "system", "subtype": "api_error", "error": {"status": 500}});
    let max_turns = json!({"type": "attachment", "attachment": {"type": "max_turns_reached"}});
    for (last, then, kind, status, exit) in [
        (
            vec![claude::api_error(429)],
            "exit 0",
            "provider_error",
            json!(429),
            json!({"code": 0, "signal": null}),
        ),
        (
            vec![claude::api_error(401)],
            "exit 1",
            "provider_error",
            json!(401),
            json!({"code": 1, "signal": null}),
        ),
        (vec![max_turns], "exit 1", "max_turns", json!(null), json!({"code": 1, "signal": null})),
        (vec![], "kill -KILL $$", "killed", json!(null), json!({"code": null, "signal": 9})),
        (vec![], "exit 0", "unknown", json!(null), json!({"code": 0, "signal": null})),
        (
            vec![claude::answer("b", 0, 2)],
            "exit 3",
            "failed",
            json!(null),
            json!({"code": 3, "signal": null}),
        ),
        (
            vec![retry, claude::answer("b", 0, 2)],
            "exit 0",
            "completed",
            json!(null),
            json!({"code": 0, "signal": null}),
        ),
    ] {
        let f = Fixture::new();
        let records = [vec![claude::prompt("go"), claude::call("a", "t", 100, 10)], last].concat();
        claude::stand_in(&f, &format!("{}{then}", append("$T", &records)));
        // `--strict` gives its own code only where the agent's would claim a success.
        let code = match (kind, exit["code"].as_i64()) {
            ("completed", _) => 0,
            (_, Some(0)) => 123,
            (_, Some(code)) => code as i32,
            (_, None) => 137,
        };
        f.run(&["--strict", "claude", "-p"]).exits(code);
        let receipt = f.receipt();
        assert_eq!(
            [&receipt["ending"]["kind"], &receipt["ending"]["http_status"], &receipt["exit"]],
            [&json!(kind), &status, &exit]
        );
        assert_eq!(receipt["usage"]["input"], 100);
    }
}

#[test]
fn each_served_model_is_listed_and_a_configured_name_is_not_taken_for_one() {
    let reply = |id, model, input| {
        with(
            claude::block(id, model, input, 2, json!({"type": "text", "text": ""})),
            json!({"requestedModel": "A"}),
        )
    };
    let models = &claude_receipt(&[reply("1", "A", 10), reply("2", "B", 20)], "")["models"];
    assert_eq!(
        [&models[0]["name"], &models[1]["name"], &models[1]["source"]],
        ["A", "B", "session-record"]
    );
    assert_eq!([&models[0]["usage"]["input"], &models[1]["usage"]["input"]], [10, 20]);

    let f = Fixture::new();
    codex::stand_in(
        &f,
        &append(
            "$T",
            &[codex::start(codex::ID, json!({})), vec![codex::usage("r", 1), codex::complete()]]
                .concat(),
        ),
    );
    f.run(&["codex"]).says("configured-model (requested; the served model is unknown)");
    assert_eq!(f.receipt()["models"][0]["source"], "turn-context");
}

#[test]
fn one_reply_on_several_lines_counts_once() {
    for more in [json!({"requestId": "req"}), json!({})] {
        let reply = [
            claude::answer("m", 100, 2),
            claude::call("m", "t1", 100, 2),
            claude::call("m", "t2", 100, 70),
        ];
        let f = Fixture::new();
        claude::stand_in(&f, &append("$T", &reply.map(|line| with(line, more.clone()))));
        let receipt = receipt_of(&f, "claude");
        let usage = &receipt["usage"];
        assert_eq!(
            [&usage["responses"], &usage["input"], &usage["output"], &receipt["tool_calls"]],
            [1, 100, 70, 2]
        );
        let events = f.read(text(&receipt["paths"]["events"]));
        let output =
            |line| serde_json::from_str::<Value>(line).unwrap()["usage"]["output"].as_u64();
        assert_eq!(events.lines().filter_map(output).sum::<u64>(), 70);
    }
}

#[test]
fn forks_replay_their_parents_usage_and_a_resume_counts_only_its_own() {
    let f = Fixture::new();
    let parent = claude::answer("parent", 998, 2);
    let child =
        |name| append(&format!("$P/{name}.jsonl"), &[parent.clone(), claude::answer(name, 198, 2)]);
    let first = [append("$T", std::slice::from_ref(&parent)), child("one"), child("two")].concat();
    claude::stand_in(
        &f,
        &format!(
            "if [ -s $T ]; then\n{}else\n{first}fi",
            append("$T", &[claude::answer("more", 48, 2)])
        ),
    );
    let total = |receipt: &Value| {
        receipt["usage"]["input"].as_u64().unwrap() + receipt["usage"]["output"].as_u64().unwrap()
    };
    assert_eq!(total(&receipt_of(&f, "claude")), 1400);
    let id = f.host("cd ../state/sessions/*/home/.claude/projects/p; basename *-*.jsonl .jsonl");
    f.run(&["claude", "--resume", id.trim()]).ok();
    assert_eq!(total(&f.receipt()), 50);

    // The same with Codex's running totals, where the children's records are identical.
    let child = |id| {
        let start =
            codex::start(id, json!({"forked_from_id": codex::ID, "parent_thread_id": codex::ID}));
        append(
            &format!("$HOME/{}", codex::file(id)),
            &[start, vec![codex::totals(1000, 1000), codex::totals(1200, 200), codex::complete()]]
                .concat(),
        )
    };
    let parent =
        [codex::start(codex::ID, json!({})), vec![codex::totals(1000, 1000), codex::complete()]]
            .concat();
    let more =
        append("$T", &[codex::totals(1000, 1000), codex::totals(1050, 50), codex::complete()]);
    codex::stand_in(
        &f,
        &format!(
            "if [ -s $T ]; then\n{more}else\n{}{}{}fi",
            append("$T", &parent),
            child("a"),
            child("b")
        ),
    );
    assert_eq!(total(&receipt_of(&f, "codex")), 1400);
    f.run(&["resume"]).ok();
    assert_eq!(total(&f.receipt()), 50);
}

#[test]
fn repeated_running_totals_count_once() {
    let f = Fixture::new();
    let no_info = codex::row("event_msg", json!({"type": "token_count", "info": null}));
    let counts = [500, 500, 500, 1000].map(|total| codex::totals(total, 500)).to_vec();
    let records =
        [codex::start(codex::ID, json!({})), vec![no_info], counts, vec![codex::complete()]]
            .concat();
    // Written a few bytes at a time, so that the live reader meets half lines.
    f.write("ws/rollout", lines(&records));
    codex::stand_in(&f, "dd if=rollout of=$T bs=7");
    let usage = &receipt_of(&f, "codex")["usage"];
    assert_eq!(
        [&usage["responses"], &usage["input"], &usage["accuracy"]],
        [&json!(2), &json!(1000), &json!("exact")]
    );
}

#[test]
fn a_damaged_line_is_reported_with_its_offset_and_reading_goes_on() {
    let first = claude::answer("a", 10, 2);
    let then = format!(
        "printf '{{\"type\": \"assi\\xff\\n[]\\n' >>$T\n{}printf '{{\"torn' >>$T",
        append("$T", &[claude::answer("b", 20, 2)])
    );
    let receipt = claude_receipt(std::slice::from_ref(&first), &then);
    assert_eq!(problem_codes(&receipt), ["damaged_line"; 3]);
    assert_eq!(receipt["evidence"]["problems"][0]["offset"], lines(&[first]).len());
    assert_eq!(
        [&receipt["usage"]["input"], &receipt["usage"]["accuracy"]],
        [&json!(30), &json!("lower_bound")]
    );
    assert_eq!(receipt["evidence"]["status"], "partial");
}

#[test]
fn an_unknown_layout_is_unsupported_and_never_zero() {
    let receipt = claude_receipt(&[json!({"kind": "new", "tokens": 5})], "");
    assert_eq!(problem_codes(&receipt), ["unsupported_format"]);
    assert!(receipt["usage"]["input"].is_null());
}

#[test]
fn a_request_with_no_answer_makes_the_total_a_lower_bound() {
    let request = json!({"type": "api-request"});
    let receipt = claude_receipt(&[request.clone(), request, claude::answer("a", 10, 2)], "");
    assert_eq!(
        (problem_codes(&receipt), &receipt["usage"]["accuracy"]),
        (vec!["response_unfinished"], &json!("lower_bound"))
    );
}

/// The limit is on the memory that can be allocated at all, so this is not a measurement.
#[test]
fn a_128_mb_line_is_read_within_64_mib() {
    let mut f = Fixture::new();
    f.write("home/.claude/projects/p/big.jsonl", "");
    let mut file =
        BufWriter::new(File::create(f.path("home/.claude/projects/p/big.jsonl")).unwrap());
    let line = lines(&[claude::answer("big", 10, 2), claude::answer("next", 20, 2)]);
    let (head, tail) = line.split_once("an answer").unwrap();
    let filler = "x".repeat(1 << 20);
    [head]
        .into_iter()
        .chain([filler.as_str(); 128])
        .chain([tail])
        .for_each(|part| file.write_all(part.as_bytes()).unwrap());
    file.flush().unwrap();
    claude::stand_in(&f, &format!("cat {} >$T", f.at("home/.claude/projects/p/big.jsonl")));
    f.through = ["prlimit", "--data=67108864"].map(Into::into).into();
    let read = f.json(&["read", "--harness", "claude"]);
    assert_eq!(
        [&read["usage"]["input"], &read["usage"]["accuracy"]],
        [&json!(30), &json!("exact")]
    );
    f.run(&["--strict", "-r", "~/.claude", "claude", "-p"]).ok();
    assert_eq!(f.receipt()["usage"], read["usage"]);
}

fn cost_state(input: u64, output: u64, cost: f64) -> Value {
    json!({"type": "cost-state", "totalCostUSD": cost, "modelUsage": {"model-a": {"inputTokens": input, "outputTokens": output}}})
}

#[test]
fn a_request_may_be_written_after_its_response() {
    let answer = with(claude::answer("a", 10, 2), json!({"requestRef": "r"}));
    let receipt = claude_receipt(
        &[answer, json!({"type": "api-request", "id": "r"}), cost_state(15, 5, 0.5)],
        "",
    );
    let usage = &receipt["usage"];
    assert_eq!(
        json!([usage["input"], usage["accuracy"], usage["side_calls"], receipt["cost_usd"]]),
        json!([15, "exact", "included", 0.5])
    );
}

#[test]
fn totals_that_cover_only_part_of_a_run_give_no_cost() {
    let second = append("$P/second.jsonl", &[claude::answer("b", 1, 2)]);
    let f = Fixture::new();
    claude::stand_in(
        &f,
        &(append("$T", &[claude::answer("a", 10, 2), cost_state(50, 50, 0.5)]) + &second),
    );
    f.run(&["claude"]).ok();
    let receipt = f.receipt();
    assert_eq!(
        json!([receipt["usage"]["input"], receipt["usage"]["accuracy"], receipt["cost_usd"]]),
        json!([11, "lower_bound", null])
    );
}

#[test]
fn a_line_of_very_many_small_values_is_reported_within_64_mib() {
    let mut f = Fixture::new();
    let many = |item: &str, count| format!("[{}{item}]", format!("{item},").repeat(count));
    let blocks = many(r#"{"type":"text"}"#, 450_000);
    f.write(
        "home/.claude/projects/p/a.jsonl",
        format!(r#"{{"type":"assistant","message":{{"content":{blocks}}}}}"#),
    );
    let source = many(r#"{"a":1}"#, 900_000);
    f.write(
        &format!("home/{}", codex::file("a")),
        format!(r#"{{"type":"session_meta","payload":{{"source":{source}}}}}"#),
    );
    f.through = ["prlimit", "--data=67108864"].map(Into::into).into();
    for name in ["claude", "codex"] {
        assert_eq!(
            problem_codes(&f.json(&["read", "--harness", name])["sessions"][0])[0],
            "damaged_line"
        );
    }
}
