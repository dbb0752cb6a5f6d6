//! The private HOME, TMPDIR and environment, and what of the user's is carried in.

use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::support::records::{append, claude, codex};
use crate::support::{Fixture, OutputOf, Who, files_in, text};

#[test]
fn home_and_tmpdir_are_private_and_the_environment_is_an_allowlist() {
    let mut f = Fixture::of(Who::User);
    for name in [
        "AWS_SECRET_ACCESS_KEY",
        "ANTHROPIC_API_KEY",
        "XDG_DATA_HOME",
        "SSH_AUTH_SOCK",
        "LANG",
        "WANTED",
    ] {
        f.set(name, "C");
    }
    let out = f.run(&["run", "--env", "WANTED", "--env", "SET=a=b", "env"]).ok();
    let value =
        |name: &str| out.stdout.lines().find_map(|line| line.strip_prefix(&format!("{name}=")));
    assert_eq!(["LANG", "WANTED", "SET"].map(value), [Some("C"), Some("C"), Some("a=b")]);
    assert_eq!(
        [
            "AWS_SECRET_ACCESS_KEY",
            "ANTHROPIC_API_KEY",
            "XDG_DATA_HOME",
            "SSH_AUTH_SOCK",
            "STOCKADE_HOME"
        ]
        .map(value),
        [None; 5]
    );
    let receipt = f.receipt();
    assert_eq!(
        (value("HOME"), value("STOCKADE_SESSION")),
        (receipt["paths"]["home"].as_str(), receipt["session"].as_str())
    );
    let tmp = value("TMPDIR").unwrap();
    assert!(tmp.len() < 40 && !value("HOME").unwrap().starts_with(tmp));

    let script = "stat -c %a ~ $TMPDIR; echo $TMPDIR >tmp; cd $TMPDIR; mkdir -p $(printf 'd/%.0s' {1..300}); chmod 0 d/d d";
    f.sh(&[], script).ok().prints("700\n700");
    assert!(!std::path::Path::new(f.read("ws/tmp").trim()).exists());
}

#[test]
fn lock_files_and_saves_beside_the_config_work_and_stay_private() {
    let f = Fixture::new();
    f.write("home/.claude.json", r#"{"theme": "dark"}"#);
    claude::stand_in(
        &f,
        "set -e; cd; mkdir .claude.lock; rmdir .claude.lock; t=$(mktemp .claude.json.XXXX); echo {} >$t; mv $t .claude.json",
    );
    f.run(&["claude", "-p"]).ok();
    assert_eq!(files_in(f.path("home")), [".claude.json"]);
    assert_eq!(f.read("home/.claude.json"), r#"{"theme": "dark"}"#);
}

#[test]
fn thirty_two_runs_at_once_share_nothing() {
    let mut f = Fixture::new();
    f.write("shared-codex/config.toml", "model = 'mine'\n");
    f.set("CODEX_HOME", f.at("shared-codex"));
    f.set("XDG_DATA_HOME", f.at("shared-data"));
    let records =
        [codex::start(codex::ID, json!({})), vec![codex::usage("r", 7), codex::complete()]]
            .concat();
    let hold_lock = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1], timeout=0); \
                     db.execute('begin exclusive'); print('locked', flush=True); input()";
    let body = format!(
        "set -e; data=${{XDG_DATA_HOME:-~/.local/share}}; mkdir -p $data
         grep -q mine $CODEX_HOME/config.toml; echo $$ >$CODEX_HOME/config.toml
         python3 -c \"{hold_lock}\" $data/state.db; test $(cat $CODEX_HOME/config.toml) = $$\n{}",
        append("$T", &records)
    );
    codex::stand_in(&f, &body);
    let mut runs: Vec<_> = (0..32).map(|_| f.start(&["--strict", "codex"])).collect();
    assert!(runs.iter_mut().all(|run| run.line() == "locked"));
    runs.iter_mut().for_each(|run| run.send("\n"));
    runs.into_iter().for_each(|run| drop(run.finish().ok()));
    let list = f.json(&["list"]);
    assert_eq!(
        list.as_array().unwrap().iter().filter(|row| row["usage"]["input"] == 7).count(),
        32
    );
    assert_eq!(
        (files_in(f.path("shared-codex")).len(), f.read("shared-codex/config.toml").as_str()),
        (1, "model = 'mine'\n")
    );
    assert!(!f.exists("shared-data"));
}

#[test]
fn the_users_setup_is_carried_in_and_a_clean_policy_has_none_of_it() {
    let f = Fixture::new();
    let config = json!({"mcpServers": {"an-mcp-entry": {}}, "projects": {"/another/project": {"history": "private"}}});
    f.write("home/.claude.json", config.to_string());
    f.write("home/.claude/settings.json", r#"{"model": "a-setting"}"#);
    f.write("home/.claude/skills/mine/SKILL.md", "a-skill");
    f.write("home/.claude/.credentials.json", r#"{"x": "a-login"}"#);
    f.write("home/dotfiles/CLAUDE.md", "an-instruction");
    f.link("home/.claude/CLAUDE.md", "../dotfiles/CLAUDE.md");
    let look = "cd ~/.claude; echo x >>skills/mine/SKILL.md; echo x >>CLAUDE.md
        cat settings.json skills/mine/SKILL.md ../.claude.json CLAUDE.md .credentials.json |
        grep -oE 'an?-[a-z-]+[^x]|private' | tr -d '\"' | xargs";
    claude::stand_in(&f, &format!("{}{look}", append("$T", &[claude::answer("a", 1, 2)])));
    let before = f.host("cd; cat $(find . -type f | sort)");
    for args in [&["claude", "-p"][..], &["resume", "--", "-p"]] {
        let seen = f.run(args).ok().stdout;
        assert!(
            ["a-setting", "a-skill", "an-mcp-entry", "an-instruction", "a-login"]
                .iter()
                .all(|part| seen.contains(part)),
            "{seen}"
        );
        assert!(!seen.contains("private"));
    }
    let carried = [
        ".claude/.credentials.json",
        ".claude/CLAUDE.md",
        ".claude/settings.json",
        ".claude/skills/mine",
        ".claude.json",
    ];
    assert_eq!(f.receipt()["carried_in"], json!(carried));
    assert_eq!(f.host("cd; cat $(find . -type f | sort)"), before);

    f.run(&["--policy", "ci", "--network", "open", "claude", "-p"])
        .prints("")
        .says("settings.json: No such file");
    assert_eq!(f.receipt()["carried_in"], json!([]));
}

#[test]
fn the_callers_config_dir_says_where_the_settings_are() {
    let mut f = Fixture::new();
    f.write("moved/settings.json", "moved-settings ");
    f.write("moved/.claude.json", "moved-config");
    f.set("CLAUDE_CONFIG_DIR", f.at("moved"));
    f.set("CLAUDE_CODE_SKIP_PROMPT_HISTORY", "1");
    claude::stand_in(
        &f,
        "cat ~/.claude/settings.json ~/.claude.json; echo $CLAUDE_CONFIG_DIR$CLAUDE_CODE_SKIP_PROMPT_HISTORY",
    );
    f.run(&["claude", "-p"]).ok().prints("moved-settings moved-config");
}

#[test]
fn without_settings_only_the_identity_is_taken_from_the_git_config() {
    let f = Fixture::new();
    let config = format!(
        "[user]\n\tname = \"Test \\\"T\\\" User\" ; comment\n\temail = home@example.test\n[alias]\n\tst = status\n\
         [includeIf \"gitdir:{}/\"]\n\tpath = work.inc\n[includeIf \"gitdir:/elsewhere/\"]\n\tpath = ~/other.inc\n",
        f.at("ws")
    );
    f.write("home/.gitconfig", config);
    f.write("home/work.inc", "[user]\r\nemail = work@example.test\r\n");
    f.write("home/other.inc", "[user]\nemail = other@example.test\n");
    f.write("outside/clean.toml", "version = 1\ncarry_settings = false\n");
    f.sh(&["--policy", &f.at("outside/clean.toml")], "git config --global -l")
        .prints("user.email=work@example.test\nuser.name=Test \"T\" User");
}

#[test]
fn links_that_an_agent_planted_are_not_followed_when_filling_the_home() {
    let f = Fixture::new();
    f.write("home/.claude/settings.json", "{}");
    f.write("home/.claude/.credentials.json", "{}");
    f.write("outside/secret", "secret");
    f.write("ws/CLAUDE.md", "instructions");
    f.link("home/.claude/CLAUDE.md", &f.at("ws/CLAUDE.md"));
    let outside = f.at("outside");
    let plant = format!(
        "cd && rm .claude.json .claude/.credentials.json && ln -s {outside}/a .claude.json && ln -s {outside}/b .claude/.credentials.json"
    );
    claude::stand_in(
        &f,
        &format!(
            "{}cat ~/.claude/CLAUDE.md; ln -sf {outside}/secret CLAUDE.md && {plant}",
            append("$T", &[claude::answer("a", 1, 2)])
        ),
    );
    f.run(&["claude", "-p"]).ok().prints("instructions");
    f.run(&["resume", "--", "-p"]).ok();
    f.run(&["claude", "-p"]).prints("").says("is not carried in").says("CLAUDE.md: No such file");
    assert_eq!(files_in(f.path("outside")), ["secret"]);
}

#[test]
fn paths_and_arguments_need_not_be_utf8() {
    let f = Fixture::new();
    let odd = std::ffi::OsStr::from_bytes(b"caf\xe9 \n");
    std::fs::create_dir(f.path("ws").join(odd)).unwrap();
    f.command(&["run", "-C"]).arg(odd).arg("touch").arg(odd).output_of().ok();
    let file = f.path("ws").join(odd).join(odd);
    std::fs::remove_file(&file).unwrap();
    f.run(&["resume", text(&f.json(&["list"])[0]["session"])]).ok();
    assert!(file.exists());
}
