//! The broker answers as the kernel would: the same results, and the same tree afterwards.

use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

use crate::support::{Fixture, OutputOf, Who, changes, eventually, tools};

const CALLS_A_SEED: u32 = 500;

/// Files, links and directories from before the run, whose originals the broker has to save.
const STARTING_TREE: &str = "
    mkdir -p top/cwd/d/e top/cwd/e && cd top/cwd
    echo alpha >a && echo beta >d/a && echo gamma >d/e/b && ln -s d l && ln -s gone m
    find .. -exec touch -h -d @1000000000 {} +";

fn first_difference(bare: &str, confined: &str) -> Result<(), TestCaseError> {
    let mut confined = confined.lines();
    for (number, line) in (1..).zip(bare.lines()) {
        prop_assert_eq!(Some(line), confined.next(), "line {}: left is bare", number);
    }
    prop_assert_eq!(confined.next(), None);
    Ok(())
}

/// `calls` meets the descriptor, size and path limits, under signals whose handler does not restart.
fn compare_with_bare(seed: u32, options: &[&str]) -> Result<(), TestCaseError> {
    let f = Fixture::of(Who::User);
    let in_both = |script: &str| {
        ["outside", "ws"].map(|dir| f.host(&format!("cd {} && {script}", f.at(dir))))
    };
    in_both(STARTING_TREE);
    // Before Linux 6.7 one of these calls may be absent from one run, so both are taken from both.
    let is_old = stockade_keeper::sys::security::landlock_abi().unwrap() < 4;
    let through = if is_old || options.contains(&"--hide") {
        "probe deny openat2=38 fchmodat2=38 --"
    } else {
        ""
    };
    let script = format!("cd top/cwd && {through} calls run {seed} {CALLS_A_SEED}");
    let bare = f.host(&format!("cd ../outside && {script}"));
    prop_assert!(bare.lines().count() > CALLS_A_SEED as usize);
    first_difference(&bare, &f.sh(options, &script).ok().stdout)?;
    prop_assert_eq!(f.denials(), [""; 0]);
    let [bare, confined] = in_both("cd top && calls dump");
    first_difference(&bare, &confined)
}

#[test]
fn the_same_calls_give_the_same_results_and_the_same_tree() {
    compare_for_many_seeds(&[]);
}

#[test]
fn they_do_so_too_where_the_broker_opens_files_for_reading() {
    compare_for_many_seeds(&["--hide", ".env"]);
}

fn compare_for_many_seeds(options: &[&str]) {
    // `PROPTEST_CASES` asks for more.
    let cases = std::env::var("PROPTEST_CASES").map_or(40, |cases| cases.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new(config)
        .run(&(0..1_000_000u32), |seed| compare_with_bare(seed, options))
        .unwrap();
}

/// Runs a script bare and then confined, each in a directory of its own, and expects one output.
#[track_caller]
fn prints_as_bare(f: &Fixture, script: &str, expected: &str) {
    assert_eq!(f.host(&format!("cd ../outside; {script}")).trim_end(), expected, "bare");
    f.sh(&["--timeout", "2m"], script).ok().prints(expected);
}

fn python(program: &str) -> String {
    format!(
        "python3 - <<'END'\nimport fcntl, os, signal, socket, struct, subprocess, sys, threading, time\n{program}\nEND"
    )
}

#[test]
fn an_open_that_finds_no_free_descriptor_changes_nothing() {
    let mut f = Fixture::new();
    f.prepend_path(tools::node().parent().unwrap().to_str().unwrap());
    f.host("echo kept | tee a >../outside/a");
    let program = "const fs = require('fs'), out = process.stdout;
        try { for (;;) fs.openSync('/dev/null') } catch {}
        for (const name of ['a', 'new']) try { fs.writeFileSync(name, 'x') } catch (e) { out.write(e.code + ' ') }";
    let script = format!("ulimit -n 64; node -e \"{program}\"; cat a; ls");
    prints_as_bare(&f, &script, "EMFILE EMFILE kept\na");
    assert_eq!(changes(&f.receipt()), [""; 0]);
}

#[test]
fn an_open_that_loses_the_last_descriptor_to_another_thread_changes_nothing() {
    // Prints how many files were emptied and how many made by a call that failed.
    prints_as_bare(&Fixture::new(), "probe crowd", "0 0");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_signal_fails_no_write() {
    let f = Fixture::new();
    let shell = "trap : CHLD; i=0
        while [ $i -lt 3000 ]; do [ $((i % 3)) = 0 ] && : & echo $i >>lines; i=$((i + 1)); done; true";
    prints_as_bare(&f, &format!("dash -c '{shell}'; wc -l <lines"), "3000");
    let perl = r#"use Time::HiRes "ualarm"; $SIG{ALRM} = sub {}; ualarm(300, 300);
        for (1..1600) { open(F, ">", "f$_") and close(F) and mkdir("d$_") and chmod(0700, "d$_") or $failed++ }
        ualarm(0); print $failed + 0"#;
    prints_as_bare(&f, &format!("perl -e '{perl}'"), "0");
}

#[test]
fn a_signal_still_ends_a_call_that_really_waits() {
    let program = "
class Alarm(Exception): pass
def ring(*_): raise Alarm
signal.signal(signal.SIGALRM, ring)
def interrupted(wait):
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try: wait()
    except Alarm: print('interrupted')
def fill_and_connect(family, address):
    server, clients = socket.socket(family), []
    server.bind(address); server.listen(0)
    while True:
        clients.append(socket.socket(family)); clients[-1].connect(server.getsockname())
for fifo in 'fifo', os.environ['HOME'] + f'/fifo{os.getpid()}':
    os.mkfifo(fifo)
    for flags in os.O_WRONLY, os.O_RDONLY, os.O_RDONLY | os.O_CREAT:
        interrupted(lambda: os.open(fifo, flags))
interrupted(lambda: fill_and_connect(socket.AF_UNIX, 'socket'))
interrupted(lambda: fill_and_connect(socket.AF_INET, ('127.0.0.1', 0)))";
    prints_as_bare(&Fixture::new(), &python(program), &["interrupted"; 8].join("\n"));
}

#[test]
fn a_signal_that_is_ignored_ends_no_wait_and_cuts_no_write() {
    prints_as_bare(&Fixture::new(), "probe ignored", "EAGAIN\n4194304\n4194304\nok\nexecuted");
}

#[test]
fn a_thread_that_waits_in_the_broker_takes_signals_and_debuggers() {
    let script = "for kind in child term debug; do probe blocked $kind; done";
    prints_as_bare(&Fixture::new(), script, "0\n15\n0");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn only_a_process_whose_handler_interrupts_calls_is_traced() {
    let is_traced = "grep -c 'TracerPid:.[1-9]'";
    let script = format!(
        "{is_traced} /proc/$$/status; trap : USR1; {is_traced} /proc/$$/status; {is_traced} /proc/self/status"
    );
    Fixture::new().sh(&[], &script).prints("0\n1\n0");
}

#[test]
fn a_lock_ends_with_its_holders_close() {
    let program = "
import tempfile
still_locked = 0
for _ in range(500):
    fd, name = tempfile.mkstemp(dir='.')
    fcntl.flock(fd, fcntl.LOCK_EX); os.close(fd)
    with open(name) as next_opener:
        try: fcntl.flock(next_opener, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError: still_locked += 1
print(still_locked)";
    prints_as_bare(&Fixture::new(), &python(program), "0");
}

#[test]
fn a_reader_sees_the_writer_that_waits_on_a_fifo() {
    let f = Fixture::new();
    f.host("mkfifo fifo");
    let mut run =
        f.start(&["run", "-q", "--", "sh", "-c", "echo $PPID; exec >fifo; read word; echo $word"]);
    let keeper_threads = format!("/proc/{}/task", run.line());
    eventually("the broker waits in an open", || {
        let opening = format!("{} ", libc::SYS_openat);
        std::fs::read_dir(&keeper_threads).unwrap().flatten().any(|thread| {
            let read = |name| std::fs::read_to_string(thread.path().join(name)).unwrap_or_default();
            read("syscall").starts_with(&opening) && read("stat").contains(") S ")
        })
    });

    let mut options = std::fs::File::options();
    let mut reader =
        options.read(true).custom_flags(libc::O_NONBLOCK).open(f.path("ws/fifo")).unwrap();
    // With no writer, this would be the end of the file.
    assert_eq!(reader.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    run.send("hello\n");
    run.finish().ok();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "hello\n");
}

#[test]
fn an_open_waits_for_a_lease_to_be_given_up() {
    let program = "
open('leased', 'w').write('old')
held = os.open('leased', os.O_RDONLY)
def give_up(*_):
    print('asked', os.read(held, 9)); fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_UNLCK)
signal.signal(signal.SIGIO, give_up)
fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_RDLCK)
subprocess.run(['sh', '-c', 'echo new >leased'], check=True)
print(open('leased').read())";
    prints_as_bare(&Fixture::new(), &python(program), "asked b'old'\nnew");
}

#[test]
fn openat2_is_held_to_the_rules() {
    let f = Fixture::new();
    f.write("ws/secret", "kept");
    f.write("outside/file", "kept");
    f.link("ws/way", "../outside/new");
    const IN_ROOT: u32 = 0x10;
    let rows = [
        ("made", libc::O_WRONLY | libc::O_CREAT, 0, "ok"),
        ("/rooted", libc::O_WRONLY | libc::O_CREAT, IN_ROOT, "ok"),
        ("secret", libc::O_RDONLY, 0, "ok"),
        ("secret", libc::O_WRONLY, 0, "EACCES"),
        ("/../secret", libc::O_RDONLY | libc::O_TRUNC, IN_ROOT, "EACCES"),
        ("way", libc::O_WRONLY | libc::O_CREAT, 0, "EACCES"),
        ("../outside/file", libc::O_RDONLY, 0, "EACCES"),
    ];
    let calls =
        rows.map(|(path, flags, resolve, _)| format!("probe openat2 {path} {flags} {resolve}"));
    let out = f.sh(&["--protect", "secret"], &calls.join("; "));
    if f.receipt()["enforcement"]["landlock_abi"].as_u64().unwrap() < 3 {
        out.prints(&["ENOSYS"; 7].join("\n"));
    } else {
        out.prints(&rows.map(|(.., result)| result).join("\n"));
        assert_eq!(changes(&f.receipt()), ["created made", "created rooted"]);
        assert_eq!(f.denials(), ["write outside/new 1", "write ws/secret 2"]);
    }
    assert_eq!((f.read("ws/secret"), f.exists("outside/new")), ("kept".into(), false));
}

#[test]
fn debuggers_and_sanitizers_can_trace() {
    let f = Fixture::new();
    f.write(
        "ws/leak.c",
        "#include <stdlib.h>\nint main(void) { void *volatile lost = malloc(7); lost = 0; }",
    );
    // The handler has the keeper trace the shell, and whatever that forks.
    let script = "
        trap : USR1; strace -qq -o /dev/null -p $$ & until grep -q \"TracerPid:.$!\" /proc/$$/status; do :; done; kill $!
        cc -g -o plain leak.c && gdb -batch -ex 'break main' -ex run -ex continue ./plain | grep -c 'Breakpoint 1, main\\|exited normally'
        strace -f -qq -o calls -e trace=mkdir,mkdirat sh -c 'mkdir traced' && grep -c 'traced.* = 0' calls
        cc -fsanitize=leak -o checked leak.c && ./checked 2>&1 | grep -c '7 byte(s) leaked'";
    f.sh(&["--timeout", "2m"], script).ok().prints("2\n1\n1");
}

#[test]
fn a_run_that_cannot_be_traced_says_so() {
    let mut f = Fixture::new();
    f.deny_calls(&["ptrace=1"]);
    let out = f.command(&["run", "--", "touch", "made"]).output_of().ok();
    assert_eq!(out.stderr.contains("EINTR"), cfg!(target_arch = "x86_64"), "{}", out.stderr);
    assert!(f.exists("ws/made"));
}

#[test]
fn undo_restores_a_tree_that_is_deeper_than_a_path_can_name() {
    let f = Fixture::new();
    let descend = "for _ in $(seq 20); do n=$(printf 'z%.0s' $(seq 250)); mkdir -p $n; cd $n; done";
    f.host(&format!("{descend}; echo before >file"));
    f.sh(&[], &format!("{descend}; echo after >file; echo x >new")).ok();
    f.run(&["undo"]).ok();
    assert_eq!(f.host(&format!("{descend}; cat file; ls")), "before\nfile\n");
}
