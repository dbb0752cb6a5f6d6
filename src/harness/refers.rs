//! The keys of a harness contract that say which of the CLI's settings name files and commands.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the CLI's settings refer to, which has to be there in a run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Refers {
    /// References into the settings. `hooks:a.b` stands for `a.b` in each of `hooks_in`.
    pub settings: References,
    /// The places that can hold hooks, as a reference names them.
    pub hooks_in: Vec<String>,
    /// Globs of carried Markdown files whose front matter can hold hooks too.
    pub hooks_in_front_matter: Vec<String>,
    /// Globs of carried directories that are plugins.
    pub plugin_dirs: Vec<String>,
    /// Settings that `gateway.offline` leaves alone if the reference beside each has a value that is on.
    pub kept_offline: BTreeMap<String, String>,
    /// References into a plugin, as `FILE:a.b` with a file in its directory.
    pub plugin: References,
    /// The variables in which a command gets its plugin's directory.
    pub plugin_variables: Vec<String>,
    /// The variables in which a command gets the workspace.
    pub workspace_variables: Vec<String>,
    /// Instruction files that import others with `@PATH`: carried files, or `workspace/FILE`.
    pub imports_in: Vec<String>,
    /// References to tables whose keys start with the path of one of the CLI's files in HOME.
    pub keyed_by_path: Vec<String>,
}

/// A reference may end in ` where KEY=VALUE`, to choose among tables.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct References {
    /// Each value is a shell line, a list of words, or a table with `command`, `args` and `cwd`.
    pub commands: Vec<String>,
    /// The commands that can block a tool call.
    pub guards: Vec<String>,
    /// Files and directories that the CLI reads.
    pub paths: Vec<String>,
    /// The directories of plugins.
    pub plugins: Vec<String>,
}

impl References {
    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.commands.iter().chain(&self.guards).chain(&self.paths).chain(&self.plugins)
    }
}

impl Refers {
    /// The plain references that `reference` stands for, and the key and value that it asks for.
    pub fn expand<'a>(&self, reference: &'a str) -> (Vec<String>, Option<(&'a str, &'a str)>) {
        let (reference, filter) = reference.split_once(" where ").unwrap_or((reference, ""));
        let plain = match reference.strip_prefix("hooks:") {
            Some(path) => self.hooks_in.iter().map(|place| format!("{place}:{path}")).collect(),
            None => vec![reference.to_owned()],
        };
        (plain, filter.split_once('='))
    }
}
