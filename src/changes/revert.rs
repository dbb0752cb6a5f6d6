//! Works out what a path would hold without some of the run's edits, and with everyone else's.

use std::collections::HashMap;
use std::path::Path;

use super::edit::Edit;
use super::git::{config, index};
use super::merge::merge;
use super::source::Source;
use super::version::{self, Found, MAX_SMALL, Version, is_dir};
use crate::text::sha256;

pub fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// Finds the content of small files.
pub struct Texts<'a> {
    run: &'a Path,
    /// The results of merges, by digest.
    merged: HashMap<String, Vec<u8>>,
}

impl<'a> Texts<'a> {
    pub fn new(run: &'a Path) -> Self {
        Self { run, merged: HashMap::new() }
    }

    /// From its saved copy, or else from one of `places` that holds it now.
    pub fn of(&self, version: &Version, places: &[&Path]) -> Option<String> {
        let digest = version.sha256.as_ref().filter(|_| version.length <= MAX_SMALL)?;
        let checked = |source: Source| source.bytes().ok().filter(|bytes| sha256(bytes) == *digest);
        let read = |path: &&Path| {
            let found = Found::at(path).ok()?.filter(|it| it.metadata.len() == version.length)?;
            checked(found.source().ok()?)
        };
        let saved = version.content.as_ref().filter(|content| content.length == version.length);
        let bytes = saved
            .and_then(|content| checked(content.open(self.run).ok()?))
            .or_else(|| self.merged.get(digest).cloned())
            .or_else(|| places.iter().find_map(read))?;
        as_text(&bytes).map(Into::into)
    }

    pub fn is_damaged(&self, version: &Version) -> bool {
        version.has_damaged_copy(self.run)
    }

    /// For a file of git's, which may be large and need not be text. `None` if it cannot be had.
    pub fn bytes<'p>(
        &self,
        version: &Version,
        mut places: impl Iterator<Item = &'p Path>,
    ) -> Option<Vec<u8>> {
        if version.length > index::MAX_SIZE {
            return None;
        } else if let Some(merged) = self.merged(version) {
            return Some(merged.into());
        }
        let in_place = |path| {
            let found = Found::at(path).ok()??;
            found.version_beside(&[Some(version)]).has_content_of(version).then_some(found)
        };
        let saved = version.content.as_ref().filter(|_| !self.is_damaged(version));
        let saved = saved.and_then(|content| content.open(self.run).ok());
        saved.or_else(|| places.find_map(in_place)?.source().ok())?.bytes().ok()
    }

    pub fn merged(&self, version: &Version) -> Option<&[u8]> {
        self.merged.get(version.sha256.as_ref()?).map(Vec::as_slice)
    }

    /// A version that is `like` another, with this content.
    pub fn make(&mut self, like: &Version, bytes: Vec<u8>) -> Version {
        let (digest, length) = (sha256(&bytes), bytes.len() as u64);
        self.merged.insert(digest.clone(), bytes);
        Version { length, sha256: Some(digest), content: None, names: 1, ..like.clone() }
    }
}

/// The edits of one path, cut wherever someone else changed it.
pub fn stretches(edits: &[Edit]) -> impl DoubleEndedIterator<Item = &[Edit]> {
    edits.chunk_by(Edit::leads_to)
}

pub enum Reverted {
    To(Box<Option<Version>>),
    Conflict,
}

/// Takes `edits` out of `now`. `places` may hold their content, and the first is the file's own path.
/// Without any, no lines are merged.
pub fn revert(
    edits: &[Edit],
    mut now: Option<Version>,
    texts: &mut Texts,
    places: &[&Path],
) -> Reverted {
    for stretch in stretches(edits).rev() {
        let (before, after) = (&stretch[0].before, &stretch[stretch.len() - 1].after);
        let is_now = |version: &Option<Version>| version::same(version.as_ref(), now.as_ref());
        // Whoever changed the mode of a directory that the run made has no work in it by that.
        let is_made_dir =
            is_dir(now.as_ref()) && is_dir(after.as_ref()) && !is_dir(before.as_ref());
        if is_now(before) {
            now.clone_from(before);
        } else if stretch.iter().any(|edit| edit.is_mixed && !edit.is_void()) {
            return Reverted::Conflict;
        } else if stretch.iter().any(|edit| is_now(&edit.after)) || is_made_dir {
            now.clone_from(before);
        } else if !version::same(before.as_ref(), after.as_ref()) {
            let (Some(before), Some(after), Some(current)) = (before, after, &now) else {
                return Reverted::Conflict;
            };
            now = merge_versions([after, before, current], texts, places);
            if now.is_none() {
                return Reverted::Conflict;
            }
        }
    }
    Reverted::To(now.into())
}

fn merge_values<T: PartialEq>([base, one, other]: [T; 3]) -> Option<T> {
    if base == one { Some(other) } else { (base == other || one == other).then_some(one) }
}

/// Content, mode, owner and extended attributes are merged each for itself.
fn merge_versions(
    all @ [base, wanted, now]: [&Version; 3],
    texts: &mut Texts,
    places: &[&Path],
) -> Option<Version> {
    let is_one_type = all.iter().all(|it| it.is(base.mode & libc::S_IFMT));
    let (true, Some(mode), Some(owner), Some(attributes)) = (
        is_one_type,
        merge_values(all.map(|it| it.mode)),
        merge_values(all.map(|it| it.owner)),
        merge_values(all.map(|it| &it.attributes)),
    ) else {
        return None;
    };
    let content = if base.has_content_of(wanted) || now.has_content_of(wanted) {
        now.clone()
    } else if base.has_content_of(now) {
        wanted.clone()
    } else if places.is_empty() || !base.is(libc::S_IFREG) {
        return None;
    } else {
        let [base, one, other] = all.map(|version| texts.of(version, places));
        let merge = if config::is_config(places[0]) { config::merge } else { merge };
        texts.make(now, merge(&base?, &one?, &other?)?.into())
    };
    Some(Version { mode, owner, attributes: attributes.clone(), ..content })
}
