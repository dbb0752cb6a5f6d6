//! Policies: named, layered sets of rules, built in or in the user's TOML files.

mod loading;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::loading::{Written, chain, file_of, is_path, load};
use super::budget::Limits;
use super::hosts::Rule;
use super::local::Service;
use super::protections::protect_by_default;
use crate::contract::path::{Base, NamedPath};
use crate::contract::{Access, Contract, Grant, Protection, Source};
use crate::error::{Code, Result};
use crate::input;
use crate::os_text;

pub const DEFAULT_JOURNAL_LIMIT: u64 = 1 << 30;
const RESTRICTING_LISTS: [&str; 5] = ["protect", "hide", "allow_hosts", "require_model", "secret"];
const TEN_YEARS_MS: u64 = 10 * 365 * 24 * 60 * 60 * 1000;

/// What the agent may reach: anything; all but this host's other services and instance metadata;
/// its model and the allowed hosts; or its model alone.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    Open,
    #[default]
    External,
    Allowlist,
    None,
}

impl Network {
    /// Whether the egress proxy is the only way to other hosts.
    pub fn is_restricted(self) -> bool {
        matches!(self, Self::Allowlist | Self::None)
    }
}

/// A policy's rules, as written. Paths are relative to the workspace, and `~` is the user's HOME.
/// Lists add to those of the extended policy, and single values replace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyFile {
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<i64>,
    /// A policy's name or file. Without it, nothing in the workspace is writable.
    pub extends: Option<String>,
    /// Prefixes that may be written.
    pub write: Vec<PathBuf>,
    /// Prefixes under which only Markdown files may be written.
    pub write_markdown: Vec<PathBuf>,
    /// Prefixes that may be read.
    pub read: Vec<PathBuf>,
    /// Paths that are never writable.
    pub protect: Vec<PathBuf>,
    /// Paths that are neither readable nor writable, even inside the workspace.
    pub hide: Vec<PathBuf>,
    /// Default protections to lift.
    pub unprotect: Vec<PathBuf>,
    /// Unix sockets of the host's, or directories of them.
    pub allow_sockets: Vec<PathBuf>,
    /// `NAME` passes a variable on, and may hold one `*`. `NAME=VALUE` sets one.
    #[serde(with = "os_text")]
    #[schemars(with = "Vec<os_text::Text>")]
    pub env: Vec<OsString>,
    /// Variables whose values are secrets, whatever their names and lengths. A name may hold one `*`.
    pub secret: Vec<String>,
    /// Variables whose values are no secrets, although `env` passes them or their names suggest it.
    pub not_secret: Vec<String>,
    /// Arguments for a harness, by its name.
    pub args: BTreeMap<String, Vec<String>>,
    pub network: Option<Network>,
    /// Such as `example.com`, `*.example.com:443` or `10.0.0.0/8`. They imply `allowlist`.
    pub allow_hosts: Vec<String>,
    /// Services of this host's, or instance metadata, such as `5432` or `"192.168.1.5:80"`.
    pub allow_local: Vec<WrittenService>,
    /// Globs for the branches that may be pushed to, such as `agent/*`.
    pub allow_push: Vec<String>,
    /// Named credentials, such as `gh`, that the supervisor uses for the run.
    pub allow_credentials: Vec<String>,
    /// If the workspace lies inside a repository, read the rest of it and let git work.
    pub repository: Option<bool>,
    /// Bring the user's CLI settings into the private HOME.
    pub carry_settings: Option<bool>,
    /// Use the user's subscription login. If this is not set, it follows `carry_settings`.
    pub login: Option<bool>,
    /// Pass the CLI's memory, prompt history and chosen model between a workspace's sessions. If
    /// this is not set, it follows `carry_settings`.
    pub remember: Option<bool>,
    /// As the first release stored it.
    #[schemars(skip)]
    pub login_writeback: Option<bool>,
    /// Turn the CLI's own permission prompts off.
    pub unattended: Option<bool>,
    /// A directory that gets each run's receipt, in a file of its own.
    pub receipt_dir: Option<PathBuf>,
    /// Copy each run's transcript to where the bare CLI keeps its own.
    pub share_transcripts: Option<bool>,
    /// Give the CLI stockade's own MCP tools.
    pub mcp: Option<bool>,
    /// Tell the model what a tool call was refused, and why.
    pub notes: Option<bool>,
    /// Exit 123 if the CLI exits 0 without a completed run and complete evidence.
    pub strict: Option<bool>,
    /// End the run after this long, such as `90s` or `1h30m`.
    pub timeout: Option<String>,
    /// End the run after this long without activity.
    pub idle_timeout: Option<String>,
    /// Give a model request up after this long without a byte.
    pub model_timeout: Option<String>,
    /// Keep the model key outside, and read usage from the wire.
    pub gateway: Option<bool>,
    /// End the run past this many tokens: input, cache reads, cache writes and output.
    #[schemars(range(min = 1))]
    pub max_tokens: Option<u64>,
    /// End the run if its processes together hold more memory than this, such as `4G`.
    pub max_memory: Option<String>,
    /// End the run if it has more than this many processes at once.
    #[schemars(range(min = 1))]
    pub max_processes: Option<u64>,
    /// Put refused reads in the receipt too.
    pub trace_reads: Option<bool>,
    /// End the run past this many US dollars. It needs `prices`.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub max_cost: Option<f64>,
    /// End the run if a model answers that matches none of these globs. They replace those of the
    /// extended policy.
    pub require_model: Vec<String>,
    /// A file of prices per token, in LiteLLM's JSON form.
    pub prices: Option<PathBuf>,
    /// The size of the journal at which a run is ended, such as `4G`.
    pub journal_limit: Option<String>,
    /// The most space that `diff` and `undo` may use, such as `500M`.
    pub undo_limit: Option<String>,
    /// Let `diff` and `undo` cover ignored files too.
    pub undo_all: Option<bool>,
    /// Let the run make names of its own in /tmp and /dev/shm.
    pub shared_tmp: Option<bool>,
}

/// A port, or an address and a port.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum WrittenService {
    Port(i64),
    Text(String),
}

/// Rules with their paths resolved. Layers add to lists and replace single values.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    pub contract: Contract,
    /// Default protections to leave out.
    #[serde(with = "os_text")]
    pub unprotect: Vec<PathBuf>,
    #[serde(with = "os_text")]
    pub env: Vec<OsString>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secret: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_secret: Vec<String>,
    pub args: BTreeMap<String, Vec<String>>,
    /// `None` if the user chose none.
    pub network: Option<Network>,
    pub allow_hosts: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_local: Vec<Service>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_push: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_credentials: Vec<String>,
    pub repository: Option<bool>,
    pub carry_settings: Option<bool>,
    pub login: Option<bool>,
    pub remember: Option<bool>,
    pub unattended: Option<bool>,
    /// Absolute, and with its links, which are checked at each launch.
    #[serde(with = "os_text")]
    pub receipt_dir: Option<PathBuf>,
    pub share_transcripts: Option<bool>,
    pub mcp: Option<bool>,
    pub notes: Option<bool>,
    pub strict: Option<bool>,
    pub timeout_ms: Option<u64>,
    pub idle_timeout_ms: Option<u64>,
    pub model_timeout_ms: Option<u64>,
    pub gateway: Option<bool>,
    pub limits: Limits,
    pub trace_reads: Option<bool>,
    pub journal_limit_bytes: Option<u64>,
    pub undo_limit_bytes: Option<u64>,
    pub shared_tmp: Option<bool>,
    pub undo_all: Option<bool>,
}

/// `login` for a stored `login_writeback`. Turned on, that brought the login in even without the
/// settings. Turned off, it left the choice to `carry_settings`, as `login` does when it is not set.
pub fn login_for(login_writeback: Option<bool>) -> Option<bool> {
    match login_writeback {
        Some(true) => Some(true),
        Some(false) | None => None,
    }
}

impl Rules {
    pub fn restricts_network(&self) -> bool {
        self.network.is_some_and(Network::is_restricted)
    }

    /// Whether a JSON write contract chose the grants, or narrowed them, if need be to nothing.
    pub fn has_json_contract(&self) -> bool {
        let grants = &self.contract.grants;
        grants.iter().any(|grant| grant.source == Source::Contract)
            || !grants.iter().any(|grant| grant.source == Source::Policy)
    }

    pub fn uses_login(&self) -> bool {
        self.login.or(self.carry_settings).unwrap_or(true)
    }

    pub fn remembers(&self) -> bool {
        self.remember.or(self.carry_settings).unwrap_or(true)
    }

    pub fn layer(&mut self, over: Self) {
        self.contract.extend(over.contract);
        self.unprotect.extend(over.unprotect);
        self.env.extend(over.env);
        self.secret.extend(over.secret);
        self.not_secret.extend(over.not_secret);
        for (harness, args) in over.args {
            self.args.entry(harness).or_default().extend(args);
        }
        if over.network == Some(Network::None) {
            self.allow_hosts.clear();
        }
        self.allow_hosts.extend(over.allow_hosts);
        self.allow_local.extend(over.allow_local);
        self.allow_push.extend(over.allow_push);
        self.allow_credentials.extend(over.allow_credentials);
        self.network = over.network.or(self.network);
        self.repository = over.repository.or(self.repository);
        self.carry_settings = over.carry_settings.or(self.carry_settings);
        self.login = over.login.or(self.login);
        self.remember = over.remember.or(self.remember);
        self.unattended = over.unattended.or(self.unattended);
        self.receipt_dir = over.receipt_dir.or(self.receipt_dir.take());
        self.share_transcripts = over.share_transcripts.or(self.share_transcripts);
        self.mcp = over.mcp.or(self.mcp);
        self.notes = over.notes.or(self.notes);
        self.strict = over.strict.or(self.strict);
        self.timeout_ms = over.timeout_ms.or(self.timeout_ms);
        self.idle_timeout_ms = over.idle_timeout_ms.or(self.idle_timeout_ms);
        self.model_timeout_ms = over.model_timeout_ms.or(self.model_timeout_ms);
        self.gateway = over.gateway.or(self.gateway);
        self.limits.layer(over.limits);
        self.trace_reads = over.trace_reads.or(self.trace_reads);
        self.journal_limit_bytes = over.journal_limit_bytes.or(self.journal_limit_bytes);
        self.undo_limit_bytes = over.undo_limit_bytes.or(self.undo_limit_bytes);
        self.shared_tmp = over.shared_tmp.or(self.shared_tmp);
        self.undo_all = over.undo_all.or(self.undo_all);
    }
}

impl PolicyFile {
    /// `origin` is the policy's name, or `None` for the command line.
    pub fn resolve(self, base: Base, origin: Option<&str>) -> Result<Rules> {
        let source = if origin.is_some() { Source::Policy } else { Source::Flag };
        let field = |key: &str| match origin {
            Some(origin) => format!("{origin}: {key}"),
            None => format!(
                "--{}",
                if key.starts_with("allow_") { key.trim_end_matches('s') } else { key }
                    .replace('_', "-")
            ),
        };
        let code = if origin.is_some() { Code::InvalidPolicy } else { Code::InvalidArguments };
        let mut contract = Contract::default();
        for (key, paths, access) in [
            ("write", &self.write, Access::Write),
            ("write_markdown", &self.write_markdown, Access::Markdown),
            ("read", &self.read, Access::Read),
        ] {
            for path in paths {
                contract.grants.push(Grant::new(base.grant(path, &field(key))?, access, source));
            }
        }
        for path in &self.protect {
            let paths = base.protection(path, &field("protect"))?;
            contract.protected.extend(paths.into_iter().map(|path| Protection { path, source }));
            let (path, option) = (path.clone(), field("protect"));
            contract.named_protections.push(NamedPath { path, option, beside: None });
        }
        // In TOML, every key below an `[args]` line belongs to that table.
        if let Some(key) = self.args.keys().find(|key| RESTRICTING_LISTS.contains(&key.as_str())) {
            let what = format!("{}: `{key}` is among the harnesses' arguments", field("args"));
            return Err(code.error(what, "Move it above the `[args]` line."));
        }
        for path in &self.hide {
            let paths = base.protection(path, &field("hide"))?;
            contract.hidden.extend(paths.into_iter().map(|path| Protection { path, source }));
            let (path, option) = (path.clone(), field("hide"));
            contract.named_protections.push(NamedPath { path, option, beside: None });
        }
        for path in &self.allow_sockets {
            contract.sockets.push(base.grant(path, &field("allow_sockets"))?);
        }
        if let Some(bad) = self.env.iter().find(|rule| super::environment::split(rule).is_none()) {
            let what = format!(
                "{}: `{}` does not start with a variable's name, which may hold one `*`",
                field("env"),
                bad.display()
            );
            return Err(code.error(what, "Write NAME to pass a variable, or NAME=VALUE to set it."));
        }
        super::secrets::check_names(&self.secret, &field("secret"), code)?;
        super::secrets::check_names(&self.not_secret, &field("not_secret"), code)?;
        let is_branch = |glob: &str| {
            let is_odd = |letter: char| letter.is_whitespace() || "~^:?[\\".contains(letter);
            !glob.is_empty() && !glob.starts_with("refs/") && !glob.contains(is_odd)
        };
        if let Some(bad) = self.allow_push.iter().find(|glob| !is_branch(glob)) {
            let what = format!("{}: `{bad}` is not a branch's name", field("allow_push"));
            return Err(
                code.error(what, "Write it like fix-login or 'agent/*', without refs/heads/.")
            );
        }
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        if let Some(bad) = self.allow_credentials.iter().find(|it| !it.chars().all(is_plain)) {
            let what =
                format!("{}: `{bad}` is not a credential's name", field("allow_credentials"));
            return Err(code.error(what, "Write it like gh, with letters, digits, `-` and `_`."));
        }
        let duration = |key, text: Option<String>| {
            let Some(text) = text else { return Ok(None) };
            milliseconds(&text).map(Some).ok_or_else(|| {
                let what = format!("{}: `{text}` is not a positive duration", field(key));
                code.error(what, "Write it like 90s, 10m or 1h30m.")
            })
        };
        let network = match self.network {
            mode if self.allow_hosts.is_empty() => mode,
            None | Some(Network::Allowlist) => Some(Network::Allowlist),
            Some(_) => {
                let what = format!("{}: allowed hosts need the mode `allowlist`", field("network"));
                return Err(code.error(what, "Remove the hosts, or the network mode."));
            }
        };
        let host_rule = |text: &String| {
            text.parse().map_err(|why| {
                let what = format!("{}: `{text}` cannot be used: {why}", field("allow_hosts"));
                code.error(what, "Write it like example.com, *.example.com:443 or 10.0.0.0/8.")
            })
        };
        let service = |written: &WrittenService| {
            let text = match written {
                WrittenService::Port(port) => port.to_string(),
                WrittenService::Text(text) => text.clone(),
            };
            text.parse().map_err(|why| {
                let what = format!("{}: `{text}` cannot be used: {why}", field("allow_local"));
                code.error(what, "Write it like 5432, 192.168.1.5:80 or [::1]:8080.")
            })
        };
        let prices = match &self.prices {
            Some(file) => Some(base.grant(file, &field("prices"))?),
            None => None,
        };
        let size = |key: &str, text: Option<String>| {
            let Some(text) = text else { return Ok(None) };
            input::parse_size(&text).map(Some).ok_or_else(|| {
                let what = format!("{}: `{text}` is not a size", field(key));
                code.error(what, "Write it like 500M or 2G.")
            })
        };
        let limits = Limits {
            max_memory_bytes: size("max_memory", self.max_memory)?,
            max_processes: self.max_processes,
            max_tokens: self.max_tokens,
            max_cost_usd: self.max_cost,
            require_model: self.require_model,
            prices,
            shared: None,
        };
        if let Some((key, wanted)) = limits.fault() {
            let what = format!("{} has a value that cannot be used", field(key));
            return Err(code.error(what, format!("Give {wanted}.")));
        }
        // An agent that could change the prices could spend past `max_cost`.
        if let Some(file) = &limits.prices {
            protect_by_default(&mut contract, base, file);
        }
        let unprotect =
            self.unprotect.iter().map(|path| base.protection(path, &field("unprotect")));
        Ok(Rules {
            contract,
            unprotect: unprotect.collect::<Result<Vec<_>>>()?.concat(),
            timeout_ms: duration("timeout", self.timeout)?,
            idle_timeout_ms: duration("idle_timeout", self.idle_timeout)?,
            network,
            journal_limit_bytes: size("journal_limit", self.journal_limit)?,
            undo_limit_bytes: size("undo_limit", self.undo_limit)?,
            repository: self.repository,
            undo_all: self.undo_all,
            shared_tmp: self.shared_tmp,
            env: self.env,
            secret: self.secret,
            not_secret: self.not_secret,
            args: self.args,
            allow_hosts: self.allow_hosts.iter().map(host_rule).collect::<Result<_>>()?,
            allow_local: self.allow_local.iter().map(service).collect::<Result<_>>()?,
            allow_push: self.allow_push,
            allow_credentials: self.allow_credentials,
            model_timeout_ms: duration("model_timeout", self.model_timeout)?,
            gateway: self.gateway,
            limits,
            trace_reads: self.trace_reads,
            carry_settings: self.carry_settings,
            login: self.login.or(login_for(self.login_writeback)),
            remember: self.remember,
            unattended: self.unattended,
            receipt_dir: self.receipt_dir.map(|dir| base.absolute(&dir)),
            share_transcripts: self.share_transcripts,
            mcp: self.mcp,
            notes: self.notes,
            strict: self.strict,
        })
    }
}

/// `90s`, `1h30m`, or a number of seconds; at most ten years.
pub fn milliseconds(text: &str) -> Option<u64> {
    let bare = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let span: jiff::Span = format!("{text}{}", if bare { "s" } else { "" }).parse().ok()?;
    let total = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.as_millis();
    u64::try_from(total).ok().filter(|ms| (1..=TEN_YEARS_MS).contains(ms))
}
