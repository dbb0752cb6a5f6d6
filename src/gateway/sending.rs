//! Sends the gateway's requests, on connections that it keeps between them. A provider may close
//! such a connection at any moment, and a request that meets that is sent again on a new one.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Bytes, Incoming};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Request, Response, StatusCode};
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tracing::debug;

use super::decoder::Decoder;
use super::dial::{Carries, Connection, Dialer};
use super::{Body, boxed, drain, explain, lock, whole};
use crate::plan::upstream::Url;
use crate::text;

const MAX_POOLED: usize = 16;
/// Providers close an idle connection after a minute or more.
const POOLED_FOR: Duration = Duration::from_secs(45);
/// How many bytes of requests are kept in memory at once, so that they can be sent again.
const MAX_KEPT: usize = 32 << 20;
/// A close that crossed the request on its way shows within a round trip. After a later one, the
/// provider may have been at work, and sending again would hide that from the meter.
const CROSSING: Duration = Duration::from_secs(1);
/// How much is read of an answer that the gateway needs whole.
pub const MAX_OWN_ANSWER: usize = 4 << 20;

pub struct Sender {
    dialer: Arc<Dialer>,
    answer_timeout: Duration,
    pool: Mutex<Vec<Pooled>>,
    room: Arc<Semaphore>,
}

struct Pooled {
    origin: String,
    /// A connection is checked before it may carry a key.
    has_key: bool,
    last_used: Instant,
    connection: Connection,
}

pub struct Outgoing {
    pub head: Parts,
    /// The path and the query at the endpoint.
    target: String,
    has_key: bool,
    content: Content,
}

enum Content {
    Kept {
        bytes: Bytes,
        _room: Option<OwnedSemaphorePermit>,
    },
    /// It can be sent only once, so it gets a new connection.
    Streamed(Option<Incoming>),
}

pub struct Unanswered {
    /// Whether the provider may have got the request.
    pub was_sent: bool,
    pub status: StatusCode,
    pub why: String,
}

impl Outgoing {
    pub fn body(&mut self) -> Body {
        match &mut self.content {
            Content::Kept { bytes, .. } => whole(bytes.clone()),
            Content::Streamed(body) => body.take().map_or_else(|| whole(""), boxed),
        }
    }

    /// The model that the request asks for.
    pub fn model(&self) -> Option<String> {
        #[derive(Deserialize)]
        struct Asked {
            model: String,
        }
        let Content::Kept { bytes, .. } = &self.content else { return None };
        let json = Decoder::take(&mut self.head.headers.clone()).decode(bytes.clone()).ok()?;
        Some(text::clip(&serde_json::from_slice::<Asked>(&json).ok()?.model, 200))
    }
}

impl Sender {
    pub fn new(dialer: Arc<Dialer>, answer_timeout: Duration) -> Self {
        Self {
            dialer,
            answer_timeout,
            pool: Mutex::default(),
            room: Semaphore::new(MAX_KEPT).into(),
        }
    }

    /// Reads the body into memory, if its length is known and there is room.
    pub async fn prepare(
        &self,
        request: Request<Incoming>,
        target: String,
        has_key: bool,
    ) -> hyper::Result<Outgoing> {
        let (head, body) = request.into_parts();
        let length = body.size_hint().exact().and_then(|length| u32::try_from(length).ok());
        let room = length.and_then(|it| Arc::clone(&self.room).try_acquire_many_owned(it).ok());
        let content = match room {
            Some(_) => Content::Kept { bytes: body.collect().await?.to_bytes(), _room: room },
            None => Content::Streamed(Some(body)),
        };
        Ok(Outgoing { head, target, has_key, content })
    }

    pub async fn send(
        &self,
        to: &Url,
        mut outgoing: Outgoing,
    ) -> Result<Response<Incoming>, Unanswered> {
        let unsent = |why| Unanswered { was_sent: false, status: StatusCode::BAD_GATEWAY, why };
        let can_repeat = matches!(outgoing.content, Content::Kept { .. });
        let mut idle = if can_repeat { self.take_idle(to, outgoing.has_key) } else { None };
        let carries = if outgoing.has_key { Carries::Secret } else { Carries::Nothing };
        loop {
            let is_reused = idle.is_some();
            debug!(reused = is_reused, "taking a connection");
            let connected = match idle.take() {
                Some(connection) => Ok(connection),
                None => self.dialer.http(to, None, carries).await,
            };
            let mut connection = match connected {
                Ok(connection) => connection,
                Err(why) => {
                    drain(outgoing.body()).await;
                    return Err(unsent(why));
                }
            };
            let mut request = Request::from_parts(outgoing.head.clone(), outgoing.body());
            connection.address(&mut request, to, &outgoing.target).map_err(unsent)?;
            let sent = Instant::now();
            let answer =
                timeout(self.answer_timeout, connection.sender.send_request(request)).await;
            let (status, why) = match answer {
                Ok(Ok(response)) => {
                    self.keep(to, outgoing.has_key, connection);
                    return Ok(response);
                }
                Ok(Err(error)) if is_reused && !error.is_parse() && sent.elapsed() < CROSSING => {
                    debug!(why = explain(&error), "the idle connection was closed");
                    continue;
                }
                Ok(Err(error)) => (
                    StatusCode::BAD_GATEWAY,
                    format!("{to} gave no HTTP response: {}", explain(&error)),
                ),
                Err(_) => (StatusCode::GATEWAY_TIMEOUT, format!("{to} did not answer in time")),
            };
            return Err(Unanswered { was_sent: true, status, why });
        }
    }

    /// A request of the gateway's own. Returns the body of a successful answer.
    pub async fn get(&self, to: &Url, path: &str, headers: HeaderMap) -> Result<Bytes, Unanswered> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.headers = headers;
        let content = Content::Kept { bytes: Bytes::new(), _room: None };
        let response =
            self.send(to, Outgoing { head, target: path.into(), has_key: true, content }).await?;
        let failed = |status, why| Unanswered { was_sent: true, status, why };
        if !response.status().is_success() {
            // Only a refused token is the caller's business, since the CLI then tries with a new one.
            let is_refused = response.status() == StatusCode::UNAUTHORIZED;
            let status = if is_refused { response.status() } else { StatusCode::BAD_GATEWAY };
            return Err(failed(status, format!("{to}{path} answered {}", response.status())));
        }
        let body = Limited::new(response.into_body(), MAX_OWN_ANSWER).collect();
        match timeout(self.answer_timeout, body).await {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            _ => {
                Err(failed(StatusCode::BAD_GATEWAY, format!("the answer of {to}{path} broke off")))
            }
        }
    }

    fn take_idle(&self, to: &Url, has_key: bool) -> Option<Connection> {
        let (mut pool, origin) = (lock(&self.pool), to.to_string());
        pool.retain(|it| it.last_used.elapsed() < POOLED_FOR && !it.connection.sender.is_closed());
        let at = pool.iter().rposition(|it| {
            it.origin == origin && it.has_key == has_key && it.connection.sender.is_ready()
        })?;
        Some(pool.remove(at).connection)
    }

    fn keep(&self, to: &Url, has_key: bool, connection: Connection) {
        let mut pool = lock(&self.pool);
        if pool.len() < MAX_POOLED {
            pool.push(Pooled {
                origin: to.to_string(),
                has_key,
                last_used: Instant::now(),
                connection,
            });
        }
    }
}
