//! A batch that is killed during a checkout, or suspended.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::pty::Pty;
use crate::support::records::lines;
use crate::support::{Fixture, eventually};

const BATCH: [&str; 3] = ["batch", "../jobs.jsonl", "--worktrees"];

/// A repository whose checkout hangs between `a` and `z` while `.git/slow` exists, and a job that
/// lists its worktree.
fn repository() -> Fixture {
    let f = Fixture::new();
    f.write("home/.gitconfig", "[user]\nname = Test\nemail = test@example.test\n");
    f.host(
        r#"git init -q; echo 'm filter=slow' >.gitattributes; echo text | tee a m z
           git add .; git commit -qm start
           git config filter.slow.smudge "if [ -e $PWD/.git/slow ]; then sleep 100; fi; cat""#,
    );
    f.write("jobs.jsonl", lines(&[json!({"id": "one", "command": ["sh", "-c", "echo * >seen"]})]));
    f
}

#[test]
fn a_checkout_that_was_cut_short_is_made_again_and_nothing_in_it_is_lost() {
    for (signal, is_marked) in
        [(Signal::SIGKILL, true), (Signal::SIGKILL, false), (Signal::SIGTERM, true)]
    {
        let f = repository();
        f.host("git worktree add -q --detach ../away; mv ../away ../unmounted; touch .git/slow");
        let batch = f.start(&BATCH);
        eventually("the checkout has begun", || f.exists("ws.worktrees/one/a"));
        batch.signal(signal);
        batch.finish();
        f.host("rm .git/slow");
        if !is_marked {
            f.host("rm ../ws.worktrees/.one.unfinished");
        }
        if signal == Signal::SIGKILL {
            f.write("ws.worktrees/one/mine", "the user's");
            f.run(&BATCH).ok().says(".one.unfinished-1");
            assert_eq!(f.read("ws.worktrees/.one.unfinished-1/mine"), "the user's");
        } else {
            f.run(&BATCH).ok();
        }
        assert_eq!(f.read("ws.worktrees/one/seen"), "a m z\n");
        assert_eq!(f.host("git -C ../ws.worktrees/one status -sb"), "## stockade/one\n");
        f.host("mv ../unmounted ../away; git -C ../away status");
    }
}

#[test]
fn a_worktree_whose_hook_failed_is_not_used_and_a_whole_one_is_kept() {
    let f = repository();
    f.script("ws/.git/hooks/post-checkout", "false");
    for _ in 0..2 {
        f.run(&BATCH).exits(1).says("git cannot add the worktree");
    }
    f.host("rm .git/hooks/post-checkout");
    f.run(&BATCH).ok();
    f.host("rm -r ../state/batches; touch ../ws.worktrees/one/work");
    f.run(&BATCH).ok();
    assert_eq!(f.read("ws.worktrees/one/seen"), "a m z\n");
    assert!(f.exists("ws.worktrees/.one.kept-1/work"));

    f.host("rm -r ../state/batches ../ws.worktrees/one");
    f.write("ws.worktrees/one/mine", "");
    for _ in 0..2 {
        f.run(&BATCH).exits(1).says("belongs to another repository, or to none");
    }
    f.host("rm -r ../ws.worktrees/one");
    f.run(&BATCH).ok();
}

#[test]
fn ctrl_z_stops_every_process_of_the_jobs_and_fg_continues_them() {
    let f = Fixture::new();
    f.script("ws/tick", "until [ -e end ]; do echo | tee -a $1; sleep 0.02; done");
    let job = |id: &str, enforcement: &str| {
        let script = format!("setsid ./tick {id}-apart & ./tick {id}");
        json!({"id": id, "command": ["sh", "-c", script], "enforcement": enforcement, "idle_timeout": "2s"})
    };
    f.write("jobs.jsonl", lines(&[job("a", "full"), job("b", "landlock")]));
    let ticks = || {
        let length = |name| f.path("ws").join(name).metadata().map_or(0, |found| found.len());
        ["a", "a-apart", "b", "b-apart"].map(length)
    };
    let all_go_on = |from: [u64; 4]| ticks().iter().zip(from).all(|(now, before)| *now > before);
    let mut shell = Pty::shell(&f);
    shell.send("$S batch ../jobs.jsonl -j 2\n");
    eventually("the jobs run", || all_go_on([0; 4]));
    // The first pause is longer than the idle timeout.
    for pause in [2500, 200] {
        shell.send("\x1a");
        shell.expect("Stopped");
        let mut stopped_at = ticks();
        eventually("the jobs stop", || {
            std::thread::sleep(Duration::from_millis(300));
            std::mem::replace(&mut stopped_at, ticks()) == stopped_at
        });
        std::thread::sleep(Duration::from_millis(pause));
        assert_eq!(ticks(), stopped_at);
        shell.send("fg\n");
        eventually("the jobs go on", || all_go_on(stopped_at));
    }
    f.write("ws/end", "");
    shell.expect("2 succeeded");
}

#[test]
fn killing_a_suspended_batch_ends_its_jobs() {
    let f = Fixture::new();
    f.write(
        "jobs.jsonl",
        lines(&[json!({"command": ["sh", "-c", "echo $$ >pid; exec sleep 100"]})]),
    );
    let batch = f.start(&["batch", "../jobs.jsonl"]);
    eventually("the job runs", || f.exists("ws/pid") && f.read("ws/pid").ends_with('\n'));
    let pid = f.read("ws/pid").trim().to_owned();
    batch.signal(Signal::SIGTSTP);
    eventually("the job stops", || {
        f.read(&format!("/proc/{pid}/stat")).to_lowercase().contains(") t ")
    });
    batch.signal(Signal::SIGKILL);
    eventually("the job ends", || !crate::support::is_alive(&pid));
}
