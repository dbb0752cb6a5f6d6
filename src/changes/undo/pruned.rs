//! Finds the refs, reflogs and indexes that would come back without objects that they need.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::repository::{Outlook, logged, place_of};
use crate::changes::git::{self, index::Index, layout::Place, whole::Search};
use crate::changes::version::{Found, Version};
use crate::files::dir::{Dir, entries};
use crate::plan::git::store::{Store, is_in_pack_index, loose_path, name_from_hex};

/// An object, and the file that will name it.
struct Need<'a> {
    path: &'a Path,
    object: Vec<u8>,
    /// It may lead to other objects.
    is_commit: bool,
}

fn is_index(name: &Path) -> bool {
    name.parent() == Some(Path::new("")) && git::is_index(name)
}

/// The objects that a file of this name needs.
fn objects_named(name: &Path, content: &[u8], with_logs: bool) -> HashSet<Vec<u8>> {
    if is_index(name) {
        let entries = Index::parse(content).into_iter().flat_map(|index| index.entries);
        return entries.filter(|it| it.needs_object()).map(|it| it.object.to_vec()).collect();
    }
    let text = String::from_utf8_lossy(content);
    let mut names: Vec<_> = git::refs_in(name, &text).into_iter().map(|it| it.1).collect();
    if name == Path::new("logs/refs/stash") || with_logs && name.starts_with("logs") {
        names.extend(logged(&text).filter(|name| name.bytes().any(|digit| digit != b'0')));
    }
    names.iter().filter_map(|name| name_from_hex(name.as_bytes())).collect()
}

impl Outlook<'_> {
    /// The moves that would bring back the name of an object that is gone, or that leads to one.
    pub fn lacking_objects(&self) -> Vec<PathBuf> {
        let mut needs = BTreeMap::<PathBuf, Vec<Need>>::new();
        for planned in self.planner.moves.values().filter(|it| !it.is_incidental()) {
            let Some(Place { repository, name, .. }) = place_of(planned) else { continue };
            let objects = repository.join("objects");
            // Nobody can have pruned a repository that comes back whole.
            let is_there = Found::directory_at(&objects).is_some();
            let [wanted, present] = [&planned.target, &planned.now].map(|version| {
                let content = self.bytes(&planned.path, version.as_ref());
                objects_named(&name, &content.unwrap_or_default(), is_there)
            });
            let (path, is_commit) = (planned.path.as_path(), is_there && !is_index(&name));
            let new =
                wanted.difference(&present).map(|it| Need { path, object: it.clone(), is_commit });
            needs.entry(objects).or_default().extend(new);
        }
        let mut lacking = BTreeSet::new();
        for (objects, needs) in needs {
            if !needs.is_empty() && !self.has_objects_elsewhere(&objects) {
                lacking.extend(self.missing(&objects, &needs));
                lacking.extend(self.incomplete(&objects, &needs));
            }
        }
        lacking.into_iter().map(Path::to_owned).collect()
    }

    fn coming(&self, path: &Path) -> Option<&Version> {
        self.planner.moves.get(path)?.target.as_ref()
    }

    /// The files of packs that come back and have this extension.
    fn coming_packs(&self, objects: &Path, extension: &str) -> Vec<&PathBuf> {
        let (packs, extension) = (objects.join("pack"), Some(OsStr::new(extension)));
        let paths = self.planner.moves.keys();
        paths.filter(|it| it.parent() == Some(&packs) && it.extension() == extension).collect()
    }

    /// A partial clone fetches what it lacks, and a borrower's objects lie elsewhere.
    fn has_objects_elsewhere(&self, objects: &Path) -> bool {
        let mut packs = entries(&objects.join("pack"));
        packs.any(|it| it.path().extension() == Some(OsStr::new("promisor")))
            || !self.coming_packs(objects, "promisor").is_empty()
            || self.coming(&objects.join("info/alternates")).is_some()
    }

    fn missing<'n>(&self, objects: &Path, needs: &[Need<'n>]) -> Vec<&'n Path> {
        let mut store = Store::default();
        store.add(objects.to_owned(), |_| true);
        let mut needs: Vec<_> = needs.iter().collect();
        needs.retain(|it| self.coming(&loose_path(objects, &it.object)).is_none());
        for path in self.coming_packs(objects, "idx") {
            let index = self.bytes(path, self.coming(path)).unwrap_or_default();
            needs.retain(|it| !is_in_pack_index(&index, &it.object));
        }
        needs.iter().filter(|it| store.dir_with(&it.object).is_none()).map(|it| it.path).collect()
    }

    /// The files that name a commit which lacks a parent, a tree or a file.
    fn incomplete<'n>(&self, objects: &Path, needs: &[Need<'n>]) -> Vec<&'n Path> {
        let private = fs::Permissions::from_mode(0o700);
        let scratch = tempfile::Builder::new().permissions(private).tempdir();
        let coming = || self.copy_coming(objects, scratch.as_ref().ok()?.path());
        let mut search = Search::new(objects, self.present_commits(objects), &coming);
        let mut lacking = Vec::new();
        for need in needs.iter().filter(|it| it.is_commit) {
            if lacking.last() != Some(&need.path) && !search.is_whole(&need.object) {
                lacking.push(need.path);
            }
        }
        lacking
    }

    /// What the refs name now. Git prunes nothing that those lead to.
    fn present_commits(&self, objects: &Path) -> Vec<Vec<u8>> {
        let repository = objects.parent().unwrap_or(objects);
        let mut names = vec![PathBuf::from("packed-refs")];
        if let Ok(dir) = Dir::open_exactly(repository) {
            dir.walk(Path::new("refs"), &mut |name, _| names.push(name));
        }
        let named = |name: &PathBuf| {
            objects_named(name, self.text_now(&repository.join(name)).as_bytes(), false)
        };
        names.iter().flat_map(named).collect()
    }

    /// Makes `to` a directory of the objects that come back, since only files can be searched.
    fn copy_coming(&self, objects: &Path, to: &Path) -> Option<PathBuf> {
        for (path, planned) in &self.planner.moves {
            if git::objects_dir_of(path) == Some(objects) && planned.target.is_some() {
                let copy = to.join(path.strip_prefix(objects).ok()?);
                fs::create_dir_all(copy.parent()?).ok()?;
                fs::write(copy, self.bytes(path, planned.target.as_ref())?).ok()?;
            }
        }
        Some(to.to_owned())
    }
}
