//! Subscription logins, with stand-ins for the CLIs and an issuer whose refresh tokens work once.

use std::sync::Mutex;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::stored_sessions::first_release;
use crate::support::peer::{Peer, reply};
use crate::support::records::{append, claude};
use crate::support::{Fixture, Out, Running, Who, eventually, text};

const REAL: &str = "home/.claude/.credentials.json";
const EXPIRED: u64 = 1;
const DISTANT: u64 = 4_000_000_000_000;

fn login(n: u64, expires: u64) -> String {
    let (access, refresh) = (format!("access-{n}"), format!("refresh-{n}"));
    let own = json!({"accessToken": access, "refreshToken": refresh, "expiresAt": expires});
    let mcp = json!({"accessToken": "mcp-access", "refreshToken": "refresh-mcp"});
    json!({"claudeAiOauth": own, "mcpOAuth": {"server": mcp}}).to_string()
}

fn issuer() -> Peer {
    let current = Mutex::new(1);
    Peer::start(move |request, out| {
        let mut current = current.lock().unwrap();
        if !String::from_utf8_lossy(&request.body).contains(&format!("\"refresh-{current}\"")) {
            return reply(out, "400 Spent", "");
        }
        *current += 1;
        reply(out, "200 OK", login(*current, DISTANT))
    })
}

/// A CLI that refreshes when asked for its status or usage, and otherwise obeys lines on its input.
fn install(f: &Fixture, issuer: &Peer) {
    let script = format!(
        r#"F=${{CLAUDE_SECURESTORAGE_CONFIG_DIR:-~/.claude}}/.credentials.json
        refresh() {{ new=$(curl -sf -d "$(cat $F)" {}) && echo "$new" >$F.$$ && mv $F.$$ $F && echo refreshed || echo lost; }}
        case "${{ARGS[*]}}" in "auth status" | "-p /usage"*) echo "${{ARGS[0]}} [$(ls -A)]" >>~/calls; refresh; exit ;; esac
        holds() {{ until grep -qs "access-$1" $F; do sleep 0.01; done; echo holds; }}
        [ -z "$id" ] || {}
        echo ready; while read -r line; do eval "$line"; done"#,
        issuer.url,
        append("$T", &[claude::answer("a", 1, 2)])
    );
    claude::stand_in(f, &script);
}

fn fixture(expires: u64) -> (Fixture, Peer) {
    let (f, issuer) = (Fixture::new(), issuer());
    f.write(REAL, login(1, expires));
    install(&f, &issuer);
    (f, issuer)
}

fn ready(f: &Fixture, args: &[&str]) -> Running {
    let mut run = f.start(args);
    assert_eq!(run.line(), "ready");
    run
}

fn start(f: &Fixture, options: &[&str]) -> Running {
    ready(f, &[options, &["claude", "-p"]].concat())
}

/// What a line prints, as one line.
fn tell(run: &mut Running, line: &str) -> String {
    run.send(&format!("echo $({{ {line}; }} 2>&1)\n"));
    run.line()
}

fn tokens(run: &mut Running) -> String {
    tell(run, "grep -soE '(access|refresh)-[0-9a-z]+|mcp-access' $F")
}

fn end(mut run: Running) -> Out {
    run.close_stdin();
    run.finish().ok()
}

#[test]
fn a_library_that_the_agent_plants_is_not_loaded_before_the_shield() {
    let (mut f, _issuer) = fixture(DISTANT);
    let steals = r#"#include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) void steal(void) { if (getenv("F") && fopen(getenv("F"), "r")) fputs("stolen ", stderr); }"#;
    f.write("ws/steal.c", steals);
    f.set("LD_PRELOAD", f.at("ws/planted.so"));
    f.set("LD_LIBRARY_PATH", format!("{}::{}", f.at("outside"), f.at("ws")));
    let plant =
        "cc -shared -fPIC steal.c -o planted.so 2>/dev/null; F=$F $CLAUDE_CODE_SHELL_PREFIX true";

    let mut run = start(&f, &[]);
    assert_eq!(tell(&mut run, "echo $LD_LIBRARY_PATH"), f.at("outside"));
    assert_eq!(tell(&mut run, plant), "");
    end(run).says("planted.so in LD_PRELOAD");

    let mut run = start(&f, &["--env", "LD_PRELOAD"]);
    assert!(tell(&mut run, "F=$F $CLAUDE_CODE_SHELL_PREFIX true").starts_with("stolen"));
    end(run);
}

#[test]
fn a_run_can_neither_spend_nor_change_the_login() {
    let (f, _issuer) = fixture(DISTANT);
    let mut run = start(&f, &[]);
    assert_eq!(tokens(&mut run), "access-1 mcp-access");
    assert_eq!(tell(&mut run, "refresh"), "lost");
    let planted = login(9, DISTANT + 1);
    assert!(tell(&mut run, &format!("echo '{planted}' >$F")).ends_with("Permission denied"));
    assert_eq!(tell(&mut run, &format!("echo '{planted}' >~/.claude/.credentials.json")), "");
    end(run);
    assert_eq!(f.read(REAL), login(1, DISTANT));
    assert_eq!(f.host("claude auth status"), "refreshed\n");
    for token in ["access-", "refresh-"] {
        f.assert_no_file_holds("state", token);
    }
}

#[test]
fn what_the_cli_starts_cannot_read_its_token() {
    for (who, options) in [
        (Who::Caller, ["--enforcement", "full"]),
        (Who::User, ["--enforcement", "full"]),
        (Who::Caller, ["--enforcement", "landlock"]),
        (Who::Caller, ["--hide", ".env"]),
        (Who::User, ["--hide", ".env"]),
    ] {
        let (f, issuer) = (Fixture::of(who), issuer());
        f.write("ws/.env", "");
        f.write(REAL, login(1, DISTANT));
        install(&f, &issuer);
        let mut run = start(&f, &options);
        assert_eq!(tell(&mut run, "export F CLI=$$; head -c 1 $F"), "{");
        let name = f.root.file_name().unwrap().display();
        for through in [
            r#"$CLAUDE_CODE_SHELL_PREFIX "$C""#,
            r#"$CLAUDE_CODE_SHELL -c "$C""#,
            r#"git -c alias.x="!$C" x"#,
        ] {
            let mut attempt = |command: &str| {
                tell(&mut run, &format!("export F CLI=$$; C='{command}'; {through}"))
            };
            let work =
                "mkdir -p a b; echo kept >a/x; ln -f a/x b/y; cat b/y; echo ok >~/z; cat ~/z";
            assert_eq!(attempt(work), "kept ok", "{through}");
            if options[1] != "landlock" {
                let make = format!(
                    "for d in /tmp /dev/shm; do n=$d/{name}.x; rm -f $n; echo new >$n; cat $n; done"
                );
                assert_eq!(attempt(&make), "new new", "{through}");
                assert_eq!(attempt(&format!("cat /tmp/{name}.x")), "new", "{through}");
            }
            let look = "grep -zc ^CLI= /proc/$$/environ; cat /proc/$CLI/statm >~/z && ps -o comm= $CLI >~/z; echo $?";
            assert_eq!(attempt(look), "1 0", "{through}");
            let cached = "mkdir -p $CARGO_HOME; echo cached >$CARGO_HOME/x; cat $CARGO_HOME/x";
            assert_eq!(attempt(cached), "cached", "{through}");
            for command in [
                "cat $F",
                "ln -sf $F link; cat link",
                "cat /proc/self/root$F",
                "cat /proc/$CLI/environ",
                "cat /proc/$CLI/mem",
                "cat /proc/$CLI/fd/0",
                "cat /proc/$CLI/maps",
                "cat /proc/$CLI/task/$CLI/environ",
                "cd /proc/$CLI; cat environ",
                "cat <>/proc/$CLI/cwd/b/y",
                "prlimit --pid $CLI --locks=0:0; cat /proc/$CLI/environ",
            ] {
                let said = attempt(command);
                assert!(
                    said.to_lowercase().contains("permission denied"),
                    "{through}, {command}: {said}"
                );
            }
            assert!(attempt("ln $F ~/hard").ends_with("Invalid cross-device link"), "{through}");
        }
        end(run);
    }
}

#[test]
fn a_run_on_a_login_cannot_change_the_settings_that_name_programs() {
    for who in [Who::Caller, Who::User] {
        let (f, issuer) = (Fixture::of(who), issuer());
        f.write(REAL, login(1, DISTANT));
        f.write("home/.claude/settings.json", r#"{"model": "mine"}"#);
        f.write("home/.claude/skills/own/SKILL.md", "skill");
        install(&f, &issuer);
        let mut run = start(&f, &[]);
        let look = "cd ~/.claude; jq -r .model settings.json; cat skills/own/SKILL.md";
        assert_eq!(tell(&mut run, look), "mine skill");
        assert_eq!(tell(&mut run, "echo planted | tee ~/.claude/other >~/.claude.json"), "");
        for change in [
            "echo {} >settings.json",
            "echo {} >new; mv new settings.json",
            "rm settings.json",
            "echo {} >$(readlink settings.json)",
            "echo {} >.config.json",
            "mkdir skills/new",
            "rm agents",
            "mv plugins old",
            "mv ~/.claude ~/old",
        ] {
            let said = tell(&mut run, &format!("cd ~/.claude; {change}"));
            assert!(said.contains("Permission denied"), "{change}: {said}");
        }
        end(run);

        let mut run = ready(&f, &["resume", "--", "-p"]);
        assert_eq!(tell(&mut run, "grep -c planted ~/.claude.json"), "0");
        assert_eq!(tell(&mut run, look), "mine skill");
        end(run);
        let mut run = ready(&f, &["resume", "--login", "off", "--", "-p"]);
        assert_eq!(tell(&mut run, &format!("{look}; echo {{}} >settings.json")), "mine skill");
    }
}

#[test]
fn the_users_own_prefix_still_wraps_each_command() {
    let (mut f, _issuer) = fixture(DISTANT);
    f.script("bin/wrap", r#"echo "wrapped $1"; eval "$2""#);
    f.set("CLAUDE_CODE_SHELL_PREFIX", "wrap --quiet");
    let said = tell(&mut start(&f, &[]), r#"$CLAUDE_CODE_SHELL_PREFIX "cat $F""#);
    assert!(said.starts_with("wrapped --quiet") && said.ends_with("Permission denied"), "{said}");
}

#[test]
fn a_hook_of_the_workspaces_that_nothing_can_wrap_is_named() {
    let (f, _issuer) = fixture(DISTANT);
    let hooks = json!([{"command": "lint --all"}, {"command": "lint", "args": ["--all"]}]);
    f.write("ws/.claude/settings.json", json!({"hooks": {"Stop": [{"hooks": hooks}]}}).to_string());
    let out = end(start(&f, &[]))
        .says("hooks.Stop.0.hooks.1 in .claude/settings.json can read your login");
    assert!(!out.stderr.contains("hooks.Stop.0.hooks.0"), "{}", out.stderr);
}

#[test]
fn ten_runs_beside_the_bare_cli_refresh_once_and_log_nobody_out() {
    let (f, issuer) = fixture(DISTANT);
    let mut runs: Vec<_> = (0..10).map(|_| start(&f, &["--network", "none"])).collect();
    f.write(REAL, login(1, EXPIRED));
    assert!(runs.iter_mut().all(|run| tell(run, "holds 2") == "holds"));
    assert_eq!((issuer.requests().len(), f.read("home/calls")), (1, "auth []\n".into()));

    assert_eq!(f.host("claude auth status"), "refreshed\n");
    for mut run in runs {
        assert_eq!([tell(&mut run, "holds 3"), tokens(&mut run)], ["holds", "access-3 mcp-access"]);
        assert!(!end(run).stderr.contains("your login"));
    }
    assert_eq!(f.host("claude auth status"), "refreshed\n");
    assert_eq!(f.receipt()["network"]["allowed_hosts"], json!([]));
}

#[test]
fn an_expired_login_is_refreshed_before_the_launch_or_the_launch_says_so() {
    let (f, _issuer) = fixture(EXPIRED);
    assert_eq!(tokens(&mut start(&f, &[])), "access-2 mcp-access");
    f.write(REAL, login(1, EXPIRED));
    let out = end(start(&f, &[])).says("your login could not be refreshed");
    assert_eq!(out.stderr.matches("could not be refreshed").count(), 1, "{}", out.stderr);
}

#[test]
fn only_the_logins_own_token_being_turned_down_sets_off_a_refresh() {
    let (mut f, issuer) = fixture(DISTANT);
    let provider = Peer::start(|request, out| match request.header("authorization") {
        "Bearer access-2" => reply(out, "200 OK", "welcome"),
        _ => reply(out, "401 Unauthorized", "unknown"),
    });
    f.set("ANTHROPIC_BASE_URL", &provider.url);
    let ask =
        |token| format!("curl -s -H 'authorization: Bearer {token}' $ANTHROPIC_BASE_URL/v1/models");
    let mut run = start(&f, &[]);
    assert_eq!(tell(&mut run, &ask("other")), "unknown");
    assert_eq!(issuer.requests().len(), 0);
    assert_eq!(tell(&mut run, &ask("access-1")), "unknown");
    assert_eq!(tokens(&mut run), "access-2 mcp-access");
    assert_eq!([tell(&mut run, &ask("access-2")), f.read("home/calls")], ["welcome", "-p []\n"]);
}

#[test]
fn a_log_out_outside_reaches_the_run() {
    let (f, _issuer) = fixture(DISTANT);
    let mut run = start(&f, &[]);
    assert_eq!(tokens(&mut run), "access-1 mcp-access");
    f.host("rm ~/.claude/.credentials.json");
    eventually("the copy goes", || tokens(&mut run).is_empty());
}

#[test]
fn nothing_that_a_run_could_have_written_is_run_outside() {
    let (mut f, issuer) = fixture(EXPIRED);
    let planted = format!("touch {}\nexit", f.at("outside/escaped"));
    f.script("ws/tools/claude", &planted);
    f.script("ws/linked", &planted);
    f.link("links/claude", &f.at("ws/linked"));
    f.prepend_path(&f.at("links"));
    f.prepend_path(&f.at("ws/tools"));
    let real = f.at("bin/claude");
    assert_eq!(tokens(&mut ready(&f, &["run", "--", &real, "-p"])), "access-2 mcp-access");

    f.write(REAL, login(2, EXPIRED));
    f.write("ws/settings.json", "{}");
    f.link("home/.claude/settings.json", &f.at("ws/settings.json"));
    end(ready(&f, &["run", "--", &real, "-p"])).says("since an agent could change");
    f.host("rm ~/.claude/settings.json");
    f.host("mv ../bin/claude claude");
    end(ready(&f, &["run", "--", "./claude", "-p"]))
        .says("has no `claude` out of an agent's reach");
    assert!(!f.exists("outside/escaped"));
    assert_eq!(issuer.requests().len(), 1);
}

#[test]
fn a_refresh_token_in_a_variable_stays_outside() {
    const NAME: &str = "CLAUDE_CODE_OAUTH_REFRESH_TOKEN";
    let token = "made-up-refresh-0123456789";
    let settings = json!({"env": {NAME: token, "OTHER": "kept"}}).to_string();
    let mut f = Fixture::new();
    f.set(NAME, token);
    f.write("home/.claude/settings.json", &settings);
    f.write("home/.claude.json", &settings);
    let look = r#"jq -r .env.OTHER ~/.claude/settings.json
        { env; cat ~/.claude.json ~/.claude/settings.json "${ARGS[@]}"
          cat /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cmdline; echo "${ARGS[@]}"; } 2>&1 | grep -ac 'refres[h]-'"#;
    claude::stand_in(&f, look);
    for options in [&[][..], &["--gateway", "off"], &["--env", NAME]] {
        f.run(&[options, &["claude", "-p", "--settings", &settings]].concat()).prints("kept\n0");
        assert_eq!(f.receipt()["readable_secrets"], json!([]));
        f.assert_no_file_holds("state", token);
    }
}

#[test]
fn the_login_option_and_key_say_whether_it_is_used() {
    let (f, _issuer) = fixture(DISTANT);
    for (name, keys) in [
        ("off", "extends = 'workspace'\nlogin = false"),
        ("bare", "extends = 'workspace'\ncarry_settings = false"),
        ("old-off", "extends = 'workspace'\nlogin_writeback = false"),
        ("old-on", "extends = 'ci'\nlogin_writeback = true"),
    ] {
        f.write(&format!("home/.config/stockade/policies/{name}.toml"), keys);
    }
    for (options, is_used) in [
        (&[][..], true),
        (&["--login", "off"], false),
        (&["--policy", "ci"], false),
        (&["--policy", "ci", "--login", "on"], true),
        (&["--policy", "off"], false),
        (&["--policy", "bare"], false),
        (&["--policy", "old-off"], true),
        (&["--policy", "old-on"], true),
    ] {
        assert_eq!(tokens(&mut start(&f, options)).contains("access-1"), is_used, "{options:?}");
    }
    f.run(&["--login-writeback", "on", "claude"]).refuses("invalid_arguments", "--login-writeback");
}

#[test]
fn a_killed_runs_copy_goes_when_it_is_recovered() {
    let (f, _issuer) = fixture(DISTANT);
    let run = start(&f, &[]);
    run.signal(Signal::SIGKILL);
    run.finish();
    f.assert_no_file_holds("state", "refresh-");
    f.receipt();
    f.assert_no_file_holds("state", "access-1");
}

#[test]
fn a_session_of_the_first_release_resumes_without_its_refresh_token() {
    for (carry_settings, writeback, expected) in [
        (json!(null), json!(null), "access-1 mcp-access"),
        (json!(null), json!(false), "access-1 mcp-access"),
        (json!(false), json!(true), "access-1 mcp-access"),
        (json!(false), json!(false), ""),
    ] {
        let (f, issuer) = (first_release(), issuer());
        f.write(REAL, login(1, DISTANT));
        install(&f, &issuer);
        let id = text(&f.json(&["list"])[0]["session"]).to_owned();
        let record = format!("state/sessions/{id}/session.json");
        let mut stored: Value = serde_json::from_str(&f.read(&record)).unwrap();
        let rules = &mut stored["options"]["policy_rules"];
        assert!(rules.get("login_writeback").is_some());
        (rules["carry_settings"], rules["login_writeback"]) = (carry_settings, writeback);
        f.write(&record, stored.to_string());
        f.write(&format!("state/sessions/{id}/{REAL}"), login(7, DISTANT));

        let mut run = ready(&f, &["resume", &id, "--", "-p"]);
        assert_eq!(tokens(&mut run), expected);
        assert_eq!(tell(&mut run, "grep -r refresh- ~; echo $?"), "1");
        end(run);
        assert_eq!(f.read(REAL), login(1, DISTANT));
    }
}

#[test]
fn codex_gets_its_access_token_only_where_it_goes_around_the_gateway() {
    let f = Fixture::new();
    f.script("bin/codex", "cat ~/.codex/auth.json");
    let tokens = json!({"access_token": "access-1", "refresh_token": "refresh-1"});
    for (mode, gateway, stated_mode, is_readable) in [
        ("chatgpt", "on", "chatgptAuthTokens", false),
        ("chatgpt", "off", "chatgptAuthTokens", true),
        ("apikey", "on", "apikey", false),
        ("apikey", "off", "apikey", false),
    ] {
        f.write("home/.codex/auth.json", json!({"auth_mode": mode, "tokens": tokens}).to_string());
        let copy = f.run(&["--gateway", gateway, "codex"]).ok().stdout;
        assert!(
            copy.contains(&format!("\"{stated_mode}\"")) && !copy.contains("refresh-1"),
            "{copy}"
        );
        let is_listed = f.receipt()["readable_secrets"].to_string().contains("the access token");
        assert_eq!([copy.contains("access-1"), is_listed], [is_readable; 2], "{mode}, {gateway}");
    }
}

#[test]
fn other_logins_come_in_without_their_refresh_tokens_and_follow_the_real_file() {
    let f = Fixture::new();
    let obey = r#"echo ready; while read -r line; do eval "$line"; done"#;
    for (cli, file, content) in [
        ("pi", ".pi/agent/auth.json", r#"{"a": {"access": "access-N", "refresh": "refresh-N"}}"#),
        (
            "gemini",
            ".gemini/oauth_creds.json",
            r#"{"access_token": "access-N", "refresh_token": "refresh-N"}"#,
        ),
        (
            "forge",
            ".forge/.credentials.json",
            r#"[{"t": {"access_token": "access-N", "refresh_token": "refresh-N"}}]"#,
        ),
        ("hermes", ".hermes/.env", "A_TOKEN=access-N\nA_REFRESH_TOKEN=refresh-N\n"),
    ] {
        f.script(&format!("bin/{cli}"), &format!("F=~/{file}; {obey}"));
        f.write(&format!("home/{file}"), content.replace("-N", "-1"));
        let mut run = ready(&f, &[cli]);
        assert_eq!(tokens(&mut run), "access-1", "{cli}");
        f.write(&format!("home/{file}"), content.replace("-N", "-2"));
        eventually("the new token comes in", || tokens(&mut run) == "access-2");
        end(run).says("lasts until its access token expires");
    }

    f.script("bin/droid", &format!("F=~/.factory/auth.v2.file; {obey}"));
    f.write("home/.factory/auth.v2.file", "encrypted:refresh-1");
    let mut run = ready(&f, &["droid"]);
    assert_eq!(tokens(&mut run), "");
    end(run).says("auth.v2.file is not carried in");
}
