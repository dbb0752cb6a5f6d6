//! `undo`.

use crate::error::{Code, Result};
use crate::plan::host::Host;

#[derive(clap::Args)]
pub struct Undo {}

impl Undo {
    pub fn execute(self, _host: &Host) -> Result<()> {
        Err(Code::InvalidArguments.error("`undo` is not built yet", ""))
    }
}
