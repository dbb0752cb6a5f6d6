//! `--trace-reads`, and what `suggest` makes of refused reads.

use serde_json::json;

use crate::real_clis::{CLAUDE, CODEX, completed};
use crate::support::model::Model;
use crate::support::*;

const TRACE: [&str; 1] = ["--trace-reads"];

fn suggested_reads(f: &Fixture) -> Vec<String> {
    let reads = f.json(&["suggest"])["policy"]["read"].as_array().cloned().unwrap_or_default();
    reads.iter().map(|path| text(path).replace(&f.at(""), "")).collect()
}

#[test]
fn refused_reads_are_listed_and_the_same_is_allowed() {
    let f = Fixture::of(Who::User);
    for name in ["outside/file", "outside/dir/inner", "outside/shut", "ws/own", "ws/.env"] {
        f.write(name, "text\n");
    }
    f.link("ws/link", "../outside/file");
    f.host(
        "cp /bin/true /bin/sh ../outside; chmod 0 ../outside/shut; install -m 111 /bin/cat sealed",
    );
    f.host("echo '#! ../outside/sh -e' >script; chmod +x script");
    let script = "mkfifo pipe; echo through >pipe &
        for try in 'cat own' 'cat pipe' 'cat link' 'cat ../outside/file' 'ls ../outside/dir' ../outside/true \
            ./script 'cat ../outside/missing' 'cat ../outside/file/x' 'cat ../outside/shut' \
            'stat -c %s ../outside/file' './sealed own' 'head -c0 /proc/self/mem' 'cat .env'; do
            $try 2>&1; echo $?
        done; rm pipe";
    let untraced = f.sh(&[], script).ok().stdout;
    assert!(
        untraced.starts_with("text\n0\nthrough\n0\ncat: link: Permission denied"),
        "{untraced}"
    );
    assert_eq!((f.denials(), &f.receipt()["trace_reads"]), (vec![], &json!(false)));
    assert_eq!(f.sh(&TRACE, script).ok().stdout, untraced);
    let listed = f.denials();
    assert!(listed.contains(&"read outside/file 2".into()), "{listed:?}");
    // The shell may open a program that it could not execute, to say why, so those counts vary.
    let targets: Vec<_> = listed.iter().map(|it| it.rsplit_once(' ').unwrap().0).collect();
    assert_eq!(
        targets,
        ["read outside/dir", "read outside/file", "read outside/sh", "read outside/true"]
    );
    assert_eq!(f.receipt()["trace_reads"], true);

    f.sh(&["--trace-reads", "--hide", ".env"], "cat own; cat .env").exits(1).prints("text");
    assert_eq!(f.denials(), ["read ws/.env 1"]);
    assert_eq!(suggested_reads(&f), [""; 0]);
    f.sh(&["--trace-reads", "--enforcement", "landlock"], "true")
        .refuses("enforcement_unavailable", "trace reads");
}

#[test]
fn what_a_run_may_read_is_never_listed() {
    let f = Fixture::new();
    f.write("outside/granted/file", "");
    f.write(
        "trace.toml",
        "extends = 'workspace'\ntrace_reads = true\nread = ['../outside/granted']",
    );
    let script = "set -e; name=$(mktemp -p /tmp); cp /bin/true $name; chmod +x $name; $name; rm $name
        echo >~/a; echo >$TMPDIR/b; cat ~/a $TMPDIR/b ../outside/granted/file /dev/null /dev/stdin <(echo)
        git init -q; git status -s; ls /usr /proc/self/fd; python3 -c 'import json, pty; pty.openpty()'";
    f.sh(&["--policy", "../trace.toml"], script).ok();
    assert_eq!((f.denials(), &f.receipt()["trace_reads"]), (vec![], &json!(true)));
}

#[test]
fn a_flood_of_refused_reads_crowds_out_no_other_refusal() {
    let f = Fixture::new();
    f.host("touch ../outside/{1..1005}");
    f.sh(&TRACE, "cat ../outside/{1..1005} 2>/dev/null; echo >../outside/new").exits(1);
    assert!(f.denials().contains(&"write outside/new 1".into()));
    assert_eq!(f.receipt()["denials_omitted"], 5);
}

#[test]
fn suggest_folds_files_into_directories_and_its_policy_allows_them() {
    let f = Fixture::new();
    let wanted = "home/data/a.csv home/data/b.csv home/data/2024/c.csv home/notes/1 home/notes/2 home/notes/3 \
                  home/app/a home/app/b home/app/c home/.config/tool/colours home/x home/y";
    for name in wanted.split(' ').chain(["home/data/unread.csv", "home/app/.env"]) {
        f.write(name, "text\n");
    }
    f.host("touch ../home/notes/{4..20}");
    let script = format!("cd ..; cat {wanted} >/dev/null");
    f.sh(&TRACE, &script).exits(1);
    // `app` holds a secret, and most of `notes` was not wanted.
    let expected = ".config/tool/colours app/a app/b app/c data notes/1 notes/2 notes/3 x y";
    assert_eq!(suggested_reads(&f).join(" ").replace("home/", ""), expected);
    assert_eq!(f.json(&["suggest"])["policy"].get("write"), None);
    f.write("suggested.toml", f.run(&["suggest"]).ok().stdout);
    f.sh(&["--policy", "../suggested.toml"], &script).ok();
}

#[test]
fn suggest_proposes_no_secret_and_nothing_that_programs_share() {
    let f = Fixture::new();
    let named = "home/.ssh/config home/.aws/config home/.netrc home/.claude/.credentials.json \
                 home/.config/gh/hosts.yml home/.config/tool/tokens/work home/.config/stockade/x \
                 home/.local/share/keyrings/login home/.psql_history outside/site.pem outside/hidden/file";
    for name in named.split(' ') {
        f.write(name, "text\n");
    }
    f.write("home/.config/other/rc", "api_key = dummy\n");
    f.write("outside/deploy/live", "-----BEGIN OPENSSH PRIVATE KEY-----\n");
    let script = format!(
        "cd ..; cat {named} home/.config/other/rc outside/deploy/live
         ls / . home home/.config home/.config/* home/.config/other home/.local home/.local/share home/.claude \
            outside outside/deploy outside/hidden state state/sessions"
    );
    f.sh(&["--trace-reads", "--hide", "../outside/hidden"], &script).exits(2);
    assert_eq!(suggested_reads(&f), [""; 0]);
    let left_out = f.json(&["suggest"])["left_out"].as_array().unwrap().len();
    assert_eq!((left_out, f.denials().len()), (26, 26), "{:?}", f.denials());
}

#[test]
fn the_summary_offers_to_allow_a_refused_read_and_no_secret() {
    let f = Fixture::new();
    f.write("outside/notes", "text");
    f.write("outside/site.pem", "text");
    let told =
        f.run(&["run", "--trace-reads", "--", "cat", "../outside/notes", "../outside/site.pem"]);
    let offer = |name: &str| told.stderr.contains(&format!("--read {}", f.at(name)));
    assert!(offer("outside/notes") && !offer("outside/site.pem"), "{told:?}");
}

#[test]
fn a_signal_fails_no_traced_call_unless_it_really_waits() {
    let f = Fixture::new();
    let perl = r#"use Time::HiRes "ualarm"; $SIG{ALRM} = sub {}; ualarm(300, 300);
        for (1..1000) { open(F, "<", "/etc/passwd") or $failed++; exec "/missing"; $!{ENOENT} or $failed++ }
        ualarm(200000, 0); open(F, "<", "fifo"); print $failed + 0, " $!""#;
    f.sh(&TRACE, &format!("mkfifo fifo; perl -e '{perl}'"))
        .ok()
        .prints("0 Interrupted system call");
}

#[test]
fn the_real_clis_work_traced_and_limited() {
    for cli in [CLAUDE, CODEX] {
        let (f, mut model) = Model::start(Who::User);
        f.write("outside/file", "text");
        let options = ["--trace-reads", "--max-memory", "2G", "--max-processes", "100"];
        cli.ask_with(&f, &options, &["RUN: cat ../outside/file"]).ok();
        let used = &completed(&f, &mut model)["resources"];
        assert!(used["peak_memory_bytes"].as_u64() > Some(16 << 20), "{used}");
        assert!(f.denials().contains(&"read outside/file 1".into()), "{:?}", f.denials());
        assert_eq!(suggested_reads(&f), ["outside/file"]);
    }
}
