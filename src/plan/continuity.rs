//! Plans what passes between a workspace's sessions: where the CLI's memory comes from and goes to,
//! and which runs share what is remembered.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::carry;
use super::context::Context;
use super::git::own::OwnRepository;
use super::host::{Host, workspace_name};
use super::model::Model;
use super::not_carried::NotCarried;
use super::paths::RunPaths;
use super::policy::Rules;
use super::shield::{MEMORY_DIR, SAVED_DIR};
use super::sources::{Origin, Sources};
use super::trust::Trust;
use crate::contract::checked::Saved;
use crate::contract::{Access, Contract, Grant, Source};
use crate::error::{Context as _, Result};
use crate::harness::remember::project_name;
use crate::harness::{Additions, Harness};
use crate::{os_text, text};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Continuity {
    /// The main checkout of the workspace's repository, under which the CLIs file what they know.
    #[serde(with = "os_text")]
    pub project: PathBuf,
    /// The files of what is remembered, each laid over the one before. The run adds to the last.
    #[serde(with = "os_text")]
    pub records: Vec<PathBuf>,
    pub memory: Option<Memory>,
    /// Whether the user's answers to the CLI's questions come in and are kept.
    pub keeps_answers: bool,
    /// The frozen settings file, relative to HOME, in which the CLI may still save its preferences.
    #[serde(with = "os_text")]
    pub saved_settings: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    /// The user's own notes, which the run starts from and never changes.
    #[serde(with = "os_text")]
    pub from: Option<PathBuf>,
    /// Where the run has its copy.
    #[serde(with = "os_text")]
    pub dir: PathBuf,
    /// Globs of the files that do not pass.
    pub left_out: Vec<String>,
}

/// What the CLI's settings say of its memory.
#[derive(Default)]
pub struct MemorySettings {
    is_on: bool,
    moved: Option<Moved>,
}

struct Moved {
    to: PathBuf,
    by: String,
    by_workspace: bool,
}

impl MemorySettings {
    pub fn read(harness: &Harness, sources: &Sources, context: &Context) -> Self {
        let Some(memory) = &harness.remember.memory else { return Self::default() };
        let found = memory.moved_by.iter().flat_map(|it| sources.all(it, "")).next();
        let moved = found.and_then(|found| {
            Some(Moved {
                to: context.host.base(context.workspace).absolute(found.text()?.as_ref()),
                by: found.field.describe(),
                by_workspace: matches!(&found.field.origin, Origin::Uncopied(it) if it.is_relative()),
            })
        });
        let is_on = |it: &String| sources.all(it, "").first().is_some_and(|found| !found.is_off());
        Self { is_on: memory.when.iter().all(is_on), moved }
    }

    /// The memory that the run gets, and what leads the CLI to it or turns it off.
    pub fn plan(
        self,
        harness: &Harness,
        model: &Model,
        context: &Context,
        omissions: &mut Vec<NotCarried>,
    ) -> Result<(Option<Memory>, Additions)> {
        let Context { rules, trust, paths, project, .. } = context;
        let Some(contract) = &harness.remember.memory else { return Ok(Default::default()) };
        let is_shielded = model.shield().is_some();
        let is_wanted = self.is_on && rules.remembers();
        if is_shielded && !(is_wanted && context.is_brokered) {
            if is_wanted {
                let why = "a link in it could lead the CLI to your login's token";
                omissions.push(NotCarried::new("the CLI's memory", why, "Use `full` enforcement."));
            }
            return Ok((None, contract.off.clone()));
        }
        let stays_in_place = self.moved.as_ref().is_some_and(|it| trust.is_writable(&it.to));
        if !is_wanted || stays_in_place && !is_shielded {
            return Ok(Default::default());
        }

        let usual = contract.dir.replace("{project}", &project_name(&project.to_string_lossy()));
        let dir =
            if is_shielded { paths.shield().join(MEMORY_DIR) } else { paths.home.join(&usual) };
        let mut pin = Additions::default();
        // In a job's own repository, the CLI would name the directory after another project.
        let is_job = OwnRepository::of_workspace(trust.workspace).is_some();
        if is_shielded || self.moved.is_some() || is_job {
            let values = [("{memory}", &*dir.to_string_lossy())];
            pin = contract.pin.with(&values).step("pin the memory's directory")?;
        }
        let original = match self.moved {
            _ if rules.carry_settings == Some(false) => None,
            None => Some(carry::original(harness, trust.host, usual.as_ref())),
            Some(Moved { to, by, by_workspace: true }) if !stays_in_place => {
                let why =
                    format!("only {by} names it, and the workspace cannot choose what comes in");
                omissions.push(NotCarried::new(to.display(), why, "Name it in your own settings."));
                None
            }
            Some(Moved { to, .. }) => Some(to),
        };
        let mut from = None;
        if let Some(original) = original.filter(|dir| dir.is_dir()) {
            from = trust.derive(&original);
            if from.is_none() {
                let (why, remedy) =
                    ("where it leads cannot be trusted", "Make it a plain directory.");
                omissions.push(NotCarried::new(original.display(), why, remedy));
            }
        }
        Ok((Some(Memory { from, dir, left_out: contract.left_out.clone() }), pin))
    }
}

/// What the plan has settled by the time that the grants are whole.
pub struct Settled<'a> {
    pub harness: &'a Harness,
    pub rules: &'a Rules,
    pub trust: &'a Trust<'a>,
    pub paths: &'a RunPaths,
    pub project: &'a Path,
    /// The paths that a shielded login freezes, if the broker is there to hold them.
    pub frozen: &'a [PathBuf],
}

impl Continuity {
    /// Comes after the grants have been classified, since its directories do not exist yet.
    pub fn complete(run: &Settled, memory: Option<Memory>, contract: &mut Contract) -> Self {
        let Settled { harness, rules, paths, .. } = run;
        let mut continuity = Self {
            project: run.project.to_owned(),
            memory,
            keeps_answers: rules.carry_settings != Some(false),
            ..Self::default()
        };
        if continuity.keeps_answers {
            let files = harness.remember.answers.iter().filter_map(|it| it.saved_in.as_ref());
            for path in files.map(|file| run.project.join(file)) {
                if !contract.checks.drafted.contains(&path) {
                    contract.checks.drafted.push(path);
                }
            }
        }
        if !rules.remembers() {
            return continuity;
        }
        continuity.records = records(run, contract);
        if let Some(memory) = &continuity.memory
            && memory.dir.starts_with(paths.shield())
        {
            // The broker makes no link under such a grant.
            contract.grants.push(Grant::new(&memory.dir, Access::Markdown, Source::Session));
        }
        let is_frozen = |file: &str| run.frozen.iter().any(|path| path == Path::new(file));
        if let Some(preferences) = harness.remember.settings.iter().find(|it| is_frozen(&it.file)) {
            let (dir, file) = (paths.shield().join(SAVED_DIR), PathBuf::from(&preferences.file));
            let path = dir.join(file.file_name().unwrap_or_default());
            contract.grants.push(Grant::new(dir, Access::Write, Source::Session));
            contract.checks.saved = Some(Saved { path, keys: preferences.keys.clone() });
            continuity.saved_settings = Some(file);
        }
        continuity
    }
}

/// Notes and prompts steer whichever run gets them. A run that can write the workspace's
/// instructions could do that anyway, so what it leaves goes to every later run. What any other
/// leaves goes only to runs with the same grants.
fn records(run: &Settled, contract: &Contract) -> Vec<PathBuf> {
    let Settled { harness, trust, .. } = run;
    let dir = remembered_dir(trust.host, trust.workspace);
    let common = dir.join(format!("{}.json", harness.name));
    let keeper_rules = contract.rules();
    let mut instructions = harness.workspace.instructions.iter().map(String::as_str).chain([""]);
    let can_instruct =
        instructions.all(|name| keeper_rules.keeps_file(&trust.workspace.join(name)));
    // The common record has parts of the user's own notes.
    let is_personal = run.rules.carry_settings != Some(false);
    if can_instruct && is_personal {
        return vec![common];
    }
    let grants = contract.grants.iter().filter(|grant| grant.source.is_explicit());
    let grants: Vec<_> = grants.map(|grant| (&grant.path, grant.access)).collect();
    let hidden: Vec<_> = contract.hidden.iter().map(|rule| &rule.path).collect();
    let digest = text::sha256(format!("{is_personal} {grants:?} {hidden:?}"));
    let own = dir.join(format!("{}-{}.json", harness.name, &digest[..16]));
    if is_personal { vec![common, own] } else { vec![own] }
}

/// Not among the workspace's caches, which go with its last session.
fn remembered_dir(host: &Host, workspace: &Path) -> PathBuf {
    host.state_dir.join("remembered").join(workspace_name(workspace))
}
