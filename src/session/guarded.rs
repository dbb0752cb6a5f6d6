//! Keeps the state directory's list of shims and receipt directories.

use super::stored;
use crate::error::Result;
use crate::plan::guarded::{Guarded, List};
use crate::plan::host::Host;

/// Adds one that exists to the list, and drops those that are gone.
pub fn note(mut guarded: Guarded, host: &Host) -> Result<()> {
    guarded.uses.sort();
    guarded.uses.dedup();
    if List::read(host)?.guarded.contains(&guarded) {
        return Ok(());
    }
    let path = List::path(host);
    let _turn = stored::take_turn_beside(&path)?;
    let mut list = List::read(host)?;
    list.guarded.retain(|known| known.path != guarded.path && known.exists());
    list.guarded.push(guarded);
    stored::write_synced(&path, &list)
}
