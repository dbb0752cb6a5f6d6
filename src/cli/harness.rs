//! `harness list`, `show`, `check` and `verify`.

mod judge;
mod trial;
mod verify;

use std::ffi::OsString;

use serde_json::json;

use super::output;
use crate::error::{Code, Result};
use crate::harness::{conformance, problems};
use crate::plan::host::Host;

#[derive(clap::Subcommand)]
pub enum Harness {
    /// List the harnesses that can be chosen by name
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a harness's contract
    Show(Choice),
    /// Report every problem in a harness contract
    Check(Choice),
    /// Run the installed CLI against a scripted model, and write a conformance receipt
    Verify(verify::Verify),
}

#[derive(clap::Args)]
pub struct Choice {
    /// A harness's name, or a TOML or JSON file
    #[arg(value_name = "NAME|FILE")]
    harness: OsString,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Harness {
    pub fn execute(self, host: &Host) -> Result<()> {
        match self {
            Self::List { json } => list(json, host),
            Self::Show(Choice { harness, json: true }) => {
                output::json(&host.catalog().load(&harness)?)
            }
            Self::Show(Choice { harness, json: false }) => {
                host.catalog().load(&harness)?;
                output::lines(host.catalog().source(&harness)?.0.lines())
            }
            Self::Check(choice) => check(&choice, host),
            Self::Verify(verify) => verify.execute(host),
        }
    }
}

#[derive(serde::Serialize)]
struct Row {
    name: String,
    formats: Vec<String>,
    cli_version: String,
    conformance: &'static str,
    verified_versions: Vec<String>,
}

fn list(json: bool, host: &Host) -> Result<()> {
    let catalog = host.catalog();
    let loaded = catalog.names().into_iter().filter_map(|name| {
        let harness =
            catalog.load(name.as_ref()).inspect_err(|error| output::warning(&error.message));
        let harness = harness.ok()?;
        let versions = conformance::covered_versions(&harness, &host.config_dir);
        Some(Row {
            name,
            formats: harness.formats().into_iter().map(Into::into).collect(),
            conformance: conformance::label(!versions.is_empty()),
            verified_versions: versions,
            cli_version: harness.cli_version,
        })
    });
    if json {
        return output::json(&loaded.collect::<Vec<_>>());
    }
    let mut rows =
        vec![["NAME", "CLI VERSION", "CONFORMANCE", "FORMATS"].map(String::from).to_vec()];
    rows.extend(loaded.map(|row| {
        let versions = Some(row.verified_versions.join(", ")).filter(|it| !it.is_empty());
        vec![
            row.name,
            versions.unwrap_or(row.cli_version),
            row.conformance.into(),
            row.formats.join(", "),
        ]
    }));
    output::table(&rows)
}

fn check(choice: &Choice, host: &Host) -> Result<()> {
    let found = match host.catalog().parse(&choice.harness) {
        Ok(harness) => problems(&harness),
        Err(error) if choice.json && error.code == Code::InvalidHarnessContract => {
            vec![error.message]
        }
        Err(error) => return Err(error),
    };
    let name = choice.harness.display();
    if choice.json {
        output::json(&json!({"valid": found.is_empty(), "problems": found}))?;
    } else if found.is_empty() {
        output::lines([format!("{name} is valid")])?;
    }
    match found.len() {
        0 => Ok(()),
        count => {
            let what = format!("{name} has {count} problem{}", if count == 1 { "" } else { "s" });
            Err(Code::InvalidHarnessContract.error(what, found.join("\n")))
        }
    }
}
