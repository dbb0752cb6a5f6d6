//! A run's changes as a patch that gives back every byte, and a list of what keeps it from that.
//! It has the files that git would: those that are tracked, or that no rule ignores.

mod bundled;
mod piece;

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::patch::Body;
use super::{FileDiff, Kind, Part, RENDERED, binary, renames, runs_part};
use crate::changes::git::index::{self, Index};
use crate::changes::ignored::{Coverage, Ignored};
use crate::changes::log::{Log, Traits};
use crate::changes::record::{Only, Record, change_at};
use crate::changes::revert::{Texts, as_text};
use crate::changes::source::Source;
use crate::changes::steps::Steps;
use crate::changes::version::{Found, Version};
use crate::changes::{Change, journal, relative, unobserved};
use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::plan::git::{git_dir_of, repository_of};
use crate::receipt::Receipt;
use crate::receipt::left_out::Reason;
use crate::session::{RunDir, stored};
pub use piece::{Piece, Remarks};

/// The largest file whose content a patch holds. GitHub takes none that is larger.
const MAX_FILE: u64 = 100 << 20;
/// A larger text is given whole, as a binary file is.
const MAX_TEXT: usize = 16 << 20;

/// What a patch's paths are relative to.
#[derive(Clone, Copy, PartialEq)]
pub enum Top {
    Workspace,
    /// The top of the repository that the workspace lies in, which is where `git apply` starts.
    Repository,
}

/// Hands `visit` each file's part in turn.
pub fn each(
    run: &RunDir,
    part: &Part,
    top: Top,
    mut visit: impl FnMut(Piece) -> Result<()>,
) -> Result<Remarks> {
    if run.path.join(RENDERED).exists() {
        return bundled::each(run, part, visit);
    }
    let mut record = Record::of(run)?.ok_or_else(|| unobserved(run))?;
    let mut intervals = 0..u32::MAX;
    if let Some(step) = part.step {
        let steps = Steps::of_record(record)?;
        (intervals, record) = (steps.intervals_of(step)?, steps.record);
    }
    let only = Only::new(&part.paths, &record.workspace);
    record.left_out.retain(|it| only.meets(&record.workspace.join(&it.path)));
    let scratch = tempfile::tempdir().store("write in", &std::env::temp_dir())?;
    let mut maker = Maker::new(&record, top, scratch.path())?;
    let mut read = || -> io::Result<Vec<Change>> {
        let mut changes = Vec::new();
        for change in &record.changes {
            if change.in_git_dir().is_none() && only.includes(&change.path) {
                changes.extend(runs_part(change, &intervals, &mut maker.texts));
            }
        }
        // Nothing says in which step these were made.
        if part.step.is_none() {
            changes.extend(maker.unsaved_files(&only)?);
        } else {
            record.left_out.iter().for_each(|it| maker.remarks.note(it));
        }
        if part.step.is_none() && part.paths.is_empty() {
            maker.note_other_refs();
        }
        changes.sort_by(|one, other| one.path.cmp(&other.path));
        maker.choose(changes)
    };
    let changes = read().store("read", &run.path)?;
    let renames = renames(&changes);
    let sources: HashSet<_> = renames.values().map(|from| &from.path).collect();
    for change in changes.iter().filter(|change| !sources.contains(&change.path)) {
        let from = renames.get(change.path.as_path()).copied();
        if let Some(piece) = maker.piece(change, from) {
            visit(piece)?;
        }
    }
    Ok(maker.remarks)
}

struct Maker<'a> {
    record: &'a Record,
    top: PathBuf,
    /// The checkout that the workspace lay in when the run began.
    checkout: Option<&'a Path>,
    /// The linked worktrees that the run made in there. Their files are copies of the project's.
    worktrees: Vec<PathBuf>,
    /// What git ignores now. `None` for an imported run, whose files are another machine's.
    ignored: Option<Ignored>,
    hash: &'static Algorithm,
    texts: Texts<'a>,
    remarks: Remarks,
}

impl<'a> Maker<'a> {
    fn new(record: &'a Record, top: Top, scratch: &Path) -> Result<Self> {
        let (run, workspace) = (&record.run, record.workspace.as_path());
        let is_here = !run.manifest().exists();
        let receipt = stored::read_history::<Receipt>(&run.receipt())?;
        let made = receipt.and_then(|receipt| receipt.effects.new_repositories).unwrap_or_default();
        let was_checkout =
            |dir: &&Path| git_dir_of(dir).is_some() && !made.contains(&relative(dir, workspace));
        let checkout = if is_here { workspace.ancestors().find(was_checkout) } else { None };
        let root = checkout.unwrap_or(workspace);
        let mut worktrees: Vec<_> = made.iter().map(|dir| workspace.join(dir)).collect();
        worktrees.retain(|dir| checkout.is_some() && repository_of(dir) != git_dir_of(dir));
        Ok(Self {
            record,
            checkout,
            worktrees,
            top: if top == Top::Repository { root.into() } else { workspace.into() },
            ignored: is_here.then(|| Ignored::reading(scratch, root)),
            hash: checkout.and_then(hash_of).unwrap_or(&SHA1_FOR_LEGACY_USE_ONLY),
            texts: Texts::new(&run.path),
            remarks: Remarks::default(),
        })
    }

    /// Whether git would leave a new file at `path` alone. `None` if that cannot be known here.
    fn is_ignored(&mut self, path: &Path) -> io::Result<Option<bool>> {
        let Some(ignored) = &mut self.ignored else { return Ok(None) };
        Ok(Some(!matches!(ignored.coverage(path, false)?, Coverage::Covered)))
    }

    /// A patch is of the files, so it lacks what the run committed and then switched away from.
    fn note_other_refs(&mut self) {
        let Some(head) = self.checkout.and_then(|dir| read_git_file(dir, "HEAD")) else { return };
        let current = head.trim_ascii().strip_prefix(b"ref: ").unwrap_or_default();
        for change in &self.record.changes {
            if let Some(name) = change.in_git_dir()
                && (name.starts_with("refs/heads") || name == Path::new("refs/stash"))
                && change.after.as_ref().is_some_and(Version::has_content)
                && name.as_os_str().as_encoded_bytes() != current
            {
                self.remarks.left_out.push(format!("any work that is only in {}", name.display()));
            }
        }
    }

    /// The new files that undo does not cover and git does: those that the run added by force or
    /// stopped ignoring, and those that it moved out of an ignored directory.
    fn unsaved_files(&mut self, only: &Only) -> io::Result<Vec<Change>> {
        let (record, mut paths) = (self.record, Vec::new());
        let mut ignored_places = Vec::new();
        for left_out in &record.left_out {
            let path = record.workspace.join(&left_out.path);
            let is_new_file = left_out.originals == 0 && left_out.files == 1 && !path.is_dir();
            if left_out.reason == Reason::OnlyCopy && is_new_file && self.ignored.is_some() {
                paths.push(path);
                continue;
            } else if left_out.reason == Reason::Ignored {
                ignored_places.push(path);
            }
            self.remarks.note(left_out);
        }
        if self.ignored.is_some() && !ignored_places.is_empty() {
            let covered = Log::read(&record.run.path)?.paths;
            journal::each_touched(&record.run.journal(), |path| {
                let was_ignored = ignored_places.iter().any(|place| path.starts_with(place))
                    && !covered.contains_key(&path)
                    && change_at(&record.changes, &path).is_none();
                if was_ignored && self.is_ignored(&path)? == Some(false) {
                    paths.push(path);
                }
                Ok(())
            })?;
        }
        paths.sort();
        paths.dedup();
        let mut changes = Vec::new();
        for path in paths.into_iter().filter(|path| only.includes(path)) {
            let Some(found) = Found::at(&path)? else { continue };
            // The journal's last line is written when the run ends.
            let ended = record.run.journal().metadata()?.modified()?;
            changes.push(Change {
                is_certain: found.version().changed_at() <= ended,
                before: None,
                after: Some(found.version()),
                path,
                traits: Traits::default(),
                found_at: None,
                edits: Vec::new(),
            });
        }
        Ok(changes)
    }

    /// The changes that git would see, each with only the sides that are files or links.
    fn choose(&mut self, changes: Vec<Change>) -> io::Result<Vec<Change>> {
        let (mut chosen, mut ignored) = (Vec::new(), 0);
        for mut change in changes {
            if !change.is_certain && change.after.is_none() {
                let path = relative(&change.path, &self.top);
                self.remarks.fault(&path, "could not be read when the run ended");
                continue;
            }
            change.before.take_if(|before| !before.has_content());
            change.after.take_if(|after| !after.has_content());
            let path = relative(&change.path, &self.top);
            let is_void = change.before.is_none() && change.after.is_none();
            let is_a_copy = self.worktrees.iter().any(|dir| change.path.starts_with(dir));
            if is_void || is_a_copy || path.iter().any(|name| name == ".git") {
                continue;
            } else if path.is_absolute() {
                self.remarks.left_out.push(format!("{} (outside the project)", path.display()));
                continue;
            }
            if change.before.is_none() || change.traits.ignored {
                if self.is_ignored(&change.path)?.unwrap_or(change.traits.ignored) {
                    ignored += 1;
                    continue;
                }
                // Git never had what an ignored file held.
                change.before = None;
            }
            if !change.is_certain {
                self.remarks.fault(&path, "changed again after the run");
            } else if change.edits.iter().any(|edit| edit.is_mixed) {
                self.remarks.fault(&path, "someone else wrote it at the same time");
            }
            chosen.push(change);
        }
        for dir in &self.worktrees {
            let dir = relative(dir, &self.top);
            self.remarks.left_out.push(format!("{} (another worktree)", dir.display()));
        }
        if ignored > 0 {
            self.remarks.left_out.push(format!("files that git ignores: {ignored}"));
        }
        Ok(chosen)
    }

    fn piece(&mut self, change: &Change, from: Option<&Change>) -> Option<Piece> {
        let path = relative(&change.path, &self.top);
        let mut file = FileDiff {
            path: path.clone(),
            kind: Kind::Modified,
            renamed_from: from.map(|from| relative(&from.path, &self.top)),
            lines_added: 0,
            lines_removed: 0,
            note: None,
            patch: String::new(),
        };
        let (mut encoded, mut why) = (Vec::new(), "cannot be compressed");
        let mut body = |before: Option<&Version>, after: Option<&Version>| {
            let sides = [before, after].map(|side| side.map(|it| self.content(it, &change.path)));
            let [old, new] = match sides.map(Option::transpose) {
                [Ok(old), Ok(new)] => [old, new],
                [Err(reason), _] | [_, Err(reason)] => {
                    why = reason;
                    return None;
                }
            };
            let text = |side: &Option<Vec<u8>>| {
                let bytes = side.as_deref().unwrap_or_default();
                if bytes.len() <= MAX_TEXT { as_text(bytes).map(str::to_owned) } else { None }
            };
            if let (Some(old), Some(new)) = (text(&old), text(&new)) {
                return Some(Body::Lines(old, new));
            }
            let body = binary::body(old.as_deref(), new.as_deref(), self.hash).ok()?;
            encoded.extend(new.unwrap_or_default());
            Some(Body::Binary(body))
        };
        let before = from.unwrap_or(change).before.as_ref();
        if !file.add_patch_with(before, change.after.as_ref(), &mut body) {
            self.remarks.fault(&path, why);
            return None;
        }
        (!file.patch.is_empty()).then_some(Piece { path, text: file.patch, encoded })
    }

    /// From its saved copy, or from the file if that still holds it. The error says why not.
    fn content(&self, version: &Version, path: &Path) -> Result<Vec<u8>, &'static str> {
        if version.length > MAX_FILE {
            return Err("over 100 MiB");
        }
        let places = if self.ignored.is_some() { Some(path) } else { None };
        let bytes = self.texts.bytes(version, places.into_iter());
        let bytes = bytes.ok_or("not saved, and no longer in the workspace as the run left it")?;
        let source = Source::of_bytes(bytes);
        let is_intact = match version.sha256.as_deref() {
            Some(wanted) => source.digest(Some(wanted)).is_ok_and(|found| found == wanted),
            None => source.length == version.length,
        };
        source.loaded().filter(|_| is_intact).map(Vec::from).ok_or("its saved copy is damaged")
    }
}

/// The hash that names a checkout's objects, if its index tells.
fn hash_of(checkout: &Path) -> Option<&'static Algorithm> {
    let length = Index::parse(&read_git_file(checkout, "index")?)?.hash_length;
    [&SHA1_FOR_LEGACY_USE_ONLY, &SHA256].into_iter().find(|hash| hash.output_len() == length)
}

fn read_git_file(checkout: &Path, name: &str) -> Option<Vec<u8>> {
    let file = Dir::open_file_exactly(&git_dir_of(checkout)?.join(name)).ok()?;
    let mut bytes = Vec::new();
    file.take(index::MAX_SIZE).read_to_end(&mut bytes).ok().map(|_| bytes)
}
