//! Sends a tool's request on to its server, with a credential or without one.

use std::collections::HashMap;
use std::sync::Mutex;

use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

use super::{Routes, mask};
use crate::gateway::dial::{Carries, Connection};
use crate::gateway::egress::Egress;
use crate::gateway::permits::Scope;
use crate::gateway::{Body, boxed, explain, lock, strip_hop_headers, whole};
use crate::harness::glob;
use crate::plan::credentials::routes::{Header, STAND_IN};
use crate::plan::hosts::Refusal;
use crate::plan::keys::split_scheme;
use crate::plan::upstream::Url;
use crate::text::clip;

/// Only these go with a credential. Others can make a server take a request for another one, as
/// `X-HTTP-Method-Override`, `X-Original-URL` and GitLab's `Sudo` do.
const PLAIN_HEADERS: [&str; 16] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "cargo-protocol",
    "content-encoding",
    "content-length",
    "content-type",
    "git-protocol",
    "if-modified-since",
    "if-none-match",
    "if-range",
    "npm-*",
    "pragma",
    "range",
    "user-agent",
];
const MAX_WHOLE_BODY: usize = 16 << 20;
const MAX_IDLE: usize = 32;
const MAX_TARGET: usize = 300;

/// A tool's request, on its way.
pub struct Call {
    pub client: usize,
    /// With the path as the tool sent it.
    pub to: Url,
    pub query: Option<String>,
    pub method: Method,
    pub headers: HeaderMap,
    pub payload: Payload,
}

pub enum Payload {
    /// It can be sent again.
    Whole(Bytes),
    Stream(Body),
}

/// Why a request got no answer from its server.
pub enum Failure {
    /// The credential is not for this. It becomes a denial.
    Refused(String),
    /// The run may not reach the host.
    Barred(Refusal),
    Broken(String),
}

pub type Answer = Result<Response<Body>, Failure>;

/// Which of the network's rules a request is held to.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Usual,
    /// The user named this place, so it may be one of this host's services. A restricted network
    /// still has to allow it.
    Named,
}

/// One client's way out, and what it has learnt on it.
pub struct Way {
    pub egress: Egress,
    idle: Mutex<Vec<Idle>>,
    /// By the route's URL: the headers that one of the user's programs gave.
    pub logins: tokio::sync::Mutex<HashMap<String, Header>>,
    /// By the route's URL: a glob for the path of the registry's files.
    pub downloads: Mutex<HashMap<String, Option<String>>>,
}

struct Idle {
    origin: Url,
    reach: Reach,
    connection: Connection,
}

impl Call {
    pub fn new(client: usize, to: Url, request: Request<Incoming>) -> Self {
        let (mut head, body) = request.into_parts();
        strip_hop_headers(&mut head.headers);
        let is_stand_in = |value: &HeaderValue| {
            let given = split_scheme(value.to_str().unwrap_or_default()).1;
            given == STAND_IN || given.bytes().all(|byte| byte == mask::STAR)
        };
        if head.headers.get(header::AUTHORIZATION).is_some_and(is_stand_in) {
            head.headers.remove(header::AUTHORIZATION);
        }
        let query = head.uri.query().map(Into::into);
        let payload = Payload::Stream(boxed(body));
        let mut call =
            Self { client, to, query, method: head.method, headers: head.headers, payload };
        if call.only_reads() {
            call.replace_body(Bytes::new());
        }
        call
    }

    pub fn only_reads(&self) -> bool {
        [Method::GET, Method::HEAD].contains(&self.method)
    }

    /// What a denial names. The query is left out, since it may hold a secret.
    pub fn target(&self) -> String {
        clip(&format!("{} {}{}", self.method, self.to, self.to.path), MAX_TARGET)
    }

    pub fn take_body(&mut self) -> Body {
        match &mut self.payload {
            Payload::Whole(bytes) => whole(bytes.clone()),
            Payload::Stream(body) => std::mem::replace(body, whole("")),
        }
    }

    pub fn replace_body(&mut self, bytes: Bytes) {
        self.headers.remove(header::CONTENT_LENGTH);
        self.payload = Payload::Whole(bytes);
    }

    pub async fn read_body(&mut self) -> Result<Bytes, Failure> {
        let bytes = read_whole(self.take_body()).await?;
        self.replace_body(bytes.clone());
        Ok(bytes)
    }

    /// For a body that is judged. A server could read a packed one otherwise than it is read here.
    pub fn check_is_unpacked(&self) -> Result<(), Failure> {
        if self.headers.contains_key(header::CONTENT_ENCODING) {
            return Err(Failure::Refused("a compressed request cannot be checked".into()));
        }
        Ok(())
    }

    /// Leaves only the headers that may go with a credential, and those that match `also`.
    pub fn drop_other_headers(&mut self, also: &[String]) {
        let kept = || PLAIN_HEADERS.into_iter().chain(also.iter().map(String::as_str));
        let is_kept =
            |name: &str| kept().any(|pattern| glob::matches_name(&pattern.to_lowercase(), name));
        let others: Vec<_> =
            self.headers.keys().filter(|it| !is_kept(it.as_str())).cloned().collect();
        for name in others {
            self.headers.remove(name);
        }
    }

    fn request(&mut self, credential: &[Header]) -> Result<Request<Body>, Failure> {
        let mut request = Request::new(self.take_body());
        *request.method_mut() = self.method.clone();
        *request.headers_mut() = self.headers.clone();
        let encoding = if self.takes_gzip() { "gzip" } else { "identity" };
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static(encoding));
        for Header { name, value } in credential {
            let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.0.parse()) else {
                return Err(Failure::Broken("your credential cannot be put in a header".into()));
            };
            request.headers_mut().insert(name, value);
        }
        Ok(request)
    }

    /// A part of a packed body could not be unpacked.
    fn takes_gzip(&self) -> bool {
        let list = self.headers.get(header::ACCEPT_ENCODING).and_then(|it| it.to_str().ok());
        list.is_some_and(|list| list.contains("gzip"))
            && self.method != Method::HEAD
            && !self.headers.contains_key(header::RANGE)
    }
}

pub async fn read_whole(body: Body) -> Result<Bytes, Failure> {
    match Limited::new(body, MAX_WHOLE_BODY).collect().await {
        Ok(all) => Ok(all.to_bytes()),
        Err(error) => {
            Err(Failure::Broken(format!("a body of at most 16 MiB cannot be read: {error}")))
        }
    }
}

impl Way {
    pub fn new(egress: Egress) -> Self {
        let (idle, logins, downloads) = Default::default();
        Self { egress, idle, logins, downloads }
    }

    fn idle_connection(&self, to: &Url, reach: Reach) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        idle.retain(|it| !it.connection.sender.is_closed());
        let fits = |it: &Idle| {
            it.origin.has_origin_of(to) && it.reach == reach && it.connection.sender.is_ready()
        };
        let found = idle.iter().rposition(fits)?;
        Some(idle.remove(found).connection)
    }

    async fn connect(&self, to: &Url, reach: Reach) -> Result<Connection, Failure> {
        let mut addresses = None;
        if reach == Reach::Usual || matches!(*self.egress.permits.scope(), Scope::Hosts(_)) {
            addresses = Some(self.egress.decide(to).await.map_err(Failure::Barred)?);
        }
        let carries = if reach == Reach::Named { Carries::Secret } else { Carries::Nothing };
        self.egress.dialer.http(to, addresses, carries).await.map_err(Failure::Broken)
    }

    async fn send_on(
        &self,
        mut connection: Connection,
        call: &mut Call,
        reach: Reach,
        credential: &[Header],
    ) -> Result<Response<Incoming>, Failure> {
        let mut request = call.request(credential)?;
        let path = if call.to.path.is_empty() { "/" } else { &call.to.path };
        let query = call.query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
        connection
            .address(&mut request, &call.to, &format!("{path}{query}"))
            .map_err(Failure::Broken)?;
        let sent = connection.sender.send_request(request).await;
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE {
            idle.push(Idle { origin: call.to.clone(), reach, connection });
        }
        sent.map_err(|error| {
            Failure::Broken(format!("{} gave no answer: {}", call.to, explain(&error)))
        })
    }
}

impl Routes {
    /// `operation` is put on record as a use, once the host has been reached, unless `credential`
    /// is empty. A redirect goes back to the tool, whose next request is judged anew.
    pub(super) async fn send(
        &self,
        call: &mut Call,
        reach: Reach,
        credential: &[Header],
        operation: &str,
    ) -> Answer {
        let way = &self.ways[call.client];
        // The server may be closing an idle connection, so only what is safe to send twice gets one.
        let idle = if call.only_reads() { way.idle_connection(&call.to, reach) } else { None };
        let was_idle = idle.is_some();
        let connection = match idle {
            Some(connection) => connection,
            None => way.connect(&call.to, reach).await?,
        };
        if !credential.is_empty() {
            let name = &self.plan.clients[call.client].name;
            self.uses.add(name, Some(&call.to.authority()), operation).map_err(Failure::Broken)?;
        }
        let mut sent = way.send_on(connection, call, reach, credential).await;
        if sent.is_err() && was_idle {
            sent = way.send_on(way.connect(&call.to, reach).await?, call, reach, credential).await;
        }
        Ok(self.secrets.hide_in(sent?, call.takes_gzip()))
    }

    /// Sends a request as the tool could have by itself. If the server wants a credential for it,
    /// the receipt says `why` it got none.
    pub(super) async fn send_without_credential(&self, call: &mut Call, why: &str) -> Answer {
        let response = match self.send(call, Reach::Usual, &[], "").await {
            Err(Failure::Barred(_)) if !matches!(*self.permits.scope(), Scope::Hosts(_)) => {
                return Err(Failure::Refused(why.into()));
            }
            sent => sent?,
        };
        let is_turned_down =
            [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&response.status());
        if is_turned_down && !call.headers.contains_key(header::AUTHORIZATION) {
            self.uses.refuse(&call.target(), why);
        }
        Ok(response)
    }
}

/// A tool that knows a route by the supervisor's `address` must be redirected in those terms.
pub fn redirect_to_address(headers: &mut HeaderMap, route: &Url, address: &str) {
    let Some(Ok(location)) = headers.get(header::LOCATION).map(HeaderValue::to_str) else { return };
    let whole = match location.strip_prefix('/') {
        Some(rest) if !rest.starts_with('/') => format!("{route}{location}"),
        _ => location.to_owned(),
    };
    let onward = match whole.strip_prefix(&format!("{route}{}/", route.path)) {
        Some(rest) => format!("{address}/{rest}"),
        None => whole,
    };
    if let Ok(onward) = onward.parse() {
        headers.insert(header::LOCATION, onward);
    }
}
