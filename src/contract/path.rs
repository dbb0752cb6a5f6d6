//! Turns the paths that people write into real locations, which need not exist yet,
//! and notes the links on the way so that the agent's own are never trusted.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::OFlag;
pub use stockade_keeper::rules::covers;
use unicode_normalization::UnicodeNormalization;

use crate::error::{Code, Result};
use crate::files::dir::open_exactly;

const MAX_LINKS: usize = 40;

#[derive(Debug)]
pub struct Resolved {
    pub real: PathBuf,
    /// Where each link that was followed lies.
    pub links: Vec<PathBuf>,
}

impl Resolved {
    /// Each link, and the target. If any of these changed, the path would lead elsewhere.
    pub fn locations(self) -> Vec<PathBuf> {
        self.links.into_iter().chain([self.real]).collect()
    }

    /// A link inside `area` by which the path ends up outside it.
    pub fn escape_from(&self, area: &Path) -> Option<&PathBuf> {
        self.links.iter().find(|link| covers(area, link) && !covers(area, &self.real))
    }
}

/// Resolves an absolute path as far as it exists and appends the rest.
pub fn resolve(path: &Path) -> io::Result<Resolved> {
    // Most paths have no link in them, which one call shows.
    let is_plain = || matches!(open_exactly(path, OFlag::empty()), Ok(_) | Err(Errno::ENOENT));
    if path.iter().all(|name| name != "..") && is_plain() {
        return Ok(Resolved { real: path.components().collect(), links: Vec::new() });
    }
    let mut resolved = Resolved { real: PathBuf::from("/"), links: Vec::new() };
    let mut pending: Vec<OsString> = path.iter().rev().map(Into::into).collect();
    while let Some(name) = pending.pop() {
        if name == ".." {
            resolved.real.pop();
            continue;
        } else if name == "." {
            continue;
        }
        resolved.real.push(&name);
        match fs::read_link(&resolved.real) {
            Ok(_) if resolved.links.len() == MAX_LINKS => return Err(Errno::ELOOP.into()),
            Ok(target) => {
                resolved.links.push(resolved.real.clone());
                resolved.real.pop();
                pending.extend(target.iter().rev().map(Into::into));
            }
            Err(error) => match (error.kind(), error.raw_os_error()) {
                (ErrorKind::NotFound | ErrorKind::NotADirectory, _) | (_, Some(libc::EINVAL)) => {}
                _ => return Err(error),
            },
        }
    }
    Ok(resolved)
}

/// An existing name that looks exactly like the first missing one in `path`.
fn differently_composed(path: &Path) -> Option<PathBuf> {
    let non_ascii = path.ancestors().take_while(|part| !part.as_os_str().is_ascii());
    let missing = non_ascii.take_while(|part| part.symlink_metadata().is_err()).last()?;
    let name = missing.file_name()?.to_str()?;
    let mut siblings = fs::read_dir(missing.parent()?).ok()?.flatten();
    let twin = siblings
        .find(|entry| entry.file_name().to_str().is_some_and(|other| other.nfc().eq(name.nfc())));
    twin.map(|entry| entry.path())
}

/// A path as someone wrote it, kept until all of the run's grants are known.
#[derive(Clone, Debug)]
pub struct NamedPath {
    pub path: PathBuf,
    /// The option or key, as an error names it.
    pub option: String,
    /// The directory of the file that it was written in.
    pub beside: Option<PathBuf>,
}

/// What a written path is relative to.
#[derive(Clone, Copy)]
pub struct Base<'a> {
    pub workspace: &'a Path,
    pub home: &'a Path,
}

impl Base<'_> {
    /// Expands a leading `~` and makes the path absolute.
    pub fn absolute(&self, path: &Path) -> PathBuf {
        path.strip_prefix("~")
            .map_or_else(|_| self.workspace.join(path), |rest| self.home.join(rest))
    }

    pub fn resolve(&self, path: &Path, field: &str) -> Result<Resolved> {
        let refuse = |why: &dyn std::fmt::Display, remedy| {
            Code::InvalidWriteContract.error(format!("{field}: `{}` {why}", path.display()), remedy)
        };
        if path.as_os_str().is_empty() {
            return Err(refuse(&"is blank", "Write `.` for the whole workspace."));
        }
        let absolute = self.absolute(path);
        // Taken literally, a pattern would grant or protect nothing and say nothing.
        let looks_like = |mark: u8| path.as_os_str().as_bytes().contains(&mark);
        if (looks_like(b'*') || looks_like(b'\\')) && absolute.symlink_metadata().is_err() {
            let remedy = "Name a file or a directory, with `/` between segments and no wildcard.";
            return Err(refuse(&"holds `*` or `\\` and does not exist", remedy));
        }
        if let Some(twin) = differently_composed(&absolute) {
            let why = format!(
                "does not exist, and differs from {} only in its Unicode form (NFC or NFD)",
                twin.display()
            );
            return Err(refuse(&why, "Copy the name from a directory listing."));
        }
        resolve(&absolute)
            .map_err(|error| refuse(&format!("cannot be resolved: {error}"), "Correct the path."))
    }

    /// The real location of a grant. If `out` is a link to a directory outside the workspace, or to
    /// one of its own ancestors, `-w out` is refused, because an earlier run could have made that link.
    pub fn grant(&self, path: &Path, field: &str) -> Result<PathBuf> {
        let resolved = self.resolve(path, field)?;
        let mut inside = resolved.links.iter().filter(|link| covers(self.workspace, link));
        if let Some(link) = inside
            .find(|link| covers(&resolved.real, link) && covers(self.workspace, &resolved.real))
        {
            let what = format!(
                "{field}: `{}` leads up to {} through the link {}",
                path.display(),
                resolved.real.display(),
                link.display()
            );
            return Err(Code::InvalidWriteContract
                .error(what, "If you mean that directory, name it directly."));
        }
        match resolved.escape_from(self.workspace) {
            None => Ok(resolved.real),
            Some(link) => Err(Code::InvalidWriteContract.error(
                format!(
                    "{field}: `{}` leaves the workspace through the link {}",
                    path.display(),
                    link.display()
                ),
                format!("If you mean {}, name it directly.", resolved.real.display()),
            )),
        }
    }

    pub fn protection(&self, path: &Path, field: &str) -> Result<Vec<PathBuf>> {
        self.resolve(path, field).map(Resolved::locations)
    }
}
