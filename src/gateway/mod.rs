//! A run's one loopback listener. A request for a path goes to the model gateway, and one for a
//! host to the egress proxy. One that has the token for credentials goes to their routes.

pub mod credentials;
mod decoder;
mod dial;
mod egress;
pub mod keyring;
mod listeners;
pub mod meter;
mod permits;
pub mod prices;
pub mod reading;
mod relay;
mod residency;
mod routes;
mod sending;
mod tls;
mod vendor;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{Instrument, Span, debug, field, info, info_span, warn};

use crate::error::{Context, Result};
use crate::gateway::meter::Meter;
use crate::plan::Plan;
use crate::session::login::HeldLogin;
use crate::text;
use credentials::{Records, Routes};
use dial::{Dialer, Duplex};
use egress::Egress;
use listeners::Listeners;
pub use permits::Permits;
use routes::Gateway;
use stockade_keeper::record::entry::Operation;
use stockade_keeper::sys::lock;
use vendor::Vendor;

const MAX_CONNECTIONS: u64 = 1024;
/// The descriptors that connections leave for the capture and the receipt.
const RESERVED: u64 = 256;
const BUFFER: usize = 64 << 10;
/// A longer path or host would crowd the message out of a line of the log.
const MAX_LOGGED_NAME: usize = 300;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// How long the body of a refused request is read for.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

type Body = UnsyncBoxBody<Bytes, io::Error>;
/// Is told the target of each refusal.
pub type OnRefusal = Arc<dyn Fn(Operation, &str) + Send + Sync>;

pub struct Server {
    port: u16,
    gateway: Option<Arc<Gateway>>,
    vendor: Option<Arc<Vendor>>,
    egress: Option<Egress>,
    credentials: Option<Arc<Routes>>,
}

impl Server {
    pub fn new(
        plan: &Plan,
        logins: &[Arc<HeldLogin>],
        meter: Option<Arc<Meter>>,
        records: Option<Records>,
        permits: &Permits,
        on_refusal: OnRefusal,
    ) -> Result<Self> {
        let (launch, model) = (&plan.launch, &plan.model);
        let listeners = Arc::new(Listeners::at_launch(plan));
        let dialer = Arc::new(Dialer::new(model, listeners.clone())?);
        let gateway = match meter {
            Some(meter) if !model.routes.is_empty() => {
                Some(Arc::new(Gateway::new(plan, logins, Arc::clone(&dialer), meter)))
            }
            _ => None,
        };
        let mut credentials = None;
        if let Some(records) = records {
            credentials = Some(Arc::new(Routes::new(
                plan,
                records,
                permits.clone(),
                &on_refusal,
                &listeners,
            )?));
        }
        let mut vendor = None;
        if let (Some(gateway), Some(proxy)) = (&gateway, &model.vendor) {
            let (permits, dialer, on_refusal) =
                (permits.clone(), Arc::clone(&dialer), on_refusal.clone());
            let egress = Egress { permits, dialer, on_refusal, port: launch.port };
            vendor = Some(Arc::new(Vendor::new(plan, proxy, Arc::clone(gateway), egress)?));
        }
        let mut egress = None;
        // A browser that inherits the CLI's proxy leaves out the password in its URL.
        if plan.has_egress_proxy() || vendor.is_some() {
            let permits = permits.clone();
            let is_relay = !launch.network.is_restricted();
            let dialer = if is_relay { Arc::new(dialer.for_relay()) } else { dialer };
            egress = Some(Egress { permits, dialer, on_refusal, port: launch.port });
        }
        Ok(Self { port: launch.port, gateway, vendor, egress, credentials })
    }

    /// Serves on the current runtime, until that is dropped.
    pub fn start(self, listener: std::net::TcpListener) -> Result<()> {
        let listener = listener
            .set_nonblocking(true)
            .and_then(|()| tokio::net::TcpListener::from_std(listener));
        let listener = listener.step("listen for the agent")?;
        // The keeper has its own limit by now, so the agent does not inherit this one.
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).step("read the descriptor limit")?;
        let wanted = soft.max(hard.min(2 * MAX_CONNECTIONS + RESERVED));
        let limit = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted);
        let room = (limit.saturating_sub(RESERVED) / 2).clamp(64, MAX_CONNECTIONS);
        debug!(
            port = self.port,
            gateway = self.gateway.is_some(),
            egress = self.egress.is_some(),
            max_connections = room,
            "listening for the agent"
        );
        let (server, room) = (Arc::new(self), Arc::new(Semaphore::new(room as usize)));
        tokio::spawn(async move {
            while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
                match listener.accept().await {
                    Ok((socket, _)) => {
                        tokio::spawn(Arc::clone(&server).serve(socket, permit));
                    }
                    // The connection stays queued, so trying again at once would spin.
                    Err(error) => {
                        warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_RETRY).await;
                    }
                }
            }
        });
        Ok(())
    }

    async fn serve(self: Arc<Self>, socket: tokio::net::TcpStream, permit: OwnedSemaphorePermit) {
        let _ = socket.set_nodelay(true);
        let permit = Arc::new(permit);
        serve_http(socket, |request| self.route(request, Arc::clone(&permit))).await;
    }

    async fn route(
        &self,
        request: Request<Incoming>,
        permit: Arc<OwnedSemaphorePermit>,
    ) -> Response<Body> {
        let is_ours = |it: &hyper::http::uri::Authority| {
            it.host() == "127.0.0.1" && it.port_u16() == Some(self.port)
        };
        let for_gateway = request.method() != hyper::Method::CONNECT
            && request.uri().authority().is_none_or(is_ours);
        if let Some(vendor) = &self.vendor
            && !for_gateway
            && vendor::is_from_cli(&request)
        {
            let span = egress_span(&request);
            return Arc::clone(vendor).handle(request, permit).instrument(span).await;
        }
        if let Some(routes) = &self.credentials
            && let Some(claim) = routes.claim(&request, for_gateway)
        {
            // The path may hold the token, so it is left out of the log.
            let span = info_span!(parent: None, "credentials", method = %request.method());
            return Arc::clone(routes).handle(claim, request, permit).instrument(span).await;
        }
        if self.credentials.is_some() && !for_gateway && self.egress.is_none() {
            return refuse(request, credentials::ask_for_token()).await;
        }
        match (&self.gateway, &self.egress) {
            (Some(gateway), _) if for_gateway => {
                let span = gateway_span(&request);
                gateway.handle(request).instrument(span).await
            }
            (_, Some(egress)) if !for_gateway => {
                let span = egress_span(&request);
                egress.handle(request, permit).instrument(span).await
            }
            _ => refuse(request, plain(StatusCode::NOT_FOUND, "nothing is served here")).await,
        }
    }
}

async fn serve_http<F>(stream: impl Duplex + 'static, answer: impl Fn(Request<Incoming>) -> F)
where
    F: Future<Output = Response<Body>>,
{
    let service = hyper::service::service_fn(|request| {
        let response = answer(request);
        async move { Ok::<_, Infallible>(response.await) }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    let connection = http.max_buf_size(BUFFER).serve_connection(TokioIo::new(stream), service);
    if let Err(error) = connection.with_upgrades().await {
        debug!(why = explain(&error), "a connection from the agent broke off");
    }
}

/// The query is left out, since some protocols carry the key there. The meter numbers the request.
fn gateway_span(request: &Request<Incoming>) -> Span {
    info_span!(
        parent: None,
        "gateway",
        method = %request.method(),
        path = text::clip(request.uri().path(), MAX_LOGGED_NAME),
        request = field::Empty,
    )
}

/// Of a plain request's URL, the user, the path and the query may each hold a secret.
fn egress_span(request: &Request<Incoming>) -> Span {
    info_span!(
        parent: None,
        "egress",
        method = %request.method(),
        host = request.uri().host().map(|host| text::clip(host, MAX_LOGGED_NAME)),
        port = request.uri().port_u16(),
    )
}

fn boxed(body: Incoming) -> Body {
    body.map_err(io::Error::other).boxed_unsync()
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(whole(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// The reason is in the status line too, since that is all that clients show of a failed tunnel.
fn plain(status: StatusCode, why: &str) -> Response<Body> {
    info!(status = status.as_u16(), why, "refused");
    let why = format!("stockade: {why}");
    let mut response = respond(status, "text/plain", format!("{why}\n"));
    if let Ok(phrase) = hyper::ext::ReasonPhrase::try_from(why) {
        response.extensions_mut().insert(phrase);
    }
    response
}

/// Reads a request to its end first, or a client that is still sending would see only a reset.
async fn refuse(request: Request<Incoming>, response: Response<Body>) -> Response<Body> {
    drain(boxed(request.into_body())).await;
    response
}

async fn drain(mut body: Body) {
    let read = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = tokio::time::timeout(DRAIN_TIMEOUT, read).await;
}

/// Removes the headers that concern one connection only.
fn strip_hop_headers(headers: &mut HeaderMap) {
    let lists = headers.get_all(header::CONNECTION).iter().filter_map(|list| list.to_str().ok());
    let named: Vec<_> =
        lists.flat_map(|list| list.split(',')).map(|it| it.trim().to_lowercase()).collect();
    let always = "connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding upgrade expect";
    for name in always.split(' ').chain(named.iter().map(String::as_str)) {
        headers.remove(name);
    }
}

/// An error with its causes, which is where hyper keeps the useful part.
fn explain(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
