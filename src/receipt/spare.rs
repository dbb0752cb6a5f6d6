//! Second copies of the small files that `show`, `diff` and `undo` cannot do without. One takes
//! its original's place only if it has the digest that the run was sealed with.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::Receipt;
use super::seal::{self, FileDigest, Seal, files};
use crate::error::{Code, Context, Result};
use crate::files::ranges::beside;
use crate::session::{RunDir, Session, stored};
use crate::text;

/// Besides the receipt. The saved content is too large to be kept twice, and so is the log of edits,
/// from which the index has been made.
fn has_spare(inner: &Path) -> bool {
    let is_index = inner.parent() == Some("undo".as_ref())
        && inner.extension().is_some_and(|extension| extension == "jsonl")
        && !inner.ends_with("edits.jsonl");
    is_index || inner == Path::new("secrets.json") || inner == Path::new(seal::OVERFLOW)
}

/// The sealed files that have a spare. `digests.jsonl` comes before those that it lists, and is
/// read only then.
fn spared<'a>(seal: &'a Seal, run: &'a RunDir) -> impl Iterator<Item = FileDigest> + 'a {
    let listed = seal.files.iter().cloned();
    let omitted = std::iter::once_with(|| seal.omitted_files(run).unwrap_or_default()).flatten();
    listed.chain(omitted).filter(|file| has_spare(&file.path))
}

/// Comes after the receipt, which needs the room more.
pub fn keep(session: &Session, run: &RunDir, receipt: &Receipt) -> Result<()> {
    stored::make_dirs(&session.spares())?;
    let sealed = receipt.seal.iter().flat_map(|seal| spared(seal, run)).map(|file| file.path);
    for inner in [seal::RECEIPT.into()].into_iter().chain(sealed) {
        let spare = session.spare_of(run, &inner);
        fs::copy(run.path.join(inner), &spare).store("write", &spare)?;
    }
    Ok(())
}

/// Puts back each of an ended run's files that is damaged or gone, and returns those.
pub fn restore(session: &Session, run: &RunDir) -> Result<Vec<PathBuf>> {
    let mut restored = Vec::new();
    let mut read = stored::read_history::<Receipt>(&run.receipt());
    let is_damaged = match &read {
        Ok(receipt) => receipt.is_none(),
        Err(error) => error.code != Code::SessionExecutionIncompatible,
    };
    if is_damaged {
        let checksum = fs::read(run.path.join(seal::CHECKSUM)).unwrap_or_default();
        let sha256 = checksum.split(|&byte| byte == b' ').next().unwrap_or_default();
        if put_back(session, run, seal::RECEIPT.as_ref(), sha256)? {
            restored.push(run.receipt());
            read = stored::read_history(&run.receipt());
        }
    }
    let Ok(Some(Receipt { seal: Some(seal), .. })) = read else { return Ok(restored) };
    for FileDigest { path, sha256 } in spared(&seal, run) {
        let found = fs::File::open(run.path.join(&path)).and_then(|file| files::digest(&file));
        if !found.is_ok_and(|found| found == sha256)
            && put_back(session, run, &path, sha256.as_bytes())?
        {
            restored.push(run.path.join(path));
        }
    }
    Ok(restored)
}

/// Returns whether there was a spare with this digest.
fn put_back(session: &Session, run: &RunDir, inner: &Path, sha256: &[u8]) -> Result<bool> {
    let Ok(spare) = fs::read(session.spare_of(run, inner)) else { return Ok(false) };
    if text::sha256(&spare).as_bytes() != sha256 {
        return Ok(false);
    }
    keep_damaged(session, run, inner)?;
    let path = run.path.join(inner);
    stored::make_dirs(path.parent().unwrap_or(&run.path))?;
    stored::write_bytes(&path, &spare).map(|()| true)
}

/// Keeps what is in a file that is about to be replaced, since it may show what happened to it.
pub fn keep_damaged(session: &Session, run: &RunDir, inner: &Path) -> Result<()> {
    let path = run.path.join(inner);
    let damaged = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        bytes => bytes.store("read", &path)?,
    };
    stored::make_dirs(&session.spares())?;
    let suffix = format!(".damaged-{}", &text::sha256(&damaged)[..8]);
    stored::write_bytes(&beside(&session.spare_of(run, inner), &suffix), &damaged)
}
