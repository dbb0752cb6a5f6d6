//! Undo and redo bring no run's work to a path that a run could not write now.

use serde_json::json;

use super::exactly::tree;
use super::live::{Agent, with_agent};
use super::resumed::{STAGED, kill_once};
use crate::support::Fixture;

const START: &str =
    "git init -q; git init -q n; mkdir h n/h; echo mine | tee h/pre-commit n/h/pre-commit";

#[track_caller]
fn refuses(f: &Fixture, command: &[&str], path: &str) {
    let left = tree(f, "ws");
    for flag in ["--force", "--dry-run"] {
        let command = [&command[..1], &[flag], &command[1..]].concat();
        f.run(&command).refuses("undo_conflict", &format!("{path} would"));
    }
    assert!(tree(f, "ws") == left);
}

#[test]
fn redo_brings_nothing_to_a_path_that_has_become_protected() {
    let (edit, hook) = ("echo agent >>h/pre-commit", "h/pre-commit");
    let hooks = "git config core.hooksPath h";
    for (agent, user, path) in [
        (edit, hooks, hook),
        ("chmod +x h/pre-commit", hooks, hook),
        ("rm h/pre-commit", hooks, hook),
        ("ln -s h link", "git config core.hooksPath link", "link"),
        (edit, "git config --global core.hooksPath h", hook),
        (edit, "git config core.pager 'sh h/pre-commit'", hook),
        (edit, "ln -s ../../h/pre-commit .git/hooks/", hook),
        ("echo '[core]' >more", "git config include.path ../more", "more"),
        ("echo '{}' >more", "ln -s more .mcp.json", "more"),
        ("echo agent >>n/h/pre-commit", "git -C n config core.hooksPath h", "n/h/pre-commit"),
    ] {
        let (f, _upstream) = with_agent();
        f.host(START);
        f.sh(&[], &format!("set -e; {agent}; touch other")).ok();
        f.run(&["undo"]).ok();
        f.host(user);
        let before = tree(&f, "ws");
        refuses(&f, &["redo"], path);
        assert_eq!(f.json(&["redo", "--skip-conflicts"])["conflicts"], json!([path]), "{user}");
        f.host("rm other");
        assert!(tree(&f, "ws") == before, "{user}");
    }
}

#[test]
fn a_protection_that_the_session_has_gained_holds() {
    let f = Fixture::new();
    f.host("echo mine >file");
    f.sh(&[], "echo agent >file").ok();
    f.run(&["resume", "--protect", "file", "--", "-c", "true"]).ok();
    f.run(&["undo", "--run", "1"]).ok();
    assert_eq!(f.read("ws/file"), "mine\n");
    refuses(&f, &["redo"], "file");
}

#[test]
fn the_users_own_versions_still_come_back() {
    let (f, _upstream) = with_agent();
    f.host(START);
    f.sh(&[], "echo agent >>h/pre-commit; rm -rf n").ok();
    f.host("git config --global core.hooksPath h; echo later >h/pre-commit");
    f.run(&["undo", "--force"]).ok();
    assert_eq!(f.host("cat h/pre-commit n/h/pre-commit"), "mine\nmine\n");
    f.run(&["redo"]).ok();
    assert_eq!(f.host("cat h/pre-commit; ls"), "later\nh\n");
}

#[test]
fn what_the_checks_accepted_is_redone() {
    let (f, _upstream) = with_agent();
    f.host(
        "git init -q; mkdir h .vscode; echo 1 | tee h/pre-push .vscode/settings.json; git add .; git commit -qm one
         git branch old; echo 2 | tee h/pre-push .vscode/settings.json; git commit -qam two
         git config --global core.hooksPath h",
    );
    let script = "set -e; git init -q new; git worktree add -q tree; git checkout -q old
        git remote add up https://example.com/r; git init -q --bare bare; echo x >.envrc";
    f.sh(&["--unprotect", ".envrc"], script).ok();
    let left = tree(&f, "ws");
    f.run(&["undo"]).ok();
    f.run(&["redo"]).ok();
    assert!(tree(&f, "ws") == left);
}

#[test]
fn a_part_of_a_run_puts_no_hook_in_a_checkout_that_came_later() {
    let (f, _upstream) = with_agent();
    f.host("git config --global core.hooksPath h");
    let mut agent = Agent::start(&f, &[]);
    agent.asks().does("mkdir -p d/h; echo agent >d/h/pre-commit");
    agent.asks().does("rm -r d/h; git init -q d");
    agent.end();
    refuses(&f, &["undo", "--from-step", "2", "--", "d/h"], "d/h/pre-commit");
    f.run(&["undo", "--from-step", "2"]).ok();
    assert_eq!(f.host("ls -A d; cat d/h/*"), "h\nagent\n");
    f.run(&["redo"]).ok();
}

#[test]
fn nor_does_it_bring_a_checkout_back_around_one() {
    let (f, _upstream) = with_agent();
    f.host("git config --global core.hooksPath h");
    let mut agent = Agent::start(&f, &[]);
    agent.asks().does("mkdir -p d/h; echo agent >d/h/pre-commit");
    agent.asks().does("rm -r d/h; git init -q d");
    agent.asks().does("rm -rf d/.git");
    agent.end();
    f.run(&["undo", "--from-step", "2", "--", "d/h"]).ok();
    refuses(&f, &["undo", "--from-step", "3", "--", "d/.git"], "d/h/pre-commit");
    f.run(&["undo"]).ok();
    assert!(!f.exists("ws/d"));
}

#[test]
fn another_runs_work_counts_too() {
    let (f, _upstream) = with_agent();
    f.host(&format!("{START}; git -C n config core.hooksPath h"));
    f.sh(&[], "rm -rf n/.git").ok();
    let first = f.receipt()["session"].as_str().unwrap().to_owned();
    f.sh(&[], "echo agent | tee h/pre-commit n/h/pre-commit").ok();
    refuses(&f, &["undo", &first], "n/h/pre-commit");

    f.sh(&[], "echo again >h/pre-commit").ok();
    f.host("git config core.hooksPath h");
    refuses(&f, &["undo"], "h/pre-commit");
}

#[test]
fn an_interrupted_redo_is_judged_again() {
    let (f, _upstream) = with_agent();
    f.host(START);
    f.sh(&[], "echo agent >h/pre-commit; touch a").ok();
    f.run(&["undo"]).ok();
    let has_begun = "grep -qs '\"has_begun\": *true' $(ls -dv ../state/sessions/*/undone/* | tail -1)/plan.json";
    kill_once(&f, "redo", &format!("{STAGED} && {has_begun}"));
    f.host("git config core.hooksPath h");
    f.run(&["redo"]).refuses("undo_conflict", "h/pre-commit");
    refuses(&f, &["redo"], "h/pre-commit");
    assert_eq!(f.host("ls -A h; cat h/*"), "pre-commit\nmine\n");
}
