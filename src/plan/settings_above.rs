//! The settings files that a CLI opens in every directory above the workspace, and stops at if it
//! cannot. They may hold keys, so the broker hands out an empty one in the place of each.

use stockade_keeper::rules::Substitute;

use super::enforcement::Mode;
use super::not_carried::{NotCarried, Omissions};
use super::trust::Trust;
use crate::contract::Contract;
use crate::harness::Harness;
use crate::text::shell_quote;

const EMPTY: &str = "{}\n";

/// The grants must be complete by now.
pub fn substitute(
    contract: &mut Contract,
    harness: Option<&Harness>,
    trust: &Trust,
    mode: Mode,
    omissions: &mut Omissions,
) {
    let Some(harness) = harness else { return };
    if mode == Mode::None {
        return;
    }
    for dir in trust.workspace.ancestors().skip(1) {
        for name in &harness.workspace.settings_above {
            let file = dir.join(name);
            let Ok(path) = file.canonicalize() else { continue };
            if !path.is_file() || contract.grant_for(&path).is_some() {
                continue;
            }
            let remedy = format!(
                "Add `-r {}` if the agent may read it, and any key in it.",
                shell_quote(&file.to_string_lossy())
            );
            if mode != Mode::Full {
                let why =
                    format!("{} looks for it above the project, and stops at it", harness.name);
                omissions.announce(NotCarried::new(file.display(), why, remedy));
                continue;
            }
            // The CLI misses nothing of a file that it has in its private HOME.
            let has_own_copy = dir == trust.host.home && harness.carry.copy.contains(name);
            if !has_own_copy {
                let why = format!("it may hold a key, so {} finds it empty", harness.name);
                omissions.announce(NotCarried::new(file.display(), why, remedy));
            }
            contract.substitutes.push(Substitute { path, text: EMPTY.into() });
        }
    }
}
