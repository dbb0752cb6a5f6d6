//! `--max-memory`, `--max-processes` and the receipt's `resources`. Every hog here is bounded, and
//! gives up by itself.

mod cgroups;

use serde_json::{Value, json};

use crate::support::*;

const MIB: u64 = 1 << 20;
/// `hold` waits to be ended. `rest` lasts for several samples, since nothing announces one.
const PRELUDE: &str = "import ctypes, mmap, os, signal, subprocess, sys, threading, time
MIB = 1 << 20
def hold(): time.sleep(40); os._exit(7)
def rest(): time.sleep(0.6)
def fill(fd, size):
    for _ in range(size): os.write(fd, b'x' * MIB)
";

fn python(f: &Fixture, options: &[&str], script: &str) -> Out {
    let script = format!("{PRELUDE}{script}");
    f.run(&[&["run", "-q"], options, &["--", "/usr/bin/python3", "-c", &script]].concat())
}

/// Returns the receipt's `resources`.
#[track_caller]
fn assert_ended_for(f: &Fixture, limit: &str) -> Value {
    let receipt = f.receipt();
    assert_eq!(receipt["resources"]["exceeded"], limit, "{receipt}");
    assert_eq!(receipt["ending"]["kind"], "budget");
    assert!(text(&receipt["ending"]["message"]).contains(&format!("--max-{limit}")), "{receipt}");
    receipt["resources"].clone()
}

#[track_caller]
fn assert_peak_within(f: &Fixture, mib: std::ops::Range<u64>) {
    let used = &f.receipt()["resources"];
    assert!(mib.contains(&(used["peak_memory_bytes"].as_u64().unwrap() / MIB)), "{used}");
    assert_eq!(used["exceeded"], Value::Null);
}

#[test]
fn a_memory_hog_is_ended_and_named_wherever_it_keeps_its_memory() {
    let f = Fixture::of(Who::User);
    for (how, script) in [
        ("deaf to SIGTERM", "signal.signal(15, signal.SIG_IGN); x = b'x' * (96 * MIB); hold()"),
        ("spread out", "os.fork(); os.fork(); x = b'x' * (24 * MIB); hold()"),
        (
            "detached",
            "if os.fork(): hold()\nos.setsid()\nif os.fork(): os._exit(0)\nx = b'x' * (96 * MIB); hold()",
        ),
        (
            "in a thread that outlives the first",
            "def hog(): rest(); x = b'x' * (96 * MIB); hold()
threading.Thread(target=hog).start(); ctypes.CDLL(None).pthread_exit(0)",
        ),
        ("shared", "m = mmap.mmap(-1, 96 * MIB)\nfor _ in range(96): m.write(b'x' * MIB)\nhold()"),
        ("in a memfd", "fill(os.memfd_create('hog'), 96); hold()"),
        (
            "in /dev/shm",
            "fd = os.open(f'/dev/shm/hog{os.urandom(8).hex()}', os.O_CREAT | os.O_RDWR)
fill(fd, 48); os.close(fd); x = b'x' * (32 * MIB); hold()",
        ),
        (
            "in a detached System V segment",
            "c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p
for _ in range(6):
    at = c.shmat(c.shmget(0, 16 * MIB, 0o600), None, 0)
    ctypes.memset(at, 1, 16 * MIB); c.shmdt(ctypes.c_void_p(at))
hold()",
        ),
    ] {
        let out = python(&f, &["--max-memory", "64M"], script);
        assert_eq!(out.code, 124, "{how}: {out:?}");
        let used = assert_ended_for(&f, "memory");
        assert!(used["peak_memory_bytes"].as_u64() >= Some(64 * MIB), "{how}: {used}");
        assert_eq!(used["max_memory_bytes"], 64 * MIB);
    }
}

#[test]
fn a_process_that_is_not_dumpable_counts_too() {
    let f = Fixture::of(Who::User);
    // Under `full` enforcement, this `prctl` does nothing.
    let script = "c = ctypes.CDLL(None); c.prctl(4, 0, 0, 0, 0); assert c.prctl(3, 0, 0, 0, 0) == 0
x = b'x' * (96 * MIB); hold()";
    python(&f, &["--enforcement", "landlock", "--max-memory", "64M"], script).exits(124);
    assert_ended_for(&f, "memory");
}

#[test]
fn what_is_shared_or_only_reserved_or_a_files_is_no_hog() {
    let f = Fixture::of(Who::User);
    for script in [
        // Ten forks, which end one after another.
        "x = b'x' * (64 * MIB)
for n in range(10):
    if not os.fork(): rest(); time.sleep(n / 100); os._exit(0)
for _ in range(10): os.wait()",
        // A child that waits between `vfork` and `exec`, in its parent's memory.
        "x = b'x' * (64 * MIB); os.mkfifo('gate')
subprocess.Popen('sleep 0.6; : >gate', shell=True)
os.posix_spawn('/bin/true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'gate', os.O_RDONLY, 0)])",
        "fd = os.memfd_create('both'); fill(fd, 64); m = mmap.mmap(fd, 0); m.find(b'y')
child = os.fork(); m.find(b'y'); rest()
if child: os.wait()",
        "x = b'x' * (64 * MIB); reserved = mmap.mmap(-1, 1 << 36, mmap.MAP_PRIVATE, 0)
fd = os.open('sparse', os.O_CREAT | os.O_RDWR); os.ftruncate(fd, 128 * MIB)
m = mmap.mmap(fd, 0, prot=mmap.PROT_READ); m.find(b'y'); rest(); os.unlink('sparse')",
    ] {
        let out = python(&f, &["--max-memory", "100M"], script);
        assert_eq!(out.code, 0, "{script}: {out:?}");
        assert_peak_within(&f, 64..100);
    }
}

#[test]
fn node_and_the_jvm_start_under_both_limits() {
    let f = Fixture::new();
    f.write(
        "ws/Main.java",
        r#"class Main { public static void main(String[] a) { System.out.println("java"); } }"#,
    );
    f.link("bin/node", tools::node().to_str().unwrap());
    let limits = ["--max-memory", "512M", "--max-processes", "4"];
    f.sh(&limits, "node -p '\"node\"' && java Main.java").ok().prints("node\njava");
    assert_peak_within(&f, 8..512);
}

#[test]
fn a_fork_loop_is_ended_and_named_and_leaves_nothing() {
    let f = Fixture::of(Who::User);
    let script = "signal.signal(15, signal.SIG_IGN); pids = os.open('pids', os.O_CREAT | os.O_WRONLY | os.O_APPEND)
for _ in range(6):
    if not os.fork(): os.setsid(); os.write(pids, b'%d ' % os.getpid())
hold()";
    python(&f, &["--max-processes", "20"], script).exits(124);
    let used = assert_ended_for(&f, "processes");
    assert!((21..=64).contains(&used["peak_processes"].as_u64().unwrap()), "{used}");
    assert!(!f.read("ws/pids").split_whitespace().any(is_alive));
}

#[test]
fn the_kernel_bounds_a_fork_bomb_and_leaves_room_for_threads() {
    let mut f = Fixture::of(Who::User);
    // In a cgroup, `pids.max` does this, and none is used under this enforcement.
    let options = ["--enforcement", "landlock", "--max-processes", "20"];
    let limit =
        |f: &Fixture| f.sh(&options, "ulimit -Hu").ok().stdout.trim().parse::<u64>().unwrap();
    let callers = f.host("ulimit -Hu").trim().parse().unwrap_or(u64::MAX);
    assert!((4116..callers).contains(&limit(&f)));
    f.through = ["bash", "-c", "ulimit -u 4000; exec \"$@\"", "-"].map(Into::into).into();
    assert_eq!(limit(&f), 4000);
}

#[test]
fn threads_and_processes_that_have_ended_do_not_count() {
    let f = Fixture::of(Who::User);
    let script = "for _ in range(20): threading.Thread(target=rest).start()
for _ in range(100): subprocess.run('/bin/true')
for child in [subprocess.Popen(['sleep', '0.6']) for _ in range(3)]: child.wait()";
    python(&f, &["--max-processes", "4"], script).ok();
    let used = &f.receipt()["resources"];
    assert_eq!((&used["peak_processes"], &used["exceeded"]), (&json!(4), &Value::Null));
}

#[test]
fn every_receipt_says_what_was_used() {
    let f = Fixture::new();
    let script = "x = b'x' * (64 * MIB)\nwhile time.process_time() < 0.3: pass";
    python(&f, &[], script).ok();
    assert_peak_within(&f, 64..100);
    let used = &f.receipt()["resources"];
    assert!((0.29..1.0).contains(&used["cpu_seconds"].as_f64().unwrap()), "{used}");
    assert_eq!((&used["peak_processes"], &used["max_memory_bytes"]), (&json!(1), &Value::Null));
    assert!(used["samples"] != 0 && used["memory_source"] == "largest_process", "{used}");

    // Work that begins after a quiet spell is sampled too.
    let script = "rest(); os.fork(); os.fork(); x = b'x' * (32 * MIB)
until = time.time() + 1.5
while time.time() < until: open('busy', 'w').close()";
    python(&f, &[], script).ok();
    assert_peak_within(&f, 128..180);
    let used = &f.receipt()["resources"];
    assert_eq!((&used["peak_processes"], &used["memory_source"]), (&json!(4), &json!("processes")));
}

#[test]
fn an_idle_run_with_no_limit_is_not_woken() {
    let f = Fixture::new();
    let mut run = f.start(&["run", "-q", "--", "sh", "-c", "echo ready; read line"]);
    assert_eq!(run.line(), "ready");
    let count = format!("cat /proc/{}/task/*/status | grep ctxt_switches", run.pid());
    eventually("two seconds with no wake-up", || {
        f.host(&count) == f.host(&format!("sleep 2; {count}"))
    });
    run.send("\n");
    run.finish().ok();
}

#[test]
fn a_receipt_that_is_made_after_a_crash_claims_only_what_is_known() {
    let f = Fixture::new();
    let mut run = f.start(&["run", "--max-memory", "1G", "--", "sh", "-c", "echo ready; sleep 40"]);
    assert_eq!(run.line(), "ready");
    run.signal(nix::sys::signal::Signal::SIGKILL);
    run.finish();
    let used = &f.receipt()["resources"];
    assert!(used["peak_processes"].is_null() && used["cpu_seconds"].is_f64(), "{used}");
    assert_eq!((&used["memory_source"], &used["samples"]), (&json!("largest_process"), &json!(0)));
}

#[test]
fn an_untrusted_project_can_lower_a_limit_and_not_raise_one() {
    let f = Fixture::new();
    f.write("home/.config/stockade/config.toml", "max_memory = '1G'\nmax_processes = 50");
    f.write("ws/.stockade.toml", "max_memory = '2G'\nmax_processes = 9\ntrace_reads = true");
    f.sh(&[], "true").ok();
    let receipt = f.receipt();
    let used = &receipt["resources"];
    assert_eq!([&used["max_memory_bytes"], &used["max_processes"]], [1 << 30, 9]);
    assert_eq!(receipt["trace_reads"], false);
}

#[test]
fn the_limits_are_policy_keys_and_bad_ones_are_refused() {
    let f = Fixture::new();
    f.write("limits.toml", "extends = 'workspace'\nmax_memory = '1G'\nmax_processes = 3\n");
    let script = "for n in 1 2 3; do sleep 40 & done; wait";
    f.sh(&["--policy", "../limits.toml"], script).exits(124);
    assert_eq!(assert_ended_for(&f, "processes")["max_memory_bytes"], 1 << 30);
    for (flag, value) in
        [("--max-memory", "lots"), ("--max-memory", "512"), ("--max-processes", "0")]
    {
        f.sh(&[flag, value], "true").refuses("invalid_arguments", flag);
    }
}

#[test]
fn a_detached_process_stops_too_while_a_limited_run_is_suspended() {
    let f = Fixture::new();
    let child = "setsid sh -c 'echo $$ >pid; exec sleep 100' &";
    f.write(
        "ws/script",
        format!("{child} until [ -s pid ]; do :; done; kill -STOP $$; echo on-$((1+1)); read"),
    );
    let is_stopped = || f.host("ps -o state= -p $(cat pid)").trim().eq_ignore_ascii_case("t");
    let mut pty = crate::support::pty::Pty::shell(&f);
    pty.send("$S run -q --max-processes 20 -- bash script\n");
    pty.expect("prompt>");
    crate::support::eventually("the child stops", is_stopped);
    pty.send("fg\n");
    pty.expect("on-2");
    assert!(!is_stopped());
}
