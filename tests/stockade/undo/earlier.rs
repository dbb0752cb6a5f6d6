//! A run that the first release recorded still has its diff and its undo.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::left_out;
use crate::support::Fixture;
use crate::support::records::lines;

const DIGEST_OF_OLD: &str = "01d09d19c2139a46aebfb577780d123d7396e97201bc7ead210a2ebff8239dee";
const DIGEST_OF_NEW: &str = "7aa7a5359173d05b63cfd682e3c38487f3cb4f7f1d60659fe59fab1505977d4c";

/// Makes a run that has changed `file` from "old" to "new". Returns the run's directory, and the
/// original as that release described it.
fn run_with_pack(f: &Fixture) -> (String, Value) {
    f.sh(&[], "true").ok();
    let run = f.host("cd ..; echo state/sessions/*/runs/1").trim().to_owned();
    f.write("ws/file", "new\n");
    f.write(&format!("{run}/undo/content"), "old\nnew\n");
    let found = f.path("ws/file").metadata().unwrap();
    let original = json!({"mode": found.mode(), "length": 4, "modified": [1, 0], "inode": found.ino(), "names": 1,
        "owner": [found.uid(), found.gid()], "content": {"offset": 0, "length": 4}});
    (run, original)
}

fn is_shown_and_taken_back(f: &Fixture) {
    assert!(f.run(&["diff", "--step", "1"]).ok().stdout.ends_with("-old\n+new\n"));
    f.run(&["undo"]).ok();
    assert_eq!(f.read("ws/file"), "old\n");
    f.run(&["redo"]).ok();
    assert_eq!(f.read("ws/file"), "new\n");
}

#[test]
fn from_its_index() {
    let f = Fixture::new();
    let (run, mut before) = run_with_pack(&f);
    let mut after = before.clone();
    (before["sha256"], after["sha256"]) = (json!(DIGEST_OF_OLD), json!(DIGEST_OF_NEW));
    after["content"]["offset"] = json!(4);
    let change = json!({"version": 1, "path": f.at("ws/file"), "before": before, "after": after,
        "is_certain": true, "ignored": false, "found_at": null});
    f.write(&format!("{run}/undo/index.jsonl"), lines(&[change]));
    let mut receipt = f.receipt();
    receipt["seal"] = Value::Null;
    f.write(&format!("{run}/receipt.json"), receipt.to_string());
    f.host(&format!("rm -f ../{run}/receipt.sha256"));
    is_shown_and_taken_back(&f);
}

#[test]
fn from_the_journal_of_one_that_was_killed() {
    let f = Fixture::new();
    let (run, original) = run_with_pack(&f);
    f.write("ws/.git/note", "");
    let stamp = json!({"inode": original["inode"], "length": 4, "mode": original["mode"], "modified": [1, 0], "changed": [1, 0]});
    let entries = [
        json!({"version": 1, "undo_limit": 1000}),
        json!({"version": 1, "touched": {"path": f.at("ws/file"), "before": stamp, "saved": {"original": {"version": original, "failure": null}}}}),
        json!({"version": 1, "touched": {"path": f.at("ws/.git/note"), "before": null, "saved": "nothing"}}),
    ];
    let closing = f.read(&format!("{run}/journal.jsonl"));
    f.write(&format!("{run}/journal.jsonl"), lines(&entries) + &closing);
    f.host(&format!("cd ../{run}; rm -rf receipt.* ../../spare; : >events.jsonl"));
    assert_eq!(left_out(&f), [".git git 1"]);
    is_shown_and_taken_back(&f);
}
