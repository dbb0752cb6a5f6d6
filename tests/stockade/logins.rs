//! Subscription logins, against an issuer whose refresh tokens work once.

use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::peer::{Peer, reply};
use crate::support::records::{append, claude};
use crate::support::{Fixture, Running, eventually, files_in, text};

const REAL: &str = "home/.claude/.credentials.json";

fn login(n: u64) -> Value {
    json!({"claudeAiOauth": {"accessToken": format!("access-{n}"), "refreshToken": format!("refresh-{n}"), "expiresAt": n}})
}

fn number(f: &Fixture) -> Value {
    serde_json::from_str::<Value>(&f.read(REAL)).unwrap()["claudeAiOauth"]["expiresAt"].clone()
}

/// A CLI that obeys lines on its input. A refresh that is turned down leaves a logged-out stub.
fn fixture() -> (Fixture, Peer) {
    let current = Mutex::new(1);
    let issuer = Peer::start(move |request, out| {
        let mut current = current.lock().unwrap();
        if !String::from_utf8_lossy(&request.body).contains(&format!("\"refresh-{current}\"")) {
            return reply(out, "400 Spent", "");
        }
        *current += 1;
        reply(out, "200 OK", login(*current).to_string())
    });
    let mut f = Fixture::new();
    // The issuer is on this host, so it is in reach only if a setting names it.
    f.set("CLAUDE_CODE_ISSUER_URL", &issuer.url);
    f.write(REAL, login(1).to_string());
    let script = format!(
        r#"F=~/.claude/.credentials.json
        save() {{ echo "$1" >$F.$$; mv $F.$$ $F; }}
        refresh() {{ if new=$(curl -sf -d "${{old:-$(cat $F)}}" {}); then save "$new"; echo refreshed; else save '{{"claudeAiOauth":{{"accessToken":""}}}}'; echo lost; fi; }}
        holds() {{ until grep -qs "refresh-$1" $F; do sleep 0.01; done; echo holds; }}
        [ -z "$id" ] || {}
        old=; echo ready; while read -r line; do eval "$line"; done"#,
        issuer.url,
        append("$T", &[claude::answer("a", 1, 2)])
    );
    claude::stand_in(&f, &script);
    (f, issuer)
}

fn start(f: &Fixture, options: &[&str]) -> Running {
    let mut run = f.start(&[options, &["claude", "-p"]].concat());
    assert_eq!(run.line(), "ready");
    run
}

fn tell(run: &mut Running, line: &str) -> String {
    run.send(&format!("{line}\n"));
    run.line()
}

fn end(mut run: Running) -> crate::support::Out {
    run.close_stdin();
    run.finish().ok()
}

fn unwrapped(f: &Fixture) {
    assert_eq!(f.host("echo refresh | claude"), "ready\nrefreshed\n");
}

#[test]
fn four_runs_cross_an_expiry_and_a_fifth_is_logged_in() {
    let (f, issuer) = fixture();
    std::fs::rename(f.path(REAL), f.path("home/kept-elsewhere")).unwrap();
    f.link(REAL, "../kept-elsewhere");
    let mut runs: Vec<_> = (0..4).map(|_| start(&f, &[])).collect();
    runs.iter_mut().for_each(|run| drop(tell(run, "old=$(cat $F); echo")));
    runs.iter_mut().for_each(|run| run.send("refresh\n"));
    assert_eq!(runs.iter_mut().map(Running::line).filter(|it| it == "refreshed").count(), 1);
    assert_eq!(issuer.requests().len(), 4);
    assert!(runs.iter_mut().all(|run| tell(run, "holds 2") == "holds"));
    runs.into_iter().for_each(|run| drop(end(run)));
    assert!(f.path(REAL).is_symlink() && number(&f) == 2);
    assert_eq!(f.path(REAL).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(f.read("home/kept-elsewhere.stockade-previous"), login(1).to_string());
    assert_eq!(tell(&mut start(&f, &[]), "refresh"), "refreshed");
}

#[test]
fn a_run_and_the_bare_cli_take_turns_and_no_copy_remains() {
    let (f, _issuer) = fixture();
    let mut run = start(&f, &[]);
    assert_eq!(tell(&mut run, "refresh"), "refreshed");
    eventually("the login goes back", || number(&f) == 2);
    unwrapped(&f);
    assert_eq!([tell(&mut run, "holds 3"), tell(&mut run, "refresh")], ["holds", "refreshed"]);
    end(run).says("the login in ~/.claude/.credentials.json");
    unwrapped(&f);
    let home = f.receipt()["paths"]["home"].clone();
    assert!(!files_in(text(&home)).iter().any(|file| file.contains("credentials")));
    f.assert_no_file_holds("state", "refresh-");
    assert_eq!(f.host("ls ../state/logins"), "");

    let fork = f.json(&["fork"])["session"].clone();
    for session in [f.receipt()["session"].clone(), fork] {
        let mut resumed = f.start(&["resume", text(&session), "--", "-p"]);
        assert_eq!([resumed.line(), tell(&mut resumed, "refresh")], ["ready", "refreshed"]);
        end(resumed);
    }
}

#[test]
fn a_token_survives_a_supervisor_that_is_killed_before_it_sees_it() {
    for next in [&["show"][..], &["claude", "-p"]] {
        let (f, _issuer) = fixture();
        let mut run = start(&f, &[]);
        run.signal(Signal::SIGSTOP);
        assert_eq!(tell(&mut run, "refresh"), "refreshed");
        run.signal(Signal::SIGKILL);
        run.finish();
        assert_eq!(number(&f), 1);
        f.run(next).ok();
        unwrapped(&f);
        f.assert_no_file_holds("state", "refresh-");
    }
}

#[test]
fn only_newer_tokens_of_the_same_account_go_back() {
    let (f, _issuer) = fixture();
    let mut real = login(5);
    real["mine"] = json!("kept");
    f.write(REAL, real.to_string());
    f.write("home/.claude.json", r#"{"oauthAccount": {"accountUuid": "mine"}}"#);
    let other_account = r#"echo '{"oauthAccount": {"accountUuid": "other"}}' >~/.claude.json"#;
    for act in [
        format!("save '{}'", login(4)),
        "save {}".into(),
        "save '{\"claudeAiOauth\": {\"accessTo'".into(),
        "rm $F".into(),
        format!("echo '{}' >elsewhere && ln -sf $PWD/elsewhere $F", login(9)),
        format!("{other_account} && save '{}'", login(9)),
    ] {
        let mut run = start(&f, &[]);
        assert_eq!(tell(&mut run, &format!("{act}; echo $?")), "0", "{act}");
        end(run);
        assert_eq!(f.read(REAL), real.to_string(), "{act}");
    }
    let mut newer = login(6);
    (newer["mine"], newer["claudeAiOauth"]["planted"]) = (json!("changed"), json!(1));
    let mut run = start(&f, &[]);
    tell(&mut run, &format!("save '{newer}'; echo"));
    end(run);
    real["claudeAiOauth"] = login(6)["claudeAiOauth"].take();
    assert_eq!(serde_json::from_str::<Value>(&f.read(REAL)).unwrap(), real);
}

#[test]
fn a_log_out_in_the_real_home_is_not_undone() {
    let (f, _issuer) = fixture();
    let run = start(&f, &[]);
    f.write(REAL, "{}");
    end(run);
    assert_eq!(f.read(REAL), "{}");
}

#[test]
fn with_write_back_off_the_launch_says_what_is_at_stake() {
    let (f, _issuer) = fixture();
    let mut run = start(&f, &["--login-writeback", "off"]);
    assert_eq!(tell(&mut run, "refresh"), "refreshed");
    end(run).says("claude setup-token");
    assert_eq!(number(&f), 1);
}

#[test]
fn the_refresh_host_is_reachable_with_no_network() {
    let (f, issuer) = fixture();
    end(start(&f, &["--network", "none"]));
    assert_eq!(f.receipt()["network"]["allowed_hosts"], json!(["platform.claude.com:443"]));
    let contract = include_str!("../../harnesses/claude.toml")
        .replace("platform.claude.com:443", &issuer.address);
    f.write("mine.toml", contract);
    let mut run = start(&f, &["--network", "none", "--harness", &f.at("mine.toml")]);
    assert_eq!(tell(&mut run, "refresh"), "refreshed");
}

#[test]
fn a_killed_runs_token_replaces_the_stub_that_the_bare_cli_left() {
    let (f, issuer) = fixture();
    let mut run = start(&f, &[]);
    run.signal(Signal::SIGSTOP);
    tell(&mut run, "refresh");
    run.signal(Signal::SIGKILL);
    run.finish();
    assert_eq!(f.host("echo refresh | claude"), "ready\nlost\n");
    assert_eq!(issuer.requests().len(), 2);
    assert_eq!(tell(&mut start(&f, &[]), "refresh"), "refreshed");
}

#[test]
fn a_session_is_resumed_under_another_account() {
    let (f, _issuer) = fixture();
    let account = |name| {
        f.write("home/.claude.json", json!({"oauthAccount": {"accountUuid": name}}).to_string())
    };
    account("first");
    end(start(&f, &[]));
    account("second");
    let mut resumed = f.start(&["resume", "--", "-p"]);
    assert_eq!([resumed.line(), tell(&mut resumed, "refresh")], ["ready", "refreshed"]);
    end(resumed);
    assert_eq!(number(&f), 2);
}

#[test]
fn a_token_that_cannot_go_back_is_set_aside() {
    let (f, _issuer) = fixture();
    let mut run = start(&f, &[]);
    f.write(REAL, "");
    tell(&mut run, "refresh");
    end(run).says("unreturned-login.json over it");
    f.host("cp ../state/sessions/*/runs/1/unreturned-login.json ~/.claude/.credentials.json");
    unwrapped(&f);
}
