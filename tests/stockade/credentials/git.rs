//! Fetching from the repository's own remotes and pushing to them, over HTTPS and ssh.

use nix::sys::signal::Signal;

use super::servers::{self, authorized};
use super::{SECRET, confined, reasons, uses, with_git};
use crate::support::peer::Peer;
use crate::support::pty::Pty;
use crate::support::{Fixture, listed, text};

pub const SETTINGS: &str = "[credential]\nhelper = store\n[http]\nsslCAInfo = ~/ca.pem\n\
    [core]\nsshCommand = ssh -F ~/.ssh/config\n";
const COMMIT: &str = "git commit -q --allow-empty -m";
const OWN: &str = "git -C ../outside/git/own.git";

pub fn add_https_remote(f: &Fixture) -> Peer {
    let server = servers::git_over_https(f);
    f.write(".git-credentials", format!("https://user:{SECRET}@{}\n", server.address));
    f.host(&format!("git remote add origin {}/own.git", server.url));
    server
}

pub fn over_https() -> (Fixture, Peer) {
    let f = with_git(SETTINGS);
    let server = add_https_remote(&f);
    (f, server)
}

/// A fixture for each transport, with the start of its server's URLs.
pub fn both() -> [(Fixture, String); 2] {
    let (https, server) = over_https();
    let ssh = with_git(SETTINGS);
    let start = servers::git_over_ssh(&ssh);
    ssh.host(&format!("git remote add origin {start}/own.git"));
    [(https, server.url), (ssh, start)]
}

fn refs(f: &Fixture) -> String {
    f.host(&format!("{OWN} for-each-ref"))
}

#[test]
fn a_run_fetches_from_its_own_remote_and_from_no_other_repository_there() {
    for (f, start) in both() {
        f.host(&format!("{OWN} branch new; git ls-remote {start}/other.git"));
        let before = f.read("ws/.git/config");
        let out = confined(&f, &[], "git fetch -q; git branch -r; git remote get-url origin").ok();
        assert!(!out.stderr.contains("not carried"), "{out:?}");
        out.prints(&format!("  origin/main\n  origin/new\n{start}/own.git"));
        assert_eq!((uses(&f), f.read("ws/.git/config")), (vec!["git fetch".into()], before));
        f.assert_no_file_holds("ws", "stockade");

        for path in ["other.git", "own.git/../other.git", "own.git/%2e%2e/other.git"] {
            confined(&f, &[], &format!("git ls-remote {start}/{path}")).exits(128).prints("");
            assert_eq!(uses(&f), [""; 0]);
        }
        confined(&f, &["--policy", "ci", "--network", "open"], "git fetch").exits(128);
    }
}

#[test]
fn a_push_needs_the_flag_and_reaches_only_the_branches_that_it_names() {
    for (f, _) in both() {
        let before = refs(&f);
        confined(&f, &[], "git push origin main:agent/a").exits(128).says("--allow-push");
        assert!(reasons(&f).contains("needs --allow-push"), "{}", reasons(&f));

        let allow = ["--allow-push", "agent/*"];
        f.host(&format!("{COMMIT} second; git tag v1"));
        for (refspecs, why) in [
            ("main", "the user can add --allow-push main"),
            ("main:agent/a main:agentx", "the user can add --allow-push agentx"),
            ("v1", "only branches can be pushed"),
            ("v1:refs/tags/agent/a", "only branches can be pushed"),
            ("main:refs/for/agent/a", "only branches can be pushed"),
        ] {
            confined(&f, &allow, &format!("git push origin {refspecs}")).exits(1).says(why);
            assert!(reasons(&f).contains(why), "{}", reasons(&f));
        }
        assert_eq!(refs(&f), before);

        // A pack this large is sent in pieces, after a request that tries the way.
        let large = "head -c 3000000 /dev/urandom >big; git add big; git commit -qm big";
        let script =
            format!("git switch -qc agent/a/b; git push -qu origin HEAD; {large}; git push -q");
        confined(&f, &allow, &script).ok().says("pushed      agent/a/b to ");
        let head = f.host("git rev-parse HEAD");
        assert_eq!(f.host(&format!("{OWN} rev-parse agent/a/b")), head);
        let receipt = f.receipt();
        let pushes =
            receipt["credentials"].as_array().unwrap().iter().find(|it| it["operation"] == "push");
        let pushes = pushes.unwrap();
        assert_eq!(listed(pushes, "refs", &["ref", "accepted"]), ["refs/heads/agent/a/b true"; 2]);
        assert_eq!(text(&pushes["refs"][1]["new"]), head.trim());
    }
}

#[test]
fn no_push_deletes_a_branch_or_forces_one() {
    for (f, _) in both() {
        f.host(&format!("{COMMIT} theirs; git push -q origin HEAD:agent; {OWN} config receive.advertisePushOptions true"));
        let before = refs(&f);
        let rewrite = "git reset -q --hard HEAD~; head -c 3000000 /dev/urandom >big; git add big; git commit -qm big";
        // The second way makes git itself believe in a fast-forward.
        let graft = "git replace --graft HEAD origin/agent; git push -f origin HEAD:agent";
        for (script, why) in [
            ("git push origin :agent", "a branch is never deleted"),
            ("git push -o merge origin HEAD:new", "a push may not use `push-options`"),
            (
                &format!("{rewrite}; git push -f origin HEAD:agent"),
                "a forced push is never allowed",
            ),
            (graft, "a forced push is never allowed"),
        ] {
            confined(&f, &["--allow-push", "*"], script).exits(1).says(why);
            assert_eq!(refs(&f), before);
        }
    }
}

#[test]
fn the_receipt_says_that_the_server_turned_a_push_down() {
    for (f, _) in both() {
        f.script("outside/git/own.git/hooks/pre-receive", "echo not today; exit 1");
        let out = confined(&f, &["--allow-push", "a"], "git push origin main:a")
            .exits(1)
            .says("not today");
        assert!(!out.stderr.contains("  pushed"), "{out:?}");
        assert_eq!(listed(&f.receipt()["credentials"][0], "refs", &["accepted"]), ["false"]);
    }
}

#[test]
fn a_remote_that_a_run_added_gets_no_credential_in_a_later_run() {
    for (f, start) in both() {
        confined(&f, &[], &format!("git remote add more {start}/other.git; git fetch more"))
            .exits(128);
        confined(&f, &[], "git fetch more").exits(128).says("a run may have added that URL");
        assert_eq!(uses(&f), [""; 0]);
        confined(&f, &[], "git fetch -q origin").ok();
        let waiting = listed(&f.json(&["trust"]), "waiting", &["setting", "url"]);
        assert_eq!(waiting, [format!("remote.more.url {start}/other.git")]);
        f.run(&["trust", "--yes"]).ok();
        confined(&f, &[], "git fetch -q more").ok();
        f.run(&["trust", "--revoke"]).ok();
        confined(&f, &[], "git fetch more").exits(128);

        // With no broker, nothing sees what a run does to the config.
        let unseen = format!("git remote set-url origin {start}/other.git/");
        confined(&f, &["--enforcement", "landlock"], &unseen).ok();
        confined(&f, &[], "git fetch origin").exits(128).says("a run may have added that URL");
    }
}

#[test]
fn a_restricted_network_has_to_allow_the_remotes_host() {
    for ((f, _), host) in both().into_iter().zip(["127.0.0.1", "forge"]) {
        confined(&f, &["--network", "none"], "git fetch").exits(128).says("--allow-host");
        assert_eq!(uses(&f), [""; 0]);
        confined(&f, &["--allow-host", host], "git fetch -q").ok();
    }
}

#[test]
fn a_redirect_takes_no_credential_along() {
    let (f, server) = over_https();
    f.host(&format!("git remote set-url origin {}/moved.git", server.url));
    confined(&f, &["--allow-local", &server.address], "git fetch").exits(128);
    assert_eq!(authorized(&server), ["GET /moved.git/info/refs?service=git-upload-pack"]);
    assert!(
        reasons(&f).contains("/other.git/info/refs your credential is used only for"),
        "{}",
        reasons(&f)
    );
}

#[test]
fn a_client_other_than_git_is_held_to_the_same_rules() {
    let (f, server) = over_https();
    let (url, main) = (format!("{}/own.git", server.url), f.host("git rev-parse HEAD"));
    let update = |new: &str, name: &str| {
        let line = format!("{} {new} refs/heads/{name}", main.trim());
        format!("{:04x}{line}", line.len() + 4)
    };
    let zero = "0".repeat(40);
    f.write("ws/delete", format!("{}0000", update(&zero, "main")));
    f.write("ws/second", format!("{}{}0000", update(main.trim(), "ok"), update(&zero, "main")));
    f.write("ws/climb", format!("{}0000", update(main.trim(), "ok/../main")));
    let curl = format!(
        "ask() {{ curl -s --path-as-is -x $(git config --get-urlmatch http.proxy {url}) \
         --cacert $(git config --get-urlmatch http.sslCAInfo {url}) \"$@\"; }}; git fetch -q"
    );
    let script = format!(
        "{curl}; for body in delete second climb; do ask --data-binary @$body {url}/git-receive-pack; done
         gzip <delete | ask -H 'content-encoding: gzip' --data-binary @- {url}/git-receive-pack
         ask -X DELETE {url}/HEAD; ask {url}/objects/../../other.git/HEAD; ask {url}/config
         ask -H 'x-http-method-override: DELETE' {url}/HEAD"
    );
    let out = confined(&f, &["--allow-push", "ok*"], &script).ok();
    assert!(out.stdout.contains("never deleted") && out.stdout.contains("compressed"), "{out:?}");
    let mut asked = authorized(&server);
    asked.retain(|line| !line.contains("upload-pack"));
    assert_eq!(asked, ["GET /own.git/HEAD"]);
    assert_eq!(server.headers("x-http-method-override").concat(), "");

    let stranger = format!(
        "curl -s -o /dev/null -w '%{{http_connect}}' {url} -x $(git config --get-urlmatch http.proxy {url} | sed 's/:[0-9a-f]*@/:0@/') || true"
    );
    confined(&f, &[], &stranger).prints("407");
}

#[test]
fn git_lfs_downloads_and_uploads_only_where_a_push_is_allowed() {
    // Git LFS takes no proxy to a loopback address, so this server has a name.
    let (mut f, server) = over_https();
    f.set("HTTPS_PROXY", Peer::proxy("git.example.test:443", &server).url);
    f.write(".git-credentials", format!("https://user:{SECRET}@git.example.test\n"));
    f.host("git remote set-url origin https://git.example.test/own.git");
    f.host("git lfs install --skip-repo; git lfs track '*.bin'; echo one >a.bin; git add -A; git commit -qm a");
    f.host("git config --global http.sslCAInfo ~/ca.pem; git lfs push origin main; rm -r a.bin .git/lfs");
    let out =
        confined(&f, &[], "GIT_TRACE=1 GIT_CURL_VERBOSE=1 git checkout -q a.bin; cat a.bin").ok();
    assert!(!out.stderr.contains(servers::NEW_TOKEN), "{out:?}");
    out.says("Bearer stockade-stand-in").prints("one");
    f.host("echo two >a.bin; git commit -qam b");
    let stored = || f.host("cat ../outside/git/[0-9a-f][0-9a-f]* | sort");
    confined(&f, &[], "git lfs push origin main").exits(2);
    assert_eq!(stored(), "one\n");
    confined(&f, &["--allow-push", "main"], "git lfs push origin main").ok();
    assert_eq!(stored(), "one\ntwo\n");
}

#[test]
fn a_credential_comes_from_a_header_a_rewritten_url_or_netrc_too() {
    let (f, server) = over_https();
    let (url, address) = (&server.url, &server.address);
    let trust = "[http]\nsslCAInfo = ~/ca.pem\n";
    for (settings, netrc) in [
        (
            format!("[http \"{url}\"]\nextraHeader = Authorization: Bearer {SECRET}\n"),
            String::new(),
        ),
        (
            format!("[url \"https://user:{SECRET}@{address}/\"]\ninsteadOf = {url}/\n"),
            String::new(),
        ),
        (String::new(), format!("machine 127.0.0.1 login user password {SECRET}\n")),
    ] {
        f.write(".gitconfig", format!("{trust}{settings}"));
        f.write(".netrc", netrc);
        confined(&f, &[], "git ls-remote origin")
            .ok()
            .prints(f.host("git ls-remote origin").trim_end());
    }
}

#[test]
fn a_helper_that_asks_or_hangs_gives_an_error_and_leaves_the_terminal_alone() {
    let (mut f, _server) = over_https();
    f.set("TERM", "dumb");
    f.write(".gitconfig", "[credential]\nhelper = test\n[http]\nsslCAInfo = ~/ca.pem\n");
    f.script(
        "bin/git-credential-test",
        "echo Pass''word: >/dev/tty; read </dev/tty; echo $REPLY >~/typed",
    );
    let mut terminal = Pty::shell(&f);
    terminal.send("$S run -- git fetch; echo ended $?\n");
    terminal.expect("your credential helper gave no credential, or wanted to ask for one");
    terminal.expect("ended 128");
    assert!(f.read("typed").trim().is_empty());

    f.script("bin/git-credential-test", "echo $$ >~/pid; exec sleep 100");
    confined(&f, &[], "git fetch")
        .exits(128)
        .says("your credential helper did not answer in 15 seconds");
    assert!(!crate::support::is_alive(f.read("pid").trim()));
}

#[test]
fn a_password_in_a_helpers_own_line_is_in_no_processs_arguments() {
    let (f, _server) = over_https();
    let helper = format!(
        "!f() {{ touch ~/ws/asked; until [ -e ~/ws/seen ]; do sleep 0.01; done; echo username=user; echo password={SECRET} #inline-mark\n}}; f"
    );
    f.host("git config --global --unset credential.helper");
    f.host(&format!("git config --global credential.helper '{helper}'"));
    let script = "git fetch -q & until [ -e asked ]; do sleep 0.01; done
        grep -lsa 'inline-mar[k]' /proc/[0-9]*/cmdline || true; touch seen; wait $!";
    confined(&f, &[], script).ok().prints("");
}

#[test]
fn a_helper_that_an_agent_could_write_is_never_run() {
    let (f, _server) = over_https();
    f.script("ws/helper", "touch ~/ran");
    f.write(
        ".gitconfig",
        format!("[credential]\nhelper = {}\n[http]\nsslCAInfo = ~/ca.pem\n", f.at("ws/helper")),
    );
    confined(&f, &[], "git fetch").exits(128).says("an agent can write your credential helper");
    f.write(".gitconfig", SETTINGS.replace("helper = store", ""));
    f.host(&format!("git config credential.helper {}", f.at("ws/helper")));
    confined(&f, &[], "git fetch").exits(128).says("the repository's own credential.helper");
    assert!(!f.exists("ran"));
    f.run(&["run", "--allow-push", "a", "--", "true"])
        .refuses("invalid_arguments", "cannot be held");
}

#[test]
fn ssh_runs_no_command_but_gits_own_and_takes_no_option_from_the_run() {
    let [_, (f, _)] = both();
    let (own, mark) = (f.at("outside/git/own.git"), f.at("outside/ran"));
    let script = format!(
        "ssh=$(git config core.sshCommand)
         $ssh git@forge 'touch {mark}' || true
         $ssh git@forge \"git-upload-pack '{own}'; touch {mark}\" || true
         printf 0000 | $ssh -o 'ProxyCommand=touch {mark}' git@forge \"git-upload-pack '{own}'\" | grep -ac refs/heads/main"
    );
    let out = confined(&f, &[], &script).ok().says("only for the repository's own remotes");
    assert!(out.stdout.trim() != "0" && !f.exists("outside/ran"));
    assert_eq!(
        listed(&f.receipt(), "credentials", &["host", "operation", "count"]),
        ["forge fetch 1"]
    );
}

#[test]
fn a_push_is_in_the_receipt_of_a_run_whose_supervisor_was_killed() {
    let (f, _server) = over_https();
    let script = "git push -q origin main:a; echo pushed; sleep 60";
    let mut run = f.start(&["run", "--allow-push", "a", "--", "sh", "-c", script]);
    assert_eq!(run.line(), "pushed");
    run.signal(Signal::SIGKILL);
    run.finish();
    let receipt = f.receipt();
    assert_eq!(
        listed(&receipt["credentials"][0], "refs", &["ref", "accepted"]),
        ["refs/heads/a true"]
    );
    assert!(
        receipt["warnings"].to_string().contains("the counts in `credentials` are a lower bound")
    );
}

#[test]
fn a_push_is_allowed_while_the_run_lasts_to_the_named_branch_only() {
    for (f, _) in both() {
        let mut shell = crate::allow::Shell::start(&f, &[]);
        assert!(shell.can("git switch -c fix") && !shell.can("git push origin fix"));
        f.run(&["allow", "--push", "fix"]).ok().prints("allowed now     pushes to fix");
        assert!(shell.can("git push origin fix") && !shell.can("git push origin fix:other"));
        assert!(shell.end().contains(" --push other` allows"));
        assert!(refs(&f).contains("heads/fix") && !refs(&f).contains("heads/other"));
    }
}

#[test]
fn a_job_in_a_worktree_fetches_and_pushes_and_what_it_leaves_is_signed() {
    for (f, _) in both() {
        super::signing::add_ssh_key(&f);
        f.host(&format!("git config commit.gpgSign true; {OWN} branch new"));
        let script = format!(
            "git fetch -q; git log origin/new; for n in 1 2; do {COMMIT} $n; git push -qu origin HEAD; done; touch left"
        );
        let job = serde_json::json!({"id": "one", "command": ["sh", "-ec", script], "allow_push": ["stockade/*"]});
        f.write("outside/jobs.jsonl", job.to_string());
        f.run(&["batch", "../outside/jobs.jsonl", "--worktrees", "--worktree-dir", "../trees"])
            .ok();
        assert_eq!(
            f.host(&format!("{OWN} rev-parse stockade/one")),
            f.host("git rev-parse stockade/one~")
        );
        assert_eq!(f.host("git log --format=%G? main..stockade/one"), "G\n".repeat(3));
    }
}
