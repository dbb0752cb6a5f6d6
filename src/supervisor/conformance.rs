//! Whether a conformance receipt covers the CLI of a run.

use super::Job;
use crate::error::{Code, Result};
use crate::plan::host::Host;

impl Job {
    pub fn require_conformance(&self, _host: &Host) -> Result<()> {
        let name = self.harness().map_or("a command with no harness", |harness| &harness.name);
        let what = format!("no conformance receipt covers {name}");
        Err(Code::HarnessConformanceMissing.error(what, "Leave out --require-conformance."))
    }
}
