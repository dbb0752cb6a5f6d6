//! Performs what the judge allowed, on the descriptors that it judged. Nothing here reads the rules.
//! A call that fails must leave everything as it was, as it does in the kernel.

mod metadata;
pub mod open;
mod processes;
mod tcp;
mod unix;
pub mod unshare;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Mutex;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat;
use nix::unistd::{self, UnlinkatFlags};

use super::action::{Action, Node, Rename, Reply};
use super::caller::Caller;
use super::inventory::Inventory;
use super::resolve::{Name, ResolvedPath};
use crate::record::entry::Operation;
use crate::record::scratch::Scratch;
use crate::sys::held::{FileId, HeldFile, magic_link};
use crate::sys::{files, lock};

const MAX_TRACKED_FILES: usize = 1_000_000;
pub const DONE: Progress = Progress::Done(Reply::Return(0));

pub struct Actor<'a> {
    pub inventory: &'a Inventory,
    pub scratch: &'a Scratch,
    pub caller: &'a Caller<'a>,
}

pub enum Progress {
    Done(Reply),
    /// Things are no longer as they were judged, so the call starts over.
    Again,
    Blocks(Wait),
    /// The call starts over once this name has a copy of its file.
    NeedsCopy {
        target: Box<ResolvedPath>,
        operation: Operation,
    },
}

/// The rest of a call, which waits for another process. It is made again after `EINTR`.
pub type Wait = Box<dyn FnMut(&Caller) -> nix::Result<Progress>>;

impl Actor<'_> {
    pub fn perform(&self, action: Action) -> nix::Result<Progress> {
        match action {
            Action::Reply(reply) => Ok(Progress::Done(reply)),
            Action::Open { target, flags, .. } => open::existing(self, target, flags),
            Action::Stage { target, flags, mode } => open::staged(self, &target, flags, mode),
            Action::OpenInMemory { content, flags } => open::in_memory(self, &content, flags),
            Action::OpenUnnamed { dir, flags, mode } => open::unnamed(self, &dir, flags, mode),
            Action::OpenTerminal { master, flags } => open::terminal(self, &master, flags),
            Action::Create { target, node, is_scratch } => self.create(&target, *node, is_scratch),
            Action::Remove { target, directory, .. } => self.remove(&target, directory),
            Action::Rename(rename) => self.rename(&rename),
            Action::Change { target, change } => metadata::change(self, target.file?, &change),
            Action::Unshare { target, operation } => {
                Ok(Progress::NeedsCopy { target: target.into(), operation })
            }
            Action::Claim(_) => Err(Errno::EINVAL),
            Action::Signal { to, signal } => processes::signal(&to, signal),
            Action::GetIpc(request) => processes::get_ipc(self, request),
            Action::Unix(action) => unix::perform(self, action),
            Action::Tcp(action) => tcp::perform(self, action),
        }
    }

    /// Runs `make`, which gives something the name of `target`.
    fn give_name<T>(
        &self,
        target: &ResolvedPath,
        is_scratch: bool,
        make: impl FnOnce() -> nix::Result<T>,
    ) -> nix::Result<T> {
        if is_scratch { self.scratch.make(&target.path, make) } else { make() }
    }

    fn create(&self, target: &ResolvedPath, node: Node, is_scratch: bool) -> nix::Result<Progress> {
        let Name { dir, name } = name_of(target)?;
        match node {
            Node::File { flags, mode } => return open::new(self, target, is_scratch, flags, mode),
            Node::Directory { mode, is_tracked } => {
                stat::mkdirat(dir, name, mode)?;
                if is_tracked && let Ok(Some(made)) = HeldFile::named(dir, name) {
                    track(&self.inventory.directories, &made);
                }
            }
            Node::Special { kind, mode } => {
                self.give_name(target, is_scratch, || stat::mknodat(dir, name, kind, mode, 0))?;
            }
            Node::Symlink(text) => unistd::symlinkat(OsStr::from_bytes(&text), dir, name)?,
            Node::HardLink(source) => {
                let file = source.existing()?;
                let (links, link) = magic_link(&file.fd)?;
                self.give_name(target, is_scratch, || {
                    unistd::linkat(links, &link, dir, name, AtFlags::AT_SYMLINK_FOLLOW)
                })?;
                if !file.has_other_names() {
                    track(&self.inventory.linked, file);
                }
            }
            Node::Socket { placeholder, spelling, mode } => {
                unix::bind_file(self, placeholder, name_of(target)?, &spelling, mode)?;
            }
        }
        Ok(DONE)
    }

    fn remove(&self, target: &ResolvedPath, directory: bool) -> nix::Result<Progress> {
        let Name { dir, name } = name_of(target)?;
        let how = if directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        self.scratch.remove(&target.path, || unistd::unlinkat(dir, name, how))?;
        Ok(DONE)
    }

    fn rename(&self, Rename { from, to, flags, is_scratch }: &Rename) -> nix::Result<Progress> {
        let (old, new) = (name_of(from)?, name_of(to)?);
        self.give_name(to, *is_scratch, || {
            files::rename(&old.dir, &spelled(from, old), &new.dir, &spelled(to, new), *flags)
        })?;
        // An exchange leaves the old name in use, and so does renaming a file onto itself.
        if self.scratch.contains(&from.path)
            && matches!(HeldFile::named(&old.dir, &old.name), Ok(None))
        {
            self.scratch.remove(&from.path, || Ok(()))?;
        }
        Ok(DONE)
    }
}

/// The name with the caller's slash after it, by which a rename insists on a directory.
fn spelled(resolved: &ResolvedPath, Name { name, .. }: &Name) -> PathBuf {
    if resolved.ends_in_slash { name.join("") } else { name.clone() }
}

/// Past the limit, a file is treated as one that the run found, which is the stricter way.
fn track(files: &Mutex<HashSet<FileId>>, file: &HeldFile) {
    let mut files = lock(files);
    if files.len() < MAX_TRACKED_FILES {
        files.insert(file.id());
    }
}

/// The judge allows these actions only on paths that end in a name.
fn name_of(resolved: &ResolvedPath) -> nix::Result<&Name> {
    resolved.name().ok_or(Errno::EINVAL)
}
