//! Decides which native session a run uses. A request to continue one is always answered with
//! that session, from an earlier run or from the real HOME, or with an error: never with a new one.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use tracing::debug;

use super::record::RunRecord;
use super::recover::{self, Recovery};
use crate::error::{Code, Context, Error, Result};
use crate::files::dir::Dir;
use crate::harness::Harness;
use crate::harness::conformance::{Coverage, covered_versions};
use crate::harness::invocation::{Invocation, Mode, Wanted};
use crate::plan::agent::Native;
use crate::plan::carry;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::random;
use crate::receipt::Receipt;
use crate::session::state::State;
use crate::session::{RunDir, Session, home, stored};
use crate::transcript::scan::{StoreFile, Stores};

const IN_DATABASE: &str =
    "in a database with other sessions and with credentials, which is not copied to another HOME";

pub struct Earlier {
    pub id: String,
    /// The session whose HOME holds it, or `None` for the real HOME.
    pub holder: Option<Session>,
    elsewhere: bool,
    modified: SystemTime,
    pub in_database: bool,
}

struct Search<'a> {
    harness: &'a Harness,
    workspace: &'a Path,
    host: &'a Host,
    state: State,
    recovery: Recovery,
}

/// `resumed` is the session named by `stockade resume`.
pub fn choose(
    call: &Invocation,
    resumed: Option<&Session>,
    options: &Options,
    recovery: Recovery,
    host: &Host,
) -> Result<(Native, Option<Earlier>)> {
    let (harness, workspace) = (call.harness, &options.workspace);
    let coverage =
        Coverage { versions: covered_versions(harness, &host.config_dir), reported: None };
    if let Some(why) = &harness.unavailable {
        let remedy = format!(
            "`stockade run --harness none -- {}` confines it, with a receipt that has no usage.",
            harness.name
        );
        return Err(Code::HarnessSessionContractMissing.error(why, remedy));
    } else if call.mode() == Mode::Utility {
        return Ok((Native { coverage, ..Native::default() }, None));
    }
    let search = Search { harness, workspace, host, state: State::new(&host.state_dir), recovery };
    let wanted = call.wanted()?;
    let picks = wanted == Some(Wanted::Picker) && resumed.is_none();
    let earlier = match (wanted, resumed) {
        (None, None) => None,
        // The client names the session in its own calls.
        (None, Some(_)) if harness.resume.kind != "args" || call.mode() == Mode::Served => None,
        (Some(Wanted::Id(id)), Some(session)) => {
            Some(search.held(session, &id).ok_or_else(|| search.unknown(&id))?)
        }
        (_, Some(session)) => Some(search.last_of(session).ok_or_else(|| {
            let what = format!("{} holds no {} session to resume", session.id, harness.name);
            Code::SessionNotFound.error(
                what,
                "The CLI recorded none, or it was deleted; `stockade show` has what was captured.",
            )
        })?),
        (Some(Wanted::Id(id)), None) => Some(search.by_id(&id).ok_or_else(|| search.unknown(&id))?),
        (Some(Wanted::Latest), None) => Some(search.latest()?),
        (Some(Wanted::Picker), None) if has_picker(harness, call.mode(), options) => {
            search.latest()?;
            None
        }
        (Some(Wanted::Picker), None) => {
            let latest =
                search.latest().map(|latest| format!(" The latest here is {}.", latest.id));
            return Err(Code::InvalidArguments.error(
                "the CLI's session picker would see only a new, empty HOME",
                format!(
                    "Name the session's id; `stockade list` shows them.{}",
                    latest.unwrap_or_default()
                ),
            ));
        }
    };
    if let Some(earlier) = earlier.as_ref().filter(|it| it.in_database && it.holder.is_none()) {
        return Err(Code::SessionExecutionIncompatible.error(
            format!("`{}` is {IN_DATABASE}", earlier.id),
            "Start a new session, or continue that one without stockade.",
        ));
    }
    let identity = &harness.identity;
    let takes_id = call.mode() == Mode::Headless
        || call.mode() == Mode::Interactive && !identity.headless_only;
    // Where one flag both creates and resumes, it cannot name a fork as well.
    let forks = call.forks() && identity.args != harness.resume.args;
    let is_new = earlier.is_none() && resumed.is_none() && !picks;
    let mints = identity.is_pre_minted() && takes_id && (is_new || forks);
    let minted = if mints && let Some(id) = call.chosen_id() {
        search.check_unused(id)?;
        Some(id.to_owned())
    } else if mints {
        let bytes = random::bytes().step("get random bytes")?;
        Some(format!("{}{}", identity.prefix, uuid::Builder::from_random_bytes(bytes).into_uuid()))
    } else {
        None
    };
    let native = Native {
        resumed: earlier.as_ref().map(|earlier| earlier.id.clone()),
        elsewhere: earlier.as_ref().is_some_and(|earlier| earlier.elsewhere),
        minted,
        forked: call.forks(),
        picks,
        coverage,
    };
    debug!(
        resumes = earlier.is_some(),
        from_real_home = earlier.as_ref().is_some_and(|earlier| earlier.holder.is_none()),
        mints,
        forks = native.forked,
        "chose the native session"
    );
    Ok((native, earlier))
}

/// Whether the run is lent other sessions' transcripts, for the CLI's picker.
pub fn has_picker(harness: &Harness, mode: Mode, options: &Options) -> bool {
    harness.remember.picker && mode == Mode::Interactive && options.rules().remembers()
}

/// The native session that a run left off in, or else the one that it was to use.
fn native_id_of(run: &RunDir) -> Option<String> {
    match stored::read::<Receipt>(&run.receipt()).ok()? {
        Some(receipt) => {
            receipt.last_native_session_id.or(receipt.native_session_ids.into_iter().next_back())
        }
        None => stored::read::<RunRecord>(&run.record()).ok()??.native.expected().map(Into::into),
    }
}

/// The native session that was written last in a session's HOME.
fn newest_in(session: &Session, harness: &Harness) -> Option<String> {
    let mut stores = held_stores(harness, session).ok()?;
    let main_files = stores.files().into_iter().filter(|file| file.header.is_main);
    let mut newest = main_files.max_by_key(|file| file.modified)?;
    stores.inspect(&mut newest);
    Some(newest.header.session)
}

/// The latest native session that a session is known to have recorded, its own or its parent's.
pub fn left_off_in(session: &Session, harness: Option<&Harness>) -> Option<String> {
    for run in session.runs().iter().rev() {
        let id = match stored::read::<Receipt>(&run.receipt()) {
            Ok(Some(receipt)) => receipt.last_native_session_id,
            // The run may have moved on from the native session of the run before.
            Ok(None) | Err(_) => harness.and_then(|harness| newest_in(session, harness)),
        };
        if id.is_some() {
            return id;
        }
    }
    session.record().ok()?.forked_from?.native_session_id
}

pub(super) fn real_stores<'a>(harness: &'a Harness, host: &Host) -> Stores<'a> {
    Stores::new(harness, |root| Dir::open(&carry::original(harness, host, root)))
}

pub(super) fn held_stores<'a>(harness: &'a Harness, session: &Session) -> io::Result<Stores<'a>> {
    let home = Dir::open(&session.home())?;
    Ok(Stores::new(harness, |root| home.subdir(root)))
}

impl Search<'_> {
    fn unknown(&self, id: &str) -> Error {
        Code::SessionNotFound.error(
            format!(
                "no {} session has the id `{id}`, in stockade's sessions or in your HOME",
                self.harness.name
            ),
            "Give the full id, not a name; `stockade list` shows them.",
        )
    }

    /// A new HOME is empty, so the CLI cannot notice by itself that an id is taken.
    fn check_unused(&self, id: &str) -> Result<()> {
        let is_live =
            |session: Session| session.latest_run().is_some_and(|run| !session.has_ended(&run));
        if self.by_id(id).is_none() && !self.state.holder_of(id).is_some_and(is_live) {
            return Ok(());
        }
        let what = format!("the {} session id `{id}` is already in use", self.harness.name);
        Err(Code::InvalidArguments.error(what, "Resume that session, or choose another id."))
    }

    fn describe(&self, file: StoreFile, holder: Option<&Session>) -> Option<Earlier> {
        let (in_database, id) = (file.is_in_database(), file.header.session);
        // The id becomes an argument, and the agent chose the file's name and content.
        let plain = id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.:".contains(&b))
            && !id.starts_with('-');
        let elsewhere = file.header.cwd.is_some_and(|cwd| cwd != self.workspace);
        (plain && file.header.is_main).then(|| Earlier {
            id,
            holder: holder.cloned(),
            elsewhere,
            modified: file.modified,
            in_database,
        })
    }

    fn find(&self, mut stores: Stores, id: &str, holder: Option<&Session>) -> Option<Earlier> {
        let named = |file: &StoreFile| match self.harness.store_of(&file.path) {
            Some(store) if store.by_header || store.shared || store.is_database() => {
                file.header.session == id
            }
            store => store.is_some_and(|store| store.holds(&file.path, Some(id))),
        };
        let mut file = stores
            .files()
            .into_iter()
            .filter(|file| file.header.is_main && named(file))
            .max_by_key(|file| file.modified)?;
        stores.inspect(&mut file);
        if id.starts_with('-') {
            return None;
        }
        Some(Earlier { id: id.to_owned(), ..self.describe(file, holder)? })
    }

    fn held(&self, session: &Session, id: &str) -> Option<Earlier> {
        self.find(held_stores(self.harness, session).ok()?, id, Some(session))
    }

    fn last_of(&self, session: &Session) -> Option<Earlier> {
        if self.recovery == Recovery::Recover {
            // A session that is damaged is reported when it is asked for.
            let _ = recover::look(session, &self.state);
        }
        for run in session.runs().iter().rev() {
            // Recovery would have read the HOME to make the receipt.
            let is_unrecovered = self.recovery == Recovery::Skip && !run.receipt().exists();
            let id = if is_unrecovered || run.is_lost() {
                newest_in(session, self.harness)
            } else {
                // A run that is live, or closing, may not have been told its id.
                let unrecorded =
                    || (!session.has_ended(run)).then(|| newest_in(session, self.harness))?;
                native_id_of(run).or_else(unrecorded)
            };
            if let Some(found) = id.and_then(|id| self.held(session, &id)) {
                return Some(found);
            }
        }
        self.held(session, &left_off_in(session, None)?)
    }

    fn by_id(&self, id: &str) -> Option<Earlier> {
        let held = self.state.holder_of(id).and_then(|session| self.held(&session, id));
        if held.as_ref().is_some_and(|held| held.in_database) {
            return held;
        }
        let real = self.find(real_stores(self.harness, self.host), id, None);
        // A run that is live, or whose supervisor was killed, has not reached the index.
        let unindexed =
            || self.state.history(self.workspace).find_map(|session| self.held(&session, id));
        real.into_iter().chain(held).max_by_key(|found| found.modified).or_else(unindexed)
    }

    fn latest(&self) -> Result<Earlier> {
        let held = self.state.history(self.workspace).find_map(|session| self.last_of(&session));
        // A database's time says nothing of one session in it.
        let held = match held {
            Some(held) if held.in_database => return Ok(held),
            held => held,
        };
        let mut stores = real_stores(self.harness, self.host);
        let mut files = stores.files();
        files.reverse();
        files.retain(|file| {
            file.header.is_main && held.as_ref().is_none_or(|held| file.modified > held.modified)
        });
        files.sort_by_key(|file| std::cmp::Reverse(file.modified));
        let real = files.into_iter().find_map(|mut file| {
            stores.inspect(&mut file);
            if file.header.cwd.as_deref() != Some(self.workspace) {
                return None;
            }
            self.describe(file, None)
        });
        real.or(held).ok_or_else(|| {
            let what = format!(
                "there is no earlier {} session in {}",
                self.harness.name,
                self.workspace.display()
            );
            Code::SessionNotFound.error(what, "Start a new one, or name a session by its id.")
        })
    }
}

/// Copies a native session, and those that it builds on, into a new private HOME.
pub fn import(harness: &Harness, earlier: &Earlier, host: &Host, into: &Dir) -> io::Result<()> {
    if earlier.in_database {
        return Err(io::Error::other(format!("it is {IN_DATABASE}")));
    }
    let mut stores = match &earlier.holder {
        Some(session) => held_stores(harness, session)?,
        None => real_stores(harness, host),
    };
    let mut files = stores.files();
    let mut next = Some(earlier.id.clone());
    while let Some(id) = next.take() {
        for mut file in files.extract_if(.., |file| file.header.session == id) {
            stores.inspect(&mut file);
            let flat = harness.store_of(&file.path).filter(|store| store.flat);
            let flat =
                flat.zip(file.path.file_name()).map(|(it, name)| Path::new(&it.root).join(name));
            home::copy_in(into, flat.as_ref().unwrap_or(&file.path), stores.open(&file)?)?;
            next = next.or(file.header.builds_on);
        }
    }
    Ok(())
}
