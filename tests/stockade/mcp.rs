//! The MCP servers: their tools, spill files, and the real CLIs as clients.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::real_clis::{CODEX, completed};
use crate::support::model::{Model, script};
use crate::support::{Fixture, Running, Who, files_in, listed, text};

struct Mcp(Running);

impl Mcp {
    fn start(f: &Fixture, args: &[&str]) -> Self {
        let mut server = Self(f.start(args));
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
        server.request("initialize", hello);
        server.0.send("{\"jsonrpc\": \"2.0\", \"method\": \"notifications/initialized\"}\n");
        server
    }

    /// The agent's tools, from inside a run.
    fn in_run(f: &Fixture, more: &str) -> Self {
        Self::start(
            f,
            &["run", "sh", "-c", &format!("exec $STOCKADE_BIN mcp --tools agent {more}")],
        )
    }

    fn request(&mut self, method: &str, params: Value) -> Value {
        self.0.send(&format!(
            "{}\n",
            json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        ));
        serde_json::from_str(&self.0.line()).unwrap()
    }

    /// A result as JSON, or an error as its text.
    fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let result = &self.request(
            "tools/call",
            json!({"name": format!("stockade_{tool}"), "arguments": arguments}),
        )["result"];
        let said = text(&result["content"][0]["text"]);
        if result["isError"] == true { said.into() } else { serde_json::from_str(said).unwrap() }
    }
}

#[test]
fn the_manual_lists_what_each_server_registers_and_the_sets_never_mix() {
    let f = Fixture::new();
    let mut servers = [Mcp::in_run(&f, ""), Mcp::start(&f, &["mcp", "--tools", "operator"])];
    let names = servers
        .each_mut()
        .map(|it| listed(&it.request("tools/list", json!({}))["result"], "tools", &["name"]));
    let manual = include_str!("../../docs/mcp.md");
    let documented: Vec<_> = manual
        .lines()
        .filter_map(|line| line.strip_prefix("| `stockade_")?.split_once('`'))
        .collect();
    assert_eq!(
        documented.iter().map(|(name, _)| format!("stockade_{name}")).collect::<Vec<_>>(),
        names.concat()
    );
    for ((set, server), others) in
        ["agent", "operator"].into_iter().zip(&mut servers).zip(names.iter().rev())
    {
        assert!(manual.contains(&f.run(&["mcp", "--tools", set, "--list"]).ok().stdout));
        for name in others {
            let error = server.request("tools/call", json!({"name": name}))["error"].take();
            assert_eq!(error, json!({"code": -32602, "message": "invalid_arguments"}), "{name}");
        }
        // A tool of its own has a result even if the arguments are missing.
        let own = if set == "agent" { "stockade_context_get" } else { "stockade_run_start" };
        assert_eq!(server.request("tools/call", json!({"name": own}))["result"]["isError"], true);
    }
    f.run(&["mcp", "--tools", "agent"]).refuses("unauthorized", "token");
    f.sh(&[], "$STOCKADE_BIN mcp --tools operator").refuses("unauthorized", "operator");
    f.sh(&["--mcp"], "true").refuses("invalid_arguments", "--mcp");
}

#[test]
fn the_agents_tools_answer_for_its_own_session() {
    let f = Fixture::new();
    f.sh(&[], "true").ok();
    let other = f.receipt()["session"].clone();
    let mut mcp = Mcp::in_run(&f, "");
    let large = json!({"namespace": "n", "key": "k", "value": "x".repeat(99_000)});
    assert_eq!(mcp.call("context_set", large.clone())["value"], large["value"]);
    assert_eq!(
        ["src/a", ".envrc"]
            .map(|path| mcp.call("contract_check", json!({"path": path}))["write"].take()),
        [true, false]
    );
    assert_eq!(mcp.call("evidence_get", json!({}))["running"], true);
    assert_eq!(mcp.call("evidence_get", json!({"session": other})), "unauthorized");
    assert_eq!(mcp.call("context_get", json!({"namespace": "", "key": "k"})), "invalid_arguments");
    mcp.0.send("not json\n");
    mcp.0.send(&format!("{}\n", json!({"jsonrpc": "2.0", "id": 2, "method": "ping"})));
    while !mcp.0.line().contains("\"id\":2") {
        assert!(mcp.0.child.try_wait().unwrap().is_none());
    }
}

#[test]
fn a_large_result_is_spilled_in_short_lines_and_released() {
    let f = Fixture::new();
    let mut mcp = Mcp::in_run(&f, "--spill-over 100");
    let mut set = |value: Value| {
        mcp.call("context_set", json!({"namespace": "n", "key": "k", "value": value}))
    };
    // The line is indented by four, and has two quotes.
    let [first, second] = [(); 2].map(|()| set(json!(["é".repeat(11_997)])));
    let path = std::path::Path::new(text(&first["path"]));
    let (dir, content) = (path.parent().unwrap(), f.read(text(&first["path"])));
    assert_eq!(content.lines().map(str::len).max(), Some(24_000));
    assert_eq!(first["bytes"], serde_json::from_str::<Value>(&content).unwrap().to_string().len());
    assert_eq!(
        [path, dir].map(|it| it.metadata().unwrap().permissions().mode() & 0o777),
        [0o600, 0o700]
    );
    assert!(
        text(&set(json!(["é".repeat(11_997), 1])))
            .starts_with("payload_line_too_long: the entry n/k has a line of 24001")
    );
    assert!(first["path"] != second["path"] && files_in(dir).len() == 2);

    let page = mcp.call("evidence_list", json!({"limit": 1}));
    assert!(page["spilled"] == true && f.exists(text(&page["path"])));
    mcp.call("evidence_list", json!({"position": 1}));
    assert_eq!(files_in(dir).len(), 2);
    mcp.0.close_stdin();
    mcp.0.finish().ok();
    assert!(!dir.exists());
}

#[test]
fn only_this_stores_spills_of_dead_writers_are_swept() {
    let f = Fixture::new();
    let (alive, dead) = (std::process::id(), i32::MAX);
    let kept = [
        format!("operator-tool-{alive}-0a.json"),
        format!("other-tool-{dead}-0a.json"),
        "unknown".into(),
    ];
    kept.iter()
        .chain([&format!("operator-tool-{dead}-0a.json")])
        .for_each(|name| f.write(&format!("state/spill/{name}"), ""));
    let _server = Mcp::start(&f, &["mcp", "--tools", "operator", "--spill-over", "1"]);
    assert_eq!(files_in(f.path("state/spill")), kept);
}

#[test]
fn claude_calls_the_tools_and_reads_a_spilled_result_to_its_end() {
    let (f, mut model) = Model::start(Who::Caller);
    let entry = json!({"namespace": "n", "key": "k", "value": "from claude"});
    // With no --unattended, so that the permissions are the ones that --mcp gives.
    let steps = script(json!([{"tool": "mcp__stockade__stockade_context_set", "input": entry}]));
    f.run(&["--mcp", "claude", "-p", &steps, "--mcp-config", r#"{"mcpServers": {}}"#]).ok();
    completed(&f, &mut model);
    f.run(&["context", "get", "n", "k"]).prints("\"from claude\"");

    let rows: Vec<_> = (0..3000).map(|n| format!("row number {n} of many")).collect();
    f.run(&["context", "set", "n", "rows", &json!(rows).to_string()]).ok();
    let input =
        ["-p", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"];
    let mut run = f.start(&[&["resume", "--"], &input[..]].concat());
    let mut turn = |steps: Value| {
        run.send(&format!(
            "{}\n",
            json!({"type": "user", "message": {"role": "user", "content": script(steps)}})
        ));
        let lines = std::iter::repeat_with(|| serde_json::from_str::<Value>(&run.line()).unwrap());
        let results =
            lines.take_while(|line| line["type"] != "result").filter(|line| line["type"] == "user");
        results.map(|mut line| line["message"]["content"][0]["content"].take()).collect::<Vec<_>>()
    };
    let said = turn(
        json!([{"tool": "mcp__stockade__stockade_context_get", "input": {"namespace": "n", "key": "rows"}}]),
    );
    let spilled: Value = serde_json::from_str(text(&said[0][0]["text"])).unwrap();
    let read = |page: u32| json!({"tool": "Read", "input": {"file_path": spilled["path"], "offset": 1 + 1100 * page, "limit": 1100}});
    let pages = json!(turn((0..3).map(read).collect())).to_string();
    assert!(rows.iter().all(|row| pages.contains(row)), "{pages:.999}");
    run.close_stdin();
    run.finish().ok();
}

#[test]
fn codex_calls_the_tools() {
    let (f, mut model) = Model::start(Who::Caller);
    let code = r#"const used = await tools.mcp__stockade__stockade_evidence_get({});
        await tools.mcp__stockade__stockade_context_set({namespace: "n", key: "k", value: JSON.parse(used.content[0].text).running})"#;
    CODEX.ask_with(&f, &["--mcp"], &[&script(json!([{"tool": "exec", "input": code}]))]).ok();
    completed(&f, &mut model);
    f.run(&["context", "get", "n", "k"]).prints("true");
}

#[test]
fn a_spill_that_cannot_be_written_leaves_nothing() {
    let mut f = Fixture::new();
    f.sh(&[], "true").ok();
    f.through =
        ["bash", "-c", "trap '' XFSZ; ulimit -f 0; exec \"$@\"", "bash"].map(Into::into).into();
    let mut mcp = Mcp::start(&f, &["mcp", "--tools", "operator", "--spill-over", "1"]);
    assert!(text(&mcp.call("session_list", json!({}))).starts_with("store_failure: cannot write"));
    assert_eq!(files_in(f.path("state/spill")), [""; 0]);
}
