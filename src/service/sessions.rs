//! The life of sessions: creating, forking and removing them.

use jiff::Timestamp;
use nix::unistd::{Gid, Uid};

use super::Service;
use crate::error::{Code, Context, Result};
use crate::plan::options::Options;
use crate::receipt::Receipt;
use crate::run::{native, recover};
use crate::session::copy::copy_home;
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{Parent, Record, Session, stored};

/// `fill` runs before the session exists, and nothing is left if it fails.
fn make(
    state: &State,
    options: Options,
    forked_from: Option<Parent>,
    fill: impl FnOnce(&Session) -> Result<()>,
) -> Result<Session> {
    let session = state.session(SessionId::mint()?);
    stored::make_dirs(&session.home())?;
    let lock = session.lock()?;
    let record =
        Record { session: session.id.clone(), created_at: Timestamp::now(), options, forked_from };
    fill(&session)
        .and_then(|()| session.establish(&record))
        .inspect_err(|_| drop(session.remove(&lock)))?;
    Ok(session)
}

pub fn create(state: &State) -> Result<Session> {
    make(state, Options::default(), None, |_| Ok(()))
}

impl Service {
    /// A new session with a copy of this one's HOME, native session, options, context and binding.
    pub fn fork(&self, parent: &Session) -> Result<Session> {
        let _lock = recover::lock(parent, &self.state)?;
        let options = parent.record()?.options;
        let harness = options.load_harness(&self.host)?;
        let native_session_id = native::left_off_in(parent, harness.as_ref());
        let left_out = harness.map(|it| it.resume.not_forked).unwrap_or_default();
        let owner = options.user.map(|user| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)));
        let origin = Parent { session: parent.id.clone(), native_session_id };
        make(&self.state, options, Some(origin), |child| {
            copy_home(&parent.home(), &child.home(), owner, &left_out)
                .store("copy", &parent.home())?;
            parent.copy_authority_to(child)?;
            if let Ok(it) = parent.binding(Timestamp::now()) {
                let ttl = it.expires_at.duration_since(it.bound_at);
                child.bind(it.contract, it.warnings, ttl, it.bound_at)?;
            }
            self.contexts.fork(parent, child)
        })
    }
}

pub fn remove(session: &Session, state: &State) -> Result<()> {
    // Recovery clears up after a killed run. A session too damaged for it can still go.
    let lock = match recover::lock(session, state) {
        Err(error) if error.code != Code::SessionBusy => session.lock()?,
        other => other?,
    };
    let receipts = session
        .runs()
        .into_iter()
        .filter_map(|run| stored::read::<Receipt>(&run.receipt()).ok()?);
    receipts
        .flat_map(|receipt| receipt.native_session_ids)
        .for_each(|id| state.forget_holder(&id, session));
    session.remove(&lock)
}
