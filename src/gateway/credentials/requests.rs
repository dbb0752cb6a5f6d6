//! Decides whether an HTTP request gets a credential, and serves the registries and the named services.

use hyper::body::Bytes;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Response, StatusCode};
use percent_encoding::percent_decode;
use serde_json::Value;

use super::forward::{Answer, Call, Failure, Payload, Reach, read_whole};
use super::path::plain_path;
use super::{Routes, git_http, graphql};
use crate::gateway::{Body, drain, lock, plain};
use crate::harness::glob;
use crate::plan::credentials::routes::{Allow, Header, Purpose, Route, Source};
use crate::plan::keys::Secret;
use crate::plan::tools::definition::Downloads;
use crate::plan::upstream::Url;

/// What follows `url` in the request's path, if it lies beneath that.
fn path_beneath(url: &Url, to: &Url) -> Option<String> {
    if url.has_origin_of(to) { plain_path(url.beneath(&to.path)?) } else { None }
}

fn rule_for<'a>(route: &'a Route, call: &Call) -> Option<&'a Allow> {
    let (Purpose::Registry { allow, .. } | Purpose::Service { allow, .. }) = &route.purpose else {
        return None;
    };
    let path = path_beneath(&route.url, &call.to)?;
    if let Purpose::Registry { never, .. } = &route.purpose {
        let whole = plain_path(&call.to.path)?.to_lowercase();
        if never
            .iter()
            .any(|pattern| glob::matches(pattern, whole.trim_end_matches('/').as_ref(), None))
        {
            return None;
        }
    }
    allow.iter().find(|rule| {
        rule.methods.iter().any(|method| method == call.method.as_str())
            && rule.paths.iter().any(|pattern| glob::matches(pattern, path.as_ref(), None))
    })
}

/// Cargo's template for the address of a crate's file, as a glob for paths at `origin`.
fn glob_of_template(template: &str, origin: &Url) -> Option<String> {
    let path = template.strip_prefix(&origin.to_string()).filter(|path| path.starts_with('/'))?;
    let mut pattern = path.split('?').next()?.to_owned();
    if !template.contains('{') {
        pattern = format!("{}/*/*/download", pattern.trim_end_matches('/'));
    }
    for mark in ["{crate}", "{version}", "{sha256-checksum}"] {
        pattern = pattern.replace(mark, "*");
    }
    Some(pattern.replace("{prefix}", "**").replace("{lowerprefix}", "**"))
}

/// Several web frameworks take the parameter `_method` for the request's real method.
fn overrides_method(call: &Call, body: &[u8]) -> bool {
    let names_it = |form: &[u8]| {
        let form = percent_decode(form).decode_utf8_lossy().to_lowercase();
        form.split(['&', ';']).any(|part| {
            let name = part.trim_start_matches([' ', '+', '[', ']']).trim_start_matches("name=");
            ["_method", ".method"].iter().any(|it| name.trim_start_matches('"').starts_with(it))
        })
    };
    let is_json =
        call.headers.get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().ends_with(b"json"));
    let in_body = match serde_json::from_slice::<Value>(body) {
        Ok(document) => document.get("_method").is_some() || !is_json && names_it(body),
        Err(_) => names_it(body),
    };
    in_body || names_it(call.query.as_deref().unwrap_or_default().as_bytes())
}

impl Routes {
    pub(super) async fn answer(&self, mut call: Call) -> Response<Body> {
        let refusal = match self.dispatch(&mut call).await {
            Ok(response) => return response,
            Err(Failure::Refused(why)) => {
                self.uses.refuse(&call.target(), &why);
                plain(StatusCode::FORBIDDEN, &why)
            }
            Err(Failure::Barred(refusal)) => self.ways[call.client].egress.refusal(refusal),
            Err(Failure::Broken(why)) => plain(StatusCode::BAD_GATEWAY, &why),
        };
        drain(call.take_body()).await;
        refusal
    }

    async fn dispatch(&self, call: &mut Call) -> Answer {
        // These would have the user's proxy send its password back, or lead anywhere.
        if [Method::TRACE, Method::CONNECT].contains(&call.method) {
            return Err(Failure::Refused(format!("{} is refused", call.method)));
        }
        // The run was given a credential of its own, and may do with it what it likes.
        if call.headers.contains_key(header::AUTHORIZATION) {
            return self.send(call, Reach::Usual, &[], "").await;
        }
        let client = &self.plan.clients[call.client];
        let mut routes: Vec<_> = client.routes.iter().collect();
        routes.sort_by_key(|route| std::cmp::Reverse(route.url.path.len()));
        for &route in &routes {
            if let Some(asked) = git_http::recognise(route, call) {
                return self.serve_git(route, asked, call).await;
            } else if let Some(rule) = rule_for(route, call) {
                return self.serve(route, Some(rule), call).await;
            }
        }
        for &route in &routes {
            if call.only_reads() && self.is_download(call.client, route, &call.to).await {
                return self.serve(route, None, call).await;
            }
        }

        let covering = routes.iter().find(|route| route.url.covers(&call.to));
        let why = match covering.or(routes.first()).map(|route| &route.purpose) {
            Some(Purpose::Git { .. }) => git_http::OWN_REMOTES_ONLY.into(),
            Some(Purpose::Registry { .. }) => {
                format!("your credential for {} is used only to read packages", client.name)
            }
            _ => format!("the credential `{}` does not allow this request", client.name),
        };
        if covering.is_some() && !call.only_reads() {
            return Err(Failure::Refused(why));
        }
        self.send_without_credential(call, &why).await
    }

    async fn serve(&self, route: &Route, rule: Option<&Allow>, call: &mut Call) -> Answer {
        let mut _place = None;
        let mut body = Bytes::new();
        if call.method == Method::POST {
            _place = self.costly.acquire().await.ok();
            body = call.read_body().await?;
        }
        if overrides_method(call, &body) {
            return Err(Failure::Refused("`_method` could change what the request does".into()));
        }
        if let Some(mutations) = rule.and_then(|rule| rule.mutations.as_ref()) {
            call.check_is_unpacked()?;
            let checked = graphql::check(&call.read_body().await?, mutations);
            call.replace_body(checked.map_err(Failure::Refused)?.into());
            call.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
            call.query = None;
        }
        let (also, operation) = match &route.purpose {
            Purpose::Service { headers, .. } => (&headers[..], call.method.to_string()),
            _ => (&[][..], "read".to_owned()),
        };
        call.drop_other_headers(also);
        let credential = self.credential(call.client, route).await?;
        let response = self.send(call, Reach::Named, &credential, &operation).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.ways[call.client].logins.lock().await.remove(&route.key());
        }
        Ok(response)
    }

    async fn credential(&self, client: usize, route: &Route) -> Result<Vec<Header>, Failure> {
        let (command, header) = match &route.source {
            Source::Headers(headers) | Source::Git { headers, .. } => return Ok(headers.clone()),
            Source::Command { command, header } => (command, header),
        };
        let mut logins = self.ways[client].logins.lock().await;
        if let Some(known) = logins.get(&route.key()) {
            return Ok(vec![known.clone()]);
        }
        let printed =
            self.outside.ask(self.outside.command(command), b"").await.map_err(|why| {
                let name = &self.plan.clients[client].name;
                Failure::Refused(format!("the command of the credential `{name}` {why}"))
            })?;
        let header = header.with_secret(&Secret(printed));
        self.secrets.add(header.secrets());
        logins.insert(route.key(), header.clone());
        Ok(vec![header])
    }

    /// Whether the request is for one of the files that the registry says it keeps elsewhere on its host.
    async fn is_download(&self, client: usize, route: &Route, to: &Url) -> bool {
        let Purpose::Registry { downloads: Some(downloads), .. } = &route.purpose else {
            return false;
        };
        if !route.url.has_origin_of(to) {
            return false;
        }
        let known = &self.ways[client].downloads;
        if !lock(known).contains_key(&route.key())
            && let Some(template) = self.template_of_downloads(client, route, downloads).await
        {
            lock(known).insert(route.key(), glob_of_template(&template, &route.url));
        }
        let pattern = lock(known).get(&route.key()).cloned().flatten();
        let both = pattern.and_then(|pattern| plain_path(&pattern)).zip(plain_path(&to.path));
        both.is_some_and(|(pattern, path)| glob::matches(&pattern, path.as_ref(), None))
    }

    async fn template_of_downloads(
        &self,
        client: usize,
        route: &Route,
        downloads: &Downloads,
    ) -> Option<String> {
        let mut call = Call {
            client,
            to: Url { path: format!("{}/{}", route.url.path, downloads.file), ..route.url.clone() },
            query: None,
            method: Method::GET,
            headers: HeaderMap::new(),
            payload: Payload::Whole(Bytes::new()),
        };
        let response = self.serve(route, None, &mut call).await.ok()?;
        let document: Value =
            serde_json::from_slice(&read_whole(response.into_body()).await.ok()?).ok()?;
        Some(document.get(&downloads.key)?.as_str()?.to_owned())
    }
}
