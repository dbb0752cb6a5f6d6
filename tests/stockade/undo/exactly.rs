//! Undo and redo restore the tree exactly: after random operations, and wherever they are killed.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::{Fixture, OutputOf, Who, tools};

const TREE: &str = "mkdir -p a/a a/b b/c; for f in a/a/a a/a/b a/c b/a b/b b/c/a c; do echo $f >$f; done
    head -c 40000 /dev/urandom >a/a/c; ln b/a a/b/a; ln b/a b/c/b; ln -s ../b a/b/b; ln -s c d; mkfifo a/d
    chmod 751 b/b; chmod 444 a/c; chmod 555 b/c; mkdir -m 700 b/d";

/// Performs each `VERB:PATH:PATH` in its arguments. Most of a random list fail, which is in order.
const PERFORM: &str = r#"
import ctypes, os, shutil, sys
def write(path, how, n):
    with open(path, how, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK, 0o666)) as file:
        file.write(f"step {n}\n")
def save(path, n):
    write(path + ".new", "x", n); os.rename(path + ".new", path)
def abroad(path, to):
    os.rename(path, away); os.rename(away, to)
def close(path, n):
    os.chmod(path, [0o755, 0o555, 0o700, 0o2750][n % 4] if os.path.isdir(path) else [0o600, 0o444, 0o755, 0o666][n % 4])
for n, step in enumerate(sys.argv[1:]):
    verb, one, two = step.split(":")
    away = os.path.expanduser(f"~/{n}")
    try:
        {
            "write": lambda: write(one, "w", n), "append": lambda: write(one, "a", n), "save": lambda: save(one, n),
            "truncate": lambda: os.truncate(one, 1), "unlink": lambda: os.unlink(one), "rmtree": lambda: os.path.isdir(one) and shutil.rmtree(one),
            "mkdir": lambda: os.makedirs(one), "chmod": lambda: close(one, n), "rename": lambda: os.rename(one, two),
            "link": lambda: os.link(one, two, follow_symlinks=False), "symlink": lambda: os.symlink(two, one),
            "exchange": lambda: ctypes.CDLL(None).renameat2(-100, one.encode(), -100, two.encode(), 2),
            "abroad": lambda: abroad(one, two), "touch": lambda: os.utime(one),
        }[verb]()
    except OSError:
        pass
"#;

const VERBS: &str = "(write|append|save|truncate|unlink|rmtree|mkdir|chmod|rename|rename|link|symlink|exchange|abroad|touch)";

/// Each path's type, mode and content, and the first name of the same file.
pub fn tree(f: &Fixture, root: &str) -> BTreeMap<String, String> {
    let listing = f.host(&format!(r"cd ../{root}; find . -print0 | LC_ALL=C sort -z"));
    let mut first_names = BTreeMap::new();
    let describe = |name: &str| {
        let path = f.path(root).join(name);
        let found = path.symlink_metadata().unwrap();
        let content = found
            .is_file()
            .then(|| String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned());
        let first = first_names.entry(found.ino()).or_insert(name.to_owned());
        (
            name.to_owned(),
            format!("{:o} {first} {content:?} {:?}", found.mode(), path.read_link().ok()),
        )
    };
    listing.split_terminator('\0').map(describe).collect()
}

fn perform(f: &Fixture, steps: &[&str]) {
    f.run(
        &[&["run", "-q", "--timeout", "60s", "--", "/usr/bin/python3", "-Sc", PERFORM], steps]
            .concat(),
    )
    .ok();
}

/// Returns whether the command was killed before it finished.
pub fn cut_at(f: &Fixture, command: &[&str], call: usize) -> bool {
    let (call, stockade) = (call.to_string(), tools::stockade().display().to_string());
    let out = f.program(&[&["probe", "cut", &call, "--", &stockade], command].concat()).output_of();
    // `probe` also exits 99 when it fails itself, and then says why.
    if out.code == 99 && out.stderr.is_empty() {
        return true;
    }
    out.ok();
    false
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(7), max_shrink_time: 30_000, failure_persistence: None, ..Config::default() })]

    #[test]
    fn after_random_operations(
        steps in prop::collection::vec(
            prop::string::string_regex(&format!("{VERBS}(:[a-e](/[a-e]){{0,2}}){{2}}")).unwrap(),
            1..120,
        ),
        cut in 1..60usize,
    ) {
        let f = Fixture::of(Who::User);
        f.host(TREE);
        let before = tree(&f, "ws");
        // Any of the random steps may fail, so one that cannot shows that they were tried.
        let steps: Vec<_> = steps.iter().map(String::as_str).chain(["write:last:"]).collect();
        perform(&f, &steps);
        prop_assert!(f.exists("ws/last"));
        f.run(&["diff"]).ok();
        let after = tree(&f, "ws");
        for (command, expected) in [("undo", before), ("redo", after)] {
            if cut_at(&f, &[command], cut) {
                f.run(&[command]).ok();
            }
            prop_assert_eq!(tree(&f, "ws"), expected, "{}", command);
        }
        f.host("chmod -R u+rwX ..");
    }
}

#[test]
fn when_killed_at_each_of_its_calls() {
    let f = Fixture::of(Who::User);
    f.host(TREE);
    let before = tree(&f, "ws");
    let steps = "append:b/a: exchange:a/a:c rmtree:a/b: symlink:a/b:c chmod:b/c: unlink:b/c/a: chmod:b/c: \
        unlink:a/d: mkdir:e/e: rename:b/b:e/e/e chmod:e/e: write:d:";
    let steps: Vec<_> = steps.split(' ').collect();
    perform(&f, &steps);
    let after = tree(&f, "ws");
    assert_ne!(after, before);
    let kills = (1..).take_while(|&call| {
        let mut was_killed = cut_at(&f, &["undo"], call);
        // An undo that was killed is finished, or else taken back as it is.
        if call % 2 == 0 {
            f.run(&["undo"]).ok();
            assert_eq!(tree(&f, "ws"), before, "undo was killed at call {call}");
        }
        was_killed |= cut_at(&f, &["redo"], call / 2 + 1);
        f.run(&["redo"]).ok();
        assert_eq!(tree(&f, "ws"), after, "killed at call {call}");
        // Or each command would read more of these than the one before.
        f.host("rm -rf ../state/sessions/*/undone");
        was_killed
    });
    assert!(kills.count() > 60);
    f.host("chmod -R u+rwX ..");
}
