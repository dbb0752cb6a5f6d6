//! Makes a set of moves one that can be carried out: each target gets its directory, a source for
//! its content and a place to wait, and a directory that holds other files stays.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{getegid, geteuid};

use super::history::Move;
use super::plan::{Moves, lacks_directory};
use super::select::Items;
use crate::changes::git;
use crate::changes::revert::Texts;
use crate::changes::version::{Found, Version, is_dir};
use crate::files::dir::Dir;
use crate::receipt::left_out::Reason;

/// Adds the directories that are missing. Fails with a path that has something else in their place.
pub fn add_directories(moves: &mut Moves) -> Result<(), PathBuf> {
    let placed = moves.values().filter(|it| it.target.is_some());
    for path in placed.map(|it| it.path.clone()).collect::<Vec<_>>() {
        let mut inner = path.as_path();
        while let Some(dir) = inner.parent().filter(|_| lacks_directory(moves, inner)) {
            if moves.contains_key(dir) || !matches!(Found::at(dir), Ok(None)) {
                return Err(path);
            }
            let git_dir = moves.get(inner).and_then(|it| it.git_dir.clone());
            let above =
                dir.ancestors().find_map(Found::directory_at).ok_or_else(|| path.clone())?;
            let mut target = above.version();
            if !geteuid().is_root() {
                target.owner = (geteuid().as_raw(), getegid().as_raw());
            }
            let made =
                Move { path: dir.to_owned(), target: Some(target), git_dir, ..Move::default() };
            moves.insert(dir.to_owned(), made);
            inner = dir;
        }
    }
    Ok(())
}

/// Takes out, and returns, the moves for whose target there is no content. A database goes whole, and
/// so does a git directory that is still there, if a copy of one of its refs or the like is damaged.
pub fn find_sources(
    moves: &mut Moves,
    items: &Items,
    texts: &Texts,
    run: &Path,
    workspace: &Path,
) -> Vec<(Move, Reason)> {
    find_twins(moves, workspace);
    let by_digest = |it: &Move| Some((it.now.as_ref()?.sha256.clone()?, it.path.clone()));
    let leaving: HashMap<_, _> = moves.values().filter_map(by_digest).collect();
    let mut lacking = BTreeMap::new();
    for it in moves.values_mut().filter(|it| it.needs_staging() && it.twin.is_none()) {
        let Some(target) = it.target.as_mut() else { continue };
        let reason = match target.has_damaged_copy(run) {
            true => Reason::Damaged,
            false if target.lacks_copy(run) => Reason::OverLimit,
            false => continue,
        };
        target.content = None;
        let has_content = |path: &&PathBuf| {
            let found = Found::at(path).ok().flatten().filter(|it| it.version().has_content());
            found.is_some_and(|found| found.version_beside(&[Some(target)]).has_content_of(target))
        };
        if texts.merged(target).is_none() {
            let places = items.get(&it.path).into_iter().flat_map(|item| &item.places);
            let equal = target.sha256.as_ref().and_then(|digest| leaving.get(digest));
            it.copy_of = places.chain([&it.path]).chain(equal).find(has_content).cloned();
            lacking.extend(it.copy_of.is_none().then(|| (it.path.clone(), reason)));
        }
    }
    // A file that was moved and then changed is all that is left of one whose copy is damaged.
    let damaged = lacking.iter().filter(|(_, reason)| **reason == Reason::Damaged);
    let inodes: BTreeSet<_> =
        damaged.filter_map(|(path, _)| Some(moves[path].target.as_ref()?.inode)).collect();
    for it in moves.values().filter(|it| it.git_dir.is_none()) {
        if it.now.as_ref().is_some_and(|now| now.has_content() && inodes.contains(&now.inode)) {
            lacking.entry(it.path.clone()).or_insert(Reason::OnlyCopy);
        }
    }
    let mut groups = BTreeMap::new();
    for (path, &reason) in &lacking {
        let it = &moves[path];
        let stays = |dir: &PathBuf| moves.get(dir).is_none_or(|it| is_dir(it.now.as_ref()));
        let breaks_repository = reason == Reason::Damaged
            && !it.is_incidental()
            && it.git_dir.as_ref().is_some_and(stays);
        if it.database.is_some() || breaks_repository {
            groups.insert(it.group().to_owned(), reason);
        }
    }
    let reason_for = |it: &Move| lacking.get(&it.path).or(groups.get(it.group())).copied();
    let gone = moves.extract_if(.., |_, it| reason_for(it).is_some());
    gone.filter_map(|(_, it)| reason_for(&it).map(|reason| (it, reason))).collect()
}

/// A file that was moved or unlinked comes back as itself, with its hard links, if it is still there.
fn find_twins(moves: &mut Moves, workspace: &Path) {
    let is_same =
        |now: &Version, target: &Version| now.matches(target) && now.owner == target.owner;
    let leaving = moves.values().filter(|it| !it.is_in_place() && !it.is_idle);
    let leaving = leaving.filter_map(|it| Some((it.now.clone()?, it.path.clone())));
    let homes: HashMap<_, _> = leaving.map(|(now, path)| (now.inode, (now, path))).collect();
    let mut sought = HashMap::<u64, Vec<&mut Move>>::new();
    for it in moves.values_mut().filter(|it| it.needs_staging()) {
        let Some(target) = it.target.as_ref().filter(|target| target.has_content()) else {
            continue;
        };
        let home =
            homes.get(&target.inode).filter(|(now, path)| is_same(now, target) && *path != it.path);
        it.twin = home.map(|(_, path)| path.clone());
        if it.twin.is_none() && target.names > 1 {
            sought.entry(target.inode).or_default().push(it);
        }
    }
    let Some(Ok(dir)) = (!sought.is_empty()).then(|| Dir::open_exactly(workspace)) else { return };
    dir.walk(Path::new(""), &mut |inner, _| {
        let path = workspace.join(inner);
        let Ok(Some(found)) = Found::at(&path) else { return };
        let seeking = sought.get_mut(&found.metadata.ino()).into_iter().flatten();
        for it in seeking.filter(|it| it.twin.is_none() && it.path != path) {
            let is_it = |target| is_same(&found.version_beside(&[Some(target)]), target);
            it.twin = it.target.as_ref().is_some_and(is_it).then(|| path.clone());
        }
    });
}

/// Where some of a repository's files cannot be put back, the run's objects may be the only copy.
pub fn keep_objects(moves: &mut Moves, is_incomplete: impl Fn(&Path) -> bool) {
    let removed =
        moves.values().filter(|it| it.target.is_none() && it.git_dir.as_ref() == Some(&it.path));
    let removed: BTreeSet<_> = removed.map(|it| it.path.clone()).collect();
    moves.retain(|path, it| {
        let Some(git_dir) = it.git_dir.as_ref().filter(|_| it.target.is_none()) else {
            return true;
        };
        let name = git::name_in(Some(git_dir), path).unwrap_or_default();
        // Nothing here can tell which of Git LFS's files are still needed.
        let is_large_file = git::is_large_file(&name) && !removed.contains(git_dir);
        !(git::is_stored_content(&name) && (is_large_file || is_incomplete(git_dir)))
    });
}

/// Takes out, and returns, the directories that were to be removed and hold other files too.
pub fn keep_occupied(moves: &mut Moves) -> Vec<Move> {
    let removed = moves.values().filter(|it| it.target.is_none() && is_dir(it.now.as_ref()));
    let mut occupied = Vec::new();
    for dir in removed.rev().map(|it| it.path.clone()).collect::<Vec<_>>() {
        let after = moves.range::<Path, _>((Bound::Excluded(dir.as_path()), Bound::Unbounded));
        let mut beneath = after.take_while(|(path, _)| path.starts_with(&dir));
        let mut is_occupied = beneath.any(|(_, it)| it.target.is_some());
        let _ = Dir::open_exactly(&dir).map(|held| {
            held.each_entry(|name, _| {
                is_occupied |= !moves.contains_key(&dir.join(name));
                Ok(())
            })
        });
        occupied.extend(is_occupied.then(|| moves.remove(&dir)).flatten());
    }
    occupied
}

/// A target waits in the nearest directory above it that is there both now and afterwards.
pub fn choose_staging(moves: Moves) -> Vec<Move> {
    let survives = |dir: &&Path| {
        moves.get(*dir).is_none_or(|it| is_dir(it.now.as_ref()) && is_dir(it.target.as_ref()))
    };
    let place = |path: &PathBuf| path.ancestors().skip(1).find(survives).unwrap_or(path).to_owned();
    let places: Vec<_> = moves.keys().map(place).collect();
    moves.into_values().zip(places).map(|(it, staged_in)| Move { staged_in, ..it }).collect()
}
