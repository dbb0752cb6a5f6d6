//! The commands that look at sessions and at the host, and the files that a run leaves.

use serde_json::{Value, json};

use crate::support::records::{append, claude};
use crate::support::{Fixture, Who, files_in, text};

#[test]
fn sessions_are_listed_shown_and_removed() {
    let f = Fixture::of(Who::User);
    assert_eq!(f.json(&["list"]), json!([]));
    f.write("outside/kept", "");
    f.sh(
        &["--receipt", "../first.json"],
        &format!("cd; mkdir -p a/b; ln -s {} a/link; chmod 0 a/b a", f.at("outside")),
    )
    .ok();
    let first: Value = serde_json::from_str(&f.read("first.json")).unwrap();
    f.sh(&[], "exit 1").exits(1);
    let id = text(&first["session"]);
    assert!(id.len() == 36 && id.starts_with("ses_"));
    assert_eq!(f.json(&["list"])[1]["session"], id);
    assert!(f.run(&["list"]).ok().stdout.contains(id));
    let mut shown = f.json(&["show", &id[..12]]);
    assert_eq!(
        shown.as_object_mut().unwrap().remove("compatibility").unwrap()["status"],
        "compatible"
    );
    assert_eq!(shown, first);
    assert_eq!(f.receipt()["ending"]["kind"], "failed");
    f.run(&["show", "ses_"]).refuses("invalid_arguments", "2 sessions");
    f.run(&["show", "../sessions"]).refuses("session_not_found", "../sessions");
    assert_eq!(f.json(&["stop", id])["stopped"], false);

    f.run(&["rm"]).ok();
    assert_eq!(f.receipt()["ended_at"], first["ended_at"]);
    f.run(&["rm", id]).ok();
    assert!(f.sessions() == 0 && f.exists("outside/kept"));
}

#[test]
fn logs_follows_a_live_run_to_its_end() {
    let f = Fixture::new();
    let (before, after) =
        (append("$T", &[claude::prompt("question")]), append("$T", &[claude::answer("a", 1, 2)]));
    claude::stand_in(&f, &format!("{before}echo; read -r\n{after}"));
    let mut run = f.start(&["claude", "-p"]);
    run.line();
    let mut logs = f.start(&["logs", "-f", "--json"]);
    assert!(logs.line().contains("run_started") && logs.line().contains("question"));
    run.send("\n");
    let rest = logs.finish().ok().stdout;
    let kinds: Vec<_> = rest
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["type"].clone())
        .collect();
    assert_eq!(kinds, ["model_response", "message", "ending", "run_ended"]);
}

#[test]
fn the_agents_text_stays_text() {
    let f = Fixture::new();
    let hostile = "\u{1b}]0;x\u{7}\u{9b}2J\n::error::x ##[error]y";
    let mut error = claude::api_error(400);
    error["message"]["content"][0]["text"] = hostile.into();
    let answer = claude::block("a", hostile, 1, 2, json!({"type": "text", "text": hostile}));
    claude::stand_in(&f, &append("$T", &[answer, error]));
    let mut outputs = vec![f.run(&["claude", "-p"]).stderr];
    let home = text(&f.receipt()["paths"]["home"]).to_owned();
    for args in [
        &["show"][..],
        &["show", "--json"],
        &["logs"],
        &["logs", "--json"],
        &["read", "--harness", "claude", "--home", &home],
    ] {
        outputs.push(f.run(args).ok().stdout);
    }
    for output in outputs {
        assert!(output.contains("::error::x") && !output.contains("##["), "{output}");
        assert!(
            output.lines().all(
                |line| !line.contains(char::is_control) && !line.trim_start().starts_with("::")
            )
        );
    }
    assert_eq!(f.receipt()["ending"]["message"], hostile);
}

#[test]
fn every_stored_file_is_stamped_and_private_and_holds_no_key() {
    let mut f = Fixture::new();
    f.set("ANTHROPIC_API_KEY", "dummy-key-value");
    claude::stand_in(&f, &append("$T", &[claude::answer("a", 1, 2)]));
    f.run(&["claude", "-p"]).ok();
    let own: Vec<_> = files_in(f.path("state"))
        .into_iter()
        .filter(|file| !file.contains("/home/") && !file.contains("/evidence/"))
        .collect();
    assert_eq!(own.len(), 15, "{own:?}");
    // The checksum is in the form of `sha256sum`.
    for file in own.iter().filter(|file| !file.ends_with(".sha256")) {
        let content = f.read(&format!("state/{file}"));
        assert!(
            serde_json::Deserializer::from_str(&content)
                .into_iter::<Value>()
                .all(|value| value.unwrap()["version"] == 1),
            "{file}"
        );
    }
    assert_eq!(f.host("find ../state -name home -prune -o -perm /077 -print"), "");
    f.assert_no_file_holds("state", "dummy-key-value");

    f.host("sed -i 's/\"version\": 1/\"version\": 9/' ../state/sessions/*/session.json");
    f.run(&["resume"]).refuses("session_execution_incompatible", "version 9");
    assert_eq!(f.receipt()["usage"]["output"], 2);
}

#[test]
fn a_dry_run_prints_the_plan_without_secrets_and_changes_nothing() {
    let mut f = Fixture::new();
    f.set("ANTHROPIC_API_KEY", "dummy-key-value");
    claude::stand_in(&f, "touch ran");
    let plan = f
        .run(&["run", "--dry-run", "--receipt", "receipt", "--", "claude", "-p", "two words"])
        .ok()
        .stdout;
    assert!(
        plan.contains("claude -p 'two words' --session-id")
            && plan.contains(&format!("{} (policy)", f.at("ws")))
    );
    assert!(plan.contains("ANTHROPIC_API_KEY=<hidden>") && !plan.contains("dummy-key-value"));
    assert!(files_in(f.path("ws")).is_empty() && !f.exists("state"));
}

#[test]
fn doctor_agrees_with_a_real_run() {
    let f = Fixture::new();
    f.sh(&[], "true").ok();
    let checks = f.json(&["doctor"]);
    let failing = checks.as_array().unwrap().iter().filter(|check| check["ok"] == false);
    assert!(failing.clone().all(|check| check["remedy"].is_string()));
    let harnesses = f.json(&["harness", "list"]);
    let is_harness = |name| harnesses.as_array().unwrap().iter().any(|row| row["name"] == name);
    let mut names: Vec<_> =
        failing.map(|check| text(&check["name"])).filter(|name| !is_harness(*name)).collect();
    let receipt = f.receipt();
    let mut gaps: Vec<_> =
        receipt["enforcement"]["not_enforced"].as_array().unwrap().iter().map(text).collect();
    names.sort();
    gaps.sort();
    assert_eq!(names, gaps);
}

#[test]
fn an_option_before_a_command_does_not_run_a_program_of_that_name() {
    let f = Fixture::new();
    f.write("ws/file", "");
    f.run(&["-C", ".", "rm", "file"]).refuses("invalid_arguments", "options after `rm`");
    assert!(f.exists("ws/file"));
    f.run(&["-C", ".", "--", "rm", "file"]).ok();
    assert!(!f.exists("ws/file"));
    assert!(f.run(&["diff", "-o", "-"]).ok().stdout.contains("deleted file mode"));
}
