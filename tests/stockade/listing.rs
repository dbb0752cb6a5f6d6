//! `list` with its filters and totals, and `logs` as a person reads it.

use serde_json::{Value, json};

use crate::support::records::{append, claude, codex, with};
use crate::support::{Fixture, listed, text};

/// Changes the latest receipt, as another day or another model would have.
fn amend(f: &Fixture, fields: Value) {
    let receipt = f.receipt();
    let path = text(&receipt["paths"]["events"]).replace("events.jsonl", "receipt.json");
    f.write(&path, with(receipt, fields).to_string());
}

fn answers(f: &Fixture, args: &[&str], records: &[Value]) {
    claude::stand_in(f, &append("$T", records));
    f.run(args).ok();
}

fn by(model: &str, id: &str, input: u64) -> Value {
    claude::block(id, model, input, 1, json!({"type": "text", "text": "an answer"}))
}

fn rows(totals: &Value) -> Vec<String> {
    let keys = listed(totals, "rows", &["day", "model", "runs"]);
    let usages = totals["rows"].as_array().unwrap().iter().map(|row| &row["usage"]);
    let row =
        |(key, it): (&String, &Value)| format!("{key} {} {}", it["input"], text(&it["accuracy"]));
    keys.iter().zip(usages).map(row).collect()
}

#[test]
fn filters_choose_sessions_by_their_latest_run() {
    let f = Fixture::new();
    f.sh(&["--label", "name=old", "--label", "team=a=b"], "true").ok();
    amend(&f, json!({"started_at": "2020-02-03T23:59:59.000Z"}));
    f.sh(&["--label", "name=failed", "--label", "team=c"], "false").exits(1);
    answers(&f, &["--label", "name=claude", "claude", "-p"], &[by("m", "a", 1)]);
    let mut live = f.start(&["run", "--label", "name=live", "--", "bash", "-c", "echo; read -r"]);
    live.line();
    for (filter, expected) in [
        ("--label team", "failed old"),
        ("--label team=a=b", "old"),
        ("--label team --label name=failed", "failed"),
        ("--label team=", ""),
        ("--harness claude", "claude"),
        ("--harness codex,none", "live failed old"),
        ("--ending failed --ending running", "live failed"),
        ("--ending completed --harness none", "old"),
        ("--since 7d", "live claude failed"),
        ("--older-than 7d", "old"),
        ("--since 2020-02-03 --older-than 2020-02-04", "old"),
        ("--older-than 2020-02-04T00:30:00+01:00", ""),
    ] {
        let rows = f.json(&["list"].into_iter().chain(filter.split(' ')).collect::<Vec<_>>());
        let names = rows.as_array().unwrap().iter().map(|row| text(&row["labels"]["name"]));
        assert_eq!(names.collect::<Vec<_>>().join(" "), expected, "{filter}");
    }
    assert_eq!(f.run(&["list", "--ending", "failed"]).ok().stdout.lines().count(), 2);
    f.run(&["list", "--ending", "faild"]).refuses("invalid_arguments", "provider_error");
    f.run(&["list", "--since", "7"]).refuses("invalid_arguments", "7d");
    assert_eq!(f.json(&["list", "--usage", "--harness", "none"])["usage"], Value::Null);
}

#[test]
fn usage_covers_every_run_and_never_claims_more_than_is_known() {
    let f = Fixture::new();
    let totals = |filter: &[&str]| f.json(&[&["list", "--usage"], filter].concat());
    let day = |day: u8, cost: Value| {
        // A stand-in's figures are a lower bound, since it records no totals.
        let mut usage = f.receipt()["usage"].take();
        usage["accuracy"] = if cost.is_null() { "unknown" } else { "exact" }.into();
        let started_at = format!("2020-01-0{day}T23:59:59.000Z");
        amend(&f, json!({"started_at": started_at, "cost_usd": cost, "usage": usage}))
    };
    answers(&f, &["--label", "k=v", "claude", "-p"], &[by("m", "a", 10), by("n", "b", 20)]);
    day(1, json!(0.1));
    answers(&f, &["resume", "--", "-p"], &[by("m", "c", 100)]);
    day(2, json!(0.2));
    answers(&f, &["claude", "-p"], &[by("m", "d", 1000)]);
    day(2, json!(0.4));
    f.sh(&[], "true").ok();
    let first_day = ["2020-01-01 m 1 10 exact", "2020-01-01 n 1 20 exact"];
    let all = totals(&[]);
    assert_eq!(rows(&all), [&first_day[..], &["2020-01-02 m 2 1100 exact"]].concat());
    let figures =
        json!([all["runs"], all["runs_without_harness"], all["usage"]["input"], all["cost_usd"]]);
    assert_eq!(figures, json!([3, 1, 1130, 0.7]));
    assert_eq!(totals(&["--label", "k"])["usage"]["input"], 130);

    answers(&f, &["--label", "lost=yes", "claude", "-p"], &[]);
    day(2, Value::Null);
    let all = totals(&[]);
    let second_day = ["2020-01-02 null 1 null unknown", "2020-01-02 m 2 1100 lower_bound"];
    assert_eq!(rows(&all), [first_day, second_day].concat());
    assert_eq!(json!([all["usage"]["accuracy"], all["cost_usd"]]), json!(["lower_bound", null]));
    assert_eq!(totals(&["--label", "lost"])["usage"]["input"], Value::Null);
    let table = f.run(&["list", "--usage"]).ok().stdout;
    assert!(
        table.contains("1100+") && table.contains("at least 1134") && !table.contains('$'),
        "{table}"
    );

    // It could have had any label, day and model.
    f.write(&text(&f.receipt()["paths"]["events"]).replace("events.jsonl", "receipt.json"), "{");
    let chosen = rows(&totals(&["--label", "k"]));
    assert_eq!(chosen[..2], ["null null 1 null unknown", "2020-01-01 m 1 10 lower_bound"]);
}

#[test]
fn a_requested_model_a_lower_bound_and_a_live_run_are_marked() {
    let f = Fixture::new();
    let records =
        [codex::start(codex::ID, json!({})), vec![codex::usage("r", 5), codex::complete()]];
    codex::stand_in(&f, &append("$T", &records.concat()));
    f.run(&["codex", "exec"]).ok();
    assert_eq!(f.json(&["list", "--usage"])["rows"][0]["requested_only"], true);
    answers(&f, &["--label", "k=v", "claude", "-p"], &[by("m", "a", 10)]);
    assert!(rows(&f.json(&["list", "--usage", "--label", "k"]))[0].ends_with("m 1 10 lower_bound"));
    claude::stand_in(&f, "echo; read -r");
    let mut live = f.start(&["claude", "-p"]);
    live.line();
    let running = rows(&f.json(&["list", "--usage", "--ending", "running"]));
    assert!(
        running.len() == 1
            && running[0].starts_with("20")
            && running[0].ends_with("null 1 null unknown")
    );
}

#[test]
fn refusals_show_while_the_run_goes_on_and_stay_in_their_place() {
    let f = Fixture::new();
    let refused = "echo x >../outside/file";
    let last = append("$T", &[claude::answer("a", 1, 2)]);
    claude::stand_in(
        &f,
        &format!("echo; read -r; {refused}; curl -s refused.invalid; read -r; {refused}\n{last}"),
    );
    let mut run = f.start(&["--network", "none", "claude", "-p"]);
    run.line();
    let mut logs = f.start(&["logs", "-f"]);
    assert!(logs.line().contains("started"));
    run.send("\n");
    assert!(logs.line().ends_with(&format!("refused      write {}", f.at("outside/file"))));
    assert!(logs.line().ends_with("refused      network refused.invalid:80"));
    run.send("\n");
    let rest = logs.finish().ok().stdout;
    assert!(rest.contains("file (2 times)") && !rest.contains("network"), "{rest}");

    let after = f.run(&["logs"]).ok().stdout;
    let labels: Vec<_> = after.lines().map(|line| line[10..21].trim()).collect();
    assert_eq!(
        labels,
        ["started", "refused", "refused", "response", "assistant", "turn ended", "ended"]
    );
}

#[test]
fn logs_shortens_marks_and_colours() {
    let f = Fixture::new();
    let input = json!({"command": "make all", "description": "an aside"});
    let call = json!({"type": "tool_use", "id": "t", "name": "Bash", "input": input});
    let long =
        claude::prompt(&format!("{}\n{}last", "x".repeat(500), "00:00:00  ended\n".repeat(9)));
    let nested = append(
        "$P/$id/subagents/agent-a.jsonl",
        &[with(claude::answer("s", 1, 1), json!({"isSidechain": true}))],
    );
    let own = append("$T", &[long, claude::block("a", "m", 1, 1, call), claude::answer("b", 1, 1)]);
    claude::stand_in(&f, &format!("mkdir -p $P/$id/subagents\n{own}{nested}"));
    f.run(&["claude", "-p"]).ok();
    let (short, full) = (f.run(&["logs"]).ok().stdout, f.run(&["logs", "--full"]).ok().stdout);
    for part in [
        "x…\n",
        "|  00:00:00  ended\n",
        "… 8 more lines",
        "Bash make all\n",
        "[sub-agent] an answer",
    ] {
        assert!(short.contains(part), "no {part:?} in {short}");
    }
    assert!(full.contains(&"x".repeat(500)) && full.contains("last") && full.contains("an aside"));
    assert!(!short.contains('\x1b'));

    let on_terminal = |variables: &str| {
        let stockade = crate::support::tools::stockade().display();
        f.host(&format!("{variables} script -qec '{stockade} logs' /dev/null"))
    };
    assert!(on_terminal("TERM=xterm").contains("\x1b[32mended"));
    assert_eq!(on_terminal("TERM=xterm NO_COLOR=1").replace('\r', ""), short);
}

#[test]
fn the_summary_points_to_diff_and_undo_and_names_what_they_lack() {
    let f = Fixture::new();
    f.host("git init -q; echo ignored >.gitignore; head -c 50000 /dev/urandom >large");
    let summary = |script| f.run(&["run", "--undo-limit", "10K", "sh", "-c", script]).ok().stderr;
    assert!(!summary("true").contains("undo"));
    let changed = summary("touch new ignored; echo >large");
    let lacking = changed.lines().find(|line| line.starts_with("  no undo")).unwrap();
    assert!(lacking.contains("large") && lacking.contains("ignored"), "{changed}");
    assert!(!changed.contains("takes them back"), "{changed}");
    let command = |name| {
        let quoted = changed.split('`').find(|it| it.starts_with(&format!("stockade {name} ")));
        f.run(&quoted.unwrap().split(' ').skip(1).collect::<Vec<_>>())
    };
    assert!(command("diff").ok().stdout.contains("new"));
    command("undo");
    assert!(!f.exists("ws/new"));
}
