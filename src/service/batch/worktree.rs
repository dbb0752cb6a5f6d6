//! Gives a job a git worktree of its own, and never one whose checkout did not finish.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Batch, Job};
use crate::error::{Code, Context, Result};
use crate::files::dir::{self, Dir};
use crate::input::read_regular;
use crate::service::order::Order;
use crate::service::{Service, lock, sessions};

struct Worktree {
    repository: PathBuf,
    path: PathBuf,
    /// A file that lies beside it from before the checkout until after. No id starts with a dot.
    unfinished_mark: PathBuf,
}

impl Batch<'_> {
    /// The job's worktree, on a branch of its own.
    pub(super) fn worktree(&self, job: &Job) -> Result<String> {
        let host = &self.service.host;
        let repository =
            host.workspace(job.spec.get("workspace").and_then(Value::as_str).map(Path::new))?;
        let beside = PathBuf::from(format!("{}.worktrees", repository.display()));
        let parent = host.cwd.join(self.worktree_dir.as_ref().unwrap_or(&beside));
        let unfinished_mark = parent.join(format!(".{}.unfinished", job.id));
        let tree = Worktree { repository, path: parent.join(&job.id), unfinished_mark };
        let name = tree.path.to_string_lossy().into_owned();

        let _turn = lock(&self.git);
        fs::create_dir_all(&parent).store("create", &parent)?;
        // Another batch may be making the worktree of the same id.
        let _others =
            File::open(&parent).and_then(|dir| dir.lock().map(|()| dir)).store("lock", &parent)?;
        if tree.is_half_made() {
            if let Some(aside) = tree.set_aside().store("move", &tree.path)? {
                let what = format!("the checkout of {name} never finished, so it is made again");
                (self.warn)(&format!("{what}; what was there is in {}", aside.display()));
            }
        } else if tree.git_dir().is_some() {
            return Ok(name);
        } else if dir::entries(&tree.path).next().is_some() {
            return Err(Code::InvalidArguments.error(
                format!("{name} belongs to another repository, or to none"),
                "Change the id or --worktree-dir.",
            ));
        }
        File::create(&tree.unfinished_mark).store("create", &tree.unfinished_mark)?;
        fs::create_dir_all(&tree.path).store("create", &tree.path)?;
        tree.unregister().store("write in", &tree.repository)?;
        self.check_out(&tree, &format!("stockade/{}", job.id))?;
        fs::remove_file(&tree.unfinished_mark).store("remove", &tree.unfinished_mark)?;
        Ok(name)
    }

    /// Git runs the repository's hooks and filters, so it runs confined; the broker's protections
    /// would keep it from making the pointers.
    fn check_out(&self, tree: &Worktree, branch: &str) -> Result<()> {
        let Service { state, runs, .. } = self.service;
        let name = tree.path.to_string_lossy();
        let add = r#"if git show-ref -q --verify "refs/heads/$2"
            then exec git worktree add -q "$1" "$2"; else exec git worktree add -q -b "$2" "$1"; fi"#;
        let spec = json!({
            "command": ["sh", "-c", add, "sh", name, branch], "workspace": tree.repository.to_string_lossy(),
            "policy": "read-only", "write": [name, ".git"], "enforcement": "landlock", "no_config": true,
        });
        let spec = serde_json::from_value(spec).step("order a worktree")?;
        let mut ticket = None;
        let ended = runs.run(&Order { spec, ..Order::default() }, |it| ticket = Some(it))?;
        let stderr = ticket.as_ref().and_then(|it| read_regular(&it.stderr)).unwrap_or_default();
        if let Some(ticket) = ticket {
            sessions::remove(&state.session(ticket.session), state)?;
        }
        if ended.exit_code != 0 {
            if fs::remove_dir(&tree.path).is_ok() || !tree.path.exists() {
                let _ = fs::remove_file(&tree.unfinished_mark);
            }
            return Err(Code::LaunchFailed.error(
                format!("git cannot add the worktree: {}", stderr.trim()),
                "Check the repository.",
            ));
        }
        Ok(())
    }
}

impl Worktree {
    /// Where the repository keeps the worktree's HEAD and index, if it is that repository's.
    fn git_dir(&self) -> Option<PathBuf> {
        let pointer = read_regular(&self.path.join(".git"))?;
        let dir = self.path.join(pointer.strip_prefix("gitdir:")?.trim()).canonicalize().ok()?;
        dir.starts_with(self.repository.join(".git")).then_some(dir)
    }

    /// Earlier releases left no mark. Git itself locks a worktree while it adds it, and writes
    /// the index after the last file.
    fn is_half_made(&self) -> bool {
        let is_being_added =
            |dir: PathBuf| dir.join("locked").exists() && !dir.join("index").exists();
        self.unfinished_mark.exists() || self.git_dir().is_some_and(is_being_added)
    }

    /// No job has run in it, but the user may have worked there. Returns where it went, unless
    /// it held nothing.
    fn set_aside(&self) -> std::io::Result<Option<PathBuf>> {
        // Without the pointer, only the mark would tell the next batch what this directory is.
        File::create(&self.unfinished_mark)?;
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
        let numbered = |number| self.unfinished_mark.with_extension(format!("unfinished-{number}"));
        let aside = (1..).map(numbered).find(|place| place.symlink_metadata().is_err());
        let aside = aside.unwrap_or_default();
        fs::rename(&self.path, &aside)?;
        Ok(Some(aside))
    }

    /// Has the repository forget an earlier worktree at this path, which is now empty.
    /// `git worktree prune` would also forget those of the user's that are on an unmounted disk.
    fn unregister(&self) -> std::io::Result<()> {
        let (git, list) = (self.repository.join(".git"), Path::new("worktrees"));
        let Ok(registered) = Dir::open(&git)?.subdir(list) else { return Ok(()) };
        let ours = self.path.canonicalize()?;
        for entry in dir::entries(&git.join(list)) {
            let Some(pointer) = read_regular(&entry.path().join("gitdir")) else { continue };
            let pointer = entry.path().join(pointer.trim_end_matches('\n'));
            if pointer.parent().is_some_and(|tree| tree.canonicalize().is_ok_and(|it| it == ours)) {
                registered.remove(&entry.file_name())?;
            }
        }
        Ok(())
    }
}
