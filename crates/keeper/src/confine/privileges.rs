//! Gives up everything that root has beyond owning its files.

use caps::{CapSet, Capability};
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid};

use crate::error::{Context, Result};
use crate::plan::options::User;

pub fn switch_to(user: User) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    unistd::setgroups(&[]).step("drop the supplementary groups")?;
    unistd::setresgid(gid, gid, gid).step("change the group")?;
    unistd::setresuid(uid, uid, uid).step("change the user")?;
    // The change of user cleared this, which would hide /proc/self from the process itself.
    prctl::set_dumpable(true).step("stay dumpable")
}

/// Emptying the bounding set takes a capability, so it comes first.
pub fn drop_bounding_set() -> Result<()> {
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP).unwrap_or(false) {
        caps::clear(None, CapSet::Bounding)
            .map_err(std::io::Error::other)
            .step("drop the bounding set")?;
    }
    Ok(())
}

pub fn drop_capabilities() -> Result<()> {
    // Effective must stay within permitted, and the ambient set empties along with these.
    for set in [CapSet::Effective, CapSet::Permitted, CapSet::Inheritable] {
        caps::clear(None, set).map_err(std::io::Error::other).step("drop capabilities")?;
    }
    prctl::set_no_new_privs().step("set no_new_privs")
}
