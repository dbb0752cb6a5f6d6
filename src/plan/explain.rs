//! Answers, from a Plan, what a run could do with a path and what would allow the rest.
//! Unless a run traces its reads, this is the only account of those that are refused.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Launch;
use super::enforcement::{Enforcement, Gap};
use super::host::Host;
use super::protections::config_places;
use crate::contract::checked::{Role, Roles, View};
use crate::contract::path::covers;
use crate::contract::shared_tmp::SharedDir;
use crate::contract::{Access, Contract, Protection, Source};
use crate::error::Result;
use crate::os_text;
use crate::text::{name_of, shell_quote};
use stockade_keeper::rules::{Region, TERMINALS};

#[derive(Serialize)]
pub struct Answer {
    /// The real location.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub read: bool,
    /// Whether a file there can be written and remain, or, for a directory, any file in it.
    pub write: bool,
    pub rule: String,
    /// The narrowest flags that would allow what is refused, if any would.
    pub read_flag: Option<String>,
    pub write_flag: Option<String>,
}

/// What a run is held to.
pub struct Terms<'a> {
    pub workspace: &'a Path,
    pub contract: &'a Contract,
    pub enforcement: &'a Enforcement,
}

impl Launch {
    pub fn terms(&self) -> Terms<'_> {
        Terms {
            workspace: &self.workspace,
            contract: &self.contract,
            enforcement: &self.enforcement,
        }
    }
}

pub fn explain(launch: &Terms, path: &Path, host: &Host) -> Result<Answer> {
    let base = host.base(launch.workspace);
    let path = base.resolve(&launch.contract.unalias(&base.absolute(path)), "the path")?.real;
    if let Some(hiding) = launch.contract.hiding_of(&path) {
        let rule = format!("hidden: {} ({})", hiding.path.display(), hiding.source.label());
        let (read_flag, write_flag) = (None, None);
        return Ok(Answer { path, read: false, write: false, rule, read_flag, write_flag });
    }
    let free_name = free_shared_name(launch.contract, &path);
    if let Some(Ok(dir)) = free_name {
        let fate = if dir.is_memory { "removed" } else { "moved to the session" };
        let rule =
            format!("a new name of the run's own in {}, {fate} at its end", dir.path.display());
        let (read_flag, write_flag) = (None, None);
        return Ok(Answer { path, read: true, write: true, rule, read_flag, write_flag });
    }
    let mut contract = launch.contract.clone();
    if !launch.enforcement.enforces(Gap::ProtectedPaths) {
        contract.protected.clear();
    } else {
        contract.protected.extend(checked_by_name(&contract, &path, launch.workspace));
    }
    // Git may write a checked path, and no other program may.
    let checked = std::mem::take(&mut contract.checks.paths);
    if launch.enforcement.enforces(Gap::OtherTerminals) {
        contract.grants.retain(|grant| grant.path != Path::new(TERMINALS));
    }
    let rules = contract.rules();
    let (grant, region) = (contract.grant_for(&path), rules.region(&path));
    let is_state = covers(&host.state_dir, &path) && grant.is_none();
    let confined = launch.enforcement.enforces(Gap::FileWrites);
    let read = !confined || grant.is_some();
    let write = !confined
        || match region {
            Region::Markdown => rules.keeps_file(&path) && !path.is_dir(),
            region => region > Region::Markdown,
        };
    let rule = match (contract.protection_of(&path), grant) {
        _ if !confined => "nothing is enforced".into(),
        (Some(rule), _) => {
            let is_checked =
                checked.contains(&rule.path) || !launch.contract.protected.contains(rule);
            let but = if is_checked { "; git's own changes are checked" } else { "" };
            format!("protected: {} ({}){but}", rule.path.display(), rule.source.label())
        }
        _ if is_state => "stockade's state directory".into(),
        (_, Some(grant)) => {
            let kind = if grant.access == Access::Markdown {
                "Markdown only".into()
            } else {
                name_of(&grant.access)
            };
            format!("{kind}: {} ({})", grant.path.display(), grant.source.label())
        }
        (_, None) if contract.withholds(&path) => {
            "a system file that not every user may read".into()
        }
        (_, None) => match free_name {
            Some(Err(why)) => format!("outside every grant, and {why}"),
            _ => "outside every grant".into(),
        },
    };
    let mut answer = Answer { path, read, write, rule, read_flag: None, write_flag: None };
    if !read && !is_state {
        answer.read_flag = Some(flag("-r", &answer.path, launch.workspace));
    }
    if !write && !is_state {
        answer.write_flag = write_flag(&contract, &answer.path, launch.workspace, host);
    }
    Ok(answer)
}

/// If `path` would lie under a new name in /tmp or /dev/shm: whether the run may make that name.
fn free_shared_name<'a>(
    contract: &'a Contract,
    path: &Path,
) -> Option<std::result::Result<&'a SharedDir, &'static str>> {
    let (_, entry) = contract.shared_entry_of(path)?;
    let is_free =
        entry.symlink_metadata().is_err_and(|it| it.kind() == std::io::ErrorKind::NotFound);
    if is_free { Some(contract.check_shared_entry(entry)) } else { None }
}

/// The rule for a path that is not listed, and is protected for what it is called.
pub(super) fn checked_by_name(
    contract: &Contract,
    path: &Path,
    workspace: &Path,
) -> Option<Protection> {
    let is_writable = contract.grant_for(path).is_some_and(|grant| grant.writes());
    if !is_writable || contract.protection_of(path).is_some() {
        return None;
    }
    let path = match (Roles { contract, workspace }).of(path, &View::default())? {
        Role::DotGit if path.is_dir() => return None,
        Role::Settings { rule, .. } => rule,
        _ => path.to_owned(),
    };
    Some(Protection { path, source: Source::Default })
}

fn flag(name: &str, path: &Path, workspace: &Path) -> String {
    format!("{name} {}", shell_quote(&shortest(path, workspace).to_string_lossy()))
}

/// Whether a policy can hold `path` as it is.
pub fn can_be_named(path: &Path) -> bool {
    path.to_str()
        .is_some_and(|text| !text.contains(['*', '\\']) && !text.contains(char::is_control))
}

/// `path` as a flag or a policy would name it.
pub fn shortest(path: &Path, workspace: &Path) -> PathBuf {
    match path.strip_prefix(workspace) {
        Ok(inner) if inner.as_os_str().is_empty() => ".".into(),
        // These would be read as HOME and as another flag.
        Ok(inner) if inner.to_string_lossy().starts_with(['~', '-']) => Path::new(".").join(inner),
        Ok(inner) => inner.to_owned(),
        Err(_) => path.to_owned(),
    }
}

/// The narrowest flags that make `path` writable. None lifts a protection that the user asked for.
pub fn write_flag(
    contract: &Contract,
    path: &Path,
    workspace: &Path,
    host: &Host,
) -> Option<String> {
    if covers(&host.state_dir, path) || covers(path, &host.state_dir) || !path.is_absolute() {
        return None;
    }
    let is_config = config_places(workspace, host).iter().any(|place| covers(place, path));
    if is_config || contract.hiding_of(path).is_some() {
        return None;
    }
    let mut rest = contract.clone();
    rest.protected.extend(checked_by_name(contract, path, workspace));
    let mut flags = Vec::new();
    while let Some(rule) = rest.protection_of(path).cloned() {
        if rule.source.is_explicit() {
            return None;
        }
        flags.push(flag("--unprotect", &rule.path, workspace));
        rest.protected.retain(|other| *other != rule);
    }
    if !rest.rules().keeps_file(path) || flags.is_empty() {
        flags.push(flag("-w", path, workspace));
    }
    Some(flags.join(" "))
}
