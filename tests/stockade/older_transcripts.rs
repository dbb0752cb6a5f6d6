//! Transcripts as earlier versions of the CLIs wrote them, and as copying and clean-up leave them.
//! A response uses 110 tokens unless a test says otherwise.

use std::fs::File;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::formats::{install, sources};
use crate::support::records::{append, claude, codex, lines, with};
use crate::support::{Fixture, problem_codes};

const PROJECT: &str = "home/.claude/projects/p";

/// The tokens of a store or a session, and their accuracy.
fn total(figures: &Value) -> Value {
    let usage = &figures["usage"];
    let sum = usage["input"].as_u64().zip(usage["output"].as_u64()).map(|(a, b)| a + b);
    json!([sum, usage["accuracy"]])
}

fn read(f: &Fixture, harness: &str) -> Value {
    f.json(&["read", "--harness", harness])
}

/// Reads files that are named relative to the fixture, of which the first is the oldest.
fn read_files(harness: &str, files: &[(String, Vec<Value>)]) -> Value {
    let f = Fixture::new();
    for (index, (name, records)) in files.iter().enumerate() {
        f.write(name, lines(records));
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1000 + index as u64);
        File::open(f.path(name)).unwrap().set_modified(time).unwrap();
    }
    read(&f, harness)
}

fn answer(id: &str) -> Value {
    claude::answer(id, 100, 10)
}

fn claude_file(name: &str, records: &[Value]) -> (String, Vec<Value>) {
    (format!("{PROJECT}/{name}.jsonl"), records.to_vec())
}

fn codex_file(id: &str, meta: Value, records: &[Value]) -> (String, Vec<Value>) {
    let records = [codex::start(id, meta), records.to_vec(), vec![codex::complete()]].concat();
    (format!("home/{}", codex::file(id)), records)
}

#[test]
fn a_codex_fork_adds_only_its_own_whichever_file_is_older() {
    let replay = [codex::totals(110, 110), codex::totals(132, 22)];
    let parent = codex_file("parent", json!({}), &replay[..1]);
    let named = codex_file("fork", json!({"forked_from_id": "parent"}), &replay);
    let mut early = codex_file("fork", json!({}), &replay);
    early.1.insert(1, parent.1[0].clone());
    for fork in [&named, &early] {
        for files in [[parent.clone(), fork.clone()], [fork.clone(), parent.clone()]] {
            let store = read_files("codex", &files);
            assert_eq!(total(&store), json!([132, "exact"]));
            assert_eq!(total(&store["sessions"][1]), json!([22, "exact"]));
        }
    }

    // The parent is gone, and two forks have its response.
    let other = [codex::totals(110, 110), codex::totals(115, 5)];
    let other = codex_file("other", json!({"forked_from_id": "parent"}), &other);
    assert_eq!(total(&read_files("codex", &[named, other])), json!([137, "exact"]));

    // The fork between these two is gone.
    let mut last = codex_file("last", json!({"forked_from_id": "fork"}), &replay);
    last.1.insert(1, parent.1[0].clone());
    assert_eq!(total(&read_files("codex", &[last, parent])), json!([132, "exact"]));
}

#[test]
fn a_claude_fork_that_is_read_first_does_not_double_its_parents_totals() {
    let totals = |input: u64, output: u64| json!({"type": "cost-state", "modelUsage": {"model-a": {"inputTokens": input, "outputTokens": output}}});
    let fork = claude_file("fork", &[answer("a"), claude::answer("b", 20, 2)]);
    for (stated, accuracy) in [(totals(100, 10), "exact"), (totals(105, 12), "lower_bound")] {
        let parent = claude_file("parent", &[answer("a"), stated]);
        assert_eq!(total(&read_files("claude", &[fork.clone(), parent])), json!([132, accuracy]));
    }
}

fn progress(line: Value) -> Value {
    json!({"type": "progress", "data": {"type": "agent_progress", "agentId": "x", "message": line}})
}

#[test]
fn a_sub_agents_response_counts_once_from_a_progress_line_or_its_own_file() {
    let delegated = claude::call("sub", "t2", 100, 10);
    let session = |line| [claude::call("a", "t1", 100, 10), progress(line), answer("b")];
    let own = claude_file("s/subagents/agent-x", std::slice::from_ref(&delegated));
    let main = claude_file("s", &session(delegated.clone()));
    for files in [vec![main.clone()], vec![main.clone(), own.clone()]] {
        let store = read_files("claude", &files);
        assert_eq!(total(&store), json!([330, "exact"]));
        assert_eq!(store["sessions"][0]["tool_calls"], 2);
    }
    let f = Fixture::new();
    claude::stand_in(&f, &append("$T", &main.1));
    f.run(&["--strict", "claude", "-p"]).ok();
    assert_eq!(total(&f.receipt()), json!([330, "exact"]));

    // The line may have been written before the response ended.
    let opening = claude_file("s", &session(claude::call("sub", "t2", 100, 1)));
    assert_eq!(total(&read_files("claude", &[opening.clone(), own])), json!([330, "exact"]));
    assert_eq!(total(&read_files("claude", &[opening])), json!([321, "lower_bound"]));
}

#[test]
fn the_calls_within_a_response_count_from_a_progress_line_too() {
    let call = |kind: &str, model: &str, input: u64, output: u64| json!({"type": kind, "model": model, "input_tokens": input, "output_tokens": output});
    let opening = claude::call("sub", "t", 100, 1);
    let model = opening["message"]["model"].as_str().unwrap();
    for calls in [
        [call("compaction", model, 500, 50), call("message", model, 100, 10)],
        [call("message", model, 500, 50), call("fallback_message", "other", 100, 10)],
    ] {
        let mut last = claude::call("sub", "t", 100, 10);
        last["message"]["usage"]["iterations"] = json!(calls);
        let own = claude_file("s/subagents/agent-x", &[opening.clone(), last.clone()]);
        let main = claude_file("s", &[progress(opening.clone()), progress(last), answer("a")]);
        for files in [vec![main.clone()], vec![main.clone(), own.clone()], vec![own, main]] {
            assert_eq!(total(&read_files("claude", &files)), json!([770, "exact"]), "{calls:?}");
        }
    }
}

#[test]
fn a_sub_agent_whose_transcript_is_gone_is_a_problem() {
    let outcome = json!({"agentId": "x", "usage": {"input_tokens": 100, "output_tokens": 10}});
    let result = with(claude::prompt("its report"), json!({"toolUseResult": outcome}));
    let main = claude_file("s", &[result.clone(), answer("a")]);
    let store = read_files("claude", std::slice::from_ref(&main));
    assert_eq!(total(&store), json!([110, "lower_bound"]));
    assert_eq!(problem_codes(&store["sessions"][0]), ["store_missing"]);

    let own = claude_file("s/subagents/agent-x", &[answer("sub")]);
    assert_eq!(total(&read_files("claude", &[main, own])), json!([220, "exact"]));
    let main = claude_file("s", &[progress(answer("sub")), result, answer("a")]);
    assert_eq!(total(&read_files("claude", &[main])), json!([220, "exact"]));
}

#[test]
fn usage_in_a_record_of_a_new_kind_is_a_problem_and_a_mention_of_it_is_none() {
    let usage = json!({"usage": {"input_tokens": 5, "output_tokens": 5}});
    for (content, accuracy) in [(usage.clone(), "lower_bound"), (usage.to_string().into(), "exact")]
    {
        for kind in ["new", "progress"] {
            let record = json!({"type": kind, "data": {"inner": content}});
            let store = read_files("claude", &[claude_file("s", &[answer("a"), record])]);
            assert_eq!(total(&store), json!([110, accuracy]), "{kind}");
        }
        let event = codex::row("event_msg", json!({"type": "new", "info": content}));
        for record in [codex::row("new", content), event] {
            let file = codex_file("s", json!({}), &[codex::usage("r", 110), record]);
            assert_eq!(total(&read_files("codex", &[file])), json!([110, accuracy]));
        }
    }
}

#[test]
fn calls_that_an_older_claude_records_nowhere_make_a_lower_bound() {
    for (version, tool, first, accuracy) in [
        ("1.0.60", "Read", "mode", "lower_bound"),
        ("2.1.50", "Read", "mode", "exact"),
        ("2.1.50", "Bash", "mode", "lower_bound"),
        ("2.1.50", "Read", "file-history-snapshot", "lower_bound"),
        ("2.1.200", "Bash", "mode", "exact"),
        ("2.1.200", "WebFetch", "mode", "lower_bound"),
        ("2.1.250", "WebFetch", "mode", "lower_bound"),
    ] {
        let call = json!({"type": "tool_use", "id": "t", "name": tool, "input": {}});
        let [call, end] = [claude::block("a", "m", 100, 10, call), answer("b")]
            .map(|record| with(record, json!({"version": version})));
        let store = read_files("claude", &[claude_file("s", &[json!({"type": first}), call, end])]);
        assert_eq!(total(&store), json!([220, accuracy]), "{version} {tool} {first}");
    }
}

#[test]
fn a_codex_turn_with_no_marks_ends_with_its_answer() {
    let item = |item| codex::row("response_item", item);
    let prompt = codex::row("event_msg", json!({"type": "user_message"}));
    let context = codex::row("turn_context", json!({"model": "m"}));
    let call = item(json!({"type": "function_call", "call_id": "c"}));
    let output = item(json!({"type": "function_call_output", "call_id": "c"}));
    let reply = item(json!({"type": "message", "role": "assistant"}));
    let compacted = codex::row("compacted", json!({"message": ""}));
    let (first, second) = (codex::totals(110, 110), codex::totals(220, 110));
    for (turn, tokens, accuracy, ending) in [
        // As in 0.89, and as in 0.36.
        (vec![&call, &first, &output, &first, &reply, &second], 220, "exact", "completed"),
        (vec![&first, &call, &output, &second, &reply], 220, "exact", "completed"),
        (vec![&call, &first, &output], 110, "lower_bound", "unknown"),
        (vec![&call, &first, &output, &reply], 110, "lower_bound", "unknown"),
        (vec![&reply, &first, &prompt], 110, "lower_bound", "unknown"),
        (vec![&reply, &prompt, &reply, &first], 110, "lower_bound", "completed"),
        (vec![&compacted, &reply, &first], 110, "lower_bound", "completed"),
    ] {
        let meta = codex::row("session_meta", json!({"id": "s", "source": "cli"}));
        let records = [&meta, &prompt, &context].into_iter().chain(turn).cloned().collect();
        let store = read_files("codex", &[(format!("home/{}", codex::file("s")), records)]);
        assert_eq!(total(&store), json!([tokens, accuracy]), "{store:#}");
        assert_eq!(store["sessions"][0]["ending"]["kind"], ending);
    }
}

#[test]
fn kimi_may_write_the_usage_after_the_steps_end() {
    let step = |event| json!({"type": "context.append_loop_event", "event": event});
    let begin = step(json!({"type": "step.begin"}));
    let end = |reason| step(json!({"type": "step.end", "finishReason": reason}));
    let usage = |time: u64, scope| {
        let usage =
            json!({"inputOther": 100, "output": 10, "inputCacheRead": 0, "inputCacheCreation": 0});
        json!({"type": "usage.record", "model": "k", "usage": usage, "usageScope": scope, "time": time})
    };
    for (scope, accuracy) in [("turn", "exact"), ("session", "lower_bound")] {
        let records = vec![
            json!({"type": "turn.prompt"}),
            begin.clone(),
            end("tool_use"),
            usage(1, scope),
            begin.clone(),
            end("end_turn"),
            usage(2, "turn"),
        ];
        let name = "home/.kimi-code/sessions/w/s/agents/main/wire.jsonl";
        let store = read_files("kimi", &[(name.into(), records)]);
        assert_eq!(total(&store), json!([220, accuracy]));
        assert_eq!(store["sessions"][0]["models"][0]["name"], "k");
    }
}

#[test]
fn an_empty_file_and_records_that_share_a_line_lose_nothing() {
    let f = Fixture::new();
    f.write(&format!("{PROJECT}/empty.jsonl"), "");
    f.write(&format!("{PROJECT}/s.jsonl"), format!("{}{}\n\n", answer("a"), answer("b")));
    let store = read(&f, "claude");
    assert_eq!((total(&store), &store["sessions"][1]), (json!([220, "exact"]), &Value::Null));
    f.write(&format!("{PROJECT}/s.jsonl"), format!("{}\n{}{{\"ty\n", answer("a"), answer("b")));
    assert_eq!(problem_codes(&read(&f, "claude")["sessions"][0]), ["damaged_line"]);
}

#[test]
fn a_store_is_read_wherever_the_cli_has_kept_it() {
    let mut f = Fixture::new();
    let store = read(&f, "claude");
    assert_eq!(total(&store), json!([null, "unknown"]));
    assert_eq!(store["problems"][0]["code"], "store_missing");

    f.write("home/.config/claude/projects/p/s.jsonl", lines(&[answer("a")]));
    assert_eq!(total(&read(&f, "claude")), json!([110, "exact"]));
    f.write(&format!("{PROJECT}/s.jsonl"), lines(&[answer("a"), answer("b")]));
    f.write("config/claude/projects/p/t.jsonl", lines(&[answer("c")]));
    f.set("XDG_CONFIG_HOME", f.at("config"));
    assert_eq!(total(&read(&f, "claude")), json!([330, "exact"]));
    let home = f.json(&["read", "--harness", "claude", "--home", &f.at("home")]);
    assert_eq!(total(&home), json!([220, "exact"]));

    install(&f, &sources("openclaw-log"));
    let expected = total(&read(&f, "openclaw"));
    assert!(expected[0].as_u64() > Some(0));
    for names in ["openclaw", "clawdbot", "moltbot", "moldbot"].windows(2) {
        f.host(&format!("mv ~/.{} ~/.{}", names[0], names[1]));
        assert_eq!(total(&read(&f, "openclaw")), expected, "{}", names[1]);
    }

    install(&f, &sources("pi"));
    f.host("mv ~/.pi/agent/sessions ../moved");
    f.set("PI_CODING_AGENT_SESSION_DIR", f.at("moved"));
    assert_eq!(total(&read(&f, "pi")), json!([246, "exact"]));
}

#[test]
fn sessions_that_cannot_be_read_are_named() {
    let mut f = Fixture::new();
    let messages = ".local/share/opencode/storage/message";
    f.write(&format!("home/{messages}/ses_old/msg_1.json"), "{}");
    let store = read(&f, "opencode");
    assert_eq!(total(&store), json!([null, "unknown"]));
    assert_eq!(store["problems"][0]["file"], format!("{messages}/ses_old"));

    // What has been moved into the database is counted there.
    install(&f, &sources("opencode"));
    let id = read(&f, "opencode")["sessions"][0]["native_session_id"].take();
    f.host(&format!("cd ~/{messages}; mv ses_old {id}"));
    assert_eq!(read(&f, "opencode")["problems"], json!([]));

    f.write(&format!("{PROJECT}/s.jsonl"), lines(&[answer("a")]));
    f.link("home/.claude/projects/renamed", "p");
    assert_eq!(total(&read(&f, "claude")), json!([110, "exact"]));
    f.link("home/.claude/projects/linked", &f.at("outside"));
    let store = read(&f, "claude");
    assert_eq!(total(&store), json!([110, "lower_bound"]));
    assert_eq!(store["problems"][0]["file"], ".claude/projects/linked");

    install(&f, &sources("hermes"));
    f.write("home/.hermes/profiles/coder/state.db", "a");
    let store = read(&f, "hermes");
    assert_eq!(store["usage"]["accuracy"], "lower_bound");
    assert!(store["problems"].to_string().contains(".hermes/profiles/coder"), "{store}");

    install(&f, &sources("prime"));
    f.set("PRIME_AGENT_SESSION_DIR", f.at("outside"));
    assert_eq!(total(&read(&f, "prime")), json!([246, "lower_bound"]));
}

#[test]
fn problems_are_printed_once_for_each_cause() {
    let f = Fixture::new();
    for file in 0..30 {
        let cut = |index| claude::call(&format!("{file}-{index}"), "t", 100, 1);
        let records: Vec<_> = (0..120).map(cut).collect();
        f.write(&format!("{PROJECT}/{file}.jsonl"), lines(&records) + "torn\n");
    }
    let warnings = f.run(&["read", "--harness", "claude"]).ok().stderr;
    assert_eq!(warnings.lines().count(), 4, "{warnings}");
    for part in ["(3000 times, in 30 files)", "(30 times, in 30 files)", "and 600 more"] {
        assert!(warnings.contains(part), "{warnings}");
    }
}
