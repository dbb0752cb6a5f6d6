//! A workspace that is part of a repository, and repositories that need files from elsewhere.

use serde_json::json;

use crate::checked_git::clone_for;
use crate::real_clis::{CLAUDE, CODEX};
use crate::support::model::{Model, script};
use crate::support::table::{DENIED, Fails, Works, table};
use crate::support::{Fixture, Who, listed, tools};

const NO_REPOSITORY: crate::support::table::Outcome = Fails("not a git repository");

fn with_packages() -> Fixture {
    let f = clone_for(Who::User);
    f.host("mkdir -p packages/{a,b} node_modules/m; echo {} | tee tsconfig.json packages/{a,b}/index.js >node_modules/m/index.js
            echo /node_modules >.gitignore; git add -A; git commit -qm packages; git push -q");
    f
}

#[test]
fn a_subdirectory_reads_its_repository_and_writes_only_itself_and_gits_data() {
    let mut f = with_packages();
    f.prepend_path(&tools::node().parent().unwrap().display().to_string());
    f.write("outside/file", "");
    let rows = [
        ("cat ../../tsconfig.json ../b/index.js && node -e 'require(\"m\")'", Works),
        ("git switch -qc topic origin/main && echo 1 >>index.js && git commit -qam a", Works),
        ("git config branch.topic.remote && test -z \"$(git status --short)\"", Works),
        (
            "echo 2 >>index.js && git stash -q && git stash pop -q && git rebase -q --autostash main",
            Works,
        ),
        ("echo x >>../b/index.js", DENIED),
        ("touch ../../new", DENIED),
        ("touch ../../.git/hooks/pre-commit", DENIED),
        ("git config core.fsmonitor x", DENIED),
        ("mv ../../.git gone", DENIED),
        ("cat ../../../outside/file", DENIED),
    ];
    table(&f, &["-C", "packages/a"], &rows);
    let commit = "git commit -q --allow-empty -m x";
    let options = ["-C", "packages/a", "--policy", "read-only"];
    table(&f, &options, &[("git log -1", Works), (commit, DENIED)]);
}

#[test]
fn a_switch_that_cannot_reach_the_rest_is_not_recorded() {
    let f = with_packages();
    f.host("git switch -qc f; echo f >packages/b/index.js; git commit -qam f; git switch -q main");
    let out = f.run(&["run", "-C", "packages/a", "git", "switch", "f"]).exits(128);
    out.says("start at the repository's root");
    assert_eq!(f.host("git status --short --branch"), "## main...origin/main\n");
}

#[test]
fn the_real_clis_commit_from_a_subdirectory_and_claude_keeps_the_roots_deny_rule() {
    for cli in [CLAUDE, CODEX] {
        let (f, _model) = Model::start(Who::Caller);
        f.write("home/.gitconfig", "[user]\nname = Fixture\nemail = fixture@example.test\n");
        f.write("ws/.claude/settings.local.json", r#"{"permissions": {"deny": ["Bash(rm:*)"]}}"#);
        f.write("ws/packages/a/data", "");
        let steps = json!([{"shell": "git add . && git commit -qm work"}, {"shell": "rm data"}]);
        cli.ask_with(&f, &["-C", "packages/a"], &[&script(steps)]).ok();
        assert_eq!(f.host("git log --format=%s"), "work\n");
        assert_eq!(f.exists("ws/packages/a/data"), cli.name == "claude");
    }
}

#[test]
fn in_a_linked_worktree_claude_keeps_the_main_checkouts_deny_rule() {
    let (mut f, _model) = Model::start(Who::Caller);
    f.write("home/.gitconfig", "[user]\nname = Fixture\nemail = fixture@example.test\n");
    f.host("git commit -q --allow-empty -m a; git worktree add -q ../tree; touch ../tree/data");
    f.write("ws/.claude/settings.local.json", r#"{"permissions": {"deny": ["Bash(rm:*)"]}}"#);
    let prompt = script(json!([{"shell": "touch ran"}, {"shell": "rm data"}]));
    CLAUDE.ask_with(&f, &["-C", "../tree"], &[&prompt]).ok();
    assert!(f.exists("tree/ran") && f.exists("tree/data"));

    f.set("PROMPT", prompt);
    f.host("cd ../tree; rm ran; claude --allowedTools Bash -p \"$PROMPT\"");
    assert!(f.exists("tree/ran") && f.exists("tree/data"));
}

#[test]
fn a_subdirectory_of_a_linked_worktree_takes_commits() {
    let f = with_packages();
    f.host("git worktree add -q ../tree");
    let rows = [
        ("echo 1 >>index.js && git commit -qam a && git rebase -q --force-rebase HEAD~", Works),
        ("cat ../../../ws/tsconfig.json", DENIED),
        ("echo x >../../.git", DENIED),
    ];
    table(&f, &["-C", "../tree/packages/a"], &rows);
}

#[test]
fn the_rest_stays_shut_under_a_contract_and_when_that_is_asked_for() {
    let f = with_packages();
    let root = f.at("ws/packages/a");
    f.write(
        "contract.json",
        format!(r#"{{"execution_root": "{root}", "allowed_prefixes": ["."]}}"#),
    );
    f.write("policy.toml", "version = 1\nextends = 'workspace'\nrepository = false");
    let rows =
        [("touch x", Works), ("cat ../../tsconfig.json", DENIED), ("git status", NO_REPOSITORY)];
    table(&f, &["--contract", &f.at("contract.json")], &rows);
    table(&f, &["-C", &root, "--repository", "off"], &rows);
    table(&f, &["-C", &root, "--policy", &f.at("policy.toml")], &rows);
}

#[test]
fn a_repository_that_holds_home_or_its_settings_is_not_opened() {
    for root in ["home", "home/.config", "home/.tool"] {
        let f = Fixture::new();
        f.host(&format!("mkdir -p ../{root}/project; cd ../{root}; git init -q; echo >token"));
        let workspace = f.at(&format!("{root}/project"));
        let rows = [("touch x", Works), ("cat ../token", DENIED), ("touch ../.git/x", DENIED)];
        table(&f, &["-C", &workspace], &rows);
        let omitted = listed(&f.json(&["show", "-C", &workspace]), "not_carried", &["what"]);
        assert!(omitted.contains(&format!("the repository at {}", f.at(root))), "{omitted:?}");
    }
}

#[test]
fn git_works_with_an_included_file_whose_token_stays_unread() {
    let f = with_packages();
    f.write(
        "outside/job.conf",
        "[http \"https://example.test/\"]\nextraheader = AUTHORIZATION: basic t0ken\n\
         [url \"https://job:t0ken@example.test/\"]\ninsteadOf = https://example.test/\n[pull]\nrebase = true\n",
    );
    f.host("git config \"includeIf.gitdir:$PWD/.git.path\" ../../outside/job.conf");
    let script = "git commit -q --allow-empty -m x && git config pull.rebase && git config -l; cat ../outside/job.conf; head ../outside/job.conf
        python3 -c 'print(open(\"../outside/job.conf\").read())'; cat ../outside/evil";
    for options in [&[][..], &["--hide", "file"]] {
        let out = f.run(&[&["run"], options, &["sh", "-c", script]].concat()).exits(1);
        assert!(out.stdout.starts_with("true\n") && !out.stdout.contains("t0ken"), "{out:?}");
        out.says("http.extraheader, url.insteadof in").says("evil: Permission denied");
    }
    f.assert_no_file_holds("state", "t0ken");
}

#[test]
fn a_clone_that_borrows_objects_is_told_what_to_grant() {
    let f = with_packages();
    f.host("git clone -q --shared . ../shared");
    let objects = f.at("ws/.git/objects");
    let log = ["git", "log", "-1", "--format=%s"];
    let out = f.run(&[&["run", "-C", "../shared"], &log[..]].concat()).exits(128);
    out.says(&format!("Add `-r {objects}`"));
    f.run(&[&["run", "-C", "../shared", "-r", &objects], &log[..]].concat())
        .ok()
        .prints("packages");
}

#[test]
fn a_worktree_outside_the_grants_is_not_half_removed() {
    let f = with_packages();
    f.host("git worktree add -q ../tree; echo staged >../tree/file; git -C ../tree add file");
    let rows = [
        ("git worktree remove -f ../tree", DENIED),
        ("git gc -q && git branch -m tree other", Works),
    ];
    table(&f, &["-r", "../tree"], &rows);
    assert_eq!(f.host("git -C ../tree status --short --branch"), "## other\nM  file\n");
}

#[test]
fn husky_installs_again_without_changing_a_hook() {
    let mut f = with_packages();
    f.prepend_path(&tools::node().parent().unwrap().display().to_string());
    let husky = format!("node {}/husky/bin.js", tools::clis().display());
    let install = format!("{husky} && cat .husky/_/* | cksum");
    let installed = f.host(&install);
    f.host("echo 'exit 3' >.husky/pre-commit; git add -A; git commit -qnm husky; git worktree add -q ../tree");
    let clis = tools::clis().display().to_string();
    let script = format!("{install}; echo x >.husky/_/pre-commit; git commit --allow-empty -m x");
    f.sh(&["-r", &clis], &script).exits(1).says("pre-commit script failed");
    assert_eq!(f.host("cat .husky/_/* | cksum"), installed);
    let in_new_worktree = ["run", "-C", "../tree", "-r", &clis, "sh", "-c", &husky];
    f.run(&in_new_worktree).ok().says("those for .husky/_ were not installed");
    assert_eq!(f.host("ls -A ../tree/.husky/_"), "");
}
