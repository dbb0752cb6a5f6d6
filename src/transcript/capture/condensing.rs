//! A document's copy is whole while its run lasts, and is condensed once the run has ended.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use tracing::debug;

use super::{Capture, snapshots};
use crate::transcript::condensed::{self, Shape};

impl Capture {
    /// The name and the shape of a file's copy, if it is of a kind that is condensed.
    fn condensable(&self, path: &Path) -> Option<(PathBuf, Shape)> {
        let store = self.harness.store_of(path)?;
        Some((snapshots::copy_name(path, store), Shape::of(store)?))
    }

    /// If this fails, the copy stays whole.
    pub(super) fn condense(&self, path: &Path) {
        let Some((native, shape)) = self.condensable(path) else { return };
        let replace = || -> io::Result<()> {
            let staged = self.copies.stage()?;
            if condensed::condense(&self.copies.run, &native, shape, staged.as_file())? {
                self.copies.keep(staged, &condensed::name(&native))?;
                fs::remove_file(self.copies.root.join(&native))?;
            }
            Ok(())
        };
        if self.copies.length(&native).is_some()
            && let Err(error) = replace()
        {
            debug!(file = ?path, %error, "a copy stays whole");
        }
    }

    /// Makes a copy whole again, for a run that was condensed and has no receipt.
    pub(super) fn expand(&self, path: &Path) {
        let Some((native, shape)) = self.condensable(path) else { return };
        let name = condensed::name(&native);
        let replace = || -> io::Result<()> {
            if self.copies.length(&native).is_none() {
                let staged = self.copies.stage()?;
                condensed::expand(&self.copies.run, &native, shape, staged.as_file())?;
                self.copies.keep(staged, &native)?;
            }
            fs::remove_file(self.copies.root.join(&name))
        };
        if self.copies.length(&name).is_some()
            && let Err(error) = replace()
        {
            debug!(file = ?path, %error, "a copy stays condensed");
        }
    }
}
