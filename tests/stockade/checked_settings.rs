//! Editors' and CLIs' settings are protected at any depth. Git moves them between the versions that
//! the repository held at launch, and packages and clones bring their own.

use crate::checked_git::clone_for;
use crate::support::table::{DENIED, Fails, Works, table};
use crate::support::{Fixture, Who, listed};

const SETTINGS: &str = ".vscode/settings.json";

/// The branch `f` changes, adds and removes settings, and `main` has moved on since.
fn with_branches() -> Fixture {
    let f = clone_for(Who::Caller);
    f.host(
        "mkdir -p .vscode pkg/a/.claude .husky .agents/skills; seq 1 9000 >.vscode/settings.json; echo old | tee .envrc .husky/pre-push .agents/skills/s >pkg/a/.claude/settings.json
         git add -A; git commit -qm base; git config core.hooksPath .husky/_
         git switch -qc f; echo f >>.vscode/settings.json; git commit -qam f1; echo g >>.vscode/settings.json; echo new | tee .mcp.json .husky/pre-push >pkg/a/.claude/settings.json
         mkdir .claude; ln -s ../.agents/skills .claude/skills; git rm -q .envrc; git add -A; git commit -qm f2
         git switch -q main; echo 2 >>file; git commit -qam main",
    );
    f
}

#[test]
fn settings_are_protected_at_any_depth() {
    let f = with_branches();
    let rows = [
        ("echo x >pkg/a/.claude/notes && echo x >pkg/a/file && mkdir -p new/.vscode", Works),
        ("echo x >pkg/a/.claude/settings.json", DENIED),
        (
            "echo x >pkg/a/.CLAUDE/settings.local.json || echo x >pkg/a/.claude/Settings.Local.json",
            DENIED,
        ),
        ("echo x >new/.vscode/tasks.json", DENIED),
        ("mkdir new/.codex", DENIED),
        ("sed -i s/old/x/ pkg/a/.claude/settings.json", DENIED),
        ("rm pkg/a/.claude/settings.json", DENIED),
        ("mv pkg/a/.claude pkg/a/gone", DENIED),
        ("mkdir d && echo x >d/settings.json", Works),
        ("mv d pkg/.claude", DENIED),
        ("ln -s ../d pkg/.claude", DENIED),
        ("ln -s ../d link && mv link pkg/.claude", DENIED),
        ("ln -P link pkg/.claude", DENIED),
        ("ln d/settings.json pkg/.envrc", DENIED),
        ("mkfifo pkg/.envrc", DENIED),
        ("mkdir -p node_modules/p/.claude && echo x >node_modules/p/.claude/settings.json", Works),
        ("mv node_modules/p pkg/p", DENIED),
        ("git mv pkg/a pkg/b && cat pkg/b/.claude/settings.json", Works),
        ("echo x >>pkg/b/.claude/settings.json", DENIED),
    ];
    table(&f, &[], &rows);
    table(&f, &["--unprotect", "pkg/b/.claude"], &[("echo x >pkg/b/.claude/settings.json", Works)]);
}

#[test]
fn git_switches_rebases_merges_and_stashes_across_settings_as_it_does_bare() {
    let script = "set -e; exec 2>&1; show() { git status --short; git diff-files --stat; cat .envrc .mcp.json .husky/pre-push pkg/a/.claude/* .claude/skills/s || true; cksum .vscode/*; }
        git stash -q; git switch -q f; show; git gc -q; git rebase -q main; show; git switch -q main; show
        git worktree add -q inner f; (cd inner; show); git worktree remove inner; git merge -q f; show; git reset -q --hard @{1}; git stash pop -q; show";
    for prepare in [
        "",
        "git gc -q --aggressive;",
        "git config core.autocrlf true; git config core.safecrlf false;",
    ] {
        let [bare, confined] = [false, true].map(|is_confined| {
            let f = with_branches();
            f.host(&format!("{prepare} echo mine >>{SETTINGS}"));
            if !is_confined {
                return f.host(script);
            }
            let printed = f.sh(&[], script).ok().stdout;
            assert_eq!(f.denials(), [""; 0]);
            assert!(listed(&f.receipt(), "checked_writes", &["path"]).contains(&SETTINGS.into()));
            printed
        });
        assert_eq!(confined, bare, "{prepare}");
    }
}

#[test]
fn a_repository_with_sha256_names_is_searched_too() {
    let f = clone_for(Who::Caller);
    f.host("git init -q --object-format=sha256 s; cd s; for n in 1 2; do echo $n >.envrc; git add .; git commit -qm $n; git repack -qd; done");
    f.sh(&["-C", "s"], "git checkout -q HEAD~ && cat .envrc").ok().prints("1");
}

#[test]
fn nothing_that_the_run_invented_is_checked_out() {
    let f = with_branches();
    let before = f.read(&format!("ws/{SETTINGS}"));
    let invent = |mode, path: &str| {
        format!(
            "git update-index --add --cacheinfo {mode},$(printf made-up | git hash-object -w --stdin),{path}"
        )
    };
    let [settings, nested, fresh, link] = [
        invent("100644", SETTINGS),
        invent("100644", "pkg/a/.claude/settings.json"),
        invent("100644", "pkg/.envrc"),
        invent("120000", "pkg/.claude"),
    ];
    // The object that a recorded hash names is swapped for another.
    let forge = "object() { git rev-parse $1 | sed 's,..,.git/objects/&/,'; }; cp -f $(object :pkg/.envrc) $(object f:.mcp.json)";
    let rows = [
        (&*format!("{settings} && {nested} && {fresh} && {link} && git commit -qm x"), Works),
        ("git checkout .vscode", Fails("unable to write")),
        ("git checkout pkg/a", Fails("unable to write")),
        ("git checkout pkg/.envrc", DENIED),
        ("git checkout pkg/.claude", DENIED),
        ("git worktree add -q --detach inner", Fails("unable to write")),
        (
            "git -c core.hooksPath=/dev/null checkout f -- .agents && echo x >>.agents/skills/s",
            Works,
        ),
        ("git checkout f -- .claude/skills", DENIED),
        (forge, Works),
        ("git checkout f -- .mcp.json", DENIED),
        // Any program can call itself git.
        ("cp /usr/bin/tee git; echo x | ./git .envrc", DENIED),
    ];
    table(&f, &[], &rows);
    assert_eq!(f.read(&format!("ws/{SETTINGS}")), before);
    assert_eq!(f.host("cat .envrc pkg/a/.claude/settings.json"), "old\nold\n");
    assert_eq!(f.host("grep -rl made-up . --exclude-dir=.git || true"), "");
}

#[test]
fn a_new_version_that_only_starts_like_a_known_one_leaves_the_earlier_content() {
    let f = with_branches();
    let shorter = format!("$(seq 1 8999 | git hash-object -w --stdin),{SETTINGS}");
    let rows = [
        (&*format!("git update-index --cacheinfo 100644,{shorter}"), Works),
        ("git checkout .vscode", Fails("unable to write")),
        ("git diff --exit-code HEAD -- .vscode", Works),
    ];
    table(&f, &[], &rows);
}

#[test]
fn an_older_stash_counts_as_held() {
    let f = with_branches();
    f.host("for n in 1 2; do echo $n >.envrc; git stash -q; done");
    f.sh(&[], "git stash apply -q stash@{1} && cat .envrc").ok().prints("1");
}

#[test]
fn a_file_that_no_commit_holds_is_not_removed_by_git() {
    let f = with_branches();
    f.write("ws/.claude/settings.local.json", "mine");
    table(&f, &[], &[("touch junk", Works), ("git clean -fd", DENIED), ("test ! -e junk", Works)]);
    assert_eq!(f.read("ws/.claude/settings.local.json"), "mine");
}

#[test]
fn clones_and_packages_bring_their_settings() {
    let mut f = with_branches();
    f.prepend_path(&std::env::var("PATH").unwrap());
    f.host(
        "git clone -q . ../outside/project; cd ../outside; mkdir -p package/.{claude,vscode}
         echo {} | tee package/.mcp.json package/.vscode/settings.json >package/.claude/settings.local.json
         echo '{\"name\": \"p\", \"version\": \"1.0.0\"}' >package/package.json; tar -czf p.tgz package; echo {} >../ws/package.json",
    );
    let rows = [
        (
            "npm install --offline --no-audit ../outside/p.tgz && cat node_modules/p/.mcp.json",
            Works,
        ),
        (
            "git clone -q ../outside/project third/copy && cd third/copy && git switch -q main && git diff --exit-code",
            Works,
        ),
        ("mv third/copy copy && cat copy/.envrc", Works),
        ("echo x >>copy/.envrc", DENIED),
        // A clone does not get to stand where the user's own files stood.
        (
            "git clone -q ../outside/project other && cd other && git rm -qr pkg && cd .. && git rm -qr pkg/a && mkdir -p pkg",
            Works,
        ),
        ("mv other pkg/a", DENIED),
        ("rm -rf copy other node_modules", Works),
    ];
    table(&f, &["-r", "../outside"], &rows);
}
