//! A log that several runs add to is stored once. The first run's evidence has it under its native
//! name, and each later run's has only what that run added, under `.continued/`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::files::dir::Dir;
use crate::files::ranges;
use crate::session::RunDir;

pub const CONTINUED: &str = ".continued";

/// Where a run keeps what it added to the log `native`, relative to its evidence directory.
pub fn name(native: &Path) -> PathBuf {
    Path::new(CONTINUED).join(native)
}

/// The beginning of a log, as earlier runs' evidence holds it.
#[derive(Default)]
pub struct Beginning {
    parts: Vec<Part>,
}

/// That of a log which the run has whole.
pub static NO_BEGINNING: Beginning = Beginning { parts: Vec::new() };

/// A part is opened only while it is read, since a log may have more parts than a process has
/// descriptors.
struct Part {
    evidence: PathBuf,
    name: PathBuf,
    /// Where in the whole log it starts and ends.
    start: u64,
    end: u64,
}

fn open_in(evidence: &Path, name: &Path) -> io::Result<File> {
    Dir::open(evidence)?.open_file(name)
}

impl Beginning {
    /// Goes back from `run` to the latest run that has the log under its native name.
    pub fn before(run: &RunDir, native: &Path) -> Self {
        let mut found = Vec::new();
        for earlier in run.earlier().into_iter().rev() {
            let evidence = earlier.evidence();
            let length_of =
                |name: &Path| Some(open_in(&evidence, name).ok()?.metadata().ok()?.len());
            if let Some(length) = length_of(native) {
                found.push((evidence, native.to_owned(), length));
                break;
            } else if let Some(length) = length_of(&name(native)) {
                found.push((evidence, name(native), length));
            }
        }
        let mut beginning = Self::default();
        for (evidence, name, length) in found.into_iter().rev() {
            let start = beginning.length();
            beginning.parts.push(Part { evidence, name, start, end: start + length });
        }
        beginning
    }

    pub fn length(&self) -> u64 {
        self.parts.last().map_or(0, |part| part.end)
    }

    /// Whether it is the start of `log`, and ends with a line. A part that began in the middle of
    /// a line could begin in the middle of a secret, which redaction would then not find.
    pub fn begins(&self, log: &File) -> io::Result<bool> {
        let Some(last) = self.length().checked_sub(1) else { return Ok(false) };
        let mut end = [0];
        self.read_exact_at(&mut end, last)?;
        Ok(end == *b"\n" && ranges::same(self, log, 0..self.length(), 0)?)
    }
}

impl FileExt for Beginning {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let at = self.parts.partition_point(|part| part.end <= offset);
        let Some(part) = self.parts.get(at) else { return Ok(0) };
        let wanted = (part.end - offset).min(buffer.len() as u64) as usize;
        open_in(&part.evidence, &part.name)?.read_at(&mut buffer[..wanted], offset - part.start)
    }

    /// Earlier runs are sealed.
    fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
        Err(ErrorKind::PermissionDenied.into())
    }
}

/// A whole log, with the offsets that it has in the store.
pub struct Log<'a> {
    pub beginning: &'a Beginning,
    /// The run's own part.
    pub own: File,
}

impl Log<'_> {
    pub fn set_len(&self, length: u64) -> io::Result<()> {
        self.own.set_len(length.saturating_sub(self.beginning.length()))
    }
}

impl FileExt for Log<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match offset.checked_sub(self.beginning.length()) {
            Some(offset) => self.own.read_at(buffer, offset),
            None => self.beginning.read_at(buffer, offset),
        }
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        match offset.checked_sub(self.beginning.length()) {
            Some(offset) => self.own.write_at(bytes, offset),
            None => self.beginning.write_at(bytes, offset),
        }
    }
}

/// The two halves of a [`Log`] for any captured file of a run that has ended.
pub fn open(run: &RunDir, file: &Path) -> io::Result<(Beginning, File)> {
    match open_in(&run.evidence(), file) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let own = open_in(&run.evidence(), &name(file))?;
            Ok((Beginning::before(run, file), own))
        }
        whole => Ok((Beginning::default(), whole?)),
    }
}
