//! What no setting brings in: logins, keys, other sessions, and files that hold a secret.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::{Run, mentions};
use crate::contract::path::covers;
use crate::harness::Harness;
use crate::input::read_regular;
use crate::plan::carry::{self, How};
use crate::plan::host::Host;
use crate::plan::login_files;
use crate::plan::model::Model;
use crate::plan::tools::secrets::{Verdict, is_secret_name, judge_text, shows_credential};

/// Relative to HOME.
const PLACES: &[&str] = &[
    ".aws",
    ".azure",
    ".bash_history",
    ".config/gcloud",
    ".config/gh",
    ".docker/config.json",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".password-store",
    ".ssh",
    ".zsh_history",
];
const SECRET_NAMES: &[&str] = &[".envrc", ".netrc", ".npmrc", ".pgpass", ".pypirc", "auth.json"];
const SECRET_EXTENSIONS: &[&str] = &["env", "jks", "kdbx", "key", "p12", "pem", "pfx"];
/// In a directory, the content of these is searched too.
const SETTINGS_EXTENSIONS: &[&str] = &["cfg", "conf", "ini", "json", "toml", "yaml", "yml"];
const MAX_ENTRIES: usize = 20_000;
/// How many words before a value its name may stand, as in `Authorization: Bearer VALUE`.
const NAME_DISTANCE: usize = 2;
const MIN_TOKEN_LENGTH: usize = 16;

pub struct Private<'a> {
    /// `None` outside a launch.
    model: Option<&'a Model>,
    /// Real paths.
    places: Vec<PathBuf>,
    /// Relative to the private HOME: what the CLI has to write there.
    own: Vec<PathBuf>,
}

impl<'a> Private<'a> {
    pub fn new(harness: &Harness, run: &Run, model: &'a Model) -> Self {
        let host = run.trust.host;
        let mut own: Vec<_> = harness.roots().into_iter().map(Path::to_owned).collect();
        own.extend(harness.carry.login.iter().map(PathBuf::from));
        own.extend(harness.seeds.iter().map(|seed| PathBuf::from(&seed.file)));

        let mut places: Vec<_> = PLACES.iter().map(|place| host.home.join(place)).collect();
        places.extend(own.iter().map(|path| carry::original(harness, host, path)));
        places.extend(login_files::real_files(Some(harness), host));
        places.extend(model.helper_files(&host.home));
        places.push(host.state_dir.clone());
        // The run has copies of the settings, in which tokens stand for the keys.
        for file in run.carried.iter().filter(|file| file.how == How::Copy) {
            if is_settings(&file.path) {
                places.push(file.from.clone());
            }
        }
        let real: Vec<_> = places.iter().filter_map(|place| place.canonicalize().ok()).collect();
        places.extend(real);
        Self { model: Some(model), places, own }
    }

    /// What is private whichever run asks, along with these `other` places.
    pub fn of_host(host: &Host, other: Vec<PathBuf>) -> Self {
        let mut places = other;
        places.extend(PLACES.iter().map(|place| host.home.join(place)));
        places.extend([host.state_dir.clone(), host.config_dir.clone()]);
        let real: Vec<_> = places.iter().filter_map(|place| place.canonicalize().ok()).collect();
        places.extend(real);
        Self { model: None, places, own: Vec::new() }
    }

    pub fn overlaps(&self, path: &Path) -> bool {
        self.places.iter().any(|place| covers(place, path) || covers(path, place))
    }

    /// Whether a link may stand at this path in the private HOME.
    pub fn may_link(&self, link: &Path) -> bool {
        !self.own.iter().any(|own| own.starts_with(link) || link.starts_with(own))
    }

    /// A script's name says nothing: many a guard is called `block-secrets.py`.
    pub fn holds_secret(&self, file: &Path, is_run: bool) -> bool {
        if mentions::is_binary(file) {
            return false;
        }
        let is_code = mentions::is_code(file);
        if has_secret_name(file) {
            return true;
        }
        let text = read_regular(file).unwrap_or_default();
        let is_prose = !is_run && is_markdown(file);
        self.model.is_some_and(|model| model.found_keys().scrub(text.as_bytes()).is_some())
            || text.lines().any(|line| gives_secret(line, is_code || is_prose))
    }

    /// The files beneath `dir` that may hold a secret, unless there are too many to look at.
    pub fn secrets_in(&self, dir: &Path) -> Option<Vec<PathBuf>> {
        let mut found = Vec::new();
        let mut walk = WalkDir::new(dir).into_iter();
        for _ in 0..MAX_ENTRIES {
            let Some(entry) = walk.next() else { return Some(found) };
            let Ok(entry) = entry else { continue };
            let path = entry.path();
            if entry.file_type().is_dir() && is_installed(entry.file_name()) {
                walk.skip_current_dir();
                let config = path.join("config");
                if read_regular(&config)
                    .is_some_and(|text| shows_credential(&text) || text.contains("extraheader"))
                {
                    found.push(config);
                }
            } else if entry.file_type().is_file()
                && (has_secret_name(path) || is_settings(path) && self.holds_secret(path, false))
            {
                found.push(path.to_owned());
            }
        }
        None
    }
}

/// Whether a directory of this name is a tool's work, and too large to go through.
pub fn is_installed(name: &OsStr) -> bool {
    [".git", ".venv", "node_modules"].iter().any(|known| name == *known)
}

fn extension(file: &Path) -> &str {
    file.extension().and_then(OsStr::to_str).unwrap_or_default()
}

fn is_settings(file: &Path) -> bool {
    SETTINGS_EXTENSIONS.contains(&extension(file)) || extension(file) == "jsonc"
}

fn is_markdown(file: &Path) -> bool {
    extension(file) == "md"
}

pub fn has_secret_name(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_env = name == ".env" || name.starts_with(".env.") && !name.ends_with("example");
    let is_named = name.starts_with("id_") || is_secret_name(&name);
    is_env
        || SECRET_NAMES.contains(&&*name)
        || SECRET_EXTENSIONS.contains(&extension(file))
        || is_named && !is_markdown(file) && !mentions::is_code(file)
}

/// Code and prose speak of secrets without holding any, so there the value has to look like one.
fn gives_secret(line: &str, speaks_freely: bool) -> bool {
    if line.starts_with("-----BEGIN") && line.contains("PRIVATE KEY") {
        return true;
    }
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && !"_-+".contains(c);
    let words: Vec<_> = line.split(is_separator).filter(|word| !word.is_empty()).collect();
    for (at, word) in words.iter().enumerate() {
        let is_token = word.len() >= MIN_TOKEN_LENGTH
            && !word.starts_with('-')
            && judge_text(word) == Verdict::Secret;
        let names = &words[at.saturating_sub(NAME_DISTANCE)..at];
        if is_token
            && (words.len() == 1 && !speaks_freely || names.iter().any(|it| is_secret_name(it)))
        {
            return true;
        }
    }
    let Some((name, value)) = line.split_once(['=', ':']) else { return false };
    let value = value.trim_matches([' ', '\t', '"', '\'', ',']);
    let is_literal = !value.is_empty() && !value.starts_with(['$', '[', '{']);
    // A script's variables for its own use are seldom exported.
    (!speaks_freely || name.starts_with("export ")) && is_literal && is_secret_name(name)
}
