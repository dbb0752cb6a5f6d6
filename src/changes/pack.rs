//! The one file that holds a run's saved content, piece after piece, up to a limit.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A piece that starts on a block is a reflink, where the file system has them.
const BLOCK: u64 = 4096;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    pub offset: u64,
    pub length: u64,
}

pub struct Pack {
    file: File,
    end: u64,
    limit: u64,
}

pub fn path(run: &Path) -> PathBuf {
    run.join("undo/content")
}

impl Pack {
    pub fn open_to_add(run: &Path, limit: u64) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.create(true).read(true).write(true).mode(0o600).open(path(run))?;
        Ok(Self { end: file.metadata()?.len(), file, limit })
    }

    pub fn open(run: &Path) -> io::Result<Self> {
        Ok(Self { file: File::open(path(run))?, end: 0, limit: 0 })
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn room(&self) -> u64 {
        self.limit.saturating_sub(self.end)
    }

    /// Adds up to `length` bytes. Past the limit, the error is `StorageFull`.
    pub fn add(&mut self, content: impl Read, length: u64) -> io::Result<Span> {
        let offset = if length >= 4 * BLOCK { self.end.next_multiple_of(BLOCK) } else { self.end };
        if length == 0 {
            return Ok(Span { offset, length });
        } else if offset.saturating_add(length) > self.limit {
            return Err(ErrorKind::StorageFull.into());
        }
        self.file.seek(SeekFrom::Start(offset))?;
        // Between two files this is `copy_file_range`.
        let copied = io::copy(&mut content.take(length), &mut self.file);
        let length = copied.inspect_err(|_| drop(self.file.set_len(self.end)))?;
        self.end = offset + length;
        Ok(Span { offset, length })
    }

    pub fn read(&self, span: Span) -> io::Result<io::Take<&File>> {
        (&self.file).seek(SeekFrom::Start(span.offset))?;
        Ok((&self.file).take(span.length))
    }

    pub fn bytes(&self, span: Span) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(span)?.read_to_end(&mut bytes).map(|_| bytes)
    }
}
