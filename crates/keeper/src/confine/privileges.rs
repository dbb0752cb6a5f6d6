//! Gives up everything that root has beyond owning its files.

use caps::{CapSet, Capability};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid};

use crate::failure::{During, Result};
use crate::protocol::User;

pub fn switch_to(user: User) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    unistd::setgroups(&[]).during("drop the supplementary groups")?;
    unistd::setresgid(gid, gid, gid).during("change the group")?;
    unistd::setresuid(uid, uid, uid).during("change the user")?;
    // The change of user cleared this, which would hide /proc/self from the process itself.
    prctl::set_dumpable(true).during("stay dumpable")
}

/// Emptying the bounding set takes a capability, so it comes first.
pub fn drop_bounding_set() -> Result<()> {
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP).unwrap_or(false) {
        clear(CapSet::Bounding).during("drop the bounding set")?;
    }
    Ok(())
}

pub fn drop_capabilities() -> Result<()> {
    // Effective must stay within permitted, and the ambient set empties along with these.
    for set in [CapSet::Effective, CapSet::Permitted, CapSet::Inheritable] {
        clear(set).during("drop capabilities")?;
    }
    prctl::set_no_new_privs().during("set no_new_privs")
}

fn clear(set: CapSet) -> nix::Result<()> {
    // The crate's error is only text, and the call that failed was its last.
    caps::clear(None, set).map_err(|_| Errno::last())
}
