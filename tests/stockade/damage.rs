//! A damaged file of a session blocks no `show`, `diff` or `undo`, and lets no secret out.

use serde_json::json;

use crate::support::records::{append, claude};
use crate::support::{Fixture, Out, files_in, text};
use crate::verify::{key, problems};

/// It has no telling shape, so only its fingerprint finds it.
const SECRET: &str = "plain words 4 a password";
const SESSION: &str = "cd ../state/sessions/*";
/// Shell commands that damage `$F`.
const DAMAGES: [&str; 4] = [
    ": >$F",
    "truncate -s $(($(stat -c %s $F) / 2)) $F",
    r"printf '\377\0{garbage\n' >$F",
    "rm $F",
];

/// Two runs, each of which writes the secret into `file` and into a new file's name.
fn session() -> Fixture {
    let mut f = Fixture::new();
    f.set("DEPLOY_PASSWORD", SECRET);
    let answer = append("$T", &[claude::prompt(SECRET), claude::answer("one", 5, 6)]);
    let work = format!("echo '{SECRET}' >>file; touch \"{SECRET} $(wc -l <file)\" ../outside/no");
    claude::stand_in(&f, &format!("{work}\n{answer}"));
    f.write("ws/file", "before\n");
    f.run(&["-q", "--sign-key", &key(&f, "ci"), "claude", "-p"]).ok();
    f.run(&["resume", "-q", "--", "-p"]).ok();
    f.run(&["context", "set", "n", "k", "1"]).ok();
    // It is no longer in the environment when the session is looked at.
    f.env.retain(|(name, _)| name != "DEPLOY_PASSWORD");
    f
}

#[track_caller]
fn hidden(out: Out) -> Out {
    assert!(!out.stdout.contains(SECRET) && !out.stderr.contains(SECRET), "{out:?}");
    out
}

#[test]
fn no_one_damaged_file_blocks_show_diff_or_undo() {
    let f = session();
    f.host("mkdir ../kept; cp -a ../state ../ws ../kept");
    let look = |run: &str, what: &str| {
        ["show", "diff"].map(|command| {
            let out = hidden(f.run(&[command, "--run", run]));
            assert_eq!(out.code, 0, "{what}: {command}: {}", out.stderr);
            out.stdout
        })
    };
    let expected = ["1", "2"].map(|run| look(run, "whole"));
    assert!(expected[1][1].contains("+[redacted]"), "{expected:?}");
    let files = files_in(f.path("state"));
    for name in ["/runs/2/secrets.json", "/runs/1/receipt.json", "/history.jsonl"] {
        assert!(files.iter().any(|file| file.ends_with(name)), "{name}");
    }
    for (file, damage) in files.iter().flat_map(|file| DAMAGES.map(|damage| (file, damage))) {
        let what = format!("{damage} with {file}");
        f.host(&format!("rm -r ../state ./*; cp -a ../kept/* ..; F=../state/{file}; {damage}"));
        let (run, place) = if file.contains("/runs/1/") { ("1", 0) } else { ("2", 1) };
        if file.ends_with("/undo/content") {
            // This is no side file: it is what undo restores. A file gets its right bytes or stays.
            hidden(f.run(&["show", "--run", run])).ok();
            hidden(f.run(&["diff", "--run", run]));
            hidden(f.run(&["undo"]));
            let left = f.read("ws/file");
            assert!(
                [1, 2]
                    .iter()
                    .any(|&n| left == format!("before\n{}", format!("{SECRET}\n").repeat(n))),
                "{what}: {left}"
            );
            continue;
        }
        let [shown, diff] = look(run, &what);
        assert_eq!(diff, expected[place][1], "{what}");
        assert_eq!(shown, expected[place][0], "{what}");
        for undo in [&["undo"][..], &["undo", "--run", "1"]] {
            let out = hidden(f.run(undo));
            assert_eq!(out.code, 0, "{what}: {}", out.stderr);
        }
        assert_eq!(
            (files_in(f.path("ws")), f.read("ws/file")),
            (vec!["file".into()], "before\n".into())
        );
    }
}

#[test]
fn verify_reports_the_damage_until_a_spare_has_mended_it() {
    let f = session();
    f.host(&format!("{SESSION}; echo damaged | tee runs/2/{{receipt,secrets}}.json"));
    assert!(problems(&f, &[]).contains(&"2 changed receipt.json".into()));
    f.run(&["show"]).ok().says("receipt.json was damaged").says("secrets.json was damaged");
    f.run(&["verify", "--signers", "../ci.signers"]).ok();
    assert_eq!(f.host(&format!("{SESSION}; cat spare/*.damaged-*")), "damaged\ndamaged\n");

    f.host(&format!("{SESSION}; : >runs/2/receipt.json"));
    f.run(&["resume", "--", "-p"]).ok();
    f.run(&["verify"]).ok();

    // A spare that is not what was sealed is not used.
    f.host(&format!("{SESSION}; : >runs/1/receipt.json; echo >>spare/1.receipt.json"));
    let refusal =
        f.run(&["show", "--run", "1"]).refuses("store_failure", "receipt.json is damaged");
    assert!(!refusal.stderr.contains("stockade rm"));
}

#[test]
fn a_latest_receipt_with_no_spare_is_made_again() {
    let f = session();
    let diff = f.run(&["diff"]).ok().stdout;
    f.host(&format!("{SESSION}; truncate -s 0 spare/* runs/2/receipt.*"));
    f.run(&["show"]).ok().says("is made again");
    assert_eq!(f.receipt()["seal"]["replaces_receipt"], true);
    assert_eq!(f.run(&["diff"]).ok().stdout, diff);
    f.run(&["undo"]).ok();
    assert_eq!(f.read("ws/file"), format!("before\n{SECRET}\n"));
}

#[test]
fn with_the_fingerprints_lost_text_is_withheld_from_then_on() {
    for damage in [": >$F", "rm $F"] {
        let f = session();
        f.host(&format!("{SESSION}; rm -r spare; for F in runs/*/secrets.json; do {damage}; done"));
        let look = || {
            assert!(hidden(f.run(&["show"])).ok().says("withheld").stdout.contains("2 files"));
            hidden(f.run(&["diff"])).ok().says("--unredacted");
            let diff = hidden(f.run(&["diff", "--json"])).ok().stdout;
            assert!(diff.contains("\"modified\""), "{diff}");
            for command in [&["logs"][..], &["export", "--format", "atif"]] {
                hidden(f.run(command)).refuses("store_failure", "secrets.json");
            }
            assert!(f.run(&["diff", "--unredacted"]).ok().stdout.contains(SECRET));
        };
        look();
        hidden(f.run(&["resume", "--", "-p"])).ok();
        look();
        hidden(f.run(&["undo"])).ok();
        assert_eq!(f.read("ws/file"), format!("before\n{SECRET}\n{SECRET}\n"));
    }
}

#[test]
fn a_damaged_list_of_sessions_never_makes_undo_take_an_earlier_one() {
    let f = Fixture::new();
    f.sh(&[], "touch earlier").ok();
    f.sh(&[], "touch later").ok();
    f.host("truncate -s -9 ../state/workspaces/*/history.jsonl");
    assert_eq!(f.json(&["undo"])["removed"], json!(["later"]));
}

#[test]
fn an_imported_session_that_lost_its_mark_is_still_not_undone_or_replaced() {
    let (f, elsewhere) = (session(), Fixture::new());
    let id = f.receipt()["session"].clone();
    f.run(&["export", "--unredacted", "-o", "../all.bundle"]).ok();
    elsewhere.run(&["import", &f.at("all.bundle")]).ok();
    elsewhere.host(&format!("{SESSION}; rm imported.json"));
    elsewhere.run(&["undo", text(&id)]).refuses("undo_unavailable", "was imported");
    elsewhere.host(&format!("{SESSION}; rm runs/*/secrets.json"));
    hidden(elsewhere.run(&["diff", text(&id)])).ok().says("withheld");
    let refusal = f.run(&["import", "../all.bundle"]).says("STOCKADE_HOME").exits(125);
    assert!(!refusal.stderr.contains("stockade rm"));
}
