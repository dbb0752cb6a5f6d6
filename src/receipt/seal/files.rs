//! Finds the files in a run's directory, and digests them in constant memory.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::files::dir::Dir;
use crate::files::ranges;

/// These are no evidence, and may go after the run has ended.
const PASSING: [&str; 5] =
    ["started", "keeper", "doorbell", "stores-before", "unreturned-login.json"];
/// Room for the longest path, written as a list of bytes.
const MAX_LINE: u64 = 32 << 10;

/// Everything but directories, at any depth and through no link. The run's own files come first.
pub fn list(run: &Dir) -> io::Result<Vec<PathBuf>> {
    let (mut files, mut dirs) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = dirs.pop() {
        run.subdir(&dir)?.each_entry(|name, is_dir| {
            let path = dir.join(name);
            if !super::is_among(&PASSING, &path) {
                if is_dir { &mut dirs } else { &mut files }.push(path);
            }
            Ok(())
        })?;
    }
    let is_nested = |path: &Path| path.iter().nth(1).is_some();
    files.sort_by(|a, b| (is_nested(a), a).cmp(&(is_nested(b), b)));
    Ok(files)
}

pub fn digest(file: &File) -> io::Result<String> {
    ranges::digest(ranges::section(file, 0..file.metadata()?.len()))
}

/// The next line of a list of digests, which may be a stranger's.
pub fn next_line<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    input.take(MAX_LINE).read_until(b'\n', &mut line)?;
    match line.last() {
        None => Ok(None),
        Some(b'\n') => Ok(Some(serde_json::from_slice(&line)?)),
        Some(_) => Err(io::Error::other("a line is unfinished or too long")),
    }
}
