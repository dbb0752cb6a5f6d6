//! Someone goes on working after an undo was killed, and then runs it again.

use super::exactly::{cut_at, tree};
use super::live::with_agent;
use super::repositories::what_git_says;
use super::writers::{insert, rows, sql};
use crate::support::Fixture;

/// Kills `command` at its first call after which the shell's `condition` holds.
pub fn kill_once(f: &Fixture, command: &str, condition: &str) {
    for call in 1.. {
        assert!(cut_at(f, &[command], call), "{condition} never held");
        if f.host(&format!("if {condition}; then echo yes; fi")) == "yes\n" {
            return;
        }
        f.run(&[if command == "undo" { "redo" } else { "undo" }]).ok();
    }
}

pub const STAGED: &str = "ls -A | grep -q stockade-undo";

#[test]
fn a_renamed_file_that_was_too_large_to_save_is_never_lost() {
    // `z` is the first to go.
    for moment in [STAGED, "test ! -e z"] {
        let f = Fixture::new();
        let digest = f.host("head -c 5M /dev/urandom | tee big | sha256sum");
        f.sh(&["--undo-limit", "1M"], "mv big moved; touch z").ok();
        f.run(&["undo"]).ok();
        f.run(&["redo"]).ok();
        kill_once(&f, "undo", moment);
        f.host("echo new >big");
        f.run(&["undo"]).refuses("undo_conflict", "big");
        assert_eq!(f.host("sha256sum <moved; cat big"), format!("{digest}new\n"), "{moment}");
        f.run(&["undo", "--force"]).ok();
        assert_eq!(f.host("sha256sum <big; ls -A"), format!("{digest}big\n"), "{moment}");
    }
}

#[test]
fn the_staged_files_can_be_deleted_at_any_moment() {
    for script in
        ["mv a c", "mv b c; mv a b", "mv a c; mv b a; mv c b", "mv a c; mkdir a; mv c a/c"]
    {
        let f = Fixture::new();
        f.host("seq 3000 >a; seq 2 3000 >b; truncate -s 65M a; truncate -s 66M b");
        let state = || f.host("head -c 20K a b | cksum; stat -c %s a b; ls -A");
        let before = state();
        f.sh(&["--undo-limit", "1K"], script).ok();
        for call in 1.. {
            let was_cut = cut_at(&f, &["undo"], call);
            f.host("find . -name '.stockade-undo-*' -delete");
            f.run(&["undo"]).ok();
            assert_eq!(state(), before, "{script}: {call}");
            if !was_cut {
                break;
            }
            f.run(&["redo"]).ok();
        }
    }
}

#[test]
fn a_repository_that_was_used_meanwhile_stays_whole() {
    let commit = "echo u >u; git add u; git commit -qm mine";
    for (moment, outcome) in [(STAGED, "nothing was done"), ("test ! -e z", "only in part")] {
        let (f, _upstream) = with_agent();
        f.host("git init -q; seq 5 >a; git add a; git commit -qm one; echo '.stockade*' >>.git/info/exclude");
        f.sh(&[], "git checkout -qb topic; echo x >>a; git commit -qam two; touch z").ok();
        kill_once(&f, "undo", moment);
        let mine = f.host(&format!("{commit}; git rev-parse HEAD"));
        let git_says = || f.host("git branch; git log --oneline; git ls-files -s; git fsck 2>&1");
        let said = git_says();
        f.run(&["undo"]).refuses("undo_conflict", "refs/heads/topic").says(outcome);
        assert_eq!(git_says(), said);
        assert!(f.run(&["undo", "--force"]).ok().stdout.contains(mine.trim()));
        assert_eq!(f.host("git branch; git status -s"), "* main\n?? u\n");
    }
}

#[test]
fn a_new_repository_that_got_a_branch_meanwhile_stays_whole() {
    let (f, _upstream) = with_agent();
    f.sh(&[], "git init -q p; git -C p commit -q --allow-empty -m one; touch z").ok();
    kill_once(&f, "undo", "test ! -e z");
    f.host("git -C p branch mine");
    let said = what_git_says(&f, "p");
    f.run(&["undo"]).refuses("undo_conflict", "p/.git/refs/heads/mine");
    assert_eq!(what_git_says(&f, "p"), said);
}

#[test]
fn a_database_that_was_written_meanwhile_stays_whole() {
    // With and without a log that the run leaves.
    for (ending, moment) in
        [("os._exit(0)", STAGED), ("os._exit(0)", "test ! -e z"), ("db.close()", "test ! -e z")]
    {
        let f = Fixture::new();
        f.host(&sql("db.execute('pragma journal_mode=wal'); db.execute('create table t (x)')"));
        let checkpoint = "db.execute('pragma wal_checkpoint(truncate)')";
        let script = sql(&format!("{}; {checkpoint}; {}; {ending}", insert(30), insert(1)));
        f.sh(&[], &format!("{script}; touch z")).ok();
        kill_once(&f, "undo", moment);
        f.host(&sql(&format!("{}; os._exit(0)", insert(1))));
        f.run(&["undo"]).refuses("undo_conflict", "dev.db-wal");
        assert_eq!(rows(&f), "ok 32\n");
    }
}

#[test]
fn what_a_redo_had_to_leave_can_still_be_redone() {
    let f = Fixture::new();
    f.host("echo old | tee a z");
    f.sh(&[], "echo agent >a; rm z").ok();
    let left = tree(&f, "ws");
    f.run(&["undo"]).ok();
    kill_once(&f, "redo", "test ! -e z");
    f.host("echo mine >a");
    f.run(&["redo"]).refuses("undo_conflict", "only in part");
    assert_eq!(f.read("ws/a"), "mine\n");
    f.run(&["redo", "--force"]).ok();
    assert_eq!(tree(&f, "ws"), left);
}
