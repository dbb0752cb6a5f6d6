//! When a batch skips a job, and what it does with a whole batch: its budget, its ids and its bundles.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::action::yaml;
use crate::batch::{batch, job};
use crate::batch_worktrees::repository;
use crate::support::model::Model;
use crate::support::records::{append, claude, lines, with};
use crate::support::{Fixture, Running, Who, eventually, files_in, listed, text};

/// For each job: `skipped`, or why it ran again, or `ran`.
#[track_caller]
fn rerun(f: &Fixture, args: &[&str]) -> Vec<String> {
    let describe = |job: &Value| match job["stale"].as_str() {
        _ if job["skipped"] == true => "skipped".into(),
        why => why.unwrap_or("ran").replace(&f.at(""), ""),
    };
    batch(f, args, 0)["jobs"].as_array().unwrap().iter().map(describe).collect()
}

const CHANGED: &str = "its line or its rules have changed";

#[test]
fn a_job_that_is_edited_and_edited_back_runs_each_time() {
    for (args, has_id, dir) in
        [(&[][..], true, "ws"), (&[], false, "ws"), (&["--worktrees"], true, "ws.worktrees/one")]
    {
        let f = repository();
        for letter in ["A", "B", "A"] {
            let mut line = job("one", &format!("echo {letter} >r"));
            if !has_id {
                line["id"] = Value::Null;
            }
            f.write("jobs.jsonl", lines(&[line]));
            assert_ne!(rerun(&f, args), ["skipped"]);
            assert_eq!(f.read(&format!("{dir}/r")), format!("{letter}\n"));
        }
        assert_eq!(rerun(&f, args), ["skipped"]);
    }
}

#[test]
fn a_job_runs_again_when_what_it_depends_on_has_changed() {
    let mut f = repository();
    f.write("base.toml", "extends = 'workspace'");
    f.write("policy.toml", "extends = 'base.toml'");
    f.write("outside/task", "echo $TARGET >made; git add made; git commit -qm made; true\n");
    let options = json!({"policy": "../policy.toml", "read": ["../outside"], "env": {"TARGET": null, "MY_TOKEN": null}, "secret": ["MY_*"]});
    let first = with(json!({"id": "one", "command": ["bash", f.at("outside/task")]}), options);
    f.write("jobs.jsonl", lines(&[first, job("two", "echo more >>made; git commit -qam more")]));
    f.set("MY_TOKEN", "first-secret-value");
    assert_eq!(rerun(&f, &[]), ["ran", "ran"]);
    // The jobs' own commits, a comment and a new key change nothing.
    f.write("base.toml", "extends = 'workspace' # as before");
    f.set("MY_TOKEN", "second-secret-value");
    assert_eq!(rerun(&f, &[]), ["skipped", "skipped"]);

    f.write("base.toml", "extends = 'workspace'\ntimeout = '1h'");
    assert_eq!(rerun(&f, &[]), [CHANGED, "skipped"]);
    for file in ["home/.config/stockade/config.toml", "ws/.stockade.toml"] {
        f.write(file, format!("protect = ['guarded-{}']", file.len()));
        assert_eq!(rerun(&f, &[]), [CHANGED; 2], "{file}");
    }
    f.run(&["allow", "--local", "5432", "--save"]).ok();
    assert_eq!(rerun(&f, &[]), [CHANGED; 2]);
    f.set("TARGET", "other");
    assert_eq!(rerun(&f, &[]), [CHANGED, "skipped"]);
    f.host("echo '# edited' >>../outside/task");
    assert_eq!(rerun(&f, &[]), ["outside/task has changed", "skipped"]);
    f.host("git commit -q --allow-empty -m mine");
    assert_eq!(rerun(&f, &["--only", "one"]), ["HEAD has moved"]);
    assert_eq!(rerun(&f, &[]), ["skipped", "HEAD has moved"]);
    f.host("rm made");
    assert_eq!(rerun(&f, &[]), ["ws/made is not as the batch left it"; 2]);
    assert_eq!(rerun(&f, &["--fresh", "--only", "two"]), ["ran"]);
    f.run(&["batch", "../jobs.jsonl", "--only", "three"])
        .refuses("invalid_arguments", "no job `three`");
}

#[test]
fn every_variable_counts_but_the_models_key_and_the_declared_secrets() {
    let mut f = Fixture::new();
    claude::stand_in(&f, &append("$T", &[claude::answer("a", 100, 10)]));
    let names = ["ISSUE_KEY", "NEXT_TOKEN", "DEPLOY", "ANTHROPIC_API_KEY"];
    let line = json!({"command": ["claude", "-p"], "env": names, "secret": ["DEPLOY"]});
    f.write("jobs.jsonl", lines(&[line]));
    for name in names {
        f.set(name, format!("the-first-value-of-{name}"));
    }
    assert_eq!(rerun(&f, &[]), ["ran"]);
    for (name, expected) in names.into_iter().zip([CHANGED, CHANGED, "skipped", "skipped"]) {
        f.set(name, format!("the-second-value-of-{name}"));
        assert_eq!(rerun(&f, &[]), [expected], "{name}");
    }
    // The same values give another fingerprint in another record.
    let fingerprint = "grep -h fingerprint ../state/batches/*/*.json && rm -r ../state/batches";
    let first = f.host(fingerprint);
    rerun(&f, &[]);
    assert_ne!(f.host(fingerprint), first);
}

#[test]
fn a_file_that_is_named_inside_an_argument_or_a_prompt_counts() {
    let f = Fixture::new();
    let prompt = |id, text| json!({"id": id, "command": ["true", text]});
    let cases = [
        ("t.sh", job("script", "sh t.sh")),
        ("task.md", job("copy", "cat task.md > p")),
        ("my task.md", job("quoted", "cat <'my task.md'|wc")),
        ("sub/u.sh", job("below", "cd sub && sh u.sh")),
        ("a.md", prompt("sentence", "Do what is in a.md.")),
        ("b.md", prompt("mention", "> @b.md:12, please")),
        ("c.md", json!({"id": "stdin", "command": ["cat"], "stdin": "Read `c.md`"})),
    ];
    f.write("jobs.jsonl", lines(&cases.clone().map(|(_, line)| line)));
    let write_all = |content: &str| {
        for (file, _) in &cases {
            f.write(&format!("ws/{file}"), content);
        }
    };
    write_all("true");
    assert_eq!(rerun(&f, &[]), ["ran"; 7]);
    assert_eq!(rerun(&f, &[]), ["skipped"; 7]);
    write_all("true # edited");
    assert_eq!(rerun(&f, &[]), cases.clone().map(|(file, _)| format!("ws/{file} has changed")));
    assert_eq!(rerun(&f, &[]), ["skipped"; 7]);

    f.write("jobs.jsonl", lines(&[job("optional", "cat extra.md || true")]));
    assert_eq!(rerun(&f, &[]), ["ran"]);
    f.write("ws/extra.md", "more");
    assert_eq!(rerun(&f, &[]), ["ws/extra.md is new"]);
}

#[test]
fn a_file_that_a_job_names_and_writes_does_not_make_it_run_again() {
    for enforcement in ["full", "landlock"] {
        let f = repository();
        f.host("touch ignored ../outside/log");
        let script = "echo more | tee -a file ignored new ../outside/log ../outside/new";
        let options = json!({"enforcement": enforcement, "write": ["../outside"]});
        f.write("jobs.jsonl", lines(&["a", "b"].map(|id| with(job(id, script), options.clone()))));
        assert_eq!(rerun(&f, &[]), ["ran"; 2]);
        assert_eq!(rerun(&f, &[]), ["skipped"; 2], "{enforcement}");
        f.host("echo mine >>file");
        assert_eq!(rerun(&f, &[]), ["ws/file has changed"; 2]);
        assert_eq!(rerun(&f, &[]), ["skipped"; 2], "{enforcement}");
    }
}

#[test]
fn a_job_runs_again_when_an_earlier_one_rewrites_its_input() {
    let f = Fixture::new();
    let reads = json!({"id": "reads", "command": ["cp", "plan", "done"]});
    for (plan, expected) in [("A", "ran"), ("B", "another job has changed a file that it names")] {
        f.write("jobs.jsonl", lines(&[job("plans", &format!("echo {plan} >plan")), reads.clone()]));
        assert_eq!(rerun(&f, &[])[1], expected);
        assert_eq!(f.read("ws/done").trim(), plan);
        assert_eq!(rerun(&f, &[]), ["skipped"; 2]);
    }
}

#[test]
fn a_job_in_a_worktree_runs_again_when_its_result_is_gone_or_its_base_has_moved() {
    const GONE: &str = "its worktree or its branch is gone";
    let f = repository();
    f.write("jobs.jsonl", lines(&[job("one", "echo work >>r")]));
    f.write("other.jsonl", lines(&[job("one", "echo work >>r")]));
    let stockade = crate::support::tools::stockade().display();
    for (change, expected) in [
        ("true", "ran"),
        ("git -C ../ws.worktrees/one commit -q --allow-empty -m review", "skipped"),
        ("git -C ../ws.worktrees/one reset -q --hard main", GONE),
        ("git worktree remove ../ws.worktrees/one", GONE),
        (&format!("{stockade} batch ../other.jsonl --worktrees"), GONE),
        (&format!("{stockade} allow one --local 5432 --save"), CHANGED),
        ("rm -r ../state/sessions", "its session is gone"),
        ("git commit -q --allow-empty -m next", "HEAD has moved"),
    ] {
        f.host(change);
        assert_eq!(rerun(&f, &["--worktrees"]), [expected], "{change}");
        assert_eq!(
            f.host("git merge-base --is-ancestor main stockade/one; git show stockade/one:r"),
            "work\n"
        );
    }
}

#[test]
fn the_budget_is_for_all_jobs_together_and_those_that_it_ended_run_again() {
    let f = Fixture::new();
    claude::stand_in(&f, &append("$T", &[claude::answer("a", 100, 10)]));
    let spend = |id| json!({"id": id, "command": ["claude", "-p"]});
    f.write("jobs.jsonl", lines(&["a", "b", "c"].map(spend)));
    f.write(
        "prices.json",
        r#"{"model-a": {"input_cost_per_token": 0.01, "output_cost_per_token": 0}}"#,
    );
    for budget in
        [&["--max-tokens", "150"][..], &["--max-cost", "1.5", "--prices", "../prices.json"]]
    {
        let summary = batch(&f, &[budget, &["--fresh"]].concat(), 1);
        assert_eq!(listed(&summary, "jobs", &["exit_code"]), ["0", "124", "null"]);
        assert_eq!((&summary["not_started"], &summary["over_budget"]), (&json!(1), &json!(true)));
        assert!(text(&summary["jobs"][1]["ending"]["message"]).contains("the batch"));
    }
    // The first job's tokens still count.
    let again = batch(&f, &["--max-tokens", "300"], 1);
    assert_eq!(
        listed(&again, "jobs", &["skipped", "exit_code"]),
        ["true 0", "false 0", "false 124"]
    );
    assert_eq!(rerun(&f, &[]), ["skipped", "skipped", "ran"]);
    // A job's own lower limit still holds, wherever it comes from.
    f.write("home/.config/stockade/config.toml", "max_tokens = 50");
    assert_eq!(batch(&f, &["--max-tokens", "1000"], 1)["failed"], 3);
    f.run(&["batch", "../jobs.jsonl", "--fresh", "--max-cost", "1"])
        .refuses("enforcement_unavailable", "needs prices");
    f.run(&["batch", "../jobs.jsonl", "--max-tokens", "0"])
        .refuses("invalid_arguments", "--max-tokens");
}

#[test]
fn a_running_job_gets_no_response_once_another_has_spent_the_budget() {
    let (f, mut model) = Model::start(Who::Caller);
    f.host("mkfifo waits spent");
    let waits = json!({"id": "waits", "command": ["claude", "-p", "RUN: echo >waits; cat spent"], "unattended": true});
    claude::stand_in(
        &f,
        &format!("cat waits\n{}", append("$T", &[claude::answer("a", 1_000_000, 0)])),
    );
    f.host("mv ../bin/claude spender");
    let spends = json!({"id": "spends", "command": ["./spender", "-p"], "harness": "claude"});
    f.write("jobs.jsonl", lines(&[waits, spends]));
    let running =
        f.start(&["batch", "../jobs.jsonl", "-j", "2", "--max-tokens", "900000", "--json"]);
    eventually("the budget is spent", || f.run(&["show", "spends"]).code == 0);
    assert_eq!(model.served()["responses"], 1);
    f.host("echo >spent");
    let summary: Value = serde_json::from_str(&running.finish().exits(1).stdout).unwrap();
    assert_eq!(summary["jobs"][0]["ending"]["kind"], "budget");
    assert_eq!(model.served()["responses"], 0, "since the last count");
}

#[test]
fn a_job_is_found_by_its_id_in_its_own_project() {
    let f = repository();
    f.write("jobs.jsonl", lines(&[job("docs", "touch up; sleep 100")]));
    f.write("other.jsonl", lines(&[with(job("docs", "true"), json!({"workspace": "../outside"}))]));
    let running = f.start(&["batch", "../jobs.jsonl", "--worktrees"]);
    eventually("the job runs", || f.exists("ws.worktrees/docs/up"));
    f.run(&["batch", "../other.jsonl", "--worktrees"])
        .refuses("invalid_arguments", "main checkout");
    f.run(&["batch", "../other.jsonl"]).ok();
    f.run(&["stop", "docs", "-C", "../bin"]).refuses("invalid_arguments", "2 projects");
    assert_eq!(f.json(&["stop", "docs"])["stopped"], true);
    running.finish().exits(1);
    assert_eq!(f.json(&["show", "docs"])["ending"]["kind"], "interrupted");
    assert_eq!(f.json(&["show", "docs", "-C", "../outside"])["workspace"], f.at("outside"));
    assert_eq!(f.host("git show stockade/docs:up"), "");
    f.run(&["show", "nobody"]).refuses("session_not_found", "nobody");
}

#[test]
fn a_pod_that_is_ended_or_killed_has_the_bundles_of_the_jobs_that_ended() {
    let pod =
        yaml("examples/ci/kubernetes-job.yml")["spec"]["template"]["spec"]["containers"][0].take();
    let words = ["command", "args"].iter().flat_map(|key| pod[key].as_array().unwrap()).map(text);
    let as_first_process = ["unshare", "-pf", "--kill-child", "--mount-proc"];
    let words: Vec<_> = as_first_process.into_iter().chain(words).collect();
    for (signal, bundles) in [
        (Signal::SIGTERM, &["done.tar.zst", "slow.tar.zst"][..]),
        (Signal::SIGKILL, &["done.tar.zst"]),
    ] {
        let mut f = Fixture::of(Who::Root);
        f.link("bin/stockade", &crate::support::tools::stockade().display().to_string());
        let (done, slow) = (job("done", "true"), job("slow", "touch up; sleep 100"));
        f.write("ws/jobs.jsonl", lines(&[done, job("elsewhere", "true"), slow]));
        f.set("JOB_COMPLETION_INDEX", "1");
        f.set("RESULTS", f.at("results"));
        let running = Running::of(f.program(&words));
        eventually("the second job runs", || f.exists("ws/up"));
        let first = f.read(&format!("/proc/{0}/task/{0}/children", running.pid()));
        kill(Pid::from_raw(first.trim().parse().unwrap()), signal).unwrap();
        running.finish();
        assert_eq!(files_in(f.path("results")), bundles);
        f.set("STOCKADE_HOME", f.at("elsewhere"));
        f.run(&["import", "../results/done.tar.zst"]).ok();
        assert_eq!(f.json(&["show", "done"])["labels"]["job"], "done");
    }
}
