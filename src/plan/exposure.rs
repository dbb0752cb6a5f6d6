//! The secrets that no route uses: which of them are hidden, and which the agent can still read.

use super::carry::undescribed_logins;
use super::context::Context;
use super::environment::{self, looks_secret};
use super::keys::Keys;
use super::sources::{EVERY, Field, Origin, Sources};
use crate::harness::Harness;
use crate::harness::glob::matches_name;

pub struct Exposure {
    /// Every key that was found, hidden or not. None of them may be stored.
    pub found: Keys,
    /// As the receipt lists them.
    pub readable: Vec<String>,
}

/// `keys` holds those of the routes. If `hides_others`, it gets every other key too.
pub fn account(
    keys: &mut Keys,
    hides_others: bool,
    harness: &Harness,
    sources: &Sources,
    context: &Context,
) -> Exposure {
    for token in harness.gateway.refresh_tokens.iter().flat_map(|it| sources.all(it, EVERY)) {
        keys.blank(token);
    }
    let (mut all, mut readable) = (keys.clone(), Vec::new());
    find_others(&mut all, &mut readable, harness, sources, context);
    let mut found = all.everywhere();
    for name in &harness.environment.pass {
        for variable in sources.all(&format!("process:{name}"), "") {
            if looks_secret(variable.field.name()) {
                found.hide(variable);
            }
        }
    }
    if hides_others {
        *keys = all;
    } else {
        readable.extend(all.fields().cloned());
    }

    // A file that is not copied keeps its keys. In a copy, a token replaces each known key.
    let is_uncopied = |field: &Field| matches!(field.origin, Origin::Uncopied(_));
    let is_a_key = |text: &str| keys.keys.iter().any(|key| key.value.0 == text);
    for named in harness.gateway.readable.iter().flat_map(|it| sources.all(it, EVERY)) {
        let is_replaced = !harness.gateway.partial && named.text().is_some_and(is_a_key);
        if is_uncopied(&named.field) || !is_replaced {
            readable.push(named.field);
        }
    }
    let (uncopied, hidden): (Vec<_>, Vec<_>) = keys.fields().partition(|field| is_uncopied(field));
    readable.retain(|field| !hidden.contains(&field));

    let mut readable: Vec<_> = readable.iter().chain(uncopied).map(Field::describe).collect();
    for file in undescribed_logins(harness, context.carried) {
        readable.push(format!("any in ~/{}", file.path.display()));
    }
    for file in sources.unparsed() {
        readable.push(format!("any in ~/{}, which does not parse", file.display()));
    }
    Exposure { found, readable }
}

/// Adds the other routes' and providers' keys to `keys`, and notes those that cannot be hidden.
fn find_others(
    keys: &mut Keys,
    readable: &mut Vec<Field>,
    harness: &Harness,
    sources: &Sources,
    context: &Context,
) {
    let rules = context.rules.env.iter().filter_map(|rule| environment::split(rule));
    let patterns: Vec<_> = rules.map(|(pattern, _)| pattern).collect();
    let is_asked_for = |field: &Field| {
        field.origin == Origin::Environment
            && patterns.iter().any(|pattern| matches_name(pattern, field.name()))
    };
    for route in &harness.gateway.routes {
        keys.take(route, sources, EVERY, &is_asked_for);
    }
    for table in &harness.gateway.providers {
        let routed: Vec<_> = keys.fields().cloned().collect();
        for found in sources.all(&table.key, EVERY) {
            if !routed.contains(&found.field) {
                readable.push(found.field.clone());
                keys.hide(found);
            }
        }
    }
    let variables = sources.all("env:*", "").into_iter();
    for found in variables.filter(|found| looks_secret(found.field.name())) {
        if found.field.origin == Origin::Environment && !is_asked_for(&found.field) {
            keys.hide(found);
        } else {
            readable.push(found.field);
        }
    }
}
