//! The one file that holds a run's saved content, piece after piece, up to a limit.
//! The keeper adds the originals, and the index the text that the run left.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use stockade_keeper::record::entry::Span;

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

    /// Past the limit, the error is `StorageFull`.
    pub fn add(&mut self, content: &[u8]) -> io::Result<Span> {
        let span = Span { offset: self.end, length: content.len() as u64 };
        if span.length > self.limit.saturating_sub(self.end) {
            return Err(ErrorKind::StorageFull.into());
        }
        if let Err(error) = self.file.write_all_at(content, span.offset) {
            // On a full disk, the receipt needs the room that a part would take.
            let _ = self.file.set_len(self.end);
            return Err(error);
        }
        self.end += span.length;
        Ok(span)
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
