//! The shapes of the documents that no one type reads or writes. They serve only their schemas,
//! and `python/tests/test_schemas.py` holds them to what the binary writes and accepts.
#![expect(dead_code)]

use schemars::JsonSchema;

use crate::error::Error;
use crate::receipt::Receipt;
use crate::transcript::event::LoggedEvent;

/// What `--receipt` writes. Fields, error codes and enumerations may grow.
#[derive(JsonSchema)]
pub struct ReceiptFile {
    /// The version of the format, which is 1.
    version: u32,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum Outcome {
    Ran(Box<Receipt>),
    /// The launch was refused, and so there is no `session`.
    #[schemars(extend("not" = {"required": ["session"]}))]
    Refused {
        error: Error,
    },
}

/// One line of a run's event log. Fields, types and enumerations may grow.
#[derive(JsonSchema)]
pub struct EventLine {
    /// The SHA-256 of every byte of the log before this line. A log with no seal has none.
    prev: Option<String>,
    /// The version of the format, which is 1.
    version: u32,
    #[serde(flatten)]
    entry: LoggedEvent,
}

/// Where a run may write and read. Strings are trimmed, and an unknown key only gets a warning.
#[derive(JsonSchema)]
pub struct WriteContract {
    /// The workspace.
    #[schemars(pattern(r"\S"))]
    execution_root: String,
    /// Where writes may go, relative to the root. Default: nowhere.
    allowed_prefixes: Option<Vec<String>>,
    /// Those of the allowed prefixes under which only Markdown files may be written.
    markdown_only_prefixes: Option<Vec<String>>,
    /// What may be read besides the system. Default, and when empty: the root.
    read_roots: Option<Vec<String>>,
    /// `explain` answers for a path under a source as for its target, which is a read root.
    read_path_aliases: Option<Vec<Alias>>,
    /// Paths that are never writable.
    protected_paths: Option<Vec<String>>,
    /// The environment of the package at the root.
    dependency_environment: Option<PythonEnvironment>,
    /// The environments of any packages.
    dependency_environments: Option<Vec<PythonEnvironment>>,
}

#[derive(JsonSchema)]
struct AbsolutePath(#[schemars(pattern(r"^\s*/"))] String);

/// A source and its target.
#[derive(JsonSchema)]
#[serde(untagged)]
enum Alias {
    Pair([AbsolutePath; 2]),
    Named { source: AbsolutePath, target: AbsolutePath },
}

/// A Python interpreter, which becomes readable with its packages and its editable installs.
#[derive(JsonSchema)]
struct PythonEnvironment {
    interpreter: AbsolutePath,
    package_root: AbsolutePath,
    pythonpath: Option<SearchPath>,
}

/// Absolute paths, as a list or joined by `:`.
#[derive(JsonSchema)]
#[serde(untagged)]
enum SearchPath {
    List(Vec<AbsolutePath>),
    Joined(String),
}
