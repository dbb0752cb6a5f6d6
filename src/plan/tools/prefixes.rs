//! The settings files inside installs, such as the `etc/npmrc` of a version of Node. An install is
//! granted whole, so a file there that holds a secret is hidden, and the broker hands out the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use stockade_keeper::rules::Substitute;

use super::definition::{Format, Settings};
use super::planner::{Planner, Setup, Surroundings};
use super::{filter, settings};
use crate::contract::path::covers;
use crate::contract::{Contract, Grant, Protection, Source};
use crate::plan::enforcement::Mode;
use crate::plan::environment::Env;
use crate::plan::grants;
use crate::plan::not_carried::NotCarried;
use crate::text::shell_quote;

/// Judges the settings files in the tools' installs and in the prefixes `on_path`.
pub fn find(run: &Surroundings, env: &Env, mut setup: Setup, on_path: &BTreeSet<PathBuf>) -> Setup {
    let kinds = std::mem::take(&mut setup.prefix_settings);
    let in_installs = std::mem::take(&mut setup.prefixes);
    let env = &mut env.clone();
    let mut planner = Planner { run, env, setup, first_installs: BTreeMap::new() };
    for prefix in in_installs.union(on_path) {
        for rules in &kinds {
            for name in &rules.in_prefix {
                judge(&mut planner, prefix, name, rules);
            }
        }
    }
    planner.setup
}

fn judge(planner: &mut Planner, prefix: &Path, name: &Path, rules: &Settings) {
    let (run, path) = (planner.run, prefix.join(name));
    let Some(real) = run.trust.follow(&path) else { return };
    if !real.is_file() || run.trust.is_writable(&real) {
        return;
    }
    let variables = planner.variables();
    let text = settings::read(&real);
    let filtered =
        text.as_ref().and_then(|text| filter::apply(text, rules.format, Some(rules), &variables));

    // Of a prefix on PATH only some parts are granted, and without this file the tool would ask
    // the public registry. A link there may be an earlier run's, so it earns no grant.
    let may_open = run.carries_settings && !run.has_json_contract && !run.trust.is_shared(prefix);
    if let Some(filtered) = &filtered
        && may_open
        && real == path
    {
        planner.read(&real);
        settings::follow(planner, rules, filtered);
    }

    let is_harmless = if rules.format == Format::Xml {
        // Maven is shipped with examples of passwords in its comments.
        filtered.as_ref().is_some_and(|it| it.secrets.is_empty())
    } else {
        text.is_some_and(|text| filter::is_harmless(&text, rules.format, Some(rules), &variables))
    };
    if is_harmless || planner.setup.prefix_secrets.iter().any(|known| known.path == real) {
        return;
    }
    match &filtered {
        Some(filtered) => settings::report(&mut planner.setup.omissions, filtered, &real),
        None => {
            let why = "it cannot be read or parsed, so its secrets cannot be taken out";
            let omitted = NotCarried::new(real.display(), why, "Correct the file.");
            planner.setup.omissions.announce(omitted);
        }
    }
    let text = filtered.map(|it| it.text).unwrap_or_default();
    planner.setup.prefix_secrets.push(Substitute { path: real, text });
}

/// Keeps the files that hold a secret from the run, unless the user granted them.
/// The read grants must be whole.
pub fn hide(setup: &mut Setup, contract: &mut Contract, mode: Mode) {
    for substitute in std::mem::take(&mut setup.prefix_secrets) {
        let path = substitute.path.clone();
        let is_asked_for = |grant: &Grant| grant.source.is_explicit() && covers(&grant.path, &path);
        let is_hidden = contract.hiding_of(&path).is_some();
        if mode == Mode::None || !is_hidden && contract.grants.iter().any(is_asked_for) {
            // The run reads the file as it is, so nothing was left out of it.
            setup.omissions.withdraw(&format!(" in {}", path.display()));
            continue;
        }
        if is_hidden || contract.grant_for(&path).is_none() {
            continue;
        }
        let shown = path.to_string_lossy().into_owned();
        let remedy = format!(
            "Move its secrets into variables, or add `-r {}` to let the agent read it.",
            shell_quote(&shown)
        );
        if mode == Mode::Full {
            contract.hidden.push(Protection { path, source: Source::Toolchain });
            contract.substitutes.push(substitute);
            let why = "the run gets a copy without secrets in its place, which makes opening files slower";
            setup.omissions.record(NotCarried::new(shown, why, remedy));
        } else {
            grants::cut_out(contract, &path);
            let why = "it may hold a secret, and without it the tool may ask the public registry";
            setup.omissions.announce(NotCarried::new(shown, why, remedy));
        }
    }
}
