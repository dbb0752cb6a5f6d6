//! Where a ChatGPT workspace's requests must go. The account's backend names a regional origin and
//! a header, which Codex applies only to its vendor's own address. So the gateway applies them.

use http_body_util::{BodyExt, Limited};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::sending::{MAX_OWN_ANSWER, Sender, Unanswered};
use super::{Body, plain, whole};
use crate::plan::upstream::Url;

pub const ACCOUNT_HEADER: &str = "chatgpt-account-id";
const ROUTING_HEADER: &str = "x-openai-account-routing-override";
const UNCONSTRAINED: &str = "NO_CONSTRAINT";

pub struct Residency {
    pub url: Url,
    routing: Option<HeaderValue>,
}

#[derive(Deserialize)]
struct Answer {
    accounts: Vec<Account>,
}

#[derive(Deserialize)]
struct Account {
    id: String,
    workspace_backend_origin: Option<String>,
    account_routing_override: Option<String>,
}

impl Residency {
    /// Asks at `path` on the origin of `endpoint`, as whoever sent a request with these headers.
    /// Without a clear answer no request goes out, as in Codex itself.
    pub async fn discover(
        sender: &Sender,
        endpoint: &Url,
        path: &str,
        headers: &HeaderMap,
    ) -> Result<Self, Unanswered> {
        let unknown = |status, why: &str| Unanswered {
            was_sent: false,
            status,
            why: format!("the region of your workspace is not known: {why}"),
        };
        let mut own = HeaderMap::new();
        let names = [header::AUTHORIZATION.as_str(), header::USER_AGENT.as_str()];
        for name in names.into_iter().chain([ACCOUNT_HEADER, "originator", "x-openai-fedramp"]) {
            if let Some(value) = headers.get(name) {
                own.insert(name, value.clone());
            }
        }
        let body =
            sender.get(endpoint, path, own).await.map_err(|it| unknown(it.status, &it.why))?;
        let id = headers.get(ACCOUNT_HEADER).and_then(|id| id.to_str().ok()).unwrap_or_default();
        Self::read(&body, id, endpoint).map_err(|why| unknown(StatusCode::BAD_GATEWAY, why))
    }

    fn read(body: &[u8], id: &str, endpoint: &Url) -> Result<Self, &'static str> {
        let answer: Answer =
            serde_json::from_slice(body).or(Err("the answer lists no accounts"))?;
        let account = answer.accounts.into_iter().find(|account| account.id == id);
        let account = account.ok_or("the answer does not list it")?;
        let url =
            match account.workspace_backend_origin.as_deref().ok_or("the answer has no origin")? {
                UNCONSTRAINED => endpoint.clone(),
                origin => {
                    let is_origin =
                        |url: &Url| url.tls && url.path.is_empty() && url.credentials.is_none();
                    let origin = Url::parse(origin).ok().filter(is_origin);
                    Url {
                        path: endpoint.path.clone(),
                        ..origin.ok_or("its origin is not an HTTPS one")?
                    }
                }
            };
        let routing =
            match account.account_routing_override.as_deref().ok_or("the answer has no routing")? {
                UNCONSTRAINED => None,
                name => {
                    Some(HeaderValue::from_str(name).or(Err("its routing is no header's value"))?)
                }
            };
        Ok(Self { url, routing })
    }

    pub fn mark(&self, headers: &mut HeaderMap) {
        headers.remove(ROUTING_HEADER);
        if let Some(routing) = &self.routing {
            headers.insert(ROUTING_HEADER, routing.clone());
        }
    }
}

/// Where the list of accounts leaves an origin open, Codex takes the address that it asked. It
/// refuses the gateway's, which is not HTTPS, so it is told the `origin` that the gateway asked.
pub async fn name_origins(response: Response<Body>, origin: &Url) -> Response<Body> {
    let (head, body) = response.into_parts();
    let Ok(body) = Limited::new(body, MAX_OWN_ANSWER).collect().await else {
        return plain(StatusCode::BAD_GATEWAY, "the list of accounts broke off");
    };
    let mut body = body.to_bytes();
    if let Ok(mut answer) = serde_json::from_slice::<Value>(&body)
        && let Some(Value::Array(accounts)) = answer.get_mut("accounts")
    {
        let origins = accounts.iter_mut().filter_map(|it| it.get_mut("workspace_backend_origin"));
        for open in origins.filter(|it| **it == UNCONSTRAINED) {
            *open = origin.to_string().into();
        }
        body = answer.to_string().into();
    }
    Response::from_parts(head, whole(body))
}
