//! Capture: what was captured is kept, and whatever happened to the store is said.

use serde_json::{Value, json};

use crate::support::records::{append, claude, codex, lines, with};
use crate::support::{Fixture, Who, eventually, files_in, problem_codes, text};

/// Runs a stand-in that records one response, and does `then` once that has been captured.
fn after_capture(f: &Fixture, then: &str) -> Value {
    claude::stand_in(
        f,
        &format!("{}echo; read -r\n{then}", append("$T", &[claude::answer("first", 100, 10)])),
    );
    let mut run = f.start(&["claude", "-p"]);
    run.line();
    eventually("the response is captured", || f.run(&["logs"]).stdout.contains("response"));
    run.send("\n");
    run.finish().ok();
    f.receipt()
}

#[test]
fn a_store_that_is_tampered_with_is_altered_and_its_copy_is_kept() {
    for (then, code) in [
        (": >$T", "file_truncated"),
        ("rm $T", "file_deleted"),
        ("rm -r ~/.claude", "file_deleted"),
        // Another file has its inode, as a new one often does.
        ("mv $T ~/x; printf '%999s\\n' >~/x; mv ~/x $P/other.jsonl", "file_deleted"),
        ("sed -i s/100/001/ $T", "file_rewritten"),
        ("printf X | dd of=$T bs=1 seek=20 conv=notrunc", "file_rewritten"),
        ("ln -sf /etc/passwd $T", "file_rewritten"),
        ("mkfifo $T.new; mv $T.new $T", "file_rewritten"),
    ] {
        let f = Fixture::of(Who::User);
        let receipt = after_capture(&f, then);
        assert_eq!(receipt["evidence"]["status"], "altered", "{then}");
        assert!(problem_codes(&receipt).contains(&code), "{then}: {receipt:#}");
        assert_eq!(
            (&receipt["usage"]["input"], &receipt["usage"]["accuracy"]),
            (&json!(100), &json!("lower_bound")),
            "{then}"
        );
        let copy = format!(
            "{}/.claude/projects/p/{}.jsonl",
            text(&receipt["paths"]["evidence"]),
            text(&receipt["native_session_ids"][0])
        );
        assert_eq!(f.read(&copy), lines(&[claude::answer("first", 100, 10)]));
    }
}

#[test]
fn a_transcript_that_is_recreated_goes_on_being_counted() {
    let later = append("$T", &[claude::answer("second", 50, 5)]);
    let f = Fixture::new();
    let receipt = after_capture(&f, &format!("rm $T\n{later}"));
    assert_eq!(
        (&receipt["evidence"]["status"], &receipt["usage"]["input"]),
        (&json!("altered"), &json!(150))
    );
    assert_eq!(files_in(text(&receipt["paths"]["evidence"])).len(), 2);
}

#[test]
fn the_same_content_under_a_new_inode_is_not_an_alteration() {
    let receipt = after_capture(&Fixture::new(), "cp $T $T.new; mv $T.new $T");
    assert_eq!(receipt["evidence"]["status"], "complete");
}

#[test]
fn history_that_a_resumed_run_rewrites_is_noticed() {
    let f = Fixture::new();
    claude::stand_in(
        &f,
        &format!(
            "[ -s $T ] && sed -i s/100/999/ $T\n{}",
            append("$T", &[claude::answer("a", 100, 10)])
        ),
    );
    f.run(&["claude", "-p"]).ok();
    f.run(&["resume", "--strict", "--", "-p"]).exits(123);
    assert_eq!(f.receipt()["evidence"]["status"], "altered");
}

#[test]
fn a_store_that_never_appears_is_missing_and_its_figures_are_null() {
    let f = Fixture::new();
    claude::stand_in(&f, "true");
    f.run(&["claude", "-p"]).ok().says("missing");
    let receipt = f.receipt();
    assert_eq!(
        [&receipt["evidence"]["status"], &receipt["usage"]["accuracy"], &receipt["ending"]["kind"]],
        ["missing", "unknown", "unknown"]
    );
    assert!(receipt["usage"]["input"].is_null() && receipt["tool_calls"].is_null());
    f.run(&["--strict", "claude", "-p"]).exits(123);
}

#[test]
fn sub_agents_spilled_results_and_new_ids_are_followed_live_with_or_without_inotify() {
    for denied in [&[][..], &["inotify_add_watch=28"], &["inotify_init1=24"]] {
        let mut f = Fixture::new();
        f.deny_calls(denied);
        let at = |record, time| {
            with(record, json!({"timestamp": format!("2026-01-01T00:00:0{time}.000Z")}))
        };
        let body = [
            append("$T", &[at(claude::answer("main", 1, 2), 1)]),
            "D=$P/$id/subagents/a/b/c; mkdir -p $D $P/$id/tool-results $P/memory; echo note >$P/memory/x.md\n".into(),
            "seq 1000 >$P/$id/tool-results/x.txt; echo '{\"a\":1}' >$D/agent-1.meta.json\n".into(),
            append("$D/agent-1.jsonl", &[at(claude::api_error(500), 9), claude::call("sub", "t", 10, 2)]),
            append("$P/0000.jsonl", &[at(claude::answer("cleared", 100, 2), 2)]),
            "echo $id; read -r; echo '{\"a\":2}' >$D/agent-1.meta.json".into(),
        ];
        claude::stand_in(&f, &body.concat());
        let mut run = f.start(&["--strict", "--events", "../events.jsonl", "claude", "-p"]);
        let id = run.line();
        eventually("every response is logged", || {
            f.read("events.jsonl").matches("model_response").count() == 3
        });
        run.send("\n");
        run.finish().ok();
        let receipt = f.receipt();
        assert_eq!(
            (&receipt["usage"]["input"], &receipt["native_session_ids"]),
            (&json!(111), &json!([id, "0000"]))
        );
        let evidence = text(&receipt["paths"]["evidence"]);
        assert_eq!(files_in(evidence).len(), 5);
        assert_eq!(
            f.read(&format!(
                "{evidence}/.claude/projects/p/{id}/subagents/a/b/c/agent-1.meta.json"
            )),
            "{\"a\":2}\n"
        );
    }
}

#[test]
fn links_and_holes_in_the_store_are_not_copied() {
    let f = Fixture::new();
    f.write("outside/secret.jsonl", "secret");
    let outside = f.at("outside");
    let receipt = after_capture(
        &f,
        &format!(
            "ln -s {outside} $P/../linked; ln -s {outside}/secret.jsonl $P/x.jsonl; truncate -s 1T $P/y.jsonl"
        ),
    );
    assert_eq!(problem_codes(&receipt), ["damaged_line", "file_unreadable"]);
    assert_eq!(files_in(text(&receipt["paths"]["evidence"])).len(), 1);
}

#[test]
fn an_archived_rollout_is_counted_once_and_is_not_a_deletion() {
    let f = Fixture::new();
    let records =
        [codex::start(codex::ID, json!({})), vec![codex::usage("r", 7), codex::complete()]]
            .concat();
    codex::stand_in(
        &f,
        &format!("{}echo; read -r; mv $T ~/.codex/archived_sessions", append("$T", &records)),
    );
    let mut run = f.start(&["--strict", "codex"]);
    run.line();
    eventually("the response is captured", || f.run(&["logs"]).stdout.contains("response"));
    run.send("\n");
    run.finish().ok();
    assert_eq!(f.receipt()["usage"]["input"], 7);
}

#[test]
fn an_events_reader_that_stops_reading_does_not_hold_the_run() {
    let f = Fixture::new();
    f.host("mkfifo ../events");
    let _unread = std::fs::File::options().read(true).write(true).open(f.path("events")).unwrap();
    claude::stand_in(&f, &append("$T", &vec![claude::prompt(&"x".repeat(1000)); 100]));
    f.run(&["--events", "../events", "claude", "-p"]).ok().says("stopped reading");
    assert_eq!(f.run(&["logs"]).stdout.lines().count(), 102);
}
