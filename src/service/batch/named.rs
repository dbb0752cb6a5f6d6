//! The files that a job names, such as a script or a file of instructions. A name may be a whole
//! argument, or a word in a shell's command line or in a prompt.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::jobs::Job;
use crate::plan::host::Host;
use crate::plan::options::Options;

/// Each ends a word, as white space does.
const SHELL_SEPARATORS: &str = "\"'`;|&<>()";
/// A name may hold these, but prose and options also put them around one: `@a.md`, `a.rs:12`, `--file=a`.
const PUNCTUATION: &str = "=,:@#*?![]{}“”‘’";
/// The next word is a directory from which later names may start.
const CHANGES_DIRECTORY: [&str; 4] = ["cd", "pushd", "-C", "--cd"];
const MAX_DIRECTORIES: usize = 16;

/// By their real paths. A worktree's own files are left out, since they are those of its base.
pub fn files(job: &Job, options: &Options, stdin: &str, host: &Host) -> BTreeSet<PathBuf> {
    let added = options.rules().args;
    let arguments = options.command.iter().filter_map(|argument| argument.to_str());
    let texts = arguments.chain(added.values().flatten().map(String::as_str)).chain([stdin]);

    let (mut names, mut words, mut previous) = (BTreeSet::new(), Vec::new(), "");
    for text in texts {
        names.extend([text, text.split_once('=').map_or("", |(_, value)| value)]);
        for quote in ['"', '\'', '`'] {
            names.extend(text.split(quote));
        }
        // As after `sh -c` or `bash -lc`.
        let is_script = previous.starts_with('-') && previous.ends_with('c') && previous.len() < 6;
        words.extend(words_of(text, is_script));
        previous = text;
    }
    for &word in &words {
        let parts = word.split(|letter| PUNCTUATION.contains(letter));
        names.extend(parts.chain([word]).flat_map(|part| [part, part.trim_end_matches('.')]));
    }

    let entered = words.windows(2).filter(|pair| CHANGES_DIRECTORY.contains(&pair[0]));
    let entered = entered.map(|pair| pair[1]).filter(|dir| options.workspace.join(dir).is_dir());
    let dirs: BTreeSet<_> = entered.take(MAX_DIRECTORIES).chain([""]).collect();
    let paths = dirs.iter().flat_map(|dir| names.iter().map(move |it| Path::new(dir).join(it)));
    let paths = paths.filter(|path| !job.worktree || path.is_absolute());
    let paths = paths.map(|path| options.workspace.join(path)).filter(|path| path.is_file());
    let is_passing = |path: &Path| {
        path.starts_with(&host.state_dir)
            || ["/dev", "/proc", "/sys"].iter().any(|dir| path.starts_with(dir))
    };
    paths.filter_map(|path| path.canonicalize().ok()).filter(|path| !is_passing(path)).collect()
}

/// In a script, the word after `>` is left out, since the job only writes there.
fn words_of(text: &str, is_script: bool) -> Vec<&str> {
    let is_separator = |letter: char| letter.is_whitespace() || SHELL_SEPARATORS.contains(letter);
    let (mut words, mut is_target) = (Vec::new(), false);
    for piece in text.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        if !word.is_empty() {
            if !is_target {
                words.push(word);
            }
            is_target = false;
        }
        is_target |= is_script && piece.ends_with('>');
    }
    words
}
