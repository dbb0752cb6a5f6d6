//! What passes between a workspace's sessions, and what waits for `stockade trust`.
//! The CLI is a stand-in that runs its prompt as a script.

use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use serde_json::json;

use crate::cli_setup;
use crate::support::pty::Pty;
use crate::support::records::{append, claude, lines, with};
use crate::support::{Fixture, Out, Who, files_in, listed, text};

const SETTINGS: &str = "home/.claude/settings.json";
const SHOW_SETTINGS: &str = "jq -c . ~/.claude/settings.json";
/// As the CLI saves "don't ask again".
const ALLOW: &str = r#"allow() { mkdir -p .claude; echo "{\"permissions\":{\"allow\":[\"$1\"]}}" >.claude/new
    mv .claude/new .claude/settings.local.json 2>/dev/null || rm .claude/new; }"#;

/// Moves the workspace to where real ones lie, and returns its path.
pub fn move_project_under_home(f: &Fixture) -> String {
    f.host("cd ..; mkdir -p home/code; mv ws home/code/my_app; ln -s home/code/my_app ws");
    f.at("home/code/my_app")
}

/// Where the bare Claude Code has its notes on the project, relative to a HOME.
pub fn memory_dir(f: &Fixture) -> String {
    let name = f.at("home/code/my_app").replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    format!(".claude/projects/{name}/memory")
}

fn fixture(who: Who) -> Fixture {
    let f = Fixture::of(who);
    move_project_under_home(&f);
    let turn = append("$T", &[claude::answer("a", 1, 2)]);
    let start = format!("[ -z \"$id\" ] || {turn}M=~/{}\n{ALLOW}", memory_dir(&f));
    claude::stand_in(&f, &format!("{start}\neval \"${{ARGS[0]}}\""));
    f
}

fn ask(f: &Fixture, options: &[&str], script: &str) -> Out {
    f.run(&[&["run"], options, &["--", "claude", script]].concat())
}

fn go_on(f: &Fixture, options: &[&str], script: &str) -> Out {
    f.run(&[&["run"], options, &["--", "claude", script, "-c"]].concat())
}

fn trusted(f: &Fixture, options: &[&str], list: &str) -> Vec<String> {
    listed(&f.json(&[&["trust"], options].concat()), list, &["description"])
}

#[test]
fn memory_starts_from_the_users_and_follows_both_sides_without_reaching_the_real_home() {
    let f = fixture(Who::User);
    let own = |name: &str| format!("home/{}/{name}", memory_dir(&f));
    f.write(&own("MEMORY.md"), "bare\n");
    f.write(&own("old.md"), "old\n");
    f.write("home/.claude/projects/another/memory/MEMORY.md", "of another project\n");
    let edit =
        "cat $M/*; echo first >>$M/MEMORY.md; mkdir $M/d; echo new >$M/d/new.md; rm $M/old.md";
    ask(&f, &[], edit).ok().prints("bare\nold");
    assert_eq!([f.read(&own("MEMORY.md")), f.read(&own("old.md"))], ["bare\n", "old\n"]);

    f.write(&own("MEMORY.md"), "later\nbare\n");
    let show = "cd ~/.claude/projects; grep -r '' --include='*.md' -h | sort";
    ask(&f, &[], show).ok().prints("bare\nfirst\nlater\nnew");
    for off in [&["--remember", "off"][..], &["--policy", "ci"], &["-C", "../../../outside"]] {
        ask(&f, off, &format!("{show}; mkdir -p $M; echo unwanted >$M/x.md")).ok().prints("");
    }
    ask(&f, &["--hide", &f.at(&own("MEMORY.md"))], show).ok().prints("new");

    f.run(&["gc", "--older-than", "0"]).ok();
    f.host("rm -rf $STOCKADE_HOME/workspaces");
    ask(&f, &[], "cat $M/MEMORY.md; ls $M").ok().prints("later\nbare\nfirst\nMEMORY.md\nd");
}

#[test]
fn runs_at_the_same_time_and_one_that_is_killed_lose_no_note_or_prompt() {
    let f = fixture(Who::Caller);
    let note = |word: &str| {
        format!(r#"echo {word} >>$M/MEMORY.md; echo '{{"p":"{word}"}}' >>~/.claude/history.jsonl"#)
    };
    ask(&f, &[], &note("zero")).ok();
    let mut slow = f.start(&["claude", &format!("{}; echo $STOCKADE_SESSION; read", note("slow"))]);
    let session = slow.line();
    ask(&f, &[], &note("quick")).ok();
    slow.signal(Signal::SIGKILL);
    slow.finish();
    f.run(&["show", &session]).ok();
    ask(&f, &[], "cat $M/MEMORY.md; jq -r .p ~/.claude/history.jsonl")
        .ok()
        .prints("zero\nquick\nslow\nzero\nquick\nslow");
}

#[test]
fn only_plain_notes_and_one_word_choices_pass_and_none_from_a_narrower_run_to_a_wider() {
    let f = fixture(Who::Caller);
    f.write("outside/secret.md", "secret");
    let plant = format!(
        r#"echo kept >$M/a.md; ln -s {} $M/link.md; mkfifo $M/fifo.md; echo x >$M/run.sh
        truncate -s 1G $M/huge.md; echo 'not json' >~/.claude/history.jsonl
        echo '{{"model":"small","effortLevel":"a b","hooks":{{}},"env":{{"A":"b"}}}}' >~/.claude/settings.json"#,
        f.at("outside/secret.md")
    );
    ask(&f, &[], &plant).ok().says("is not remembered");
    let show = format!("ls $M; cat ~/.claude/history.jsonl; {SHOW_SETTINGS}");
    ask(&f, &[], &show).prints("a.md\n{\"model\":\"small\"}");

    let read_only = ["--policy", "read-only"];
    let steer = r#"echo x >$M/b.md; echo '{"model":"large"}' >~/.claude/settings.json"#;
    ask(&f, &read_only, steer).ok();
    ask(&f, &read_only, &show).prints("a.md\nb.md\n{\"model\":\"large\"}");
    ask(&f, &[], &show).prints("a.md\n{\"model\":\"small\"}");

    // The user's own later choice wins, and a wrecked HOME makes nothing forgotten.
    f.write(SETTINGS, r#"{"model":"mine"}"#);
    ask(&f, &[], "rm -r $M ~/.claude/settings.json").ok();
    ask(&f, &[], &show).prints("a.md\n{\"model\":\"mine\"}");

    f.host("for file in $STOCKADE_HOME/remembered/*/*.json; do echo >$file; done");
    ask(&f, &[], "true").refuses("store_failure", "--remember off");
    ask(&f, &["--remember", "off"], "true").ok();
}

#[test]
fn the_users_own_memory_directory_comes_in_and_none_that_the_workspace_names() {
    let f = fixture(Who::Caller);
    f.write("home/notes/MEMORY.md", "moved\n");
    let moved = r#"{"autoMemoryDirectory": "~/notes"}"#;
    let show = r#"cat "$(jq -r .autoMemoryDirectory <<<"${ARGS[-1]}")"/*; :"#;
    f.write("ws/.claude/settings.local.json", moved);
    ask(&f, &[], show).ok().prints("").says("the workspace cannot choose what comes in");
    f.write("ws/.claude/settings.local.json", "{}");
    f.write(SETTINGS, moved);
    ask(&f, &[], show).ok().prints("moved");
}

#[test]
fn an_answer_holds_for_its_session_and_for_others_only_while_the_user_accepts_it() {
    let f = fixture(Who::Caller);
    f.write(SETTINGS, r#"{"permissions": {"allow": ["Mine"]}}"#);
    let show = "jq -c .permissions.allow ~/.claude/settings.json";
    ask(&f, &[], "allow 'Bash(make *)'; allow 'Bash(rm \\u001b[8m*)'").ok().says("2 answers hold");
    assert!(!f.exists("ws/.claude/settings.local.json"));
    let first = f.receipt()["session"].take();
    go_on(&f, &[], show).prints(r#"["Mine","Bash(make *)","Bash(rm \u001b[8m*)"]"#);
    ask(&f, &[], show).prints(r#"["Mine"]"#);

    let inside = format!(
        "$STOCKADE_BIN trust --yes; STOCKADE_SESSION= STOCKADE_HOME={} $STOCKADE_BIN trust --yes",
        f.at("state")
    );
    ask(&f, &[], &inside).refuses("unauthorized", "inside a run").says("Permission denied");
    assert!(
        f.run(&["trust"])
            .ok()
            .stdout
            .contains(r"waiting   claude: do not ask about Bash(rm \u{1b}")
    );
    assert_eq!(trusted(&f, &[], "waiting").len(), 2);

    let mut pty = Pty::shell(&f);
    pty.send("$S trust\n");
    for (item, answer) in [("Bash(make *)", "y\n"), ("Bash(rm", "n\n")] {
        pty.expect(item);
        pty.expect("Accept?");
        pty.send(answer);
    }
    pty.expect("accepted");
    assert_eq!(trusted(&f, &[], "accepted"), ["claude: do not ask about Bash(make *)"]);
    assert_eq!(trusted(&f, &[], "waiting").len(), 0);
    ask(&f, &["-C", &f.at("outside")], show).prints(r#"["Mine"]"#);
    ask(&f, &[], show).prints(r#"["Mine","Bash(make *)"]"#);

    assert_eq!(trusted(&f, &["--revoke"], "revoked").len(), 1);
    go_on(&f, &[], show).prints(r#"["Mine"]"#);
    // A wider run of the first session does not get what that session's agent could have made up.
    f.run(&["resume", text(&first), "-w", &f.at("outside"), "--", show]).prints(r#"["Mine"]"#);
    assert_eq!(files_in(f.path("home/.claude")), ["settings.json"]);
}

#[test]
fn another_user_can_read_and_change_what_it_is_given() {
    let f = fixture(Who::Caller);
    f.write(SETTINGS, r#"{"model": "mine"}"#);
    f.host("chmod -R a+rwX . ; chmod 755 $HOME/..");
    let user: &[&str] = if geteuid().is_root() { &["--user", "65534"] } else { &[] };
    let add = "echo note >>$M/MEMORY.md; cat $M/MEMORY.md";
    ask(&f, user, &format!("allow One; {add}")).ok().prints("note");
    trusted(&f, &["--yes"], "accepted");
    ask(&f, user, add).ok().prints("note\nnote");
    trusted(&f, &["--revoke"], "revoked");
    go_on(&f, &[], &format!("{SHOW_SETTINGS}; id -u")).prints(&format!(
        "{{\"model\":\"mine\"}}\n{}",
        user.last().map_or(geteuid().to_string(), |it| it.to_string())
    ));
}

#[test]
fn the_clis_own_continue_keeps_each_narrowing_and_no_widening() {
    let f = fixture(Who::Caller);
    f.host("mkdir src; touch a b c .env");
    let probe = "for file in a b c src/d ../../../outside/e; do echo >>$file && echo $file; done
        cat .env && echo read; echo ${HTTPS_PROXY:+restricted}";
    let outside = f.at("outside");
    let narrowed = ["--protect", "a", "--hide", ".env", "--network", "none", "--timeout", "1h"];
    ask(&f, &[&narrowed[..], &["-w", &outside]].concat(), "true").ok();
    go_on(&f, &["--protect", "b"], probe)
        .prints("c\nsrc/d\nrestricted")
        .says("narrowing: --protect a, --hide .env, --network none, --timeout")
        .says("its own grants");
    go_on(&f, &["--network", "external"], probe).prints("c\nsrc/d");
    go_on(&f, &["--policy", "read-only", "-w", "src"], probe).prints("src/d\nrestricted");
    go_on(&f, &[], probe).prints("src/d\nrestricted");
    go_on(&f, &["--policy", "workspace"], probe).prints("c\nsrc/d\nrestricted");
    assert_eq!(f.sessions(), 1);

    // In another checkout, the same paths are meant.
    let id = f.receipt()["last_native_session_id"].take();
    f.host("cp -r . ../other");
    f.run(&["-C", "../other", "claude", probe, "--resume", text(&id)]).prints("src/d\nrestricted");
}

#[test]
fn the_picker_is_lent_only_sessions_that_this_run_may_see_and_continue() {
    let f = fixture(Who::Caller);
    f.host("touch a .env");
    for (name, options) in [
        ("plain", &[][..]),
        ("protected", &["--protect", "a"]),
        ("offline", &["--network", "none"]),
        ("reader", &["-r", &f.at("outside")]),
        ("elsewhere", &["-C", &f.at("outside")]),
    ] {
        ask(&f, options, &format!(r#"echo '{{"name":"{name}"}}' >>$T"#)).ok();
    }
    let bare = with(claude::prompt("x"), json!({"cwd": f.at("home/code/my_app"), "name": "bare"}));
    let other = with(claude::prompt("x"), json!({"cwd": "/another", "name": "other"}));
    f.write("home/.claude/projects/p/1234.jsonl", lines(&[bare]));
    f.write("home/.claude/projects/q/5678.jsonl", lines(&[other]));

    let show = "cat ~/.claude/projects/*/*.jsonl | jq -r '.name // empty' | sort";
    ask(&f, &[], show).prints("plain");
    assert_eq!(
        f.host(&format!("ls {}/.claude/projects/p | wc -l", text(&f.receipt()["paths"]["home"]))),
        "1\n"
    );
    ask(&f, &["--protect", "a"], show).prints("plain\nprotected");
    ask(&f, &["--hide", ".env"], show).prints("");
    ask(&f, &["--remember", "off"], show).prints("");
    f.run(&["claude", show, "-p"]).prints("");
    f.run(&["claude", show, "--resume"]).prints("bare\nplain").says("had other rules");
    f.run(&["--remember", "off", "claude", "--resume"]).refuses("invalid_arguments", "picker");
}

#[test]
fn doctor_says_what_of_the_set_up_would_not_work_from_any_directory() {
    let mut f = fixture(Who::Caller);
    f.set("MY_VARIABLE", "value");
    let rows = |f: &Fixture, dir: &str| {
        let mut doctor = f.command(&["doctor", "--json"]);
        let checks = doctor.current_dir(f.path(dir)).output().unwrap().stdout;
        let checks = json!({"all": serde_json::from_slice::<serde_json::Value>(&checks).unwrap()});
        listed(&checks, "all", &["name", "ok", "detail", "remedy"]).join("\n")
    };
    let found = rows(&f, "ws");
    assert!(found.contains("setup true") && found.contains("names them: MY_VARIABLE"), "{found}");

    f.write("home/.claude/CLAUDE.md", "@~/.aws/notes.md\n");
    f.write("home/.aws/notes.md", "text");
    for dir in ["ws", "home"] {
        let found = rows(&f, dir);
        let row = found.lines().find(|row| row.starts_with("setup false")).expect(&found);
        assert!(row.contains(".aws/notes.md") && row.contains("-r "), "{row}");
    }
    f.script("home/.ssh/guard.sh", "exit 2");
    f.write(SETTINGS, cli_setup::hooks("PreToolUse", "~/.ssh/guard.sh").to_string());
    assert!(rows(&f, "ws").contains("setup false claude would not start"));
    assert_eq!(f.sessions(), 0);
}

#[test]
fn a_script_in_an_earlier_workspace_brings_nothing_more_in() {
    let f = fixture(Who::Caller);
    f.write("home/private/lib.sh", "echo private");
    f.script("home/tools/status.sh", "source ~/private/lib.sh");
    f.write(SETTINGS, json!({"statusLine": {"command": "~/tools/status.sh"}}).to_string());
    ask(&f, &[], "~/tools/status.sh").ok().prints("private");
    f.sh(&["-C", &f.at("home/tools")], "true").ok();
    let direct = format!("cat {}", f.at("home/private/lib.sh"));
    ask(&f, &[], &direct).prints("").says("not carried in");
}
