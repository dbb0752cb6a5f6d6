//! Reads the user's name and address from their git config, and nothing else of it:
//! the rest may hold credentials. git itself is not run, since that would be unconfined.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::contract::git_config;
use crate::harness::glob;
use crate::plan::host::Host;

const MAX_INCLUDES: usize = 10;

/// A `.gitconfig` with the identity that the user has in `workspace`, if they have one.
pub fn config(host: &Host, workspace: &Path) -> Option<String> {
    let mut reader = Reader { host, workspace, identity: BTreeMap::new() };
    host.git_configs().iter().for_each(|file| reader.read(file, 0));
    let quote =
        |value: &String| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ");
    let lines =
        reader.identity.iter().map(|(key, value)| format!("\t{key} = \"{}\"\n", quote(value)));
    (!reader.identity.is_empty()).then(|| format!("[user]\n{}", lines.collect::<String>()))
}

struct Reader<'a> {
    host: &'a Host,
    workspace: &'a Path,
    identity: BTreeMap<String, String>,
}

impl Reader<'_> {
    fn read(&mut self, file: &Path, depth: usize) {
        let beside = self.host.base(file.parent().unwrap_or(file));
        for entry in git_config::read(file) {
            let included = match (entry.section.as_str(), entry.key.as_str()) {
                ("user", "name" | "email") => {
                    self.identity.insert(entry.key, entry.value);
                    continue;
                }
                ("include", "path") => true,
                ("includeif", "path") => self.applies(&entry.subsection),
                _ => false,
            };
            if included && depth < MAX_INCLUDES {
                self.read(&beside.absolute(entry.value.as_ref()), depth + 1);
            }
        }
    }

    /// Whether an `includeIf` condition holds. Only those on the repository's place are known.
    fn applies(&self, condition: &str) -> bool {
        let Some((kind @ ("gitdir" | "gitdir/i"), pattern)) = condition.split_once(':') else {
            return false;
        };
        let mut pattern = match pattern.strip_prefix("~/") {
            Some(rest) => format!("{}/{rest}", self.host.home.display()),
            None if pattern.starts_with('/') => pattern.to_owned(),
            None => format!("**/{pattern}"),
        };
        if pattern.ends_with('/') {
            pattern.push_str("**");
        }
        let mut git_dir = self.workspace.join(".git");
        if kind == "gitdir/i" {
            pattern = pattern.to_lowercase();
            git_dir = PathBuf::from(git_dir.to_string_lossy().to_lowercase());
        }
        glob::matches(&pattern, &git_dir, None)
    }
}
