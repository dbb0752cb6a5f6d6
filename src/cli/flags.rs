//! The options that say what a run may do.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::plan::enforcement::Mode;
use crate::plan::options::{Request, User};
use crate::plan::policy::{Network, PolicyFile, WrittenService};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Clone, Default, clap::Args)]
#[command(args_override_self = true)]
pub struct Flags {
    /// The workspace [default: the current directory]
    #[arg(short = 'C', value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// The CLI's contract, for wrappers such as npx [default: by the command's name]
    #[arg(long, value_name = "NAME|FILE|none")]
    harness: Option<OsString>,
    /// workspace, read-only, docs, ci, or your own [default: workspace]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<OsString>,
    /// A JSON write contract, in place of the policy's grants in the workspace
    #[arg(long, value_name = "FILE|-")]
    contract: Option<PathBuf>,
    /// Leave out your config.toml, the project's .stockade.toml and what `allow --save` kept
    #[arg(long)]
    no_config: bool,
    /// Allow writes beneath PATH
    #[arg(short, long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Allow Markdown files to be written beneath PATH
    #[arg(long, value_name = "PATH")]
    write_markdown: Vec<PathBuf>,
    /// Allow reads beneath PATH
    #[arg(short, long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Never allow PATH to be written
    #[arg(long, value_name = "PATH")]
    protect: Vec<PathBuf>,
    /// Never allow PATH to be read or written
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Put refused reads in the receipt too; this slows every read down
    #[arg(long)]
    trace_reads: bool,
    /// Lift one of the default protections
    #[arg(long, value_name = "PATH")]
    unprotect: Vec<PathBuf>,
    /// Pass a variable on, or set it
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Treat this variable's value as a secret, whatever its name and length
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
    /// Do not treat this variable's value as a secret
    #[arg(long, value_name = "NAME")]
    not_secret: Vec<String>,
    /// What the agent may reach [default: external]
    #[arg(long, value_name = "MODE")]
    network: Option<Network>,
    /// Allow a host; implies `--network allowlist`
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<String>,
    /// Allow a service of this host's, or instance metadata, in any network mode
    #[arg(long, value_name = "[ADDRESS:]PORT")]
    allow_local: Vec<String>,
    /// Allow pushes to the matching branches of the repository's remotes
    #[arg(long, value_name = "GLOB")]
    allow_push: Vec<String>,
    /// Use a named credential, such as gh, for the run
    #[arg(long, value_name = "NAME")]
    allow_credential: Vec<String>,
    /// Allow a unix socket of the host's, such as an SSH agent's
    #[arg(long, value_name = "PATH")]
    allow_socket: Vec<PathBuf>,
    /// If the workspace lies inside a repository, read the rest of it and let git work [default: on]
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    repository: Option<Switch>,
    /// Use your subscription login [default: on; off under the `ci` policy]
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    login: Option<Switch>,
    /// Pass memory, prompt history and the chosen model between sessions [default: on; off under `ci`]
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    remember: Option<Switch>,
    /// Let the run make names of its own in /tmp and /dev/shm [default: on]
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    shared_tmp: Option<Switch>,
    /// How the contract is enforced [default: full]
    #[arg(long, value_name = "MODE")]
    enforcement: Option<Mode>,
    /// End the whole tree after this long, such as 90s or 10m
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// End the whole tree after this long without activity
    #[arg(long, value_name = "DURATION")]
    idle_timeout: Option<String>,
    /// Give a model request up after this long without a byte [default: 10m]
    #[arg(long, value_name = "DURATION")]
    model_timeout: Option<String>,
    /// Keep the model key outside, and read usage from the wire [default: on]
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    gateway: Option<Switch>,
    /// End the run past N tokens: input, cache reads, cache writes and output
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
    /// End the run if its processes together hold more memory than this, such as 4G
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<String>,
    /// End the run if it has more than N processes at once
    #[arg(long, value_name = "N")]
    max_processes: Option<u64>,
    /// End the run past this cost; needs --prices
    #[arg(long, value_name = "USD")]
    max_cost: Option<f64>,
    /// End the run if a model answers that matches no GLOB
    #[arg(long, value_name = "GLOB")]
    require_model: Vec<String>,
    /// Prices per token, in LiteLLM's JSON form
    #[arg(long, value_name = "FILE")]
    prices: Option<PathBuf>,
    /// End the run when its journal of changed files is this large [default: 1G]
    #[arg(long, value_name = "SIZE")]
    journal_limit: Option<String>,
    /// The most space that `diff` and `undo` may use, such as 500M [default: 1G]
    #[arg(long, value_name = "SIZE")]
    undo_limit: Option<String>,
    /// Let `diff` and `undo` cover ignored files too
    #[arg(long)]
    undo_all: bool,
    /// Turn the CLI's own permission prompts off
    #[arg(long)]
    unattended: bool,
    /// Give the CLI stockade's own MCP tools
    #[arg(long)]
    mcp: bool,
    /// Tell the model what a tool call was refused, and why [default: on]
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    notes: Option<Switch>,
    /// Exit 123 if the CLI exits 0 without a completed run and complete evidence
    #[arg(long)]
    strict: bool,
    /// When started as root, run the agent as this user
    #[arg(long, value_name = "UID[:GID]")]
    user: Option<User>,
    /// Attach a label to the session and its receipts
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
}

impl Flags {
    pub fn request(self) -> Request {
        let rules = PolicyFile {
            write: self.write,
            write_markdown: self.write_markdown,
            read: self.read,
            protect: self.protect,
            hide: self.hide,
            unprotect: self.unprotect,
            allow_sockets: self.allow_socket,
            allow_push: self.allow_push,
            allow_credentials: self.allow_credential,
            env: self.env,
            secret: self.secret,
            not_secret: self.not_secret,
            network: self.network,
            allow_hosts: self.allow_host,
            repository: self.repository.map(|switch| switch == Switch::On),
            login: self.login.map(|switch| switch == Switch::On),
            remember: self.remember.map(|switch| switch == Switch::On),
            shared_tmp: self.shared_tmp.map(|switch| switch == Switch::On),
            allow_local: self.allow_local.into_iter().map(WrittenService::Text).collect(),
            unattended: self.unattended.then_some(true),
            mcp: self.mcp.then_some(true),
            notes: self.notes.map(|switch| switch == Switch::On),
            strict: self.strict.then_some(true),
            timeout: self.timeout,
            idle_timeout: self.idle_timeout,
            model_timeout: self.model_timeout,
            gateway: self.gateway.map(|switch| switch == Switch::On),
            max_tokens: self.max_tokens,
            max_memory: self.max_memory,
            max_processes: self.max_processes,
            trace_reads: self.trace_reads.then_some(true),
            max_cost: self.max_cost,
            require_model: self.require_model,
            prices: self.prices,
            journal_limit: self.journal_limit,
            undo_limit: self.undo_limit,
            undo_all: self.undo_all.then_some(true),
            ..PolicyFile::default()
        };
        let Self { workspace, harness, policy, contract, enforcement, user, label: labels, .. } =
            self;
        Request {
            workspace,
            harness,
            policy,
            contract,
            contract_text: None,
            contract_is_bound: false,
            rules,
            enforcement,
            user,
            labels,
            sign_key: None,
            no_config: self.no_config,
        }
    }
}

fn label(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("expected KEY=VALUE".into())
}
