//! The part of a harness contract that says how the CLI reaches its model, and with what.
//! A *reference* such as `env:NAME` or `FILE:dotted.path` names a value; see `plan::sources`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::additions::Additions;
use super::login::Login;

/// How the CLI reaches its model. A reference such as `env:NAME` or `FILE:dotted.path` names a
/// value, and a template holds references in braces.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Gateway {
    /// Tables of variables that the CLI lays over its environment, strongest first.
    pub env_in: Vec<String>,
    /// Tables of variables that an organisation sets, strongest first. They beat every pin, and
    /// `managed:NAME` refers to them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub managed_env: Vec<EnvTable>,
    /// Tables of variables in the workspace, strongest first. They never choose where a key goes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub workspace_env: Vec<EnvTable>,
    /// The variables that name the CLI's proxy for HTTPS, strongest first, if not the usual ones.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub https_proxy_env: Vec<String>,
    /// Templates for the name of the chosen provider. The first that can be filled is used.
    pub provider: Vec<String>,
    /// The first whose conditions hold is used.
    pub routes: Vec<Route>,
    /// Tables of providers, each of which gets a route of its own.
    pub providers: Vec<Providers>,
    /// The CLI can also reach providers that have no route, and needs their keys whole.
    pub partial: bool,
    /// Further model routes, as `METHOD /path`, whose responses have no usage.
    pub also: Vec<String>,
    /// Variables that name certificates which the CLI trusts beside the system's.
    pub ca_env: Vec<String>,
    /// How much of a key's end the CLI stores in order to recognise it.
    pub key_tail: usize,
    /// How the vendor's keys start. The token for such a key starts so too.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key_prefix: String,
    /// Secrets that the agent needs whole, and that the receipt lists.
    pub readable: Vec<String>,
    /// Refresh tokens outside the login files, which the run gets empty.
    pub refresh_tokens: Vec<String>,
    /// Endpoints in the workspace, which the pins override.
    pub overridden: Vec<String>,
    /// Added when the network is restricted.
    pub offline: Additions,
    pub logins: Vec<Login>,
}

/// A table of variables in a settings file.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EnvTable {
    /// A reference to the table.
    pub at: String,
    /// The conditions under which the CLI reads it.
    pub when: Vec<String>,
    /// If the file is a copy, the origin that the CLI must reach in order to confirm it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fetched_from: Option<String>,
}

/// One way for the CLI to reach a model.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    /// Each is `REFERENCE`, `REFERENCE=value`, one of those after `!`, or several joined by `|`.
    pub when: Vec<String>,
    /// Templates for the endpoint. The first that can be filled is used.
    pub url: Vec<String>,
    /// Why the gateway cannot stand in front of this endpoint, if it cannot.
    pub direct: Option<String>,
    /// The CLI sends its subscription login to this endpoint.
    pub login: bool,
    /// Templates for the `[ADDRESS:]PORT` of each service of this host's that the CLI may turn to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub local: Vec<String>,
    /// References to the keys.
    pub keys: Vec<String>,
    /// Settings that name a variable which holds a key.
    pub key_variables: Vec<String>,
    /// Headers, as a table or as lines of `Name: value`, of which the secret ones count as keys.
    pub headers: Vec<String>,
    /// Tables of headers, each with the name of a variable that holds its value.
    pub header_variables: Vec<String>,
    /// Commands that print a key: a shell line, or a table with `command` and `args`.
    pub helpers: Vec<String>,
    /// What points the CLI at `{gateway}`.
    pub pin: Additions,
    /// What makes up for the CLI's no longer seeing the endpoint's address.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub by_endpoint: Vec<EndpointPin>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vendor: Option<Vendor>,
}

/// What is added for one kind of endpoint, which the CLI would have recognised by its address.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EndpointPin {
    /// The endpoint's URL holds one of these, in lower case.
    pub contains: Vec<String>,
    pub pin: Additions,
}

/// The calls that the CLI makes to its vendor by itself, whichever endpoint it is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Vendor {
    /// The vendor's HTTPS origin. The rest applies only if that is the route's endpoint.
    pub url: String,
    /// What tells the CLI that its vendor is behind the gateway.
    pub pin: Additions,
    /// The calls that get the key, as `METHOD /path`.
    pub calls: Vec<String>,
    /// Those that carry data out, and so are refused when the network is restricted.
    pub reporting_calls: Vec<String>,
    /// What makes the CLI use `{proxy}` except for `{no_proxy}`, and trust `{certificates}`; what it
    /// starts trust `{bundle}`; and its commands run `{restore}`.
    pub proxy_pin: Additions,
    /// A reference to the user's own script, whose place `{restore}` takes.
    pub own_restore: Option<String>,
    /// The variables that undo `proxy_pin` if managed settings set them.
    pub displaced_by: Vec<String>,
    /// The path of the call that fetches managed settings.
    pub settings_path: Option<String>,
    /// Where the answer to that call has its table of variables.
    pub settings_env: String,
}

/// A table of providers in the CLI's settings.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Providers {
    /// A reference to the entries, in a carried-in file. The name of each is `$provider` in the rest.
    pub each: String,
    pub when: Vec<String>,
    /// References to the endpoint and the key, which are rewritten in the agent's copy.
    pub url: String,
    pub key: String,
    /// How a key names a variable, such as `${NAME}`.
    pub variable_forms: Vec<String>,
}

impl Gateway {
    pub fn has_routes(&self) -> bool {
        !self.routes.is_empty() || !self.providers.is_empty()
    }
}
