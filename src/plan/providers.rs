//! Routes that stand for each provider in a settings file. The agent's copy of an entry gets the
//! gateway's address and a token; an entry that is not understood is left as it is.

use super::context::Context;
use super::hosts::Rule;
use super::keys::Binding;
use super::model::{Model, Route};
use super::sources::{EVERY, Found, Sources};
use super::upstream::Url;
use crate::harness::gateway::Providers;

/// Whether the CLI takes a setting as it is written, rather than from a variable, file or command.
fn is_literal(text: &str) -> bool {
    !text.contains(['$', '{']) && !text.starts_with('!')
}

impl Model {
    pub(super) fn route_providers(
        &mut self,
        table: &Providers,
        sources: &Sources,
        context: &Context,
    ) {
        let entries = sources.all(&table.each, EVERY);
        for name in entries.iter().map(|entry| entry.field.name()) {
            let Some(address) = sources.decide(&table.url, name) else { continue };
            let url = address.text().filter(|it| is_literal(it)).and_then(|it| Url::parse(it).ok());
            let Some(url) = url else { continue };
            // Which of two entries wins, or what a file that does not parse overrides, is not known.
            let is_understood = !name.contains('*')
                && entries.iter().filter(|entry| entry.field.name() == name).count() == 1
                && table.when.iter().all(|condition| sources.holds(condition, name))
                && sources.unparsed().next().is_none();
            let is_reachable = url.credentials.is_none() && self.upstream.proxy_for(&url).is_ok();
            if !is_understood || !is_reachable || context.rules.gateway == Some(false) {
                self.hosts.extend(Rule::for_endpoint(&url.host, url.port));
                continue;
            }
            let found = sources.all(&table.key, name).into_iter();
            let keys = found.filter_map(|key| self.hide_provider_key(key, table, context));
            let keys = keys.map(|key| Binding { key, header: None }).collect();
            self.keys.edit(address.field, self.next_address(context).into());
            self.outline.endpoints.push(url.to_string());
            // The CLI may prefer a credential from its login file or its arguments.
            self.routes.push(Route { url, keys, open: true });
        }
    }

    fn hide_provider_key(
        &mut self,
        found: Found,
        table: &Providers,
        context: &Context,
    ) -> Option<usize> {
        let text = found.text()?;
        if is_literal(text) {
            return self.keys.hide(found);
        }
        let name = table.variable_forms.iter().find_map(|form| {
            let (before, after) = form.split_once("NAME")?;
            let name = text.strip_prefix(before)?.strip_suffix(after)?;
            name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_').then_some(name)
        })?;
        // A variable that the agent gets anyway may serve a built-in provider too.
        let value = context.host.var(name).filter(|_| !context.env.contains_key(name))?;
        self.keys.hide(Found { value: value.to_str()?.into(), ..found })
    }
}
