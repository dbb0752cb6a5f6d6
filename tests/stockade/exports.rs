//! `export`, on stand-in agents. The Python tests check the real CLIs' exports with the formats'
//! own validators, and the page in a browser.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::formats::{install, sources};
use crate::support::peer::{KEY, provider};
use crate::support::pty::Pty;
use crate::support::records::{append, claude, lines, with};
use crate::support::{Fixture, OutputOf, files_in, listed, text};

const TEXT_FORMATS: [&str; 4] = ["atif", "otlp", "html", "markdown"];

#[track_caller]
fn export(f: &Fixture, format: &str, more: &[&str]) -> String {
    f.run(&[&["export", "--format", format], more].concat()).ok().stdout
}

#[track_caller]
fn atif(f: &Fixture, more: &[&str]) -> Value {
    serde_json::from_str(&export(f, "atif", more)).unwrap()
}

fn says(id: &str, words: &str) -> Value {
    claude::block(id, "model-a", 100, 10, json!({"type": "text", "text": words}))
}

fn calls(id: &str, name: &str, input: Value) -> Value {
    let call = json!({"type": "tool_use", "id": id, "name": name, "input": input});
    claude::block(id, "model-a", 100, 10, call)
}

fn returns(id: &str, result: &str) -> Value {
    let content = json!([{"type": "tool_result", "tool_use_id": id, "content": result}]);
    json!({"type": "user", "message": {"content": content}})
}

/// Has a stand-in write `records` after it has run `script`.
fn install_agent(f: &Fixture, script: &str, records: &[Value]) {
    f.write("bin/records", lines(records));
    f.install_agent(&format!("{script}\ncat {} >>$T", f.at("bin/records")));
}

fn run(f: &Fixture, options: &[&str], script: &str, records: &[Value]) {
    install_agent(f, script, records);
    f.run(&[options, &["claude", "-p"]].concat()).ok();
}

fn token() -> String {
    format!("ghp_{}", "Zq8x".repeat(9))
}

#[test]
fn a_resumed_run_has_its_own_steps_with_their_texts_whole() {
    let f = Fixture::new();
    // The two runs' texts differ only past the point where the log cuts them.
    let long = |end: &str| format!("{}{end}", "many wörds ".repeat(400));
    let records = |run: &str| {
        let (id, result) = (format!("call-{run}"), "line\n".repeat(300_000) + run);
        let call = calls(&id, "Write", json!({"content": long(run), "count": 3}));
        [claude::prompt(&long(run)), call, returns(&id, &result), says(run, &long(run))]
    };
    run(&f, &[], "", &records("first"));
    install_agent(&f, "", &records("second"));
    f.run(&["resume", "--", "-p"]).ok();
    for (number, run) in [("1", "first"), ("2", "second")] {
        let trajectory = atif(&f, &["--run", number, "--unredacted"]);
        let steps = &trajectory["steps"];
        assert_eq!(listed(&trajectory, "steps", &["source"]), ["user", "agent", "agent"]);
        assert_eq!([text(&steps[0]["message"]), text(&steps[2]["message"])], [&long(run); 2]);
        assert_eq!(
            steps[1]["tool_calls"][0]["arguments"],
            json!({"content": long(run), "count": 3})
        );
        let result = text(&steps[1]["observation"]["results"][0]["content"]);
        assert!(result.len() > 1 << 20 && result.ends_with(run));
        assert_eq!(trajectory["final_metrics"]["total_prompt_tokens"], 200);
    }
    assert!(export(&f, "markdown", &[]).contains("wörds second"));

    std::fs::remove_dir_all(text(&f.receipt()["paths"]["evidence"])).unwrap();
    let trajectory = atif(&f, &[]);
    assert_eq!(trajectory["steps"][0]["extra"]["cut"], true);
    assert!(text(&trajectory["notes"]).contains("Texts cut short: 4"));
}

#[test]
fn secrets_are_taken_out_everywhere_and_before_any_cut() {
    let upstream = provider();
    let (f, token) = (Fixture::with_endpoint(&upstream.url), token());
    let across = |limit: usize| format!("{} {token} {KEY} end", "x".repeat(limit - 20));
    let records = [
        claude::prompt(&across(2000)),
        calls("c", "Bash", json!({"command": format!("use {KEY}")})),
        returns("c", &across(64 << 10)),
        says("a", &across(2000)),
    ];
    let script = format!("echo {token} | tee $'\\xff'-{token} ../outside/{token} plain");
    run(&f, &["--label", &format!("note={token}"), "--max-tokens", "9999"], &script, &records);
    for format in TEXT_FORMATS {
        let (redacted, raw) = (export(&f, format, &[]), export(&f, format, &["--unredacted"]));
        assert!(redacted.contains("[redacted]") || redacted.contains("&#91;redacted]"), "{format}");
        assert!(!redacted.contains("Zq8x") && !redacted.contains(KEY), "{format}");
        assert!(!redacted.replace([' ', '\n'], "").contains("90,113,56,120"), "{format}");
        let label =
            if format == "otlp" { r#"redacted","value":{"boolValue":false"# } else { "Unredacted" };
        assert!(
            raw.contains(&token) && raw.contains(label) && !redacted.contains(label),
            "{format}"
        );
    }
    assert!(text(&atif(&f, &[])["steps"][0]["message"]).ends_with("x [redacted] [redacted] end"));
}

#[test]
fn an_imported_run_exports_as_it_did_where_it_ran() {
    let upstream = provider();
    let (f, elsewhere) = (Fixture::with_endpoint(&upstream.url), Fixture::new());
    // Redaction moves every later record, and one secret lies where the log cuts.
    let long = |end: &str| format!("{KEY} {} {} {end}", "word ".repeat(390), token());
    run(&f, &[], "ask one", &[claude::prompt(KEY), says("one", &long("first"))]);
    let call = calls("c", "Bash", json!({"command": long("call")}));
    let records = [call, returns("c", &long("result")), says("two", &long("second"))];
    install_agent(&f, "ask c; ask two; echo new > file", &records);
    f.run(&["resume", "--", "-p"]).ok();
    f.run(&["export", "-o", "../run.tar.zst"]).ok();
    elsewhere.run(&["import", &f.at("run.tar.zst")]).ok();
    let session = f.receipt()["session"].take();
    for format in TEXT_FORMATS {
        assert_eq!(export(&elsewhere, format, &[text(&session)]), export(&f, format, &[]));
    }
    let answer = atif(&elsewhere, &[text(&session)])["steps"][1]["message"].take();
    assert!(text(&answer).ends_with("word  [redacted] second"), "{answer}");
}

#[test]
fn the_agents_text_stays_text() {
    let f = Fixture::new();
    let hostile = "<img src=x>|`@team\u{1b}[2J\u{9b}\u{202e}##[error]x\n::error::x\r::warning::x\n```\n````\n# [a](b)";
    let mut answer = says("a", &format!("{hostile}\n{}\nafter", "`".repeat(300)));
    answer["message"]["model"] = json!(hostile);
    let records = [calls("c", hostile, json!({hostile: hostile})), returns("c", hostile), answer];
    f.write("ws/name", hostile);
    run(&f, &[], r#"cp name "$(cat name)"; touch "../outside/$(cat name)""#, &records);
    for format in TEXT_FORMATS {
        let out = export(&f, format, &[]);
        assert!(out.contains("@team") && !out.contains("##["), "{format}");
        assert!(!out.contains(|c: char| c.is_control() && c != '\n'), "{format}");
        assert!(out.lines().all(|line| !line.trim_start().starts_with("::")), "{format}");
    }
    assert!(!export(&f, "html", &[]).contains("<img"));
    assert!(text(&atif(&f, &[])["steps"][1]["message"]).starts_with(hostile));

    let (mut fence, mut markup) = (None, String::new());
    for line in export(&f, "markdown", &[]).lines() {
        let ticks = line.trim_start().bytes().take_while(|&byte| byte == b'`').count();
        match fence {
            None if ticks >= 3 => fence = Some(ticks),
            None => markup.extend(line.split('`').step_by(2)),
            Some(length) => fence = fence.filter(|_| ticks < length),
        }
        assert!(fence.is_some() || [0, 3].contains(&line.matches('|').count()), "{line}");
    }
    assert!(fence.is_none() && markup.ends_with("Final message"), "{markup}");
    assert!(!markup.contains(['<', '@', '[']), "{markup}");
}

#[test]
fn tokens_are_the_gateways_and_add_up_to_the_receipts() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&upstream.url);
    let records = [claude::answer("a", 1, 2), claude::answer("forged", 5000, 5000)];
    run(&f, &[], "ask a; ask 'side model-b'", &records);
    let trajectory = atif(&f, &[]);
    let (steps, totals) = (&trajectory["steps"], &trajectory["final_metrics"]);
    assert_eq!(
        (&steps[0]["metrics"]["prompt_tokens"], steps[1].get("metrics")),
        (&json!(100), None)
    );
    assert_eq!(
        listed(&totals["extra"], "side_calls", &["response_id", "model_name"]),
        ["side model-b"]
    );
    assert_eq!([&totals["total_prompt_tokens"], &totals["total_completion_tokens"]], [200, 20]);
    assert_eq!(totals.get("total_cost_usd"), None);
    assert!(export(&f, "html", &[]).contains("Not plotted: 110 tokens"));
    assert!(export(&f, "markdown", &[]).contains("response_unwitnessed"));
}

#[test]
fn a_refusal_goes_to_the_one_call_that_fits_it() {
    let f = Fixture::new();
    let timed = |record: Value, year: u32| {
        with(record, json!({"timestamp": format!("{year}-01-01T00:00:00Z")}))
    };
    let mut records = Vec::new();
    for (id, end, result) in [("early", 2001, "one"), ("one", 2200, ""), ("two", 2200, "done")] {
        records.push(timed(calls(id, "Bash", json!({"command": format!("touch {id}")})), 2000));
        records.push(timed(returns(id, result), end));
    }
    run(&f, &[], "touch ../outside/{one,neither}", &[&records[..], &[says("a", "done")]].concat());
    let trajectory = atif(&f, &[]);
    let extra = |step: usize| &trajectory["steps"][step]["tool_calls"][0]["extra"];
    let matched = listed(extra(1), "denials", &["target", "inferred_from"]);
    assert_eq!(matched, [f.at("outside/one time and name")]);
    assert!(extra(0).is_null() && extra(2).is_null());
    assert_eq!(export(&f, "html", &[]).matches("not matched to a call").count(), 1);
}

#[test]
fn sub_agents_go_under_the_calls_that_started_them() {
    let f = Fixture::new();
    let start = |id: &str, prompt: &str| calls(id, "Agent", json!({"prompt": prompt}));
    let done =
        |id: &str, agent: &str| with(returns(id, ""), json!({"toolUseResult": {"agentId": agent}}));
    let records = [
        start("c1", "same"),
        start("c2", "same"),
        start("c3", "own"),
        done("c1", "b"),
        done("c2", "a"),
        says("end", "done"),
    ];
    let mut script = "mkdir -p $P/$id/subagents\n".to_owned();
    for (name, prompt) in [("a", "same"), ("b", "same"), ("c", "own"), ("d", "stray")] {
        let file = format!("$P/$id/subagents/agent-{name}.jsonl");
        script += &append(&file, &[claude::prompt(prompt), says(name, name)]);
    }
    run(&f, &[], &script, &records);
    let trajectory = atif(&f, &[]);
    let agents = trajectory["subagent_trajectories"].as_array().unwrap();
    let started = [0, 1, 2].map(|step| {
        let reference =
            &trajectory["steps"][step]["observation"]["results"][0]["subagent_trajectory_ref"][0];
        let agent =
            agents.iter().find(|it| it["trajectory_id"] == reference["trajectory_id"]).unwrap();
        (text(&agent["steps"][1]["message"]), reference["extra"]["inferred_from"].as_str())
    });
    assert_eq!((started, agents.len()), ([("b", None), ("a", None), ("c", Some("prompt"))], 4));
}

#[test]
fn every_other_format_of_store_gives_its_call_and_its_tokens() {
    let stores = [
        "droid",
        "forge",
        "gemini",
        "gemini-document",
        "hermes",
        "kimi",
        "openclaw",
        "opencode",
        "opencode2",
        "pi",
        "sidecar-message",
    ];
    for store in stores {
        let (f, harness) = (Fixture::new(), store.trim_end_matches("-document"));
        let long = "word ".repeat(500) + "end";
        let mut files = sources(store);
        files.iter_mut().for_each(|(_, content)| *content = content.replace("done", &long));
        install(&f, &files);
        f.host("mkdir store; cp -r ~/. store");
        let contract = f.run(&["harness", "show", harness]).ok().stdout;
        f.write("own.toml", contract.replace("\"pre-minted\"", "\"in-store\""));
        f.script("bin/agent", "cp -r store/. ~");
        f.run(&["run", "--harness", "../own.toml", "agent"]).ok();
        let (trajectory, usage) = (atif(&f, &[]), f.receipt()["usage"].take());
        let steps = trajectory["steps"].as_array().unwrap();
        let calling = steps.iter().filter(|step| step["tool_calls"][0]["arguments"].is_object());
        assert_eq!(calling.count(), 1, "{store}: {trajectory:#}");
        assert!(steps.iter().any(|step| step["message"] == long), "{store}: {steps:#?}");
        assert!(steps.iter().all(|step| step["metrics"]["prompt_tokens"] != 0), "{store}");
        let rest = &trajectory["final_metrics"]["extra"]["unitemised"];
        let counts = steps.iter().map(|step| &step["metrics"]).chain([rest]);
        let output: u64 = counts.filter_map(|it| it["completion_tokens"].as_u64()).sum();
        assert_eq!(output, usage["output"], "{store}");
    }
}

#[test]
fn changes_come_with_their_lines() {
    let f = Fixture::new();
    f.write("ws/edited", "one\ntwo\n");
    f.write("ws/old", "moved\n");
    f.sh(&[], "sed -i s/two/three/ edited; mv old new; printf '\\0' >binary; seq 3005 >long").ok();
    let summary = export(&f, "markdown", &[]);
    for line in ["modified edited  +1 -1", "renamed  old -> new", "created  long  +3005 -0"] {
        assert!(summary.lines().any(|it| it == line), "{summary}");
    }
    let page = export(&f, "html", &[]);
    for part in
        ["removed>-two</p><p class=added>+three<", "And 6 more lines", "binary, large or past"]
    {
        assert!(page.contains(part), "{part}");
    }
}

#[test]
fn what_is_not_known_is_not_zero() {
    let f = Fixture::new();
    f.sh(&["--enforcement", "landlock"], "touch file; exit 3").exits(3);
    let summary = export(&f, "markdown", &[]);
    assert!(summary.contains("failed") && summary.contains("| Exit | 3 |"), "{summary}");
    assert_eq!(summary.matches("Unknown: they were not observed").count(), 2);
    assert_eq!(export(&f, "html", &[]).matches("Unknown: they were not observed").count(), 2);
    assert_eq!(atif(&f, &[])["final_metrics"], json!({"total_steps": 1}));

    f.agent(&[], "true").ok();
    assert!(export(&f, "markdown", &[]).contains("| Tokens | unknown |"));
    assert_eq!(
        atif(&f, &[])["final_metrics"],
        json!({"total_steps": 1, "extra": {"accuracy": "unknown"}})
    );
    assert!(!export(&f, "otlp", &[]).contains("gen_ai.usage"));
}

#[test]
fn a_session_of_the_first_format_exports() {
    let (f, stored) = (Fixture::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/1"));
    f.host(&format!("cp -r {stored} ../state; rm -r ../state/sessions/*/home"));
    for (format, expected) in
        TEXT_FORMATS.into_iter().zip(["an answer", "chat model-a", "an answer", "an answer"])
    {
        let out = export(&f, format, &["ses_f87d"]);
        assert!(out.contains(expected) && out.contains("/ROOT/outside/file"), "{out}");
    }
}

#[test]
fn a_huge_run_stays_within_the_stated_limits() {
    let f = Fixture::new();
    let script = r#"name=$(printf '\001%.0s' {1..240}); mkdir $name; touch {$name,../outside}/${name}{1..600}"#;
    run(&f, &[], script, &[says("a", &"\u{1}\u{1}\u{1} ".repeat(300_000))]);
    let summary = export(&f, "markdown", &[]);
    assert!(summary.len() < 1 << 20 && summary.matches("which are not shown").count() == 3);

    let events = f.receipt()["paths"]["events"].take();
    let line = json!({"at": "", "type": "ending", "ending": {"kind": "completed"}, "file": "f", "offset": 0, "sub_agent": false});
    std::fs::write(text(&events), lines(&[line]).repeat(100_007) + "damage\n").unwrap();
    let spans = export(&f, "otlp", &[]);
    assert!(
        spans.contains("The first 7 events are left out") && spans.contains("cannot be read: 1")
    );
}

#[test]
fn a_file_is_written_whole_and_never_through_a_link() {
    let f = Fixture::new();
    f.sh(&[], "true").ok();
    let mode = |name: &str| f.path(name).metadata().unwrap().permissions().mode() & 0o777;
    for (name, format) in
        ["a.atif.json", "a.otlp.json", "a.HTML", "a.md"].into_iter().zip(TEXT_FORMATS)
    {
        f.run(&["export", "-o", name]).ok().prints("");
        assert_eq!(f.read(&format!("ws/{name}")), export(&f, format, &[]));
    }
    f.write("ws/ordinary", "");
    assert_eq!(mode("ws/a.md"), mode("ws/ordinary"));
    f.run(&["export", "-o", "a.md", "--unredacted"]).ok();
    assert_eq!(mode("ws/a.md"), 0o600);

    f.write("outside/precious", "kept");
    f.link("ws/link.md", "../outside/precious");
    let before = files_in(f.path("ws"));
    f.run(&["export", "-o", "link.md"]).refuses("invalid_arguments", "not a regular file");
    f.run(&["export", "-o", "a.json"]).refuses("invalid_arguments", "no format");
    f.run(&["export", "-o", "no/a.md"]).refuses("store_failure", "no/a.md");
    f.run(&["export", "-o", "b.tar.zst", "--run", "1"])
        .refuses("invalid_arguments", "all of a session's runs");
    let (_master, terminal) = Pty::open();
    let mut command = f.command(&["export", "--format", "bundle"]);
    command.stdout(terminal).output_of().refuses("invalid_arguments", "terminal");
    assert_eq!((files_in(f.path("ws")), &*f.read("outside/precious")), (before, "kept"));
}
