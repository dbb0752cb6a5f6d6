//! Reads parts of files of any size, compressed or not, in constant memory.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::unistd::{Whence, lseek};
use sha2::{Digest, Sha256};

use crate::text;

const CHUNK: usize = 256 << 10;
const MAX_UNPACKED: u64 = 4 << 30;

/// `path` with `suffix` added to its name.
pub fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// A JSON document as one line.
pub struct OneLine<R>(pub R);

impl<R: Read> Read for OneLine<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        buffer[..read].iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
        Ok(read)
    }
}

pub fn is_packed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "zst")
}

/// The content of zstd frames. The decoder's own limit on a window bounds its memory.
pub fn unpacked(frames: impl Read) -> io::Result<impl Read> {
    zstd::Decoder::new(frames)
}

/// Unpacks a file into one that has no name.
pub fn unpack(packed: &File) -> io::Result<File> {
    let mut plain = tempfile::tempfile()?;
    match io::copy(&mut unpacked(packed)?.take(MAX_UNPACKED), &mut plain)? {
        MAX_UNPACKED => Err(io::Error::other("the file is too large once unpacked")),
        _ => Ok(plain),
    }
}

/// A byte range of a file, read without moving its cursor.
pub struct Section<'a, F = File> {
    file: &'a F,
    range: Range<u64>,
}

pub fn section<F: FileExt>(file: &F, range: Range<u64>) -> Section<'_, F> {
    Section { file, range }
}

impl<F: FileExt> Read for Section<'_, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.range.end.saturating_sub(self.range.start).min(buffer.len() as u64);
        let read = self.file.read_at(&mut buffer[..wanted as usize], self.range.start)?;
        self.range.start += read as u64;
        Ok(read)
    }
}

/// Calls `visit` with each chunk of the range and its offset, up to the end of the file.
pub fn chunks(
    file: &impl FileExt,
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

/// Whether the bytes that `a` has in `range` are in `b` too, `shift` further on.
pub fn same(a: &impl FileExt, b: &impl FileExt, range: Range<u64>, shift: i64) -> io::Result<bool> {
    let (mut theirs, mut equal_to) = (Vec::new(), range.start);
    chunks(a, range.clone(), |offset, ours| {
        theirs.resize(ours.len(), 0);
        let read = b.read_exact_at(&mut theirs, offset.saturating_add_signed(shift));
        if offset == equal_to && read.is_ok() && ours == theirs {
            equal_to += ours.len() as u64;
        }
        Ok(())
    })?;
    Ok(equal_to == range.end)
}

pub fn digest(mut content: impl Read) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), [0; 32 << 10]);
    loop {
        match content.read(&mut buffer)? {
            0 => return Ok(text::hex(&hasher.finalize())),
            read => hasher.update(&buffer[..read]),
        }
    }
}

/// Where the file's data ends. One `truncate` can make a terabyte of holes, which is not copied.
pub fn data_end(file: &File, length: u64) -> u64 {
    lseek(file, 0, Whence::SeekHole).map_or(length, |hole| length.min(hole as u64))
}

/// The end of the first line, or 0 if that is unfinished or very long.
pub fn first_line_end(file: &impl FileExt) -> io::Result<u64> {
    let mut start = Vec::new();
    section(file, 0..CHUNK as u64).read_to_end(&mut start)?;
    Ok(memchr::memchr(b'\n', &start).map_or(0, |at| at as u64 + 1))
}

/// The end of the last complete line in `range`, or its start if there is none.
pub fn lines_end(file: &impl FileExt, range: Range<u64>) -> io::Result<u64> {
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
