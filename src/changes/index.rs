//! Makes the index when a run ends: each changed path, with its version before and after.
//! Whatever cannot be put back is left out by name, and so is anything whose removal would lose data.

mod links;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::pack::Pack;
use super::patch::{MAX_SHOWN, as_text};
use super::version::{self, Found, Version};
use super::{Change, INDEX, LeftOut, Original, Reason, Saved, relative};
use crate::files::id_set::IdSet;
use crate::files::ranges;
use crate::session::stored;
use links::Shared;
use stockade_keeper::record::entry::Stamp;

const MAX_CHANGES: usize = 200_000;
const MAX_LEFT_OUT: usize = 100;
/// Past this many bytes, new content is known by its length and time, not by its digest.
const MAX_DIGESTED: u64 = 2 << 30;

pub struct Index<'a> {
    run: &'a Path,
    workspace: &'a Path,
    /// Its birth and its last change are the run's start and end, by the file system's clock.
    journal: Metadata,
    pack: Pack,
    notes: Notes,
    shared: Shared,
}

#[derive(Default)]
struct Notes {
    digested: u64,
    /// The files with several names that have been read, by inode.
    read: HashMap<u64, Version>,
    changes: Vec<Change>,
    /// The inodes of the originals that were not saved.
    unsaved: IdSet,
    /// The changes whose original was not saved, and the new paths that may hold such an original.
    lost: HashMap<usize, Reason>,
    older: Vec<usize>,
    /// Counts of files and of originals.
    left_out: BTreeMap<(PathBuf, Reason), (u64, u64)>,
}

impl<'a> Index<'a> {
    pub fn new(journal: &'a Path, workspace: &'a Path, limit: u64) -> io::Result<Self> {
        let run = journal.parent().unwrap_or(journal);
        let (journal, pack) = (journal.metadata()?, Pack::open_to_add(run, limit)?);
        Ok(Self {
            run,
            workspace,
            journal,
            pack,
            notes: Notes::default(),
            shared: Shared::default(),
        })
    }

    /// Takes a path's first entry in the journal. `is_changed` is the receipt's view of it, which
    /// leaves directories aside.
    pub fn add(
        &mut self,
        path: &Path,
        before: Option<Stamp>,
        saved: Saved,
        is_changed: bool,
    ) -> io::Result<()> {
        let (root, reason) = match saved {
            Saved::Skipped { reason, depth } => (path.iter().take(depth).collect(), reason),
            // The rules that it was left out by have been lost.
            Saved::Unwanted => (path.to_owned(), Reason::Ignored),
            _ if self.notes.changes.len() >= MAX_CHANGES => {
                (self.workspace.to_owned(), Reason::OverLimit)
            }
            Saved::Nothing => return self.compare(path, None),
            Saved::Original(mut original) if is_changed || original.version.is(libc::S_IFDIR) => {
                if let Some(span) = original.version.content {
                    original.version.sha256 = Some(ranges::digest(self.pack.read(span)?)?);
                }
                return self.compare(path, Some(*original));
            }
            Saved::Original(_) => return Ok(()),
        };
        let is_other = |before: Stamp| {
            before.is_dir()
                && Found::directory_at(path).is_none_or(|now| now.metadata.mode() != before.mode)
        };
        if is_changed || before.is_some_and(is_other) {
            let unsaved = &mut self.notes.unsaved;
            if let Some(before) = before {
                unsaved.insert(unsaved.key(before.inode))?;
            }
            self.leave_out(&root, reason, before.is_some());
        }
        Ok(())
    }

    fn leave_out(&mut self, path: &Path, reason: Reason, is_original: bool) {
        let (mut key, left_out) =
            ((relative(path, self.workspace), reason), &mut self.notes.left_out);
        if left_out.len() >= MAX_LEFT_OUT && !left_out.contains_key(&key) {
            key.0 = ".".into();
        }
        let (files, originals) = left_out.entry(key).or_default();
        (*files, *originals) = (*files + 1, *originals + u64::from(is_original));
    }

    fn compare(&mut self, path: &Path, original: Option<Original>) -> io::Result<()> {
        let (failure, ignored) =
            original.as_ref().map_or((None, false), |it| (it.failure, it.ignored));
        let before = original.as_ref().map(|it| it.version.clone());
        let found = Found::at(path);
        let now = found.as_ref().ok().and_then(Option::as_ref);
        let after = now.map(|now| self.read(now, before.as_ref(), ignored));
        // A run whose supervisor was killed is indexed later, when people may have been at work.
        let end = (self.journal.mtime(), self.journal.mtime_nsec());
        let is_later = |now: &Metadata| !now.is_dir() && (now.ctime(), now.ctime_nsec()) > end;
        let is_certain = found.is_ok() && !now.is_some_and(|now| is_later(&now.metadata));
        let change =
            Change { path: path.to_owned(), before, after, is_certain, ignored, found_at: None };
        let before = change.before.as_ref();
        let is_same = found.is_ok() && version::same(before, change.after.as_ref());
        // Undo has to open a closed directory on its way, and close it again.
        let matters =
            before.is_some_and(Version::is_closed) || change.is_split() || change.has_new_owner();
        if is_same && failure.is_none() && !matters {
            return Ok(());
        }
        let is_older = before.is_none() && now.is_some_and(|now| self.predates_run(&now.metadata));
        let Notes { changes, unsaved, lost, older, .. } = &mut self.notes;
        if is_older {
            older.push(changes.len());
        }
        if let Some((reason, before)) = failure.zip(before) {
            unsaved.insert(unsaved.key(before.inode))?;
            lost.insert(changes.len(), reason);
        }
        if let Some(original) = original {
            self.shared.note(path, original);
        }
        changes.push(change);
        Ok(())
    }

    /// Inode numbers are used again, so they name an original only together with this.
    fn predates_run(&self, file: &Metadata) -> bool {
        let births = file.created().ok().zip(self.journal.created().ok());
        births.is_none_or(|(file, run)| file < run)
    }

    /// The version that the run left. Text is saved too, while there is room.
    fn read(&mut self, now: &Found, before: Option<&Version>, ignored: bool) -> Version {
        let mut version = now.version();
        let is_this =
            |it: &&Version| (it.length, it.modified) == (version.length, version.modified);
        if let Some(known) = self.notes.read.get(&version.inode).filter(is_this) {
            return known.clone();
        }
        let has_room = self.notes.digested.saturating_add(version.length) <= MAX_DIGESTED;
        if !has_room {
            return version;
        }
        let Ok(mut content) = now.content() else { return version };
        self.notes.digested += version.length;
        let mut bytes = Vec::new();
        if version.length > MAX_SHOWN {
            version.sha256 = ranges::digest(content).ok();
        } else if content.read_to_end(&mut bytes).is_ok() {
            version.sha256 = Some(crate::text::sha256(&bytes));
            version.content = match before {
                Some(before) if before.sha256 == version.sha256 => before.content,
                _ if ignored || as_text(&bytes).is_none() => None,
                _ => self.pack.add(&bytes).ok(),
            };
        }
        if version.names > 1 {
            self.notes.read.insert(version.inode, version.clone());
        }
        version
    }

    /// `was_touched` and `was_written` ask the journal about a path and an inode.
    pub fn finish(
        mut self,
        was_touched: impl Fn(&Path) -> bool,
        was_written: impl Fn(u64) -> bool,
    ) -> io::Result<Vec<LeftOut>> {
        let homes = self.find_other_names(was_touched, &was_written)?;
        self.notes.follow_originals(homes, was_written)?;
        let mut changes = Vec::new();
        for (at, change) in std::mem::take(&mut self.notes.changes).into_iter().enumerate() {
            match self.notes.lost.get(&at) {
                Some(&reason) => self.leave_out(&change.path, reason, change.before.is_some()),
                None => changes.push(change),
            }
        }
        changes.extend(closed_parents(&changes));
        changes.sort_by(|one, other| one.path.cmp(&other.path));
        changes.dedup_by(|later, first| later.path == first.path);
        if !changes.is_empty() {
            let mut options = File::options();
            options.create(true).write(true).truncate(true).mode(0o600);
            let mut file = BufWriter::new(options.open(self.run.join(INDEX))?);
            changes.iter().try_for_each(|it| file.write_all(stored::to_line(it)?.as_bytes()))?;
            file.flush()?;
        }
        let describe =
            |((path, reason), (files, originals))| LeftOut { path, reason, files, originals };
        Ok(self.notes.left_out.into_iter().map(describe).collect())
    }
}

impl Notes {
    /// Finds where each original has gone. One that is intact can be moved back, saved or not;
    /// one that is neither intact nor saved must stay. `homes` has a name for some inodes.
    fn follow_originals(
        &mut self,
        mut homes: HashMap<u64, (PathBuf, Version)>,
        was_written: impl Fn(u64) -> bool,
    ) -> io::Result<()> {
        let originals = self.changes.iter().filter_map(|change| change.before.as_ref());
        let wanted: HashSet<_> =
            originals.filter(|it| it.has_content()).map(|it| it.inode).collect();
        for change in self.changes.iter().filter(|change| change.is_certain) {
            let after = change.after.iter().filter(|it| wanted.contains(&it.inode));
            homes.extend(after.map(|it| (it.inode, (change.path.clone(), it.clone()))));
        }
        let mut moved_back = HashSet::new();
        for (at, change) in self.changes.iter_mut().enumerate() {
            let Some(before) = &change.before else { continue };
            let is_intact = |now: &Version| {
                let is_known = before.sha256.is_some() || !was_written(before.inode);
                is_known && now.matches(before) && now.owner == before.owner
            };
            let home = homes.get(&before.inode).filter(|(_, now)| is_intact(now));
            change.found_at = home.map(|(path, _)| path.clone());
            if change.found_at.is_some() && self.lost.remove(&at).is_some() {
                moved_back.insert(before.inode);
            }
        }
        for &at in &self.older {
            let inode = self.changes[at].after.as_ref().map_or(0, |after| after.inode);
            if self.unsaved.contains(self.unsaved.key(inode))? && !moved_back.contains(&inode) {
                self.lost.insert(at, Reason::OnlyCopy);
            }
        }
        Ok(())
    }
}

/// A file can be written in a directory that cannot, and undo has to open that to replace it.
fn closed_parents(changes: &[Change]) -> Vec<Change> {
    let parents: HashSet<_> = changes.iter().filter_map(|change| change.path.parent()).collect();
    let closed = |path: &Path| {
        let now = Some(Found::at(path).ok()??.version()).filter(Version::is_closed)?;
        let (path, before, after) = (path.to_owned(), Some(now.clone()), Some(now));
        Some(Change { path, before, after, is_certain: true, ignored: false, found_at: None })
    };
    parents.into_iter().filter_map(closed).collect()
}
