//! What waits for the user's word in a workspace, and what they have accepted with `stockade trust`.
//!
//! A run can add to `waiting`, so a plan may act only on `accepted`. Another kind of item is one
//! more variant of [`Item`]: `session::waiting` stores it, and `trust` shows and accepts it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::host::workspace_name;
use crate::error::{Code, Context, Result};
use crate::os_text;
use crate::text::name_of;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Item {
    CliAnswer(Answer),
    /// A URL in a repository's config that a run may have put there.
    Remote {
        repository: String,
        /// Such as `remote.origin.url`.
        setting: String,
        url: String,
    },
    /// One content of a project's `.stockade.toml`. Accepting it replaces any other.
    ProjectFile(ProjectFile),
    /// The rules that a run took out of such a file. Accepting this lets them go.
    DisplacedRules(ProjectFile),
    /// What `allow --save` kept. A path is absolute.
    Allowed {
        rule: AllowedRule,
        value: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProjectFile {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    /// Of its text, in UTF-8 with Unix line ends.
    pub sha256: String,
    /// Each as `KEY = VALUE`.
    pub rules: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AllowedRule {
    Host,
    Local,
    Write,
    Read,
    Push,
    Unprotect,
}

/// An answer to one of a CLI's own questions, such as "don't ask again".
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub harness: String,
    /// The harness contract's words for what it does.
    pub means: String,
    /// Relative to HOME.
    pub file: String,
    /// The keys that lead to it in that file, or none for a line of a text file.
    pub at: Vec<String>,
    /// Whether it is one of a list there.
    pub in_list: bool,
    pub value: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trusted {
    pub waiting: Vec<Item>,
    pub accepted: Vec<Item>,
}

impl Item {
    /// The directory in whose record it is kept.
    pub fn home<'a>(&'a self, workspace: &'a Path) -> &'a Path {
        match self {
            Self::ProjectFile(file) | Self::DisplacedRules(file) => {
                file.path.parent().unwrap_or(workspace)
            }
            _ => workspace,
        }
    }

    /// The lines that follow [`Self::describe`].
    pub fn details(&self) -> &[String] {
        match self {
            Self::ProjectFile(file) | Self::DisplacedRules(file) => &file.rules,
            _ => &[],
        }
    }

    /// What accepting it would allow, in one line.
    pub fn describe(&self) -> String {
        match self {
            Self::ProjectFile(file) => format!("use the rules in {}", file.path.display()),
            Self::DisplacedRules(file) => {
                format!("drop the rules that a run took out of {}", file.path.display())
            }
            Self::Allowed { rule, value } => format!("allow: {} {value}", name_of(rule)),
            Self::Remote { setting, url, .. } => {
                format!("git: use your credentials for {setting} = {url}")
            }
            Self::CliAnswer(Answer { harness, means, at, in_list, value, .. }) => {
                match value.as_str() {
                    Some(text) if *in_list || at.is_empty() => format!("{harness}: {means} {text}"),
                    _ => format!("{harness}: {means}"),
                }
            }
        }
    }
}

impl Trusted {
    pub fn path(state_dir: &Path, workspace: &Path) -> PathBuf {
        state_dir.join("trusted").join(workspace_name(workspace) + ".json")
    }

    pub fn read(state_dir: &Path, workspace: &Path) -> Result<Self> {
        let path = Self::path(state_dir, workspace);
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            bytes => bytes.store("read", &path)?,
        };
        serde_json::from_slice(&bytes).map_err(|error| {
            let remedy = "Restore it, or start again with `stockade trust --revoke`.";
            Code::StoreFailure.error(format!("{} is damaged: {error}", path.display()), remedy)
        })
    }
}
