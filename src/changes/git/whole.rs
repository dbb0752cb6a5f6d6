//! Whether a repository will have all that a commit leads to, as `git fsck` requires.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::input::read_regular;
use crate::plan::git::store::{Object, Store, name_from_hex};

/// How many of the commits behind the present refs are noted, which spares checking their trees.
const MAX_KNOWN: usize = 2000;
/// Past this many objects, the rest is taken to be there.
const MAX_CHECKED: usize = 200_000;
const TREE: &[u8] = b"40000";
const SUBMODULE: &[u8] = b"160000";

type Name = Vec<u8>;

pub struct Search<'a> {
    store: Store,
    /// Gives a directory with the objects that are about to come back. It is called if one is missing.
    coming: Option<&'a dyn Fn() -> Option<PathBuf>>,
    /// The objects that are known to lack nothing.
    whole: HashSet<Name>,
    /// Commits that are known to lack nothing, and whose parents are still to be noted.
    tips: Vec<Name>,
    /// The commits of a shallow clone whose parents were never fetched.
    shallow: HashSet<Name>,
    checked: usize,
}

/// The objects that these fields of a commit or a tag name.
fn named(object: &Object, field: &str) -> Vec<Name> {
    let header = object.content.split(|&byte| byte == b'\n').take_while(|line| !line.is_empty());
    let value = |line: &[u8]| name_from_hex(line.strip_prefix(field.as_bytes())?.trim_ascii());
    header.filter_map(value).collect()
}

/// Each entry of a tree is a mode, a space, a name, a NUL and a hash. This gives the first and the last.
fn entries(tree: &Object, hash_length: usize) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = tree.content.as_slice();
    std::iter::from_fn(move || {
        let start = rest.split_off(..=memchr::memchr(0, rest)?)?;
        Some((start.split(|&byte| byte == b' ').next()?, rest.split_off(..hash_length)?))
    })
}

impl<'a> Search<'a> {
    /// `present` are the objects that the repository's refs name now.
    pub fn new(
        objects: &Path,
        present: Vec<Name>,
        coming: &'a dyn Fn() -> Option<PathBuf>,
    ) -> Self {
        let mut store = Store::default();
        store.add(objects.to_owned(), |_| true);
        let shallow = read_regular(&objects.with_file_name("shallow")).unwrap_or_default();
        let shallow = shallow.lines().filter_map(|line| name_from_hex(line.as_bytes())).collect();
        let whole = present.iter().cloned().collect();
        Self { store, coming: Some(coming), whole, tips: present, shallow, checked: 0 }
    }

    /// False only if something is surely missing.
    pub fn is_whole(&mut self, name: &[u8]) -> bool {
        self.note_history_until(name);
        let (mut pending, mut met) = (vec![name.to_vec()], HashSet::new());
        while let Some(name) = pending.pop().filter(|_| self.checked < MAX_CHECKED) {
            if self.whole.contains(&name) || !met.insert(name.clone()) {
                continue;
            } else if !self.has(&name) {
                return false;
            }
            let Some(object) = self.store.read(&name) else { continue };
            if object.kind == "tree" {
                for (mode, entry) in entries(&object, name.len()) {
                    if mode == TREE {
                        pending.push(entry.into());
                    } else if mode != SUBMODULE && met.insert(entry.into()) && !self.has(entry) {
                        return false;
                    }
                }
            } else if object.kind != "blob" {
                pending
                    .extend(named(&object, "tree ").into_iter().chain(named(&object, "object ")));
                if !self.shallow.contains(&name) {
                    pending.extend(named(&object, "parent "));
                }
            }
        }
        self.whole.extend(met);
        true
    }

    fn has(&mut self, name: &[u8]) -> bool {
        self.checked += 1;
        if self.whole.contains(name) || self.store.dir_with(name).is_some() {
            return true;
        }
        let Some(coming) = self.coming.take() else { return false };
        match coming() {
            Some(objects) => self.store.add(objects, |_| true),
            // Nothing can be told without them.
            None => self.checked = MAX_CHECKED,
        }
        self.checked >= MAX_CHECKED || self.store.dir_with(name).is_some()
    }

    /// Notes the commits behind the present refs, nearest first, until `wanted` is among them.
    fn note_history_until(&mut self, wanted: &[u8]) {
        while !self.whole.contains(wanted) && !self.tips.is_empty() && self.whole.len() < MAX_KNOWN
        {
            let commits: Vec<Rc<Object>> =
                self.tips.drain(..).filter_map(|name| self.store.read(&name)).collect();
            let parents = commits.iter().flat_map(|commit| named(commit, "parent "));
            self.tips.extend(parents.filter(|parent| self.whole.insert(parent.clone())));
        }
    }
}
