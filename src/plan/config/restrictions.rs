//! Decides, key by key, which part of a file cannot widen a run.

use std::path::{Path, PathBuf};

use crate::contract::path::{Base, resolve};
use crate::input::parse_size;
use crate::plan::base::DEFAULTS;
use crate::plan::hosts::Rule;
use crate::plan::policy::{DEFAULT_JOURNAL_LIMIT, Network, PolicyFile, Rules, milliseconds};

/// Whose word a file is.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    /// The user wrote or accepted it, but it may not add to what this run can reach.
    User,
    /// Anyone may have written it. It must not take a guard or the evidence away either.
    Stranger,
}

/// The part of `file` that can only narrow a run whose rules so far are `below`.
///
/// Every key is named, so that a new one does not compile until it has been thought about. A key
/// that is bound to `_` waits for `stockade trust`, and does not apply under a JSON write contract.
pub fn of(file: &PolicyFile, author: Author, below: &Rules, base: Base) -> PolicyFile {
    let PolicyFile {
        // These add to what a run can reach.
        extends: _,
        write: _,
        write_markdown: _,
        read: _,
        unprotect: _,
        allow_sockets: _,
        env: _,
        args: _,
        allow_local: _,
        allow_push: _,
        allow_credentials: _,
        login_writeback: _,
        // This lets a value into what is shown and exported.
        not_secret: _,
        share_transcripts: _,

        // These narrow with some values, whoever wrote them.
        version,
        protect,
        hide,
        network,
        shared_tmp,
        unattended,
        mcp,
        strict,
        gateway,
        timeout,
        idle_timeout,
        journal_limit,
        max_tokens,
        max_cost,
        max_memory,
        max_processes,
        require_model,

        // These are the user's to choose. Without the user's settings, or the main checkout's, a CLI
        // runs without their deny rules; without the login it may bill an API key.
        repository,
        carry_settings,
        login,
        remember,
        notes,
        // An allowed host may be one that the run could not reach otherwise.
        allow_hosts,
        // These can weaken a budget, the evidence or undo.
        secret,
        prices,
        model_timeout,
        undo_limit,
        undo_all,
        // This slows every read down.
        trace_reads,
        receipt_dir,
    } = file.clone();

    let (limits, has_prices) = (&below.limits, author == Author::User && prices.is_some());
    let can_cost = has_prices || limits.prices.is_some();
    let is_among_models = limits.require_model.is_empty()
        || require_model.iter().all(|glob| limits.require_model.contains(glob));
    let journal_below = below.journal_limit_bytes.or(Some(DEFAULT_JOURNAL_LIMIT));
    let mut part = PolicyFile {
        version,
        protect,
        hide,
        network: network.filter(|&mode| is_no_wider(mode, below)),
        shared_tmp: only(false, shared_tmp),
        unattended: only(false, unattended),
        mcp: only(false, mcp),
        strict: only(true, strict),
        gateway: only(true, gateway),
        timeout: timeout.filter(|text| is_within(milliseconds(text), below.timeout_ms)),
        idle_timeout: idle_timeout.filter(|it| is_within(milliseconds(it), below.idle_timeout_ms)),
        journal_limit: journal_limit.filter(|text| is_within(parse_size(text), journal_below)),
        max_tokens: max_tokens.filter(|&count| is_within(Some(count), limits.max_tokens)),
        max_cost: max_cost.filter(|&usd| can_cost && is_within(Some(usd), limits.max_cost_usd)),
        max_memory: max_memory.filter(|text| is_within(parse_size(text), limits.max_memory_bytes)),
        max_processes: max_processes.filter(|&count| is_within(Some(count), limits.max_processes)),
        require_model: if is_among_models { require_model } else { Vec::new() },
        ..PolicyFile::default()
    };
    if author == Author::Stranger {
        part.protect.retain(|path| is_projects_own(path, &[], base));
        part.hide.retain(|path| is_projects_own(path, &[".git"], base));
        return part;
    }

    if !allow_hosts.is_empty() && !below.restricts_network() {
        part.network = Some(Network::Allowlist);
        // Unlike an address, a name never leads to this host or to a private network.
        part.allow_hosts = allow_hosts;
        part.allow_hosts.retain(|host| host.parse::<Rule>().is_ok_and(|rule| rule.is_by_name()));
    }
    PolicyFile {
        repository: only(false, repository),
        carry_settings: only(false, carry_settings),
        login: only(false, login),
        remember: only(false, remember),
        prices: prices.filter(|_| limits.prices.is_none()),
        notes,
        secret,
        model_timeout,
        undo_limit,
        undo_all,
        trace_reads,
        receipt_dir,
        ..part
    }
}

fn only(narrower: bool, switch: Option<bool>) -> Option<bool> {
    switch.filter(|&value| value == narrower)
}

fn is_within<T: PartialOrd>(limit: Option<T>, below: Option<T>) -> bool {
    below.is_none() || limit <= below
}

fn is_no_wider(mode: Network, below: &Rules) -> bool {
    match (mode, below.network) {
        (Network::None, _) | (_, Some(Network::Open)) => true,
        (Network::Allowlist, Some(Network::Allowlist)) => true,
        // The hosts of a list that is not in use would come into reach.
        (Network::Allowlist, None | Some(Network::External)) => below.allow_hosts.is_empty(),
        // Even the default, once it is chosen, lifts the limits of the CLI's own sandbox.
        (Network::External, chosen) => chosen == Some(Network::External),
        (Network::Allowlist | Network::Open, _) => false,
    }
}

/// Whether `path` stays in the project, and clear of the CLIs' settings and of the `other` names.
/// A guard hook that cannot read its rules or write its log may let every call pass.
fn is_projects_own(path: &Path, other: &[&str], base: Base) -> bool {
    let Ok(found) = resolve(&base.absolute(path)) else { return false };
    let settings = DEFAULTS.harness_protect.iter().map(Path::new);
    let guarded: Vec<_> = settings.chain(other.iter().map(Path::new)).collect();
    let is_guarded = |name: &std::ffi::OsStr| {
        guarded.iter().filter_map(|path| path.iter().next()).any(|it| it.eq_ignore_ascii_case(name))
    };
    let is_own = |place: &PathBuf| {
        place.strip_prefix(base.workspace).is_ok_and(|inner| !inner.iter().any(is_guarded))
    };
    found.locations().iter().all(is_own)
}
