//! `diff`.

use crate::error::{Code, Result};
use crate::plan::host::Host;

#[derive(clap::Args)]
pub struct Diff {}

impl Diff {
    pub fn execute(self, _host: &Host) -> Result<()> {
        Err(Code::InvalidArguments.error("`diff` is not built yet", ""))
    }
}
