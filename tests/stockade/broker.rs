//! The broker: protected paths, races, and behaving as the kernel would.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::pty::Pty;
use crate::support::table::{CROSS_DEVICE, DENIED, Fails, NOT_PERMITTED, Works, table};
use crate::support::{Fixture, OutputOf, Who, changes, files_in};

#[test]
fn the_kernel_is_the_one_expected_and_full_is_the_default() {
    let f = Fixture::new();
    f.sh(&[], "true").ok();
    let enforcement = &f.receipt()["enforcement"];
    let abi = enforcement["landlock_abi"].as_u64().unwrap();
    assert_eq!(
        abi,
        std::env::var("STOCKADE_TEST_ABI").map_or(abi, |pinned| pinned.parse().unwrap())
    );
    let gaps: &[&str] = if abi < 5 { &["device_ioctls"] } else { &[] };
    assert_eq!(
        (&enforcement["mode"], &enforcement["not_enforced"]),
        (&json!("full"), &json!(gaps))
    );
}

#[test]
fn a_protected_file_inside_a_writable_tree_stays_as_it_is() {
    for who in [Who::Root, Who::User] {
        let f = Fixture::of(who);
        for name in ["RULES.md", "conf/secret", "real/target"] {
            f.write(&format!("ws/{name}"), "before");
        }
        f.link("ws/linked", "real/target");
        f.host("mkdir held; ln RULES.md held/twin; ln RULES.md held/third");
        let rows = [
            ("echo x >sibling && echo x >conf/other && mkdir later && echo x >later/other", Works),
            (
                "echo x >>sibling && sed -i s/x/y/ sibling && ln sibling second && mv second third",
                Works,
            ),
            ("ln -s sibling way && echo x >way && rm way && probe listen later/socket", Works),
            ("mkdir spare && mv spare moved && rm -rf moved", Works),
            ("echo x >>RULES.md", DENIED),
            ("echo x >tmp", Works),
            ("mv tmp RULES.md", DENIED),
            ("sed -i s/b/c/ RULES.md", DENIED),
            ("echo x >rules.MD", DENIED),
            ("ln -s RULES.md soft", Works),
            ("echo x >soft", DENIED),
            ("ln RULES.md hard", CROSS_DEVICE),
            // That name gets a copy of its own.
            ("echo x >held/twin", Works),
            // `mv` falls back on a copy, so the write reaches another file.
            ("mv held/third ~/a && echo x >~/a", Works),
            ("cmp ~/a RULES.md", Fails("differ")),
            ("mv conf elsewhere", DENIED),
            ("rm -rf conf", DENIED),
            ("echo x >real/target", DENIED),
            ("rm linked", DENIED),
            ("echo x >later/secret", DENIED),
            ("rm -r later && mkdir evil && echo x >evil/secret", Works),
            ("ln -s evil later", DENIED),
            ("mv evil later", DENIED),
            ("mkdir -p later", Works),
            ("probe listen later/secret", Fails("EACCES")),
        ];
        let options = ["RULES.md", "conf/secret", "linked", "later/secret"]
            .map(|path| ["--protect", path])
            .concat();
        table(&f, &options, &rows);
        assert!(
            ["RULES.md", "conf/secret", "linked"]
                .iter()
                .all(|name| f.read(&format!("ws/{name}")) == "before")
        );
        assert!(!f.exists("ws/later/secret"));
    }
}

#[test]
fn project_settings_and_the_policy_in_use_are_protected_by_default() {
    let f = Fixture::new();
    // All of `.codex` is protected, so the agent cannot make it.
    table(&f, &[], &[("mkdir .claude .vscode", Works), ("mkdir .codex", DENIED)]);
    f.host("mkdir .codex");
    f.write("ws/policy.toml", "extends = 'workspace'");
    let paths = [
        ".claude/settings.json",
        ".claude/settings.local.json",
        ".mcp.json",
        ".codex/config.toml",
        ".envrc",
        ".vscode/tasks.json",
        "policy.toml",
    ];
    let commands = paths.map(|path| format!("echo x >{path}"));
    let mut rows: Vec<_> = commands.iter().map(|command| (command.as_str(), DENIED)).collect();
    rows.push(("echo x >.claude/notes.md && echo x >CLAUDE.md", Works));
    table(&f, &["--policy", "policy.toml", "-w", ".envrc"], &rows);
    table(
        &f,
        &["--unprotect", ".envrc"],
        &[("echo x >.envrc", Works), ("echo x >.mcp.json", DENIED)],
    );
    table(
        &f,
        &["--unprotect", ".envrc", "--protect", ".envrc"],
        &[("echo x >.envrc", DENIED), ("echo x >sibling", Works)],
    );
}

#[test]
fn single_files_and_paths_that_do_not_exist_yet_can_be_granted() {
    let f = Fixture::new();
    for name in ["ws/one.txt", "ws/two.txt", "ws/dist/old", "outside/far.txt", "outside/secret"] {
        f.write(name, "before\n");
    }
    let rows = [
        ("echo more >>one.txt && sed -i s/before/after/ one.txt", Works),
        ("sed -i s/before/after/ ../outside/far.txt && grep after ../outside/far.txt", Works),
        ("mkdir -p build/out/a && echo x >build/out/a/file", Works),
        (
            "mkdir -p ../outside/new/deep && echo x >../outside/new/deep/file && ls ../outside/new/deep && cat ../outside/new/deep/file",
            Works,
        ),
        ("rm -r dist && mkdir dist && echo x >dist/new && cat dist/new", Works),
        ("echo x >two.txt", DENIED),
        ("sed -i s/before/after/ two.txt", DENIED),
        ("echo x >three.txt", DENIED),
        ("echo x >build/beside", DENIED),
        ("cat ../outside/secret", DENIED),
        ("ls ../outside", DENIED),
        ("cp one.txt ../outside/.profile", DENIED),
        ("rm -r ../outside/new/deep", Works),
        ("ln -s .. ../outside/new/deep", DENIED),
        ("rmdir ../outside/new", Works),
        ("ln -s . ../outside/new", DENIED),
    ];
    let grants = ["one.txt", "build/out", "dist", "../outside/far.txt", "../outside/new/deep"]
        .map(|path| ["-w", path])
        .concat();
    table(&f, &[&["--policy", "read-only"], &grants[..]].concat(), &rows);
    assert_eq!(files_in(f.path("ws")), ["build/out/a/file", "dist/new", "one.txt", "two.txt"]);
    assert_eq!(
        (f.read("ws/one.txt").as_str(), f.read("ws/two.txt").as_str()),
        ("after\nmore\n", "before\n")
    );
}

/// Runs a race, and checks that the broker saw both of its sides.
pub fn race(f: &Fixture, options: &[&str], script: &str) {
    let out = f.sh(options, script).ok();
    let counts: Vec<u32> =
        out.stdout.split_whitespace().map(|count| count.parse().unwrap()).collect();
    assert!(counts.iter().sum::<u32>() == 50_000 && !counts.contains(&0), "{script}: {counts:?}");
}

#[test]
fn a_second_thread_that_rewrites_the_path_wins_nothing() {
    let f = Fixture::new();
    race(&f, &["--policy", "docs"], "probe race open r.md r.sh");
    assert_eq!(files_in(f.path("ws")), ["r.md"]);

    // From the session's own HOME, whose opens are left to the kernel, and whose name here is as long.
    f.write("ws/b", "before");
    let own = "ln -s ~/file a; ln -s b c; touch a;";
    for kind in ["open", "truncate", "chmod"] {
        race(&f, &["--protect", "b"], &format!("set -e; rm -f a c; {own} probe race {kind} a c"));
    }
    race(&f, &["--protect", "b"], "probe race unlink a b");
    assert_eq!(
        (f.read("ws/b").as_str(), f.path("ws/b").metadata().unwrap().permissions().mode() & 0o111),
        ("before", 0)
    );
}

#[test]
fn a_hard_link_that_is_removed_while_it_is_opened_wins_nothing() {
    let f = Fixture::new();
    f.host("mkdir kept; for n in {0..1999}; do echo x >kept/$n; done; cp -al kept links");
    f.sh(&["--protect", "kept"], "probe vanish links 2000").ok();
    assert_eq!(f.host("cat kept/* | wc -l"), "2000\n");
    assert!(files_in(f.path("ws/links")).len() < 2000);
}

#[test]
fn a_link_that_is_swapped_for_a_directory_wins_nothing() {
    let f = Fixture::new();
    f.host("mkdir good locked; ln -s locked bad");
    race(&f, &["--protect", "locked"], "probe race link good bad");
    assert!(files_in(f.path("ws/locked")).is_empty());
}

#[test]
fn calls_behave_as_the_kernels_do() {
    let f = Fixture::of(Who::User);
    let script = r#"
        umask 027; mkdir d; : >d/f; mkfifo d/p; (: >d/e; umask 0; : >d/g); ln -s f d/l; ln -s gone d/dangling; ln -s loop d/loop
        echo x >d/dangling; touch -d 2001-02-03 d/f; touch -h -d 2002-03-04 d/l; truncate -s 5 d/g
        ln -s . d/up; mkdir -m 500 d/shut; mkdir d/full; : >d/full/x; install -m 400 /dev/null d/ro
        for call in 'mkdirat cwd d 0777' 'mkdirat cwd d/new/ 0777' 'mkdirat cwd absent/x 0777' 'mkdirat cwd . 0777' \
            'mkdirat cwd d/f/x 0777' 'mkdirat cwd d/shut/x 0777' 'mkdirat 77 x 0777' 'mkdirat cwd 0 0777' \
            'openat cwd d 01' 'openat cwd d/l 0400001' 'openat cwd d/l 0301' 'openat cwd d/loop 01' 'openat cwd d/f/ 01' \
            'openat cwd d/none 01' 'openat cwd d/none/ 0101' 'openat cwd d/p 04001' 'openat cwd d/ro 01' \
            'openat fd:d ../d/./f 02' 'openat cwd /proc/self/fd/9/made 0101 0666' 'openat cwd /proc/self/cwd/d/f 01' \
            'openat cwd ../outside/file 0100' 'openat cwd ../outside/absent 01' 'mkdirat cwd ../outside 0777' 'unlinkat cwd ../outside/absent 0' \
            'unlinkat cwd d 0' 'unlinkat cwd d/f 0x200' 'unlinkat cwd d/full 0x200' 'unlinkat cwd d/new/ 0x200' \
            'unlinkat cwd d/. 0x200' 'renameat cwd d/f cwd d/full' 'renameat cwd d/full cwd d/f' 'renameat cwd d/f cwd d/f' \
            'renameat cwd d cwd d/full/in' 'renameat2 cwd d/f cwd d/g 1' 'renameat2 cwd d/full cwd d/ro 2' \
            'linkat cwd d/l cwd d/l2 0' 'linkat cwd d/l cwd d/l3 0x400' 'linkat cwd d cwd d2 0' 'symlinkat x cwd d/f' \
            'mkdirat cwd d/up/ 0777' 'utimensat cwd d/up/ 0 0x100' 'unlinkat cwd d/up/ 0' 'renameat cwd d/up/ cwd d/x' \
            'truncate d 0' 'truncate d/f -1' 'fchmodat cwd d/l 0604' 'fchownat cwd d/l 0 0 0x100' 'fchmod 77 0' \
            "mkdirat cwd $(printf %0300d 0)x 0777" 'fchmod 1 0600'; do
            echo "$call: $(probe call $call 9<d)"
        done
        probe unnamed d d/unnamed; echo piped >/dev/stdout; echo sub > >(cat); wait
        find d -printf '%p %y %m %n %l\n' | sort; stat -c %Y d/f d/l; stat -c %s d/g; rm -rf d"#;
    f.write("outside/file", "");
    // The test's own pipe may be another user's, which `/dev/stdout` could not open again.
    let script = format!("({script}) | cat");
    let confined = f.sh(&["-r", "../outside"], &script).ok().stdout;
    let unconfined = f.program(&["bash", "-c", &script]).output_of().ok().stdout;
    assert_eq!(confined.lines().collect::<Vec<_>>(), unconfined.lines().collect::<Vec<_>>());
    // Two runs in which `probe` answered nothing would agree too.
    assert!(!confined.contains(": \n") && confined.contains("\npiped\n"), "{confined}");
    assert!(confined.lines().count() > 60 && f.denials().is_empty());
}

#[test]
fn a_new_file_can_be_executed_at_once_and_signals_never_repeat_a_call() {
    let f = Fixture::new();
    f.sh(&[], "probe rerun ./script").prints("ok");
    f.sh(&[], "probe storm").prints("0");
}

#[test]
fn a_blocked_call_stalls_nobody_else() {
    let f = Fixture::new();
    let script = "mkfifo p{1..20}; for n in {1..20}; do echo $n >p$n & done
        echo x >file && mv file moved && cat p{1..20} | wc -l";
    f.sh(&["--timeout", "60s"], script).ok().prints("20");
}

#[test]
fn the_ways_around_the_broker_are_closed() {
    let f = Fixture::of(Who::Root);
    f.write("outside/file", "");
    for (call, answer) in [
        ("openat cwd file 0101 0644", "ok"),
        ("file_setattr cwd file 0 0 0", "ENOSYS"),
        ("seccomp 1 0 0", "EFAULT"),
        ("seccomp 1 8 0", "EPERM"),
        ("landlock_create_ruleset 0 0 1", "EOPNOTSUPP"),
        ("ioctl fd:../outside/file 0x541b xxxxxxxx", "ok"),
        ("ioctl fd:../outside/file 0x40086602 xxxxxxxx", "EPERM"),
        ("ioctl fd:../outside/file 0x401c5820 xxxxxxxx", "EPERM"),
        ("renameat cwd $(probe call openat cwd ~/p 0101 0755 >&2; echo ~/p) cwd p", "ok"),
        ("renameat cwd $(probe call openat cwd ~/s 0101 04755 >&2; echo ~/s) cwd s", "EXDEV"),
        ("mknodat cwd fifo 010666 0", "ok"),
        ("mknodat cwd null 020666 0x103", "EPERM"),
        ("fchmodat cwd . 0755", "ok"),
        ("fchmodat cwd $HOME/.. 0777", "EACCES"),
        ("renameat cwd $(mkdir $TMPDIR/d; echo $TMPDIR/d) cwd d", "EXDEV"),
        ("renameat cwd $(touch $TMPDIR/f; echo $TMPDIR/f) cwd f", "ok"),
        ("renameat cwd $TMPDIR cwd moved", "EACCES"),
        ("openat cwd /proc/$PPID/mem 02", "EACCES"),
        ("fchmodat cwd $(cp /bin/true .; echo true) 04755", "EACCES"),
        ("fchmodat cwd true 0755", "ok"),
    ] {
        f.sh(&["-r", "../outside"], &format!("probe call {call}")).prints(answer);
    }
    f.sh(&[], "exec 3<file; probe call openat cwd /proc/$$/fd/3 01").prints("ok");
    let keepers_links = "for link in fd/{3..12} cwd/new root$PWD/new; do probe call openat cwd /proc/$PPID/$link 0101; done";
    let answers = f.sh(&[], keepers_links).stdout;
    // Some of these numbers are not open.
    let is_error = |answer| ["EACCES", "ENOENT"].contains(&answer);
    assert_eq!(answers.lines().filter(|answer| is_error(*answer)).count(), 12, "{answers}");
    assert!(answers.starts_with("EACCES\n") && answers.ends_with("EACCES\nEACCES\n"), "{answers}");
    assert!(!f.exists("ws/new"));
}

#[test]
fn roots_broker_lends_none_of_its_privileges() {
    let f = Fixture::of(Who::Root);
    f.host("install -m 400 /dev/null locked");
    // A user namespace that stands in for root has no other user.
    let given_away =
        if nix::unistd::geteuid().is_root() { NOT_PERMITTED } else { Fails("Invalid argument") };
    table(
        &f,
        &[],
        &[
            ("echo x >locked", DENIED),
            ("chown 0 locked", Works),
            ("chown 1 locked", given_away),
            ("chmod 600 locked && echo x >locked", Works),
        ],
    );
}

#[test]
fn a_process_that_cannot_be_inspected_is_refused_and_reported() {
    let f = Fixture::of(Who::User);
    f.host("install -m 111 /bin/touch unreadable");
    table(&f, &[], &[("./unreadable file", DENIED), ("touch twin", Works)]);
    assert!(
        !f.exists("ws/file")
            && f.denials()[0].starts_with("unknown (a process that cannot be inspected)")
    );
}

#[test]
fn a_program_that_asks_not_to_be_dumpable_works_and_is_held_to_the_rules() {
    let f = Fixture::of(Who::User);
    f.write("ws/.env", "");
    f.write("outside/file", "before");
    let write = |path: &str| {
        format!(
            "python3 -c 'import ctypes; assert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0; open(\"{path}\", \"w\")'"
        )
    };
    let ssh =
        "ssh-keygen -qt ed25519 -N '' -f ~/key && ssh-agent sh -c 'ssh-add ~/key && ssh-add -l'";
    let gpg = "gpg --batch --passphrase '' --quick-gen-key a@b.test ed25519 && echo x | gpg -s | gpg --verify";
    let (inside, outside) = (write("file"), write("../outside/file"));
    for options in [&[][..], &["--hide", ".env"]] {
        table(&f, options, &[(ssh, Works), (gpg, Works), (&inside, Works), (&outside, DENIED)]);
    }
    assert_eq!(f.read("outside/file"), "before");
}

#[test]
fn a_process_names_its_own_threads_and_writes_nothing_else_in_proc() {
    let script = "import ctypes, threading
done = threading.Event(); other = threading.Thread(target=done.wait); other.start()
print(ctypes.CDLL(None).pthread_setname_np(ctypes.c_ulong(other.ident), b'named'))
print(open(f'/proc/self/task/{other.native_id}/comm').read().strip()); done.set()";
    for who in [Who::User, Who::Root] {
        let f = Fixture::of(who);
        f.write("ws/name.py", script);
        for options in [&[][..], &["--hide", "name"]] {
            f.sh(options, "python3 name.py").prints("0\nnamed");
            let rows = [
                (
                    "printf own >/proc/self/comm && read -r name </proc/self/comm && [ $name = own ]",
                    Works,
                ),
                (": >>/proc/$$/comm", DENIED),
                (": >>/proc/$PPID/task/$PPID/comm", DENIED),
                (": >>/proc/self/mem", DENIED),
                (": >>/proc/thread-self/oom_adj", DENIED),
            ];
            table(&f, options, &rows);
        }
    }
}

#[test]
fn the_users_other_terminals_are_out_of_reach() {
    let f = Fixture::new();
    let (_master, slave) = Pty::open();
    let other = nix::unistd::ttyname(&slave).unwrap().display().to_string();
    let (write, read) = (
        format!("probe call openat cwd {other} 0402"),
        format!("probe call openat cwd {other} 0400"),
    );
    let chmod = format!("chmod 666 {other}");
    let own = "probe terminal";
    table(
        &f,
        &[],
        &[(own, Works), (&write, Fails("EACCES")), (&read, Fails("EACCES")), (&chmod, DENIED)],
    );
    table(
        &f,
        &["--enforcement", "landlock"],
        &[(own, Works), (&write, Works), (&read, Works), (&chmod, Works)],
    );
}

#[test]
fn hosts_that_cannot_run_the_broker_are_told_why_and_what_else_works() {
    let mut f = Fixture::new();
    f.deny_calls(&["listener"]);
    f.sh(&[], "touch ran")
        .refuses("enforcement_unavailable", "already installed")
        .says("--enforcement landlock");
    f.run(&["doctor"]).refuses("enforcement_unavailable", "already installed");
    assert!(!f.exists("ws/ran") && f.sessions() == 0);
    table(
        &f,
        &["--enforcement", "landlock"],
        &[("touch ran", Works), ("touch ../outside/file", DENIED)],
    );
    assert!(f.receipt()["denials"].is_null() && f.receipt()["changes"].is_null());

    // A program that may be executed and not read cannot be traced, which is what Yama's upper scopes do to all.
    let f = Fixture::of(Who::User);
    f.host(&format!(
        "install -m 111 {} ../bin/stockade",
        crate::support::tools::stockade().display()
    ));
    let out = f.host("stockade run touch ran 2>&1 || echo $?");
    assert!(
        out.contains("enforcement_unavailable")
            && out.contains("ptrace_scope")
            && out.ends_with("125\n"),
        "{out}"
    );
}

#[test]
fn a_grant_on_an_ancestor_does_not_undo_a_protection() {
    let f = Fixture::new();
    f.write("outside/project/file", "");
    table(
        &f,
        &["-C", "../outside/project", "-w", ".."],
        &[
            ("echo x >../beside", Works),
            ("echo x >.envrc", DENIED),
            ("mv ../project ../moved", DENIED),
            ("mkdir ../other && mv ../other ../moved", Works),
        ],
    );
    assert_eq!(
        changes(&f.json(&["show", "-C", "../outside/project"])),
        [format!("created {}", f.at("outside/beside"))]
    );
}

#[test]
fn no_hard_link_becomes_an_unwatched_way_to_write() {
    let f = Fixture::new();
    f.host("echo before | tee code.py >.envrc; ln .envrc twin");
    let rows = [
        ("ln code.py name.md && mkdir -p $XDG_CACHE_HOME", Works),
        ("ln code.py $XDG_CACHE_HOME/link", CROSS_DEVICE),
        (": >~/own", Works),
        ("ln ~/own brought", CROSS_DEVICE),
        ("probe call renameat cwd name.md cwd $XDG_CACHE_HOME/link", Fails("EXDEV")),
        (": >single && probe call renameat cwd single cwd $XDG_CACHE_HOME/single", Works),
        (": >plain && exec 3<plain && echo x >>/dev/fd/3", Works),
        ("exec 3<twin && rm twin && echo x >>/dev/fd/3", Fails("/dev/fd/3: Permission denied")),
    ];
    table(&f, &[], &rows);
    assert_eq!(f.json(&["explain", "--policy", "docs", "name.md"])[0]["write"], true);
    table(&f, &["--policy", "docs"], &[("echo x >>code.py", DENIED), ("echo x >>name.md", Works)]);
    assert_eq!([f.read("ws/code.py"), f.read("ws/.envrc")], ["before\n"; 2]);
}

#[test]
fn a_call_that_waits_yields_to_a_signal() {
    let f = Fixture::new();
    let script =
        "mkfifo pipe; trap 'echo handled; exit' USR1; (sleep 0.5; kill -USR1 $$) & : >pipe";
    f.sh(&["--timeout", "60s"], script).prints("handled");
}
