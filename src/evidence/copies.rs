//! The evidence directory: append-only copies of the store's files, under their native names.
//! When a file stops matching its copy, the copy stays and a new version starts beside it.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::{Whence, lseek};
use sha2::{Digest, Sha256};

use crate::text;

/// Holds the later versions, as `<number>/<native name>`.
pub const VERSIONS: &str = ".rewritten";
const CHUNK: usize = 256 << 10;

pub struct Copies {
    pub root: PathBuf,
}

/// The name of a version of `path`, relative to the evidence directory.
pub fn name(path: &Path, version: u32) -> PathBuf {
    if version == 0 {
        path.to_owned()
    } else {
        Path::new(VERSIONS).join(version.to_string()).join(path)
    }
}

impl Copies {
    pub fn open(&self, name: &Path) -> io::Result<File> {
        let path = self.root.join(name);
        let open = || {
            OpenOptions::new()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path)
        };
        open().or_else(|_| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path.parent().unwrap_or(&self.root))?;
            open()
        })
    }

    pub fn length(&self, name: &Path) -> Option<u64> {
        Some(fs::metadata(self.root.join(name)).ok()?.len())
    }

    /// Replaces a copy with the whole of `source`, if that is complete JSON.
    pub fn replace_json(&self, name: &Path, source: &File, length: u64) -> io::Result<bool> {
        let mut bytes = Vec::new();
        section(source, 0..length.min(16 << 20)).read_to_end(&mut bytes)?;
        let whole = serde_json::from_slice::<serde::de::IgnoredAny>(&bytes).is_ok();
        if whole {
            let copy = self.open(name)?;
            copy.write_all_at(&bytes, 0)?;
            copy.set_len(bytes.len() as u64)?;
        }
        Ok(whole)
    }
}

/// A byte range of a file, read without moving its cursor.
pub struct Section<'a> {
    file: &'a File,
    range: Range<u64>,
}

pub fn section(file: &File, range: Range<u64>) -> Section<'_> {
    Section { file, range }
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.range.end.saturating_sub(self.range.start).min(buffer.len() as u64);
        let read = self.file.read_at(&mut buffer[..wanted as usize], self.range.start)?;
        self.range.start += read as u64;
        Ok(read)
    }
}

/// Calls `visit` with each chunk of the range and its offset, up to the end of the file.
pub fn chunks(
    file: &File,
    range: Range<u64>,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; range.end.saturating_sub(range.start).min(CHUNK as u64) as usize];
    let mut input = section(file, range);
    loop {
        let offset = input.range.start;
        match input.read(&mut buffer)? {
            0 => return Ok(()),
            read => visit(offset, &buffer[..read])?,
        }
    }
}

/// Whether two files hold the same bytes in `range`.
pub fn same(a: &File, b: &File, range: Range<u64>) -> io::Result<bool> {
    let (mut theirs, mut equal_to) = (Vec::new(), range.start);
    chunks(a, range.clone(), |offset, ours| {
        theirs.resize(ours.len(), 0);
        if offset == equal_to && b.read_exact_at(&mut theirs, offset).is_ok() && ours == theirs {
            equal_to += ours.len() as u64;
        }
        Ok(())
    })?;
    Ok(equal_to == range.end)
}

pub fn digest(file: &File, length: u64) -> io::Result<String> {
    let mut hasher = Sha256::new();
    chunks(file, 0..length, |_, bytes| {
        hasher.update(bytes);
        Ok(())
    })?;
    Ok(text::hex(&hasher.finalize()))
}

/// Where the file's data ends. One `truncate` can make a terabyte of holes, which is not copied.
pub fn data_end(file: &File, length: u64) -> u64 {
    lseek(file, 0, Whence::SeekHole).map_or(length, |hole| length.min(hole as u64))
}

/// The end of the last complete line in `range`, or its start if there is none.
pub fn lines_end(file: &File, range: Range<u64>) -> io::Result<u64> {
    let mut buffer = [0; 16 << 10];
    let mut end = range.end;
    while end > range.start {
        let start = end.saturating_sub(buffer.len() as u64).max(range.start);
        let block = &mut buffer[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        if let Some(at) = memchr::memrchr(b'\n', block) {
            return Ok(start + at as u64 + 1);
        }
        end = start;
    }
    Ok(range.start)
}
