//! Kills and shortages: the receipt is true, or says what it lacks. `scripts/faults` does it at scale.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::records::{append, claude};
use crate::support::{
    Fixture, OutputOf, Running, eventually, files_in, is_alive, listed, text, tools,
};

const LOWER_BOUND: &str = "refusals are a lower bound";
const REFUSE_THRICE: &str = "for n in 1 2 3; do echo >../outside/file; done";

fn warns(receipt: &Value, words: &str) -> bool {
    receipt["warnings"].as_array().unwrap().iter().any(|warning| text(warning).contains(words))
}

fn logged(f: &Fixture, kind: &str) -> usize {
    let log = f.run(&["logs", "--json"]).ok().stdout;
    log.lines().filter(|line| serde_json::from_str::<Value>(line).unwrap()["type"] == kind).count()
}

/// A file of the only session's first run.
fn run_file(f: &Fixture, name: &str) -> String {
    format!("state/sessions/{}/runs/1/{name}", text(&f.json(&["list"])[0]["session"]))
}

fn kill_pid(pid: &str) {
    kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
}

/// Starts a stand-in that makes a call, is refused and waits, and returns once the call is logged.
fn after_a_call(f: &Fixture, args: &[&str]) -> Running {
    let call = append("$T", &[claude::call("a", "a", 100, 10)]);
    claude::stand_in(f, &format!("{REFUSE_THRICE}\n{call}echo; read -r"));
    let mut run = f.start(args);
    run.line();
    eventually("the call is logged", || logged(f, "tool_call") == 1);
    run
}

/// It never ends by itself, so its pid and its keeper's are theirs until one of them is killed.
const BUSY: &str = r#"echo $PPID; echo $$; rm removed
    while :; do
        printf "$RECORD\n" $((++n)) >>$T; echo $n >>edited; echo $n >new-$n
        echo 2>&1 >../outside/file
        ((n % 8 != 1)) || setsid -f bash -c 'echo pid $$; while sleep 0.01; do echo >>detached; done'
    done"#;

fn kill_at(seed: u64) {
    let f = Fixture::new();
    let record = claude::answer("m%d", 100, 10);
    claude::stand_in(&f, &format!("RECORD='{record}'\n{BUSY}"));
    ["ws/edited", "ws/removed"].iter().for_each(|name| f.write(name, name));
    let (victim, mut run) = (seed % 4, f.start(&["claude", "-p"]));
    // The first of the four is the supervisor, from its first millisecond.
    let pids = (victim > 0).then(|| [run.pid().to_string(), run.line(), run.line()]);
    std::thread::sleep(Duration::from_micros((seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) * 2));
    kill_pid(&pids.as_ref().map_or(run.pid().to_string(), |it| it[victim as usize - 1].clone()));
    let said = run.finish().stdout;

    let sessions = f.json(&["list"]);
    let Some(session) = sessions[0]["session"].as_str() else {
        assert_eq!((said.as_str(), f.exists("ws/removed")), ("", true), "seed {seed}");
        return;
    };
    let receipt = f.json(&["show", session]);
    assert_eq!(receipt["ending"]["kind"], "killed", "seed {seed}");
    let detached = said.lines().filter_map(|line| line.strip_prefix("pid "));
    assert!(!detached.chain(pids.iter().flatten().skip(2).map(String::as_str)).any(is_alive));
    assert_eq!(files_in(f.path("outside")), [""; 0]);

    let transcripts = f.host("find ../state -path '*/home/.claude/projects/p/*' -exec cat {} +");
    let responses = receipt["usage"]["responses"].as_u64().unwrap_or(0) as usize;
    assert_eq!(responses, transcripts.matches('\n').count(), "seed {seed}");
    let counted = receipt["denials"][0]["count"].as_u64().unwrap_or(0) as usize;
    let refused = said.matches("outside/file: Permission denied").count();
    // The agent may have died between a refusal and saying so.
    assert!(counted <= refused + 1 && (counted >= refused || warns(&receipt, LOWER_BOUND)));
    for command in ["logs", "diff", "undo", "verify"] {
        f.run(&[command, session]).ok();
    }
    assert_eq!(f.host("ls; cat *"), "edited\nremoved\nws/editedws/removed", "seed {seed}");
}

#[test]
fn twenty_kills_each_leave_a_true_receipt_and_nothing_else() {
    std::thread::scope(|scope| {
        for first in [0, 10] {
            scope.spawn(move || (first..first + 10).for_each(kill_at));
        }
    });
}

#[test]
fn a_run_whose_keeper_was_killed_owns_up_to_its_counts_and_can_be_undone() {
    let f = Fixture::new();
    // The last write comes well after the last entry in the journal.
    let script = format!("{REFUSE_THRICE}; exec 3>new; sleep 0.05; echo >&3; echo $PPID; read -r");
    let mut run = f.start(&["run", "bash", "-c", &script]);
    kill_pid(&run.line());
    run.finish().exits(137).says("outside/file: Permission denied");
    assert!(warns(&f.receipt(), LOWER_BOUND) && f.exists("ws/new"));
    f.run(&["undo"]).ok();
    assert!(!f.exists("ws/new"));
}

#[test]
fn recovery_logs_the_rest_of_a_record_that_was_logged_in_part() {
    let f = Fixture::new();
    let run = after_a_call(&f, &["claude", "-p"]);
    let events = run_file(&f, "events.jsonl");
    run.signal(Signal::SIGKILL);
    run.finish();
    f.host(&format!("sed -i /tool_call/d ../{events}"));
    assert_eq!([logged(&f, "model_response"), logged(&f, "tool_call")], [1, 1]);
    let receipt = f.receipt();
    assert_eq!(listed(&receipt, "denials", &["count"]), ["3"]);
    assert_eq!(receipt["warnings"], json!([]));
    f.run(&["verify"]).ok();
}

#[test]
fn a_kill_during_the_sealing_repeats_no_event() {
    let f = Fixture::new();
    f.sh(&[], REFUSE_THRICE).exits(1);
    fs::rename(f.path(&run_file(&f, "receipt.json")), f.path("receipt.json")).unwrap();
    f.host("cd ../state/sessions/*/runs/1; touch started");
    assert_eq!([logged(&f, "denial"), logged(&f, "run_ended")], [1, 1]);
    assert_eq!(f.receipt()["ending"]["kind"], "failed");
    f.run(&["verify"]).ok();
}

/// Runs a shell script that has `$S` for stockade, with the state directory on a 4 MiB disk.
fn on_a_small_disk(f: &Fixture, script: &str) -> Value {
    let script = format!(
        "S={}; mkdir ../state; mount -t tmpfs -o size=4m,mode=700 tmpfs ../state; mkfifo ../go
        fill() {{ cat /dev/zero 2>&1 >../state/filler | grep -q 'No space left'; }}
        {script}
        $S verify >&2; $S show --json",
        tools::stockade().display()
    );
    let mut command = f.program(&["unshare", "--map-root-user", "--mount", "bash", "-ec", &script]);
    serde_json::from_str(&command.output_of().ok().stdout).unwrap()
}

#[test]
fn a_receipt_that_had_no_room_is_made_later_and_tells_of_no_kill() {
    let f = Fixture::new();
    let receipt = on_a_small_disk(
        &f,
        "$S run -- bash -c 'echo; read -r; for n in {1..200}; do echo >../outside/$n; done' \
            <../go 2> >(cat >../stderr) | { exec 3>../go; read -r; fill; echo >&3; cat; }
        $S show 2>../show-stderr && exit 1
        rm ../state/filler",
    );
    assert!(f.read("stderr").contains("store_failure"));
    assert!(f.read("show-stderr").contains("No space left"));
    assert!(warns(&receipt, "could not be stored") && warns(&receipt, LOWER_BOUND), "{receipt:#}");
    assert!(!warns(&receipt, "died") && receipt["ending"]["kind"] != "killed", "{receipt:#}");
}

#[test]
fn refusals_on_a_disk_that_was_full_for_a_while_are_all_counted() {
    let receipt = on_a_small_disk(
        &Fixture::new(),
        "$S run -- bash -c 'echo; read -r; for n in {1..200}; do echo >../outside/$n; done; echo; read -r' \
            <../go 2>/dev/null |
            { exec 3>../go; read -r; fill; echo >&3; read -r; rm ../state/filler; echo >&3; cat; }",
    );
    assert_eq!(listed(&receipt, "denials", &["count"]), ["1"; 200]);
}

#[test]
fn a_run_that_was_killed_before_its_keeper_began_can_be_undone() {
    let f = Fixture::new();
    f.sh(&[], "true").ok();
    f.host("cd ../state/sessions/*/runs/1; rm -rf receipt.* journal.jsonl undo; : >events.jsonl");
    assert_eq!(f.receipt()["warnings"], json!([]));
    f.run(&["undo"]).ok();
}

#[test]
fn a_supervisor_out_of_descriptors_does_not_call_the_evidence_altered() {
    let f = Fixture::new();
    let mut run = after_a_call(&f, &["claude", "-p"]);
    f.host(&format!("prlimit --pid {} --nofile=3", run.pid()));
    run.send("\n");
    run.finish().says("changes and refusals are unknown").says("store_failure").exits(125);
    let log = f.run(&["logs", "--json"]).ok().stdout;
    assert!(log.contains("capture_failed") && !log.contains("file_rewritten"), "{log}");
    assert_eq!(f.receipt()["usage"]["input"], 100);
    f.run(&["verify"]).ok();
}

#[test]
fn logs_passes_over_an_enormous_line_in_bounded_memory() {
    let mut f = Fixture::new();
    f.sh(&[], "true").ok();
    let events = run_file(&f, "events.jsonl");
    let after = format!("\n{}", f.read(&events));
    File::create(f.path(&events)).unwrap().write_all_at(after.as_bytes(), 256 << 20).unwrap();
    f.through = ["prlimit", "--data=100000000"].map(Into::into).into();
    f.run(&["logs"]).says("an event cannot be read").ok();
    assert_eq!(logged(&f, "run_ended"), 1);
}
