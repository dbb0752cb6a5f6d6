//! Another writer's work is told from the agent's, and is never lost.

use nix::sys::signal::Signal;
use serde_json::json;

use super::exactly::tree;
use super::left_out;
use super::live::{Agent, with_agent};
use crate::support::{Fixture, Running, changes, text};

/// Python with `db`, a connection to `dev.db` that commits each statement.
pub fn sql(code: &str) -> String {
    format!(
        "python3 -Sc \"import os, sqlite3; db = sqlite3.connect('dev.db', isolation_level=None); {code}\""
    )
}

pub fn rows(f: &Fixture) -> String {
    f.host(&sql("print(*db.execute('pragma integrity_check').fetchone(), *db.execute('select count(*) from t').fetchone())"))
}

pub fn insert(count: u32) -> String {
    format!("[db.execute('insert into t values (randomblob(900))') for _ in range({count})]")
}

#[test]
fn an_edit_between_two_of_the_agents_is_in_neither_its_diff_nor_its_undo() {
    let (f, _upstream) = with_agent();
    f.host("seq 9 >file");
    let mut agent = Agent::start(&f, &[]);
    agent.does("sed -i s/1/first/ file");
    f.host("sed -i s/5/mine/ file; echo also mine >>file");
    agent.does("echo second >>file");
    f.host("sed -i s/2/later/ file");
    assert!(agent.end().contains("takes them back"));
    let diff = f.run(&["diff"]).ok().stdout;
    let marked: Vec<_> = diff.lines().skip(3).filter(|line| line.starts_with(['+', '-'])).collect();
    assert_eq!(marked, ["-1", "+first", "+second"]);
    let left = f.read("ws/file");
    assert_eq!(f.json(&["undo"])["merged"], json!(["file"]));
    assert_eq!(f.read("ws/file"), "1\nlater\n3\n4\nmine\n6\n7\n8\n9\nalso mine\n");
    assert!(f.run(&["undo"]).ok().stdout.contains("Nothing to undo."));
    f.host("sed -i s/7/newest/ file");
    f.run(&["redo"]).ok();
    assert_eq!(f.read("ws/file"), left.replace('7', "newest"));
}

#[test]
fn two_runs_that_overlap_are_undone_each_for_itself() {
    let (f, _upstream) = with_agent();
    f.host("echo start >file");
    let mut first = Agent::start(&f, &[]);
    first.does("echo from A >>file");
    let mut second = Agent::start(&f, &[]);
    second.does("echo from B >>file");
    let (a, b) = (first.session.clone(), second.session.clone());
    second.end();
    first.end();
    assert!(!f.run(&["diff", &a]).ok().stdout.contains("from B"));
    f.run(&["undo", &a]).ok();
    assert_eq!(f.read("ws/file"), "start\nfrom B\n");
    f.run(&["undo", &b]).ok();
    assert_eq!(f.read("ws/file"), "start\n");
}

#[test]
fn where_lines_cannot_be_told_apart_undo_stops_and_the_summary_says_so() {
    let (f, _upstream) = with_agent();
    f.host("echo 0 | tee same-line at-once other");
    let mut agent = Agent::start(&f, &[]);
    agent.does("echo 1 | tee same-line other");
    f.host("echo mine >same-line");
    agent.does("echo 2 >>same-line").try_to("exec 3>>at-once; echo 1 >&3");
    f.host("echo mine >>at-once");
    agent.does("exec 3>&-");
    assert!(agent.end().contains("at-once (someone else wrote it too)"));
    assert_eq!(left_out(&f), ["at-once other_writer 1", "same-line other_writer 1"]);
    let diff = f.run(&["diff", "--", "same-line"]).ok().stdout;
    assert!(diff.contains("-0\n+1\n") && diff.contains(" mine\n+2\n"), "{diff}");
    let left = tree(&f, "ws");
    f.run(&["undo"]).refuses("undo_conflict", "same-line").says("at-once");
    assert_eq!(tree(&f, "ws"), left);
    f.run(&["undo", "--skip-conflicts"]).ok();
    assert_eq!(f.host("cat other same-line at-once"), "0\nmine\n2\n0\n1\nmine\n");
    f.run(&["undo", "--force"]).ok();
    assert_eq!(f.host("cat other same-line at-once"), "0\n0\n0\n");
    f.run(&["redo"]).ok();
    f.run(&["redo"]).ok();
    assert_eq!(tree(&f, "ws"), left);
    assert!(f.run(&["redo"]).ok().stdout.contains("Nothing to redo."));
}

#[test]
fn rows_that_the_user_adds_to_a_database_that_the_agent_only_opened_stay() {
    let (f, _upstream) = with_agent();
    f.host(&sql("db.execute('create table t (x)')"));
    let mut agent = Agent::start(&f, &[]);
    agent.does(&sql("db.execute('select * from t')"));
    f.host(&sql(&insert(100)));
    agent.end();
    assert_eq!(changes(&f.receipt()), [""; 0]);
    assert!(f.run(&["undo"]).ok().stdout.contains("Nothing to undo."));
    assert_eq!(rows(&f), "ok 100\n");

    let mut agent = Agent::start(&f, &[]);
    agent.try_to("exec 3<>dev.db");
    f.host(&sql(&insert(100)));
    agent.end();
    f.run(&["undo"]).refuses("undo_conflict", "dev.db");
    assert_eq!(rows(&f), "ok 200\n");
    f.run(&["undo", "--force"]).ok();
    f.run(&["redo"]).ok();
    assert_eq!(rows(&f), "ok 200\n");
}

#[test]
fn a_database_and_its_side_files_go_back_together_or_not_at_all() {
    let f = Fixture::new();
    f.host("echo '*.db*' >.gitignore");
    f.host(&sql(&format!(
        "db.execute('pragma journal_mode=wal'); db.execute('create table t (x)'); {}",
        insert(50)
    )));
    let before = tree(&f, "ws");
    let server = sql(&format!(
        "{}; db.execute('pragma wal_checkpoint'); {}; os._exit(0)",
        insert(200),
        insert(5)
    ));
    let killed = |options: &[&str]| {
        f.sh(options, &server).ok();
        assert!(f.exists("ws/dev.db-wal"));
    };
    killed(&[]);
    let left = tree(&f, "ws");
    f.run(&["undo", "--", "dev.db"]).ok();
    assert_eq!(tree(&f, "ws"), before);
    f.run(&["redo"]).ok();
    assert_eq!(tree(&f, "ws"), left);

    let mut user = Running::of(f.program(&[
        "bash",
        "-c",
        &format!("exec {}", sql("db.execute('select * from t'); print(flush=True); input()")),
    ]));
    user.line();
    f.run(&["undo"]).refuses("undo_conflict", "dev.db");
    user.send("\n");
    user.finish().ok();
    // Closing it has moved the log into the database.
    f.run(&["undo"]).refuses("undo_conflict", "dev.db");
    f.run(&["undo", "--skip-conflicts"]).ok();
    assert_eq!(rows(&f), "ok 255\n");
    f.run(&["undo", "--force"]).ok();
    assert_eq!(tree(&f, "ws"), before);

    killed(&["--undo-limit", "10K"]);
    assert_eq!(
        left_out(&f),
        ["dev.db over_limit 1", "dev.db-shm over_limit 1", "dev.db-wal over_limit 1"]
    );
    f.run(&["undo", "--force"]).ok();
    assert_eq!(rows(&f), "ok 255\n");
}

#[test]
fn whatever_undo_removes_is_kept_and_redo_brings_it_back() {
    let f = Fixture::new();
    f.sh(
        &[],
        "mkdir out; head -c 5M /dev/urandom >out/model; chmod 640 out/model; ln out/model link",
    )
    .ok();
    let (left, model) = (tree(&f, "ws"), f.read_bytes("ws/out/model"));
    let kept = f.json(&["undo"])["set_aside"].clone();
    assert_eq!(f.host("ls -A"), "");
    assert!(f.read_bytes(&format!("{}/out/model", text(&kept))) == model);
    f.host("echo mine >link");
    f.run(&["redo"]).refuses("undo_conflict", "link");
    let kept = f.json(&["redo", "--force"])["set_aside"].clone();
    assert!(tree(&f, "ws") == left);
    assert_eq!(f.read(&format!("{}/link", text(&kept))), "mine\n");
    f.run(&["verify"]).ok();
}

#[test]
fn the_agent_cannot_pass_its_own_write_off_as_someone_elses() {
    let f = Fixture::new();
    f.host("echo ignored >.gitignore; mkdir ignored; echo 1 | tee stale linked mapped");
    let before = tree(&f, "ws");
    let script = "set -e; exec 3<stale; ln stale other; rm stale; mv other stale; ln linked ignored/name
        python3 -Sc \"import mmap, os, time
fd = os.open('mapped', os.O_RDWR); mapped = mmap.mmap(fd, 0); os.close(fd); time.sleep(0.2); mapped[0] = 50\"
        echo 2 >/proc/self/fd/3; echo 2 >ignored/name; rm ignored/name";
    f.sh(&[], script).ok();
    assert_eq!(changes(&f.receipt()), ["modified linked", "modified mapped", "modified stale"]);
    f.run(&["undo"]).ok();
    assert_eq!(tree(&f, "ws"), before);
}

#[test]
fn a_second_writer_is_noticed_though_the_supervisor_hears_of_both_closes_at_once() {
    let f = Fixture::new();
    f.host("echo 0 >file");
    let script = "exec 3>>file; echo 1 >&3; echo open; read -r; exec 3>&-; echo closed; read -r";
    let mut run = f.start(&["run", "bash", "-c", script]);
    assert_eq!(run.line(), "open");
    run.signal(Signal::SIGSTOP);
    f.host("echo mine >>file");
    run.send("\n");
    assert_eq!(run.line(), "closed");
    run.signal(Signal::SIGCONT);
    run.send("\n");
    run.finish().ok().says("file (someone else wrote it too)");
    f.run(&["undo"]).refuses("undo_conflict", "file");
}

#[test]
fn none_of_many_quick_writes_is_taken_for_someone_elses() {
    let f = Fixture::new();
    let script = "for n in {1..1500}; do echo $n >$n; echo $n >>shared; done 3>held
        for n in {1..100}; do echo more | tee -a $n shared >/dev/null & done; wait";
    f.sh(&[], script).ok();
    assert_eq!(left_out(&f), [""; 0]);
    assert_eq!(f.json(&["undo"])["merged"], json!([]));
    assert_eq!(f.host("ls"), "");
}

#[test]
fn attributes_that_are_set_while_a_file_is_made_are_the_agents_own() {
    let f = Fixture::new();
    f.host("echo 1 >old");
    let before = tree(&f, "ws");
    // Each file is closed a little later than the last, around the moment that its mode is set.
    let script = "python3 -Sc \"import contextlib, os, threading, time
def close(fd, until):
    while time.perf_counter() < until: pass
    os.close(fd)
for n in range(300):
    for path in str(n), 'old':
        fd = os.open(path, os.O_CREAT | os.O_WRONLY)
        os.write(fd, b'new')
        os.setxattr(fd, 'user.number', str(n).encode())
        closer = threading.Thread(target=close, args=(fd, time.perf_counter() + n * 2e-6))
        closer.start()
        with contextlib.suppress(OSError): os.chmod(fd, 0o750 + n % 8)
        closer.join()\"";
    f.sh(&[], script).ok();
    let after = tree(&f, "ws");
    assert_eq!(left_out(&f), [""; 0]);
    assert_eq!(f.json(&["undo"])["merged"], json!([]));
    assert_eq!(tree(&f, "ws"), before);
    f.run(&["redo"]).ok();
    assert_eq!(tree(&f, "ws"), after);
}

#[test]
fn an_edit_to_the_agents_new_file_is_not_lost_in_its_later_change_of_mode() {
    let (f, _upstream) = with_agent();
    let mut agent = Agent::start(&f, &[]);
    agent.does("echo 1 >new");
    f.host("echo mine >>new");
    agent.does("chmod 700 new; chmod 755 new");
    agent.end();
    f.run(&["undo"]).refuses("undo_conflict", "new");
    assert_eq!(f.read("ws/new"), "1\nmine\n");
}
