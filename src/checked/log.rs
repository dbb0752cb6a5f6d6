//! The record of a run's checked writes and of why some were refused. It is a file, so that a run
//! that is recovered after a crash has it too.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::changes::relative;
use crate::files::lines;
use crate::os_text;
use crate::receipt::{AddedRemote, CheckedWrite, Effects};
use crate::session::stored;
use crate::text::clip;

/// Of each kind. Later ones are still in the receipt's changes and denials.
const MAX_ENTRIES: usize = 2000;
const MAX_REMOTES: usize = 100;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Written(CheckedWrite),
    /// A file that was to be made in this directory was dropped.
    Dropped(#[serde(with = "os_text")] PathBuf),
    Refused {
        #[serde(with = "os_text")]
        path: PathBuf,
        why: String,
    },
}

#[derive(Default)]
pub(super) struct Log {
    path: PathBuf,
    /// The latest entry for each file.
    written: BTreeMap<PathBuf, Vec<AddedRemote>>,
    /// How many such entries there have been.
    lines: usize,
    refused: HashSet<(PathBuf, String)>,
    dropped: HashSet<PathBuf>,
}

impl Log {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), ..Self::default() }
    }

    pub fn written(&mut self, path: &Path, remotes: Option<&BTreeMap<String, String>>) {
        let describe = |(name, url): (&String, &String)| AddedRemote {
            name: clip(name, 200),
            url: clip(&without_password(url), 1000),
        };
        let remotes: Vec<_> =
            remotes.into_iter().flatten().take(MAX_REMOTES).map(describe).collect();
        // A flood of other files must not crowd a remote out.
        let has_room = self.lines < if remotes.is_empty() { MAX_ENTRIES } else { 2 * MAX_ENTRIES };
        if has_room
            && self.written.insert(path.to_owned(), remotes.clone()).as_ref() != Some(&remotes)
        {
            self.lines += 1;
            self.append(&Entry::Written(CheckedWrite { path: path.to_owned(), remotes }));
        }
    }

    pub fn refusal(&mut self, path: &Path, why: String) {
        if self.refused.len() < MAX_ENTRIES && self.refused.insert((path.to_owned(), why.clone())) {
            self.append(&Entry::Refused { path: path.to_owned(), why });
        }
    }

    pub fn dropped(&mut self, path: &Path) {
        let dir = path.parent().unwrap_or(path);
        if self.dropped.len() < MAX_ENTRIES && self.dropped.insert(dir.to_owned()) {
            self.append(&Entry::Dropped(dir.to_owned()));
        }
    }

    fn append(&self, entry: &Entry) {
        let append = || {
            let mut file =
                File::options().create(true).append(true).mode(0o600).open(&self.path)?;
            // It starts a line of its own, even after a write that failed halfway.
            file.write_all(format!("\n{}", stored::to_line(entry)?).as_bytes())
        };
        if let Err(error) = append() {
            tracing::warn!(%error, "cannot record a checked write");
        }
    }
}

/// A URL's user may be a token too, so all before the host goes.
fn without_password(url: &str) -> String {
    match url.split_once("://") {
        Some((scheme, rest)) if scheme.starts_with("http") => {
            format!("{scheme}://{}", rest.rsplit_once('@').map_or(rest, |(_, host)| host))
        }
        _ => url.to_owned(),
    }
}

/// Adds the checked writes to a run's effects, and their reasons to its denials.
pub fn add_to(
    effects: &mut Effects,
    log: &Path,
    workspace: &Path,
    warnings: &mut Vec<String>,
) -> io::Result<()> {
    let mut written = BTreeMap::new();
    let mut reasons: BTreeMap<PathBuf, Vec<String>> = BTreeMap::new();
    match File::open(log) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        file => lines::each(file?, |_, line| {
            let entry = line.and_then(|line| serde_json::from_slice(line).ok());
            match entry.map(|stored::Stamped { body, .. }| body) {
                Some(Entry::Written(write)) => _ = written.insert(write.path, write.remotes),
                Some(Entry::Refused { path, why }) => reasons.entry(path).or_default().push(why),
                Some(Entry::Dropped(dir)) => warnings.push(format!(
                    "a run may not add git hooks, so those for {} were not installed. Run the package's \
                     install script yourself",
                    relative(&dir, workspace).display()
                )),
                None => {}
            }
            true
        })?,
    }
    let describe =
        |(path, remotes): (PathBuf, _)| CheckedWrite { path: relative(&path, workspace), remotes };
    effects.checked_writes = Some(written.into_iter().map(describe).collect());
    for denial in effects.denials.iter_mut().flatten() {
        denial.reason = reasons.get(&denial.target).map(|all| clip(&all.join("; "), 1000));
    }
    Ok(())
}
