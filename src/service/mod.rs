//! The service: methods on sessions, behind tokens. The JSON-RPC socket, each run's own socket,
//! the MCP servers and the command line all come through [`Service::call`].

pub mod batch;
mod ceiling;
pub mod client;
pub mod gc;
pub mod history;
pub mod job;
pub mod mcp;
mod methods;
pub mod order;
pub mod output_file;
pub mod preview;
pub mod receipt_dir;
pub mod rpc;
pub mod runner;
pub mod sessions;
pub mod spec;
pub mod tail;
pub mod undo;
pub mod worktree;

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::error::{Code, Context, Error, Result};
use crate::plan::host::Host;
use crate::run::notes::Notes;
use crate::session::Session;
use crate::session::context::Contexts;
use crate::session::id::SessionId;
use crate::session::state::{State, not_found};
use crate::session::token::Token;
use methods::Who;
use stockade_keeper::sys::lock;

/// JSON as text, so that a stored value passes without being parsed and printed again.
pub type Json = Box<RawValue>;

pub struct Service {
    pub host: Host,
    pub state: State,
    contexts: Contexts,
    pub runs: runner::Runs,
    /// On a run's own socket, the only session and the hash of the only token.
    own: Option<(SessionId, String)>,
    /// On a run's own socket, unless its model is to be told nothing.
    notes: Option<Notes>,
}

#[derive(Clone)]
pub enum Caller {
    /// With the contract that none of its runs may exceed, if there is one.
    Operator(Option<String>),
    Session(SessionId),
}

#[derive(Clone, Default, Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Params(pub BTreeMap<String, Json>);

pub fn json(value: &impl Serialize) -> Result<Json> {
    serde_json::value::to_raw_value(value).step("write JSON")
}

fn invalid(what: impl std::fmt::Display) -> Error {
    Code::InvalidArguments.error(what, "docs/service.md lists each method's parameters.")
}

fn unauthorized() -> Error {
    Code::Unauthorized.error(
        "the token does not allow that",
        "Use the session's current token, or the operator's.",
    )
}

impl Params {
    pub fn with(mut self, name: &str, value: &impl Serialize) -> Result<Self> {
        self.0.insert(name.into(), json(value)?);
        Ok(self)
    }

    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |json: &Json| {
            serde_json::from_str(json.get()).map_err(|error| invalid(format!("`{name}`: {error}")))
        };
        Ok(self.0.get(name).map(parse).transpose()?.flatten())
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| invalid(format!("`{name}` is missing")))
    }
}

impl Service {
    pub fn new(host: &Host) -> Result<Self> {
        let (state, contexts) = (State::new(&host.state_dir), Contexts::new(host)?);
        Ok(Self {
            host: host.clone(),
            state,
            contexts,
            runs: Default::default(),
            own: None,
            notes: None,
        })
    }

    pub fn is_operator(&self, token: &Token) -> bool {
        token.matches(Token::of_operator(&self.host.state_dir).map(|own| own.hash()).as_deref())
    }

    /// Nothing is cached, so a token that is rotated stops working at once. An unknown session
    /// looks the same as a wrong token.
    pub fn authenticate(&self, params: &Params) -> Result<Caller> {
        let token = params.optional("token").ok().flatten().unwrap_or(Token(String::new()));
        let (session, hash) = match &self.own {
            Some((session, hash)) => (Some(session.clone()), Some(hash.clone())),
            None if self.is_operator(&token) => return Ok(Caller::Operator(None)),
            None => {
                let session: Option<SessionId> = params.optional("session").ok().flatten();
                let hash = session.clone().and_then(|id| self.state.session(id).token_hash());
                (session, hash)
            }
        };
        let matches = token.matches(hash.as_deref());
        match session {
            Some(session) if matches => Ok(Caller::Session(session)),
            _ => Err(unauthorized()),
        }
    }

    /// The session that a call means. A session's token reaches no other.
    fn session(&self, caller: &Caller, params: &Params) -> Result<Session> {
        let session = match caller {
            Caller::Operator(_) => self.state.find(&params.required::<String>("session")?)?,
            Caller::Session(own) => match params.optional::<String>("session") {
                Ok(named) if named.as_ref().is_none_or(|named| named == own.as_str()) => {
                    self.state.session(own.clone())
                }
                _ => return Err(unauthorized()),
            },
        };
        if session.is_stored() { Ok(session) } else { Err(not_found(session.id.as_str())) }
    }

    pub fn call(
        &self,
        caller: &Caller,
        method: &str,
        params: &Params,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Json> {
        match (methods::find(method), caller) {
            (None, _) => Err(invalid(format!("there is no method `{method}`"))),
            (Some((Who::Operator, _)), Caller::Session(_)) => Err(unauthorized()),
            (Some((_, handle)), _) => {
                handle(&methods::Call { service: self, caller, params, is_wanted })
            }
        }
    }
}
