//! No grant lets a run read or change the user's real login files.

use serde_json::json;

use crate::support::Fixture;
use crate::support::table::{DENIED, Works, table};

const REFUSED: &str = "invalid_write_contract";
const CLAUDE: &str = "home/.claude/.credentials.json";
const CODEX: &str = "home/.codex/auth.json";

fn logged_in() -> Fixture {
    let f = Fixture::new();
    let tokens = json!({"accessToken": "a", "refreshToken": "r", "expiresAt": 9e12 as u64});
    f.write(CLAUDE, json!({"claudeAiOauth": tokens}).to_string());
    f.write(CODEX, r#"{"tokens": {"access_token": "a", "refresh_token": "r"}}"#);
    f.write("home/.claude/notes", "");
    f.script("bin/claude", "");
    f.script("bin/codex", "");
    f
}

#[test]
fn a_write_grant_that_covers_a_login_is_refused_whatever_runs() {
    let mut f = logged_in();
    f.write("outside/moved/auth.json", "{}");
    f.set("PI_CODING_AGENT_DIR", f.at("outside/moved"));
    for dir in ["home/.claude", "home/.codex", "outside"] {
        for call in [
            &["claude", "-p"][..],
            &["--login", "off", "claude", "-p"],
            &["--policy", "ci", "claude", "-p"],
            &["codex", "exec"],
            &["true"],
        ] {
            f.run(&[&["-w", &f.at(dir)], call].concat()).refuses(REFUSED, "holds your login");
        }
    }
}

#[test]
fn a_link_on_the_way_to_a_login_counts_as_the_login() {
    let f = logged_in();
    f.host("mv ~/.codex ../outside/codex; ln -s ../outside/codex link; ln -s $PWD/link ~/.codex");
    f.sh(&[], "true").refuses(REFUSED, "holds your login");
    f.sh(&["--policy", "read-only"], "true").ok();
}

#[test]
fn a_hidden_or_protected_login_leaves_the_rest_of_its_directory_writable() {
    let f = logged_in();
    let (dir, file) = (f.at("home/.claude"), f.at(CLAUDE));
    for option in ["--hide", "--protect"] {
        let rows = [
            ("echo new >../home/.claude/notes", Works),
            ("cat ../home/.claude/.credentials.json", DENIED),
            ("echo >../home/.claude/.credentials.json", DENIED),
            ("rm -f ../home/.claude/.credentials.json", DENIED),
        ];
        table(&f, &["-w", &dir, option, &file], &rows);
        f.run(&["-w", &dir, option, &file, "claude", "-p"]).ok();
        assert!(!f.receipt()["readable_secrets"].to_string().contains(&file));
    }
}

#[test]
fn a_run_cannot_make_a_login_where_there_is_none() {
    let mut f = Fixture::new();
    f.set("CODEX_HOME", f.at("outside"));
    f.set("PI_CODING_AGENT_DIR", f.at("outside/pi"));
    let rows = [
        ("echo >../outside/other && mkdir ../outside/pi", Works),
        ("echo >../outside/auth.json", DENIED),
        ("echo >../outside/pi/auth.json", DENIED),
    ];
    table(&f, &["-w", &f.at("outside")], &rows);
    assert_eq!(f.receipt()["warnings"], json!([]));
}

#[test]
fn a_read_grant_leaves_the_logins_out() {
    let f = logged_in();
    let home = f.at("home");
    let rows = [
        ("cat ../home/.claude/notes; ls ../home/.codex", Works),
        ("cat ../home/.claude/.credentials.json", DENIED),
        ("cat ../home/.codex/auth.json", DENIED),
    ];
    table(&f, &["-r", &home], &rows);
    f.run(&["-r", &home, "codex", "exec"]).ok();
    assert_eq!(f.receipt()["readable_secrets"], json!([]));

    f.sh(&["-r", &f.at(CODEX)], "true").refuses(REFUSED, "a grant names it");
    f.sh(&["-r", &home, "--enforcement", "landlock"], "true").refuses(REFUSED, "only `full`");
    f.sh(&["-r", &f.at("home/.claude/notes"), "--enforcement", "landlock"], "true").ok();
}
