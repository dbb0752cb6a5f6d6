//! The repository that the workspace belongs to: how much of it a run gets, and what it is told of the rest.

use std::path::{Path, PathBuf};

use super::git::around::{self, Around};
use super::git::outside;
use super::host::Host;
use super::not_carried::{NotCarried, Omissions};
use super::policy::Rules;
use super::trust::Trust;
use crate::contract::Contract;
use crate::harness::Harness;
use crate::text::shell_quote;

/// The checkout that git is to work in: the one around the workspace if the run may have it, and
/// otherwise the workspace itself.
pub fn root<'a>(trust: &Trust<'a>, rules: &Rules, omissions: &mut Omissions) -> &'a Path {
    if rules.repository == Some(false) || rules.has_json_contract() {
        return trust.workspace;
    }
    match around::find(trust) {
        Around::Checkout(root) => return root,
        Around::Nothing => {}
        Around::Private(root) => omissions.record(NotCarried::new(
            format!("the repository at {}", root.display()),
            "it holds your HOME or other programs' files, so git does not find it",
            format!("Add `-r {0} -w {0}/.git` if the run may have it.", quoted(root)),
        )),
    }
    trust.workspace
}

/// In a linked worktree, a CLI also reads the settings of the `main` checkout. It would go on
/// without their deny rules and hooks if it could not.
pub fn shared_settings(
    harness: Option<&Harness>,
    main: &Path,
    trust: &Trust,
    rules: &Rules,
) -> Vec<PathBuf> {
    let limits = harness.and_then(|harness| harness.inner_sandbox.limits.as_ref());
    if trust.workspace.starts_with(main)
        || rules.repository == Some(false)
        || rules.has_json_contract()
    {
        return Vec::new();
    }
    let files = limits.iter().flat_map(|limits| &limits.project_files);
    files.filter_map(|name| trust.derive(&main.join(name))).filter(|file| file.is_file()).collect()
}

/// Deals with what the repository needs from outside the grants, which must be complete by now.
pub fn complete(
    contract: &mut Contract,
    root: &Path,
    host: &Host,
    is_brokered: bool,
    omissions: &mut Omissions,
) {
    for included in outside::unreadable_includes(root, contract, host) {
        let file = &included.substitute.path;
        let remedy = format!("Add `-r {}` if the agent may read it.", quoted(file));
        if !is_brokered {
            let why = "git's config includes it, and git fails when it cannot read it";
            omissions.announce(NotCarried::new(file.display(), why, remedy));
            continue;
        }
        if !included.left_out.is_empty() {
            let what = format!("{} in {}", included.left_out.join(", "), file.display());
            omissions.announce(NotCarried::new(what, "they may hold a secret", remedy));
        }
        contract.substitutes.push(included.substitute);
    }
    for objects in outside::unreadable_objects(root, contract) {
        omissions.announce(NotCarried::new(
            objects.display(),
            "this clone borrows objects from it, and git fails without them",
            format!("Add `-r {}`.", quoted(&objects)),
        ));
    }
}

fn quoted(path: &Path) -> String {
    shell_quote(&path.to_string_lossy())
}
