//! Checked writes: the supervisor's decisions on git's own files and on settings.
//!
//! Git has to write some files that would later run a program outside the sandbox, and the user's
//! editor reads them while the run lasts. So each file under a checked name is either from before the
//! run or was judged here, and the run never has one open for writing.

mod arrivals;
mod checkouts;
mod cli_settings;
mod config;
mod content;
mod files;
mod history;
mod lfs;
pub mod log;
mod others_refs;
mod pointers;
mod project_file;
pub mod rebase;
mod template;
mod tracked;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use stockade_keeper::protocol::{Act, Caller, Verdict};

use crate::contract::Contract;
use crate::contract::checked::{KNOWN, Role, Roles, View, is_named};
use crate::input::read_regular;
use crate::plan::git;
use crate::plan::host::Host;
use crate::session::RunDir;
use checkouts::Checkouts;
pub use cli_settings::DRAFTED;
use cli_settings::Drafts;
use files::Kind;
use log::Log;
use others_refs::OthersRefs;

/// Of the paths that nested repositories' configs name. Each costs every write of the run some time.
const MAX_LISTED: usize = 4096;
/// These move a new descriptor to another number before they write, where its writes are not trapped.
const SHELLS: [&str; 7] = ["ash", "bash", "dash", "fish", "ksh", "sh", "zsh"];

const HELD: &str = "it belongs to a worktree that the run cannot write";

pub struct Checker {
    contract: Contract,
    workspace: PathBuf,
    host: Host,
    checkouts: Checkouts,
    configs: HashMap<PathBuf, config::Memory>,
    /// What has been written so far to the files that were opened for it.
    staged: HashMap<PathBuf, content::Staged>,
    earlier: tracked::Earlier,
    /// How many of the contract's checked paths the keeper knows of.
    told: usize,
    new_urls: usize,
    log: Log,
    drafts: Drafts,
    project_files: project_file::ProjectFiles,
    others_refs: OthersRefs,
}

enum Stop {
    Refused { path: PathBuf, why: String },
    Fails(io::Error),
}

impl<E: Into<io::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Fails(error.into())
    }
}

type Judged<T = ()> = Result<T, Stop>;

fn refuse<T>(path: &Path, why: impl Into<String>) -> Judged<T> {
    Err(Stop::Refused { path: path.to_owned(), why: why.into() })
}

fn is_regenerated(path: &Path) -> bool {
    path.ancestors().take(2).any(|dir| KNOWN.regenerated.iter().any(|known| dir.ends_with(known)))
}

/// The program that asks. Any program can call itself git, so this only spares the others a write
/// that would come to nothing. No content is accepted because of it.
#[derive(Clone, Copy, PartialEq)]
enum Program {
    Git,
    Shell,
    Other,
}

impl Program {
    fn of(thread: i32) -> Self {
        let name = read_regular(format!("/proc/{thread}/comm").as_ref()).unwrap_or_default();
        match name.trim_end() {
            name if name == "git" || name.starts_with("git-") => Self::Git,
            name if SHELLS.contains(&name) => Self::Shell,
            _ => Self::Other,
        }
    }
}

impl Checker {
    /// Call this before the agent starts.
    pub fn new(
        contract: &Contract,
        workspace: &Path,
        host: &Host,
        run: &RunDir,
    ) -> io::Result<Self> {
        Ok(Self {
            contract: contract.clone(),
            workspace: workspace.to_owned(),
            host: host.clone(),
            checkouts: Checkouts::new(workspace)?,
            configs: HashMap::new(),
            staged: HashMap::new(),
            earlier: tracked::Earlier::default(),
            told: contract.checks.paths.len(),
            new_urls: 0,
            log: Log::new(&run.checked()),
            drafts: Drafts::new(run.drafts()),
            project_files: project_file::ProjectFiles::new(&host.state_dir),
            others_refs: OthersRefs::default(),
        })
    }

    /// Something in this directory is about to change for the first time.
    pub fn visit(&mut self, dir: &Path) -> io::Result<()> {
        // A linked worktree's git directory lies outside, and is found only through the workspace.
        for dir in [&self.workspace.clone(), dir] {
            for (checkout, repository) in self.checkouts.visit(dir) {
                // The plan has what the workspace's own repository names.
                if !self.workspace.starts_with(&checkout) {
                    let named = self.named_by(&checkout, &repository);
                    self.list(named)?;
                }
            }
        }
        self.checkouts.record_refs_around(dir);
        Ok(())
    }

    pub fn check(&mut self, caller: Caller, path: &Path, act: Act) -> io::Result<Verdict> {
        let effects = project_file::effects(path, &act);
        match self
            .check_index(caller, &act)
            .and_then(|()| self.judge(Program::of(caller.thread), path, act))
        {
            Ok(verdict) => {
                effects.into_iter().try_for_each(|effect| self.project_files.note(effect))?;
                Ok(verdict)
            }
            Err(Stop::Fails(error)) => Err(error),
            Err(Stop::Refused { path, why }) => {
                tracing::debug!(?path, why, "refused a checked write");
                self.log.refusal(&path, why);
                Ok(Verdict::Refuse(path))
            }
        }
    }

    /// Goes by a contract that `stockade allow` has widened. More of what the checkouts name may now
    /// be writable, so that is looked up again.
    pub fn adopt(&mut self, mut wider: Contract) -> io::Result<()> {
        let mut found = self.contract.checks.paths.clone();
        found.retain(|path| !wider.checks.lifts(path) && !wider.checks.paths.contains(path));
        wider.checks.paths.extend(found);
        self.contract = wider;
        self.told = 0;
        for (checkout, repository) in self.checkouts.all() {
            if !self.workspace.starts_with(&checkout) {
                let named = self.named_by(&checkout, &repository);
                self.list(named)?;
            }
        }
        Ok(())
    }

    /// With the paths that have become checked during the run.
    pub fn contract(&self) -> &Contract {
        &self.contract
    }

    /// Gives the receipt the reason for a refusal that was decided elsewhere.
    pub fn note_refusal(&mut self, path: &Path, why: String) {
        self.log.refusal(path, why);
    }

    /// The paths that have become checked since this was last called.
    pub fn newly_listed(&mut self) -> Vec<PathBuf> {
        let paths = &self.contract.checks.paths;
        paths[std::mem::replace(&mut self.told, paths.len())..].to_vec()
    }

    /// Git goes on when it cannot write a file. From a part of a checkout it would then record a
    /// switch that reached only that part, and the next `commit -a` would revert the rest.
    fn check_index(&self, caller: Caller, act: &Act) -> Judged {
        match act {
            Act::Move(to)
                if caller.was_refused
                    && self.contract.checks.is_partial
                    && is_named(to, "index") =>
            {
                refuse(
                    to,
                    "git has to change files outside the workspace: start at the repository's root",
                )
            }
            _ => Ok(()),
        }
    }

    fn judge(&mut self, program: Program, path: &Path, act: Act) -> Judged<Verdict> {
        if let Some(saved) = &self.contract.checks.saved
            && cli_settings::concerns(saved, path, &act)
        {
            return cli_settings::judge(saved, path, &act).map(|()| Verdict::Allow);
        }
        self.others_refs.check(self.contract.checks.own_repository.as_deref(), path, &act)?;
        self.visit(path.parent().unwrap_or(path))?;
        let role = self.roles().of(path, &View::default());
        if matches!(act, Act::Remove) && self.contract.checks.holds(path) {
            return refuse(path, HELD);
        }
        if role == Some(Role::Named) && program != Program::Git && is_regenerated(path) {
            match act {
                Act::MakeDirectory => return Ok(Verdict::Allow),
                Act::Create => {
                    self.log.dropped(path);
                    return Ok(Verdict::Drop);
                }
                Act::Open { .. } => return Ok(Verdict::Drop),
                Act::Remove if !self.is_disposable(path, &Role::Named) => return Ok(Verdict::Drop),
                _ => {}
            }
        }
        match (act, role) {
            (Act::Create, _) => return self.create(program, path),
            (Act::Open { empties }, Some(role)) => return self.open(program, path, &role, empties),
            (Act::Write(bytes), Some(role)) => self.write(path, &role, &bytes)?,
            (Act::Write(_), None) => return Err(Errno::EBADF.into()),
            (Act::MakeDirectory, _) => self.make_directory(program, path)?,
            (Act::MakeNode, _) => self.make_node(path)?,
            (Act::Symlink(target), _) => self.make_link(program, path, &target)?,
            // The other name would be an unchecked way to write it. This errno makes tools copy.
            (Act::Link(_), Some(_)) => return Err(Errno::EXDEV.into()),
            (Act::Link(to), None) => self.link(program, path, &to)?,
            (Act::Move(to), _) => self.move_tree(program, path, &to)?,
            (Act::Remove, Some(role)) => {
                self.check_removal(program, path, &role)?;
                self.staged.remove(path);
                self.configs.remove(path);
            }
            (Act::ChangeAttributes, Some(role)) => self.change_attributes(program, path, &role)?,
            (Act::Open { .. } | Act::Remove | Act::ChangeAttributes, None) => {}
        }
        Ok(Verdict::Allow)
    }

    fn roles(&self) -> Roles<'_> {
        Roles { contract: &self.contract, workspace: &self.workspace }
    }

    fn check_removal(&mut self, program: Program, path: &Path, role: &Role) -> Judged {
        if role.is_tracked() {
            self.check_tracked_removal(program, path, role)
        } else if self.contract.checks.keeps(path) && !self.is_runs_config(path) {
            refuse(path, "the workspace's own repository needs it")
        } else {
            // Only the user's own are worth putting back. If that fails, it only cannot be put back.
            if !self.is_runs_config(path) {
                let _ = self.earlier.remember(path);
            }
            Ok(())
        }
    }

    fn is_runs_config(&self, path: &Path) -> bool {
        self.configs.get(path).is_some_and(|memory| memory.is_new)
    }

    /// A mode can turn a hook on or off.
    fn change_attributes(&self, program: Program, path: &Path, role: &Role) -> Judged {
        let is_allowed = match role {
            // `cp` and `mv` give a copy its mode and times.
            _ if self.staged.get(path).is_some_and(content::Staged::is_new) => true,
            Role::Settings { .. } | Role::Named => self.is_disposable(path, role),
            // `git init` finds out in this way whether the file system keeps modes.
            Role::Config if program == Program::Git => true,
            Role::Hook if files::kind(path)? == Some(Kind::File) => false,
            _ => !self.contract.checks.keeps(path),
        };
        if is_allowed { Ok(()) } else { refuse(path, "its mode and attributes stay as they are") }
    }

    /// What git would run from the files of this checkout, and is not checked yet.
    fn named_by(&self, checkout: &Path, repository: &Path) -> Vec<PathBuf> {
        let mut named = git::named_by(checkout, repository, &self.contract, &self.host);
        let view = View::default();
        named.retain(|path| {
            !self.contract.checks.lifts(path)
                && self.contract.protection_of(path).is_none()
                && self.roles().of(path, &view).is_none()
        });
        named
    }

    fn list(&mut self, paths: Vec<PathBuf>) -> io::Result<()> {
        let listed = &mut self.contract.checks.paths;
        listed.extend(paths);
        if listed.len() > MAX_LISTED { Err(Errno::EDQUOT.into()) } else { Ok(()) }
    }
}
