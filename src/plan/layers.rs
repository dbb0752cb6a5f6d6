//! The rules that lie between the policy and the options, and where each of a run's rules came from.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::policy::Rules;
use crate::contract::{Access, Contract, Grant, Source};

/// What the config files and `allow --save` gave a run. Each launch works it out afresh.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Layers {
    pub policy: Option<ChosenPolicy>,
    /// Weakest first.
    pub all: Vec<Layer>,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

/// A policy that a file chose in place of the default. All but its grants is among the layers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChosenPolicy {
    pub name: String,
    pub source: Source,
    pub grants: Vec<Grant>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    pub source: Source,
    /// The file, or the policy's name.
    pub origin: String,
    /// The user wrote it or accepted it.
    pub is_users: bool,
    pub rules: Rules,
}

/// A rule that is not about a path's access, with its source.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Setting {
    pub key: String,
    /// `null` where it may be a secret.
    pub value: Value,
    pub source: Source,
}

#[derive(Clone, Debug, Serialize)]
pub struct ConfigFile {
    pub path: String,
    pub source: Source,
    pub trusted: bool,
}

impl Layers {
    /// The files that were read, weakest first.
    pub fn files(&self) -> Vec<ConfigFile> {
        let mut files = Vec::new();
        for Layer { source, origin, is_users, .. } in &self.all {
            if matches!(source, Source::Config | Source::Project) {
                files.push(ConfigFile {
                    path: origin.clone(),
                    source: *source,
                    trusted: *is_users,
                });
            }
        }
        // The versions that a run took away follow the current one.
        files.dedup_by(|later, first| later.path == first.path);
        files
    }

    /// Adds the layers to the session's `policy`.
    pub fn over(&self, mut policy: Rules, workspace: &Path) -> Rules {
        if let Some(chosen) = &self.policy {
            let given = &mut policy.contract;
            let is_whole = given.grant_for(workspace).is_some_and(|it| it.access == Access::Write);
            given.grants = if is_whole {
                chosen.grants.clone()
            } else {
                common_grants(&chosen.grants, &given.grants)
            };
        }
        for layer in &self.all {
            policy.layer(layer.rules.clone());
        }
        policy
    }

    /// Each setting that is `in_force`, with the strongest source that gives it.
    pub fn settings(&self, policy: &Rules, flags: &Rules, in_force: &Rules) -> Vec<Setting> {
        let layers = self.all.iter().map(|layer| (layer.source, &layer.rules));
        let weakest_first =
            [(Source::Policy, policy)].into_iter().chain(layers).chain([(Source::Flag, flags)]);
        let given: Vec<_> =
            weakest_first.map(|(source, rules)| (source, settings_of(rules))).collect();

        let mut settings = Vec::new();
        if let Some(ChosenPolicy { name, source, .. }) = &self.policy {
            settings.push(Setting {
                key: "policy".into(),
                value: (**name).into(),
                source: *source,
            });
        }
        for entry in settings_of(in_force) {
            let giver = given.iter().rfind(|(_, entries)| entries.contains(&entry));
            let (key, value) = entry;
            let (key, value) = (key.trim_start_matches("limits.").to_owned(), shown(&key, value));
            // No layer gives the limits that come from the CLI's own settings.
            let source = giver.map_or(Source::CliSandbox, |(source, _)| *source);
            settings.push(Setting { key, value, source });
        }
        settings.dedup();
        settings
    }
}

/// The access that two policies both give.
pub fn common_grants(one: &[Grant], other: &[Grant]) -> Vec<Grant> {
    let mut both = Contract { grants: one.to_vec(), ..Contract::default() };
    both.narrow(other);
    both.grants.into_iter().map(|grant| Grant { source: Source::Policy, ..grant }).collect()
}

/// Grants and protections carry their own source.
fn settings_of(rules: &Rules) -> Vec<(String, Value)> {
    let mut all = entries(&Rules { contract: Contract::default(), ..rules.clone() });
    all.retain(|(key, _)| !key.starts_with("contract."));
    // The layers' arguments are joined, so each is matched by itself.
    all.retain(|(key, _)| !key.starts_with("args."));
    for (harness, args) in &rules.args {
        all.extend(args.iter().map(|arg| (format!("args.{harness}"), arg.as_str().into())));
    }
    let sockets = rules.contract.sockets.iter();
    all.extend(sockets.map(|path| ("allow_sockets".into(), path.to_string_lossy().into())));
    all
}

/// The value of a variable or an argument may be a secret.
fn shown(key: &str, value: Value) -> Value {
    match key {
        "env" => value.as_str().and_then(|rule| rule.split('=').next()).into(),
        _ if key.starts_with("args.") => Value::Null,
        _ => value,
    }
}

/// Each key that is set, with its value. A list gives one for each of its entries, unless it is a
/// harness's arguments, whose order matters.
pub fn entries(rules: &impl Serialize) -> Vec<(String, Value)> {
    let mut all = Vec::new();
    add_entries("", serde_json::to_value(rules).unwrap_or_default(), &mut all);
    all
}

fn add_entries(key: &str, value: Value, all: &mut Vec<(String, Value)>) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            let dot = if key.is_empty() { "" } else { "." };
            for (name, value) in fields {
                add_entries(&format!("{key}{dot}{name}"), value, all);
            }
        }
        Value::Array(list) if !key.starts_with("args.") => {
            all.extend(list.into_iter().map(|entry| (key.to_owned(), entry)));
        }
        value => all.push((key.to_owned(), value)),
    }
}
