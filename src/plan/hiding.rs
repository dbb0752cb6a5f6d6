//! Turns hidden paths into what the keeper enforces. A path that no grant covers needs nothing.
//! One inside a grant has the broker open every file that the run reads.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tracing::debug;
use walkdir::WalkDir;

use super::carry::{Carried, How};
use super::enforcement::{Mode, unavailable};
use super::git::objects::{History, Holds};
use super::grants;
use crate::contract::path::{Resolved, covers, resolve};
use crate::contract::{Contract, Protection, Source};
use crate::error::{Error, Result};
use crate::files::dir::Dir;

const ELF_MAGIC: [u8; 4] = *b"\x7fELF";
const ANY_EXECUTE_BIT: u32 = 0o111;

/// A hidden file, with one of its hidden names.
struct HiddenFile {
    path: PathBuf,
    metadata: Metadata,
    hidden_names: u64,
}

/// Takes away the grants and the carried files that lie in a hidden path.
/// The session's own directories must not have been granted yet.
pub fn apply(
    contract: &mut Contract,
    carried: &mut Vec<Carried>,
    workspace: &Path,
    program: &Path,
) -> Result<()> {
    // A resumed session's paths were resolved long ago, and one may have become a link since.
    for rule in contract.hidden.clone() {
        let locations = resolve(&rule.path).map(Resolved::locations).unwrap_or_default();
        contract.hidden.extend(locations.into_iter().map(|path| Protection { path, ..rule }));
    }
    contract.hidden.sort();
    contract.hidden.dedup_by(|later, first| later.path == first.path);
    for rule in &contract.hidden {
        let program = program.canonicalize().unwrap_or(program.to_owned());
        for (what, needed) in [("the workspace", workspace), ("the program", &program)] {
            if covers(&rule.path, needed) {
                return Err(cannot_hide(rule, format!("it holds {what}, {}", needed.display())));
            }
        }
        // A login's own file never enters a run.
        carried.retain(|file| file.how == How::Login || !covers(&rule.path, &file.from));
        contract.grants.retain(|grant| !covers(&rule.path, &grant.path));
        contract.sockets.retain(|socket| !covers(&rule.path, socket));
    }
    Ok(())
}

/// Works out what is left for the keeper to hide, once the grants are whole.
pub fn screen(
    contract: &mut Contract,
    workspace: &Path,
    mode: Mode,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let hidden = contract.hidden.clone();
    let is_nested = |rule: &Protection| {
        hidden.iter().any(|outer| outer.path != rule.path && covers(&outer.path, &rule.path))
    };
    let mut history = History::default();
    let mut with_programs = Vec::new();
    for rule in hidden.iter().filter(|rule| !is_nested(rule)) {
        // What is withheld from root cannot be read, but the directories there can still be listed.
        let is_listable = contract.withholds(&rule.path) && !rule.path.is_file();
        let is_granted = is_listable || contract.grant_for(&rule.path).is_some();
        let files = files_in(rule, is_granted)?;
        let mut is_exposed = is_granted;
        for file in &files {
            let is_linked = file.hidden_names < file.metadata.nlink();
            if is_linked && is_program(file) {
                let why = format!("the program {} has another name", file.path.display());
                return Err(cannot_hide(rule, why));
            } else if is_linked {
                contract.screen.links.push(file.path.clone());
                is_exposed = true;
            }
        }
        if mode == Mode::None || is_exposed && mode != Mode::Full {
            let (mode, path) = (crate::text::name_of(&mode), rule.path.display());
            let what = format!("`{mode}` enforcement cannot hide {path}");
            return Err(unavailable(what, "Use `--enforcement full`."));
        }
        debug!(path = ?rule.path, source = ?rule.source, is_granted, files = files.len(), "hidden");
        if is_granted {
            contract.screen.paths.push(rule.path.clone());
            if let Some(program) = files.iter().find(|file| is_program(file)) {
                warnings.push(format!(
                    "{} is a hidden program, so programs that this run makes beside {} or above \
                     it cannot be executed; make them in a directory that exists now, or in $TMPDIR",
                    program.path.display(),
                    rule.path.display()
                ));
                with_programs.push(&rule.path);
            }
        }
        // Settings serve many projects and checkouts, so they may well name what this one lacks.
        let may_be_missing = matches!(
            rule.source,
            Source::CliSandbox | Source::Default | Source::Config | Source::Project
        );
        if !may_be_missing && rule.path.symlink_metadata().is_err() {
            warnings.push(format!("{} is hidden, and does not exist", rule.path.display()));
        }
        history.open_around([workspace, &rule.path], contract);
        if !history.is_empty() {
            warnings.extend(history_warning(&mut history, rule, &files));
        }
    }
    if !with_programs.is_empty() {
        contract.screen.executable = granted_around(contract, &with_programs);
    }
    Ok(())
}

fn cannot_hide(rule: &Protection, why: String) -> Error {
    let (path, source) = (rule.path.display(), rule.source.label());
    unavailable(format!("{path} ({source}) cannot be hidden: {why}"), "Name a narrower path.")
}

/// The regular files at or beneath a hidden path, each once.
fn files_in(rule: &Protection, is_granted: bool) -> Result<Vec<HiddenFile>> {
    let mut files = BTreeMap::new();
    for entry in WalkDir::new(&rule.path).follow_root_links(false).same_file_system(!is_granted) {
        let (metadata, path) = match entry.and_then(|it| Ok((it.metadata()?, it.into_path()))) {
            Ok(found) => found,
            Err(error) => match error.io_error().map(std::io::Error::kind) {
                Some(
                    ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied,
                ) => continue,
                _ => return Err(cannot_hide(rule, error.to_string())),
            },
        };
        if metadata.is_file() {
            let id = (metadata.dev(), metadata.ino());
            files
                .entry(id)
                .or_insert(HiddenFile { path, metadata, hidden_names: 0 })
                .hidden_names += 1;
        }
    }
    Ok(files.into_values().collect())
}

/// A script needs no such care, since its interpreter has to open it.
fn is_program(file: &HiddenFile) -> bool {
    if file.metadata.mode() & ANY_EXECUTE_BIT == 0 {
        return false;
    }
    let mut start = [0; ELF_MAGIC.len()];
    match Dir::open_file_exactly(&file.path).and_then(|mut it| it.read_exact(&mut start)) {
        Ok(()) => start == ELF_MAGIC,
        Err(error) => error.kind() != ErrorKind::UnexpectedEof,
    }
}

/// All that is granted, less these paths.
fn granted_around(contract: &Contract, holes: &[&PathBuf]) -> Vec<PathBuf> {
    let mut paths: Vec<_> = contract.grants.iter().map(|grant| grant.path.clone()).collect();
    for hole in holes {
        paths = paths.into_iter().flat_map(|path| grants::around(path, hole)).collect();
    }
    paths
}

fn history_warning(
    history: &mut History,
    rule: &Protection,
    files: &[HiddenFile],
) -> Option<String> {
    for file in files.iter().filter(|file| file.metadata.len() > 0) {
        match history.holds(&file.path) {
            Holds::No => {}
            Holds::Yes { objects } => {
                return Some(format!(
                    "{} is hidden, but git's history holds the same content, which the agent can \
                     read; to prevent that, add `--hide {}`, with which git will not work",
                    file.path.display(),
                    objects.display()
                ));
            }
            Holds::Unknown => {
                let path = rule.path.display();
                return Some(format!(
                    "{path} is hidden, and too large to look for in git's history, which the agent can read"
                ));
            }
        }
    }
    None
}
