//! `resume`, and the CLIs' own ways of continuing a session.

use serde_json::json;

use crate::support::records::{append, claude, codex, lines, with};
use crate::support::table::{Fails, Works, table};
use crate::support::{Fixture, text};

/// A `claude` that records a turn and prints its arguments but for the pins.
fn echoing_claude(f: &Fixture) {
    let echo = r#"echo "${ARGS[@]}" | sed 's/ --settings {.*//'"#;
    claude::stand_in(f, &format!("{}{echo}", append("$T", &[claude::answer("a", 1, 2)])));
}

#[test]
fn every_spelling_of_continue_names_the_earlier_session() {
    let f = Fixture::new();
    echoing_claude(&f);
    f.run(&["claude", "-p", "first"]).ok();
    let id = text(&f.receipt()["native_session_ids"][0]).to_owned();
    f.sh(&[], "true").ok();
    f.run(&["claude", "--version"]).ok().prints("--version");
    for spelling in
        ["-p -c", "-pc", "-p --continue", "-p --resume ID", "-p --resume=ID", "-p -rID", "-pr ID"]
    {
        let line = format!("claude next {}", spelling.replace("ID", &id));
        f.run(&line.split(' ').collect::<Vec<_>>()).ok().prints(&format!("next -p --resume {id}"));
    }
    assert_eq!((f.sessions(), &f.receipt()["run"]), (3, &json!(8)));
    let prompt_only = f.run(&["claude", "-p", "--model", "-c", "--", "--continue"]).ok();
    assert!(prompt_only.stdout.starts_with("-p --model -c --session-id "));
}

#[test]
fn codex_is_given_the_id_in_the_place_that_it_expects() {
    let f = Fixture::new();
    let records =
        [codex::start(codex::ID, json!({"cwd": f.at("ws")})), vec![codex::complete()]].concat();
    codex::stand_in(&f, &format!("{}echo \"$*\" | sed 's/ -c .*//'", append("$T", &records)));
    f.run(&["codex", "exec", "first"]).ok();
    for (given, expected) in [
        ("resume -- exec next", "exec resume ID next"),
        ("resume -- -m x e --json next -i a.png", "-m x e --json resume ID next -i a.png"),
        ("resume -- exec -i a.png", "exec resume ID -i a.png"),
        ("resume", "resume ID --no-daemon"),
        ("codex exec resume --last next", "exec resume ID next"),
        ("codex exec resume --json ID next", "exec resume ID --json next"),
        ("codex resume --last", "resume ID --no-daemon"),
    ] {
        f.run(&given.replace("ID", codex::ID).split(' ').collect::<Vec<_>>())
            .ok()
            .prints(&expected.replace("ID", codex::ID));
    }
    assert_eq!(f.sessions(), 1);
}

#[test]
fn nothing_to_continue_is_an_error_and_never_a_new_session() {
    let f = Fixture::new();
    claude::stand_in(&f, "touch ran");
    codex::stand_in(&f, "touch ran");
    let elsewhere = with(claude::prompt("x"), json!({"cwd": "/another/project"}));
    f.write("home/.claude/projects/other/1234.jsonl", lines(&[elsewhere]));
    for args in [
        "claude -p -c",
        "claude --resume unknown",
        "codex exec resume --last",
        "codex exec resume a-name go",
        "resume",
        "claude --resume",
        "codex resume",
    ] {
        f.run(&args.split(' ').collect::<Vec<_>>()).refuses("session_not_found", "");
    }
    for args in [["claude", "-p", "--resume"], ["codex", "exec", "resume"]] {
        f.run(&args).refuses("invalid_arguments", "picker");
    }
    assert!(!f.exists("ws/ran") && f.sessions() == 0);
    f.run(&["claude"]).ok();
    f.run(&["resume"]).refuses("session_not_found", "holds no claude session");
}

#[test]
fn resume_keeps_the_options_unless_told_otherwise() {
    let f = Fixture::new();
    f.write("policy.toml", "extends = 'read-only'\nwrite = ['../outside']\nenv = ['KEPT=yes']");
    f.sh(&["--policy", "../policy.toml", "--label", "a=1"], "touch ~/kept").ok();
    f.write("policy.toml", "extends = 'workspace'");
    let probe =
        "ls ~; echo $KEPT; echo >../outside/x && echo outside; echo >x && echo workspace; :";
    f.run(&["resume", "--label", "b=2", "--", "-c", probe]).ok().prints("kept\nyes\noutside");
    assert_eq!(f.denials(), ["write ws/x 1"]);
    assert_eq!(f.receipt()["labels"], json!({"a": "1", "b": "2"}));
    // A wider run gets a new HOME, and a narrower one keeps it.
    let again = format!("{probe}; touch ~/kept");
    f.run(&["resume", "-w", ".", "--", "-c", &again]).ok().prints("yes\noutside\nworkspace");
    f.run(&["resume", "--policy", "read-only"]).ok().prints("kept");
    assert_eq!(f.denials(), ["write outside/x 1", "write ws/x 1"]);
    table(&f, &[], &[("ls ~", Works), ("ls ~/kept", Fails("No such file"))]);
}

#[test]
fn a_session_runs_one_run_at_a_time() {
    let f = Fixture::new();
    let mut run = f.start(&["run", "bash", "-c", "echo $STOCKADE_SESSION; read -r"]);
    let id = run.line();
    for command in ["resume", "rm", "show"] {
        f.run(&[command, &id]).refuses("session_busy", &id);
    }
    assert_eq!(f.json(&["list"])[0]["running"], true);
    run.send("\n");
    run.finish().ok();
    f.run(&["resume", &id, "--", "-c", "true"]).ok();
}

#[test]
fn a_refused_resume_leaves_the_session_as_it_was() {
    let mut f = Fixture::new();
    f.sh(&[], "true").ok();
    let before = f.receipt();
    f.deny_calls(&["landlock_restrict_self=1"]);
    f.run(&["resume", "--label", "a=1"]).refuses("launch_failed", "Landlock");
    f.through.clear();
    assert_eq!(f.receipt(), before);
    f.run(&["resume"]).ok();
    assert_eq!((&f.receipt()["run"], &f.receipt()["labels"]), (&json!(2), &json!({})));
}

#[test]
fn the_clis_own_continue_leaves_the_sessions_options_alone() {
    let f = Fixture::new();
    f.write("home/.claude/settings.json", "personal");
    claude::stand_in(
        &f,
        &format!(
            "{}echo >file && cat ~/.claude/settings.json; :",
            append("$T", &[claude::answer("a", 1, 2)])
        ),
    );
    f.run(&["--policy", "read-only", "claude", "-p"])
        .ok()
        .prints("")
        .says("file: Permission denied");
    f.run(&["claude", "-pc"]).ok().prints("").says("under the policy `read-only`");
    f.run(&["--policy", "workspace", "claude", "-pc"]).ok().prints("personal");
    f.run(&["claude", "--version"]).ok();
    f.run(&["resume", "--", "-p"]).ok().prints("").says("file: Permission denied");

    let clean = ["--policy", "ci", "--network", "open"];
    f.run(&[&["resume"], &clean[..]].concat()).refuses("invalid_arguments", "your CLI settings");
    let id = f.receipt()["native_session_ids"].clone();
    f.run(&[&clean[..], &["claude", "-pc"]].concat())
        .prints("")
        .says("settings.json: No such file");
    assert_eq!((&f.receipt()["native_session_ids"], &f.receipt()["run"]), (&id, &json!(1)));
}
