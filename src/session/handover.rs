//! Hands a session's HOME from one run to the next. If the next may do more, it gets a new HOME
//! with only the transcripts: a `.bashrc`, a hook or a program in the old one would run with
//! grants that its writer never had.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::unistd::{Gid, Uid};
use tracing::{debug, info};

use super::copy::copy_data;
use super::{RunDir, Session, continuity, stored};
use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::harness::Harness;
use crate::harness::glob::matches_name;
use crate::plan::authority::{Authority, same_options};
use crate::plan::login_files;
use crate::plan::options::{Options, User};

/// SQLite keeps a database's latest rows in files beside it.
const DATABASE_SUFFIXES: [&str; 2] = ["-wal", "-journal"];

pub struct Handover {
    authority: Authority,
    renewal: Option<Renewal>,
}

struct Renewal {
    /// What this run has, and the one before it lacked.
    reason: String,
    /// Where the present HOME will be kept.
    old_home: PathBuf,
}

impl Handover {
    /// Changes nothing.
    pub fn plan(
        session: &Session,
        run: &RunDir,
        authority: Authority,
        options: &Options,
    ) -> Result<Self> {
        let reason = widening(session, &authority, options)?;
        let renewal = reason.map(|reason| Renewal { reason, old_home: free_place(session, run) });
        Ok(Self { authority, renewal })
    }

    pub fn warning(&self) -> Option<String> {
        let Renewal { reason, old_home } = self.renewal.as_ref()?;
        Some(format!(
            "this run may do more than the session's last ({reason}), so its HOME starts again \
             with only the transcripts; the old one is kept in {}",
            old_home.display()
        ))
    }

    /// Comes before anything of the run is put into the HOME.
    pub fn carry_out(
        &self,
        session: &Session,
        harness: Option<&Harness>,
        user: Option<User>,
    ) -> Result<()> {
        if let Some(Renewal { reason, old_home }) = &self.renewal {
            info!(reason, ?old_home, "the run is wider than the last, so it gets a new HOME");
            continuity::forget_answers(session)?;
            stored::make_dirs(old_home)?;
            renew(&session.home(), old_home, harness, user).store("renew", &session.home())?;
        }
        // Last, so that a launch which is killed before it has renewed the HOME leaves that to the next.
        stored::write(&session.authority_path(), &self.authority)
    }
}

/// It is enough to compare with the last run: each run that wrote the HOME had all that it had.
fn widening(session: &Session, authority: &Authority, options: &Options) -> Result<Option<String>> {
    if !session.exists() || !session.home().exists() {
        return Ok(None);
    }
    match stored::read::<Authority>(&session.authority_path()) {
        Ok(Some(earlier)) => return Ok(authority.beyond(&earlier)),
        Ok(None) => {}
        // It is not synced, so a crash of the host can damage it.
        Err(_) => return Ok(Some("the record of that run's grants is unreadable".into())),
    }
    debug!("the last run's authority is not on record, so the stored options stand for it");
    let stored = session.record()?.options;
    // The service makes sessions before their first run, with no command.
    if stored.command.is_empty() || same_options(&stored, options) {
        return Ok(None);
    }
    Ok(Some("other options".into()))
}

/// A launch that failed may have taken the run's own number.
fn free_place(session: &Session, run: &RunDir) -> PathBuf {
    let mut place = session.dir.join("old-homes").join(run.number.to_string());
    while place.exists() {
        place.as_mut_os_string().push("+");
    }
    place
}

/// Fills the empty directory `spare`, and then exchanges it with `home` in one step.
fn renew(
    home: &Path,
    spare: &Path,
    harness: Option<&Harness>,
    user: Option<User>,
) -> io::Result<()> {
    let owner = user.map(|user| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)));
    let (old, new) = (Dir::open(home)?, Dir::open(spare)?.owned_by(owner));
    let mut copied = Vec::new();
    if let Some(harness) = harness {
        for path in transcripts(harness, &old) {
            // The capture reads no link or special file either. They stay in the old HOME.
            let Ok(file) = old.open_file(&path) else { continue };
            copy_with_time(&file, &new.create_file(&path, 0o600)?)?;
            copied.push(path);
        }
    }
    // No later run would take these away, as each does in the HOME that it uses.
    for path in possible_credentials(harness, &old) {
        old.remove_path(&path)?;
    }
    exchange(home, spare)?;
    for path in copied {
        // One that stays only takes room.
        let _ = old.remove_path(&path);
    }
    Ok(())
}

fn exchange(home: &Path, spare: &Path) -> io::Result<()> {
    match renameat2(AT_FDCWD, home, AT_FDCWD, spare, RenameFlags::RENAME_EXCHANGE) {
        // NFS has no exchange. A launch that is killed between these loses no file.
        Err(nix::errno::Errno::EINVAL) => {
            let filled = spare.with_extension("new");
            std::fs::rename(spare, &filled)?;
            std::fs::rename(home, spare)?;
            std::fs::rename(filled, home)
        }
        exchanged => Ok(exchanged?),
    }
}

/// The login files, and the copies of the user's settings. What the originals hold now does not
/// tell what a copy held when it was made, so only instructions are taken to have no key.
fn possible_credentials(harness: Option<&Harness>, home: &Dir) -> Vec<PathBuf> {
    let mut paths: Vec<_> = login_files::in_home(harness).map(Path::to_owned).collect();
    let copies = harness.into_iter().flat_map(|harness| &harness.carry.copy);
    for pattern in copies.filter(|pattern| !pattern.ends_with(".md")) {
        let (dir, pattern) = pattern.rsplit_once('/').unwrap_or(("", pattern));
        let Ok(held) = home.subdir(dir.as_ref()) else { continue };
        if !pattern.contains('*') {
            paths.push(Path::new(dir).join(pattern));
            continue;
        }
        // The agent may have made the directory unreadable, and with it whatever it holds.
        let _ = held.each_entry(|name, _| {
            if matches_name(pattern, &name.to_string_lossy()) {
                paths.push(Path::new(dir).join(name));
            }
            Ok(())
        });
    }
    paths
}

fn transcripts(harness: &Harness, home: &Dir) -> Vec<PathBuf> {
    let is_kept = |path: &Path| {
        let name = path.to_str().unwrap_or_default();
        let database = DATABASE_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix));
        harness.store_of(database.map_or(path, Path::new)).is_some()
    };
    let mut paths = Vec::new();
    for root in harness.roots() {
        home.walk(root, &mut |path, listed| {
            if listed.is_ok() && is_kept(&path) {
                paths.push(path);
            }
        });
    }
    paths
}

/// The time tells which native session was the latest. The copy is synced, since the original goes.
fn copy_with_time(from: &File, into: &File) -> io::Result<()> {
    copy_data(from, into)?;
    into.set_modified(from.metadata()?.modified()?)?;
    into.sync_all()
}

impl Session {
    fn authority_path(&self) -> PathBuf {
        self.dir.join("authority.json")
    }

    /// A fork's HOME was written by the same runs as this one's.
    pub fn copy_authority_to(&self, fork: &Session) -> Result<()> {
        match std::fs::read(self.authority_path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            bytes => {
                let bytes = bytes.store("read", &self.authority_path())?;
                stored::write_bytes(&fork.authority_path(), &bytes)
            }
        }
    }
}
