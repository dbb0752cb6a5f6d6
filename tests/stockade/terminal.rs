//! A confined program's terminal behaves as it would without stockade.

use crate::support::Fixture;
use crate::support::pty::Pty;
use crate::support::records::{append, claude};

#[test]
fn a_raw_mode_program_suspends_and_resumes_with_no_gap_in_capture() {
    let f = Fixture::new();
    let (before, after) =
        (append("$T", &[claude::answer("a", 10, 2)]), append("$T", &[claude::answer("b", 10, 2)]));
    // In raw mode Ctrl-Z is a byte, and the program stops its own group.
    let body = format!(
        "{before} stty raw; echo ready; head -c1 >/dev/null; stty -raw; kill -TSTP 0\n stty raw; echo resumed; head -c1 >/dev/null; stty -raw\n{after}"
    );
    claude::stand_in(&f, &body);
    let mut pty = Pty::shell(&f);
    pty.send("$S claude | cat\n");
    pty.expect("ready");
    assert!(pty.is_raw());
    pty.send("\x1a");
    pty.expect("Stopped");
    pty.expect("prompt>");
    assert!(!pty.is_raw());
    pty.send("echo $((6 * 7))\n");
    pty.expect("42");
    pty.send("fg\n");
    pty.expect("resumed");
    pty.send("q");
    pty.expect("stockade: completed");
    assert_eq!(f.receipt()["usage"]["responses"], 2);
}

#[test]
fn ctrl_z_and_background_reads_stop_the_job_until_fg() {
    let f = Fixture::new();
    f.script("bin/app", "echo ready; read -r line; echo got-$line");
    let mut pty = Pty::shell(&f);
    for (start, keys) in [("$S run app\n", "\x1a"), ("set -b; $S run app &\n", "")] {
        pty.send(start);
        pty.expect("ready");
        pty.send(keys);
        pty.expect("Stopped");
        pty.send("fg\nword\n");
        pty.expect("got-word");
        pty.expect("stockade: completed");
    }
}

#[test]
fn a_suspended_run_still_times_out() {
    let f = Fixture::new();
    f.script("bin/app", "kill -STOP $$");
    let mut pty = Pty::shell(&f);
    pty.send("$S run --timeout 2s app\n");
    pty.expect("Stopped");
    pty.expect("stockade: timeout");
}

#[test]
fn a_resize_arrives() {
    let f = Fixture::new();
    // stty sets the columns and the rows one after the other.
    f.script(
        "bin/app",
        "trap 'stty size | grep ^50 && exit' WINCH; stty size; while :; do sleep 0.1; done",
    );
    let mut pty = Pty::shell(&f);
    pty.send("$S run app\n");
    pty.expect("24 80");
    pty.resize("132", "50");
    pty.expect("50 132");
}

#[test]
fn ctrl_c_is_the_agents_to_handle_and_a_cancelled_run_never_exits_0() {
    let f = Fixture::new();
    f.script("bin/repl", "trap 'echo caught' INT; echo ready; until read -r; do :; done; exit 7");
    f.script("bin/quits", "trap 'exit 0' INT; echo ready; sleep 100 & wait");
    let mut pty = Pty::shell(&f);
    pty.send("$S run repl; echo status=$?\n");
    pty.expect("ready");
    pty.send("\x03");
    pty.expect("caught");
    pty.send("go\n");
    pty.expect("status=7");
    pty.send("$S run quits; echo status=$?\n");
    pty.expect("ready");
    pty.send("\x03");
    pty.expect("status=130");
    assert_eq!(f.receipt()["ending"]["kind"], "interrupted");
}

#[test]
fn raw_mode_and_new_terminals_work_and_typing_into_the_shell_does_not() {
    let f = Fixture::new();
    let body = "stty raw </dev/tty && stty -raw </dev/tty && echo raw-works
        script -qec 'test -t 0 && echo pty-works >$(tty)' /dev/null </dev/null
        echo typing-$(probe call ioctl wfd:/dev/tty 0x5412 x)";
    f.script("bin/app", body);
    let mut pty = Pty::shell(&f);
    pty.send("$S run app\n");
    for line in ["raw-works", "pty-works", "typing-EPERM"] {
        pty.expect(line);
    }
}

#[test]
fn the_terminal_is_restored_after_a_raw_mode_program_is_killed() {
    let f = Fixture::new();
    f.script("bin/app", "stty raw && kill -KILL $$");
    let mut pty = Pty::shell(&f);
    // An inner `sh` does not restore the modes itself, as the interactive shell would.
    pty.send("sh -c '$S run app; stty -a | grep -o \" icanon\" | tr a-z A-Z'\n");
    pty.expect("stockade: killed");
    pty.expect("ICANON");
}
