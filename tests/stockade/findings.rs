//! What fuzzing found, and the cases in which `read`'s short cuts must change nothing.

use serde_json::{Value, json};

use crate::support::records::{claude, lines, with};
use crate::support::{Fixture, problem_codes};

/// The sessions that `read` finds in these transcripts, the oldest first.
fn sessions(transcripts: &[impl AsRef<[u8]>]) -> Vec<Value> {
    let f = Fixture::new();
    for (number, transcript) in transcripts.iter().enumerate() {
        f.write(&format!("home/.claude/projects/p/{number:03}.jsonl"), transcript);
    }
    f.json(&["read", "--harness", "claude"])["sessions"].as_array().unwrap().clone()
}

#[test]
fn a_replayed_response_counts_for_the_oldest_session_whichever_thread_reads_it() {
    let answer = |number: u64| claude::answer(&number.to_string(), number + 1, 2);
    // Every third session is a fork of the one before it.
    let transcript = |number| match number % 3 {
        2 => lines(&[answer(number - 1), answer(number)]),
        _ => lines(&[answer(number)]),
    };
    let found = sessions(&(0..60).map(transcript).collect::<Vec<_>>());
    let inputs: Vec<_> = found.iter().map(|session| session["usage"]["input"].clone()).collect();
    assert_eq!(inputs, (1..=60).collect::<Vec<_>>());
}

#[test]
fn a_fork_that_shares_no_response_still_starts_from_its_parents_totals() {
    let totals = |input: u64| {
        let usage = json!({"model-a": {"inputTokens": input, "outputTokens": input / 5}});
        json!({"type": "cost-state", "totalCostUSD": input, "modelUsage": usage})
    };
    let shared = with(claude::prompt("go on"), json!({"uuid": "last"}));
    let parent = lines(&[claude::answer("parent", 100, 20), shared.clone(), totals(100)]);
    let fork = lines(&[shared, claude::answer("fork", 10, 2), totals(110)]);
    let fork = &sessions(&[parent, fork])[1];
    assert_eq!([&fork["usage"]["input"], &fork["cost_usd"]], [&json!(10), &json!(10.0)]);
}

#[test]
fn damage_in_a_part_that_read_does_not_need_is_still_reported() {
    let blocks = format!(r#"{{"content":[{}{{"type":""}}]}}"#, r#"{"type":""},"#.repeat(20_000));
    let messages: [&[u8]; 6] = [
        b"{\"role\":\"\xff\",\"content\":[]}",
        br#"{"content":[{"type":"text","text":"\q"}]}"#,
        br#"{"content":[{"text":"no type"}]}"#,
        b"[null,null,[],null,null]",
        b"null",
        blocks.as_bytes(),
    ];
    let answer = lines(&[claude::answer("a", 10, 2)]);
    let transcript = |message| {
        [&br#"{"type":"user","message":"#[..], message, b"}\n", answer.as_bytes()].concat()
    };
    let found = sessions(&messages.map(transcript));
    assert_eq!(found.iter().map(problem_codes).collect::<Vec<_>>(), [["damaged_line"]; 6]);
}
