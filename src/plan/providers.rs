//! Routes that stand for each provider in a settings file. The agent's copy of an entry gets the
//! gateway's address and a token; an entry that is not understood is left as it is.

use super::context::Context;
use super::keys::{Binding, Keys};
use super::sources::{EVERY, Field, Found, Sources};
use super::upstream::Url;
use crate::harness::gateway::Providers;

/// An entry whose endpoint is written out.
pub struct Provider {
    pub name: String,
    pub url: Url,
    /// Where the endpoint stands in the settings.
    pub address: Field,
    pub is_understood: bool,
}

/// Whether the CLI takes a setting as it is written, rather than from a variable, file or command.
fn is_literal(text: &str) -> bool {
    !text.contains(['$', '{']) && !text.starts_with('!')
}

pub fn find(table: &Providers, sources: &Sources) -> Vec<Provider> {
    let entries = sources.all(&table.each, EVERY);
    let mut providers = Vec::new();
    for name in entries.iter().map(|entry| entry.field.name()) {
        let Some(address) = sources.decide(&table.url, name) else { continue };
        let Some(text) = address.text().filter(|text| is_literal(text)) else { continue };
        let Ok(url) = Url::parse(text) else { continue };
        // Which of two entries wins, or what a file that does not parse overrides, is not known.
        let is_understood = !name.contains('*')
            && entries.iter().filter(|entry| entry.field.name() == name).count() == 1
            && table.when.iter().all(|condition| sources.holds(condition, name))
            && sources.unparsed().next().is_none();
        providers.push(Provider { name: name.into(), url, address: address.field, is_understood });
    }
    providers
}

/// Gives the provider `name` tokens in place of its keys.
pub fn hide_keys(
    keys: &mut Keys,
    name: &str,
    table: &Providers,
    sources: &Sources,
    context: &Context,
) -> Vec<Binding> {
    let found = sources.all(&table.key, name).into_iter();
    let hidden = found.filter_map(|found| keys.hide(with_value(found, table, context)?));
    hidden.map(|key| Binding { key, header: None }).collect()
}

/// The setting with the key itself as its value, where it only names a variable.
fn with_value(found: Found, table: &Providers, context: &Context) -> Option<Found> {
    let text = found.text()?;
    if is_literal(text) {
        return Some(found);
    }
    let name = table.variable_forms.iter().find_map(|form| {
        let (before, after) = form.split_once("NAME")?;
        let name = text.strip_prefix(before)?.strip_suffix(after)?;
        name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_').then_some(name)
    })?;
    // A variable that the agent gets anyway may serve a built-in provider too.
    if context.env.contains_key(name) {
        return None;
    }
    Some(Found { value: context.host.var(name)?.to_str()?.into(), ..found })
}
