//! Hard links. A change through one name changes the others, which only a search finds.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Index;
use crate::changes::Change;
use crate::changes::edit::Edit;
use crate::changes::log::{History, Traits};
use crate::changes::version::{Found, Version};
use crate::files::dir::Dir;
use crate::receipt::left_out::Reason;

/// The changed originals that had several names, by inode.
#[derive(Default)]
pub struct Shared(HashMap<u64, Group>);

struct Group {
    path: PathBuf,
    traits: Traits,
    interval: u32,
    original: Version,
    known_names: u64,
}

impl Shared {
    pub fn note(&mut self, change: &Change) {
        let Some(original) = change.before.as_ref().filter(|it| it.has_content()) else { return };
        // By the time that its last name is changed, a file has only that one.
        if original.names > 1 || self.0.contains_key(&original.inode) {
            let new = || Group {
                path: change.path.clone(),
                traits: change.traits.clone(),
                interval: change.edits.first().map_or(0, |edit| edit.interval),
                original: original.clone(),
                known_names: 0,
            };
            self.0.entry(original.inode).or_insert_with(new).known_names += 1;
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
            let Some(Group { traits, interval, original, known_names, .. }) =
                groups.get_mut(&inode)
            else {
                return;
            };
            if !was_touched(&path) {
                *known_names += 1;
                if was_written(inode) && result.is_ok() {
                    let edits = vec![Edit::open(Some(original.clone()), *interval)];
                    result = self.add(&path, History { traits: traits.clone(), edits }, false);
                }
            }
            let read = || (path, now.version_beside(&[Some(original)]));
            homes.entry(inode).or_insert_with(read);
        });
        for (inode, Group { path, original, known_names, .. }) in groups {
            let is_intact = homes.get(&inode).is_some_and(|(_, now)| now.matches(&original));
            if known_names < original.names && was_written(inode) && !is_intact {
                self.leave_out(&path, Reason::LinkedElsewhere, true);
            }
        }
        result.map(|()| homes)
    }
}
