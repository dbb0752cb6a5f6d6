//! Which of a run's objects the repository still needs once its refs and its index are put back.
//! Someone else may have built on them, or have stored the same content, which git keeps only once.

use std::collections::HashSet;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::index::{self, Index};
use crate::files::dir::{Dir, entries};
use crate::plan::git::store::{Store, name_from_hex};

/// Past this many objects, the search gives up.
const MAX_FOLLOWED: usize = 500_000;
const MAX_DEPTH: usize = 64;
/// Git keeps no object for the sake of these.
const PASSED_OVER: [&str; 4] = ["modules", "hooks", "info", "rr-cache"];
/// Git reports errors if an object or a pack that these list is gone.
const LISTS: [&str; 4] = [
    "info/commit-graph",
    "info/commit-graphs/commit-graph-chain",
    "pack/multi-pack-index",
    "pack/multi-pack-index.d/multi-pack-index-chain",
];
const TREE_MODE: &[u8] = b"40000 ";

type Name = Vec<u8>;

/// What stands for an object's file, or for all the files of its pack.
pub fn holder_of(file: &Path) -> PathBuf {
    file.with_extension("")
}

struct Search<'a> {
    store: Store,
    candidates: &'a HashSet<PathBuf>,
    run_started: SystemTime,
    needed: HashSet<PathBuf>,
    /// The objects that may lead to others.
    pending: Vec<Name>,
    followed: HashSet<Name>,
}

/// Those of the holders in `candidates` that must stay. `None` if that cannot be told.
pub fn among(
    candidates: &HashSet<PathBuf>,
    objects: &Path,
    run_started: SystemTime,
) -> Option<HashSet<PathBuf>> {
    let (git_dir, mut store) = (objects.parent()?, Store::default());
    if git_dir.join("reftable").exists() || may_be_listed(candidates, objects) {
        return None;
    }
    store.add(objects.to_owned(), |_| true);
    let (needed, pending, followed) = Default::default();
    let mut search = Search { store, candidates, run_started, needed, pending, followed };
    for entry in entries(git_dir) {
        // Nor for `ORIG_HEAD` and its kin.
        let name = PathBuf::from(entry.file_name());
        if !super::is_incidental(&name) && !PASSED_OVER.iter().any(|it| name == Path::new(it)) {
            search.add_names_in(&entry.path(), 0)?;
        }
    }
    // A commit that no ref leads to any more is someone's work all the same.
    for dir in entries(objects) {
        for file in entries(&dir.path()) {
            let name =
                name_from_hex(&[dir.file_name().as_bytes(), file.file_name().as_bytes()].concat());
            if !candidates.contains(&file.path()) && !search.is_old(&file.path()) {
                search.pending.extend(name);
            }
        }
    }
    while let Some(name) = search.pending.pop() {
        search.follow(name)?;
    }
    Some(search.needed)
}

/// Whether one of the [`LISTS`] was written after one of the candidates.
fn may_be_listed(candidates: &HashSet<PathBuf>, objects: &Path) -> bool {
    let written = |list: &&str| objects.join(list).symlink_metadata().ok()?.modified().ok();
    let Some(latest) = LISTS.iter().filter_map(written).max() else { return false };
    let files = candidates.iter().flat_map(|it| [it.clone(), it.with_extension("pack")]);
    let mut found = files.filter_map(|file| file.symlink_metadata().ok());
    found.any(|it| it.created().or_else(|_| it.modified()).is_ok_and(|made| made <= latest))
}

impl Search<'_> {
    /// Git touches an object that it is asked to store again, and undo gives one back its time.
    fn is_old(&self, file: &Path) -> bool {
        let Ok(found) = file.symlink_metadata() else { return false };
        [found.modified(), found.created()].into_iter().flatten().any(|at| at < self.run_started)
    }

    /// Refs, logs and the state of a rebase all spell objects' names out.
    fn add_names_in(&mut self, path: &Path, depth: usize) -> Option<()> {
        let found = path.symlink_metadata().ok()?;
        if found.is_dir() {
            let mut inner = std::fs::read_dir(path).ok().filter(|_| depth < MAX_DEPTH)?;
            return inner.try_for_each(|entry| self.add_names_in(&entry.ok()?.path(), depth + 1));
        } else if !found.is_file() {
            return Some(());
        }
        let mut bytes = Vec::new();
        let mut file =
            Dir::open_file_exactly(path).ok().filter(|_| found.len() < index::MAX_SIZE)?;
        file.read_to_end(&mut bytes).ok()?;
        if !bytes.starts_with(b"DIRC") {
            self.pending
                .extend(bytes.split(|byte| !byte.is_ascii_hexdigit()).filter_map(name_from_hex));
            return Some(());
        }
        let index = Index::parse(&bytes)?;
        for entry in &index.entries {
            self.note_need(entry.object);
        }
        for (kind, content) in index.extensions {
            // Both hold names among text, each after a line feed or a NUL, or after another name.
            if kind == b"TREE" || kind == b"REUC" {
                let ends = memchr::memchr2_iter(b'\n', 0, content);
                let names =
                    ends.flat_map(|end| content[end + 1..].chunks_exact(index.hash_length).take(3));
                self.pending.extend(names.map(Vec::from));
            }
        }
        Some(())
    }

    /// Returns whether the object is here and may lead to one of the run's. An old one cannot.
    fn note_need(&mut self, name: &[u8]) -> bool {
        let files = self.store.files_with(name);
        let (going, staying): (Vec<_>, Vec<_>) =
            files.iter().partition(|file| self.candidates.contains(&holder_of(file)));
        if staying.is_empty() {
            self.needed.extend(going.iter().map(|file| holder_of(file)));
        }
        !files.is_empty() && !staying.iter().any(|file| self.is_old(file))
    }

    fn follow(&mut self, name: Name) -> Option<()> {
        if !self.followed.insert(name.clone()) || !self.note_need(&name) {
            return Some(());
        }
        let object = self.store.read(&name).filter(|_| self.followed.len() < MAX_FOLLOWED)?;
        let mut rest = object.content.as_slice();
        match object.kind {
            // Each entry is a mode, a space, a name, a NUL and a hash.
            "tree" => {
                while !rest.is_empty() {
                    let is_tree =
                        rest.split_off(..=memchr::memchr(0, rest)?)?.starts_with(TREE_MODE);
                    let entry = rest.split_off(..name.len())?;
                    if is_tree {
                        self.pending.push(entry.into())
                    } else {
                        _ = self.note_need(entry)
                    }
                }
            }
            "commit" | "tag" => {
                let header = rest.split(|&byte| byte == b'\n').take_while(|line| !line.is_empty());
                let words = header.flat_map(|line| line.split(|&byte| byte == b' '));
                self.pending.extend(words.filter_map(name_from_hex));
            }
            _ => {}
        }
        Some(())
    }
}
