//! Sessions at rest: forks, `gc`, other versions, and the format that every version must open.

use serde_json::{Value, json};

use crate::real_clis::{CLAUDE, CODEX, completed};
use crate::support::model::Model;
use crate::support::records::{append, claude};
use crate::support::{Fixture, Who, files_in, listed, text};

fn transcript(receipt: &Value) -> String {
    let home = std::path::Path::new(text(&receipt["paths"]["home"]));
    let id = text(&receipt["native_session_ids"][0]);
    let name = files_in(home).into_iter().find(|file| file.ends_with(&format!("{id}.jsonl")));
    std::fs::read_to_string(home.join(name.unwrap())).unwrap()
}

#[test]
fn the_two_branches_of_a_fork_go_on_independently() {
    for (cli, headless) in [(CLAUDE, "-p"), (CODEX, "exec")] {
        let (f, mut model) = Model::start(Who::Caller);
        cli.ask(
            &f,
            &[&format!(
                "RUN: echo trunk-word >~/note; mkfifo ~/pipe; ln -s {} ~/link",
                f.at("outside")
            )],
        )
        .ok();
        f.write("outside/secret", "");
        let parent = completed(&f, &mut model)["session"].clone();
        f.run(&["context", "set", "n", "k", "1"]).ok();
        let fork = f.json(&["fork"])["session"].clone();
        f.run(&["context", "set", "n", "k", "2", "--session", text(&fork)]).ok();
        for (session, own, other, value) in
            [(&fork, "left-word", "right-word", 2), (&parent, "right-word", "left-word", 1)]
        {
            let prompt = format!(
                "RUN: echo {own} >>~/note; cp ~/note seen; $STOCKADE_BIN context get n k >>seen; cd; ls link/ >>$OLDPWD/seen 2>&1"
            );
            f.run(&["resume", text(session), "--", headless, &prompt]).ok();
            let said = transcript(&completed(&f, &mut model));
            let refusal = "ls: cannot open directory 'link/': Permission denied";
            assert_eq!(f.read("ws/seen"), format!("trunk-word\n{own}\n{value}\n{refusal}\n"));
            assert!(said.contains("trunk-word") && said.contains(own) && !said.contains(other));
        }
    }
}

#[test]
fn gc_removes_by_age_and_size_and_leaves_a_live_session() {
    let f = Fixture::new();
    let mut live = f.start(&["run", "sh", "-c", "echo up; read line"]);
    live.line();
    let ids = ["40 days", "20 days", "10 days"].map(|age| {
        f.sh(&[], "head -c 1000000 /dev/urandom >~/large").ok();
        (f.receipt()["session"].clone(), age)
    });
    f.host("touch -d '99 days ago' ../state/sessions/*/{,runs/1}");
    ids.iter().for_each(|(id, age)| {
        drop(f.host(&format!("touch -d '{age} ago' ../state/sessions/{}", text(id))))
    });
    f.run(&["gc"]).refuses("invalid_arguments", "--older-than");
    f.run(&["gc", "--older-than", "30"]).refuses("invalid_arguments", "30d");
    f.run(&["gc", "--max-size", "much"]).refuses("invalid_arguments", "500M");
    assert_eq!(
        f.json(&["gc", "--older-than", "1d", "--dry-run"])["removed"].as_array().unwrap().len(),
        3
    );
    assert_eq!(f.json(&["gc", "--older-than", "30d"])["removed"], json!([ids[0].0]));
    assert_eq!(f.json(&["gc", "--max-size", "1.5M"])["removed"], json!([ids[1].0]));
    assert_eq!(
        (f.json(&["gc", "--max-size", "0"])["removed"].clone(), f.sessions()),
        (json!([ids[2].0]), 1)
    );
    f.run(&["fork"]).refuses("session_busy", "in progress");
    live.send("\n");
    live.finish().ok();
}

/// Puts the session that the first release stored in place.
pub fn first_release() -> Fixture {
    let f = Fixture::new();
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/1");
    for file in files_in(stored) {
        let content = std::fs::read_to_string(format!("{stored}/{file}")).unwrap();
        f.write(&format!("state/{file}"), content.replace("/ROOT/", &f.at("")));
    }
    f
}

#[test]
fn a_session_of_the_first_format_opens_whole() {
    let f = first_release();
    let row = &f.json(&["list"])[0];
    let id = text(&row["session"]);
    let receipt = f.json(&["show", id]);
    assert_eq!(
        [&receipt["compatibility"]["status"], &row["ending"]["kind"]],
        ["compatible", "completed"]
    );
    f.run(&["show", id]).ok().stdout.split_once("110: 100 in").unwrap();
    f.run(&["logs", id]).ok().stdout.split_once("an answer").unwrap();
    f.run(&["suggest", id]).ok().stdout.split_once("outside/file").unwrap();
    f.run(&["context", "get", "plan", "steps", "--session", id]).prints(r#"[1,"two"]"#);
    let (_service, _) = f.serve();
    let mut holder = f.connect(f.read("state/token-of-the-session").trim());
    assert_eq!(
        holder.call("contract.resolve", json!({"session": id}))["execution_root"],
        f.at("ws")
    );

    claude::stand_in(&f, &append("$T", &[claude::answer("later", 5, 6)]));
    for session in [text(&f.json(&["fork", id])["session"]), id] {
        f.run(&["resume", session, "--", "-p"]).ok();
        let next = f.receipt();
        assert_eq!(
            (&next["native_session_ids"], &next["usage"]["input"]),
            (&receipt["native_session_ids"], &json!(5))
        );
        assert_eq!(next["labels"], json!({"team": "blue"}));
    }
}

#[test]
fn an_unknown_version_is_a_diagnosis_and_the_history_stays_readable() {
    for (file, edit, conflicts) in [
        ("session.json", r#"0,/"version": 1,/s///"#, &[][..]),
        (
            "session.json",
            r#"0,/"version": 1/s//"version": 7/"#,
            &["unsupported_session_version", "session_version_mismatch"],
        ),
        (
            "runs/1/run.json",
            r#"s/"session_version": 1/"session_version": 7/"#,
            &["unsupported_session_version", "session_version_mismatch"],
        ),
        (
            "runs/1/r*.json",
            r#"0,/"version": 1/s//"version": "next"/"#,
            &["unsupported_runtime_state_version"],
        ),
        (
            "runs/1/run.json",
            r#"s/"session_version": 1/"evidence_version": 7, &/"#,
            &["unsupported_runtime_state_version"],
        ),
        ("context.json", r#"s/.*/{"version": 7}/"#, &["unsupported_model_context_version"]),
    ] {
        let f = first_release();
        f.host(&format!("sed -i '{edit}' ../state/sessions/*/{file}"));
        let snapshot = || f.host("find ../state -printf '%p %s %T@\\n'");
        let before = snapshot();
        let row = &f.json(&["list"])[0];
        let id = text(&row["session"]);
        let report = &f.json(&["show", id])["compatibility"];
        assert_eq!(listed(report, "conflicts", &["code"]), conflicts);
        assert_eq!(
            report["status"],
            if conflicts.is_empty() { "legacy_compatible" } else { "conflict" }
        );
        assert_eq!(
            [&report["history_readable"], &report["execution_allowed"]],
            [true, conflicts.is_empty()]
        );
        assert!(row["usage"]["input"] == 100 && f.run(&["show", id]).ok().stdout.contains("110"));
        assert!(f.run(&["logs", id]).ok().stdout.contains("an answer"));
        for command in ["resume", "fork"].into_iter().filter(|_| !conflicts.is_empty()) {
            f.run(&[command, id]).refuses("session_execution_incompatible", "start a new run");
        }
        assert_eq!(snapshot(), before);
        f.run(&["rm", id]).ok();
    }
}

#[test]
fn a_fork_has_the_same_home_and_no_larger() {
    let f = Fixture::of(Who::User);
    f.sh(&[], "cd; mkdir empty; truncate -s 1G sparse; echo end >>sparse; ln -s ~/empty link").ok();
    let fork = f.run(&["fork"]).ok().stdout;
    let look = "cd; touch link/made; ls empty; tail -c4 sparse; [ $(du -sk | cut -f1) -lt 999 ]";
    f.run(&["resume", fork.trim(), "--", "-c", look]).ok().prints("made\nend");
}

#[test]
fn the_first_formats_bundles_verify_and_open() {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/bundles-1");
    for name in ["redacted", "unredacted"] {
        let (f, bundle) = (Fixture::new(), format!("{stored}/{name}.bundle"));
        let signers = format!("{stored}/signers");
        let report = f.json(&["import", &bundle, "--signers", &signers, "--accept-redacted"]);
        let session = text(&report["imported"][0]["session"]);
        let diff = f.run(&["diff", session]).ok().stdout;
        assert!(diff.contains(" edited\n+two\n") && diff.contains("rename to new"), "{diff}");
        assert!(f.run(&["export", session, "--format", "atif"]).ok().stdout.contains("Tidied."));
        assert_eq!(f.json(&["show", session])["usage"]["output"], 6);
    }
}

#[test]
fn a_first_format_transcript_is_continued_and_its_damaged_receipt_made_again() {
    let f = first_release();
    let id = f.json(&["list"])[0]["session"].clone();
    f.host(": >$(echo ../state/sessions/*)/runs/1/receipt.json");
    assert_eq!(f.json(&["show", text(&id)])["usage"]["input"], 100);
    claude::stand_in(&f, &append("$T", &[claude::answer("later", 5, 6)]));
    f.run(&["resume", text(&id), "--", "-p"]).ok();
    let parts = "cat ../state/sessions/*/runs/{1/evidence,2/evidence/.continued}/.claude/*/p/*";
    assert_eq!(f.host(parts), transcript(&f.receipt()));
}

#[test]
fn the_second_evidence_format_verifies_exports_and_resumes() {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/evidence-2");
    let opens = |f: &Fixture| {
        let id = text(&f.json(&["list"])[0]["session"]).to_owned();
        assert_eq!(f.json(&["verify", &id])["runs"].as_array().unwrap().len(), 2);
        let exported = f.run(&["export", &id, "--format", "atif"]).ok().stdout;
        assert!(exported.contains("the end of prompt 2") && !exported.contains("end of prompt 1"));
        assert!(exported.contains("[redacted] [redacted]"), "{exported}");
        assert!(f.run(&["diff", &id]).ok().stdout.contains("+line 2"));
        id
    };
    for name in ["redacted", "unredacted"] {
        let f = Fixture::new();
        f.run(&["import", &format!("{stored}/{name}.bundle")]).ok();
        opens(&f);
    }
    let f = Fixture::new();
    f.host(&format!("mkdir ../state; tar -C ../state --no-same-owner -xf {stored}/state.tar"));
    // Only what is not sealed can be given this fixture's paths.
    f.host(&format!("sed -i s,/ROOT/,{}, ../state/sessions/*/session.json", f.at("")));
    f.host(": >$(echo ../state/sessions/*)/runs/1/secrets.json");
    f.run(&["show", "--run", "1", text(&f.json(&["list"])[0]["session"])]).ok().says("restored");
    let id = opens(&f);
    claude::stand_in(&f, &append("$T", &[claude::answer("later", 5, 6)]));
    f.run(&["resume", &id, "--", "-p"]).ok();
    assert_eq!(f.receipt()["usage"]["input"], 5);
    let parts = "cat ../state/sessions/*/runs/{1/evidence,{2,3}/evidence/.continued}/.claude/*/p/*";
    assert_eq!(f.host(parts), transcript(&f.receipt()));
    f.run(&["verify", &id]).ok();
}
