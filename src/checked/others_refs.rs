//! In a job's own repository, the user's branches and tags are copies that are thrown away.
//! A change to one is refused, so that the agent does not believe in it.

use std::cell::OnceCell;
use std::path::Path;

use stockade_keeper::protocol::Act;

use super::{Judged, refuse};
use crate::plan::git::own::{OwnRepository, Start};

#[derive(Default)]
pub struct OthersRefs {
    start: OnceCell<Option<Start>>,
}

impl OthersRefs {
    /// Git takes a ref's lock before it moves or deletes it.
    pub fn check(&self, repository: Option<&Path>, path: &Path, act: &Act) -> Judged {
        let (Some(repository), Act::Create) = (repository, act) else { return Ok(()) };
        let Some(name) = path.strip_prefix(repository).ok().and_then(Path::to_str) else {
            return Ok(());
        };
        let name = name.strip_suffix(".lock").unwrap_or(name);
        match self.start.get_or_init(|| OwnRepository::at(repository)?.start()) {
            Some(start) if name != start.branch && start.refs.contains_key(name) => {
                refuse(path, format!("a job may move only its own branch, {}", start.branch))
            }
            _ => Ok(()),
        }
    }
}
