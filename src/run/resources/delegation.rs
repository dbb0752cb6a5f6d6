//! Finds a place where this user may make a cgroup for the agent. Being able to write one is not
//! enough, since root can write them all: it must have been delegated.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::unistd::{Pid, geteuid};

use crate::files::dir;

const MOUNT: &str = "/sys/fs/cgroup";
/// systemd sets these to 1 on a cgroup that it delegates.
const MARKS: [&str; 2] = ["user.delegate", "trusted.delegate"];
const CONTROLLERS: [&str; 2] = ["memory", "pids"];
/// Where stockade's own processes go, since a cgroup with controllers for its children can have none.
const LEAF: &str = "stockade-supervisor";
/// The limits that a process would leave behind along with its cgroup. Each is `max` or empty if unset.
const LIMITS: [&str; 7] = [
    "cpu.max",
    "cpuset.cpus",
    "cpuset.mems",
    "io.max",
    "memory.high",
    "memory.max",
    "memory.swap.max",
];

pub struct Delegation {
    /// Where the agent's cgroup can be made.
    pub parent: PathBuf,
    /// A limit on threads that the agent is under now, and has to stay under.
    pub max_tasks: Option<u64>,
    /// Stockade's processes have been moved out of `parent`, and go back at the end.
    has_moved: bool,
}

/// Where cgroup v2 is mounted, and this process's cgroup there.
pub fn own_cgroup() -> io::Result<(PathBuf, PathBuf)> {
    if statfs(MOUNT)?.filesystem_type() != CGROUP2_SUPER_MAGIC {
        return Err(io::Error::other("this host does not use cgroup v2 alone"));
    }
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    let own = memberships.lines().find_map(|line| line.strip_prefix("0::/"));
    let own = own.filter(|own| !own.starts_with("..")).ok_or(io::ErrorKind::NotFound)?;
    Ok((MOUNT.into(), Path::new(MOUNT).join(own)))
}

impl Delegation {
    /// `ours` are the run's processes so far, all of which are in the cgroup `own`.
    pub fn find(mount: &Path, own: &Path, ours: &[Pid]) -> io::Result<Self> {
        let is_alone = members(own)?.iter().all(|pid| ours.contains(pid));
        let has_children = dir::entries(own).any(|entry| entry.path().is_dir());
        if is_delegated(own) && is_alone && !has_children && offers(own, "cgroup.controllers") {
            return Self::inside(own);
        }
        match own.parent() {
            Some(parent)
                if parent.starts_with(mount)
                    && is_delegated(parent)
                    && offers(parent, "cgroup.subtree_control") =>
            {
                Self::beside(own, parent)
            }
            _ => {
                Err(io::Error::other("no cgroup with `memory` and `pids` is delegated to this run"))
            }
        }
    }

    /// For a stockade that has a cgroup to itself, as a service with `Delegate=yes` has.
    fn inside(own: &Path) -> io::Result<Self> {
        fs::create_dir(own.join(LEAF))?;
        let delegation = Self { parent: own.to_owned(), max_tasks: None, has_moved: true };
        move_all(own, &own.join(LEAF))?;
        switch_controllers(own, '+')?;
        Ok(delegation)
    }

    /// For a stockade that shares its cgroup, as one does that is started in a desktop's terminal.
    fn beside(own: &Path, parent: &Path) -> io::Result<Self> {
        let read = |file: &str| fs::read_to_string(own.join(file)).unwrap_or_default();
        let is_set =
            |file: &&str| read(file).split_whitespace().next().is_some_and(|it| it != "max");
        if let Some(file) = LIMITS.into_iter().find(is_set) {
            return Err(io::Error::other(format!(
                "the agent would get out of the caller's {file}"
            )));
        }
        let max_tasks = read("pids.max").trim().parse().ok();
        Ok(Self { parent: parent.to_owned(), max_tasks, has_moved: false })
    }

    fn move_back(&self) -> io::Result<()> {
        let leaf = self.parent.join(LEAF);
        switch_controllers(&self.parent, '-')?;
        move_all(&leaf, &self.parent)?;
        fs::remove_dir(leaf)
    }
}

impl Drop for Delegation {
    fn drop(&mut self) {
        if self.has_moved
            && let Err(error) = self.move_back()
        {
            tracing::debug!(cgroup = ?self.parent, %error, "cannot put the cgroup back as it was");
        }
    }
}

/// To delegate a cgroup to a user other than root is to make them its owner.
fn is_delegated(cgroup: &Path) -> bool {
    let is_marked = |mark: &&str| {
        let mut value = [0];
        rustix::fs::getxattr(cgroup, *mark, &mut value[..]).is_ok() && value == *b"1"
    };
    let is_owned = cgroup.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw());
    is_owned && (!geteuid().is_root() || MARKS.iter().any(is_marked))
}

fn offers(cgroup: &Path, list: &str) -> bool {
    let listed = fs::read_to_string(cgroup.join(list)).unwrap_or_default();
    CONTROLLERS.iter().all(|wanted| listed.split_whitespace().any(|name| name == *wanted))
}

fn switch_controllers(cgroup: &Path, sign: char) -> io::Result<()> {
    let changes = CONTROLLERS.map(|name| format!("{sign}{name}"));
    fs::write(cgroup.join("cgroup.subtree_control"), changes.join(" "))
}

fn members(cgroup: &Path) -> io::Result<Vec<Pid>> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs"))?;
    Ok(listed.lines().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw).collect())
}

fn move_all(from: &Path, to: &Path) -> io::Result<()> {
    for pid in members(from)? {
        match fs::write(to.join("cgroup.procs"), pid.to_string()) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            moved => moved?,
        }
    }
    Ok(())
}
