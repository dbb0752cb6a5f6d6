//! Markdown-only prefixes: the ways that tools save work, and only Markdown remains.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::table::{CROSS_DEVICE, DENIED, Fails, Works, table};
use crate::support::{Fixture, changes, eventually, files_in};

const DOCS: &[&str] = &["--policy", "docs"];

#[test]
fn each_way_of_saving_works_and_leaves_nothing_behind() {
    let diff = "printf -- '--- a/a.md\\n+++ b/a.md\\n@@ -1 +1 @@\\n-old\\n+new\\n'";
    for save in [
        "echo new >a.md",
        "sed -i s/old/new/ a.md",
        "perl -pi -e s/old/new/ a.md",
        "vim -u NONE -N -c 'set writebackup backupcopy=no | %s/old/new/ | wq' a.md >&2",
        &format!("{diff} | patch -p1"),
        &format!("{diff} | git apply"),
        "echo new >$TMPDIR/x && mv $TMPDIR/x a.md",
        "echo new >a.md.tmp.12.ab && mv a.md.tmp.12.ab a.md",
        "python3 -c 'import os, tempfile; fd, t = tempfile.mkstemp(dir=\".\"); os.write(fd, b\"new\\n\"); os.chmod(t, 0o644); os.replace(t, \"a.md\")'",
    ] {
        let f = Fixture::new();
        f.write("ws/a.md", "old\n");
        f.sh(DOCS, save).ok();
        assert_eq!(
            (f.read("ws/a.md").as_str(), files_in(f.path("ws")).len()),
            ("new\n", 1),
            "{save}"
        );
        assert_eq!(changes(&f.receipt()), ["modified a.md"], "{save}");
    }
}

#[test]
fn only_markdown_remains() {
    let f = Fixture::new();
    for name in ["a.md", "src/code.py", "src/b.md", "old.md.bak"] {
        f.write(&format!("ws/{name}"), "before");
    }
    let rows = [
        (
            "mkdir -p new/deep && echo x >new/deep/c.Markdown && mv src/b.md new && probe unnamed . d.md",
            Works,
        ),
        ("mkdir ~/tree && echo x >~/tree/e.md && mv ~/tree .", Works),
        ("echo x >new.py", DENIED),
        ("echo x >src/code.py", DENIED),
        ("echo x >old.md.bak", DENIED),
        ("rm src/code.py", DENIED),
        ("mv a.md a.py", DENIED),
        ("mv src/code.py code.md", DENIED),
        ("mv a.md src/code.py", DENIED),
        ("ln -s src/code.py link.md", DENIED),
        ("ln src/code.py link.md", CROSS_DEVICE),
        ("mkfifo pipe.md", DENIED),
        ("probe unnamed . d.py", Fails("EACCES")),
        ("probe call renameat cwd src cwd moved", Fails("EXDEV")),
        ("mkdir ~/more && echo x >~/more/f.py", Works),
        ("mv ~/more .", DENIED),
        ("chmod 0 src", DENIED),
        // These are made as scratch files are, and so seem to work.
        ("cp a.md copy.py && echo x >a.md.sh", Works),
        ("mkdir ~/copied && echo x >~/copied/f.py && cp -a ~/copied . && chmod 555 copied", Works),
    ];
    table(&f, DOCS, &rows);
    let remaining = [
        "a.md",
        "d.md",
        "new/b.md",
        "new/deep/c.Markdown",
        "old.md.bak",
        "src/code.py",
        "tree/e.md",
    ];
    assert_eq!(files_in(f.path("ws")), remaining);
    assert_eq!(f.receipt()["scratch_removed"], json!(["a.md.sh", "copied/f.py", "copy.py"]));
    assert!(f.read("ws/src/code.py") == "before" && f.run(&["show"]).stdout.contains("copy.py"));
}

#[test]
fn scratch_files_are_removed_after_a_crash_of_either_process_or_both() {
    for (supervisor, keeper) in [(true, false), (false, true), (true, true)] {
        let f = Fixture::new();
        let mut run = f.start(&[
            "run",
            "--policy",
            "docs",
            "bash",
            "-c",
            "echo x >a.md; echo x >a.md.sh; echo x >no.py; echo $PPID; read -r",
        ]);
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
        if !(keeper && supervisor) {
            eventually("the scratch file is removed unasked", || !f.exists("ws/a.md.sh"));
        }
        let receipt = f.receipt();
        assert_eq!(
            (&receipt["ending"]["kind"], &receipt["scratch_removed"]),
            (&json!("killed"), &json!(["a.md.sh"]))
        );
        assert_eq!(
            (files_in(f.path("ws")), changes(&receipt)),
            (vec!["a.md".into()], vec!["created a.md".into()])
        );
        assert_eq!(f.denials(), ["write ws/no.py 1"]);
    }
}
