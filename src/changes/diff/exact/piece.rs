//! What the making of a patch gives: each file's part, and remarks on the whole.

use std::path::{Path, PathBuf};

use crate::receipt::left_out::{LeftOut, Reason};

/// One file's part of a patch.
pub struct Piece {
    pub path: PathBuf,
    pub text: String,
    /// The bytes that `text` holds in an encoded form.
    pub encoded: Vec<u8>,
}

#[derive(Default)]
pub struct Remarks {
    /// Each way in which the patch is not what the run did.
    pub faults: Vec<String>,
    /// The changes that belong in no patch.
    pub left_out: Vec<String>,
}

impl Remarks {
    pub(super) fn fault(&mut self, path: &Path, why: &str) {
        self.faults.push(format!("{} ({why})", path.display()));
    }

    pub(super) fn note(&mut self, left_out: &LeftOut) {
        let is_gits = left_out.path.iter().any(|name| name == ".git");
        let is_needed = !matches!(left_out.reason, Reason::Ignored | Reason::LinkedElsewhere);
        if is_needed && !is_gits && left_out.path.is_relative() {
            self.faults.push(left_out.describe());
        } else if !is_gits {
            self.left_out.push(left_out.describe());
        }
    }
}
