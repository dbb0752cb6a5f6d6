//! Callers that ignore or block signals, or have closed their standard descriptors.

use std::io::Write;
use std::process::Command;

use serde_json::json;

use crate::support::peer::{Peer, message, reply};
use crate::support::records::{claude, lines};
use crate::support::{Fixture, OutputOf, eventually, tools};
use crate::verify::key;

const IGNORING: &[&str] = &["env", "--ignore-signal"];
const BLOCKING: &[&str] = &["env", "--block-signal"];
const CLOSING: &[&str] = &["sh", "-c", r#"exec "$@" <&- >&- 2>&-"#, "sh"];

/// Runs `test` once for each kind of caller, with a fixture that starts stockade through it.
fn for_each_caller(test: impl Fn(&mut Fixture)) {
    for caller in [IGNORING, BLOCKING, CLOSING] {
        eprintln!("through {caller:?}");
        let mut f = Fixture::new();
        f.through = caller.iter().map(ToString::to_string).collect();
        test(&mut f);
    }
}

#[test]
fn a_key_helper_runs_at_the_launch_and_during_the_run() {
    for_each_caller(|f| {
        let upstream = Peer::start(|request, out| match request.header("x-api-key") {
            "dummy-helped-key-1" => reply(out, "401 Expired", ""),
            _ => reply(out, "200 OK", message("a", "m", 1, 2)),
        });
        f.set("ANTHROPIC_BASE_URL", &upstream.url);
        // The shell would hide the mask, so the helper's first program is the one that reads it.
        let helper = "exec awk '/^SigBlk/ { print $2 >>\"masks\"; close(\"masks\"); \
            while ((getline <\"masks\") > 0) n++; print \"dummy-helped-key-\" n }' /proc/self/status";
        f.write("home/.claude/settings.json", json!({"apiKeyHelper": helper}).to_string());
        f.install_agent(
            r#"ANTHROPIC_API_KEY=$($(grep -o 'echo [^"]*' ~/.claude/settings.json))
            { status a; status a; } >statuses"#,
        );
        f.run(&["claude", "-p"]).ok();
        assert_eq!(f.read("ws/statuses"), "401\n200\n");
        assert_eq!(f.read("home/masks"), "0000000000000000\n".repeat(2));
    });
}

#[test]
fn receipts_are_signed_and_checked() {
    for_each_caller(|f| {
        f.sh(&["--sign-key", &key(f, "ci")], "exit 3").exits(3);
        f.run(&["verify", "--signers", "../ci.signers"]).ok();
        key(f, "other");
        f.run(&["verify", "--signers", "../other.signers"]).exits(1);
    });
}

#[test]
fn a_batch_gets_its_worktrees_and_its_exit_codes() {
    for_each_caller(|f| {
        f.host("git init -q; git -c user.name=n -c user.email=n@example.com commit -qm m --allow-empty");
        let job = |id, script| json!({"id": id, "command": ["sh", "-c", script]});
        f.write("jobs", lines(&[job("good", "touch made"), job("bad", "exit 3")]));
        f.run(&["batch", "../jobs", "--worktrees", "-j", "2", "--summary", "../summary"]).exits(1);
        assert_eq!(f.host("jq -c '[.jobs[].exit_code]' ../summary"), "[0,3]\n");
        assert!(f.exists("ws.worktrees/good/made"));
    });
}

#[test]
fn a_version_is_asked_for_and_the_doctor_tries_a_run() {
    for_each_caller(|f| {
        let listed = f
            .program(&[tools::stockade().to_str().unwrap(), "harness", "list", "--json"])
            .output_of();
        f.write("list", listed.ok().stdout);
        let version =
            f.host(r#"jq -r '.[] | select(.name == "claude").verified_versions[0]' ../list"#);
        claude::stand_in(f, &format!("echo {}", version.trim()));
        f.run(&["--require-conformance", "--dry-run", "claude", "-p"]).ok();
        f.run(&["doctor"]).ok();
    });
}

/// Names the binary, in the copy of this program that plays the caller.
const PROGRAM: &str = "STOCKADE_TEST_PROGRAM";

#[test]
fn the_rust_api_works_in_such_a_program() {
    if let Some(program) = std::env::var_os(PROGRAM) {
        return use_the_api(&program);
    }
    let own = std::env::current_exe().unwrap();
    let test = [own.to_str().unwrap(), "--exact", "callers::the_rust_api_works_in_such_a_program"];
    for caller in [IGNORING, BLOCKING] {
        let mut f = Fixture::new();
        f.set(PROGRAM, tools::stockade().to_str().unwrap());
        f.program(&[caller, &test].concat()).output_of().ok();
        assert_eq!(f.read("ws/log"), "finished\ntold\n".repeat(2));
    }
}

fn use_the_api(program: &std::ffi::OsStr) {
    let start = |script: &str| {
        stockade::Run::new(["bash", "-c", script]).through(Command::new(program)).start().unwrap()
    };
    // With another PATH, the standard library forks and then waits for the child that failed.
    let mut missing = Command::new("stockade");
    missing.env("PATH", "/nonexistent");
    let refusal = stockade::Run::new(["true"]).through(missing).start().err().unwrap();
    assert_eq!(refusal.code, "launch_failed");

    for closed in [&[2][..], &[0, 1]] {
        for &descriptor in closed {
            nix::unistd::close(descriptor).unwrap();
        }
        let running = start("until rm go; do sleep 0.01; done; echo finished >>log; exit 3");
        // This must not reach the supervisor, which would take it for a request to stop.
        let _ = std::io::stderr().write_all(b"a diagnostic\n");
        std::fs::write("go", "").unwrap();
        assert_eq!(running.wait().unwrap().exit_code, 3);

        // A shell cannot trap a signal that it was started ignoring.
        let running = start("trap 'echo told >>log; exit' TERM; touch ready; sleep 100 & wait");
        eventually("the agent is ready", || std::fs::remove_file("ready").is_ok());
        running.cancel();
        assert_eq!(running.wait().unwrap().exit_code, 143);
    }
}
