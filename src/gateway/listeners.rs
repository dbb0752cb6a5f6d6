//! Keeps a secret from going to a listener of the run's own. With no TLS, nothing else tells the
//! user's server on this host from an agent that has taken its port, or the same port on `::1`.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Mutex;

use nix::unistd::{Pid, getpid};
use stockade_keeper::rules::hosts::canonical;
use stockade_keeper::sys::net::{TcpEntry, is_own_address, tcp_sockets};
use stockade_keeper::tree;
use tokio::net::TcpStream;

use super::lock;
use crate::files::dir;
use crate::plan::Plan;

/// The columns of `/proc/net/tcp` that have a socket's owner and its inode.
const OWNER_COLUMN: usize = 7;
const INODE_COLUMN: usize = 9;

pub struct Listeners {
    /// The inodes of those that are known not to be the run's.
    foreign: Mutex<BTreeSet<u64>>,
    agents_uid: u32,
}

fn listening_at(address: SocketAddr) -> io::Result<BTreeSet<u64>> {
    let all = tcp_sockets(Some(address.port()))?;
    Ok(all.iter().filter(|it| it.takes(address)).map(|it| it.inode).collect())
}

impl Listeners {
    /// Whatever listens before the agent starts is not the agent's.
    pub fn at_launch(plan: &Plan) -> Self {
        let model = plan.model.routes.iter().map(|route| &route.url);
        let urls = model.chain(plan.credentials.routes().map(|route| &route.url));
        let mut ports: BTreeSet<_> = urls.filter(|url| !url.tls).map(|url| url.port).collect();
        ports.extend(plan.model.upstream.proxy_ports());
        let found = ports.into_iter().flat_map(|port| tcp_sockets(Some(port)).unwrap_or_default());
        let agents_uid = plan.launch.user.map_or(nix::unistd::geteuid().as_raw(), |user| user.uid);
        Self { foreign: Mutex::new(found.map(|it| it.inode).collect()), agents_uid }
    }

    pub async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let address = SocketAddr::new(canonical(address.ip()), address.port());
        if is_own_address(address.ip()) == Ok(false) {
            return TcpStream::connect(address).await;
        }
        let taken = || io::Error::other(format!("the listener at {address} may be the run's own"));
        let before = listening_at(address)?;
        if !before.iter().all(|&inode| self.is_foreign(inode)) {
            return Err(taken());
        }
        let socket = TcpStream::connect(address).await?;
        // With no listener, the connection was forwarded, unless one came and went meanwhile.
        let is_accepted = |it: &TcpEntry| it.inode != 0 && it.address.port() == address.port();
        let is_unchanged = listening_at(address)? == before
            && (!before.is_empty() || !tcp_sockets(None)?.iter().any(is_accepted));
        if is_unchanged { Ok(socket) } else { Err(taken()) }
    }

    /// A server may have been started again since the launch.
    fn is_foreign(&self, inode: u64) -> bool {
        let mut foreign = lock(&self.foreign);
        if !foreign.contains(&inode) && (self.is_another_users(inode) || is_held_outside(inode)) {
            foreign.insert(inode);
        }
        foreign.contains(&inode)
    }

    fn is_another_users(&self, inode: u64) -> bool {
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
        tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
            let number = |column| line.split_whitespace().nth(column)?.parse::<u64>().ok();
            number(INODE_COLUMN) == Some(inode)
                && number(OWNER_COLUMN).is_some_and(|owner| owner != u64::from(self.agents_uid))
        })
    }
}

/// A run can hide a descriptor of its own, so it takes a holder outside the run to clear a socket.
fn is_held_outside(inode: u64) -> bool {
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let holds = |pid: &Pid| {
        let descriptors = PathBuf::from(format!("/proc/{pid}/fd"));
        dir::entries(&descriptors).any(|it| it.path().read_link().is_ok_and(|to| to == socket))
    };
    // The line of parents ends at 0, unless one of them has just ended.
    let is_outside = |pid: Pid| {
        let mut line = std::iter::successors(Some(pid), |&pid| tree::parent_of(pid));
        line.find(|&it| it == getpid() || it.as_raw() == 0).is_some_and(|it| it != getpid())
    };
    tree::all_pids().into_iter().filter(holds).any(is_outside)
}
