//! A patch is exact, or it is refused. Git itself says what the run left.

use serde_json::json;

use crate::support::{Fixture, Out, text};

const SECRET: &str = "nightly-plum-orchard";

/// A repository with what `set_up` makes committed, and a copy of it in `before`.
fn repository(init: &str, set_up: &str) -> Fixture {
    let f = Fixture::new();
    f.host(&format!(
        "git init -q {init}; git config user.name a; git config user.email a@example.test
         {set_up}
         git add -A; git commit -q --allow-empty -m first; git clone -q . ../before"
    ));
    f
}

fn export(f: &Fixture, more: &[&str]) -> Out {
    f.run(&[&["export", "-o", "../out.patch"], more].concat())
}

#[track_caller]
fn assert_gives_the_workspace(f: &Fixture) {
    let applied = f.host("cd ../before; git apply ../out.patch; git add -Af; git ls-files -s");
    assert_eq!(applied, f.host("git add -A; git ls-files -s"));
}

#[test]
fn a_patch_has_every_kind_of_change_that_git_tracks() {
    for format in ["sha1", "sha256"] {
        let f = repository(
            &format!("--object-format={format}"),
            r"seq 20 >text; printf '\0a' | tee changed gone moved mode to-link to-text >/dev/null
            printf 'caf\xe9\n' >latin; printf 'a\r\n' >dos; ln -s text link; ln -s text to-file
            mkdir dir; echo 1 >dir/file; echo 2 >to-dir; echo 3 >emptied; seq 700000 >large
            printf '%s\n' build/ '*.log' >.gitignore; echo 0 >old.log; echo 0 >private.log",
        );
        let script = r#"set -e; sed -i s/^10$/ten/ text large; printf '\0b' >>changed; rm gone
            git add -A; git commit -qm half
            mv moved 'moved é'; chmod +x mode; ln -sf text to-link; echo now >to-text; : >emptied
            printf '\xe9\n' >>latin; printf 'b\r\n' >>dos; ln -sf $'\xff' link; rm to-file; printf '\0' >to-file
            rm -r dir to-dir; echo 4 >dir; mkdir to-dir; echo 5 >to-dir/file; : >empty; mkfifo pipe
            for n in 0 1 3 4 5 51 52 53 200; do { printf '\0'; seq 99 | gzip -n | head -c $n; } >$'new\t'$n; done
            seq 300000 | gzip -n >big.gz; echo 1 | tee -a old.log private.log new.log >/dev/null
            mkdir build cache; echo 6 | tee build/{forced,plain,out} cache/x >/dev/null; mv build/out built
            echo cache/ >>.gitignore; git add -f build/forced new.log old.log; git commit -qm rest"#;
        f.sh(&[], script).ok();
        export(&f, &[]).ok().says("not in the patch: files that git ignores: 2");
        assert_gives_the_workspace(&f);
        assert!(f.read("out.patch").contains("\n-10\n+ten\n"));
        assert_eq!(f.run(&["diff", "-o", "-"]).ok().stdout, f.read("out.patch"));
    }
}

#[test]
fn the_paths_start_at_the_top_of_the_repository() {
    let f = repository("", "mkdir app; echo 1 >app/file; echo '*.log' >.gitignore");
    let script = r"echo 2 >file; printf '\0' >new; echo 3 >a.log; echo 4 >../../outside/file";
    f.sh(&["-C", "app", "-w", &f.at("outside")], script).ok();
    export(&f, &["-C", "app"]).ok().says("outside/file (outside the project)");
    assert_gives_the_workspace(&f);
}

#[test]
fn work_that_is_elsewhere_is_named() {
    let f = repository("", "echo 1 >file");
    let script = "set -e; git switch -qc aside; echo 2 >file; git commit -qam aside; git switch -q -
        echo 3 >file; git stash -q; git worktree add -q --detach copy; echo 4 >file; git commit -qam here";
    f.sh(&[], script).ok();
    let said = export(&f, &[]).ok().stderr;
    let named = ["only in refs/heads/aside", "only in refs/stash", "copy (another worktree)"];
    assert!(said.lines().count() == 3 && named.iter().all(|it| said.contains(it)), "{said}");
    f.host("git worktree remove copy");
    assert_gives_the_workspace(&f);
}

#[test]
fn a_known_secret_withholds_the_patch_and_a_shape_does_not() {
    let mut f =
        repository("", &format!("{{ echo {SECRET}; seq 9; }} >had; printf '\\0{SECRET}' >had.bin"));
    f.set("VALUE", SECRET);
    f.set("LINES_OF", "a1\nb2\nc3\nd4");
    let options = ["--env", "VALUE", "--env", "LINES_OF"];
    for (script, named) in [
        ("echo $VALUE >file", "file (the value of VALUE)"),
        (r"printf '\0\\%s' $VALUE >file", "file (the value of VALUE)"),
        ("echo $VALUE | iconv -t utf-16 >file", "file (the value of VALUE)"),
        (
            "{ head -c 982035 /dev/zero | tr '\\0' x; printf '\\0%01000d' 0; echo $VALUE; } >file",
            "file",
        ),
        ("echo ${VALUE//-/%2D} >file", "file (the value of VALUE)"),
        (r#"echo "$LINES_OF" >file"#, "file (the value of LINES_OF)"),
        (r"printf '\0' >$VALUE", "[redacted] (the value of VALUE)"),
        ("sed -i 1d had", "had (the value of VALUE)"),
    ] {
        f.sh(&options, script).ok();
        let said = export(&f, &[]).refuses("patch_withheld", named).stderr;
        assert!(!f.exists("out.patch") && !said.contains(SECRET), "{script}: {said}");
        f.run(&["export", "--format", "patch"]).exits(125).prints("");
        f.run(&["export", "--format", "patch", "--unredacted"]).ok();
        f.host("git clean -qf; git checkout -q .");
    }
    // The secret stays where it was, out of the patch's sight.
    f.sh(&options, "echo 10 >>had; rm had.bin; echo pass''word = hunter22 >fixture").ok();
    export(&f, &[]).ok().says("looks like a secret, in fixture");
    assert_gives_the_workspace(&f);
    f.sh(&["--env", "VALUE", "--not-secret", "VALUE"], "echo $VALUE >file").ok();
    export(&f, &[]).ok();
}

#[test]
fn what_cannot_be_exact_is_refused_or_named() {
    let f = repository("", "seq 1000 >text");
    f.sh(&[], r"printf '\0a' >binary; echo 1 >new").ok();
    f.write("ws/binary", "\0b");
    export(&f, &[]).refuses("patch_unavailable", "binary (not saved, and no longer");
    f.run(&["diff", "-o", "../partial"]).ok().says("the patch is not exact: binary");
    f.sh(&["--undo-limit", "1"], "seq 5 >text").ok();
    export(&f, &[]).refuses("patch_unavailable", "text (past --undo-limit)");
    f.sh(&[], "truncate -s 101M huge").ok();
    export(&f, &[]).refuses("patch_unavailable", "huge (over 100 MiB)");
    assert!(!f.exists("out.patch"));
}

#[test]
fn a_redacted_bundle_gives_the_exact_patch_or_none() {
    let (there, here) = (repository("", "echo 1 >text"), Fixture::new());
    let script = r"echo 2 >>text; echo pass''word = hunter22 >fixture; printf '\0' >binary";
    there.sh(&[], script).ok();
    there.run(&["diff"]).ok().says("redacted or escaped for reading");
    let id = there.receipt()["session"].take();
    there.run(&["export", "-o", &here.at("run.bundle")]).ok();
    here.run(&["import", "../run.bundle"]).ok();
    let id = text(&id);
    for command in ["diff", "export"] {
        let refused = here.run(&[command, id, "-o", "../out.patch"]);
        refused.refuses("patch_unavailable", "fixture (redacted in the bundle)").says("binary (");
    }
    assert!(!here.exists("out.patch"));
    for f in [&there, &here] {
        let files = f.json(&["diff", id])["files"].take();
        let notes = [&files[1]["note"], &files[2]["note"]];
        assert_eq!(notes, [&json!("redacted, so this is not the exact patch"), &json!(null)]);
    }
    let part = |f: &Fixture| f.run(&["diff", id, "-o", "-", "--", "text"]).ok().stdout;
    assert!(part(&here) == part(&there) && part(&here).ends_with(" 1\n+2\n"));
}

#[test]
fn hunks_are_cut_and_numbered_as_diff_does() {
    let f = Fixture::new();
    let edits = [
        "1d",
        "$d",
        "d",
        "1i first",
        "$a last",
        "5d;11d",
        "5d;12d",
        "5d;13d",
        "2,4c new",
        "9a new\n15s/$/x/;27,29d",
    ];
    for (number, edit) in edits.iter().enumerate() {
        f.write(&format!("ws/{number}.sed"), edit);
        f.host(&format!("seq 30 | tee {number}.old >{number}.txt"));
    }
    f.sh(&[], "for n in *.sed; do sed -i -f $n ${n%sed}txt; done").ok();
    let hunks = |patch: &str| {
        let lines = patch.lines().filter(|line| line.starts_with(['@', ' ', '+', '-']));
        let lines = lines.filter(|line| !line.starts_with("+++") && !line.starts_with("---"));
        lines.collect::<Vec<_>>().join("\n")
    };
    let expected = f.host("for n in *.old; do diff -u $n ${n%old}txt || true; done");
    assert_eq!(hunks(&f.run(&["diff"]).ok().stdout), hunks(&expected));
    f.host("mkdir inner");
    f.run(&["diff", "-C", "inner"]).refuses("session_not_found", "above it: add `-C /");
}
