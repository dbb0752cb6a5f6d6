//! Harness contracts: their checks before a launch, their pins, and `harness check`.

mod conformance;
mod other_clis;
mod providers;

use serde_json::{Value, json};

use crate::support::records::{append, claude, codex};
use crate::support::{Fixture, text};

const DISABLED: &str = "harness_session_persistence_disabled";

fn with_stand_ins() -> Fixture {
    let f = Fixture::new();
    claude::stand_in(&f, "touch ran");
    codex::stand_in(&f, "touch ran");
    f
}

fn argv(f: &Fixture, args: &[&str]) -> Vec<String> {
    serde_json::from_str::<Value>(
        &f.run(&[&["run", "--dry-run", "--json"], args].concat()).ok().stdout,
    )
    .unwrap()["argv"]
        .as_array()
        .unwrap()
        .iter()
        .map(|arg| text(arg).to_owned())
        .collect()
}

fn version_1() -> Value {
    json!({
        "version": 1, "cliVersion": "1.0",
        "stores": [{"root": ".claude/projects", "files": ["*/{id}.jsonl"], "write": "jsonl-append", "shared": false, "format": "claude-code.projects-jsonl"}],
        "identity": {"kind": "pre-minted", "args": ["--session-id", "{id}"]},
        "resume": {"kind": "args", "args": ["--resume", "{id}"]},
        "forbiddenArgs": ["--forget"],
        "storeEnv": {"MY_HOME": ".claude", "--store": ".claude/projects"},
        "evidence": {"servedModel": "provider-response", "usage": "per-response", "endingError": "session-record"},
    })
}

#[test]
fn whatever_turns_the_record_off_is_refused_and_named() {
    let mut f = with_stand_ins();
    f.set("CODEX_HOME", f.at("outside"));
    f.write("policy.toml", "args.codex = ['--ephemeral']");
    for (args, token, origin) in [
        ("claude -p --no-session-persistence", "--no-session-persistence", "the arguments"),
        ("claude --teleport=x", "--teleport", "the arguments"),
        ("claude purge", "purge", "the arguments"),
        ("claude --session-id=1234", "--session-id", "the arguments"),
        ("claude --resume /dir/x.jsonl", "/dir/x.jsonl", "outside the store"),
        ("codex exec --ephemeral", "--ephemeral", "the arguments"),
        ("--policy ../policy.toml codex exec", "--ephemeral", "the policy"),
        (
            "--env CLAUDE_CODE_SKIP_PROMPT_HISTORY=yes claude",
            "CLAUDE_CODE_SKIP_PROMPT_HISTORY",
            "--env",
        ),
        ("--env CLAUDE_CONFIG_DIR=.claude claude", "CLAUDE_CONFIG_DIR", "--env"),
        ("--env CODEX_HOME codex", "CODEX_HOME", "--env"),
        ("--env HOME=/tmp codex", "HOME", "--env"),
    ] {
        f.run(&args.split(' ').collect::<Vec<_>>()).refuses(DISABLED, token).says(origin);
    }
    f.run(&["claude", "--model"]).refuses("invalid_arguments", "--model");
    assert!(!f.exists("ws/ran") && f.sessions() == 0);
    f.run(&["--env", "CLAUDE_CONFIG_DIR=", "claude", "-p", "purge"]).ok();
    f.run(&["codex", "exec", "delete"]).ok();
}

#[test]
fn pins_are_merged_with_the_users_settings_and_come_last() {
    let f = with_stand_ins();
    let mine =
        r#"--settings={"model":"mine","env":{"A":"1","CLAUDE_CODE_SKIP_PROMPT_HISTORY":"1"}}"#;
    let args = argv(&f, &["claude", "--settings", "{}", mine, "--", "prompt"]);
    assert_eq!(args.iter().filter(|arg| arg.starts_with("--settings")).count(), 1);
    assert_eq!(args[args.len() - 2..], ["--", "prompt"]);
    let merged: Value = serde_json::from_str(&args[args.len() - 3]).unwrap();
    assert_eq!(
        [&merged["model"], &merged["env"]["A"], &merged["env"]["CLAUDE_CODE_SKIP_PROMPT_HISTORY"]],
        ["mine", "1", "0"]
    );

    let args = argv(
        &f,
        &["codex", "-cmodel=mine", "exec", "--config= experimental_thread_store.type = in_memory"],
    );
    assert!(args.contains(&"-cmodel=mine".into()));
    assert!(args.iter().rfind(|arg| arg.contains("thread_store")).unwrap().contains("local"));
}

#[test]
fn the_inner_sandbox_is_off_only_when_ours_is_on() {
    let f = Fixture::new();
    codex::stand_in(
        &f,
        r#"[[ "$*" == *danger-full-access* ]] || { echo inner; exit; }; echo >file && echo wrote"#,
    );
    f.run(&["codex", "exec"]).prints("wrote");
    assert_eq!(f.receipt()["enforcement"]["inner_sandbox"], "off");
    f.run(&["--enforcement", "none", "--unattended", "codex", "exec"]).prints("inner");
    assert!(f.receipt()["enforcement"]["inner_sandbox"].is_null());
    assert!(
        argv(&f, &["--enforcement", "none", "codex", "--sandbox=read-only"])
            .contains(&"--sandbox=read-only".into())
    );
    f.run(&["codex", "--approve-for-me"]).refuses("enforcement_unavailable", "--approve-for-me");

    for spelling in ["--sandbox=read-only", "-sread-only", "-csandbox_mode=\"read-only\""] {
        f.run(&["codex", "exec", spelling]).prints("").says("read-only");
        assert_eq!(f.denials(), ["write ws/file 1"]);
    }
    for file in ["ws/.codex/config.toml", "home/.codex/mine.config.toml", "home/.codex/config.toml"]
    {
        f.host("rm -rf .codex ~/.codex");
        f.write(file, "sandbox_mode = 'read-only'");
        f.run(&["codex", "exec", "-p", "mine"]).prints("");
        assert_eq!(f.denials(), ["write ws/file 1"]);
    }
    f.run(&["codex", "exec", "-s", "workspace-write"]).prints("wrote");
}

#[test]
fn wrappers_keep_their_own_arguments() {
    let f = with_stand_ins();
    f.script("bin/npx", "");
    let args = argv(
        &f,
        &["--harness", "claude", "npx", "-y", "-c", "@anthropic-ai/claude-code@2.1", "-p"],
    );
    assert_eq!(
        args[..6],
        ["npx", "-y", "-c", "@anthropic-ai/claude-code@2.1", "-p", "--session-id"]
    );
    assert_eq!(
        argv(&f, &["--harness", "claude", "sh", "-c", "script"])[..4],
        ["sh", "-c", "script", "--session-id"]
    );
    assert_eq!(
        argv(&f, &["--harness", "none", "claude", "--no-session-persistence"]),
        ["claude", "--no-session-persistence"]
    );
    assert_eq!(
        argv(&f, &["--harness", "codex", "true", "exec", "codex"])
            .iter()
            .filter(|arg| *arg == "--no-daemon")
            .count(),
        0
    );
    f.run(&["run", "--harness", "unheard-of", "true"])
        .refuses("harness_session_contract_missing", "unheard-of");
    f.run(&["--require-conformance", "claude"]).refuses("harness_conformance_missing", "claude");
}

#[test]
fn a_version_1_contract_runs_and_its_store_flags_are_checked() {
    let f = Fixture::new();
    claude::stand_in(&f, &append("$T", &[claude::answer("a", 5, 6)]));
    f.write("home/.config/stockade/harnesses/mine.json", version_1().to_string());
    f.link("bin/mine", "claude");
    f.run(&["mine"]).ok();
    let receipt = f.receipt();
    assert_eq!(
        [&receipt["harness"]["name"], &receipt["models"][0]["source"]],
        ["mine", "provider-response"]
    );
    let listed = f.json(&["harness", "list"]);
    let mine = listed.as_array().unwrap().iter().find(|row| row["name"] == "mine").unwrap();
    assert_eq!(mine["formats"], json!(["claude-code.projects-jsonl"]));

    let store = format!("{}/.claude/projects", text(&receipt["paths"]["home"]));
    f.run(&["resume", "--", "--store", &format!("{store}/../projects/")]).ok();
    for args in
        [&["--store", "relative"][..], &[&format!("--store={store}/other")], &["--forget=1"]]
    {
        f.run(&[&["resume", "--"], args].concat()).refuses(DISABLED, "the arguments");
    }
}

#[test]
fn a_first_event_that_never_comes_fails_the_run() {
    let f = Fixture::new();
    let mut contract = version_1();
    contract["identity"] = json!({"kind": "first-event", "event": "started", "deadlineMs": 200});
    f.write("slow.json", contract.to_string());
    f.run(&["run", "--harness", "../slow.json", "sleep", "100"])
        .refuses("native_session_id_unobserved", "deadline");
    assert_eq!(f.receipt()["evidence"]["status"], "missing");
}

#[test]
fn check_reports_every_problem() {
    let f = Fixture::new();
    for name in ["claude", "codex"] {
        f.write("copy.toml", f.run(&["harness", "show", name]).ok().stdout);
        f.run(&["harness", "check", "../copy.toml"]).ok();
    }
    let mut contract = version_1();
    let store = |root: &str| {
        crate::support::records::with(version_1()["stores"][0].clone(), json!({"root": root}))
    };
    contract["stores"] =
        json!([store("/abs"), store("../up"), store("."), store("a//b"), store("a"), store("b")]);
    contract["stores"][4]["files"] = json!([]);
    contract["stores"][4]["format"] = json!("new");
    contract["stores"][5]["files"] = json!(["*.jsonl"]);
    (contract["version"], contract["cliVersion"]) = (json!(2), json!(" "));
    (contract["identity"]["args"], contract["resume"]["args"]) = (json!(["--id"]), json!([]));
    contract["storeEnv"]["MY_HOME"] = json!("../elsewhere");
    f.write("bad.json", contract.to_string());
    let mut out = f
        .run(&["harness", "check", "../bad.json"])
        .refuses("invalid_harness_contract", "12 problems");
    for problem in [
        "version:",
        "cliVersion:",
        "is absolute",
        "escapes HOME",
        "HOME itself",
        "not normalised",
        "stores[4].format",
        "one glob",
        "per-session glob",
        "identity.args",
        "resume.args",
        "storeEnv.MY_HOME",
    ] {
        out = out.says(problem);
    }
    contract["identity"] = json!({"kind": "first-event", "event": "e", "deadlineMs": 0});
    f.write("bad.json", contract.to_string());
    assert!(
        f.run(&["harness", "check", "--json", "../bad.json"])
            .exits(125)
            .stdout
            .contains("identity.deadlineMs")
    );
}
