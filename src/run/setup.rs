//! Makes a run's directories and records before the agent starts, and takes them away again
//! if it does not.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::finish::Recording;
use super::loans::{self, Loan};
use super::picker::{Borrower, Lent};
use super::record::RunRecord;
use super::services::Services;
use super::shared_tmp::Claims;
use super::stop_fifo::StopFifo;
use super::{Job, native, secrets};
use crate::changes::committed;
use crate::contract::Source;
use crate::error::{Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::harness::Harness;
use crate::harness::invocation::Mode;
use crate::plan::host::Host;
use crate::receipt::NetworkUsed;
use crate::redact::Redactor;
use crate::session::continuity::{self, Arrival};
use crate::session::state::State;
use crate::session::{Lock, Record, RunDir, Session, home, stored};
use crate::text;
use crate::transcript::capture::Capture;
use crate::transcript::event::Event;
use crate::transcript::event_log::EventLog;
use crate::transcript::live::Live;

/// What to remove unless the launch succeeds.
#[derive(Default)]
struct CleanUp {
    /// In the order in which they were made.
    trees: Vec<PathBuf>,
    home: PathBuf,
    /// Relative to `home`, which outlives the launch if the session does.
    logins: Vec<PathBuf>,
    given: Option<Given>,
}

/// What a run has of other sessions.
struct Given {
    session: Session,
    run: RunDir,
    state_dir: PathBuf,
    loans: Vec<Loan>,
}

impl CleanUp {
    fn cancel(&mut self) {
        self.trees.clear();
        self.logins.clear();
        self.given = None;
    }
}

impl Drop for CleanUp {
    fn drop(&mut self) {
        if let Some(Given { session, run, state_dir, loans }) = &self.given {
            continuity::collect(session, run, state_dir, &mut Vec::new());
            loans::take_back(loans, &[], session);
        }
        for file in &self.logins {
            let _ = Dir::open(&self.home).and_then(|home| home.remove_path(file));
        }
        for path in self.trees.iter().rev() {
            let _ = remove_tree(path);
        }
    }
}

/// What shows others that the run is live, from before its record until after its receipt.
pub struct Hold {
    /// First, so that whoever waited on the FIFO finds the session free.
    _lock: Lock,
    _stop_fifo: StopFifo,
}

pub struct SetUp {
    pub record: RunRecord,
    recording: Recording,
    pub services: Services,
    /// For what the caller gets of the run.
    pub redactor: Arc<Redactor>,
    listener: UnixListener,
    is_new: bool,
    clean_up: CleanUp,
    /// Last, so that it is still held while `clean_up` works.
    hold: Hold,
}

/// What is left of the set-up once the agent runs.
pub struct Committed {
    pub record: RunRecord,
    pub recording: Recording,
    pub services: Services,
    /// For what the caller gets of the run.
    pub redactor: Arc<Redactor>,
    pub hold: Hold,
}

/// The directories and the socket that the sandbox has rules for.
pub struct Directories {
    home: Dir,
    listener: UnixListener,
    is_new: bool,
    clean_up: CleanUp,
    hold: Hold,
    /// Keeps `gc` from the cache until the run is on record.
    caches: File,
}

impl Directories {
    /// Makes the directories for the spares of the run's names in /tmp.
    pub fn add_pools(&mut self, job: &Job) -> Claims {
        let claims = Claims::prepare(&job.plan, job.session.tmp_names(job.run.number));
        self.clean_up.trees.extend(claims.pools());
        claims
    }

    pub fn make(job: &mut Job, state: &State) -> Result<Self> {
        let mut clean_up = CleanUp::default();
        let is_new = job.lock.is_none();
        let lock = match job.lock.take() {
            Some(lock) => lock,
            None => {
                stored::make_dirs(&job.session.dir)?;
                clean_up.trees.push(job.session.dir.clone());
                job.session.lock()?
            }
        };
        let Job { plan, run, .. } = &*job;
        // A launch that was killed halfway may have left this run's directory. One in which
        // a run began keeps its number, so it is never this one.
        remove_tree(&run.path).store("remove", &run.path)?;
        clean_up.trees.push(run.path.clone());
        stored::make_dirs(&run.evidence())?;
        if let Some(harness) = &job.harness {
            clean_up.home.clone_from(&plan.place.home);
            clean_up.logins.extend(harness.carry.login.iter().map(PathBuf::from));
            clean_up.trees.push(plan.place.shield());
        }
        DirBuilder::new().mode(0o700).create(&plan.place.tmp).store("create", &plan.place.tmp)?;
        clean_up.trees.push(plan.place.tmp.clone());
        let stop_fifo = StopFifo::create(&run.keeper()).store("create", &run.keeper())?;
        let socket = plan.place.socket();
        let listener = UnixListener::bind(&socket).store("listen on", &socket)?;
        clean_up.trees.push(socket);
        job.handover.carry_out(&job.session, job.harness(), plan.launch.user)?;
        let caches = state.hold_caches()?;
        let home = make_own_dirs(job, state)?;
        let hold = Hold { _lock: lock, _stop_fifo: stop_fifo };
        Ok(Self { home, listener, is_new, clean_up, hold, caches })
    }
}

impl SetUp {
    pub fn new(
        directories: Directories,
        job: &mut Job,
        state: &State,
        host: &Host,
        events: Option<File>,
        warn: &dyn Fn(&str),
    ) -> Result<Self> {
        // In this order, so that a failure lets go of the lock last.
        let Directories { hold, mut clean_up, is_new, listener, home, caches } = directories;
        let (session, run) = (job.session.clone(), job.run.clone());
        let state_dir = host.state_dir.clone();
        let given = clean_up.given.insert(Given { session, run, state_dir, loans: Vec::new() });
        let (filled, mut warnings) = fill_home(job, &home, host)?;
        let lent = lend_transcripts(job, &home, host)?;
        given.loans.clone_from(&lent.loans);
        let mut record = record_of(job, filled, &home);
        warnings.extend(lent.warnings);
        for warning in warnings {
            warn(&warning);
            record.warnings.push(warning);
        }
        record.loans = lent.loans;
        let redactor = Arc::new(secrets::note(job, lent.lenders, state, host)?);
        for mark in &job.plan.credentials.marks {
            mark.make(&host.state_dir).store("write in", &host.state_dir)?;
        }
        // Before the record, so that recovery can take a record with no log for a removal.
        let mirror = events.map(|file| (file, Arc::clone(&redactor)));
        let mut log =
            EventLog::open(&job.run.events(), mirror).store("create", &job.run.events())?;
        put_on_record(job, &record, is_new, state)?;
        drop(caches);
        let started = Event::RunStarted { session: job.session.id.clone(), run: job.run.number };
        log.write(started, Some(&record.started_at), None);
        log.flush();
        let services = Services::start(job)?;
        if let Some(meter) = &services.meter {
            log.send_claims_to(meter.clone());
        }
        let recording = start_recording(job, &record, home, log)?;
        Ok(Self { record, recording, services, redactor, listener, is_new, clean_up, hold })
    }

    /// The agent is running, so what was made stays, and whatever fails here is only a warning.
    pub fn commit(mut self, job: &Job, state: &State) -> (Committed, UnixListener) {
        self.clean_up.cancel();
        let Self { mut record, recording, services, redactor, listener, is_new, hold, .. } = self;
        let mut warn_on_failure = |result: Result<()>| {
            if let Err(error) = result {
                record.warnings.push(error.message);
            }
        };
        let (session, run) = (&job.session, &job.run);
        // A fork leaves its parent to go on where it is.
        if let Some(earlier) = &job.import
            && !job.plan.native.forked
        {
            warn_on_failure(state.set_holder(&earlier.id, session));
        }
        if let Some(id) = &job.plan.native.minted {
            warn_on_failure(state.set_holder(id, session));
        }
        warn_on_failure(File::create(run.started()).map(drop).store("create", &run.started()));
        warn_on_failure(session.count_run(run.number));
        if !is_new {
            warn_on_failure(save_options(job));
        }
        (Committed { record, recording, services, redactor, hold }, listener)
    }
}

/// The harness whose store the run is captured from. A utility command records no session.
fn recorded_harness(job: &Job) -> Option<&Harness> {
    if job.mode == Some(Mode::Utility) { None } else { job.harness() }
}

/// Also returns the warnings.
fn fill_home(job: &Job, home: &Dir, host: &Host) -> Result<(home::Filled, Vec<String>)> {
    let Job { plan, session, run, .. } = job;
    let is_interactive = job.mode == Some(Mode::Interactive);
    let mut filled = home::fill(home, plan, job.harness(), &job.logins, is_interactive)?;
    let mut warnings = Vec::new();
    if let Some(harness) = recorded_harness(job) {
        let state_dir = &host.state_dir;
        let arrival = Arrival { plan, harness, session, run, state_dir, is_interactive };
        warnings = continuity::deliver(&arrival, home)?;
    }
    home::freeze(home, plan, &mut filled)?;
    if let Some(harness) = job.harness()
        && let Some(earlier) = &job.import
    {
        native::import(harness, earlier, host, home)
            .store("copy the earlier session into", &job.plan.place.home)?;
    }
    Ok((filled, warnings))
}

fn lend_transcripts(job: &Job, home: &Dir, host: &Host) -> Result<Lent> {
    let Job { options, session, plan, .. } = job;
    match (job.harness(), job.mode) {
        (Some(harness), Some(mode)) if native::has_picker(harness, mode, options) => {
            let borrower = Borrower { harness, options, session, is_asked: plan.native.picks };
            borrower.borrow(host, home).store("copy the earlier sessions into", &plan.place.home)
        }
        _ => Ok(Lent::default()),
    }
}

fn record_of(job: &Job, filled: home::Filled, home: &Dir) -> RunRecord {
    let (plan, harness) = (&job.plan, job.harness());
    let baseline = recorded_harness(job).map(|harness| Capture::baseline(harness, home));
    RunRecord {
        session: job.session.id.clone(),
        session_version: Some(stored::VERSION),
        evidence_version: Some(stored::EVIDENCE_VERSION),
        run: job.run.number,
        started_at: text::now(),
        place: plan.place.clone(),
        workspace: plan.launch.workspace.clone(),
        command: job.options.command.clone(),
        policy: plan.policy.clone(),
        labels: job.options.labels.clone(),
        contract: plan.launch.contract.clone(),
        enforcement: plan.launch.enforcement.clone(),
        harness: harness.cloned(),
        mode: job.mode,
        native: plan.native.clone(),
        baseline: baseline.unwrap_or_default(),
        is_baseline_trimmed: false,
        carried_in: filled.carried,
        not_carried: plan.not_carried.clone(),
        credentials: filled.credentials,
        applies_ignore_rules: !plan.launch.undo_all,
        network: NetworkUsed::of(&plan.launch),
        gateway: plan.model.outline.clone(),
        limits: plan.limits.clone(),
        trace_reads: plan.launch.trace_reads,
        warnings: plan.warnings.clone(),
        git: committed::at_launch(&plan.launch.workspace, &plan.launch.contract),
        loans: Vec::new(),
        allowed: Vec::new(),
        takes_pushes: plan.credentials.takes_pushes(),
    }
}

/// Before the agent starts, so that a run whose supervisor is killed at once can still be found.
fn put_on_record(job: &Job, record: &RunRecord, is_new: bool, state: &State) -> Result<()> {
    stored::write(&job.run.record(), record)?;
    if is_new {
        job.session.save(&Record {
            session: job.session.id.clone(),
            created_at: jiff::Timestamp::now(),
            options: job.options.clone(),
            forked_from: None,
        })?;
    }
    for grant in record.contract.grants.iter().filter(|it| it.permit().is_brokered()) {
        if grant.source != Source::Git && !grant.path.starts_with(&record.workspace) {
            state.note_grant(&grant.path)?;
        }
    }
    if job.mode != Some(Mode::Utility) {
        state.note_run(&record.workspace, &job.session)?;
    }
    Ok(())
}

fn start_recording(job: &Job, record: &RunRecord, home: Dir, log: EventLog) -> Result<Recording> {
    let Some(harness) = recorded_harness(job) else { return Ok(Recording::Plain(log.into())) };
    let mut capture = Capture::new(harness, home, &job.run, log);
    capture.prime(&record.baseline);
    Ok(Recording::Live(Live::start(capture, &record.place.home).step("start the capture")?))
}

fn save_options(job: &Job) -> Result<()> {
    let stored = job.session.record()?;
    let options = job.stored_options.as_ref().unwrap_or(&job.options).clone();
    job.session.save(&Record { options, ..stored })
}

/// Makes the directories that the agent uses, gives them to its user, and returns its HOME.
fn make_own_dirs(job: &Job, state: &State) -> Result<Dir> {
    let (place, user) = (&job.plan.place, job.plan.launch.user);
    let socket = place.socket();
    fs::set_permissions(&socket, PermissionsExt::from_mode(0o600)).store("protect", &socket)?;
    let mut own = vec![&place.home, &place.cache, &place.tmp, &socket];
    stored::make_dirs(&place.home)?;
    stored::make_dirs(&place.cache)?;
    // This time tells `gc` when the cache was last used.
    let _ = File::open(&place.cache).and_then(|dir| dir.set_modified(std::time::SystemTime::now()));
    let (shield_dirs, wrappers) =
        (job.plan.model.shield_dirs(place), job.plan.tools.wrapper_dir(place));
    for dir in shield_dirs.iter().chain(&wrappers) {
        // A launch that was killed may have left it.
        remove_tree(dir).store("remove", dir)?;
        stored::make_dirs(dir)?;
        own.push(dir);
    }
    if let Some(settings) = &job.plan.settings_file {
        let file = Dir::open(&job.run.path).and_then(|dir| {
            dir.create_file(Path::new(place.settings_file.file_name().unwrap_or_default()), 0o600)
        });
        file.and_then(|mut file| std::io::Write::write_all(&mut file, settings.as_bytes()))
            .store("write", &place.settings_file)?;
        own.push(&place.settings_file);
    }
    if let Some(user) = user {
        for path in own {
            std::os::unix::fs::lchown(path, Some(user.uid), Some(user.gid))
                .store("hand over", path)?;
            state.open_way_to(path)?;
        }
    }
    // An earlier run may have changed the mode.
    let private = PermissionsExt::from_mode(0o700);
    fs::set_permissions(&place.home, private).store("protect", &place.home)?;
    Ok(Dir::open(&place.home).store("open", &place.home)?.owned_by(job.plan.launch.owner()))
}
