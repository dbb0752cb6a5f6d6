//! Every file-changing system call against every kind of region.

use crate::support::{Fixture, OutputOf, Who};

/// What a call does, which is what the contract's answer depends on.
#[derive(Clone, Copy, Debug)]
enum Act {
    /// Changes the existing file `$F`.
    Alter,
    /// Removes or renames it.
    Unname,
    /// Makes the regular file `$N`.
    Create,
    /// Makes `$N` a symbolic link.
    Link,
    /// Makes it a FIFO.
    Special,
    /// Makes or removes a directory beside `$F`.
    Directory,
}
use Act::{Alter, Create, Directory, Link, Special, Unname};

/// `$F` exists, `$N` does not, `$D` is an empty directory, and `$T` and `$S` are files in
/// TMPDIR and in a writable part of the workspace.
const CALLS: &[(Act, &str)] = &[
    (Alter, "openat cwd $F 01"),
    (Alter, "openat cwd $F 02002"),
    (Alter, "openat cwd $F 01000"),
    (Alter, "openat cwd $F 01003"),
    (Alter, "openat cwd /proc/self/fd/9 01 9<$F"),
    (Alter, "truncate $F 1"),
    (Alter, "fchmod fd:$F 0600"),
    (Alter, "fchmodat cwd $F 0600"),
    (Alter, "fchmodat2 cwd $F 0600 0x100"),
    (Alter, "fchown fd:$F -1 -1"),
    (Alter, "fchownat fd:$F '' -1 -1 0x1000"),
    (Alter, "utimensat cwd $F 0 0"),
    (Alter, "utimensat fd:$F 0 0 0"),
    (Alter, "setxattr $F user.a x 1 0"),
    (Alter, "lsetxattr $F user.a x 1 0"),
    (Alter, "fsetxattr fd:$F user.a x 1 0"),
    (Alter, "removexattr $F user.old"),
    (Alter, "lremovexattr $F user.old"),
    (Alter, "fremovexattr fd:$F user.old"),
    (Alter, "linkat cwd $F cwd $S.link 0"),
    (Unname, "unlinkat cwd $F 0"),
    (Unname, "renameat cwd $F cwd $T"),
    (Unname, "renameat cwd $T cwd $F"),
    (Unname, "renameat2 cwd $T cwd $F 2"),
    (Create, "openat cwd $N 0101 0644"),
    (Create, "openat cwd $N 0100 0644"),
    (Create, "mknodat cwd $N 0100644 0"),
    (Create, "linkat cwd $S cwd $N 0"),
    (Create, "renameat2 cwd $T cwd $N 1"),
    (Link, "symlinkat target cwd $N"),
    (Special, "mknodat cwd $N 010644 0"),
    (Directory, "mkdirat cwd $D.new 0755"),
    (Directory, "unlinkat cwd $D 0x200"),
];

const LEGACY: &[(Act, &str)] = &[
    (Alter, "open $F 01"),
    (Alter, "creat $F 0644"),
    (Alter, "chmod $F 0600"),
    (Alter, "chown $F -1 -1"),
    (Alter, "lchown $F -1 -1"),
    (Alter, "utime $F 0"),
    (Alter, "utimes $F 0"),
    (Alter, "futimesat cwd $F 0"),
    (Unname, "unlink $F"),
    (Unname, "rename $F $T"),
    (Create, "creat $N 0644"),
    (Create, "link $S $N"),
    (Create, "rename $T $N"),
    (Link, "symlink target $N"),
    (Special, "mknod $N 010644 0"),
    (Directory, "mkdir $D.new 0755"),
    (Directory, "rmdir $D"),
];

/// A directory, the extension of the files in it, and the answer for each [`Act`].
const REGIONS: &[(&str, &str, [bool; 6])] = &[
    ("ws/open", "txt", [true; 6]),
    ("ws/open/protected", "md", [false; 6]),
    ("ws/docs", "MD", [true, true, true, false, false, true]),
    ("ws/docs/code", "py", [false, false, false, false, false, true]),
    ("ws/docs/open", "py", [true; 6]),
    ("ws/open/docs", "py", [true; 6]),
    ("ws/single", "txt", [true, true, true, false, true, false]),
    ("ws/guarded", "txt", [false, false, false, false, false, true]),
    ("ws/ungranted", "md", [false; 6]),
    ("ws/open-old", "txt", [false; 6]),
    ("granted", "txt", [true; 6]),
    ("outside", "txt", [false; 6]),
];

/// Everything about the files that any of the calls could change.
const SNAPSHOT: &str = "cd ..; find ws granted outside -printf '%p %y %i %n %s %m %U %T@ %C@\\n'";

fn check(who: Who, docker: bool) {
    let mut f = Fixture::of(who);
    if docker {
        // What Docker's default profile refuses of the calls that a sandbox might use, and one more.
        f.deny_calls(&[
            "unshare=1",
            "setns=1",
            "mount=1",
            "clone3=38",
            "pidfd_getfd=1",
            "io_uring_setup=1",
            "keyctl=1",
            "bpf=1",
            "process_vm_readv=1",
        ]);
    }
    let legacy = if cfg!(target_arch = "x86_64") { LEGACY } else { &[] };
    let mut policy = (
        vec!["open", "docs/open", "guarded", "../granted"]
            .into_iter()
            .map(String::from)
            .collect::<Vec<_>>(),
        vec![f.at("ws/open/protected")],
    );
    let (mut script, mut rows) = (String::new(), Vec::new());
    for (region, extension, answers) in REGIONS {
        for (index, (act, call)) in CALLS.iter().chain(legacy).enumerate() {
            // Each call has a directory to itself, so that a refused one must leave it untouched.
            let dir = f.at(&format!("{region}/{index}"));
            let (file, new) = (format!("{dir}/file.{extension}"), format!("{dir}/new.{extension}"));
            f.write(&file, "before");
            std::fs::create_dir(format!("{dir}/dir")).unwrap();
            match *region {
                "ws/single" => policy.0.extend([file.clone(), new.clone()]),
                "ws/guarded" => policy.1.extend([file.clone(), new.clone()]),
                _ => {}
            }
            script += &format!(
                "F={file} N={new} D={dir}/dir T=$TMPDIR/{0} S=open/source{0}; : >$T >$S; probe call {call}\n",
                rows.len()
            );
            rows.push((dir, call, answers[*act as usize]));
        }
    }
    f.write("script.sh", script);
    let rules = format!(
        "write = {:?}\nprotect = {:?}\nwrite_markdown = ['docs', 'open/docs']\nread = ['../outside', '../script.sh']",
        policy.0, policy.1
    );
    f.write("policy.toml", rules);
    // Where the file system has no user attributes, passing the contract is all that a call can do.
    let tagged = f
        .host("find .. -name 'file.*' -exec probe call setxattr {} user.old x 1 0 ';' | sort -u")
        == "ok\n";
    // The fixture changes hands as each command is made, so that comes before the first snapshot.
    let [mut before, mut run, mut after] = [
        f.program(&["bash", "-c", SNAPSHOT]),
        f.command(&["run", "--policy", "../policy.toml", "bash", "../script.sh"]),
        f.program(&["bash", "-c", SNAPSHOT]),
    ];
    let (before, out, after) =
        (before.output_of().ok().stdout, run.output_of(), after.output_of().ok().stdout);
    assert_eq!(out.stdout.lines().count(), rows.len(), "{}", out.stderr);

    for ((dir, call, allowed), answer) in rows.iter().zip(out.stdout.lines()) {
        let prefix = dir.strip_prefix(&f.at("")).unwrap();
        let state = |snapshot: &str| -> Vec<String> {
            let own = |line: &&str| {
                line.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(['/', ' ']))
            };
            snapshot.lines().filter(own).map(Into::into).collect()
        };
        if *allowed {
            assert!(
                answer == "ok" || answer == "EOPNOTSUPP" && !tagged,
                "{call} in {prefix}: {answer}"
            );
        } else {
            let expected = if call.starts_with("linkat cwd $F") { "EXDEV" } else { "EACCES" };
            assert_eq!(answer, expected, "{call} in {prefix}");
            assert!(!state(&before).is_empty(), "{prefix} is not in the snapshot");
            assert_eq!(state(&before), state(&after), "{call} in {prefix}");
        }
    }
}

#[test]
fn as_root() {
    check(Who::Root, false);
}

#[test]
fn as_a_user_under_a_container_profile() {
    check(Who::User, true);
}
