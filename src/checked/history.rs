//! The versions of a file that a repository held at launch: those that its refs led to then.
//! The run can write the repository, but it cannot change what a recorded hash stands for.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::files::dir::{self, Dir};
use crate::plan::git::own::OwnRepository;
use crate::plan::git::store::{Store, name_from_hex, tree_entries};

const MAX_REFS: usize = 100_000;
const MAX_REF_BYTES: u64 = 16 << 20;
/// How many commits are searched, the refs' own first.
const MAX_COMMITS: usize = 20_000;
/// Each line starts with the stash that was the latest before another was made.
const STASHES: &str = "logs/refs/stash";
const LINK_MODE: u32 = 0o120000;

/// An object's hash.
type Name = Vec<u8>;
/// Seconds and nanoseconds, as a file's times are.
pub type Moment = (i64, i64);

pub struct Version<'a> {
    pub is_link: bool,
    pub content: &'a [u8],
}

pub struct History {
    objects: PathBuf,
    /// `None` if they could not all be listed.
    branches: Option<HashSet<String>>,
    /// The commits and tags that are known, in the order in which they are searched.
    commits: Vec<Name>,
    known: HashSet<Name>,
    /// The trees of those that have been read.
    trees: Vec<Option<Name>>,
    /// What a name in a tree leads to, and whether that is a link.
    entries: HashMap<(Name, PathBuf), Option<(Name, bool)>>,
}

impl History {
    /// Reads the refs in `git_dir`. One that has changed since `launch` may be the run's, and is left out.
    pub fn record(git_dir: &Path, launch: Moment) -> Self {
        let mut files = vec![PathBuf::from("HEAD"), "packed-refs".into(), STASHES.into()];
        let worktrees = dir::entries(&git_dir.join("worktrees")).take(MAX_REFS);
        files.extend(worktrees.map(|it| Path::new("worktrees").join(it.file_name()).join("HEAD")));
        let refs_dir = git_dir.join("refs");
        let loose = dir::walk(&refs_dir).flatten().take(MAX_REFS);
        files.extend(loose.map(|inner| Path::new("refs").join(inner)));
        let mut is_complete = files.len() < MAX_REFS && !git_dir.join("reftable").exists();

        let mut refs = Vec::new();
        let mut room = MAX_REF_BYTES;
        for name in &files {
            let Ok(file) = Dir::open_file_exactly(&git_dir.join(name)) else { continue };
            let mut bytes = Vec::new();
            room -= (&file).take(room).read_to_end(&mut bytes).unwrap_or(0) as u64;
            let is_old = file.metadata().is_ok_and(|it| (it.ctime(), it.ctime_nsec()) < launch);
            is_complete &= room > 0;
            for line in String::from_utf8_lossy(&bytes).lines().take(MAX_REFS) {
                let own_name = name.to_string_lossy();
                let (hash, name) = line.split_once(' ').unwrap_or((line, &own_name));
                refs.push((
                    name.to_owned(),
                    if is_old { name_from_hex(hash.as_bytes()) } else { None },
                ));
            }
        }
        // A job's copy of the refs may be younger than the clock can tell. This list it cannot write.
        if let Some(start) = OwnRepository::at(git_dir).and_then(|own| own.start()) {
            let named = |(name, hash): (_, String)| (name, name_from_hex(hash.as_bytes()));
            refs.extend(start.refs.into_iter().map(named));
        }
        // What is checked out is nearly always a branch's or a remote's.
        refs.sort_by_key(|(name, _)| (name.starts_with("refs/tags/"), name.starts_with("refs/r")));

        let branches = refs.iter().filter_map(|(name, _)| name.strip_prefix("refs/heads/"));
        let mut history = Self {
            objects: git_dir.join("objects"),
            branches: if is_complete { Some(branches.map(Into::into).collect()) } else { None },
            commits: Vec::new(),
            known: HashSet::new(),
            trees: Vec::new(),
            entries: HashMap::new(),
        };
        for commit in refs.into_iter().filter_map(|(_, commit)| commit) {
            history.add_commit(commit);
        }
        history
    }

    pub fn may_have_had_branch(&self, name: &str) -> bool {
        self.branches.as_ref().is_none_or(|branches| branches.contains(name))
    }

    /// Whether `accept` takes any version of the file at this path in a checkout.
    pub fn any(&mut self, path: &Path, mut accept: impl FnMut(Version) -> bool) -> bool {
        // The run may have repacked the objects since the last search.
        let mut store = Store::default();
        store.add(self.objects.clone(), |_| true);
        let mut tried = HashSet::new();
        let mut position = 0;
        while position < self.commits.len() {
            if position == self.trees.len() {
                let tree = self.read_commit(position, &mut store);
                self.trees.push(tree);
            }
            if let Some(tree) = self.trees[position].clone()
                && let Some((name, is_link)) = self.look_up(tree, path, &mut store)
                && tried.insert((name.clone(), is_link))
                && let Some(blob) = store.read(&name)
                && blob.kind == "blob"
                && accept(Version { is_link, content: &blob.content })
            {
                return true;
            }
            position += 1;
        }
        false
    }

    fn add_commit(&mut self, name: Name) {
        if self.commits.len() < MAX_COMMITS && self.known.insert(name.clone()) {
            self.commits.push(name);
        }
    }

    /// Queues a commit's parents, or what a tag is for. Returns a commit's tree.
    fn read_commit(&mut self, position: usize, store: &mut Store) -> Option<Name> {
        let object = store.read(&self.commits[position])?;
        if !matches!(object.kind, "commit" | "tag") {
            return None;
        }
        let mut tree = None;
        for line in object.content.split(|&byte| byte == b'\n').take_while(|it| !it.is_empty()) {
            if let Some(hash) = line.strip_prefix(b"tree ") {
                tree = name_from_hex(hash);
            } else if let Some(hash) =
                line.strip_prefix(b"parent ").or(line.strip_prefix(b"object "))
            {
                self.add_commit(name_from_hex(hash)?);
            }
        }
        tree
    }

    fn look_up(&mut self, tree: Name, path: &Path, store: &mut Store) -> Option<(Name, bool)> {
        if self.entries.len() > 10 * MAX_COMMITS {
            self.entries.clear();
        }
        let mut found = (tree, false);
        for name in path {
            let entry = self.entries.entry((found.0, name.into()));
            let read = |(tree, _): &(Name, _)| entry_of(tree, name.as_bytes(), store);
            found = entry.or_insert_with_key(read).clone()?;
        }
        Some(found)
    }
}

fn entry_of(tree: &[u8], wanted: &[u8], store: &mut Store) -> Option<(Name, bool)> {
    let object = store.read(tree).filter(|object| object.kind == "tree")?;
    let (mode, _, hash) = tree_entries(&object.content, tree.len()).find(|it| it.1 == wanted)?;
    Some((hash.to_vec(), mode == LINK_MODE))
}
