//! The places from which a CLI takes its endpoint and its keys, and references into them:
//! `env:NAME`, `settings:a.b`, `FILE:a.b`, `workspace/FILE:a.b`, `/FILE:a.b`,
//! `managed:NAME`, `flag:--name` and `run:headless`.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::carry::{Carried, How};
use super::environment::Env;
use super::pins::Given;
use crate::files::dir;
use crate::harness::Harness;
use crate::harness::gateway::EnvTable;
use crate::harness::glob::{self, matches_name};
use crate::harness::invocation::{Invocation, Mode};
use crate::input;

/// In place of a provider's name: every provider, in every profile.
pub const EVERY: &str = "*";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Environment,
    /// The settings given on the command line.
    Arguments,
    /// A file that is carried in, by its path under HOME.
    Home(PathBuf),
    /// A file of the workspace's or the system's, which the agent reads as it is.
    Uncopied(PathBuf),
    Run,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub origin: Origin,
    pub path: Vec<String>,
}

pub struct Found {
    pub field: Field,
    pub value: Value,
}

pub struct Sources<'a> {
    harness: &'a Harness,
    workspace: &'a Path,
    env: Value,
    given: Value,
    /// The file that the arguments' settings came from.
    given_file: Option<&'a Path>,
    reads_user_file: bool,
    run: Value,
    profile: Option<String>,
    files: Vec<(&'a Carried, OnceCell<Option<Value>>)>,
    /// The real files whose values decided where keys go.
    decisive: RefCell<BTreeSet<PathBuf>>,
    /// The first file that does not parse, and yet mentions a setting that was to decide that.
    in_doubt: OnceCell<PathBuf>,
}

impl Field {
    pub fn name(&self) -> &str {
        self.path.last().map_or("", String::as_str)
    }

    pub fn describe(&self) -> String {
        let path = self.path.join(".");
        match &self.origin {
            Origin::Environment => format!("${path}"),
            Origin::Arguments | Origin::Run => format!("{path} in the arguments"),
            Origin::Home(file) => format!("{path} in ~/{}", file.display()),
            Origin::Uncopied(file) => format!("{path} in {}", file.display()),
        }
    }
}

impl Found {
    pub fn text(&self) -> Option<&str> {
        self.value.as_str().map(str::trim).filter(|text| !text.is_empty())
    }

    /// The value as a condition spells it.
    fn as_word(&self) -> String {
        self.value.as_str().map_or_else(|| self.value.to_string(), Into::into)
    }

    pub fn is_off(&self) -> bool {
        ["0", "false", "no", "off"].contains(&self.as_word().to_lowercase().as_str())
    }
}

fn descend(value: &Value, rest: &[&str], field: &mut Field, found: &mut Vec<Found>) {
    let Some((first, rest)) = rest.split_first() else {
        if !value.is_null() && value != "" {
            found.push(Found { field: field.clone(), value: value.clone() });
        }
        return;
    };
    let members = value.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value));
    let items = value.as_array().into_iter().flatten().enumerate();
    for (key, inner) in members.chain(items.map(|(at, value)| (at.to_string(), value))) {
        if matches_name(first, &key) {
            field.path.push(key);
            descend(inner, rest, field, found);
            field.path.pop();
        }
    }
}

/// The values at a dotted path in one document.
pub fn values_at(document: &Value, path: &str) -> Vec<Value> {
    entries_at(document, path).into_iter().map(|(_, value)| value).collect()
}

/// As [`values_at`], each with the keys that lead to it.
pub fn entries_at(document: &Value, path: &str) -> Vec<(Vec<String>, Value)> {
    let (path, mut found): (Vec<_>, _) = (path.split('.').collect(), Vec::new());
    descend(document, &path, &mut Field { origin: Origin::Run, path: Vec::new() }, &mut found);
    found.into_iter().map(|found| (found.field.path, found.value)).collect()
}

impl<'a> Sources<'a> {
    pub fn new(
        call: &Invocation<'a>,
        workspace: &'a Path,
        env: &Env,
        given: &'a Given,
        profile: Option<String>,
        carried: &'a [Carried],
    ) -> Self {
        let env = env.iter().map(|(name, value)| (name.clone(), json!(value.to_string_lossy())));
        let flags = call.args.items.iter().filter_map(|item| {
            Some((item.flag.clone()?, item.text().filter(|it| !it.is_empty()).unwrap_or("1")))
        });
        let copies = carried.iter().filter(|file| file.how != How::Link);
        let mut sources = Self {
            harness: call.harness,
            given_file: given.file.as_deref(),
            reads_user_file: true,
            workspace,
            env: env.collect(),
            given: given.settings.clone().into(),
            run: json!({"headless": call.mode() == Mode::Headless, "flag": flags.collect::<Value>()}),
            profile,
            files: copies.map(|file| (file, OnceCell::new())).collect(),
            decisive: RefCell::default(),
            in_doubt: OnceCell::new(),
        };
        let unread_when = &call.harness.settings.file_unread_when;
        sources.reads_user_file =
            unread_when.is_empty() || !unread_when.iter().all(|it| sources.holds(it, ""));
        sources
    }

    pub fn reads_user_file(&self) -> bool {
        self.reads_user_file
    }

    /// Every value that a reference names, the one that the CLI would use first.
    pub fn all(&self, reference: &str, provider: &str) -> Vec<Found> {
        let (place, path) = reference.split_once(':').unwrap_or((reference, ""));
        let workspace = self.workspace.to_string_lossy();
        let segment = |name| match name {
            "$provider" => provider,
            "$workspace" => &workspace,
            name => name,
        };
        let path: Vec<_> = path.split('.').map(segment).collect();
        let mut found = Vec::new();
        self.search(place, &path, provider, &mut found);
        found
    }

    /// A variable's values in those of the tables that the CLI reads.
    pub fn in_tables(&self, tables: &[EnvTable], name: &str) -> Vec<Found> {
        let read = tables.iter().filter(|table| table.when.iter().all(|it| self.holds(it, "")));
        read.flat_map(|table| self.all(&format!("{}.{name}", table.at), "")).collect()
    }

    fn search(&self, place: &str, path: &[&str], provider: &str, found: &mut Vec<Found>) {
        let mut look = |origin, document: &Value, path: &[&str]| {
            descend(document, path, &mut Field { origin, path: Vec::new() }, found)
        };
        match (place, place.strip_prefix("workspace/")) {
            ("run", _) if path == ["provider"] => look(Origin::Run, &json!(provider), &[]),
            ("run", _) => look(Origin::Run, &self.run, path),
            ("flag", _) => look(Origin::Run, &self.run["flag"], path),
            ("process", _) => look(Origin::Environment, &self.env, path),
            ("managed", _) => {
                found.extend(self.in_tables(&self.harness.gateway.managed_env, &path.join(".")));
            }
            ("env", _) => {
                let tables = self.harness.gateway.env_in.iter().filter_map(|it| it.split_once(':'));
                for (place, table) in tables.filter(|(place, _)| *place != "env") {
                    let path: Vec<_> = table.split('.').chain(path.iter().copied()).collect();
                    self.search(place, &path, provider, found);
                }
                self.search("process", path, provider, found);
            }
            ("settings", _) => {
                look(Origin::Arguments, &self.given, path);
                let channel = &self.harness.settings;
                let mut files = Vec::new();
                if provider == EVERY {
                    files.extend(
                        channel.profile_file.as_ref().map(|it| it.replace("{profile}", "*")),
                    );
                }
                if provider == EVERY || self.reads_user_file {
                    files.extend(self.profile.iter().chain(&channel.file).cloned());
                }
                for file in files.iter().chain(&channel.system_file) {
                    self.search(file, path, provider, found);
                }
            }
            (_, Some(file)) => look(
                Origin::Uncopied(file.into()),
                &self.harness.settings.read(file, &self.workspace.join(file)).into(),
                path,
            ),
            _ if place.starts_with('/') => {
                let (dir, pattern) = place.rsplit_once('/').unwrap_or_default();
                // Of the files in a drop-in directory, the last by name wins.
                let mut entries: Vec<_> = dir::entries(dir.as_ref()).collect();
                entries.sort_by_key(|entry| std::cmp::Reverse(entry.file_name()));
                let entries = entries.into_iter();
                for entry in
                    entries.filter(|it| matches_name(pattern, &it.file_name().to_string_lossy()))
                {
                    look(
                        Origin::Uncopied(entry.path()),
                        &self.harness.settings.read(entry.path(), &entry.path()).into(),
                        path,
                    );
                }
            }
            _ => {
                for (file, content) in &self.files {
                    if matches_name(place, &file.path.to_string_lossy())
                        && let Some(document) = content.get_or_init(|| file.parse())
                    {
                        look(Origin::Home(file.path.clone()), document, path);
                    }
                }
            }
        }
    }

    /// The value that the CLI would use, for a decision about where keys go.
    pub fn decide(&self, reference: &str, provider: &str) -> Option<Found> {
        let found = self.all_deciding(reference, provider).into_iter().next()?;
        self.note_decisive(&found.field);
        Some(found)
    }

    /// As [`Self::all`], and notes a file that may hold one more value. A CLI can read some files
    /// that do not parse here: Claude Code takes JSON that is not UTF-8, for one.
    fn all_deciding(&self, reference: &str, provider: &str) -> Vec<Found> {
        let found = self.all(reference, provider);
        let name = reference.rsplit([':', '.']).next().unwrap_or_default().trim_end_matches('*');
        let is_in_files = !reference.starts_with("flag:") && !reference.starts_with("run:");
        for file in self.unparsed_files() {
            if is_in_files && input::read_regular(&file.from).is_some_and(|it| it.contains(name)) {
                self.in_doubt.get_or_init(|| file.path.clone());
            }
        }
        found
    }

    pub fn in_doubt(&self) -> Option<&Path> {
        self.in_doubt.get().map(PathBuf::as_path)
    }

    fn note_decisive(&self, field: &Field) {
        self.decisive.borrow_mut().extend(self.real_file(field).map(Path::to_owned));
    }

    pub fn real_file(&self, field: &Field) -> Option<&'a Path> {
        match &field.origin {
            Origin::Arguments => self.given_file,
            Origin::Home(path) => {
                self.files.iter().find(|(file, _)| file.path == *path).map(|(file, _)| &*file.from)
            }
            _ => None,
        }
    }

    /// Whether a condition holds: one of the tests that `|` joins.
    pub fn holds(&self, condition: &str, provider: &str) -> bool {
        condition.split('|').map(str::trim).any(|test| match test.strip_prefix('!') {
            Some(test) => !self.passes(test, provider),
            None => self.passes(test, provider),
        })
    }

    /// `REFERENCE` or `REFERENCE=glob`. Where a reference covers several names, one is enough.
    fn passes(&self, test: &str, provider: &str) -> bool {
        let (reference, glob) = match test.split_once('=') {
            Some((reference, glob)) => (reference, Some(glob)),
            None => (test, None),
        };
        let mut names = BTreeSet::new();
        for found in self.all_deciding(reference, provider) {
            // The first value of a name overrides the others.
            if !names.insert(found.field.name().to_owned()) {
                continue;
            }
            self.note_decisive(&found.field);
            let passes = match glob {
                Some(glob) => glob::matches(glob, found.as_word().as_ref(), None),
                None => !found.is_off(),
            };
            if passes {
                return true;
            }
        }
        false
    }

    /// The first of these templates whose every `{REFERENCE}` has a value.
    pub fn fill(&self, templates: &[String], provider: &str) -> Option<String> {
        templates.iter().find_map(|template| {
            let mut parts = template.split('{');
            let start = parts.next()?.to_owned();
            parts.try_fold(start, |text, part| {
                let (reference, rest) = part.split_once('}')?;
                Some(text + self.decide(reference, provider)?.text()? + rest)
            })
        })
    }

    /// The files that were consulted and could not be parsed, so that their keys are not known.
    pub fn unparsed(&self) -> impl Iterator<Item = &Path> {
        self.unparsed_files().map(|file| &*file.path)
    }

    fn unparsed_files(&self) -> impl Iterator<Item = &Carried> {
        let unparsed = self.files.iter().filter(|(_, content)| content.get() == Some(&None));
        unparsed.map(|(file, _)| *file)
    }

    pub fn into_decisive(self) -> BTreeSet<PathBuf> {
        self.decisive.into_inner()
    }
}
