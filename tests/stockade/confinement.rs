//! What the kernel allows and refuses in every mode, for root and for an ordinary user.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use serde_json::json;

use crate::support::records::codex;
use crate::support::table::{CROSS_DEVICE, DENIED, Fails, NOT_PERMITTED, Outcome, Works, table};
use crate::support::{Fixture, NOBODY, OutputOf, Running, Who, text};

/// Runs `check` for each user and each enforcing mode.
fn everywhere(check: impl Fn(&mut Fixture, &[&str])) {
    for who in [Who::Root, Who::User] {
        for mode in ["full", "landlock"] {
            check(&mut Fixture::of(who), &["--enforcement", mode]);
        }
    }
}

/// `refusal`, unless a run in this mode says that it does not enforce `gap`.
fn unless_listed(f: &Fixture, mode: &[&str], gap: &str, refusal: Outcome) -> Outcome {
    f.sh(mode, "true").ok();
    let receipt = f.receipt();
    let gaps = receipt["enforcement"]["not_enforced"].as_array().unwrap();
    if gaps.contains(&json!(gap)) { Works } else { refusal }
}

#[test]
fn writes_and_reads_stay_inside_the_grants() {
    everywhere(|f, mode| {
        for name in ["outside/file", "home/.ssh/key", "ws-old/file", "extra/file", "shown/file"] {
            f.write(name, "before");
        }
        f.write("shown/long", "before");
        let truncates = unless_listed(f, mode, "truncation", Fails("EACCES"));
        let rows = [
            ("echo x >new && mkdir -p a/b && mv new a/b && ln -s b a/l && rm -r a", Works),
            (
                "echo x >~/file && echo x >$TMPDIR/file && mv $TMPDIR/file moved && echo x >/dev/null",
                Works,
            ),
            ("echo x >../extra/new && echo x >>../extra/new && rm ../extra/new", Works),
            (
                "probe call truncate ../extra/file 0 && probe call openat cwd ../extra/file 01000",
                Works,
            ),
            ("ln moved second && ls ../shown", Works),
            ("cat ../shown/file /etc/passwd", Works),
            ("echo x >../shown/file", DENIED),
            ("echo x >../ws-old/file", DENIED),
            ("echo x >../outside/new", DENIED),
            ("echo x >>../outside/file", DENIED),
            ("rm ../outside/file", DENIED),
            ("mv ../outside/file .", DENIED),
            ("ln ../shown/file hard", CROSS_DEVICE),
            ("ln -s ../outside/file soft", Works),
            ("echo x >soft", DENIED),
            ("probe call truncate ../shown/long 0", truncates),
            ("probe call openat cwd ../shown/long 01000", truncates),
            ("cat ../outside/file", DENIED),
            ("cat ../home/.ssh/key", DENIED),
            ("ls ../home", DENIED),
            ("ls ../state/sessions", DENIED),
            ("cat ~/../session.json", DENIED),
            ("echo x >~/../runs/1/receipt.json", DENIED),
        ];
        table(f, &[mode, &["-w", "../extra", "-r", "../shown"]].concat(), &rows);
        assert!(
            ["outside/file", "shown/file", "ws-old/file"]
                .iter()
                .all(|name| f.read(name) == "before")
        );
        table(
            f,
            &[mode, &["--policy", "read-only"]].concat(),
            &[
                ("cat moved && touch ~/x && rm ~/x", Works),
                ("touch x", DENIED),
                ("rm moved", DENIED),
            ],
        );
    });
}

#[test]
fn the_agent_has_no_privileges_and_no_inherited_descriptors() {
    everywhere(|f, mode| {
        let status = f.sh(mode, "grep -E '^(Cap(Inh|Prm|Eff|Amb)|NoNewPrivs|Seccomp|SigBlk):' /proc/self/status | cut -f2 | xargs");
        status.prints(&format!("{} 1 2", ["0000000000000000"; 5].join(" ")));
        f.through = ["bash", "-c", "exec \"$@\" 3>../outside/a 200>../outside/b", "-"]
            .map(Into::into)
            .into();
        f.sh(mode, "ls /proc/$$/fd; :").prints("0\n1\n2");
        f.through.extend(["probe", "deny", "close_range=38", "--"].map(String::from));
        f.sh(mode, "ls /proc/$$/fd; :").prints("0\n1\n2");
    });
}

#[test]
fn the_ways_around_landlock_are_closed() {
    everywhere(|f, mode| {
        for (call, answer) in [
            ("getpid", "ok"),
            ("unshare 0x400", "ok"),
            ("unshare 0x10000000", "EPERM"),
            ("chroot .", "EPERM"),
            ("mount none . tmpfs", "EPERM"),
            ("keyctl 0 -3 0", "EPERM"),
            ("io_uring_setup 1 0", "ENOSYS"),
            ("clone3 0 0", "ENOSYS"),
            ("setxattrat cwd . 0", "ENOSYS"),
            ("x32_getpid", "ENOSYS"),
            ("prlimit64 $PPID 7 0 0", "ok"),
            ("prlimit64 $PPID 7 xxxxxxxxxxxxxxxx 0", "EPERM"),
            ("ptrace 0x4206 $PPID 0 0", "EPERM"),
        ] {
            f.sh(mode, &format!("probe call {call}")).prints(answer);
        }
    });
}

#[test]
fn other_processes_and_their_sockets_are_out_of_reach_or_listed() {
    everywhere(|f, mode| {
        let bystander = Running::of(f.program(&["cat"]));
        let name = f.at("abstract");
        let _abstract =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        let _named = UnixListener::bind(f.path("outside/socket")).unwrap();
        let unless = |gap, refusal| unless_listed(f, mode, gap, refusal);
        // The broker and Landlock's scopes refuse an abstract socket with different errors.
        let scoped = if mode.contains(&"full") { Fails("EACCES") } else { Fails("EPERM") };
        let rows = [
            ("sleep 9 & kill $!", Works),
            ("cat /proc/$$/environ >/dev/null", Works),
            (&format!("probe listen own && probe listen @{name}-own"), Works),
            (&format!("kill -0 {}", bystander.pid()), unless("signals", NOT_PERMITTED)),
            (&format!("cat /proc/{}/environ", bystander.pid()), DENIED),
            (&format!("probe connect @{name}"), unless("abstract_unix_sockets", scoped)),
            ("probe connect ../outside/socket", unless("host_unix_sockets", Fails("EACCES"))),
        ];
        table(f, mode, &rows);
        table(
            f,
            &[mode, &["--allow-socket", "../outside/socket"]].concat(),
            &[("probe connect ../outside/socket", Works)],
        );
    });
}

#[test]
fn redirected_output_can_be_reopened() {
    everywhere(|f, mode| {
        f.through = ["bash", "-c", "exec \"$@\" >../outside/log", "-"].map(Into::into).into();
        f.sh(mode, "echo line >/dev/stdout").ok();
        assert_eq!(f.read("outside/log"), "line\n");
    });
}

#[test]
fn it_works_without_namespaces_and_without_clone3() {
    everywhere(|f, mode| {
        f.deny_calls(&["unshare=1", "setns=1", "mount=1", "clone3=38"]);
        codex::stand_in(f, "touch inside ../outside/file");
        f.run(&[mode, &["--network", "open", "codex", "exec"]].concat())
            .exits(1)
            .says("outside/file': Permission denied");
        assert!(f.exists("ws/inside") && !f.exists("outside/file"));
    });
}

#[test]
fn a_failing_set_up_step_is_named_with_its_errno() {
    let mut f = Fixture::new();
    f.deny_calls(&["landlock_restrict_self=1"]);
    f.sh(&[], "touch ran")
        .refuses("launch_failed", "Landlock rules")
        .says("Operation not permitted");
    assert!(!f.exists("ws/ran") && f.sessions() == 0);
}

#[test]
fn a_missing_or_old_landlock_is_refused_unless_waived_by_name() {
    let mut f = Fixture::new();
    f.deny_calls(&["landlock_create_ruleset=38"]);
    for options in [&[][..], &["--enforcement", "landlock"]] {
        f.sh(options, "touch ran").refuses("enforcement_unavailable", "ENOSYS");
    }
    f.run(&["doctor"]).refuses("enforcement_unavailable", "Landlock");
    assert!(!f.exists("ws/ran") && f.sessions() == 0);
    f.sh(&["--enforcement", "none"], "touch ../outside/ran").ok();
    let enforcement = &f.receipt()["enforcement"];
    assert_eq!(
        (&enforcement["mode"], &enforcement["not_enforced"][0]),
        (&json!("none"), &json!("file_writes"))
    );

    f.through = ["probe", "abi", "1", "--"].map(Into::into).into();
    f.sh(&[], "touch ran").refuses("enforcement_unavailable", "--enforcement landlock");
    f.write("shown/file", "before");
    let rows = [
        ("touch ran", Works),
        ("touch ../outside/file", DENIED),
        ("probe call truncate ../shown/file 0", Works),
    ];
    table(&f, &["--enforcement", "landlock", "-r", "../shown"], &rows);
    let gaps = [
        "protected_paths",
        "file_metadata",
        "other_terminals",
        "truncation",
        "device_ioctls",
        "signals",
        "abstract_unix_sockets",
        "host_unix_sockets",
        "hard_links",
        "other_processes",
        "local_services",
    ];
    assert_eq!(
        f.receipt()["enforcement"],
        json!({"mode": "landlock", "landlock_abi": 1, "not_enforced": gaps, "inner_sandbox": null})
    );
}

#[test]
fn what_landlock_cannot_hold_is_refused() {
    let f = Fixture::new();
    f.write("ws/src/file", "");
    for (options, detail) in [
        (&["--protect", "src"][..], "protect"),
        (&["--policy", "docs"], "Markdown"),
        (&["--policy", "read-only", "-w", "src/file"], "not an existing directory"),
        (&["--policy", "read-only", "-w", "later"], "not an existing directory"),
        (&["--policy", "ci"], "network"),
        (&["--allow-host", "example.test"], "network"),
        (&["--max-tokens", "1"], "no harness"),
    ] {
        f.sh(&[&["--enforcement", "landlock"], options].concat(), "true")
            .refuses("enforcement_unavailable", detail);
    }
    let options =
        ["--enforcement", "landlock", "--policy", "read-only", "-w", "src", "--protect", "other"];
    table(&f, &options, &[("touch src/new", Works), ("touch other", DENIED)]);
}

#[test]
fn home_and_the_root_need_a_grant_by_name_and_the_state_directory_is_never_granted() {
    let f = Fixture::new();
    let home = f.at("home");
    f.sh(&["-C", &home], "true").refuses("invalid_arguments", &format!("-w {home}"));
    f.sh(&["-C", "/"], "true").refuses("invalid_arguments", "-r /");
    table(&f, &["-C", &home, "-w", "."], &[("touch file", Works)]);
    table(&f, &["-C", &home, "-r", "."], &[("cat file", Works), ("touch other", DENIED)]);
    f.sh(&["-w", ".."], "true").refuses("invalid_write_contract", "state directory");
    f.sh(&["-r", "../state/sessions"], "true").refuses("invalid_write_contract", "state directory");
    table(
        &f,
        &["-r", ".."],
        &[("cat ../home/file", Works), ("cat ~/../session.json", DENIED), ("ls ../state", DENIED)],
    );
}

#[test]
fn one_run_cannot_widen_the_next() {
    let mut f = Fixture::new();
    f.write("secret/bin/key", "secret");
    f.write("outside/victim", "before");
    f.sh(&["--policy", "read-only", "-w", "."], "mkdir out").ok();
    f.sh(&["-w", "out"], "rmdir out; ln -s ../outside out; ln -s ../secret/bin tools").ok();
    f.run(&["resume"]).refuses("invalid_write_contract", "link");
    f.sh(&["-w", "out"], "true").refuses("invalid_write_contract", "leaves the workspace");
    f.sh(&["--receipt", "out/victim"], "true")
        .refuses("invalid_write_contract", "leaves the workspace");
    f.link("ws/docs", ".");
    f.sh(&["--policy", "read-only", "-w", "docs"], "true")
        .refuses("invalid_write_contract", "leads up");
    f.prepend_path(&f.at("ws/tools"));
    table(&f, &["--policy", "read-only"], &[("cat ../secret/bin/key", DENIED), ("ls", Works)]);
    table(&f, &["-r", "../secret"], &[("cat ../secret/bin/key", Works)]);

    f.sh(&["--receipt", "receipt.json"], "ln -s ../outside/victim receipt.json").ok();
    assert!(
        f.read("ws/receipt.json").contains("\"session\"") && f.read("outside/victim") == "before"
    );
    f.write("ws/build/old", "");
    f.sh(&["--receipt", "build/receipt.json"], "rm -r build").ok();
    assert!(f.exists("ws/build/receipt.json"));
}

#[test]
fn user_runs_the_agent_as_someone_else_and_only_root_may_ask() {
    let ids = format!("{NOBODY}:{NOBODY}");
    Fixture::of(Who::User).sh(&["--user", &ids], "true").refuses("invalid_arguments", "root");
    let f = Fixture::new();
    f.host("chmod 755 ..");
    let out = f
        .command(&["run", "--user", &ids, "bash", "-c", "touch ~/x $TMPDIR/x; id -u; id -G"])
        .output_of();
    if nix::unistd::geteuid().is_root() {
        out.ok().prints("65534\n65534").says("uid 65534 cannot write");
        f.host(&format!("chown {ids} ."));
        table(
            &f,
            &["--user", &ids],
            &[("touch file", Works), ("ls ~", Works), ("ls ~/..", DENIED)],
        );
        f.host(&format!(
            "test $(stat -c %u file) = {NOBODY} -a $(stat -c %u {}) = 0",
            text(&f.receipt()["paths"]["events"])
        ));
    } else {
        out.refuses("invalid_arguments", "root");
    }
}
