//! The part of a harness contract that describes a subscription login: where its access token is,
//! how the CLI is made to refresh it, and how the run uses it without being able to read it.

use std::collections::BTreeMap;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::additions::Additions;

/// A subscription login, which the CLI keeps in a JSON file.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Login {
    pub file: String,
    /// Conditions, as a route has them, under which the CLI uses the tokens that the file holds.
    pub used_when: Vec<String>,
    /// The dotted path of the access token.
    pub access_token: String,
    /// The dotted path of its expiry, in milliseconds since 1970. Without it, the token is a JWT.
    pub expires: Option<String>,
    /// `FILE:dotted.path` of what identifies the account.
    account: Option<String>,
    pub refresh: Refresh,
    pub stand_in: Option<StandIn>,
    pub shield: Option<Shield>,
    pub keyring: Option<Keyring>,
}

/// How the user's own CLI is made to refresh the login, outside the run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Refresh {
    /// For a token with under four minutes left.
    pub expiring: Option<Call>,
    /// For a token that the provider has turned down.
    pub rejected: Option<Call>,
    /// The caller's variables that the CLI gets, beside those that every run gets.
    pub pass: Vec<String>,
}

/// One call of the user's CLI. It must start no hook or MCP server, and ask no model.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Call {
    pub args: Vec<String>,
    /// Lines for its standard input.
    pub input: Vec<String>,
    /// Its input stays open until it has printed a line that holds this text.
    pub until: Option<String>,
}

/// The CLI gets a token that is good only at the gateway, which adds the real one.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StandIn {
    /// Values for the run's copy, by dotted path, with which the CLI never tries to refresh.
    pub set: BTreeMap<String, Value>,
    /// The dotted paths of JWTs that the run's copy holds without their signatures.
    pub unsigned: Vec<String>,
    /// Templates for the endpoint of the CLI's calls about its account.
    pub account_url: Vec<String>,
    /// The calls that may go there, as `METHOD /path`.
    pub account_calls: Vec<String>,
    /// Those that reach further services, and so are refused when the network is restricted.
    pub connector_calls: Vec<String>,
    /// The path there that names a ChatGPT workspace's region, to which the model's requests then go.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub residency_path: Option<String>,
    /// What points those calls at `{gateway}`, with `{token}`.
    pub pin: Additions,
}

/// The CLI keeps its own access token, in a directory that the programs it starts cannot read.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Shield {
    /// References to the user's own command prefix.
    pub prefix: Vec<String>,
    /// References to the user's shell.
    pub shell: Vec<String>,
    /// The names of the shells that the CLI can use, in the order in which it looks for them.
    pub shells: Vec<String>,
    /// Programs that the CLI starts by name, with neither its prefix nor its shell.
    pub programs: Vec<String>,
    /// References to tables of a `command` and `args`, which the CLI also starts with neither.
    pub direct_commands: Vec<String>,
    /// The paths under HOME that can name such a program, and so cannot be changed during the run.
    pub frozen: Vec<String>,
    /// What points the CLI at the directory `{login}`, and at stockade's `{prefix}` and `{shell}`.
    pub pin: Additions,
}

/// A login that the CLI keeps in the system's keyring, and prints when it is asked.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Keyring {
    /// Conditions, as a route has them, under which the login is there and not in the file.
    pub when: Vec<String>,
    /// Its last line is JSON, with the access token at the dotted path `token`.
    pub read: Call,
    pub token: String,
    /// The other fields of the login's file, by dotted path.
    pub set: BTreeMap<String, Value>,
    /// Those that come from the token's claims, each by a JSON pointer.
    pub claims: BTreeMap<String, String>,
    /// What makes the CLI in the run read that file.
    pub pin: Additions,
}

impl Login {
    /// The file that names the account, and the path within it.
    pub fn account(&self) -> Option<(&Path, &str)> {
        let (file, path) = self.account.as_ref()?.split_once(':')?;
        Some((file.as_ref(), path))
    }
}
