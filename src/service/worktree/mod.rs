//! A job's worktree and branch. While it is open, git works there in a repository of the job's own.
//! Closing it commits what is left, brings the work into the user's repository, and leaves an
//! ordinary linked worktree.

mod closing;
mod git;
mod opening;
mod others;
mod own;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Service;
use crate::contract::path::resolve;
use crate::error::{Code, Context, Result};
use crate::files::dir::{self, Dir};
use crate::input::read_regular;
use crate::plan::git::own::OwnRepository;
use crate::plan::git::refs::{BRANCHES, Refs};
use crate::plan::git::store::{Store, name_from_hex};
use crate::receipt::git::Git;
use crate::run::recover;

/// In the worktree's git directory: says whose work is in the worktree.
const OWNER: &str = "stockade-owner";

pub struct Worktree<'a> {
    service: &'a Service,
    /// The repository's main checkout.
    checkout: PathBuf,
    pub path: PathBuf,
    id: String,
}

/// What opening and closing a worktree have to tell.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub git: Option<Git>,
    pub kept: Vec<Kept>,
    pub warnings: Vec<String>,
}

/// Work that is not on the job's branch, and where it is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    pub what: String,
    pub branch: Option<String>,
    pub path: Option<String>,
}

/// An id names a directory and a branch.
pub fn check_id(id: &str) -> Result<()> {
    let is_plain = id.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it))
        && !id.starts_with(['.', '-']);
    if is_plain && (1..=100).contains(&id.len()) {
        return Ok(());
    }
    Err(Code::InvalidArguments.error(
        "`id` must be up to 100 letters, digits, `.`, `_` and `-`",
        "Choose another, which starts with a letter or a digit.",
    ))
}

impl<'a> Worktree<'a> {
    /// The worktree lies in `dir`, or beside the repository. Nothing is made yet.
    pub fn new(
        service: &'a Service,
        workspace: Option<&Path>,
        dir: Option<&Path>,
        id: &str,
    ) -> Result<Self> {
        check_id(id)?;
        let checkout = service.host.workspace(workspace)?;
        if Dir::open_exactly(&checkout.join(".git")).is_err() {
            return Err(Code::InvalidArguments.error(
                "a worktree needs a workspace that is a git repository's main checkout",
                "Name the directory that holds `.git`.",
            ));
        }
        let beside = PathBuf::from(format!("{}.worktrees", checkout.display()));
        let parent = service.host.cwd.join(dir.unwrap_or(&beside));
        let path = resolve(&parent).store("reach", &parent)?.real.join(id);
        Ok(Self { service, checkout, path, id: id.to_owned() })
    }

    /// The commit from which a new worktree would start.
    pub fn base(&self) -> Result<String> {
        self.refs().resolve("HEAD").ok_or_else(|| {
            let what =
                format!("{} has no commit to start a worktree from", self.checkout.display());
            Code::InvalidArguments.error(what, "Commit something first.")
        })
    }

    /// Whether the worktree is still `owner`'s, and its branch still has the commit `head`.
    pub fn holds(&self, owner: &str, head: &str) -> bool {
        let has_head = |tip: String| {
            let mut store = Store::default();
            store.add(self.repository().join("objects"), |_| true);
            let names = name_from_hex(tip.as_bytes()).zip(name_from_hex(head.as_bytes()));
            names.is_some_and(|(tip, head)| store.leads_to(tip, &head))
        };
        self.is_owned_by(owner)
            && self.open_repository().is_none()
            && self.refs().resolve(&self.branch_ref()).is_some_and(has_head)
    }

    fn is_owned_by(&self, owner: &str) -> bool {
        let mark = self.linked().and_then(|git_dir| read_regular(&git_dir.join(OWNER)));
        mark.is_some_and(|mark| mark == owner)
    }

    fn branch(&self) -> String {
        format!("stockade/{}", self.id)
    }

    fn branch_ref(&self) -> String {
        format!("{BRANCHES}{}", self.branch())
    }

    fn repository(&self) -> PathBuf {
        self.checkout.join(".git")
    }

    fn refs(&self) -> Refs {
        Refs::new(self.repository(), self.repository())
    }

    /// A name beside the worktree. No id starts with a dot.
    fn beside(&self, ending: &str) -> PathBuf {
        self.path.with_file_name(format!(".{}.{ending}", self.id))
    }

    /// Free names for work that is kept, each as a branch and a directory.
    fn kept_names(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let names = (1..).map(|number| {
            (format!("stockade-kept/{}/{number}", self.id), self.beside(&format!("kept-{number}")))
        });
        names.filter(|(branch, path)| {
            path.symlink_metadata().is_err()
                && self.refs().resolve(&format!("{BRANCHES}{branch}")).is_none()
        })
    }

    /// The git directories of the repository's linked worktrees.
    fn git_dirs(&self) -> impl Iterator<Item = PathBuf> + use<> {
        dir::entries(&self.repository().join("worktrees")).map(|entry| entry.path())
    }

    /// The git directory that the repository has for a worktree at this path, which may be gone.
    fn registered(&self) -> Option<PathBuf> {
        self.git_dirs().find(|git_dir| {
            let pointer = read_regular(&git_dir.join("gitdir")).unwrap_or_default();
            let pointer = git_dir.join(pointer.trim_end_matches('\n'));
            pointer.parent().is_some_and(|it| resolve(it).is_ok_and(|it| it.real == self.path))
        })
    }

    /// That git directory, if the worktree is there and leads to it.
    fn linked(&self) -> Option<PathBuf> {
        let pointer = read_regular(&self.path.join(".git"))?;
        let target = self.path.join(pointer.strip_prefix("gitdir:")?.trim()).canonicalize().ok()?;
        self.registered().filter(|git_dir| target.starts_with(git_dir))
    }

    /// The job's own repository, if the worktree is open.
    fn open_repository(&self) -> Option<OwnRepository> {
        let own = OwnRepository { registered: self.registered()? };
        own.start_file().exists().then_some(own)
    }

    /// Git cannot add two worktrees at once, whichever threads or processes ask.
    fn take_turn(&self) -> Result<File> {
        let parent = self.path.parent().unwrap_or(&self.path);
        fs::create_dir_all(parent).store("create", parent)?;
        File::open(parent).and_then(|dir| dir.lock().map(|()| dir)).store("lock", parent)
    }

    /// Keeps other batches from the worktree with this git directory, until the file is dropped.
    fn claim(&self, git_dir: &Path) -> Result<File> {
        let held = File::open(git_dir).store("open", git_dir)?;
        held.try_lock().map_err(|_| {
            let what = format!("another batch is working on the branch {}", self.branch());
            Code::SessionBusy.error(what, "Wait for it, or change the id.")
        })?;
        Ok(held)
    }

    /// As [`Self::claim`], and no run may be going on in the worktree.
    pub fn claim_idle(&self) -> Result<Option<File>> {
        let held = self.registered().map(|git_dir| self.claim(&git_dir)).transpose()?;
        let state = &self.service.state;
        for session in state.history(&self.path) {
            if recover::look(&session, state).is_ok_and(|run| !session.has_ended(&run)) {
                let what = format!("{} is running in {}", session.id, self.path.display());
                return Err(Code::SessionBusy.error(what, "Wait for it, or stop it."));
            }
        }
        Ok(held)
    }
}
