//! The write contract: which locations may be read and written, and where each rule came from.
//! Every path here is absolute, with its links resolved. The keeper's `Rules` make the decisions.

pub mod checked;
pub mod git_config;
pub mod json;
pub mod mistyped;
pub mod path;
pub mod repeated_keys;
pub mod shared_tmp;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use stockade_keeper::rules::{self, Permit, Rules, covers_in_any_case};

use crate::os_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Read,
    /// Writable, but only Markdown files may remain.
    Markdown,
    Write,
}

/// Where a rule came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// Part of every run.
    Default,
    Session,
    Toolchain,
    Settings,
    Git,
    /// The project's `.stockade.toml`.
    Project,
    /// The user's `config.toml`.
    Config,
    /// What `allow --save` kept.
    Saved,
    Policy,
    Contract,
    /// The limits that the user gave the CLI's own sandbox.
    CliSandbox,
    Flag,
}

impl Source {
    /// Whether the user asked for the rule, so that it must be enforced or refused.
    pub fn is_explicit(self) -> bool {
        !matches!(
            self,
            Self::Default | Self::Session | Self::Toolchain | Self::Settings | Self::Git
        )
    }

    /// What it is called in text for people.
    pub fn label(self) -> String {
        match self {
            Self::Project => ".stockade.toml".into(),
            Self::Config => "config.toml".into(),
            Self::Saved => "allow --save".into(),
            other => crate::text::name_of(&other),
        }
    }
}

/// What a write grant is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GrantKind {
    /// Files, whose changes are journalled.
    Files,
    /// A device, which may be opened and not otherwise changed.
    Device,
    /// One of the session's own directories, whose changes are not listed.
    Own,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "StoredGrant")]
pub struct Grant {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub access: Access,
    pub source: Source,
    pub kind: GrantKind,
}

/// Stored sessions may have grants with no `kind`. In those, the source implied it.
#[derive(Deserialize)]
struct StoredGrant {
    #[serde(with = "os_text")]
    path: PathBuf,
    access: Access,
    source: Source,
    kind: Option<GrantKind>,
}

impl From<StoredGrant> for Grant {
    fn from(StoredGrant { path, access, source, kind }: StoredGrant) -> Self {
        let implied = match (access, source) {
            (Access::Write, Source::Default) => GrantKind::Device,
            (Access::Write, Source::Session) => GrantKind::Own,
            _ => GrantKind::Files,
        };
        Self { path, access, source, kind: kind.unwrap_or(implied) }
    }
}

impl Grant {
    pub fn new(path: impl Into<PathBuf>, access: Access, source: Source) -> Self {
        Self { path: path.into(), access, source, kind: GrantKind::Files }
    }

    pub fn device(path: PathBuf) -> Self {
        Self { path, access: Access::Write, source: Source::Default, kind: GrantKind::Device }
    }

    pub fn own(path: PathBuf) -> Self {
        Self { path, access: Access::Write, source: Source::Session, kind: GrantKind::Own }
    }

    pub fn permit(&self) -> Permit {
        match (self.access, self.kind) {
            (Access::Read, _) => Permit::Read,
            (Access::Markdown, _) => Permit::Markdown,
            (Access::Write, GrantKind::Files) => Permit::Write,
            (Access::Write, GrantKind::Device) => Permit::Device,
            (Access::Write, GrantKind::Own) => Permit::Own,
        }
    }

    pub fn for_keeper(&self) -> rules::Grant {
        rules::Grant { path: self.path.clone(), permit: self.permit() }
    }

    pub fn covers(&self, path: &Path) -> bool {
        path::covers(&self.path, path)
    }

    /// Whether it covers `path` or something beneath it.
    pub fn overlaps(&self, path: &Path) -> bool {
        self.covers(path) || path::covers(path, &self.path)
    }

    /// Whether it is one of the system directories, which every run may read.
    pub fn is_system_read(&self) -> bool {
        self.source == Source::Default && self.access == Access::Read
    }

    pub fn writes(&self) -> bool {
        self.access != Access::Read
    }
}

/// A path that is never writable, whatever covers it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Protection {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub source: Source,
}

/// What the keeper needs in order to hide files that a grant would let be read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Screen {
    /// The hidden paths that lie in a grant.
    #[serde(with = "os_text")]
    pub paths: Vec<PathBuf>,
    /// The hidden files that also have a name that is not hidden.
    #[serde(with = "os_text")]
    pub links: Vec<PathBuf>,
    /// What the CLI may read and its commands may not.
    #[serde(with = "os_text")]
    pub shielded: Vec<PathBuf>,
    /// If a program is hidden: the only paths beneath which files can be executed.
    #[serde(with = "os_text")]
    pub executable: Vec<PathBuf>,
}

impl Screen {
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.links.is_empty()
    }
}

/// A question about a path under `source` is answered for the same path under `target`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alias {
    #[serde(with = "os_text")]
    pub source: PathBuf,
    #[serde(with = "os_text")]
    pub target: PathBuf,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Contract {
    pub grants: Vec<Grant>,
    pub protected: Vec<Protection>,
    pub checks: checked::Checks,
    /// For the files that git includes and the run may not read.
    #[serde(skip)]
    pub substitutes: Vec<rules::Substitute>,
    /// The protections as they were written, if that was for this launch.
    #[serde(skip)]
    pub named_protections: Vec<path::NamedPath>,
    /// What the system directories' grants leave out, since not every user may read it.
    #[serde(with = "os_text", skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<PathBuf>,
    /// Directories beneath which names may be listed, though nothing more may be read.
    #[serde(with = "os_text", skip_serializing_if = "Vec::is_empty")]
    pub listable: Vec<PathBuf>,
    /// Paths that are neither readable nor writable, whatever covers them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hidden: Vec<Protection>,
    #[serde(skip_serializing_if = "Screen::is_empty")]
    pub screen: Screen,
    pub aliases: Vec<Alias>,
    /// Host unix sockets that the agent may connect to.
    #[serde(with = "os_text")]
    pub sockets: Vec<PathBuf>,
    /// The write grants that were not directories at launch: single files, and paths not yet there.
    #[serde(with = "os_text")]
    pub files: Vec<PathBuf>,
    /// The granted directories that may be removed and made again.
    #[serde(with = "os_text")]
    pub replaceable: Vec<PathBuf>,
    /// Whether one of `files` can only be read through the broker.
    pub traps_reads: bool,
    /// Where the agent's POSIX semaphores are kept.
    #[serde(with = "os_text")]
    pub semaphores: Option<PathBuf>,
    /// Where the run may make names of its own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shared_dirs: Vec<shared_tmp::SharedDir>,
}

impl Contract {
    /// The rules as the keeper gets them.
    pub fn rules(&self) -> Rules {
        let absolute = self.protected.iter().filter(|rule| !self.checks.paths.contains(&rule.path));
        let protected = absolute.map(|rule| &rule.path);
        Rules {
            grants: self.grants.iter().map(Grant::for_keeper).collect(),
            listable: self.listable.clone(),
            protected: protected.chain(&self.screen.paths).cloned().collect(),
            watched: self.checks.watched(),
            substitutes: self.substitutes.clone(),
            hidden: self.screen.paths.clone(),
            hidden_links: self.screen.links.clone(),
            shielded: self.screen.shielded.clone(),
            executable: self.screen.executable.clone(),
            sockets: self.sockets.clone(),
            files: self.files.clone(),
            replaceable: self.replaceable.clone(),
            traps_reads: self.traps_reads || !self.screen.is_empty(),
            semaphores: self.semaphores.clone(),
            shared_dirs: self.shared_dirs.iter().map(|dir| dir.path.clone()).collect(),
            ..Rules::default()
        }
    }

    pub fn protection_of(&self, path: &Path) -> Option<&Protection> {
        self.protected.iter().find(|rule| covers_in_any_case(&rule.path, path))
    }

    /// Whether a protection lets stockade rely on a file that a grant covers. A project's does not:
    /// the project chose the content too.
    pub fn vouches_for(&self, path: &Path) -> bool {
        let mut rules = self.protected.iter().filter(|rule| rule.source != Source::Project);
        rules.any(|rule| covers_in_any_case(&rule.path, path))
    }

    /// Gives another source to the rules that were resolved as a policy's.
    pub fn attribute_to(&mut self, source: Source) {
        let rules = self.protected.iter_mut().chain(&mut self.hidden).map(|rule| &mut rule.source);
        let all = rules.chain(self.grants.iter_mut().map(|grant| &mut grant.source));
        for own in all.filter(|own| **own == Source::Policy) {
            *own = source;
        }
    }

    /// The rule that hides `path`, or the file there under another name.
    pub fn hiding_of(&self, path: &Path) -> Option<&Protection> {
        let id = |path: &Path| path.symlink_metadata().ok().map(|it| (it.dev(), it.ino()));
        let file = id(path);
        let other_name = self.screen.links.iter().find(|link| file.is_some() && id(link) == file);
        let path = other_name.map_or(path, PathBuf::as_path);
        if self.grant_for(path).is_some_and(|grant| grant.source == Source::Session) {
            return None;
        }
        self.hidden.iter().find(|rule| covers_in_any_case(&rule.path, path))
    }

    /// `path` under its closest alias's target, if it has an alias.
    pub fn unalias(&self, path: &Path) -> PathBuf {
        let matching =
            self.aliases.iter().filter_map(|it| Some((it, path.strip_prefix(&it.source).ok()?)));
        match matching.min_by_key(|(_, rest)| rest.as_os_str().len()) {
            Some((alias, rest)) => alias.target.join(rest),
            None => path.to_owned(),
        }
    }

    pub fn extend(&mut self, more: Self) {
        self.grants.extend(more.grants);
        self.protected.extend(more.protected);
        self.named_protections.extend(more.named_protections);
        self.hidden.extend(more.hidden);
        self.aliases.extend(more.aliases);
        self.sockets.extend(more.sockets);
    }

    /// The grant that gives the most access to `path`.
    pub fn grant_for(&self, path: &Path) -> Option<&Grant> {
        let applies = |grant: &&Grant| !(grant.is_system_read() && self.withholds(path));
        let covering = self.grants.iter().filter(|grant| grant.covers(path));
        covering.filter(applies).max_by_key(|grant| grant.access)
    }

    pub fn withholds(&self, path: &Path) -> bool {
        self.withheld.iter().any(|withheld| path::covers(withheld, path))
    }

    pub fn make_read_only(&mut self) {
        for grant in &mut self.grants {
            grant.access = Access::Read;
        }
    }

    /// Keeps only the access that `limit` gives too.
    pub fn narrow(&mut self, limit: &[Grant]) {
        let pairs = self.grants.iter().flat_map(|own| limit.iter().map(move |other| (own, other)));
        let overlaps = pairs.filter_map(|(own, other)| {
            let inner =
                [own, other].into_iter().find(|g| own.covers(&g.path) && other.covers(&g.path))?;
            Some(Grant::new(&inner.path, own.access.min(other.access), Source::Contract))
        });
        self.grants = overlaps.collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_grant_with_no_kind_permits_what_it_did() {
        for (fields, expected) in [
            (r#""access":"write","source":"default""#, Permit::Device),
            (r#""access":"write","source":"session""#, Permit::Own),
            (r#""access":"read","source":"session""#, Permit::Read),
            (r#""access":"write","source":"flag""#, Permit::Write),
            (r#""access":"write","source":"default","kind":"files""#, Permit::Write),
        ] {
            let grant: Grant =
                serde_json::from_str(&format!(r#"{{"path":"/a",{fields}}}"#)).unwrap();
            assert_eq!(grant.permit(), expected, "{fields}");
        }
    }
}
