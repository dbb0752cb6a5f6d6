//! Follows each path from the moment that a call is about to change it until its edit has ended.

mod activity;

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use stockade_keeper::protocol::{self, Intent, Standing};
use stockade_keeper::sys::{errno_of, lock};

use super::Settings;
use super::closes::Closes;
use super::saving::{Opened, Saving, Store};
use crate::changes::edit::Edit;
use crate::changes::ignored::Coverage;
use crate::changes::log::{Line, Logged, Traits, Writer};
use crate::changes::pack::{Need, Pack};
use crate::changes::version::{Found, MAX_SMALL};
use crate::changes::{MAX_CHANGES, database, git, is_sessions_own};
use crate::files::id_set::IdSet;
use crate::plan::git::repository_of;
use activity::{Activity, Identity, Moment};

/// Past this many in all, a path's further edits extend its last one.
const MAX_EDITS: usize = 2 * MAX_CHANGES;

/// A call's wish to change a path.
pub struct Change {
    pub call: u64,
    pub intent: Intent,
    pub standing: Standing,
    /// Where the call waits for its answer.
    pub pipe: Option<File>,
}

impl Change {
    fn answer(self, result: io::Result<()>) {
        if let Some(pipe) = self.pipe {
            // This fails only if the call has been given up.
            let _ = protocol::send(pipe, &result.map_err(|error| errno_of(error) as i32));
        }
    }
}

struct Followed {
    path: PathBuf,
    traits: Traits,
    edits: usize,
    /// `None` until the first is known, and while a job has it.
    last: Option<Edit>,
    is_logged: bool,
    /// An interval, and how often the file was read in it.
    reads: (u32, u64),
}

impl Followed {
    /// Whether it is a new file among git's objects. Those come by the thousand, often only in passing,
    /// and nobody else edits one. So it is first read and logged when its interval ends.
    fn is_new_object(&self) -> bool {
        // After a crash the journal stands in for the log, and it knows a git directory by its name.
        let git_dir = self.traits.git_dir.as_ref().filter(|dir| dir.ends_with(".git"));
        self.edits == 1
            && self.last.as_ref().is_some_and(|edit| edit.before.is_none() && edit.is_open)
            && git_dir.is_some_and(|dir| self.path.starts_with(dir.join("objects")))
    }
}

enum Finished {
    Opening(Opened, Change),
    Closing(Edit),
}

pub struct Paths {
    settings: Settings,
    store: OnceCell<Arc<Store>>,
    repository: OnceCell<Option<PathBuf>>,
    log: Writer,
    requests: Writer,
    interval: u32,
    edits: usize,
    numbers: HashMap<OsString, usize>,
    followed: Vec<Followed>,
    /// The new files that git ignores.
    skipped: IdSet,
    active: HashMap<usize, Activity>,
    calls: HashMap<u64, Vec<usize>>,
    /// The files that the run gave another name, through which it can write them unseen.
    /// It still can once that name is gone, through a descriptor.
    linked: HashSet<Identity>,
    due: BTreeSet<(Instant, usize)>,
    closes: Closes,
    threads: Vec<JoinHandle<()>>,
    results: Sender<(usize, Finished)>,
    finished: Receiver<(usize, Finished)>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Paths {
    pub fn new(settings: Settings, wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        let (results, finished) = channel();
        Self {
            log: Writer::of_edits(&settings.run),
            requests: Writer::of_requests(&settings.run),
            settings,
            store: OnceCell::new(),
            repository: OnceCell::new(),
            interval: 0,
            edits: 0,
            numbers: HashMap::new(),
            followed: Vec::new(),
            skipped: IdSet::default(),
            active: HashMap::new(),
            calls: HashMap::new(),
            linked: HashSet::new(),
            due: BTreeSet::new(),
            closes: Closes::default(),
            threads: Vec::new(),
            results,
            finished,
            wake,
        }
    }

    pub fn closes(&self) -> Option<BorrowedFd<'_>> {
        self.closes.descriptor()
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.first().map(|(at, _)| *at)
    }

    pub fn before(&mut self, path: PathBuf, is_dir: bool, change: Change) {
        match self.number_of(path, is_dir, &change) {
            Ok(Some(number)) => {
                self.calls.entry(change.call).or_default().push(number);
                self.active.entry(number).or_insert_with(Activity::counting).calls += 1;
                self.open(number, change);
            }
            left_out => change.answer(left_out.map(drop)),
        }
    }

    /// `None` for a path that undo leaves out.
    fn number_of(
        &mut self,
        path: PathBuf,
        is_dir: bool,
        change: &Change,
    ) -> io::Result<Option<usize>> {
        if let Some(&number) = self.numbers.get(path.as_os_str()) {
            return Ok(Some(number));
        }
        let Settings { run, workspace, ignored, .. } = &self.settings;
        let coverage = match ignored {
            Some(ignored) => lock(ignored).coverage(&path, is_dir)?,
            None => Coverage::Covered,
        };
        let is_skipped = |path: &Path| self.skipped.contains(self.skipped.key(path));
        let is_covered_side =
            |main| database::is_on_disk(main) && !is_skipped(main).unwrap_or(true);
        match coverage {
            _ if self.followed.len() >= MAX_CHANGES || is_sessions_own(&path, run) => {
                return Ok(None);
            }
            Coverage::Skipped { .. } => return Ok(None),
            Coverage::IgnoredFile if is_skipped(&path)? => return Ok(None),
            Coverage::IgnoredFile
                if change.standing == Standing::New
                    && !database::main_file_of(&path).is_some_and(is_covered_side) =>
            {
                return self.skipped.insert(self.skipped.key(path.as_path())).map(|_| None);
            }
            _ => {}
        }
        let repository =
            self.repository.get_or_init(|| workspace.ancestors().find_map(repository_of));
        let traits = Traits {
            ignored: matches!(coverage, Coverage::IgnoredFile),
            git_dir: git::dir_around(&path, is_dir, workspace, repository.as_deref()),
        };
        self.numbers.insert(path.clone().into(), self.followed.len());
        self.followed.push(Followed {
            path,
            traits,
            edits: 0,
            last: None,
            is_logged: false,
            reads: (0, 0),
        });
        Ok(Some(self.followed.len() - 1))
    }

    fn saving(&mut self, number: usize) -> Saving {
        let Settings { run, limit, .. } = &self.settings;
        let store = self.store.get_or_init(|| {
            // Copies must not take the room that the journal and the receipt need.
            let disk = nix::sys::statvfs::statvfs(run).ok().filter(|disk| disk.blocks() > 0);
            let free =
                disk.map(|disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
            let pack = Pack::open(run, free.map_or(*limit, |free| (free / 2).min(*limit)));
            // If this fails, so will the first line that matters.
            let _ = self.log.write(&Line::Limit(pack.limit));
            Arc::new(Store { run: run.clone(), pack, attribute_bytes: 0.into() })
        });
        let Followed { path, traits, .. } = &self.followed[number];
        let is_main = |file: &Path| database::main_file_of(path) == Some(file);
        let is_known = |file: &Path| {
            self.numbers.contains_key(file.as_os_str())
                || is_main(file) && database::is_on_disk(file)
        };
        Saving {
            store: Arc::clone(store),
            path: path.clone(),
            traits: traits.clone(),
            interval: self.interval,
            is_database: database::around(path, is_known).is_some(),
        }
    }

    fn open(&mut self, number: usize, change: Change) {
        if let Some(waiting) = self.active.get_mut(&number).and_then(|it| it.waiting.as_mut()) {
            return waiting.push(change);
        }
        let (saving, intent, standing) = (self.saving(number), change.intent, change.standing);
        let found = if standing == Standing::New { Ok(None) } else { Found::at(&saving.path) };
        self.count_open(number, found.as_ref().ok().map(Option::as_ref), intent);
        let last = self.followed[number].last.take();
        if let Some(edit) = last.as_ref().filter(|edit| saving.is_ready(edit, intent)) {
            return self.opened(
                number,
                Opened { edit: edit.clone(), is_another: false },
                change,
                false,
            );
        }
        let is_slow = matches!(&found, Ok(Some(found)) if found.metadata.len() > MAX_SMALL);
        let may_add = self.edits < MAX_EDITS;
        self.perform(number, is_slow, move || {
            Finished::Opening(saving.open(&found, last, intent, standing, may_add), change)
        });
    }

    fn opened(&mut self, number: usize, opened: Opened, change: Change, is_news: bool) {
        let Opened { mut edit, is_another } = opened;
        edit.may_rewrite |= !matches!(change.intent, Intent::Attributes | Intent::Move);
        let copy = edit.before.as_ref().and_then(|before| before.content.as_ref());
        if let (Intent::Replace, Some(copy), Some(store)) = (change.intent, copy, self.store.get())
        {
            store.pack.set_need(copy, Need::Irreplaceable);
        }
        self.followed[number].is_logged &= !is_news;
        change.answer(self.record(number, edit, is_another));
    }

    fn record(&mut self, number: usize, edit: Edit, is_another: bool) -> io::Result<()> {
        let followed = &mut self.followed[number];
        followed.edits += usize::from(is_another);
        self.edits += usize::from(is_another);
        followed.last = Some(edit);
        if !followed.is_logged
            && !followed.is_new_object()
            && let Some(edit) = followed.last.clone()
        {
            let (path, traits) = (followed.path.clone(), followed.traits.clone());
            self.log.write(&Line::Edit(Box::new(Logged {
                path,
                traits,
                at: followed.edits - 1,
                edit,
            })))?;
            followed.is_logged = true;
        }
        Ok(())
    }

    /// A slow job gets a thread, and only changes to its own path wait for it.
    fn perform(
        &mut self,
        number: usize,
        is_slow: bool,
        job: impl FnOnce() -> Finished + Send + 'static,
    ) {
        if !is_slow {
            return self.conclude(number, job());
        }
        if let Some(activity) = self.active.get_mut(&number) {
            activity.waiting = Some(Vec::new());
        }
        let (results, wake) = (self.results.clone(), Arc::clone(&self.wake));
        let job = Arc::new(Mutex::new(Some(job)));
        let run = move || {
            if let Some(job) = lock(&job).take() {
                let _ = results.send((number, job()));
            }
        };
        let on_thread = run.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            on_thread();
            wake();
        });
        match thread {
            Ok(thread) => self.threads.push(thread),
            Err(_) => {
                run();
                self.collect_jobs();
            }
        }
    }

    pub fn collect_jobs(&mut self) {
        self.threads.retain(|thread| !thread.is_finished());
        while let Ok((number, finished)) = self.finished.try_recv() {
            self.conclude(number, finished);
        }
    }

    fn conclude(&mut self, number: usize, finished: Finished) {
        let waiting = self.active.get_mut(&number).and_then(|activity| activity.waiting.take());
        match finished {
            Finished::Opening(opened, change) => self.opened(number, opened, change, true),
            Finished::Closing(edit) => self.closed(number, edit),
        }
        for change in waiting.into_iter().flatten() {
            self.open(number, change);
        }
    }

    pub fn done(&mut self, call: u64) {
        for number in self.calls.remove(&call).into_iter().flatten() {
            self.call_ended(number);
        }
    }

    pub fn end_interval(&mut self, at: String) {
        // Without its time, the boundary would put later edits in the wrong step.
        if self.requests.write_request(at).is_ok() {
            self.look_at_all(Moment::EndOfInterval);
            self.interval += 1;
        }
    }

    pub fn finish(mut self) {
        while let Some(thread) = self.threads.pop() {
            let _ = thread.join();
            self.collect_jobs();
        }
        for call in self.calls.keys().copied().collect::<Vec<_>>() {
            self.done(call);
        }
        self.look_at_all(Moment::EndOfRun);
    }
}
