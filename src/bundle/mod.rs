//! Bundles: a session's evidence in one file, for another machine. One that is read is hostile input.

pub mod archive;
mod gather;
pub mod import;
mod manifest;
pub mod verify;

use std::fmt::Display;
use std::io::Write;

use crate::error::{Code, Error, Result};
use crate::session::Session;

/// How much a bundle may hold once unpacked, unless the user says otherwise.
pub const MAX_SIZE: &str = "4G";

/// Writes every ended run of `session`.
pub fn write(session: &Session, redacted: bool, out: &mut dyn Write) -> Result<()> {
    let gathered = gather::gather(session, redacted)?;
    archive::pack(&gathered.manifest, |entry| gathered.content(entry), out).map_err(|error| {
        Code::StoreFailure
            .error(format!("cannot write the bundle: {error}"), "Check where it goes.")
    })
}

fn invalid(why: impl Display) -> Error {
    Code::InvalidBundle.error(crate::text::clip(&why.to_string(), 500), "Export the session again.")
}
