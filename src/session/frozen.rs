//! Keeps a run from changing the settings by which its CLI would start a program outside the shield.
//!
//! Landlock lets the agent write its whole HOME, so the broker's refusal to open a file there could
//! be raced. Each frozen path therefore becomes a link to a directory that is only readable.
//! Landlock then refuses to write the content. The link is protected, and the broker itself
//! performs every call that could remove or replace it. The file in which the CLI saves its model
//! lies where every write is checked instead.

use std::io;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::renameat;

use crate::files::dir::{Dir, split};
use crate::harness::Harness;
use crate::plan::Plan;
use crate::plan::shield::{FROZEN_DIR, SAVED_DIR};

/// Makes room for the user's own files, before they are carried in.
pub fn clear(home: &Dir, plan: &Plan, harness: &Harness) -> io::Result<()> {
    let is_shielded = plan.model.shield().is_some();
    for path in plan.model.shield().iter().flat_map(|shield| &shield.frozen) {
        home.remove_path(path)?;
    }
    for login in &harness.gateway.logins {
        let Some(shield) = &login.shield else { continue };
        for path in shield.frozen.iter().map(Path::new) {
            // A launch that failed may have left the link.
            let is_stale = home.read_link(path).is_ok_and(|to| to.starts_with(plan.place.shield()));
            if is_stale {
                home.remove_path(path)?;
            }
        }
        // The CLI has to write this file, and reads the programs that it names only at its start.
        if is_shielded && let Some((file, _)) = login.account() {
            home.remove_path(file)?;
        }
    }
    Ok(())
}

/// Moves what is at `path` out of the HOME. If nothing is, the link leads nowhere.
pub fn freeze(home: &Dir, shield: &Dir, path: &Path, plan: &Plan) -> io::Result<()> {
    let (parent, name) = split(path)?;
    let is_saved = plan.continuity.saved_settings.as_deref() == Some(path);
    let place = if is_saved { SAVED_DIR.into() } else { Path::new(FROZEN_DIR).join(parent) };
    if is_saved && !home.contains(path) {
        home.replace_file(path, b"{}")?;
    }
    let (from, into) = (home.make_dirs(parent)?, shield.make_dirs(&place)?);
    match renameat(&from, name, &into, name) {
        Ok(()) | Err(Errno::ENOENT) => {}
        Err(errno) => return Err(errno.into()),
    }
    home.create_link(path, &plan.place.shield().join(place).join(name))
}
