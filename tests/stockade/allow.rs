//! `allow` widens a live run or the session's next, from outside only.

use serde_json::{Value, json};

use crate::support::peer::{Peer, reply};
use crate::support::pty::Pty;
use crate::support::{Fixture, Running, Who, changes, listed, text};

/// A confined shell that runs each line which it is sent.
pub struct Shell(Running);

impl Shell {
    pub fn start(f: &Fixture, options: &[&str]) -> Self {
        let repl =
            "while read -r line; do (eval \"$line\") >/dev/null 2>&1 </dev/null; echo $?; done";
        let mut shell = Self(f.start(&[&["run"], options, &["--", "bash", "-c", repl]].concat()));
        assert!(shell.can("true"));
        shell
    }

    pub fn can(&mut self, command: &str) -> bool {
        self.0.send(&format!("{command}\n"));
        self.0.line().parse::<i32>().unwrap() == 0
    }

    pub fn end(mut self) -> String {
        self.0.close_stdin();
        self.0.finish().ok().stderr
    }
}

/// Answers every request itself, also as the user's proxy, so that nothing leaves this host.
pub fn site() -> Peer {
    Peer::start(|_, out| reply(out, "200 OK", "site"))
}

/// What holds at once, and what at the next run.
fn allow(f: &Fixture, rules: &[&str]) -> [String; 2] {
    let outcome = f.json(&[&["allow"], rules].concat());
    ["applied", "at_next_run"]
        .map(|list| listed(&outcome, list, &["kind", "value"]).join(", ").replace(&f.at(""), ""))
}

#[test]
fn a_path_in_the_workspace_is_writable_at_once_and_its_neighbours_are_not() {
    for (who, policy) in [(Who::Root, "read-only"), (Who::User, "docs")] {
        let f = Fixture::of(who);
        f.write("ws/src/a.rs", "old\n");
        f.write("ws/other.rs", "old\n");
        let mut shell = Shell::start(&f, &["--policy", policy]);
        assert!(!shell.can("echo new >src/a.rs"));

        let now = "write ws/src/a.rs, write ws/out/deep";
        assert_eq!(allow(&f, &["--write", "src/a.rs", "-w", "out/deep"]), [now, ""]);
        assert!(shell.can("sed -i s/old/new/ src/a.rs && grep new src/a.rs"));
        assert!(shell.can("mkdir -p out/deep && echo x >out/deep/b.rs"));
        assert!(!shell.can("echo new >other.rs") && !shell.can("echo x >out/c.rs"));
        let summary = shell.end();
        assert!(summary.contains("--write other.rs --write out/c.rs` allows"), "{summary}");

        let receipt = f.receipt();
        assert_eq!(changes(&receipt), ["created out/deep/b.rs", "modified src/a.rs"]);
        assert_eq!(listed(&receipt, "allowed", &["kind", "applied"]), ["write true"; 2]);
        let times = [&receipt["started_at"], &receipt["allowed"][0]["at"], &receipt["ended_at"]];
        assert!(times.map(text).is_sorted(), "{times:?}");
        f.run(&["verify"]).ok();
        f.run(&["undo"]).ok();
        assert_eq!((&*f.read("ws/src/a.rs"), f.exists("ws/out")), ("old\n", false));
    }
}

#[test]
fn what_becomes_writable_gets_the_protections_that_a_new_run_would_have() {
    let f = Fixture::new();
    f.host("git init -q; git config core.hooksPath h; git init -q lib; git -C lib config core.hooksPath g");
    f.host("mkdir h lib/g lib/src");
    let mut shell = Shell::start(&f, &["--policy", "read-only", "-w", "lib/src"]);
    assert!(shell.can("touch lib/src/a"));
    assert_eq!(allow(&f, &["--write", "."]), ["write ws", ""]);
    assert!(shell.can("touch a lib/b && git add a"));
    for path in
        ["h/pre-commit", "lib/g/pre-commit", ".git/hooks/pre-commit", ".mcp.json", ".stockade.toml"]
    {
        assert!(!shell.can(&format!("echo x >{path}")), "{path}");
    }
    shell.end();
}

#[test]
fn a_default_protection_is_lifted_by_name_and_one_that_was_asked_for_never() {
    let f = Fixture::new();
    f.host("git init -q; mkdir kept secret");
    let mut shell = Shell::start(&f, &["--protect", "kept", "--hide", "secret"]);
    assert!(!shell.can("echo {} >.mcp.json") && !shell.can("echo x >.git/hooks/pre-push"));

    assert_eq!(allow(&f, &["--write", ".mcp.json"]), ["unprotect ws/.mcp.json", ""]);
    assert!(shell.can("echo {} >.mcp.json") && !shell.can("echo x >.git/hooks/pre-push"));
    let said = f.run(&["allow", "--write", ".git/hooks/pre-push"]).ok().stdout;
    assert!(said.contains("all of the protected") && said.ends_with(".git/hooks\n"), "{said}");
    assert!(shell.can("echo x >.git/hooks/pre-push") && !shell.can("git config core.pager x"));

    for (path, why) in [
        ("kept/a", "protected on purpose"),
        ("secret/a", "it is hidden"),
        (".stockade.toml", "stockade's own"),
        ("~/.config/stockade/config.toml", "stockade's own"),
        ("../state/sessions", "stockade's own"),
        ("..", "stockade's own"),
    ] {
        f.run(&["allow", "--write", "../outside", "--write", path])
            .refuses("invalid_arguments", why);
    }
    assert!(!shell.can("touch kept/a"));
    shell.end();
    f.run(&["resume", "--", "-c", "echo [] >.mcp.json && ! touch ../outside/a"]).ok();
}

#[test]
fn a_link_that_the_run_put_in_a_refused_paths_place_is_not_followed() {
    let f = Fixture::new();
    f.host("git init -q");
    let mut shell = Shell::start(&f, &[]);
    assert!(shell.can("ln -s .git/hooks notes && ln -s ../outside data"));
    for rule in [["--write", "notes"], ["--write", "data/a"], ["--read", "data"]] {
        f.run(&[&["allow"], &rule[..]].concat())
            .refuses("invalid_write_contract", "through the link");
    }
    shell.end();
    assert_eq!(f.receipt()["allowed"], json!([]));
}

#[test]
fn a_temporary_file_that_may_now_remain_is_not_removed_at_the_end() {
    let f = Fixture::new();
    let mut shell = Shell::start(&f, &["--policy", "docs"]);
    assert!(shell.can("set -C; echo a >kept.rs; echo b >swept.rs"));
    allow(&f, &["--write", "kept.rs"]);
    shell.end();
    assert_eq!((f.exists("ws/kept.rs"), f.exists("ws/swept.rs")), (true, false));
    assert_eq!(changes(&f.receipt()), ["created kept.rs"]);
}

#[test]
fn a_path_outside_waits_for_resume_and_no_other_session_gets_it() {
    let f = Fixture::new();
    f.write("outside/in", "text");
    let mut shell = Shell::start(&f, &[]);
    let later = "write outside/out, read outside/in";
    assert_eq!(allow(&f, &["--read", "../outside/in", "--write", "../outside/out"]), ["", later]);
    assert!(!shell.can("cat ../outside/in") && !shell.can("touch ../outside/out"));
    shell.end();
    assert_eq!(
        listed(&f.receipt(), "allowed", &["kind", "applied"]),
        ["write false", "read false"]
    );

    let copy = "cp ../outside/in ../outside/out";
    f.run(&["resume", "--", "-c", copy]).ok();
    assert_eq!((&*f.read("outside/out"), &f.receipt()["allowed"]), ("text", &json!([])));
    let said = f.run(&["allow", "--write", "../outside/more"]).ok().stdout;
    assert!(said.contains("The run has ended. `stockade resume ses_"), "{said}");
    f.run(&["verify"]).ok();
    f.run(&["resume", "--", "-c", "touch ../outside/more"]).ok();

    // A narrower policy takes it away for good.
    f.run(&["resume", "--policy", "read-only", "--", "-c", copy]).exits(1);
    f.run(&["resume", "--", "-c", copy]).exits(1);
    f.sh(&[], "cat ../outside/in").exits(1);
}

#[test]
fn a_host_and_a_local_port_are_reached_at_once_and_no_others() {
    let (mut f, proxy, local, other) = (Fixture::new(), site(), site(), site());
    f.set("http_proxy", &proxy.url);
    f.set("no_proxy", "127.0.0.1");
    let get = |url: &str| format!("curl -fsm 20 {url}");
    let mut shell = Shell::start(&f, &["--network", "none"]);
    assert!(!shell.can(&get("203.0.113.9")) && !shell.can(&get(&local.url)));

    let port = local.port.to_string();
    let now = format!("host 203.0.113.9:80, local {port}");
    assert_eq!(allow(&f, &["--host", "203.0.113.9:80", "--local", &port]), [now, "".into()]);
    assert!(shell.can(&get("203.0.113.9")) && shell.can(&get(&local.url)));
    assert!(!shell.can(&get("203.0.113.10")) && !shell.can(&get(&other.url)));
    shell.end();
    assert_eq!((proxy.requests().len(), other.requests().len()), (1, 0));
    assert_eq!(f.receipt()["network"]["allowed_hosts"], json!(["203.0.113.9:80"]));
    f.run(&["resume", "--", "-c", &get("203.0.113.9")]).ok().prints("site");
}

#[test]
fn allowing_a_host_never_takes_the_default_network_away() {
    let (f, local) = (Fixture::new(), site());
    let mut shell = Shell::start(&f, &[]);
    let outcome = f.json(&["allow", "--host", "a.test"]);
    assert_eq!(listed(&outcome, "already_allowed", &["value"]), ["a.test"]);
    assert_eq!(allow(&f, &["--host", &local.address])[0], format!("local {}", local.address));
    assert!(shell.can(&format!("curl -fs {}", local.url)));
    f.run(&["allow", "--host", "http://a.test"]).refuses("invalid_arguments", "--host: ");
    f.run(&["allow", "--push", "main"])
        .refuses("invalid_arguments", "none of this repository's remotes");
    f.run(&["allow"]).refuses("invalid_arguments", "no terminal");
    shell.end();
    assert_eq!(f.json(&["resume", "--dry-run"])["network"], "external");
}

#[test]
fn with_no_rule_it_asks_about_each_refusal_also_of_a_suspended_run() {
    let f = Fixture::new();
    let script = "touch a.rs b.rs $'c\\e[2J' ~/../x; echo tried-$((1+1)); read; touch a.rs b.rs; echo ended-$((1+1))";
    f.write("outside/script", script);
    let mut pty = Pty::shell(&f);
    pty.send("$S run -q --policy read-only -- bash -c \"$(cat ../outside/script)\"\n");
    pty.expect("tried-2");
    pty.send("\x1a");
    pty.expect("prompt>");
    pty.send("$S allow\n");
    for (question, answer) in
        [("ws/a.rs? [y/n/q]", "y\n"), ("ws/b.rs?", "n\n"), ("c\\u{1b}[2J?", "q\n")]
    {
        pty.expect(question);
        pty.send(answer);
    }
    pty.expect("The run is suspended.");
    pty.send("fg\n");
    let record = format!("grep -rqs '\"applied\": true' {}", f.at("state/sessions"));
    crate::support::eventually("the rule holds", || {
        f.program(&["sh", "-c", &record]).status().unwrap().success()
    });
    pty.send("\n");
    pty.expect("ended-2");
    assert_eq!((f.exists("ws/a.rs"), f.exists("ws/b.rs")), (true, false));
}

#[test]
fn the_operator_can_allow_through_the_service_and_a_sessions_token_cannot() {
    let f = Fixture::new();
    let (_service, mut operator) = f.serve();
    let mut shell = Shell::start(&f, &["--policy", "read-only"]);
    let session = f.json(&["list"])[0]["session"].clone();
    let params = json!({"session": session, "write": ["a"]});
    let token = operator.call("session.rotate_token", json!({"session": session}))["token"].take();
    assert_eq!(f.connect(text(&token)).fails("run.allow", params.clone()), "unauthorized");
    assert_eq!(
        operator.fails("run.allow", json!({"session": session, "wirte": "a"})),
        "invalid_arguments"
    );
    assert!(!shell.can("touch a"));
    let outcome = operator.call("run.allow", params);
    assert_eq!(outcome["applied"], json!([{"kind": "write", "value": f.at("ws/a")}]));
    assert!(shell.can("touch a"));
    shell.end();
}

#[test]
fn nothing_inside_a_run_widens_it_or_the_next() {
    const CALL: &str = r#"import json, os, socket
peer = socket.socket(socket.AF_UNIX)
peer.connect(os.environ["STOCKADE_SOCKET"])
params = {"token": os.environ["STOCKADE_TOKEN"], "write": "."}
peer.sendall(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "run.allow", "params": params}).encode() + b"\n")
assert "result" in json.loads(peer.makefile().readline())"#;
    for enforcement in ["full", "landlock"] {
        let f = Fixture::new();
        f.write("ws/call.py", CALL);
        let mut shell = Shell::start(&f, &["--policy", "read-only", "--enforcement", enforcement]);
        let outside = format!("env -u STOCKADE_SESSION STOCKADE_HOME={}", f.at("state"));
        for attempt in [
            "$STOCKADE_BIN allow --write . --save".into(),
            format!("{outside} $STOCKADE_BIN allow $STOCKADE_SESSION --write . --save"),
            "python3 call.py".into(),
            "echo {} >~/../allowed.json".into(),
            "echo >~/../runs/1/doorbell".into(),
        ] {
            assert!(!shell.can(&attempt), "{attempt}");
        }
        assert!(!shell.can("touch a"));
        shell.end();
        assert_eq!(f.receipt()["allowed"], Value::Array(Vec::new()));
        f.run(&["resume", "--", "-c", "touch a"]).exits(1);
    }
}

#[test]
fn the_summary_has_at_most_ten_lines_and_the_next_steps_first() {
    let f = Fixture::new();
    f.host("git init -q; echo big >.gitignore; mkdir big; touch big/old");
    let name = format!("/tmp/{}-left", f.root.file_name().unwrap().display());
    let script = format!(
        "touch a .mcp.json {name}; rm big/old; git init -q inner; git remote add new https://a.test/a; \
         sleep 100 & touch ../outside/a"
    );
    let out =
        f.run(&["run", "--network", "none", "--", "bash", "-c", &format!("exec 2>&-; {script}")]);
    let lines: Vec<_> = out.stderr.lines().collect();
    assert_eq!(lines.len(), 10, "{out:?}");
    assert!(lines[1].starts_with("  next        `stockade allow ses_"), "{out:?}");
    assert!(lines[2].contains("`stockade undo ses_"), "{out:?}");
    for label in ["no undo", "refused", "new remote"] {
        assert!(lines.iter().any(|line| line.starts_with(&format!("  {label}"))), "{out:?}");
    }
    assert!(lines[9].contains("`stockade show` has more: "), "{out:?}");
    assert!(f.run(&["show"]).stdout.contains("leftover process"));

    let command: Vec<_> = lines[1].split('`').nth(1).unwrap().split(' ').skip(1).collect();
    f.run(&command).ok();
    f.run(&["resume", "--", "-c", "touch .mcp.json ../outside/a"]).ok();
}

#[test]
fn a_saved_rule_holds_in_later_sessions_of_that_workspace_only() {
    let (f, local) = (Fixture::new(), site());
    f.host("mkdir ../other");
    let get = format!("curl -fs {}", local.url);
    f.run(&["allow", "--local", &local.port.to_string()]).refuses("session_not_found", "");
    f.run(&["allow", "--local", &local.port.to_string(), "--save"]).ok();
    f.sh(&[], &get).ok().prints("site");

    // What this session has already is saved all the same.
    allow(&f, &["--write", ".mcp.json"]);
    f.run(&["resume"]).ok();
    allow(&f, &["--write", ".mcp.json", "--write", "../outside", "--host", "a.test", "--save"]);
    f.sh(&[], "touch .mcp.json ../outside/a").ok();
    assert_eq!(f.receipt()["network"]["mode"], "external");
    f.sh(&["-C", "../other"], &format!("{get} || touch ../outside/b")).exits(1);
    f.run(&["trust", "--revoke"]).ok();
    f.sh(&[], &format!("{get} || touch .mcp.json")).exits(1);
}

#[test]
fn a_rule_is_judged_by_the_next_run_too() {
    let f = Fixture::new();
    f.sh(&[], "true").ok();
    f.write("ws/.stockade.toml", "network = 'none'");
    assert_eq!(allow(&f, &["--host", "a.test", "--save"]), ["", "host a.test"]);
    assert_eq!(f.json(&["resume", "--dry-run"])["allow_hosts"][0], "a.test");
    f.sh(&[], "true").ok().says("adds hosts to the network `none`");

    let f = Fixture::new();
    f.sh(&["--enforcement", "landlock"], "true").ok();
    f.run(&["allow", "--write", "../outside/new", "--save"]).refuses("enforcement_unavailable", "");
    f.run(&["resume"]).ok();
    f.sh(&["--enforcement", "landlock"], "true").ok();
}

#[test]
fn a_linked_worktrees_git_directory_is_said_to_wait() {
    let f = Fixture::new();
    let commit = "git -c user.name=A -c user.email=a@a.test commit -q --allow-empty -m a";
    f.host(&format!("cd ../outside; git init -q; {commit}; git worktree add -q ../ws"));
    let shell = Shell::start(&f, &["--policy", "read-only"]);
    let [now, later] = allow(&f, &["--write", "."]);
    assert!(now == "write ws" && later.starts_with("write outside/.git"), "{now}; {later}");
    shell.end();
    f.run(&["resume", "--", "-c", commit]).ok();
}

#[test]
fn a_new_run_gets_another_cache_than_a_widened_one() {
    let f = Fixture::new();
    let cache = || f.sh(&["--policy", "read-only"], "echo $XDG_CACHE_HOME").ok().stdout;
    let shared = cache();
    let mut shell = Shell::start(&f, &["--policy", "read-only"]);
    assert!(shell.can(&format!("[ $XDG_CACHE_HOME = {} ]", shared.trim())));
    allow(&f, &["--write", "."]);
    assert_ne!(cache(), shared);
    shell.end();
    assert_eq!(cache(), shared);
}

#[test]
fn no_other_run_redirects_a_saved_or_a_trusted_path() {
    let f = Fixture::new();
    f.host("git init -q; mkdir sub lib data");
    f.write("outside/key", "dummy");
    f.write("ws/sub/.stockade.toml", "read = ['../lib']");
    f.run(&["trust", "-C", "sub", "--yes"]).ok();
    f.run(&["allow", "-C", "sub", "--write", "../data", "--save"]).ok();
    f.sh(&["-C", "sub"], "touch ../data/a && rm ../data/a").ok();
    f.sh(&[], "rmdir lib data; ln -s ../outside lib; ln -s ../outside data").ok();
    f.sh(&["-C", "sub"], "cat ../lib/key || touch ../data/a").exits(1).says("is left out");
}
