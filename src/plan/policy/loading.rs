//! Finds and reads a policy's file, and those that it extends.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::{PolicyFile, Rules};
use crate::contract::path::Base;
use crate::contract::{Access, Grant, Source};
use crate::error::{Code, Error, Result};
use crate::input;
use crate::plan::host::Host;
use crate::plan::protections::protect_by_default;
use crate::plan::toml_text;

const BUILT_IN: &[(&str, &str)] = &[
    ("workspace", include_str!("../../../policies/workspace.toml")),
    ("read-only", include_str!("../../../policies/read-only.toml")),
    ("docs", include_str!("../../../policies/docs.toml")),
    ("ci", include_str!("../../../policies/ci.toml")),
];
const MAX_EXTENDS: usize = 16;

/// A policy or a config file, with what it takes to name the line of a mistake in it.
#[derive(Default)]
pub struct Written {
    pub policy: PolicyFile,
    /// Its file, or its name.
    pub origin: String,
    pub file: Option<PathBuf>,
    pub text: String,
}

impl Written {
    /// A config file has a policy's keys, and may say `policy` for `extends`.
    pub fn parse_config(text: String, file: &Path) -> Result<Self> {
        let origin = file.display().to_string();
        Self::parse(text, origin, Some(file.to_owned()), Some(("policy", "extends")))
    }

    fn parse(
        text: String,
        origin: String,
        file: Option<PathBuf>,
        alias: Option<(&str, &str)>,
    ) -> Result<Self> {
        let policy = toml_text::parse(&text, alias).map_err(|why| invalid(&origin, &why))?;
        let written = Self { policy, origin, file, text };
        if written.policy.version.is_some_and(|version| version != 1) {
            return Err(written.locate(invalid(&written.origin, "version must be 1")));
        }
        Ok(written)
    }

    /// Resolves `part`, which is some or all of its rules.
    pub fn resolve(&self, part: PolicyFile, base: Base) -> Result<Rules> {
        part.resolve(base, Some(&self.origin)).map_err(|error| self.locate(error))
    }

    /// Adds the line to an error about one of its keys.
    pub fn locate(&self, error: Error) -> Error {
        Error { message: toml_text::with_line(&error.message, &self.origin, &self.text), ..error }
    }

    pub fn error(&self, key: &str, why: &str, remedy: &str) -> Error {
        self.locate(Code::InvalidPolicy.error(format!("{}: {key} {why}", self.origin), remedy))
    }

    /// The key by which it chooses a policy.
    pub fn choosing_key(&self) -> &'static str {
        let table = self.text.parse::<toml::Table>().unwrap_or_default();
        if table.contains_key("policy") { "policy" } else { "extends" }
    }
}

/// A policy by name or from a file, and then those that it extends.
pub fn chain(choice: &OsStr, beside: &Path, host: &Host) -> Result<Vec<Written>> {
    let mut chain: Vec<Written> = Vec::new();
    let mut next = Some(choice.to_owned());
    while let Some(choice) = next.take() {
        let beside = chain.last().and_then(|it| it.file.as_ref()?.parent()).unwrap_or(beside);
        let file = file_of(&choice, beside, host);
        let origin =
            file.as_ref().map_or(choice.as_os_str(), |file| file.as_os_str()).display().to_string();
        let text = match &file {
            Some(file) => input::read_file(file, Code::InvalidPolicy)?,
            None => built_in(&choice, host)?.to_owned(),
        };
        if chain.len() == MAX_EXTENDS {
            return Err(invalid(&origin, "extends goes round in a circle, or over 16 levels deep"));
        }
        let written = Written::parse(text, origin, file, None)?;
        next = written.policy.extends.clone().map(OsString::from);
        chain.push(written);
    }
    Ok(chain)
}

/// Loads a policy by name or from a file, with those that it extends.
pub fn load(choice: &OsStr, host: &Host, workspace: &Path) -> Result<Rules> {
    let base = host.base(workspace);
    let chain = chain(choice, &host.cwd, host)?;
    let mut rules = Rules::default();
    rules.contract.grants.push(Grant::new(workspace, Access::Read, Source::Policy));
    for file in chain.iter().filter_map(|written| written.file.as_ref()) {
        protect_by_default(&mut rules.contract, base, file);
    }
    for written in chain.iter().rev() {
        let mut layer = written.resolve(written.policy.clone(), base)?;
        for named in &mut layer.contract.named_protections {
            named.beside = written.file.as_deref().and_then(Path::parent).map(Path::to_owned);
            // These are checked later, once the options' grants are known.
            let quoted = format!("{}: `{}`", named.option, named.path.display());
            if let Some(line) = toml_text::line_of(&quoted, &written.origin, &written.text) {
                named.option = format!("line {line} of {}", named.option);
            }
        }
        rules.layer(layer);
    }
    Ok(rules)
}

/// Whether a choice of policy names a file by its path.
pub fn is_path(choice: &Path) -> bool {
    choice.components().count() > 1 || choice.extension().is_some_and(|ext| ext == "toml")
}

/// The file that `choice` stands for. A bare name never means a file in the workspace.
pub fn file_of(choice: &OsStr, beside: &Path, host: &Host) -> Option<PathBuf> {
    if is_path(choice.as_ref()) {
        return Some(host.base(beside).absolute(choice.as_ref()));
    }
    let own = host.config_dir.join(format!("policies/{}.toml", choice.display()));
    let is_built_in = BUILT_IN.iter().any(|(name, _)| choice == *name);
    if !is_built_in && own.is_file() { Some(own) } else { None }
}

fn built_in(choice: &OsStr, host: &Host) -> Result<&'static str> {
    let found = BUILT_IN.iter().find(|(name, _)| choice == *name).map(|(_, source)| *source);
    found.ok_or_else(|| {
        let own = host.config_dir.join("policies");
        Code::InvalidPolicy.error(
            format!("there is no policy named `{}`", choice.display()),
            format!(
                "Use workspace, read-only, docs, ci, a .toml file, or a name from {}.",
                own.display()
            ),
        )
    })
}

fn invalid(origin: &str, why: &str) -> Error {
    let remedy = "Correct the file; docs/contracts.md describes each key.";
    Code::InvalidPolicy.error(format!("{origin}: {why}"), remedy)
}
