//! The pure decisions about a location. The broker acts on them and `explain` prints them.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::path::covers;
use super::{Access, Contract, Grant, Protection, Source};

/// What may be done at a location. Where grants overlap, the later variant holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Region {
    Protected,
    Outside,
    Markdown,
    Open,
    /// May be opened, and not otherwise changed.
    Device,
    /// The session's own HOME, temporary directory and cache, whose changes are not listed.
    Own,
}

/// A device grant of which, in `full` mode, only the run's own terminals can be opened.
pub const TERMINALS: &str = "/dev/pts";

const MARKDOWN: [&str; 2] = [".md", ".markdown"];

fn lower_name(path: &Path) -> Vec<u8> {
    path.file_name().unwrap_or_default().as_bytes().to_ascii_lowercase()
}

pub fn is_markdown(path: &Path) -> bool {
    let name = lower_name(path);
    MARKDOWN.iter().any(|suffix| name.ends_with(suffix.as_bytes()))
}

/// Whether `name` is `stem` with more after a dot or a tilde, as backups and temporaries are named.
fn derives_from(name: &[u8], stem: &[u8]) -> bool {
    memchr::memmem::find_iter(name, stem)
        .any(|at| matches!(name.get(at + stem.len()), Some(b'.' | b'~')))
}

/// As [`covers`], ignoring ASCII case: on some file systems `.GIT` is `.git`.
#[inline(always)]
fn covers_in_any_case(prefix: &Path, path: &Path) -> bool {
    let (prefix, path) = (prefix.as_os_str().as_bytes(), path.as_os_str().as_bytes());
    let Some((head, rest)) = path.split_at_checked(prefix.len()) else { return false };
    // Paths in one workspace differ at their ends.
    let mut pairs = head.iter().zip(prefix).rev();
    (rest.is_empty() || rest[0] == b'/' || prefix == b"/")
        && pairs.all(|(a, b)| a.eq_ignore_ascii_case(b))
}

impl Grant {
    pub fn region(&self) -> Region {
        match (self.access, self.source) {
            (Access::Read, _) => Region::Outside,
            (Access::Markdown, _) => Region::Markdown,
            (Access::Write, Source::Session) => Region::Own,
            (Access::Write, Source::Default) => Region::Device,
            (Access::Write, _) => Region::Open,
        }
    }

    /// Whether in `full` mode the broker, and not Landlock, gives this grant's writes.
    pub fn is_brokered(&self) -> bool {
        matches!(self.region(), Region::Markdown | Region::Open)
    }
}

impl Contract {
    pub fn protection_of(&self, path: &Path) -> Option<&Protection> {
        self.protected.iter().find(|rule| covers_in_any_case(&rule.path, path))
    }

    pub fn region(&self, path: &Path) -> Region {
        if self.protection_of(path).is_some() {
            return Region::Protected;
        }
        let covering = self.grants.iter().filter(|grant| grant.writes() && grant.covers(path));
        covering.map(Grant::region).max().unwrap_or(Region::Outside)
    }

    /// Whether a file at `path` may be written and may remain.
    pub fn keeps_file(&self, path: &Path) -> bool {
        match self.region(path) {
            Region::Open | Region::Own => true,
            Region::Markdown => is_markdown(path),
            Region::Protected | Region::Outside | Region::Device => false,
        }
    }

    /// Whether a file that has other names too may be changed in place through `path`.
    /// A Markdown name may be a hard link to anything.
    pub fn alters_shared_file(&self, path: &Path) -> bool {
        self.region(path) != Region::Markdown
    }

    /// Whether a new file at `path` may exist for now, as a step in saving one that may remain.
    /// `exclusive` says that it is made as temporary files are, with `O_EXCL`.
    pub fn admits_scratch(&self, path: &Path, exclusive: bool) -> bool {
        let name = lower_name(path);
        // A dot file beside a grant in HOME could be a shell's start-up file while it lasts.
        let is_temporary = exclusive && (!name.starts_with(b".") || name.starts_with(b".tmp"));
        let beside = |file: &&std::path::PathBuf| file.parent() == path.parent();
        let for_file = self
            .files
            .iter()
            .filter(beside)
            .any(|file| is_temporary || derives_from(&name, &lower_name(file)));
        match self.region(path) {
            Region::Markdown => {
                for_file
                    || exclusive
                    || MARKDOWN.iter().any(|stem| derives_from(&name, stem.as_bytes()))
            }
            Region::Outside => for_file,
            _ => false,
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
        let own = self
            .grants
            .iter()
            .filter(|grant| grant.region() == Region::Own)
            .map(|grant| &grant.path);
        self.protected
            .iter()
            .map(|rule| &rule.path)
            .chain(own)
            .any(|inner| covers_in_any_case(path, inner))
    }

    /// Whether `path` is where a grant begins, with nothing writable above it.
    pub fn is_grant_root(&self, path: &Path) -> bool {
        let above = path.parent().map_or(Region::Outside, |parent| self.region(parent));
        self.region(path) > above.max(Region::Outside)
    }

    /// Whether the directory at `path` has to stay, since Landlock's rules are tied to it.
    pub fn is_pinned(&self, path: &Path) -> bool {
        self.is_grant_root(path)
            && !self.files.iter().chain(&self.replaceable).any(|known| known == path)
    }

    /// `path` under its alias's target, if it has one.
    pub fn unalias(&self, path: &Path) -> std::path::PathBuf {
        let matching = self
            .aliases
            .iter()
            .filter_map(|alias| Some((alias, path.strip_prefix(&alias.source).ok()?)));
        let closest = matching.min_by_key(|(_, rest)| rest.as_os_str().len());
        closest.map_or(path.to_owned(), |(alias, rest)| alias.target.join(rest))
    }
}
