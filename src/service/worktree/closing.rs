//! Brings a job's work into the user's repository. One git works in the job's repository and can
//! write no other. A second writes the user's, and reads nothing of the job's but a pack.

use std::io;

use serde_json::json;

use super::git::{PLAIN_GIT, Script};
use super::others::{Other, Others};
use super::{Kept, Report, Worktree, own};
use crate::error::{Code, Context, Result};
use crate::files::dir::Dir;
use crate::plan::git::own::{OwnRepository, Start};
use crate::plan::git::refs::BRANCHES;
use crate::plan::git::store::name_from_hex;
use crate::receipt::git::Git;
use crate::service::runner::Runs;
use crate::text::clip;

const COMMIT: &str = include_str!("commit.sh");
/// Nothing in the pack is believed: git names each object by its content, and every commit must be whole.
const IMPORT: &str = r#"pack=$1 start=$2; shift 2
    git unpack-objects -q <"$pack"
    git rev-list --objects --quiet "$@" --not "$start"
    git update-ref -m 'stockade: the work of a job' --stdin"#;
const PACK: &str = "work.pack";
/// For a filter or a signing program that never ends.
const TIMEOUT: &str = "30m";
const MAX_OTHERS: usize = 1000;

/// The findings of `commit.sh` that the user has to hear of.
const WARNINGS: [(&str, &str); 5] = [
    ("conflicts", "it left conflicts, which are committed with their markers"),
    ("not_added", "git could not add some of its files"),
    ("unsigned", "the commit of what it left could not be signed"),
    (
        "nested",
        "its branch only names the commit of a submodule or a nested repository, whose files are in the worktree",
    ),
    ("dirty", "some of its work is not committed; `git status` in its worktree shows it"),
];

/// What `commit.sh` printed.
struct Findings(String);

impl Findings {
    fn has(&self, word: &str) -> bool {
        self.0.lines().any(|line| line == word)
    }

    /// The objects on each line that starts with `word`.
    fn objects<'a>(&'a self, word: &'a str) -> impl Iterator<Item = Vec<&'a str>> {
        let lines = self.0.lines().filter_map(move |line| line.strip_prefix(word));
        let lines = lines.map(|rest| rest.split_whitespace().collect::<Vec<_>>());
        lines.filter(|words| words.iter().all(|it| name_from_hex(it.as_bytes()).is_some()))
    }
}

impl Worktree<'_> {
    /// Does nothing to a worktree that is not open. After a failure it is still open, with all its work.
    pub fn close(&self, report: &mut Report) -> Result<()> {
        let Some(own) = self.open_repository() else { return Ok(()) };
        let start = own.start().filter(|start| start.refs.contains_key(&self.branch_ref()));
        let start = start.ok_or(io::ErrorKind::InvalidData).store("read", &own.start_file())?;
        let Others { all: others, warnings } = Others::find(&own, &start)?;
        if others.len() > MAX_OTHERS {
            return Err(Code::LimitExceeded.error(
                format!("the job left over {MAX_OTHERS} branches, tags, stashes and other refs"),
                format!("Delete some in {}, and try again.", self.path.display()),
            ));
        }
        // If the user has removed the worktree, the job's commits are still worth having.
        let has_files = self.path.join(".git").symlink_metadata().is_ok();
        std::fs::create_dir_all(&self.path)
            .and_then(|()| self.point_to(&own.git_dir()))
            .and_then(|()| own::remove_locks(&own))
            .store("write in", &self.path)?;
        let findings = self.commit(&own, &start, has_files, &others);
        if !has_files {
            let pointer = self.path.join(".git");
            std::fs::remove_file(&pointer).store("remove", &pointer)?;
        }
        let findings = findings?;
        let head = findings.objects("head ").find_map(|words| words.first().copied());
        let head = head.ok_or(io::ErrorKind::InvalidData).step("read git's answer")?;

        own::hand_over_large_files(&own).store("write in", own.shared())?;
        let kept = self.import(&own, &start, head, &findings, &others)?;
        self.restore(&own, has_files).store("write in", &own.registered)?;

        report.warnings.extend(warnings);
        let found = WARNINGS.iter().filter(|(word, _)| findings.has(word));
        report.warnings.extend(found.map(|(_, warning)| warning.to_string()));
        let is_kept = |other: &&Other| kept.iter().any(|kept| kept.what == other.what);
        let dropped = others.iter().filter(|other| other.is_named && !is_kept(other));
        let dropped = dropped.map(|other| other.what.as_str()).collect::<Vec<_>>().join(", ");
        if !dropped.is_empty() {
            let dropped = clip(&dropped, 500);
            report.warnings.push(format!("only its own branch outlasts it, so these are gone, and no commit with them: {dropped}"));
        }
        report.kept.extend(kept);
        let (branch, dirty) = (Some(self.branch()), Some(findings.has("dirty")));
        report.git = Some(Git { branch, base: Some(start.base), head: Some(head.into()), dirty });
        Ok(())
    }

    fn commit(
        &self,
        own: &OwnRepository,
        start: &Start,
        has_files: bool,
        others: &[Other],
    ) -> Result<Findings> {
        let mut args = vec![
            self.branch(),
            start.base.clone(),
            start.refs[&self.branch_ref()].clone(),
            has_files.to_string(),
            format!("Commit what the job {} left", self.id),
            own.stand_in().join(own::KNOWN).display().to_string(),
            own.common().join(PACK).display().to_string(),
        ];
        args.extend(others.iter().map(|other| other.object.clone()));
        let workspace = self.path.to_string_lossy();
        let script = Script {
            purpose: "commit the job's work",
            text: &[PLAIN_GIT, COMMIT].concat(),
            args,
            // A filter may run the job's code.
            options: json!({"workspace": workspace, "network": "none", "timeout": TIMEOUT}),
        };
        // This run is not among those that a signal ends: an interrupted job has work too.
        self.run(&Runs::default(), &script).map(Findings)
    }

    /// Moves the job's branch, and makes one for each other ref that has work of its own.
    fn import(
        &self,
        own: &OwnRepository,
        start: &Start,
        head: &str,
        findings: &Findings,
        others: &[Other],
    ) -> Result<Vec<Kept>> {
        let _turn = self.take_turn()?;
        let (branch, mut to_keep) = (self.branch_ref(), Vec::new());
        for words in findings.objects("other ").take(MAX_OTHERS + 1) {
            let [object, commit] = words[..] else { continue };
            let other = others.iter().find(|other| other.object == object);
            to_keep.push((other.map_or("the work on another HEAD", |it| &it.what), commit));
        }
        let (before, now) = (&start.refs[&branch], self.refs().resolve(&branch));
        if let Some(now) = now.as_deref().filter(|now| now != before && *now != head) {
            to_keep.push(("what was put on the branch while the job ran", now));
        }
        if now.as_deref() == Some(head) && to_keep.is_empty() {
            return Ok(Vec::new());
        }
        let mut updates = match &now {
            Some(now) => format!("update {branch} {head} {now}\n"),
            None => format!("create {branch} {head}\n"),
        };
        let pack = own.common().join(PACK).display().to_string();
        let (mut args, mut kept) = (vec![pack, before.clone(), head.into()], Vec::new());
        for ((what, commit), (name, _)) in to_keep.into_iter().zip(self.kept_names()) {
            updates.push_str(&format!("create {BRANCHES}{name} {commit}\n"));
            args.push(commit.into());
            kept.push(Kept { what: what.into(), branch: Some(name), path: None });
        }
        let mut options = self.in_repository();
        options["stdin"] = updates.into();
        let text = &[PLAIN_GIT, IMPORT].concat();
        self.run(
            &Runs::default(),
            &Script { purpose: "take the job's work", text, args, options },
        )?;
        Ok(kept)
    }

    /// Makes it an ordinary linked worktree again.
    fn restore(&self, own: &OwnRepository, has_files: bool) -> io::Result<()> {
        let registered = Dir::open_exactly(&own.registered)?;
        if has_files {
            own::copy_index(&Dir::open_exactly(&own.git_dir())?, &registered)?;
            self.point_to(&own.registered)?;
        }
        own::remove(own)
    }
}
