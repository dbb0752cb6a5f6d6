//! A session's context, from the command line and from inside a run.

use serde_json::{Value, json};

use crate::support::service::and;
use crate::support::{Fixture, Who, listed, text};

fn session() -> (Fixture, String) {
    let f = Fixture::of(Who::User);
    f.sh(&[], "true").ok();
    let file = format!("state/sessions/{}/context.json", text(&f.receipt()["session"]));
    (f, file)
}

fn names(f: &Fixture) -> Vec<String> {
    listed(
        &json!({"entries": f.json(&["context", "list"])}),
        "entries",
        &["namespace", "key", "bytes"],
    )
}

#[test]
fn the_operator_and_the_agent_share_one_store() {
    let (f, _) = session();
    f.run(&["context", "set", "plan", "step", r#"{"b": 1.0, "a": "é"}"#]).ok();
    let script = r#"c() { $STOCKADE_BIN context "$@"; }; c get plan step; c set done all -2; printf '[\n1\n]' | c set done a -
        c get no such; echo $?; c delete done all; c delete done all; c set ' ' k 1; c list --session ses_other"#;
    let out = f
        .run(&["resume", "--", "-c", script])
        .prints("{\"a\":\"é\",\"b\":1}\n1\ndeleted\nthere was no such entry");
    out.says("invalid_arguments").says("unauthorized");
    assert_eq!(names(&f), ["done a 3", "plan step 16"]);
    assert_eq!(f.json(&["context", "list", "done"])[0]["value"], json!([1]));
    f.sh(&[], "$STOCKADE_BIN context list --json").prints("[]");
}

#[test]
fn bad_names_and_values_are_refused() {
    let (f, _) = session();
    f.run(&["context", "set", &"😀".repeat(64), "k", "1"]).ok();
    for name in ["", " ", "a\tb", "a\u{7f}", "a\u{85}b", &"😀".repeat(65)] {
        f.run(&["context", "set", "n", name, "1"]).refuses("invalid_arguments", "namespace or key");
    }
    for value in ["text", "NaN", "1e999", "9007199254740993", r#""\ud800""#, r#"{"a":1,"a":2}"#] {
        f.run(&["context", "set", "n", "k", value]).refuses("invalid_arguments", "value");
    }
    f.run(&["context", "set", "n", "k", &format!("{}{}", "[".repeat(65), "]".repeat(65))])
        .refuses("limit_exceeded", "64");
    assert_eq!(names(&f).len(), 1);
}

#[test]
fn a_replacement_is_charged_the_difference_and_a_refusal_changes_nothing() {
    let (mut f, _) = session();
    f.set("STOCKADE_CONTEXT_MAX_BYTES", "10");
    f.set("STOCKADE_CONTEXT_MAX_ENTRIES", "2");
    for (key, value, fits) in [
        ("a", "1234567", true),
        ("b", "1234", false),
        ("a", "123456789", true),
        ("b", "1", true),
        ("b", "12", false),
        ("a", "1", true),
        ("c", "1", false),
    ] {
        let out = f.run(&["context", "set", "n", key, value]);
        _ = if fits { out.ok() } else { out.refuses("context_quota", "over the limit") };
    }
    assert_eq!(names(&f), ["n a 1", "n b 1"]);
    f.set("STOCKADE_CONTEXT_MAX_ENTRIES", "1");
    f.run(&["context", "list"]).refuses("context_quota", "2 entries");
    f.run(&["context", "clear"]).ok();
    assert_eq!(names(&f), [""; 0]);
}

#[test]
fn a_damaged_store_is_reported_and_can_be_cleared_and_a_failed_write_changes_nothing() {
    let (f, file) = session();
    f.run(&["context", "set", "n", "k", "1"]).ok();
    let good = f.read(&file);
    let entry = &serde_json::from_str::<Value>(&good).unwrap()["entries"][0];
    for bad in [
        good[..30].to_owned(),
        good.replace("\"bytes\":1", "\"bytes\":2"),
        json!({"entries": [entry, entry]}).to_string(),
    ] {
        f.write(&file, &bad);
        f.run(&["context", "set", "n", "k", "2"]).refuses("store_failure", "damaged");
        assert_eq!(f.read(&file), bad);
    }
    f.run(&["context", "clear"]).ok();
    f.run(&["context", "set", "n", "k", "3"]).ok();
    f.host("chmod 500 ../state/sessions/*");
    f.run(&["context", "set", "n", "k", "4"]).refuses("store_failure", "cannot write");
    f.run(&["context", "get", "n", "k"]).prints("3");
    f.host("chmod 700 ../state/sessions/*");
}

#[test]
fn writers_in_many_processes_lose_nothing() {
    let (f, _) = session();
    let writers: Vec<_> =
        (0..24).map(|n| f.start(&["context", "set", "n", &n.to_string(), "1"])).collect();
    writers.into_iter().for_each(|writer| drop(writer.finish().ok()));
    assert_eq!(names(&f).len(), 24);
}

#[test]
fn a_forked_context_replaces_the_targets_and_is_independent() {
    let f = Fixture::new();
    let (_service, mut rpc) = f.serve();
    let [(from, _), (onto, _)] = [(); 2].map(|()| rpc.bound_session(&f));
    let entry = |key| json!({"namespace": "n", "key": key, "value": [1]});
    rpc.call("context.set", and(&from, entry("copied")));
    rpc.call("context.set", and(&onto, entry("replaced")));
    assert_eq!(
        rpc.fails("context.fork", and(&from, json!({"target": from["session"]}))),
        "invalid_arguments"
    );
    rpc.call("context.fork", and(&from, json!({"target": onto["session"]})));
    rpc.call("context.clear", from);
    let snapshot = rpc.call("context.snapshot", onto);
    assert_eq!(
        (listed(&snapshot, "entries", &["key"]), &snapshot["bytes"]),
        (vec!["copied".into()], &json!(3))
    );
}
