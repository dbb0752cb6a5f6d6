//! The fuzz targets' way in. It exists only under `cargo fuzz`, and each `check` panics on a finding.
#![allow(missing_docs)]

#[path = "../fuzz/checks/bundles.rs"]
pub mod bundles;
#[path = "../fuzz/checks/contracts.rs"]
pub mod contracts;
#[path = "../fuzz/checks/globs.rs"]
pub mod globs;
#[path = "../fuzz/checks/readers.rs"]
pub mod readers;
#[path = "../fuzz/checks/redaction.rs"]
pub mod redaction;
#[path = "../fuzz/checks/streams.rs"]
pub mod streams;

/// An input's first line says how the rest is to be taken.
fn heading(data: &[u8]) -> Option<(&str, &[u8])> {
    let end = memchr::memchr(b'\n', data)?;
    Some((str::from_utf8(&data[..end]).ok()?, &data[end + 1..]))
}
