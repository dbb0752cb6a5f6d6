//! `verify`.

use crate::error::{Code, Result};
use crate::plan::host::Host;

#[derive(clap::Args)]
pub struct Verify {}

impl Verify {
    pub fn execute(self, _host: &Host) -> Result<u8> {
        Err(Code::InvalidArguments.error("`verify` is not built yet", ""))
    }
}
