//! What was there before a capture began: earlier runs' records, and a killed supervisor's copies.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracing::debug;

use super::source::{header_end, open, plain_name};
use super::{Capture, MAX_FILES, MAX_VERSIONS, Tracked, snapshots};
use crate::files::dir::Dir;
use crate::files::ranges::{self, section};
use crate::harness::{Harness, Store};
use crate::os_text;
use crate::receipt::ProblemCode;
use crate::session::RunDir;
use crate::transcript::condensed;
use crate::transcript::continued::{self, CONTINUED, Log, NO_BEGINNING};
use crate::transcript::copies::{self, Stamp};

/// A file that earlier runs left. Its records are not this run's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Baseline {
    #[serde(with = "os_text")]
    path: PathBuf,
    pub(super) length: u64,
    /// The length of a first line that the CLI revises, which the digest leaves out.
    #[serde(default)]
    pub(super) header: u64,
    pub(super) sha256: String,
    stamp: Stamp,
}

impl Baseline {
    /// Whether the run's evidence has any copy of the file, which shows that the run changed it.
    pub fn was_copied(&self, harness: &Harness, run: &RunDir) -> bool {
        let Some(store) = harness.store_of(&self.path) else { return false };
        let copy = snapshots::copy_name(&self.path, store);
        let versions = (0..=MAX_VERSIONS).map(|version| copies::name(&copy, version));
        let parts = [continued::name(&copy), condensed::name(&copy)];
        versions.chain(parts).any(|name| run.evidence().join(name).exists())
    }

    /// Makes whole a list that has only the files which the run changed. The others are still in
    /// `home` as they were.
    pub fn complete(changed: &[Self], harness: &Harness, home: &Dir, run: &RunDir) -> Vec<Self> {
        let mut all = Capture::baseline(harness, home);
        all.retain(|file| !file.was_copied(harness, run));
        all.extend_from_slice(changed);
        all.sort_by_key(|file| file.stamp.changed);
        all
    }
}

impl Capture {
    /// Lists what the stores hold before a run.
    pub fn baseline(harness: &Harness, home: &Dir) -> Vec<Baseline> {
        let mut baseline = Vec::new();
        for root in harness.roots() {
            home.walk(root, &mut |path, _| {
                let path = plain_name(harness, &path);
                let describe = |store: &Store| {
                    let found = open(home, store, &path).ok()?;
                    let stamp = Stamp::of(&found.file.metadata().ok()?);
                    let (mut length, mut header, mut sha256) = (0, 0, String::new());
                    if store.is_appended() {
                        let file = found.plain().ok()?;
                        length = ranges::data_end(&file, file.metadata().ok()?.len());
                        header = header_end(store, &file).ok()?;
                        sha256 = ranges::digest(section(&file, header..length)).ok()?;
                    }
                    Some(Baseline { path: path.clone(), length, header, sha256, stamp })
                };
                if baseline.len() < MAX_FILES {
                    baseline.extend(harness.store_of(&path).and_then(describe));
                }
            });
        }
        baseline.sort_by_key(|file| file.stamp.changed);
        baseline
    }

    /// Reads the earlier runs' records, so that a resume or a fork does not count them again.
    pub fn prime(&mut self, baseline: &[Baseline]) {
        let _entered = self.span.clone().entered();
        debug!(files = baseline.len(), "reading what earlier runs left");
        self.mute(true);
        for earlier in baseline {
            let (path, length) = (&earlier.path, earlier.length);
            let Some(store) = self.harness.store_of(path).cloned() else { continue };
            let (untouched, stream) = (Some(earlier.clone()), self.stream(path, 0));
            let mut file = Tracked { untouched, parsed: length, stream, ..Tracked::default() };
            file.stamp = earlier.stamp;
            // After a crash, the copy may be all that is left of the file.
            self.copies.adopt_continued(path);
            self.expand(path);
            let copied = self.copies.length(path).is_some_and(|copied| copied >= length);
            match &mut file.stream {
                Some(stream) if store.is_appended() => {
                    let own = || {
                        let own = open(&self.home, &store, path)?.plain()?;
                        Ok(Log { beginning: &NO_BEGINNING, own })
                    };
                    if let Ok(input) = if copied { self.copies.open_log(path) } else { own() } {
                        // What cannot be read now was no less unreadable to the CLI.
                        let _ = stream.read(&mut self.dedup, section(&input, 0..length), 0);
                    }
                }
                Some(_) => self.prime_snapshot(path, &store, &mut file),
                None => {}
            }
            if let Some(stream) = &mut file.stream {
                stream.end_reading(&mut self.dedup, length);
            }
            self.files.insert(path.clone(), file);
        }
        let earlier = std::mem::take(&mut self.dedup.summary);
        self.dedup.summary.cli_version = earlier.cli_version;
        self.mute(false);
    }

    fn mute(&mut self, muted: bool) {
        if let Some(log) = &mut self.dedup.log {
            log.muted = muted;
        }
    }

    /// Takes over the copies that a killed supervisor made.
    pub fn adopt_copies(&mut self) -> io::Result<()> {
        let _entered = self.span.clone().entered();
        debug!("taking over the copies of a supervisor that was killed");
        let evidence = Dir::open(&self.copies.root)?;
        for version in 0..=MAX_VERSIONS {
            let Ok(dir) = evidence.subdir(&copies::name(Path::new(""), version)) else { continue };
            let mut paths = Vec::new();
            dir.walk(Path::new(""), &mut |name, _| {
                let name = name.strip_prefix(CONTINUED).unwrap_or(&name).to_owned();
                let stored = |path: PathBuf| {
                    let store = self.harness.store_of(&path)?.clone();
                    (snapshots::copy_name(&path, &store) == name).then_some((path, store))
                };
                paths.extend(stored(name.clone()).or_else(|| stored(name.with_extension(""))));
            });
            // A log is there twice if it was copied whole after all.
            let mut taken = HashSet::new();
            paths.retain(|(path, _)| taken.insert(path.clone()));
            for (path, store) in paths {
                let Some(mut file) = self.track(&path) else { continue };
                let name = copies::name(&snapshots::copy_name(&path, &store), version);
                let length = self.copies.length(&name).unwrap_or(0);
                if version > 0 && store.is_appended() {
                    self.next_version(&path, &mut file, ProblemCode::FileRewritten);
                } else if version > 0 {
                    // A document's reader knows what its earlier versions counted.
                    self.dedup.problem(ProblemCode::FileRewritten.in_file(&path));
                    file.version = version;
                }
                if !store.is_appended() {
                    self.replay(&path, &store, &mut file, &name)?;
                    let length = self.copies.length(&name).unwrap_or(0);
                    (file.untouched, file.copied, file.parsed) = (None, length, length);
                } else if length >= file.parsed {
                    (file.untouched, file.stamp, file.copied) = (None, Stamp::default(), length);
                    self.parse(&path, &mut file, false);
                }
                self.files.insert(path, file);
            }
        }
        Ok(())
    }
}
