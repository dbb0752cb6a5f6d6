//! The receipt's `git`: where `HEAD` was and is, and whether it holds what the run changed.
//! Only the changed files are looked at, and git is not run.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::git::index::{Index, MAX_SIZE};
use crate::contract::{Contract, git_config};
use crate::files::dir::Dir;
use crate::input::read_regular;
use crate::plan::git::objects::blob_names;
use crate::plan::git::own::{self, OwnRepository};
use crate::plan::git::refs::{BRANCHES, Refs};
use crate::plan::git::settings_beside;
use crate::plan::git::store::{Store, name_from_hex, tree_entries};
use crate::plan::host::Host;
use crate::receipt::Effects;
use crate::receipt::git::Git;

/// How much content is hashed. Past that, only the index can vouch for a file.
const MAX_HASHED: u64 = 64 << 20;
const MAX_RULE_BYTES: usize = 1 << 20;
const DIRECTORY: u32 = 0o40000;
const LINK: u32 = 0o120000;
const SUBMODULE: u32 = 0o160000;
const EXECUTABLE: u32 = 0o100;

/// An object's hash.
type Name = Vec<u8>;
/// For each path in the index, its object, and the times and the size that the file had then.
type Staged = HashMap<Vec<u8>, (Name, [u32; 5])>;

/// A `.git` file may name any repository, and one that the run cannot read is none of its business.
fn readable_checkout<'a>(workspace: &'a Path, contract: &Contract) -> Option<(&'a Path, Refs)> {
    let (checkout, refs) = Refs::around(workspace)?;
    let is_readable = |dir: &Path| contract.grant_for(dir).is_some();
    let is_repository = refs.git_dir.join("HEAD").exists();
    (is_repository && is_readable(&refs.git_dir) && is_readable(&refs.common))
        .then_some((checkout, refs))
}

fn branch_of(refs: &Refs) -> Option<String> {
    Some(refs.branch()?.strip_prefix(BRANCHES)?.to_owned())
}

/// What is known before the agent starts.
pub fn at_launch(workspace: &Path, contract: &Contract) -> Option<Git> {
    let (_, refs) = readable_checkout(workspace, contract)?;
    let base = match OwnRepository::at(&refs.common).and_then(|own| own.start()) {
        Some(start) => Some(start.base),
        None => refs.resolve("HEAD"),
    };
    Some(Git { branch: branch_of(&refs), base, head: None, dirty: None })
}

/// `base` is that of the launch.
pub fn at_end(
    workspace: &Path,
    contract: &Contract,
    base: Option<String>,
    effects: &Effects,
    host: &Host,
) -> Option<Git> {
    let (root, refs) = readable_checkout(workspace, contract)?;
    let head = refs.resolve("HEAD");
    let mut checkout = Checkout {
        root,
        refs: &refs,
        contract,
        host,
        head: head.as_deref().and_then(|head| name_from_hex(head.as_bytes())),
        store: Store::default(),
        trees: HashMap::new(),
        rules: HashMap::new(),
        rule_bytes: 0,
        staged: OnceCell::new(),
        hashed: 0,
    };
    let dirty = checkout.is_dirty(workspace, effects);
    Some(Git { branch: branch_of(&refs), base, head, dirty })
}

struct Checkout<'a> {
    root: &'a Path,
    refs: &'a Refs,
    contract: &'a Contract,
    host: &'a Host,
    head: Option<Name>,
    store: Store,
    /// The mode and the hash of each entry, in the trees that have been read.
    trees: HashMap<Name, HashMap<Vec<u8>, (u32, Name)>>,
    /// The ignore rules, by their directory.
    rules: HashMap<PathBuf, Gitignore>,
    rule_bytes: usize,
    staged: OnceCell<Staged>,
    hashed: u64,
}

impl Checkout<'_> {
    fn is_dirty(&mut self, workspace: &Path, effects: &Effects) -> Option<bool> {
        let mut is_known = effects.changes_omitted.unwrap_or(0) == 0;
        for change in effects.changes.as_ref()? {
            let path = workspace.join(&change.path);
            let Ok(inner) = path.strip_prefix(self.root) else { continue };
            if change.is_gits_own() {
                continue;
            }
            match self.differs(inner) {
                Some(true) => return Some(true),
                Some(false) => {}
                None => is_known = false,
            }
        }
        is_known.then_some(false)
    }

    /// Whether git would list this path as not committed.
    fn differs(&mut self, inner: &Path) -> Option<bool> {
        let path = self.root.join(inner);
        let found = path.symlink_metadata().ok().filter(|found| !found.is_dir());
        let (found, mode, object) = match (found, self.committed(inner)?) {
            (None, committed) => return Some(committed.is_some()),
            (Some(_), None) => return Some(!self.is_ignored(inner)?),
            (Some(found), Some((mode, object))) => (found, mode, object),
        };
        let is_affordable = found.len() <= MAX_HASHED - self.hashed;
        let names = if found.is_symlink() && mode == LINK {
            let target = path.read_link().ok()?;
            blob_names(target.as_os_str().as_bytes(), found.len()).ok()
        } else if is_affordable && mode != LINK && (found.mode() ^ mode) & EXECUTABLE == 0 {
            self.hashed += found.len();
            blob_names(Dir::open_file_exactly(&path).ok()?, found.len()).ok()
        } else {
            None
        };
        if names.is_some_and(|names| names.contains(&object)) {
            return Some(false);
        }
        // A filter, such as Git LFS's or that of line endings, stores other content than the file's.
        let status = [found.ctime(), found.ctime_nsec(), found.mtime(), found.mtime_nsec()];
        let [a, b, c, d] = status.map(|number| number as u32);
        let now = (object, [a, b, c, d, found.len() as u32]);
        let staged = self.staged.get_or_init(|| read_index(self.refs).unwrap_or_default());
        Some(staged.get(inner.as_os_str().as_bytes()) != Some(&now))
    }

    /// The mode and the hash of the file that `head` has at this path, if it has one. The outer
    /// `None` says that this cannot be told.
    fn committed(&mut self, inner: &Path) -> Option<Option<(u32, Name)>> {
        let Some(head) = &self.head else { return Some(None) };
        if self.store.is_empty() {
            let is_readable = |dir: &Path| self.contract.grant_for(dir).is_some();
            self.store.add(self.refs.common.join("objects"), is_readable);
        }
        let commit = self.store.read(head)?;
        let tree = commit.content.strip_prefix(b"tree ")?.get(..2 * head.len())?;
        let mut entry = (DIRECTORY, name_from_hex(tree)?);
        for name in inner {
            match entry.0 {
                DIRECTORY => {}
                SUBMODULE => return None,
                _ => return Some(None),
            }
            if !self.trees.contains_key(&entry.1) {
                let tree = self.store.read(&entry.1)?;
                let entries = tree_entries(&tree.content, entry.1.len());
                let entries = entries.map(|(mode, name, hash)| (name.into(), (mode, hash.into())));
                self.trees.insert(entry.1.clone(), entries.collect());
            }
            match self.trees.get(&entry.1)?.get(name.as_bytes()) {
                Some(next) => entry = next.clone(),
                None => return Some(None),
            }
        }
        Some(Some(entry).filter(|(mode, _)| *mode != DIRECTORY))
    }

    /// Works down from the root, since nothing in an ignored directory can be brought back.
    fn is_ignored(&mut self, inner: &Path) -> Option<bool> {
        let (mut path, whole) = (self.root.to_owned(), self.root.join(inner));
        for name in inner {
            if !self.rules.contains_key(&path) {
                let rules = self.read_rules(&path)?;
                self.rules.insert(path.clone(), rules);
            }
            path.push(name);
            let around = path.ancestors().skip(1).map_while(|dir| self.rules.get(dir));
            let mut matches = around.map(|rules| rules.matched(&path, path != whole));
            if matches.find(|found| !found.is_none()).is_some_and(|found| found.is_ignore()) {
                return Some(true);
            }
        }
        Some(false)
    }

    fn read_rules(&mut self, dir: &Path) -> Option<Gitignore> {
        // Through a link, the answer would tell the agent of a file that it cannot read.
        let read = |file: PathBuf| {
            let mut bytes = Vec::new();
            let file = Dir::open_file_exactly(&file).ok()?;
            file.take(MAX_RULE_BYTES as u64 + 1).read_to_end(&mut bytes).ok()?;
            Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
        };
        let mut texts = Vec::new();
        if dir == self.root {
            texts.extend(read_regular(&self.users_rules()));
            texts.extend(read(own::users(self.refs.common.clone()).join("info/exclude")));
        }
        texts.extend(read(dir.join(".gitignore")));
        let mut builder = GitignoreBuilder::new(dir);
        for text in texts {
            self.rule_bytes += text.len();
            if self.rule_bytes > MAX_RULE_BYTES {
                return None;
            }
            for line in text.lines() {
                // As in git, a pattern that is malformed matches nothing.
                let _ = builder.add_line(None, line);
            }
        }
        builder.build().ok()
    }

    fn users_rules(&self) -> PathBuf {
        let config = self.refs.common.join("config");
        let settings = [settings_beside(&config, self.host), git_config::read(&config)].concat();
        match settings.iter().rfind(|it| it.section == "core" && it.key == "excludesfile") {
            Some(setting) => self.host.base(self.root).absolute(setting.value.as_ref()),
            None => self.host.config_dir.with_file_name("git").join("ignore"),
        }
    }
}

fn read_index(refs: &Refs) -> Option<Staged> {
    let mut bytes = Vec::new();
    let file = Dir::open_file_exactly(&refs.git_dir.join("index")).ok()?;
    file.take(MAX_SIZE).read_to_end(&mut bytes).ok()?;
    let entries = Index::parse(&bytes)?.entries.into_iter();
    Some(entries.map(|it| (it.path.clone(), (it.object.to_vec(), it.times_and_size()))).collect())
}
