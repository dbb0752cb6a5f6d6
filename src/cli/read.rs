//! `read`: the figures in a CLI's existing session stores.

use std::ffi::OsString;
use std::path::PathBuf;

use super::{output, summary};
use crate::error::{Code, Result};
use crate::files::dir::Dir;
use crate::plan::carry;
use crate::plan::host::Host;
use crate::text::name_of;
use crate::transcript::scan::{NativeSession, Stores};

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
        let place = |root: &_| {
            self.home
                .as_ref()
                .map_or_else(|| carry::original(&harness, host, root), |home| home.join(root))
        };
        let scan = Stores::new(&harness, |root| Dir::open(&place(root))).scan();
        if self.json {
            return output::json(&scan);
        }
        let heading = ["NATIVE ID", "ENDING", "TOKENS", "TOOL CALLS", "EVIDENCE", "MODELS"]
            .map(String::from)
            .to_vec();
        output::table(
            &[heading].into_iter().chain(scan.sessions.iter().map(cells)).collect::<Vec<_>>(),
        )?;
        let of_sessions = scan.sessions.iter().flat_map(|session| &session.figures.evidence);
        for problem in of_sessions.flat_map(|evidence| &evidence.problems).chain(&scan.problems) {
            if problem.file.is_some() {
                output::warning(&summary::problem(problem));
            }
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
