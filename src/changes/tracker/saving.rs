//! Reads and saves the two ends of an edit. For a large file, this runs on a thread of its own.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use stockade_keeper::protocol::{Intent, Standing};

use crate::changes::edit::Edit;
use crate::changes::git;
use crate::changes::log::Traits;
use crate::changes::pack::{Need, Pack};
use crate::changes::revert::as_text;
use crate::changes::source::Source;
use crate::changes::version::{self, Found, MAX_SMALL, Version};
use crate::receipt::left_out::Reason;

/// Extended attributes are held in memory. Past this many bytes, files that have any are left out.
const MAX_ATTRIBUTES: usize = 32 << 20;

pub struct Store {
    pub run: PathBuf,
    pub pack: Pack,
    pub attribute_bytes: AtomicUsize,
}

/// The work on one path at one moment.
pub struct Saving {
    pub store: Arc<Store>,
    pub path: PathBuf,
    pub traits: Traits,
    pub interval: u32,
    pub is_database: bool,
}

/// An edit, and whether it comes after the path's last one rather than in its place.
pub struct Opened {
    pub edit: Edit,
    pub is_another: bool,
}

impl Saving {
    fn read(&self, found: Option<&Found>) -> (Option<Version>, Option<Source>) {
        let is_index = self.traits.git_dir.is_some() && git::is_index(&self.path);
        let Some((mut version, source)) = found.map(|found| found.read(is_index)) else {
            return (None, None);
        };
        let size =
            version.attributes.iter().flatten().map(|(name, it)| name.len() + it.len()).sum();
        if self.store.attribute_bytes.fetch_add(size, Ordering::Relaxed) > MAX_ATTRIBUTES
            && size > 0
        {
            version.attributes = None;
        }
        (Some(version), source)
    }

    /// Whether an edit that is going on has all that it takes to go back on one more change.
    pub fn is_ready(&self, edit: &Edit, intent: Intent) -> bool {
        let lacks_copy = edit.before.as_ref().is_some_and(|it| it.lacks_copy(&self.store.run));
        let could_be_saved = edit.failure.is_none() || intent == Intent::Replace;
        edit.is_open && !(lacks_copy && could_be_saved && intent != Intent::Attributes)
    }

    /// Begins an edit, or takes the last one up again, and saves what `intent` could destroy.
    /// `may_add` is false once the run has too many edits.
    pub fn open(
        &self,
        found: &io::Result<Option<Found>>,
        last: Option<Edit>,
        intent: Intent,
        standing: Standing,
        may_add: bool,
    ) -> Opened {
        let (now, source) = self.read(found.as_ref().ok().and_then(Option::as_ref));
        let follows = |last: &Edit| match last.after.as_ref().zip(now.as_ref()) {
            // Another thread closed the file during the call, which did not wait and may be done.
            Some((left, now)) if standing == Standing::BeingMade => left.has_content_of(now),
            _ => is_surely_same(last.after.as_ref(), now.as_ref()),
        };
        let was_open = last.as_ref().is_some_and(|last| last.is_open);
        let mut is_runs_own = false;
        let mut opened = match last {
            Some(edit) if edit.is_open => Opened { edit, is_another: false },
            // What a database held when the run first opened it belongs with its side files.
            Some(last)
                if last.is_void()
                    && last.failure.is_none()
                    && (follows(&last) || !self.is_database) =>
            {
                Opened {
                    edit: self.begin(now.clone(), last.before.as_ref().filter(|_| follows(&last))),
                    is_another: false,
                }
            }
            Some(mut edit) if !may_add || follows(&edit) && edit.last_interval == self.interval => {
                edit.is_mixed |= !follows(&edit);
                let saved = |version: &Option<Version>| version.as_ref()?.content.clone();
                if let Some(passing) =
                    saved(&edit.after).filter(|it| Some(it) != saved(&edit.before).as_ref())
                {
                    self.store.pack.release(&passing);
                }
                Opened { edit: Edit { after: None, is_open: true, ..edit }, is_another: false }
            }
            last => {
                let last = last.filter(follows);
                is_runs_own = last.as_ref().is_some_and(|last| !has_same_content(last));
                let edit = self.begin(now.clone(), last.and_then(|last| last.after).as_ref());
                Opened { edit, is_another: true }
            }
        };
        let edit = &mut opened.edit;
        if found.is_err() && !was_open {
            edit.failure = Some(Reason::Unreadable);
        }
        if let (Some(before), Some(now)) = (&mut edit.before, now)
            && intent != Intent::Attributes
            && before.lacks_copy(&self.store.run)
            && (before.has_content_of(&now)
                && (before.sha256.is_some() || before.inode == now.inode))
        {
            edit.failure =
                self.save(before, &now, source, self.need(intent, &now, is_runs_own)).err();
        }
        opened
    }

    /// `known` is the same as `now`, and may have a copy.
    fn begin(&self, mut now: Option<Version>, known: Option<&Version>) -> Edit {
        if let Some((now, known)) = now.as_mut().zip(known)
            && (now.sha256.is_none() || now.sha256 == known.sha256)
        {
            (now.content, now.sha256) = (known.content.clone(), known.sha256.clone());
        }
        Edit::open(now, self.interval)
    }

    fn need(&self, intent: Intent, now: &Version, is_runs_own: bool) -> Need {
        match intent {
            _ if is_runs_own => Need::MadeByRun,
            Intent::Move | Intent::Attributes => Need::Moved,
            Intent::Replace | Intent::NameDirectory => Need::Irreplaceable,
            Intent::Write | Intent::Link => {
                let (path, then) = (self.path.clone(), now.clone());
                Need::IfChanged(Box::new(move || {
                    Found::at(&path)
                        .ok()
                        .flatten()
                        .is_some_and(|it| it.version().is_untouched(&then))
                }))
            }
        }
    }

    fn save(
        &self,
        version: &mut Version,
        now: &Version,
        source: Option<Source>,
        need: Need,
    ) -> Result<(), Reason> {
        version.content = None;
        let source = source.ok_or(Reason::Unreadable)?;
        if version.is(libc::S_IFREG) && version.attributes.is_none() {
            return Err(Reason::OverLimit);
        }
        // Two versions of git's index can stand for each other, though their bytes differ.
        if now.sha256.is_some() {
            (version.sha256, version.length) = (now.sha256.clone(), now.length);
        }
        match self.store.pack.add(&source, now.sha256.as_deref(), need, false) {
            Ok(content) => version.content = Some(content),
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
            {
                return Err(Reason::OverLimit);
            }
            Err(_) => return Err(Reason::Unreadable),
        }
        Ok(())
    }

    /// Whether ending this edit takes reading a large file.
    pub fn is_slow_to_close(&self, edit: &Edit, found: Option<&Found>) -> bool {
        let Some(length) = found.map(|it| it.metadata.len()).filter(|&it| it > MAX_SMALL) else {
            return false;
        };
        git::is_index(&self.path) || edit.before.as_ref().is_some_and(|it| it.length == length)
    }

    /// Ends an edit. Text is saved, for `diff` and for merging, and anything if the edit `goes_on`.
    pub fn close(
        &self,
        mut edit: Edit,
        found: Option<&Found>,
        goes_on: bool,
        is_busy: bool,
    ) -> Edit {
        let (mut after, source) = self.read(found);
        if let (Some(before), Some(after), Some(source)) = (&mut edit.before, &mut after, &source)
            && after.sha256.is_none()
            && before.length == after.length
        {
            if !edit.may_rewrite && before.inode == after.inode {
                (before.modified, after.sha256) = (after.modified, before.sha256.clone());
            } else if let Some(Ok(copy)) =
                before.content.as_ref().map(|it| it.open(&self.store.run))
            {
                // A write through `mmap` need not change the file's times.
                before.sha256 = before.sha256.take().or_else(|| copy.digest(None).ok());
                after.sha256 = source.digest(None).ok();
            }
        }
        if let (Some(after), Some(source)) = (&mut after, source) {
            let twin =
                edit.before.as_ref().filter(|it| it.sha256.is_some() && it.sha256 == after.sha256);
            if let Some(before) = twin {
                after.content.clone_from(&before.content);
            } else if goes_on || self.wants_lines() && source.loaded().and_then(as_text).is_some() {
                let digest = after.sha256.as_deref();
                after.content = self.store.pack.add(&source, digest, Need::MadeByRun, is_busy).ok();
            }
        }
        Edit { after, is_open: false, last_interval: self.interval, ..edit }
    }

    fn wants_lines(&self) -> bool {
        let Some(git_dir) = &self.traits.git_dir else { return true };
        git::name_in(Some(git_dir), &self.path).is_some_and(|name| git::is_mergeable(&name))
    }
}

fn has_same_content(edit: &Edit) -> bool {
    edit.before.as_ref().zip(edit.after.as_ref()).is_some_and(|(old, new)| old.has_content_of(new))
}

/// Without digests, it takes more than the same length and modification time.
fn is_surely_same(one: Option<&Version>, other: Option<&Version>) -> bool {
    version::same(one, other)
        && one.zip(other).is_none_or(|(one, other)| {
            !one.has_content()
                || other.sha256.is_some() && one.sha256.is_some()
                || one.is_untouched(other)
        })
}
