//! Reads the commands, paths and plugins out of the CLI's settings, as its contract says.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::needs::{Cause, Kind, Named, Needs, Weight};
use super::urls::GuardUrl;
use super::{Run, cannot_guard};
use crate::error::Result;
use crate::harness::invocation::Invocation;
use crate::harness::refers::{References, Refers};
use crate::harness::{Harness, Object, settings};
use crate::input::read_regular;
use crate::plan::carry;
use crate::plan::environment::Env;
use crate::plan::git::scripts::Scripts;
use crate::plan::git::shell::{self, Scope};
use crate::plan::host::Host;
use crate::plan::sources::{self, Field, Found, Origin, Sources};
use crate::text::shell_quote;

/// The options with which uv and the like are told where the project is that they run.
const PROJECT_OPTIONS: &[&str] = &["--directory", "--project"];
/// A marketplace lists plugins, which list no more.
const MAX_PLUGIN_DEPTH: usize = 2;

struct Reader<'a, 'b> {
    call: &'a Invocation<'a>,
    refers: &'a Refers,
    run: &'a Run<'a>,
    sources: &'a Sources<'a>,
    needs: &'a mut Needs<'b>,
    plugins: BTreeSet<PathBuf>,
    guard_urls: Vec<GuardUrl>,
    front_matters: Vec<(Named, Value)>,
}

/// One value in the settings.
struct Setting {
    value: Value,
    cause: Cause,
    /// Where a relative path in it starts.
    beside: Named,
}

#[derive(Clone, Copy)]
struct Plugin<'a> {
    dir: &'a Named,
    cause: &'a Cause,
    depth: usize,
}

/// Adds to `needs`, and returns the guards that are no files.
pub fn read(
    call: &Invocation,
    run: &Run,
    sources: &Sources,
    needs: &mut Needs,
) -> Result<Vec<GuardUrl>> {
    let refers = &call.harness.carry.refers;
    let plugins = BTreeSet::new();
    let markdown = refers.hooks_in_front_matter.iter().flat_map(|it| needs.carried_matching(it));
    let front_matters =
        markdown.filter_map(|file| Some((file.clone(), front_matter(&file.path)?))).collect();
    let mut reader = Reader {
        call,
        refers,
        run,
        sources,
        needs,
        plugins,
        guard_urls: Vec::new(),
        front_matters,
    };
    reader.references(&refers.settings, None)?;
    for pattern in &refers.plugin_dirs {
        for dir in reader.needs.carried_matching(pattern) {
            reader.plugin(&dir, &Cause::new(format!("~/{pattern}"), true), 1)?;
        }
    }
    reader.check_unparsed()?;
    reader.needs.add_imports();
    reader.needs.add_links_in_carried();
    Ok(reader.guard_urls)
}

impl Reader<'_, '_> {
    fn references(&mut self, references: &References, plugin: Option<Plugin>) -> Result<()> {
        for mut guard in self.settings(&references.guards, plugin) {
            guard.cause.weight = Weight::Guard;
            // The CLI finds a plugin's guard only if it can read the plugin.
            if let Some(plugin) = plugin {
                self.needs.add(plugin.dir.clone(), Kind::Data, &guard.cause);
            }
            if let Some(url) = guard.value["url"].as_str() {
                let named_by = guard.cause.named_by.clone();
                self.guard_urls.push(GuardUrl { named_by, url: url.into() });
            }
            self.command(&guard, plugin)?;
        }
        for command in self.settings(&references.commands, plugin) {
            self.command(&command, plugin)?;
        }
        for setting in self.settings(&references.paths, plugin) {
            if let Some(named) = self.path(&setting) {
                self.needs.add(named, Kind::Data, &setting.cause);
            }
        }
        let depth = plugin.map_or(1, |outer| outer.depth + 1);
        for setting in self.settings(&references.plugins, plugin) {
            if let Some(dir) = self.path(&setting) {
                self.plugin(&dir, &setting.cause, depth)?;
            }
        }
        Ok(())
    }

    fn plugin(&mut self, dir: &Named, cause: &Cause, depth: usize) -> Result<()> {
        if depth > MAX_PLUGIN_DEPTH || !self.plugins.insert(dir.path.clone()) {
            return Ok(());
        }
        self.needs.add(dir.clone(), Kind::Data, cause);
        self.references(&self.refers.plugin, Some(Plugin { dir, cause, depth }))
    }

    fn settings(&self, references: &[String], plugin: Option<Plugin>) -> Vec<Setting> {
        let mut all = Vec::new();
        for reference in references {
            if let Some(path) = reference.strip_prefix("hooks:") {
                all.extend(self.in_front_matters(path));
            }
            let (plain, filter) = self.refers.expand(reference);
            for reference in &plain {
                let mut found = match (plugin, reference.strip_prefix("flag:")) {
                    (Some(plugin), _) => self.in_plugin(reference, plugin),
                    (None, Some(flag)) => self.in_arguments(flag),
                    (None, None) => self.in_sources(reference),
                };
                found.retain(|it| filter.is_none_or(|(key, value)| it.value[key] == value));
                all.extend(found);
            }
        }
        all
    }

    fn in_sources(&self, reference: &str) -> Vec<Setting> {
        let setting = |Found { field, value }: Found| {
            let beside = match &field.origin {
                Origin::Home(file) => self.needs.in_home(file).parent(),
                _ => Named::outside_home(self.run.trust.workspace),
            };
            let cause = Cause::new(field.describe(), self.is_trusted(&field));
            Setting { value, cause: cause.in_arguments(field.origin == Origin::Arguments), beside }
        };
        self.sources.all(reference, "").into_iter().map(setting).collect()
    }

    fn in_front_matters(&self, path: &str) -> Vec<Setting> {
        let mut all = Vec::new();
        for (file, document) in &self.front_matters {
            for value in sources::values_at(document, path) {
                let cause =
                    Cause::new(file.path.display().to_string(), self.needs.is_users(&file.path));
                all.push(Setting { value, cause, beside: file.parent() });
            }
        }
        all
    }

    fn is_trusted(&self, field: &Field) -> bool {
        match &field.origin {
            // The workspace's own files are named by a relative path.
            Origin::Uncopied(file) => file.is_absolute() && self.needs.is_users(file),
            _ => self.sources.real_file(field).is_none_or(|file| self.needs.is_users(file)),
        }
    }

    /// `--flag` for each value of that flag, or `--flag:a.b` where each is JSON or a file of it.
    fn in_arguments(&self, reference: &str) -> Vec<Setting> {
        let (flag, path) = reference.split_once(':').unwrap_or((reference, ""));
        let (trust, flags) = (self.run.trust, [flag.to_owned()]);
        let items = self.call.args.items.iter().filter(|item| item.is_flag(&flags));
        let mut all = Vec::new();
        for text in items.flat_map(|item| item.values()).filter_map(|value| value.to_str()) {
            let (values, is_trusted) = if path.is_empty() {
                (vec![text.into()], true)
            } else if let Ok(document) = serde_json::from_str(text) {
                (sources::values_at(&document, path), true)
            } else {
                let file = trust.host.base(trust.workspace).absolute(text.as_ref());
                let document = settings::read(&file, &file).into();
                (sources::values_at(&document, path), self.needs.is_users(&file))
            };
            all.extend(values.into_iter().map(|value| Setting {
                value,
                cause: Cause::new(flag.to_owned(), is_trusted).in_arguments(true),
                beside: Named::outside_home(trust.workspace),
            }));
        }
        all
    }

    fn in_plugin(&self, reference: &str, plugin: Plugin) -> Vec<Setting> {
        let (name, path) = reference.split_once(':').unwrap_or_default();
        let file = plugin.dir.path.join(name);
        let values = sources::values_at(&settings::read(name, &file).into(), path);
        let setting = |value| {
            let is_trusted = plugin.cause.is_trusted && self.needs.is_users(&file);
            let cause = Cause::new(file.display().to_string(), is_trusted);
            let cause = cause.in_arguments(plugin.cause.is_argument);
            Setting { value, cause, beside: plugin.dir.clone() }
        };
        values.into_iter().map(setting).collect()
    }

    fn path(&self, setting: &Setting) -> Option<Named> {
        let text = setting.value.as_str()?;
        Some(self.needs.named(text.strip_prefix("file://").unwrap_or(text), &setting.beside))
    }

    fn command(&mut self, setting: &Setting, plugin: Option<Plugin>) -> Result<()> {
        let Some(line) = shell_line(&setting.value) else { return Ok(()) };
        let (host, cause) = (self.run.trust.host, &setting.cause);
        let bare = self.files_of(&line, &host.env, plugin);
        if cause.weight == Weight::Guard {
            let confined = self.files_of(&line, self.run.env, plugin);
            if let Some((lost, _)) = bare.iter().find(|it| it.0.exists() && !confined.contains(it))
            {
                let what = format!("finds {} by a variable that differs in a run", lost.display());
                let remedy = "Pass the variable with `--env NAME`, or write the path in full.";
                return Err(cannot_guard(&cause.named_by, &what, remedy));
            }
        }
        for (path, kind) in bare {
            let named = self.needs.named_in(&line, path);
            self.needs.add(named, kind, cause);
        }
        Ok(())
    }

    /// The files that `line` runs or is given, if its variables are those of `env`.
    fn files_of(&self, line: &str, env: &Env, plugin: Option<Plugin>) -> Vec<(PathBuf, Kind)> {
        let workspace = self.run.trust.workspace;
        let host = Host { env: self.variables(env, plugin), ..self.run.trust.host.clone() };
        let search: Vec<_> = std::env::split_paths(host.var("PATH").unwrap_or_default()).collect();
        let is_shadowed = |path: &PathBuf| {
            let position = search.iter().position(|dir| Some(&**dir) == path.parent());
            let name = path.file_name().unwrap_or_default();
            let is_spelt_out = line.contains(&format!("/{}", name.display()));
            !is_spelt_out
                && search[..position.unwrap_or(0)].iter().any(|it| it.join(name).is_file())
        };
        let mut programs = Scripts::new(&host, workspace, &search).of_line(line);
        programs.retain(|path| !is_shadowed(path));

        let variable = |name: &str| Some(host.var(name)?.to_str()?.to_owned());
        let scope = Scope { top: &workspace.to_string_lossy(), variable: &variable };
        let mut operands = Vec::new();
        for words in shell::commands(line, &scope) {
            for pair in words.windows(2) {
                let (option, word) = pair[1].split_once('=').unwrap_or((&pair[0], &pair[1]));
                let path = host.base(workspace).absolute(word.as_ref());
                if !word.starts_with(['/', '~']) || programs.contains(&path) {
                    continue;
                }
                if path.is_file() {
                    operands.push((path, Kind::Operand));
                } else if PROJECT_OPTIONS.contains(&option) {
                    operands.push((path.join(".venv/bin/python"), Kind::Program));
                    operands.push((path, Kind::Data));
                } else if !["cd", "mkdir"].contains(&&*words[0]) && !self.run.trust.is_shared(&path)
                {
                    operands.push((path, Kind::Mentioned));
                }
            }
        }
        programs.into_iter().map(|path| (path, Kind::Program)).chain(operands).collect()
    }

    /// `env` as a command gets it, but with the real HOME, where the files are to be found.
    fn variables(&self, env: &Env, plugin: Option<Plugin>) -> Env {
        let (harness, host) = (self.call.harness, self.run.trust.host);
        let mut env = env.clone();
        for found in self.sources.all("env:*", "").into_iter().rev() {
            if let Some(value) = found.text()
                && found.field.origin != Origin::Environment
                && self.is_trusted(&found.field)
            {
                env.insert(found.field.name().into(), value.into());
            }
        }
        env.insert("HOME".into(), host.home.clone().into());
        if let Some(name) = &harness.carry.moved_by
            && let Some(dir) = host.var(name)
            && self.sets_inside(name)
        {
            env.insert(name.clone(), dir.into());
        }
        for name in &self.refers.workspace_variables {
            env.insert(name.clone(), self.run.trust.workspace.into());
        }
        if let Some(plugin) = plugin {
            let dir = OsString::from(&plugin.dir.path);
            env.extend(self.refers.plugin_variables.iter().map(|it| (it.clone(), dir.clone())));
        }
        env
    }

    fn sets_inside(&self, variable: &str) -> bool {
        let pinned = self.call.harness.always.settings.get("env");
        self.run.env.contains_key(variable) || pinned.is_some_and(|it| it.get(variable).is_some())
    }

    /// A CLI may read a file that does not parse here, so one that mentions a guard is not passed over.
    fn check_unparsed(&self) -> Result<()> {
        for file in self.run.carried {
            if !self.sources.unparsed().any(|path| path == file.path) {
                continue;
            }
            let text = read_regular(&file.from).unwrap_or_default();
            let is_mentioned = |reference: &String| {
                let (_, path) = reference.split_once(':').unwrap_or_default();
                let path = path.replace(" where ", ".");
                path.split(['.', '=']).all(|key| key == "*" || text.contains(key))
            };
            if self.refers.settings.guards.iter().any(is_mentioned) {
                let what = "is not known, since that file does not parse";
                return Err(cannot_guard(&file.from.to_string_lossy(), what, "Correct the file."));
            }
        }
        Ok(())
    }
}

/// The YAML at the top of a Markdown file, if that mentions hooks.
fn front_matter(file: &Path) -> Option<Value> {
    let text = read_regular(file)?;
    let (yaml, _) = text.strip_prefix("---")?.split_once("\n---")?;
    // A description is often no valid YAML, and the CLI reads the hooks all the same.
    let mut lines = yaml.lines().skip_while(|line| !line.starts_with("hooks:"));
    let first = lines.next()?;
    let rest = lines.take_while(|line| !line.starts_with(char::is_alphabetic));
    serde_saphyr::from_str(&[first].into_iter().chain(rest).collect::<Vec<_>>().join("\n")).ok()
}

/// Any form of command as a line of shell. The CLIs fill in `${NAME}` in single words too.
fn shell_line(value: &Value) -> Option<String> {
    let quote = |word: &str| {
        if word.contains("${") && !word.contains(['"', '\\', '`']) {
            format!("\"{word}\"")
        } else {
            shell_quote(word)
        }
    };
    let words = |list: &[Value]| {
        list.iter().filter_map(Value::as_str).map(quote).collect::<Vec<_>>().join(" ")
    };
    let line = match (value.get("command").unwrap_or(value), &value["args"]) {
        (Value::String(program), Value::Array(args)) => {
            format!("{} {}", quote(program), words(args))
        }
        (Value::String(line), _) => line.clone(),
        (Value::Array(list), _) => words(list),
        _ => return None,
    };
    Some(match value["cwd"].as_str() {
        Some(dir) => format!("cd {}; {line}", quote(dir)),
        None => line,
    })
}

/// The tables that are keyed by a path in the CLI's directory, with the private HOME's paths.
/// Codex runs a hook only if it finds its trust under the path of the file that holds the hook.
pub fn rekeyed(
    harness: &Harness,
    host: &Host,
    sources: &Sources,
    private_home: &Path,
) -> Vec<(Field, Value)> {
    let own_dir = harness.carry.moved_by.as_ref().and_then(|name| harness.store_env.get(name));
    let own_dir = Path::new(own_dir.map_or("", String::as_str));
    let original = carry::original(harness, host, own_dir);
    let Ok(real_dir) = original.canonicalize() else { return Vec::new() };
    let moved = |key: &String| {
        let mut dirs = Path::new(key).ancestors().skip(1).filter(|dir| dir.is_absolute());
        let dir = dirs.find(|dir| dir.canonicalize().is_ok_and(|real| real == real_dir))?;
        let inner = Path::new(key).strip_prefix(dir).ok()?;
        Some(private_home.join(own_dir).join(inner).to_string_lossy().into_owned())
    };
    let mut edits = Vec::new();
    for found in harness.carry.refers.keyed_by_path.iter().flat_map(|it| sources.all(it, "")) {
        let Value::Object(table) = &found.value else { continue };
        let entry =
            |(key, value): (&String, &Value)| (moved(key).unwrap_or(key.clone()), value.clone());
        let edited: Object = table.iter().map(entry).collect();
        if edited != *table {
            edits.push((found.field, edited.into()));
        }
    }
    edits
}
