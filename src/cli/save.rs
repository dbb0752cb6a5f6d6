//! Writes the file that `-o` names.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{Code, Result};

/// The file appears whole or not at all. `-` is standard output.
pub fn save(
    path: &Path,
    is_public: bool,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    if path == Path::new("-") {
        return buffered(io::stdout().lock(), Path::new("the output"), write);
    }
    // A link may be the agent's, and a device must not be replaced.
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        let what = format!("{} is there, and is not a regular file", path.display());
        return Err(Code::InvalidArguments.error(what, "Name another file, or leave -o out."));
    }
    let dir = path.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."));
    let mode = Permissions::from_mode(if is_public { 0o666 } else { 0o600 });
    let file = written(tempfile::Builder::new().permissions(mode).tempfile_in(dir), path)?;
    buffered(file.as_file(), path, write)?;
    written(file.persist(path).map(drop).map_err(|failure| failure.error), path)
}

fn buffered(
    out: impl Write,
    name: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut out = BufWriter::new(out);
    write(&mut out)?;
    written(out.flush(), name)
}

pub fn written<T>(result: io::Result<T>, path: &Path) -> Result<T> {
    result.map_err(|error| {
        let what = format!("cannot write {}: {}", path.display(), error.kind());
        Code::StoreFailure.error(what, "Check the directory, its permissions and its free space.")
    })
}
