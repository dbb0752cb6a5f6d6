//! The files that the settings need, those that these need in turn, and which of them are granted.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use tracing::debug;
use walkdir::WalkDir;

use super::private::{self, Private};
use super::{Run, mentions};
use crate::contract::path::covers;
use crate::files::dir;
use crate::harness::Harness;
use crate::harness::glob::matches_name;
use crate::input::read_regular;
use crate::plan::carry::{self, How};
use crate::plan::grants::around;
use crate::plan::model::Model;
use crate::plan::toolchains::{Toolchains, interpreter_of};

pub const CROWDED: &str = "Python would have to list it, and it holds what is private";

/// Of files that lead to one another. Claude Code follows five imports.
const MAX_DEPTH: usize = 8;
/// How far into a skill or a plugin links are looked for.
const LINK_DEPTH: usize = 2;
/// Of the imports in one file, which an agent may have written.
const MAX_IMPORTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// Without it the launch warns.
    Convenience,
    /// Without it the launch is refused.
    Guard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Program,
    /// A file or a directory that is read.
    Data,
    /// A file that a command is given, to read or to write.
    Operand,
    Instructions,
    /// A directory that Python lists to find a script's modules.
    Modules,
    /// What a guard's text names, or a directory that a command is given. It is as likely to be
    /// something to protect or to work on as something to read.
    Mentioned,
}

/// Why a file is needed.
#[derive(Clone)]
pub struct Cause {
    pub named_by: String,
    /// No run could have written what names the file.
    pub is_trusted: bool,
    /// The CLI's arguments lead to it, and no settings file.
    pub is_argument: bool,
    pub weight: Weight,
    depth: usize,
}

impl Cause {
    pub fn new(named_by: String, is_trusted: bool) -> Self {
        Self { named_by, is_trusted, is_argument: false, weight: Weight::Convenience, depth: 0 }
    }

    pub fn in_arguments(self, is_argument: bool) -> Self {
        Self { is_argument, ..self }
    }
}

/// A path as the bare CLI would open it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Named {
    pub path: PathBuf,
    /// Where a run looks for it in its own HOME, if it is named by way of HOME.
    link: Option<PathBuf>,
}

impl Named {
    pub fn outside_home(path: &Path) -> Self {
        Self { path: path.to_owned(), link: None }
    }

    pub fn parent(&self) -> Self {
        self.join("..".as_ref())
    }

    fn join(&self, relative: &Path) -> Self {
        let link = self.link.as_ref().and_then(|link| normalised(&link.join(relative)));
        Self { path: normalised(&self.path.join(relative)).unwrap_or_default(), link }
    }
}

/// `path` without `.` and `..`, unless it leads above its start.
fn normalised(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => plain.pop().then_some(())?,
            _ => plain.push(part),
        }
    }
    Some(plain)
}

pub struct Need {
    pub real: PathBuf,
    pub link: Option<PathBuf>,
    pub link_target: PathBuf,
    pub named_by: String,
    pub weight: Weight,
    /// Why it was not granted.
    pub withheld: Option<&'static str>,
    /// It is a directory whose names may be listed, and of whose files only some are granted.
    pub is_listed: bool,
}

pub struct Needs<'a> {
    harness: &'a Harness,
    run: &'a Run<'a>,
    private: Private<'a>,
    seen: BTreeSet<(Named, Kind, Weight, bool)>,
    pub all: Vec<Need>,
    pub reads: BTreeSet<PathBuf>,
    pub imports: Vec<PathBuf>,
}

impl<'a> Needs<'a> {
    pub fn new(harness: &'a Harness, run: &'a Run<'a>, model: &'a Model) -> Self {
        let private = Private::new(harness, run, model);
        let (seen, reads) = (BTreeSet::new(), BTreeSet::new());
        Self { harness, run, private, seen, all: Vec::new(), reads, imports: Vec::new() }
    }

    /// Whether `file` is one that no run could have written.
    pub fn is_users(&self, file: &Path) -> bool {
        let trust = self.run.trust;
        let is_beyond_runs =
            |real: &Path| !trust.is_writable(real) && !trust.lies_in_a_workspace(real);
        !trust.is_writable(file) && trust.follow(file).is_some_and(|real| is_beyond_runs(&real))
    }

    /// One of the CLI's own files, by its path in the private HOME.
    pub fn in_home(&self, path: &Path) -> Named {
        let original = carry::original(self.harness, self.run.trust.host, path);
        Named { path: original, link: Some(path.to_owned()) }
    }

    /// The carried files and directories that match a pattern, which may have `*` in any segment.
    pub fn carried_matching(&self, pattern: &str) -> Vec<Named> {
        let mut paths = vec![PathBuf::new()];
        for segment in pattern.split('/') {
            let matching = |dir: PathBuf| {
                if !segment.contains('*') {
                    return vec![dir.join(segment)];
                }
                let names = dir::entries(&self.in_home(&dir).path).map(|entry| entry.file_name());
                let names = names.filter(|name| matches_name(segment, &name.to_string_lossy()));
                names.map(|name| dir.join(name)).collect()
            };
            paths = paths.into_iter().flat_map(matching).collect();
        }
        paths.retain(|path| self.run.carried.iter().any(|file| covers(&file.path, path)));
        paths.iter().map(|path| self.in_home(path)).collect()
    }

    /// A path as a setting or a file's text spells it.
    pub fn named(&self, text: &str, beside: &Named) -> Named {
        let home = Named { path: self.run.trust.host.home.clone(), link: Some(PathBuf::new()) };
        match mentions::under_home(text) {
            Some(inner) => home.join(inner.as_ref()),
            None if text.starts_with('/') => Named::outside_home(text.as_ref()),
            None => beside.join(text.as_ref()),
        }
    }

    /// A path that was found in a line of shell, which may have reached it by way of HOME.
    pub fn named_in(&self, line: &str, path: PathBuf) -> Named {
        let host = self.run.trust.host;
        let mut link = None;
        if let Some(name) = &self.harness.carry.moved_by
            && line.contains(name)
            && let (Some(dir), Some(declared)) = (host.dir(name), self.harness.store_env.get(name))
            && let Ok(inner) = path.strip_prefix(dir)
        {
            link = normalised(&Path::new(declared).join(inner));
        } else if (line.contains('~') || line.contains("HOME"))
            && let Ok(inner) = path.strip_prefix(&host.home)
        {
            link = normalised(inner);
        }
        Named { path, link }
    }

    /// What the user's instruction files import, and what the workspace's do.
    pub fn add_imports(&mut self) {
        for pattern in &self.harness.carry.refers.imports_in {
            let mut files = Vec::new();
            if let Some(name) = pattern.strip_prefix("workspace/") {
                files.push((Named::outside_home(&self.run.trust.workspace.join(name)), false));
            } else {
                files.extend(self.carried_matching(pattern).into_iter().map(|file| (file, true)));
            }
            for (file, is_own) in files {
                let Ok(real) = file.path.canonicalize() else { continue };
                let is_trusted = is_own && self.is_users(&file.path);
                self.imports_of(
                    &file,
                    &real,
                    &Cause::new(file.path.display().to_string(), is_trusted),
                );
            }
        }
    }

    /// The targets of the links inside skills and the like, as a dotfile manager leaves them.
    pub fn add_links_in_carried(&mut self) {
        for file in self.run.carried.iter().filter(|file| file.how == How::Link) {
            if self.run.trust.is_writable(&file.from) {
                continue;
            }
            let walk = WalkDir::new(&file.from).min_depth(1).max_depth(LINK_DEPTH).into_iter();
            let entries = walk.filter_entry(|entry| !private::is_installed(entry.file_name()));
            let cause = Cause::new(format!("a link in ~/{}", file.path.display()), true);
            for link in entries.flatten().filter(|entry| entry.path_is_symlink()) {
                self.add(Named::outside_home(link.path()), Kind::Data, &cause);
            }
        }
    }

    pub fn add(&mut self, named: Named, kind: Kind, cause: &Cause) {
        // What is missing fails without stockade too.
        let Ok(real) = named.path.canonicalize() else { return };
        let is_output = kind == Kind::Operand && mentions::is_log(&real);
        let is_new = self.seen.insert((named.clone(), kind, cause.weight, cause.is_trusted));
        if is_output || !is_new || !(real.is_file() || real.is_dir()) {
            return;
        }
        let is_system = Toolchains::none(self.run.trust).is_system(&real);
        let mut need = Need {
            link: named.link.clone().filter(|link| self.private.may_link(link)),
            link_target: real.clone(),
            real: real.clone(),
            named_by: cause.named_by.clone(),
            weight: cause.weight,
            withheld: None,
            is_listed: false,
        };
        // Python finds its environment by the path that it was started under.
        let environment = named.parent().parent();
        let is_in_venv = kind == Kind::Program && environment.path.join("pyvenv.cfg").is_file();
        if is_in_venv {
            need.link = environment.link.filter(|link| self.private.may_link(link));
            need.link_target = environment.path;
        }
        if !is_system || is_in_venv {
            need.withheld = self.why_withheld(&named.path, &real, kind, cause);
        }
        debug!(?real, ?kind, withheld = need.withheld, "named by the CLI's settings");
        let is_granted = need.withheld.is_none() && !self.run.trust.is_writable(&real);
        if kind == Kind::Modules {
            need.is_listed = is_granted && !is_system;
        } else if is_granted && real.is_dir() && !is_system {
            self.grant_dir(&mut need, cause);
        } else if is_granted && (is_in_venv || !is_system) {
            self.reads.insert(real.clone());
            if is_in_venv || kind == Kind::Program && mentions::is_binary(&real) {
                let bin = named.path.parent().filter(|_| is_in_venv).unwrap_or("".as_ref());
                self.reads
                    .extend(Toolchains::find(self.run.trust, bin.as_ref(), &named.path).reads);
            }
        }
        self.all.push(need);

        if is_system || !real.is_file() || cause.depth == MAX_DEPTH {
            return;
        }
        let is_trusted = cause.is_trusted && self.is_users(&named.path);
        let onward = Cause { is_trusted, depth: cause.depth + 1, ..cause.clone() };
        if kind == Kind::Instructions {
            self.imports_of(&named, &real, &onward);
        } else if kind == Kind::Program || kind != Kind::Mentioned && mentions::is_code(&real) {
            self.parts_of_script(&named, &real, &onward);
        }
    }

    fn why_withheld(
        &self,
        path: &Path,
        real: &Path,
        kind: Kind,
        cause: &Cause,
    ) -> Option<&'static str> {
        let (rules, trust) = (self.run.rules, self.run.trust);
        if kind == Kind::Mentioned {
            Some("stockade cannot tell whether the command reads it")
        } else if !cause.is_trusted {
            Some("an agent could have written what names it")
        } else if rules.has_json_contract() {
            Some("a JSON contract grants only what it says")
        } else if rules.carry_settings == Some(false) && !cause.is_argument {
            Some("`carry_settings` is off")
        } else if trust.follow(path).is_none() {
            Some("an agent could have made the link that leads to it")
        } else if trust.is_shared(real) || self.private.overlaps(real) {
            Some(if kind == Kind::Modules { CROWDED } else { "it is private, or holds what is" })
        } else if real.is_file() && self.private.holds_secret(real, kind == Kind::Program) {
            Some("it may hold a secret")
        } else {
            None
        }
    }

    fn grant_dir(&mut self, need: &mut Need, cause: &Cause) {
        let mut links = self.run.carried.iter().filter(|file| file.how == How::Link);
        if links.any(|file| covers(&file.from, &need.real))
            || self.reads.iter().any(|read| covers(read, &need.real))
        {
            return;
        }
        let Some(secrets) = self.private.secrets_in(&need.real) else {
            need.withheld = Some("it is too large to search for secrets");
            return;
        };
        let mut parts = vec![need.real.clone()];
        for secret in secrets {
            parts = parts.into_iter().flat_map(|part| around(part, &secret)).collect();
            need.is_listed = true;
            self.all.push(Need {
                real: secret.clone(),
                link: None,
                link_target: secret,
                named_by: cause.named_by.clone(),
                weight: Weight::Convenience,
                withheld: Some("it may hold a secret"),
                is_listed: false,
            });
        }
        self.reads.extend(parts);
    }

    /// The directories in which a file's relative paths may start: where it is named, and where it is.
    fn places_of(named: &Named, real: &Path) -> Vec<Named> {
        let (beside, really) = (named.parent(), Named::outside_home(real).parent());
        let mut places = vec![beside.clone()];
        if really.path != beside.path {
            // A run may have a copy, where the bare CLI has a link.
            places.push(Named { link: beside.link, ..really });
        }
        places
    }

    fn imports_of(&mut self, named: &Named, real: &Path, cause: &Cause) {
        let text = read_regular(real).unwrap_or_default();
        for import in mentions::imports(&text).into_iter().take(MAX_IMPORTS) {
            for beside in Self::places_of(named, real) {
                let file = self.named(import, &beside);
                if file.path.is_dir() {
                    continue;
                }
                self.imports.extend(file.link.clone().filter(|link| self.private.may_link(link)));
                self.add(file, Kind::Instructions, cause);
            }
        }
    }

    /// A script's interpreter, its packages, and the files that its text names.
    fn parts_of_script(&mut self, named: &Named, real: &Path, cause: &Cause) {
        if mentions::is_binary(real) {
            return;
        }
        if let Some(interpreter) = interpreter_of(real) {
            self.add(Named::outside_home(&interpreter), Kind::Program, cause);
        }
        let text = read_regular(real).unwrap_or_default();
        for beside in Self::places_of(named, real) {
            for mention in mentions::paths(&text) {
                self.mentioned(mention, &beside, cause);
            }
            if !self.run.trust.is_writable(&beside.path) {
                self.neighbours(&beside, &mentions::words(&text), 0, cause);
            }
        }
        let dir = Named::outside_home(real).parent();
        let is_beside = |module: &&str| {
            dir.path.join(module).is_dir() || dir.path.join(format!("{module}.py")).is_file()
        };
        if mentions::python_modules(&text).iter().any(is_beside) {
            self.add(dir, Kind::Modules, cause);
        }
        let trust = self.run.trust;
        // What lies above the workspace is left to the tools' own rules.
        if mentions::is_javascript(real) && !trust.is_writable(real) {
            for dir in real.ancestors().skip(1).take_while(|dir| !trust.is_shared(dir)) {
                self.add(Named::outside_home(&dir.join("package.json")), Kind::Data, cause);
                self.add(Named::outside_home(&dir.join("node_modules")), Kind::Data, cause);
            }
        }
    }

    /// A guard lists the files that it protects, so a path in a script is followed only to code.
    fn mentioned(&mut self, mention: mentions::Mention, beside: &Named, cause: &Cause) {
        let mut file = self.named(mention.path, beside);
        if mention.path.starts_with('.') && !file.path.is_file() {
            file = self.named(&format!("{}.js", mention.path), beside);
        }
        if !file.path.is_file() {
            return;
        }
        if mention.is_sourced || mentions::is_code(&file.path) {
            self.add(file, Kind::Program, cause);
        } else if cause.weight == Weight::Guard
            && !mention.path.starts_with('.')
            && !mentions::is_log(&file.path)
            && !self.private.overlaps(&file.path)
            && !Toolchains::none(self.run.trust).is_system(&file.path)
        {
            self.add(
                file,
                Kind::Mentioned,
                &Cause { weight: Weight::Convenience, ..cause.clone() },
            );
        }
    }

    /// The entries of `dir` that are among a script's `words`, as its modules and rules are.
    fn neighbours(&mut self, dir: &Named, words: &BTreeSet<&str>, level: usize, cause: &Cause) {
        let is_crowded = self.run.trust.is_shared(&dir.path) || self.private.overlaps(&dir.path);
        let is_word = |name: Option<&OsStr>| {
            name.and_then(OsStr::to_str).is_some_and(|it| words.contains(it))
        };
        for entry in dir::entries(&dir.path) {
            let named = dir.join(entry.file_name().as_ref());
            let path = &named.path;
            let is_module = is_word(path.file_stem()) || level > 0 && mentions::opens_package(path);
            let is_named = is_word(path.file_name());
            if !is_module && !is_named || self.private.overlaps(path) {
                continue;
            }
            if path.is_dir() {
                let is_in_home = dir.path == self.run.trust.host.home;
                if is_named
                    && !is_in_home
                    && level < LINK_DEPTH
                    && !private::is_installed(&entry.file_name())
                {
                    self.neighbours(&named, words, level + 1, cause);
                }
            } else if mentions::is_code(path) {
                self.add(named, Kind::Program, cause);
            } else if is_named && !is_crowded && private::has_secret_name(path) {
                self.add(
                    named,
                    Kind::Data,
                    &Cause { weight: Weight::Convenience, ..cause.clone() },
                );
            } else if is_named && !is_crowded {
                self.add(named, Kind::Operand, cause);
            }
        }
    }
}
