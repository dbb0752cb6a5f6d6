//! The checks that the broker's calls share: the contract's answer, what it takes of a file's
//! type and history, and the journal entry that must precede the act.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag};

use super::call::At;
use super::caller::Caller;
use super::locate::{self, Object, Place};
use super::{Broker, lock};
use crate::contract::decide::Region;
use crate::contract::links;
use crate::files::dir::Dir;
use crate::receipt::Operation;
use crate::sandbox::originals::Act;
use stockade_keeper::sys::fd::proc_path;
use stockade_keeper::sys::files;

/// On what terms a new name is allowed.
#[derive(Clone, Copy, PartialEq)]
pub enum Terms {
    Lasting,
    /// It is removed at the end if it is still there.
    Scratch,
}

impl Broker {
    pub(super) fn refuse<T>(&self, operation: Operation, path: &Path) -> nix::Result<T> {
        self.journal.deny(operation, path);
        Err(Errno::EACCES)
    }

    /// Locates a file. POSIX semaphores, which the C library keeps in the `/dev/shm` that every
    /// process shares, go to a directory of the session's own.
    pub(super) fn locate(&self, caller: &Caller, at: &At, follow: bool) -> nix::Result<Place> {
        let place = locate::locate(caller, at, follow)?;
        let is_semaphore = place.path.as_os_str().as_encoded_bytes().starts_with(b"/dev/shm/sem.");
        match (&place.entry, &self.contract.semaphores) {
            (Some((_, name)), Some(own))
                if is_semaphore && self.contract.region(&place.path) == Region::Outside =>
            {
                let dir: OwnedFd = Dir::open(own).map_err(|_| Errno::EACCES)?.into();
                let object = locate::look_up(&dir, name)?;
                Ok(Place { through_proc: true, ..Place::named(dir, name, object)? })
            }
            _ => Ok(place),
        }
    }

    /// Whether the name of an existing file may be removed or given to another file.
    pub(super) fn may_unname(&self, place: &Place, object: &Object) -> bool {
        if object.is(SFlag::S_IFDIR) {
            self.contract.admits_directory(&place.path) && !self.contract.is_pinned(&place.path)
        } else {
            self.contract.keeps_file(&place.path) || self.journal.is_scratch(&place.path)
        }
    }

    /// Whether an existing file's content and attributes may change.
    pub(super) fn may_alter(&self, place: &Place, object: &Object) -> bool {
        if object.is(SFlag::S_IFDIR) {
            return match self.contract.region(&place.path) {
                Region::Markdown => lock(&self.made_directories).contains(&object.id()),
                region => matches!(region, Region::Open | Region::Own),
            };
        }
        let shared =
            || self.shared_protected.get_or_init(|| links::shared_protected_files(&self.contract));
        let stands_for_another = object.stat.st_nlink > 1
            && (!self.contract.alters_shared_file(&place.path) || shared().contains(&object.id()));
        self.may_unname(place, object)
            && !stands_for_another
            && (!place.is_stale || self.is_own(place))
    }

    pub(super) fn is_own(&self, place: &Place) -> bool {
        self.contract.region(&place.path) == Region::Own
    }

    /// The terms on which something of this kind, other than a directory, may get this name.
    pub(super) fn terms(&self, path: &Path, kind: SFlag, exclusive: bool) -> Option<Terms> {
        let contract = &self.contract;
        if kind != SFlag::S_IFREG {
            // A link at either place would redirect a rule, in this run or in the next.
            let redirects = kind == SFlag::S_IFLNK
                && (contract.leads_to_rule(path) || contract.is_grant_root(path));
            (matches!(contract.region(path), Region::Open | Region::Own) && !redirects)
                .then_some(Terms::Lasting)
        } else if contract.keeps_file(path) {
            Some(Terms::Lasting)
        } else {
            contract.admits_scratch(path, exclusive).then_some(Terms::Scratch)
        }
    }

    /// Writes down what is at `path` before its first change. If that fails, so does the call.
    pub(super) fn record(&self, path: &Path, before: Option<&Object>, act: Act) -> nix::Result<()> {
        if self.contract.region(path) == Region::Own {
            return Ok(());
        }
        self.journal.touch(path, before.map(|it| (it.fd.as_fd(), &it.stat)), act)
    }

    /// As [`Self::record`], for a file whose content or attributes are about to be exposed to change.
    pub(super) fn record_altered(&self, place: &Place, object: &Object) -> nix::Result<()> {
        if self.is_own(place) || place.is_nameless() {
            return Ok(());
        }
        self.record(&place.path, Some(object), Act::Alter)?;
        if object.is(SFlag::S_IFDIR) { Ok(()) } else { self.journal.soil(&object.stat) }
    }

    /// Gives something a name that is free, if the contract allows it.
    pub(super) fn create<T>(
        &self,
        place: &Place,
        kind: SFlag,
        exclusive: bool,
        make: impl FnOnce(&OwnedFd, &Path) -> nix::Result<T>,
    ) -> nix::Result<T> {
        let (dir, name) = place.vacancy()?;
        if place.must_be_directory {
            return Err(Errno::ENOENT);
        }
        let Some(terms) = self.terms(&place.path, kind, exclusive) else {
            return self.refuse(Operation::Write, &place.path);
        };
        self.record(&place.path, None, Act::Name)?;
        self.journal.making(&place.path, terms == Terms::Scratch, || make(dir, name))
    }
}

/// The mode that the kernel would give a new file in `dir`.
pub fn new_mode(caller: &Caller, dir: &OwnedFd, requested: u32) -> nix::Result<Mode> {
    // A default ACL takes the umask's place.
    let has_acl = || files::has_attribute(&proc_path(dir), c"system.posix_acl_default");
    let mask =
        Some(caller.umask()? & requested).filter(|&mask| mask != 0 && !has_acl()).unwrap_or(0);
    Ok(Mode::from_bits_truncate(requested & 0o7777 & !mask & !set_id_bits()))
}

/// The bits that are never set: a set-id program of root's would outlive the sandbox.
pub fn set_id_bits() -> u32 {
    static IS_ROOT: LazyLock<bool> = LazyLock::new(|| nix::unistd::geteuid().is_root());
    if *IS_ROOT { libc::S_ISUID | libc::S_ISGID } else { 0 }
}
