//! What the plan says of credentials, for the supervisor to carry out.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::plan::git::accepted::Marks;
use crate::plan::keys::{Secret, split_scheme};
use crate::plan::outside::Outside;
use crate::plan::tools::definition::Downloads;
use crate::plan::tools::secrets::is_secret_name;
use crate::plan::upstream::Url;

/// How the path of a route's own address starts.
pub const ADDRESS_PREFIX: &str = "/credential/";
/// Stands for the secret in the header of a named credential.
pub const SECRET_MARK: &str = "{secret}";
/// What a tool gets that will not start without a token.
pub const STAND_IN: &str = "stockade-stand-in";

#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// Shows that a request comes from this run. Any user can connect to a loopback port.
    pub token: Secret,
    pub clients: Vec<Client>,
    pub ssh: Option<Ssh>,
    pub signing: Option<Signing>,
    /// The globs of `--allow-push`.
    pub branches: Vec<String>,
    /// Where the commits of a push are looked for.
    pub objects: Option<PathBuf>,
    /// The authorities that the user's tools trust beside the system's.
    pub ca_files: Vec<PathBuf>,
    /// Where the user's programs run.
    pub outside: Outside,
    /// What the launch has to record of the repository's remotes.
    pub marks: Marks,
}

/// A tool, and the places at which its requests get a credential.
#[derive(Clone, Debug)]
pub struct Client {
    pub name: String,
    /// The proxy that the tool's own settings name.
    pub proxy: Option<Secret>,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug)]
pub struct Route {
    /// The credential goes to this path and beneath it.
    pub url: Url,
    pub purpose: Purpose,
    pub source: Source,
}

#[derive(Clone, Debug)]
pub enum Purpose {
    Git { takes_pushes: bool },
    Registry { allow: Vec<Allow>, never: Vec<String>, downloads: Option<Downloads> },
    Service { allow: Vec<Allow>, headers: Vec<String> },
}

/// Requests that get the credential.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Allow {
    /// Such as `GET`.
    pub methods: Vec<String>,
    /// Globs for the path beneath the URL, without its first slash.
    pub paths: Vec<String>,
    /// The requests are GraphQL. Any query passes, and only these mutations.
    pub mutations: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub enum Source {
    Headers(Vec<Header>),
    /// The command prints what stands for `{secret}` in the header's value.
    Command {
        command: Vec<String>,
        header: Header,
    },
    /// The headers always go. If the server wants more, `git credential` is asked about `url`.
    Git {
        headers: Vec<Header>,
        url: Secret,
        settings: Vec<(String, Secret)>,
    },
}

#[derive(Clone, Debug)]
pub struct Header {
    pub name: String,
    pub value: Secret,
}

#[derive(Clone, Debug)]
pub struct Ssh {
    /// A line of shell, as in `core.sshCommand`.
    pub command: String,
    pub remotes: Vec<SshRemote>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SshRemote {
    /// `HOST` or `USER@HOST`.
    pub destination: String,
    pub port: Option<u16>,
    pub path: String,
    pub takes_pushes: bool,
}

#[derive(Clone, Debug)]
pub struct Signing {
    pub format: SignatureFormat,
    pub program: String,
    /// The values of `user.signingKey`, with whole paths. For gpg, also each `<address>` of the user's.
    pub keys: Vec<String>,
    /// What `~` stands for in a key's path.
    pub home: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignatureFormat {
    Openpgp,
    Ssh,
    X509,
}

/// A use that the run may make of a credential, as `--dry-run` shows it.
#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offered {
    pub name: String,
    pub host: Option<String>,
    pub operation: &'static str,
}

impl Route {
    /// Tells it from a client's other routes.
    pub fn key(&self) -> String {
        format!("{}{}", self.url, self.url.path)
    }
}

impl Header {
    /// This header with `secret` in place of its mark.
    pub fn with_secret(&self, secret: &Secret) -> Self {
        Self {
            name: self.name.clone(),
            value: Secret(self.value.0.replace(SECRET_MARK, secret.0.trim())),
        }
    }

    pub fn authorization(value: String) -> Self {
        Self { name: "authorization".into(), value: Secret(value) }
    }

    pub fn basic(user: &str, password: &str) -> Self {
        Self::authorization(format!(
            "Basic {}",
            BASE64_STANDARD.encode(format!("{user}:{password}"))
        ))
    }

    /// Each form in which a server could quote the secret.
    pub fn secrets(&self) -> Vec<String> {
        // Users add plain headers too, whose values may well be in a package.
        let name = self.name.to_lowercase();
        if !name.contains("auth")
            && !is_secret_name(&name)
            && !self.value.0.contains(char::is_numeric)
        {
            return Vec::new();
        }
        let (scheme, credential) = split_scheme(&self.value.0);
        let mut forms = vec![credential.to_owned()];
        if scheme.eq_ignore_ascii_case("basic ")
            && let Ok(Ok(pair)) = BASE64_STANDARD.decode(credential).map(String::from_utf8)
            && let Some((user, password)) = pair.split_once(':')
        {
            // A token may be given as the user's name, with no password or a well-known one.
            let is_token_first = ["", "x-oauth-basic"].contains(&password);
            forms.push(if is_token_first { user } else { password }.to_owned());
        }
        forms
    }
}

impl SshRemote {
    pub fn host(&self) -> &str {
        self.destination.rsplit('@').next().unwrap_or(&self.destination)
    }
}

impl Credentials {
    pub fn is_empty(&self) -> bool {
        self.clients.is_empty() && self.ssh.is_none() && self.signing.is_none()
    }

    /// An address that stands for a route's URL, for a tool that keeps no address in a lock file.
    pub fn address(&self, port: u16, client: usize, route: usize) -> String {
        format!("http://127.0.0.1:{port}{ADDRESS_PREFIX}{}/{client}/{route}", self.token.0)
    }

    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.clients.iter().flat_map(|client| &client.routes)
    }

    pub fn takes_pushes(&self) -> bool {
        self.routes().any(|route| matches!(route.purpose, Purpose::Git { takes_pushes: true }))
            || self.ssh.iter().flat_map(|ssh| &ssh.remotes).any(|remote| remote.takes_pushes)
    }

    /// The secrets that are known before any program has been asked.
    pub fn secrets(&self) -> Vec<String> {
        let mut secrets = Vec::new();
        for route in self.routes() {
            if let Source::Headers(headers) | Source::Git { headers, .. } = &route.source {
                secrets.extend(headers.iter().flat_map(Header::secrets));
            }
        }
        secrets
    }

    pub fn offered(&self) -> Vec<Offered> {
        let mut all = Vec::new();
        let mut add = |name: &str, host: Option<String>, operation| {
            all.push(Offered { name: name.into(), host, operation });
        };
        let of_git = |takes_pushes| {
            if takes_pushes && !self.branches.is_empty() { "push" } else { "fetch" }
        };
        for client in &self.clients {
            for route in &client.routes {
                let operation = match route.purpose {
                    Purpose::Git { takes_pushes } => of_git(takes_pushes),
                    Purpose::Registry { .. } => "read",
                    Purpose::Service { .. } => "request",
                };
                add(&client.name, Some(route.url.authority()), operation);
            }
        }
        for remote in self.ssh.iter().flat_map(|ssh| &ssh.remotes) {
            add("git", Some(remote.host().into()), of_git(remote.takes_pushes));
        }
        if self.signing.is_some() {
            add("git", None, "sign");
        }
        all.sort();
        all.dedup();
        all
    }
}
