//! `schema`.

use crate::error::{Code, Result};

#[derive(clap::Args)]
pub struct Schema {}

impl Schema {
    pub fn execute(self) -> Result<()> {
        Err(Code::InvalidArguments.error("`schema` is not built yet", ""))
    }
}
