//! Makes a run's directories and records before the agent starts, and takes them away again
//! if it does not.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use nix::sys::stat::Mode as FileMode;
use nix::unistd::{self, AccessFlags, Gid, Uid};

use super::finish::Recording;
use super::record::RunRecord;
use super::services::Services;
use super::{Job, native};
use crate::contract::path::covers;
use crate::error::{Code, Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::harness::invocation::Mode;
use crate::harness::settings;
use crate::input;
use crate::plan::environment::holds_secret;
use crate::plan::host::Host;
use crate::plan::policy::Network;
use crate::receipt::NetworkUsed;
use crate::redact::known::Known;
use crate::session::login::Held;
use crate::session::state::State;
use crate::session::{Lock, Record, home, stored};
use crate::transcript::capture::Capture;
use crate::transcript::event::Event;
use crate::transcript::event_log::EventLog;
use crate::transcript::live::Live;
use crate::{random, text};

/// Sockets are made under TMPDIR, and a socket's path has room for 107 bytes.
const SHORT: usize = 32;

/// Names a private temporary directory, without making it.
pub fn temp_dir(host: &Host, workspace: &Path) -> Result<PathBuf> {
    let usable = |dir: &PathBuf| unistd::access(dir, AccessFlags::W_OK | AccessFlags::X_OK).is_ok();
    let parents =
        [host.dir("TMPDIR"), Some("/tmp".into()), Some("/var/tmp".into()), Some("/dev/shm".into())];
    let parents = parents.iter().flatten().filter_map(|dir| dir.canonicalize().ok()).filter(usable);
    let faults = |dir: &PathBuf| (covers(workspace, dir), dir.as_os_str().len() > SHORT);
    let faultless = parents.clone().find(|dir| faults(dir) == (false, false));
    let parent = faultless.or_else(|| parents.min_by_key(faults));
    let parent = parent.ok_or_else(|| {
        Code::StoreFailure.error("there is no writable temporary directory", "Set TMPDIR to one.")
    })?;
    Ok(parent.join(format!("stk-{}", text::hex(&random::bytes::<6>().step("get random bytes")?))))
}

/// What to remove unless the launch succeeds: directories, and files within a HOME.
#[derive(Default)]
struct CleanUp(Vec<PathBuf>, Vec<(PathBuf, PathBuf)>);

impl Drop for CleanUp {
    fn drop(&mut self) {
        self.1
            .iter()
            .for_each(|(home, file)| drop(Dir::open(home).and_then(|it| it.remove_path(file))));
        self.0.iter().rev().for_each(|path| drop(remove_tree(path)));
    }
}

pub struct SetUp {
    pub record: RunRecord,
    recording: Recording,
    services: Services,
    listener: UnixListener,
    is_new: bool,
    clean_up: CleanUp,
    /// Last, so that it is still held while `clean_up` works.
    lock: Lock,
}

/// The directories and the socket that the sandbox has rules for.
pub struct Places {
    home: Dir,
    listener: UnixListener,
    is_new: bool,
    clean_up: CleanUp,
    lock: Lock,
}

impl Places {
    pub fn make(job: &mut Job, state: &State) -> Result<Self> {
        let mut clean_up = CleanUp::default();
        let is_new = job.lock.is_none();
        let lock = match job.lock.take() {
            Some(lock) => lock,
            None => {
                stored::make_dirs(&job.session.dir)?;
                clean_up.0.push(job.session.dir.clone());
                job.session.lock()?
            }
        };
        let Job { plan, run, .. } = &*job;
        // A launch that was killed halfway may have left this run's directory.
        remove_tree(&run.path).store("remove", &run.path)?;
        clean_up.0.push(run.path.clone());
        stored::make_dirs(&run.evidence())?;
        let logins = job.harness.iter().flat_map(|harness| &harness.carry.login);
        clean_up.1.extend(logins.map(|file| (plan.place.home.clone(), file.into())));
        DirBuilder::new().mode(0o700).create(&plan.place.tmp).store("create", &plan.place.tmp)?;
        clean_up.0.push(plan.place.tmp.clone());
        unistd::mkfifo(&run.keeper(), FileMode::S_IRUSR | FileMode::S_IWUSR)
            .store("create", &run.keeper())?;
        let socket = plan.place.socket();
        let listener = UnixListener::bind(&socket).store("listen on", &socket)?;
        clean_up.0.push(socket);
        let home = make_own_dirs(job, state)?;
        Ok(Self { home, listener, is_new, clean_up, lock })
    }
}

impl SetUp {
    pub fn new(
        places: Places,
        job: &mut Job,
        state: &State,
        host: &Host,
        events: Option<File>,
    ) -> Result<Self> {
        // In this order, so that a failure lets go of the lock last.
        let Places { lock, clean_up, is_new, listener, home } = places;
        let Job { plan, session, run, .. } = &*job;
        let harness = job.harness();
        let filled = home::fill(&home, plan, harness, job.mode == Some(Mode::Interactive), host)?;
        if let Some((harness, earlier)) = harness.zip(job.import.as_ref()) {
            native::import(harness, earlier, host, &home)
                .store("copy the earlier session into", &plan.place.home)?;
        }
        let recorded = harness.filter(|_| job.mode != Some(Mode::Utility));
        let record = RunRecord {
            session: session.id.clone(),
            session_version: Some(stored::VERSION),
            run: run.number,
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
            baseline: recorded.map(|harness| Capture::baseline(harness, &home)).unwrap_or_default(),
            carried_in: filled.carried,
            credentials: filled.credentials,
            logins: harness
                .map(|harness| Held::all(plan, harness, host, &home))
                .unwrap_or_default(),
            network: NetworkUsed {
                mode: plan.launch.network,
                allowed_hosts: plan
                    .launch
                    .allow_hosts
                    .iter()
                    .filter(|_| plan.launch.network != Network::Open)
                    .map(ToString::to_string)
                    .collect(),
            },
            gateway: plan.model.outline.clone(),
            limits: plan.limits.clone(),
            warnings: plan.warnings.clone(),
        };
        note_secrets(job, state, host, &home)?;
        let mut log = EventLog::open(&run.events(), events).store("create", &run.events())?;
        stored::write(&run.record(), &record)?;
        if is_new {
            let (created_at, options) = (jiff::Timestamp::now(), job.options.clone());
            session.save(&Record {
                session: session.id.clone(),
                created_at,
                options,
                forked_from: None,
            })?;
        }
        // Before the launch, so that a run whose supervisor is killed at once can still be found.
        if job.mode != Some(Mode::Utility) {
            state.note_run(&record.workspace, session)?;
        }
        log.write(
            Event::RunStarted { session: session.id.clone(), run: run.number },
            Some(&record.started_at),
            None,
        );
        log.flush();
        let (is_recorded, evidence) = (recorded.is_some(), run.evidence());
        let services = Services::start(job, &record, &home, state)?;
        if let Some(meter) = &services.meter {
            log.send_claims_to(meter.clone());
        }
        let recording = match job.harness().filter(|_| is_recorded) {
            None => Recording::Plain(log),
            Some(harness) => {
                let mut capture = Capture::new(harness, home, &evidence, log);
                capture.prime(&record.baseline);
                Recording::Live(Live::start(capture, &record.place.home).step("start the capture")?)
            }
        };
        Ok(Self { record, recording, services, listener, is_new, clean_up, lock })
    }

    /// The agent is running, so what was made stays. Nothing here may stop the run any more.
    pub fn commit(
        mut self,
        job: &Job,
        state: &State,
    ) -> (RunRecord, Recording, Services, UnixListener, Lock) {
        self.clean_up.0.clear();
        self.clean_up.1.clear();
        let session = &job.session;
        let known = job.import.iter().map(|earlier| &earlier.id).chain(&job.plan.native.minted);
        let mut results: Vec<_> = known.map(|id| state.set_holder(id, session)).collect();
        results.push(File::create(job.run.started()).map(drop).store("create", &job.run.started()));
        if !self.is_new && job.saves_options {
            results.push(
                session
                    .record()
                    .and_then(|old| session.save(&Record { options: job.options.clone(), ..old })),
            );
        }
        self.record
            .warnings
            .extend(results.into_iter().filter_map(|result| Some(result.err()?.message)));
        (self.record, self.recording, self.services, self.listener, self.lock)
    }
}

/// Stores the fingerprints of the run's secrets, with those of the runs whose transcript it
/// continues. A variable that the agent does not get counts too: its value may be in a file.
fn note_secrets(job: &Job, state: &State, host: &Host, home: &Dir) -> Result<()> {
    let Job { plan, session, run, .. } = job;
    let mut known = Known::default();
    let is_fork = run.number == 1 && session.exists();
    let parent = is_fork.then(|| session.record()).transpose()?.and_then(|it| it.forked_from);
    let holder = job.import.as_ref().and_then(|earlier| earlier.holder.clone());
    let sources = parent.map(|it| state.session(it.session)).into_iter().chain(holder);
    for source in sources.chain([session.clone()]) {
        source.runs().last().map(|latest| known.load(latest)).transpose()?;
    }
    for key in plan.model.keys.keys.iter().chain(&plan.model.found_keys().keys) {
        known.add(key.value.0.as_bytes())?;
    }
    // The run's own token dies with it, and would cost every run this file.
    let passed = plan.launch.env.iter().filter(|(name, _)| *name != "STOCKADE_TOKEN");
    for (_, value) in host.env.iter().chain(passed).filter(|it| holds_secret(it.0, it.1)) {
        known.add(value.as_encoded_bytes())?;
    }
    for login in &plan.model.logins {
        let file = home.open_file(login.file.as_ref()).ok();
        let text = file.and_then(|it| input::read_input(it, &login.file, Code::StoreFailure).ok());
        let file = text.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
        let mut tokens = login.tokens.iter().filter_map(|it| settings::get(&file, it)?.as_str());
        tokens.try_for_each(|token| known.add(token.as_bytes()))?;
    }
    known.save(run)?;
    crate::diagnostics::hide(known);
    Ok(())
}

/// Makes the places that the agent uses, gives them to its user, and returns its HOME.
fn make_own_dirs(job: &Job, state: &State) -> Result<Dir> {
    let (place, user) = (&job.plan.place, job.plan.launch.user);
    let socket = place.socket();
    fs::set_permissions(&socket, PermissionsExt::from_mode(0o600)).store("protect", &socket)?;
    let mut own = vec![&place.home, &place.cache, &place.tmp, &socket];
    stored::make_dirs(&place.home)?;
    stored::make_dirs(&place.cache)?;
    if let Some(settings) = &job.plan.settings_file {
        let file = Dir::open(&job.run.path).and_then(|dir| {
            dir.create_file(Path::new(place.settings_file.file_name().unwrap_or_default()), 0o600)
        });
        file.and_then(|mut file| std::io::Write::write_all(&mut file, settings.as_bytes()))
            .store("write", &place.settings_file)?;
        own.push(&place.settings_file);
    }
    let owner = user.map(|user| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)));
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
    Ok(Dir::open(&place.home).store("open", &place.home)?.owned_by(owner))
}
