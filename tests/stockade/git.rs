//! Git works with no flags, and what git would later run stays out of the agent's hands.

use serde_json::json;

use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, Who};

/// A repository at `main`, with a submodule, and a git identity that only the fixture's HOME has.
fn with_repository() -> Fixture {
    let f = Fixture::of(Who::User);
    f.write("home/.gitconfig", "[user]\nname = Fixture\nemail = fixture@example.test\n[protocol \"file\"]\nallow = always\n");
    f.host(
        "cd ..; for name in library main; do git init -qb trunk $name; echo 1 >$name/file; git -C $name add .; git -C $name commit -qm one; done
         cd main; git submodule -q add ../library libs/one; git commit -qm two; git pack-refs --all",
    );
    f
}

const WORK: &str = "set -e; git checkout -qb topic; echo 2 >new; git add new; git commit -qm topic; git branch other HEAD~
    git checkout -q other; echo 3 >>file; git stash -qu; git stash pop -q; git commit -qam other
    git rebase -q other topic; git branch -qD other; git pack-refs --all; git repack -qd; git log -1 --format='%an <%ae> %s'";

#[test]
fn a_repository_takes_commits_and_a_rebase_and_keeps_its_hooks_and_config() {
    let f = with_repository();
    f.host("cd ../main; mkdir scripts .husky; echo : | tee scripts/hook >.husky/pre-push; ln -s ../../scripts/hook .git/hooks/pre-push
            git config core.hooksPath .husky/_; git config include.path ../team.gitconfig; git worktree add -q --detach inner");
    f.host("cd ../main; echo inner >>.git/info/exclude; git add -A; git commit -qm three");
    f.sh(&["-C", "../main"], WORK).ok().prints("Fixture <fixture@example.test> topic");
    let sensitive = [
        ".git/hooks/pre-commit",
        ".git/config",
        ".git/commondir",
        ".git/config.worktree",
        "scripts/hook",
        ".husky/pre-commit",
        "team.gitconfig",
        ".git/modules/libs/one/config",
        ".git/modules/libs/one/hooks/x",
        "libs/one/.git",
        ".git/worktrees/inner/commondir",
        "inner/.git",
    ];
    let commands = sensitive.map(|path| format!("echo x >>{path}"));
    let mut rows: Vec<_> = commands.iter().map(|command| (command.as_str(), DENIED)).collect();
    rows.extend([
        ("echo x >>.git/description && echo x >>scripts/other && mv file old", Works),
        ("mv .git old-git", DENIED),
        ("git config core.fsmonitor x", DENIED),
        ("cd libs/one && git commit -q --allow-empty -m x", Works),
    ]);
    table(&f, &["-C", "../main"], &rows);
    assert_eq!(f.json(&["show", "-C", "../main"])["new_repositories"], json!([]));
}

#[test]
fn a_linked_worktree_takes_commits_and_the_main_checkout_stays_unwritable() {
    let f = with_repository();
    f.host("cd ..; rmdir ws; git -C main worktree add -q ../ws");
    f.sh(&[], WORK).ok().prints("Fixture <fixture@example.test> topic");
    let shut = [
        "../main/file",
        "../main/.git/hooks/pre-commit",
        "../main/.git/config",
        "../main/.git/HEAD",
        "../main/.git/worktrees/ws/commondir",
        ".git",
    ];
    let commands = shut.map(|path| format!("echo x >>{path}"));
    let mut rows = vec![("echo x >>file", Works)];
    rows.extend(commands.iter().map(|command| (command.as_str(), DENIED)));
    table(&f, &[], &rows);
    let commit = "git commit -q --allow-empty -m x";
    table(&f, &["--enforcement", "landlock"], &[(commit, Works), (&commands[1], DENIED)]);
    table(&f, &["--policy", "read-only"], &[("git log -1", Works), (commit, DENIED)]);
}

#[test]
fn a_submodule_as_the_workspace_takes_commits() {
    let f = with_repository();
    let rows = [
        ("git checkout -qb topic && git commit -q --allow-empty -m x", Works),
        ("git config a.b c", DENIED),
        ("echo x >../../file", DENIED),
        ("cat ../../.git/config", DENIED),
    ];
    table(&f, &["-C", "../main/libs/one"], &rows);
}

#[test]
fn a_pointer_that_is_not_returned_earns_no_grant() {
    let f = with_repository();
    f.host("git -C ../main worktree add -q ../elsewhere");
    let main = f.at("main/.git");
    for plant in [
        format!("echo 'gitdir: {main}' >.git"),
        format!("echo 'gitdir: {main}/worktrees/elsewhere' >.git"),
        format!("ln -s {main} .git"),
        format!(
            "mkdir fake; echo {main} >fake/commondir; echo $PWD/.git >fake/gitdir; echo 'gitdir: fake' >.git"
        ),
    ] {
        f.host(&plant);
        let rows = [
            ("touch own && cat own", Works),
            ("cat ../main/.git/HEAD", DENIED),
            ("touch ../main/.git/refs/x", DENIED),
        ];
        table(&f, &[], &rows);
        f.host("rm -rf .git fake");
    }
}

#[test]
fn the_agent_can_make_repositories_and_the_receipt_points_them_out() {
    let f = with_repository();
    let script = "git init -q && git config user.name a && git clone -q ../library vendor/copy && git init -q --bare bare.git";
    f.run(&["run", "-r", "../library", "bash", "-c", script])
        .ok()
        .says("read its settings files before you work in it");
    assert_eq!(f.receipt()["new_repositories"], json!([".", "bare.git", "vendor/copy"]));
    assert_eq!(f.denials(), [""; 0]);
}

#[test]
fn a_planted_pointer_earns_nothing_above_the_workspace() {
    let f = with_repository();
    f.host("mkdir -p ../outside/{objects,refs,worktrees/t} ../main/sub");
    f.sh(
        &["-C", "../outside/worktrees/t"],
        "echo 'gitdir: .' >.git; echo ../.. >commondir; echo .git >gitdir",
    )
    .ok();
    table(
        &f,
        &["-C", "../outside/worktrees/t"],
        &[("touch x && ls", Works), ("touch ../../refs/x", DENIED), ("ls ../..", DENIED)],
    );
    f.host("cd ../main; echo 'gitdir: ..' >sub/.git; printf '[core]\\nworktree = sub\\n' >config");
    table(&f, &["-C", "../main/sub"], &[("touch x", Works), ("touch ../x", DENIED)]);
}

#[test]
fn worktrees_inside_a_bare_repository_cannot_write_each_other() {
    let f = with_repository();
    f.host("git clone -q --bare ../library ../bare.git; cd ../bare.git; git worktree add -q one; git worktree add -q two");
    let rows = [
        ("git commit -q --allow-empty -m x", Works),
        ("echo x >../two/file", DENIED),
        ("echo x >../worktrees/two/index", DENIED),
    ];
    table(&f, &["-C", "../bare.git/one"], &rows);
}

#[test]
fn hooks_are_protected_wherever_they_are_named_and_in_each_granted_repository() {
    let f = with_repository();
    f.host("git config --global core.hooksPath .githooks; mkdir ../main/.githooks ../main/sub");
    let rows = [
        ("touch ../x ../../library/x", Works),
        ("touch ../.git/hooks/x", DENIED),
        ("touch ../.githooks/x", DENIED),
        ("touch ../../library/.git/hooks/x", DENIED),
    ];
    table(&f, &["-C", "../main/sub", "-w", "..", "-w", "../../library"], &rows);
}

#[test]
fn hooks_are_protected_behind_deep_includes_and_from_a_subdirectory() {
    let f = Fixture::new();
    // Every file includes itself many times over, as an agent could make one do.
    f.host(
        "git init -q; mkdir -p front/.husky/_; git config include.path 1; cd .git
         for n in {1..8}; do { echo [include]; yes path=$n | head -300; echo path=$((n + 1)); } >$n; done
         echo '[core] hooksPath = front/.husky/_' >9",
    );
    table(&f, &[], &[("touch front/file", Works), ("touch front/.husky/pre-commit", DENIED)]);
    let (file, hook) = (("touch file", Works), ("touch .husky/pre-commit", DENIED));
    table(&f, &["-C", "front"], &[file, hook, ("mkdir .git", Works)]);
    table(&f, &["-C", "front"], &[file, hook]);
}

#[test]
fn includes_that_never_end_do_not_hold_up_the_next_launch() {
    let f = Fixture::new();
    let plant = "mkdir .git; cd .git; echo [include] >config; for n in {1..30}; do ln -s . $n; echo path=$n/config >>config; done";
    f.host(plant);
    table(&f, &[], &[("touch file", Works), ("touch .git/config", DENIED)]);
}
