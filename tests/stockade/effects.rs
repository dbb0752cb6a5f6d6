//! The changes and refusals in a receipt.

use serde_json::json;

use crate::support::{Fixture, Who, changes};

#[test]
fn changes_are_net() {
    let f = Fixture::of(Who::User);
    for name in [
        "edited",
        "removed",
        "renamed",
        "opened",
        "returned",
        "forged",
        "smuggled",
        "mode",
        "linked",
        "dir/a",
        "dir/b/c",
        "untouched",
    ] {
        f.write(&format!("ws/{name}"), "before");
    }
    let script = "set -e
        echo x >>edited; rm removed; mv renamed new-name; : >>opened; chmod +x mode; ln -s x symlink
        echo x >passing; rm passing; mv returned away; mv away returned; mv dir moved; mkdir empty
        touch -r forged ~/time; printf BEFORE >forged; touch -r ~/time forged
        mv smuggled ~; touch -r ~/smuggled ~/time; printf BEFORE >~/smuggled; touch -r ~/time ~/smuggled; mv ~/smuggled .
        ln linked second-name; echo x >>second-name; rm second-name
        mkdir -p ~/tree/deep; echo x >~/tree/deep/file; mv ~/tree .; echo x >~/private
        mkdir hidden; echo x >hidden/file; chmod 0 hidden";
    f.run(&["run", "bash", "-c", script]).ok().says("dir/a (deleted)").says("and 11 more");
    let expected = "deleted dir/a, deleted dir/b/c, modified edited, modified forged, created hidden/file, modified linked, \
        modified mode, created moved/a, created moved/b/c, created new-name, deleted removed, deleted renamed, \
        modified smuggled, created symlink, created tree/deep/file";
    assert_eq!(changes(&f.receipt()).join(", "), expected);
    f.host("chmod 700 hidden");
}

#[test]
fn refusals_are_counted_once_each_and_what_the_kernel_would_fail_is_not_one() {
    let f = Fixture::new();
    f.write("outside/file", "");
    let script = "for n in 1 2 3; do echo x >../outside/new; done; rm -f ../outside/{file,absent}; chmod 0 ../outside
        mv ../outside/file .; mkdir -p $PWD/a/b ../outside; cat ../outside/file; true";
    f.run(&["run", "bash", "-c", script])
        .ok()
        .says("outside/new (3 times)")
        .says("cat: ../outside/file: Permission denied");
    assert!(f.run(&["show"]).stdout.contains("Refused reads are not observed"));
    assert_eq!(
        f.denials(),
        [
            "metadata outside 1",
            "delete outside/file 1",
            "rename outside/file 1",
            "write outside/new 3"
        ]
    );
    assert_eq!(f.run(&["logs"]).stdout.matches("refused").count(), 4);
}

#[test]
fn long_lists_are_cut_and_say_by_how_much() {
    let f = Fixture::new();
    f.sh(&[], "mkdir .git; touch .git/x {1..10002}; for n in {1..1005}; do : >../outside/$n; done 2>/dev/null; true").ok();
    let receipt = f.receipt();
    assert_eq!((changes(&receipt).len(), &receipt["changes_omitted"]), (10_001, &json!(2)));
    assert_eq!(changes(&receipt)[10_000], "modified .git");
    assert_eq!((f.denials().len(), &receipt["denials_omitted"]), (1000, &json!(5)));
}
