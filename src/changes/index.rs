//! Makes the index when a run ends: each changed path, with its edits.
//! Whatever cannot be put back is left out by name, and so is anything that may be its only copy.

mod links;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::Metadata;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use stockade_keeper::record::entry::Stamp;

use super::edit::Edit;
use super::log::{History, Traits};
use super::pack::{self, Need, Pack};
use super::revert::{Reverted, Texts, as_text, revert, stretches};
use super::version::{Found, MAX_DIGESTED, MAX_SMALL, Version};
use super::{Change, INDEX, MAX_CHANGES, database, git, relative};
use crate::files::id_set::IdSet;
use crate::plan::git::rebase::may_hold_commands;
use crate::receipt::left_out::{LeftOut, Reason};
use crate::session::stored;
use links::Shared;

const MAX_LEFT_OUT: usize = 100;

pub struct Index<'a> {
    run: &'a Path,
    workspace: &'a Path,
    /// Its birth and its last change are the run's start and end, by the file system's clock.
    journal: Metadata,
    /// `None` while the run lasts, when nothing is stored and no large file is read.
    pack: Option<Pack>,
    last_interval: u32,
    notes: Notes,
    shared: Shared,
}

#[derive(Default)]
struct Notes {
    digested: u64,
    changes: Vec<Change>,
    /// The paths in which nothing changed, which matter if they are part of a database.
    unchanged: Vec<Change>,
    /// The inodes of the originals that were not saved, and the paths that are left out.
    unsaved: IdSet,
    /// The changes that cannot be taken back.
    lost: HashMap<usize, Reason>,
    /// Counts of files and of originals.
    left_out: BTreeMap<(PathBuf, Reason), (u64, u64)>,
}

impl<'a> Index<'a> {
    /// `limit` is on the saved content, and is `None` for a run that is still going on.
    pub fn new(journal: &'a Path, workspace: &'a Path, limit: Option<u64>) -> io::Result<Self> {
        let run = journal.parent().unwrap_or(journal);
        Ok(Self {
            run,
            workspace,
            journal: journal.metadata()?,
            pack: limit.map(|limit| Pack::open(run, limit)),
            last_interval: super::log::requests(run)?.len() as u32,
            notes: Notes::default(),
            shared: Shared::default(),
        })
    }

    pub fn last_interval(&self) -> u32 {
        self.last_interval
    }

    pub fn is_full(&self) -> bool {
        self.notes.changes.len() >= MAX_CHANGES
    }

    /// Takes a path of which nothing was saved. `root` is the name that it is left out under.
    /// `is_changed` is the receipt's view of it, which leaves directories aside.
    pub fn skip(
        &mut self,
        path: &Path,
        before: Option<Stamp>,
        is_changed: bool,
        (root, reason): (PathBuf, Reason),
    ) -> io::Result<()> {
        let is_other = |before: Stamp| {
            before.is_dir()
                && Found::directory_at(path).is_none_or(|now| now.metadata.mode() != before.mode)
        };
        if is_changed || before.is_some_and(is_other) {
            let unsaved = &mut self.notes.unsaved;
            if let Some(before) = before {
                unsaved.insert(unsaved.key(before.inode))?;
            }
            unsaved.insert(unsaved.key(path))?;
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

    pub fn add(&mut self, path: &Path, history: History, is_changed: bool) -> io::Result<()> {
        let History { traits, mut edits } = history;
        let mut is_certain = true;
        // The supervisor takes the commands out of a rebase once the run is over.
        let is_disarmed = may_hold_commands(path);
        if let Some(last) = edits.last_mut().filter(|last| last.is_open || is_disarmed) {
            is_certain = self.end(path, &traits, last) || is_disarmed;
        }
        let (Some(first), Some(last)) = (edits.first(), edits.last()) else { return Ok(()) };
        let (before, after) = (first.before.as_ref(), last.after.as_ref());
        // Without a copy to compare it with, a file that was open to change may have changed.
        let is_doubtful = |edit: &Edit| {
            let sides = edit.before.as_ref().zip(edit.after.as_ref());
            edit.failure.is_some()
                && sides.is_none_or(|(old, new)| old.sha256.is_none() && !old.is_untouched(new))
        };
        let is_doubtful = is_changed && edits.iter().any(is_doubtful);
        let is_void = is_certain && !is_doubtful && edits.iter().all(Edit::is_void);
        let is_rewritten =
            is_doubtful || !before.zip(after).is_some_and(|(old, new)| old.has_content_of(new));
        let failure = edits.iter().find_map(|edit| edit.failure);
        if is_void && !may_be_database(before) && database::main_file_of(path).is_none() {
            return Ok(());
        }
        self.complete(path, &mut edits, is_void);
        let (before, after) = (edits[0].before.clone(), edits[edits.len() - 1].after.clone());
        let path = path.to_owned();
        let change = Change { path, before, after, is_certain, traits, found_at: None, edits };
        let Notes { changes, unchanged, unsaved, lost, .. } = &mut self.notes;
        if is_void {
            unchanged.push(change);
            return Ok(());
        }
        let lacking = change.before.as_ref().filter(|it| it.lacks_copy(self.run) && is_rewritten);
        if let Some(before) = lacking {
            unsaved.insert(unsaved.key(before.inode))?;
        }
        if lacking.is_some() || change.edits[0].failure.is_some() && change.before.is_none() {
            lost.insert(changes.len(), failure.unwrap_or(Reason::OverLimit));
        }
        self.shared.note(&change);
        changes.push(change);
        Ok(())
    }

    /// Ends an edit with what is at its path now. Returns whether that is surely the run's work.
    fn end(&mut self, path: &Path, traits: &Traits, edit: &mut Edit) -> bool {
        let found = Found::at(path);
        let now = found.as_ref().ok().and_then(Option::as_ref);
        if edit.is_open {
            (edit.is_open, edit.last_interval) = (false, self.last_interval);
        }
        edit.after = now.map(|now| self.read(now, traits.git_dir.is_some() && git::is_index(path)));
        // A run whose supervisor was killed is indexed later, when people may have been at work.
        let end = (self.journal.mtime(), self.journal.mtime_nsec());
        let is_later = |now: &Metadata| !now.is_dir() && (now.ctime(), now.ctime_nsec()) > end;
        found.is_ok() && (self.pack.is_none() || !now.is_some_and(|now| is_later(&now.metadata)))
    }

    /// Text is saved too, while there is room.
    fn read(&self, now: &Found, is_git_index: bool) -> Version {
        let (mut version, source) = now.read(is_git_index);
        if let (Some(pack), Some(source)) = (&self.pack, source)
            && source.loaded().and_then(as_text).is_some()
        {
            let digest = version.sha256.as_deref();
            version.content = pack.add(&source, digest, Need::MadeByRun, false).ok();
        }
        version
    }

    /// Gives the large versions their digests, and each version the copy that an equal one has.
    fn complete(&mut self, path: &Path, edits: &mut [Edit], is_void: bool) {
        let reads_large = self.pack.is_some() && !is_void;
        // A large file of which only the attributes changed is its own copy.
        let first = edits[0].before.clone().filter(|it| it.length > MAX_SMALL && !is_void);
        let is_first = |side: &Option<Version>| {
            let pair = side.as_ref().zip(first.as_ref());
            pair.is_some_and(|(it, first)| it.inode == first.inode && it.has_content_of(first))
        };
        if edits.iter().all(|edit| is_first(&edit.before) && is_first(&edit.after)) {
            let versions = edits.iter_mut().flat_map(|edit| [&mut edit.before, &mut edit.after]);
            versions.flatten().for_each(|version| version.content = None);
            return;
        }
        for version in
            edits.iter_mut().flat_map(|edit| [&mut edit.before, &mut edit.after]).flatten()
        {
            version.content.take_if(|content| !content.exists(self.run));
            if let (None, Some(content)) = (&version.sha256, &version.content)
                && (reads_large || version.length <= MAX_SMALL)
            {
                // A killed run's copies may have been lost with the power.
                let source =
                    content.open(self.run).ok().filter(|_| content.is_intact(self.run, None));
                version.sha256 = source.and_then(|source| source.digest(None).ok());
            }
        }
        if let Some(after) = edits.last_mut().and_then(|last| last.after.as_mut())
            && reads_large
            && after.sha256.is_none()
            && let Ok(Some(now)) = Found::at(path)
            && let Ok(source) = now.source()
            && now.version().is_untouched(after)
            && self.notes.digested + source.size() <= MAX_DIGESTED
        {
            self.notes.digested += source.size();
            after.sha256 = source.digest(None).ok();
        }
        let mut later: Option<Version> = None;
        for version in edits.iter_mut().rev().flat_map(|edit| [&mut edit.after, &mut edit.before]) {
            if let Some((own, later)) = version.as_mut().zip(later.as_ref())
                && own.content.is_none()
                && later.content.is_some()
                && own.has_content_of(later)
            {
                (own.content, own.sha256) = (later.content.clone(), later.sha256.clone());
                own.length = later.length;
            }
            later.clone_from(version);
        }
    }

    /// Inode numbers are used again, so they name an original only together with this.
    fn predates_run(&self, file: &Metadata) -> bool {
        let births = file.created().ok().zip(self.journal.created().ok());
        births.is_none_or(|(file, run)| file < run)
    }

    /// `was_touched` and `was_written` ask the journal about a path and an inode.
    pub fn finish(
        mut self,
        was_touched: impl Fn(&Path) -> bool,
        was_written: impl Fn(u64) -> bool,
    ) -> io::Result<(Vec<Change>, Vec<LeftOut>)> {
        let homes = self.find_other_names(was_touched, &was_written)?;
        self.follow_originals(homes, was_written)?;
        let databases = self.notes.join_databases()?;
        let mut changes = Vec::new();
        for (at, mut change) in std::mem::take(&mut self.notes.changes).into_iter().enumerate() {
            let root = change.traits.git_dir.as_ref().unwrap_or(&change.path);
            if let Some(&reason) = self.notes.lost.get(&at) {
                self.leave_out(root, reason, change.before.is_some());
                continue;
            }
            let is_database = databases.contains(&at);
            if !is_database && change.is_certain && !change.edits.iter().all(Edit::is_void) {
                change.edits.retain(|edit| !edit.is_void());
            }
            if self.pack.is_some() && self.is_entangled(&change, is_database) {
                self.leave_out(root, Reason::OtherWriter, false);
            }
            if matches!(&change.edits[..], [Edit { last_interval: 0, is_mixed: false, .. }]) {
                let only = change.edits.remove(0);
                (change.before, change.after) = (only.before, only.after);
            }
            changes.push(change);
        }
        changes.sort_by(|one, other| one.path.cmp(&other.path));
        if self.pack.is_some() {
            self.store(&changes)?;
        }
        let describe =
            |((path, reason), (files, originals))| LeftOut { path, reason, files, originals };
        Ok((changes, self.notes.left_out.into_iter().map(describe).collect()))
    }

    /// Whether someone else's work keeps the edits from being taken back, even as the run left them.
    fn is_entangled(&self, change: &Change, is_database: bool) -> bool {
        let Change { path, edits, .. } = change;
        let is_plain = stretches(edits).nth(1).is_none() && !edits.iter().any(|it| it.is_mixed);
        let name = git::name_in(change.traits.git_dir.as_deref(), path);
        if is_plain || name.as_deref().is_some_and(git::is_incidental) || database::is_derived(path)
        {
            return false;
        }
        let merges = !is_database && name.as_deref().is_none_or(git::is_mergeable);
        let places: &[&Path] = if merges { &[path] } else { &[] };
        let reverted = revert(edits, change.after.clone(), &mut Texts::new(self.run), places);
        matches!(reverted, Reverted::Conflict)
    }

    fn store(&self, changes: &[Change]) -> io::Result<()> {
        if !changes.is_empty() {
            let file = pack::create(&self.run.join(INDEX), false)?;
            file.set_len(0)?;
            let mut file = BufWriter::new(file);
            changes.iter().try_for_each(|it| file.write_all(stored::to_line(it)?.as_bytes()))?;
            file.flush()?;
        }
        let versions = changes.iter().flat_map(|change| {
            let edits = change.edits.iter().flat_map(|edit| [&edit.before, &edit.after]);
            edits.chain([&change.before, &change.after]).flatten()
        });
        pack::keep_only(self.run, versions.filter_map(|version| version.content.as_ref()));
        Ok(())
    }

    /// Finds where each original has gone. One that is intact can be moved back, saved or not;
    /// one that is neither intact nor saved must stay. `homes` has a name for some inodes.
    fn follow_originals(
        &mut self,
        mut homes: HashMap<u64, (PathBuf, Version)>,
        was_written: impl Fn(u64) -> bool,
    ) -> io::Result<()> {
        let Notes { changes, lost, .. } = &mut self.notes;
        let originals = changes.iter().filter_map(|change| change.before.as_ref());
        let wanted: HashSet<_> =
            originals.filter(|it| it.has_content()).map(|it| it.inode).collect();
        for change in changes.iter().filter(|change| change.is_certain) {
            let after = change.after.iter().filter(|it| wanted.contains(&it.inode));
            homes.extend(after.map(|it| (it.inode, (change.path.clone(), it.clone()))));
        }
        let mut moved_back = HashSet::new();
        for (at, change) in changes.iter_mut().enumerate() {
            let Some(before) = change.before.clone() else { continue };
            let is_intact = |now: &Version| {
                let is_known = before.sha256.is_some() || !was_written(before.inode);
                is_known && now.matches(&before) && now.owner == before.owner
            };
            let home = homes.get(&before.inode).filter(|(_, now)| is_intact(now));
            change.found_at = home.map(|(path, _)| path.clone());
            // With a digest, it is still known once undo has had to copy it.
            let digest = home.and_then(|(_, now)| now.sha256.clone());
            for original in [&mut change.before, &mut change.edits[0].before].into_iter().flatten()
            {
                original.sha256 = original.sha256.take().or(digest.clone());
            }
            if change.found_at.is_some() && lost.remove(&at).is_some() {
                moved_back.insert(before.inode);
            }
        }
        for (at, change) in self.notes.changes.iter().enumerate() {
            let (None, Some(after), unsaved) = (&change.before, &change.after, &self.notes.unsaved)
            else {
                continue;
            };
            if unsaved.contains(unsaved.key(after.inode))?
                && !moved_back.contains(&after.inode)
                && Found::at(&change.path)
                    .ok()
                    .flatten()
                    .is_some_and(|it| self.predates_run(&it.metadata))
            {
                self.notes.lost.insert(at, Reason::OnlyCopy);
            }
        }
        Ok(())
    }
}

/// A database's side files may have come and gone, so it is known by its size, in whole pages.
fn may_be_database(version: Option<&Version>) -> bool {
    version.is_some_and(|it| it.is(libc::S_IFREG) && it.length % 512 == 0)
}

impl Notes {
    /// Adds the unchanged files of each changed database, and leaves out all of one that lacks a
    /// part. Returns the places of the databases' files among the changes.
    fn join_databases(&mut self) -> io::Result<HashSet<usize>> {
        let all = self.changes.iter().chain(&self.unchanged);
        let paths: HashSet<_> = all.map(|change| change.path.as_path()).collect();
        let is_there = |path: &Path| paths.contains(path) || database::is_on_disk(path);
        let main_of =
            |change: &Change| database::around(&change.path, is_there).map(Path::to_owned);
        let mut members = BTreeMap::<PathBuf, Vec<usize>>::new();
        for (at, change) in self.changes.iter().enumerate() {
            if let Some(main) = main_of(change) {
                members.entry(main).or_default().push(at);
            }
        }
        let mains: Vec<_> = self.unchanged.iter().map(main_of).collect();
        for (change, main) in self.unchanged.drain(..).zip(mains) {
            if let Some(places) = main.and_then(|main| members.get_mut(&main)) {
                places.push(self.changes.len());
                self.changes.push(change);
            }
        }
        for (main, places) in &members {
            let mut reason = places.iter().find_map(|at| self.lost.get(at).copied());
            for file in database::files_of(main) {
                let is_skipped = self.unsaved.contains(self.unsaved.key(file.as_path()))?;
                reason = reason.or(is_skipped.then_some(Reason::Ignored));
            }
            self.lost.extend(
                reason.iter().flat_map(|&reason| places.iter().map(move |&at| (at, reason))),
            );
        }
        Ok(members.into_values().flatten().collect())
    }
}
