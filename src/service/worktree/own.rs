//! Makes a job's own repository, and takes from it what is not git's objects or refs.
//! Runs can write all of these directories, so no link is followed.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::fcntl::renameat;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::contract::git_config::{self, Setting};
use crate::files::dir::{Dir, split};
use crate::files::ranges;
use crate::input::read_regular;
use crate::plan::git::own::{self, OwnRepository, STAND_IN, Start};
use crate::plan::git::refs::Refs;
use crate::plan::git::reftable::Target;

/// In the stand-in: each commit that the user had, after a `^`, as `git rev-list` takes them.
pub const KNOWN: &str = "known";
pub const STASH: &str = "refs/stash";
/// The main checkout's own, which a linked worktree does not see either.
const UNSHARED: [&str; 3] = ["refs/bisect/", "refs/rewritten/", "refs/worktree/"];
/// Keeps `git worktree prune` from a git directory that has a job's only copy of its commits.
const LOCK: &str = "locked";
const LOCK_REASON: &str = "stockade has yet to put a job's work on its branch\n";
/// Only the log of `HEAD` leads to a commit that the job made on no branch.
const KEEP_LOGS: &str = "[core]\n\tlogallrefupdates = true\n";
const MAX_CONFIG: u64 = 16 << 20;
const SHA256_DIGITS: usize = 64;

/// `branch` is a whole name.
pub fn make(own: &OwnRepository, worktree: &Path, branch: &str, base: &str) -> io::Result<()> {
    let (shared, registered) =
        (Dir::open_exactly(own.shared())?, Dir::open_exactly(&own.registered)?);
    registered.remove(STAND_IN.as_ref())?;
    let stand_in = registered.make_dirs(STAND_IN.as_ref())?;
    let checkout = own.shared().parent().unwrap_or(own.shared());
    for name in own::settings_names().into_iter().filter(|name| checkout.join(name).exists()) {
        stand_in.create_link(name.as_ref(), &checkout.join(name))?;
    }

    let common = stand_in.make_dirs(".git".as_ref())?;
    for name in ["refs/heads", "refs/tags", "objects/pack"] {
        common.make_dirs(name.as_ref())?;
    }
    write(&common, "objects/info/alternates", &line(&own.shared().join("objects")))?;
    write(&common, "config", (config(own.shared(), base) + KEEP_LOGS).as_bytes())?;
    for name in ["hooks", "info/exclude", "info/attributes"] {
        common.create_link(name.as_ref(), &own.shared().join(name))?;
    }
    copy(&shared, &common, "shallow".as_ref())?;
    // Git then refuses to switch to the user's branch, as it does in any linked worktree.
    let users = Refs::new(own.shared(), own.shared());
    let head = users.branch().map_or(base.to_owned(), |branch| format!("ref: {branch}"));
    write(&common, "HEAD", format!("{head}\n").as_bytes())?;
    let refs = copy_refs(&users, &common)?;

    let git_dir = common.make_dirs(&Path::new("worktrees").join(split(&own.registered)?.1))?;
    write(&git_dir, "HEAD", format!("ref: {branch}\n").as_bytes())?;
    write(&git_dir, "commondir", b"../..\n")?;
    write(&git_dir, "gitdir", &line(&worktree.join(".git")))?;
    registered.make_dirs("modules".as_ref())?;
    git_dir.create_link("modules".as_ref(), &own.modules())?;
    for name in ["config.worktree", "info/sparse-checkout"] {
        copy(&registered, &git_dir, name.as_ref())?;
    }
    copy_index(&registered, &git_dir)?;

    let known: String = refs.values().flat_map(|object| ["^", object, "\n"]).collect();
    write(&stand_in, KNOWN, known.as_bytes())?;
    if !registered.contains(LOCK.as_ref()) {
        write(&registered, LOCK, LOCK_REASON.as_bytes())?;
    }
    // Last, since it says that the rest is there.
    let start = serde_json::to_vec(&Start { branch: branch.into(), base: base.into(), refs })?;
    stand_in.replace_file(split(&own.start_file())?.1.as_ref(), &start)
}

/// Comes once the worktree no longer points to it.
pub fn remove(own: &OwnRepository) -> io::Result<()> {
    let registered = Dir::open_exactly(&own.registered)?;
    // First, so that a half-removed repository is never taken for an open one.
    registered.subdir(STAND_IN.as_ref())?.remove(split(&own.start_file())?.1)?;
    if read_regular(&own.registered.join(LOCK)).is_some_and(|reason| reason == LOCK_REASON) {
        registered.remove(LOCK.as_ref())?;
    }
    // `git worktree remove` refuses a worktree that has this directory, even an empty one.
    let _ = unlinkat(&registered, "modules", UnlinkatFlags::RemoveDir);
    registered.remove(STAND_IN.as_ref())
}

/// The user's config, for a git directory that lies elsewhere and keeps its refs in files.
fn config(shared: &Path, base: &str) -> String {
    let file = shared.join("config");
    let text = Dir::open_file_exactly(&file).and_then(|it| io::read_to_string(it.take(MAX_CONFIG)));
    let Some(mut settings) = text.ok().as_deref().and_then(git_config::parse_strictly) else {
        // It is a link, or is not UTF-8. Git takes a repository's format from no included file.
        let mut settings = vec![("include.path", file.to_string_lossy())];
        if base.len() == SHA256_DIGITS {
            settings.push(("core.repositoryformatversion", "1".into()));
            settings.push(("extensions.objectformat", "sha256".into()));
        }
        let named = settings.iter().filter_map(|(name, value)| Setting::named(name, value));
        return git_config::render(&named.collect::<Vec<_>>());
    };
    settings.retain(|it| it.full_name() != "extensions.refstorage");
    for setting in &mut settings {
        let is_include = setting.section.starts_with("include") && setting.key == "path";
        if is_include && !setting.value.starts_with(['~', '%']) {
            setting.value = shared.join(&setting.value).to_string_lossy().into_owned();
        }
    }
    git_config::render(&settings)
}

/// Returns those that name an object.
fn copy_refs(users: &Refs, common: &Dir) -> io::Result<BTreeMap<String, String>> {
    let (mut refs, mut packed) = (BTreeMap::new(), String::new());
    for (name, target) in users.all()? {
        if name == STASH || UNSHARED.iter().any(|prefix| name.starts_with(prefix)) {
            continue;
        }
        match target {
            Target::Ref(target) => write(common, &name, format!("ref: {target}\n").as_bytes())?,
            Target::Object(object) => {
                let _ = writeln!(packed, "{object} {name}");
                refs.insert(name, object);
            }
        }
    }
    write(common, "packed-refs", packed.as_bytes())?;
    Ok(refs)
}

/// With the files that a split index refers to.
pub fn copy_index(from: &Dir, to: &Dir) -> io::Result<()> {
    from.each_entry(|name, _| {
        let is_index = name == "index" || name.as_bytes().starts_with(b"sharedindex.");
        if is_index { copy(from, to, name.as_ref()) } else { Ok(()) }
    })
}

/// A process that was killed leaves its locks, and git would stop at them.
pub fn remove_locks(own: &OwnRepository) -> io::Result<()> {
    let common = Dir::open_exactly(&own.common())?;
    let is_lock = |path: &Path| path.extension().is_some_and(|it| it == "lock");
    for path in files_in(&common, "", is_lock) {
        common.remove_path(&path)?;
    }
    Ok(())
}

/// Moves Git LFS's new objects to the user's repository. Each must have the hash that names it.
pub fn hand_over_large_files(own: &OwnRepository) -> io::Result<()> {
    let (common, shared) = (Dir::open_exactly(&own.common())?, Dir::open_exactly(own.shared())?);
    for path in files_in(&common, "lfs/objects", |path| !shared.contains(path)) {
        let (dir, name) = split(&path)?;
        let Ok(digest) = common.open_file(&path).and_then(ranges::digest) else { continue };
        if path == Path::new("lfs/objects").join(&digest[..2]).join(&digest[2..4]).join(&digest) {
            renameat(common.subdir(dir)?, name, shared.make_dirs(dir)?, name)?;
        }
    }
    Ok(())
}

fn files_in(dir: &Dir, start: &str, wanted: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let mut files = Vec::new();
    dir.walk(start.as_ref(), &mut |path, listed| {
        if listed.is_ok() && wanted(&path) {
            files.push(path);
        }
    });
    files
}

fn line(path: &Path) -> Vec<u8> {
    [path.as_os_str().as_bytes(), b"\n"].concat()
}

fn write(dir: &Dir, name: &str, content: &[u8]) -> io::Result<()> {
    io::Write::write_all(&mut dir.create_file(name.as_ref(), 0o666)?, content)
}

/// The copy keeps its time, by which git knows which of an index's entries it cannot rely on.
fn copy(from: &Dir, to: &Dir, name: &Path) -> io::Result<()> {
    let mut original = match from.open_file(name) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        original => original?,
    };
    let mut copy = to.create_file(name, 0o666)?;
    io::copy(&mut original, &mut copy)?;
    copy.set_modified(original.metadata()?.modified()?)
}
