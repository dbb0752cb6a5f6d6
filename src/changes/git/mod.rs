//! What undo knows of git's own files. It reads them, and never runs git.

pub mod index;
pub mod needed;
pub mod tracked;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use stockade_keeper::protocol::PASSING;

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

/// Whether the file is named by its content, or describes files that are.
pub fn is_stored_content(inner: &Path) -> bool {
    // A worktree or a submodule may have any name.
    let is_store = |dir: &Path| {
        let is_named = |name| dir.ends_with(name);
        ["objects", "lfs"].into_iter().any(is_named)
            && !dir.parent().is_some_and(|it| it.ends_with("worktrees") || it.ends_with("modules"))
    };
    inner.ancestors().any(is_store) && inner.iter().all(|name| name != "refs")
}

/// Whether it is left as it is, and is no conflict, if it has changed since the run.
pub fn is_incidental(inner: &Path) -> bool {
    is_stored_content(inner) || INCIDENTAL.iter().any(|name| inner.ends_with(name))
}

/// Whether two writers' lines can be merged. In a ref or the like, they would make nonsense.
pub fn is_mergeable(inner: &Path) -> bool {
    let mut above = inner.iter().take_while(|name| *name != "refs");
    above.any(|name| ["logs", "config", "exclude"].iter().any(|known| name == *known))
}

/// The commit that a ref, or a detached `HEAD`, names.
pub fn commit_in<'a>(inner: &Path, content: &'a str) -> Option<&'a str> {
    let is_ref = inner.ends_with("HEAD") || inner.iter().any(|name| name == "refs");
    let hash = content.trim_end();
    let is_hash = [40, 64].contains(&hash.len()) && hash.bytes().all(|it| it.is_ascii_hexdigit());
    (is_ref && is_hash).then_some(hash)
}
