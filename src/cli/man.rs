//! `man`.

use crate::error::{Code, Result};

#[derive(clap::Args)]
pub struct Man {}

impl Man {
    pub fn execute(self) -> Result<()> {
        Err(Code::InvalidArguments.error("`man` is not built yet", ""))
    }
}
