//! Connections from the supervisor to the outside, through the caller's proxy if there is one.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_socks::tcp::Socks5Stream;
use tracing::debug;

use super::listeners::Listeners;
use super::{BUFFER, Body, explain, tls};
use crate::error::Result;
use crate::plan::hosts::bare;
use crate::plan::model::Model;
use crate::plan::upstream::{Login, Proxy, Upstream, Url};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How many of a host's addresses are tried.
const MAX_ADDRESSES: u32 = 16;
/// The head start that each of a host's addresses has over the next.
const STAGGER: Duration = Duration::from_millis(200);

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub type Stream = Box<dyn Duplex>;

pub struct Dialer {
    upstream: Upstream,
    tls: Option<TlsConnector>,
    /// Whether a request for an `https` URL goes to the proxy as it is, as its client sent it.
    is_relay: bool,
    listeners: Arc<Listeners>,
}

/// Whether a request carries a secret of the user's.
#[derive(Clone, Copy, PartialEq)]
pub enum Carries {
    Secret,
    Nothing,
}

/// An HTTP connection that leads to one origin.
pub struct Connection {
    pub sender: SendRequest<Body>,
    /// The proxy that takes the requests as they are, in place of the origin.
    forwarder: Option<Url>,
}

pub async fn resolve(host: &str) -> Vec<IpAddr> {
    if let Ok(address) = bare(host).parse() {
        return vec![address];
    }
    let found = timeout(CONNECT_TIMEOUT, tokio::net::lookup_host((host, 0))).await;
    found.into_iter().flatten().flatten().map(|found| found.ip()).collect()
}

/// Connects to whichever address answers first. Without `addresses`, the host is looked up.
async fn connect(
    to: &Url,
    addresses: Option<Vec<SocketAddr>>,
    guard: Option<&Arc<Listeners>>,
) -> io::Result<Stream> {
    let addresses = match addresses {
        Some(addresses) => addresses,
        None => resolve(&to.host).await.into_iter().map(|ip| (ip, to.port).into()).collect(),
    };
    debug!(host = to.host, ?addresses, "connecting");
    let mut attempts = JoinSet::new();
    for (turn, address) in (0..MAX_ADDRESSES).zip(addresses) {
        let wait = if address.ip().is_loopback() { Duration::ZERO } else { STAGGER * turn };
        let guard = guard.filter(|_| !to.tls).cloned();
        attempts.spawn(async move {
            if !wait.is_zero() {
                sleep(wait).await;
            }
            match guard {
                Some(listeners) => listeners.connect(address).await,
                None => TcpStream::connect(address).await,
            }
        });
    }
    let mut failure = io::Error::other(format!("{} has no address", to.host));
    while let Some(attempt) = attempts.join_next().await {
        match attempt? {
            Ok(socket) => return socket.set_nodelay(true).map(|()| Box::new(socket) as _),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn handshake<B>(stream: Stream) -> io::Result<SendRequest<B>>
where
    B: hyper::body::Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
        + Send
        + 'static,
{
    let started = http1::Builder::new().max_buf_size(BUFFER).handshake(TokioIo::new(stream)).await;
    let (sender, connection) = started.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

fn authorize<B>(request: &mut Request<B>, proxy: &Url) {
    if let Some(Ok(value)) = proxy.credentials.as_ref().map(|it| HeaderValue::from_str(&it.0)) {
        request.headers_mut().insert(header::PROXY_AUTHORIZATION, value);
    }
}

async fn with_timeout<T>(
    to: &Url,
    attempt: impl Future<Output = io::Result<T>>,
) -> Result<T, String> {
    let result =
        timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    result.map_err(|error| format!("cannot reach {}: {}", to.authority(), explain(&error)))
}

impl Dialer {
    pub fn new(model: &Model, listeners: Arc<Listeners>) -> Result<Self> {
        let needs_tls = model.upstream.has_tls_proxy() || model.routes.iter().any(|it| it.url.tls);
        let mut tls = None;
        if needs_tls {
            tls = Some(tls::connector(tls::named_roots(&model.upstream.ca_files)?)?);
        }
        Ok(Self::with(model.cli_upstream.clone(), tls, listeners))
    }

    pub fn with(upstream: Upstream, tls: Option<TlsConnector>, listeners: Arc<Listeners>) -> Self {
        Self { upstream, tls, is_relay: false, listeners }
    }

    /// For standing between the agent and the caller's proxy, only to add the password.
    pub fn for_relay(&self) -> Self {
        Self {
            upstream: self.upstream.for_relay(),
            tls: self.tls.clone(),
            is_relay: true,
            listeners: self.listeners.clone(),
        }
    }

    pub fn proxy_for(&self, to: &Url) -> Option<Proxy> {
        self.upstream.proxy_for(to).ok().flatten()
    }

    async fn secure(&self, stream: Stream, to: &Url) -> io::Result<Stream> {
        if !to.tls {
            return Ok(stream);
        }
        let name = ServerName::try_from(bare(&to.host).to_owned()).map_err(io::Error::other)?;
        let connector = self.tls.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        Ok(Box::new(connector.connect(name, stream).await?))
    }

    async fn reach_proxy(&self, proxy: &Url) -> io::Result<Stream> {
        debug!(%proxy, "going through the caller's proxy");
        let reached =
            async { self.secure(connect(proxy, None, Some(&self.listeners)).await?, proxy).await }
                .await;
        reached.map_err(|error| io::Error::other(format!("the proxy {proxy}: {error}")))
    }

    async fn bytes_to(
        &self,
        to: &Url,
        addresses: Option<Vec<SocketAddr>>,
        carries: Carries,
    ) -> io::Result<Stream> {
        match self.upstream.proxy_for(to).map_err(io::Error::other)? {
            None => {
                connect(to, addresses, (carries == Carries::Secret).then_some(&self.listeners))
                    .await
            }
            Some(Proxy::Http(proxy)) => self.through_http(&proxy, to).await,
            Some(Proxy::Socks5 { at, login }) => self.through_socks(&at, login, to).await,
        }
    }

    async fn through_socks(&self, at: &Url, login: Option<Login>, to: &Url) -> io::Result<Stream> {
        let (proxy, target) = (self.reach_proxy(at).await?, (bare(&to.host), to.port));
        let connected = match login {
            Some(Login { user, password }) => {
                Socks5Stream::connect_with_password_and_socket(proxy, target, &user.0, &password.0)
                    .await
            }
            None => Socks5Stream::connect_with_socket(proxy, target).await,
        };
        let failure = |error| io::Error::other(format!("the proxy {}: {error}", at.authority()));
        Ok(connected.map_err(failure)?.into_inner())
    }

    async fn through_http(&self, proxy: &Url, to: &Url) -> io::Result<Stream> {
        let target = format!("{}:{}", to.host, to.port);
        let request = Request::connect(&target).header(header::HOST, &target).body(String::new());
        let mut request = request.map_err(io::Error::other)?;
        authorize(&mut request, proxy);
        let mut sender = handshake(self.reach_proxy(proxy).await?).await?;
        let response: Response<_> = sender.send_request(request).await.map_err(io::Error::other)?;
        if !response.status().is_success() {
            return Err(io::Error::other(format!(
                "the proxy {proxy} answered {}",
                response.status()
            )));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(io::Error::other)?)))
    }

    /// A tunnel, whose content is the two ends' own business.
    pub async fn tunnel(&self, to: &Url, addresses: Vec<SocketAddr>) -> Result<Stream, String> {
        with_timeout(to, self.bytes_to(to, Some(addresses), Carries::Nothing)).await
    }

    pub async fn http(
        &self,
        to: &Url,
        addresses: Option<Vec<SocketAddr>>,
        carries: Carries,
    ) -> Result<Connection, String> {
        // TLS goes through a tunnel, so only plain requests are handed to the proxy.
        let forwarder = match self.upstream.proxy_for(to)? {
            Some(Proxy::Http(proxy)) if !to.tls || self.is_relay => Some(proxy),
            _ => None,
        };
        let sender = with_timeout(to, async {
            let stream = match &forwarder {
                Some(proxy) => self.reach_proxy(proxy).await?,
                None => self.secure(self.bytes_to(to, addresses, carries).await?, to).await?,
            };
            handshake(stream).await
        });
        Ok(Connection { sender: sender.await?, forwarder })
    }
}

impl Connection {
    /// Addresses a request to `target`, a path with its query, at the origin.
    pub fn address<B>(
        &self,
        request: &mut Request<B>,
        to: &Url,
        target: &str,
    ) -> Result<(), String> {
        let origin = if self.forwarder.is_some() { to.to_string() } else { String::new() };
        *request.uri_mut() =
            format!("{origin}{target}").parse().map_err(|error| explain(&error))?;
        *request.version_mut() = hyper::Version::HTTP_11;
        let host = HeaderValue::from_str(&to.authority()).map_err(|error| explain(&error))?;
        request.headers_mut().insert(header::HOST, host);
        if let Some(proxy) = &self.forwarder {
            authorize(request, proxy);
        }
        Ok(())
    }
}
