//! Grants the directories that the user added with the CLI's own flag, such as `--add-dir`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::host::Host;
use super::not_carried::NotCarried;
use super::policy::Rules;
use super::trust::{Trust, refuse_planted};
use crate::contract::{Access, Grant, Source};
use crate::error::Result;
use crate::harness::Harness;
use crate::harness::invocation::Invocation;
use crate::text::shell_quote;

/// Each gets the access that the workspace has, so that a read-only policy stays read-only.
/// Returns those that are not granted.
pub fn grant(
    harness: Option<&Harness>,
    command: &[OsString],
    rules: &mut Rules,
    workspace: &Path,
    host: &Host,
) -> Result<Vec<NotCarried>> {
    let mut refused = Vec::new();
    let Some(harness) = harness else { return Ok(refused) };
    let access = rules.contract.grant_for(workspace).map_or(Access::Read, |grant| grant.access);
    let (base, has_json_contract) = (host.base(workspace), rules.has_json_contract());
    let trust = Trust::new(host, workspace, &rules.contract);
    for (flag, path) in named(harness, command, rules) {
        // A flag that takes a list may have swallowed the prompt. The CLI reports a missing directory.
        if path.as_os_str().is_empty() || !base.absolute(&path).is_dir() {
            continue;
        }
        let dir = base.grant(&path, &flag)?;
        refuse_planted(&base.absolute(&path), &flag, host)?;
        let what = format!("{flag} {}", path.display());
        let given = rules.contract.grant_for(&dir).map(|grant| grant.access);
        if given.is_some_and(|given| given >= access) {
            continue;
        } else if has_json_contract {
            let remedy = "Add it to the contract's `allowed_prefixes` or `read_roots`.";
            refused.push(NotCarried::new(
                what,
                "a write contract grants only what it lists",
                remedy,
            ));
        } else if trust.is_shared(&dir) {
            let option = if access == Access::Read { "-r" } else { "-w" };
            let remedy =
                format!("If you mean it, add `{option} {}`.", shell_quote(&dir.to_string_lossy()));
            refused.push(NotCarried::new(what, "it holds other programs' files", remedy));
        } else {
            rules.contract.grants.push(Grant::new(&dir, access, Source::Flag));
        }
    }
    Ok(refused)
}

/// Each directory in the arguments, with the flag that names it.
fn named(harness: &Harness, command: &[OsString], rules: &Rules) -> Vec<(String, PathBuf)> {
    let mut call = Invocation::new(harness, command);
    if let Some(from_policy) = rules.args.get(&harness.name) {
        call.args.push(&harness.syntax, from_policy);
    }
    let mut found = Vec::new();
    for item in call.args.items.iter().filter(|item| item.is_flag(&harness.workspace.add_flags)) {
        let flag = item.flag.clone().unwrap_or_default();
        for value in item.values() {
            let parts =
                value.as_bytes().split(|&byte| harness.workspace.adds_by_comma && byte == b',');
            found.extend(parts.map(|part| (flag.clone(), OsStr::from_bytes(part).into())));
        }
    }
    found
}
