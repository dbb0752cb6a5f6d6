//! Hard links. A change through one name changes the others, which only a search finds.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Index;
use crate::changes::version::{Found, Version};
use crate::changes::{Original, Reason};
use crate::files::dir::Dir;

/// The changed originals that had several names, by inode.
#[derive(Default)]
pub struct Shared(HashMap<u64, Group>);

struct Group {
    path: PathBuf,
    original: Original,
    known_names: u64,
}

impl Shared {
    pub fn note(&mut self, path: &Path, original: Original) {
        // By the time that its last name is changed, a file has only that one.
        let is_shared = original.version.names > 1 || self.0.contains_key(&original.version.inode);
        if original.version.has_content() && is_shared {
            let group = self.0.entry(original.version.inode);
            group
                .or_insert(Group { path: path.to_owned(), original, known_names: 0 })
                .known_names += 1;
        }
    }
}

impl Index<'_> {
    /// Adds the other names as changes, and returns one name and the version of each such file.
    pub(super) fn find_other_names(
        &mut self,
        was_touched: impl Fn(&Path) -> bool,
        was_written: impl Fn(u64) -> bool,
    ) -> io::Result<HashMap<u64, (PathBuf, Version)>> {
        let (Shared(mut groups), mut homes) = (std::mem::take(&mut self.shared), HashMap::new());
        let workspace = (!groups.is_empty()).then(|| Dir::open_exactly(self.workspace).ok());
        let Some(workspace) = workspace.flatten() else { return Ok(homes) };
        let mut result = Ok(());
        workspace.walk(Path::new(""), &mut |inner, _| {
            let path = self.workspace.join(inner);
            let now = Found::at(&path).ok().flatten().filter(|it| self.predates_run(&it.metadata));
            let Some(now) = now else { return };
            let inode = now.metadata.ino();
            let Some(Group { original, known_names, .. }) = groups.get_mut(&inode) else { return };
            if !was_touched(&path) {
                *known_names += 1;
                if was_written(inode) && result.is_ok() {
                    result = self.compare(&path, Some(original.clone()));
                }
            }
            let read = || (path, self.read(&now, Some(&original.version), original.ignored));
            homes.entry(inode).or_insert_with(read);
        });
        for (inode, Group { path, original, known_names }) in groups {
            let is_intact =
                homes.get(&inode).is_some_and(|(_, now)| now.matches(&original.version));
            if known_names < original.version.names && was_written(inode) && !is_intact {
                self.leave_out(&path, Reason::LinkedElsewhere, true);
            }
        }
        result.map(|()| homes)
    }
}
