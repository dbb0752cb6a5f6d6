//! `import`.

use crate::error::{Code, Result};
use crate::plan::host::Host;

#[derive(clap::Args)]
pub struct Import {}

impl Import {
    pub fn execute(self, _host: &Host) -> Result<()> {
        Err(Code::InvalidArguments.error("`import` is not built yet", ""))
    }
}
