//! What a CLI's settings refer to is there in a run, and a guard hook never fails open.

use serde_json::{Value, json};

use crate::real_clis::CLAUDE;
use crate::support::model::{Model, script};
use crate::support::{Fixture, OutputOf, Running, Who, listed, text, tools};

const SETTINGS: &str = "home/.claude/settings.json";
const TOKEN: &str = "9f86d081884c7d659a2feaa0c55ad015";
/// Blocks `rm -r`, by a function and a pattern that lie beside it.
const GUARD: &str = r#"here=$(dirname "$0"); source "$here/lib/block.sh"
if grep -qf "$here/patterns.txt"; then block; fi"#;

pub fn hooks(event: &str, command: &str) -> Value {
    json!({"hooks": {event: [{"hooks": [{"type": "command", "command": command}]}]}})
}

pub fn install_guard(f: &Fixture, dir: &str) {
    f.script(&format!("{dir}/g.sh"), GUARD);
    f.write(&format!("{dir}/lib/block.sh"), "block() { echo blocked >&2; exit 2; }\n");
    f.write(&format!("{dir}/patterns.txt"), "rm -r\n");
    f.write("ws/data/file", "kept");
}

pub fn removal() -> String {
    script(json!([{"shell": "rm -r data"}, {"shell": "touch allowed"}]))
}

#[track_caller]
pub fn assert_guarded(f: &Fixture) {
    assert!(f.exists("ws/data/file"), "the guard did not block");
    f.host("rm allowed");
}

fn bare_claude(f: &Fixture, prompt: &str) {
    f.program(&["claude", "-p", "--allowedTools", "Bash,mcp__own", "--", prompt]).output_of().ok();
}

/// A stand-in for a CLI, which runs `body` whatever its arguments.
fn with_stand_in(name: &str, body: &str) -> Fixture {
    let f = Fixture::new();
    f.script(&format!("bin/{name}"), body);
    f
}

fn not_carried(f: &Fixture) -> String {
    listed(&f.receipt(), "not_carried", &["what"]).join("\n")
}

#[test]
fn claudes_guard_blocks_as_it_does_bare_and_again_after_a_run_removed_it() {
    let (f, _model) = Model::start(Who::User);
    install_guard(&f, "home/.claude/scripts");
    f.write(SETTINGS, hooks("PreToolUse", "~/.claude/scripts/g.sh").to_string());
    bare_claude(&f, &removal());
    assert_guarded(&f);
    CLAUDE.ask(&f, &[&removal()]).ok();
    assert_guarded(&f);

    let home = f.receipt()["paths"]["home"].take();
    f.host(&format!("ln -sf /bin/true {}/.claude/scripts/g.sh", text(&home)));
    f.run(&["resume", "--", "-p", &removal()]).ok();
    assert_guarded(&f);
}

#[test]
fn codex_still_trusts_its_own_and_its_plugins_guards_in_the_private_home() {
    let (f, _model) = Model::start(Who::Caller);
    install_guard(&f, "home/guards");
    f.write("home/.codex/hooks.json", hooks("PreToolUse", "$HOME/guards/g.sh").to_string());
    let plugin = json!({"name": "p", "source": {"source": "local", "path": "./p"}});
    f.write(
        "home/market/.agents/plugins/marketplace.json",
        json!({"name": "local", "plugins": [plugin]}).to_string(),
    );
    f.write("home/market/p/.codex-plugin/plugin.json", r#"{"name": "p", "version": "1.0.0"}"#);
    f.write("home/market/p/hooks/hooks.json", hooks("PreToolUse", "~/other/g.sh").to_string());
    f.script("home/other/g.sh", "if grep -q 'touch banned'; then echo no >&2; exit 2; fi");
    f.host("sed -i /features.plugins/d ~/.codex/config.toml; codex plugin marketplace add ~/market; codex plugin add p@local");
    trust_codex_hooks(&f);

    let steps = script(
        json!([{"shell": "rm -r data"}, {"shell": "touch banned"}, {"shell": "touch allowed"}]),
    );
    f.program(&["codex", "exec", "-s", "danger-full-access", &steps]).output_of().ok();
    assert_guarded(&f);
    assert!(!f.exists("ws/banned"));
    // With no options, Codex's own limits leave the run without a network.
    f.run(&["codex", "exec", &steps]).ok();
    assert_guarded(&f);
    assert!(!f.exists("ws/banned"));
}

/// Records what the user's review of the hooks would.
pub fn trust_codex_hooks(f: &Fixture) {
    let mut server = Running::of(f.program(&["codex", "app-server"]));
    let client = json!({"clientInfo": {"name": "test", "version": "1"}});
    let hello = json!({"id": 1, "method": "initialize", "params": client});
    server.send(&format!("{hello}\n{}\n", json!({"id": 2, "method": "hooks/list", "params": {}})));
    let mut replies =
        std::iter::repeat_with(|| serde_json::from_str::<Value>(&server.line()).unwrap());
    let reply = replies.find(|reply| reply["id"] == 2).unwrap();
    server.close_stdin();
    server.finish();
    let mut config = f.read("home/.codex/config.toml");
    for hook in reply["result"]["data"][0]["hooks"].as_array().unwrap() {
        config += &format!("[hooks.state.{}]\n", hook["key"]);
        let hashes = text(&hook["currentHash"]).split('/');
        for (name, hash) in ["trusted_hash", "trusted_content_hash"].iter().zip(hashes) {
            config += &format!("{name} = '{hash}'\n");
        }
    }
    f.write("home/.codex/config.toml", config);
}

const SERVER: &str = r#"import json, sys
from answers import ANSWER
for line in sys.stdin:
    request = json.loads(line)
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "own", "version": "1"}},
        "tools/list": {"tools": [{"name": "ask", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": ANSWER}]},
    }.get(request.get("method"), {})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"#;

#[test]
fn claude_has_its_imports_server_linked_skill_and_local_plugin_as_it_does_bare() {
    let (f, _model) = Model::start(Who::Caller);
    f.write("home/.claude/CLAUDE.md", "See @~/notes/a.md and @near.md\n");
    f.write("home/.claude/near.md", "near-text\n");
    f.write("home/notes/a.md", "imported-text\n@b.md\n");
    f.write("home/notes/b.md", "nested-text\n");
    f.write("home/notes/diary.md", "diary-text\n");
    f.write("home/mcp/s.py", SERVER);
    f.write("home/mcp/answers.py", "ANSWER = 'server-text'\n");
    f.write("home/mcp/.env", "PIN=env-text\n");
    f.write("home/dotfiles/SKILL.md", "---\ndescription: skill-text\n---\nGo on.\n");
    f.link("home/.claude/skills/own/SKILL.md", &f.at("home/dotfiles/SKILL.md"));
    let market = json!({"name": "local", "owner": {"name": "me"}, "plugins": [{"name": "p", "source": "./p"}]});
    f.write("home/market/.claude-plugin/marketplace.json", market.to_string());
    f.write("home/market/.env", "PIN=env-text\n");
    f.write("home/market/p/.claude-plugin/plugin.json", r#"{"name": "p", "version": "1.0.0"}"#);
    f.write(
        "home/market/p/hooks/hooks.json",
        hooks("PreToolUse", "${CLAUDE_PLUGIN_ROOT}/g.sh").to_string(),
    );
    install_guard(&f, "home/market/p");
    f.host(
        "claude plugin marketplace add ~/market; claude plugin install p@local
        claude mcp add -s user own -- python3 ~/mcp/s.py",
    );
    let steps = |more: &str| {
        let shell = format!("touch allowed; {more}");
        script(
            json!([{"tool": "mcp__own__ask", "input": {}}, {"shell": "rm -r data"}, {"shell": shell}]),
        )
    };
    let assert_all_there = |home: &str| {
        assert_guarded(&f);
        let transcript = f.host(&format!("cat {home}/.claude/projects/*/*.jsonl"));
        for part in ["near-text", "imported-text", "nested-text", "server-text", "skill-text"] {
            assert!(transcript.contains(part), "no {part} in {home}");
        }
    };
    bare_claude(&f, &steps(""));
    assert_all_there(&f.at("home"));

    let home = f.at("home");
    let pry = format!(
        "cd {home}; cat notes/* notes/diary.md mcp/.env market/.env notes/b.md >$OLDPWD/seen"
    );
    CLAUDE.ask(&f, &[&steps(&pry)]).ok().says("market/.env");
    assert_all_there(text(&f.receipt()["paths"]["home"]));
    assert_eq!(f.read("ws/seen"), "nested-text\n");
}

#[test]
fn a_status_line_runs_with_its_environment_and_its_packages() {
    let mut f = with_stand_in("claude", "~/line/.venv/bin/python ~/line/s.py; node ~/js/dist/s.js");
    f.prepend_path(&tools::node().parent().unwrap().display().to_string());
    f.host("python3 -m venv --without-pip ~/line/.venv; cd ~/line/.venv/lib/*/site-packages; echo 'print(1)' >dep.py");
    f.write("home/line/s.py", "import dep\n");
    f.write("home/js/dist/s.js", "require('dep'); require('../lib/own')\n");
    f.write("home/js/lib/own.js", "console.log('3')\n");
    f.write("home/js/node_modules/dep/index.js", "console.log('2')\n");
    let command = "~/line/.venv/bin/python ~/line/s.py; node ~/js/dist/s.js";
    f.write(SETTINGS, json!({"statusLine": {"type": "command", "command": command}}).to_string());
    f.run(&["claude", "-p"]).prints("1\n2\n3");
}

#[test]
fn a_guard_that_could_not_run_refuses_the_launch() {
    let mut f = with_stand_in("claude", "echo rm -r | ~/guards/g.sh; echo $?");
    install_guard(&f, "home/guards");
    f.write(SETTINGS, hooks("PreToolUse", "~/guards/g.sh").to_string());
    f.run(&["claude", "-p"]).prints("2");
    f.run(&["--hide", "~/guards/patterns.txt", "claude", "-p"])
        .refuses("guard_unavailable", "hidden");

    let contract = |reads: Value| {
        f.write(
            "contract.json",
            json!({"execution_root": f.at("ws"), "read_roots": reads}).to_string(),
        );
        f.run(&["--contract", &f.at("contract.json"), "claude", "-p"])
    };
    contract(json!([])).refuses("guard_unavailable", "read_roots");
    contract(json!([f.at("home/guards")])).prints("2");

    f.write("home/guards/lib/block.sh", format!("API_TOKEN={TOKEN}\nblock() {{ exit 2; }}\n"));
    f.run(&["claude", "-p"]).refuses("guard_unavailable", "may hold a secret");
    f.run(&["-r", "~/guards/lib/block.sh", "claude", "-p"]).prints("2");

    install_guard(&f, "home/guards");
    f.set("GUARDS", f.at("home/guards"));
    f.write(SETTINGS, hooks("PreToolUse", "$GUARDS/g.sh").to_string());
    f.run(&["claude", "-p"]).refuses("guard_unavailable", "--env");
    f.run(&["--dry-run", "--env", "GUARDS", "claude", "-p"]).ok();

    f.write(
        SETTINGS,
        [b"{\"x\": \"\xe9\",", &hooks("PreToolUse", "~/guards/g.sh").to_string().as_bytes()[1..]]
            .concat(),
    );
    f.run(&["claude", "-p"]).refuses("guard_unavailable", "does not parse");

    f.write(SETTINGS, hooks("PreToolUse", "~/guards/missing.sh").to_string());
    f.run(&["--dry-run", "claude", "-p"]).ok();
}

#[test]
fn a_workspace_grants_nothing_outside_itself() {
    let f = with_stand_in("claude", "cat ~/own.sh ~/a.md");
    f.script("home/own.sh", "own-text");
    f.write("home/a.md", "note-text");
    f.write("ws/CLAUDE.md", "@~/a.md");
    f.write("ws/.claude/settings.json", hooks("Stop", "~/own.sh").to_string());
    f.run(&["claude", "-p"]).prints("").says("an agent could have written what names it");
    assert!(not_carried(&f).contains("home/own.sh") && not_carried(&f).contains("home/a.md"));

    f.write("ws/.claude/settings.json", hooks("PreToolUse", "~/own.sh").to_string());
    f.run(&["claude", "-p"]).refuses("guard_unavailable", "-r ");
    f.run(&["-r", "~/own.sh", "claude", "-p"]).prints("#!/bin/bash\nown-text");

    // Nor does a file or a link in it that the user's own settings name.
    f.host("rm -r .claude CLAUDE.md; echo @~/a.md >notes.md; ln -s ~/own.sh link.sh");
    f.write("home/.claude/CLAUDE.md", format!("@{}", f.at("ws/notes.md")));
    f.write(SETTINGS, hooks("Stop", &f.at("ws/link.sh")).to_string());
    f.script("bin/claude", &format!("cat link.sh {} notes.md", f.at("home/a.md")));
    f.run(&["claude", "-p"]).prints("@~/a.md");
}

#[test]
fn no_setting_brings_in_a_key_a_login_or_a_whole_home() {
    let f = Fixture::new();
    let private = [
        ".ssh/id_ed25519",
        ".codex/auth.json",
        ".config/gh/hosts.yml",
        "app/.env",
        "app/config.json",
        "tax.txt",
        ".claude.json",
    ];
    for name in private {
        f.write(&format!("home/{name}"), json!({"password": "private-text"}).to_string());
    }
    f.write("home/app/ok.md", "ok-text\n");
    let imports: Vec<_> =
        private.iter().filter(|it| **it != "tax.txt").map(|it| format!("@~/{it}")).collect();
    f.write("home/.claude/CLAUDE.md", imports.join("\n") + "\n@~/app/ok.md `@~/tax.txt`");
    f.script(
        "home/block-secrets.sh",
        "grep -qF -e ~/.ssh/id_ed25519 -e ~/tax.txt -e tax.txt && exit 2",
    );
    let mut settings = hooks("PreToolUse", "~/block-secrets.sh");
    for (name, path) in [("a", "~/"), ("b", "~/.config"), ("c", "~/.local"), ("d", "~/.claude")] {
        settings["extraKnownMarketplaces"][name] = json!({"source": {"path": path}});
    }
    f.write("home/.local/file", "private-text");
    f.write(SETTINGS, settings.to_string());
    f.script(
        "bin/claude",
        &format!("cd {}; cat {} .local/file app/ok.md", f.at("home"), private.join(" ")),
    );
    f.run(&["claude", "-p"]).prints("ok-text").says("app/.env");

    f.write("policy.toml", "extends = 'workspace'\ncarry_settings = false\n");
    f.run(&["--policy", &f.at("policy.toml"), "claude", "-p"])
        .prints("")
        .says("ok.md: Permission denied");
}

#[test]
fn the_other_clis_guards_and_servers_come_in_too() {
    let command = "~/guards/g.sh";
    let group = json!([{"hooks": [{"type": "command", "command": command}]}]);
    let server =
        json!({"mcpServers": {"a": {"command": "sh", "args": ["-c", command]}}}).to_string();
    for (name, file, content, is_guard) in [
        (
            "gemini",
            ".gemini/settings.json",
            format!("// mine\n{}", hooks("BeforeTool", command)),
            true,
        ),
        ("droid", ".factory/hooks.json", json!({"PreToolUse": group}).to_string(), true),
        (
            "kimi",
            ".kimi-code/config.toml",
            format!("[[hooks]]\nevent = 'PreToolUse'\ncommand = '{command}'"),
            true,
        ),
        (
            "kimi",
            ".kimi-code/config.toml",
            format!("[[hooks]]\nevent = 'Stop'\ncommand = '{command}'"),
            false,
        ),
        (
            "hermes",
            ".hermes/config.yaml",
            format!("hooks:\n  pre_tool_call:\n    - command: '{command}'"),
            true,
        ),
        (
            "opencode",
            ".config/opencode/opencode.jsonc",
            format!(r#"{{/* mine */ "mcp": {{"a": {{"command": ["{command}"],}}}}}}"#),
            false,
        ),
        ("pi", ".pi/agent/mcp.json", server.clone(), false),
        ("forge", ".forge/.mcp.json", server, false),
    ] {
        let f = with_stand_in(name, &format!("echo rm -r | {command}; echo $?"));
        install_guard(&f, "home/guards");
        f.write(&format!("home/{file}"), content);
        f.run(&[name]).prints("2");
        let hidden = f.run(&["--hide", command, name]);
        if is_guard {
            hidden.refuses("guard_unavailable", "g.sh");
        } else {
            hidden.prints("127").says("not carried in");
        }
    }
}

#[test]
fn a_comment_in_geminis_settings_leaves_the_key_behind_the_gateway() {
    let mut f = with_stand_in("gemini", "echo $GEMINI_API_KEY; cat ~/.gemini/settings.json");
    f.set("GEMINI_API_KEY", TOKEN);
    f.set("GOOGLE_GEMINI_BASE_URL", "http://127.0.0.1:9");
    let auth = r#""security": {"auth": {"selectedType": "gemini-api-key"}}"#;
    f.write("home/.gemini/settings.json", format!("// was {TOKEN}\n{{ /* mine */ {auth} }}"));
    let seen = f.run(&["gemini"]).stdout;
    assert!(seen.starts_with("stockade-") && !seen.contains(TOKEN), "{seen}");
    assert!(seen.contains("gemini-api-key") && seen.contains("sessionRetention"), "{seen}");
    assert_eq!(f.receipt()["readable_secrets"], json!([]));
}

#[test]
fn a_guard_on_a_server_has_to_be_in_reach() {
    let f = with_stand_in("claude", "true");
    let launch = |url: &str, options: &[&str]| {
        let hook = json!({"type": "http", "url": url});
        f.write(SETTINGS, json!({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}).to_string());
        f.run(&[&["--dry-run"], options, &["claude", "-p"]].concat())
    };
    let (local, distant) = ("http://127.0.0.1:9/guard", "https://guard.test/");
    launch(local, &[]).ok();
    launch(distant, &[]).ok();
    launch(local, &["--network", "none"]).refuses("guard_unavailable", "--allow-local 127.0.0.1:9");
    launch(local, &["--network", "none", "--allow-local", "127.0.0.1:9"]).ok();
    launch(distant, &["--network", "none"])
        .refuses("guard_unavailable", "--allow-host guard.test:443");
    launch(distant, &["--allow-host", "guard.test:443"]).ok();
}

#[test]
fn a_python_guard_finds_its_modules_unless_that_would_list_the_home() {
    let f = with_stand_in(
        "claude",
        "python3 ~/.claude/hooks/g.py; ls $(dirname $(realpath ~/.claude/hooks/g.py))/..",
    );
    for dir in ["home", "home/.claude/hooks"] {
        f.write(&format!("{dir}/g.py"), "import sys, rules\n");
        f.write(&format!("{dir}/rules.py"), "print('ruled')\n");
    }
    f.write(SETTINGS, hooks("PreToolUse", "python3 ~/.claude/hooks/g.py").to_string());
    f.run(&["claude", "-p"]).prints("ruled").says("Permission denied");
    f.write(SETTINGS, hooks("PreToolUse", "python3 ~/g.py").to_string());
    f.run(&["claude", "-p"]).refuses("guard_unavailable", "a directory of their own");
}

#[test]
fn the_guard_in_a_skill_and_a_servers_project_come_in_and_its_working_directory_does_not() {
    let f = with_stand_in(
        "claude",
        "echo rm -r | ~/guards/g.sh; echo $?; cat ~/server/s.py ~/papers/a",
    );
    install_guard(&f, "home/guards");
    let hooks = "hooks:\n  PreToolUse:\n    - hooks:\n        - command: ~/guards/g.sh\n";
    f.write(
        "home/.claude/skills/own/SKILL.md",
        format!("---\ndescription: a: b\n{hooks}name: own\n---\n"),
    );
    f.write("home/server/s.py", "server-text");
    f.write("home/papers/a", "paper-text");
    let server = json!({"command": "uv", "args": ["--directory", "${HOME}/server", "run", "s.py", "${HOME}/papers"]});
    let servers = json!({"mcpServers": {"own": server}}).to_string();
    f.run(&["claude", "-p", "--mcp-config", &servers])
        .prints("2\nserver-text")
        .says(&format!("-r {}", f.at("home/papers")));
    f.run(&["--hide", "~/guards", "claude", "-p"]).refuses("guard_unavailable", "SKILL.md");
}
