//! The patch of a run from a redacted bundle, which has only the diff that was made for reading.

use super::piece::{Piece, Remarks};
use crate::changes::diff::{Diff, FileDiff, Part};
use crate::changes::unobserved;
use crate::error::Result;
use crate::redact::MARK;
use crate::session::RunDir;

pub fn each(
    run: &RunDir,
    part: &Part,
    mut visit: impl FnMut(Piece) -> Result<()>,
) -> Result<Remarks> {
    let mut remarks = Remarks::default();
    let rest = Diff::each(run, part, |FileDiff { path, renamed_from, note, patch, .. }| {
        let note = note.unwrap_or_default();
        let is_outside = renamed_from.iter().chain([&path]).any(|it| it.is_absolute());
        // The notes are all that a bundle says of what its patches lack.
        let lacking = ["not shown", "too much", "could not be read", "theirs", "changed again"];
        if is_outside || note.starts_with("ignored by git") {
            remarks.left_out.push(path.display().to_string());
        } else if patch.contains(MARK) {
            remarks.fault(&path, "redacted in the bundle");
        } else if lacking.iter().any(|words| note.contains(words)) {
            remarks.fault(&path, &note);
        } else {
            visit(Piece { path, text: patch, encoded: Vec::new() })?;
        }
        Ok(())
    })?;
    let rest = rest.ok_or_else(|| unobserved(run))?;
    rest.left_out.iter().for_each(|it| remarks.note(it));
    if rest.files_omitted > 0 {
        remarks.faults.push(format!("{} more files (not in the bundle)", rest.files_omitted));
    }
    Ok(remarks)
}
