//! The model's notes. A record holds each as an edit to the user's own, so that what the bare CLI
//! writes later still comes in.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::documents::read_text;
use super::merge::merge;
use crate::files::dir::Dir;
use crate::harness::glob;
use crate::plan::Plan;
use crate::plan::continuity::Memory;
use crate::session::Session;
use crate::text::clip;

const MAX_NOTES: usize = 2000;
const MAX_NOTE_BYTES: u64 = 1 << 20;
const MAX_BYTES: usize = 16 << 20;
const LIMITS: &str = "memory is up to 2,000 plain Markdown files, of 1 MiB each and 16 MiB in all";

/// Each note's text, by its path in the memory's directory.
type Notes = BTreeMap<String, String>;

pub type Edits = BTreeMap<String, Edit>;

/// `None` stands for a note that does not exist.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    base: Option<String>,
    text: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Given {
    /// The notes without the edits of the record that the run adds to.
    beneath: Notes,
    edits: Edits,
}

#[derive(Default)]
struct Listing {
    notes: Notes,
    /// The first Markdown file or directory that could not be taken.
    refused: Option<PathBuf>,
}

fn note<'a>(notes: &'a Notes, name: &str) -> Option<&'a str> {
    notes.get(name).map(String::as_str)
}

fn apply(edits: &Edits, mut notes: Notes) -> Notes {
    for (name, Edit { base, text }) in edits {
        match merge(base.as_deref(), text.as_deref(), note(&notes, name)) {
            Some(text) => notes.insert(name.clone(), text),
            None => notes.remove(name),
        };
    }
    notes
}

fn list(dir: &Dir, place: &Memory) -> Listing {
    let (mut listing, mut bytes) = (Listing::default(), 0);
    dir.walk(Path::new(""), &mut |path, listed| {
        let is_hidden = path.iter().any(|name| name.as_encoded_bytes().starts_with(b"."));
        let is_left_out = place.left_out.iter().any(|it| glob::matches(it, &path, None));
        if is_hidden
            || is_left_out
            || listed.is_ok() && path.extension().is_none_or(|it| it != "md")
        {
            return;
        }
        let has_room = listing.notes.len() < MAX_NOTES && bytes < MAX_BYTES;
        let text = if has_room { read_text(dir, &path, MAX_NOTE_BYTES).ok() } else { None };
        if let (Some(name), Some(text)) = (path.to_str(), text) {
            bytes += text.len();
            listing.notes.insert(name.to_owned(), text);
        } else {
            listing.refused.get_or_insert(path);
        }
    });
    listing
}

fn within<'a>(session: &Session, place: &'a Memory) -> io::Result<&'a Path> {
    place.dir.strip_prefix(&session.dir).map_err(io::Error::other)
}

pub fn deliver(
    place: &Memory,
    layers: &[&Edits],
    plan: &Plan,
    session: &Session,
    warnings: &mut Vec<String>,
) -> io::Result<Given> {
    let mut beneath = Notes::new();
    if let Some(from) = &place.from {
        let Listing { notes, refused } = list(&Dir::open(from)?, place);
        beneath = notes;
        if let Some(path) = refused {
            warnings.push(format!("{} is not carried in: {LIMITS}", from.join(path).display()));
        }
    }
    let Some((&edits, lower)) = layers.split_last() else { return Ok(Given::default()) };
    let mut edits = edits.clone();
    for edits in lower {
        beneath = apply(edits, beneath);
    }
    if let Some(from) = &place.from {
        // An edit has the text of the note that it began from.
        let is_shown = |name: &String| plan.launch.contract.hiding_of(&from.join(name)).is_none();
        beneath.retain(|name, _| is_shown(name));
        edits.retain(|name, _| is_shown(name));
    }

    let root = Dir::open(&session.dir)?.owned_by(plan.launch.owner());
    let dir = root.make_dirs(within(session, place)?)?;
    // Notes that no record has yet, such as those of a run that remembered nothing.
    let own = list(&dir, place).notes;
    for (name, text) in apply(&edits, beneath.clone()) {
        let text = merge(None, note(&own, &name), Some(&text)).unwrap_or(text);
        dir.create_file(name.as_ref(), 0o600)?.write_all(text.as_bytes())?;
    }
    Ok(Given { beneath, edits })
}

/// Adds the run's changes to `edits`, and returns the files that they came from.
pub fn collect(
    place: &Memory,
    given: &Given,
    session: &Session,
    edits: &mut Edits,
    warnings: &mut Vec<String>,
) -> Vec<PathBuf> {
    // A run that has wrecked its HOME has not decided to forget.
    let Ok(dir) = within(session, place).and_then(|it| Dir::open(&session.dir)?.subdir(it)) else {
        return Vec::new();
    };
    let Listing { notes: ours, refused } = list(&dir, place);
    let (base, theirs) =
        (apply(&given.edits, given.beneath.clone()), apply(edits, given.beneath.clone()));
    let mut names: BTreeSet<_> = ours.keys().collect();
    match refused {
        None => names.extend(base.keys()),
        Some(path) => {
            let path = clip(&path.to_string_lossy(), 200);
            warnings.push(format!("the note {path} is not remembered: {LIMITS}"));
        }
    }
    for name in names.into_iter().filter(|name| note(&ours, name) != note(&base, name)) {
        let text = merge(note(&base, name), note(&ours, name), note(&theirs, name));
        let base = given.beneath.get(name).cloned();
        if text == base {
            edits.remove(name);
        } else {
            edits.insert(name.clone(), Edit { base, text });
        }
    }
    ours.keys().map(|name| place.dir.join(name)).collect()
}
