//! Damage to the saved content costs only the files whose versions lie in the damaged part.

use super::live::with_agent;
use super::repositories::what_git_says;
use crate::support::{Fixture, listed};

const CONTENT: &str = "../state/sessions/*/runs/1/undo/content";

fn left_out(f: &Fixture) -> Vec<String> {
    listed(&f.json(&["undo"]), "left_out", &["path", "reason"])
}

#[test]
fn the_other_files_are_shown_and_taken_back() {
    let f = Fixture::new();
    f.host("echo old-a >a; echo old-b >b; echo old-c >c");
    f.sh(&[], "echo new-a >a; echo new-b >b; mv c moved; echo new-d >d").ok();
    f.host(&format!("sed -i 's/old-[ac]/XXXXX/; s/new-d/XXXXX/' {CONTENT}"));
    let diff = f.run(&["diff"]).ok().stdout;
    for part in ["a  (its saved copy is damaged", "-old-b\n+new-b\n", "+new-d\n"] {
        assert!(diff.contains(part) && !diff.contains("XXX"), "{diff}");
    }
    assert_eq!(left_out(&f), ["a damaged"]);
    assert_eq!(f.host("grep . *"), "a:new-a\nb:old-b\nc:old-c\n");
    f.run(&["redo"]).ok();
    assert_eq!(f.host("grep . *"), "a:new-a\nb:new-b\nd:new-d\nmoved:old-c\n");
}

#[test]
fn a_file_that_is_gone_or_empty_blocks_nothing() {
    for damage in ["rm", "truncate -s0"] {
        let f = Fixture::new();
        f.host("echo old >a; seq 100000 >large");
        f.sh(&[], "echo new | tee a b; rm large").ok();
        f.host(&format!("{damage} {CONTENT}"));
        for command in [&["show"][..], &["steps"], &["diff"], &["export", "--format", "html"]] {
            f.run(command).ok();
        }
        assert_eq!(left_out(&f), ["a damaged"]);
        assert_eq!(f.host("ls; cat a; tail -1 large"), "a\nlarge\nnew\n100000\n");
    }
}

#[test]
fn a_repository_does_not_go_back_in_part() {
    let (f, _upstream) = with_agent();
    f.host(
        "git init -q; git commit -q --allow-empty -m one; echo old >a; echo a >.git/info/exclude",
    );
    f.sh(&[], "git checkout -qb topic; git commit -q --allow-empty -m two; echo new >a").ok();
    let said = what_git_says(&f, ".");
    f.host(&format!("sed -i 's,ref: refs/heads/main,XXX: refs/heads/main,' {CONTENT}"));
    assert_eq!(left_out(&f), [".git damaged"]);
    assert_eq!([what_git_says(&f, "."), f.read("ws/a")], [said, "old\n".into()]);
}

#[test]
fn a_file_that_was_moved_and_changed_stays_if_its_original_is_damaged() {
    let f = Fixture::new();
    f.host("echo old-b >b");
    f.sh(&[], "mv b c; echo more >>c; touch d").ok();
    f.host(&format!("sed -i '0,/old-b/s//XXXXX/' {CONTENT}"));
    assert_eq!(left_out(&f), ["b damaged", "c only_copy"]);
    assert_eq!((&*f.read("ws/c"), f.exists("ws/d")), ("old-b\nmore\n", false));
}
