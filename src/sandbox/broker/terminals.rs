//! Pseudo-terminals. Landlock could only grant all of `/dev/pts`, the user's other terminals
//! included, so the broker allocates the agent's and opens only those.

use std::path::Path;

use nix::fcntl::{self, OFlag};
use nix::sys::stat::{Mode, fstat, makedev};

use super::locate::{self, Object, Place};
use super::open::{give, reopen};
use super::{Broker, Outcome, Reply, lock};
use crate::evidence::receipt::Operation;
use crate::sys::files;

pub const DIRECTORY: &str = "/dev/pts";

/// The agent's terminals. Each is held by its node, since its number is reused once it closes.
#[derive(Default)]
pub struct Terminals(Vec<Object>);

impl Terminals {
    fn live(&mut self) -> &mut Vec<Object> {
        self.0.retain(|node| fstat(&node.fd).is_ok_and(|now| now.st_nlink > 0));
        &mut self.0
    }
}

impl Broker {
    pub(super) fn is_own_terminal(&self, object: &Object) -> bool {
        lock(&self.terminals).live().iter().any(|node| node.id() == object.id())
    }

    pub(super) fn open_device(&self, place: &Place, object: &Object, flags: OFlag) -> Outcome {
        if object.stat.st_rdev == makedev(5, 2) {
            let flags_here = (flags | OFlag::O_NOCTTY | OFlag::O_CLOEXEC) - OFlag::O_CREAT;
            let master = fcntl::open(&place.path, flags_here, Mode::empty())?;
            let node = Path::new(DIRECTORY).join(files::terminal_number(&master)?.to_string());
            lock(&self.terminals).live().extend(locate::look_up(fcntl::AT_FDCWD, &node)?);
            Ok(give(master, flags))
        } else if !place.path.starts_with(DIRECTORY) {
            Ok(Reply::Proceed)
        } else if self.is_own_terminal(object) {
            reopen(&object.fd, flags).map(|fd| give(fd, flags))
        } else {
            self.refuse(Operation::Write, &place.path)
        }
    }
}
