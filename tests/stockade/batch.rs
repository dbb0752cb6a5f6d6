//! `batch`, and the Rust API that starts runs the same way.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::records::{append, claude, lines, with};
use crate::support::{Fixture, OutputOf, changes, eventually, listed, text};

pub fn job(id: &str, script: &str) -> Value {
    json!({"id": id, "command": ["bash", "-c", script]})
}

pub fn batch(f: &Fixture, args: &[&str], code: i32) -> Value {
    serde_json::from_str(
        &f.run(&[&["batch", "../jobs.jsonl", "--json"], args].concat()).exits(code).stdout,
    )
    .unwrap()
}

#[test]
fn jobs_run_at_once_with_their_own_options_and_only_once() {
    let f = Fixture::new();
    claude::stand_in(&f, &append("$T", &[claude::answer("a", 100, 10)]));
    f.host("mkfifo meet");
    let jobs = [
        with(job("reads", "cat meet"), json!({"labels": {"team": "blue"}})),
        job("writes", "echo met >meet; echo >>count"),
        with(job("refused", "touch file"), json!({"policy": "read-only"})),
        json!({"id": "spends", "command": ["claude", "-p"], "max_tokens": 50}),
    ];
    f.write("jobs.jsonl", format!("\u{feff}{}", lines(&jobs).replace('\n', "\r\n\r\n")));
    let summary = batch(&f, &["-j", "2", "--summary", "../summary.json"], 1);
    assert_eq!(
        listed(&summary, "jobs", &["id", "line", "exit_code"]),
        ["reads 1 0", "writes 3 0", "refused 5 1", "spends 7 124"]
    );
    assert_eq!(["succeeded", "failed", "skipped"].map(|it| &summary[it]), [2, 2, 0]);
    assert_eq!(
        (&summary["usage"]["input"], &summary["jobs"][0]["labels"]["team"]),
        (&json!(100), &json!("blue"))
    );
    assert_eq!(f.read(text(&summary["jobs"][0]["stdout"])), "met\n");
    let refused = f.json(&["show", text(&summary["jobs"][2]["session"])]);
    assert_eq!(listed(&refused, "denials", &["target"]), [f.at("ws/file")]);
    assert_eq!(serde_json::from_str::<Value>(&f.read("summary.json")).unwrap(), summary);

    f.write("jobs.jsonl", lines(&[&[job("new", "true")], &jobs[..]].concat()));
    let table = f.run(&["batch", "../jobs.jsonl"]).exits(1).says("[5/5]").stdout;
    assert!(
        table.contains("budget (earlier)") && table.contains("3 succeeded, 2 failed"),
        "{table}"
    );
    assert_eq!(
        listed(&batch(&f, &["--retry-failed"], 1), "jobs", &["skipped"]),
        ["true", "true", "true", "false", "false"]
    );
    assert_eq!((f.read("ws/count").as_str(), f.sessions()), ("\n", 7));
}

#[test]
fn a_batch_that_was_ended_goes_on_where_it_stopped() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let f = Fixture::new();
        f.write(
            "jobs.jsonl",
            lines(&[
                job("a", "echo a >>log"),
                job("b", "mkdir once || exit 0; sleep 100"),
                job("c", "echo c >>log"),
            ]),
        );
        let running = f.start(&["batch", "../jobs.jsonl"]);
        eventually("the second job runs", || f.exists("ws/once"));
        running.signal(signal);
        assert_eq!(running.finish().code, if signal == Signal::SIGINT { 130 } else { -9 });
        assert_eq!(f.read("ws/log"), "a\n");
        assert_eq!(listed(&batch(&f, &[], 0), "jobs", &["skipped"]), ["true", "false", "false"]);
        assert_eq!(f.read("ws/log"), "a\nc\n");
    }
}

#[test]
fn shards_cover_each_job_once_whichever_way_they_are_counted() {
    for first in [0, 1] {
        let f = Fixture::new();
        f.write("jobs.jsonl", lines(&vec![json!({"command": ["true"]}); 7]));
        let shard = |index| {
            listed(&batch(&f, &["--shard", &format!("{index}/3")], 0), "jobs", &["line", "skipped"])
        };
        let mut ran: Vec<_> = (first..first + 3).flat_map(shard).collect();
        ran.sort();
        assert_eq!(ran, (1..=7).map(|line| format!("{line} false")).collect::<Vec<_>>());
        f.run(&["batch", "../jobs.jsonl", "--shard", "4/3"]).refuses("invalid_arguments", "I/N");
    }
}

#[test]
fn a_bad_line_is_named_before_any_job_starts() {
    let f = Fixture::new();
    let bad = |more| with(job("second", "true"), more).to_string();
    for (line, code, detail) in [
        ("{".into(), "invalid_arguments", "column 1"),
        ("[]".into(), "invalid_arguments", "expected a map"),
        (bad(json!({"command": "true"})), "invalid_arguments", "`command`"),
        (bad(json!({"max_token": 5})), "invalid_arguments", "`max_token` is not"),
        (bad(json!({"max_tokens": "5"})), "invalid_arguments", "`max_tokens`"),
        (bad(json!({"max_tokens": 5})), "enforcement_unavailable", "no harness"),
        (bad(json!({"policy": "none"})), "invalid_policy", "no policy"),
        (bad(json!({"id": "first"})), "invalid_arguments", "an earlier job"),
        (bad(json!({"id": "../up"})), "invalid_arguments", "`id`"),
        (bad(json!({"worktree": true})), "invalid_arguments", "main checkout"),
        (bad(json!({"stdin": "x".repeat(4 << 20)})), "limit_exceeded", "4 MiB"),
        ("[".repeat(99), "limit_exceeded", "nested"),
    ] {
        f.write("jobs.jsonl", format!("{}\n\n{line}\n", job("first", "true")));
        f.run(&["batch", "../jobs.jsonl"]).says("jobs.jsonl, line 3: ").refuses(code, detail);
    }
    f.write("jobs.jsonl", "\n");
    f.run(&["batch", "../jobs.jsonl"]).refuses("invalid_arguments", "holds no job");
    assert_eq!(f.sessions(), 0);
}

#[test]
fn each_job_commits_in_its_own_worktree_and_the_repositorys_hook_runs_confined() {
    let f = Fixture::new();
    f.write("home/.gitconfig", "[user]\nname = Test\nemail = test@example.test\n");
    f.host("git init -q; git commit -q --allow-empty -m start");
    f.script(
        "ws/.git/hooks/post-checkout",
        &format!("touch {} 2>hooked; true", f.at("outside/escaped")),
    );
    let commit = |id| job(id, &format!("echo {id} >file && git add file && git commit -qm {id}"));
    f.write("jobs.jsonl", lines(&[commit("one"), commit("two")]));
    let summary = batch(&f, &["--worktrees", "-j", "2"], 0);
    assert_eq!(summary["jobs"][1]["workspace"], f.at("ws.worktrees/two"));
    assert_eq!(
        f.host("git show stockade/one:file stockade/two:file; git status --short"),
        "one\ntwo\n"
    );
    assert!(f.read("ws.worktrees/one/hooked").contains("escaped': Permission denied"));
    assert!(!f.exists("outside/escaped") && f.sessions() == 2);
}

#[test]
fn threads_start_runs_through_the_rust_api() {
    let f = Fixture::new();
    let run = |script: &str| stockade::Run::new(["sh", "-c", script]).through(f.command(&[]));
    let one = |n: u32| {
        // The thread that starts a run is gone before the run is.
        let start = || {
            run("tee 0 1 2 3 </dev/null; sleep 0.1; cat")
                .option("policy", "read-only")
                .option("write", [n.to_string()])
                .option("stdin", "in")
                .start()
        };
        let running = std::thread::scope(|scope| scope.spawn(start).join().unwrap()).unwrap();
        let kinds: Vec<_> = running.events().map(|event| event.unwrap()["type"].take()).collect();
        assert_eq!(kinds, ["run_started", "denial", "denial", "denial", "run_ended"]);
        assert_eq!(std::fs::read_to_string(running.stdout()).unwrap(), "in");
        assert_eq!(changes(&running.wait().unwrap().receipt), [format!("created {n}")]);
    };
    std::thread::scope(|scope| (0..4).for_each(|n| drop(scope.spawn(move || one(n)))));

    let running = run("sleep 100").start().unwrap();
    let session = running.session().to_owned();
    running.cancel();
    assert_eq!(running.wait().unwrap().exit_code, 143);
    drop(run("sleep 100").in_session(&session).start().unwrap());
    assert_eq!(
        (&f.receipt()["run"], &f.receipt()["ending"]["kind"]),
        (&json!(2), &json!("killed"))
    );
    assert_eq!(run("true").option("policy", "none").start().err().unwrap().code, "invalid_policy");
}

#[test]
fn no_job_changes_what_configures_another() {
    let f = Fixture::new();
    f.write("ws/contract.json", r#"{"execution_root": "."}"#);
    f.write("outside/victim", "kept");
    let plant =
        format!("tee -a jobs.jsonl contract.json own <<<x; ln -s {} log", f.at("outside/victim"));
    let later =
        with(job("later", "echo output"), json!({"contract": "contract.json", "stdout": "log"}));
    let jobs = lines(&[job("first", &plant), later]);
    f.write("ws/jobs.jsonl", &jobs);
    f.run(&["batch", "jobs.jsonl"]).exits(1).says("later invalid_write_contract: an output file");
    assert_eq!(
        [f.read("ws/jobs.jsonl"), f.read("ws/own"), f.read("outside/victim")],
        [&jobs, "x\n", "kept"]
    );
    assert_eq!(f.read("ws/contract.json"), r#"{"execution_root": "."}"#);
    assert_eq!(f.denials(), ["write ws/contract.json 1", "write ws/jobs.jsonl 1"]);
}

#[test]
fn a_failure_of_stockades_own_fails_the_batch_even_if_nobody_reads_the_table() {
    let f = Fixture::new();
    f.write("jobs.jsonl", lines(&[with(job("full", "true"), json!({"receipt": "/dev/full"}))]));
    let summary = batch(&f, &[], 1);
    assert_eq!(summary["failed"], 1);
    assert!(text(&summary["jobs"][0]["error"]["message"]).contains("No space left"));

    f.write("jobs.jsonl", lines(&[job("fails", "false")]));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    f.command(&["batch", "../jobs.jsonl"]).stdout(writer).output_of().exits(1);
}

#[test]
fn a_jobs_files_are_those_of_its_own_run_however_they_are_spelt() {
    let f = Fixture::new();
    let both = json!({"stdout": "log", "stderr": "./log"});
    let missing = json!({"command": ["./missing"], "receipt": "../receipt"});
    f.write("receipt", "an earlier run's");
    f.script("ws/missing", "");
    let first = with(job("both", "echo out; echo err >&2; rm missing"), both);
    f.write("jobs.jsonl", lines(&[first, missing]));
    batch(&f, &[], 1);
    assert_eq!(f.read("ws/log"), "out\nerr\n");
    assert!(f.read("receipt").contains("command_not_found"));
}
