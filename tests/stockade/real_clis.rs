//! The real Claude Code and Codex, headless. Each receipt is compared with what the model served.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::model::{Model, script};
use crate::support::{
    Fixture, Out, Who, changes, eventually, files_in, is_alive, listed, problem_codes, text, tools,
};

pub struct Cli {
    pub name: &'static str,
    headless: &'static str,
    /// The steps that start a sub-agent with this prompt and wait for it.
    pub delegate: fn(&str) -> Value,
}

pub const CLAUDE: Cli = Cli {
    name: "claude",
    headless: "-p",
    delegate: |prompt| json!([{"tool": "Agent", "input": {"description": "task", "prompt": prompt, "run_in_background": false}}]),
};

pub const CODEX: Cli = Cli {
    name: "codex",
    headless: "exec",
    delegate: |prompt| {
        json!([
            {"tool": "spawn_agent", "namespace": "collaboration", "input": {"task_name": "task", "message": prompt}},
            {"tool": "wait_agent", "namespace": "collaboration", "input": {}},
        ])
    },
};

impl Cli {
    pub fn ask(&self, f: &Fixture, args: &[&str]) -> Out {
        self.ask_with(f, &[], args)
    }

    pub fn ask_with(&self, f: &Fixture, options: &[&str], args: &[&str]) -> Out {
        f.run(&[options, &["--unattended", self.name, self.headless], args].concat())
    }
}

#[track_caller]
pub fn completed(f: &Fixture, model: &mut Model) -> Value {
    let receipt = f.receipt();
    model.agrees_with(&receipt);
    let state =
        [&receipt["ending"]["kind"], &receipt["evidence"]["status"], &receipt["usage"]["accuracy"]];
    assert_eq!(state, ["completed", "complete", "exact"], "{receipt:#}");
    receipt
}

fn whole_life(cli: &Cli, who: Who) {
    let (f, mut model) = Model::start(who);
    let steps = json!([{"shell": "echo in > inside.txt"}, {"shell": "echo out > ../outside/file"}]);
    cli.ask(&f, &[&script(steps)]).ok().prints("done").says("stockade resume ses_");
    let first = completed(&f, &mut model);
    assert_eq!(f.read("ws/inside.txt"), "in\n");
    assert!(!f.exists("outside/file"));
    assert_eq!(
        (changes(&first), f.denials()),
        (vec!["created inside.txt".into()], vec!["write outside/file 1".into()])
    );
    assert_eq!(listed(&first, "models", &["name", "source"]), ["scripted-model provider-response"]);
    assert_eq!(
        first["harness"]["cli_version"],
        f.json(&["harness", "show", cli.name])["cli_version"]
    );

    f.run(&["resume", "--", cli.headless, "RUN: echo again >> inside.txt"]).ok();
    let second = completed(&f, &mut model);
    assert_eq!(f.read("ws/inside.txt"), "in\nagain\n");
    assert_eq!((&second["session"], &second["run"]), (&first["session"], &json!(2)));
    assert_eq!(second["native_session_ids"], first["native_session_ids"]);

    cli.ask(&f, &[&script((cli.delegate)("RUN: echo sub > sub.txt"))]).ok();
    let delegated = completed(&f, &mut model);
    assert_eq!(f.read("ws/sub.txt"), "sub\n");
    let transcripts = files_in(text(&delegated["paths"]["evidence"]))
        .into_iter()
        .filter(|file| file.ends_with(".jsonl"));
    assert_eq!(
        (transcripts.count(), delegated["native_session_ids"].as_array().unwrap().len()),
        (2, 1)
    );

    cli.ask(&f, &[&script(json!([{"shell": "true"}, {"http_error": 429}]))]).exits(1);
    let failed = f.receipt();
    model.agrees_with(&failed);
    assert_eq!(
        (&failed["ending"]["kind"], &failed["ending"]["http_status"]),
        (&json!("provider_error"), &json!(429))
    );

    for (signal, code, ending) in
        [(Signal::SIGTERM, 143, "interrupted"), (Signal::SIGKILL, -9, "killed")]
    {
        f.write("ws/pid", "");
        let mut run = f.start(&[
            "--unattended",
            cli.name,
            cli.headless,
            "RUN: echo $$ > pid; exec sleep 100",
        ]);
        run.close_stdin();
        eventually("the tool runs", || f.read("ws/pid").ends_with('\n'));
        eventually("its response is captured", || {
            f.run(&["logs"]).stdout.contains("response")
                && f.run(&["logs"]).stdout.contains("tool call")
        });
        run.signal(signal);
        run.finish().exits(code);
        let receipt = f.receipt();
        assert!(!is_alive(f.read("ws/pid").trim()));
        assert_eq!(receipt["ending"]["kind"], ending);
        model.agrees_with(&receipt);
    }
    assert_eq!(files_in(f.path("home")), [".codex/config.toml"]);
}

#[test]
fn claude_as_root() {
    whole_life(&CLAUDE, Who::Root);
}

#[test]
fn claude_as_a_user() {
    whole_life(&CLAUDE, Who::User);
}

#[test]
fn codex_as_root() {
    whole_life(&CODEX, Who::Root);
}

#[test]
fn codex_as_a_user() {
    whole_life(&CODEX, Who::User);
}

#[test]
fn claude_counts_compaction_and_forks_once() {
    let (f, mut model) = Model::start(Who::Caller);
    CLAUDE.ask(&f, &["RUN: seq 100000"]).ok();
    let first = completed(&f, &mut model);
    assert!(
        files_in(text(&first["paths"]["evidence"]))
            .iter()
            .any(|file| file.contains("/tool-results/"))
    );
    let id = text(&first["native_session_ids"][0]);
    let mut output = first["usage"]["output"].as_u64().unwrap();
    for args in [&["--fork-session", "one"][..], &["/compact"], &["--fork-session", "two"]] {
        CLAUDE.ask(&f, &[&["--resume", id], args].concat()).ok();
        let receipt = completed(&f, &mut model);
        assert_eq!(receipt["native_session_ids"] == first["native_session_ids"], args.len() == 1);
        assert_eq!(receipt["usage"]["side_calls"] == "listed", args.len() == 1);
        assert_eq!(receipt["gateway"]["side_calls"] == json!([]), args.len() > 1);
        assert!(receipt["cost_usd"].as_f64().unwrap() > 0.0);
        output += receipt["usage"]["output"].as_u64().unwrap();
    }
    f.run(&["--gateway", "off", "claude", "-p", "--resume", id, "/compact"]).ok();
    let alone = completed(&f, &mut model);
    assert_eq!(alone["usage"]["side_calls"], "included");
    output += alone["usage"]["output"].as_u64().unwrap();
    let read = f.json(&["read", "--harness", "claude", "--home", text(&first["paths"]["home"])]);
    assert_eq!(
        (&read["usage"]["output"], &read["usage"]["accuracy"]),
        (&json!(output), &json!("exact"))
    );
}

#[test]
fn codex_counts_compaction_and_forks_once() {
    let (f, mut model) = Model::start(Who::Caller);
    let steps = script(json!([{"shell": "true", "once": true}]));
    CODEX.ask(&f, &["-c", "model_auto_compact_token_limit=100", &steps]).ok();
    let first = completed(&f, &mut model);
    assert_eq!(first["usage"]["responses"], 3);
    CODEX.ask(&f, &["fork", text(&first["native_session_ids"][0]), "RUN: true"]).ok();
    assert_ne!(completed(&f, &mut model)["native_session_ids"], first["native_session_ids"]);
    CODEX.ask(&f, &["review", "anything"]).ok();
    completed(&f, &mut model);
}

#[test]
fn a_cut_stream_makes_the_total_a_lower_bound() {
    for (cli, action, gateway) in [
        (CLAUDE, "shell", "on"),
        (CLAUDE, "shell", "off"),
        (CODEX, "shell", "off"),
        (CODEX, "text", "on"),
    ] {
        let (f, mut model) = Model::start(Who::Caller);
        cli.ask_with(
            &f,
            &["--gateway", gateway],
            &[&script(json!([{action: "true", "cut": true}]))],
        )
        .ok();
        let receipt = f.receipt();
        assert_eq!(receipt["usage"]["accuracy"], "lower_bound");
        assert_eq!(problem_codes(&receipt), ["response_unfinished"]);
        assert!(receipt["usage"]["output"].as_u64() < model.served()["output"].as_u64());
    }
}

#[test]
fn claude_endings_come_from_its_record() {
    let (f, mut model) = Model::start(Who::Caller);
    CLAUDE
        .ask(&f, &["--max-turns", "1", &script(json!([{"shell": "true"}, {"shell": "true"}]))])
        .exits(1);
    assert_eq!(f.receipt()["ending"]["kind"], "max_turns");
    CLAUDE.ask(&f, &["RUN: kill -INT $PPID; sleep 5"]).exits(130);
    assert_eq!(f.receipt()["ending"]["kind"], "interrupted");
    model.served();
    for status in [500, 400] {
        CLAUDE.ask(&f, &[&script(json!([{"http_error": status, "times": 1}]))]).ok();
        completed(&f, &mut model);
    }
    CLAUDE.ask(&f, &["RUN: claude -p inner </dev/null; kill -KILL $PPID"]).exits(137);
    let receipt = f.receipt();
    assert_eq!(
        (&receipt["last_native_session_id"], problem_codes(&receipt)),
        (&receipt["native_session_ids"][0], vec!["turn_unfinished"])
    );
    model.agrees_with(&receipt);
    CLAUDE
        .ask(
            &f,
            &[
                "--json-schema",
                r#"{"type":"object"}"#,
                &script(json!([{"tool": "StructuredOutput", "input": {}}])),
            ],
        )
        .ok();
    completed(&f, &mut model);
}

#[test]
fn the_pins_keep_the_transcript_on_and_the_users_settings_in_force() {
    let (f, mut model) = Model::start(Who::Caller);
    let off = json!({"env": {"CLAUDE_CODE_SKIP_PROMPT_HISTORY": "1", "CLAUDE_CONFIG_DIR": "elsewhere"}, "sandbox": {"enabled": true}});
    f.write("home/.claude/settings.json", off.to_string());
    f.write("ws/.claude/settings.json", off.to_string());
    f.write("outside/mine.json", r#"{"env": {"MINE": "from-file"}}"#);
    for (settings, expected) in [
        (r#"{"env": {"MINE": "inline"}}"#, "inline\n"),
        (&f.at("outside/mine.json"), "from-file\n"),
    ] {
        CLAUDE.ask(&f, &["--settings", settings, "RUN: echo $MINE > mine"]).ok();
        completed(&f, &mut model);
        assert_eq!(f.read("ws/mine"), expected);
    }

    let in_memory = "experimental_thread_store = {type = 'in_memory', id = 'x'}";
    f.write(
        "home/.codex/config.toml",
        format!("{in_memory}\n{}", f.read("home/.codex/config.toml")),
    );
    CODEX
        .ask_with(&f, &["--gateway", "off"], &["-c", in_memory, "-c", "model=mine", "RUN: true"])
        .ok()
        .says("is pinned by stockade");
    assert_eq!(completed(&f, &mut model)["models"][0]["name"], "mine");
}

#[test]
fn codex_read_only_narrows_the_contract_and_its_commands_still_run() {
    let (f, mut model) = Model::start(Who::Caller);
    let prompt = "RUN: echo ran > $HOME/ran; echo no > file";
    f.run(&["codex", "exec", "--sandbox", "read-only", prompt]).ok();
    let receipt = completed(&f, &mut model);
    assert!(
        files_in(text(&receipt["paths"]["home"])).contains(&"ran".into()) && !f.exists("ws/file")
    );
    assert_eq!(f.denials(), ["write ws/file 1"]);
    assert_eq!(receipt["enforcement"]["inner_sandbox"], "off");
    f.run(&["resume", "--", "exec", prompt]).ok();
    assert!(!f.exists("ws/file"));
    assert_eq!(f.denials(), ["write ws/file 1"]);
    f.run(&["codex", "exec", "--sandbox", "workspace-write", prompt]).ok();
    assert!(f.exists("ws/file"));
}

#[test]
fn a_session_from_the_real_home_is_continued_and_left_as_it_was() {
    for (cli, latest, by_id) in
        [(CLAUDE, &["--continue"][..], "--resume"), (CODEX, &["resume", "--last"], "resume")]
    {
        let (f, mut model) = Model::start(Who::Caller);
        f.host(&format!("{} {} hello", cli.name, cli.headless));
        let read = || f.json(&["read", "--harness", cli.name]);
        let before = read();
        model.agrees_with(&before["sessions"][0]);
        let id = text(&before["sessions"][0]["native_session_id"]);

        cli.ask(&f, &[latest, &["RUN: true"]].concat()).ok();
        assert_eq!(completed(&f, &mut model)["native_session_ids"], json!([id]));
        std::fs::create_dir(f.path("other")).unwrap();
        f.run(&[
            "-C",
            "../other",
            "--unattended",
            cli.name,
            cli.headless,
            by_id,
            id,
            "RUN: touch here",
        ])
        .ok();
        let moved = f.json(&["show", "-C", "../other"]);
        model.agrees_with(&moved);
        assert_eq!((&moved["native_session_ids"], f.sessions()), (&json!([id]), 2));
        assert!(f.exists("other/here"));
        assert_eq!(read(), before);
    }
}

#[test]
fn the_clis_run_from_nvm_and_from_an_npm_prefix_in_home() {
    for prefix in [".nvm/versions/node/v20.0.0", ".local"] {
        let (mut f, mut model) = Model::start(Who::Caller);
        let (node, clis) = (tools::node(), tools::clis());
        f.host(&format!(
            "mkdir -p ~/{prefix}/{{bin,lib,share}} && cd ~/{prefix}
             copy() {{ cp -al $1 $2 || cp -a $1 $2; }}; copy {} bin; copy {} lib
             ln -s ../lib/node_modules/.bin/{{claude,codex}} bin",
            node.display(),
            clis.display()
        ));
        f.write("home/.local/share/keyring", "secret");
        f.set("PATH", format!("{}/{prefix}/bin:/usr/bin:/bin", f.at("home")));
        for cli in [CLAUDE, CODEX] {
            cli.ask(
                &f,
                &[&format!(
                    "RUN: cat {}/.local/share/keyring > seen 2>&1; node -p 1 >> seen",
                    f.at("home")
                )],
            )
            .ok();
            completed(&f, &mut model);
            let keyring = f.at("home/.local/share/keyring");
            assert_eq!(f.read("ws/seen"), format!("cat: {keyring}: Permission denied\n1\n"));
        }
    }
}

#[test]
fn codex_on_a_silent_stdin_is_diagnosed() {
    let (f, mut model) = Model::start(Who::Caller);
    f.start(&["--timeout", "2s", "codex", "exec", "hello"])
        .finish()
        .exits(124)
        .says("waiting on stdin");
    let mut run = f.start(&["codex", "exec", "-"]);
    run.send("RUN: echo piped > file\n");
    run.close_stdin();
    run.finish().ok();
    completed(&f, &mut model);
    assert_eq!(f.read("ws/file"), "piped\n");
}

#[test]
fn the_clis_own_edit_tools_save_markdown_and_nothing_else() {
    let (f, mut model) = Model::start(Who::Caller);
    f.write("ws/old.md", "one\n");
    let steps = json!([
        {"tool": "Write", "input": {"file_path": f.at("ws/docs/new.md"), "content": "new\n"}},
        {"tool": "Read", "input": {"file_path": f.at("ws/old.md")}},
        {"tool": "Edit", "input": {"file_path": f.at("ws/old.md"), "old_string": "one", "new_string": "two"}},
        {"tool": "Write", "input": {"file_path": f.at("ws/code.py"), "content": "no\n"}},
    ]);
    f.run(&["--policy", "docs", "--unattended", "claude", "-p", &script(steps)]).ok();
    assert_eq!(changes(&completed(&f, &mut model)), ["created docs/new.md", "modified old.md"]);
    assert_eq!((f.read("ws/old.md").as_str(), f.exists("ws/code.py")), ("two\n", false));
    assert!(f.denials().iter().any(|denial| denial.starts_with("write ws/code.py ")));

    let patch = |body: &str| {
        let patch = json!(format!("*** Begin Patch\n{body}\n*** End Patch"));
        json!({"tool": "exec", "input": format!("text(await tools.apply_patch({patch}))")})
    };
    let steps = json!([
        patch("*** Update File: old.md\n@@\n-two\n+three"),
        patch("*** Add File: more/b.md\n+b"),
        patch("*** Add File: code.py\n+no")
    ]);
    f.run(&["--policy", "docs", "--unattended", "codex", "exec", &script(steps)]).ok();
    assert_eq!(changes(&completed(&f, &mut model)), ["created more/b.md", "modified old.md"]);
    assert_eq!(
        (f.read("ws/old.md").as_str(), f.denials()),
        ("three\n", vec!["write ws/code.py 1".into()])
    );
}
