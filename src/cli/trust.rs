//! `trust`: shows what waits for the user's word in a workspace, and accepts it.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::args::refuse_inside_run;
use super::output;
use crate::error::{Context, Result};
use crate::plan::config::project::{self, Place};
use crate::plan::git::accepted;
use crate::plan::host::Host;
use crate::plan::trusted::{Item, Trusted};
use crate::session::waiting;

#[derive(clap::Args)]
pub struct Trust {
    /// Take back all that was accepted in this workspace, and drop what is waiting
    #[arg(long)]
    revoke: bool,
    /// Accept all that is waiting, with no questions
    #[arg(short, long)]
    yes: bool,
    /// The workspace [default: the current directory]
    #[arg(short = 'C', value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Print JSON, and ask nothing
    #[arg(long)]
    json: bool,
}

impl Trust {
    pub fn execute(self, host: &Host) -> Result<()> {
        refuse_inside_run("trust", host)?;
        let (state_dir, workspace) = (&host.state_dir, host.workspace(self.workspace.as_deref())?);
        if self.revoke {
            let mut revoked = waiting::revoke(state_dir, &workspace)?;
            for dir in project::dirs(&workspace) {
                for dir in [dir.to_owned()].into_iter().chain(project::twin(dir, host)) {
                    revoked.extend(waiting::revoke_project_file(state_dir, &dir)?);
                }
            }
            return self.report(&Trusted::default(), &revoked);
        }
        let mut trusted = gather(&workspace, host)?;
        let can_ask = !self.json && io::stdin().is_terminal() && io::stderr().is_terminal();
        if !trusted.waiting.is_empty() && (self.yes || can_ask) {
            let (accepted, declined) =
                if self.yes { (trusted.waiting, Vec::new()) } else { ask(trusted.waiting)? };
            waiting::decide(state_dir, &workspace, &accepted, &declined)?;
            trusted = gather(&workspace, host)?;
            let is_done = |item: &Item| matches!(item, Item::DisplacedRules(_));
            trusted.accepted.extend(accepted.into_iter().filter(is_done));
        }
        self.report(&trusted, &[])
    }

    fn report(&self, Trusted { waiting, accepted }: &Trusted, revoked: &[Item]) -> Result<()> {
        let lists = [("accepted", &accepted[..]), ("waiting", waiting), ("revoked", revoked)];
        if self.json {
            let entry = |item: &Item| {
                let mut entry = json!(item);
                entry["description"] = item.describe().into();
                entry
            };
            let list =
                |(name, items): (_, &[Item])| (name, items.iter().map(entry).collect::<Value>());
            return output::json(&lists.into_iter().map(list).collect::<Value>());
        }
        let mut lines = Vec::new();
        for (name, items) in lists {
            for item in items {
                lines.push(format!("{name:<10}{}", item.describe()));
                lines.extend(item.details().iter().map(|line| format!("{:<12}{line}", "")));
            }
        }
        if lines.is_empty() {
            lines.push("Nothing is waiting or accepted in this workspace.".into());
        } else if !waiting.is_empty() {
            lines.push("`stockade trust --yes` accepts all that is waiting.".into());
        }
        output::lines(lines)
    }
}

/// All that concerns runs in the workspace. Remotes and project files are looked at as they are now.
fn gather(workspace: &Path, host: &Host) -> Result<Trusted> {
    let mut trusted = Trusted::read(&host.state_dir, workspace)?;
    trusted.waiting.extend(accepted::waiting(workspace, &host.state_dir));
    trusted.accepted.retain(|item| !waiting::is_project_file(item));
    for dir in project::dirs(workspace) {
        let place = Place::read(dir, host)?;
        let is_accepted = place.current.as_ref().is_some_and(|it| it.accepted_in.is_some());
        let list = if is_accepted { &mut trusted.accepted } else { &mut trusted.waiting };
        list.extend(place.current_item());
        trusted.waiting.extend(place.displaced_items());
    }
    Ok(trusted)
}

/// Returns the accepted items and the declined. One that gets neither answer goes on waiting.
fn ask(waiting: Vec<Item>) -> Result<(Vec<Item>, Vec<Item>)> {
    output::note(["An agent could have made these up. Accept only those that you meant."]);
    let (mut accepted, mut declined) = (Vec::new(), Vec::new());
    for item in waiting {
        output::note([item.describe()]);
        output::note(item.details().iter().map(|line| format!("    {line}")));
        let _ = write!(io::stderr(), "  Accept? [y/n] ");
        let mut answer = String::new();
        if io::stdin().read_line(&mut answer).step("read your answer")? == 0 {
            break;
        }
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => accepted.push(item),
            "n" | "no" => declined.push(item),
            _ => {}
        }
    }
    Ok((accepted, declined))
}
