//! Undo puts git back as it was, and orphans nobody's commit without a word.

use super::left_out;
use super::live::{Agent, with_agent};
use crate::support::{Fixture, listed};

const HISTORY: &str = "git init -q; printf 'logs/\\n*.pack\\nbuild/\\n' >.gitignore; mkdir build; seq 5 | tee file build/kept >other
    git add -f .; git commit -qm one; git checkout -qb topic; sed -i s/3/topic/ file; git commit -qam two; git checkout -q main
    sed -i s/3/main/ file; git commit -qam three; git gc -q; echo stashed >>other; git stash -q; echo loose >new; git add new
    git commit -qm four; echo staged >>new; git add new; echo unstaged >>other";

pub fn what_git_says(f: &Fixture, dir: &str) -> String {
    f.host(&format!(
        "cd {dir}; git status; git diff --cached; git diff-files -p; git log --all --format='%H %d'; git stash list
         git reflog --all; git worktree list; git fsck --no-progress 2>&1 | sort"
    ))
}

#[test]
fn git_says_what_it_said_before_the_run_and_after_redo_what_it_said_after() {
    let (f, _upstream) = with_agent();
    f.host(HISTORY);
    let before = what_git_says(&f, ".");
    for script in [
        "git commit -qam mine; git tag v1; git branch -D topic",
        "git stash -q; git checkout -q topic; git checkout -qb new; git stash clear",
        "git commit -qam mine; ! git rebase topic; test -d .git/rebase-merge",
        "git reset -q --hard HEAD~2; git branch -D topic; git stash drop; git reflog expire --expire=now --all; git gc -q --prune=now",
        "git commit -qam mine; rm -rf .git/objects .git/refs .git/packed-refs .git/HEAD .git/index .git/logs build; mkdir .git/objects .git/refs; git init -q",
        "git worktree add -q --no-checkout inner topic; git -C inner commit -q --allow-empty -m mine; git remote add up https://example.com/r",
    ] {
        f.sh(&[], &format!("set -e; {script}")).ok();
        assert_eq!(left_out(&f), [""; 0], "{script}");
        let after = what_git_says(&f, ".");
        assert!(!f.run(&["diff"]).ok().stdout.contains(" b/.git/"));
        // An editor does this all the time, and it rewrites the index.
        f.host("touch file; GIT_OPTIONAL_LOCKS=1 git status");
        f.run(&["undo"]).ok();
        assert_eq!(what_git_says(&f, "."), before, "{script}");
        f.run(&["redo"]).ok();
        assert_eq!(what_git_says(&f, "."), after, "{script}");
        f.run(&["undo"]).ok();
        assert_eq!(what_git_says(&f, "."), before, "{script}");
    }
}

#[test]
fn a_removed_repository_comes_back_or_the_summary_says_that_it_cannot() {
    let (f, _upstream) = with_agent();
    f.host(HISTORY);
    let before = what_git_says(&f, ".");
    f.run(&["run", "sh", "-c", "rm -rf .git; test ! -e .git/HEAD"]).ok().says("takes them back");
    assert_eq!(f.json(&["undo"])["restored"], serde_json::json!([".git"]));
    assert_eq!(what_git_says(&f, "."), before);

    let out = f.run(&["run", "--undo-limit", "0", "sh", "-c", "rm -rf .git; true"]).ok();
    assert!(!out.says("no undo     .git (").stderr.contains("takes them back"));
}

#[test]
fn a_linked_worktree_is_put_back_with_its_git_directory_outside() {
    let (f, _upstream) = with_agent();
    f.host(&format!("cd ../outside; {HISTORY}; git worktree add -q ../ws topic"));
    let before = [".", "../outside"].map(|dir| what_git_says(&f, dir));
    f.sh(&[], "set -e; echo x >>build/kept; git commit -qam mine; git checkout -qb new; echo y >>file; git stash -q").ok();
    assert!(f.run(&["diff"]).ok().stdout.contains("+++ b/build/kept"));
    f.run(&["undo"]).ok();
    assert_eq!([".", "../outside"].map(|dir| what_git_says(&f, dir)), before);
}

#[test]
fn a_tracked_file_is_covered_in_an_ignored_directory_with_every_kind_of_index() {
    for index in ["--index-version 2", "--index-version 4", "--split-index"] {
        for format in ["sha1", "sha256"] {
            let f = Fixture::new();
            f.host(&format!(
                "git init -q --object-format={format}; echo vendor >.gitignore; mkdir -p vendor/{{deep/er,cache}}
                 echo 1 | tee vendor/deep/er/{{edited,removed}} vendor/cache/other later; git add -f vendor/deep; git add -N later
                 git update-index {index}"
            ));
            f.sh(&[], ": >.git/index; echo 2 | tee vendor/deep/er/edited vendor/cache/other; rm vendor/deep/er/removed").ok();
            let listed = listed(&f.json(&["diff"]), "files", &["kind", "path", "lines_removed"]);
            assert_eq!(
                listed,
                ["modified vendor/deep/er/edited 1", "deleted vendor/deep/er/removed 1"]
            );
            f.run(&["undo"]).ok();
            assert_eq!(f.host("cat vendor/deep/er/* vendor/cache/other"), "1\n1\n2\n");
        }
    }
}

#[test]
fn the_users_commits_are_never_orphaned_without_a_word() {
    let (f, _upstream) = with_agent();
    f.host(HISTORY);
    let mut agent = Agent::start(&f, &[]);
    agent.does("git commit -qam first");
    let between = f.host("git commit -q --allow-empty -m between; git rev-parse HEAD");
    agent.does("git commit -q --allow-empty -m second");
    agent.end();
    let later = f.host("git commit -q --allow-empty -m later; git rev-parse HEAD");
    let left = what_git_says(&f, ".");
    f.run(&["undo"]).refuses("undo_conflict", between.trim()).says(later.trim());
    assert_eq!(what_git_says(&f, "."), left);
    let said = f.run(&["undo", "--force"]).ok().stdout;
    assert!(said.contains(&format!("orphaned      commit {}", later.trim())), "{said}");
    assert_eq!(
        f.host(&format!("git fsck >&2; git log -4 --format=%s {later}")),
        "later\nsecond\nbetween\nfirst\n"
    );
    f.run(&["redo"]).ok();
    assert_eq!(what_git_says(&f, "."), left);
}

#[test]
fn the_objects_that_someone_else_built_on_stay() {
    let (f, _upstream) = with_agent();
    f.host(&format!("{HISTORY}; git worktree add -q ../outside/other topic"));
    f.sh(&[], "set -e; echo same >made; git add made; git commit -qm kept; echo gone >made; git commit -qm gone made").ok();
    let gone = f.host("git rev-parse HEAD");
    f.host("git branch mine HEAD~; cd ../outside/other; echo gone >copy; git add copy");
    f.run(&["undo"]).ok();
    let shown = f.host("git fsck --no-dangling 2>&1; git log -1 --format=%s; git show mine:made; git -C ../outside/other show :copy");
    assert_eq!(shown, "four\nsame\ngone\n");
    f.host(&format!("! git cat-file -e {gone}"));
}

#[test]
fn no_step_brings_back_a_rebase_that_would_run_a_command() {
    let (f, _upstream) = with_agent();
    f.host(&format!("{HISTORY}; git commit -qam five"));
    let before = what_git_says(&f, ".");
    let mut agent = Agent::start(&f, &[]);
    agent.asks().does("! git rebase -x 'touch ran' topic").asks().does("git rebase --abort");
    agent.end();
    f.run(&["undo", "--from-step", "2"]).ok();
    let todo = f.read("ws/.git/rebase-merge/git-rebase-todo");
    assert!(
        todo.contains("# exec touch ran") && !todo.lines().any(|it| it.starts_with("exec")),
        "{todo}"
    );
    f.run(&["undo", "--force"]).ok();
    assert_eq!(what_git_says(&f, "."), before);

    f.sh(&[], "! git rebase -x 'touch ran' topic").ok();
    f.run(&["undo"]).ok();
    assert_eq!(what_git_says(&f, "."), before);
}
