//! The workspace's repository and its remotes, with the URLs that git would make of them.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;

use super::planner::Surroundings;
use super::routes::SshRemote;
use crate::contract::git_config::{self, Setting};
use crate::plan::git::accepted;

pub struct Repository {
    pub dir: PathBuf,
    /// Of its own config, without what that includes.
    pub settings: Vec<Setting>,
}

/// One URL that git may fetch from.
pub struct Remote {
    /// Such as `the remote origin`.
    pub what: String,
    /// As the config has it.
    pub written: Setting,
    /// After `insteadOf`. It may hold a secret from the user's config.
    pub url: String,
    pub takes_pushes: bool,
}

impl Repository {
    /// `None` if the run cannot read one. A `.git` file could name any of the user's repositories.
    pub fn of(run: &Surroundings) -> Option<Self> {
        let dir = accepted::repository_at(run.trust.workspace)?;
        let config = dir.join("config");
        if run.contract.grant_for(&config).is_none() || run.contract.hiding_of(&config).is_some() {
            return None;
        }
        Some(Self { settings: git_config::read(&config), dir })
    }

    pub fn has(&self, section: &str, key: &str) -> bool {
        self.settings.iter().any(|it| it.section == section && it.key == key)
    }

    /// `users` are the settings from outside the repository.
    pub fn remotes(&self, users: &[Setting]) -> Vec<Remote> {
        let mut remotes = Vec::new();
        for setting in self.settings.iter().filter(|setting| accepted::is_url(setting)) {
            let Setting { section, subsection: name, key, value } = setting;
            let mut add = |url: String, takes_pushes| {
                let (what, written) = (format!("the {section} {name}"), setting.clone());
                remotes.push(Remote { what, written, url, takes_pushes });
            };
            let usual = rewritten(value, "insteadof", users).unwrap_or(value.clone());
            let has_push_url = self.settings.iter().any(|it| {
                (&it.section, &it.subsection, it.key.as_str()) == (section, name, "pushurl")
            });
            if key == "pushurl" {
                add(usual, true);
            } else if section == "submodule" || has_push_url {
                add(usual, false);
            } else if let Some(for_pushes) = rewritten(value, "pushinsteadof", users) {
                add(usual, false);
                add(for_pushes, true);
            } else {
                add(usual, true);
            }
        }
        remotes
    }
}

/// The longest prefix wins, and of equal ones the first.
fn rewritten(url: &str, key: &str, settings: &[Setting]) -> Option<String> {
    let rules = settings.iter().filter(|it| it.section == "url" && it.key == key);
    let rule =
        rules.filter(|it| url.starts_with(&it.value)).rev().max_by_key(|it| it.value.len())?;
    Some(format!("{}{}", rule.subsection, &url[rule.value.len()..]))
}

impl Remote {
    /// What git would ask of `ssh`, if this URL is for that.
    pub fn over_ssh(&self) -> Option<SshRemote> {
        let (destination, port, path) = match self.url.split_once("://") {
            Some(("ssh" | "git+ssh" | "ssh+git", rest)) => {
                let rest = percent_decode_str(rest).decode_utf8().ok()?;
                let (authority, path) = rest.split_at(rest.find('/')?);
                let path = if path.starts_with("/~") { &path[1..] } else { path };
                match authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
                    Some((host, port)) => {
                        (host.to_owned(), Some(port.parse().ok()?), path.to_owned())
                    }
                    None => (authority.to_owned(), None, path.to_owned()),
                }
            }
            Some(_) => return None,
            None => {
                let (host, path) = self.url.split_once(':').filter(|it| !it.0.contains('/'))?;
                (host.to_owned(), None, path.to_owned())
            }
        };
        // ssh hands the user's and the host's names to a shell if its config has a `ProxyCommand`.
        let destination = destination.replace(['[', ']'], "");
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "@._-:+".contains(letter);
        let looks_like_option =
            destination.split('@').chain([&*path]).any(|it| it.starts_with('-'));
        if !destination.chars().all(is_plain) || looks_like_option || path.starts_with(':') {
            return None;
        }
        Some(SshRemote { destination, port, path, takes_pushes: self.takes_pushes })
    }
}
