//! The keeper stays small enough to audit. That includes every crate that is linked into it.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

const MAX_LINES: usize = 9000;
const DIRECT: [&str; 7] = ["caps", "humantime", "landlock", "libc", "nix", "serde", "serde_json"];
const INDIRECT: [&str; 9] = [
    "bitflags",
    "cfg-if",
    "enumflags2",
    "itoa",
    "memchr",
    "memoffset",
    "serde_core",
    "thiserror",
    "zmij",
];

/// The crates that the keeper links, down to this depth. Macros run only in the compiler.
fn linked(depth: &str) -> BTreeSet<String> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--locked", "--offline", "--package", env!("CARGO_PKG_NAME")])
        .args(["--edges", "normal,no-proc-macro", "--prefix", "none", "--depth", depth])
        .output()
        .expect("cargo runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let listing = String::from_utf8_lossy(&output.stdout);
    listing.lines().skip(1).filter_map(|line| line.split(' ').next()).map(Into::into).collect()
}

#[test]
fn the_keeper_links_only_the_listed_crates() {
    assert_eq!(linked("1"), DIRECT.map(String::from).into());
    assert_eq!(linked("99"), DIRECT.into_iter().chain(INDIRECT).map(String::from).collect());
}

/// With comments and blank lines, and without unit tests.
fn lines_under(path: &Path) -> usize {
    if let Ok(entries) = path.read_dir() {
        return entries.flatten().map(|entry| lines_under(&entry.path())).sum();
    }
    let source = std::fs::read_to_string(path).expect("a source file is text");
    source.lines().take_while(|line| *line != "#[cfg(test)]").count()
}

#[test]
fn the_keeper_can_be_read_in_a_day() {
    let lines = lines_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!((1..MAX_LINES).contains(&lines), "{lines} lines: move work to the supervisor");
}
