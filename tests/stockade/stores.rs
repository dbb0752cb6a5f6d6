//! The stores that change in place, live: databases, rewritten documents, revised first lines,
//! and logs that are compressed.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::formats::{counts, install, sources};
use crate::support::records::{append, codex, lines};
use crate::support::{Fixture, Running, eventually, files_in, problem_codes, text};

const DATABASE: &str = ".local/share/opencode/opencode.db";

/// An `opencode` that runs each line of SQL that it is sent, and dies with its log unmerged.
fn with_opencode() -> Fixture {
    let f = Fixture::new();
    f.write("ws/store.sql", &sources("opencode")[0].1);
    f.write(
        "ws/agent.py",
        format!(
            "import os, sqlite3, sys\n\
             db = sqlite3.connect(os.path.expanduser('~/{DATABASE}'), isolation_level=None)\n\
             if db.execute('pragma journal_mode').fetchone() != ('wal',):\n \
              db.executescript('pragma journal_mode = wal;' + open('store.sql').read())\n\
             print(*sys.argv[1:], flush=True)\n\
             for line in sys.stdin: db.executescript(line); print(flush=True)\n\
             os._exit(0)"
        ),
    );
    f.script("bin/opencode", "exec python3 agent.py \"$@\"");
    f
}

fn captured(f: &Fixture, args: &[&str], responses: usize) -> Running {
    let mut run = f.start(args);
    run.line();
    eventually("the responses are captured", || {
        f.run(&["logs", "--json"]).stdout.matches("model_response").count() == responses
    });
    run
}

fn finish(f: &Fixture, mut run: Running, input: &str) -> Value {
    run.send(input);
    run.close_stdin();
    run.finish().ok();
    f.receipt()
}

/// Another answer like the last, with 7 tokens of input.
const ANOTHER: &str = "INSERT INTO message SELECT 'z', session_id, 1899000000000, 0, \
    json_set(data, '$.time.created', 1, '$.tokens.input', 7) FROM message ORDER BY id DESC LIMIT 1;\n";

#[test]
fn rows_that_are_only_in_the_log_are_read_and_credentials_are_not_kept() {
    let f = with_opencode();
    let receipt = finish(&f, captured(&f, &["opencode"], 2), "");
    let home = text(&receipt["paths"]["home"]);
    assert_eq!(f.path(&format!("{home}/{DATABASE}")).metadata().unwrap().len(), 4096);
    assert_eq!(counts(&receipt), json!([2, 205, 2005, 45, 10, 1]));
    assert_eq!(
        f.json(&["read", "--harness", "opencode", "--home", home])["usage"],
        receipt["usage"]
    );
    let evidence = text(&receipt["paths"]["evidence"]);
    assert_eq!(files_in(evidence), [format!("{DATABASE}.jsonl")]);
    assert!(f.read("ws/store.sql").contains("SECRET"));
    f.assert_no_file_holds(&format!("{evidence}/.."), "SECRET");

    let mut run = f.start(&["resume"]);
    assert_eq!(run.line(), format!("--session {}", text(&receipt["native_session_ids"][0])));
    let resumed = finish(&f, run, ANOTHER);
    assert_eq!(
        json!([resumed["usage"]["input"], resumed["usage"]["accuracy"]]),
        json!([7, "exact"])
    );
    // It keeps its own row, and none of those before it.
    let run = format!("{}/..", text(&resumed["paths"]["evidence"]));
    assert_eq!(f.host(&format!("find {run} -name 'opencode.db*' -exec cat {{}} + | wc -l")), "1\n");
    // Without them, a receipt that is made again cannot tell the run's part, and says so.
    f.host(&format!("rm {run}/receipt.*"));
    assert!(f.receipt()["usage"]["accuracy"] != "exact");
}

#[test]
fn a_resumed_run_whose_supervisor_is_killed_still_counts_only_its_own_rows() {
    let f = with_opencode();
    f.run(&["opencode"]).ok();
    let mut run = captured(&f, &["resume"], 0);
    run.send(ANOTHER);
    eventually("the row is captured", || f.run(&["logs"]).stdout.contains("response"));
    run.signal(Signal::SIGKILL);
    run.finish();
    let receipt = f.receipt();
    assert_eq!(
        json!([receipt["usage"]["input"], receipt["evidence"]["status"]]),
        json!([7, "complete"])
    );
}

#[test]
fn rows_that_are_deleted_or_lowered_are_an_alteration_and_still_count() {
    for sql in [
        "DELETE FROM message;",
        "DROP TABLE message;",
        "UPDATE message SET data = json_set(data, '$.tokens', json('{\"input\":0,\"output\":0,\"reasoning\":0,\"cache\":{\"read\":0,\"write\":0}}'));",
    ] {
        let f = with_opencode();
        let receipt = finish(&f, captured(&f, &["opencode"], 2), &format!("{sql}\n"));
        assert_eq!(
            json!([receipt["evidence"]["status"], receipt["usage"]["input"]]),
            json!(["altered", 205]),
            "{sql}"
        );
    }
}

#[test]
fn a_hostile_database_is_reported_and_nothing_outside_it_is_read() {
    let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n";
    let columns = "id, session_id, time_created, data";
    for (sql, code) in [
        (
            format!(
                "DROP TABLE message; CREATE VIEW message({columns}) AS SELECT i, i, i, i FROM ({endless});"
            ),
            "unsupported_format",
        ),
        (
            format!("DROP TABLE message; CREATE VIRTUAL TABLE message USING fts5({columns});"),
            "unsupported_format",
        ),
        ("ALTER TABLE message RENAME TO message_v9;".into(), "unsupported_format"),
        ("UPDATE message SET data = zeroblob(40000000) WHERE rowid = 1;".into(), "file_unreadable"),
    ] {
        let f = Fixture::new();
        let (name, content) = sources("opencode").remove(0);
        install(&f, &[(name, content + &sql)]);
        let session = &f.json(&["read", "--harness", "opencode"])["sessions"][0];
        assert!(problem_codes(session).contains(&code), "{sql}: {session:#}");
        assert_ne!(session["usage"]["accuracy"], "exact", "{sql}");
    }
    let with_link_at = |suffix: &str| {
        let f = Fixture::new();
        let real = f.at(&install(&f, &sources("opencode"))[0]);
        f.host(&format!("cp {real} own.db"));
        let plant = format!(
            "set -e; db=~/{DATABASE}; cp own.db $db.new; ln -s {real} $db{suffix}; [ -L $db ] || mv $db.new $db"
        );
        f.script("bin/opencode", &plant);
        f.run(&["opencode"]).ok();
        f
    };
    assert_eq!(with_link_at("-unrelated").receipt()["usage"]["input"], 205);
    for suffix in ["", "-wal", "-journal"] {
        let f = with_link_at(suffix);
        let receipt = f.receipt();
        assert!(receipt["usage"]["input"].is_null(), "{suffix}: {receipt:#}");
        assert_eq!(files_in(text(&receipt["paths"]["evidence"])), [""; 0]);
    }
}

#[test]
fn a_session_in_the_users_own_database_is_not_copied_in() {
    let f = with_opencode();
    install(&f, &sources("opencode"));
    let id = f.json(&["read", "--harness", "opencode"])["sessions"][0]["native_session_id"].take();
    f.run(&["opencode", "run", "--session", text(&id)])
        .refuses("session_execution_incompatible", "credentials");
    f.run(&["opencode", "run", "--session", "other"]).refuses("session_not_found", "other");
}

#[test]
fn a_half_written_or_emptied_document_never_replaces_a_good_copy() {
    let (name, good) = sources("sidecar-session").remove(0);
    for (then, status, other) in [
        ("printf '{\"version\":1,\"rec'", "partial", ".damaged"),
        ("echo '{\"version\":1,\"records\":[]}'", "altered", ".rewritten/1"),
    ] {
        let f = Fixture::new();
        f.write("ws/good", &good);
        f.script("bin/agent", &format!("cp good ~/{name}; echo; read -r; {then} >~/{name}"));
        let run = captured(&f, &["run", "--harness", "sidecar-session", "agent"], 2);
        let receipt = finish(&f, run, "\n");
        assert_eq!(
            json!([receipt["evidence"]["status"], receipt["usage"]["input"]]),
            json!([status, 203])
        );
        let evidence = text(&receipt["paths"]["evidence"]);
        assert_eq!(files_in(evidence), [format!("{other}/{name}"), name.clone()]);
        assert_eq!(f.read(&format!("{evidence}/{name}")), good);
    }
}

#[test]
fn droid_may_revise_its_first_line_and_no_other() {
    let log = &sources("droid")[0].0;
    for (edit, status) in
        [("1s/\"title\":\"/&longer /", "complete"), ("3s/\"id\":\"/&x/", "altered")]
    {
        let f = Fixture::new();
        install(&f, &sources("droid"));
        f.host(&format!(
            "cp -r ~/.factory .store; tail -1 ~/{log} >end; sed -i '$d' .store/{}",
            &log[9..]
        ));
        f.script("bin/droid", &format!("cp -r .store/. ~/.factory; echo; read -r; sed -i '{edit}' ~/{log}; cat end >>~/{log}"));
        let receipt = finish(&f, captured(&f, &["droid"], 3), "\n");
        assert_eq!(
            json!([
                receipt["evidence"]["status"],
                receipt["usage"]["input"],
                receipt["ending"]["kind"]
            ]),
            json!([status, 203, "completed"])
        );
    }
}

#[test]
fn a_rollout_counts_the_same_plain_compressed_or_moved() {
    let start = codex::start(codex::ID, json!({}));
    let rollout = lines(&[start, vec![codex::usage("a", 7), codex::complete()]].concat());
    let packed = zstd::encode_all(rollout.as_bytes(), 0).unwrap();
    for then in
        ["cp packed $T.zst; rm $T", "cp packed ~/.codex/archived_sessions/${T##*/}.zst; rm $T"]
    {
        let f = Fixture::new();
        f.write("ws/plain", &rollout);
        f.write("ws/packed", &packed);
        codex::stand_in(&f, &format!("cp plain $T; echo; read -r; {then}"));
        let receipt = finish(&f, captured(&f, &["--strict", "codex"], 1), "\n");
        assert_eq!(receipt["usage"]["input"], 7);
        let home = text(&receipt["paths"]["home"]);
        assert_eq!(
            f.json(&["read", "--harness", "codex", "--home", home])["usage"],
            receipt["usage"]
        );
    }

    let f = Fixture::new();
    let file = format!("home/{}.zst", codex::file(codex::ID));
    f.write(&file, &packed);
    f.write("ws/plain", &rollout);
    let more = append("$T", &[codex::usage("b", 5), codex::complete()]);
    codex::stand_in(&f, &format!("cp plain $T; rm $T.zst || exit\n{more}"));
    f.run(&["--strict", "codex", "exec", "resume", codex::ID]).ok();
    assert_eq!(f.receipt()["usage"]["input"], 5);

    f.write(&file, &packed[..packed.len() - 9]);
    let survey = f.json(&["read", "--harness", "codex"]);
    assert_ne!(survey["usage"]["accuracy"], "exact");
    assert!(survey.to_string().contains("file_unreadable"), "{survey:#}");
}
