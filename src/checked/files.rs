//! The supervisor's own reads and writes of checked files. No link is followed, and the keeper lets
//! the run change no name meanwhile.

use std::fs::{File, FileTimes, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::{SFlag, fstat};
use stockade_keeper::sys::dir::file_type;
use stockade_keeper::sys::fd::proc_path;

use crate::files::dir::{Dir, open_exactly, split};
use crate::{random, text};

/// The largest file that is checked. A larger one is refused.
pub const MAX_CONTENT: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    File,
    Directory,
    Link,
    Other,
}

/// `None` if nothing is there.
pub fn kind(path: &Path) -> io::Result<Option<Kind>> {
    match open_exactly(path, OFlag::O_NOFOLLOW).and_then(fstat) {
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
        found => Ok(Some(match file_type(&found?) {
            SFlag::S_IFREG => Kind::File,
            SFlag::S_IFDIR => Kind::Directory,
            SFlag::S_IFLNK => Kind::Link,
            _ => Kind::Other,
        })),
    }
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    Dir::open_file_exactly(path)?.take(MAX_CONTENT as u64 + 1).read_to_end(&mut content)?;
    if content.len() > MAX_CONTENT { Err(Errno::EFBIG.into()) } else { Ok(content) }
}

pub fn read_link(path: &Path) -> io::Result<Vec<u8>> {
    Ok(fcntl::readlinkat(open_exactly(path, OFlag::O_NOFOLLOW)?, "")?.into_vec())
}

/// Changes a file in place, so that its writer's descriptor goes on describing it.
pub fn overwrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let held = Dir::open_file_exactly(path)?;
    if held.metadata()?.nlink() != 1 {
        return Err(Errno::EMLINK.into());
    }
    let file = File::options().write(true).open(proc_path(&held))?;
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)
}

/// Puts a new file in the place of one that the run may still have open, or have another name for.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let (parent, name) = split(path)?;
    let dir = Dir::open_exactly(parent)?;
    let old = dir.open_file(name.as_ref())?.metadata()?;
    let passing = format!(".stockade-checked-{}", text::hex(&random::bytes::<8>()?));
    let fill = |mut file: File| {
        file.write_all(content)?;
        // This matters to root alone, and only root can do it.
        let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
        file.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
        file.set_times(FileTimes::new().set_modified(old.modified()?))?;
        Ok(fcntl::renameat(&dir, passing.as_str(), &dir, name)?)
    };
    let replaced = dir.create_file(passing.as_ref(), 0o600).and_then(fill);
    if replaced.is_err() {
        dir.remove(passing.as_ref())?;
    }
    replaced
}

pub fn remove(path: &Path) -> io::Result<()> {
    let (parent, name) = split(path)?;
    Dir::open_exactly(parent)?.remove(name)
}
