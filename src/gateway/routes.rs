//! The model gateway: it takes a request with the run's token, and sends it with the real key
//! to the one endpoint that the plan names, on that endpoint's model routes only. A login's
//! account has a route of its own, for the calls that the harness contract lists.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use serde_json::json;
use tokio::time::timeout;
use tracing::{Span, debug, info};

use super::dial::{Carries, Connection, Dialer};
use super::keyring::{self, Keyring};
use super::relay::{self, Witness};
use super::{Body, boxed, explain, lock, refuse, respond, strip_hop_headers};
use crate::gateway::meter::{Failure, Meter, State};
use crate::harness::glob::matches_name;
use crate::plan::Plan;
use crate::plan::model::Route;
use crate::session::login::HeldLogin;

const DEFAULT_MODEL_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_POOLED: usize = 16;
/// Providers close an idle connection after a minute or more.
const POOLED_FOR: Duration = Duration::from_secs(45);

pub struct Gateway {
    routes: Vec<Route>,
    also: Vec<String>,
    port: u16,
    keyring: Keyring,
    dialer: Arc<Dialer>,
    meter: Arc<Meter>,
    model_timeout: Duration,
    pool: Mutex<Vec<Pooled>>,
}

struct Pooled {
    route: usize,
    last_used: Instant,
    connection: Connection,
}

/// A request that is for a model route.
struct Routed {
    route: usize,
    call: Call,
    /// The path and the query at the endpoint.
    target: String,
}

#[derive(Debug, PartialEq)]
enum Call {
    /// The model answers, and the response has usage.
    Metered,
    Free,
}

/// Whether every server reads this path as it is written.
fn is_plain(path: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-_.:@".contains(&byte);
    path.bytes().all(plain) && !path.contains("..") && !path.contains("//")
}

/// Whether one of `calls`, each `METHOD /path`, matches.
fn is_listed(method: &Method, path: &str, calls: &[String]) -> bool {
    is_plain(path) && calls.iter().any(|it| matches_name(it, &format!("{method} {path}")))
}

/// What a path under the endpoint is for, if it is a model route.
fn classify(method: &Method, path: &str, also: &[String]) -> Option<Call> {
    if !is_plain(path) {
        return None;
    }
    let versions = ["/v1/", "/v1beta/", "/v1alpha/", "/"];
    let route = versions.iter().find_map(|version| path.strip_prefix(version))?;
    let model = route.strip_prefix("models/").filter(|rest| !rest.contains('/'));
    let action = model.map(|rest| rest.rsplit_once(':').map(|(_, action)| action));
    match (method.as_str(), route, action) {
        ("POST", "messages" | "responses" | "responses/compact" | "chat/completions", _)
        | ("POST", _, Some(Some("generateContent" | "streamGenerateContent"))) => {
            Some(Call::Metered)
        }
        ("POST", "messages/count_tokens" | "responses/input_tokens", _)
        | ("POST", _, Some(Some("countTokens")))
        | ("GET", "models", _)
        | ("GET", _, Some(_)) => Some(Call::Free),
        _ if is_listed(method, path, also) => Some(Call::Free),
        _ => None,
    }
}

/// An error in a form that all the protocols' clients can show.
fn failure(status: StatusCode, why: &str) -> Response<Body> {
    info!(status = status.as_u16(), why, "refused");
    let kind = match status.as_u16() {
        401 => "authentication_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let error =
        json!({"type": kind, "code": status.as_u16(), "message": format!("stockade: {why}")});
    let mut response =
        respond(status, "application/json", json!({"type": "error", "error": error}).to_string());
    if status.is_client_error() {
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    }
    response
}

impl Gateway {
    pub fn new(
        plan: &Plan,
        logins: &[Arc<HeldLogin>],
        dialer: Arc<Dialer>,
        meter: Arc<Meter>,
    ) -> Self {
        Self {
            routes: plan.model.routes.clone(),
            also: plan.model.also.clone(),
            port: plan.launch.port,
            keyring: Keyring::new(&plan.model, logins),
            dialer,
            meter,
            model_timeout: plan
                .model_timeout_ms
                .map_or(DEFAULT_MODEL_TIMEOUT, Duration::from_millis),
            pool: Mutex::default(),
        }
    }

    /// Fails with the status and the reason to refuse the request with.
    fn find_route(&self, request: &Request<Incoming>) -> Result<Routed, (StatusCode, String)> {
        let (uri, headers) = (request.uri(), request.headers());
        // A web page can send requests to loopback too.
        if headers.contains_key(header::ORIGIN)
            || headers
                .get(header::HOST)
                .is_some_and(|host| *host != format!("127.0.0.1:{}", self.port))
        {
            return Err((
                StatusCode::FORBIDDEN,
                "the gateway answers only at its own address".into(),
            ));
        } else if headers
            .get(header::UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            // This status makes a client fall back to HTTP at once.
            return Err((StatusCode::UPGRADE_REQUIRED, "the gateway speaks only HTTP".into()));
        }
        let found = self.routes.iter().enumerate().find_map(|(index, route)| {
            let mut path = uri.path().strip_prefix(&format!("/{index}"))?;
            let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
            let call = match &route.account_calls {
                Some(calls) => {
                    path = path.strip_prefix(&route.url.path)?;
                    is_listed(request.method(), path, calls).then_some(Call::Free)?
                }
                None => classify(request.method(), path, &self.also)?,
            };
            Some(Routed { route: index, call, target: format!("{}{path}{query}", route.url.path) })
        });
        found.ok_or_else(|| {
            (
                StatusCode::NOT_FOUND,
                format!("{} {} is not a model route", request.method(), uri.path()),
            )
        })
    }

    pub async fn handle(&self, mut request: Request<Incoming>) -> Response<Body> {
        let Routed { route: index, call, target } = match self.find_route(&request) {
            Ok(routed) => routed,
            Err((status, why)) => return refuse(request, failure(status, &why)).await,
        };
        debug!(route = index, endpoint = %self.routes[index].url, ?call, "routed");
        let keys = self.keyring.current().await;
        strip_hop_headers(request.headers_mut());
        if !keyring::swap(request.headers_mut(), &self.routes[index], &keys) {
            return refuse(
                request,
                failure(
                    StatusCode::UNAUTHORIZED,
                    "the request does not hold this run's token, or you have logged out",
                ),
            )
            .await;
        }
        let authorization = request.headers().get(header::AUTHORIZATION).cloned();
        // A compressor may hold events back.
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let metered = match call {
            Call::Free => None,
            Call::Metered => match self.meter.admit() {
                Ok(exchange) => {
                    Span::current().record("request", exchange.request);
                    Some(exchange)
                }
                Err(why) => return refuse(request, failure(StatusCode::BAD_REQUEST, &why)).await,
            },
        };
        let mut witness = Witness::new(Arc::clone(&self.meter), metered, keys);
        let mut fail = |state, status: StatusCode, why: &str| {
            witness.report(
                state,
                Some(Failure { http_status: Some(status.as_u16()), message: why.into() }),
            );
            failure(status, why)
        };
        let mut connection = match self.connection(index, &mut request, &target).await {
            Ok(connection) => connection,
            Err(why) => {
                return refuse(request, fail(State::Refused, StatusCode::BAD_GATEWAY, &why)).await;
            }
        };
        let url = &self.routes[index].url;
        let response =
            match timeout(self.model_timeout, connection.sender.send_request(request.map(boxed)))
                .await
            {
                Ok(Ok(response)) => response,
                Ok(Err(error)) => {
                    return fail(
                        State::Cut,
                        StatusCode::BAD_GATEWAY,
                        &format!("{url} gave no HTTP response: {}", explain(&error)),
                    );
                }
                Err(_) => {
                    return fail(
                        State::Cut,
                        StatusCode::GATEWAY_TIMEOUT,
                        &format!("{url} did not answer in time"),
                    );
                }
            };
        info!(endpoint = %url, status = response.status().as_u16(), "the provider answered");
        self.keep(index, connection);
        if response.status() == StatusCode::UNAUTHORIZED {
            self.keyring.expire(authorization).await;
        }
        relay::respond(response, witness, self.model_timeout).await
    }

    /// An idle connection or a new one, for which the request is then addressed.
    async fn connection(
        &self,
        index: usize,
        request: &mut Request<Incoming>,
        target: &str,
    ) -> Result<Connection, String> {
        let url = &self.routes[index].url;
        let idle = {
            let mut pool = lock(&self.pool);
            pool.retain(|idle| {
                idle.last_used.elapsed() < POOLED_FOR && !idle.connection.sender.is_closed()
            });
            let ready = pool
                .iter()
                .rposition(|idle| idle.route == index && idle.connection.sender.is_ready());
            ready.map(|at| pool.remove(at).connection)
        };
        debug!(reused = idle.is_some(), "taking a connection");
        let connection = match idle {
            Some(connection) => connection,
            None if self.routes[index].keys.is_empty() => {
                self.dialer.http(url, None, Carries::Nothing).await?
            }
            None => self.dialer.http(url, None, Carries::Secret).await?,
        };
        connection.address(request, url, target).map(|()| connection)
    }

    fn keep(&self, index: usize, connection: Connection) {
        let mut pool = lock(&self.pool);
        if pool.len() < MAX_POOLED {
            pool.push(Pooled { route: index, last_used: Instant::now(), connection });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_model_routes_are_let_through() {
        let also = ["POST /alpha/search".to_owned()];
        let call = |line: &str| {
            let (method, path) = line.split_once(' ').unwrap();
            classify(&method.parse().unwrap(), path, &also)
        };
        for line in [
            "POST /v1/messages",
            "POST /responses",
            "POST /v1beta/models/a-1.5:streamGenerateContent",
        ] {
            assert_eq!(call(line), Some(Call::Metered), "{line}");
        }
        for line in [
            "POST /v1/messages/count_tokens",
            "GET /v1/models",
            "GET /models/a",
            "POST /alpha/search",
        ] {
            assert_eq!(call(line), Some(Call::Free), "{line}");
        }
        for line in [
            "POST /v1/files",
            "GET /v1/messages",
            "POST /v1/messages/batches",
            "GET /v1/responses/resp_1",
            "DELETE /v1/models/a",
            "GET /v1/models/..",
            "GET /v1/models/%2e%2e%2ffiles",
            "POST /v1/files/../messages",
            "POST /models/a:batchGenerateContent",
            "POST 0/v1/messages",
        ] {
            assert_eq!(call(line), None, "{line}");
        }
    }
}
