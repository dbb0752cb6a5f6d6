//! The real CLIs' interactive sessions, on a test terminal.

use std::time::Duration;

use serde_json::json;

use crate::support::model::{Model, script};
use crate::support::pty::Pty;
use crate::support::{Fixture, Who, eventually};

/// Types a line and submits it. An Enter that follows text at once is taken for part of a paste,
/// so it is repeated until it shows its effect.
#[track_caller]
pub fn submit(pty: &mut Pty, line: &str, effect: &str) {
    pty.send(line);
    let took_effect = (0..15).any(|_| {
        pty.shows(effect, Duration::from_millis(500)) || {
            pty.send("\r");
            pty.shows(effect, Duration::from_millis(1500))
        }
    });
    if !took_effect {
        pty.expect(effect);
    }
}

/// Gives the answer that a user has given both bare CLIs in a folder that they work in.
pub fn trust_folder(f: &Fixture) {
    let folder = f.path("ws").canonicalize().unwrap().display().to_string();
    let trusted = json!({"projects": {&folder: {"hasTrustDialogAccepted": true}}});
    f.write("home/.claude.json", trusted.to_string());
    let config = f.read("home/.codex/config.toml");
    f.write(
        "home/.codex/config.toml",
        format!("{config}\n[projects.'{folder}']\ntrust_level = 'trusted'\n"),
    );
}

/// The answer is spelt with an escape, so that the prompt's echo does not match it.
pub fn converse(f: &Fixture, pty: &mut Pty, file: &str) {
    let steps =
        script(json!([{"shell": format!("touch {file}")}, {"text": format!("made-{file}")}]));
    submit(pty, &steps.replace("made-", "made\\u002d"), &format!("made-{file}"));
    assert!(f.exists(&format!("ws/{file}")));
}

#[test]
fn claude_opens_at_its_prompt_and_clear_starts_a_second_native_session() {
    let (f, mut model) = Model::start(Who::Caller);
    trust_folder(&f);
    let mut pty = Pty::shell(&f);
    pty.send("$S --unattended claude\n");
    pty.expect("bypass permissions on");
    converse(&f, &mut pty, "one");
    pty.send("\x1a");
    pty.expect("Stopped");
    pty.send("fg\n");
    pty.expect("bypass permissions on");
    pty.send("/clear");
    pty.expect("Start a new session");
    pty.send("\r");
    eventually("a second transcript appears", || {
        f.host("ls ../state/sessions/*/home/.claude/projects/*/*.jsonl | wc -l") == "2\n"
    });
    converse(&f, &mut pty, "two");
    submit(&mut pty, "/exit", "stockade: completed");

    let receipt = f.receipt();
    model.agrees_with(&receipt);
    assert_eq!(receipt["native_session_ids"].as_array().unwrap().len(), 2);
    assert_eq!(receipt["last_native_session_id"], receipt["native_session_ids"][1]);
    assert_eq!(
        (&receipt["evidence"]["status"], &receipt["usage"]["accuracy"]),
        (&json!("complete"), &json!("exact"))
    );
    assert!(!pty.is_raw());

    let first = receipt["native_session_ids"][0].as_str().unwrap();
    f.run(&["claude", "-p", "--resume", first, "--fork-session", "RUN: true"]).ok();
    model.agrees_with(&f.receipt());
}

#[test]
fn codex_opens_at_its_prompt_and_new_starts_a_second_native_session() {
    let (f, mut model) = Model::start(Who::Caller);
    std::fs::remove_dir_all(f.path("ws/.git")).unwrap();
    trust_folder(&f);
    let mut pty = Pty::shell(&f);
    pty.send("$S codex\n");
    pty.expect("for shortcuts");
    converse(&f, &mut pty, "one");
    submit(&mut pty, "/new", "OpenAI Codex (v");
    converse(&f, &mut pty, "two");
    submit(&mut pty, "/quit", "stockade: completed");

    let receipt = f.receipt();
    assert_eq!(receipt["native_session_ids"].as_array().unwrap().len(), 2);
    // The calls for a title are in no transcript.
    assert_eq!(receipt["usage"]["side_calls"], "listed");
    let served = model.served();
    for count in ["responses", "input", "output"] {
        assert_eq!(receipt["usage"][count], served[count]);
    }
    assert_eq!(receipt["tool_calls"], 2);

    f.host("git init -q");
    pty.send("$S resume\n");
    pty.expect("made-two");
    converse(&f, &mut pty, "three");
    submit(&mut pty, "/quit", "stockade: completed");
    assert_eq!(f.receipt()["native_session_ids"], json!([receipt["native_session_ids"][1]]));
}

#[test]
fn codex_with_a_key_in_the_environment_skips_its_login_screen() {
    let (mut f, model) = Model::start(Who::Caller);
    f.write(
        "home/.codex/config.toml",
        format!("openai_base_url = '{}/v1'\nfeatures.plugins = false", model.url),
    );
    f.set("CODEX_API_KEY", "dummy-codex-key");
    trust_folder(&f);
    let mut pty = Pty::shell(&f);
    pty.send("$S codex\n");
    pty.expect("for shortcuts");
    converse(&f, &mut pty, "one");
    submit(&mut pty, "/quit", "stockade: completed");
}
