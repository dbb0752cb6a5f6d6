//! `export`.

use crate::error::{Code, Result};
use crate::plan::host::Host;

#[derive(clap::Args)]
pub struct Export {}

impl Export {
    pub fn execute(self, _host: &Host) -> Result<()> {
        Err(Code::InvalidArguments.error("`export` is not built yet", ""))
    }
}
