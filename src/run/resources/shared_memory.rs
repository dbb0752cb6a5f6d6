//! Finds the memory that a run can hold without mapping it: in a memfd, a System V segment, or a
//! file of its own on a tmpfs.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::unistd::Pid;
use walkdir::WalkDir;

use super::processes::Process;
use super::read_lossy;
use crate::files::dir;
use crate::session::tmp_names::TmpNames;

/// The unit of a file's `blocks`.
const BLOCK: u64 = 512;
/// How many files are looked at in one sample.
const MAX_FILES: usize = 20_000;

/// Where the run's temporary files are.
pub struct Places {
    pub tmp: PathBuf,
    pub names: TmpNames,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Object {
    File { device: u64, inode: u64 },
    Segment(u64),
}

/// The objects, each with the bytes that it holds.
#[derive(Default)]
pub struct Held(HashMap<Object, u64>);

impl Held {
    pub fn find(tree: &[Process], keeper: Pid, places: &Places) -> Self {
        let mut held = Self::default();
        for process in tree {
            held.add_unnamed_files(process);
        }
        held.add_named_files(places);
        held.add_segments(tree, keeper);
        // The standard streams are the caller's.
        for stream in (0..3).filter_map(|fd| std::fs::metadata(format!("/proc/self/fd/{fd}")).ok())
        {
            held.0.entry(object_of(&stream)).and_modify(|bytes| *bytes = 0);
        }
        held
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn contains(&self, object: Object) -> bool {
        self.0.contains_key(&object)
    }

    fn add_file(&mut self, file: &Metadata) {
        if file.is_file() {
            self.0.insert(object_of(file), file.blocks() * BLOCK);
        }
    }

    /// A memfd looks like a removed file on a tmpfs.
    fn add_unnamed_files(&mut self, process: &Process) {
        for link in dir::entries(&Path::new(&process.dir()).join("fd")).map(|fd| fd.path()) {
            if link.read_link().is_ok_and(|it| it.as_os_str().as_bytes().ends_with(b" (deleted)"))
                && is_in_memory(&link)
                && let Ok(file) = link.metadata()
            {
                self.add_file(&file);
            }
        }
    }

    fn add_named_files(&mut self, places: &Places) {
        let mut roots = vec![places.tmp.clone()];
        // What cannot be listed is left out.
        let _ = places.names.each_current(|name| roots.push(name.to_owned()));
        roots.sort();
        roots.dedup();
        roots.retain(|root| root.parent().is_some_and(is_in_memory));
        let walk = |root| WalkDir::new(root).follow_root_links(false).same_file_system(true);
        for entry in roots.iter().flat_map(walk).take(MAX_FILES).flatten() {
            if let Ok(file) = entry.metadata() {
                self.add_file(&file);
            }
        }
    }

    /// Where there is a broker, it is the keeper that makes the run's segments.
    fn add_segments(&mut self, tree: &[Process], keeper: Pid) {
        let table = read_lossy("/proc/sysvipc/shm").unwrap_or_default();
        let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
        let headings = rows.next().unwrap_or_default();
        for row in rows {
            let cell = |heading: &str| -> Option<u64> {
                row.get(headings.iter().position(|it| *it == heading)?)?.parse().ok()
            };
            if let [Some(id), Some(maker), Some(resident), Some(swapped)] =
                ["shmid", "cpid", "rss", "swap"].map(cell)
            {
                let maker = Pid::from_raw(maker as i32);
                if maker == keeper || tree.iter().any(|process| process.pid == maker) {
                    self.0.insert(Object::Segment(id), resident + swapped);
                }
            }
        }
    }
}

fn object_of(file: &Metadata) -> Object {
    Object::File { device: file.dev(), inode: file.ino() }
}

fn is_in_memory(path: &Path) -> bool {
    statfs(path).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC)
}
