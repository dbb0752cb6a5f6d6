//! Makes a worktree ready for a job: clean, and never one whose checkout did not finish.
//! Whatever had its place or its branch is kept under another name.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::git::{PLAIN_GIT, Script};
use super::{Kept, OWNER, Report, Worktree, own};
use crate::error::{Code, Context, Result};
use crate::files::dir::{self, Dir};
use crate::plan::git::own::OwnRepository;
use crate::plan::git::refs::Refs;
use crate::receipt::git::Git;

/// Lies beside the worktree from before its checkout until after.
const UNFINISHED: &str = "unfinished";

impl Worktree<'_> {
    /// Opens the worktree at `base`. If `goes_on`, one that is `owner`'s is used as it was left.
    /// The file keeps other batches away.
    pub fn open(
        &self,
        owner: &str,
        base: &str,
        goes_on: bool,
        report: &mut Report,
    ) -> Result<File> {
        let earlier = self.claim_idle()?;
        // Whoever opened it last may have been killed.
        self.close(report)?;
        let _turn = self.take_turn()?;
        let is_on_branch = |git_dir: &PathBuf| self.has_branch(git_dir);
        let (git_dir, held) = match (self.linked().filter(is_on_branch), earlier) {
            (Some(git_dir), Some(held)) if goes_on && self.is_owned_by(owner) => (git_dir, held),
            (_, earlier) => {
                drop(earlier);
                let git_dir = self.make(base, report)?;
                let mark = Dir::open_exactly(&git_dir).map_err(io::Error::from);
                mark.and_then(|dir| dir.replace_file(OWNER.as_ref(), owner.as_bytes()))
                    .store("write in", &git_dir)?;
                let held = self.claim(&git_dir)?;
                (git_dir, held)
            }
        };
        let repository = OwnRepository { registered: git_dir };
        own::make(&repository, &self.path, &self.branch_ref(), base)
            .and_then(|()| self.point_to(&repository.git_dir()))
            .store("make the job's repository in", &repository.registered)?;
        let head = self.refs().resolve(&self.branch_ref());
        report.git =
            Some(Git { branch: Some(self.branch()), base: Some(base.into()), head, dirty: None });
        Ok(held)
    }

    fn has_branch(&self, git_dir: &Path) -> bool {
        Refs::new(git_dir, self.repository()).branch() == Some(self.branch_ref())
    }

    pub(super) fn point_to(&self, git_dir: &Path) -> io::Result<()> {
        let mut pointer = Dir::open_exactly(&self.path)?.create_file(".git".as_ref(), 0o666)?;
        pointer.write_all(&[b"gitdir: ", git_dir.as_os_str().as_bytes(), b"\n"].concat())
    }

    /// Returns the new worktree's git directory.
    fn make(&self, base: &str, report: &mut Report) -> Result<PathBuf> {
        let name = self.path.to_string_lossy();
        if self.is_half_made() {
            if let Some(aside) = self.set_unfinished_aside().store("move", &self.path)? {
                let what = format!("the checkout of {name} never finished, so it is made again");
                report.warnings.push(format!("{what}; what was there is in {}", aside.display()));
            }
        } else if self.linked().is_none() && dir::entries(&self.path).next().is_some() {
            return Err(Code::InvalidArguments.error(
                format!("{name} belongs to another repository, or to none"),
                "Change the id or --worktree-dir.",
            ));
        }
        self.keep_earlier(base, report)?;

        let mark = self.beside(UNFINISHED);
        File::create(&mark).store("create", &mark)?;
        fs::create_dir_all(&self.path).store("create", &self.path)?;
        // The user's hooks set a new worktree up, and may copy settings there or use a local server.
        let mut options = self.in_repository();
        options["write"] = json!([".git", name]);
        options["unprotect"] = json!([name]);
        options["network"] = "open".into();
        let add = Script {
            purpose: "add the worktree",
            text: r#"exec git worktree add -q -B "$1" "$2" "$3""#,
            args: vec![self.branch(), name.to_string(), base.into()],
            options,
        };
        if let Err(error) = self.run(&self.service.runs, &add) {
            if fs::remove_dir(&self.path).is_ok() || !self.path.exists() {
                let _ = fs::remove_file(&mark);
            }
            return Err(error);
        }
        fs::remove_file(&mark).store("remove", &mark)?;
        self.linked().ok_or(io::ErrorKind::NotFound).store("find the git directory of", &self.path)
    }

    /// Frees the path and the branch. An earlier worktree stays one, with its ignored files.
    fn keep_earlier(&self, base: &str, report: &mut Report) -> Result<()> {
        let linked = self.linked();
        if linked.is_none() {
            self.unregister().store("write in", &self.checkout)?;
        }
        // With another `--worktree-dir`, the branch may be checked out at another path.
        let holder = self.git_dirs().find(|git_dir| self.has_branch(git_dir));
        let _idle = holder.as_ref().map(|git_dir| self.claim(git_dir)).transpose()?;
        if let Some(registered) = holder.clone()
            && (OwnRepository { registered }).start_file().exists()
        {
            let what = format!("the branch {} is open in another worktree", self.branch());
            return Err(Code::SessionBusy.error(what, "Change the id, or use that directory."));
        }
        let Some((branch, aside)) = self.kept_names().next() else { return Ok(()) };
        let mut kept = Kept { what: "the earlier work".into(), branch: None, path: None };
        let tip = self.refs().resolve(&self.branch_ref());
        if tip.is_some_and(|tip| tip != base || holder.is_some()) {
            // In a reftable, git cannot change the `HEAD` of a worktree that the run may not write.
            let mut options = self.in_repository();
            if linked.is_some() {
                options["write"] = json!([".git", self.path.to_string_lossy()]);
            }
            let rename = Script {
                purpose: "rename the earlier branch",
                text: &[PLAIN_GIT, r#"git branch -m "$1" "$2""#].concat(),
                args: vec![self.branch(), branch.clone()],
                options,
            };
            self.run(&self.service.runs, &rename)?;
            kept.branch = Some(branch);
        }
        if let Some(git_dir) = linked {
            let pointer = [aside.join(".git").as_os_str().as_bytes(), b"\n"].concat();
            // In the other order, a crash would leave a worktree that looks removed.
            Dir::open_exactly(&git_dir)
                .map_err(io::Error::from)
                .and_then(|dir| dir.replace_file("gitdir".as_ref(), &pointer))
                .and_then(|()| fs::rename(&self.path, &aside))
                .store("move", &self.path)?;
            kept.path = Some(aside.display().to_string());
        }
        if kept.branch.is_some() || kept.path.is_some() {
            report.kept.push(kept);
        }
        Ok(())
    }

    /// Earlier releases left no mark. Git itself locks a worktree while it adds it, and writes
    /// the index after the last file.
    fn is_half_made(&self) -> bool {
        let is_being_added =
            |dir: PathBuf| dir.join("locked").exists() && !dir.join("index").exists();
        self.beside(UNFINISHED).exists() || self.linked().is_some_and(is_being_added)
    }

    /// No job has run in it, but the user may have worked there. Returns where it went, unless
    /// it held nothing.
    fn set_unfinished_aside(&self) -> io::Result<Option<PathBuf>> {
        // Without the pointer, only the mark would tell the next batch what this directory is.
        File::create(self.beside(UNFINISHED))?;
        if !self.path.exists() {
            return Ok(None);
        }
        // It would lead to the HEAD and the index of the worktree that takes this one's place.
        let pointer = self.path.join(".git");
        if pointer.is_file() {
            fs::remove_file(pointer)?;
        }
        if dir::entries(&self.path).next().is_none() {
            return Ok(None);
        }
        let numbered = |number| self.beside(&format!("{UNFINISHED}-{number}"));
        let aside = (1..).map(numbered).find(|place| place.symlink_metadata().is_err());
        let aside = aside.unwrap_or_default();
        fs::rename(&self.path, &aside)?;
        Ok(Some(aside))
    }

    /// Has the repository forget an earlier worktree at this path, which is now empty.
    /// `git worktree prune` would also forget those of the user's that are on an unmounted disk.
    fn unregister(&self) -> io::Result<()> {
        while let Some(git_dir) = self.registered() {
            let (list, name) = dir::split(&git_dir)?;
            Dir::open_exactly(list)?.remove(name)?;
        }
        Ok(())
    }
}
