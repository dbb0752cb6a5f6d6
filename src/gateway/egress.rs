//! The egress proxy: tunnels and plain HTTP, to the allowed hosts only. It opens no TLS.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, split};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tracing::{debug, info};

use super::dial::{self, Dialer, Stream};
use super::{Body, OnRefusal, explain, plain, refuse, strip_hop_headers, whole};
use crate::plan::hosts::{self, Rule};
use crate::plan::upstream::Url;

const LINGER: Duration = Duration::from_secs(60);
/// The connections that the proxy leaves to the gateway.
const FOR_GATEWAY: usize = 32;

pub struct Egress {
    pub rules: Vec<Rule>,
    pub dialer: Arc<Dialer>,
    pub on_refusal: OnRefusal,
    /// The listener's own, to which a client that ignores `NO_PROXY` asks for a tunnel.
    pub port: u16,
}

fn destination(request: &Request<Incoming>) -> Option<Url> {
    let uri = request.uri();
    if request.method() != Method::CONNECT {
        return Url::of(uri).ok().filter(|url| !url.tls);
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
        let Some(to) = destination(&request) else {
            return refuse(
                request,
                plain(StatusCode::BAD_REQUEST, "use CONNECT HOST:PORT, or an http:// URL"),
            )
            .await;
        };
        if to.host == "127.0.0.1" && to.port == self.port {
            let own = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await;
            return tunnel(
                request,
                own.map(|it| Box::new(it) as _).map_err(|it| explain(&it)),
                permit,
            );
        }
        if permit.semaphore().available_permits() < FOR_GATEWAY {
            let mut response =
                plain(StatusCode::SERVICE_UNAVAILABLE, "too many connections are open");
            response.headers_mut().insert(
                hyper::header::CONNECTION,
                hyper::header::HeaderValue::from_static("close"),
            );
            return refuse(request, response).await;
        }
        let resolve = async || dial::resolve(&to.host).await;
        let addresses = match hosts::decide(&self.rules, &to.host, to.port, resolve).await {
            Ok(addresses) => addresses,
            Err(hosts::Refusal { target, why }) => {
                (self.on_refusal)(&target);
                let why = format!("{why}; the user can add --allow-host {target}");
                return refuse(request, plain(StatusCode::FORBIDDEN, &why)).await;
            }
        };
        info!(?addresses, "allowed");
        if request.method() == Method::CONNECT {
            return tunnel(request, self.dialer.tunnel(&to, addresses).await, permit);
        }
        self.forward(request, &to, addresses)
            .await
            .unwrap_or_else(|why| plain(StatusCode::BAD_GATEWAY, &why))
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        to: &Url,
        addresses: Vec<SocketAddr>,
    ) -> Result<Response<Body>, String> {
        let mut connection = self.dialer.http(to, Some(addresses)).await?;
        let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        let target = format!("{}{query}", request.uri().path());
        strip_hop_headers(request.headers_mut());
        connection.address(&mut request, to, &target)?;
        let mut response =
            connection.sender.send_request(request).await.map_err(|it| explain(&it))?;
        debug!(status = response.status().as_u16(), "the host answered");
        strip_hop_headers(response.headers_mut());
        *response.version_mut() = hyper::Version::HTTP_11;
        Ok(response.map(|body| body.map_err(io::Error::other).boxed_unsync()))
    }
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
