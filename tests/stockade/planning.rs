//! A plan that is only looked at binds no port, and leaves what is stored as it is.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::records::{append, claude};
use crate::support::{Fixture, files_in};

#[test]
fn only_a_launch_binds_a_port() {
    let mut f = Fixture::new();
    claude::stand_in(&f, "");
    f.deny_calls(&[&format!("socket={}", libc::EPERM)]);
    for command in [&["--network", "none", "true"][..], &["claude", "-p"]] {
        let printed = f.run(&[&["run", "--dry-run", "--json"], command].concat()).ok().stdout;
        assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["port"], 0);
        f.run(&[&["run"], command].concat()).refuses("launch_failed", "listen on 127.0.0.1");
    }
    f.run(&["explain", "--network", "none", "file"]).ok();
    assert!(!f.exists("state"));
}

#[test]
fn only_a_launch_recovers_a_killed_run() {
    let f = Fixture::new();
    let answer = append("$T", &[claude::answer("a", 1, 2)]);
    claude::stand_in(&f, &format!("{answer}echo $id; read -r || true"));
    let mut run = f.start(&["claude", "-p"]);
    let native_id = run.line();
    run.signal(Signal::SIGKILL);
    run.finish();
    let receipts =
        || files_in(f.path("state")).iter().filter(|file| file.ends_with("/receipt.json")).count();

    f.run(&["--dry-run", "claude", "-p"]).ok();
    f.run(&["explain", "--harness", "claude", "file"]).ok();
    for continuing in [
        &["--dry-run", "claude", "-p", "-c"][..],
        &["--dry-run", "claude", "-p", "--resume", &native_id],
        &["resume", "--dry-run", "--", "-p"],
    ] {
        let plan = f.run(continuing).ok().stdout;
        assert!(plan.contains(&format!("--resume {native_id}")), "{plan}");
    }
    // The second line stops the batch once the first has been checked.
    f.write("jobs", "{\"command\": [\"claude\", \"-p\"]}\n{\"command\": []}\n");
    f.run(&["batch", "../jobs"]).refuses("invalid_arguments", "line 2");
    assert_eq!(receipts(), 0);

    f.run(&["claude", "-p", "-c"]).ok();
    assert_eq!(receipts(), 2);
}
