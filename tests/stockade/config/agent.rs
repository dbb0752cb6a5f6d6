//! Nothing that an agent does to the config files widens its run or the next.

use super::{PROJECT, USER, WAITS, can_write, fixture, trust};
use crate::support::Fixture;
use crate::support::table::{DENIED, Fails, Works, table};

const WIDE: &str = "write = ['../outside']\n";
const NARROW: &str = "hide = ['secret']\n";
const HOLDS: &str = "a run changed or removed";

fn can_read_secret(f: &Fixture, options: &[&str], path: &str) -> bool {
    f.sh(options, &format!("cat {path}; true")).ok().stdout == "hunter2\n"
}

/// `main` has the narrow file, `wide` another, and `bare` none.
fn with_branches() -> Fixture {
    let f = fixture();
    f.host("git init -qb bare; echo /secret >.gitignore; git add -A; git commit -qm bare");
    for (branch, content) in [("wide", WIDE), ("main", NARROW)] {
        f.write(PROJECT, content);
        f.host(&format!("git switch -qc {branch}; git add -A; git commit -qm {branch}"));
    }
    f
}

#[test]
fn an_agent_can_neither_trust_nor_edit_replace_or_plant_a_file() {
    for exists in [false, true] {
        let f = fixture();
        f.host("git init -q");
        f.write("ws/wide", WIDE);
        f.write("home/.config/other", "");
        if exists {
            f.write(PROJECT, WIDE);
            f.write(USER, "");
        }
        let config = f.at("home/.config");
        let mut commands = Vec::new();
        for file in [f.at(PROJECT), f.at(USER), "kept/.stockade.toml".into()] {
            let make = format!("mkdir -p $(dirname {file}) &&");
            commands.push(format!("{make} cat wide >>{file}"));
            commands.push(format!("{make} cp wide new && mv new {file}"));
            commands.push(format!("{make} ln -sf $PWD/wide {file}"));
        }
        commands.push("mkdir d && cp wide d/x && mv d/x d/.STOCKADE.toml".into());
        commands.push(format!("mv {config} {config}.old"));
        if exists {
            commands.push("rm .stockade.toml".into());
            commands.push(format!("rm {}", f.at(USER)));
        }
        let unmarked = format!(
            "env -u STOCKADE_SESSION STOCKADE_HOME={} $STOCKADE_BIN trust --yes",
            f.at("state")
        );
        let beside = format!("echo x >{config}/other");
        let mut rows =
            vec![(&*beside, Works), ("$STOCKADE_BIN trust --yes", Fails("unauthorized"))];
        rows.extend(commands.iter().map(|command| (&**command, DENIED)));
        rows.push(("touch ../outside/a", DENIED));
        if exists {
            rows.push((&unmarked, DENIED));
        }
        table(&f, &["-w", "~", "--unprotect", "~/.config/stockade"], &rows);
        assert!(!can_write(&f, &[], "../outside/a"));
    }
}

#[test]
fn the_users_files_stay_protected_in_their_dotfiles_repository() {
    let f = fixture();
    f.write("ws/dot/config.toml", "");
    f.write("ws/dot/mine.toml", "");
    f.link(USER, &f.at("ws/dot/config.toml"));
    f.link("home/.config/stockade/policies/mine.toml", &f.at("ws/dot/mine.toml"));
    f.host("git init -q; git add -A; git commit -qm one");
    let rows = [
        ("touch dot/other", Works),
        ("echo x >dot/config.toml", DENIED),
        ("echo x >dot/mine.toml", DENIED),
        ("mv dot gone", DENIED),
    ];
    table(&f, &["--unprotect", "dot/config.toml"], &rows);
    assert!(f.json(&["explain", "dot/config.toml"])[0]["write_flag"].is_null());
    f.sh(&["--enforcement", "landlock"], "true").refuses("enforcement_unavailable", "dot/");
}

#[test]
fn git_switches_the_file_and_back_with_no_trace() {
    let f = with_branches();
    f.write(PROJECT, format!("{NARROW}{WIDE}"));
    trust(&f);
    let script = "set -e; git stash -q; git switch -q wide; cat .stockade.toml; git switch -q bare
        test ! -e .stockade.toml; git switch -q main; git stash pop -q; git status --short";
    f.sh(&[], script).ok().prints(&format!("{WIDE} M .stockade.toml"));
    assert_eq!(f.sh(&[], "touch ../outside/a").ok().stderr, "");
    f.write(PROJECT, "");
    assert!(can_read_secret(&f, &[], "secret"));
}

#[test]
fn what_a_runs_git_takes_away_holds_until_the_user_lets_it_go() {
    for script in ["git switch -q wide", "git switch -q bare", "git rm -q .stockade.toml"] {
        let f = with_branches();
        f.sh(&[], &format!("{script} && git diff --quiet")).ok();
        f.sh(&[], "cat secret || touch ../outside/a").exits(1).says(HOLDS);
        f.run(&["trust", "--revoke"]).ok();
        assert!(!can_read_secret(&f, &[], "secret"));
        assert!(f.run(&["trust"]).ok().stdout.contains("hide = \"secret\""));
        trust(&f);
        assert_eq!(f.sh(&[], "cat secret").ok().stderr, "");
    }
}

#[test]
fn an_accepted_policy_and_allowlist_hold_after_a_run_takes_them_away() {
    let f = with_branches();
    f.write(PROJECT, "policy = 'docs'\nallow_hosts = ['example.test']\nwrite = ['.git', '.stockade.toml', '../outside']");
    trust(&f);
    f.sh(&[], "git checkout -q .stockade.toml").ok();
    assert_eq!(f.read(PROJECT), NARROW);
    table(&f, &[], &[("touch a.md", Works), ("touch kept/a ../outside/a", DENIED)]);
    assert_eq!(super::plan(&f, &[])["network"], "allowlist");
}

#[test]
fn a_run_cannot_bring_back_a_version_that_was_accepted() {
    for removal in ["rm .stockade.toml", ": >.stockade.toml"] {
        let f = with_branches();
        f.host("git switch -q wide");
        trust(&f);
        f.host(removal);
        f.sh(&[], "git checkout -q .stockade.toml").ok();
        f.sh(&[], "touch ../outside/a").exits(1).says(WAITS);
        trust(&f);
        assert!(can_write(&f, &[], "../outside/a"));
    }
}

#[test]
fn a_repository_or_a_link_that_a_run_makes_widens_nothing() {
    let f = with_branches();
    f.write(PROJECT, "hide = ['kept/secret']\nunprotect = ['later']");
    f.write("ws/kept/secret", "hunter2\n");
    trust(&f);
    f.sh(&[], "git init -q kept && git clone -qb wide . planted && ln -s .envrc later").ok();
    assert!(!can_read_secret(&f, &["-C", "kept"], "secret"));
    f.sh(&["-C", "planted"], "mkdir ../outside").exits(1).says(WAITS);
    f.sh(&[], "touch .envrc").exits(1).says("a run could have made the link");

    // Nor can it turn a grant that does not exist yet into a link.
    f.write(USER, "write = ['~/out']");
    f.sh(&[], &format!("ln -s {} {}; true", f.at("outside"), f.at("home/out"))).ok();
    assert!(!can_write(&f, &[], "../outside/a"));
}
