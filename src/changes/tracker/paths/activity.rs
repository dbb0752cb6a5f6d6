//! Decides when an edit is over, and notices another writer while it lasts.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, SystemTime};

use stockade_keeper::protocol::Intent;

use super::{Change, Finished, Followed, Paths};
use crate::changes::edit::Edit;
use crate::changes::git;
use crate::changes::tracker::closes::Watch;
use crate::changes::version::{Found, MAX_SMALL};
use crate::receipt::left_out::Reason;

/// How often in one interval a file is read as soon as it is closed. After that it has to lie quiet
/// first, for a millisecond more each time. A reading counts once more for each `ONE_READ` bytes.
const PROMPT_READS: u64 = 8;
const ONE_READ: u64 = 256 << 10;
const MAX_QUIET: Duration = Duration::from_secs(1);
/// The kernel announces a close just before it is complete. So a file that is still open gets more
/// looks, after this many milliseconds each.
const RETRIES: [u64; 6] = [1, 4, 16, 64, 256, 1024];

/// What is known of a path while its edit is open.
#[derive(Default)]
pub struct Activity {
    /// The calls that are not yet done.
    pub calls: u32,
    /// The changes that wait for a job on this path, if there is one.
    pub waiting: Option<Vec<Change>>,
    /// What the path named once the calls were done.
    inode: Option<Option<u64>>,
    watch: Option<(Watch, u64)>,
    /// The run's opens for writing, less everyone's closes. `None` if they cannot be counted.
    unclosed: Option<i32>,
    is_link: bool,
    is_mixed: bool,
    quiet_until: Option<Instant>,
    retries: usize,
    due: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    Meanwhile,
    EndOfInterval,
    EndOfRun,
}

impl Activity {
    pub fn counting() -> Self {
        Self { unclosed: Some(0), ..Self::default() }
    }

    /// With no call under way, only someone else can have put another file there.
    fn compare_inode(&mut self, found: Option<&Found>) -> Option<u64> {
        let inode = found.map(|found| found.metadata.ino());
        self.is_mixed |= self.inode.take().is_some_and(|known| known != inode);
        inode
    }
}

/// An inode's number is used again, but not with the same time of birth.
pub type Identity = (u64, Option<SystemTime>);

fn identity(file: &Found) -> Identity {
    (file.metadata.ino(), file.metadata.created().ok())
}

impl Paths {
    /// Prepares to count a call's descriptor. `found` is `None` if the path could not be looked up.
    pub(super) fn count_open(
        &mut self,
        number: usize,
        found: Option<Option<&Found>>,
        intent: Intent,
    ) {
        let was_idle = self.followed[number].last.as_ref().is_none_or(|last| !last.is_open);
        if !was_idle {
            self.count_closes();
        }
        let Some(activity) = self.active.get_mut(&number) else { return };
        if let Some(found) = found {
            activity.compare_inode(found);
        }
        activity.inode = None;
        self.linked.extend(found.flatten().filter(|_| activity.is_link).map(identity));
        activity.is_link = intent == Intent::Link;
        match intent {
            Intent::Write => activity.unclosed = activity.unclosed.map(|count| count + 1),
            Intent::Attributes => {}
            _ => activity.unclosed = None,
        }
        if let (Intent::Write, Some(file)) = (intent, found.flatten()) {
            activity.is_mixed |= was_idle && file.has_writer() == Some(true);
            self.watch(number, file);
        }
    }

    /// Returns whether the watch is new.
    fn watch(&mut self, number: usize, file: &Found) -> bool {
        let inode = file.metadata.ino();
        let Some(activity) = self.active.get_mut(&number) else { return false };
        if !file.metadata.is_file() || activity.watch.is_some_and(|(_, known)| known == inode) {
            return false;
        }
        if let Some((earlier, _)) = activity.watch {
            self.closes.unwatch(earlier, number);
        }
        let dir = self.followed[number].path.parent().unwrap_or("/".as_ref());
        activity.watch = self.closes.watch(file, dir, number).map(|watch| (watch, inode));
        activity.watch.is_some()
    }

    pub fn count_closes(&mut self) {
        for number in self.closes.take() {
            let Some(activity) = self.active.get_mut(&number) else { continue };
            activity.is_mixed |= activity.unclosed == Some(0);
            activity.unclosed = activity.unclosed.map(|count| 0.max(count - 1));
            activity.retries = 0;
            self.schedule(number, Instant::now());
        }
    }

    pub(super) fn call_ended(&mut self, number: usize) {
        let Some(activity) = self.active.get_mut(&number) else { return };
        let (now, (interval, reads)) = (Instant::now(), self.followed[number].reads);
        let quiet = if interval == self.interval { reads.saturating_sub(PROMPT_READS) } else { 0 };
        activity.calls -= 1;
        activity.retries = 0;
        activity.quiet_until = Some(now + Duration::from_millis(quiet).min(MAX_QUIET));
        if !self.followed[number].is_new_object() {
            self.schedule(number, now);
        }
    }

    fn schedule(&mut self, number: usize, at: Instant) {
        let Some(activity) = self.active.get_mut(&number) else { return };
        if let Some(earlier) = activity.due.replace(at) {
            self.due.remove(&(earlier, number));
        }
        self.due.insert((at, number));
    }

    pub fn look_at_due(&mut self) {
        let now = Instant::now();
        while self.next_due().is_some_and(|at| at <= now)
            && let Some((_, number)) = self.due.pop_first()
        {
            self.look(number, Moment::Meanwhile);
        }
    }

    pub(super) fn look_at_all(&mut self, moment: Moment) {
        for number in self.active.keys().copied().collect::<Vec<_>>() {
            self.look(number, moment);
        }
    }

    /// Ends the path's edit if the run can no longer change the file without another call.
    fn look(&mut self, number: usize, moment: Moment) {
        let Followed { path, traits, last, .. } = &self.followed[number];
        let is_idle = |activity: &&mut Activity| activity.calls == 0 && activity.waiting.is_none();
        let Some(activity) = self.active.get_mut(&number).filter(is_idle) else { return };
        // Behind a closed directory, the edit stays open.
        let (Ok(found), Some(edit)) = (Found::at(path), last) else { return };
        let inode = activity.compare_inode(found.as_ref());
        activity.inode = Some(inode);
        self.linked.extend(found.as_ref().filter(|_| activity.is_link).map(identity));

        let file = found.as_ref().filter(|it| it.metadata.is_file() && edit.may_rewrite);
        // Git links each new object into place.
        let is_new_object = edit.before.is_none()
            && traits.git_dir.is_some()
            && git::objects_dir_of(path).is_some();
        let is_linked =
            !is_new_object && file.is_some_and(|it| self.linked.contains(&identity(it)));
        let has_writer = file.map_or(Some(false), Found::has_writer);
        let is_watched = activity.watch.is_some();
        // Every close is announced by now, if there is no writer.
        if is_watched {
            self.count_closes();
        }
        let Some(activity) = self.active.get_mut(&number) else { return };
        let is_held = has_writer.unwrap_or(activity.unclosed != Some(0));
        if !is_held && !is_linked {
            activity.unclosed = Some(0);
        }
        let has_outlasted_run = moment == Moment::EndOfRun
            || activity.unclosed == Some(0)
                && (moment != Moment::Meanwhile || activity.retries >= RETRIES.len());
        activity.is_mixed |= has_writer == Some(true) && has_outlasted_run;

        let quiet_until = activity.quiet_until.filter(|&until| Instant::now() < until);
        match moment {
            Moment::Meanwhile if is_held || is_linked || quiet_until.is_some() => {
                let retry = RETRIES.get(activity.retries).filter(|_| is_held);
                let retry = retry.map(|&delay| Instant::now() + Duration::from_millis(delay));
                activity.retries += usize::from(is_held);
                // A close may have come just before a new watch.
                let is_new =
                    file.is_some_and(|file| (is_held || !is_linked) && self.watch(number, file));
                if let Some(at) = is_new.then(Instant::now).or(retry).or(quiet_until) {
                    self.schedule(number, at);
                }
            }
            _ => {
                // The last write may have come between the first look at the file and the lease.
                let Ok(found) = found.map(|it| Found::of(it.handle.into())).transpose() else {
                    return;
                };
                if moment == Moment::EndOfInterval && (is_held || is_linked) {
                    self.carry_over(number, found, is_held);
                } else {
                    self.close(number, found, moment);
                }
            }
        }
    }

    fn take_edit(&mut self, number: usize) -> Option<Edit> {
        let is_mixed = std::mem::take(&mut self.active.get_mut(&number)?.is_mixed);
        let edit = self.followed[number].last.take()?;
        Some(Edit { is_mixed: is_mixed || edit.is_mixed, ..edit })
    }

    fn close(&mut self, number: usize, found: Option<Found>, moment: Moment) {
        let saving = self.saving(number);
        let Some(edit) = self.take_edit(number) else { return };
        let (interval, reads) = &mut self.followed[number].reads;
        let earlier = if *interval == self.interval { *reads } else { 0 };
        let length = found.as_ref().map_or(0, |found| found.metadata.len());
        (*interval, *reads) = (self.interval, earlier + 1 + length / ONE_READ);
        if let Some(activity) = self.active.get_mut(&number) {
            if let Some((watch, _)) = activity.watch {
                self.closes.unwatch(watch, number);
            }
            *activity = Activity::counting();
        }
        let is_slow = moment != Moment::EndOfRun && saving.is_slow_to_close(&edit, found.as_ref());
        self.perform(number, is_slow, move || {
            Finished::Closing(saving.close(edit, found.as_ref(), false, earlier >= PROMPT_READS))
        });
    }

    pub(super) fn closed(&mut self, number: usize, edit: Edit) {
        if self.active.get(&number).is_some_and(|activity| activity.calls == 0) {
            self.active.remove(&number);
        }
        self.record_anew(number, edit, false);
    }

    /// Cuts an edit that goes on at the end of an interval. A large file that is open is not copied
    /// for that, and a database's files would not be of one moment, so their edits go on uncut.
    fn carry_over(&mut self, number: usize, found: Option<Found>, is_held: bool) {
        let (saving, next) = (self.saving(number), self.interval + 1);
        let Some(found) = found else { return };
        let Some(edit) = &mut self.followed[number].last else { return };
        if !is_held && edit.before.as_ref().is_some_and(|it| it.is_untouched(&found.version())) {
            edit.interval = next;
            return;
        }
        let is_small = found.metadata.len() <= MAX_SMALL;
        if is_held && !is_small || saving.is_database || self.edits >= super::MAX_EDITS {
            return;
        }
        let Some(edit) = self.take_edit(number) else { return };
        let ended = saving.close(edit, Some(&found), is_small, false);
        let lacks_copy = ended.after.as_ref().is_some_and(|it| it.content.is_none());
        let failure = ended.failure.or(is_small.then_some(Reason::OverLimit));
        let rest = Edit {
            failure: failure.filter(|_| lacks_copy),
            may_rewrite: true,
            is_carried_over: true,
            ..Edit::open(ended.after.clone(), next)
        };
        let has_changed = !ended.is_void();
        if has_changed {
            self.record_anew(number, ended, false);
        }
        self.record_anew(number, rest, has_changed);
    }

    /// If this fails, the edit stays open in the log, and is ended when the receipt is made.
    fn record_anew(&mut self, number: usize, edit: Edit, is_another: bool) {
        self.followed[number].is_logged = false;
        let _ = self.record(number, edit, is_another);
    }
}
