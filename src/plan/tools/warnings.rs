//! What the launch says of a tool that the project uses, where the tool cannot work as it does bare.
//! The agent can write the files that decide this, so they lead to words and never to a grant.

use std::path::{Path, PathBuf};

use super::definition::{Sign, Tool, Warning};
use super::planner::{Pending, Planner};
use crate::input;
use crate::plan::not_carried::NotCarried;
use crate::text::shell_quote;

pub fn find(planner: &mut Planner, tool: &Tool) {
    for warning in &tool.warnings {
        if let Some(pending) = pending(planner, tool, warning) {
            planner.setup.pending.push(pending);
        }
    }
}

fn pending(planner: &Planner, tool: &Tool, warning: &Warning) -> Option<Pending> {
    let holds = |sign: &Sign| place_of(planner, tool, sign).is_some();
    let path = warning.when.iter().find_map(|sign| place_of(planner, tool, sign))?;
    let is_used = warning.project.is_empty() || warning.project.iter().any(holds);
    if !is_used || warning.unless.iter().any(holds) || planner.installed(tool).is_none() {
        return None;
    }
    let fill = |text: &str| text.replace("{path}", &shell_quote(&path.to_string_lossy()));
    let omitted = NotCarried::new(fill(&warning.what), fill(&warning.why), fill(&warning.remedy));
    Some(Pending { omitted, unless_writable: warning.unless_writable.then_some(path) })
}

/// The path that a sign is about. `None` if the sign does not hold.
fn place_of(planner: &Planner, tool: &Tool, sign: &Sign) -> Option<PathBuf> {
    let trust = planner.run.trust;
    let has = |file: &Path, text: &Option<String>| match text {
        None => file.exists(),
        Some(text) => {
            let content = trust.follow(file).and_then(|real| input::read_regular(&real));
            content.is_some_and(|content| content.contains(text))
        }
    };
    match sign {
        Sign::File { name, holds } => {
            let file = trust.host.base(trust.workspace).absolute(name);
            has(&file, holds).then_some(file)
        }
        Sign::Above { name, holds } => {
            // Advice to grant the whole of HOME or /tmp would be bad advice.
            let mut dirs = trust.workspace.ancestors().skip(1).filter(|dir| !trust.is_shared(dir));
            dirs.find(|dir| has(&dir.join(name), holds)).map(Path::to_owned)
        }
        Sign::Variable { name } => trust.host.var(name).map(PathBuf::from),
        Sign::Install {} => planner.first_installs.get(&tool.name).cloned(),
    }
}
