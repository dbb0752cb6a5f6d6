//! A file that was hard-linked before the run is copied before its first change in place.

use std::os::unix::fs::MetadataExt;

use crate::support::table::{DENIED, Fails, NOT_PERMITTED, Works, table};
use crate::support::{Fixture, Who, changes};

/// Everything of a file's that a change could show in, but its link count and change time.
const DESCRIBE: &str = r#"describe() {
    stat -c '%a %u %Y %s' $1; cat $1
    python3 -c 'import os, sys; print([(name, os.getxattr(sys.argv[1], name)) for name in os.listxattr(sys.argv[1])])' $1
}"#;

/// `outside/stored`, as a package manager's store would have it.
fn stored_file(f: &Fixture) {
    f.host(
        "cd ../outside; rm -f stored; echo before >stored; chmod 754 stored; touch -d @1000000000 stored
         probe call setxattr stored user.kept x 1 0",
    );
}

fn inode(f: &Fixture, name: &str) -> u64 {
    f.path(name).metadata().unwrap().ino()
}

#[test]
fn every_change_in_place_reaches_the_one_name_alone() {
    for who in [Who::Root, Who::User] {
        let f = Fixture::of(who);
        for change in [
            "echo more >>dep",
            "echo other >dep",
            "probe call truncate dep 2",
            "probe call openat cwd dep 01000",
            "chmod 600 dep",
            "probe call fchmod fd:dep 0600",
            "probe call utimensat fd:dep 0 0 0; touch -d @1100000000 dep",
            "probe call setxattr dep user.new y 1 0",
            "probe call removexattr dep user.kept",
            "exec 3<dep; echo more >>/proc/self/fd/3; echo again >>/proc/self/fd/3",
            "mv dep moved; echo more >>moved; mv moved dep",
            "python3 -c 'import mmap; file = open(\"dep\", \"r+b\"); mmap.mmap(file.fileno(), 0)[0] = 66'",
        ] {
            // A write sets the time to now, which two runs do not share.
            let script = format!(
                "{DESCRIBE}; {{ {change}; }} >/dev/null; find dep -newermt 2020-01-01 -exec touch -d @2 {{}} +; describe dep"
            );
            stored_file(&f);
            let expected = f.host(&format!("rm -f dep; cp -a ../outside/stored dep; {script}"));
            let before = f.host(&format!("{DESCRIBE}; ln -f ../outside/stored dep; describe dep"));
            assert_ne!(expected, before, "{change}");

            f.sh(&[], &format!("set -e; {script}")).ok().prints(expected.trim_end());
            assert_eq!(
                f.host(&format!("{DESCRIBE}; describe ../outside/stored")),
                before,
                "{change}"
            );
            assert_eq!(changes(&f.receipt()), ["modified dep"], "{change}");
            assert_eq!(f.host("ls -A"), "dep\n");
        }
    }
}

#[test]
fn a_link_that_the_run_makes_shares_its_changes_and_an_earlier_one_does_not() {
    let f = Fixture::new();
    f.write("outside/stored", "before\n");
    f.host("ln ../outside/stored dep; ln dep twin; echo own >own");
    let script =
        "ln dep second; echo more >>second; ln own link; echo more >>link; cat dep own twin";
    f.sh(&[], script).ok().prints("before\nmore\nown\nmore\nbefore");
    assert_eq!(f.read("outside/stored"), "before\n");
    assert_eq!(inode(&f, "ws/dep"), inode(&f, "ws/second"));

    f.run(&["undo"]).ok();
    assert_eq!(f.host("cat dep own; ls"), "before\nown\ndep\nown\ntwin\n");
}

#[test]
fn a_call_that_fails_or_only_reads_makes_no_copy() {
    let f = Fixture::of(Who::User);
    f.host("cd ../outside; echo x >locked; chmod 444 locked; mkfifo fifo; echo x >file
            cd ../ws; mkdir closed; ln ../outside/{locked,fifo} .; ln ../outside/file closed; chmod 555 closed");
    let rows = [
        ("cat locked && mv locked moved && mv moved locked", Works),
        ("chmod 444 locked && chown $(id -u) locked", Works),
        ("echo y >>locked", DENIED),
        ("chown 0 locked", NOT_PERMITTED),
        ("probe call linkat cwd locked cwd ../outside/new 0", Fails("EACCES")),
        ("cat fifo & echo y >fifo; wait", Works),
        ("chmod 600 fifo", DENIED),
        // There is nowhere to put a copy.
        ("echo y >>closed/file", DENIED),
    ];
    table(&f, &[], &rows);
    assert_eq!(inode(&f, "ws/locked"), inode(&f, "outside/locked"));
    assert_eq!(f.read("outside/file"), "x\n");
    assert_eq!(
        f.denials(),
        ["write outside/new 1", "write ws/closed/file 1", "metadata ws/fifo 1"]
    );
    f.host("chmod 755 closed");
}

#[test]
fn gits_touch_of_a_shared_object_costs_no_copy_and_changes_nothing_outside() {
    let f = Fixture::new();
    let git = "git -c user.name=t -c user.email=t@example.com";
    f.host(&format!(
        "cd ../outside; git init -q; echo packed >a; git add a; {git} commit -qm a; git gc -q
         echo loose >b; git add b; {git} commit -qm b; git clone -q . ../ws
         find .git/objects -type f -exec touch -d @1000000000 {{}} +"
    ));
    let objects = "find .git/objects -type f -printf '%P %i %T@\\n' | sort";
    let before = f.host(&format!("cd ../outside; {objects}"));
    assert_eq!(f.host(objects), before, "the clone's objects are hard links");

    f.sh(&[], "git hash-object -w a b && git fsck").ok();
    assert_eq!(f.host(objects), before);
    assert_eq!(f.denials(), [""; 0]);
}

#[test]
fn output_that_the_user_sent_to_a_linked_file_stays_in_it() {
    let mut f = Fixture::new();
    f.host("touch log; ln log ../outside/log");
    f.through = ["bash", "-c", "exec \"$@\" >>log", "-"].map(Into::into).into();
    f.sh(&[], "echo one >>/dev/stdout; echo two").ok();
    assert_eq!(
        (f.read("ws/log"), f.read("outside/log")),
        ("one\ntwo\n".into(), "one\ntwo\n".into())
    );
}

#[test]
fn a_removed_name_cannot_be_carried_to_where_writes_are_unwatched() {
    let f = Fixture::new();
    stored_file(&f);
    f.host("mkdir d; ln ../outside/stored d/dep");
    let rows = [
        ("mkdir made && probe call renameat cwd made cwd brought", Works),
        ("probe call renameat cwd brought cwd $TMPDIR/own", Fails("EXDEV")),
        (
            "exec 3<d/dep && rm d/dep && mv d $TMPDIR && echo x >>/dev/fd/3",
            Fails("/dev/fd/3: Permission denied"),
        ),
    ];
    table(&f, &[], &rows);
    assert_eq!(f.read("outside/stored"), "before\n");
}

#[test]
fn trees_that_are_linked_already_can_be_cloned_and_linked_again() {
    let f = Fixture::new();
    f.host("git init -q repo; cd repo; echo x >a; ln -s a way; git add .; git -c user.name=t -c user.email=t@example.com commit -qm a
            git clone -q . ../../outside/clone; cd ..; mkdir tree; ln -s a tree/way; echo x >tree/a; cp -al tree twin");
    f.sh(&[], "git clone -q repo clone && cp -al tree third && cat clone/way third/way")
        .ok()
        .prints("x\nx");
}

#[test]
fn a_copy_keeps_its_holes_and_both_names_are_undone_without_a_warning() {
    let f = Fixture::new();
    f.host("truncate -s 8M one; echo middle >>one; truncate -s 16M one; ln one two; cp one ../outside/expected");
    f.sh(&[], "echo 1 >>one; echo 2 >>two").ok();
    f.host("cmp -n 16M one ../outside/expected");
    assert!(f.path("ws/one").metadata().unwrap().blocks() < 1000);
    assert_eq!(f.receipt()["undo_left_out"], serde_json::json!([]));
    f.run(&["undo"]).ok();
    f.host("cmp one ../outside/expected; cmp two one");
}
