//! `gc` counts all of the state directory, and removes only what can be done without.

use serde_json::{Value, json};

use crate::support::records::lines;
use crate::support::{Fixture, eventually, listed, text};

const FILL: &str = "mkdir -p $XDG_CACHE_HOME; cd $XDG_CACHE_HOME; head -c 3000000 /dev/urandom >large; ln large link";

/// Collects, after a dry run that must say the same and change nothing. The figures must be `du`'s.
#[track_caller]
fn gc(f: &Fixture, args: &[&str]) -> Value {
    let used = || -> u64 {
        let sizes = f.host("du -s -B1 ../state | cut -f1; stat -c %b ../state");
        let sizes: Vec<u64> = sizes.lines().map(|size| size.parse().unwrap()).collect();
        sizes[0] - 512 * sizes[1]
    };
    let before = used();
    let foreseen = f.json(&[&["gc", "--dry-run"], args].concat());
    assert_eq!(used(), before);
    let collected = f.json(&[&["gc"], args].concat());
    assert_eq!(collected, foreseen);
    assert_eq!([&collected["kept_bytes"], &collected["freed_bytes"]], [used(), before - used()]);
    collected
}

fn kinds(collected: &Value) -> Vec<String> {
    listed(collected, "removed_paths", &["kind"])
}

#[test]
fn caches_count_and_go_before_any_session_but_not_from_under_a_run() {
    let f = Fixture::new();
    f.sh(&[], FILL).ok();
    assert!(gc(&f, &["--max-size", "4M"])["kept_by_name"]["workspaces"].as_u64() > Some(3_000_000));
    let collected = gc(&f, &["--max-size", "1M"]);
    assert_eq!((kinds(&collected), &collected["kept"]), (vec!["cache".into()], &json!(1)));

    let script = format!("{FILL}; echo up; read -r; test -s $PWD/large");
    let mut live = f.start(&["run", "bash", "-c", &script]);
    live.line();
    let collected = f.json(&["gc", "--max-size", "1M"]);
    assert_eq!(listed(&collected, "spared", &["reason"]), ["in_use"]);
    assert_eq!(collected["removed"], json!([]));
    live.send("\n");
    live.finish().ok();

    f.host("touch -d '9 days ago' ../state/workspaces/*/cache-*");
    assert_eq!(kinds(&gc(&f, &["--older-than", "7d"])), ["cache"]);
}

#[test]
fn a_batchs_record_goes_and_its_worktree_stays() {
    let f = Fixture::new();
    f.host("git init -q; git -c user.name=T -c user.email=t@example.test commit -q --allow-empty -m start");
    let job = |script| lines(&[json!({"id": "one", "command": ["sh", "-c", script]})]);
    f.write("jobs.jsonl", job("echo work >uncommitted"));
    f.run(&["batch", "../jobs.jsonl", "--worktrees"]).ok();
    assert_eq!(kinds(&gc(&f, &["--older-than", "1d"])), [""; 0]);
    let collected = gc(&f, &["--max-size", "0", "--force"]);
    assert!(kinds(&collected).contains(&"batch".into()));
    assert_eq!(
        listed(&collected, "spared", &["reason", "path"]),
        [format!("worktree {}", f.at("ws.worktrees/one"))]
    );
    assert_eq!(
        (f.host("ls ../state/batches"), f.read("ws.worktrees/one/uncommitted")),
        ("".into(), "work\n".into())
    );

    f.write("jobs.jsonl", job("touch up; until [ -e end ]; do sleep 0.02; done"));
    let live = f.start(&["batch", "../jobs.jsonl"]);
    eventually("the job runs", || f.exists("ws/up"));
    assert!(!kinds(&f.json(&["gc", "--older-than", "0"])).contains(&"batch".into()));
    f.write("ws/end", "");
    live.finish().ok();
    assert!(kinds(&gc(&f, &["--older-than", "0"])).contains(&"batch".into()));
}

#[test]
fn what_is_not_known_is_counted_and_kept_and_leftovers_go() {
    let f = Fixture::new();
    f.sh(&[], "true").ok();
    f.host(
        "cd ../state; mkdir -p new/a/b/c incoming/.bundle-x spill .tmpAbCdEf
         head -c 2000000 /dev/urandom >new/a/b/c/large
         touch spill/key-tool-4194305-ab.json $(echo workspaces/*)/accepted.json
         find . -exec touch -d '9 days ago' {} +",
    );
    let collected = gc(&f, &["--older-than", "1d"]);
    assert_eq!(kinds(&collected), ["leftover", "leftover", "leftover", "cache"]);
    assert!(collected["kept_by_name"]["new"].as_u64() > Some(2_000_000));
    let said = f.run(&["gc", "--max-size", "1M", "--force"]).ok().stdout;
    assert!(said.contains("still over the limit") && said.contains("1.9 MiB  new"), "{said}");
    f.host("cd ../state; test -s new/a/b/c/large; rm workspaces/*/accepted.json");
    gc(&f, &["--older-than", "1d"]);
    assert_eq!(f.host("ls ../state/workspaces"), "");
}

#[test]
fn the_only_copy_of_the_users_work_goes_only_when_asked() {
    let f = Fixture::new();
    f.sh(&[], "echo agent >file").ok();
    f.write("ws/file", "the user's own words");
    f.run(&["undo", "--force"]).ok();
    let id = f.receipt()["session"].clone();
    let said = f.run(&["gc", "--max-size", "0"]).ok().stdout;
    assert!(said.contains(text(&id)) && said.contains("only copy"), "{said}");
    f.host("grep -rq 'own words' ../state");
    assert_eq!(gc(&f, &["--max-size", "0", "--force"])["removed"], json!([id]));
}

#[test]
fn a_session_goes_if_undo_kept_only_the_runs_own_work() {
    let f = Fixture::new();
    f.host("seq 9 >file");
    f.sh(&[], "echo agent | tee -a file made").ok();
    f.host("sed -i 1imine file");
    for command in ["undo", "redo", "undo"] {
        f.run(&[command]).ok();
    }
    let id = f.receipt()["session"].clone();
    assert_eq!(gc(&f, &["--max-size", "0"])["removed"], json!([id]));

    f.host("echo data/ >.gitignore; mkdir data; echo only >data/x");
    f.sh(&[], "cp data/x x; rm data/x").ok();
    f.run(&["undo"]).ok();
    assert_eq!(gc(&f, &["--max-size", "0"])["removed"], json!([]));
}
