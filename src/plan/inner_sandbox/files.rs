//! The paths that the CLI's own sandbox keeps commands from reading or writing, as rules of the
//! run's contract.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use tracing::debug;
use walkdir::WalkDir;

use super::cannot_carry;
use super::reading::{Entry, Reading};
use crate::contract::path::{Resolved, covers, resolve};
use crate::contract::{Access, Contract, Grant, Protection, Source};
use crate::error::Result;
use crate::harness::inner_sandbox::Setting;
use crate::plan::trust::Trust;

const WILDCARDS: [char; 3] = ['*', '?', '['];

#[derive(Default)]
pub struct Files {
    reads: BTreeSet<Denial>,
    writes: BTreeSet<Denial>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Denial {
    place: Place,
    /// The allowed paths that lie beneath it.
    exceptions: Vec<PathBuf>,
}

/// A path, or the paths beneath it that match a pattern.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    path: PathBuf,
    pattern: Option<String>,
}

impl Files {
    pub fn add(&mut self, reading: &Reading, trust: &Trust) -> Result<()> {
        let keys = reading.keys;
        let mut denied_writes = denied(reading, &keys.denied_writes, trust)?;
        let mut allowed_reads = allowed(reading, &keys.allowed_reads, trust);
        let mut allowed_writes = allowed(reading, &keys.allowed_writes, trust);

        let is_among = |names: &[String], mode: &str| names.iter().any(|name| name == mode);
        let (chosen, base) = (reading.modes[0], reading.modes[reading.modes.len() - 1]);
        let is_read_only = is_among(&reading.sandbox.read_only, base);
        if is_among(&keys.workspace_modes, base) {
            allowed_reads.push(trust.workspace.to_owned());
            allowed_writes.push(trust.workspace.to_owned());
        } else if !chosen.is_empty() {
            denied_writes.push(Place { path: "/".into(), pattern: None });
            if !is_read_only && !allowed_reads.iter().any(|path| covers(path, trust.workspace)) {
                let what = format!("choose `{chosen}`, which cannot read the whole workspace");
                return Err(cannot_carry(
                    what,
                    "Let it read the workspace, and deny parts of that.",
                ));
            }
        }
        for place in denied(reading, &keys.denied_reads, trust)? {
            self.reads.insert(Denial::new(place, &allowed_reads));
        }
        for place in denied_writes {
            self.writes.insert(Denial::new(place, &allowed_writes));
        }
        Ok(())
    }

    /// Whether reading or writing is denied in all of `dir`.
    pub fn denies(&self, dir: &Path) -> bool {
        let mut whole =
            self.reads.iter().chain(&self.writes).filter(|it| it.place.pattern.is_none());
        whole.any(|denial| covers(&denial.place.path, dir) && !denial.excepts(dir))
    }

    pub fn deny_writes(&self, contract: &mut Contract, trust: &Trust) -> Result<()> {
        for denial in &self.writes {
            for path in denial.place.paths(contract)? {
                debug!(?path, exceptions = ?denial.exceptions, "the CLI's sandbox denies writing");
                // Protecting such a directory would cover the session's own, or the exceptions.
                let is_wide = covers(&path, &trust.host.state_dir) || !denial.exceptions.is_empty();
                if is_wide && !is_inside(contract, &path, Access::Markdown) {
                    let was_writable: Vec<_> = denial.take_grants(&path, contract, Grant::writes);
                    let readable = |grant| Grant { access: Access::Read, ..grant };
                    contract.grants.extend(was_writable.into_iter().map(readable));
                } else {
                    contract.protected.push(Protection { path, source: Source::CliSandbox });
                }
            }
        }
        Ok(())
    }

    /// `needed` are the files that the CLI itself reads. Bare, its sandbox does not hold it.
    pub fn deny_reads(
        &self,
        contract: &mut Contract,
        needed: &[PathBuf],
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        for denial in &self.reads {
            for path in denial.place.paths(contract)? {
                debug!(?path, exceptions = ?denial.exceptions, "the CLI's sandbox denies reading");
                let is_root = path == Path::new("/");
                let keeps_exceptions =
                    !denial.exceptions.is_empty() && !is_inside(contract, &path, Access::Read);
                let is_system = |file: &Path| {
                    contract.grants.iter().any(|it| it.source == Source::Default && it.covers(file))
                };
                let is_lost = |file: &&PathBuf| {
                    let is_kept = denial.excepts(file) || is_root && is_system(file);
                    covers(&path, file) && !(keeps_exceptions && is_kept)
                };
                let lost: Vec<_> =
                    needed.iter().filter(is_lost).map(|it| it.to_string_lossy()).collect();
                if !lost.is_empty() {
                    let (path, lost) = (path.display(), crate::text::clip(&lost.join(", "), 500));
                    let what = format!("deny reading {path}, and the CLI itself needs {lost}");
                    return Err(cannot_carry(what, "Allow reading those there, or deny less."));
                }
                if keeps_exceptions {
                    // No program runs without the system's directories.
                    denial.take_grants(&path, contract, |it| {
                        !is_root || it.source != Source::Default
                    });
                    continue;
                }
                if let Some(exception) = denial.exceptions.first() {
                    let (path, exception) = (path.display(), exception.display());
                    warnings.push(format!(
                        "{exception} is hidden with the rest of {path}; to read it, deny only its neighbours"
                    ));
                }
                contract.hidden.push(Protection { path, source: Source::CliSandbox });
            }
        }
        Ok(())
    }
}

/// Whether a grant of at least this access begins above `path`.
fn is_inside(contract: &Contract, path: &Path, access: Access) -> bool {
    contract.grants.iter().any(|it| it.access >= access && it.covers(path) && it.path != path)
}

impl Denial {
    fn new(place: Place, allowed: &[PathBuf]) -> Self {
        let mut exceptions = Vec::new();
        if let (None, Ok(Resolved { real, .. })) = (&place.pattern, resolve(&place.path)) {
            exceptions
                .extend(allowed.iter().filter(|it| covers(&real, it) && **it != real).cloned());
        }
        Self { place, exceptions }
    }

    fn excepts(&self, path: &Path) -> bool {
        self.exceptions.iter().any(|exception| covers(exception, path))
    }

    /// Takes the chosen grants beneath `path` away, all but the parts that are exceptions.
    fn take_grants(
        &self,
        path: &Path,
        contract: &mut Contract,
        is_chosen: impl Fn(&Grant) -> bool,
    ) -> Vec<Grant> {
        let is_denied =
            |it: &mut Grant| is_chosen(it) && covers(path, &it.path) && !self.excepts(&it.path);
        let taken: Vec<_> = contract.grants.extract_if(.., is_denied).collect();
        for grant in &taken {
            for exception in self.exceptions.iter().filter(|it| grant.covers(it)) {
                contract.grants.push(Grant { path: exception.clone(), ..*grant });
            }
        }
        taken
    }
}

impl Place {
    fn new(anchor: &Path, text: &str) -> Self {
        // A rule on a directory covers all that is in it.
        let text = if text == "**" { "." } else { text.strip_suffix("/**").unwrap_or(text) };
        let Some(wildcard) = text.find(WILDCARDS) else {
            return Self { path: anchor.join(text).components().collect(), pattern: None };
        };
        let (start, pattern) = text.split_at(text[..wildcard].rfind('/').map_or(0, |at| at + 1));
        Self { path: anchor.join(start).components().collect(), pattern: Some(pattern.into()) }
    }

    /// The real locations, and the links that lead to them. As in the CLIs' own sandboxes,
    /// a pattern stands for the files that match it now.
    fn paths(&self, contract: &Contract) -> Result<Vec<PathBuf>> {
        let locations = |path: &Path| resolve(path).map_or(vec![path.into()], Resolved::locations);
        let Some(pattern) = &self.pattern else { return Ok(locations(&self.path)) };
        let glob = GlobBuilder::new(pattern).literal_separator(true).build().map_err(|error| {
            cannot_carry(format!("hold a pattern that is not understood: {error}"), "Correct it.")
        })?;
        let (glob, Ok(Resolved { real: start, .. })) =
            (glob.compile_matcher(), resolve(&self.path))
        else {
            return Ok(Vec::new());
        };
        let mut found = Vec::new();
        // A name may simply have a bracket in it.
        if start.join(pattern).symlink_metadata().is_ok() {
            found.extend(locations(&start.join(pattern)));
        }
        let depth = if pattern.contains("**") { usize::MAX } else { pattern.split('/').count() };
        let mut walk = WalkDir::new(&start).min_depth(1).max_depth(depth).into_iter();
        while let Some(entry) = walk.next() {
            let Ok(entry) = entry else { continue };
            let path = entry.path();
            let is_match = path.strip_prefix(&start).is_ok_and(|inner| glob.is_match(inner));
            if is_match {
                found.extend(locations(path));
            }
            if entry.file_type().is_dir() && (is_match || !is_searched(contract, path)) {
                walk.skip_current_dir();
            }
        }
        Ok(found)
    }
}

/// Whether the run could read a file beneath `dir`. The kernel's own directories hold none.
fn is_searched(contract: &Contract, dir: &Path) -> bool {
    let meets = |grant: &Grant| grant.covers(dir) || covers(dir, &grant.path);
    !["/proc", "/sys", "/dev"].map(Path::new).contains(&dir) && contract.grants.iter().any(meets)
}

fn denied(reading: &Reading, settings: &[Setting], trust: &Trust) -> Result<Vec<Place>> {
    let mut places = Vec::new();
    for entry in reading.entries(settings) {
        let Some(found) = places_of(&entry, reading, trust) else {
            let what = format!("deny `{}`, a place that stockade does not know", entry.text);
            return Err(cannot_carry(what, "Name its path there."));
        };
        places.extend(found);
    }
    Ok(places)
}

/// An exception that is left out only narrows the run, so whatever is in doubt is.
fn allowed(reading: &Reading, settings: &[Setting], trust: &Trust) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in reading.entries(settings) {
        for place in places_of(&entry, reading, trust).unwrap_or_default() {
            let Ok(resolved) = resolve(&place.path) else { continue };
            // An earlier run could have made such a link.
            let is_planted = resolved.links.iter().any(|link| trust.is_writable(link));
            if place.pattern.is_none() && !is_planted {
                paths.push(resolved.real);
            }
        }
    }
    paths
}

/// `None` if the entry starts with a special name that the contract lacks.
fn places_of(entry: &Entry, reading: &Reading, trust: &Trust) -> Option<Vec<Place>> {
    let (text, workspace) = (entry.text.as_str(), trust.workspace);
    let (first, rest) = text.split_once('/').unwrap_or((text, "."));
    let anchor = &entry.layer.anchor;
    Some(match (reading.keys.places.get(first), first) {
        _ if text.is_empty() => Vec::new(),
        (Some(path), _) if path.is_empty() => Vec::new(),
        (Some(path), _) => vec![Place::new(&workspace.join(path), rest)],
        (None, _) if first.starts_with(':') && !reading.keys.places.is_empty() => return None,
        (None, "~") => vec![Place::new(&trust.host.home, rest)],
        (None, "") if entry.setting.double_slash && !rest.starts_with('/') => {
            vec![Place::new(anchor, rest)]
        }
        (None, "") => vec![Place::new(Path::new("/"), rest.trim_start_matches('/'))],
        (None, _) if entry.setting.double_slash => vec![Place::new(workspace, text)],
        // The CLI starts at the settings' own place. Whoever writes `./.env` in their user settings
        // means each project's too.
        (None, _) => vec![Place::new(anchor, text), Place::new(workspace, text)],
    })
}
