//! `completions`.

use crate::error::{Code, Result};

#[derive(clap::Args)]
pub struct Completions {}

impl Completions {
    pub fn execute(self) -> Result<()> {
        Err(Code::InvalidArguments.error("`completions` is not built yet", ""))
    }
}
