//! Which locations may be read and written. Every path here is absolute, with its links resolved.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::claimed::Claimed;
use super::prefix::{covers, covers_in_any_case};
use super::watched::Watched;
use crate::os_text;

/// A device grant of which, where there is a broker, only the run's own terminals can be opened.
pub const TERMINALS: &str = "/dev/pts";

const MARKDOWN_SUFFIXES: [&str; 2] = [".md", ".markdown"];

/// What a grant permits. Each permits reading too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Permit {
    Read,
    /// Writing, where only Markdown files may remain.
    Markdown,
    /// Any change. Each is journalled.
    Write,
    /// Opening a device to write to it, and no change to its name or attributes.
    Device,
    /// Any change, with no journal: the session's own HOME, temporary directory and cache.
    Own,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub permit: Permit,
}

/// What a reader gets in place of a file that it may not read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Substitute {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub text: String,
}

/// What may be changed at a location. Where grants overlap, the later variant holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Region {
    /// Nothing, whatever grant covers it.
    Protected,
    /// Nothing, since no write grant covers it.
    Outside,
    Markdown,
    Open,
    Device,
    Own,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Rules {
    pub grants: Vec<Grant>,
    #[serde(with = "os_text")]
    pub protected: Vec<PathBuf>,
    pub watched: Watched,
    pub substitutes: Vec<Substitute>,
    /// Directories beneath which names may be listed, and only what is granted may be read.
    #[serde(with = "os_text")]
    pub listable: Vec<PathBuf>,
    /// Host unix sockets that the agent may connect to.
    #[serde(with = "os_text")]
    pub sockets: Vec<PathBuf>,
    /// The write grants that were not directories at launch: single files, and paths not yet there.
    #[serde(with = "os_text")]
    pub files: Vec<PathBuf>,
    /// The granted directories that may be removed and made again.
    #[serde(with = "os_text")]
    pub replaceable: Vec<PathBuf>,
    /// A readable directory in which the user may allow writes while the run lasts.
    #[serde(with = "os_text")]
    pub widenable: Option<PathBuf>,
    /// The paths inside grants that cannot be read. Each is in `protected` too.
    #[serde(with = "os_text")]
    pub hidden: Vec<PathBuf>,
    /// The hidden files that have other names, under which they cannot be read either.
    #[serde(with = "os_text")]
    pub hidden_links: Vec<PathBuf>,
    /// What the CLI may read and its commands may not, for the broker to know if files are hidden.
    #[serde(with = "os_text")]
    pub shielded: Vec<PathBuf>,
    /// If a program is hidden: the only paths beneath which files can be executed.
    #[serde(with = "os_text")]
    pub executable: Vec<PathBuf>,
    /// Whether reads go to the broker: files are hidden, or one of `files` has no other way in.
    pub traps_reads: bool,
    /// Where the agent's POSIX semaphores are kept.
    #[serde(with = "os_text")]
    pub semaphores: Option<PathBuf>,
    /// The directories, such as /tmp, at whose top the run may make names of its own.
    pub shared_dirs: Vec<PathBuf>,
    /// Directories of spare files, each of which the agent may read wherever it goes.
    pub spares: Vec<PathBuf>,
    #[serde(skip)]
    pub claimed: Claimed,
}

impl Permit {
    /// Whether the broker, if there is one, gives these writes in Landlock's place.
    pub fn is_brokered(self) -> bool {
        matches!(self, Self::Markdown | Self::Write)
    }

    fn region(self) -> Region {
        match self {
            Self::Read => Region::Outside,
            Self::Markdown => Region::Markdown,
            Self::Write => Region::Open,
            Self::Device => Region::Device,
            Self::Own => Region::Own,
        }
    }
}

impl Region {
    /// Whether any kind of file may be made and changed there.
    pub fn is_unrestricted(self) -> bool {
        matches!(self, Self::Open | Self::Own)
    }
}

impl Rules {
    pub fn region(&self, path: &Path) -> Region {
        if self.protected.iter().any(|protected| covers_in_any_case(protected, path)) {
            return Region::Protected;
        }
        let writable = self.grants.iter().filter(|grant| grant.permit != Permit::Read);
        let covering = writable.filter(|grant| covers(&grant.path, path));
        let ungranted = || if self.claimed.covers(path) { Region::Own } else { Region::Outside };
        covering.map(|grant| grant.permit.region()).max().unwrap_or_else(ungranted)
    }

    /// Whether the run may ask for `path`, which is free, as a name of its own.
    pub fn is_claimable(&self, path: &Path) -> bool {
        self.shared_dirs.iter().any(|dir| path.parent() == Some(dir))
            && self.region(path) == Region::Outside
            && !self.admits_directory(path)
            && !self.admits_scratch(path, false)
    }

    pub fn hides_files(&self) -> bool {
        !self.hidden.is_empty() || !self.hidden_links.is_empty()
    }

    pub fn is_own(&self, path: &Path) -> bool {
        self.region(path) == Region::Own
    }

    /// Whether a file at `path` may be written and may remain.
    pub fn keeps_file(&self, path: &Path) -> bool {
        match self.region(path) {
            Region::Open | Region::Own => true,
            Region::Markdown => is_markdown(path),
            Region::Protected | Region::Outside | Region::Device => false,
        }
    }

    /// Whether a new file at `path` may exist for now, as a step in saving one that may remain.
    /// `exclusive` says that it is made as temporary files are, with `O_EXCL`.
    pub fn admits_scratch(&self, path: &Path, exclusive: bool) -> bool {
        let name = lower_name(path);
        // A dot file beside a grant in HOME could be a shell's start-up file while it lasts.
        let is_temporary = exclusive && (!name.starts_with(b".") || name.starts_with(b".tmp"));
        let mut neighbours = self.files.iter().filter(|file| file.parent() == path.parent());
        let saves_granted_file =
            neighbours.any(|file| is_temporary || derives_from(&name, &lower_name(file)));
        let saves_markdown =
            MARKDOWN_SUFFIXES.iter().any(|suffix| derives_from(&name, suffix.as_bytes()));
        match self.region(path) {
            Region::Markdown => saves_granted_file || saves_markdown || exclusive,
            Region::Outside => saves_granted_file,
            Region::Protected | Region::Open | Region::Device | Region::Own => false,
        }
    }

    /// Whether a directory may be made at `path`: in a grant, or on the way to one.
    pub fn admits_directory(&self, path: &Path) -> bool {
        match self.region(path) {
            Region::Markdown | Region::Open | Region::Own => true,
            Region::Outside => self.files.iter().any(|file| covers(path, file)),
            Region::Protected | Region::Device => false,
        }
    }

    /// Whether a protected path, or one of the session's own, lies at or beneath `path`.
    /// Moving such a directory, or putting a link in its place, would move what it holds.
    pub fn leads_to_rule(&self, path: &Path) -> bool {
        let own = self.grants.iter().filter(|grant| grant.permit == Permit::Own);
        let mut ruled = self.protected.iter().chain(own.map(|grant| &grant.path));
        ruled.any(|inner| covers_in_any_case(path, inner))
    }

    /// Whether `path` is where a grant begins, with nothing writable above it.
    pub fn is_grant_root(&self, path: &Path) -> bool {
        let above = path.parent().map_or(Region::Outside, |parent| self.region(parent));
        self.region(path) > above.max(Region::Outside)
    }

    /// Whether the directory at `path` has to stay, since Landlock's rules are tied to it.
    pub fn is_pinned(&self, path: &Path) -> bool {
        self.is_grant_root(path)
            && !self.claimed.contains(path)
            && !self.files.iter().chain(&self.replaceable).any(|known| known == path)
    }
}

fn lower_name(path: &Path) -> Vec<u8> {
    path.file_name().unwrap_or_default().as_bytes().to_ascii_lowercase()
}

fn is_markdown(path: &Path) -> bool {
    let name = lower_name(path);
    MARKDOWN_SUFFIXES.iter().any(|suffix| name.ends_with(suffix.as_bytes()))
}

/// Whether `name` holds `stem` and then a dot or a tilde, as backups and temporaries are named.
fn derives_from(name: &[u8], stem: &[u8]) -> bool {
    name.windows(stem.len() + 1)
        .any(|part| part.starts_with(stem) && matches!(part.last(), Some(b'.' | b'~')))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules() -> Rules {
        let grants = [
            ("/", Permit::Read),
            ("/dev/null", Permit::Device),
            ("/ws", Permit::Markdown),
            ("/ws/src", Permit::Write),
            ("/home/file", Permit::Write),
            ("/tmp/own", Permit::Own),
        ];
        Rules {
            grants: grants.map(|(path, permit)| Grant { path: path.into(), permit }).into(),
            protected: vec!["/ws/src/.git/hooks".into()],
            files: vec!["/home/file".into()],
            ..Rules::default()
        }
    }

    #[test]
    fn a_protection_beats_every_grant_and_the_widest_grant_the_rest() {
        for (path, region, keeps_file) in [
            ("/etc/passwd", Region::Outside, false),
            ("/dev/null", Region::Device, false),
            ("/ws/a.MD", Region::Markdown, true),
            ("/ws/srcs/a.rs", Region::Markdown, false),
            ("/ws/src/a.rs", Region::Open, true),
            ("/ws/src/.GIT/hooks/a.md", Region::Protected, false),
            ("/ws/src/.git/hooks2", Region::Open, true),
            ("/tmp/own/a", Region::Own, true),
        ] {
            let path = Path::new(path);
            assert_eq!(
                (rules().region(path), rules().keeps_file(path)),
                (region, keeps_file),
                "{path:?}"
            );
        }
    }

    #[test]
    fn scratch_is_allowed_only_on_the_way_to_a_file_that_may_remain() {
        for (path, exclusive, expected) in [
            ("/ws/a.md~", false, true),
            ("/ws/a.rs", true, true),
            ("/ws/a.rs", false, false),
            ("/home/.file.swp", false, true),
            ("/home/sed1234", true, true),
            ("/home/.bashrc", true, false),
            ("/etc/file.tmp", true, false),
        ] {
            assert_eq!(rules().admits_scratch(Path::new(path), exclusive), expected, "{path}");
        }
    }
}
