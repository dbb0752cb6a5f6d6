//! Nothing outlives a run, however it ends, and the standard streams are the agent's.

use std::fs::File;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::records::{append, claude, codex};
use crate::support::{Fixture, Running, Who, eventually, is_alive, text};

/// Leaves a detached child that ignores SIGTERM and holds the pipes, and prints its pid.
const ORPHAN: &str =
    "read -r pid < <(setsid -f bash -c 'trap \"\" TERM; echo $$; exec sleep 100 >&2'); echo $pid";

fn with_orphan(f: &Fixture, options: &[&str]) -> (Running, String) {
    let mut run = f
        .start(&[&["run"], options, &["--", "bash", "-c", &format!("{ORPHAN}; read -r")]].concat());
    let orphan = run.line();
    assert!(is_alive(&orphan));
    (run, orphan)
}

#[test]
fn no_orphan_survives_any_ending_and_a_sibling_run_is_untouched() {
    type End = fn(&Fixture, &mut Running);
    let endings: [(&[&str], End, i32, &str); 6] = [
        (&[], |_, run| run.send("\n"), 0, "completed"),
        (&["--timeout", "10s"], |_, _| (), 124, "timeout"),
        (&[], |_, run| run.signal(Signal::SIGTERM), 143, "interrupted"),
        (&[], |f, _| drop(f.run(&["stop"]).ok()), 143, "interrupted"),
        (&[], |_, run| run.signal(Signal::SIGKILL), -9, "killed"),
        (&[], |_, run| killpg(run.pid(), Signal::SIGKILL).unwrap(), -9, "killed"),
    ];
    let other = Fixture::new();
    let (_sibling, siblings_orphan) = with_orphan(&other, &[]);
    std::thread::scope(|scope| {
        for ((options, end, code, kind), who) in
            endings.into_iter().flat_map(|e| [(e, Who::Root), (e, Who::User)])
        {
            scope.spawn(move || {
                let f = Fixture::of(who);
                let (mut run, orphan) = with_orphan(&f, options);
                end(&f, &mut run);
                run.finish().exits(code);
                let receipt = f.receipt();
                assert!(!is_alive(&orphan));
                assert_eq!(receipt["ending"]["kind"], kind);
                assert!(receipt["processes_ended"].as_u64() >= Some(1), "{receipt:#}");
            });
        }
    });
    assert!(is_alive(&siblings_orphan));
}

#[test]
fn the_supervisor_cleans_up_when_the_keeper_is_killed() {
    let f = Fixture::new();
    let mut run = f.start(&["run", "bash", "-c", &format!("{ORPHAN}; echo $PPID; read -r")]);
    let (orphan, keeper) = (run.line(), run.line());
    kill(Pid::from_raw(keeper.parse().unwrap()), Signal::SIGKILL).unwrap();
    run.finish().exits(137);
    assert!(!is_alive(&orphan));
    assert_eq!(f.receipt()["ending"]["kind"], "killed");
}

#[test]
fn a_process_that_keeps_forking_and_exiting_is_caught() {
    let f = Fixture::new();
    f.write("ws/lock", "");
    f.sh(&["--timeout", "20s"], "probe hop lock && flock -n --conflict-exit-code 7 lock true")
        .exits(7);
    File::open(f.path("ws/lock")).unwrap().try_lock().unwrap();
    assert!(f.receipt()["processes_ended"].as_u64() >= Some(1));
}

#[test]
fn the_agent_gets_the_grace_period_and_a_cancelled_run_does_not_exit_0() {
    let f = Fixture::new();
    let mut run = f.start(&[
        "run",
        "bash",
        "-c",
        "trap 'sleep 1; touch saved; exit 0' TERM; echo ready; read -r",
    ]);
    run.line();
    run.signal(Signal::SIGTERM);
    run.finish().exits(143);
    assert!(f.exists("ws/saved"));
    assert_eq!(f.receipt()["exit"], json!({"code": 0, "signal": null}));
}

#[test]
fn an_ignored_hangup_stays_ignored() {
    let mut f = Fixture::new();
    f.through = vec!["nohup".into()];
    let mut run = f.start(&["run", "bash", "-c", "echo ready; read -r"]);
    run.line();
    killpg(run.pid(), Signal::SIGHUP).unwrap();
    run.send("\n");
    run.finish().ok();
}

#[test]
fn a_killed_run_gets_its_usage_so_far_and_can_be_resumed() {
    let f = Fixture::new();
    let turn = |id| append("$T", &[claude::prompt("go"), claude::call(id, id, 100, 10)]);
    claude::stand_in(
        &f,
        &format!("if [ -s $T ]; then\n{}else\n{}fi; echo $TMPDIR; read -r", turn("b"), turn("a")),
    );
    for (args, number) in [(&["claude", "-p"][..], 1), (&["resume", "--", "-p"], 2)] {
        let mut run = f.start(args);
        let tmp = run.line();
        eventually("the call is logged", || f.run(&["logs"]).stdout.contains("tool call"));
        run.signal(Signal::SIGKILL);
        run.finish();
        assert_eq!(f.json(&["list"])[0]["ending"]["kind"], "killed");
        let receipt = f.receipt();
        assert_eq!(
            [&receipt["run"], &receipt["usage"]["input"], &receipt["tool_calls"]],
            [number, 100, 1]
        );
        assert_eq!(receipt["usage"]["accuracy"], "lower_bound");
        assert_eq!(f.run(&["logs"]).stdout.matches("tool call").count(), 1);
        assert!(!std::path::Path::new(&tmp).exists());
    }
}

#[test]
fn exit_statuses_and_streams_pass_through() {
    let f = Fixture::new();
    f.sh(&[], "exit 7").exits(7);
    let receipt = f.receipt();
    assert_eq!(receipt["ending"]["kind"], "failed");
    assert!(
        ["harness", "models", "usage", "tool_calls", "evidence"]
            .iter()
            .all(|field| receipt[field].is_null())
    );
    f.sh(&[], "kill -SEGV $$").exits(139);
    assert_eq!(f.receipt()["exit"], json!({"code": null, "signal": 11}));
    f.sh(&[], "yes | head -1").ok().prints("y");

    let bytes: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    f.write("input", &bytes);
    let output = f
        .command(&["run", "-q", "cat"])
        .stdin(File::open(f.path("input")).unwrap())
        .output()
        .unwrap();
    assert!(output.stdout == bytes && output.stderr.is_empty());
}

#[test]
fn the_idle_timeout_ends_a_quiet_run_and_spares_a_busy_one() {
    let f = Fixture::new();
    f.sh(&["--idle-timeout", "300ms"], "sleep 100").exits(124);
    f.sh(&["--idle-timeout", "2s"], "for n in {1..30}; do echo; sleep 0.1; done").ok();
    claude::stand_in(
        &f,
        &format!(
            "for n in {{1..30}}; do sleep 0.1\n{}done; touch busy; sleep 100",
            append("$T", &[claude::prompt("x")])
        ),
    );
    f.run(&["--idle-timeout", "2s", "claude"]).exits(124);
    assert!(f.exists("ws/busy") && text(&f.receipt()["ending"]["message"]).contains("idle"));
}

#[test]
fn a_silent_stdin_is_diagnosed_and_a_slow_one_is_delivered() {
    let (silent, slow) = (Fixture::new(), Fixture::new());
    let records = [codex::start(codex::ID, json!({})), vec![codex::complete()]].concat();
    for f in [&silent, &slow] {
        codex::stand_in(f, &format!("wc -c\n{}", append("$T", &records)));
    }
    let waiting = silent.start(&["codex", "exec", "go"]);
    silent.start(&["run", "true"]).finish().ok();

    let mut run = slow.start(&["codex", "exec", "go"]);
    std::thread::sleep(Duration::from_secs(3));
    run.send(&"x".repeat(300_000));
    run.close_stdin();
    run.finish().ok().prints("300000");
    waiting.finish().refuses("native_session_id_unobserved", "waiting on stdin");
}

#[test]
fn a_leftover_that_proc_hides_is_ended_too() {
    let mut f = Fixture::of(Who::Root);
    let hide = r#"mount -t proc -o hidepid=ptraceable none /proc && "$0" "$@"; exit"#;
    let through = ["unshare", "--pid", "--fork", "--kill-child", "--mount", "sh", "-c", hide];
    f.through =
        ["timeout", "-sKILL", "60"].iter().chain(&through).map(|it| it.to_string()).collect();
    // A program that its user cannot read is not dumpable.
    let script = "install -m 111 /bin/bash unreadable; for n in {1..100}; do (:); done
        read -r < <(exec ./unreadable -c 'echo; kill -STOP $$')";
    f.sh(&[], script).ok();
    assert_eq!(f.receipt()["processes_ended"], 1);
}
