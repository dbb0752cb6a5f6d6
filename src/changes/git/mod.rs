//! What undo knows of git's own files. It reads them, and never runs git.

pub mod config;
pub mod index;
pub mod layout;
pub mod needed;
pub mod tracked;
pub mod whole;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use stockade_keeper::protocol::PASSING;

use crate::plan::git::store::name_from_hex;
use layout::Place;

/// Git rewrites these in passing, and nobody's work is in them.
const INCIDENTAL: [&str; 8] = [
    "AUTO_MERGE",
    "COMMIT_EDITMSG",
    "FETCH_HEAD",
    "ORIG_HEAD",
    "gc.log",
    "gc.pid",
    "info/refs",
    "TAG_EDITMSG",
];

/// The outermost git directory that `path` is or lies in. `repository` is the workspace's.
pub fn dir_around(
    path: &Path,
    is_dir: bool,
    workspace: &Path,
    repository: Option<&Path>,
) -> Option<PathBuf> {
    // A workspace may itself lie in a git directory.
    let is_above = |dir: &Path| path.starts_with(workspace) && workspace.starts_with(dir);
    let dirs = path.ancestors().skip(usize::from(!is_dir)).filter(|dir| !is_above(dir));
    dirs.filter(|dir| dir.ends_with(".git") || Some(*dir) == repository).last().map(Into::into)
}

/// For a path in a git directory, as are those below.
pub fn is_index(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name == b"index" || name.starts_with(b"sharedindex.")
}

/// The directory of objects, if `path` is a loose object or belongs to a pack.
pub fn objects_dir_of(path: &Path) -> Option<&Path> {
    let (name, dir) = (path.file_name()?.as_bytes(), path.parent()?);
    let is_loose = [38, 62].contains(&name.len()) && name.iter().all(u8::is_ascii_hexdigit);
    let is_packed = dir.ends_with("pack") && name.starts_with(b"pack-");
    dir.parent().filter(|objects| objects.ends_with("objects") && (is_loose || is_packed))
}

/// Whether git writes new objects in this directory, under passing names.
pub fn takes_objects(dir: &Path) -> bool {
    dir.parent().is_some_and(|it| it.ends_with("objects")) && dir.iter().all(|name| name != "refs")
}

pub fn is_passing(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.starts_with(PASSING) && path.parent().is_some_and(takes_objects)
}

/// The name of the [`Place`] of a path, if it lies in a git directory. Those below take such a name.
pub fn name_in(git_dir: Option<&Path>, path: &Path) -> Option<PathBuf> {
    Some(Place::of(git_dir?, path)?.name)
}

/// Whether the file is named by its content, or describes files that are.
pub fn is_stored_content(name: &Path) -> bool {
    name.starts_with("objects") || is_large_file(name)
}

/// Whether it belongs to Git LFS.
pub fn is_large_file(name: &Path) -> bool {
    name.starts_with("lfs")
}

/// Whether it is left as it is, and is no conflict, if it has changed since the run.
pub fn is_incidental(name: &Path) -> bool {
    is_stored_content(name) || INCIDENTAL.iter().any(|known| name == Path::new(known))
}

/// Whether two writers' lines can be merged. In a ref or the like, they would make nonsense.
pub fn is_mergeable(name: &Path) -> bool {
    ["logs", "config", "info/exclude"].iter().any(|known| name.starts_with(known))
}

pub fn holds_refs(name: &Path) -> bool {
    ["HEAD", "refs", "packed-refs"].iter().any(|known| name.starts_with(known))
}

/// The name and the commit of each ref in a file: `packed-refs`, a ref's own, or a detached `HEAD`.
pub fn refs_in<'a>(name: &'a Path, content: &'a str) -> Vec<(&'a Path, &'a str)> {
    let mut refs = Vec::new();
    if name == Path::new("packed-refs") {
        let lines = content.lines().filter_map(|line| line.split_once(' '));
        refs.extend(lines.map(|(commit, name)| (Path::new(name), commit)));
    } else if holds_refs(name) {
        refs.push((name, content.trim_end()));
    }
    refs.retain(|(_, commit)| name_from_hex(commit.as_bytes()).is_some());
    refs
}

/// The commit that the content of `packed-refs` gives a ref.
pub fn packed_ref(packed: &str, name: &Path) -> Option<String> {
    let refs = refs_in(Path::new("packed-refs"), packed);
    refs.into_iter().find(|(listed, _)| *listed == name).map(|(_, commit)| commit.into())
}
