//! Reads native stores that are already on disk: the sessions in a HOME, and their figures.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;

use super::ahead;
use super::database::Database;
use super::dedup::Dedup;
use super::formats::{self, Format, Header};
use super::stream::Stream;
use crate::files::dir::Dir;
use crate::files::lines;
use crate::files::ranges::{self, OneLine};
use crate::harness::{Harness, Store};
use crate::receipt::usage::{Accuracy, Usage};
use crate::receipt::{Ending, EndingKind, Figures, ModelSource, Problem, ProblemCode};

const MAX_PARTS: usize = 1_000_000;
const MAX_SESSIONS: usize = 50_000;
/// How many parents a sub-agent's session or a fork is followed through.
const MAX_NESTING: usize = 32;

/// A user's own HOME, whose store directories may have been moved or linked elsewhere.
pub struct Stores<'a> {
    harness: &'a Harness,
    roots: Vec<(&'a Path, Dir)>,
    problems: Vec<Problem>,
    /// Places with sessions in a layout that has no reader.
    unreadable: Vec<PathBuf>,
}

/// A file, or one session of a database.
#[derive(Clone)]
pub struct StoreFile {
    /// Relative to HOME.
    pub path: PathBuf,
    /// Relative to the store's root.
    inner: PathBuf,
    root: usize,
    format: &'static Format,
    is_document: bool,
    /// The database's rows as lines, and where this session's are.
    rows: Option<(Arc<File>, Vec<Range<u64>>)>,
    /// Why it cannot be read, or not all of it.
    fault: Option<Problem>,
    pub header: Header,
    pub modified: SystemTime,
    created: SystemTime,
    pub length: u64,
}

impl StoreFile {
    pub fn is_in_database(&self) -> bool {
        self.rows.is_some()
    }

    /// The size of its lines, unless they are compressed. It is capped, so that no sum overflows.
    fn size(&self) -> Option<u64> {
        match &self.rows {
            Some((_, parts)) => Some(parts.iter().map(|part| part.end - part.start).sum()),
            None => {
                (!ranges::is_packed(&self.inner)).then_some(self.length.min(ahead::MAX_BYTES + 1))
            }
        }
    }
}

#[derive(Serialize)]
pub struct Scan {
    pub sessions: Vec<NativeSession>,
    pub usage: Usage,
    /// Parts of the store that could not be found, listed or read.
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
        let mut stores =
            Self { harness, roots: Vec::new(), problems: Vec::new(), unreadable: Vec::new() };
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

    /// Notes something that the scan will not see.
    pub fn report(&mut self, problem: Problem) {
        self.problems.push(problem);
    }

    /// Notes sessions that no reader knows. They are no problem if `path` has the id of one that
    /// the scan finds elsewhere.
    pub fn report_unreadable(&mut self, path: PathBuf) {
        self.unreadable.push(path);
    }

    /// Every file in the stores, with what its path says of it, and every session in a database.
    pub fn files(&mut self) -> Vec<StoreFile> {
        self.list(false)
    }

    /// Unless `whole` is set, a database gives only what is needed to name its sessions.
    fn list(&mut self, whole: bool) -> Vec<StoreFile> {
        let (mut files, mut problems) = (Vec::new(), Vec::new());
        for (index, (root, dir)) in self.roots.iter().enumerate() {
            dir.walk(Path::new(""), &mut |inner, listed| {
                let path = root.join(&inner);
                let found = listed.and_then(|()| match self.harness.store_of(&path) {
                    Some(store) => self.describe(store, index, inner, whole),
                    None => Ok(Vec::new()),
                });
                match found {
                    Ok(found) => files.extend(found),
                    Err(error) => {
                        problems.push(ProblemCode::FileUnreadable.in_file(&path).because(error))
                    }
                }
            });
        }
        self.problems.extend(problems);
        files
    }

    fn describe(
        &self,
        store: &Store,
        root: usize,
        inner: PathBuf,
        whole: bool,
    ) -> io::Result<Vec<StoreFile>> {
        let (name, dir) = &self.roots[root];
        let found = dir.open_file(&inner)?.metadata()?;
        let format = formats::by_id(&store.format).ok_or(io::ErrorKind::Unsupported)?;
        let modified = found.modified().unwrap_or(SystemTime::UNIX_EPOCH);
        let mut file = StoreFile {
            path: name.join(&inner),
            header: (format.header)(&inner),
            inner,
            root,
            format,
            is_document: store.is_document(),
            rows: None,
            fault: None,
            modified,
            created: found.created().unwrap_or(modified).min(modified),
            length: found.len(),
        };
        if store.is_database() {
            return sessions_in(dir, file, whole);
        } else if store.by_header || store.shared {
            self.inspect(&mut file);
        }
        Ok(vec![file])
    }

    pub fn open(&self, file: &StoreFile) -> io::Result<File> {
        self.roots[file.root].1.open_file(&file.inner)
    }

    /// A file's records as lines, and the file's length.
    fn lines(&self, file: &StoreFile) -> io::Result<(Box<dyn Read>, u64)> {
        let input = self.open(file)?;
        let length = input.metadata()?.len();
        let lines: Box<dyn Read> = match input.take(length) {
            input if ranges::is_packed(&file.inner) => Box::new(ranges::unpacked(input)?),
            input if file.is_document => Box::new(OneLine(input)),
            input => Box::new(input),
        };
        Ok((lines, length))
    }

    /// Completes a file's header from its first lines.
    pub fn inspect(&self, file: &mut StoreFile) {
        if file.rows.is_some() || (file.format.reader)(&file.inner).is_none() {
            return;
        }
        // A file that cannot be read keeps the header that its name gives.
        let _ = self.lines(file).and_then(|(input, _)| {
            lines::each(
                input.take(if file.is_document { 256 << 20 } else { 16 << 20 }),
                |_, line| line.is_none_or(|line| (file.format.refine)(&mut file.header, line)),
            )
        });
    }

    fn inspect_all(&self, files: Vec<StoreFile>) -> Vec<StoreFile> {
        let inspect = |position: usize| {
            let mut file = files[position].clone();
            self.inspect(&mut file);
            file
        };
        let mut inspected = Vec::new();
        // A header takes the same memory whatever the size of its file.
        ahead::in_order(&vec![Some(0); files.len()], &inspect, &mut |position, file| {
            inspected.push(file.unwrap_or_else(|| inspect(position)));
        });
        inspected
    }

    pub fn scan(mut self) -> Scan {
        let files = self.list(true);
        let files = parents_first(self.inspect_all(files));
        let threads: HashSet<_> = files.iter().flat_map(|it| it.header.thread.as_deref()).collect();
        for path in std::mem::take(&mut self.unreadable) {
            // A CLI that moves its sessions to a new layout may leave the old files behind.
            if !path.iter().any(|name| name.to_str().is_some_and(|id| threads.contains(id))) {
                let why = "stockade has no reader for the sessions that are kept here";
                self.report(ProblemCode::UnsupportedFormat.in_file(&path).because(why));
            }
        }
        let mut groups: Vec<Vec<&StoreFile>> = Vec::new();
        let mut positions = HashMap::new();
        for file in &files {
            let position = *positions.entry(&file.header.session).or_insert(groups.len());
            groups.resize_with(groups.len().max(position + 1), Vec::new);
            groups[position].push(file);
        }
        for group in &mut groups {
            // A log and a document beside it each look for the other when their reading ends.
            group.sort_by_key(|file| (!file.is_document, !file.header.is_main));
        }
        let sessions = self.sessions(&groups);
        if sessions.is_empty() && self.problems.is_empty() {
            for root in self.harness.roots() {
                self.report(ProblemCode::StoreMissing.in_file(root).because("no session is here"));
            }
        }
        let mut usages: Vec<_> =
            sessions.iter().filter_map(|session| session.figures.usage).collect();
        if !self.problems.is_empty() {
            usages.push(Usage { accuracy: Accuracy::Unknown, ..Usage::default() });
        }
        Scan { sessions, usage: Usage::sum(&usages), problems: self.problems }
    }

    /// Other threads read ahead, each session in a draft of its own. The drafts are taken in order,
    /// and one that shares anything with an earlier session is read again, so no figure depends on them.
    fn sessions(&self, groups: &[Vec<&StoreFile>]) -> Vec<NativeSession> {
        let mut dedup = Dedup::new(ModelSource::of(self.harness));
        let new_draft = dedup.drafts();
        let size = |group: &Vec<&StoreFile>| group.iter().map(|file| file.size()).sum();
        let sizes: Vec<_> = groups.iter().map(size).collect();
        let read_ahead = |position: usize| {
            let mut draft = new_draft();
            (self.session(&groups[position], &mut draft), draft)
        };
        let mut sessions = Vec::new();
        ahead::in_order(&sizes, &read_ahead, &mut |position, drafted| {
            if let Some((session, draft)) = drafted
                && dedup.adopt(draft)
            {
                sessions.extend(session);
            } else {
                sessions.extend(self.session(&groups[position], &mut dedup));
            }
        });
        sessions
    }

    /// `None` for a log that the CLI made and never wrote to.
    fn session(&self, group: &[&StoreFile], dedup: &mut Dedup) -> Option<NativeSession> {
        let mut documents = Vec::new();
        for file in group {
            match self.read(file, dedup) {
                Some(read) if file.is_document => documents.push(read),
                Some((mut stream, length)) => stream.end_reading(dedup, length),
                None => {}
            }
        }
        for (mut stream, length) in documents {
            stream.end_reading(dedup, length);
        }
        let summary = std::mem::take(&mut dedup.summary);
        let is_log = |file: &&StoreFile| !file.is_document && file.header.is_main;
        if summary.is_empty() && group.iter().all(is_log) {
            return None;
        }
        let summary = summary.build();
        Some(NativeSession {
            native_session_id: group[0].header.session.clone(),
            cli_version: summary.cli_version,
            ending: summary
                .turn
                .and_then(|turn| turn.ending)
                .unwrap_or(EndingKind::Unknown.plain()),
            figures: summary.figures,
        })
    }

    /// Returns the stream and its length, if all of it was read.
    fn read(&self, file: &StoreFile, dedup: &mut Dedup) -> Option<(Stream, u64)> {
        if let Some(fault) = &file.fault {
            dedup.summary.found = true;
            dedup.problem(fault.clone());
        }
        let mut stream = Stream::open(file.format, &file.inner, &file.path)?;
        let read = match &file.rows {
            Some((lines, parts)) => parts.iter().try_fold(0, |_, part| {
                let input = ranges::section(lines.as_ref(), part.clone());
                stream.read(dedup, input, part.start).map(|()| part.end)
            }),
            None => self
                .lines(file)
                .and_then(|(input, length)| stream.read(dedup, input, 0).map(|()| length)),
        };
        match read {
            Ok(length) => Some((stream, length)),
            Err(error) => {
                dedup.problem(ProblemCode::FileUnreadable.in_file(&file.path).because(error));
                None
            }
        }
    }
}

/// A response counts for the first session that holds it, so the oldest comes first. Copying a
/// store can make a fork's file look older than its parent's, and it still comes after that.
fn parents_first(files: Vec<StoreFile>) -> Vec<StoreFile> {
    let by_thread: HashMap<_, _> =
        files.iter().filter_map(|file| Some((file.header.thread.as_ref()?, file))).collect();
    let parent = |file: &&StoreFile| by_thread.get(file.header.forked_from.as_ref()?).copied();
    let mut ranks = Vec::new();
    for file in &files {
        let lineage = || std::iter::successors(Some(file), parent).take(MAX_NESTING);
        ranks.push((lineage().map(|it| it.created).max(), lineage().count()));
    }
    let mut ranked: Vec<_> = ranks.into_iter().zip(files).collect();
    ranked.sort_by(|a, b| (a.0, &a.1.path).cmp(&(b.0, &b.1.path)));
    ranked.into_iter().map(|(_, file)| file).collect()
}

/// Splits a database into its sessions. One whose layout is unknown stands as a single session.
fn sessions_in(dir: &Dir, mut file: StoreFile, whole: bool) -> io::Result<Vec<StoreFile>> {
    let database = Database::open(dir, &file.inner, &std::env::temp_dir())?;
    let mut tables = database.tables(file.format.layouts)?;
    let lines = Arc::new(tempfile::tempfile()?);
    file.rows = Some((Arc::clone(&lines), Vec::new()));
    if tables.is_empty() {
        file.header.is_main = false;
        let fault = Some(ProblemCode::UnsupportedFormat.in_file(&file.path));
        return Ok(vec![StoreFile { fault, ..file }]);
    }
    tables.retain(|table| whole || table.lists_sessions(file.format.layouts));
    let (mut sessions, mut positions) = (Vec::<StoreFile>::new(), HashMap::new());
    let (mut end, mut parts) = (0, 0);
    let exported = database.export(&tables, |id, line| {
        let position = *positions.entry(id.to_owned()).or_insert(sessions.len());
        if position == sessions.len() {
            let mut header = Header { session: id.to_owned(), is_main: true, ..Header::default() };
            (file.format.refine)(&mut header, line);
            header.thread = Some(id.to_owned());
            sessions.push(StoreFile { header, ..file.clone() });
        }
        let start = end;
        end += line.len() as u64;
        if let Some((_, own)) = &mut sessions[position].rows {
            let joined = own.pop_if(|last| last.end == start).map(|last| last.start);
            own.push(joined.unwrap_or(start)..end);
            parts += usize::from(joined.is_none());
        }
        (&*lines).write_all(line)?;
        if parts > MAX_PARTS || sessions.len() > MAX_SESSIONS {
            return Err(io::Error::other("there are too many sessions"));
        }
        Ok(())
    });
    let checked = exported.and_then(|()| if whole { database.check(&tables) } else { Ok(()) });
    let fault = match checked {
        Err(error) if sessions.is_empty() => return Err(error),
        Err(error) => Some(ProblemCode::FileUnreadable.in_file(&file.path).because(error)),
        Ok(()) => None,
    };
    for at in 0..sessions.len() {
        let parent = |&at: &usize| {
            let header = &sessions[at].header;
            if header.is_main { None } else { positions.get(&header.session).copied() }
        };
        let top = std::iter::successors(Some(at), parent).take(MAX_NESTING).last().unwrap_or(at);
        sessions[at].header.session = sessions[top].header.session.clone();
        sessions[at].fault.clone_from(&fault);
    }
    Ok(sessions)
}
