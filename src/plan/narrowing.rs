//! What a session's options take away from a default run. It stays in force when the CLI's own
//! arguments continue the session, while what the options add has to be asked for again.

use std::path::{Path, PathBuf};

use super::options::{Options, User};
use super::policy::{Network, Rules};
use crate::contract::path::covers;
use crate::contract::{Access, Contract, Grant, Protection, Source};
use crate::text::name_of;

pub struct Narrowing {
    /// The network, the limits, and the switches that are off.
    settings: Rules,
    /// The protected and the hidden paths.
    paths: Contract,
    /// Set if the grants leave a part of the workspace unwritable.
    grants: Option<Grants>,
    user: Option<User>,
}

struct Grants {
    policy: String,
    within_workspace: Vec<Grant>,
    from_json: bool,
}

impl Narrowing {
    /// What `later` has to keep of these `earlier` options. A policy that it names stands in for theirs.
    pub fn of(earlier: &Options, later: &Options) -> Self {
        let rules =
            if later.names_policy { earlier.flag_rules.clone() } else { earlier.given_rules() };
        let mut narrowing = Self::of_rules(rules, earlier, &later.workspace);
        // A script often plans in a read-only turn, and then asks for one that can write.
        let lifts = earlier.is_read_only_by_cli && later.names_cli_sandbox;
        if later.names_policy || later.names_contract || lifts {
            narrowing.grants = None;
        }
        narrowing
    }

    /// For the session that a run with these options goes on in.
    pub fn added_by(options: &Options) -> Self {
        Self::of_rules(options.given_rules(), options, &options.workspace)
    }

    /// A path in the options' own workspace stands for the same one in `workspace`.
    fn of_rules(rules: Rules, options: &Options, workspace: &Path) -> Self {
        let moved = |path: &Path| -> Option<PathBuf> {
            let inner = path.strip_prefix(&options.workspace).ok()?;
            Some(workspace.iter().chain(inner).collect())
        };
        let in_both = |all: &[Protection]| {
            let mut kept = Vec::new();
            for rule in all {
                kept.push(rule.clone());
                let other = moved(&rule.path).filter(|path| *path != rule.path);
                kept.extend(other.map(|path| Protection { path, ..*rule }));
            }
            kept
        };
        let (protected, hidden) = (&rules.contract.protected, &rules.contract.hidden);
        let paths = Contract {
            protected: in_both(protected),
            hidden: in_both(hidden),
            ..Contract::default()
        };

        let mut grants = None;
        let whole = rules.contract.grant_for(&options.workspace);
        if whole.is_none_or(|grant| grant.access != Access::Write) {
            let within = |grant: &Grant| {
                let is_around = grant.covers(&options.workspace);
                let path = if is_around { workspace.to_owned() } else { moved(&grant.path)? };
                Some(Grant { path, ..*grant })
            };
            grants = Some(Grants {
                policy: options.policy.clone(),
                within_workspace: rules.contract.grants.iter().filter_map(within).collect(),
                from_json: rules.has_json_contract(),
            });
        }

        let off = |switch: Option<bool>| if switch == Some(false) { switch } else { None };
        let mut settings = Rules {
            repository: off(rules.repository),
            carry_settings: off(rules.carry_settings),
            login: off(rules.login),
            remember: off(rules.remember),
            shared_tmp: off(rules.shared_tmp),
            timeout_ms: rules.timeout_ms,
            idle_timeout_ms: rules.idle_timeout_ms,
            limits: rules.limits.clone(),
            ..Rules::default()
        };
        if rules.restricts_network() {
            (settings.network, settings.allow_hosts) = (rules.network, rules.allow_hosts);
        }
        Self { settings, paths, grants, user: options.user }
    }

    /// Narrows a run's options wherever they leave the choice open. Returns what that changed.
    pub fn keep_in(mut self, options: &mut Options) -> Vec<String> {
        let (own, given) = (options.rules(), options.given_rules());
        let mut kept = self.add_paths(options);
        if let Some(grants) = &self.grants
            && grants.narrow(options)
        {
            kept.push(format!("the grants that it had under the policy `{}`", grants.policy));
        }
        // As options, so that no config file outweighs them.
        self.leave_out_chosen(&given);
        self.settings.layer(std::mem::take(&mut options.flag_rules));
        options.flag_rules = self.settings;
        kept.extend(settings_beyond(&options.rules(), &own));
        if let (None, Some(user)) = (options.user, self.user) {
            options.user = Some(user);
            kept.push(format!("--user {}", user.uid));
        }
        kept
    }

    /// Drops the settings for which the run's own policy or options have a value.
    fn leave_out_chosen(&mut self, given: &Rules) {
        fn unless_chosen<T>(kept: &mut Option<T>, given: Option<T>) {
            if given.is_some() {
                *kept = None;
            }
        }
        let kept = &mut self.settings;
        if given.network.is_some() {
            kept.network = None;
            kept.allow_hosts.clear();
        }
        unless_chosen(&mut kept.repository, given.repository);
        unless_chosen(&mut kept.carry_settings, given.carry_settings);
        unless_chosen(&mut kept.login, given.login);
        unless_chosen(&mut kept.remember, given.remember);
        unless_chosen(&mut kept.shared_tmp, given.shared_tmp);
        unless_chosen(&mut kept.timeout_ms, given.timeout_ms);
        unless_chosen(&mut kept.idle_timeout_ms, given.idle_timeout_ms);
        kept.limits.layer(given.limits.clone());
    }

    /// Makes it a part of a session's stored options, for the runs to come.
    pub fn store_in(mut self, stored: &mut Options) {
        self.add_paths(stored);
        if let Some(grants) = &self.grants
            && grants.narrow(stored)
        {
            // As when `resume` is given a policy: the earlier -w goes.
            let is_kept = |it: &Grant| !it.writes() || is_included(it, &grants.within_workspace);
            stored.flag_rules.contract.grants.retain(is_kept);
        }
        let known = stored.given_rules().allow_hosts;
        self.settings.allow_hosts.retain(|host| !known.contains(host));
        stored.flag_rules.layer(self.settings);
    }

    fn add_paths(&self, options: &mut Options) -> Vec<String> {
        let (own, mut added) = (options.given_rules().contract, Vec::new());
        let flags = &mut options.flag_rules.contract;
        for (flag, earlier, known, into) in [
            ("--protect", &self.paths.protected, &own.protected, &mut flags.protected),
            ("--hide", &self.paths.hidden, &own.hidden, &mut flags.hidden),
        ] {
            for rule in earlier {
                let holds = |it: &Protection| {
                    covers(&it.path, &rule.path) && (it.source.is_explicit() || it == rule)
                };
                if known.iter().any(holds) {
                    continue;
                }
                into.push(rule.clone());
                if rule.source.is_explicit() {
                    let path = rule.path.strip_prefix(&options.workspace).unwrap_or(&rule.path);
                    added.push(format!("{flag} {}", path.display()));
                }
            }
        }
        added
    }
}

impl Grants {
    /// Cuts the policy's grants in the workspace down to these. Returns whether any was wider.
    fn narrow(&self, options: &mut Options) -> bool {
        let is_json = self.from_json || options.policy_rules.has_json_contract();
        let contract = &mut options.policy_rules.contract;
        let is_wider = |grant: &mut Grant| {
            grant.overlaps(&options.workspace) && !is_included(grant, &self.within_workspace)
        };
        let grants: Vec<_> = contract.grants.extract_if(.., is_wider).collect();
        if grants.is_empty() {
            return false;
        }
        let mut wider = Contract { grants, ..Contract::default() };
        wider.narrow(&self.within_workspace);
        let source = if is_json { Source::Contract } else { Source::Policy };
        contract.grants.extend(wider.grants.into_iter().map(|grant| Grant { source, ..grant }));
        options.policy.clone_from(&self.policy);
        true
    }
}

fn is_included(grant: &Grant, among: &[Grant]) -> bool {
    among.iter().any(|other| other.covers(&grant.path) && other.access >= grant.access)
}

/// The network, limits and switches that `rules` have and `own` lack, as a user would name them.
fn settings_beyond(rules: &Rules, own: &Rules) -> Vec<String> {
    let network = format!("--network {}", name_of(&rules.network.unwrap_or(Network::External)));
    let (limits, own_limits) = (&rules.limits, &own.limits);
    let all = [
        (rules.network != own.network, network.as_str()),
        (rules.repository != own.repository, "--repository off"),
        (rules.carry_settings != own.carry_settings, "carry_settings = false"),
        (rules.login != own.login, "--login off"),
        (rules.remember != own.remember, "--remember off"),
        (rules.shared_tmp != own.shared_tmp, "--shared-tmp off"),
        (rules.timeout_ms != own.timeout_ms, "--timeout"),
        (rules.idle_timeout_ms != own.idle_timeout_ms, "--idle-timeout"),
        (limits.max_tokens != own_limits.max_tokens, "--max-tokens"),
        (limits.max_cost_usd != own_limits.max_cost_usd, "--max-cost"),
        (limits.max_memory_bytes != own_limits.max_memory_bytes, "--max-memory"),
        (limits.max_processes != own_limits.max_processes, "--max-processes"),
        (limits.require_model != own_limits.require_model, "--require-model"),
    ];
    all.into_iter().filter(|(differs, _)| *differs).map(|(_, name)| name.into()).collect()
}

/// Whether a run with `own` options may be shown, and may continue, a session with `earlier` ones.
/// A live run cannot be narrowed, and a transcript holds whatever its agent could read.
pub fn may_pick(earlier: &Options, own: &Options) -> bool {
    let mut unchosen = Options { names_policy: false, names_contract: false, ..own.clone() };
    let (theirs, ours) = (earlier.rules(), own.rules());
    let keeps_network = !theirs.restricts_network()
        || ours.restricts_network()
            && ours.allow_hosts.iter().all(|host| theirs.allow_hosts.contains(host));
    let is_readable = |grant: &Grant| ours.contract.grant_for(&grant.path).is_some();
    let was_hidden =
        |rule: &Protection| theirs.contract.hidden.iter().any(|it| covers(&it.path, &rule.path));
    earlier.user == own.user
        && keeps_network
        && Narrowing::of(earlier, &unchosen).keep_in(&mut unchosen).is_empty()
        && theirs.contract.grants.iter().all(is_readable)
        && ours.contract.hidden.iter().all(was_hidden)
        && theirs.env.iter().all(|rule| ours.env.contains(rule))
        && (ours.carry_settings != Some(false) || theirs.carry_settings == Some(false))
}
