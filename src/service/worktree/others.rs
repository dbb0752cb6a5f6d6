//! Finds each place in a job's repository, besides its branch, that may be the only way to some of
//! its work. The job wrote these files, so nothing but an object's name is taken from them.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use walkdir::WalkDir;

use super::own::STASH;
use crate::error::{Context, Result};
use crate::files::dir::{self, Dir};
use crate::input::read_regular;
use crate::plan::git::own::{OwnRepository, Start};
use crate::plan::git::refs::{BRANCHES, Refs};
use crate::plan::git::reftable::Target;
use crate::plan::git::store::name_from_hex;
use crate::text::clip;

const MAX_LOG: u64 = 256 << 20;
/// Their commits are on a remote.
const FETCHED: [&str; 2] = ["refs/remotes/", "refs/prefetch/"];

/// The files in a worktree's git directory that name commits while an operation is under way.
const HELD: [(&str, &str); 6] = [
    ("rebase-merge/orig-head", "the work from before a rebase"),
    ("rebase-apply/orig-head", "the work from before a rebase"),
    ("MERGE_HEAD", "the other side of a merge"),
    ("rebase-merge/autostash", "the autostash of a rebase"),
    ("rebase-apply/autostash", "the autostash of a rebase"),
    ("MERGE_AUTOSTASH", "the autostash of a merge"),
];

/// What lies in a worktree's git directory until an operation is finished. The first that is there counts.
const UNFINISHED: [(&str, &str); 7] = [
    ("rebase-apply/applying", "`git am`"),
    ("rebase-apply", "a rebase"),
    ("rebase-merge", "a rebase"),
    ("MERGE_HEAD", "a merge"),
    ("CHERRY_PICK_HEAD", "a cherry-pick"),
    ("REVERT_HEAD", "a revert"),
    ("sequencer", "a cherry-pick or a revert"),
];

pub struct Other {
    pub what: String,
    pub object: String,
    /// The job chose its name, which someone may miss even if no commit goes with it.
    pub is_named: bool,
}

#[derive(Default)]
pub struct Others {
    pub all: Vec<Other>,
    pub warnings: Vec<String>,
}

impl Others {
    pub fn find(own: &OwnRepository, start: &Start) -> Result<Self> {
        let mut others = Self::default();
        others.add_shared_refs(&own.common(), start)?;
        let listed = dir::entries(&own.common().join("worktrees"));
        let mut git_dirs: Vec<_> = listed.map(|entry| entry.path()).collect();
        git_dirs.sort();
        let on_branches = commits_on_branches(&own.common())?;
        for git_dir in git_dirs.iter().filter(|it| it.join("HEAD").is_file()) {
            if *git_dir != own.git_dir() {
                others.add_further_worktree(git_dir);
            }
            others.add_state_of(git_dir, &on_branches)?;
        }
        others.add_stashes(&own.common())?;
        Ok(others)
    }

    fn add_shared_refs(&mut self, common: &Path, start: &Start) -> Result<()> {
        for (name, object) in refs_in(common)? {
            let is_fetched = FETCHED.iter().any(|prefix| name.starts_with(prefix));
            let is_unmoved = start.refs.get(&name) == Some(&object);
            if name == start.branch || name == STASH || is_fetched || is_unmoved {
                continue;
            }
            let what = if let Some(branch) = name.strip_prefix(BRANCHES) {
                format!("the branch {branch}")
            } else if let Some(tag) = name.strip_prefix("refs/tags/") {
                format!("the tag {tag}")
            } else if name.starts_with("refs/notes/") {
                format!("the notes {name}")
            } else {
                format!("the ref {name}")
            };
            self.all.push(Other { what, object, is_named: true });
        }
        Ok(())
    }

    fn add_stashes(&mut self, common: &Path) -> Result<()> {
        // Each line of the log has the stash before, and then its own.
        let log = read_log(&common.join("logs").join(STASH))?;
        let stashes = log.lines().rev().filter_map(|line| line.split(' ').nth(1));
        for (number, object) in stashes.filter(|it| is_object(it)).enumerate() {
            let what = format!("stash@{{{number}}}");
            self.all.push(Other { what, object: object.into(), is_named: true });
        }
        // The log may have expired.
        if let Some(latest) = Refs::new(common, common).resolve(STASH) {
            self.add_unnamed("the stash", &latest);
        }
        Ok(())
    }

    fn add_further_worktree(&mut self, git_dir: &Path) {
        let name = clip(&git_dir.file_name().unwrap_or_default().to_string_lossy(), 100);
        // A HEAD that is on a branch is found with the branches.
        let head = read_regular(&git_dir.join("HEAD")).unwrap_or_default();
        self.add_unnamed(&format!("the HEAD of the worktree {name}"), head.trim());
        self.warnings
            .push(format!("it added the worktree {name}, of which only the commits are kept"));
    }

    /// What git keeps for each worktree by itself.
    fn add_state_of(&mut self, git_dir: &Path, on_branches: &HashSet<String>) -> Result<()> {
        for (name, object) in refs_in(git_dir)? {
            self.add_unnamed(&format!("the ref {name}"), &object);
        }
        let log = read_log(&git_dir.join("logs/HEAD"))?;
        // With the latest first, a commit that a later one builds on needs no branch of its own.
        for tip in detached_tips(&log, on_branches).into_iter().rev() {
            self.add_unnamed("the work on a detached HEAD", tip);
        }
        for (file, what) in HELD {
            for object in read_regular(&git_dir.join(file)).unwrap_or_default().lines() {
                self.add_unnamed(what, object);
            }
        }
        if let Some((_, what)) = UNFINISHED.iter().find(|(file, _)| git_dir.join(file).exists()) {
            self.warnings.push(format!("it left {what} unfinished"));
        }
        Ok(())
    }

    fn add_unnamed(&mut self, what: &str, object: &str) {
        if is_object(object) && !self.all.iter().any(|other| other.object == object) {
            self.all.push(Other { what: what.into(), object: object.into(), is_named: false });
        }
    }
}

fn is_object(text: &str) -> bool {
    name_from_hex(text.as_bytes()).is_some()
}

/// A log that cannot be read whole is an error, since any line may lead to work.
fn read_log(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    match Dir::open_file_exactly(path).and_then(|it| it.take(MAX_LOG).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        Ok(length) if length as u64 == MAX_LOG => {
            Err(io::Error::from(ErrorKind::FileTooLarge)).store("read", path)
        }
        read => read.map(|_| String::from_utf8_lossy(&bytes).into_owned()).store("read", path),
    }
}

/// Each ref's whole name, and its object.
fn refs_in(git_dir: &Path) -> Result<Vec<(String, String)>> {
    let all = Refs::new(git_dir, git_dir).all().store("read the refs of", git_dir)?;
    let direct = all.into_iter().filter_map(|(name, target)| match target {
        Target::Object(object) => Some((name, object)),
        Target::Ref(_) => None,
    });
    Ok(direct.collect())
}

/// Every commit that a branch has been at.
fn commits_on_branches(common: &Path) -> Result<HashSet<String>> {
    let mut commits = HashSet::new();
    let logs = WalkDir::new(common.join("logs").join(BRANCHES)).into_iter().flatten();
    for file in logs.filter(|it| it.file_type().is_file()) {
        let log = read_log(file.path())?;
        commits.extend(log.lines().filter_map(|line| Some(line.split(' ').nth(1)?.to_owned())));
    }
    Ok(commits)
}

/// The commits that the job made on a detached HEAD and then switched away from, oldest first.
/// One that it amended or reset away is not among them, since it meant to be rid of that.
fn detached_tips<'a>(log: &'a str, on_branches: &HashSet<String>) -> Vec<&'a str> {
    let (mut made, mut tips) = (HashSet::new(), Vec::new());
    for line in log.lines() {
        let (fields, message) = line.split_once('\t').unwrap_or((line, ""));
        let mut fields = fields.split(' ');
        let (Some(before), Some(after)) = (fields.next(), fields.next()) else { continue };
        let left_detached = match message.strip_prefix("checkout: moving from ") {
            // Git names the branch that it leaves, or else the commit.
            Some(left) => left.starts_with(before),
            None => {
                made.insert(after);
                may_switch(message) && !on_branches.contains(before)
            }
        };
        if left_detached && before != after && made.contains(before) {
            tips.push(before);
        }
    }
    tips
}

/// A rebase may begin by switching to another branch, and `git symbolic-ref` logs no message.
fn may_switch(message: &str) -> bool {
    let (command, rest) = message.split_once(": ").unwrap_or_default();
    message.is_empty() || command.starts_with("rebase") && rest.starts_with("checkout ")
}
