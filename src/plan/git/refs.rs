//! Reads a checkout's refs without running git. An agent may have written them, so no link is
//! followed, and only what has the form of a ref is returned.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::reftable::{self, Target};
use super::store::name_from_hex;
use super::{git_dir_of, repository_of};
use crate::files::dir::Dir;

pub const BRANCHES: &str = "refs/heads/";
/// Git's own limit on a chain of symbolic refs.
const MAX_CHAIN: usize = 5;
const MAX_LOOSE: u64 = 4096;
const MAX_PACKED: u64 = 256 << 20;
const MAX_REFS: usize = 1_000_000;

pub struct Refs {
    /// Has `HEAD`.
    pub git_dir: PathBuf,
    /// Has the refs that worktrees share.
    pub common: PathBuf,
}

impl Refs {
    pub fn new(git_dir: impl Into<PathBuf>, common: impl Into<PathBuf>) -> Self {
        Self { git_dir: git_dir.into(), common: common.into() }
    }

    /// The checkout that holds `workspace`, and its refs.
    pub fn around(workspace: &Path) -> Option<(&Path, Self)> {
        let checkout = workspace.ancestors().find(|dir| git_dir_of(dir).is_some())?;
        Some((checkout, Self::new(git_dir_of(checkout)?, repository_of(checkout)?)))
    }

    /// The whole name of the branch that is checked out, even if it has no commit yet.
    pub fn branch(&self) -> Option<String> {
        match self.read("HEAD")? {
            Target::Ref(name) => Some(name),
            Target::Object(_) => None,
        }
    }

    /// The object that `HEAD`, or a ref by its whole name, leads to.
    pub fn resolve(&self, name: &str) -> Option<String> {
        let mut name = name.to_owned();
        for _ in 0..MAX_CHAIN {
            match self.read(&name)? {
                Target::Object(object) => return Some(object),
                Target::Ref(next) => name = next,
            }
        }
        None
    }

    /// Every ref that the worktrees share, by its whole name.
    pub fn all(&self) -> io::Result<BTreeMap<String, Target>> {
        let dir = Dir::open_exactly(&self.common)?;
        if reftable::is_used(&dir) {
            let mut all = reftable::read(&dir, |name| name.starts_with("refs/"))?;
            all.retain(|_, target| is_plain(target));
            return Ok(all);
        }
        // Git packs a ref before it removes the loose one, so in this order none is missed.
        let mut all = BTreeMap::new();
        dir.walk("refs".as_ref(), &mut |path, _| {
            if let Some(name) = path.to_str().filter(|name| is_ref_name(name))
                && all.len() < MAX_REFS
                && let Some(target) = loose(&dir, name)
            {
                all.insert(name.to_owned(), target);
            }
        });
        for (name, object) in packed(&dir)?.take(MAX_REFS) {
            all.entry(name).or_insert(Target::Object(object));
        }
        if all.len() < MAX_REFS { Ok(all) } else { Err(io::Error::other("it has too many refs")) }
    }

    fn read(&self, name: &str) -> Option<Target> {
        let dir = if name == "HEAD" { &self.git_dir } else { &self.common };
        let dir = Dir::open_exactly(dir).ok()?;
        if reftable::is_used(&dir) {
            return reftable::read(&dir, |it| it == name).ok()?.remove(name).filter(is_plain);
        }
        loose(&dir, name).or_else(|| {
            let (_, object) = packed(&dir).ok()?.find(|(listed, _)| listed == name)?;
            Some(Target::Object(object))
        })
    }
}

fn is_ref_name(name: &str) -> bool {
    name.starts_with("refs/")
        && name.len() < MAX_LOOSE as usize
        && !name.ends_with(".lock")
        && !name.contains("..")
        && !name.contains(|letter: char| letter.is_control() || letter == ' ')
}

fn is_plain(target: &Target) -> bool {
    match target {
        Target::Object(object) => name_from_hex(object.as_bytes()).is_some(),
        Target::Ref(name) => is_ref_name(name),
    }
}

fn loose(dir: &Dir, name: &str) -> Option<Target> {
    let mut text = String::new();
    dir.open_file(name.as_ref()).ok()?.take(MAX_LOOSE).read_to_string(&mut text).ok()?;
    let target = match text.strip_prefix("ref:") {
        Some(name) => Target::Ref(name.trim().into()),
        None => Target::Object(text.trim().into()),
    };
    Some(target).filter(is_plain)
}

/// Each name in `packed-refs`, with its object.
fn packed(dir: &Dir) -> io::Result<impl Iterator<Item = (String, String)> + use<>> {
    let file = match dir.open_file("packed-refs".as_ref()) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        file => Some(file?),
    };
    let lines = file.into_iter().flat_map(|it| BufReader::new(it.take(MAX_PACKED)).split(b'\n'));
    Ok(lines.map_while(Result::ok).filter_map(|line| {
        let (object, name) = str::from_utf8(&line).ok()?.split_once(' ')?;
        name_from_hex(object.as_bytes())?;
        is_ref_name(name).then(|| (name.to_owned(), object.to_owned()))
    }))
}
