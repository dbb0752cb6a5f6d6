//! Fetching and pushing over HTTP, for git and Git LFS. `gitprotocol-http(5)` has git's requests.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::forward::{Answer, Call, Failure, Payload, Reach, read_whole};
use super::path::plain_path;
use super::push::{self, Push};
use super::{Routes, outside};
use crate::gateway::{Body, whole};
use crate::harness::glob;
use crate::plan::credentials::routes::{Header, Purpose, Route, STAND_IN, Source};
use crate::plan::keys::Secret;
use crate::plan::upstream::Url;

pub const OWN_REMOTES_ONLY: &str = "your credential is used only for the repository's own remotes";

#[derive(Clone, Copy, PartialEq)]
pub enum Asked {
    Fetch,
    /// What a push needs beside its updates: the list of refs, and the uploads of Git LFS.
    PushHelp,
    Push,
    /// Its body says whether it is for a fetch or a push.
    LfsBatch,
}

/// The method, the path beneath the repository, and the query if it matters.
const REQUESTS: [(&str, &str, Option<&str>, Asked); 14] = [
    ("GET", "info/refs", Some("service=git-upload-pack"), Asked::Fetch),
    ("POST", "git-upload-pack", None, Asked::Fetch),
    ("GET", "HEAD", None, Asked::Fetch),
    ("GET", "objects/**", None, Asked::Fetch),
    ("GET", "info/refs", Some("service=git-receive-pack"), Asked::PushHelp),
    ("POST", "git-receive-pack", None, Asked::Push),
    ("POST", "info/lfs/objects/batch", None, Asked::LfsBatch),
    ("GET", "info/lfs/objects/**", None, Asked::Fetch),
    ("GET", "gitlab-lfs/objects/**", None, Asked::Fetch),
    ("PUT", "info/lfs/objects/**", None, Asked::PushHelp),
    ("PUT", "gitlab-lfs/objects/**", None, Asked::PushHelp),
    ("POST", "info/lfs/verify", None, Asked::PushHelp),
    ("POST", "info/lfs/objects/verify", None, Asked::PushHelp),
    ("POST", "info/lfs/locks/verify", None, Asked::PushHelp),
];

/// Written out again, since some servers also take a key in another case.
#[derive(Serialize, Deserialize)]
struct LfsBatch {
    operation: String,
    objects: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    transfers: Option<Value>,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    reference: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hash_algo: Option<Value>,
}

pub fn recognise(route: &Route, call: &Call) -> Option<Asked> {
    if !matches!(route.purpose, Purpose::Git { .. }) || !route.url.has_origin_of(&call.to) {
        return None;
    }
    // Git LFS adds `.git` to a URL that lacks it, and GitLab redirects git there.
    let rest = call.to.path.strip_prefix(&route.url.path)?;
    let rest = if route.url.path.ends_with(".git") {
        rest
    } else {
        rest.strip_prefix(".git").unwrap_or(rest)
    };
    let path = plain_path(rest.strip_prefix('/')?)?;
    let fits = |(method, pattern, query, _): &(&str, &str, Option<&str>, Asked)| {
        call.method == *method
            && call.query.as_deref() == *query
            && glob::matches(pattern, path.as_ref(), None)
    };
    REQUESTS.into_iter().find(fits).map(|(.., asked)| asked)
}

impl Routes {
    pub(super) async fn serve_git(
        &self,
        route: &Route,
        mut asked: Asked,
        call: &mut Call,
    ) -> Answer {
        let _place = self.costly.acquire().await;
        let is_batch = asked == Asked::LfsBatch;
        if is_batch {
            asked = read_lfs_batch(call).await?;
        }
        let takes_pushes = matches!(route.purpose, Purpose::Git { takes_pushes: true });
        if asked != Asked::Fetch && (self.permits.branches().is_empty() || !takes_pushes) {
            let why = if takes_pushes {
                push::NOT_ALLOWED
            } else {
                "the repository does not push to this URL"
            };
            return self.send_without_credential(call, why).await;
        }
        call.drop_other_headers(&[]);
        if asked == Asked::Push {
            return self.push_over_http(route, call).await;
        }
        if call.method == Method::POST {
            call.read_body().await?;
        }
        let operation = if asked == Asked::Fetch { "fetch" } else { "push" };
        let response = self.send_as_git(route, call, operation).await?;
        if is_batch && response.status().is_success() {
            without_tokens(route, response).await
        } else {
            Ok(response)
        }
    }

    async fn push_over_http(&self, route: &Route, call: &mut Call) -> Answer {
        call.check_is_unpacked()?;
        call.headers.remove("git-protocol");
        let (mut rest, mut start) = (call.take_body(), Vec::new());
        let mut push = loop {
            if let Some(push) = Push::parse(&start, &route.url.path).map_err(Failure::Refused)? {
                break push;
            }
            let Some(Ok(frame)) = rest.frame().await else {
                return Err(Failure::Broken("the push broke off".into()));
            };
            start.extend(frame.into_data().unwrap_or_default());
        };
        if let Err(report) = self.judge_push(&push, &route.url.authority()).await {
            // Git reads no answer before it has sent everything.
            while let Some(Ok(_)) = rest.frame().await {}
            let mut response = Response::new(whole(report));
            let kind = HeaderValue::from_static("application/x-git-receive-pack-result");
            response.headers_mut().insert(header::CONTENT_TYPE, kind);
            return Ok(response);
        }

        call.payload = Payload::Stream(Rejoined { start: Some(start.into()), rest }.boxed_unsync());
        let (name, host) = (&self.plan.clients[call.client].name, route.url.authority());
        let first = self.uses.add_refs(name, &host, &push.updates).map_err(Failure::Refused)?;
        let (head, body) = self.send_as_git(route, call, "push").await?.into_parts();
        let answer = read_whole(body).await?;
        push.read_report(&answer);
        self.uses.update_refs(name, &host, first, &push.updates);
        Ok(Response::from_parts(head, whole(answer)))
    }

    /// As git does, it asks the user's helpers only once the server wants a password. The run's git
    /// never sees that demand, since it would then ask on the agent's terminal.
    async fn send_as_git(&self, route: &Route, call: &mut Call, operation: &str) -> Answer {
        let Source::Git { headers, url, settings } = &route.source else {
            return Err(Failure::Refused(OWN_REMOTES_ONLY.into()));
        };
        let logins = &self.ways[call.client].logins;
        let with = |login: Option<Header>| headers.iter().cloned().chain(login).collect::<Vec<_>>();
        let known = logins.lock().await.get(&route.key()).cloned();
        let mut response = self.send(call, Reach::Named, &with(known.clone()), operation).await?;
        if response.status() == StatusCode::UNAUTHORIZED
            && matches!(call.payload, Payload::Whole(_))
        {
            // Held meanwhile, so that requests which come together ask the helpers once.
            let mut logins = logins.lock().await;
            let is_new =
                |login: &&Header| known.as_ref().is_none_or(|known| known.value != login.value);
            let login = match logins.get(&route.key()).filter(is_new) {
                Some(login) => login.clone(),
                None => self.ask_git(url, settings).await?,
            };
            logins.insert(route.key(), login.clone());
            drop(logins);
            response = self.send(call, Reach::Named, &with(Some(login)), operation).await?;
        }
        if response.status() == StatusCode::UNAUTHORIZED {
            return Err(Failure::Refused(format!("{} turned your credential down", route.url)));
        }
        Ok(response)
    }

    /// This git reads no repository, and none of the user's settings but those given.
    async fn ask_git(
        &self,
        url: &Secret,
        settings: &[(String, Secret)],
    ) -> Result<Header, Failure> {
        let mut command = self.outside.command(&["git", "credential", "fill"]);
        command.env("GIT_DIR", "/dev/null").env("GIT_CONFIG_GLOBAL", "/dev/null");
        command
            .env_remove("GIT_CONFIG_PARAMETERS")
            .env("GIT_CONFIG_COUNT", settings.len().to_string());
        for (number, (name, value)) in settings.iter().enumerate() {
            command.env(format!("GIT_CONFIG_KEY_{number}"), name);
            let mut value = value.0.clone();
            if name.ends_with(".helper")
                && let Some(line) = value.strip_prefix('!')
            {
                value =
                    format!("!{}", outside::by_variable(&mut command, &number.to_string(), line));
            }
            command.env(format!("GIT_CONFIG_VALUE_{number}"), value);
        }
        command.env("GIT_TERMINAL_PROMPT", "0").env("GCM_INTERACTIVE", "never");
        let failed = |why: &str| {
            Failure::Refused(format!(
                "your credential helper {why}; run `git fetch` once outside stockade to log in"
            ))
        };
        let question = format!("url={}\n\n", url.0);
        let answer =
            self.outside.ask(command, question.as_bytes()).await.map_err(|why| failed(&why))?;
        let field = |name: &str| answer.lines().find_map(|line| line.strip_prefix(name));
        let (user, password) =
            field("username=").zip(field("password=")).ok_or_else(|| failed("gave no password"))?;
        let login = Header::basic(user, password);
        self.secrets.add(login.secrets());
        Ok(login)
    }
}

async fn read_lfs_batch(call: &mut Call) -> Result<Asked, Failure> {
    call.check_is_unpacked()?;
    let unreadable = |_| Failure::Refused("it is not a request of Git LFS's".into());
    let batch: LfsBatch = serde_json::from_slice(&call.read_body().await?).map_err(unreadable)?;
    call.replace_body(serde_json::to_vec(&batch).map_err(unreadable)?.into());
    call.headers
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/vnd.git-lfs+json"));
    Ok(if batch.operation == "download" { Asked::Fetch } else { Asked::PushHelp })
}

/// GitLab answers with a new token, which can do more than was asked. The transfers come here again,
/// and get the user's credential as far as they may.
async fn without_tokens(route: &Route, response: Response<Body>) -> Answer {
    let (mut head, body) = response.into_parts();
    let mut batch: Value = serde_json::from_slice(&read_whole(body).await?)
        .map_err(|_| Failure::Broken("the server's answer to Git LFS is not JSON".into()))?;
    let objects = batch.get_mut("objects").and_then(Value::as_array_mut).into_iter().flatten();
    let actions = objects.filter_map(|object| object.get_mut("actions")?.as_object_mut());
    for action in actions.flat_map(|actions| actions.values_mut()) {
        let href = action["href"].as_str().and_then(|it| Url::of(&it.parse().ok()?).ok());
        let is_ours = href.is_some_and(|href| {
            href.has_origin_of(&route.url) && href.path.starts_with(&route.url.path)
        });
        for (name, value) in
            action.get_mut("header").and_then(Value::as_object_mut).into_iter().flatten()
        {
            let is_login = value.as_str().is_some_and(|it| it.starts_with("Basic "));
            if name.eq_ignore_ascii_case("authorization") && (is_ours || is_login) {
                *value = format!("Bearer {STAND_IN}").into();
            }
        }
    }
    head.headers.remove(header::CONTENT_LENGTH);
    Ok(Response::from_parts(head, whole(batch.to_string())))
}

/// A body whose start has been read already.
struct Rejoined {
    start: Option<Bytes>,
    rest: Body,
}

impl hyper::body::Body for Rejoined {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.start.take() {
            Some(start) => Poll::Ready(Some(Ok(Frame::data(start)))),
            None => Pin::new(&mut self.rest).poll_frame(context),
        }
    }
}
