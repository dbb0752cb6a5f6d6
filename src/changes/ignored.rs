//! Which paths `undo` leaves out: those that git ignores and does not track.
//!
//! The keeper asks about a directory before anything in it changes. Its rules are read then, so the
//! agent's own never count, and are stored, so that the index is made by the same rules after a crash.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};
use stockade_keeper::protocol::Wanted;

use super::database;
use super::git::{self, tracked::Tracked};
use super::pack;
use crate::files::dir::Dir;
use crate::os_text;
use crate::session::stored;

const STORED_RULES: &str = "undo/ignore-rules.jsonl";
const RULE_FILES: [&str; 2] = [".git/info/exclude", ".gitignore"];
/// Past these limits no more rules are read, so that more is saved rather than less.
const MAX_DIRECTORIES: usize = 50_000;
const MAX_RULE_BYTES: u64 = 256 << 10;

pub struct Ignored {
    workspace: PathBuf,
    /// Empty once the run is over, when the log of edits says which paths were covered.
    tracked: Tracked,
    /// The rules of the directories that have any.
    rules: HashMap<PathBuf, Arc<Gitignore>>,
    scopes: HashMap<OsString, Scope>,
    /// `None` once the run is over, when the workspace may hold the agent's rules.
    reader: Option<RuleReader>,
}

/// What holds for the entries of one directory.
#[derive(Clone)]
enum Scope {
    /// The rules in force, outermost first.
    Rules(Arc<[Arc<Gitignore>]>),
    /// No rules apply to git's own files.
    Git,
    Skipped {
        depth: usize,
    },
}

#[derive(Clone, Copy)]
pub enum Coverage {
    Covered,
    /// A file that git ignores, in a directory that it does not.
    IgnoredFile,
    /// It lies in the ignored directory that is the first `depth` components of its path.
    Skipped {
        depth: usize,
    },
}

#[derive(Serialize, Deserialize)]
struct StoredRules {
    #[serde(with = "os_text")]
    dir: PathBuf,
    text: String,
}

struct RuleReader {
    store: PathBuf,
    bytes_read: u64,
}

impl Ignored {
    /// For a run that is about to start.
    pub fn reading(run: &Path, workspace: &Path) -> Self {
        let reader = RuleReader { store: run.join(STORED_RULES), bytes_read: 0 };
        Self { reader: Some(reader), ..Self::without_rules(workspace) }
    }

    /// For a run that is over, with the rules that were read while it lasted.
    pub fn stored(run: &Path, workspace: &Path) -> io::Result<Self> {
        let mut ignored = Self::without_rules(workspace);
        let lines = match std::fs::read(run.join(STORED_RULES)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            lines => lines?,
        };
        // A torn line's question got no answer, so nothing was done by its rules.
        for line in lines.split(|&byte| byte == b'\n') {
            if let Ok(rules) = serde_json::from_slice(line) {
                ignored.add(rules);
            }
        }
        Ok(ignored)
    }

    fn without_rules(workspace: &Path) -> Self {
        Self {
            workspace: workspace.to_owned(),
            tracked: Tracked::default(),
            rules: HashMap::new(),
            scopes: HashMap::new(),
            reader: None,
        }
    }

    /// The answer to the keeper's question. An ignored file is wanted too: it may be a `.env`,
    /// which git cannot bring back.
    pub fn wanted_in(&mut self, dir: &Path) -> io::Result<Wanted> {
        // A linked worktree's index lies outside it, and has to be read before it changes.
        self.scope(&self.workspace.clone())?;
        Ok(match self.scope(dir)? {
            Scope::Skipped { .. } if !self.tracked.includes(dir) => Wanted::Nothing,
            Scope::Git if git::takes_objects(dir) => Wanted::Lasting,
            _ => Wanted::All,
        })
    }

    pub fn coverage(&mut self, path: &Path, is_dir: bool) -> io::Result<Coverage> {
        let Some(dir) = path.parent() else { return Ok(Coverage::Covered) };
        let by_rules = match self.scope(dir)? {
            _ if path == self.workspace => Coverage::Covered,
            Scope::Git => Coverage::Covered,
            Scope::Skipped { depth } => Coverage::Skipped { depth },
            Scope::Rules(rules) => Self::coverage_by(&rules, path, is_dir),
        };
        let is_tracked = |path| self.tracked.includes(path);
        Ok(match by_rules {
            Coverage::Covered => Coverage::Covered,
            _ if is_tracked(path) || database::main_file_of(path).is_some_and(is_tracked) => {
                Coverage::Covered
            }
            ignored => ignored,
        })
    }

    fn coverage_by(rules: &[Arc<Gitignore>], path: &Path, is_dir: bool) -> Coverage {
        if path.ends_with(".git") {
            return Coverage::Covered;
        }
        // The innermost rules that say anything decide.
        let mut matches = rules.iter().rev().map(|rules| rules.matched(path, is_dir));
        match matches.find(|found| !found.is_none()) {
            Some(found) if found.is_ignore() && is_dir => {
                Coverage::Skipped { depth: path.iter().count() }
            }
            Some(found) if found.is_ignore() => Coverage::IgnoredFile,
            _ => Coverage::Covered,
        }
    }

    /// Works down from the nearest directory that is known, or from the workspace.
    fn scope(&mut self, dir: &Path) -> io::Result<Scope> {
        let mut unknown = Vec::new();
        let mut scope = Scope::Rules(Arc::default());
        for dir in dir.ancestors() {
            if let Some(known) = self.scopes.get(dir.as_os_str()) {
                scope = known.clone();
                break;
            }
            unknown.push(dir);
            if dir == self.workspace {
                break;
            }
        }
        for dir in unknown.into_iter().rev() {
            let Scope::Rules(outer) = &scope else { break };
            // Rules are read only where that is remembered, or they could be read after a change.
            let has_room = self.scopes.len() < MAX_DIRECTORIES;
            if dir.ends_with(".git") && !self.workspace.starts_with(dir) {
                scope = Scope::Git;
            } else if let Coverage::Skipped { depth } = Self::coverage_by(outer, dir, true) {
                scope = Scope::Skipped { depth };
            } else {
                if has_room && dir.starts_with(&self.workspace) {
                    self.read_rules(dir)?;
                }
                if let Some(own) = self.rules.get(dir) {
                    scope = Scope::Rules(outer.iter().chain([own]).cloned().collect());
                }
            }
            if has_room {
                self.scopes.insert(dir.into(), scope.clone());
            }
        }
        Ok(scope)
    }

    fn read_rules(&mut self, dir: &Path) -> io::Result<()> {
        let Some(reader) = &mut self.reader else { return Ok(()) };
        if let Some(rules) = reader.read_and_store(dir)? {
            self.add(rules);
        }
        // The workspace may be a part of a checkout.
        let levels = if dir == self.workspace { usize::MAX } else { 1 };
        dir.ancestors().take(levels).any(|checkout| self.tracked.read(checkout));
        Ok(())
    }

    fn add(&mut self, StoredRules { dir, text }: StoredRules) {
        let mut builder = GitignoreBuilder::new(&dir);
        for line in text.lines() {
            // As in git, a pattern that is malformed matches nothing.
            let _ = builder.add_line(None, line.trim_start_matches('\u{feff}'));
        }
        if let Ok(rules) = builder.build() {
            self.rules.insert(dir, Arc::new(rules));
        }
    }
}

impl RuleReader {
    /// Rules that cannot be read are taken not to exist. Only a failure to store them is an error.
    fn read_and_store(&mut self, dir: &Path) -> io::Result<Option<StoredRules>> {
        let Ok(held) = Dir::open_exactly(dir) else { return Ok(None) };
        let mut bytes = Vec::new();
        for name in RULE_FILES {
            let room = MAX_RULE_BYTES - self.bytes_read;
            if let Ok(file) = held.open_file(Path::new(name))
                && file.metadata().is_ok_and(|found| found.len() < room)
            {
                let Ok(length) = file.take(room).read_to_end(&mut bytes) else { return Ok(None) };
                self.bytes_read += length as u64;
                bytes.push(b'\n');
            }
        }
        if bytes.trim_ascii().is_empty() {
            return Ok(None);
        }
        let rules =
            StoredRules { dir: dir.to_owned(), text: String::from_utf8_lossy(&bytes).into() };
        let mut store = pack::create(&self.store, true)?;
        // It starts a line of its own, even after a write that failed halfway.
        store.write_all(format!("\n{}", stored::to_line(&rules)?).as_bytes())?;
        Ok(Some(rules))
    }
}
