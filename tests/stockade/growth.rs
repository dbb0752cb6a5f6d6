//! What a session stores grows no faster than its work: a transcript is stored once, however often
//! it is resumed, and the journal has a limit.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::records::{append, claude, lines};
use crate::support::{Fixture, OutputOf, eventually, files_in, problem_codes, text};

/// Each run adds a prompt of `size` bytes that ends in its number, and a response of 10 tokens.
fn growing(size: usize, then: &str) -> Fixture {
    let mut f = Fixture::new();
    f.set("ANTHROPIC_API_KEY", "made-up-key-0123456789");
    let records = lines(&[claude::prompt("$noise run-$n."), claude::answer("a$n", 7, 3)]);
    let body = format!(
        "echo >>~/count; n=$(wc -l <~/count); noise=$(base64 -w76 /dev/urandom | head -c {size} | tr '\\n' ' ')
         cat >>$T <<END\n{records}END\n{then}"
    );
    claude::stand_in(&f, &body);
    f.run(&["-q", "--gateway", "off", "claude", "-p"]).ok();
    f
}

fn resume(f: &Fixture) -> Value {
    f.run(&["resume", "-q", "--", "-p"]).ok();
    f.receipt()
}

fn transcript(f: &Fixture) -> String {
    f.host("cat ../state/sessions/*/home/.claude/projects/p/*")
}

/// The evidence of these runs, end to end.
fn joined(f: &Fixture, runs: &str) -> String {
    f.host(&format!("find ../state/sessions/*/runs/{runs}/evidence -type f -exec cat {{}} +"))
}

#[test]
fn ten_times_the_runs_cost_at_most_twelve_times_the_disk() {
    let f = growing(20_000, "");
    let sizes = || -> [u64; 2] {
        f.run(&["verify"]).ok();
        f.run(&["export", "--unredacted", "-o", "../all.bundle"]).ok();
        // Unpacked, since compression would hide what is stored twice.
        f.host("rm -rf ../copy");
        let mut import = f.command(&["import", "../all.bundle"]);
        assert!(import.env("STOCKADE_HOME", f.at("copy")).output().unwrap().status.success());
        let bytes = |dir| f.host(&format!("du -sb ../{dir} | cut -f1")).trim().parse().unwrap();
        ["state", "copy"].map(bytes)
    };
    resume(&f);
    let few = sizes();
    for number in 3..=20 {
        let mut resume = f.command(&["resume", "-q", "--strict", "--", "-p"]);
        resume.env("JOB_TOKEN", format!("made-up-token-{number}")).output_of().ok();
    }
    // Each secret has one fingerprint, and not one in every later run.
    assert_eq!(f.host("cat ../state/sessions/*/runs/*/secrets.json | grep -c digest"), "19\n");
    let many = sizes();
    assert!(many[0] <= 12 * few[0] && many[1] <= 12 * few[1], "{few:?} {many:?}");
    assert_eq!(joined(&f, "{1..20}"), transcript(&f));
    assert_eq!(f.receipt()["usage"]["input"], 7);
}

#[test]
fn a_resumed_run_exports_its_whole_texts_here_and_from_a_redacted_bundle() {
    let f = growing(5000, "sed 's/KEY/made-up-key-0123456789/' prompt >>$T; true");
    f.write("ws/prompt", lines(&[claude::prompt("the key is KEY")]));
    resume(&f);
    let session = resume(&f)["session"].clone();
    let elsewhere = Fixture::new();
    f.run(&["export", "-o", "../all.bundle"]).ok();
    elsewhere.run(&["import", &f.at("all.bundle")]).ok();
    elsewhere.assert_no_file_holds("state", "made-up-key");
    for f in [&f, &elsewhere] {
        let exported = f.run(&["export", text(&session), "--format", "atif"]).ok().stdout;
        assert!(exported.contains("run-3.") && !exported.contains("run-2."), "{exported}");
    }
}

#[test]
fn a_run_has_a_whole_copy_unless_the_earlier_runs_hold_the_beginning() {
    for change in [
        "rm -r runs/2",
        "rm -r runs/1/evidence",
        "truncate -s -9 runs/1/evidence/.claude/projects/p/*",
        "sed -i s/run-1/run-0/ home/.claude/projects/p/*",
    ] {
        let f = growing(10, "");
        resume(&f);
        resume(&f);
        f.host(&format!("cd ../state/sessions/*; {change}"));
        assert_eq!(resume(&f)["evidence"]["status"], "complete", "{change}");
        assert_eq!(joined(&f, "4"), transcript(&f), "{change}");
        resume(&f);
        assert_eq!(joined(&f, "{4,5}"), transcript(&f), "{change}");
    }
    let f = growing(10, "");
    let fork = f.run(&["fork"]).ok().stdout;
    f.run(&["rm"]).ok();
    f.run(&["resume", fork.trim(), "--", "-p"]).ok();
    assert_eq!(joined(&f, "1"), transcript(&f));
}

#[test]
fn a_run_lists_no_earlier_file_that_it_left_alone_and_can_still_be_counted_again() {
    let helper = lines(&[claude::answer("helper$n", 100, 1)]);
    let f = growing(
        10,
        &format!("D=$P/$id/subagents; mkdir -p $D; cat >$D/agent-$n.jsonl <<END\n{helper}END"),
    );
    resume(&f);
    let first = resume(&f);
    assert_eq!(first["usage"]["input"], 107);
    assert!(!f.host("cat ../state/sessions/*/runs/3/run.json").contains("agent-1.jsonl"));
    f.host("rm ../state/sessions/*/runs/3/receipt.*");
    let again = f.receipt();
    assert_eq!([&again["usage"], &again["evidence"]], [&first["usage"], &first["evidence"]]);
}

/// Starts the second run, and returns once its response has been captured.
fn second_run(f: &Fixture, then: &str) -> crate::support::Running {
    let answer = append("$T", &[claude::answer("second", 50, 5)]);
    claude::stand_in(f, &format!("{answer}echo; read -r\n{then}"));
    let mut run = f.start(&["resume", "--", "-p"]);
    run.line();
    eventually("the response is captured", || {
        f.run(&["logs", "--run", "2"]).stdout.contains("response")
    });
    run
}

#[test]
fn a_change_to_the_part_that_an_earlier_run_holds_is_noticed() {
    let f = growing(9000, "");
    let mut run = second_run(
        &f,
        "printf X | dd of=$T bs=1 seek=100 conv=notrunc; printf ! | dd of=$T bs=1 seek=101 conv=notrunc",
    );
    let before = transcript(&f);
    run.send("\n");
    run.finish().ok();
    assert!(problem_codes(&f.receipt()).contains(&"file_rewritten"));
    assert_eq!(
        f.host("cat ../state/sessions/*/runs/{1/evidence,2/evidence/.continued}/.claude/*/p/*"),
        before
    );
}

#[test]
fn a_resumed_run_that_was_killed_is_counted_from_its_part() {
    for (after, status) in [("true", "complete"), ("rm home/.claude/projects/p/*", "altered")] {
        let f = growing(10, "");
        let run = second_run(&f, "");
        let whole = transcript(&f);
        run.signal(Signal::SIGKILL);
        run.finish();
        f.host(&format!("cd ../state/sessions/*; {after}"));
        let receipt = f.receipt();
        assert_eq!(
            [&receipt["run"], &receipt["usage"]["input"], &receipt["evidence"]["status"]],
            [&json!(2), &json!(50), &json!(status)]
        );
        assert_eq!(files_in(text(&receipt["paths"]["evidence"])).len(), 1);
        assert_eq!(joined(&f, "{1,2}"), whole);
    }
}

#[test]
fn a_run_ends_at_the_journals_limit_with_every_change_on_record() {
    let f = Fixture::new();
    // It takes no notice of a failed write, nor of being asked to end.
    let script =
        "trap '' TERM; for n in $(seq 500); do : >$n; done 2>/dev/null; : >../outside/file";
    let out = f.run(&["run", "--journal-limit", "10K", "--", "bash", "-c", script]);
    out.refuses("limit_exceeded", "--journal-limit");
    let (receipt, made) = (f.receipt(), files_in(f.path("ws")).len());
    assert!((10..500).contains(&made), "{made}");
    assert_eq!(receipt["changes"].as_array().unwrap().len(), made);
    assert_eq!(
        [&receipt["ending"]["kind"], &receipt["error"]["code"]],
        ["failed", "limit_exceeded"]
    );
    assert_eq!(f.denials(), ["write outside/file 1"]);
    let size: u64 =
        f.host("cat ../state/sessions/*/runs/1/journal.jsonl | wc -c").trim().parse().unwrap();
    assert!(size < 12_000, "{size}");
    f.run(&["undo"]).ok();
    assert_eq!(files_in(f.path("ws")), [""; 0]);

    f.run(&["resume", "--", "-c", "touch $(seq 500); sleep 100"]).exits(125);
    f.run(&["resume", "--journal-limit", "1M", "--", "-c", "touch $(seq 500)"]).ok();
    f.run(&["resume", "--journal-limit", "much"]).refuses("invalid_arguments", "--journal-limit");
}
