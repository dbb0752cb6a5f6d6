//! Git LFS installs its hooks whenever it runs. Without them a push succeeds and uploads no large file.

use std::path::Path;

const HOOKS: [&str; 4] = ["post-checkout", "post-commit", "post-merge", "pre-push"];
/// How its releases print a message.
const PRINTS: [&str; 2] = ["echo >&2 \"", "printf >&2 \"\\n%s\\n\\n\" \""];

fn name_of(path: &Path) -> Option<&str> {
    path.file_name()?.to_str().filter(|name| HOOKS.contains(name))
}

pub fn has_hook_named(path: &Path) -> bool {
    name_of(path).is_some()
}

/// Whether this script does nothing but run `git lfs`, or print a message if that is missing.
pub fn is_hook(path: &Path, content: &[u8]) -> bool {
    let message = || {
        let start = "#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 || { ";
        let end = format!("\"; exit 2; }}\ngit lfs {} \"$@\"\n", name_of(path)?);
        let print = str::from_utf8(content).ok()?.strip_prefix(start)?.strip_suffix(&end)?;
        PRINTS.iter().find_map(|command| print.strip_prefix(command))
    };
    // These would end the quotes, or run something inside them.
    message().is_some_and(|text| !text.replace("\\n", "").contains(['"', '$', '`', '\\']))
}
