//! Reads the credentials of registries, in each of the forms that package managers keep them.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::netrc;
use super::planner::Surroundings;
use super::routes::{Header, STAND_IN};
use crate::harness::settings;
use crate::plan::keys::Secret;
use crate::plan::tools::UsersRegistries;
use crate::plan::tools::definition::Reader;
use crate::plan::upstream::Url;

/// A registry, and the user's credential for it.
pub struct Login {
    /// Without credentials.
    pub url: Url,
    pub headers: Vec<Header>,
    /// The variables without which the tool would not send a request there.
    pub variables: Vec<(String, String)>,
}

pub fn read(reader: Reader, run: &Surroundings, found: &UsersRegistries) -> Vec<Login> {
    match reader {
        Reader::Url => found.urls().into_iter().filter_map(in_url).collect(),
        Reader::Netrc => found.urls().into_iter().filter_map(|url| in_netrc(run, url)).collect(),
        Reader::Npmrc => npmrc(run, found),
        Reader::Cargo => cargo(run, found),
        Reader::Maven => found.files.iter().flat_map(|file| maven(run, &file.text.0)).collect(),
    }
}

fn login(url: Url, header: Header) -> Login {
    Login { url: Url { credentials: None, ..url }, headers: vec![header], variables: Vec::new() }
}

fn in_url(url: Url) -> Option<Login> {
    let Secret(basic) = url.credentials.clone()?;
    let pair =
        String::from_utf8(BASE64_STANDARD.decode(basic.strip_prefix("Basic ")?).ok()?).ok()?;
    let (user, password) = pair.split_once(':').unwrap_or((&pair, ""));
    Some(login(url, Header::basic(user, password)))
}

fn in_netrc(run: &Surroundings, url: Url) -> Option<Login> {
    let (user, password) = netrc::login(run, &url.host)?;
    Some(login(url, Header::basic(&user, &password)))
}

/// `text` with the caller's variables in place of `${PREFIXNAME}`. `None` if one is not set, or
/// if the user has given it to the run, which then needs no help.
fn expand(run: &Surroundings, text: &str, prefix: &str) -> Option<String> {
    let mut parts = text.split("${");
    let mut expanded = parts.next()?.to_owned();
    for part in parts {
        let (name, rest) = part.strip_prefix(prefix)?.split_once('}')?;
        let name = name.trim_end_matches('?');
        if run.requested.contains_key(name) {
            return None;
        }
        expanded.push_str(&run.variable(name)?);
        expanded.push_str(rest);
    }
    Some(expanded)
}

/// A key such as `//host/path/:_authToken` names no scheme, so that is taken from the registries.
fn npmrc(run: &Surroundings, found: &UsersRegistries) -> Vec<Login> {
    let value = |key: &str| expand(run, found.value(key)?.trim_matches(['"', '\'']), "");
    let mut places: Vec<&str> =
        found.keys().filter_map(|key| Some(key.rsplit_once(':')?.0)).collect();
    places.retain(|place| place.starts_with("//"));
    // The most specific key wins, as it does for npm.
    places.sort_by_key(|place| (std::cmp::Reverse(place.len()), *place));
    places.dedup();

    let (registries, mut logins) = (found.urls(), Vec::new());
    for place in places {
        let of = |name: &str| value(&format!("{place}:{name}"));
        let password = || String::from_utf8(BASE64_STANDARD.decode(of("_password")?).ok()?).ok();
        let header = if let Some(token) = of("_authToken") {
            Header::authorization(format!("Bearer {token}"))
        } else if let Some(basic) = of("_auth") {
            Header::authorization(format!("Basic {basic}"))
        } else if let (Some(user), Some(password)) = (of("username"), password()) {
            Header::basic(&user, &password)
        } else {
            continue;
        };
        for scheme in ["https", "http"] {
            let Ok(url) = Url::parse(&format!("{scheme}:{place}")) else { continue };
            let beneath: Vec<_> = registries.iter().filter(|it| url.covers(it)).cloned().collect();
            // A project may name the registry. Without TLS, a token goes only where the user's settings lead.
            let is_named = registries.iter().any(|it| it.has_origin_of(&url));
            if url.tls || is_named {
                logins.extend(beneath.into_iter().map(|registry| login(registry, header.clone())));
                logins.push(login(url, header.clone()));
            }
        }
    }
    logins
}

fn cargo(run: &Surroundings, found: &UsersRegistries) -> Vec<Login> {
    let host = run.trust.host;
    let home = host.dir("CARGO_HOME").unwrap_or(host.home.join(".cargo"));
    let stored = |name: &str| {
        let text = ["credentials", "credentials.toml"]
            .iter()
            .find_map(|it| run.read_users_file(&home.join(it)))?;
        let document = settings::parse("credentials.toml".as_ref(), &text).ok()?;
        Some(document.get("registries")?.get(name)?.get("token")?.as_str()?.to_owned())
    };
    let mut indexes = Vec::new();
    for (name, value) in &host.env {
        if let Some(name) =
            name.strip_prefix("CARGO_REGISTRIES_").and_then(|it| it.strip_suffix("_INDEX"))
        {
            indexes.push((
                name.to_lowercase().replace('_', "-"),
                value.to_string_lossy().into_owned(),
            ));
        }
    }
    for key in found.keys() {
        if let Some(name) = key.strip_prefix("registries.").and_then(|it| it.strip_suffix(".index"))
        {
            indexes.extend(found.value(key).map(|index| (name.to_owned(), index.to_owned())));
        }
    }

    let mut logins = Vec::new();
    for (name, index) in indexes {
        let prefix = format!("CARGO_REGISTRIES_{}", name.to_uppercase().replace('-', "_"));
        let variable = format!("{prefix}_TOKEN");
        let in_config = || found.value(&format!("registries.{name}.token")).map(str::to_owned);
        let token = run.variable(&variable).or_else(|| stored(&name)).or_else(in_config);
        if let (Some(token), Some(Ok(url))) = (token, index.strip_prefix("sparse+").map(Url::parse))
            && !run.requested.contains_key(&variable)
        {
            let provider = (format!("{prefix}_CREDENTIAL_PROVIDER"), "cargo:token".to_owned());
            let variables = vec![(variable, STAND_IN.to_owned()), provider];
            logins.push(Login { variables, ..login(url, Header::authorization(token)) });
        }
    }
    logins
}

/// A mirror or a repository uses the `server` that has its id.
fn maven(run: &Surroundings, text: &str) -> Vec<Login> {
    let Ok(document) = roxmltree::Document::parse(text) else { return Vec::new() };
    let field = |node: roxmltree::Node, name: &str| {
        let text = node.children().find(|child| child.has_tag_name(name))?.text()?;
        expand(run, text.trim(), "env.")
    };
    let named = |names: &'static [&str]| {
        document.descendants().filter(|node| names.contains(&node.tag_name().name()))
    };
    let mut logins = Vec::new();
    for place in named(&["mirror", "repository", "pluginRepository"]) {
        let (Some(id), Some(Ok(url))) =
            (field(place, "id"), field(place, "url").map(|it| Url::parse(&it)))
        else {
            continue;
        };
        let Some(server) = named(&["server"]).find(|it| field(*it, "id").as_ref() == Some(&id))
        else {
            continue;
        };
        let mut headers = Vec::new();
        // A password in braces is encrypted.
        if let (Some(user), Some(password)) = (field(server, "username"), field(server, "password"))
            && !(password.starts_with('{') && password.ends_with('}'))
        {
            headers.push(Header::basic(&user, &password));
        }
        for property in server.descendants().filter(|node| node.has_tag_name("property")) {
            if let (Some(name), Some(value)) = (field(property, "name"), field(property, "value")) {
                headers.push(Header { name, value: Secret(value) });
            }
        }
        if !headers.is_empty() {
            logins.push(Login {
                url: Url { credentials: None, ..url },
                headers,
                variables: Vec::new(),
            });
        }
    }
    logins
}
