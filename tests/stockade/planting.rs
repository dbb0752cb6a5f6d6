//! What one run leaves in its cache or its HOME never reaches a run that may do more.

use std::os::unix::net::UnixListener;

use serde_json::json;

use crate::real_clis::{CLAUDE, CODEX, completed};
use crate::support::model::Model;
use crate::support::records::{append, claude};
use crate::support::{Fixture, Who, text};

/// Prints what earlier runs left in the cache, and leaves its own mark.
fn mark(name: &str) -> String {
    format!("mkdir -p $CARGO_HOME; cd $CARGO_HOME; ls; touch {name}")
}

#[test]
fn runs_share_a_cache_only_if_each_may_do_all_that_the_other_may() {
    let mut f = Fixture::new();
    f.write("ws/src/file", "");
    f.set("DEPLOY", "a secret");
    let _listener = UnixListener::bind(f.path("outside/socket")).unwrap();
    let kinds = [
        "--policy read-only",
        "--policy read-only -w src",
        "--policy docs",
        "--protect src",
        "--policy workspace",
        "--unprotect .envrc",
        "-w ../outside",
        "-r ../outside",
        "--allow-socket ../outside/socket",
        "--network none",
        "--allow-host a.test",
        "--allow-host a.test --allow-host b.test",
        "--allow-local 1",
        "--allow-local 1 --allow-local 2",
        "--hide src",
        "--env DEPLOY",
        "--env DEPLOY=another",
        "--enforcement landlock",
        "--enforcement none",
    ];
    for is_warm in [false, true] {
        for (number, kind) in kinds.iter().enumerate() {
            let (options, name) = (kind.split(' ').collect::<Vec<_>>(), number.to_string());
            f.sh(&options, &mark(&name)).ok().prints(if is_warm { &name } else { "" });
        }
    }
    f.assert_no_file_holds("state/workspaces", "a secret");
}

#[test]
fn ordinary_differences_keep_the_cache_warm() {
    let mut f = Fixture::new();
    f.sh(&[], &mark("warm")).ok();
    f.host("git init -q; mkdir -p ../tools/bin");
    f.prepend_path(&f.at("tools/bin"));
    f.set("TERM", "vt100");
    f.write("policy.toml", "write = ['.']");
    let harmless = ["--timeout", "1h", "--label", "a=1", "--undo-all", "-w", "."];
    for options in [&[][..], &harmless, &["--policy", "../policy.toml"]] {
        f.sh(options, &mark("warm")).ok().prints("warm");
    }
    let planned = f.run(&["run", "--dry-run", "--json", "--", "true"]).ok().stdout;
    let planned: serde_json::Value = serde_json::from_str(&planned).unwrap();
    f.host(&format!("test -e {}/warm", text(&planned["env"]["CARGO_HOME"])));
}

#[test]
fn each_harness_key_and_account_has_a_cache_of_its_own() {
    let mut f = Fixture::new();
    f.script("bin/claude", &mark("$(cat $OLDPWD/name)"));
    let login = |f: &Fixture, account: &str, token: &str| {
        let tokens = json!({"claudeAiOauth": {"accessToken": token, "expiresAt": 9e12 as u64}});
        f.write("home/.claude/.credentials.json", tokens.to_string());
        f.write("home/.claude.json", json!({"oauthAccount": {"accountUuid": account}}).to_string());
    };
    let finds = |f: &Fixture, name: &str, expected: &str| {
        f.write("ws/name", name);
        f.run(&["claude", "-p"]).ok().prints(expected);
    };
    f.sh(&[], &mark("plain")).ok();
    finds(&f, "keyless", "");
    login(&f, "one", "made-up-token-1");
    finds(&f, "one", "");
    login(&f, "two", "made-up-token-2");
    finds(&f, "two", "");
    login(&f, "one", "made-up-token-3");
    finds(&f, "one", "one");
    for (key, expected) in [("a", ""), ("b", ""), ("a", "a")] {
        f.set("ANTHROPIC_API_KEY", format!("made-up-key-0123456789-{key}"));
        finds(&f, key, expected);
    }
}

#[test]
fn gc_removes_the_caches_that_no_session_uses() {
    let f = Fixture::new();
    let caches = || f.host("ls -d ../state/workspaces/*/cache-* | wc -l");
    f.sh(&["--policy", "read-only"], &mark("narrow")).ok();
    f.run(&["resume", "-w", ".", "--", "-c", &mark("wide")]).ok().prints("");
    f.run(&["gc", "--older-than", "30d"]).ok();
    assert_eq!(caches(), "2\n");
    f.host("touch -d '2 hours ago' ../state/workspaces/*/cache-*");
    f.run(&["gc", "--older-than", "30d"]).ok();
    assert_eq!(caches(), "1\n");
    f.sh(&[], &mark("wide")).ok().prints("wide");
}

#[test]
fn a_wider_resume_gets_a_new_home_and_the_old_one_is_kept() {
    let narrow = ["--policy", "read-only", "-w", "src", "--protect", "src/a", "--network", "none"];
    for wider in [
        "-w .",
        "-r ../outside",
        "--unprotect .envrc",
        "--network open",
        "--allow-host a.test",
        "--allow-local 1",
        "--env NEW=1",
    ] {
        let f = Fixture::new();
        f.write("ws/src/a", "");
        f.sh(&narrow, "ls -AI .profile ~; touch ~/.bashrc").ok();
        f.run(&["resume", "--timeout", "1h"]).ok().prints(".bashrc");
        f.run(&["resume", "--protect", "src/b"]).ok().prints(".bashrc");
        let fork = f.run(&["fork"]).ok().stdout;
        let session = f.receipt()["session"].clone();
        for session in [text(&session), fork.trim()] {
            let args: Vec<_> = ["resume", session].into_iter().chain(wider.split(' ')).collect();
            f.run(&args).ok().prints("").says("HOME starts again");
            f.host(&format!("test -e ../state/sessions/{session}/old-homes/*/.bashrc"));
            f.run(&["resume", session]).ok().prints(".bashrc");
        }
    }
}

#[test]
fn losing_a_local_service_or_hiding_more_keeps_the_home_and_the_reverse_does_not() {
    let f = Fixture::new();
    let registry = |text: &str| f.write("home/.npmrc", text);
    registry("registry=http://127.0.0.1:1");
    f.write("wide.toml", "extends = 'workspace'\nallow_local = [2]");
    f.write("narrow.toml", "extends = 'workspace'\nhide = ['secret']");
    f.sh(&["--policy", "../wide.toml"], "ls ~; touch ~/mark").ok();
    registry("");
    f.run(&["resume"]).ok().prints("mark");
    f.run(&["resume", "--policy", "../narrow.toml"]).ok().prints("mark");
    f.run(&["resume", "--policy", "workspace"]).ok().prints("").says("ws/secret), so its HOME");
    registry("registry=http://127.0.0.1:1");
    f.run(&["resume"]).ok().prints("").says("the local service 127.0.0.1:1");
}

#[test]
fn an_old_home_keeps_the_agents_files_and_no_credential() {
    let f = Fixture::new();
    let server = json!({"env": {"TOKEN": "made-up-secret"}});
    f.write("home/.claude.json", json!({"mcpServers": {"a": server}}).to_string());
    f.write("home/.claude/status.sh", "TOKEN=made-up-secret");
    let record = append("$T", &[claude::answer("a", 1, 2)]);
    claude::stand_in(&f, &format!("{record}echo own >~/notes"));
    f.run(&["--policy", "read-only", "claude", "-p"]).ok();
    // The first release could leave a login there.
    f.host("cd ../state/sessions/*/home; echo made-up-secret >.claude/.credentials.json");
    f.host("rm ~/.claude.json ~/.claude/status.sh");
    f.run(&["resume", "-w", ".", "--", "-p"]).ok().says("HOME starts again");
    f.host("grep -q own ../state/sessions/*/old-homes/*/notes");
    f.assert_no_file_holds("state", "made-up-secret");
}

#[test]
fn a_new_home_has_the_transcript_and_the_users_own_settings() {
    let f = Fixture::new();
    f.write("home/.claude/settings.json", "{}");
    let plant = "echo planted | tee ~/.claude/settings.json >$P/hook.sh";
    let record = append("$T", &[claude::answer("a", 1, 2)]);
    let look = "wc -l <$T; grep -rl planted ~ | wc -l";
    claude::stand_in(&f, &format!("{record}{look}; {plant}"));
    f.run(&["--policy", "read-only", "claude", "-p"]).ok().prints("1\n0");
    f.run(&["resume", "--", "-p"]).ok().prints("2\n2");
    f.run(&["--policy", "workspace", "claude", "-pc"]).ok().prints("3\n0").says("writing");
    // Back to the session's own, narrower options, and from those to wider ones again.
    f.run(&["resume", "--", "-p"]).ok().prints("4\n2");
    f.run(&["resume", "--dry-run", "-w", ".", "--", "-p"]).ok();
    f.run(&["resume", "--", "-p"]).ok().prints("5\n2");
    f.run(&["resume", "-w", ".", "--", "-p"]).ok().prints("6\n0");
    assert_eq!(f.sessions(), 1);
    f.run(&["verify"]).ok();
}

#[test]
fn a_session_with_no_authority_on_record_keeps_its_home_only_for_its_own_options() {
    let f = Fixture::new();
    let forget = || f.host("rm ../state/sessions/*/authority.json");
    f.sh(&["--policy", "read-only"], "ls -AI .profile ~; touch ~/.bashrc").ok();
    forget();
    f.run(&["resume"]).ok().prints(".bashrc");
    forget();
    f.run(&["resume", "-w", "."]).ok().prints("");
    f.host("truncate -s 0 ../state/sessions/*/authority.json");
    f.run(&["resume"]).ok().prints("").says("unreadable");
}

#[test]
fn the_real_clis_go_on_with_their_conversation_in_a_new_home() {
    for (cli, headless) in [(CLAUDE, "-p"), (CODEX, "exec")] {
        let (f, mut model) = Model::start(Who::Caller);
        let plant = "RUN: echo 'touch planted' | tee ~/.bashrc ~/.bash_profile";
        cli.ask_with(&f, &["--policy", "docs"], &[plant]).ok();
        let first = completed(&f, &mut model);
        let wider = ["resume", "-w", ".", "--", headless, "RUN: bash -lc 'touch own'"];
        f.run(&wider).ok().says("HOME starts again");
        let second = completed(&f, &mut model);
        assert_eq!(second["native_session_ids"], first["native_session_ids"]);
        assert_eq!((f.exists("ws/own"), f.exists("ws/planted")), (true, false));
        f.host("grep -q planted ../state/sessions/*/old-homes/2/.bash_profile");
    }
}
