//! The limits in a delegated cgroup. These tests make cgroups at the top of the hierarchy, so they
//! run only in the guests of `scripts/kernels`.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use super::{MIB, assert_ended_for};
use crate::support::*;

const LIMITS: [&str; 4] = ["--max-memory", "48M", "--max-processes", "8"];
const WHERE: &str = "cut -d/ -f3- /proc/self/cgroup";

/// A cgroup that belongs to the fixture's user, with stockade started in `start` beneath it.
fn delegated(f: &mut Fixture, start: &str) -> PathBuf {
    let top = Path::new("/sys/fs/cgroup").join(f.root.file_name().unwrap());
    fs::create_dir_all(top.join(start)).unwrap();
    if !start.is_empty() {
        fs::write(top.join("cgroup.subtree_control"), "+memory +pids").unwrap();
    }
    let enter = format!("echo $$ >{}/{start}/cgroup.procs", top.display());
    let mut script = format!("{enter}; exec \"$@\"");
    if f.who == Who::User {
        // Only root can move a process into the subtree, so the change of user comes after that.
        let give = format!("chown -R {NOBODY} {} {}", top.display(), f.root.display());
        let user = format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups");
        script = format!("{give}; {enter}; exec {user} \"$@\"");
        f.who = Who::Caller;
    }
    f.through = ["bash", "-ec", &script, "-"].map(Into::into).into();
    top
}

fn children(cgroup: &Path) -> Vec<String> {
    let entries = fs::read_dir(cgroup).unwrap().flatten().filter(|it| it.path().is_dir());
    entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

#[test]
#[ignore = "scripts/kernels runs it"]
fn the_kernel_holds_the_limits_inside_or_beside_the_callers_cgroup() {
    for start in ["", "terminal"] {
        let mut f = Fixture::of(Who::User);
        let top = delegated(&mut f, start);
        if !start.is_empty() {
            // A cgroup that has children, or other processes, is not stockade's alone.
            fs::create_dir(top.join("terminal/other")).unwrap();
        }
        let before = children(&top);
        let script = format!(
            "own={top}/$({WHERE}); cat $own/memory.max
             echo max >$own/memory.max || echo $$ >{top}/{start}/cgroup.procs || mkdir $own/inner ||
                 chmod 0 $own/memory.events || echo held
             printf -v some '%8000000s' ''; sleep 3; true",
            top = top.display()
        );
        f.sh(&LIMITS, &script).ok().prints(&format!("{}\nheld", 48 * MIB));
        let used = &f.receipt()["resources"];
        assert!(used["exceeded"].is_null() && used["memory_source"] == "cgroup", "{used}");
        assert!((7..48).contains(&(used["peak_memory_bytes"].as_u64().unwrap() / MIB)), "{used}");
        assert!(used["cpu_seconds"].as_f64() > Some(0.0), "{used}");

        f.sh(&LIMITS, "(printf -v much '%100000000s' ''); sleep 60").exits(124);
        let peak = assert_ended_for(&f, "memory")["peak_memory_bytes"].clone();
        assert_eq!(peak, 48 * MIB);
        f.sh(&LIMITS, "for n in {1..20}; do setsid sleep 60 & done; sleep 60").exits(124);
        assert_ended_for(&f, "processes");
        assert_eq!(children(&top), before);
        let enabled = fs::read_to_string(top.join("cgroup.subtree_control")).unwrap();
        assert_eq!(enabled.trim().is_empty(), start.is_empty());
    }
}

#[test]
#[ignore = "scripts/kernels runs it"]
fn no_cgroup_is_used_that_is_not_delegated_or_would_free_the_agent() {
    let stays = |f: &Fixture, options: &[&str]| {
        let script = format!("{WHERE}; printf -v much '%100000000s' ''; sleep 60");
        f.sh(&[options, &LIMITS].concat(), &script).exits(124).prints("terminal");
        assert_eq!(assert_ended_for(f, "memory")["memory_source"], "processes");
    };
    let mut f = Fixture::of(Who::Root);
    delegated(&mut f, "terminal");
    stays(&f, &[]);

    let mut f = Fixture::of(Who::User);
    let top = delegated(&mut f, "terminal");
    fs::create_dir(top.join("terminal/other")).unwrap();
    stays(&f, &["-w", top.to_str().unwrap()]);
    stays(&f, &["--enforcement", "landlock"]);
    fs::write(top.join("terminal/memory.max"), "1G").unwrap();
    stays(&f, &[]);
}

#[test]
#[ignore = "scripts/kernels runs it"]
fn the_cgroup_of_a_killed_supervisor_is_removed_by_the_next_run() {
    let mut f = Fixture::of(Who::User);
    let top = delegated(&mut f, "terminal");
    fs::create_dir(top.join("terminal/other")).unwrap();
    let mut run =
        f.start(&[&["run"], &LIMITS[..], &["--", "sh", "-c", "echo up; sleep 60"]].concat());
    assert_eq!(run.line(), "up");
    f.sh(&LIMITS, "true").ok();
    assert_eq!(children(&top).len(), 2);
    run.signal(Signal::SIGKILL);
    run.finish();
    eventually("the removal", || {
        f.sh(&LIMITS, "true").ok();
        children(&top) == ["terminal"]
    });
}
