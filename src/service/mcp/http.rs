//! The operator's tools over streamable HTTP on loopback, behind the operator's token.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::json;

use super::Server;
use super::tools::Set;
use crate::error::{Code, Context, Error, Result};
use crate::input;
use crate::plan::options::parse_contract;
use crate::service::client::Client;
use crate::service::rpc::{MAX_DEPTH, MAX_MESSAGE};
use crate::service::{Service, lock, unauthorized};
use crate::session::token::Token;

const CONTRACT: &str = "x-axm-write-contract";
const SESSION: &str = "mcp-session-id";

type Body = BoxBody<Bytes, Infallible>;

/// The contract that a request's runs may not exceed, resolved.
#[derive(Clone)]
struct Ceiling(String);

pub fn ceiling(request: &hyper::http::request::Parts) -> Option<String> {
    request.extensions.get::<Ceiling>().map(|ceiling| ceiling.0.clone())
}

struct Endpoint {
    service: Arc<Service>,
    address: SocketAddr,
    mcp: StreamableHttpService<Server, LocalSessionManager>,
    sessions: Arc<LocalSessionManager>,
    /// By MCP session: the header as it was first sent, and its contract.
    bound: Mutex<HashMap<HeaderValue, (HeaderValue, Ceiling)>>,
}

pub fn serve(listener: TcpListener, service: Arc<Service>) -> Result<()> {
    let runtime = crate::runtime::event_loop().step("start the event loop")?;
    let server = Server {
        set: Set::Operator,
        client: Arc::new(Client::Operator(Arc::clone(&service))),
        spills: None,
    };
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_max_request_body_bytes(MAX_MESSAGE);
    let served: std::io::Result<()> = runtime.block_on(async {
        let sessions = Arc::<LocalSessionManager>::default();
        let mcp =
            StreamableHttpService::new(move || Ok(server.clone()), Arc::clone(&sessions), config);
        let endpoint = Arc::new(Endpoint {
            service,
            address: listener.local_addr()?,
            mcp,
            sessions,
            bound: Mutex::default(),
        });
        let listener = listener
            .set_nonblocking(true)
            .and_then(|()| tokio::net::TcpListener::from_std(listener))?;
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(crate::service::tail::POLL).await;
                continue;
            };
            let (endpoint, _) = (Arc::clone(&endpoint), socket.set_nodelay(true));
            let answer = hyper::service::service_fn(move |request| {
                let endpoint = Arc::clone(&endpoint);
                async move {
                    Ok::<_, Infallible>(endpoint.answer(request).await.unwrap_or_else(failure))
                }
            });
            let mut http = hyper::server::conn::http1::Builder::new();
            let http = http.timer(hyper_util::rt::TokioTimer::new()).max_buf_size(2 << 20);
            tokio::spawn(http.serve_connection(TokioIo::new(socket), answer));
        }
    });
    served.step("serve HTTP")
}

fn failure((status, error): (StatusCode, Error)) -> Response<Body> {
    let detail = (error.code != Code::Unauthorized).then(|| json!({"message": error.message}));
    let body = json!({"jsonrpc": "2.0", "id": null, "error": {"code": -32000, "message": error.code, "data": detail}});
    let mut response = Response::new(Full::from(body.to_string()).boxed());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

impl Endpoint {
    /// A web page can reach loopback too, under a name of its own or from another origin.
    fn is_ours(&self, authority: &str) -> bool {
        authority == self.address.to_string()
            || authority == format!("localhost:{}", self.address.port())
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, (StatusCode, Error)> {
        let (mut head, body) = request.into_parts();
        let get = |name| {
            head.headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default())
        };
        let from_here = get(header::ORIGIN)
            .is_none_or(|it| it.strip_prefix("http://").is_some_and(|it| self.is_ours(it)));
        if !from_here || !get(header::HOST).is_some_and(|host| self.is_ours(host)) {
            return Err((StatusCode::FORBIDDEN, unauthorized()));
        }
        let bearer = get(header::AUTHORIZATION)
            .and_then(|it| it.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        if !self.service.is_operator(&Token(bearer.map_or("", |(_, token)| token.trim()).into())) {
            return Err((StatusCode::UNAUTHORIZED, unauthorized()));
        }
        let too_large = |error| (StatusCode::PAYLOAD_TOO_LARGE, error);
        let bytes = Limited::new(body, MAX_MESSAGE).collect().await.map(|body| body.to_bytes());
        let bytes = bytes
            .map_err(|_| too_large(Code::LimitExceeded.error("a message is at most 16 MiB", "")))?;
        input::check_depth(&bytes, MAX_DEPTH, "the message").map_err(too_large)?;

        let session = head.headers.get(SESSION).cloned();
        let binding = self
            .binding(session.as_ref(), &head.headers)
            .map_err(|error| (StatusCode::BAD_REQUEST, error))?;
        if let Some((_, ceiling)) = &binding {
            head.extensions.insert(ceiling.clone());
        }
        let response = self.mcp.handle(Request::from_parts(head, Full::new(bytes))).await;
        let session = session.or(response.headers().get(SESSION).cloned());
        if let Some((session, binding)) = session.zip(binding) {
            let open = self.sessions.sessions.read().await;
            let mut bound = lock(&self.bound);
            bound.entry(session).or_insert(binding);
            if bound.len() > open.len() {
                bound.retain(|id, _| id.to_str().is_ok_and(|id| open.contains_key(id)));
            }
        }
        Ok(response)
    }

    /// A session keeps the first contract that it is sent, whatever later requests say or leave out.
    fn binding(
        &self,
        session: Option<&HeaderValue>,
        headers: &hyper::HeaderMap,
    ) -> Result<Option<(HeaderValue, Ceiling)>> {
        let bound = lock(&self.bound);
        let refuse = |what| Err(Code::InvalidWriteContract.error(what, ""));
        match (
            session.and_then(|session| bound.get(session)),
            &headers.get_all(CONTRACT).iter().collect::<Vec<_>>()[..],
        ) {
            (known, []) => Ok(known.cloned()),
            (Some(known), [sent]) if known.0 == **sent => Ok(Some(known.clone())),
            (Some(_), _) => refuse("this MCP session is bound to another contract"),
            (None, [sent]) => {
                let document =
                    parse_contract(sent.as_bytes(), "X-AXM-Write-Contract", &self.service.host)?;
                document.check_protections(&self.service.host.home)?;
                Ok(Some(((*sent).clone(), Ceiling(document.resolved().to_string()))))
            }
            (None, _) => refuse("X-AXM-Write-Contract is given twice"),
        }
    }
}
