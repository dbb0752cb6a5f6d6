//! `--share-transcripts`: copies a run's transcripts to where the bare CLI keeps its own, for the
//! programs that list them there. The agent chose their names and content, so nothing that is there
//! already is lost, and no other project's folder is written.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::Job;
use super::native::held_stores;
use crate::files::dir::Dir;
use crate::harness::Harness;
use crate::harness::remember::project_name;
use crate::plan::carry;
use crate::plan::host::Host;
use crate::session::stored;
use crate::transcript::scan::{StoreFile, Stores};

/// Copies the native sessions with these ids, and returns a warning for each file that it left out.
pub fn transcripts(job: &Job, ids: &[String], host: &Host) -> Vec<String> {
    let mut warnings = Vec::new();
    let Some(harness) = job.harness() else { return warnings };
    if !job.plan.share_transcripts {
        return warnings;
    }
    let Ok(mut stores) = held_stores(harness, &job.session) else { return warnings };
    let mut files = stores.files();
    files.retain(|file| ids.contains(&file.header.session));
    for file in files {
        if let Err(error) = share(harness, &stores, &file, &job.plan.launch.workspace, host) {
            warnings.push(format!("~/{} is not shared: {error}", file.path.display()));
        }
    }
    warnings
}

fn share(
    harness: &Harness,
    stores: &Stores,
    file: &StoreFile,
    workspace: &Path,
    host: &Host,
) -> io::Result<()> {
    let store = harness.store_of(&file.path).ok_or(io::ErrorKind::NotFound)?;
    let inner = file.path.strip_prefix(&store.root).map_err(io::Error::other)?;
    let is_elsewhere = if store.by_workspace {
        !inner.starts_with(project_name(&workspace.to_string_lossy()))
    } else {
        let mut inspected = file.clone();
        stores.inspect(&mut inspected);
        inspected.header.cwd.is_some_and(|cwd| !cwd.starts_with(workspace))
    };
    if store.shared || store.is_database() {
        return Err(io::Error::other("the CLI keeps all of its sessions in one file"));
    } else if is_elsewhere {
        return Err(io::Error::other("it belongs to another workspace"));
    }
    let root = carry::original(harness, host, store.root.as_ref());
    stored::make_dirs(&root).map_err(|error| io::Error::other(error.message))?;
    let (root, mut ours) = (Dir::open(&root)?, stores.open(file)?);
    match root.open_file(inner) {
        Ok(theirs) if !skip_past(&mut ours, &theirs)? => {
            return Err(io::Error::other("your own copy has records that the run's lacks"));
        }
        Ok(_) => {}
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            root.make_dirs(inner.parent().unwrap_or(inner))?;
        }
        Err(error) => return Err(error),
    }
    let mut copy = root.open_to_append(inner)?;
    io::copy(&mut ours, &mut copy)?;
    // With the same time, the next turn goes on in the session and does not start from the copy.
    copy.set_modified(file.modified)
}

/// Whether `ours` starts with all of `theirs`. If so, it is left at what follows.
fn skip_past(ours: &mut File, theirs: &File) -> io::Result<bool> {
    let mut theirs = BufReader::new(theirs);
    loop {
        let expected = theirs.fill_buf()?;
        if expected.is_empty() {
            return Ok(true);
        }
        let mut found = Vec::new();
        let length = Read::take(&mut *ours, expected.len() as u64).read_to_end(&mut found)?;
        if found != expected {
            return Ok(false);
        }
        theirs.consume(length);
    }
}
