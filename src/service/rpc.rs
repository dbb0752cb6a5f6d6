//! JSON-RPC 2.0 on a unix socket, one message a line. A connection has threads of its own, so a
//! client that is slow holds up only itself.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use serde_json::{Value, json};

use super::tail::{POLL, Tail};
use super::{Caller, Json, Params, Service, invalid, lock, methods};
use crate::contract::repeated_keys;
use crate::error::{Code, Error, Result};
use crate::input;
use crate::plan::host::Host;
use crate::run::{Started, recover};

pub const MAX_MESSAGE: usize = 16 << 20;
pub const MAX_DEPTH: usize = 100;
const MAX_CONNECTIONS: usize = 512;
const MAX_AGENT_CONNECTIONS: usize = 32;
/// Of calls that wait and of subscriptions, on one connection.
const MAX_PENDING: usize = 256;
const MAX_AGENT_PENDING: usize = 4;
const MAX_BATCH: usize = 256;
/// How long a client may leave its answers unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const FAILED: i32 = -32000;

struct Connection {
    service: Arc<Service>,
    socket: UnixStream,
    writing: Mutex<()>,
}

/// Why a subscription ended.
enum Followed {
    ClientLeft,
    RunEnded,
}

struct Request {
    /// `None` for a notification.
    id: Option<Json>,
    method: String,
    params: Params,
    /// Why a run's options are ambiguous: the first of two `protect` keys would be lost.
    repeated_key: Option<String>,
}

#[derive(Serialize)]
struct Response {
    jsonrpc: &'static str,
    id: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Value>,
}

impl Response {
    /// Only the operator is told more than the code.
    fn failure(id: Option<Json>, number: i32, error: &Error, detailed: bool) -> Self {
        let mut body = json!({"code": number, "message": error.code});
        if detailed {
            body["data"] = json!({"message": error.message, "remedy": error.remedy});
        }
        Self { jsonrpc: "2.0", id, result: None, error: Some(body) }
    }
}

/// Answers an agent on its run's own socket, for as long as this process lives.
pub fn serve_run(Started { session, listener, token, notes, .. }: Started, host: &Host) {
    let (own, host) = (Some((session.id, token.hash())), host.clone());
    // Without it the socket closes, and the agent's calls fail.
    let _ = thread::Builder::new().spawn(move || {
        Service::new(&host)
            .map(|service| serve(&listener, &Arc::new(Service { own, notes, ..service })))
    });
}

pub fn serve(listener: &UnixListener, service: &Arc<Service>) {
    let (room, count) =
        (if service.own.is_some() { MAX_AGENT_CONNECTIONS } else { MAX_CONNECTIONS }, Arc::new(()));
    for socket in listener.incoming() {
        let Ok(socket) =
            socket.and_then(|it| it.set_write_timeout(Some(WRITE_TIMEOUT)).map(|()| it))
        else {
            thread::sleep(POLL);
            continue;
        };
        let connection = Arc::new(Connection {
            service: Arc::clone(service),
            socket,
            writing: Mutex::default(),
        });
        if Arc::strong_count(&count) > room {
            connection.send(&Response::failure(
                None,
                FAILED,
                &Code::LimitExceeded.error("", ""),
                false,
            ));
            continue;
        }
        let counted = Arc::clone(&count);
        let _ = thread::Builder::new().spawn(move || {
            thread::scope(|scope| connection.read(scope));
            drop(counted);
        });
    }
}

fn parse(message: &serde_json::value::RawValue) -> Result<Request, (Option<Json>, i32)> {
    let Ok(mut fields) = serde_json::from_str::<Params>(message.get()) else {
        return Err((None, INVALID_REQUEST));
    };
    let id = fields.0.remove("id");
    if id.as_ref().is_some_and(|id| id.get().starts_with(['{', '[', 't', 'f'])) {
        return Err((None, INVALID_REQUEST));
    }
    let is_current = fields.required::<String>("jsonrpc").is_ok_and(|version| version == "2.0");
    match (fields.required::<String>("method"), fields.optional("params")) {
        (Ok(method), Ok(params)) if is_current => {
            let mut repeated_key = None;
            if method.starts_with("run.") {
                repeated_key = repeated_keys::check(message.get()).err().map(|it| it.to_string());
            }
            Ok(Request { id, method, params: params.unwrap_or_default(), repeated_key })
        }
        (Ok(_), _) if is_current => Err((id, INVALID_PARAMS)),
        _ => Err((id, INVALID_REQUEST)),
    }
}

impl Connection {
    /// Returns whether the client is still there.
    fn send(&self, message: &impl Serialize) -> bool {
        let line = serde_json::to_string(message).unwrap_or_default() + "\n";
        let _turn = lock(&self.writing);
        let sent = (&self.socket).write_all(line.as_bytes());
        sent.inspect_err(|_| drop(self.socket.shutdown(std::net::Shutdown::Both))).is_ok()
    }

    /// Waits, and returns whether the client is still there. It may have finished writing.
    fn stays(&self, time: Duration) -> bool {
        let pause = PollTimeout::try_from(time).unwrap_or(PollTimeout::ZERO);
        poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::empty())], pause) != Ok(1)
    }

    fn read<'scope>(&'scope self, scope: &'scope thread::Scope<'scope, '_>) {
        let (mut input, pending) = (BufReader::new(&self.socket), Arc::new(()));
        let refuse =
            |id, number, error: Error| self.send(&Response::failure(id, number, &error, false));
        loop {
            let mut line = Vec::new();
            if !input
                .by_ref()
                .take(MAX_MESSAGE as u64 + 1)
                .read_until(b'\n', &mut line)
                .is_ok_and(|read| read > 0)
            {
                return;
            } else if line.len() > MAX_MESSAGE {
                refuse(None, FAILED, Code::LimitExceeded.error("", ""));
                if !line.ends_with(b"\n") {
                    let _ = input.skip_until(b'\n');
                }
                continue;
            } else if line.trim_ascii().is_empty() {
                continue;
            }
            let Ok(message) = serde_json::from_slice::<Json>(&line) else {
                let error = input::check_depth(&line, MAX_DEPTH, "").err();
                refuse(None, PARSE_ERROR, error.unwrap_or(invalid("")));
                continue;
            };
            let batch = serde_json::from_str::<Vec<&serde_json::value::RawValue>>(message.get())
                .ok()
                .filter(|it| !it.is_empty());
            match (input::check_depth(&line, MAX_DEPTH, ""), batch, parse(&message)) {
                (Err(error), _, request) => {
                    _ = refuse(request.ok().and_then(|it| it.id), FAILED, error)
                }
                (_, Some(batch), _) if batch.len() > MAX_BATCH || self.service.own.is_some() => {
                    _ = refuse(None, FAILED, Code::LimitExceeded.error("", ""))
                }
                (_, Some(batch), _) => self.answer_batch(&batch),
                (.., Err((id, number))) => _ = refuse(id, number, invalid("")),
                (.., Ok(request))
                    if !["run.wait", "run.cancel", "events.subscribe"]
                        .contains(&&*request.method) =>
                {
                    self.attend(&request)
                }
                (.., Ok(request)) => {
                    let (id, counted) = (request.id.clone(), Arc::clone(&pending));
                    let room =
                        if self.service.own.is_some() { MAX_AGENT_PENDING } else { MAX_PENDING };
                    let attend = move || (self.attend(&request), drop(counted));
                    if Arc::strong_count(&pending) > room + 1
                        || thread::Builder::new().spawn_scoped(scope, attend).is_err()
                    {
                        refuse(id, FAILED, Code::LimitExceeded.error("", ""));
                    }
                }
            }
        }
    }

    fn answer(&self, Request { id, method, params, repeated_key }: &Request) -> Response {
        let caller = self.service.authenticate(params);
        let detailed = matches!(caller, Ok(Caller::Operator(_)));
        if methods::find(method).is_none() {
            return Response::failure(
                id.clone(),
                METHOD_NOT_FOUND,
                &invalid("there is no such method"),
                detailed,
            );
        }
        match caller.and_then(|caller| {
            if let Some(why) = repeated_key {
                return Err(invalid(why));
            }
            self.service.call(&caller, method, params, &|| self.stays(Duration::ZERO))
        }) {
            Ok(result) => {
                Response { jsonrpc: "2.0", id: id.clone(), result: Some(result), error: None }
            }
            Err(error) => {
                let number =
                    if error.code == Code::InvalidArguments { INVALID_PARAMS } else { FAILED };
                Response::failure(id.clone(), number, &error, detailed)
            }
        }
    }

    fn answer_batch(&self, messages: &[&serde_json::value::RawValue]) {
        let answer = |message: &&_| match parse(message) {
            Err((id, number)) => Some(Response::failure(id, number, &invalid(""), false)),
            Ok(request) if request.method == "events.subscribe" => {
                Some(Response::failure(request.id, INVALID_REQUEST, &invalid(""), false))
            }
            Ok(request) => {
                let response = self.answer(&request);
                // A notification is carried out, and gets no answer.
                request.id.is_some().then_some(response)
            }
        };
        let responses: Vec<_> = messages.iter().filter_map(answer).collect();
        if !responses.is_empty() {
            self.send(&responses);
        }
    }

    fn attend(&self, request: &Request) {
        let response = self.answer(request);
        if request.id.is_some() {
            self.send(&response);
        }
        if request.method == "events.subscribe" && response.error.is_none() {
            let reason = match self.follow(&request.params) {
                Ok(Followed::ClientLeft) => return,
                Ok(Followed::RunEnded) => json!("run_ended"),
                Err(error) => json!(error.code),
            };
            let params = json!({"session": request.params.0.get("session"), "reason": reason});
            self.send(&json!({"jsonrpc": "2.0", "method": "events.closed", "params": params}));
        }
    }

    /// Sends a session's events, or those of the one run that is asked for. It fails when the token
    /// is rotated or the session is removed.
    fn follow(&self, params: &Params) -> Result<Followed> {
        #[derive(Serialize)]
        struct Notification<T> {
            jsonrpc: &'static str,
            method: &'static str,
            params: T,
        }
        let service = &*self.service;
        let session = || service.session(&service.authenticate(params)?, params);
        let mut tail = Tail::new(session()?, params.optional("position")?.unwrap_or(0));
        let only: Option<u32> = params.optional("run")?;
        loop {
            let event = tail.next()?;
            session()?;
            if only.is_some_and(|run| run < tail.run()) {
                return Ok(Followed::RunEnded);
            }
            let is_there = match event {
                Some(_) if only.is_some_and(|run| run > tail.run()) => true,
                Some(params) => {
                    self.send(&Notification { jsonrpc: "2.0", method: "event", params })
                }
                None => {
                    // A run whose supervisor was killed gets its last event here.
                    let _ = recover::look(&tail.session, &service.state);
                    self.stays(POLL)
                }
            };
            if !is_there {
                return Ok(Followed::ClientLeft);
            }
        }
    }
}
