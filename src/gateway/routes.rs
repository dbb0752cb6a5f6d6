//! The model gateway: it takes a request with the run's token, and sends it with the real key
//! to the one endpoint that the plan names, on that endpoint's model routes only. A login's
//! account has a route of its own, for the calls that the harness contract lists.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use serde_json::json;
use tokio::sync::OnceCell;
use tracing::{Span, debug, info};

use super::dial::Dialer;
use super::keyring::{self, Keyring};
use super::relay::{self, Witness};
use super::residency::{self, ACCOUNT_HEADER, Residency};
use super::sending::{Outgoing, Sender, Unanswered};
use super::{Body, drain, refuse, respond, strip_hop_headers};
use crate::gateway::meter::{Failure, Meter, State};
use crate::harness::glob::matches_name;
use crate::plan::Plan;
use crate::plan::model::Route;
use crate::plan::upstream::Url;
use crate::session::login::HeldLogin;

const DEFAULT_MODEL_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Gateway {
    routes: Vec<Route>,
    also: Vec<String>,
    vendor_calls: Vec<String>,
    residency: OnceCell<Residency>,
    /// Why no more requests go out.
    closed: OnceLock<&'static str>,
    port: u16,
    keyring: Keyring,
    sender: Sender,
    meter: Arc<Meter>,
    model_timeout: Duration,
}

/// A request that is for a model route.
pub struct Routed {
    route: usize,
    call: Call,
    /// The path and the query at the endpoint.
    target: String,
}

#[derive(Debug, PartialEq)]
enum Call {
    /// The model answers, and the response has usage.
    Metered,
    /// As that, but the response does not name the model.
    Unnamed,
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
        ("POST", "messages" | "responses" | "chat/completions", _)
        | ("POST", _, Some(Some("generateContent" | "streamGenerateContent"))) => {
            Some(Call::Metered)
        }
        ("POST", "responses/compact" | "images/generations" | "images/edits", _) => {
            Some(Call::Unnamed)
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
        let model_timeout =
            plan.model_timeout_ms.map_or(DEFAULT_MODEL_TIMEOUT, Duration::from_millis);
        Self {
            routes: plan.model.routes.clone(),
            also: plan.model.also.clone(),
            vendor_calls: plan.model.vendor.iter().flat_map(|it| it.calls.clone()).collect(),
            residency: OnceCell::new(),
            closed: OnceLock::new(),
            port: plan.launch.port,
            keyring: Keyring::new(&plan.model, logins),
            sender: Sender::new(dialer, model_timeout),
            meter,
            model_timeout,
        }
    }

    pub fn close(&self, why: &'static str) {
        self.closed.get_or_init(|| why);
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

    /// For a request to the vendor's own host: its route, if it is one that gets the key.
    pub async fn find_vendor_route(&self, request: &Request<Incoming>) -> Option<Routed> {
        let (method, path) = (request.method(), request.uri().path());
        let listed = is_listed(method, path, &self.vendor_calls).then_some(Call::Free);
        let call = listed.or_else(|| classify(method, path, &self.also))?;
        let target = request.uri().path_and_query()?.to_string();
        let keys = self.keyring.current().await;
        let has_token = keyring::swap(&mut request.headers().clone(), &self.routes[0], &keys);
        has_token.then_some(Routed { route: 0, call, target })
    }

    pub async fn handle(&self, request: Request<Incoming>) -> Response<Body> {
        match self.find_route(&request) {
            Ok(routed) => self.forward(request, routed).await,
            Err((status, why)) => refuse(request, failure(status, &why)).await,
        }
    }

    /// The route's endpoint, or its twin in the account's region, for which the request is then marked.
    async fn place<'a>(
        &'a self,
        route: &'a Route,
        outgoing: &mut Outgoing,
    ) -> Result<&'a Url, Unanswered> {
        let headers = &mut outgoing.head.headers;
        let has_account = headers.contains_key(ACCOUNT_HEADER) || self.residency.initialized();
        let Some(path) =
            route.residency_path.as_ref().filter(|_| has_account && route.account_calls.is_none())
        else {
            return Ok(&route.url);
        };
        let discover = || Residency::discover(&self.sender, &route.url, path, headers);
        let residency = self.residency.get_or_try_init(discover).await?;
        residency.mark(headers);
        Ok(&residency.url)
    }

    pub async fn forward(&self, mut request: Request<Incoming>, routed: Routed) -> Response<Body> {
        let Routed { route: index, call, target } = routed;
        debug!(route = index, endpoint = %self.routes[index].url, ?call, "routed");
        if let Some(why) = self.closed.get() {
            return refuse(request, failure(StatusCode::BAD_REQUEST, why)).await;
        }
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
        let names_regions =
            self.routes[index].residency_path.as_deref() == target.split('?').next();
        let has_key = !self.routes[index].keys.is_empty();
        let Ok(mut outgoing) = self.sender.prepare(request, target, has_key).await else {
            return failure(StatusCode::BAD_REQUEST, "the request broke off");
        };
        let placed = self.place(&self.routes[index], &mut outgoing).await;
        let url = *placed.as_ref().unwrap_or(&&self.routes[index].url);
        let mut metered = None;
        if call != Call::Free {
            let requested = if call == Call::Unnamed { outgoing.model() } else { None };
            match self.meter.admit(url.to_string(), requested) {
                Ok(exchange) => {
                    Span::current().record("request", exchange.request);
                    metered = Some(exchange);
                }
                Err(why) => {
                    drain(outgoing.body()).await;
                    return failure(StatusCode::BAD_REQUEST, &why);
                }
            }
        }
        let mut witness = Witness::new(Arc::clone(&self.meter), metered, keys);
        let answer = match placed {
            Ok(url) => self.sender.send(url, outgoing).await,
            Err(unanswered) => Err(unanswered),
        };
        if answer.as_ref().map_or_else(|it| it.status, Response::status) == StatusCode::UNAUTHORIZED
        {
            self.keyring.expire(authorization).await;
        }
        let response = match answer {
            Ok(response) => response,
            Err(Unanswered { was_sent, status, why }) => {
                let error = Failure { http_status: Some(status.as_u16()), message: why.clone() };
                witness.report(if was_sent { State::Cut } else { State::Refused }, Some(error));
                return failure(status, &why);
            }
        };
        info!(endpoint = %url, status = response.status().as_u16(), "the provider answered");
        let response = relay::respond(response, witness, self.model_timeout).await;
        if names_regions { residency::name_origins(response, url).await } else { response }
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
