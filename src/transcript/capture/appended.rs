//! Captures the stores that only grow. One that stops matching its copy starts a new version.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::source::{Source, header_end};
use super::{Capture, MAX_VERSIONS, Tracked};
use crate::files::ranges::beside;
use crate::files::ranges::{self, section};
use crate::harness::Store;
use crate::receipt::ProblemCode;
use crate::transcript::copies::{self, Stamp};

/// How much of a copy's end is compared with the file before more is appended.
const OVERLAP: u64 = 4096;

impl Capture {
    pub(super) fn copy_appended(
        &mut self,
        path: &Path,
        store: &Store,
        file: &mut Tracked,
        source: Source,
        last: bool,
    ) -> io::Result<()> {
        let stamp = Stamp::of(&source.file.metadata()?);
        if stamp == file.stamp && (!last || file.untouched.is_some()) {
            return Ok(());
        }
        let source = &source.plain().inspect_err(|_| {
            if last {
                self.keep_packed(path);
            }
        })?;
        let size = source.metadata()?.len();
        let length = ranges::data_end(source, size);
        if length < size {
            self.dedup.problem(
                ProblemCode::DamagedLine.in_file(path).at(length).because("the file has a hole"),
            );
        }
        // A revised first line moves the rest, by `shift`. The copy keeps the one that it has.
        let header = header_end(store, source)?;
        let moved_from = |old: u64| if old == 0 { 0 } else { header as i64 - old as i64 };
        let (known, mut shift, intact) = match &file.untouched {
            Some(earlier) => {
                let shift = moved_from(earlier.header);
                let [start, end] =
                    [earlier.header, earlier.length].map(|at| at.saturating_add_signed(shift));
                (end, 0, ranges::digest(section(source, start..end))? == earlier.sha256)
            }
            None if file.copied == 0 => (0, 0, true),
            None => {
                let copy = self.copies.open_log(&copies::name(path, file.version))?;
                let start = header_end(store, &copy)?;
                let shift = moved_from(start);
                let end = file.copied.saturating_add_signed(shift);
                let whole = last || stamp.inode != file.stamp.inode || length == end;
                let from = if whole { 0 } else { file.copied.saturating_sub(OVERLAP) };
                (end, shift, ranges::same(&copy, source, from.max(start)..file.copied, shift)?)
            }
        };
        if length < known && !last && self.home.contains(&beside(path, ".zst")) {
            // The CLI is still unpacking it.
            return Ok(());
        } else if !intact {
            let shorter = length < known;
            let code =
                if shorter { ProblemCode::FileTruncated } else { ProblemCode::FileRewritten };
            self.next_version(path, file, code);
            shift = 0;
        } else if length > known && file.untouched.is_some() {
            file.parsed = known;
            file.copied = self.copies.continue_log(path, source, known);
        }
        if !intact || length > known {
            self.append(path, file, source, length, shift)?;
            self.growth += 1;
        }
        file.stamp = stamp;
        Ok(())
    }

    /// Keeps the bytes of a compressed log that cannot be unpacked.
    fn keep_packed(&self, path: &Path) {
        let packed = beside(path, ".zst");
        // The failure to unpack it is reported either way.
        let _ = self.home.open_file(&packed).and_then(|source| {
            let length = ranges::data_end(&source, source.metadata()?.len());
            let mut copy = self.copies.open(&Path::new(copies::DAMAGED).join(&packed))?;
            io::copy(&mut section(&source, 0..length), &mut copy)
        });
    }

    fn append(
        &mut self,
        path: &Path,
        file: &mut Tracked,
        source: &File,
        length: u64,
        shift: i64,
    ) -> io::Result<()> {
        if file.version > MAX_VERSIONS {
            return Err(io::Error::other("the file was rewritten too many times"));
        }
        let copy = self.copies.open_log(&copies::name(path, file.version))?;
        file.untouched = None;
        ranges::chunks(source, file.copied.saturating_add_signed(shift)..length, |_, bytes| {
            copy.write_all_at(bytes, file.copied)?;
            file.copied += bytes.len() as u64;
            Ok(())
        })?;
        copy.set_len(file.copied)
    }

    pub(super) fn next_version(&mut self, path: &Path, file: &mut Tracked, code: ProblemCode) {
        self.parse(path, file, true);
        self.dedup.problem(code.in_file(path));
        let version = (file.version + 1).min(MAX_VERSIONS + 1);
        *file = Tracked { version, stream: self.stream(path, version), ..Tracked::default() };
    }
}
