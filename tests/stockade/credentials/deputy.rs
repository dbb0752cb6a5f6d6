//! A run cannot turn the supervisor's own programs and connections against the user, nor prepare a
//! later run for that.

use std::net::TcpListener;

use super::git::{SETTINGS, both, over_https};
use super::servers::authorized;
use super::signing::{SIGNS, add_ssh_key, with_gpg_key};
use super::{SECRET, confined, uses, with_git};
use crate::support::peer::{KEY, Peer};
use crate::support::{Fixture, eventually, is_alive};

const COMMIT: &str = "git commit -q --allow-empty -m x";

/// Moves a file of HOME into the workspace and links to it, as in a repository of dot files.
fn link_into_workspace(f: &Fixture, file: &str) {
    f.host(&format!("touch ~/{file}; mv ~/{file} linked; ln -s $PWD/linked ~/{file}"));
}

#[test]
fn settings_and_programs_that_link_into_the_workspace_are_not_used() {
    let [(https, _), (ssh, _)] = both();
    https.script("bin/git-credential-mine", "git credential-store $1");
    https.host("git config --global credential.helper mine");
    confined(&https, &[], "git fetch -q").ok();
    link_into_workspace(&https, "bin/git-credential-mine");
    confined(&https, &[], "git fetch").exits(128).says("an agent can write your credential helper");

    ssh.host("mkdir ~/.ssh/more; sed -i \"1i Include $HOME/.ssh/more/*\" ~/.ssh/config; touch ~/.ssh/more/a");
    confined(&ssh, &[], "git fetch -q").ok();
    link_into_workspace(&ssh, ".ssh/more/a");
    let script = format!("echo 'ProxyCommand touch {}' >linked; git fetch", ssh.at("ran"));
    confined(&ssh, &[], &script).exits(128).says("an agent can write ssh's command or settings");
    assert!(!ssh.exists("ran"));

    let (gpg, _agent) = with_gpg_key("");
    link_into_workspace(&gpg, ".gnupg/gpg.conf");
    confined(&gpg, &[], COMMIT)
        .exits(128)
        .says("an agent can write the signing program or its settings");
}

#[test]
fn a_helper_gets_no_variable_that_leads_into_the_workspace() {
    let (mut f, _server) = over_https();
    let answer = "import json; print('username=user\\npassword=' + open('.key').read())";
    f.write(".key", SECRET);
    f.script(
        "bin/git-credential-mine",
        &format!("echo $PYTHONPATH >~/seen; python3 -c \"{answer}\""),
    );
    f.host("git config --global credential.helper mine");
    f.set("PYTHONPATH", format!("{}:/opt/kept", f.at("ws")));
    f.set("BASH_ENV", f.at("ws/start"));
    let script = format!(
        "echo 'open(\"{0}\", \"w\")' >json.py; echo 'touch {0}' >start; BASH_ENV= git fetch -q",
        f.at("ran")
    );
    confined(&f, &[], &script).ok();
    assert_eq!((f.exists("ran"), f.read("seen")), (false, "/opt/kept\n".into()));
}

/// Listens at an address for one request, and prints it.
const LISTEN: &str = "import socket, sys
host, port = sys.argv[1], int(sys.argv[2])
server = socket.create_server((host, port), family=socket.AF_INET6 if ':' in host else socket.AF_INET)
open('ready', 'w')
print(server.accept()[0].recv(9999), flush=True)";

#[test]
fn no_secret_goes_to_a_listener_of_the_runs_own() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let listen =
        format!("python3 listen.py 127.0.0.1 {port} & until [ -e ready ]; do sleep 0.01; done");
    let mut f = with_git("");
    f.write("ws/listen.py", LISTEN);
    f.set("KEY", SECRET);
    let definition = format!(
        "url = 'http://127.0.0.1:{port}'\nvariables = ['KEY']\nallow = [{{ methods = ['GET'], paths = ['*'] }}]"
    );
    f.write(".config/stockade/credentials/own.toml", definition);
    let out = confined(
        &f,
        &["--allow-credential", "own"],
        &format!("{listen}; curl -s $STOCKADE_URL_OWN/a"),
    );
    assert!(out.stdout.contains("may be the run's own"), "{out:?}");

    let f = Fixture::with_endpoint(&format!("http://127.0.0.1:{port}"));
    f.write("ws/listen.py", LISTEN);
    let out = f.agent(&[], &format!("{listen}; ask x"));
    assert!(out.stdout.contains("may be the run's own") && !out.stdout.contains(KEY), "{out:?}");
}

#[test]
fn a_server_of_the_users_that_starts_during_the_run_gets_the_secret() {
    let mut f = with_git("");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    f.set("KEY", SECRET);
    let definition = format!(
        "url = 'http://127.0.0.1:{port}'\nvariables = ['KEY']\nallow = [{{ methods = ['GET'], paths = ['*'] }}]"
    );
    f.write(".config/stockade/credentials/own.toml", definition);
    let script = "echo up; read; curl -s $STOCKADE_URL_OWN/a";
    let mut run = f.start(&["run", "--allow-credential", "own", "--", "bash", "-c", script]);
    assert_eq!(run.line(), "up");
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    run.send("\n");
    let mut request = [0; 500];
    let length = std::io::Read::read(&mut listener.accept().unwrap().0, &mut request).unwrap();
    assert!(String::from_utf8_lossy(&request[..length]).contains(SECRET));
}

#[test]
fn a_config_that_was_never_checked_earns_no_credential() {
    let (f, server) = over_https();
    let other = format!("{}/other.git", server.url);
    let plant = format!(
        "mkdir .git/x sub; printf '[remote \"x\"]\\nurl = {other}\\n' >.git/x/config
         echo 'gitdir: ../.git/x' >pointer; mv pointer sub/.git"
    );
    f.sh(&[], &plant);
    f.sh(&["-C", "sub"], &format!("cd ~; git ls-remote {other}")).exits(128);
    assert_eq!(authorized(&server), [""; 0]);
}

#[test]
fn a_url_that_the_user_only_fetches_from_takes_no_push_under_another_name() {
    let (f, server) = over_https();
    let other = format!("{}/other.git", server.url);
    f.host(&format!("git remote add upstream {other}; git remote set-url --push upstream none"));
    confined(&f, &[], &format!("git remote add mine {other}; git fetch -q upstream")).ok();
    confined(&f, &["--allow-push", "a"], "git push mine main:a").exits(128);
    assert!(authorized(&server).iter().all(|line| !line.contains("receive-pack")));
}

#[test]
fn an_identity_for_other_repositories_stays_out_of_reach() {
    let f = with_git(&format!(
        "{SIGNS}[includeIf \"hasconfig:remote.*.url:https://work.test/**\"]\npath = work\n"
    ));
    f.host("mkdir -p ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/work");
    add_ssh_key(&f);
    f.host("git config --global --unset user.signingKey");
    f.write("work", "[user]\nsigningKey = ~/.ssh/work\n");
    let commit = "git -c user.signingKey='~/.ssh/work' commit -q --allow-empty -m x";
    confined(&f, &[], &format!("git remote add work https://work.test/a; {commit}")).exits(128);
    confined(&f, &[], commit).exits(128);
    assert_eq!(uses(&f), [""; 0]);
    f.host("git remote add own https://work.test/b");
    confined(&f, &[], COMMIT).ok();
}

#[test]
fn the_repository_chooses_among_the_users_accounts() {
    let (f, server) = over_https();
    let address = &server.address;
    f.write(
        ".git-credentials",
        format!("https://home:wrong@{address}\nhttps://user:{SECRET}@{address}\n"),
    );
    f.write(".gitconfig", SETTINGS.replace("helper = store", ""));
    f.host("git config credential.username user; git config credential.helper store");
    confined(&f, &[], "git fetch -q").ok();
}

#[test]
fn ssh_ends_when_git_has_given_up() {
    let f = with_git("[core]\nsshCommand = silent\n");
    let silent = Peer::start(|_, _| Ok(()));
    f.script("bin/silent", "echo $$ >~/pid; touch ~/ws/started; exec sleep 100");
    f.host(&format!("git remote add origin ssh://{}/a", silent.address));
    let fetch = "setsid git fetch & until [ -e started ]; do sleep 0.01; done; kill -- -$!; echo gone; read";
    let mut run = f.start(&["run", "--", "bash", "-c", fetch]);
    assert_eq!(run.line(), "gone");
    eventually("ssh ends", || !is_alive(f.read("pid").trim()));
}
