//! Writes the pack: the one file that holds a run's saved content, piece after piece.
//! Each copy reserves its place first, so that several can go on at once with no lock held.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;

use nix::errno::Errno;
use nix::fcntl::{self, FallocateFlags, OFlag};
use nix::sys::stat::SFlag;

use super::entry::Span;
use crate::sys::held::HeldFile;
use crate::sys::{errno_of, lock};

/// A piece that starts on a block is a reflink, where the file system has them.
const BLOCK: u64 = 4096;
/// For a smaller piece, a reflink would save less than the gap before it wastes.
const MIN_ALIGNED: u64 = 4 * BLOCK;
const COPY_BUFFER: usize = 64 << 10;

pub struct Pack {
    file: File,
    /// Where the last reservation ends.
    end: Mutex<u64>,
}

impl Pack {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().create_new(true).write(true).mode(0o600).open(path)?;
        Ok(Self { file, end: Mutex::new(0) })
    }

    /// Adds a file's content or a link's target. Fails with `ENOSPC` if the pack would pass `limit`.
    pub fn add(&self, source: &HeldFile, limit: u64) -> nix::Result<Span> {
        if source.is(SFlag::S_IFLNK) {
            let target = fcntl::readlinkat(&source.fd, "")?;
            return self.fill(target.len() as u64, limit, |span| {
                self.file.write_all_at(target.as_bytes(), span.offset).map_err(errno_of)?;
                Ok(span.length)
            });
        }
        // Fails, rather than waits, if someone has a lease on it.
        let content = File::from(source.open(OFlag::O_RDONLY | OFlag::O_NONBLOCK)?);
        self.fill(source.stat.st_size as u64, limit, |span| self.copy(&content, span))
    }

    /// `write` fills the reserved span, and returns how much of it it used.
    fn fill(
        &self,
        length: u64,
        limit: u64,
        write: impl FnOnce(Span) -> nix::Result<u64>,
    ) -> nix::Result<Span> {
        let span = self.reserve(length, limit)?;
        let length = write(span).inspect_err(|_| self.release(span))?;
        Ok(Span { offset: span.offset, length })
    }

    fn reserve(&self, length: u64, limit: u64) -> nix::Result<Span> {
        let mut end = lock(&self.end);
        let offset = if length >= MIN_ALIGNED { end.next_multiple_of(BLOCK) } else { *end };
        if length > 0 && offset.saturating_add(length) > limit {
            return Err(Errno::ENOSPC);
        }
        *end = offset + length;
        Ok(Span { offset, length })
    }

    /// Gives back the room of a copy that failed, which the journal may need on a full disk.
    fn release(&self, span: Span) {
        let mut end = lock(&self.end);
        if *end == span.offset + span.length {
            *end = span.offset;
            let _ = self.file.set_len(span.offset);
        } else {
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fcntl::fallocate(&self.file, hole, span.offset as i64, span.length as i64);
        }
    }

    /// Copies less than the span if the file has shrunk.
    fn copy(&self, source: &File, span: Span) -> nix::Result<u64> {
        let mut copied = 0;
        while copied < span.length {
            let (mut from, mut to) = (copied as i64, (span.offset + copied) as i64);
            let left = (span.length - copied) as usize;
            match fcntl::copy_file_range(source, Some(&mut from), &self.file, Some(&mut to), left) {
                Ok(0) => break,
                Ok(length) => copied += length as u64,
                // The kernel does not copy between file systems, nor on every one.
                Err(_) => return self.copy_through_memory(source, span).map_err(errno_of),
            }
        }
        Ok(copied)
    }

    fn copy_through_memory(&self, source: &File, span: Span) -> io::Result<u64> {
        let mut buffer = vec![0; COPY_BUFFER.min(span.length as usize)];
        let mut copied = 0;
        while copied < span.length {
            let wanted = buffer.len().min((span.length - copied) as usize);
            let read = source.read_at(&mut buffer[..wanted], copied)?;
            if read == 0 {
                break;
            }
            self.file.write_all_at(&buffer[..read], span.offset + copied)?;
            copied += read as u64;
        }
        Ok(copied)
    }
}
