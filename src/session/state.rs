//! The state directory: where sessions are, and the small indexes that find one
//! without a scan of the others.

use std::collections::HashSet;
use std::fs::{self, DirEntry, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::id::SessionId;
use super::{Session, stored};
use crate::error::{Code, Context, Error, Result};
use crate::files::dir;
use crate::harness::invocation::Mode;
use crate::plan::host::{grant_record, workspace_record};
use crate::{random, text};

/// In a workspace's folder, the list of the sessions that ran there.
pub const HISTORY: &str = "history.jsonl";
const CACHE_PREFIX: &str = "cache-";
const SALT_BYTES: usize = 32;

pub struct State {
    root: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Pointer {
    session: SessionId,
}

#[derive(Serialize, Deserialize)]
struct Salt {
    salt: String,
}

impl State {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    pub fn session(&self, id: SessionId) -> Session {
        Session { dir: self.root.join("sessions").join(id.as_str()), id }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where batches keep what they have finished.
    pub fn batches(&self) -> PathBuf {
        self.root.join("batches")
    }

    /// Where a bundle is unpacked before it becomes a session.
    pub fn incoming(&self) -> PathBuf {
        self.root.join("incoming")
    }

    pub fn session_dirs(&self) -> Result<Vec<Session>> {
        self.sessions_named_in("sessions")
    }

    fn sessions_named_in(&self, dir: &str) -> Result<Vec<Session>> {
        let dir = self.root.join(dir);
        let entries = match fs::read_dir(&dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.store("list", &dir)?,
        };
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        Ok(names.filter_map(|name| name.try_into().ok()).map(|id| self.session(id)).collect())
    }

    pub fn sessions(&self) -> Result<Vec<Session>> {
        Ok(self.session_dirs()?.into_iter().filter(Session::exists).collect())
    }

    /// The session with this id, or with an id that starts so.
    pub fn find(&self, prefix: &str) -> Result<Session> {
        let mut found = match SessionId::try_from(prefix.to_owned()) {
            Ok(id) => vec![self.session(id)],
            Err(_) => self.session_dirs()?,
        };
        found.retain(|session| session.id.has_prefix(prefix) && session.dir.exists());
        if found.len() > 1 {
            let what = format!("`{prefix}` matches {} sessions", found.len());
            return Err(Code::InvalidArguments.error(what, "Give more of the id."));
        }
        found.pop().ok_or_else(|| not_found(prefix))
    }

    fn workspace_dir(&self, workspace: &Path) -> PathBuf {
        workspace_record(&self.root, workspace)
    }

    pub fn has_run_in(&self, workspace: &Path) -> bool {
        self.workspace_dir(workspace).exists()
    }

    /// The cache of the runs in `workspace` whose authority has this digest.
    pub fn cache_dir(&self, workspace: &Path, authority: &str) -> PathBuf {
        self.workspace_dir(workspace).join(format!("{CACHE_PREFIX}{authority}"))
    }

    /// Keeps new runs from this cache until the file is dropped. They could otherwise leave
    /// programs in it for a run that `allow` has made wider than they are.
    pub fn reserve_cache(cache: &Path) -> io::Result<File> {
        let file = File::options().create(true).append(true).open(reservation_of(cache))?;
        file.lock_shared().map(|()| file)
    }

    /// The first of this authority's caches that no run has reserved.
    pub fn free_cache(&self, workspace: &Path, authority: &str) -> PathBuf {
        let mut cache = self.cache_dir(workspace, authority);
        while File::open(reservation_of(&cache)).is_ok_and(|file| file.try_lock().is_err()) {
            cache.as_mut_os_string().push("+");
        }
        cache
    }

    /// Later launches then distrust the links in `dir`, as they do those in a workspace.
    pub fn note_grant(&self, dir: &Path) -> Result<()> {
        let path = grant_record(&self.root, dir);
        stored::make_dirs(path.parent().unwrap_or(&path))?;
        File::create(&path).map(drop).store("create", &path)
    }

    /// The caches of every workspace.
    pub fn caches(&self) -> Vec<PathBuf> {
        let workspaces = dir::entries(&self.root.join("workspaces"));
        let entries = workspaces.flat_map(|workspace| dir::entries(&workspace.path()));
        let is_cache =
            |it: &DirEntry| it.file_name().as_bytes().starts_with(CACHE_PREFIX.as_bytes());
        entries.filter(is_cache).map(|entry| entry.path()).collect()
    }

    /// Keeps `gc` from every cache. A launch holds this until its record shows which one it uses.
    pub fn hold_caches(&self) -> Result<File> {
        self.lock_workspaces(File::lock_shared)
    }

    /// The other side of [`Self::hold_caches`].
    pub fn hold_back_launches(&self) -> Result<File> {
        self.lock_workspaces(File::lock)
    }

    fn lock_workspaces(&self, lock: fn(&File) -> io::Result<()>) -> Result<File> {
        let path = self.root.join("workspaces");
        stored::make_dirs(&path)?;
        File::open(&path).and_then(|dir| lock(&dir).map(|()| dir)).store("lock", &path)
    }

    fn salt_path(&self) -> PathBuf {
        self.root.join("salt.json")
    }

    /// The random text that goes into the digest of a secret, if a run has needed it yet.
    pub fn salt(&self) -> Result<Option<String>> {
        Ok(stored::read::<Salt>(&self.salt_path())?.map(|file| file.salt))
    }

    /// Launches that race to make the salt all end up with the same one.
    pub fn make_salt(&self) -> Result<String> {
        let path = self.salt_path();
        stored::make_dirs(&self.root)?;
        let create = || -> io::Result<()> {
            let salt = Salt { salt: text::hex(&random::bytes::<SALT_BYTES>()?) };
            let mut file = tempfile::NamedTempFile::new_in(&self.root)?;
            file.write_all(stored::to_line(&salt)?.as_bytes())?;
            // Every later launch reads it, so a crash of the host must not leave it empty.
            file.as_file().sync_all()?;
            file.persist_noclobber(&path).map(drop).map_err(|failure| failure.error)
        };
        match create() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => created.store("create", &path)?,
        }
        self.salt()?.ok_or(ErrorKind::NotFound).store("read", &path)
    }

    /// The folders of the workspaces in which no session is left that `stays`.
    pub fn unused_workspaces(&self, stays: impl Fn(&Session) -> bool) -> Vec<PathBuf> {
        let dirs = dir::entries(&self.root.join("workspaces")).map(|entry| entry.path());
        dirs.filter(|dir| !self.history_in(dir).any(|session| stays(&session))).collect()
    }

    /// Notes that a run of `session` starts in `workspace`.
    pub fn note_run(&self, workspace: &Path, session: &Session) -> Result<()> {
        let path = self.workspace_dir(workspace).join(HISTORY);
        let line =
            stored::to_line(&Pointer { session: session.id.clone() }).store("write", &path)?;
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(line.as_bytes())).store("write", &path)
    }

    /// The sessions that ran in `workspace`, latest first.
    pub fn history(&self, workspace: &Path) -> impl Iterator<Item = Session> {
        self.history_in(&self.workspace_dir(workspace))
    }

    fn history_in<'a>(&'a self, dir: &Path) -> impl Iterator<Item = Session> + use<'a> {
        let log = fs::read(dir.join(HISTORY)).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let pointers =
            log.lines().rev().filter_map(|line| serde_json::from_str::<Pointer>(line).ok());
        let mut id_set = HashSet::new();
        let ids: Vec<_> =
            pointers.map(|p| p.session).filter(|id| id_set.insert(id.clone())).collect();
        ids.into_iter().map(|id| self.session(id)).filter(ran_here)
    }

    pub fn latest(&self, workspace: &Path) -> Result<Session> {
        let log = fs::read(self.workspace_dir(workspace).join(HISTORY)).unwrap_or_default();
        let last_line = log.trim_ascii_end().rsplit(|&byte| byte == b'\n').next();
        // With its last line damaged, the list would give an earlier session for the latest.
        let latest = match serde_json::from_slice::<Pointer>(last_line.unwrap_or_default()) {
            Ok(_) => self.history(workspace).next(),
            Err(_) => self.search_latest(workspace)?,
        };
        latest.ok_or_else(|| {
            let what = format!("no session has run in {}", workspace.display());
            Code::SessionNotFound.error(what, "Name one; `stockade list` shows them all.")
        })
    }

    /// Goes by the record of each session's latest run.
    fn search_latest(&self, workspace: &Path) -> Result<Option<Session>> {
        #[derive(Deserialize)]
        struct Launch {
            #[serde(with = "crate::os_text")]
            workspace: PathBuf,
            started_at: String,
            mode: Option<Mode>,
        }
        let started_here = |session: Session| {
            let launch: Launch = stored::read_history(&session.latest_run()?.record()).ok()??;
            let counts = launch.workspace == workspace && launch.mode != Some(Mode::Utility);
            counts.then_some((launch.started_at, session))
        };
        let found = self.session_dirs()?.into_iter().filter(ran_here).filter_map(started_here);
        Ok(found.max_by(|a, b| a.0.cmp(&b.0)).map(|(_, session)| session))
    }

    /// The files that give a native id to a session which is gone.
    pub fn stale_pointers(&self) -> Vec<PathBuf> {
        let is_stale = |path: &PathBuf| match stored::read::<Pointer>(path) {
            Ok(Some(pointer)) => !self.session(pointer.session).dir.exists(),
            _ => false,
        };
        dir::entries(&self.root.join("native")).map(|entry| entry.path()).filter(is_stale).collect()
    }

    fn native_path(&self, native_id: &str) -> PathBuf {
        self.root.join("native").join(digest(native_id.as_bytes()) + ".json")
    }

    /// The session whose HOME holds this native session.
    pub fn holder_of(&self, native_id: &str) -> Option<Session> {
        let pointer: Pointer = stored::read(&self.native_path(native_id)).ok()??;
        Some(self.session(pointer.session)).filter(ran_here)
    }

    pub fn set_holder(&self, native_id: &str, session: &Session) -> Result<()> {
        stored::make_dirs(&self.root.join("native"))?;
        stored::write(&self.native_path(native_id), &Pointer { session: session.id.clone() })
    }

    pub fn forget_holder(&self, native_id: &str, session: &Session) {
        if self.holder_of(native_id).is_some_and(|holder| holder.id == session.id) {
            // A pointer that stays behind leads nowhere, and is ignored.
            let _ = fs::remove_file(self.native_path(native_id));
        }
    }

    /// Lets other users pass through the directories above `path`, without listing them.
    pub fn open_way_to(&self, path: &Path) -> Result<()> {
        for dir in path.ancestors().skip(1).take_while(|dir| dir.starts_with(&self.root)) {
            let mode = dir.metadata().store("read", dir)?.permissions().mode();
            fs::set_permissions(dir, Permissions::from_mode(mode | 0o011)).store("open up", dir)?;
        }
        Ok(())
    }
}

/// A pointer outlives its session, whose id an import may then take.
fn ran_here(session: &Session) -> bool {
    session.is_stored() && !session.is_imported()
}

/// A file name that stands for `bytes`.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    text::hex(&Sha256::digest(bytes)[..16])
}

pub fn not_found(name: &str) -> Error {
    let remedy = "`stockade list` shows the stored sessions.";
    Code::SessionNotFound.error(format!("there is no session `{name}`"), remedy)
}

fn reservation_of(cache: &Path) -> PathBuf {
    let name = cache.file_name().unwrap_or_default().to_string_lossy();
    cache.with_file_name(format!("reserved-{name}"))
}
