//! The egress proxy: tunnels and plain HTTP, to the allowed hosts only. It opens no TLS.
//! Where the network is not restricted, it is there to add the password of the caller's proxy.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use stockade_keeper::record::entry::Operation;
use stockade_keeper::rules::hosts::{Reach, canonical};
use stockade_keeper::sys::net::is_own_address;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, split};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tracing::{debug, info};

use super::dial::{self, Carries, Dialer, Stream};
use super::permits::{Permits, Scope};
use super::{Body, OnRefusal, boxed, explain, plain, refuse, strip_hop_headers, whole};
use crate::plan::hosts::{self, Refusal};
use crate::plan::local::Service;
use crate::plan::upstream::Url;

const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(2);
const LINGER: Duration = Duration::from_secs(60);
/// The connections that the proxy leaves to the gateway.
const FOR_GATEWAY: usize = 32;

pub struct Egress {
    pub permits: Permits,
    pub dialer: Arc<Dialer>,
    pub on_refusal: OnRefusal,
    /// The listener's own, to which a client that ignores `NO_PROXY` asks for a tunnel.
    pub port: u16,
}

pub fn destination(request: &Request<Incoming>, scope: &Scope) -> Option<Url> {
    let uri = request.uri();
    if request.method() != Method::CONNECT {
        let takes_https = !matches!(scope, Scope::Hosts(_));
        return Url::of(uri).ok().filter(|url| !url.tls || takes_https);
    }
    let (host, port) = (uri.host()?.to_ascii_lowercase(), uri.port_u16()?);
    Some(Url { tls: true, host, port, path: String::new(), credentials: None })
}

impl Egress {
    pub async fn handle(
        &self,
        request: Request<Incoming>,
        permit: Arc<OwnedSemaphorePermit>,
    ) -> Response<Body> {
        let Some(to) = destination(&request, &self.permits.scope()) else {
            return refuse(
                request,
                plain(StatusCode::BAD_REQUEST, "use CONNECT HOST:PORT, or an http:// URL"),
            )
            .await;
        };
        // The caller's proxy would send such a request back, with the password that was added to it.
        if request.method() == Method::TRACE {
            return refuse(request, plain(StatusCode::METHOD_NOT_ALLOWED, "TRACE is refused"))
                .await;
        }
        if to.host == "127.0.0.1" && to.port == self.port {
            let own = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await;
            return tunnel(
                request,
                own.map(|it| Box::new(it) as _).map_err(|it| explain(&it)),
                permit,
            );
        }
        if let Some(refusal) = refusal_if_crowded(&permit) {
            return refuse(request, refusal).await;
        }
        let addresses = match self.decide(&to).await {
            Ok(addresses) => addresses,
            Err(refusal) => return refuse(request, self.refusal(refusal)).await,
        };
        info!(?addresses, "allowed");
        if request.method() == Method::CONNECT {
            return tunnel(request, self.dialer.tunnel(&to, addresses).await, permit);
        }
        self.pass(request, &to, addresses).await
    }

    /// Sends a request on to a host that is allowed.
    pub async fn pass(
        &self,
        request: Request<Incoming>,
        to: &Url,
        addresses: Vec<SocketAddr>,
    ) -> Response<Body> {
        self.forward(request, to, addresses)
            .await
            .unwrap_or_else(|why| plain(StatusCode::BAD_GATEWAY, &why))
    }

    /// Puts a refusal on record, and returns the response for it.
    pub fn refusal(&self, Refusal { target, why }: Refusal) -> Response<Body> {
        (self.on_refusal)(Operation::Network, &target);
        plain(StatusCode::FORBIDDEN, &why)
    }

    /// The addresses that may be dialled. The reason for a refusal ends in its remedy.
    pub async fn decide(&self, to: &Url) -> Result<Vec<SocketAddr>, Refusal> {
        let scope = self.permits.scope();
        let fence = match &*scope {
            Scope::Hosts(rules) => {
                let resolve = async || dial::resolve(&to.host).await;
                let decided = hosts::decide(rules, &to.host, to.port, resolve).await;
                return decided.map_err(|Refusal { target, why }| Refusal {
                    why: format!("{why}; the user can add --allow-host {target}"),
                    target,
                });
            }
            Scope::Fenced(fence) => Some(fence),
            Scope::Anywhere => None,
        };
        let addresses = self.look_up(to).await;
        let Some(fence) = fence else { return Ok(addresses) };
        for &address in &addresses {
            if fence.reach(address, is_own_address(address.ip()) != Ok(false)) != Reach::Allowed {
                let (host, flag) = (&to.host, Service::at(address));
                let why = format!(
                    "{host} leads to the local address {address}; the user can add --allow-local {flag}"
                );
                return Err(Refusal { target: address.to_string(), why });
            }
        }
        Ok(addresses)
    }

    /// Behind a proxy, there is often no DNS. So a name is looked up only if the connection will
    /// start from this host, where the name could lead to a local service.
    async fn look_up(&self, to: &Url) -> Vec<SocketAddr> {
        let found = match (hosts::literal(&to.host), self.dialer.proxy_for(to)) {
            (Some(address), _) => vec![address],
            (None, None) => dial::resolve(&to.host).await,
            (None, Some(_)) if matches!(*self.permits.scope(), Scope::Anywhere) => Vec::new(),
            (None, Some(proxy)) if is_on_this_host(proxy.place()).await => {
                timeout(LOOK_UP_TIMEOUT, dial::resolve(&to.host)).await.unwrap_or_default()
            }
            (None, Some(_)) => Vec::new(),
        };
        found.into_iter().map(|address| SocketAddr::new(canonical(address), to.port)).collect()
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        to: &Url,
        addresses: Vec<SocketAddr>,
    ) -> Result<Response<Body>, String> {
        let mut connection = self.dialer.http(to, Some(addresses), Carries::Nothing).await?;
        let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        let target = format!("{}{query}", request.uri().path());
        strip_hop_headers(request.headers_mut());
        connection.address(&mut request, to, &target)?;
        let mut response =
            connection.sender.send_request(request.map(boxed)).await.map_err(|it| explain(&it))?;
        debug!(status = response.status().as_u16(), "the host answered");
        strip_hop_headers(response.headers_mut());
        *response.version_mut() = hyper::Version::HTTP_11;
        Ok(response.map(boxed))
    }
}

pub fn refusal_if_crowded(permit: &OwnedSemaphorePermit) -> Option<Response<Body>> {
    if permit.semaphore().available_permits() >= FOR_GATEWAY {
        return None;
    }
    let mut response = plain(StatusCode::SERVICE_UNAVAILABLE, "too many connections are open");
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    Some(response)
}

async fn is_on_this_host(proxy: &Url) -> bool {
    let addresses = dial::resolve(&proxy.host).await;
    addresses.into_iter().any(|address| is_own_address(canonical(address)) != Ok(false))
}

fn tunnel(
    request: Request<Incoming>,
    far: Result<Stream, String>,
    permit: Arc<OwnedSemaphorePermit>,
) -> Response<Body> {
    let far = match far {
        Ok(far) => far,
        Err(why) => return plain(StatusCode::BAD_GATEWAY, &why),
    };
    tokio::spawn(async move {
        let _permit = permit;
        let Ok(near) = hyper::upgrade::on(request).await else { return };
        let ((near_in, near_out), (far_in, far_out)) = (split(TokioIo::new(near)), split(far));
        let (mut up, mut down) = (pin!(pour(near_in, far_out)), pin!(pour(far_in, near_out)));
        tokio::select! {
            ended = &mut up => linger(ended, down).await,
            ended = &mut down => linger(ended, up).await,
        }
    });
    Response::new(whole(""))
}

/// After one direction has ended cleanly, gives the other some time. A side that never answers the
/// other's close must not keep its place for good.
async fn linger(first: io::Result<()>, other: impl Future) {
    if first.is_ok() {
        let _ = timeout(LINGER, other).await;
    }
}

async fn pour(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    tokio::io::copy(&mut from, &mut to).await?;
    to.shutdown().await
}
