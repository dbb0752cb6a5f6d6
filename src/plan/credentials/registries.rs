//! Plans reading from the private registries that the user's own settings name.

use super::planner::{Planner, Wrap};
use super::readers::{self, Login};
use super::routes::{Allow, Purpose, Route, Source};
use crate::plan::tools::UsersRegistries;
use crate::plan::tools::definition::Registries;
use crate::plan::upstream::Url;
use crate::text;

pub fn plan(planner: &mut Planner) {
    for mut found in std::mem::take(&mut planner.tools.registries) {
        found.files.retain(|file| planner.run.users_file(&file.from).is_some());
        let mut logins: Vec<Login> = Vec::new();
        for &reader in &found.rules.credentials {
            for login in readers::read(reader, planner.run, &found) {
                if !logins.iter().any(|known| known.url.is_same(&login.url)) {
                    logins.push(login);
                }
            }
        }
        if !logins.is_empty() {
            let mut routes: Vec<_> =
                logins.iter().map(|login| route(login, &found.rules)).collect();
            if !found.rules.files.is_empty() {
                routes.extend(logins.iter().map(|login| route_to_files(login, &found.rules)));
            }
            let client = planner.add_client(&found.tool, found.proxy(), routes);
            lead_to(planner, client, &found, &logins);
            planner.tools.withdraw_registries(&found);
        }
    }
}

fn route(login: &Login, rules: &Registries) -> Route {
    let mut url = login.url.clone();
    if let Some((parent, last)) = login.url.path.rsplit_once('/')
        && rules.index_names.iter().any(|name| name == last)
    {
        url.path = parent.into();
    }
    reading_at(
        url,
        login,
        rules,
        vec![allow(&["GET", "HEAD"], &rules.reads), allow(&["POST"], &rules.queries)],
    )
}

fn route_to_files(login: &Login, rules: &Registries) -> Route {
    let host = Url { path: String::new(), ..login.url.clone() };
    reading_at(host, login, rules, vec![allow(&["GET", "HEAD"], &rules.files)])
}

fn allow(methods: &[&str], paths: &[String]) -> Allow {
    let methods = methods.iter().map(|&method| method.into()).collect();
    Allow { methods, paths: paths.to_vec(), mutations: None }
}

fn reading_at(url: Url, login: &Login, rules: &Registries, allow: Vec<Allow>) -> Route {
    let purpose =
        Purpose::Registry { allow, never: rules.never.clone(), downloads: rules.downloads.clone() };
    Route { url, purpose, source: Source::Headers(login.headers.clone()) }
}

fn lead_to(planner: &mut Planner, client: usize, found: &UsersRegistries, logins: &[Login]) {
    let rules = &found.rules;
    for (name, value) in logins.iter().flat_map(|login| &login.variables) {
        planner.set(name, value.clone());
    }
    for (name, template) in &rules.set {
        if let Some(value) = planner.fill(client, template) {
            planner.set(name, value);
        }
    }
    for command in &rules.wrap {
        planner.wrap(client, command, Wrap::Always);
    }
    for command in &rules.wrap_if_exempt {
        planner.wrap(client, command, Wrap::IfExempt);
    }
    if let Some(name) = &rules.addresses_in {
        let in_run = planner.env.get(name).map(|value| value.to_string_lossy().into_owned());
        if let Some(list) = in_run.or(found.value(name).map(str::to_owned)) {
            let list =
                replace_urls(&list, &[',', '|'], logins, |route| planner.address(client, route));
            planner.set(name, list);
        }
    }

    let mut copies = std::mem::take(&mut planner.tools.copies);
    for copy in &mut copies {
        let lines = rules.lines.get(&copy.path).into_iter().flatten();
        copy.lines_for_run.extend(lines.filter_map(|line| planner.fill(client, line)));
        // A session keeps its copy, and each run has other addresses. So the copy names variables.
        if let Some(reference) = &rules.reference
            && found.files.iter().any(|file| file.from == copy.from)
        {
            copy.content = replace_urls(&copy.content, &['<', '>'], logins, |route| {
                let url = &logins[route].url;
                let digest = text::sha256(format!("{url}{}", url.path)).to_uppercase();
                let name = format!("STOCKADE_REGISTRY_{}", &digest[..8]);
                planner.set(&name, planner.address(client, route));
                reference.replace("{variable}", &name)
            });
        }
    }
    planner.tools.copies = copies;
}

/// Replaces each word of `text` that is a login's URL. The other URLs lose their credentials.
fn replace_urls(
    text: &str,
    separators: &[char],
    logins: &[Login],
    mut address: impl FnMut(usize) -> String,
) -> String {
    let mut replaced = String::new();
    for part in text.split_inclusive(separators) {
        let word = part.trim_end_matches(separators);
        match Url::parse(word).ok().filter(|_| word.contains("://")) {
            Some(url) => match logins.iter().position(|login| login.url.is_same(&url)) {
                Some(route) => replaced.push_str(&address(route)),
                None if url.credentials.is_some() => {
                    replaced.push_str(&format!("{url}{}", url.path))
                }
                None => replaced.push_str(word),
            },
            None => replaced.push_str(word),
        }
        replaced.push_str(&part[word.len()..]);
    }
    replaced
}
