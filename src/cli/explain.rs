//! `explain`: what a run with these options could do with each path.

use std::path::PathBuf;

use super::flags::Flags;
use super::output;
use crate::error::Result;
use crate::plan::explain::{self, Answer};
use crate::plan::host::Host;
use crate::service::preview::plan_of;

const BASIS: &str = "These answers are inferred from the plan. A receipt lists the refused writes that were observed.";

#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    flags: Flags,
    /// Paths, relative to the workspace
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (plan, warnings) = plan_of(self.flags.request(), host)?;
        for warning in &warnings {
            output::warning(warning);
        }
        let answers =
            self.paths.iter().map(|path| explain::explain(&plan.launch.terms(), path, host));
        let answers = answers.collect::<Result<Vec<_>>>()?;
        if self.json {
            output::json(&answers)
        } else {
            output::lines(answers.iter().flat_map(describe).chain([BASIS.into()]))
        }
    }
}

fn describe(answer: &Answer) -> [String; 4] {
    let yes_or_no = |allowed: bool, flag: &Option<String>| match (allowed, flag) {
        (true, _) => "yes".into(),
        (false, Some(flag)) => format!("no; allow it with {flag}"),
        (false, None) => "no".into(),
    };
    [
        answer.path.display().to_string(),
        format!("  read   {}", yes_or_no(answer.read, &answer.read_flag)),
        format!("  write  {}", yes_or_no(answer.write, &answer.write_flag)),
        format!("  rule   {}", answer.rule),
    ]
}
