//! `allow`: widens a live run from outside, or the session's next.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use super::args::{Target, redactor_for, refuse_inside_run};
use super::output;
use crate::error::{Code, Context, Result};
use crate::plan::allowance::Allowance;
use crate::plan::asked::Asked;
use crate::plan::host::Host;
use crate::plan::options::Request;
use crate::plan::policy::WrittenService;
use crate::run::advice::{self, Advice, Adviser};
use crate::run::allow::{Latest, Outcome, save_only};
use crate::service::preview::plan_of;
use crate::text::{name_of, printable};

#[derive(clap::Args)]
pub struct Allow {
    #[command(flatten)]
    target: Target,
    /// Add a host to the run's allowlist
    #[arg(long, alias = "allow-host", value_name = "HOST[:PORT]")]
    host: Vec<String>,
    /// Allow a service of this host's
    #[arg(long, alias = "allow-local", value_name = "[ADDRESS:]PORT")]
    local: Vec<String>,
    /// Allow writes to PATH, and lift a default protection that covers it
    #[arg(short, long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Allow reads of PATH
    #[arg(short, long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Allow pushes to the matching branches
    #[arg(long, alias = "allow-push", value_name = "GLOB")]
    push: Vec<String>,
    /// Keep these rules for every later run in the workspace
    #[arg(long)]
    save: bool,
    /// Print JSON, and ask nothing
    #[arg(long)]
    json: bool,
}

impl Allow {
    pub fn execute(self, host: &Host) -> Result<()> {
        refuse_inside_run("allow", host)?;
        let local = self.local.into_iter().map(WrittenService::Text).collect();
        let mut asked =
            Asked { host: self.host, local, write: self.write, read: self.read, push: self.push };
        let only_saves = self.save && self.target.session.is_none() && !asked.is_empty();
        let latest = match self.target.find(host) {
            Err(error) if error.code == Code::SessionNotFound && only_saves => {
                let request = Request { workspace: self.target.workspace, ..Request::default() };
                let outcome = save_only(asked, &plan_of(request, host)?.0, host)?;
                return output::either(self.json, &outcome, &list(&outcome));
            }
            found => found.and_then(|(session, state)| Latest::of(session, &state))?,
        };
        if asked.is_empty() {
            if self.json || !io::stdin().is_terminal() || !io::stderr().is_terminal() {
                return Err(Code::InvalidArguments.error(
                    "no rule was named, and there is no terminal to ask on",
                    "Add --host, --local, --write, --read or --push. `stockade suggest` lists the refusals.",
                ));
            }
            asked = ask(&latest, host)?;
        }
        let outcome = latest.allow(asked, self.save, host)?;
        output::either(self.json, &outcome, &describe(&outcome, &latest))
    }
}

/// Goes through the refusals that a rule would lift, and returns the rules that the user chose.
fn ask(latest: &Latest, host: &Host) -> Result<Asked> {
    let Latest { session, run, record } = latest;
    let mut open = (Adviser { record, host }).advise(advice::refusals_so_far(run, record)?);
    let given = session.allowed_after(None)?;
    open.retain(|advice| !advice.rules.iter().all(|it| given.iter().any(|old| old.rule == *it)));
    let (mut chosen, mut seen) = (Asked::default(), Vec::<&[Allowance]>::new());
    if !open.is_empty() {
        output::note([
            "The agent chose these paths and hosts. Allow only those that you understand.",
        ]);
    }
    let redactor = redactor_for(session);
    for Advice { denial, why, rules, .. } in &open {
        if seen.contains(&&rules[..]) {
            continue;
        }
        seen.push(rules);
        let what =
            format!("refused {} {}: {why}", name_of(&denial.operation), denial.target.display());
        output::note([redactor.text(&what)]);
        let names: Vec<_> = rules.iter().map(ToString::to_string).collect();
        let question = printable(&redactor.text(&names.join(" and ")));
        let _ = write!(io::stderr(), "  Allow {question}? [y/n/q] ");
        let mut answer = String::new();
        let length = io::stdin().read_line(&mut answer).step("read your answer")?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => rules.iter().for_each(|rule| chosen.add(rule)),
            "q" | "quit" => break,
            _ if length == 0 => break,
            _ => {}
        }
    }
    Ok(chosen)
}

fn list(Outcome { applied, at_next_run, already_allowed, saved, .. }: &Outcome) -> Vec<String> {
    let mut lines = Vec::new();
    for (label, rules) in [
        ("allowed now", applied),
        ("at next run", at_next_run),
        ("allowed before", already_allowed),
        ("saved", saved),
    ] {
        lines.extend(rules.iter().map(|rule| format!("{label:<16}{rule}")));
    }
    lines
}

fn describe(outcome: &Outcome, latest: &Latest) -> Vec<String> {
    let Outcome { at_next_run, suspended, .. } = outcome;
    let mut lines = list(outcome);
    let resume = format!("`stockade resume {}`", latest.session.id.short());
    if lines.is_empty() {
        lines.push("Nothing was allowed.".into());
    } else if *suspended {
        lines.push(
            "The run is suspended. It takes what it can of these as soon as it goes on.".into(),
        );
    } else if !at_next_run.is_empty() && latest.session.has_ended(&latest.run) {
        lines.push(format!("The run has ended. {resume} starts the next."));
    } else if !at_next_run.is_empty() {
        lines.push(format!(
            "The run's rules for these were fixed at its start. End it, and go on with {resume}."
        ));
    }
    lines
}
