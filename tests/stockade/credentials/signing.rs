//! Commits and tags are signed with the user's ssh or gpg key, which signs nothing else.

use super::{confined, reasons, uses, with_git};
use crate::support::{Fixture, Running, eventually};

const SIGN: &str = "git commit -q --allow-empty -m signed; git tag -m tag v1";
const CHECK: &str = "git log -1 --format='%G? %GS'; git verify-tag v1";
pub const SIGNS: &str = "[commit]\ngpgSign = true\n[tag]\ngpgSign = true\n";

pub fn add_ssh_key(f: &Fixture) {
    f.host(
        "mkdir -p ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/sign
         echo \"fixture@example.test $(cat ~/.ssh/sign.pub)\" >~/.ssh/allowed
         git config --global gpg.format ssh; git config --global user.signingKey '~/.ssh/sign.pub'
         git config --global gpg.ssh.allowedSignersFile '~/.ssh/allowed'",
    );
}

/// The agent ends with the test.
pub fn with_gpg_key(passphrase: &str) -> (Fixture, Running) {
    let f = with_git(SIGNS);
    f.host("mkdir -m 700 ~/.gnupg");
    let agent = Running::of(f.program(&["gpg-agent", "--daemon", "--no-detach", "cat"]));
    eventually("gpg-agent listens", || {
        f.host("gpg-connect-agent --no-autostart 'getinfo pid' /bye").contains("OK")
    });
    f.host(&format!(
        "gpg --batch --pinentry-mode loopback --passphrase '{passphrase}' --s2k-count 65536 \
         --quick-gen-key 'Fixture <fixture@example.test>' ed25519 sign never"
    ));
    (f, agent)
}

#[track_caller]
fn assert_signs(f: &Fixture, signer: &str) {
    let out = confined(f, &[], &format!("{SIGN}; {CHECK}")).ok();
    assert!(!out.stderr.contains("not carried"), "{out:?}");
    out.prints(signer);
    assert_eq!(f.host(&format!("{CHECK}; git tag -d v1 >&2")).trim(), signer);
    assert_eq!(uses(f), ["git sign commit", "git sign tag"]);
}

#[test]
fn an_ssh_key_signs_from_its_file_and_from_the_users_agent() {
    let mut f = with_git(SIGNS);
    add_ssh_key(&f);
    assert_signs(&f, "G fixture@example.test");

    let _agent = Running::of(f.program(&["ssh-agent", "-D", "-a", &f.at("agent")]));
    eventually("ssh-agent listens", || f.exists("agent"));
    f.set("SSH_AUTH_SOCK", f.at("agent"));
    f.host("ssh-add -q ~/.ssh/sign; rm ~/.ssh/sign; git config --global user.signingKey \"key::$(cat ~/.ssh/sign.pub)\"");
    assert_signs(&f, "G fixture@example.test");
}

#[test]
fn a_gpg_key_signs_by_the_users_address_and_by_its_id() {
    let (f, _agent) = with_gpg_key("");
    assert_signs(&f, "G Fixture <fixture@example.test>");
    f.host(
        "git config --global user.signingKey $(gpg -K --with-colons | awk -F: '/^sec/ {print $5}')",
    );
    assert_signs(&f, "G Fixture <fixture@example.test>");
}

#[test]
fn the_key_signs_nothing_else_and_no_other_key_of_the_users_signs() {
    let f = with_git(SIGNS);
    add_ssh_key(&f);
    f.host("ssh-keygen -qt ed25519 -N '' -f ~/.ssh/other; git cat-file commit HEAD >object; echo release >text");
    let sign = |arguments: &str| {
        confined(&f, &[], &format!("$(git config gpg.ssh.program) -Y sign {arguments}"))
    };
    sign("-n git -f ~/.ssh/sign.pub text").exits(1).says("signs only commits and tags");
    assert!(reasons(&f).contains("signs only commits and tags"));
    sign("-n file -f ~/.ssh/sign.pub object").exits(255);
    sign("-n git -f ~/.ssh/other object").exits(255);
    sign("-n git -f ../.ssh/other object").exits(255);
    assert!(!f.exists("ws/text.sig") && !f.exists("ws/object.sig"));

    // A key that the run made is its own business.
    let own = "ssh-keygen -qt ed25519 -N '' -f $TMPDIR/own; git -c user.signingKey=$TMPDIR/own commit -q --allow-empty -m own";
    f.sh(&[], own).ok();
    assert_eq!(
        (uses(&f).len(), f.host("git cat-file commit HEAD | grep -c gpgsig").trim()),
        (0, "1")
    );
}

#[test]
fn a_locked_key_fails_the_commit_with_the_remedy() {
    let ssh = with_git(SIGNS);
    add_ssh_key(&ssh);
    ssh.host("ssh-keygen -qp -N passphrase -f ~/.ssh/sign");
    let (gpg, _agent) = with_gpg_key("passphrase");
    gpg.host("gpg-connect-agent reloadagent /bye");
    for f in [&ssh, &gpg] {
        confined(f, &[], SIGN).exits(128).says("unlock the key in ssh-agent or gpg-agent");
        assert_eq!(f.host("git log --format=%s"), "first\n");
    }
}
