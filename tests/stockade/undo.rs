//! `diff` and `undo`.

mod costs;
mod damaged;
mod earlier;
mod exactly;
mod interleaved;
mod live;
mod protected;
mod repositories;
mod resumed;
mod steps;
mod used_since;
mod writers;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{Fixture, Who, files_in, listed, text};
use exactly::tree;

fn left_out(f: &Fixture) -> Vec<String> {
    listed(&f.receipt(), "undo_left_out", &["path", "reason", "files"])
}

#[test]
fn the_patch_is_one_that_git_applies_and_does_not_follow_later_edits() {
    let f = Fixture::new();
    f.host(
        r"seq 20 >edited; echo gone >gone; seq 5 >old; echo x >mode; ln -s edited link; echo t >turned
        printf 'no end' >'with space'; printf 'a\r\nb\r\n' >dos; cp -a . ../before",
    );
    let script = r#"sed -i s/^10$/ten/ edited; rm gone; mkdir d; mv old d/new; chmod +x mode; ln -sf gone link
        ln -sf mode turned; printf ' yet' >>'with space'; printf 'c\r\n' >>dos; : >empty; printf '\tx\n' >$'odd"\nname'"#;
    f.sh(&[], script).ok();
    let after = tree(&f, "ws");
    f.write("ws/edited", "later");
    f.run(&["diff"]).ok();
    let shown = f.run(&["diff"]).ok().stdout;
    assert!(
        shown.contains("@@ -7,7 +7,7 @@\n 7\n 8\n 9\n-10\n+ten\n 11\n") && shown.contains("+\tx\n"),
        "{shown}"
    );
    f.run(&["diff", "-o", "../patch"]).ok().prints("");
    assert_eq!(f.read("patch"), shown.replace("# modified mode  (mode 644 to 755)\n", ""));
    f.host("cd ../before; git apply ../patch");
    assert_eq!(tree(&f, "before"), after);
    let stat = f.run(&["diff", "--stat"]).ok().stdout;
    for line in ["renamed  old -> d/new\n", "modified edited  +1 -1\n", "mode  (mode 644 to 755)\n"]
    {
        assert!(stat.contains(line), "{stat}");
    }
    assert_eq!(
        listed(&f.json(&["diff"]), "files", &["kind", "path"])[..2],
        ["renamed d/new", "modified dos"]
    );
}

#[test]
fn the_agents_text_stays_text_in_a_diff() {
    let f = Fixture::new();
    f.write("ws/file", "::error::old\nb\n");
    f.sh(&[], r"printf '\033]0;title\a\r::error::new ##[group]\n' >>file; echo x >$'\e[2J\n::error::name'; printf '\0' >binary").ok();
    for args in [&["diff"][..], &["diff", "--stat"], &["diff", "--json"], &["undo", "--dry-run"]] {
        let shown = f.run(args).ok().stdout;
        assert!(
            shown.contains("name")
                && !shown.contains(['\x1b', '\r', '\x07', '\0'])
                && !shown.contains("##["),
            "{shown}"
        );
        assert!(!shown.lines().any(|line| line.trim_start().starts_with("::")), "{shown}");
    }
}

#[test]
fn a_file_that_changed_after_the_run_needs_force() {
    let f = Fixture::of(Who::User);
    f.host("echo one >edited; echo one >deleted; echo one >other; mkdir dir; echo one >dir/file");
    let before = tree(&f, "ws");
    let script =
        "echo two | tee edited other made; rm deleted dir/file; mkdir new; echo x >new/file";
    for (later, path) in [
        ("touch -r edited ../time; echo TWO >edited; touch -r ../time edited", "edited"),
        ("rm edited", "edited"),
        ("chmod +x made", "made"),
        ("echo mine >deleted", "deleted"),
        ("rmdir dir", "dir/file"),
    ] {
        f.sh(&[], script).ok();
        f.host(later);
        let edited = tree(&f, "ws");
        f.run(&["undo"]).refuses("undo_conflict", path);
        assert_eq!(f.json(&["undo", "--dry-run"])["conflicts"], json!([path]));
        assert_eq!(tree(&f, "ws"), edited);
        let mine = std::fs::read(f.path("ws").join(path)).ok();
        let aside = f.json(&["undo", "--force"])["set_aside"].clone();
        assert_eq!(std::fs::read(format!("{}/{path}", text(&aside))).ok(), mine);
        assert_eq!(tree(&f, "ws"), before);
    }
    f.sh(&[], script).ok();
    f.host("touch edited; echo mine >new/mine");
    assert_eq!(f.json(&["undo"])["not_empty"], json!(["new"]));
    assert_eq!([f.read("ws/edited"), f.read("ws/new/mine")], ["one\n", "mine\n"]);
    f.run(&["undo"]).ok();
}

#[test]
fn a_link_that_replaces_a_directory_later_is_not_followed() {
    let f = Fixture::new();
    f.host("mkdir dir; echo one >dir/file");
    f.sh(&[], "echo two >dir/file; echo two >dir/new").ok();
    f.host("mv dir/* ../outside; rmdir dir; ln -s ../outside dir");
    f.run(&["undo"]).refuses("undo_conflict", "dir/file");
    f.run(&["undo", "--force"]).refuses("undo_incomplete", "dir/file");
    assert_eq!([f.read("outside/file"), f.read("outside/new")], ["two\n", "two\n"]);
}

#[test]
fn ignored_output_is_left_out_by_the_rules_from_before_the_run() {
    let f = Fixture::new();
    f.host(r"git init -q; printf 'build/\n*.o\n.env\n' >.gitignore; mkdir build src; echo A=secret >.env; echo 1 | tee build/old src/main");
    let script = "echo '*' | tee .gitignore src/.gitignore; echo 2 | tee build/old build/new src/main src/main.o src/new .git/note; rm .env";
    f.sh(&[], script).ok();
    assert_eq!(left_out(&f), ["build ignored 2", "src/main.o ignored 1"]);
    let diff = f
        .run(&["diff", "--unredacted"])
        .ok()
        .says("left out: build (2 files, ignored by git)")
        .stdout;
    assert!(
        diff.contains("deleted  .env") && !diff.contains("secret") && !diff.contains("b/build"),
        "{diff}"
    );
    assert!(f.run(&["undo"]).ok().stdout.contains("src/main.o (ignored by git)"));
    let contents = ["src/main", ".env", "build/old"].map(|name| f.read(&format!("ws/{name}")));
    assert_eq!(contents, ["1\n", "A=secret\n", "2\n"]);
    assert!(!f.exists("ws/.git/note"));
    assert_eq!(files_in(f.path("ws/src")), ["main", "main.o"]);

    let before = tree(&f, "ws");
    f.sh(&["--undo-all"], "echo 3 >build/old; git add -f build").ok();
    assert_eq!(left_out(&f), [""; 0]);
    f.run(&["undo"]).ok();
    assert_eq!(tree(&f, "ws"), before);
}

#[test]
fn the_space_is_capped_and_what_was_not_saved_is_never_removed() {
    let f = Fixture::new();
    f.host("echo build >.gitignore; mkdir build; for f in edited moved both build/kept untouched; do head -c 200K /dev/urandom >$f; done; echo 1 >small");
    let moved = f.read_bytes("ws/moved");
    let script = "echo x >>edited; mv moved away; mv both elsewhere; echo x >>elsewhere; mv build/kept .; echo 2 >small";
    f.sh(&["--undo-limit", "100K"], script).ok();
    let expected = [
        "both over_limit 1",
        "build ignored 1",
        "edited over_limit 1",
        "elsewhere only_copy 1",
        "kept only_copy 1",
    ];
    assert_eq!(left_out(&f), expected);
    let saved = f.host("cat ../state/sessions/*/runs/1/undo/content");
    assert_eq!(saved, "1\n2\n");
    f.run(&["undo"]).ok();
    assert_eq!(
        files_in(f.path("ws")),
        [".gitignore", "edited", "elsewhere", "kept", "moved", "small", "untouched"]
    );
    assert_eq!((f.read_bytes("ws/moved"), f.read("ws/small")), (moved, "1\n".into()));
    f.sh(&["--undo-limit", "lots"], "true").refuses("invalid_arguments", "--undo-limit");
}

#[test]
fn a_hard_link_outside_the_workspace_needs_no_undoing() {
    let f = Fixture::new();
    f.host("echo 1 >shared; ln shared ../outside/shared");
    f.sh(&[], "echo 2 >shared").ok();
    assert_eq!(left_out(&f), [""; 0]);
    f.run(&["undo"]).ok();
    assert_eq!([f.read("ws/shared"), f.read("outside/shared")], ["1\n"; 2]);
}

#[test]
fn what_a_closed_directory_hides_needs_force() {
    let f = Fixture::of(Who::User);
    f.host("mkdir dir; echo 1 | tee dir/edited dir/deleted");
    let before = tree(&f, "ws");
    f.sh(&[], "echo 2 | tee dir/edited dir/new; rm dir/deleted; chmod 0 dir").ok();
    assert!(f.run(&["diff"]).ok().stdout.contains("dir/edited"));
    f.run(&["undo"]).refuses("undo_conflict", "dir/new");
    f.run(&["undo", "--force"]).ok();
    assert_eq!(tree(&f, "ws"), before);
    f.run(&["redo"]).ok();
    assert_eq!(
        f.host("stat -c %a dir; chmod 700 dir; grep -r . dir | sort"),
        "0\ndir/edited:2\ndir/new:2\n"
    );
}

#[test]
fn runs_are_undone_latest_first_and_outside_the_workspace_too() {
    let f = Fixture::new();
    f.host("echo 0 | tee file ../outside/file");
    f.sh(&["-w", "../outside"], "echo $RANDOM$$ | tee file ../outside/file").ok();
    f.run(&["resume"]).ok();
    f.run(&["undo", "--run", "1"]).refuses("undo_conflict", "Undo any later run first");
    f.run(&["undo"]).ok();
    assert!(f.run(&["undo"]).ok().stdout.contains("add --run 1"));
    f.run(&["undo", "--run", "1"]).ok();
    assert_eq!([f.read("ws/file"), f.read("outside/file")], ["0\n", "0\n"]);
}

#[test]
fn a_killed_run_is_undone_but_not_what_was_done_before_it_was_recovered() {
    let f = Fixture::new();
    f.host("echo 1 | tee edited twice");
    let mut run = f.start(&["run", "bash", "-c", "echo 2 | tee edited twice; sleep 100"]);
    assert_eq!(run.line(), "2");
    crate::support::eventually("both are written", || f.read("ws/twice") == "2\n");
    f.run(&["undo"]).refuses("session_busy", "running");
    run.signal(Signal::SIGKILL);
    run.finish();
    let journal = || f.host("cat ../state/sessions/*/runs/1/journal.jsonl");
    crate::support::eventually("the keeper is done", || journal().contains("supervisor_lost"));
    f.host(
        "until [ twice -nt ../state/sessions/*/runs/1/journal.jsonl ]; do echo mine >twice; done",
    );
    assert_eq!(f.json(&["undo", "--dry-run"])["conflicts"], json!(["twice"]));
    f.run(&["undo", "--force"]).ok();
    assert_eq!([f.read("ws/edited"), f.read("ws/twice")], ["1\n", "1\n"]);
}

#[test]
fn a_damaged_index_or_an_unwatched_run_changes_nothing() {
    let f = Fixture::new();
    f.host("echo 1 | tee a b");
    f.sh(&[], "echo 2 >a; echo 2 >b; echo 2 >c").ok();
    let after = tree(&f, "ws");
    f.host("cd ../state/sessions/*; rm -r spare; sed -i '$d' runs/1/undo/index.jsonl");
    f.run(&["undo"]).refuses("store_failure", "not as the run left it");
    assert_eq!(tree(&f, "ws"), after);
    f.sh(&["--enforcement", "landlock"], "echo 3 >a").ok();
    for command in ["diff", "undo"] {
        f.run(&[command]).refuses("undo_unavailable", "--enforcement full");
    }
}

#[test]
fn what_may_be_all_that_is_left_of_an_unsaved_file_is_set_aside() {
    let f = Fixture::new();
    f.host("echo data/ >.gitignore; mkdir -p data/{db/empty,tree}; echo one | tee data/{x,y,tree/z}; echo two >config; ln -s x out");
    let script = "cp data/x x; rm data/x; mv data/y config; mv data/db db";
    f.run(&["run", "bash", "-c", script]).ok().says("no undo     data (");
    let aside = f.json(&["undo"])["set_aside"].clone();
    assert_eq!(files_in(text(&aside)), ["config", "x"]);
    assert!(!f.exists("ws/x") && f.exists("ws/db/empty"));

    f.sh(&[], "rm out; mv data/tree out").ok();
    f.run(&["undo", "--force"]).refuses("undo_incomplete", "out: Directory not empty");
    f.host("mv out data/tree");
    f.run(&["undo"]).ok();
    assert_eq!(
        f.host("readlink out; cat data/tree/z; ls -A"),
        "x\none\n.gitignore\nconfig\ndata\ndb\nout\n"
    );
}

#[test]
fn a_large_rename_leaves_room_and_its_later_edit_blocks_nothing() {
    let f = Fixture::new();
    f.host("mkdir assets; for f in assets/{1..4} main; do head -c 30K /dev/urandom >$f; done");
    let before = tree(&f, "ws");
    f.sh(&["--undo-limit", "120K"], "mv assets media; echo x >main").ok();
    f.run(&["undo"]).ok();
    assert_eq!(tree(&f, "ws"), before);
    f.sh(&["--undo-limit", "40K"], "mv assets/1 away; echo x >main").ok();
    f.host("echo mine >>away");
    let report = f.json(&["undo", "--force"]);
    assert_eq!(
        (listed(&report, "left_out", &["path"]), &report["restored"]),
        (vec!["assets/1".into()], &json!(["main"]))
    );
    assert_eq!(files_in(text(&report["set_aside"])), ["away", "main"]);
}

#[test]
fn indirect_changes_are_taken_back_and_build_tools_notice() {
    let f = Fixture::of(Who::Root);
    f.host("echo vendor/ >.gitignore; mkdir vendor dir; echo good | tee source in; touch -d 2020-01-01 in");
    let before = tree(&f, "ws");
    f.sh(&[], "ln source vendor/source; echo bad >>vendor/source; rm vendor/source; sed -i.bak s/good/bad/ in; chmod 775 dir").ok();
    assert!(f.run(&["diff", "--stat"]).ok().stdout.contains("modified source"));
    f.host("chmod 700 dir");
    assert_eq!(f.json(&["undo", "--dry-run"])["conflicts"], json!(["dir"]));
    f.run(&["undo", "--force"]).ok();
    assert_eq!(tree(&f, "ws"), before);
    f.host("[ ! in -ot .gitignore ]");
}
