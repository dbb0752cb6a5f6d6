//! Makes and connects the agent's IP sockets, in a fenced network.

use std::mem;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{SockFlag, SockType};
use nix::sys::stat::fstat;

use super::{Actor, DONE, Progress};
use crate::broker::action::{InetSocket, Reply, TcpAction};
use crate::broker::inventory::MadeSocket;
use crate::sys::held::FileId;
use crate::sys::net::{self, Shape};
use crate::sys::{errno_of, lock};

const MAX_DUPLICATES: usize = 128;
const MAX_MADE: usize = 4096;
const MAX_LISTENERS: usize = 1 << 20;

pub fn perform(actor: &Actor, action: TcpAction) -> nix::Result<Progress> {
    match action {
        TcpAction::Make { shape, flags } => {
            let socket = shape.open(flags)?;
            remember(actor, &socket, shape, true)?;
            let number = actor.caller.give(&socket, flags.contains(SockFlag::SOCK_CLOEXEC))?;
            return Ok(Progress::Done(Reply::Return(number)));
        }
        // The agent may have closed the socket that had the port. If not, the kernel will say so.
        TcpAction::FreePort(port) => {
            for made in lock(&actor.inventory.tcp).made.iter_mut().take(MAX_DUPLICATES) {
                let taken = made.duplicate.as_ref().and_then(net::local_address);
                if port != 0 && taken.is_some_and(|address| address.port() == port) {
                    made.duplicate = None;
                }
            }
        }
        TcpAction::Listen(socket) => {
            actor.caller.check()?;
            let listeners = &mut lock(&actor.inventory.tcp).listeners;
            if listeners.len() >= MAX_LISTENERS {
                return Err(Errno::ENOBUFS);
            }
            listeners.insert(socket.id.inode);
        }
        TcpAction::Connect { socket, address } => return connect(actor, socket, &address),
    }
    Ok(Progress::Done(Reply::Proceed))
}

fn remember(actor: &Actor, socket: &OwnedFd, shape: Shape, is_new: bool) -> nix::Result<()> {
    if actor.inventory.copies_sockets {
        return Ok(());
    }
    let duplicate = if is_new { Some(socket.try_clone().map_err(errno_of)?) } else { None };
    let id = FileId::of(&fstat(socket)?);
    let made = &mut lock(&actor.inventory.tcp).made;
    made.truncate(MAX_MADE);
    made.push_front(MadeSocket { id, shape, duplicate, is_pending: false });
    if let Some(old) = made.get_mut(MAX_DUPLICATES) {
        old.duplicate = None;
    }
    Ok(())
}

fn connect(actor: &Actor, agents: InetSocket, address: &[u8]) -> nix::Result<Progress> {
    let socket = match agents.handle {
        Some(handle) => handle,
        None => replace(actor, &agents)?,
    };
    match net::connect_at_once(&socket, address) {
        Err(Errno::EWOULDBLOCK) => Ok(Progress::Done(Reply::Connecting(socket))),
        Err(Errno::EINPROGRESS) => {
            if let Some(made) = lock(&actor.inventory.tcp).find(FileId::of(&fstat(&socket)?)) {
                made.is_pending = true;
            }
            Err(Errno::EINPROGRESS)
        }
        result => result.map(|()| DONE),
    }
}

/// The broker has no hold on the agent's socket, so a new one takes its place unless it is in use.
fn replace(actor: &Actor, agents: &InetSocket) -> nix::Result<OwnedFd> {
    if agents.shape.kind == SockType::Stream {
        match net::tcp_sockets(None)?.iter().find(|entry| entry.inode == agents.id.inode) {
            Some(entry) if entry.state == net::SYN_SENT => return Err(Errno::EALREADY),
            Some(entry) if entry.state != net::CLOSED => return Err(Errno::EISCONN),
            _ => {}
        }
    }
    // A non-blocking attempt has failed, and the caller asks how it went.
    if lock(&actor.inventory.tcp).find(agents.id).is_some_and(|it| mem::take(&mut it.is_pending)) {
        return Err(Errno::ECONNREFUSED);
    }
    let flags = actor.caller.flags_of(agents.fd)?;
    let socket = agents.shape.open(SockFlag::from_bits_truncate(flags.bits()))?;
    remember(actor, &socket, agents.shape, false)?;
    actor.caller.replace(agents.fd, &socket, flags.contains(OFlag::O_CLOEXEC))?;
    Ok(socket)
}
