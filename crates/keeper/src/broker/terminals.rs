//! Pseudo-terminals. Landlock could only grant all of `/dev/pts`, the user's other terminals
//! included, so the broker allocates the agent's and opens only those.

use std::path::Path;

use nix::fcntl::{self, OFlag};
use nix::sys::stat::{Mode, makedev};

use super::locate::{self, Object, Place};
use super::open::{give, reopen};
use super::{Broker, Outcome, Reply, lock};
use crate::contract::decide::TERMINALS;
use crate::receipt::Operation;
use stockade_keeper::sys::files;

impl Broker {
    pub(super) fn open_device(&self, place: &Place, object: &Object, flags: OFlag) -> Outcome {
        if object.stat.st_rdev == makedev(5, 2) {
            let flags_here = (flags | OFlag::O_NOCTTY | OFlag::O_CLOEXEC) - OFlag::O_CREAT;
            let master = fcntl::open(&place.path, flags_here, Mode::empty())?;
            let node = Path::new(TERMINALS).join(files::terminal_number(&master)?.to_string());
            lock(&self.terminals).live().extend(locate::look_up(fcntl::AT_FDCWD, &node)?);
            Ok(give(master, flags))
        } else if !place.path.starts_with(TERMINALS) {
            Ok(Reply::Proceed)
        } else if lock(&self.terminals).contains(object) {
            reopen(&object.fd, flags).map(|fd| give(fd, flags))
        } else {
            self.refuse(Operation::Write, &place.path)
        }
    }
}
