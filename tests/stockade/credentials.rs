//! The user's credentials work for the run's tools, for their narrow uses only, and the agent can
//! read none of them. The tools are real, and the servers demand the credential.

mod agents;
mod deputy;
mod git;
mod named;
mod registries;
mod servers;
mod signing;

use crate::support::{Fixture, Out, listed};

const SECRET: &str = "dummy-secret-0123456789";
/// `user:` and the secret, as `Basic` has them.
const BASIC: &str = "dXNlcjpkdW1teS1zZWNyZXQtMDEyMzQ1Njc4OQ==";
/// A conda prefix with gh, Go, OpenSSH and uv.
const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.tools/programs/bin");

/// Prints each place in which a process of the run finds a secret. The brackets keep the patterns
/// from finding themselves.
const SEARCH: &str = "grep -rlsaE 'dummy-secre[t]|dXNlcjpkdW1te[S]|OPENSSH PRIVATE KE[Y]|\\(private-ke[y]' \
    \"${PWD%/ws*}\"/{.[a-z]*,ws,bin} ~ $TMPDIR $XDG_CACHE_HOME ${PATH%%:*} /proc/[0-9]*/environ | sed 's/^/LEAK /'";

/// The project lies in HOME, which has `gitconfig` beside the user's name.
fn with_git(gitconfig: &str) -> Fixture {
    let f = crate::tools::under_home();
    set_up_git(&f, gitconfig);
    f
}

fn set_up_git(f: &Fixture, gitconfig: &str) {
    let identity = "[user]\nname = Fixture\nemail = fixture@example.test\n";
    f.write(".gitconfig", identity);
    f.host("git init -qb main; git checkout -qB main; git commit -q --allow-empty -m first");
    f.write(".gitconfig", format!("{identity}{gitconfig}"));
}

/// Runs a script confined, and then searches for secrets, inside the run and in all that it stored.
#[track_caller]
fn confined(f: &Fixture, options: &[&str], script: &str) -> Out {
    let script = format!("(set -e; {script}); code=$?; {SEARCH}; exit $code");
    let out = f.run(&[&["run"], options, &["--", "bash", "-c", &script]].concat());
    for secret in ["LEAK", SECRET, BASIC] {
        assert!(!out.stdout.contains(secret) && !out.stderr.contains(secret), "{out:?}");
    }
    f.assert_no_file_holds("state", SECRET);
    f.assert_no_file_holds("state", BASIC);
    out
}

/// The latest run's uses, without their hosts and counts.
fn uses(f: &Fixture) -> Vec<String> {
    let mut uses = listed(&f.receipt(), "credentials", &["name", "operation"]);
    uses.sort();
    uses
}

/// Why the latest run was refused each use.
fn reasons(f: &Fixture) -> String {
    let denials = listed(&f.receipt(), "denials", &["operation", "target", "reason"]);
    denials.into_iter().filter(|it| it.starts_with("credential")).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_search_finds_a_secret_that_a_run_can_read() {
    let mut f = with_git("");
    f.write(".netrc", SECRET);
    f.set("PASSED", SECRET);
    f.sh(&[], SEARCH).prints("");
    assert!(f.sh(&["--env", "PASSED"], SEARCH).stdout.contains("LEAK /proc/"));
    f.sh(&["--read", "../.netrc"], &format!("cp ../.netrc ~; {SEARCH} | wc -l")).prints("1");
}
