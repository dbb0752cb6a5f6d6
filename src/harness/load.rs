//! Finds harness contracts: built in, in the user's config directory, or in a named file.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::check::problems;
use super::definition::{Harness, distinct};
use crate::error::{Code, Error, Result};
use crate::files::dir;
use crate::input;
use crate::text;

macro_rules! embed {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../harnesses/", $name, ".toml")))),*]
    };
}

const BUILT_IN: &[(&str, &str)] = embed!(
    "amp" "claude" "codex" "droid" "forge" "gemini" "hermes" "kimi" "openclaw" "opencode"
    "opencode2" "pi" "prime" "sidecar-message" "sidecar-session"
);

/// The contracts that can be chosen by name. The user's own replace built-in ones.
pub struct Catalog {
    user_dir: PathBuf,
}

impl Catalog {
    pub fn new(config_dir: &Path) -> Self {
        Self { user_dir: config_dir.join("harnesses") }
    }

    pub fn names(&self) -> Vec<String> {
        let files = dir::entries(&self.user_dir).map(|e| e.path());
        let own = files.filter(|path| is_contract_file(path)).map(|path| stem(&path));
        distinct(own.chain(BUILT_IN.iter().map(|(name, _)| (*name).to_owned())))
    }

    /// A valid contract, by name or from a file.
    pub fn load(&self, choice: &OsStr) -> Result<Harness> {
        let harness = self.parse(choice)?;
        let problems = problems(&harness);
        if problems.is_empty() {
            return Ok(harness);
        }
        let file = self.file_of(choice);
        Err(invalid(file.as_ref().map_or(choice, |file| file.as_os_str()), &problems.join("; ")))
    }

    /// A contract that is well-formed but not yet checked.
    pub fn parse(&self, choice: &OsStr) -> Result<Harness> {
        let (source, path) = self.source(choice)?;
        let harness =
            parse(&source, &stem(&path)).map_err(|why| invalid(path.as_os_str(), &why))?;
        let is_built_in = BUILT_IN.iter().any(|(_, own)| *own == source);
        let digest = if is_built_in { None } else { Some(text::sha256(&source)) };
        Ok(Harness { digest, ..harness })
    }

    /// A contract's text, and where it came from.
    pub fn source(&self, choice: &OsStr) -> Result<(String, PathBuf)> {
        if let Some(path) = self.file_of(choice) {
            return Ok((input::read_file(&path, Code::InvalidHarnessContract)?, path));
        }
        match BUILT_IN.iter().find(|(name, _)| choice == *name) {
            Some((name, source)) => Ok(((*source).to_owned(), name.into())),
            None => Err(Code::HarnessSessionContractMissing.error(
                format!("there is no harness named `{}`", choice.display()),
                format!("Use one of {}, a contract file, or `none`.", self.names().join(", ")),
            )),
        }
    }

    /// The file that `choice` stands for, unless it is built in or unknown.
    pub fn file_of(&self, choice: &OsStr) -> Option<PathBuf> {
        let path = Path::new(choice);
        if path.components().count() > 1 || is_contract_file(path) {
            return Some(path.to_owned());
        }
        let mut candidates = ["toml", "json"]
            .iter()
            .map(|extension| self.user_dir.join(format!("{}.{extension}", choice.display())));
        candidates.find(|path| path.is_file())
    }

    /// The name of the contract for a command, going by its file name.
    pub fn name_for(&self, command: &OsStr) -> Option<String> {
        let name = Path::new(command).file_name()?.to_str()?;
        let names = self.names();
        let named = |name: &str| names.iter().find(|known| *known == name).cloned();
        // `prime` installs `prime-agent`. Only this contract is parsed to see whether that is so.
        let owns = |short: &String| {
            self.parse(short.as_ref()).is_ok_and(|own| own.commands.iter().any(|own| own == name))
        };
        named(name).or_else(|| named(name.split_once('-')?.0).filter(owns))
    }
}

fn parse(source: &str, name: &str) -> Result<Harness, String> {
    let mut harness: Harness = if source.trim_start().starts_with('{') {
        serde_json::from_str(source).map_err(|error| error.to_string())?
    } else {
        toml::from_str(source).map_err(|error| input::toml_problem(source, &error))?
    };
    if harness.name.is_empty() {
        harness.name = name.to_owned();
    }
    if !harness.commands.contains(&harness.name) {
        harness.commands.push(harness.name.clone());
    }
    Ok(harness)
}

fn is_contract_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "toml" || extension == "json")
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn invalid(origin: &OsStr, why: &str) -> Error {
    Code::InvalidHarnessContract.error(
        format!("{}: {why}", origin.display()),
        "Correct the file; `stockade harness show claude` prints a complete example.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::Object;

    #[test]
    fn the_install_scripts_pin_the_versions_that_the_contracts_name() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cli-versions.json");
        let pinned: Object = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        assert!(!pinned.is_empty());
        for (name, version) in pinned {
            let (_, source) = BUILT_IN.iter().find(|(known, _)| *known == name).unwrap();
            assert_eq!(version, parse(source, &name).unwrap().cli_version, "{name}");
        }
    }
}
