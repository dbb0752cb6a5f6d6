//! The quick ways agree with serde on what is JSON, and never change what a reader reports.

use std::collections::BTreeSet;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::abridge::LONG;
use super::{Scanned, Walk};
use crate::transcript::dedup::{Dedup, Out};
use crate::transcript::formats::{Format, claude, codex};
use crate::transcript::stream::Stream;

/// In these, `TEXT` stands for a long text and `USAGE` for some counts.
const CLAUDE: &str = r#"
{"type":"user","uuid":"u1","version":"2.1.0","entrypoint":"cli","message":{"content":[{"type":"text","text":"TEXT"}]}}
{"type":"api-request","id":"r1","requestDigest":"d1","timestamp":"2026-01-01T00:00:00Z"}
{"type":"assistant","uuid":"u2","requestRef":"r1","message":{"id":"m1","model":"a","stop_reason":"tool_use","content":[{"type":"tool_use","id":"t1","name":"Bash","input":{"command":"TEXT"}}],"usage":USAGE}}
{"type":"progress","data":{"prompt":"TEXT","message":{"type":"assistant","requestId":"q1","message":{"id":"m2","model":"b","content":[{"type":"tool_use","id":"t2","input":"TEXT"}],"usage":USAGE}}}}
{"type":"user","uuid":"u3","message":{"content":[{"type":"tool_result","tool_use_id":"t1","content":"TEXT"}]},"toolUseResult":{"agentId":"a1","stdout":"TEXT","usage":{"input_tokens":5}}}
{"type":"assistant","uuid":"u4","isSidechain":false,"message":{"id":"m3","model":"a","stop_reason":"end_turn","content":[{"type":"text","text":"TEXT"}],"usage":USAGE}}
{"type":"cost-state","totalCostUSD":1.5,"note":"TEXT","modelUsage":{"a":{"inputTokens":99,"outputTokens":99}}}
{"type":"new-kind","text":"TEXT","usage":USAGE}
{"type":"assistant","isApiErrorMessage":true,"apiErrorStatus":500,"message":{"content":[{"type":"text","text":"TEXT"}]}}
{"type":"user","message":{"content":[{"type":"text","text":"[Request interrupted by user]TEXT"}]}}
{"type":"attachment","attachment":{"type":"max_turns_reached","subtype":"s","content":"TEXT"}}"#;
const CODEX: &str = r#"
{"timestamp":"2026-01-01T00:00:00Z","type":"session_meta","payload":{"id":"s","cli_version":"0.1","source":"cli","subagent_history_start_ordinal":2,"instructions":"TEXT"}}
{"ordinal":1,"type":"response_item","payload":{"type":"function_call","call_id":"c0"}}
{"type":"session_meta","payload":{"id":"parent","cwd":"/w"}}
{"type":"turn_context","payload":{"model":"a","user_instructions":"TEXT"}}
{"type":"event_msg","payload":{"type":"user_message","message":"TEXT","images":[]}}
{"ordinal":5,"type":"response_item","payload":{"type":"function_call","name":"shell","arguments":"TEXT","call_id":"c1"}}
{"type":"response_item","payload":{"type":"custom_tool_call","input":"TEXT","id":"c2"}}
{"type":"event_msg","payload":{"type":"token_count","info":{"total_token_usage":USAGE,"last_token_usage":USAGE},"used":-0.5}}
{"type":"response_item","payload":{"type":"function_call_output","call_id":"c1","output":"TEXT"}}
{"type":"compacted","payload":{"message":"","history":[{"text":"TEXT"},true,false,null]}}
{"type":"event_msg","payload":{"type":"item_completed","item":{"text":"TEXT"}}}
{"type":"response_item","payload":{"type":"message","role":"assistant","content":[{"text":"TEXT"}]}}
{"type":"token_usage_record","payload":{"response_id":"r1","model":"b","usage":USAGE}}
{"type":"event_msg","payload":{"type":"new_kind","usage":USAGE}}
{"type":"event_msg","payload":{"type":"task_complete","error":{"message":"TEXT"}}}"#;
const FILE: &str = "p/s.jsonl";

/// What damage is made of, and what lies at the edges of JSON's grammar.
const PIECES: &[&[u8]] = &[
    b"",
    b"\"",
    b"\\",
    b"\\\\",
    b"\\\"",
    b"\\x",
    b"\\/",
    b"\\u12",
    b"\\ud800",
    b"\0",
    b"\t",
    b"\x1f",
    b"\x7f",
    b"\xff",
    b"\xc3",
    b" ",
    b",",
    b":",
    b"{",
    b"}",
    b"[",
    b"]",
    b"0",
    b"-",
    b".",
    b"e1",
    b"null",
    b"\r\n",
    b"\n\xef\xbb\xbf",
];

fn samples() -> [(&'static Format, String); 2] {
    let text = r#"say \"é\"\n\tin C:\\dir\\\\ \u001b[0m "#.repeat(6);
    let usage = r#"{"input_tokens":10,"output_tokens":20}"#;
    let fill = |lines: &str| lines.trim().replace("TEXT", &text).replace("USAGE", usage);
    [(&claude::FORMAT, fill(CLAUDE)), (&codex::FORMAT, fill(CODEX))]
}

/// What the reader reports. When events are wanted, it takes no quick way.
fn report(format: &Format, lines: &[u8], wants_events: bool) -> Value {
    let (mut dedup, file) = (Dedup::default(), Path::new(FILE));
    dedup.uncut = wants_events.then(Vec::new);
    let mut stream = Stream::open(format, file, file).unwrap();
    let mut turns = Vec::new();
    for line in lines.split(|&byte| byte == b'\n') {
        stream.read_line(&mut dedup, Some(line), turns.len() as u64);
        turns.push(dedup.summary.turn.clone().map(|turn| (turn.at, turn.ending)));
    }
    stream.end_reading(&mut dedup, 0);
    let summary = dedup.summary.build();
    json!([summary.figures, summary.sessions, summary.cli_version, turns])
}

fn assert_same_report(format: &Format, lines: &[u8]) {
    let (quick, slow) = (report(format, lines, false), report(format, lines, true));
    assert_eq!(quick, slow, "{}", lines.escape_ascii());
}

fn is_walked(line: &Scanned) -> bool {
    let mut walk = Walk::new(line);
    walk.value().is_some() && walk.is_at_end()
}

fn is_json(text: &[u8]) -> bool {
    str::from_utf8(text).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

fn damaged(text: &[u8], (place, length, piece): (Index, usize, &[u8])) -> Vec<u8> {
    let (before, after) = text.split_at(place.index(text.len()));
    [before, piece, after.get(length..).unwrap_or_default()].concat()
}

fn any_damage() -> impl Strategy<Value = (Index, usize, &'static [u8])> {
    (any::<Index>(), 0..3usize, select(PIECES))
}

#[test]
fn ordinary_lines_take_the_quick_way() {
    // Of Claude Code's, a `cost-state` and an error need the whole line.
    for ((format, lines), expected) in samples().into_iter().zip([2, 0]) {
        let (mut dedup, file) = (Dedup::default(), Path::new(FILE));
        let (mut reader, mut out) =
            ((format.reader)(file).unwrap(), Out::new(&mut dedup, file, 0, false));
        let is_left =
            |line: &&str| reader.quick_line(line.as_bytes(), &mut Vec::new(), &mut out).is_none();
        assert_eq!(lines.lines().filter(is_left).count(), expected);
        assert_same_report(format, lines.as_bytes());
    }
}

#[test]
fn no_odd_form_of_any_field_changes_a_report() {
    let long = "x".repeat(LONG);
    for (format, lines) in samples() {
        let keys = lines.split("\":").filter_map(|before| Some(before.rsplit_once('"')?.1));
        for key in keys.filter(|key| key.starts_with(char::is_alphabetic)).collect::<BTreeSet<_>>()
        {
            let (usual, first, rest) = (format!(r#""{key}":"#), key.as_bytes()[0], &key[1..]);
            let renamed = |value: &str| format!(r#"{usual}{value},"other":"#);
            for (old, new) in [
                (format!("{usual}\""), format!("{usual}\"{long}")),
                (format!("{usual}\""), format!("{usual}\"\\u0041")),
                (usual.clone(), format!(r#""{long}{key}":"#)),
                (usual.clone(), format!(r#""\u{first:04x}{rest}":"#)),
                (usual.clone(), format!("{usual}null,{usual}")),
                (usual.clone(), renamed("null")),
                (usual.clone(), renamed("-1")),
                (usual.clone(), renamed("[]")),
            ] {
                if lines.contains(&old) {
                    assert_same_report(format, lines.replace(&old, &new).as_bytes());
                }
            }
        }
    }
}

#[test]
fn every_run_of_backslashes_is_understood_at_every_place_in_a_block() {
    for (before, run) in
        (0..LONG + 2).flat_map(|before| [1, 2, 3, 4, 64, 65].map(|run| (before, run)))
    {
        for after in ["\"", "n", "x", "u00e9", "u00g9", "", "\u{1}"] {
            let line = format!(
                r#"["{}{}{after}{}"]"#,
                "a".repeat(before),
                "\\".repeat(run),
                "z".repeat(run % 2 * LONG)
            );
            let mut room = Vec::new();
            let scanned = Scanned::new(line.as_bytes(), &mut room);
            let expected = is_json(line.as_bytes());
            assert_eq!(scanned.as_ref().is_some_and(is_walked), expected, "{line}");
            assert_eq!(
                scanned.is_some_and(|it| is_json(it.abridged().as_bytes())),
                expected,
                "{line}"
            );
        }
    }
}

#[test]
fn deep_nesting_is_left_to_serde() {
    for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
        let line = format!("{}0{}", open.repeat(100_000), close.repeat(100_000));
        assert!(!is_walked(&Scanned::new(line.as_bytes(), &mut Vec::new()).unwrap()));
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damage_is_never_taken_for_json(damage in any_damage()) {
        let mut room = Vec::new();
        for line in samples().iter().flat_map(|(_, lines)| lines.lines()) {
            let line = damaged(line.as_bytes(), damage);
            if let Some(scanned) = Scanned::new(&line, &mut room) {
                prop_assert_eq!(is_json(scanned.abridged().as_bytes()), is_json(&line));
                prop_assert!(!is_walked(&scanned) || is_json(&line));
            }
        }
    }

    #[test]
    fn no_damage_changes_a_report(damages in prop::collection::vec(any_damage(), 1..8)) {
        for (format, lines) in samples() {
            let lines = damages.iter().fold(lines.into_bytes(), |lines, damage| damaged(&lines, *damage));
            assert_same_report(format, &lines);
        }
    }
}
