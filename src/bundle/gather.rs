//! Decides what goes into a bundle, and redacts it. Every file is listed with its original's digest,
//! held or not, so that a session that was altered gives a bundle that shows it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;
use sha2::Digest;

use super::archive::Digesting;
use super::manifest::{self, Admission, Header, ListedFile, Manifest, admission, in_run};
use super::verify;
use crate::changes::diff::{RENDERED, Rendered};
use crate::error::{Code, Context, Result};
use crate::files::dir::Dir;
use crate::receipt::seal::report::{Form, RunReport};
use crate::receipt::seal::{self, files};
use crate::redact::Redactor;
use crate::session::{RunDir, Session, stored};
use crate::text;

/// How gzip, zstd, bzip2 and lz4 begin. A short file of theirs may have no zero byte.
const PACKED: [&[u8]; 4] = [b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\x04\x22\x4d\x18"];

pub struct Gathered {
    pub manifest: Manifest,
    session: Dir,
    /// The files that are not the session's own, end to end, and where each starts.
    spool: File,
    spooled: BTreeMap<PathBuf, u64>,
}

pub fn gather(session: &Session, redacted: bool) -> Result<Gathered> {
    let mut runs = session.runs();
    // A live run is left out. A lost one is not, or the bundle would pass for the whole session.
    runs.pop_if(|run| !run.receipt().exists() && !run.is_lost() && !session.is_imported());
    if runs.is_empty() {
        let what = format!("{} has no run that has ended", session.id);
        return Err(Code::SessionBusy.error(what, "Wait for one."));
    }
    let (version, count) = (stored::VERSION, runs.len() as u32);
    let header = Header { version, session: session.id.clone(), runs: count, redacted };
    let mut gathered = Gathered {
        manifest: Manifest { header, entries: BTreeMap::new() },
        session: Dir::open(&session.dir).store("open", &session.dir)?,
        spool: tempfile::tempfile().store("write in", &std::env::temp_dir())?,
        spooled: BTreeMap::new(),
    };
    let redactor = if redacted { Some(Redactor::of(session)?) } else { None };
    for run in &runs {
        if !run.path.exists() {
            return Err(damaged(session, format!("run {} is gone", run.number)));
        }
        gathered.add_run(session, run, redactor.as_ref())?;
    }
    let path = session.dir.join(manifest::SESSION);
    let mut record: Value = stored::read_history(&path)?.unwrap_or_default();
    if redacted {
        forget_values(&mut record);
    }
    gathered.derive(manifest::SESSION.into(), record, redactor.as_ref()).store("bundle", &path)?;
    // What no stockade would take in is not handed out.
    let list = gathered.manifest.text(Path::new("")).store("bundle", &session.dir)?;
    let checked = Manifest::read(list.as_bytes()).and_then(|it| it.check_whole(u64::MAX));
    checked.map(|()| gathered).map_err(|error| damaged(session, error.message))
}

fn damaged(session: &Session, why: impl std::fmt::Display) -> crate::error::Error {
    let remedy = format!("See `stockade verify {}`.", session.id);
    Code::StoreFailure.error(format!("cannot bundle {}: {why}", session.id), remedy)
}

/// Turns each `NAME=VALUE` under `env` into `NAME`. A record of any version is taken.
fn forget_values(record: &mut Value) {
    record.as_array_mut().into_iter().flatten().for_each(forget_values);
    for (key, value) in record.as_object_mut().into_iter().flatten() {
        if key == "env" && value.is_array() {
            let rules = value.as_array().into_iter().flatten().filter_map(Value::as_str);
            *value = rules.filter_map(|rule| rule.split('=').next()).collect();
        } else {
            forget_values(value);
        }
    }
}

fn is_binary(mut file: &File) -> io::Result<bool> {
    let (mut buffer, mut is_first) = (vec![0; 64 << 10], true);
    while let read @ 1.. = file.read(&mut buffer)? {
        let is_packed = is_first && PACKED.iter().any(|magic| buffer.starts_with(magic));
        if is_packed || memchr::memchr(0, &buffer[..read]).is_some() {
            return Ok(true);
        }
        is_first = false;
    }
    file.rewind().map(|()| false)
}

impl Gathered {
    fn add_run(
        &mut self,
        session: &Session,
        run: &RunDir,
        redactor: Option<&Redactor>,
    ) -> Result<()> {
        let mut report = RunReport { run: run.number, ..RunReport::default() };
        let taken = verify::digest_run(session, &mut report).store("read", &run.path)?;
        if let Some(problem) = report.problems.first() {
            return Err(damaged(session, &problem.message));
        }
        self.manifest.header.redacted |= taken.is_redacted;
        let has_diff = taken.originals.contains_key(Path::new(RENDERED));
        for (inner, (original, form)) in taken.originals {
            let added = self.add_file(run.number, &inner, original, form, redactor);
            added.store("bundle", &run.path.join(inner))?;
        }
        // With the originals, the diff is made from what is sealed.
        if has_diff || !self.manifest.header.redacted {
            return Ok(());
        }
        let diff = match Rendered::of(run) {
            // It has its files as they are, for the stockade that can read them.
            Err(error) if error.code == Code::SessionExecutionIncompatible => None,
            diff => diff?,
        };
        let Some(diff) = diff else { return Ok(()) };
        let diff = serde_json::to_value(stored::stamp(&diff)).store("bundle", &run.path)?;
        self.derive(in_run(run.number, RENDERED), diff, redactor).store("bundle", &run.path)
    }

    fn add_file(
        &mut self,
        run: u32,
        inner: &Path,
        original: String,
        form: Form,
        redactor: Option<&Redactor>,
    ) -> io::Result<()> {
        let (mut path, name) = (in_run(run, inner), inner.to_string_lossy());
        let open = |path: &Path| self.session.open_file(path);
        let left_out = match (admission(inner), redactor) {
            _ if redactor.is_some_and(|it| it.text(&name) != name) || !manifest::fits(&path) => {
                path = in_run(run, seal::withheld_name(&original));
                Some("name")
            }
            _ if form == Form::LeftOut => Some("not_imported"),
            (Admission::Never, _) | (Admission::Unredacted, Some(_)) => Some("private"),
            (_, Some(_)) if is_binary(&open(&path)?)? => Some("binary"),
            _ => None,
        };
        let (sha256, size) = match (left_out, redactor) {
            (Some(_), _) => (None, 0),
            (None, Some(redactor)) if inner != Path::new(seal::SIGNATURE) => {
                let from = BufReader::new(open(&path)?);
                self.spool(&path, Some(&original), |to| redactor.copy(from, to).map(drop))?
            }
            (None, _) => {
                let file = open(&path)?;
                let is_original = form == Form::Original;
                let sha256 = if is_original { original.clone() } else { files::digest(&file)? };
                (Some(sha256), file.metadata()?.len())
            }
        };
        let (original_sha256, left_out) = (Some(original), left_out.map(Into::into));
        let entry = ListedFile { path: path.clone(), original_sha256, sha256, size, left_out };
        self.manifest.entries.insert(path, entry);
        Ok(())
    }

    /// Adds a file that is made for the bundle.
    fn derive(
        &mut self,
        path: PathBuf,
        mut value: Value,
        redactor: Option<&Redactor>,
    ) -> io::Result<()> {
        if let Some(redactor) = redactor {
            redactor.diff(&mut value);
        }
        let text = stored::to_json(&value)?;
        let (sha256, size) = self.spool(&path, None, |to| to.write_all(text.as_bytes()))?;
        let entry =
            ListedFile { path: path.clone(), original_sha256: None, sha256, size, left_out: None };
        self.manifest.entries.insert(path, entry);
        Ok(())
    }

    /// Returns the digest and size of what `fill` writes. That is kept unless it is the `original`.
    fn spool(
        &mut self,
        path: &Path,
        original: Option<&str>,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<(Option<String>, u64)> {
        let start = self.spool.seek(SeekFrom::End(0))?;
        let mut out = Digesting::new(&self.spool);
        fill(&mut out)?;
        let sha256 = text::hex(&out.hasher.finalize());
        let size = self.spool.stream_position()? - start;
        if original == Some(&sha256) {
            self.spool.set_len(start)?;
        } else {
            self.spooled.insert(path.to_owned(), start);
        }
        Ok((Some(sha256), size))
    }

    pub fn content(&self, entry: &ListedFile) -> io::Result<Box<dyn Read + '_>> {
        match self.spooled.get(&entry.path) {
            Some(&start) => {
                (&self.spool).seek(SeekFrom::Start(start)).map(|_| Box::new(&self.spool) as _)
            }
            None => Ok(Box::new(self.session.open_file(&entry.path)?)),
        }
    }
}
