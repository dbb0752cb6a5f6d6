//! Copies a HOME for a fork. Its content is the agent's, so no link is followed and no hole filled.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, Whence, lseek, syncfs};

use crate::files::dir::{Dir, MAX_DEPTH};
use crate::harness::glob;

struct Copy<'a> {
    from_path: &'a Path,
    from: Dir,
    into_path: &'a Path,
    into: Dir,
    left_out: &'a [String],
}

/// The copy is on the disk when this returns.
pub fn copy_home(
    from: &Path,
    into: &Path,
    owner: Option<(Uid, Gid)>,
    left_out: &[String],
) -> io::Result<()> {
    let copy = Copy {
        from_path: from,
        from: Dir::open(from)?,
        into_path: into,
        into: Dir::open(into)?.owned_by(owner),
        left_out,
    };
    copy.directory(Path::new(""))?;
    Ok(syncfs(File::open(into)?)?)
}

impl Copy<'_> {
    fn directory(&self, dir: &Path) -> io::Result<()> {
        if dir.iter().count() > MAX_DEPTH {
            return Err(io::Error::other("it is nested too deeply"));
        }
        self.into.make_dirs(dir)?;
        self.from.subdir(dir)?.each_entry(|name, is_dir| {
            let path = dir.join(name);
            match is_dir {
                true => self.directory(&path),
                false => self
                    .entry(&path)
                    .map_err(|error| io::Error::other(format!("{}: {error}", path.display()))),
            }
        })
    }

    /// Sockets and the like mean nothing without their process, and are left out.
    fn entry(&self, path: &Path) -> io::Result<()> {
        match (self.from.read_link(path), self.from.open_file(path)) {
            _ if self.left_out.iter().any(|glob| glob::matches(glob, path, None)) => Ok(()),
            (Ok(target), _) => {
                let moved =
                    target.strip_prefix(self.from_path).map(|inner| self.into_path.join(inner));
                self.into.create_link(path, &moved.unwrap_or(target))
            }
            (_, Ok(file)) => {
                let mode = file.metadata()?.permissions().mode() & 0o700 | 0o600;
                copy_data(&file, &self.into.create_file(path, mode)?)
            }
            (_, Err(error)) if error.raw_os_error().is_some_and(|it| it != libc::ENXIO) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

pub fn copy_data(mut from: &File, mut into: &File) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match lseek(from, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return into.set_len(from.metadata()?.len()),
            start => start?,
        };
        end = lseek(from, start, Whence::SeekHole)?;
        from.seek(SeekFrom::Start(start as u64)).and(into.seek(SeekFrom::Start(start as u64)))?;
        io::copy(&mut from.take((end - start) as u64), &mut into)?;
    }
}
