//! `verify` on stored sessions, and `--sign-key`.

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::support::records::{append, claude, lines};
use crate::support::{Fixture, OutputOf, Running, Who, files_in, listed, text, tools};

pub fn seeded(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(7);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

/// Makes `~/.ssh/NAME`, lists it in `NAME.signers`, and returns the key's path.
pub fn key(f: &Fixture, name: &str) -> String {
    f.host(&format!(
        "mkdir -p ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/{name}
         echo {name}@example.com $(cat ~/.ssh/{name}.pub) >../{name}.signers"
    ));
    f.at(&format!("home/.ssh/{name}"))
}

/// A session of two runs with transcripts, changes and refusals. Returns its directory.
pub fn two_runs(f: &Fixture, options: &[&str]) -> String {
    let answer = append("$T", &[claude::prompt("a question"), claude::answer("one", 5, 6)]);
    claude::stand_in(f, &format!("echo more >>file; echo no >../outside/file\n{answer}"));
    f.write("ws/file", "before\n");
    f.run(&[&["-q"], options, &["claude", "-p"]].concat()).ok();
    f.run(&["resume", "-q", "--", "-p"]).ok();
    f.at(&format!("state/sessions/{}", text(&f.receipt()["session"])))
}

/// The problems of a verification that must fail, as `RUN CODE FILE`.
#[track_caller]
pub fn problems(f: &Fixture, args: &[&str]) -> Vec<String> {
    let out = f.run(&[&["verify", "--json"], args].concat()).exits(1);
    let report: Value = serde_json::from_str(&out.stdout).unwrap();
    let of_run = |run: &Value| {
        let found = listed(run, "problems", &["code", "file"]);
        found.iter().map(|problem| format!("{} {problem}", run["run"])).collect::<Vec<_>>()
    };
    report["runs"].as_array().unwrap().iter().flat_map(of_run).collect()
}

#[test]
fn any_change_to_any_file_fails() {
    let f = Fixture::new();
    let runs = two_runs(&f, &["--sign-key", &key(&f, "ci")]) + "/runs";
    let files = files_in(&runs);
    let check = |file: &String, change: &dyn Fn(&mut Vec<u8>)| {
        let path = Path::new(&runs).join(file);
        let before = fs::read(&path).unwrap();
        let mut after = before.clone();
        change(&mut after);
        fs::write(&path, &after).unwrap();
        let (run, name) = file.split_once('/').unwrap();
        let name = if name.starts_with("receipt.") { "receipt.json" } else { name };
        assert!(problems(&f, &[]).contains(&format!("{run} changed {name}")), "{file}");
        fs::write(&path, before).unwrap();
    };
    files.iter().for_each(|file| check(file, &|bytes| bytes.push(b'\n')));
    let property = |(file, at, flip, cuts): (Index, Index, u8, bool)| {
        check(file.get(&files), &|bytes| match (bytes.len(), cuts) {
            (0, _) => bytes.push(flip),
            (length, true) => bytes.truncate(at.index(length)),
            (length, false) => bytes[at.index(length)] ^= flip,
        });
        Ok(())
    };
    let cases = (any::<Index>(), any::<Index>(), 1..=255u8, prop::bool::weighted(0.2));
    seeded(80).run(&cases, property).unwrap();
    assert_eq!(f.json(&["verify"])["runs"].as_array().unwrap().len(), 2);
}

#[test]
fn what_is_added_removed_swapped_or_relinked_is_named() {
    let f = Fixture::new();
    let dir = two_runs(&f, &[]);
    let id = dir.rsplit('/').next().unwrap();
    // Neither of these may leave a trace among the evidence.
    ["diff", "undo"].iter().for_each(|command| drop(f.run(&[command]).ok()));
    assert!(f.run(&["verify"]).ok().stdout.contains("can forge all of it"));
    f.host(&format!("cp -a {dir} ../kept"));
    let reseal = "sha256sum receipt.json >receipt.sha256";
    for (change, expected) in [
        ("touch 2/evidence/more", "2 added evidence/more"),
        ("echo '{}' >1/diff.json", "1 added diff.json"),
        ("rm 1/journal.jsonl", "1 missing journal.jsonl"),
        (
            "cd 1; mkdir withheld; mv run.json withheld/$(sha256sum <run.json | cut -c-64)",
            "1 missing run.json",
        ),
        ("rm 2/run.json", "2 missing run.json"),
        ("rm 2/receipt.sha256", "2 missing receipt.sha256"),
        ("rm 1/receipt.json", "1 missing receipt.json"),
        ("rm 2/receipt.*; echo >>2/journal.jsonl", "2 replaced receipt.json"),
        ("rm 2/receipt.json; sed -i '$d' 2/events.jsonl", "2 replaced receipt.json"),
        ("rm -r 1", "1 missing receipt.json"),
        ("rm -r 1 2", "1 missing receipt.json"),
        ("mv 1 x; mv 2 1; mv x 2", "1 replaced receipt.json"),
        ("cp 1/events.jsonl 2/", "2 changed events.jsonl"),
        ("sed -i 2d 1/events.jsonl", "1 chain_broken events.jsonl"),
        ("mv 1/run.json ..; ln -s ../../run.json 1/", "1 replaced run.json"),
        ("mv 1/evidence ..; ln -s ../../evidence 1/", "1 replaced evidence"),
        ("mv 1 ..; ln -s ../1 .", "1 unreadable ."),
        ("rm 1/run.json; mkfifo 1/run.json", "1 unreadable run.json"),
        (&format!("cd 1; echo >>receipt.json; {reseal}"), "2 previous_run_changed receipt.json"),
        (
            &format!("cd 2; sed -i s/.seal.:/\\\"x\\\":/ receipt.json; {reseal}"),
            "2 unsealed receipt.json",
        ),
    ] {
        f.host(&format!("rm -r {dir}; cp -a ../kept {dir}; cd {dir}/runs; {change}"));
        let found = problems(&f, &[id]);
        assert!(found.contains(&expected.into()), "{change}: {found:?}");
    }
    f.run(&["verify", "ses_00000000"]).refuses("session_not_found", "ses_00000000");
    f.run(&["verify", "no.bundle"]).refuses("invalid_arguments", "no.bundle");
    f.run(&["verify", "--signers", "nowhere"]).refuses("invalid_arguments", "nowhere");
    let closed =
        format!("exec > >(true); wait $!; {} verify || echo $? >&2", tools::stockade().display());
    assert_eq!(f.program(&["bash", "-c", &closed]).output_of().stderr, "1\n");
}

#[test]
fn the_chain_and_the_digests_can_be_checked_with_sha256sum() {
    let f = Fixture::of(Who::User);
    f.sh(&["--events", "../events", "--receipt", "../receipt"], "echo >../outside/file; true").ok();
    let receipt = f.receipt();
    let dir = text(&receipt["paths"]["events"]).strip_suffix("/events.jsonl").unwrap();
    let run = |script: &str| f.host(&format!("cd {dir}; {script}"));
    run(&format!(
        "sha256sum -c receipt.sha256; cmp receipt.json {0}/receipt; cmp events.jsonl {0}/events",
        f.at("")
    ));
    let events = f.read("events");
    for (before, line) in events.lines().enumerate() {
        let line: Value = serde_json::from_str(line).unwrap();
        assert_eq!(line["prev"], run(&format!("head -n {before} events.jsonl | sha256sum"))[..64]);
    }
    assert_eq!(receipt["seal"]["events_head"], run("sha256sum events.jsonl")[..64]);
    let sealed = listed(&receipt["seal"], "files", &["sha256", "path"]).join("\n");
    assert!(
        run(&format!("sha256sum -c <<<'{}'", sealed.replace(' ', "  "))).contains("run.json: OK")
    );
    assert_eq!((events.lines().count(), run("find . -type f ! -perm 600")), (3, String::new()));
    assert_eq!(
        [&receipt["raw_captures"], &f.json(&["verify"])["status"]],
        ["unredacted", "intact"]
    );
}

#[test]
fn a_recovered_run_verifies_with_its_torn_line_and_is_not_signed() {
    let f = Fixture::new();
    let key = key(&f, "ci");
    claude::stand_in(&f, &(append("$T", &[claude::answer("one", 5, 6)]) + "echo up; read line"));
    let mut run = f.start(&["--sign-key", &key, "claude", "-p"]);
    run.line();
    f.run(&["verify"]).refuses("session_busy", "running");
    run.signal(Signal::SIGKILL);
    run.finish();
    f.host("cd ../state/sessions/*/runs/1; printf '{\"prev\":\"01' >>events.jsonl");
    let report = &f.json(&["verify"])["runs"][0];
    assert_eq!((&report["recovered"], &report["signature"]), (&json!(true), &Value::Null));
    assert!(f.receipt()["warnings"].to_string().contains("not signed"));
    assert_eq!(problems(&f, &["--signers", "../ci.signers"]), ["1 unsigned receipt.json"]);

    let mut next = f.start(&["resume", "--", "-p"]);
    next.line();
    assert_eq!(f.json(&["verify"])["running"], 2);
    next.send("\n");
    next.finish().ok();
    assert!(f.json(&["verify"])["runs"][1]["signature"].is_object());
}

#[test]
fn the_receipt_stays_small_with_thousands_of_files() {
    let f = Fixture::new();
    let many = r#"mkdir -p $P/$id/subagents; for n in {1..2500}; do echo '{}' >$P/$id/subagents/agent-$n.jsonl; done"#;
    claude::stand_in(&f, &(append("$T", &[claude::answer("one", 5, 6)]) + many));
    f.run(&["-q", "--receipt", "../receipt", "claude", "-p"]).ok();
    assert!(f.read("receipt").len() < 64 << 10);
    assert!(f.json(&["verify"])["runs"][0]["originals"].as_u64() > Some(2500));
    f.host("echo >>$(find ../state/sessions/*/runs -name agent-999.jsonl)");
    let found = problems(&f, &[]);
    assert!(found.len() == 1 && found[0].ends_with("agent-999.jsonl"), "{found:?}");
}

#[test]
fn ssh_keygen_accepts_the_signature_and_verify_says_whose_it_is() {
    let mut f = Fixture::of(Who::User);
    let (ci, other) = (key(&f, "ci"), key(&f, "other"));
    f.script("ws/bin/ssh-keygen", "touch ~/ran; exit 1");
    f.prepend_path(&f.at("ws/bin"));
    f.sh(&["--sign-key", &ci, "--receipt", "r.json"], "true").ok();
    let check =
        "-Y verify -f ../ci.signers -I ci@example.com -n stockade-receipt -s r.json.sig <r.json";
    let said = f.host(&format!("/usr/bin/ssh-keygen {check}"));
    let fingerprint = said.split_whitespace().next_back().unwrap();
    assert!(f.run(&["verify"]).ok().stdout.contains(fingerprint));
    f.run(&["resume"]).ok();
    assert_eq!(
        f.json(&["verify", "--signers", "../ci.signers"])["runs"][1]["signature"],
        json!({"key": fingerprint, "principal": "ci@example.com"})
    );
    f.run(&["resume", "--sign-key", &other]).ok();
    f.run(&["resume", "--sign-key", "none"]).ok();
    assert_eq!(
        problems(&f, &["--signers", "../ci.signers"]),
        ["3 untrusted_signer receipt.json.sig", "4 unsigned receipt.json"]
    );
    let dir = "cd ../state/sessions/*/runs; rm -rf 3 4 ../runs.json; cd 2";
    f.host(&format!(
        "{dir}; echo >>receipt.json; sha256sum receipt.json receipt.json.sig >receipt.sha256"
    ));
    assert_eq!(problems(&f, &[]), ["2 bad_signature receipt.json.sig"]);
    f.host("cd ../state/sessions/*/runs/2; rm *.sig; sha256sum receipt.json >receipt.sha256");
    assert_eq!(problems(&f, &[]), ["2 missing receipt.json.sig"]);
    assert!(!f.exists("home/ran"));
}

#[test]
fn a_key_that_is_bad_or_within_reach_is_refused_before_the_agent_starts() {
    let f = Fixture::new();
    let good = key(&f, "ci");
    f.host(
        "cp ~/.ssh/ci key; ln -s ~/.ssh/ci link; cd ~/.ssh; echo junk >junk; chmod 600 junk
         cp ci twice; ln twice again; ssh-keygen -q -t ed25519 -N a-passphrase -f locked
         ssh-keygen -q -s twice -I ci ci.pub",
    );
    let public = format!("{good}.pub");
    for (options, why) in [
        (&["~/.ssh/absent"][..], "No such file"),
        (&["~/.ssh/junk"], "cannot sign"),
        (&["~/.ssh/locked"], "passphrase"),
        (&["~/.ssh/twice"], "another name"),
        (&["key"], "could read"),
        (&["key", "--policy", "read-only"], "could read"),
        (&["link"], "could read"),
        (&[&good, "-r", "~/.ssh"], "could read"),
        (&[&public, "-r", &good], "could read"),
        (&["~/.ssh/ci-cert.pub", "-r", &good], "could read"),
    ] {
        f.sh(&[&["--sign-key"], options].concat(), "touch ran").refuses("signing_failed", why);
        assert!(!f.exists("ws/ran") && f.sessions() == 0);
    }
    f.write("ws/policy.toml", format!("version = 1\nsign_key = '{good}'"));
    f.sh(&["--policy", "policy.toml"], "true").refuses("invalid_policy", "sign_key");
}

#[test]
fn an_ssh_agent_signs_unless_the_agent_could_ask_it_too() {
    let mut f = Fixture::new();
    let (key, socket) = (key(&f, "ci"), f.at("outside/agent"));
    let mut agent = Running::of(f.program(&["ssh-agent", "-D", "-a", &socket]));
    agent.line();
    f.set("SSH_AUTH_SOCK", &socket);
    f.sh(&["--sign-key", &key, "--allow-socket", &socket], "true").ok();
    f.host("ssh-add -q ~/.ssh/ci; rm ~/.ssh/ci");
    let public = format!("{key}.pub");
    f.sh(&["--sign-key", &public], "true").ok();
    f.run(&["verify", "--signers", "../ci.signers"]).ok();
    f.sh(&["--sign-key", &public, "--allow-socket", &socket], "true")
        .refuses("signing_failed", "SSH agent");
}

#[test]
fn a_signature_that_fails_at_the_end_fails_the_run() {
    let f = Fixture::new();
    let (ci, other) = (key(&f, "ci"), key(&f, "other"));
    let mut run =
        f.start(&["-q", "--sign-key", &ci, "--receipt", "r", "sh", "-c", "echo up; read line"]);
    run.line();
    f.host(&format!("mv {other} {ci}; rm {ci}.pub"));
    run.send("\n");
    run.finish().refuses("signing_failed", "another key");
    assert!(f.read("ws/r").contains("signing_failed") && !f.exists("ws/r.sig"));
    assert_eq!(problems(&f, &["--signers", "../ci.signers"]), ["1 unsigned receipt.json"]);
}

#[test]
fn a_batch_signs_each_job_and_seals_its_streams() {
    let f = Fixture::new();
    let jobs = [
        json!({"command": ["sh", "-c", "echo out; echo err >&2"], "receipt": f.at("outside/r")}),
        json!({"command": ["perl", "-e", "truncate STDOUT, 1 << 40"]}),
    ];
    f.write("jobs", lines(&jobs));
    let summary = f.json(&["batch", "../jobs", "--sign-key", &key(&f, "ci")]);
    let [plain, sparse] = [0, 1].map(|job| text(&summary["jobs"][job]["session"]));
    let trusted = |id| f.json(&["verify", id, "--signers", "../ci.signers"])["runs"][0].clone();
    assert_eq!(
        [&trusted(plain)["not_sealed"], &trusted(sparse)["not_sealed"]],
        [&json!([]), &json!(["stdout"])]
    );
    let dir = format!("../state/sessions/{plain}/runs/1");
    f.host(&format!(
        "cmp ../outside/r {dir}/receipt.json; cmp ../outside/r.sig {dir}/*.sig; echo >>{dir}/stderr"
    ));
    assert_eq!(problems(&f, &[plain]), ["1 changed stderr"]);
}
