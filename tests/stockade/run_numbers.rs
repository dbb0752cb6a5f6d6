//! A run keeps its number and its data, whatever is removed from the state directory.

use serde_json::{Value, json};

use crate::support::records::{append, claude};
use crate::support::service::and;
use crate::support::{Fixture, text};
use crate::verify::problems;

const SESSION: &str = "../state/sessions/*";

/// A session whose run N has made the file `N`.
fn session_of(runs: u32) -> Fixture {
    let f = Fixture::new();
    f.run(&["run", "-q", "--", "touch", "1"]).ok();
    for number in 2..=runs {
        resume(&f, number);
    }
    f
}

#[track_caller]
fn resume(f: &Fixture, expected: u32) {
    f.run(&["resume", "-q", "--", &expected.to_string()]).ok();
    assert_eq!(f.receipt()["run"], expected);
}

fn remove(f: &Fixture, paths: &str) {
    f.host(&format!("cd {SESSION}; rm -r {paths}"));
}

fn contents_of_run(f: &Fixture, number: u32) -> String {
    f.host(&format!(
        "cd {SESSION}; find . -path './runs/{number}/*' -type f | sort | xargs -r sha256sum"
    ))
}

fn damaged_runs(f: &Fixture) -> Vec<String> {
    let mut runs: Vec<_> = problems(f, &[]).iter().map(|problem| problem[..1].to_owned()).collect();
    runs.dedup();
    runs
}

#[test]
fn no_removal_frees_a_number_or_costs_more_data() {
    for removed in [
        "runs/2/run.json",
        "runs/2/run.json runs.json",
        "runs/2/{run.json,receipt.*}",
        "runs/2/{run.json,receipt.*,events.jsonl} runs.json",
        "runs/2/*",
        "runs/2",
    ] {
        let f = session_of(2);
        remove(&f, removed);
        let left = contents_of_run(&f, 2);
        assert_eq!(damaged_runs(&f), ["2"], "{removed}");
        f.run(&["export", "-o", "../all.bundle"]).refuses("store_failure", "");
        resume(&f, 3);
        assert_eq!(contents_of_run(&f, 2), left, "{removed}");
        assert_eq!(damaged_runs(&f), ["2"], "{removed}");
        f.run(&["export", "-o", "../all.bundle"]).refuses("store_failure", "cannot bundle");
    }
}

#[test]
fn removing_more_never_makes_a_run_intact_again() {
    let f = session_of(2);
    for removed in ["runs/2/events.jsonl", "runs/2/receipt.*", "runs/2/receipt.*", "runs/2"] {
        remove(&f, removed);
        assert_eq!(damaged_runs(&f), ["2"], "{removed}");
    }
}

#[test]
fn what_a_killed_launch_leaves_is_no_run() {
    let f = session_of(1);
    f.host(&format!(
        "cd {SESSION}/runs; mkdir -p 2/evidence 2/undo; cd 2; mkfifo keeper
         touch events.jsonl journal.jsonl undo/content; echo {{}} | tee secrets.json .tmpAbCdEf"
    ));
    assert_eq!(f.receipt()["run"], 1);
    f.run(&["verify"]).ok();
    resume(&f, 2);
    f.run(&["verify"]).ok();
}

#[test]
fn a_gap_hides_no_later_run() {
    let f = session_of(3);
    remove(&f, "runs/2");
    assert_eq!(f.receipt()["run"], 3);
    assert_eq!(f.json(&["list"])[0]["runs"], 3);
    assert_eq!(f.json(&["diff"])["files"][0]["path"], "3");
    assert_eq!(f.json(&["undo"])["removed"], json!(["3"]));
    f.run(&["undo", "--run", "2"]).refuses("store_failure", "run 2");
    assert_eq!(f.host("ls"), "1\n2\n");
    assert_eq!(f.json(&["undo", "--run", "1"])["removed"], json!(["1"]));
    resume(&f, 4);
}

#[test]
fn no_command_takes_the_run_before_for_a_latest_that_is_gone() {
    for removed in ["runs/2", "runs/2/{run.json,receipt.json,events.jsonl} spare"] {
        let f = session_of(2);
        let session = json!({"session": f.receipt()["session"]});
        remove(&f, removed);
        for command in [
            &["show"][..],
            &["diff"],
            &["undo"],
            &["logs"],
            &["logs", "-f"],
            &["suggest"],
            &["export", "--format", "markdown"],
        ] {
            f.run(command).refuses("store_failure", "run 2");
        }
        assert_eq!(f.host("ls"), "1\n2\n");
        assert_eq!(f.json(&["show", "--run", "1"])["run"], 1);
        assert_eq!(f.json(&["stop"])["stopped"], false);
        let row = &f.json(&["list"])[0];
        assert_eq!((&row["runs"], &row["error"]["code"]), (&json!(2), &json!("store_failure")));

        let (_service, mut client) = f.serve();
        for method in ["run.get", "run.wait", "run.cancel", "events.list"] {
            assert_eq!(client.fails(method, session.clone()), "store_failure", "{method}");
        }
        assert_eq!(client.call("run.wait", and(&session, json!({"run": 1})))["run"], 1);
        let launch = and(&session, json!({"command": ["true"]}));
        assert_eq!(client.call("run.launch", launch)["run"], 3);
        assert_eq!(client.call("run.wait", session)["run"], 3);
    }
}

#[test]
fn a_run_that_lost_only_its_record_is_still_the_latest() {
    let f = session_of(2);
    remove(&f, "runs/2/run.json");
    assert_eq!(f.json(&["undo"])["removed"], json!(["2"]));
}

#[test]
fn events_go_on_past_a_run_that_lost_its_receipt() {
    let f = session_of(2);
    remove(&f, "runs/1/receipt.json");
    let (_service, mut client) = f.serve();
    let session = json!({"session": f.receipt()["session"]});
    let page = client.call("events.list", session.clone());
    let runs: Vec<&Value> =
        page["events"].as_array().unwrap().iter().map(|it| &it["run"]).collect();
    assert_eq!(runs, [1, 1, 2, 2]);
    assert_eq!(client.fails("run.wait", and(&session, json!({"run": 1}))), "store_failure");
}

#[test]
fn the_native_session_of_a_lost_run_is_the_one_that_goes_on() {
    const CLEARED: &str = "11111111-2222-4333-8444-555555555555";
    let f = Fixture::new();
    let answer = append("$T", &[claude::answer("a", 1, 2)]);
    let clear = format!("touch -d yesterday $T; T=$P/{CLEARED}.jsonl");
    claude::stand_in(
        &f,
        &format!("echo $id; if [ -e clear ]; then rm clear; {clear}; fi\n{answer}"),
    );
    f.run(&["claude", "-p"]).ok();
    f.write("ws/clear", "");
    f.run(&["resume", "--", "-p"]).ok();
    let id = f.receipt()["session"].clone();
    remove(&f, "runs/2");
    let fork = f.json(&["fork"])["session"].clone();
    for session in [id, fork] {
        f.run(&["resume", text(&session), "--", "-p"]).ok().prints(CLEARED);
    }
}

#[test]
fn a_session_that_lost_its_record_is_neither_collected_nor_passed_over() {
    let f = session_of(1);
    f.run(&["run", "-q", "--", "touch", "later"]).ok();
    let id = f.receipt()["session"].clone();
    let dir = format!("../state/sessions/{}", text(&id));
    f.host(&format!("rm {dir}/session.json; touch -d '2 days ago' {dir} {dir}/runs/1"));
    assert_eq!(f.json(&["gc", "--older-than", "30d"])["removed"], json!([]));
    f.run(&["resume"]).refuses("store_failure", "session.json is gone");
    assert_eq!(f.json(&["undo"])["removed"], json!(["later"]));

    // This is what a removal that was interrupted leaves.
    f.host(&format!(
        "rm -r {dir}/undone; touch {dir}/removed.json; touch -d '2 days ago' {dir} {dir}/runs/1"
    ));
    assert_eq!(f.json(&["list"]).as_array().unwrap().len(), 1);
    assert_eq!(f.json(&["gc", "--older-than", "30d"])["removed"], json!([id]));
}

#[test]
fn an_imported_session_misses_its_latest_run_too() {
    let (f, elsewhere) = (session_of(2), Fixture::new());
    let id = f.receipt()["session"].clone();
    f.run(&["export", "-o", "../all.bundle"]).ok();
    elsewhere.run(&["import", &f.at("all.bundle")]).ok();
    remove(&elsewhere, "runs/2");
    assert_eq!(problems(&elsewhere, &[text(&id)]), ["2 missing receipt.json"]);
    elsewhere.run(&["show", text(&id)]).refuses("store_failure", "run 2");
}
