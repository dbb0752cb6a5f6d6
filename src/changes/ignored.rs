//! Which paths `undo` leaves out: git's own, and what git ignores.
//! A directory's rules are read before anything in it changes, so the agent's own rules never count.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::changes::Reason;
use crate::contract::Source;
use crate::files::dir::Dir;
use crate::plan::Launch;

/// Past these limits no more rules are read, so that more is saved rather than less.
const MAX_DIRECTORIES: usize = 50_000;
const MAX_RULE_BYTES: u64 = 256 << 10;

pub struct Ignored {
    workspace: PathBuf,
    git_dirs: Vec<PathBuf>,
    directories: HashMap<OsString, Scope>,
    rule_bytes: u64,
}

/// What holds for the entries of one directory.
#[derive(Clone)]
enum Scope {
    /// The rules in force, outermost first.
    Rules(Arc<[Arc<Gitignore>]>),
    Skipped(Reason, usize),
}

pub enum Verdict {
    Covered,
    /// A file that git ignores, in a directory that it does not.
    IgnoredFile,
    /// Left out, with all else under this many components of its path.
    Skipped(Reason, usize),
}

impl Ignored {
    pub fn new(launch: &Launch) -> Self {
        let git = launch.contract.grants.iter().filter(|grant| grant.source == Source::Git);
        Self {
            workspace: launch.workspace.clone(),
            git_dirs: git.filter(|grant| grant.writes()).map(|grant| grant.path.clone()).collect(),
            directories: HashMap::new(),
            rule_bytes: 0,
        }
    }

    pub fn judge(&mut self, path: &Path, is_dir: bool) -> Verdict {
        match path.parent().filter(|_| path != self.workspace).map(|dir| self.scope(dir)) {
            Some(Scope::Skipped(reason, depth)) => Verdict::Skipped(reason, depth),
            Some(Scope::Rules(rules)) => self.verdict(&rules, path, is_dir),
            None => Verdict::Covered,
        }
    }

    fn verdict(&self, rules: &[Arc<Gitignore>], path: &Path, is_dir: bool) -> Verdict {
        let skipped = |reason| Verdict::Skipped(reason, path.iter().count());
        let is_git = is_dir && path.ends_with(".git") || self.git_dirs.iter().any(|it| it == path);
        let mut matches = rules.iter().rev().map(|rules| rules.matched(path, is_dir));
        match matches.find(|found| !found.is_none()).is_some_and(|it| it.is_ignore()) {
            _ if is_git && path != self.workspace => skipped(Reason::Git),
            true if is_dir => skipped(Reason::Ignored),
            true => Verdict::IgnoredFile,
            false => Verdict::Covered,
        }
    }

    fn scope(&mut self, dir: &Path) -> Scope {
        if let Some(known) = self.directories.get(dir.as_os_str()) {
            return known.clone();
        }
        let mut unknown = Vec::new();
        let mut scope = Scope::Rules(Arc::default());
        for dir in dir.ancestors() {
            if let Some(known) = self.directories.get(dir.as_os_str()) {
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
            let has_room = self.directories.len() < MAX_DIRECTORIES;
            scope = match self.verdict(outer, dir, true) {
                Verdict::Skipped(reason, depth) => Scope::Skipped(reason, depth),
                _ => match (has_room && dir.starts_with(&self.workspace))
                    .then(|| self.read_rules(dir))
                    .flatten()
                {
                    Some(own) => {
                        Scope::Rules(outer.iter().cloned().chain([Arc::new(own)]).collect())
                    }
                    None => scope,
                },
            };
            if has_room {
                self.directories.insert(dir.into(), scope.clone());
            }
        }
        scope
    }

    fn read_rules(&mut self, dir: &Path) -> Option<Gitignore> {
        let (held, mut bytes) = (Dir::open_exactly(dir).ok()?, Vec::new());
        for name in [".git/info/exclude", ".gitignore"] {
            let file = held.open_file(Path::new(name)).ok();
            let room = MAX_RULE_BYTES - self.rule_bytes;
            if let Some(file) = file.filter(|it| it.metadata().is_ok_and(|it| it.len() < room)) {
                self.rule_bytes += file.take(room).read_to_end(&mut bytes).ok()? as u64;
                bytes.push(b'\n');
            }
        }
        let mut builder = GitignoreBuilder::new(dir);
        for line in String::from_utf8_lossy(&bytes).lines() {
            // As in git, a pattern that is malformed matches nothing.
            let _ = builder.add_line(None, line.trim_start_matches('\u{feff}'));
        }
        builder.build().ok().filter(|rules| !rules.is_empty())
    }
}
