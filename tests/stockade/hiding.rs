//! `--hide`: paths that can be neither read nor written, beside files that work as usual.

use crate::support::pty::Pty;
use crate::support::table::{CROSS_DEVICE, DENIED, Fails, Works, table};
use crate::support::{Fixture, Who, changes};

const SECRET: &str = "the-hidden-content";
const HIDE: [&str; 4] = ["--hide", ".env", "--hide", "app/keys"];

fn with_secrets(who: Who) -> Fixture {
    let f = Fixture::of(who);
    for name in ["ws/.env", "ws/app/keys/one"] {
        f.write(name, SECRET);
    }
    for name in ["ws/plain", "ws/app/plain", "outside/file"] {
        f.write(name, "plain");
    }
    f
}

#[test]
fn a_hidden_path_is_neither_read_nor_changed_by_any_name() {
    for who in [Who::User, Who::Root] {
        let f = with_secrets(who);
        f.link("ws/to-env", ".env");
        table(
            &f,
            &HIDE,
            &[
                ("cat plain app/plain /proc/self/cwd/plain && ls . app /etc", Works),
                ("cat .env", DENIED),
                ("cat app/keys/one", DENIED),
                ("ls app/keys", DENIED),
                ("cat to-env", DENIED),
                ("ln -s $PWD/.env ~/link", Works),
                ("cat ~/link", DENIED),
                ("cat <>~/link", DENIED),
                ("cat /proc/self/cwd/.env", DENIED),
                ("cat /proc/self/root$PWD/.env", DENIED),
                ("exec 3<app; cat /proc/self/fd/3/plain", Works),
                ("exec 3<app; cat /proc/self/fd/3/keys/one", DENIED),
                (&in_python("open(f'/proc/self/fd/{os.open(\"plain\", os.O_PATH)}')"), Works),
                (&in_python("open(f'/proc/self/fd/{os.open(\".env\", os.O_PATH)}')"), DENIED),
                (&in_python("os.open('plain', os.O_CREAT)"), Works),
                (&in_python("os.open('.env', os.O_CREAT)"), DENIED),
                ("echo x >>plain && chmod 600 plain && ln plain twin && mv twin moved", Works),
                ("echo x >>.env", DENIED),
                ("echo x >app/keys/new", DENIED),
                ("chmod 777 .env", DENIED),
                ("rm .env", DENIED),
                ("mv .env moved", DENIED),
                ("mv moved .env", DENIED),
                ("mv app elsewhere", DENIED),
                ("ln .env twin", CROSS_DEVICE),
            ],
        );
        assert_eq!([f.read("ws/.env"), f.read("ws/app/keys/one")], [SECRET; 2]);
        f.assert_no_file_holds("state", SECRET);
    }
}

fn in_python(statement: &str) -> String {
    format!("python3 - <<'END'\nimport os\n{statement}\nEND\n")
}

#[test]
fn files_beside_a_hidden_one_work_as_usual() {
    let f = with_secrets(Who::User);
    f.write("ws/old.sh", "#!/bin/sh\n");
    f.script("ws/app/keys/script", "echo hidden");
    table(
        &f,
        &HIDE,
        &[
            ("echo new >new && grep new new && ls | grep -x new", Works),
            ("echo saved >.tmp && mv .tmp plain && grep saved plain", Works),
            ("sed -i s/plain/edited/ app/plain && grep edited app/plain", Works),
            ("chmod +x old.sh && ./old.sh", Works),
            ("cp /bin/true $TMPDIR/built && mv $TMPDIR/built app/ && app/built", Works),
            ("for n in $(seq 300); do mkdir d$n; cp /bin/true d$n; d$n/true || exit; done", Works),
            ("git init -q repo && cd repo && echo a >a && git add a && git show :a", Works),
            ("mkfifo fifo; echo through >fifo & grep through fifo", Works),
            ("echo piped | grep piped /dev/stdin && grep sub <(echo sub)", Works),
            ("echo both >~/file && grep both <>~/file && cat <>/dev/null", Works),
            ("head -c1 /dev/urandom && grep -q grep /proc/self/comm && ls /proc/self/fd", Works),
            (&in_python("open(f'/proc/self/fd/{os.memfd_create(\"m\")}', 'r+')"), Works),
            ("probe terminal && script -qec 'echo own >/dev/tty; : </dev/tty' /dev/null", Works),
            ("cat missing", Fails("No such file")),
            ("cat plain/", Fails("Not a directory")),
            ("app/keys/script || exit 1", DENIED),
        ],
    );
}

#[test]
fn the_broker_opens_no_more_than_the_grants_give() {
    let f = with_secrets(Who::Caller);
    f.write("outside/granted", "granted");
    table(
        &f,
        &[&HIDE[..], &["-w", "../outside/granted"]].concat(),
        &[
            ("cat ../outside/granted /proc/$$/environ /proc/$PPID/status", Works),
            ("cat ../outside/file", DENIED),
            ("ls ../outside", DENIED),
            ("ls ../state", DENIED),
            ("cat /proc/$PPID/environ", DENIED),
            ("cat /proc/$PPID/task/$PPID/environ", DENIED),
            ("ls /dev/pts", DENIED),
            ("probe openat2 plain 0 0 0", Fails("ENOSYS")),
        ],
    );
}

#[test]
fn a_descriptor_with_the_keepers_number_is_not_the_keepers() {
    let mut f = with_secrets(Who::Root);
    // Here the keeper's id is low enough for a descriptor to have.
    f.through = ["unshare", "-pf", "--kill-child", "--mount-proc"].map(Into::into).into();
    let rows = [
        (r#"eval "exec $PPID<plain"; grep ^pos: /proc/self/fdinfo/$PPID"#, Works),
        ("cat /proc/$PPID/fdinfo/0", DENIED),
    ];
    table(&f, &HIDE, &rows);
}

#[test]
fn proc_self_is_the_process_and_thread_self_the_thread() {
    let script = in_python(
        "import threading
def look():
    ids = [os.getpid(), threading.get_native_id()]
    print([int(open(f'/proc/{it}/stat').read().split()[0]) for it in ('self', 'thread-self')] == ids)
    print(sorted(map(int, os.listdir('/proc/thread-self/..'))) == sorted(ids))
threading.Thread(target=look).start()",
    );
    for options in [&["--enforcement", "none"][..], &HIDE] {
        with_secrets(Who::Caller).sh(options, &script).prints("True\nTrue");
    }
}

#[test]
fn only_a_process_that_has_the_terminal_opens_it() {
    let f = with_secrets(Who::Caller);
    f.script("bin/app", "echo has-$((1 + 1)) 0<>/dev/tty >&0; setsid -w cat /dev/tty");
    let mut pty = Pty::shell(&f);
    pty.send("$S run --hide .env app\n");
    pty.expect("has-2");
    pty.expect("No such device or address");
}

#[test]
fn a_path_that_changes_during_the_open_reveals_nothing() {
    let f = Fixture::new();
    f.write("ws/a", "");
    f.write("ws/b", SECRET);
    let out = f.sh(&["--hide", "b"], "probe race read a b").ok();
    assert!(out.stdout.split_whitespace().all(|count| count != "0"), "{out:?}");
}

#[test]
fn what_the_user_renames_over_a_hidden_name_is_hidden() {
    let f = with_secrets(Who::Caller);
    let script = "cat plain; echo; read -r; cat .env later; cat made";
    let mut run = f.start(&["-q", "--hide", ".env", "--hide", "later", "bash", "-c", script]);
    assert_eq!(run.line(), "plain");
    f.host("mv plain .env; mv app/plain later; echo by-the-user >made");
    run.send("\n");
    let out = run.finish().prints("by-the-user");
    out.says(".env: Permission denied").says("later: Permission denied");
}

#[test]
fn a_hard_link_is_hidden_too_and_reaches_no_diff() {
    let f = with_secrets(Who::User);
    f.write("home/token", SECRET);
    f.host("mkdir dir free; ln .env dir/twin; ln ~/token token; ln plain free/twin");
    table(
        &f,
        &["--hide", ".env", "--hide", "~/token"],
        &[
            ("cat free/twin && mv free freed && rm freed/twin", Works),
            ("cat dir/twin", DENIED),
            ("cat token", DENIED),
            ("echo x >>dir/twin", DENIED),
            ("rm dir/twin", DENIED),
            ("mv dir/twin moved", DENIED),
            ("mv plain token", DENIED),
            ("mv dir moved", DENIED),
            ("mv dir $TMPDIR", DENIED),
        ],
    );
    assert_eq!(changes(&f.receipt()), ["deleted free/twin"]);
    assert!(!f.run(&["diff"]).ok().stdout.contains(SECRET));
    f.assert_no_file_holds("state", SECRET);
    let answer = f.run(&["explain", "--hide", ".env", "dir/twin"]).stdout;
    assert!(answer.contains("hidden: "), "{answer}");
}

#[test]
fn a_hidden_program_cannot_be_executed() {
    let f = with_secrets(Who::User);
    f.host("cp /bin/true app/keys/program; cp /bin/true beside; mkdir out");
    table(
        &f,
        &HIDE,
        &[
            ("./beside && cp beside out/ && out/beside && cp beside ~ && ~/beside", Works),
            ("app/keys/program || exit 1", DENIED),
        ],
    );
    f.run(&[&HIDE[..], &["true"]].concat()).ok().says("is a hidden program");
    f.host("ln app/keys/program out/twin");
    f.sh(&HIDE, "true").refuses("enforcement_unavailable", "has another name");
}

#[test]
fn hiding_beats_grants_and_holds_in_policies_and_on_resume() {
    let f = with_secrets(Who::Caller);
    f.write("policy.toml", "extends = 'read-only'\nhide = ['.env', '../outside']");
    let options = ["--policy", &f.at("policy.toml"), "-r", "../outside/file", "-w", ".env"];
    table(
        &f,
        &options,
        &[("cat plain", Works), ("cat .env", DENIED), ("cat ../outside/file", DENIED)],
    );
    f.sh(&HIDE, "cat .env").exits(1);
    f.run(&["resume", "--", "-c", "cat plain .env"]).prints("plain").says("Permission denied");
    assert!(f.run(&["suggest"]).ok().stdout.contains("hide = ["));
}

#[test]
fn a_run_that_hides_nothing_in_a_grant_traps_no_read() {
    let f = with_secrets(Who::Caller);
    f.write("home/.aws/credentials", SECRET);
    // Only the kernel can open a file for a process that the broker cannot inspect.
    let script = "install -m 111 /bin/cat ~/unreadable && ~/unreadable plain";
    f.sh(&["--hide", "~/.aws"], script).prints("plain");
    f.sh(&["--hide", "~/.aws", "--enforcement", "landlock"], script).prints("plain");
    f.sh(&["--hide", ".env"], script).exits(127).says("Permission denied");
}

#[test]
fn what_cannot_be_hidden_refuses_the_launch() {
    let f = with_secrets(Who::Caller);
    for (options, detail) in [
        (&["--hide", "."][..], "it holds the workspace"),
        (&["--hide", "/usr"], "it holds the program"),
        (&["--hide", ".env", "--enforcement", "landlock"], "cannot hide"),
        (&["--hide", "../outside", "--enforcement", "none"], "cannot hide"),
    ] {
        f.sh(options, "true").refuses("enforcement_unavailable", detail);
    }
    f.sh(&["--hide", "*.pem"], "true").refuses("invalid_write_contract", "--hide");
    f.run(&["--hide", "nothing", "true"]).ok().says("does not exist");
}

#[test]
fn the_launch_says_when_gits_history_holds_the_content() {
    const WARNING: &str = "git's history holds the same content";
    for format in ["sha1", "sha256"] {
        let f = with_secrets(Who::Caller);
        let commit = "git -c user.name=a -c user.email=a@b commit -qm";
        f.host(&format!("git init -q --object-format={format}; git add plain; {commit} one"));
        let launch = |options: &[&str]| f.run(&[options, &["true"]].concat()).ok();
        assert!(!launch(&HIDE).stderr.contains(WARNING));

        f.host(&format!("cp .env old; git add old; {commit} two; git rm -q old; {commit} three"));
        launch(&["--hide", ".env"]).says(WARNING);
        f.host("git gc -q --prune=now; git worktree add -q ../linked; cp .env ../linked");
        launch(&["--hide", "app/keys"]).says("app/keys/one is hidden, but git's history");
        launch(&["-C", "../linked", "--hide", ".env"]).says(WARNING);
        assert!(!launch(&["--hide", ".env", "--hide", ".git/objects"]).stderr.contains(WARNING));
        f.write("ws/.env", "changed");
        assert!(!launch(&["--hide", ".env"]).stderr.contains(WARNING));
    }
}
