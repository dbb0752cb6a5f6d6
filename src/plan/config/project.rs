//! Finds and reads a project's `.stockade.toml`, and tells whether the user has accepted it.
//!
//! What is accepted is kept with the directory that holds the file, so that it serves every
//! workspace beneath. So are the versions that a run's git replaced or removed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::contract::Contract;
use crate::error::{Code, Context, Result};
use crate::files::dir::{self, Dir};
use crate::plan::host::Host;
use crate::plan::policy::{PolicyFile, Written, is_path};
use crate::plan::trust::Trust;
use crate::plan::trusted::{Item, ProjectFile, Trusted};
use crate::plan::{git, layers};
use crate::{input, text};

pub const NAME: &str = ".stockade.toml";
/// The user has to be able to read through what they accept.
const MAX_BYTES: u64 = 64 << 10;
const STICKY_BIT: u32 = 0o1000;

/// One content of the file in one directory.
pub struct Version {
    pub written: Written,
    pub sha256: String,
    /// The directory for which the user accepted it: its own, or its twin in the main checkout.
    pub accepted_in: Option<PathBuf>,
}

/// A directory whose file applies to a workspace.
pub struct Place {
    /// What the file's paths are relative to.
    pub dir: PathBuf,
    /// The file there, or the main checkout's if a worktree has none.
    file: PathBuf,
    pub current: Option<Version>,
    /// The versions that a run took away, and that have a rule which the current one lacks.
    pub displaced: Vec<Version>,
}

/// The roots of the checkouts around the workspace, outermost first, and then the workspace.
/// The nearest root is not enough, since a run can make a repository.
pub fn dirs(workspace: &Path) -> Vec<&Path> {
    let owner = workspace.metadata().ok().map(|found| found.uid());
    let is_users = |dir: &Path| {
        dir.metadata().is_ok_and(|it| Some(it.uid()) == owner && it.mode() & STICKY_BIT == 0)
    };
    let is_root = |dir: &Path| dir.join(".git").symlink_metadata().is_ok() && is_users(dir);
    let mut dirs: Vec<_> =
        workspace.ancestors().filter(|dir| *dir == workspace || is_root(dir)).collect();
    dirs.reverse();
    dirs
}

/// In a linked worktree, the directory at the same place in the main checkout.
pub fn twin(dir: &Path, host: &Host) -> Option<PathBuf> {
    let checkout = dir.ancestors().find(|dir| dir.join(".git").exists())?;
    if checkout.join(".git").is_dir() {
        return None;
    }
    let main = git::main_checkout(&Trust::new(host, dir, &Contract::default()));
    let inner = dir.strip_prefix(checkout).ok()?;
    if main == checkout { None } else { Some(main.iter().chain(inner).collect()) }
}

/// The file's text with Unix line ends, or `None` if there is no such file.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    let Ok(found) = path.symlink_metadata() else { return Ok(None) };
    let origin = path.display().to_string();
    let refuse = |code: Code, why: &dyn std::fmt::Display, remedy: &str| {
        Err(code.error(format!("{origin} {why}"), format!("{remedy} --no-config leaves it out.")))
    };
    if !found.is_file() {
        // A link could lead to a secret, whose lines an error would quote.
        let kind = if found.is_symlink() { "is a link" } else { "is not a regular file" };
        return refuse(Code::InvalidPolicy, &kind, "Put the file itself there.");
    } else if found.len() > MAX_BYTES {
        return refuse(Code::LimitExceeded, &"is larger than 64 KiB", "Shorten it.");
    }
    match Dir::open_file_exactly(path) {
        Ok(file) => {
            Ok(Some(input::read_input(file, &origin, Code::InvalidPolicy)?.replace("\r\n", "\n")))
        }
        Err(error) => {
            let why = format!("cannot be read: {error}");
            refuse(Code::InvalidPolicy, &why, "Check its permissions.")
        }
    }
}

/// Where a version of the file in `dir` is kept once a run has taken it away.
pub fn displaced_path(state_dir: &Path, dir: &Path, sha256: &str) -> PathBuf {
    Trusted::path(state_dir, dir).with_extension("displaced").join(sha256)
}

/// The empty file that says that a run put this version in `dir`. It is not accepted, even if it
/// was once: the user may have removed it or narrowed it since.
pub fn arrival_mark(state_dir: &Path, dir: &Path, sha256: &str) -> PathBuf {
    Trusted::path(state_dir, dir).with_extension("arrived").join(sha256)
}

impl Place {
    pub fn read(dir: &Path, host: &Host) -> Result<Self> {
        let own = Self::read_own(dir, host)?;
        if own.current.is_none()
            && own.displaced.is_empty()
            && let Some(twin) = twin(dir, host)
        {
            return Ok(Self { dir: own.dir, ..Self::read_own(&twin, host)? });
        }
        Ok(own)
    }

    fn read_own(dir: &Path, host: &Host) -> Result<Self> {
        let file = dir.join(NAME);
        let mut current = read_text(&file)?.map(|it| Version::parse(it, dir, host)).transpose()?;
        if let Some(version) = &mut current
            && arrival_mark(&host.state_dir, dir, &version.sha256).exists()
        {
            version.accepted_in = None;
        }
        let mut place = Self { dir: dir.to_owned(), file, current, displaced: Vec::new() };
        let kept = dir::entries(&displaced_path(&host.state_dir, dir, ""));
        let mut kept: Vec<_> = kept.map(|entry| entry.path()).collect();
        kept.sort();
        for path in kept {
            let text = fs::read_to_string(&path).store("read", &path)?;
            let is_whole = path.ends_with(text::sha256(&text));
            // One with a mistake in it was never in force.
            if let Ok(version) = Version::parse(text, dir, host)
                && is_whole
                && !place.lost(&version).is_empty()
            {
                place.displaced.push(version);
            }
        }
        Ok(place)
    }

    /// The rules of an `earlier` version that the current one lacks.
    fn lost(&self, earlier: &Version) -> Vec<String> {
        let now = self.current.as_ref().map(|it| lines(&it.written.policy)).unwrap_or_default();
        let mut lost = lines(&earlier.written.policy);
        lost.retain(|line| !now.contains(line));
        lost
    }

    /// The current version, as `trust` shows it.
    pub fn current_item(&self) -> Option<Item> {
        let version = self.current.as_ref()?;
        Some(Item::ProjectFile(self.describe(version, lines(&version.written.policy))))
    }

    pub fn displaced_items(&self) -> impl Iterator<Item = Item> {
        self.displaced.iter().map(|it| Item::DisplacedRules(self.describe(it, self.lost(it))))
    }

    fn describe(&self, version: &Version, rules: Vec<String>) -> ProjectFile {
        ProjectFile { path: self.file.clone(), sha256: version.sha256.clone(), rules }
    }
}

impl Version {
    fn parse(text: String, dir: &Path, host: &Host) -> Result<Self> {
        let sha256 = text::sha256(&text);
        let written = Written::parse_config(text, &dir.join(NAME))?;
        // Another file's content could change after this one has been accepted.
        if written.policy.extends.as_ref().is_some_and(|choice| is_path(choice.as_ref())) {
            let key = written.choosing_key();
            let remedy = "Write that policy's rules in this file, or choose a policy by its name.";
            return Err(written.error(key, "cannot name a file in a project", remedy));
        } else if written.policy.prices.is_some() {
            let remedy = "Give it in your own config.toml, or with --prices.";
            return Err(written.error("prices", "cannot be set by a project", remedy));
        }
        // A grant that cannot be used is a mistake only once it applies.
        if let Err(error) = written.resolve(written.policy.clone(), host.base(dir))
            && error.code == Code::InvalidPolicy
        {
            return Err(error);
        }

        let mut accepted_in = None;
        let is_this = |item: &Item| matches!(item, Item::ProjectFile(it) if it.sha256 == sha256);
        for dir in [dir.to_owned()].into_iter().chain(twin(dir, host)) {
            if Trusted::read(&host.state_dir, &dir)?.accepted.iter().any(is_this) {
                accepted_in = Some(dir);
                break;
            }
        }
        Ok(Self { written, sha256, accepted_in })
    }
}

/// A file's rules as they were parsed, so that no comment or quoting can disguise one.
fn lines(policy: &PolicyFile) -> Vec<String> {
    let entries = layers::entries(policy).into_iter().filter(|(key, _)| key != "version");
    entries.map(|(key, value)| format!("{} = {value}", key_as_written(&key))).collect()
}

pub fn key_as_written(key: &str) -> &str {
    if key == "extends" { "policy" } else { key }
}
