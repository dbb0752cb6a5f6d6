//! `mcp`: one of the two tool sets, over standard input and output.

use std::sync::Arc;

use super::output;
use crate::error::{Code, Result};
use crate::plan::host::Host;
use crate::service::Service;
use crate::service::client::Client;
use crate::service::mcp::Server;
use crate::service::mcp::spill::Spills;
use crate::service::mcp::tools::Set;

#[derive(clap::Args)]
pub struct Mcp {
    /// Whose tools to serve
    #[arg(long)]
    tools: Set,
    /// Put a result of more bytes in a file [default: every result is inline]
    #[arg(long, value_name = "BYTES")]
    spill_over: Option<usize>,
    /// Print the manual's table of the tools, and serve nothing
    #[arg(long, hide = true)]
    list: bool,
}

impl Mcp {
    pub fn execute(self, host: &Host) -> Result<()> {
        if self.list {
            return output::lines(self.tools.table());
        }
        let service = Arc::new(Service::new(host)?);
        let client = match (self.tools, Client::holder(host)?) {
            (Set::Agent, Some(client)) => client,
            (Set::Operator, None) => Client::Operator(Arc::clone(&service)),
            (Set::Agent, None) => {
                let remedy = "Start the agent with `stockade run --mcp`, or set STOCKADE_SESSION and STOCKADE_TOKEN.";
                return Err(
                    Code::Unauthorized.error("the agent's tools need a session's token", remedy)
                );
            }
            (Set::Operator, Some(_)) => {
                return Err(Code::Unauthorized.error(
                    "a session's token does not reach the operator's tools",
                    "Run this outside any session.",
                ));
            }
        };
        // A run's TMPDIR is its own, and goes when the run does.
        let own = if host.var("STOCKADE_BIN").is_some() { host.dir("TMPDIR") } else { None };
        let key = host
            .var("STOCKADE_SESSION")
            .and_then(|it| it.to_str())
            .filter(|it| !it.contains(['/', '-']));
        let dir = own.unwrap_or(host.state_dir.clone()).join(crate::service::mcp::spill::DIR);
        let spills = self
            .spill_over
            .map(|bytes| Arc::new(Spills::open(dir, key.unwrap_or("operator"), bytes)));
        let (runs, written) = (service.runs.clone(), spills.clone());
        let finish = move || {
            if let Some(spills) = written {
                spills.release(None);
            }
            runs.stop_all();
        };
        let finish_early = finish.clone();
        super::on_signal(move |signal| {
            finish_early();
            std::process::exit(128 + signal as i32);
        })?;
        let served = Server { set: self.tools, client: client.into(), spills }.serve_stdio();
        finish();
        served
    }
}
