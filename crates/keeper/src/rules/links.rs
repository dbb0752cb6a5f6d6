//! Hard links to protected files. A link is another name for the same file, so writing
//! through one would change it.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Contract;
use crate::files::dir::Dir;

/// The device and inode of each protected file that has more than one name.
pub fn shared_protected_files(contract: &Contract) -> HashSet<(u64, u64)> {
    let mut shared = HashSet::new();
    let mut note = |path: &Path| {
        let found =
            path.symlink_metadata().ok().filter(|found| !found.is_dir() && found.nlink() > 1);
        shared.extend(found.map(|found| (found.dev(), found.ino())));
    };
    for rule in &contract.protected {
        match Dir::open(&rule.path) {
            Ok(dir) => dir.walk(Path::new(""), &mut |inner, _| note(&rule.path.join(inner))),
            Err(_) => note(&rule.path),
        }
    }
    shared
}
