//! A run's own names in /tmp and /dev/shm, beside those of its neighbours.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use serde_json::json;

use crate::support::table::{CROSS_DEVICE, DENIED, Fails, Works, table};
use crate::support::{Fixture, NOBODY, Running, Who, changes, eventually, files_in, listed, text};

/// A fixture, with the start of the names that only it uses: `$T` in /tmp, and `$M` in /dev/shm.
struct Shared {
    f: Fixture,
    tmp: String,
    memory: String,
}

impl Shared {
    fn of(who: Who) -> Self {
        let mut f = Fixture::of(who);
        let tmp = format!("{}.", f.root.display());
        let memory = tmp.replace("/tmp/", "/dev/shm/");
        f.set("T", &tmp);
        f.set("M", &memory);
        Self { f, tmp, memory }
    }

    fn start(&self, script: &str) -> Running {
        self.f.start(&[&["run"], PASS, &["bash", "-ec", script]].concat())
    }

    /// The ends of the fixture's names that are in either directory now.
    fn names(&self) -> Vec<String> {
        let entries = ["/tmp", "/dev/shm"].into_iter().flat_map(|dir| fs::read_dir(dir).unwrap());
        let paths = entries.map(|entry| entry.unwrap().path().display().to_string());
        let end = |path: String| {
            path.strip_prefix(&self.tmp).or(path.strip_prefix(&self.memory)).map(String::from)
        };
        let mut names: Vec<_> = paths.filter_map(end).collect();
        names.sort();
        names
    }

    fn kept(&self, name: &str) -> String {
        format!("{}{}{name}", text(&self.f.receipt()["paths"]["tmp"]), &self.tmp["/tmp".len()..])
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.f.program(&["bash", "-c", "rm -rf \"${T:?}\"* \"${M:?}\"*"]).status();
    }
}

const PASS: &[&str] = &["--env", "T", "--env", "M"];

#[test]
fn everyday_commands_give_the_bare_result() {
    let script = r#"set -e; umask 022
        echo hi >${T}a; echo more >>${T}a; sed -i s/hi/ho/ ${T}a; cat ${T}a; stat -c '%F %h %a' ${T}a
        printf '#!/bin/sh\necho script\n' >${T}s; chmod +x ${T}s; ${T}s
        cp /bin/echo ${T}e; ${T}e program
        mkdir ${T}d; cp -r src ${T}d; mv ${T}d ${T}moved; cp -r ${T}moved/src back; ls ${T}moved back
        mv ${T}a ${T}moved/a; mv ${T}moved/a ${T}b; mv ${T}b back/b; mv back/b ${T}e; cat ${T}e
        mv ${T}moved/src again; cat again/x; ln -s ${T}e ${T}moved/link; cat ${T}moved/link
        ln ${T}e ${T}twin; stat -c %h ${T}twin; rm ${T}e; cat ${T}twin
        file=$(mktemp ${T}XXXX); dir=$(mktemp -d ${T}XXXX); stat -c %a $file $dir; rm $file; rmdir $dir
        mkfifo ${T}p; echo piped >${T}p & cat ${T}p; wait
        install -m 400 src/x ${T}ro; cat ${T}ro; mkdir -p ${T}deep/er; rm -r ${T}deep
        echo memory >${M}m; cat ${M}m; mkdir ${M}d; cp ${M}m ${M}d; ls ${M}d
        git init -q ${T}git; git -C ${T}git config core.pager less; echo : >${T}git/.git/hooks/pre-commit
        python3 -c "if 1:
            import os, socket
            T = os.environ['T']
            server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
            server.bind(T + 'sock'); server.listen(); client.connect(T + 'sock'); client.send(b'sent')
            print(server.accept()[0].recv(4), server.getsockname() == T + 'sock')
            os.close(os.open('/tmp', os.O_TMPFILE | os.O_RDWR))
            unnamed = os.open(T + 'moved', os.O_TMPFILE | os.O_RDWR)
            os.link(f'/proc/self/fd/{unnamed}', 'named', dst_dir_fd=os.open(T + 'moved', os.O_RDONLY))"
        rm -r back again"#;
    for (who, options) in [(Who::Caller, &[][..]), (Who::User, &["--hide", ".env"])] {
        let shared = Shared::of(who);
        let f = &shared.f;
        f.write("ws/src/x", "source\n");
        f.write("ws/.env", "");
        let bare = f.host(&format!("{script}; rm -r $T* $M*"));
        f.sh(&[PASS, options].concat(), script).ok().prints(bare.trim_end());
        let receipt = f.receipt();
        assert_eq!((changes(&receipt), f.denials(), shared.names()), (vec![], vec![], vec![]));
        assert_eq!(fs::read_to_string(shared.kept("twin")).unwrap(), "ho\nmore\n");
    }
}

#[test]
fn a_neighbours_entries_and_another_runs_are_out_of_reach() {
    let shared = Shared::of(Who::Caller);
    let f = &shared.f;
    f.host("echo secret | tee ${T}file >${M}file; mkdir ${T}dir ${T}empty; echo secret >${T}dir/x; ln -s $PWD/../outside ${T}link");
    // An earlier run's links, and a name that was its own before a neighbour took it.
    f.sh(PASS, "mkdir ${T}was; ln -s ${T}was planted; ln -s ${T}dir ${T}was/link").ok();
    f.host("mkdir ${T}was");
    let _listener = UnixListener::bind(format!("{}sock", shared.tmp)).unwrap();
    let mut other = shared.start(
        "echo secret >${T}other; echo $STOCKADE_SOCKET $TMPDIR $HOME; read -r; cat ${T}other",
    );
    let line = other.line();
    let [socket, tmpdir, home] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
    let refused = Fails("EACCES");
    table(
        f,
        PASS,
        &[
            ("echo own >${T}own; mkdir ${T}d; cat ${T}own", Works),
            ("ls /tmp", DENIED),
            ("ls /dev/shm", DENIED),
            ("ls ${T}dir", DENIED),
            ("cat ${T}file", DENIED),
            ("cat <>${M}file", DENIED),
            ("cat ${T}other", DENIED),
            ("echo x >${T}other", DENIED),
            ("echo x >${T}dir/new", DENIED),
            ("echo x >${T}link/new", DENIED),
            ("echo x >planted/new", DENIED),
            ("ls planted/", DENIED),
            ("chmod 777 ${T}file", DENIED),
            ("chmod 700 /tmp/${T#/tmp/}d/../${T#/tmp/}dir", DENIED),
            ("rm -f ${T}file", DENIED),
            ("rmdir ${T}empty", DENIED),
            ("mv ${T}own ${T}file", DENIED),
            ("mv -T ${T}d ${T}empty", DENIED),
            ("mv ${T}file ${T}own", DENIED),
            ("mv ${T}file ${T}free", DENIED),
            ("mv ${T}file ${T}d", DENIED),
            ("ln ${T}file ${T}free", CROSS_DEVICE),
            ("ln ${T}file ${T}d/hard", CROSS_DEVICE),
            ("ln ${T}own hard", CROSS_DEVICE),
            ("ln -s ${T}file ${T}d/link", Works),
            ("echo x >${T}d/link", DENIED),
            ("cat ${T}d/link", DENIED),
            ("probe connect ${T}sock", refused),
            (&format!("probe connect {socket}"), refused),
            (&format!("touch {tmpdir}/x"), DENIED),
            (&format!("cat <>{tmpdir}.spares/0/files-0"), DENIED),
            ("echo x >$TMPDIR.spares/0/files-0", DENIED),
            (&format!("cat <>{home}/../session.json"), DENIED),
            ("echo x >$HOME/../session.json", DENIED),
        ],
    );
    assert_eq!(shared.names(), ["dir", "empty", "file", "file", "link", "other", "sock", "was"]);
    assert_eq!(f.host("cat ${T}file ${M}file ${T}dir/*"), "secret\n".repeat(3));
    other.send("\n");
    other.finish().ok().prints("secret");
}

#[test]
fn trusted_names_and_links_are_refused_with_the_reason() {
    let mut shared = Shared::of(Who::Caller);
    let (bin, hidden) = (format!("{}bin", shared.tmp), format!("{}hidden/.", shared.tmp));
    shared.f.prepend_path(&bin);
    let f = &shared.f;
    table(
        f,
        &[PASS, &["--hide", &hidden]].concat(),
        &[
            ("mkdir ${T}d; touch ${T}own ${T}d/package.json; ln -s x ${T}d/link", Works),
            ("touch ${T}vite.config.js", DENIED),
            ("mv ${T}own ${T}vite.CONFIG.ts", DENIED),
            ("ln ${T}own ${T}jest.config.js", DENIED),
            ("mkdir ${T}cache-$(id -u)", DENIED),
            ("mkdir /tmp/.${T#/tmp/}", DENIED),
            ("mkdir ${T}bin", DENIED),
            ("mkdir ${T}hidden", DENIED),
            ("ln -s /etc ${T}link", DENIED),
            ("mv ${T}d/link ${T}link", DENIED),
        ],
    );
    let denials = listed(&f.receipt(), "denials", &["target", "reason"]).join("\n");
    for reason in ["config.js tools would apply", "programs trust", "PATH", "link another program"]
    {
        assert!(denials.contains(reason), "{denials}");
    }
}

#[test]
fn a_name_that_changes_hands_is_no_longer_the_runs() {
    let shared = Shared::of(Who::Caller);
    let f = &shared.f;
    f.host("echo secret >${T}held; ln ${T}held ../outside/held; echo secret >${T}gone");
    let mut run = shared.start(
        r#"touch ${T}file ${M}file ${T}freed; mkdir ${T}dir; rm ${T}freed
        python3 -c "if 1:
            import os
            paths = [os.environ['T'] + name for name in ['held', 'gone']]
            held = [os.open(path, os.O_PATH) for path in paths]
            print('ready', flush=True); input()
            for path, fd in zip(paths, held):
                open(path, 'w').close()
                try: print(open(f'/proc/self/fd/{fd}', 'r+').read())
                except PermissionError: print('refused')"
        for name in ${T}file ${M}file ${T}freed ${T}dir/x; do cat <>$name || rm -f $name || echo refused; done"#,
    );
    assert_eq!(run.line(), "ready");
    f.host("rm -r ${T}{held,gone,file,dir} ${M}file; ln -s $PWD/../outside ${T}dir; echo secret | tee ${T}{file,freed,dir/x} ${M}file");
    run.send("\n");
    run.finish().ok().prints(&["refused"; 6].join("\n"));
    assert_eq!(shared.names(), ["dir", "file", "file", "freed"]);
    assert_eq!(f.host("cat ${T}{file,freed,dir/x,dir/held} ${M}file"), "secret\n".repeat(5));
}

#[test]
fn a_race_for_a_name_wins_no_neighbours_file() {
    let shared = Shared::of(Who::Caller);
    let f = &shared.f;
    f.write("outside/theirs", "secret");
    let mut run = shared.start(
        r#"python3 -c "if 1:
            import os, time
            name, own = os.environ['T'] + 'contested', os.environ['T'] + 'own'
            open(own, 'w').close()
            won = lost = 0
            print('ready', flush=True)
            while min(won, lost) < 100:
                try:
                    os.rename(own, name)
                    os.write(fd := os.open(name, os.O_RDWR), b'x'); os.close(fd)
                    os.rename(name, own); os.link(own, name); os.unlink(name)
                    won += 1
                except (PermissionError, FileExistsError): lost += 1
            print('done')""#,
    );
    assert_eq!(run.line(), "ready");
    let (theirs, name) = (f.path("outside/theirs"), format!("{}contested", shared.tmp));
    while run.child.try_wait().unwrap().is_none() {
        if fs::hard_link(&theirs, &name).is_ok() {
            std::thread::yield_now();
            assert_eq!(fs::read_to_string(&name).unwrap(), "secret");
            fs::remove_file(&name).unwrap();
        }
        std::thread::yield_now();
    }
    run.finish().ok().prints("done");
    assert_eq!(f.read("outside/theirs"), "secret");
}

#[test]
fn the_names_are_kept_in_the_session_and_the_next_run_finds_them_free() {
    // In the second round the session is on another file system, so the files are copied.
    let elsewhere = tempfile::tempdir_in("/dev/shm").unwrap();
    for (who, state) in [(Who::User, None), (Who::Caller, Some(elsewhere.path()))] {
        let mut shared = Shared::of(who);
        if let Some(state) = state {
            shared.f.set("STOCKADE_HOME", state.to_str().unwrap());
        }
        let f = &shared.f;
        f.write("outside/theirs", "theirs");
        let script = "mkdir ${T}d ${T}d/shut ${M}d; echo work >${T}d/shut/x; ln -s $PWD/../outside ${T}d/link
            ln -s $PWD/../outside ${M}d/link; chmod 0 ${T}d/shut/x ${T}d/shut ${T}d; echo $TMPDIR";
        let out = shared.start(script).finish().ok().says("from /tmp   kept in");
        let kept = shared.kept("d");
        assert_eq!(files_in(&kept), ["link", "shut/x"]);
        assert_eq!(fs::read_to_string(format!("{kept}/shut/x")).unwrap(), "work\n");
        assert_eq!((shared.names(), f.read("outside/theirs")), (vec![], "theirs".into()));
        let pool = format!("{}.spares", out.stdout.trim());
        assert!(
            !Path::new(&pool).exists() && !Path::new(&pool.replace("/tmp", "/dev/shm")).exists()
        );

        f.run(&["verify"]).ok();
        f.run(&["resume"]).ok().says("is not put back").says("/tmp/1");
        f.run(&["rm"]).ok();
        assert!(!Path::new(&kept).exists() && f.exists("outside/theirs"));
        f.sh(PASS, "touch ${T}x").ok();
        let kept = shared.kept("x");
        f.run(&["gc", "--max-size", "1"]).ok();
        assert!(!Path::new(&kept).exists());
        f.sh(PASS, "touch ${T}x; rm ${T}x").ok();
        assert_eq!(f.receipt()["paths"]["tmp"], json!(null));
    }
}

#[test]
fn the_names_leave_after_a_crash_and_a_neighbours_stay() {
    for (supervisor, keeper) in [(true, false), (false, true), (true, true)] {
        let shared = Shared::of(Who::Caller);
        let mut run =
            shared.start("echo work | tee ${T}a ${T}b >${M}a; rm ${T}b; echo $PPID; read -r");
        let keepers_pid = Pid::from_raw(run.line().parse().unwrap());
        if keeper && supervisor {
            run.signal(Signal::SIGSTOP);
        }
        if keeper {
            kill(keepers_pid, Signal::SIGKILL).unwrap();
        }
        if supervisor {
            run.signal(Signal::SIGKILL);
        }
        run.finish();
        shared.f.host("echo theirs >${T}b");
        assert_eq!(fs::read_to_string(shared.kept("a")).unwrap(), "work\n");
        assert_eq!(shared.names(), ["b"]);
    }
}

#[test]
fn past_the_limit_a_name_is_refused_and_shared_memory_goes_on() {
    let shared = Shared::of(Who::Caller);
    let script = r#"for n in {1..257}; do true >${T}f$n; done; mkdir ${T}d{1..33}; touch ${T}d1/{1..300}
        cat ${T}f{1..256} && ls ${T}d{1..32} >/dev/null || exit 1
        python3 -c "if 1:
            from multiprocessing.shared_memory import SharedMemory
            for n in range(100):
                made = SharedMemory(create=True, size=1); made.buf[0] = n
                opened = SharedMemory(made.name); assert opened.buf[0] == n
                made.unlink()
            print('shared')""#;
    shared.f.sh(PASS, script).ok().prints("shared");
    let denials = listed(&shared.f.receipt(), "denials", &["target", "reason"]);
    let refusal = |name, what| {
        format!("{}{name} a run can make {what} directly in /tmp; use $TMPDIR", shared.tmp)
    };
    assert_eq!(denials, [refusal("d33", "32 directories"), refusal("f257", "256 files")]);
}

#[test]
fn a_removed_file_keeps_its_content_while_it_is_open_and_then_frees_its_space() {
    let shared = Shared::of(Who::Caller);
    let mut run = shared.start("echo open >${M}a; echo closed >${M}b; exec 3<${M}a; echo made; read -r; rm ${M}a ${M}b; read -r; cat <&3");
    assert_eq!(run.line(), "made");
    let path = format!("{}b", shared.memory);
    let held =
        nix::fcntl::open(&*path, nix::fcntl::OFlag::O_PATH, nix::sys::stat::Mode::empty()).unwrap();
    run.send("\n");
    eventually("the space is free", || nix::sys::stat::fstat(&held).unwrap().st_blocks == 0);
    run.send("\n");
    run.finish().ok().prints("open");
}

#[test]
fn explain_and_the_plan_agree_with_the_run_and_a_contract_gets_no_names() {
    let shared = Shared::of(Who::Caller);
    let f = &shared.f;
    f.host("touch ${T}theirs");
    f.write("off.toml", "extends = 'workspace'\nshared_tmp = false");
    f.write(
        "contract.json",
        json!({"execution_root": f.at("ws"), "allowed_prefixes": ["."]}).to_string(),
    );
    let (policy, contract) = (f.at("off.toml"), f.at("contract.json"));
    for (options, name, expected) in [
        (&[][..], "new", true),
        (&[], "theirs", false),
        (&[], "x.config.js", false),
        (&["--shared-tmp", "off"], "new", false),
        (&["--policy", &policy], "new", false),
        (&["--policy", &policy, "--shared-tmp", "on"], "new", true),
        (&["--contract", &contract], "new", false),
        (&["--enforcement", "landlock"], "new", false),
    ] {
        let path = format!("{}{name}", shared.tmp);
        let answer = &f.json(&[&["explain"], options, &[&path]].concat())[0];
        let works = f.sh(options, &format!("echo x >{path} && cat {path}")).code == 0;
        assert_eq!(
            json!([works, answer["read"], answer["write"]]),
            json!(vec![expected; 3]),
            "{options:?} {name}"
        );
        if name == "new" {
            let plan = f.run(&[&["run", "--dry-run"], options, &["true"]].concat()).ok().stdout;
            assert_eq!(
                plan.contains("new names    /tmp\nnew names    /dev/shm"),
                expected,
                "{plan}"
            );
        }
    }
    f.sh(&["--contract", &contract, "--shared-tmp", "on"], "true")
        .refuses("invalid_arguments", "contract");
}

#[test]
fn a_granted_name_in_tmp_stays_and_is_a_change() {
    let shared = Shared::of(Who::Caller);
    let (f, granted) = (&shared.f, format!("{}out", shared.tmp));
    let script =
        "echo a >${T}own; mv ${T}own ${T}out; sed -i s/a/b/ ${T}out; echo c >${T}own; cat ${T}own";
    f.sh(&[PASS, &["-w", &granted]].concat(), script).ok().prints("c");
    assert_eq!((shared.names(), f.host("cat ${T}out")), (vec!["out".into()], "b\n".into()));
    assert_eq!(changes(&f.receipt()), [format!("created {granted}")]);
}

#[test]
fn what_moves_from_tmp_to_the_workspace_is_checked() {
    let shared = Shared::of(Who::Caller);
    shared.f.host("git init -q");
    table(
        &shared.f,
        PASS,
        &[
            (
                "git init -q ${T}repo; echo : | tee ${T}hook ${T}plain >${T}repo/.git/hooks/pre-commit",
                Works,
            ),
            ("mv ${T}plain plain", Works),
            ("mv ${T}hook .git/hooks/pre-commit", DENIED),
            ("mv ${T}repo repo", DENIED),
        ],
    );
    assert_eq!(shared.f.host("find . -name pre-commit"), "");
}

#[test]
fn the_names_belong_to_the_agents_user() {
    let shared = Shared::of(Who::Caller);
    shared.f.host("chmod 755 ..");
    let uid = if geteuid().is_root() { NOBODY } else { geteuid().as_raw() }.to_string();
    let user: &[&str] = if geteuid().is_root() { &["--user", &uid] } else { &[] };
    let script = "set -e; mkdir ${T}d; echo x | tee ${T}d/x ${T}x >${M}x; cat ${T}x; stat -c %u ${T}d ${T}x ${M}x | uniq";
    shared.f.sh(&[PASS, user].concat(), script).ok().prints(&format!("x\n{uid}"));
    assert!(shared.names().is_empty() && Path::new(&shared.kept("d/x")).exists());
}

#[test]
fn a_granted_file_beside_them_changes_nothing_for_the_runs_names() {
    let shared = Shared::of(Who::Caller);
    let report = format!("{}report", shared.tmp);
    let rows = [
        ("echo a >${T}report && sed -i s/a/b/ ${T}report", Works),
        ("set -C; echo work >${T}work", Works),
        ("set -C; echo x >${T}x.config.js", DENIED),
    ];
    table(&shared.f, &[PASS, &["-w", &report]].concat(), &rows);
    assert_eq!(fs::read_to_string(shared.kept("work")).unwrap(), "work\n");
    assert_eq!(fs::read_to_string(&report).unwrap(), "b\n");
    fs::remove_file(report).unwrap();
}
