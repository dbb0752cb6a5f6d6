//! Every method, and who may call it. `docs/service.md` describes them.

mod changes;
mod refusals;
mod worktrees;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value, json};

use super::history;
use super::order::Order;
use super::preview::plan_of_contract;
use super::tail::Tail;
use super::{Caller, Json, Params, Service, invalid, json as raw, sessions};
use crate::error::{Code, Result};
use crate::plan::explain::{Answer, explain};
use crate::plan::options::parse_contract;
use crate::run::record::RunRecord;
use crate::run::recover;
use crate::session::binding::{Binding, DEFAULT_TTL};
use crate::session::context::{self, ContextEntry, Entries};
use crate::session::{RunDir, Session};

const PAGE: usize = 200;
/// How often a call that waits looks whether its client has left.
const CLIENT_CHECK: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub enum Who {
    Operator,
    /// The session's own token too.
    Session,
}

pub struct Call<'a> {
    pub service: &'a Service,
    pub caller: &'a Caller,
    pub params: &'a Params,
    /// Whether anyone still waits for the answer.
    pub is_wanted: &'a dyn Fn() -> bool,
}

type Handler = fn(&Call) -> Result<Json>;

pub fn find(name: &str) -> Option<(Who, Handler)> {
    let operator = |handler: Handler| Some((Who::Operator, handler));
    let own = |handler: Handler| Some((Who::Session, handler));
    match name {
        "session.create" => operator(|call| with_token(&sessions::create(&call.service.state)?)),
        "session.get" => own(describe),
        "session.list" => operator(|call| raw(&history::list(&call.service.state)?)),
        "session.fork" => operator(|call| with_token(&call.service.fork(&call.session()?)?)),
        "session.remove" => operator(|call| {
            let session = call.service.state.find(&call.params.required::<String>("session")?)?;
            sessions::remove(&session, &call.service.state)
                .and_then(|()| raw(&json!({"removed": true})))
        }),
        "session.rotate_token" => operator(|call| with_token(&call.session()?)),
        "contract.bind" => operator(bind),
        "contract.resolve" => own(|call| bound(call.session()?.binding(Timestamp::now())?)),
        "contract.release" => {
            operator(|call| raw(&json!({"released": call.session()?.release()?})))
        }
        "contract.purge" => operator(purge),
        "contract.check" => own(check),
        "run.start" => operator(start),
        "run.launch" => operator(launch),
        "run.wait" => own(|call| wait(call, call.run()?)),
        "run.cancel" => operator(cancel),
        "run.get" => own(|call| raw(&history::progress(&call.run()?.1)?)),
        "run.steps" => operator(changes::steps),
        "run.diff" => operator(changes::diff),
        "run.undo" => operator(changes::undo),
        "run.redo" => operator(changes::redo),
        "run.allow" => operator(refusals::allow),
        "run.notes" => own(refusals::notes),
        "worktree.open" => operator(worktrees::open),
        "worktree.close" => operator(worktrees::close),
        "events.list" => own(events),
        // The connection does the rest.
        "events.subscribe" => own(|call| {
            call.session()?;
            if call.params.optional::<u32>("run")? == Some(0) {
                return Err(invalid("runs are numbered from 1"));
            }
            raw(&json!({"position": call.position()?}))
        }),
        "context.set" => own(|call| {
            let value = call.params.0.get("value").ok_or_else(|| invalid("`value` is missing"))?;
            raw(&call.service.contexts.set(&call.session()?, call.name()?, value)?)
        }),
        "context.get" => {
            own(|call| raw(&call.service.contexts.load(&call.session()?)?.get(&call.name()?)))
        }
        "context.delete" => own(|call| {
            raw(&json!({"existed": call.service.contexts.delete(&call.session()?, &call.name()?)?}))
        }),
        "context.list" => own(list_context),
        "context.snapshot" => own(|call| {
            let entries = call.service.contexts.load(&call.session()?)?;
            let snapshot =
                Params::default().with("entries", &entries.values().collect::<Vec<_>>())?;
            raw(&snapshot.with("bytes", &context::total_bytes(&entries))?)
        }),
        "context.clear" => own(|call| {
            call.service
                .contexts
                .replace(&call.session()?, &Entries::new())
                .and(raw(&json!({"cleared": true})))
        }),
        "context.fork" => operator(|call| {
            let onto = call.service.state.find(&call.params.required::<String>("target")?)?;
            call.service
                .contexts
                .fork(&call.session()?, &onto)
                .and(raw(&json!({"session": onto.id})))
        }),
        _ => None,
    }
}

impl Call<'_> {
    fn session(&self) -> Result<Session> {
        self.service.session(self.caller, self.params)
    }

    fn named_session(&self) -> Result<Option<Session>> {
        match self.params.optional::<String>("session")? {
            Some(_) => self.session().map(Some),
            None => Ok(None),
        }
    }

    /// A name that is not known is refused. A mistyped `from_step` would take back the whole run,
    /// and `protected_paths` beside a contract would protect nothing.
    fn check_names(&self, known: &[&str]) -> Result<()> {
        let is_known = |name: &str| known.contains(&name) || ["token", "session"].contains(&name);
        match self.params.0.keys().find(|name| !is_known(name)) {
            Some(name) => Err(invalid(format!("`{name}` is not a parameter of this method"))),
            None => Ok(()),
        }
    }

    fn position(&self) -> Result<u64> {
        Ok(self.params.optional("position")?.unwrap_or(0))
    }

    fn run(&self) -> Result<(Session, RunDir)> {
        let session = self.session()?;
        let run = history::choose_run(&session, &self.service.state, self.params.optional("run")?)?;
        Ok((session, run))
    }

    fn name(&self) -> Result<(String, String)> {
        let (namespace, key): (String, String) =
            (self.params.required("namespace")?, self.params.required("key")?);
        context::check_name(&namespace).and(context::check_name(&key)).map(|()| (namespace, key))
    }

    fn seconds(&self, name: &str) -> Result<Option<SignedDuration>> {
        let parse = |seconds| {
            let duration =
                SignedDuration::try_from_secs_f64(seconds).ok().filter(|it| !it.is_negative());
            duration.ok_or_else(|| invalid(format!("`{name}` is not a number of seconds")))
        };
        self.params.optional(name)?.map(parse).transpose()
    }
}

fn describe(call: &Call) -> Result<Json> {
    let row = history::describe(call.session()?, &call.service.state);
    match (call.caller, &row.latest.error) {
        (Caller::Session(_), Some(error)) => Err(error.clone()),
        _ => raw(&row),
    }
}

fn with_token(session: &Session) -> Result<Json> {
    raw(&json!({"session": session.id, "token": session.rotate_token()?}))
}

fn bound(Binding { mut contract, bound_at, expires_at, warnings }: Binding) -> Result<Json> {
    if let Some(fields) = contract.as_object_mut() {
        fields.insert("bound_at".into(), json!(bound_at));
        fields.insert("expires_at".into(), json!(expires_at));
        fields.insert("warnings".into(), json!(warnings));
    }
    raw(&contract)
}

fn bind(call: &Call) -> Result<Json> {
    call.check_names(&["contract", "ttl_seconds"])?;
    let (session, ttl) = (call.session()?, call.seconds("ttl_seconds")?.unwrap_or(DEFAULT_TTL));
    let given = call.params.0.get("contract").ok_or_else(|| invalid("`contract` is missing"))?;
    let document = parse_contract(given.get().as_bytes(), "the contract", &call.service.host)?;
    document.check_protections(&call.service.host.home)?;
    bound(session.bind(document.resolved(), document.warnings, ttl, Timestamp::now())?)
}

fn purge(call: &Call) -> Result<Json> {
    let age = call.seconds("older_than_seconds")?.unwrap_or(SignedDuration::MAX);
    let purge = |session: Session| session.purge_binding(age, Timestamp::now()).map(u64::from);
    raw(
        &json!({"purged": call.service.state.sessions()?.into_iter().map(purge).sum::<Result<u64>>()?}),
    )
}

/// An agent is answered by the terms of its own run, and anyone else by the binding.
fn check(call: &Call) -> Result<Json> {
    let (session, host) = (call.session()?, &call.service.host);
    let path: PathBuf = call.params.required("path")?;
    let answer = match session.latest_run() {
        Some(run) if call.service.own.is_some() => {
            explain(&RunRecord::of_live(&session, &run)?.terms(), &path, host)?
        }
        _ => {
            let binding = session.binding(Timestamp::now())?;
            let plan = plan_of_contract(&binding.contract.to_string(), host)?;
            explain(&plan.launch.terms(), &path, host)?
        }
    };
    match call.caller {
        // Where a link leads is the host's business, unless the session may read there.
        Caller::Session(_) if !answer.read => raw(&Answer {
            path,
            rule: "outside every grant".into(),
            read_flag: None,
            write_flag: None,
            ..answer
        }),
        _ => raw(&answer),
    }
}

fn start(call: &Call) -> Result<Json> {
    order(call, Some(call.session()?.binding(Timestamp::now())?))
}

/// A session need not have a binding, but one that it has holds, and its expiry widens nothing.
fn launch(call: &Call) -> Result<Json> {
    if call.named_session()?.is_some_and(|it| it.was_bound()) {
        start(call)
    } else {
        order(call, None)
    }
}

fn order(call: &Call, binding: Option<Binding>) -> Result<Json> {
    if binding.is_some() && call.params.0.contains_key("contract") {
        return Err(invalid("a run takes its contract from contract.bind"));
    }
    let mut spec = Map::new();
    for name in call.params.0.keys().filter(|name| *name != "token" && *name != "session") {
        spec.extend(call.params.optional::<Value>(name)?.map(|value| (name.clone(), value)));
    }

    let Caller::Operator(ceiling) = call.caller else { return Err(super::unauthorized()) };
    let order = Order {
        spec,
        session: call.named_session()?.map(|session| session.id),
        warnings: binding.iter().flat_map(|it| it.warnings.clone()).collect(),
        binding: binding.map(|it| it.contract.to_string()),
        ceiling: ceiling.clone(),
        ..Order::default()
    };
    raw(&call.service.runs.start(order)?)
}

fn wait(call: &Call, (session, run): (Session, RunDir)) -> Result<Json> {
    let deadline = call
        .seconds("timeout_seconds")?
        .and_then(|it| Instant::now().checked_add(it.unsigned_abs()));
    if !run.receipt().exists() {
        // Another version's run would never get its receipt here.
        session.check_compatible()?;
    }
    loop {
        let left =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        if let Some(receipt) = history::receipt(&run)? {
            // The caller's own copies of the receipt are written after the session's.
            call.service.runs.await_end(&session.id, run.number, left);
            return Ok(receipt);
        } else if !run.record().exists() {
            return Err(Code::SessionNotFound.error(
                format!("run {} could not start", run.number),
                "Its caller has the error.",
            ));
        } else if deadline.is_some_and(|at| at <= Instant::now()) || !(call.is_wanted)() {
            return Err(Code::SessionBusy.error(
                format!("run {} is still going on", run.number),
                "Wait again, or cancel it.",
            ));
        }
        recover::await_change(&run, left.min(CLIENT_CHECK));
        recover::look(&session, &call.service.state)?;
    }
}

fn cancel(call: &Call) -> Result<Json> {
    let (session, run) = call.run()?;
    recover::ask_to_stop(&run);
    wait(call, (session, run))
}

fn events(call: &Call) -> Result<Json> {
    let mut tail = Tail::new(call.session()?, call.position()?);
    let limit = call.params.optional("limit")?.unwrap_or(PAGE).clamp(1, 10 * PAGE);
    let events =
        std::iter::from_fn(|| tail.next().transpose()).take(limit).collect::<Result<Vec<_>>>()?;
    let next = (events.len() == limit).then_some(tail.position);
    raw(&Params::default().with("events", &events)?.with("next_position", &next)?)
}

fn list_context(call: &Call) -> Result<Json> {
    let namespace = call.params.optional::<String>("namespace")?;
    if let Some(namespace) = &namespace {
        context::check_name(namespace)?;
    }
    let entries = call.service.contexts.load(&call.session()?)?;
    let is_wanted =
        |entry: &&ContextEntry| namespace.as_ref().is_none_or(|wanted| *wanted == entry.namespace);
    raw(&entries.values().filter(is_wanted).collect::<Vec<_>>())
}
