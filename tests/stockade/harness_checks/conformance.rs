//! `harness verify`, and what runs make of conformance receipts.

use serde_json::{Value, json};

use crate::support::model::Model;
use crate::support::records::{append, claude, codex, with};
use crate::support::{Fixture, Who, files_in, listed, text};

const MISSING: &str = "harness_conformance_missing";

fn row(f: &Fixture, name: &str) -> Value {
    let rows = f.json(&["harness", "list"]);
    rows.as_array().unwrap().iter().find(|row| row["name"] == name).unwrap().clone()
}

/// A `claude` that gives `version` when it is asked and in its transcript.
fn claude_of(f: &Fixture, version: &str) {
    let record = with(claude::answer("a", 1, 2), json!({"version": version}));
    let asked =
        format!("touch ran; [ ${{ARGS[0]}} = --version ] && exec echo '{version} (Claude Code)'");
    claude::stand_in(f, &format!("{asked}\n{}", append("$T", &[record])));
}

#[test]
fn the_real_clis_are_verified() {
    let (f, _proxy) = Model::start(Who::Caller);
    for name in ["claude", "codex"] {
        let receipt = f.json(&["harness", "verify", name, "-o", "../receipt.json"]);
        let passed =
            ["tool_call", "resume", "provider_error", "kill"].map(|it| format!("{it} passed"));
        assert_eq!(listed(&receipt, "steps", &["step", "status"]), passed);
        assert_eq!(receipt["cli_version"], row(&f, name)["cli_version"]);
        assert!(listed(&receipt["steps"][0], "checks", &["name"]).contains(&"notes".into()));
        assert!(!f.read("receipt.json").contains('/') && !f.exists("state"));
    }
}

#[test]
fn the_shipped_receipts_cover_the_versions_that_the_contracts_name() {
    let f = Fixture::new();
    for row in f.json(&["harness", "list"]).as_array().unwrap() {
        let can_be_run =
            f.json(&["harness", "show", text(&row["name"])])["verify"]["args"] != json!([]);
        let expected = match can_be_run {
            true => json!(["verified", [row["cli_version"]]]),
            false => json!(["unverified", []]),
        };
        assert_eq!(json!([row["conformance"], row["verified_versions"]]), expected, "{row}");
    }
}

#[test]
fn a_run_is_verified_only_for_a_covered_version_and_contract() {
    let f = Fixture::new();
    let covered = row(&f, "claude")["cli_version"].clone();
    let conformance = |args: &[&str]| {
        f.run(&[args, &["claude", "-p"]].concat()).ok();
        f.receipt()["harness"]["conformance"].clone()
    };
    claude_of(&f, "0.0.1");
    f.run(&["--require-conformance", "claude", "-p"]).refuses(MISSING, "claude 0.0.1");
    assert!(!f.exists("ws/ran") && f.sessions() == 0);
    assert_eq!(conformance(&[]), "unverified");
    claude_of(&f, text(&covered));
    assert_eq!([conformance(&[]), conformance(&["--require-conformance"])], ["verified"; 2]);

    f.write("own.toml", f.run(&["harness", "show", "claude"]).stdout.replace("\"purge\"", ""));
    assert_eq!(conformance(&["--harness", "../own.toml"]), "unverified");
    f.run(&["--require-conformance", "--harness", "../own.toml", "claude"])
        .refuses(MISSING, "contract");
    f.run(&["run", "--require-conformance", "true"]).refuses(MISSING, "no harness");
}

#[test]
fn the_version_that_began_a_session_does_not_verify_its_resumption() {
    let f = Fixture::new();
    let version = row(&f, "codex")["cli_version"].clone();
    let start = append("$T", &codex::start(codex::ID, json!({"cli_version": version})));
    let turn = append("$T", &[codex::complete()]);
    let asked = format!("[ $1 = --version ] && exec echo codex-cli {}", text(&version));
    codex::stand_in(&f, &format!("{asked}\n[ -e $T ] || {start}{turn}"));
    for (args, expected) in [
        (&["codex", "exec"][..], "verified"),
        (&["resume", "--", "exec"], "unverified"),
        (&["resume", "--require-conformance", "--", "exec"], "verified"),
    ] {
        f.run(args).ok();
        assert_eq!(f.receipt()["harness"]["conformance"], expected, "{args:?}");
    }
}

#[test]
fn a_cli_whose_store_is_wrong_fails_and_loses_its_cover() {
    let f = Fixture::new();
    claude_of(&f, text(&row(&f, "claude")["cli_version"]));
    let out = f.run(&["harness", "verify", "claude"]).refuses(MISSING, "does not keep");
    assert!(out.stdout.contains("store_usage: responses 1, input 1,"), "{out:?}");
    assert!(out.stdout.contains("notes: the model was told of a refusal: false"), "{out:?}");
    assert_eq!(files_in(f.path("home/.config/stockade/conformance")).len(), 1);
    assert_eq!(row(&f, "claude")["conformance"], "unverified");
    f.run(&["harness", "verify", "forge"]).refuses("invalid_harness_contract", "[verify]");
}

#[test]
fn a_receipt_of_the_users_covers_their_contract_until_it_changes() {
    let (f, _proxy) = Model::start(Who::Caller);
    let contract = f
        .run(&["harness", "show", "claude"])
        .stdout
        .replace("[verify]", "[verify]\nneeds_account = ['resume', 'provider_error', 'kill']");
    let file = "home/.config/stockade/harnesses/claude.toml";
    f.write(file, &contract);
    assert_eq!(row(&f, "claude")["conformance"], "unverified");
    let receipt = f.json(&["harness", "verify", "claude"]);
    assert_eq!(listed(&receipt, "steps", &["status"]), ["passed", "not_run", "not_run", "not_run"]);
    f.run(&["--require-conformance", "claude", "-p", "hi"]).ok();
    assert_eq!(f.receipt()["harness"]["conformance"], "verified");
    f.write(file, contract + "\n");
    assert_eq!(row(&f, "claude")["conformance"], "unverified");
}

#[test]
fn a_fixed_temporary_directory_is_granted_unless_it_is_a_link() {
    let f = Fixture::new();
    let stem = f.at("-locks").replace("/-", "-");
    let dir = format!("{stem}-{}", nix::unistd::geteuid());
    let contract = f.run(&["harness", "show", "sidecar-message"]).stdout;
    f.write("own.toml", format!("fixed_temp_dirs = ['{stem}-{{uid}}']\n{contract}"));
    let write =
        || f.sh(&["--harness", "../own.toml"], &format!("mkdir -p {dir} && touch {dir}/lock"));
    write().ok();
    std::fs::remove_dir_all(&dir).unwrap();
    std::os::unix::fs::symlink(f.path("outside"), &dir).unwrap();
    let out = write();
    std::fs::remove_file(&dir).unwrap();
    out.exits(1).says("Permission denied");
    assert!(!f.exists("outside/lock"));
}

#[test]
fn doctor_lists_only_the_other_clis_that_are_installed() {
    let mut f = Fixture::new();
    f.limit_path(&[]);
    f.script("bin/pi", "");
    let names = listed(&json!({"checks": f.json(&["doctor"])}), "checks", &["name"]);
    let has = ["claude", "codex", "pi", "gemini"].map(|name| names.contains(&name.into()));
    assert_eq!(has, [true, true, true, false]);
}
