//! Uses the user's credentials for the run, and never shows them to it. A tool sends its requests
//! here, and those that the plan allows go on with the credential added.

pub mod certificate;
mod forward;
mod git_http;
mod graphql;
pub mod helper;
mod mask;
mod outside;
pub mod packets;
mod path;
mod push;
mod requests;
mod sign;
mod ssh;
pub mod uses;

use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;
use tracing::{Instrument, debug};

use self::forward::{Call, Way};
use self::mask::Secrets;
use self::outside::Programs;
use self::uses::Uses;
use super::dial::{Dialer, Stream};
use super::egress::{self, Egress};
use super::listeners::Listeners;
use super::permits::{Permits, Scope};
use super::{Body, OnRefusal, egress_span, plain, refuse, serve_http, tls, whole};
use crate::error::Result;
use crate::plan::Plan;
use crate::plan::credentials::routes::{ADDRESS_PREFIX, Credentials};
use crate::plan::keys::split_scheme;
use crate::plan::upstream::Url;

/// How many requests may hold a whole body in memory, or run one of the user's programs, at once.
const MAX_COSTLY: usize = 16;
const MAX_OVER_SSH: usize = 32;

type Permit = Arc<OwnedSemaphorePermit>;

pub struct Routes {
    plan: Credentials,
    /// One for each of the plan's clients.
    ways: Vec<Way>,
    permits: Permits,
    port: u16,
    /// `None` if no route has TLS.
    acceptor: Option<TlsAcceptor>,
    outside: Programs,
    secrets: Secrets,
    uses: Arc<Uses>,
    costly: Semaphore,
    over_ssh: Semaphore,
}

/// Where the routes keep what they learn and do.
pub struct Records {
    pub uses: Arc<Uses>,
    /// A directory that the agent cannot reach, for files that the user's programs need.
    pub scratch: PathBuf,
}

/// What a request that has the run's token asks for.
pub enum Claim {
    Proxy { client: usize },
    Address { client: usize, route: usize, rest: String },
    Helper,
}

impl Routes {
    pub fn new(
        plan: &Plan,
        records: Records,
        permits: Permits,
        on_refusal: &OnRefusal,
        listeners: &Arc<Listeners>,
    ) -> Result<Self> {
        let (credentials, port) = (plan.credentials.clone(), plan.launch.port);
        let mut upstream = plan.model.upstream.clone();
        upstream.ca_files.extend(credentials.ca_files.iter().cloned());
        let upstreams = credentials.clients.iter().map(|it| upstream.with_proxy(it.proxy.as_ref()));
        let upstreams: Vec<_> = upstreams.collect();

        let (mut acceptor, mut connector) = (None, None);
        let has_tls = credentials.routes().any(|route| route.url.tls);
        if has_tls || upstreams.iter().any(|upstream| upstream.has_tls_proxy()) {
            let named = tls::named_roots(&upstream.ca_files)?;
            if has_tls {
                acceptor = Some(certificate::make(plan, &named)?);
            }
            connector = Some(tls::connector(named)?);
        }
        let way = |upstream| {
            let dialer = Arc::new(Dialer::with(upstream, connector.clone(), listeners.clone()));
            Way::new(Egress {
                permits: permits.clone(),
                dialer,
                on_refusal: on_refusal.clone(),
                port,
            })
        };
        Ok(Self {
            ways: upstreams.into_iter().map(way).collect(),
            permits,
            port,
            acceptor,
            outside: Programs::new(&credentials, records.scratch),
            secrets: Secrets::new(credentials.secrets()),
            uses: records.uses,
            costly: Semaphore::new(MAX_COSTLY),
            over_ssh: Semaphore::new(MAX_OVER_SSH),
            plan: credentials,
        })
    }

    /// `None` if the request is not for the routes, or lacks the token.
    pub fn claim(&self, request: &Request<Incoming>, is_for_own_port: bool) -> Option<Claim> {
        let is_token = |text: &str| bool::from(text.as_bytes().ct_eq(self.plan.token.0.as_bytes()));
        let number = |text: &str, count: usize| text.parse().ok().filter(|&number| number < count);
        if !is_for_own_port {
            let given = request.headers().get(header::PROXY_AUTHORIZATION)?.to_str().ok()?;
            let pair =
                String::from_utf8(BASE64_STANDARD.decode(split_scheme(given).1).ok()?).ok()?;
            let (client, _) = pair.split_once(':').filter(|(_, token)| is_token(token))?;
            return Some(Claim::Proxy { client: number(client, self.ways.len())? });
        }
        let path = request.uri().path().strip_prefix(ADDRESS_PREFIX)?;
        let (_, path) = path.split_once('/').filter(|(token, _)| is_token(token))?;
        if path == helper::PATH {
            return Some(Claim::Helper);
        }
        let (client, path) = path.split_once('/')?;
        let client = number(client, self.ways.len())?;
        let (route, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        let route = number(route, self.plan.clients[client].routes.len())?;
        Some(Claim::Address { client, route, rest: rest.into() })
    }

    pub async fn handle(
        self: Arc<Self>,
        claim: Claim,
        request: Request<Incoming>,
        permit: Permit,
    ) -> Response<Body> {
        match claim {
            Claim::Helper => self.start_helper(request, permit),
            Claim::Proxy { client } => self.proxy(client, request, permit).await,
            Claim::Address { client, route, rest } => {
                let url = &self.plan.clients[client].routes[route].url;
                let to = Url { path: format!("{}{rest}", url.path), ..url.clone() };
                let mut response = self.answer(Call::new(client, to.clone(), request)).await;
                let address = self.plan.address(self.port, client, route);
                forward::redirect_to_address(response.headers_mut(), url, &address);
                response
            }
        }
    }

    /// A request for a host that has no route is treated as the egress proxy treats any.
    async fn proxy(
        self: Arc<Self>,
        client: usize,
        request: Request<Incoming>,
        permit: Permit,
    ) -> Response<Body> {
        let is_tunnel = request.method() == Method::CONNECT;
        let routed = egress::destination(&request, &Scope::Anywhere).and_then(|to| {
            let mut urls = self.plan.clients[client].routes.iter().map(|route| &route.url);
            let fits = |url: &&Url| {
                (&url.host, url.port) == (&to.host, to.port) && (is_tunnel || url.tls == to.tls)
            };
            urls.find(fits).cloned()
        });
        let Some(origin) = routed else {
            let span = egress_span(&request);
            return self.ways[client].egress.handle(request, permit).instrument(span).await;
        };
        if !is_tunnel {
            return self.answer_at(client, &origin, request).await;
        }
        if let Some(refusal) = egress::refusal_if_crowded(&permit) {
            return refuse(request, refusal).await;
        }
        tokio::spawn(async move {
            let _permit = permit;
            if let Err(error) = self.open_tunnel(client, origin, request).await {
                debug!(%error, "a tool's tunnel broke off");
            }
        });
        Response::new(whole(""))
    }

    /// Stands at the far end of the tunnel. Whatever host a request in it names, it goes to `origin`.
    async fn open_tunnel(
        self: Arc<Self>,
        client: usize,
        origin: Url,
        request: Request<Incoming>,
    ) -> std::io::Result<()> {
        let upgraded = hyper::upgrade::on(request).await.map_err(std::io::Error::other)?;
        let mut stream: Stream = Box::new(TokioIo::new(upgraded));
        if origin.tls
            && let Some(acceptor) = &self.acceptor
        {
            stream = Box::new(acceptor.accept(stream).await?);
        }
        serve_http(stream, |request| self.answer_at(client, &origin, request)).await;
        Ok(())
    }

    async fn answer_at(
        &self,
        client: usize,
        origin: &Url,
        request: Request<Incoming>,
    ) -> Response<Body> {
        let to = Url { path: request.uri().path().into(), ..origin.clone() };
        self.answer(Call::new(client, to, request)).await
    }
}

/// For a tool that waits to be asked before it sends the password that its proxy's URL holds.
pub fn ask_for_token() -> Response<Body> {
    let mut response =
        plain(StatusCode::PROXY_AUTHENTICATION_REQUIRED, "the run's token is needed");
    let challenge = HeaderValue::from_static("Basic realm=\"stockade\"");
    response.headers_mut().insert(header::PROXY_AUTHENTICATE, challenge);
    response
}
