//! Hard links to protected files. A link is another name for the same file, so writing
//! through one would change it.

use std::collections::HashSet;
use std::path::Path;

use super::Rules;
use crate::sys::dir;
use crate::sys::held::{FileId, HeldFile};

/// The protected files that have more than one name. What cannot be looked at is left out.
pub fn shared_protected_files(rules: &Rules) -> HashSet<FileId> {
    let mut shared = HashSet::new();
    let mut note = |path: &Path| {
        if let Ok(Some(file)) = HeldFile::at(path)
            && file.has_other_names()
        {
            shared.insert(file.id());
        }
    };
    for protected in &rules.protected {
        note(protected);
        for inner in dir::walk(protected).flatten() {
            note(&protected.join(inner));
        }
    }
    shared
}
