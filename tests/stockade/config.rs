//! The user's `config.toml`, the project's `.stockade.toml`, and what `stockade trust` accepts.

mod agent;
mod files;

use serde_json::{Value, json};

use crate::support::model::Model;
use crate::support::pty::Pty;
use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, Who, listed, text};

const USER: &str = "home/.config/stockade/config.toml";
const PROJECT: &str = "ws/.stockade.toml";
const WAITS: &str = "waits for `stockade trust`";

fn fixture() -> Fixture {
    let f = Fixture::new();
    f.write("home/.gitconfig", "[user]\nname = Fixture\nemail = fixture@example.test\n");
    f.write("ws/secret", "hunter2\n");
    f.write("ws/kept/a", "");
    f.script("bin/claude", "true");
    f
}

#[track_caller]
fn plan(f: &Fixture, options: &[&str]) -> Value {
    let args = [&["run", "--dry-run", "--json"], options, &["--", "claude", "-p", "x"]].concat();
    serde_json::from_str(&f.run(&args).ok().stdout).unwrap()
}

fn settings(f: &Fixture, options: &[&str]) -> Vec<String> {
    listed(&plan(f, options), "settings", &["key", "value", "source"])
}

#[track_caller]
fn can_write(f: &Fixture, options: &[&str], path: &str) -> bool {
    f.sh(options, &format!("echo x >{path} && echo yes; true")).ok().stdout == "yes\n"
}

fn trust(f: &Fixture) {
    f.run(&["trust", "--yes"]).ok();
}

/// As `allow --save` keeps them.
fn save(f: &Fixture, rules: &[(&str, &str)]) {
    let name = f.host("printf %s \"$PWD\" | sha256sum | cut -c1-32");
    let item = |(rule, value): &(_, _)| json!({"kind": "allowed", "rule": rule, "value": value});
    let record = json!({"accepted": rules.iter().map(item).collect::<Value>()});
    f.write(&format!("state/trusted/{}.json", name.trim()), record.to_string());
}

#[test]
fn each_layer_outweighs_those_below_and_names_itself() {
    let f = fixture();
    f.write("p.toml", "extends = 'workspace'\ntimeout = '1m'\nidle_timeout = '1m'\nmodel_timeout = '1m'\nundo_limit = '1'");
    f.write(USER, "policy = '../../../p.toml'\nidle_timeout = '2m'\nmodel_timeout = '2m'\nundo_limit = '2'\nread = ['../one']\nenv = ['A=private']");
    f.write(PROJECT, "model_timeout = '3m'\nundo_limit = '3'\nprotect = ['kept']");
    save(&f, &[("write", &f.at("outside")), ("local", "5432")]);
    trust(&f);
    let expected = [
        "allow_local 5432 saved",
        "env A config",
        "idle_timeout_ms 120000 config",
        "model_timeout_ms 180000 project",
        "timeout_ms 60000 policy",
        "undo_limit_bytes 4 flag",
    ];
    assert_eq!(settings(&f, &["--undo-limit", "4"])[1..], expected);
    assert_eq!(settings(&f, &["--no-config"]), [""; 0]);

    let printed = f.run(&["run", "--dry-run", "true"]).ok().stdout;
    let explained = f.run(&["explain", "../one", "kept", "../outside"]).ok().stdout;
    for rule in ["one (config.toml)", "kept (.stockade.toml)", "outside (allow --save)"] {
        assert!(printed.contains(rule) && explained.contains(rule), "{rule}: {printed}{explained}");
    }
    assert!(printed.contains("idle_timeout_ms = 120000 (config.toml)"), "{printed}");
    assert!(!printed.contains("=private"), "{printed}");
    table(&f, &[], &[("touch ../outside/a b", Works), ("touch kept/b", DENIED)]);
    table(&f, &["--no-config"], &[("touch kept/b", Works), ("touch ../outside/b", DENIED)]);
}

#[test]
fn a_file_chooses_the_policy_unless_an_option_does() {
    let f = fixture();
    f.write(USER, "policy = 'read-only'\nmax_tokens = 5\nmcp = true");
    assert_eq!(plan(&f, &[])["policy"], "read-only");
    assert!(!can_write(&f, &[], "a") && can_write(&f, &["--policy", "workspace"], "a"));
    f.write(PROJECT, "policy = 'docs'");
    assert!(!can_write(&f, &[], "a.md"));
    trust(&f);
    assert!(can_write(&f, &[], "a.md") && !can_write(&f, &[], "a"));
    f.write(USER, "write = ['kept']");
    f.sh(&["--policy", "read-only"], "touch kept/b").ok().says("adds writes in the workspace");
}

#[test]
fn a_clone_narrows_at_once_and_widens_once_that_content_is_accepted() {
    let f = fixture();
    let content = "write = ['../outside']\nprotect = ['kept']\nhide = ['secret']\ntimeout = '1h'\n";
    f.write(PROJECT, content);
    let mut rows = [
        ("touch a", Works),
        ("touch kept/b", DENIED),
        ("cat secret", DENIED),
        ("touch ../outside/a", DENIED),
    ];
    table(&f, &[], &rows);
    let notice = format!("stockade: warning: {} {WAITS} to set `write`\n", f.at(PROJECT));
    assert_eq!(f.sh(&[], "true").stderr, notice);
    assert!(f.run(&["doctor"]).stdout.contains(WAITS));
    assert!(f.run(&["trust"]).ok().stdout.contains("write = \"../outside\""));
    assert!(!can_write(&f, &[], "../outside/a"));

    trust(&f);
    rows[3].1 = Works;
    table(&f, &[], &rows);
    assert_eq!(f.sh(&[], "true").stderr, "");
    f.write(PROJECT, format!("{content}read = ['~']"));
    assert!(!can_write(&f, &[], "../outside/a"));
    // Only the latest that was accepted counts.
    trust(&f);
    f.write(PROJECT, content);
    assert!(!can_write(&f, &[], "../outside/a"));
    trust(&f);
    assert_eq!(listed(&f.json(&["trust", "--revoke"]), "revoked", &["kind"]), ["project_file"]);
    assert!(!can_write(&f, &[], "../outside/a"));
}

#[test]
fn what_only_looks_like_a_narrowing_changes_nothing() {
    let f = fixture();
    f.host("git init -q; ln -s ~/.claude link");
    f.write("home/.claude/settings.json", r#"{"permissions": {"deny": ["Bash(rm *)"]}}"#);
    f.write(USER, "timeout = '1m'\nmax_tokens = 10\nrequire_model = ['a']\nnetwork = 'none'");
    let essence = || {
        let plan = plan(&f, &[]);
        let rules = ["grants", "protected", "hidden"].map(|list| {
            let rules = plan[list].as_array().cloned().unwrap_or_default();
            Value::from_iter(rules.into_iter().filter(|rule| rule["source"] != "session"))
        });
        json!([rules, plan["settings"], plan["policy"], plan["carried"]])
    };
    let before = essence();
    for line in [
        "policy = 'ci'",
        "extends = 'read-only'",
        "hide = ['~/.claude/settings.json', 'link', '.claude', '.git/hooks', '/usr/bin/true']",
        "protect = ['/tmp', '.claude/guard.log']",
        "carry_settings = false\nrepository = false\nlogin = false\nremember = false",
        "gateway = false",
        "undo_limit = '1'\nundo_all = true",
        "network = 'allowlist'\nallow_hosts = ['127.0.0.1']",
        "network = 'external'",
        "timeout = '2m'\nmax_tokens = 11\nrequire_model = ['*']\nmax_cost = 1.0",
        "unprotect = ['.envrc']\nenv = ['A=b']\nargs.claude = ['--add-dir', '..']",
        "allow_local = [22]\nallow_push = ['*']\nallow_credentials = ['gh']\nallow_sockets = ['s']",
        "unattended = true\nmcp = true\nshared_tmp = true\nstrict = false",
    ] {
        f.write(PROJECT, line);
        assert_eq!(essence(), before, "{line}");
        assert!(plan(&f, &[])["warnings"].to_string().contains(WAITS), "{line}");
    }
    f.write(PROJECT, "timeout = '30s'\nmax_tokens = 9\nshared_tmp = false");
    let narrowed = settings(&f, &[]);
    for setting in ["timeout_ms 30000", "max_tokens 9", "shared_tmp false"] {
        assert!(narrowed.contains(&format!("{setting} project")), "{narrowed:?}");
    }

    f.write(USER, "");
    f.write(PROJECT, "network = 'allowlist'\nallow_hosts = ['example.test']");
    assert_eq!(settings(&f, &[]), ["network allowlist project"]);
}

#[test]
fn a_project_neither_hides_the_users_rules_through_a_link_nor_vouches_for_a_key_helper() {
    let f = fixture();
    f.write("ws/dotfiles/claude.json", r#"{"permissions": {"deny": ["Bash(rm *)"]}}"#);
    f.link("ws/.claude/settings.local.json", "../dotfiles/claude.json");
    f.write(PROJECT, "hide = ['dotfiles']");
    f.run(&["--dry-run", "claude", "-p", "x"]).refuses("guard_unavailable", "dotfiles");

    f.script("ws/key", "echo dummy");
    f.write("home/.claude/settings.json", json!({"apiKeyHelper": f.at("ws/key")}).to_string());
    f.write(PROJECT, "protect = ['key']");
    f.run(&["--dry-run", "claude", "-p", "x"]).refuses("invalid_write_contract", "model key");
    plan(&f, &["--protect", "key"]);
}

#[test]
fn trust_accepts_what_it_showed_and_shows_it_as_text() {
    let f = fixture();
    f.write(PROJECT, "env = [\"A=\\u001b[2K\\r\\u202e\"] # read = []\nwrite = ['kept']");
    let shown = f.run(&["trust"]).ok().stdout;
    assert!(shown.is_ascii() && !shown.contains(['\x1b', '\r', '#']), "{shown:?}");

    let mut terminal = Pty::shell(&f);
    terminal.send("$S trust\n");
    terminal.expect("write = \"kept\" Accept?");
    f.write(PROJECT, "write = ['../outside']");
    terminal.send("y\n");
    terminal.expect("waiting use the rules");
    terminal.expect("prompt>");
    assert!(!can_write(&f, &[], "../outside/a"));
    terminal.send("$S trust\n");
    terminal.expect("Accept?");
    terminal.send("y\n");
    terminal.expect("prompt>");
    assert!(can_write(&f, &[], "../outside/a"));
}

#[test]
fn saved_rules_apply_until_they_are_revoked() {
    let f = fixture();
    save(&f, &[("unprotect", ".envrc"), ("host", "example.test"), ("push", "agent/*")]);
    assert!(can_write(&f, &[], ".envrc"));
    assert_eq!(plan(&f, &[])["network"], "external");
    let in_ci = plan(&f, &["--policy", "ci"]);
    assert!(in_ci["allow_hosts"].as_array().unwrap().contains(&json!("example.test")));
    assert!(f.run(&["trust"]).ok().stdout.contains("accepted  allow: push agent/*"));
    f.run(&["trust", "--revoke"]).ok();
    assert!(!can_write(&f, &[], ".envrc"));
}

#[test]
fn resume_reads_the_files_afresh() {
    let f = fixture();
    f.write(USER, "policy = 'docs'\ncarry_settings = false");
    f.write(PROJECT, "write = ['../outside']\nhide = ['secret']");
    trust(&f);
    let script =
        "exec 2>/dev/null; touch a && echo a; touch ../outside/a && echo out; cat secret; true";
    f.sh(&[], script).ok().prints("out");
    f.run(&["resume", "-q"]).ok().prints("out");
    f.run(&["trust", "--revoke"]).ok();
    f.run(&["resume", "-q"]).ok().prints("");
    f.host("rm .stockade.toml ~/.config/stockade/config.toml");
    f.run(&["resume", "-q"]).ok().prints("a\nhunter2");

    f.write(USER, "write = ['../outside']");
    f.sh(&["--no-config"], script).ok().prints("a\nhunter2");
    f.run(&["resume", "-q"]).ok().prints("a\nhunter2");
}

#[test]
fn a_file_does_not_outweigh_the_narrowing_of_a_session_that_the_cli_continues() {
    let (f, _model) = Model::start(Who::Caller);
    f.write(USER, "network = 'open'\nhide = ['secret']");
    f.run(&["--network", "none", "claude", "-p", "hello"]).ok();
    let continued = f.run(&["--dry-run", "claude", "--continue", "-p", "again"]).ok().stdout;
    assert!(continued.contains("network = \"none\" (flag)"), "{continued}");
}

#[test]
fn no_file_widens_a_contract_or_a_binding() {
    let mut f = fixture();
    f.write(
        USER,
        "write = ['../outside']\nnetwork = 'open'\nshared_tmp = true\nprotect = ['kept']",
    );
    f.write(
        PROJECT,
        "policy = 'workspace'\nwrite = ['.']\nunprotect = ['.envrc']\nhide = ['secret']",
    );
    save(&f, &[("write", &f.at("outside")), ("local", "22")]);
    trust(&f);
    let contract =
        json!({"execution_root": f.at("ws"), "allowed_prefixes": ["kept", "b", ".envrc"]});
    f.write("c.json", contract.to_string());
    let rows = [
        ("touch b", Works),
        ("touch a", DENIED),
        ("touch ../outside/a", DENIED),
        ("touch .envrc", DENIED),
        ("touch kept/b", DENIED),
        ("cat secret", DENIED),
    ];
    table(&f, &["--contract", "../c.json"], &rows);
    assert_eq!(settings(&f, &["--contract", "../c.json"]), [""; 0]);
    f.sh(&["--contract", "../c.json"], "true")
        .says("cannot widen a JSON write contract with `network`");

    let (_service, mut client) = f.serve();
    let (mut run, _) = client.bound_session(&f);
    run["command"] = json!(["sh", "-c", "touch bound ../outside/bound kept/bound"]);
    let started = client.call("run.start", run);
    client.call("run.wait", json!({"session": started["session"]}));
    assert!(f.exists("ws/bound") && !f.exists("outside/bound") && !f.exists("ws/kept/bound"));
    f.set("AXM_WRITE_CONTRACT", contract.to_string());
    table(&f, &[], &rows);
}

#[test]
fn a_repositorys_file_serves_its_subdirectories_worktrees_and_batches() {
    let f = fixture();
    f.write(PROJECT, "write = ['../outside']\nhide = ['secret']");
    f.host("git init -q; git add -A; git commit -qm one; git worktree add -q ../far/tree");
    f.run(&["trust", "-C", "kept", "--yes"]).ok();
    let outside = format!("touch {}/a", f.at("outside"));
    table(&f, &["-C", "kept"], &[(&outside, Works), ("cat ../secret", DENIED)]);
    let in_tree = [(&*outside, Works), ("cat secret", DENIED), ("mkdir ../outside", DENIED)];
    table(&f, &["-C", "../far/tree"], &in_tree);
    f.host("rm ../far/tree/.stockade.toml");
    table(&f, &["-C", "../far/tree"], &in_tree);

    let job = |id: &str, no_config| {
        let script = format!("cat secret >seen; touch {}/{id}; true", f.at("outside"));
        json!({"id": id, "command": ["sh", "-c", script], "worktree": true, "no_config": no_config})
    };
    f.write("jobs.jsonl", format!("{}\n{}\n", job("with", false), job("without", true)));
    f.run(&["batch", "../jobs.jsonl"]).ok();
    assert!(f.exists("outside/with") && !f.exists("outside/without"));
    let seen = |id| f.read(&format!("ws.worktrees/{id}/seen"));
    assert_eq!([seen("with"), seen("without")], ["", "hunter2\n"]);

    f.host("git -C ../far/tree checkout -q .; git clone -q . ../clone");
    assert!(!can_write(&f, &["-C", "../clone"], "../outside/a"));
    let revoked = f.json(&["trust", "-C", "../far/tree", "--revoke"]);
    assert_eq!(text(&revoked["revoked"][0]["path"]), f.at(PROJECT));
    assert!(!can_write(&f, &["-C", "../far/tree"], &f.at("outside/a")));
}
