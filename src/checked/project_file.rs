//! Notes what the run does to a `.stockade.toml`. Git may switch that file like any other, but until
//! the user says so, what leaves goes on restricting later runs, and what arrives widens none.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use stockade_keeper::protocol::Act;

use crate::contract::checked::is_named;
use crate::files::dir::remove_tree;
use crate::plan::config::project::{self, NAME};
use crate::session::stored;
use crate::text;

/// Of the versions that one run takes away or brings in.
const MAX_VERSIONS: usize = 2000;

/// What an act does to a project's file.
pub enum Effect {
    Leaves(PathBuf),
    /// The content is, or is about to be, what lies at `from`.
    Arrives {
        at: PathBuf,
        from: PathBuf,
    },
}

/// A directory, and the digest of a version of its file.
type Version = (PathBuf, String);

pub struct ProjectFiles {
    state_dir: PathBuf,
    displaced: HashSet<Version>,
    brought_in: HashSet<Version>,
    /// Those of `brought_in` that had no mark from an earlier run.
    marked: Vec<Version>,
}

pub fn effects(path: &Path, act: &Act) -> Vec<Effect> {
    let mut effects = Vec::new();
    if is_named(path, NAME) {
        match act {
            Act::Write(_) => effects.push(Effect::Arrives { at: path.into(), from: path.into() }),
            Act::Open { .. } | Act::Remove | Act::Move(_) => {
                effects.push(Effect::Leaves(path.into()))
            }
            _ => {}
        }
    }
    if let Act::Move(to) | Act::Link(to) = act
        && is_named(to, NAME)
    {
        effects.push(Effect::Leaves(to.clone()));
        effects.push(Effect::Arrives { at: to.clone(), from: path.into() });
    }
    effects
}

impl ProjectFiles {
    pub fn new(state_dir: &Path) -> Self {
        let (displaced, brought_in) = (HashSet::new(), HashSet::new());
        Self { state_dir: state_dir.to_owned(), displaced, brought_in, marked: Vec::new() }
    }

    /// Comes once the act has been allowed, and before the keeper carries it out.
    pub fn note(&mut self, effect: Effect) -> io::Result<()> {
        let (Effect::Leaves(path) | Effect::Arrives { at: path, .. }) = &effect;
        let source = if let Effect::Arrives { from, .. } = &effect { from } else { path };
        // A file that cannot be read refuses a launch, so no run is under it.
        let (Ok(Some(content)), Some(dir)) = (project::read_text(source), path.parent()) else {
            return Ok(());
        };
        if self.displaced.len() + self.brought_in.len() >= MAX_VERSIONS {
            return Err(Errno::EDQUOT.into());
        }
        let version = (dir.to_owned(), text::sha256(&content));
        match effect {
            // No launch before this run's was under it.
            Effect::Leaves(_) if content.is_empty() || self.brought_in.contains(&version) => Ok(()),
            Effect::Leaves(_) => {
                store(&project::displaced_path(&self.state_dir, dir, &version.1), &content)?;
                self.displaced.insert(version);
                Ok(())
            }
            Effect::Arrives { .. } if self.displaced.contains(&version) => {
                // A move may yet fail, so only a write shows that it is back.
                if source == path { self.forget_changes(&version) } else { Ok(()) }
            }
            Effect::Arrives { .. } => {
                let mark = project::arrival_mark(&self.state_dir, dir, &version.1);
                if !mark.exists() {
                    store(&mark, "")?;
                    self.marked.push(version.clone());
                }
                self.brought_in.insert(version);
                Ok(())
            }
        }
    }

    /// The file is as this run found it.
    fn forget_changes(&mut self, (dir, sha256): &Version) -> io::Result<()> {
        for (_, other) in self.marked.extract_if(.., |(place, _)| place == dir) {
            remove_tree(&project::arrival_mark(&self.state_dir, dir, &other))?;
        }
        remove_tree(&project::displaced_path(&self.state_dir, dir, sha256))
    }
}

fn store(path: &Path, content: &str) -> io::Result<()> {
    stored::make_dirs(path.parent().unwrap_or(path))
        .and_then(|()| stored::write_bytes(path, content.as_bytes()))
        .map_err(io::Error::other)
}
