//! What is saved follows what really changed, and all of a file comes back: holes and attributes too.

use std::os::unix::fs::MetadataExt;

use super::left_out;
use super::live::{Agent, with_agent};
use crate::support::{Fixture, Who, changes};

/// How many bytes the runs keep for undo, holes included.
fn saved(f: &Fixture) -> u64 {
    f.host("cat ../state/sessions/*/runs/*/undo/* | wc -c").trim().parse().unwrap()
}

#[test]
fn a_file_that_was_only_opened_is_not_kept_and_gives_way_to_one_that_is_deleted() {
    let f = Fixture::new();
    f.host(
        "head -c 8M /dev/urandom >opened; head -c 6M /dev/urandom >deleted; cp deleted ../outside",
    );
    f.sh(&[], "exec 3<>opened; touch opened deleted; chmod 600 deleted").ok();
    assert!(saved(&f) < 20_000);
    f.run(&["undo"]).ok();
    assert_eq!(f.host("stat -c %a deleted"), "644\n");

    f.sh(&["--undo-limit", "10M"], "exec 3<>opened; rm deleted").ok();
    assert_eq!((changes(&f.receipt()), left_out(&f)), (vec!["deleted deleted".into()], vec![]));
    f.run(&["undo"]).ok();
    f.host("cmp deleted ../outside/deleted");

    let script = "exec 3<>opened; rm deleted; echo x >&3";
    f.run(&["run", "--undo-limit", "10M", "bash", "-c", script])
        .ok()
        .says("no undo     opened (past");
}

#[test]
fn the_runs_own_versions_give_way_and_a_busy_file_is_not_saved_at_every_write() {
    let (f, _upstream) = with_agent();
    f.host("head -c 3M /dev/urandom >original; cp original ../outside");
    let mut agent = Agent::start(&f, &["--undo-limit", "4M"]);
    agent.does("seq 250000 >made").asks().does("rm original");
    agent.end();
    f.run(&["undo"]).ok();
    f.host("cmp original ../outside/original; rm -r ../state/sessions/*");

    f.sh(&[], "seq 20000 >log; for n in {1..300}; do echo $n >>log; sleep 0.002; done").ok();
    assert!(saved(&f) < 15 * f.path("ws/log").metadata().unwrap().len());
}

#[test]
fn holes_and_extended_attributes_come_back() {
    let f = Fixture::of(Who::User);
    f.host(
        "mkdir dir; echo 1 | tee removed edited stripped; for f in huge only-mode; do truncate -s 40G $f; echo middle >>$f; truncate -s 80G $f; done
         python3 -Sc \"import os; [os.setxattr(name, 'user.note', name.encode()) for name in os.listdir()]\"; chmod 444 removed",
    );
    let describe = || {
        f.host(
            "python3 -Sc \"import os; print([(name, os.stat(name)[::6], [os.getxattr(name, it) for it in os.listxattr(name)]) for name in sorted(os.listdir())])\"
             [ ! -e huge ] || dd if=huge bs=1M skip=40960 count=1 2>/dev/null | tr -d '\\0'",
        )
    };
    let before = describe();
    let script = "rm -rf removed dir; sed -i s/1/2/ edited; echo x >>huge; chmod 600 only-mode
        python3 -Sc \"import os; os.removexattr('stripped', 'user.note'); os.setxattr('edited', 'user.new', b'x')\"";
    f.sh(&[], script).ok();
    assert_eq!(left_out(&f), [""; 0]);
    assert!(saved(&f) < 100_000);
    let after = describe();
    for (command, expected) in [("undo", &before), ("redo", &after)] {
        f.run(&[command]).ok();
        assert_eq!(describe(), *expected, "{command}");
        assert!(f.path("ws/huge").metadata().unwrap().blocks() < 1000);
    }
}

#[test]
fn a_write_through_mmap_is_seen_though_it_changes_no_time() {
    let f = Fixture::new();
    // A tmpfs updates no time when a page is written after it was read.
    let workspace = tempfile::tempdir_in("/dev/shm").unwrap();
    let dir = workspace.path().to_str().unwrap();
    f.host(&format!(
        "cd {dir}; echo before >small; head -c 5M /dev/urandom >large; cp small large {}",
        f.at("outside")
    ));
    let script = "import mmap, os
for name in 'small', 'large':
    fd = os.open(name, os.O_RDWR); mapped = mmap.mmap(fd, 0); os.close(fd); mapped[:6] = mapped[:1] + b'fter!'";
    f.run(&["run", "-C", dir, "--", "python3", "-Sc", script]).ok();
    assert_eq!(changes(&f.json(&["show", "-C", dir])), ["modified large", "modified small"]);
    assert!(f.run(&["diff", "-C", dir]).ok().stdout.contains("-before\n+bfter!\n"));
    f.run(&["undo", "-C", dir]).ok();
    f.host(&format!("diff -r {dir} ../outside"));
}
