//! Bundles: a session's evidence in one file, for another machine.

use std::io::Write;

use crate::error::{Code, Result};
use crate::session::Session;

/// Writes every ended run of `session`.
pub fn write(_session: &Session, _redacted: bool, _out: &mut dyn Write) -> Result<()> {
    Err(Code::InvalidArguments.error("bundles are not built yet", ""))
}
