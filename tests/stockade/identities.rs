//! How each CLI's session gets its id: minted, found in the store, or made by a client's call.

use std::io::{Read, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::formats::{install, sources};
use crate::support::model::Model;
use crate::support::{Fixture, Running, Who, text};

/// What a CLI is started with, with `ID` for each UUID and `HOME` for the private one.
fn launched(f: &Fixture, args: &str) -> String {
    let words: Vec<_> = args.split(' ').collect();
    f.script(&format!("bin/{}", words[0]), "");
    let plan = f.run(&[&["run", "--dry-run", "--json", "--"], &words[..]].concat()).ok().stdout;
    let plan: Value = serde_json::from_str(&plan).unwrap();
    let argv: Vec<_> = plan["argv"].as_array().unwrap()[1..].iter().map(text).collect();
    let minted = plan["native"]["minted"].as_str().map_or("none", |id| &id[id.len() - 36..]);
    argv.join(" ").replace(minted, "ID").replace(text(&plan["place"]["home"]), "HOME")
}

#[test]
fn an_id_is_minted_only_where_the_cli_takes_one() {
    let f = Fixture::new();
    for (args, expected) in [
        ("gemini -p hi", "-p hi --session-id ID"),
        ("gemini --acp", "--acp"),
        ("pi -nt -p hi", "-nt -p hi --session-id ID --session-dir HOME/.pi/agent/sessions"),
        ("pi --mode rpc", "--mode rpc --session-dir HOME/.pi/agent/sessions"),
        ("prime-agent -p hi", "-p hi --session-dir HOME/.prime/agent/sessions"),
        ("opencode2 run hi", "run hi --session ses_ID --standalone"),
        ("opencode serve", "serve"),
        ("openclaw agent -m hi", "agent -m hi --session-id ID --local"),
        ("openclaw tui", "tui"),
        ("forge -p hi", "-p hi --conversation-id ID"),
        ("forge test", "test"),
        ("kimi -p hi", "-p hi"),
    ] {
        assert_eq!(launched(&f, args), expected);
    }
}

#[test]
fn an_earlier_session_is_found_by_its_header_or_its_name() {
    for (fixture, args, expected) in [
        ("gemini", "gemini -r {id} -p hi", "-p hi --resume {id}"),
        (
            "prime",
            "prime-agent --resume {id}",
            "--resume {id} --session-dir HOME/.prime/agent/sessions",
        ),
        ("kimi", "kimi -S {id}", "--session {id}"),
        ("droid", "droid exec -s {id} hi", "exec hi --session-id {id}"),
        ("droid", "droid --resume {id}", "--resume {id}"),
    ] {
        let f = Fixture::new();
        install(&f, &sources(fixture));
        let survey = f.json(&["read", "--harness", fixture]);
        let id = text(&survey["sessions"][0]["native_session_id"]);
        assert_eq!(launched(&f, &args.replace("{id}", id)), expected.replace("{id}", id));
        let unknown = args.replace("{id}", &id[..8]);
        f.run(&unknown.split(' ').collect::<Vec<_>>()).refuses("session_not_found", &id[..8]);
    }
}

#[test]
fn what_would_move_a_store_is_refused_and_amp_says_why_it_has_none() {
    let f = Fixture::new();
    for (args, token) in [
        ("pi --no-session", "--no-session"),
        ("pi --session-dir elsewhere", "--session-dir"),
        ("pi --session ./x.jsonl", "x.jsonl"),
        ("--env OPENCODE_DB=:memory: opencode", "OPENCODE_DB"),
        ("--env GEMINI_CLI_HOME=. gemini", "GEMINI_CLI_HOME"),
        ("opencode run --attach=x", "--attach"),
        ("hermes -p work", "-p"),
        ("openclaw agent exec", "exec"),
    ] {
        let args: Vec<_> = args.split(' ').collect();
        f.run(&args).refuses("harness_session_persistence_disabled", token);
    }
    f.script("bin/amp", "echo ran");
    f.run(&["amp"]).refuses("harness_session_contract_missing", "server").says("--harness none");
    f.run(&["run", "--harness", "none", "amp"]).prints("ran");
    assert_eq!(f.json(&["harness", "list"]).as_array().unwrap().len(), 15);
}

#[test]
fn a_client_that_drives_the_cli_gets_its_bytes_unchanged_and_both_sessions() {
    let f = Fixture::new();
    // A run that is not known to be served would be ended at once by this deadline.
    let identity = "kind = 'first-event'\nevent = 'e'\ndeadline_ms = 1\n\
                    [syntax]\nheadless = ['run']\nserved = ['acp']\nreads_stdin = true";
    let contract = f.run(&["harness", "show", "sidecar-message"]).ok().stdout;
    f.write("acp.toml", contract.replace("kind = \"in-store\"", identity));
    f.write("ws/log", &sources("sidecar-message")[0].1);
    f.script("bin/agent", "[ -t 0 -o -t 1 ] && exit 9; cat; for id in a b; do cp log ~/.sidecar/messages/$id.jsonl; done");
    let mut command = f.command(&["run", "--strict", "--harness", "../acp.toml", "agent", "acp"]);
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = piped.spawn().unwrap();
    let (mut input, mut output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let large = json!({"jsonrpc": "2.0", "params": "é\r\n\u{3}".repeat(500_000)}).to_string();
    for frame in [b"{}\r\n\xff\x04".as_slice(), large.as_bytes()] {
        let mut echoed = vec![0; frame.len()];
        std::thread::scope(|scope| {
            scope.spawn(|| input.write_all(frame).unwrap());
            output.read_exact(&mut echoed).unwrap();
        });
        assert!(echoed == frame);
    }
    drop(input);
    assert_eq!((output.read(&mut [0]).unwrap(), child.wait().unwrap().code()), (0, Some(0)));
    let receipt = f.receipt();
    assert_eq!(
        json!([receipt["native_session_ids"], receipt["usage"]["input"]]),
        json!([["a", "b"], 406])
    );
}

/// Makes a JSON-RPC call, and returns the first message for which `done` holds.
fn call(run: &mut Running, method: &str, params: Value, done: impl Fn(&Value) -> bool) -> Value {
    run.send(&format!("{}\n", json!({"id": method, "method": method, "params": params})));
    let mut messages = std::iter::repeat_with(|| serde_json::from_str(&run.line()).unwrap());
    let message: Value =
        messages.find(|message: &Value| done(message) || message["error"].is_object()).unwrap();
    assert!(message["error"].is_null(), "{message}");
    message
}

#[test]
fn the_real_codex_app_server_has_its_threads_captured_and_resumed_by_its_own_calls() {
    let (f, mut model) = Model::start(Who::Caller);
    let mut serve = |args: &[&str], calls: &[(&str, Value)]| {
        let mut run = f.start(args);
        let client = json!({"clientInfo": {"name": "test", "version": "1"}});
        call(&mut run, "initialize", client, |reply| reply["id"] == "initialize");
        let converse = |(method, params): &(&str, Value)| {
            let reply = call(&mut run, method, params.clone(), |reply| reply["id"] == *method);
            let id = reply["result"]["thread"]["id"].clone();
            let turn = json!({"threadId": id, "input": [{"type": "text", "text": "RUN: true"}]});
            call(&mut run, "turn/start", turn, |note| note["method"] == "turn/completed");
            id
        };
        let ids: Value = calls.iter().map(converse).collect();
        run.close_stdin();
        run.finish().ok();
        assert_eq!(f.receipt()["native_session_ids"], ids);
        model.agrees_with(&f.receipt());
        ids
    };
    let start = ("thread/start", json!({}));
    let ids = serve(&["--unattended", "codex", "app-server"], &[start.clone(), start]);
    serve(&["resume", "--", "app-server"], &[("thread/resume", json!({"threadId": ids[0]}))]);

    let home = text(&f.receipt()["paths"]["home"]).to_owned();
    let rollout = f.host(&format!("find {home} -name '*{}.jsonl'", text(&ids[1])));
    let plain = f.read(rollout.trim());
    f.write(&format!("{}.zst", rollout.trim()), zstd::encode_all(plain.as_bytes(), 0).unwrap());
    std::fs::remove_file(rollout.trim()).unwrap();
    f.run(&["resume", "--strict", "--", "exec", "resume", text(&ids[1]), "RUN: true"]).ok();
    model.agrees_with(&f.receipt());
}

#[test]
fn the_example_agent_gets_a_true_receipt_in_both_sidecar_formats() {
    let (mut f, mut model) = Model::start(Who::Caller);
    f.set("OPENAI_BASE_URL", format!("{}/v1", model.url));
    f.set("OPENAI_API_KEY", "dummy");
    f.set("OPENAI_MODEL", "requested");
    f.write("ws/agent.py", include_str!("../../examples/sidecar_agent.py"));
    for (harness, flag) in [("sidecar-message", "--log"), ("sidecar-session", "--document")] {
        let agent = ["run", "--strict", "--harness", harness, "python3", "agent.py", flag];
        f.run(&[&agent[..], &["RUN: echo >made"]].concat()).ok().prints("done");
        model.agrees_with(&f.receipt());
        assert_eq!(f.receipt()["models"][0]["name"], "scripted-model");
        f.run(&[&agent[..], &[r#"SCRIPT: [{"http_error": 429}]"#]].concat()).exits(1);
        assert_eq!(f.receipt()["ending"]["http_status"], 429);
    }
}

#[test]
fn the_scripted_model_answers_in_gemini_and_chat_form_whole_or_streamed() {
    let (f, mut model) = Model::start(Who::Caller);
    let shell = |name| json!({"name": name, "parameters": {"required": ["command", "why"]}});
    let chat = |stream| json!({"stream": stream, "tools": [{"function": shell("bash")}], "messages": [{"role": "user", "content": "RUN: ls"}]});
    let gemini = json!({"tools": [{"functionDeclarations": [shell("run_shell_command")]}], "contents": [{"role": "user", "parts": [{"text": "RUN: ls"}]}]});
    for (path, request, start, expected) in [
        ("v1/chat/completions", chat(false), "{", r#"{\"command\":\"ls\",\"why\":\"scripted\"}"#),
        ("v1/chat/completions", chat(true), "data: {", "\n\ndata: [DONE]\n\n"),
        ("v1beta/models/m:generateContent", gemini.clone(), "{", r#""command":"ls""#),
        ("v1beta/models/m:streamGenerateContent?alt=sse", gemini, "data: {", "usageMetadata"),
    ] {
        let post = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], sys.argv[2].encode()).read().decode())";
        let reply = f.host(&format!("python3 -c '{post}' '{}/{path}' '{request}'", model.url));
        assert!(reply.starts_with(start) && reply.contains(expected), "{reply}");
        assert_eq!(model.served()["tool_calls"], 1);
    }
}

#[test]
fn a_flag_that_is_taken_out_leaves_the_prompt_a_prompt() {
    let f = Fixture::new();
    let claude = launched(&f, "claude -p --allowedTools Bash --settings {} hi");
    assert!(claude.starts_with("-p hi --allowedTools Bash --"), "{claude}");
    let codex = launched(&f, "codex exec -i a.png -s workspace-write hi");
    assert!(codex.starts_with("exec hi -i a.png -"), "{codex}");
}
