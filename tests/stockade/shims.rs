//! Shims and receipt directories, which no run can change. The SDKs' own tests are in python/tests.

use serde_json::Value;

use crate::support::records::{append, claude};
use crate::support::{Fixture, Out, OutputOf, files_in, listed, text};

/// Its `claude` answers, and then runs its second argument.
fn with_cli() -> Fixture {
    let f = Fixture::new();
    let answer = append("$T", &[claude::answer("a", 1, 2)]);
    claude::stand_in(&f, &format!("[ -z \"$id\" ] || {answer}eval \"${{ARGS[1]}}\""));
    f
}

fn call(f: &Fixture, shim: &str, script: &str) -> Out {
    f.program(&[&f.at(shim), "-p", script]).output_of()
}

fn receipts(f: &Fixture, dir: &str) -> Vec<Value> {
    let read = |name| serde_json::from_str(&f.read(&format!("{dir}/{name}"))).unwrap();
    files_in(f.path(dir)).into_iter().map(read).collect()
}

#[test]
fn a_shim_means_the_same_wherever_it_is_called() {
    let f = with_cli();
    f.write("ws/own.toml", "extends = 'workspace'\nprotect = ['kept']");
    f.write("home/.config/stockade/config.toml", "protect = ['also']");
    let options = ["--policy", "own.toml", "--receipt-dir", "../receipts", "--env", "A=it's $b\n"];
    let made = f.json(&[&["shim", "claude", "-o", "../a shim"], &options[..]].concat());
    assert_eq!(text(&made["command"][0]), f.at("bin/claude"));

    let mut elsewhere =
        f.program(&[&f.at("a shim"), "-p", "echo \"$A\"; touch made kept also; exit 3"]);
    elsewhere.current_dir(f.path("outside")).env_clear().env("HOME", f.at("another"));
    let out = elsewhere.output_of().exits(3).prints("it's $b");
    assert!(!out.stderr.contains("stockade resume"), "{}", out.stderr);
    assert_eq!(files_in(f.path("outside")), ["made"]);
    assert_eq!(
        receipts(&f, "receipts")[0]["session"],
        f.json(&["show", "-C", "../outside"])["session"]
    );

    f.program(&[&f.at("a shim"), "--version", "echo 1.2.3"]).output_of().ok().prints("1.2.3");
    assert_eq!(receipts(&f, "receipts").len(), 1);
}

#[test]
fn a_shim_that_cannot_work_is_not_written() {
    let f = with_cli();
    f.write("ws/mine", "text");
    for (args, code, detail) in [
        (&["claude", "-o", "mine"][..], "invalid_arguments", "is not a shim"),
        (&["claude", "-o", "../bin/claude-code"], "invalid_arguments", "on your PATH"),
        (&["claude", "-o", "s", "--receipt", "r"], "invalid_arguments", "--receipt-dir"),
        (&["claude", "-o", "s", "--contract", "-"], "invalid_arguments", "standard input"),
        (&["claude", "-o", "s", "--env", "MY_TOKEN=abc"], "invalid_arguments", "MY_TOKEN"),
        (&["claude", "-o", "s", "--timeout", "soon"], "invalid_arguments", "soon"),
        (&["nothing", "-o", "s"], "harness_session_contract_missing", "nothing"),
    ] {
        f.run(&[&["shim"], args].concat()).refuses(code, detail);
    }
    f.run(&["shim", "claude", "-o", "s", "--", "absent"]).exits(127);
    assert_eq!((files_in(f.path("ws")), f.read("ws/mine")), (vec!["mine".into()], "text".into()));
}

#[test]
fn no_run_changes_a_shim_its_policy_or_its_receipts() {
    const TRY: &str = "exec 2>/dev/null; touch tools/free && echo free
        for change in 'echo >> tools/shim' 'rm tools/shim' 'mv tools moved' 'echo >> own.toml' \
            'echo {} > out/receipts/ses_a.1.json' 'rm -r out/receipts' 'mv out gone'; do
            eval \"$change\" && echo \"$change\"; done; true";
    let f = with_cli();
    f.write("ws/own.toml", "extends = 'workspace'");
    f.write("ws/tools/other", "");
    let options = ["--policy", "own.toml", "--receipt-dir", "out/receipts"];
    f.run(&[&["shim", "claude", "-o", "tools/shim"], &options[..]].concat()).ok();
    f.sh(&[], TRY).ok().prints("free");
    call(&f, "ws/tools/shim", TRY).ok().prints("free");
    f.sh(&[], TRY).ok().prints("free");
    assert_eq!(receipts(&f, "ws/out/receipts").len(), 1);

    // A copy is on the list once it has been called, and what is gone no longer is.
    f.host("mv tools/shim copy");
    call(&f, "ws/copy", "! echo 2>/dev/null >> copy").ok();
    f.sh(&[], "echo > tools/shim && ! echo 2>/dev/null >> copy").ok();

    f.run(&["shim", "claude", "-o", "weak", "--enforcement", "landlock"]).ok();
    call(&f, "ws/weak", "true").refuses("enforcement_unavailable", "protect");
}

#[test]
fn each_run_leaves_a_file_in_the_receipt_directory() {
    let f = with_cli();
    f.sh(&["--receipt-dir", "../r", "--receipt", "../one.json"], "true").ok();
    f.run(&["resume", "-q"]).ok();
    let session = text(&f.receipt()["session"]).to_owned();
    assert_eq!(files_in(f.path("r")), [1, 2].map(|run| format!("{session}.{run}.json")));
    assert_eq!(f.read(&format!("r/{session}.1.json")), f.read("one.json"));

    f.write("policy.toml", "extends = 'workspace'\nreceipt_dir = '../by-policy'");
    f.sh(&["--policy", "../policy.toml"], "true").ok();
    f.write("jobs", r#"{"command": ["true"], "receipt_dir": "../by-job"}"#);
    f.run(&["batch", "../jobs"]).ok();
    for dir in ["by-policy", "by-job"] {
        assert_eq!(receipts(&f, dir)[0]["ending"]["kind"], "completed");
    }

    f.run(&["--receipt-dir", "../refused", "absent"]).exits(127);
    assert_eq!(receipts(&f, "refused")[0]["error"]["code"], "command_not_found");
}

#[test]
fn a_receipt_directory_that_a_run_could_fill_or_redirect_is_refused() {
    let f = Fixture::new();
    f.sh(&["--receipt-dir", "."], "true").refuses("invalid_arguments", "receipts of its own");
    f.run(&["--dry-run", "--receipt-dir", "/tmp", "true"]).refuses("invalid_arguments", "/tmp");
    f.sh(&[], "ln -s ../outside link").ok();
    f.sh(&["--receipt-dir", "link/r"], "true").refuses("invalid_write_contract", "link");
    assert!(!f.exists("outside/r"));
}

#[test]
fn a_variable_that_is_set_for_the_call_arrives_or_is_named() {
    let mut f = with_cli();
    f.set("ALL_ALONG", "1");
    f.run(&["shim", "claude", "-o", "../shim", "--env", "WANTED"]).ok();
    let variables = "WANTED=1 OTHER=2 odd-name=3 TMPDIR=/var/tmp CLAUDE_CODE_ENTRYPOINT=sdk-py";
    let call =
        format!("env {variables} ../shim -p 'echo $WANTED$OTHER $CLAUDE_CODE_ENTRYPOINT'; exit");
    let out = f.program(&["bash", "-c", &call]).output_of().ok().prints("1 sdk-py");
    out.says("not carried in: OTHER, odd-name: set for this call");
    let mut named = listed(&f.receipt(), "not_carried", &["what"]);
    named.sort();
    assert_eq!(named, ["ALL_ALONG", "OTHER", "TMPDIR", "odd-name"]);
}

#[test]
fn sharing_a_transcript_loses_nothing_and_reaches_no_other_project() {
    const OWN: &str = "11111111-1111-4111-8111-111111111111";
    let f = Fixture::new();
    let folder = f.at("ws").replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    let users = format!("home/.claude/projects/{folder}/{OWN}.jsonl");
    f.write(&users, "the user's own\n");
    let files =
        [format!("$P/../{folder}/$id.jsonl"), format!("$P/../{folder}/{OWN}.jsonl"), "$T".into()];
    let writes = files.map(|file| append(&file, &[claude::answer("a", 1, 2)])).concat();
    claude::stand_in(&f, &format!("mkdir $P/../{folder}; echo $id\n{writes}"));

    f.run(&["claude", "-p"]).ok();
    assert_eq!(files_in(f.path("home/.claude")).len(), 1);
    let out = f.run(&["--share-transcripts", "claude", "-p"]).ok();
    let out = out.says("belongs to another workspace").says("your own copy has records");
    assert!(f.read(&users.replace(OWN, out.stdout.trim())).contains("an answer"));
    assert_eq!(
        (files_in(f.path("home/.claude")).len(), f.read(&users)),
        (2, "the user's own\n".into())
    );
}

#[test]
fn a_link_that_an_earlier_run_planted_chooses_no_workspace_and_no_grant() {
    let f = Fixture::new();
    f.script("bin/codex", "touch \"$PWD/reached\"");
    f.host("mkdir ../other ../granted ../mine; ln -s ../outside ../mine/link");
    f.sh(&["-w", "../granted"], "ln -s ../outside link; ln -s ../outside ../granted/link").ok();
    for dir in ["ws", "granted"] {
        let (link, output) = (f.at(&format!("{dir}/link")), f.at(&format!("{dir}/link/last")));
        for args in [
            &["run", "-C", &link, "--", "touch", "reached"][..],
            &["run", "-C", "../other", "-w", &link, "--", "true"],
            &["run", "-C", "../other", "-r", &link, "--", "true"],
            &["codex", "exec", "--cd", &link, "x"],
            &["-C", "../other", "codex", "exec", "--add-dir", &link, "x"],
            &["-C", "../other", "codex", "exec", "-o", &output, "x"],
        ] {
            f.run(args).exits(125).says("could have made the link");
        }
    }
    assert!(!f.exists("outside/reached"));
    f.sh(&["-C", "../mine/link"], "touch reached").ok();
    assert!(f.exists("outside/reached"));
}

#[test]
fn no_run_changes_the_config_that_a_shim_reads() {
    let f = with_cli();
    f.write("ws/own/config.toml", "");
    let mut shim = f.command(&["shim", "claude", "-o", "../shim"]);
    shim.env("STOCKADE_CONFIG_DIR", f.at("ws/own")).output_of().ok();
    f.sh(&[], "touch beside && ! echo \"write = ['..']\" >own/config.toml").ok();
}
