//! Renaming, which is judged at both ends and runs alone, since it changes what paths mean.

use std::path::Path;

use nix::errno::Errno;
use nix::sys::stat::SFlag;

use super::call::At;
use super::caller::Caller;
use super::judge::{Terms, set_id_bits};
use super::locate::{self, Object, Place};
use super::{Broker, Outcome, Reply};
use crate::contract::decide::Region;
use crate::files::dir::{Dir, file_type};
use crate::receipt::Operation;
use crate::sandbox::originals::Act;
use stockade_keeper::sys::fd::proc_path;
use stockade_keeper::sys::files;

impl Broker {
    pub(super) fn rename(&self, caller: &Caller, from: &At, to: &At, flags: u32) -> Outcome {
        let (from, to) = (self.locate(caller, from, false)?, self.locate(caller, to, false)?);
        let (Some((from_dir, from_name)), Some((to_dir, to_name))) = (&from.entry, &to.entry)
        else {
            return Err(Errno::EBUSY);
        };
        let object = from.existing()?;
        let other = match flags {
            libc::RENAME_EXCHANGE => Some(to.existing()?),
            libc::RENAME_NOREPLACE if to.object.is_some() => return Err(Errno::EEXIST),
            0 | libc::RENAME_NOREPLACE => None,
            _ => return Err(Errno::EINVAL),
        };
        if (from.must_be_directory || to.must_be_directory) && !object.is(SFlag::S_IFDIR) {
            return Err(Errno::ENOTDIR);
        }
        let terms = self.judge_move(&from, object, &to)?;
        other.map(|other| self.judge_move(&to, other, &from)).transpose()?;
        self.record_move(&from, object, &to)?;
        other.map(|other| self.record_move(&to, other, &from)).transpose()?;

        let act = || files::rename(from_dir, from_name, to_dir, to_name, flags);
        self.journal.making(&to.path, terms == Terms::Scratch, act)?;
        // An exchange leaves the old name in use, and so does renaming a file onto itself.
        if locate::look_up(from_dir, from_name)?.is_none() {
            self.journal.removing(&from.path, || Ok(()))?;
        }
        Ok(Reply::Done)
    }

    fn judge_move(&self, from: &Place, object: &Object, to: &Place) -> nix::Result<Terms> {
        let contract = &self.contract;
        let is_directory = object.is(SFlag::S_IFDIR);
        if !self.may_unname(from, object) || is_directory && contract.leads_to_rule(&from.path) {
            return self.refuse(Operation::Rename, &from.path);
        } else if to.object.as_ref().is_some_and(|replaced| !self.may_unname(to, replaced)) {
            return self.refuse(Operation::Write, &to.path);
        }
        if !is_directory {
            let terms =
                self.terms(&to.path, file_type(&object.stat), self.journal.is_scratch(&to.path));
            return terms.map_or_else(|| self.refuse(Operation::Write, &to.path), Ok);
        } else if !contract.admits_directory(&to.path) {
            return self.refuse(Operation::Write, &to.path);
        }
        // A directory brings or takes files that nobody has judged. This errno makes `mv` go file by file.
        let is_open =
            |place: &Place| matches!(contract.region(&place.path), Region::Open | Region::Own);
        if is_open(from) && is_open(to) && !contract.leads_to_rule(&to.path) {
            Ok(Terms::Lasting)
        } else {
            Err(Errno::EXDEV)
        }
    }

    /// Journals both names of everything that moves.
    fn record_move(&self, from: &Place, object: &Object, to: &Place) -> nix::Result<()> {
        let (from_own, to_own) = (self.is_own(from), self.is_own(to));
        if from_own && to_own {
            return Ok(());
        }
        let record = |old: &Path, new: &Path, moved: &Object, replaced: Option<&Object>| {
            let is_dir = moved.is(SFlag::S_IFDIR);
            if is_dir {
                // Its link count and its set-group bit mean something else.
            } else if from_own != to_own && moved.stat.st_nlink > 1 {
                // As with a new link: no file has a name on each side.
                return Err(Errno::EXDEV);
            } else if from_own && moved.stat.st_mode & set_id_bits() != 0 {
                // The kernel made it, without the broker's check on its mode.
                return Err(Errno::EXDEV);
            }
            self.record(old, Some(moved), if to_own { Act::Name } else { Act::Move })?;
            if to_own && !is_dir {
                // There it can be written unseen, and be brought back.
                self.journal.soil(&moved.stat)?;
            }
            self.record(new, replaced, if is_dir { Act::NameDirectory } else { Act::Name })
        };
        record(&from.path, &to.path, object, to.object.as_ref())?;
        if !object.is(SFlag::S_IFDIR) {
            return Ok(());
        }
        let tree = Dir::open(&proc_path(&object.fd)).map_err(|_| Errno::EXDEV)?;
        let mut result = Ok(());
        tree.walk_all(Path::new(""), &mut |inner, listed| {
            let each = || {
                // What cannot be listed cannot be accounted for, so it does not move in one piece.
                listed.as_ref().map_err(|_| Errno::EXDEV)?;
                let Some(moved) = locate::look_up(&tree, &inner)? else { return Ok(()) };
                let replaced =
                    to.object.as_ref().and_then(|dir| locate::look_up(&dir.fd, &inner).ok()?);
                record(&from.path.join(&inner), &to.path.join(&inner), &moved, replaced.as_ref())
            };
            result = result.and_then(|()| each());
        });
        result
    }
}
