//! What the real CLIs find of a workspace's earlier sessions, beside the bare ones.

use std::time::Duration;

use serde_json::json;

use crate::continuity::{memory_dir, move_project_under_home};
use crate::real_clis::{CLAUDE, CODEX, completed};
use crate::real_interactive::{converse, submit};
use crate::support::model::{Model, script};
use crate::support::peer::Peer;
use crate::support::pty::Pty;
use crate::support::{Fixture, Who, listed, text};

const UP: &str = "\x1b[A";
const DOWN: &str = "\x1b[B";

/// Puts a listener in front of the model, which sees what the CLIs send.
fn overhear(f: &mut Fixture, model: &Model) -> Peer {
    let url = model.url.clone();
    let peer = Peer::start(move |request, out| request.relay(&url, out));
    f.set("ANTHROPIC_BASE_URL", &peer.url);
    let config = f.read("home/.codex/config.toml").replace(&model.url, &peer.url);
    f.write("home/.codex/config.toml", config);
    peer
}

/// The requests that the model gets while `act` runs.
pub fn sent_during(peer: &Peer, act: impl FnOnce()) -> String {
    let before = peer.requests().len();
    act();
    let requests = peer.requests().into_iter().skip(before);
    requests.map(|request| String::from_utf8_lossy(&request.body).into_owned()).collect()
}

fn real_home(f: &Fixture) -> String {
    f.host("cd; find . -path ./code -prune -o -type f -exec sha256sum {} + | sort")
}

/// A dialog ignores keys for a moment after it opens.
#[track_caller]
fn press(pty: &mut Pty, keys: &str, effect: &str) {
    let took_effect = (0..20).any(|_| {
        pty.send(keys);
        pty.shows(effect, Duration::from_secs(2))
    });
    if !took_effect {
        pty.expect(effect);
    }
}

#[test]
fn claude_finds_the_bare_clis_memory_from_any_part_of_a_repository() {
    let (mut f, model) = Model::start(Who::User);
    move_project_under_home(&f);
    let peer = overhear(&mut f, &model);
    let long = format!("../{}é😀", "long/".repeat(45));
    f.host(&format!(
        "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m a
        git worktree add -q ../tree; mkdir -p sub {long}; cd -P {long}; claude -p hello
        echo long-note >$(echo ~/.claude/projects/*/memory)/MEMORY.md"
    ));
    f.write(&format!("home/{}/MEMORY.md", memory_dir(&f)), "bare-note\n");
    let bare = || sent_during(&peer, || drop(f.host("cd -P ../tree; claude -p hello")));
    assert!(bare().contains("bare-note"));

    let before = real_home(&f);
    let ask = |dir: &str, prompt: &str| {
        sent_during(&peer, || drop(CLAUDE.ask_with(&f, &["-C", dir], &[prompt]).ok()))
    };
    assert!(ask("sub", "hello").contains("bare-note"));
    assert!(ask(&long, "hello").contains("long-note"));
    let add = format!("RUN: printf 'run-%s\\n' note >>~/{}/MEMORY.md", memory_dir(&f));
    assert!(ask("../tree", &add).contains("bare-note"));
    let later = ask("../tree", "hello");
    assert!(later.contains("bare-note") && later.contains("run-note"));
    assert_eq!(real_home(&f), before);
    assert!(!bare().contains("run-note"));
}

#[test]
fn codex_has_its_memories_where_the_user_has_turned_them_on() {
    let (mut f, model) = Model::start(Who::Caller);
    move_project_under_home(&f);
    let peer = overhear(&mut f, &model);
    f.write("home/.codex/memories/memory_summary.md", "v1\nbare-note\n");
    f.write("home/.codex/memories/rollout_summaries/one.md", "of another project\n");
    CODEX.ask(&f, &["RUN: ls ~/.codex/memories >seen"]).ok();
    assert_eq!(f.read("ws/seen"), "");

    let config = f.read("home/.codex/config.toml");
    f.write("home/.codex/config.toml", format!("features.memories = true\n{config}"));
    let ask = |prompt| sent_during(&peer, || drop(CODEX.ask(&f, &[prompt]).ok()));
    let add = "RUN: printf 'run-%s\\n' note >>~/.codex/memories/memory_summary.md";
    assert!(ask(add).contains("bare-note"));
    assert!(ask("hello").contains(r"bare-note\nrun-note"));
    f.assert_no_file_holds("state", "of another project");
    let bare = sent_during(&peer, || drop(f.host("codex exec hello")));
    assert!(bare.contains("bare-note") && !bare.contains("run-note"));
}

#[test]
fn a_second_claude_session_has_the_firsts_prompts_model_answers_and_transcript() {
    let (f, mut model) = Model::start(Who::Caller);
    move_project_under_home(&f);
    f.write("home/.claude/settings.json", r#"{"theme": "dark"}"#);
    let before = real_home(&f);
    let python = |file: &str| {
        let command = format!("python3 -c \"open('{file}', 'w')\"");
        script(json!([{"shell": command}, {"text": format!("made-{file}")}]))
            .replace("made-", "made\\u002d")
    };
    let mut pty = Pty::shell(&f);
    pty.send("$S claude --permission-mode default\n");
    pty.expect("Yes, I trust this folder");
    // The dialog starts again if it gets a key too soon.
    assert!(!pty.shows("for shortcuts", Duration::from_secs(3)));
    press(&mut pty, DOWN, "Yes, I trust");
    press(&mut pty, "\r", "for shortcuts");
    submit(&mut pty, "/model haiku", "Set model to");
    submit(&mut pty, &python("one"), "ask again");
    press(&mut pty, "2", "made-one");
    submit(&mut pty, "/exit", "stockade: completed");
    let first = f.receipt();
    let id = text(&first["last_native_session_id"]);
    assert!(f.run(&["show"]).stdout.contains("settings.local.json"));
    pty.expect("next `stockade diff");
    pty.expect(&format!("stockade claude --resume {id}"));
    pty.expect("2 answers hold for this session only");

    // The session keeps its answers, and no other has them yet.
    pty.send(&format!("$S claude --permission-mode default --resume {id}\n"));
    pty.expect("for shortcuts");
    submit(&mut pty, &python("two"), "made-two");
    submit(&mut pty, "/exit", "stockade: completed");
    f.run(&["claude", "-p", "--permission-mode", "default", &python("three")]).ok();
    assert!(f.exists("ws/two") && !f.exists("ws/three"));
    assert_eq!(
        listed(&f.json(&["trust", "--yes"]), "accepted", &["description"]),
        ["claude: trust this folder", "claude: do not ask about Bash(python3 *)"]
    );

    model.served();
    pty.send("$S claude --permission-mode default\n");
    pty.expect("Haiku");
    pty.expect("for shortcuts");
    press(&mut pty, UP, "/exit");
    pty.send("\x15");
    submit(&mut pty, "/resume", "Resume session");
    press(&mut pty, "\r", "made-two");
    submit(&mut pty, &python("four"), "made-four");
    submit(&mut pty, "/exit", "stockade: completed");
    let second = completed(&f, &mut model);
    assert_ne!(second["session"], first["session"]);
    assert_eq!(second["last_native_session_id"], id);

    pty.send("$S claude --permission-mode default --resume\n");
    pty.expect("Resume session");
    press(&mut pty, "\r", "made-four");
    submit(&mut pty, &python("five"), "made-five");
    submit(&mut pty, "/exit", "stockade: completed");
    let third = completed(&f, &mut model);
    f.run(&["verify"]).ok();
    f.run(&["claude", "-p", "--resume", id, "hello"]).ok();
    assert_eq!(f.receipt()["session"], third["session"]);
    f.run(&["verify"]).ok();
    assert_eq!(real_home(&f), before);
    assert!(!f.exists("ws/.claude/settings.local.json"));
}

#[test]
fn a_second_codex_session_has_the_firsts_prompts_model_answers_and_transcript() {
    let (f, _model) = Model::start(Who::Caller);
    move_project_under_home(&f);
    let before = real_home(&f);
    let removal = script(json!([{"shell": "rm -f one"}, {"text": "removed-one"}]));
    let removal = removal.replace("removed-", "removed\\u002d");
    let mut pty = Pty::shell(&f);
    pty.send("$S codex\n");
    pty.expect("Trust this folder?");
    press(&mut pty, "\r", "for shortcuts");
    submit(&mut pty, "/model", "Select Model");
    press(&mut pty, "2", "Select Reasoning Level");
    press(&mut pty, "\r", "Model changed");
    converse(&f, &mut pty, "one");
    submit(&mut pty, &removal, "ask again");
    press(&mut pty, "p", "removed-one");
    submit(&mut pty, "/quit", "stockade: completed");
    let first = f.receipt();
    pty.expect(&format!("stockade codex resume {}", text(&first["last_native_session_id"])));
    assert_eq!(f.json(&["trust", "--yes"])["accepted"].as_array().unwrap().len(), 2);

    pty.send("$S codex\n");
    pty.expect("-Sol");
    pty.expect("low");
    press(&mut pty, UP, "rm -f one");
    pty.send("\x15");
    submit(&mut pty, "/resume", "touch one");
    press(&mut pty, "\r", "removed-one");
    converse(&f, &mut pty, "two");
    submit(&mut pty, "/quit", "stockade: completed");
    assert_eq!(f.receipt()["native_session_ids"], first["native_session_ids"]);

    pty.send("$S codex resume\n");
    pty.expect("touch one");
    press(&mut pty, "\r", "made-two");
    submit(&mut pty, &removal.replace("002done", "002dagain"), "removed-again");
    submit(&mut pty, "/quit", "stockade: completed");
    let third = f.receipt();
    assert_eq!(third["native_session_ids"], first["native_session_ids"]);
    assert_eq!(
        (&third["tool_calls"], &third["evidence"]["status"]),
        (&json!(1), &json!("complete"))
    );

    // A session that is resumed lists those that have begun since.
    pty.send("$S codex\n");
    pty.expect("for shortcuts");
    converse(&f, &mut pty, "latest");
    submit(&mut pty, "/quit", "stockade: completed");
    pty.send(&format!("$S resume {}\n", text(&first["session"])));
    pty.expect("removed-one");
    submit(&mut pty, "/resume", "touch latest");
    assert_eq!(real_home(&f), before);
}

#[test]
fn a_worktree_has_the_trust_that_the_user_gave_its_repository() {
    let (f, _model) = Model::start(Who::Caller);
    move_project_under_home(&f);
    crate::real_interactive::trust_folder(&f);
    f.host(
        "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m a; git worktree add -q ../tree",
    );
    let mut pty = Pty::shell(&f);
    for (cli, prompt, quit) in
        [("claude", "bypass permissions on", "/exit"), ("codex", "for shortcuts", "/quit")]
    {
        pty.send(&format!("$S -C ../tree --unattended {cli}\n"));
        pty.expect(prompt);
        submit(&mut pty, quit, "stockade: ");
        pty.expect("prompt>");
    }
    assert_eq!(f.json(&["trust", "-C", "../tree"])["waiting"], json!([]));
}
