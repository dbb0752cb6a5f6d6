//! Finds the names of other files in the text of a script or of instructions, without running it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

const JAVASCRIPT: &[&str] = &["cjs", "cts", "js", "mjs", "mts", "ts"];
const OTHER_CODE: &[&str] =
    &["awk", "bash", "fish", "jq", "lua", "php", "pl", "pm", "py", "rb", "sh", "zsh"];
const LOGS: &[&str] = &["jsonl", "log"];

pub struct Mention<'a> {
    pub path: &'a str,
    /// The shell reads it as code, whatever its name.
    pub is_sourced: bool,
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|known| own == *known))
}

fn starts_with(path: &Path, magic: &[u8]) -> bool {
    let mut start = vec![0; magic.len()];
    // Opening a FIFO would wait for its writer.
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == magic
}

pub fn is_javascript(path: &Path) -> bool {
    has_extension(path, JAVASCRIPT)
}

pub fn is_binary(path: &Path) -> bool {
    starts_with(path, b"\x7fELF")
}

pub fn is_code(path: &Path) -> bool {
    is_javascript(path)
        || has_extension(path, OTHER_CODE)
        || path.extension().is_none() && (starts_with(path, b"#!") || is_binary(path))
}

/// A link to a log would make it read-only, where the run could have written one of its own.
pub fn is_log(path: &Path) -> bool {
    has_extension(path, LOGS)
}

/// Whether an import of its directory runs the file.
pub fn opens_package(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| stem == "__init__" || stem == "index")
}

/// The rest of a path that starts at HOME.
pub fn under_home(path: &str) -> Option<&str> {
    let rest = ["~/", "$HOME/", "${HOME}/"].iter().find_map(|start| path.strip_prefix(start))?;
    Some(rest.trim_start_matches('/'))
}

fn code_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.starts_with('#') && !line.starts_with("//"))
}

/// Each word that could be a file's name, and each part of it that could be a module's.
pub fn words(text: &str) -> BTreeSet<&str> {
    let is_separator = |c: char| !c.is_alphanumeric() && !"._-".contains(c);
    let names = code_lines(text).flat_map(|line| line.split(is_separator));
    names.flat_map(|name| name.split('.').chain([name])).collect()
}

/// The top-level names that Python's `import` statements ask for.
pub fn python_modules(text: &str) -> Vec<&str> {
    let mut modules = Vec::new();
    for line in code_lines(text) {
        if let Some(names) = line.strip_prefix("import ").or(line.strip_prefix("from ")) {
            let is_end = |c: char| !c.is_alphanumeric() && c != '_';
            let names = names.split(" import ").next().unwrap_or_default().split(',');
            modules.extend(names.filter_map(|name| name.trim().split(is_end).next()));
        }
    }
    modules.retain(|module| !module.is_empty());
    modules
}

/// The paths that start at HOME, at the root or with a dot.
pub fn paths(text: &str) -> Vec<Mention<'_>> {
    let is_separator = |c: char| c.is_whitespace() || "\"'`()[],;=|&<>:".contains(c);
    let mut found = Vec::new();
    for line in code_lines(text) {
        let mut previous = "";
        for word in line.split(is_separator).filter(|word| !word.is_empty()) {
            let is_path = under_home(word).is_some()
                || ["/", "./", "../"].iter().any(|start| word.starts_with(start));
            if is_path {
                found.push(Mention { path: word, is_sourced: matches!(previous, "source" | ".") });
            }
            previous = word;
        }
    }
    found
}

/// Each `@PATH` outside Markdown's code blocks and spans.
pub fn imports(text: &str) -> Vec<&str> {
    let (mut found, mut is_fenced) = (Vec::new(), false);
    for line in text.lines().map(str::trim_start) {
        if line.starts_with("```") || line.starts_with("~~~") {
            is_fenced = !is_fenced;
        } else if !is_fenced {
            let words = line.split('`').step_by(2).flat_map(str::split_whitespace);
            let paths = words.filter_map(|word| word.trim_matches('*').strip_prefix('@'));
            found.extend(paths.filter_map(|path| path.split('#').next()));
        }
    }
    found.retain(|path| !path.is_empty());
    found
}
