//! Makes the index when a run ends: each changed path, with its version before and after.
//! Whatever cannot be put back is left out by name, and so is anything whose removal would lose data.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::pack::Pack;
use super::version::{self, Found, Version};
use super::{Change, LeftOut, Original, Reason, Saved, index_path, relative};
use crate::evidence::journal::Stamp;
use crate::evidence::seen::Seen;
use crate::session::stored;
use crate::sys::dir::Dir;

const MAX_CHANGES: usize = 200_000;
const MAX_LEFT_OUT: usize = 100;
/// A text file up to this size is saved as the run left it, for `diff`.
pub const MAX_SHOWN: u64 = 4 << 20;
/// Past this many bytes, new content is known by its length and time, not by its digest.
const MAX_DIGESTED: u64 = 2 << 30;

pub struct Index<'a> {
    run: &'a Path,
    workspace: &'a Path,
    /// Its birth and its last change are the run's start and end, by the file system's clock.
    journal: Metadata,
    pack: Pack,
    digested: u64,
    changes: Vec<Change>,
    /// The inodes of the originals that were not saved.
    unsaved: Seen,
    /// The changes whose original was not saved, and those that may now hold such an original.
    lost: HashMap<usize, Reason>,
    older: Vec<usize>,
    left_out: BTreeMap<(PathBuf, Reason), u64>,
}

impl<'a> Index<'a> {
    pub fn new(journal: &'a Path, workspace: &'a Path, limit: u64) -> io::Result<Self> {
        let run = journal.parent().unwrap_or(journal);
        let (changes, unsaved, lost, older, left_out) = Default::default();
        let (journal, pack) = (journal.metadata()?, Pack::open_to_add(run, limit)?);
        Ok(Self {
            run,
            workspace,
            journal,
            pack,
            digested: 0,
            changes,
            unsaved,
            lost,
            older,
            left_out,
        })
    }

    /// Takes a path's first entry in the journal. `is_changed` is the receipt's view of it.
    pub fn add(
        &mut self,
        path: &Path,
        before: Option<Stamp>,
        saved: Saved,
        is_changed: bool,
    ) -> io::Result<()> {
        let original = match saved {
            Saved::Skipped { reason, depth } => {
                return self.skip(
                    &path.iter().take(depth).collect::<PathBuf>(),
                    before,
                    reason,
                    is_changed,
                );
            }
            _ if self.changes.len() >= MAX_CHANGES => {
                return self.skip(self.workspace, before, Reason::OverLimit, is_changed);
            }
            Saved::Nothing => None,
            Saved::Original(original) => Some(original),
        };
        let before = before.zip(original).map(|(stamp, original)| version_of(stamp, original));
        match before {
            Some(before) if !is_changed && !before.is(libc::S_IFDIR) => Ok(()),
            before => self.compare(path, before, original),
        }
    }

    fn skip(
        &mut self,
        root: &Path,
        before: Option<Stamp>,
        reason: Reason,
        is_changed: bool,
    ) -> io::Result<()> {
        if is_changed {
            before.map(|it| self.unsaved.insert(self.unsaved.key(it.inode))).transpose()?;
            self.leave_out(root, reason);
        }
        Ok(())
    }

    fn leave_out(&mut self, path: &Path, reason: Reason) {
        let mut key = (relative(path, self.workspace), reason);
        if self.left_out.len() >= MAX_LEFT_OUT && !self.left_out.contains_key(&key) {
            key.0 = ".".into();
        }
        *self.left_out.entry(key).or_default() += 1;
    }

    fn compare(
        &mut self,
        path: &Path,
        mut before: Option<Version>,
        original: Option<Original>,
    ) -> io::Result<()> {
        if let Some((before, span)) = before.as_mut().zip(original.and_then(|it| it.content)) {
            before.sha256 = Some(version::digest(self.pack.read(span)?)?);
        }
        let (failure, ignored) = original.map_or((None, false), |it| (it.failure, it.ignored));
        let found = Found::at(path);
        let now = found.as_ref().ok().and_then(Option::as_ref);
        let after = now.map(|now| self.read(now, before.as_ref(), ignored));
        // Undo has to open a closed directory and close it again, and to join split hard links.
        let matters = before.as_ref().zip(after.as_ref()).is_some_and(|(before, after)| {
            let is_split = before.has_content() && before.names > 1 && before.inode != after.inode;
            before.is_closed() || is_split || failure.is_some()
        });
        if found.is_ok() && version::same(before.as_ref(), after.as_ref()) && !matters {
            return Ok(());
        }
        if let Some((reason, before)) = failure.zip(before.as_ref()) {
            self.unsaved.insert(self.unsaved.key(before.inode))?;
            self.lost.insert(self.changes.len(), reason);
        }
        if now.is_some_and(|now| !now.metadata.is_dir() && self.predates_run(&now.metadata)) {
            self.older.push(self.changes.len());
        }
        // A run whose supervisor was killed is indexed later, when people may have been at work.
        let end = (self.journal.mtime(), self.journal.mtime_nsec());
        let is_later = |now: &Metadata| !now.is_dir() && (now.ctime(), now.ctime_nsec()) > end;
        let is_certain = found.is_ok() && !now.is_some_and(|now| is_later(&now.metadata));
        let path = path.to_owned();
        self.changes.push(Change { path, before, after, is_certain, ignored, found_at: None });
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
        let has_room = self.digested.saturating_add(version.length) <= MAX_DIGESTED;
        let Some(mut content) = has_room.then(|| now.content().ok()).flatten() else {
            return version;
        };
        self.digested += version.length;
        let mut bytes = Vec::new();
        if version.length > MAX_SHOWN {
            version.sha256 = version::digest(content).ok();
        } else if content.read_to_end(&mut bytes).is_ok() {
            version.sha256 = version::digest(&*bytes).ok();
            version.content = match before {
                Some(before) if before.sha256 == version.sha256 => before.content,
                _ if ignored || super::patch::as_text(&bytes).is_none() => None,
                _ => self.pack.add(&*bytes, bytes.len() as u64).ok(),
            };
        }
        version
    }

    /// `was_touched` and `was_soiled` ask the journal about a path and an inode.
    pub fn finish(
        mut self,
        was_touched: impl Fn(&Path) -> bool,
        was_soiled: impl Fn(u64) -> bool,
    ) -> io::Result<Vec<LeftOut>> {
        let mut homes = self.find_other_names(was_touched, &was_soiled)?;
        for change in &self.changes {
            let after = change.after.iter().filter(|it| it.has_content() && change.is_certain);
            homes.extend(after.map(|it| (it.inode, (change.path.clone(), it.clone()))));
        }
        let mut moved_back = HashSet::new();
        for (at, change) in self.changes.iter_mut().enumerate() {
            let Some(before) = &change.before else { continue };
            let is_intact = |now: &Version| {
                now.matches(before) && (before.sha256.is_some() || !was_soiled(before.inode))
            };
            let home = homes.get(&before.inode).filter(|(_, now)| is_intact(now));
            change.found_at = home.map(|(path, _)| path.clone());
            if change.found_at.is_some() && self.lost.remove(&at).is_some() {
                moved_back.insert(before.inode);
            }
        }
        for at in std::mem::take(&mut self.older) {
            let inode = self.changes[at].after.as_ref().map_or(0, |after| after.inode);
            if self.unsaved.contains(self.unsaved.key(inode))? && !moved_back.contains(&inode) {
                self.lost.entry(at).or_insert(Reason::OnlyCopy);
            }
        }
        let mut changes = Vec::new();
        for (at, change) in std::mem::take(&mut self.changes).into_iter().enumerate() {
            match self.lost.get(&at) {
                Some(&reason) => self.leave_out(&change.path, reason),
                None => changes.push(change),
            }
        }
        let closed = closed_parents(&changes);
        changes.extend(closed);
        changes.sort_by(|one, other| one.path.cmp(&other.path));
        changes.dedup_by(|later, first| later.path == first.path);
        if !changes.is_empty() {
            let mut options = File::options();
            options.create(true).write(true).truncate(true).mode(0o600);
            let mut file = BufWriter::new(options.open(index_path(self.run))?);
            changes.iter().try_for_each(|it| file.write_all(stored::to_line(it)?.as_bytes()))?;
            file.flush()?;
        }
        let left_out = self.left_out.into_iter();
        Ok(left_out.map(|((path, reason), files)| LeftOut { path, reason, files }).collect())
    }

    /// A change through one hard link changes the others, which only a search finds. It adds
    /// those as changes, and returns a name and the version of each such file.
    fn find_other_names(
        &mut self,
        was_touched: impl Fn(&Path) -> bool,
        was_soiled: impl Fn(u64) -> bool,
    ) -> io::Result<HashMap<u64, (PathBuf, Version)>> {
        // By inode: one of its changes, and how many of its names are known.
        let mut shared = HashMap::new();
        for change in &self.changes {
            let is_shared = |it: &&Version| it.names > 1 && it.content.is_some();
            if let Some(before) = change.before.as_ref().filter(is_shared) {
                shared.entry(before.inode).or_insert((change.clone(), 0)).1 += 1;
            }
        }
        let (mut names, mut homes) = (Vec::new(), HashMap::new());
        if let Some(workspace) =
            (!shared.is_empty()).then(|| Dir::open_exactly(self.workspace).ok()).flatten()
        {
            workspace.walk(Path::new(""), &mut |inner, _| {
                let path = self.workspace.join(inner);
                let Ok(Some(Found { metadata, .. })) = Found::at(&path) else { return };
                if shared.contains_key(&metadata.ino()) && self.predates_run(&metadata) {
                    names.push((path, metadata.ino()));
                }
            });
        }
        for (path, inode) in names {
            let Some((change, known)) = shared.get_mut(&inode) else { continue };
            if let Ok(Some(now)) = Found::at(&path) {
                homes.insert(inode, (path.clone(), now.version_beside(&[change.before.as_ref()])));
            }
            if !was_touched(&path) {
                *known += 1;
                let original = change.before.as_ref().map(|before| Original {
                    content: before.content,
                    failure: None,
                    names: before.names,
                    owner: before.owner,
                    ignored: change.ignored,
                });
                self.compare(&path, change.before.clone(), original)?;
            }
        }
        for (inode, (change, known)) in shared {
            let Some(before) = &change.before else { continue };
            let is_intact = homes.get(&inode).is_some_and(|(_, now)| now.matches(before));
            if known < before.names && was_soiled(inode) && !is_intact {
                self.leave_out(&change.path, Reason::LinkedElsewhere);
            }
        }
        Ok(homes)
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

fn version_of(stamp: Stamp, original: Original) -> Version {
    let (Stamp { mode, modified, inode, .. }, Original { names, owner, content, .. }) =
        (stamp, original);
    let length = content.map_or(stamp.length as u64, |span| span.length);
    Version { mode, length, modified, inode, names, owner, sha256: None, content }
}
