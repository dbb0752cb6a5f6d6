//! `read`: the figures in a CLI's existing session stores.

use std::ffi::OsString;
use std::path::PathBuf;

use super::{output, summary};
use crate::error::{Code, Result};
use crate::plan::carry;
use crate::plan::host::Host;
use crate::text::name_of;
use crate::transcript::places;
use crate::transcript::scan::NativeSession;

#[derive(clap::Args)]
pub struct Read {
    /// The CLI whose stores to read
    #[arg(long, value_name = "NAME|FILE")]
    harness: OsString,
    /// The HOME that holds them [default: yours]
    #[arg(long, value_name = "DIR")]
    home: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Read {
    pub fn execute(self, host: &Host) -> Result<()> {
        let harness = host.catalog().load(&self.harness)?;
        if let Some(home) = self.home.as_ref().filter(|home| !home.is_dir()) {
            let what = format!("--home: {} is not a directory", home.display());
            return Err(Code::InvalidArguments.error(what, "Name the HOME that the CLI ran with."));
        }
        let scan = match &self.home {
            Some(home) => places::scan(&harness, &|root| home.join(root), &|_| None),
            None => {
                let directory = |name: &str| host.var(name).map(|dir| host.cwd.join(dir));
                places::scan(&harness, &|root| carry::original(&harness, host, root), &directory)
            }
        };
        if self.json {
            return output::json(&scan);
        }
        let heading = ["NATIVE ID", "ENDING", "TOKENS", "TOOL CALLS", "EVIDENCE", "MODELS"]
            .map(String::from)
            .to_vec();
        output::table(
            &[heading].into_iter().chain(scan.sessions.iter().map(cells)).collect::<Vec<_>>(),
        )?;
        let evidence = || scan.sessions.iter().flat_map(|session| &session.figures.evidence);
        let problems = evidence().flat_map(|evidence| &evidence.problems).chain(&scan.problems);
        for cause in summary::causes(problems) {
            output::warning(&cause);
        }
        let omitted: u64 = evidence().map(|evidence| evidence.problems_omitted).sum();
        if omitted > 0 {
            output::warning(&format!("and {omitted} more problems of these kinds"));
        }
        output::lines([format!("total tokens: {}", summary::tokens(&scan.usage))])
    }
}

fn cells(session: &NativeSession) -> Vec<String> {
    let figures = &session.figures;
    let cells = [
        Some(session.native_session_id.clone()),
        Some(name_of(&session.ending.kind)),
        figures.usage.as_ref().map(summary::total),
        figures.tool_calls.map(|count| count.to_string()),
        figures.evidence.as_ref().map(|evidence| name_of(&evidence.status)),
        figures.models.as_deref().map(summary::model_names),
    ];
    cells.into_iter().map(|cell| cell.unwrap_or("unknown".into())).collect()
}
