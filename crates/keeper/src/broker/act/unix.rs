//! Makes the agent's unix sockets: placeholders, and the real ones that replace them.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod, fstat};
use nix::unistd::fchdir;

use super::{Actor, DONE, Progress};
use crate::broker::action::{Placeholder, Reply, UnixAction};
use crate::broker::caller::Caller;
use crate::broker::resolve::Name;
use crate::sys::fd::proc_path;
use crate::sys::held::HeldFile;
use crate::sys::{lock, net};

const MAX_PLACEHOLDERS: usize = 4096;

pub fn perform(actor: &Actor, action: UnixAction) -> nix::Result<Progress> {
    match action {
        UnixAction::MakePlaceholder { kind, flags } => make_placeholder(actor, kind, flags),
        UnixAction::BindAbstract { placeholder, name } => bind_abstract(actor, placeholder, name),
        UnixAction::ConnectAbstract { placeholder, name } => {
            connect(actor, placeholder, UnixAddr::new_abstract(&name)?, None)
        }
        UnixAction::ConnectFile { placeholder, target } => {
            let file = target.file?;
            connect(actor, placeholder, UnixAddr::new(&proc_path(&file.fd))?, Some(file))
        }
    }
}

fn make_placeholder(actor: &Actor, kind: SockType, flags: SockFlag) -> nix::Result<Progress> {
    let (placeholder, _peer) =
        socket::socketpair(AddressFamily::Unix, kind, None, flags | SockFlag::SOCK_CLOEXEC)?;
    remember(actor, &placeholder, kind, false)?;
    let number = actor.caller.give(&placeholder, flags.contains(SockFlag::SOCK_CLOEXEC))?;
    Ok(Progress::Done(Reply::Return(number)))
}

fn remember(actor: &Actor, socket: &OwnedFd, kind: SockType, is_bound: bool) -> nix::Result<()> {
    let inode = fstat(socket)?.st_ino;
    let mut sockets = lock(&actor.inventory.unix);
    sockets.placeholders.truncate(MAX_PLACEHOLDERS);
    sockets.placeholders.push_front((inode, kind, is_bound));
    Ok(())
}

fn bind_abstract(
    actor: &Actor,
    placeholder: Placeholder,
    name: Option<Vec<u8>>,
) -> nix::Result<Progress> {
    let socket = new_socket(actor.caller, placeholder)?;
    let address = match name {
        Some(name) => UnixAddr::new_abstract(&name)?,
        None => UnixAddr::new_unnamed(),
    };
    bind_and_listen(&socket, &address)?;
    let bound: UnixAddr = socket::getsockname(socket.as_raw_fd())?;
    lock(&actor.inventory.unix).abstract_names.extend(bound.as_abstract().map(<[u8]>::to_vec));
    remember(actor, &socket, placeholder.kind, true)?;
    hand_over(actor.caller, placeholder, &socket)
}

/// No other brokered call is running, so `spelling` still leads to `name`.
pub fn bind_file(
    actor: &Actor,
    placeholder: Placeholder,
    Name { dir, name }: &Name,
    spelling: &Path,
    mode: Mode,
) -> nix::Result<()> {
    let socket = new_socket(actor.caller, placeholder)?;
    fchdir(dir)?;
    // The new file takes the socket's mode.
    fchmod(&socket, mode)?;
    bind_and_listen(&socket, &UnixAddr::new(spelling)?)?;
    let file = HeldFile::named(dir, name)?.ok_or(Errno::ENOENT)?;
    lock(&actor.inventory.unix).files.add(file);
    remember(actor, &socket, placeholder.kind, true)?;
    hand_over(actor.caller, placeholder, &socket).map(drop)
}

/// A socket that is bound and not listening could still be connected.
fn bind_and_listen(socket: &OwnedFd, address: &UnixAddr) -> nix::Result<()> {
    socket::bind(socket.as_raw_fd(), address)?;
    socket::listen(socket, Backlog::MAXCONN)
}

/// `file` is what `address` leads to, and must stay held for as long as that is in use.
fn connect(
    actor: &Actor,
    placeholder: Placeholder,
    address: UnixAddr,
    file: Option<HeldFile>,
) -> nix::Result<Progress> {
    let socket = new_socket(actor.caller, placeholder)?;
    match socket::connect(socket.as_raw_fd(), &address) {
        Ok(()) => hand_over(actor.caller, placeholder, &socket),
        // The listener's queue is full.
        Err(Errno::EAGAIN) if !placeholder.flags.contains(OFlag::O_NONBLOCK) => {
            fcntl(&socket, FcntlArg::F_SETFL(OFlag::empty()))?;
            Ok(Progress::Blocks(Box::new(move |caller| {
                let _held = &file;
                socket::connect(socket.as_raw_fd(), &address)?;
                hand_over(caller, placeholder, &socket)
            })))
        }
        Err(errno) => Err(errno),
    }
}

fn new_socket(caller: &Caller, placeholder: Placeholder) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Unix, placeholder.kind, flags, None)?;
    // Where the host lets no descriptor be copied, the options are lost.
    if let Ok(old) = caller.copy_descriptor(placeholder.fd) {
        net::copy_options(&old, &socket);
    }
    Ok(socket)
}

fn hand_over(caller: &Caller, placeholder: Placeholder, socket: &OwnedFd) -> nix::Result<Progress> {
    fcntl(socket, FcntlArg::F_SETFL(placeholder.flags & OFlag::O_NONBLOCK))?;
    caller.replace(placeholder.fd, socket, placeholder.flags.contains(OFlag::O_CLOEXEC))?;
    Ok(DONE)
}
