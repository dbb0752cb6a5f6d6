//! Reads native stores that are already on disk: the sessions in a HOME, and their figures.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;

use super::formats::{self, Format, Header};
use super::ledger::{Ledger, Stream};
use super::lines;
use super::receipt::{Ending, EndingKind, Figures, Problem, ProblemCode};
use super::usage::{Accuracy, Usage};
use crate::harness::Harness;
use crate::sys::dir::Dir;

/// A user's own HOME, whose store directories may have been moved or linked elsewhere.
pub struct Stores<'a> {
    harness: &'a Harness,
    roots: Vec<(&'a Path, Dir)>,
    problems: Vec<Problem>,
}

pub struct StoreFile {
    /// Relative to HOME.
    pub path: PathBuf,
    /// Relative to the store's root.
    inner: PathBuf,
    root: usize,
    format: Option<&'static Format>,
    pub header: Header,
    pub modified: SystemTime,
    created: SystemTime,
}

#[derive(Serialize)]
pub struct Survey {
    pub sessions: Vec<NativeSession>,
    pub usage: Usage,
    /// Parts of the store that could not be listed.
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
pub struct NativeSession {
    pub native_session_id: String,
    pub cli_version: Option<String>,
    pub ending: Ending,
    #[serde(flatten)]
    pub figures: Figures,
}

impl<'a> Stores<'a> {
    /// `open` gives a store's root, which is named relative to HOME.
    pub fn new(harness: &'a Harness, open: impl Fn(&Path) -> io::Result<Dir>) -> Self {
        let mut stores = Self { harness, roots: Vec::new(), problems: Vec::new() };
        for root in harness.roots() {
            match open(root) {
                Ok(dir) => stores.roots.push((root, dir)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    stores.problems.push(ProblemCode::FileUnreadable.in_file(root).because(error))
                }
            }
        }
        stores
    }

    /// Every file in the stores, with what its path says of it.
    pub fn files(&mut self) -> Vec<StoreFile> {
        let mut files = Vec::new();
        for (index, (root, dir)) in self.roots.iter().enumerate() {
            dir.walk(Path::new(""), &mut |inner, listed| {
                let path = root.join(&inner);
                let store = self.harness.store_of(&path);
                if listed.is_ok() && store.is_none() {
                    return;
                }
                match listed.and_then(|()| dir.open_file(&inner)?.metadata()) {
                    Err(error) => self
                        .problems
                        .push(ProblemCode::FileUnreadable.in_file(&path).because(error)),
                    Ok(found) => {
                        let format = store.and_then(|store| formats::by_id(&store.format));
                        let session =
                            inner.file_stem().unwrap_or_default().to_string_lossy().into_owned();
                        let unknown = Header { session, is_main: true, ..Header::default() };
                        let header = format.map_or(unknown, |format| (format.header)(&inner));
                        let modified = found.modified().unwrap_or(SystemTime::UNIX_EPOCH);
                        let created = found.created().unwrap_or(modified).min(modified);
                        files.push(StoreFile {
                            path,
                            inner,
                            root: index,
                            format,
                            header,
                            modified,
                            created,
                        });
                    }
                }
            });
        }
        files
    }

    pub fn open(&self, file: &StoreFile) -> io::Result<std::fs::File> {
        self.roots[file.root].1.open_file(&file.inner)
    }

    /// Completes a file's header from its first lines.
    pub fn inspect(&self, file: &mut StoreFile) {
        let format = file.format.filter(|format| (format.reader)(&file.inner).is_some());
        let (Some(format), Ok(input)) = (format, self.open(file)) else { return };
        // A file that cannot be read keeps the header that its name gives.
        let _ = lines::each(input.take(16 << 20), |_, line| {
            line.is_none_or(|line| (format.refine)(&mut file.header, line))
        });
    }

    pub fn survey(mut self) -> Survey {
        let mut files = self.files();
        files.iter_mut().for_each(|file| self.inspect(file));
        // A response counts for the first session that holds it, and a fork is the younger file.
        files.sort_by(|a, b| (a.created, &a.path).cmp(&(b.created, &b.path)));
        let mut groups: Vec<Vec<&StoreFile>> = Vec::new();
        let mut positions = HashMap::new();
        for file in &files {
            let position = *positions.entry(&file.header.session).or_insert(groups.len());
            groups.resize_with(groups.len().max(position + 1), Vec::new);
            groups[position].push(file);
        }
        let mut ledger = Ledger::new(&self.harness.evidence.served_model);
        let mut sessions = Vec::new();
        for mut group in groups {
            group.sort_by_key(|file| !file.header.is_main);
            group.iter().for_each(|file| self.read(file, &mut ledger));
            let summary = std::mem::take(&mut ledger.tally).summarise();
            sessions.push(NativeSession {
                native_session_id: group[0].header.session.clone(),
                cli_version: summary.cli_version,
                ending: summary
                    .turn
                    .and_then(|turn| turn.ending)
                    .unwrap_or(EndingKind::Unknown.plain()),
                figures: summary.figures,
            });
        }
        let mut usages: Vec<_> =
            sessions.iter().filter_map(|session| session.figures.usage).collect();
        if !self.problems.is_empty() {
            usages.push(Usage { accuracy: Accuracy::Unknown, ..Usage::default() });
        }
        Survey { sessions, usage: Usage::sum(&usages), problems: self.problems }
    }

    fn read(&self, file: &StoreFile, ledger: &mut Ledger) {
        let Some(format) = file.format else {
            ledger.tally.found = true;
            return ledger.problem(ProblemCode::UnsupportedFormat.in_file(&file.path));
        };
        let Some(mut stream) = Stream::open(format, &file.inner, &file.path) else { return };
        let read = self.open(file).and_then(|input| {
            let length = input.metadata()?.len();
            ledger.read(&mut stream, input.take(length), 0).map(|()| length)
        });
        match read {
            Ok(length) => ledger.settle(&mut stream, length),
            Err(error) => {
                ledger.problem(ProblemCode::FileUnreadable.in_file(&file.path).because(error))
            }
        }
    }
}
