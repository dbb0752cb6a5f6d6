//! Every format's reader, on small stores: what it adds up, and what damage does to that.
//! `tests/fixtures/README.md` says where each store came from.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Fixture, eventually, files_in, problem_codes};

/// A fixture, its harness, its model, and its responses, input, cache reads, output, reasoning
/// and tool calls.
const STORES: &[(&str, &str, &str, [u64; 6])] = &[
    ("amp", "amp", "model-a", [3, 210, 2003, 46, 0, 1]),
    ("droid", "droid", "custom:requested-0", [2, 203, 2003, 43, 0, 1]),
    ("forge", "forge", "model-a", [2, 303, 2003, 53, 0, 1]),
    ("gemini", "gemini", "gemini-2.5-pro", [2, 203, 2003, 43, 10, 1]),
    ("gemini-document", "gemini", "gemini-2.5-pro", [2, 203, 2003, 43, 10, 1]),
    ("hermes", "hermes", "requested", [2, 203, 2003, 43, 10, 1]),
    ("hermes-old", "hermes", "model-a", [2, 203, 0, 43, 0, 1]),
    ("kimi", "kimi", "requested", [2, 203, 2003, 43, 0, 1]),
    ("kimi-cli", "kimi", "unknown", [2, 203, 2003, 43, 0, 1]),
    ("openclaw", "openclaw", "scripted-model", [2, 203, 2003, 43, 10, 1]),
    ("openclaw-log", "openclaw", "scripted-model", [2, 203, 2003, 43, 10, 1]),
    ("opencode", "opencode", "requested", [2, 205, 2005, 45, 10, 1]),
    ("opencode2", "opencode2", "requested", [2, 306, 3006, 66, 15, 1]),
    ("pi", "pi", "scripted-model", [2, 203, 2003, 43, 10, 1]),
    ("prime", "prime", "scripted-model", [2, 203, 2003, 43, 0, 1]),
    ("sidecar-message", "sidecar-message", "model-a", [2, 203, 2003, 43, 10, 1]),
    ("sidecar-session", "sidecar-session", "model-a", [2, 203, 2003, 43, 10, 1]),
];

/// A fixture's files, by their paths under HOME. `NAME.sql` builds the database `NAME`.
pub fn sources(fixture: &str) -> Vec<(String, String)> {
    let dir = format!("{}/tests/fixtures/{fixture}", env!("CARGO_MANIFEST_DIR"));
    let read = |name: String| (fs::read_to_string(format!("{dir}/{name}")).unwrap(), name);
    files_in(&dir).into_iter().map(read).map(|(content, name)| (name, content)).collect()
}

/// Writes the files into the fixture's HOME, and returns their names.
pub fn install(f: &Fixture, files: &[(String, String)]) -> Vec<String> {
    let install = |(name, content): &(String, String)| {
        let path = format!("home/{}", name.trim_end_matches(".sql"));
        if name.ends_with(".sql") {
            f.write(&path, "");
            let database = rusqlite::Connection::open(f.path(&path)).unwrap();
            database.execute_batch(&format!("PRAGMA synchronous = OFF; {content}")).unwrap();
        } else {
            f.write(&path, content);
        }
        path
    };
    files.iter().map(install).collect()
}

pub fn counts(figures: &Value) -> Value {
    let usage = &figures["usage"];
    let counts = ["responses", "input", "cache_read", "output", "reasoning"];
    counts.iter().map(|name| &usage[name]).chain([&figures["tool_calls"]]).cloned().collect()
}

fn read(f: &Fixture, harness: &str) -> Value {
    f.json(&["read", "--harness", harness])
}

/// Asserts that the survey has the true counts, or says that it has not and states no more.
#[track_caller]
fn true_or_flagged(survey: &Value, truth: [u64; 6], what: &str) {
    let sessions = survey["sessions"].as_array().unwrap();
    if sessions.len() == 1 && counts(&sessions[0]) == json!(truth) {
        return;
    }
    let flagged = survey["problems"] != json!([])
        || sessions.iter().any(|session| !problem_codes(session).is_empty());
    assert!(flagged && survey["usage"]["accuracy"] != "exact", "{what}: {survey:#}");
    assert!(survey["usage"]["input"].as_u64() <= Some(truth[1]), "{what}: {survey:#}");
}

#[test]
fn each_store_gives_what_was_served_and_every_format_has_one() {
    let mut formats = Vec::new();
    for (fixture, harness, model, truth) in STORES {
        let f = Fixture::new();
        install(&f, &sources(fixture));
        let sessions = &read(&f, harness)["sessions"];
        let session = &sessions[0];
        assert_eq!(
            json!([counts(session), session["models"][0]["name"], session["ending"]["kind"]]),
            json!([truth, model, "completed"]),
            "{fixture}: {sessions:#}"
        );
        assert!(sessions[1].is_null() && problem_codes(session).is_empty(), "{sessions:#}");
        formats.push(f.json(&["harness", "show", harness])["stores"][0]["format"].to_string());
    }
    formats.sort();
    formats.dedup();
    assert_eq!(formats.len(), 12, "all but Claude Code's and Codex's");
}

#[test]
fn a_live_run_gives_the_same_and_a_resume_counts_none_of_it_again() {
    for (fixture, harness, _, truth) in STORES.iter().filter(|store| store.0 != "amp") {
        let f = Fixture::new();
        let files = install(&f, &sources(fixture));
        f.host("mkdir store; cp -r ~/. store");
        // The stand-in ignores the ids that it is given.
        let contract = f.run(&["harness", "show", harness]).ok().stdout;
        let contract = contract.replace("\"pre-minted\"", "\"in-store\"");
        f.write(
            "own.toml",
            contract.replace("[resume]\nkind = \"args\"", "[resume]\nkind = \"api\""),
        );
        f.script("bin/agent", "cp -r store/. ~");
        f.run(&["run", "--harness", "../own.toml", "agent"]).ok();
        assert_eq!(f.receipt()["evidence"]["status"], "complete", "{fixture}");
        assert_eq!(counts(&f.receipt()), json!(truth), "{fixture}: {files:?}");
        let events = f.run(&["logs", "--json"]).ok().stdout;
        let mut events = events.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let last_words = events.rfind(|it| it["role"] == "assistant" && it["sub_agent"] == false);
        assert_eq!(f.receipt()["result"], last_words.expect(fixture)["text"], "{fixture}");
        f.script("bin/agent", "cd store; find . -type f -exec touch ~/{} ';'");
        f.run(&["resume"]).ok();
        let receipt = f.receipt();
        assert_eq!(receipt["usage"]["input"].as_u64().unwrap_or(0), 0, "{fixture}: {receipt:#}");
        assert_eq!(receipt["result"], Value::Null, "{fixture}");
        assert_ne!(receipt["evidence"]["status"], "altered", "{fixture}: {receipt:#}");
    }
}

#[test]
fn truncation_and_corruption_never_give_a_silent_wrong_total() {
    let mut seed = 0x5eed_u64;
    let mut below = |limit: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize % limit
    };
    for (fixture, harness, _, truth) in STORES {
        let f = Fixture::new();
        for path in install(&f, &sources(fixture)) {
            let good = fs::read(f.path(&path)).unwrap();
            let is_database = good.starts_with(b"SQLite");
            for round in 0..18 {
                let (mut bytes, mut at) = (good.clone(), below(good.len()));
                // SQLite has no checksums, so what can be noticed is damage to a page's structure.
                if is_database && round % 3 > 0 {
                    at = at / 4096 * 4096 + below(8);
                }
                let end = bytes.len().min(at + 1 + below(24));
                match round % 3 {
                    0 => bytes.truncate(at),
                    1 => bytes[at..end].fill(0),
                    _ => bytes[at..end].fill(0xff),
                }
                f.write(&path, bytes);
                true_or_flagged(&read(&f, harness), *truth, &format!("{path} {round} at {at}"));
            }
            f.write(&path, good);
        }
    }
}

#[test]
fn usage_under_a_new_name_is_flagged_and_is_never_an_exact_zero() {
    for (fixture, harness, _, truth) in STORES {
        for (old, new) in
            [("sage\"", "sage2\""), ("okens\"", "okens2\""), ("input", "in"), ("\"type\"", "\"t\"")]
        {
            let f = Fixture::new();
            let rename = |(name, content): (String, String)| (name, content.replace(old, new));
            install(&f, &sources(fixture).into_iter().map(rename).collect::<Vec<_>>());
            let survey = read(&f, harness);
            let tokens_only = [1, 2, 3].map(|at| counts(&survey["sessions"][0])[at] == truth[at]);
            if tokens_only != [true; 3] {
                true_or_flagged(&survey, *truth, &format!("{fixture} with {new}"));
            }
        }
    }
}

#[test]
fn an_unknown_layout_is_unsupported_and_its_bytes_are_kept() {
    let header = r#"{"sessionId":"s","startTime":"2026-01-01T00:00:00Z"}"#;
    for (harness, file, content) in [
        (
            "gemini",
            ".gemini/tmp/p/chats/session-1.jsonl",
            format!("{header}\n{{\"turn\":{{\"spent\":5}}}}\n"),
        ),
        (
            "gemini",
            ".gemini/tmp/p/chats/session-1.json",
            r#"{"sessionId":"s","turns":[{"spent":5}]}"#.into(),
        ),
        (
            "pi",
            ".pi/agent/sessions/1_s.jsonl",
            "{\"type\":\"session\"}\n{\"type\":\"turn\"}\n".into(),
        ),
        ("kimi", ".kimi-code/sessions/w/s/agents/main/wire.jsonl", "{\"spent\":5}\n".into()),
        (
            "droid",
            ".factory/sessions/w/s.jsonl",
            "{\"type\":\"message\",\"message\":{\"role\":\"assistant\"}}\n".into(),
        ),
        (
            "sidecar-message",
            ".sidecar/messages/s.jsonl",
            "{\"version\":2}\n{\"type\":\"ending\"}\n".into(),
        ),
        ("sidecar-session", ".sidecar/sessions/s.json", r#"{"version":2,"records":[]}"#.into()),
    ] {
        let f = Fixture::new();
        f.write("ws/content", &content);
        f.script("bin/agent", &format!("install -D content ~/{file}"));
        f.run(&["run", "--harness", harness, "agent"]).ok();
        let receipt = f.receipt();
        assert!(problem_codes(&receipt).contains(&"unsupported_format"), "{file}: {receipt:#}");
        assert!(receipt["usage"]["input"].is_null(), "{file}: {receipt:#}");
        let evidence = crate::support::text(&receipt["paths"]["evidence"]);
        assert_eq!(f.read(&format!("{evidence}/{file}")), content);
    }
}

#[test]
fn a_provider_error_is_the_ending_where_the_store_has_it() {
    for harness in ["droid", "kimi", "openclaw", "opencode", "opencode2", "pi"] {
        let f = Fixture::new();
        install(&f, &sources(&format!("{harness}-error")));
        let session = &read(&f, harness)["sessions"][0];
        assert_eq!(
            json!([
                session["ending"]["kind"],
                session["ending"]["http_status"],
                session["usage"]["responses"]
            ]),
            json!(["provider_error", 400, 1]),
            "{harness}: {session:#}"
        );
        assert_eq!(session["evidence"]["status"], "complete", "{harness}");
    }
}

#[test]
fn sidecar_records_of_no_known_version_are_not_dropped_in_silence() {
    let f = Fixture::new();
    let mut files = sources("sidecar-message");
    files[0].1 += "{\"version\":2}\n{\"type\":\"response\"}\n";
    install(&f, &files);
    let session = &read(&f, "sidecar-message")["sessions"][0];
    assert_eq!(problem_codes(session), ["unsupported_format"]);
    assert_eq!(session["usage"]["accuracy"], "lower_bound");
}

#[test]
fn a_conversation_that_outgrows_a_line_is_not_counted_again() {
    let f = Fixture::new();
    let mut files = sources("forge");
    files[0].1 = files[0].1.replace("done", &"word ".repeat(1000));
    for (name, result) in [("small", "ok".into()), ("large", "x".repeat(1 << 20))] {
        let content = files[0].1.replace(r#""text":"ok""#, &format!(r#""text":"{result}""#));
        let database = install(&f, &[(files[0].0.clone(), content)]).remove(0);
        fs::rename(f.path(&database), f.path(&format!("ws/{name}"))).unwrap();
    }
    let contract = f.run(&["harness", "show", "forge"]).ok().stdout;
    f.write("own.toml", contract.replace("\"pre-minted\"", "\"in-store\""));
    f.script(
        "bin/agent",
        "cp small ~/.forge/.forge.db; echo; read -r; cp large ~/.forge/.forge.db",
    );
    let mut run = f.start(&["run", "--harness", "../own.toml", "agent"]);
    run.line();
    eventually("the responses are captured", || f.run(&["logs"]).stdout.contains("word word"));
    run.send("\n");
    run.finish().ok();
    assert_eq!(counts(&f.receipt()), json!([2, 303, 2003, 53, 0, 1]));
}
