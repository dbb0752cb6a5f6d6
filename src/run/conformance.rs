//! Whether a conformance receipt covers the CLI of a run.

use std::process::Command;

use super::Job;
use crate::error::{Code, Result};
use crate::harness::{Harness, argv, version};
use crate::plan::enforcement::Mode;
use crate::plan::host::Host;
use crate::text::name_of;

impl Job {
    pub fn require_conformance(&mut self, host: &Host) -> Result<()> {
        let missing = |what: &str, remedy: &str| {
            Code::HarnessConformanceMissing
                .error(format!("no conformance receipt covers {what}"), remedy)
        };
        let Some(harness) = self.harness() else {
            return Err(missing("a command with no harness", "Leave out --require-conformance."));
        };
        let (name, coverage) = (&harness.name, &self.plan.native.coverage);
        let remedy =
            format!("Run `stockade harness verify {name}`, or leave out --require-conformance.");
        if coverage.versions.is_empty() {
            return Err(missing(&format!("{name} under this contract"), &remedy));
        }
        match self.ask_version(harness, host)? {
            Some(found) if coverage.covers(&found) => {
                self.plan.native.coverage.reported = Some(found);
                Ok(())
            }
            Some(found) => Err(missing(
                &format!("{name} {found}, only {}", coverage.versions.join(", ")),
                &remedy,
            )),
            None => {
                Err(missing(&format!("this {name}, whose `--version` gave no version"), &remedy))
            }
        }
    }

    /// With this run's user, PATH and reads, and with no key, write or network.
    fn ask_version(&self, harness: &Harness, host: &Host) -> Result<Option<String>> {
        let launch = &self.plan.launch;
        let mut run = Command::new("/proc/self/exe");
        run.env_clear().envs(&host.env).envs(launch.env.get_key_value("PATH"));
        run.current_dir(&launch.workspace);
        run.args(["run", "--no-config", "--enforcement", &name_of(&launch.enforcement.mode)]);
        if launch.enforcement.mode == Mode::Full {
            run.args(["--network", "none"]);
        }
        if let Some(user) = launch.user {
            run.args(["--user", &format!("{}:{}", user.uid, user.gid)]);
        }
        for grant in self.options.rules().contract.grants.iter().filter(|it| it.path.exists()) {
            run.arg("--read").arg(&grant.path);
        }
        let program = &launch.argv[..argv::program_len(harness, &launch.argv)];
        version::ask(run, program)
    }
}
