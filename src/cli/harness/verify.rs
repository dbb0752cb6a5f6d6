//! `harness verify`: takes the installed CLI through each step, and writes a conformance receipt.

use std::ffi::OsString;
use std::path::PathBuf;

use super::judge::Judge;
use super::trial::{Trial, World};
use crate::cli::output;
use crate::error::{Code, Context, Result};
use crate::harness::Harness;
use crate::harness::conformance::{Conformance, Outcome, Status};
use crate::harness::verify::Step;
use crate::plan::host::Host;
use crate::service::output_file::OutputFile;
use crate::session::stored;
use crate::text::name_of;

#[derive(clap::Args)]
pub struct Verify {
    /// A harness's name, or a TOML or JSON file
    #[arg(value_name = "NAME|FILE")]
    harness: OsString,
    /// Write the conformance receipt to FILE [default: where later runs find it]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn execute(self, host: &Host) -> Result<()> {
        let harness = host.catalog().load(&self.harness)?;
        let name = &harness.name;
        if harness.verify.args.is_empty() {
            return Err(Code::InvalidHarnessContract.error(
                format!("the contract of {name} does not say how to point it at a scripted model"),
                "Add a [verify] table; `stockade harness show pi` has one.",
            ));
        }
        let file = host.catalog().file_of(&self.harness).map(|file| host.cwd.join(file));
        let world = World::new(&harness, file.unwrap_or(self.harness.into()), host)?;
        let claim = |path: &PathBuf| OutputFile::claim("--output", path, &host.cwd, host);
        let cli_version = world.version()?.ok_or_else(|| {
            Code::HarnessConformanceMissing.error(
                format!("`--version` gave no version for {name}"),
                format!(
                    "See why with `stockade run --harness none --network none -- {name} --version`."
                ),
            )
        })?;
        let chosen = self.output.as_ref().map(claim).transpose()?;
        let receipt = Conformance {
            version: 1,
            harness: name.clone(),
            contract: harness.digest.clone(),
            steps: take_steps(&world, &harness, &cli_version)?,
            cli_version,
            verified_at: format!("{:.0}", jiff::Timestamp::now()),
        };
        let place = self.output.unwrap_or_else(|| receipt.place(&host.config_dir));
        let json = stored::to_json(&receipt).store("write", &place)?;
        match chosen {
            Some(file) => drop(file.write(&json)?),
            None => {
                stored::make_dirs(place.parent().unwrap_or(&place))?;
                stored::write_bytes(&place, json.as_bytes())?;
            }
        }
        let subject = format!("{name} {}", receipt.cli_version);
        if self.json {
            output::json_text(&json)?;
        } else {
            output::lines(receipt.steps.iter().flat_map(describe))?;
            output::lines([format!("the receipt for {subject} is in {}", place.display())])?;
        }
        receipt.holds_for(&harness).then_some(()).ok_or_else(|| {
            Code::HarnessConformanceMissing.error(
                format!("{subject} does not keep its contract"),
                format!("The contract was written for {}.", harness.cli_version),
            )
        })
    }
}

fn take_steps(world: &World, harness: &Harness, version: &str) -> Result<Vec<Outcome>> {
    let (mut outcomes, mut first) = (Vec::new(), None::<Trial>);
    for step in Step::ALL {
        if harness.verify.needs_account.contains(&step) {
            let reason = Some("it needs an account with the vendor".into());
            outcomes.push(Outcome { step, status: Status::NotRun, reason, checks: Vec::new() });
            continue;
        }
        let trial = world.run(step)?;
        let earlier = if step == Step::Resume { first.as_ref() } else { None };
        let checks = Judge { harness, version, step, earlier }.checks(&trial);
        let status = if checks.iter().all(|it| it.ok) { Status::Passed } else { Status::Failed };
        if status == Status::Failed {
            output::note(trial.output.iter().map(|line| format!("{}: {line}", name_of(&step))));
        }
        outcomes.push(Outcome { step, status, reason: None, checks });
        first.get_or_insert(trial);
    }
    Ok(outcomes)
}

fn describe(outcome: &Outcome) -> Vec<String> {
    let reason = outcome.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
    let heading = format!("{:16}{}{reason}", name_of(&outcome.step), name_of(&outcome.status));
    let failed = outcome.checks.iter().filter(|check| !check.ok);
    [heading].into_iter().chain(failed.map(|it| format!("  {}: {}", it.name, it.found))).collect()
}
