//! What a receipt hands back of the work: the final answer, and the project's changed files.

use serde_json::{Value, json};

use crate::real_clis::{CLAUDE, CODEX};
use crate::support::model::{Model, script};
use crate::support::records::{claude, lines};
use crate::support::{Fixture, Who, changes, text};

fn says(id: &str, words: &str) -> Value {
    claude::block(id, "m", 1, 2, json!({"type": "text", "text": words}))
}

/// The receipt of a run whose transcript is these records.
fn receipt_of(records: &[Value]) -> Value {
    let f = Fixture::new();
    f.write("ws/transcript", lines(records));
    claude::stand_in(&f, "cat transcript >>$T");
    f.run(&["claude", "-p"]);
    f.receipt()
}

#[test]
fn the_result_is_what_the_real_clis_print() {
    let (f, _model) = Model::start(Who::Caller);
    let answer = format!("Fixed \"it\" é.\n\n{}The end.", "Many words. ".repeat(600));
    let steps = json!([{"shell": "true", "text": "I will look."}, {"text": answer}]);
    for cli in [CLAUDE, CODEX] {
        cli.ask(&f, &[&script(steps.clone())]).ok().prints(&answer);
        assert_eq!(f.receipt()["result"], answer, "{}", cli.name);
    }
    f.run(&["resume", "--", "exec", &script(json!([{"http_error": 400}]))]).exits(1);
    assert_eq!(f.receipt().get("result"), Some(&Value::Null));

    let schema = json!({"type": "object", "properties": {"n": {"type": "number"}}}).to_string();
    let steps = json!([{"tool": "StructuredOutput", "input": {"n": 7}}]);
    CLAUDE.ask(&f, &["--json-schema", &schema, &script(steps)]).ok().prints(r#"{"n":7}"#);
    assert_eq!(f.receipt()["result"], r#"{"n":7}"#);
}

#[test]
fn only_the_last_turns_own_last_words_are_the_result() {
    let (ask, call) = (claude::prompt("task"), claude::call("c", "t", 1, 2));
    let mut delegated = says("s", "a sub-agent's");
    delegated["isSidechain"] = true.into();
    let silent = claude::block("e", "m", 1, 2, json!({"type": "thinking"}));
    let leave = claude::prompt("<command-name>/exit</command-name>");
    for (rest, expected) in [
        (vec![delegated], json!("first")),
        (vec![leave], json!("first")),
        (vec![ask.clone(), says("b", "second")], json!("second")),
        (vec![call.clone()], Value::Null),
        (vec![call, silent.clone()], Value::Null),
        (vec![ask.clone(), silent], Value::Null),
        (vec![ask.clone(), claude::api_error(500)], Value::Null),
    ] {
        let records = [vec![ask.clone(), says("a", "first")], rest].concat();
        assert_eq!(receipt_of(&records)["result"], expected, "{records:#?}");
    }
}

#[test]
fn a_result_is_whole_up_to_its_limit_and_says_if_it_is_cut() {
    let answer = "word ".repeat(2000);
    let mut in_long_line = says("a", &answer);
    in_long_line["padding"] = "x".repeat(1 << 20).into();
    let whole = receipt_of(&[in_long_line]);
    assert_eq!((text(&whole["result"]), whole.get("result_cut")), (&*answer, None));
    let cut = receipt_of(&[says("a", &"x".repeat((1 << 20) + 1))]);
    assert!(text(&cut["result"]) == "x".repeat(1 << 20) + "…" && cut["result_cut"] == true);
}

#[test]
fn a_batchs_summary_has_each_result() {
    let f = Fixture::new();
    f.write("ws/transcript", lines(&[says("a", "the answer")]));
    claude::stand_in(&f, "cat transcript >>$T");
    let jobs = [json!({"command": ["claude", "-p"]}), json!({"command": ["true"]})];
    f.write("jobs.jsonl", lines(&jobs));
    let jobs = f.json(&["batch", "../jobs.jsonl"])["jobs"].take();
    assert_eq!([&jobs[0]["result"], &jobs[1]["result"]], [&json!("the answer"), &Value::Null]);
}

#[test]
fn gits_own_files_are_one_entry_of_the_changes() {
    let f = Fixture::new();
    f.host("git init -q; git config user.name a; git config user.email a@example.test");
    f.sh(&[], "echo 1 | tee a b c; git add .; git commit -qm work; git init -q inner").ok();
    let receipt = f.receipt();
    let expected = ["created a", "created b", "created c", "modified .git", "created inner/.git"];
    assert_eq!(changes(&receipt), expected);
    assert!(receipt["changes"][3]["git_files"].as_u64() > Some(5), "{receipt:#}");
    assert_eq!(changes(&f.json(&["steps"])[0]), expected);
    assert!(f.run(&["export", "--format", "html"]).ok().stdout.contains("3 files"));

    f.host("git worktree add -q ../linked");
    f.sh(&["-C", "../linked"], "echo 2 >a; git commit -qam more").ok();
    let expected = ["modified a".into(), format!("modified {}", f.at("ws/.git"))];
    assert_eq!(changes(&f.json(&["show", "-C", "../linked"])), expected);
}
