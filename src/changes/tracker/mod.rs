//! Saves the versions of the files that a run changes, while it runs.
//!
//! The keeper holds each change back until what it would destroy is saved. What the change leaves is
//! read as soon as the file is closed, so that whatever differs at the next change is someone else's.

mod closes;
mod paths;
mod saving;

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use stockade_keeper::protocol::Notice;
use stockade_keeper::sys::{fd, retry};

use super::ignored::Ignored;
use crate::text;
use paths::Paths;

/// The supervisor's own packets start with one of these, and the keeper's are JSON. They share a
/// socket so that they keep their order.
const REQUEST: u8 = b'R';
const JOB_DONE: u8 = b'J';
/// Room for the longest path, written as a list of bytes.
const MAX_PACKET: usize = 128 << 10;
/// How many packets are taken in a row before the files that are due get a look.
const BATCH: usize = 16;

pub struct Settings {
    pub run: PathBuf,
    pub workspace: PathBuf,
    pub limit: u64,
    /// `None` if ignored files are covered too.
    pub ignored: Option<Arc<Mutex<Ignored>>>,
}

/// The socket for the keeper's notices.
pub struct Channel {
    receiver: UnixStream,
    pub sender: UnixStream,
}

impl Channel {
    pub fn new() -> io::Result<Self> {
        let (receiver, sender) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        Ok(Self { receiver: receiver.into(), sender: sender.into() })
    }
}

pub struct Tracker {
    sender: Arc<UnixStream>,
    thread: JoinHandle<Paths>,
}

impl Tracker {
    pub fn start(Channel { receiver, sender }: Channel, settings: Settings) -> io::Result<Self> {
        let sender = Arc::new(sender);
        let waker = Arc::clone(&sender);
        let wake = Arc::new(move || _ = fd::send_with(&waker, &[JOB_DONE], &[]));
        let serve = move || {
            let mut paths = Paths::new(settings, wake);
            let mut packet = Vec::new();
            // Whatever ends this, the keeper's notices fail from then on, and so do the changes.
            while serve_batch(&receiver, &mut packet, &mut paths).is_ok() {}
            paths
        };
        Ok(Self { sender, thread: std::thread::Builder::new().spawn(serve)? })
    }

    /// What to call when a model request begins.
    pub fn on_request(&self) -> impl Fn() + Send + Sync + use<> {
        let sender = Arc::clone(&self.sender);
        move || _ = fd::send_with(&sender, &[&[REQUEST], text::now().as_bytes()].concat(), &[])
    }

    /// Ends every edit. Call it once the run has no process left.
    pub fn finish(self) {
        let _ = self.sender.shutdown(Shutdown::Both);
        // After a panic the edits stay open in the log, as they do after a crash.
        if let Ok(paths) = self.thread.join() {
            paths.finish();
        }
    }
}

/// Returns whether there is something to read: on the socket, and about closed files.
fn wait(socket: &UnixStream, paths: &Paths, until: Option<Instant>) -> nix::Result<[bool; 2]> {
    let timeout = until.map_or(PollTimeout::NONE, |until| {
        let left = until.saturating_duration_since(Instant::now());
        PollTimeout::try_from(left.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX)
    });
    let sources = [Some(socket.as_fd()), paths.closes()].into_iter().flatten();
    let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    retry(|| poll(&mut sources, timeout))?;
    Ok([0, 1].map(|at| sources.get(at).is_some_and(|source| source.any() != Some(false))))
}

fn serve_batch(socket: &UnixStream, packet: &mut Vec<u8>, paths: &mut Paths) -> io::Result<()> {
    let mut until = paths.next_due();
    for _ in 0..BATCH {
        let [has_packet, has_closes] = wait(socket, paths, until)?;
        if has_closes {
            paths.count_closes();
        }
        if !has_packet {
            break;
        }
        packet.resize(MAX_PACKET, 0);
        match retry(|| fd::receive_with(socket, packet)) {
            Ok((length, fds)) => serve(&packet[..length], fds, paths)?,
            // There was no descriptor to spare for the pipe, so that one call fails.
            Err(Errno::ENOBUFS) => {}
            Err(errno) => return Err(errno.into()),
        }
        until = Some(Instant::now());
    }
    paths.look_at_due();
    Ok(())
}

fn serve(packet: &[u8], mut fds: Vec<OwnedFd>, paths: &mut Paths) -> io::Result<()> {
    match packet {
        [REQUEST, at @ ..] => paths.end_interval(String::from_utf8_lossy(at).into()),
        [JOB_DONE] => paths.collect_jobs(),
        _ => match serde_json::from_slice(packet)? {
            Notice::Before { call, path, intent, is_dir, standing } => {
                let pipe = fds.pop().map(File::from);
                paths.before(path, is_dir, paths::Change { call, intent, standing, pipe });
            }
            Notice::Done { call } => paths.done(call),
        },
    }
    Ok(())
}
