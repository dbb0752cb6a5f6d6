//! A subscription login, kept in step between the user's real file and a run's copy.
//! The CLI does the refreshing, after which the old token is void; only token fields ever move.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::files::dir::Dir;
use crate::harness::gateway::Login;
use crate::harness::{Harness, settings};
use crate::input;
use crate::plan::Plan;
use crate::plan::carry::{self, MAX_SETTINGS};
use crate::plan::host::Host;
use crate::{os_text, text};

const MAX_LOGIN: u64 = 1 << 20;
const LOG_IN_GAP: Duration = Duration::from_millis(50);
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// It holds no token, so that it can be stored for a recovery.
#[derive(Clone, Serialize, Deserialize)]
pub struct Held {
    pub login: Login,
    /// Where the CLI looks for the real file, and where that led at launch.
    #[serde(with = "os_text")]
    pub paths: Vec<PathBuf>,
    #[serde(with = "os_text")]
    account_file: Option<PathBuf>,
    account: Option<Value>,
    writes_back: bool,
    /// A digest of the tokens that both sides last had.
    shared: Option<String>,
    /// The copy as it was made, for when the CLI has removed it.
    #[serde(skip)]
    first_copy: Value,
}

fn parse(file: io::Result<impl Read>, limit: u64) -> Option<Value> {
    let mut bytes = Vec::new();
    file.ok()?.take(limit).read_to_end(&mut bytes).ok()?;
    serde_json::from_str(&input::decode(&bytes)?).ok().filter(Value::is_object)
}

impl Held {
    /// The logins of a HOME that has just been filled.
    pub fn all(plan: &Plan, harness: &Harness, host: &Host, home: &Dir) -> Vec<Self> {
        let hold = |login: &Login| {
            let path = Path::new(&login.file);
            let real = plan.carried.iter().find(|file| file.path == path)?.from.clone();
            let mut held = Self {
                login: login.clone(),
                paths: vec![carry::original(harness, host, path), real],
                account_file: login.account().map(|(file, _)| carry::original(harness, host, file)),
                account: None,
                writes_back: plan.login_writeback,
                shared: None,
                first_copy: parse(home.open_file(path), MAX_LOGIN)?,
            };
            (held.shared, held.account) = (held.digest(&held.first_copy), held.real_account());
            Some(held)
        };
        plan.model.logins.iter().filter_map(hold).collect()
    }

    /// A CLI that saves by renaming replaces a link with a file.
    fn real(&self) -> &Path {
        let mut files = self.paths.iter().filter(|path| !path.is_symlink());
        files.next().map_or(Path::new(""), |path| path)
    }

    /// `None` for a logged-out stub.
    fn digest(&self, file: &Value) -> Option<String> {
        let token =
            |path: &String| settings::get(file, path)?.as_str().filter(|it| !it.trim().is_empty());
        let tokens: Vec<_> = self.login.tokens.iter().map(token).collect::<Option<_>>()?;
        Some(text::sha256(tokens.join("\n")))
    }

    fn age(&self, file: &Value) -> Option<i128> {
        match settings::get(file, &self.login.age)? {
            Value::String(time) => Some(time.parse::<jiff::Timestamp>().ok()?.as_nanosecond()),
            number => Some(number.as_f64()? as i128),
        }
    }

    fn account_in(&self, file: io::Result<File>) -> Option<Value> {
        let (_, path) = self.login.account()?;
        settings::get(&parse(file, MAX_SETTINGS)?, path).cloned()
    }

    fn real_account(&self) -> Option<Value> {
        self.account_in(File::open(self.account_file.as_ref()?))
    }

    /// Whether both sides are still the account that the run began with, as far as they say.
    fn is_one_account(&self, home: &Dir) -> bool {
        let Some((file, _)) = self.login.account() else { return true };
        let is_apart = self.account.is_some() && *file != self.login.file;
        if is_apart {
            // A log-in writes the two files one after the other.
            std::thread::sleep(LOG_IN_GAP);
        }
        let real = self.real_account();
        if is_apart && real.is_none() {
            return false;
        }
        let known: Vec<_> = [self.account_in(home.open_file(file)), real, self.account.clone()]
            .into_iter()
            .flatten()
            .collect();
        known.windows(2).all(|pair| pair[0] == pair[1])
    }

    fn with_tokens_of(&self, mut file: Value, from: &Value) -> io::Result<Vec<u8>> {
        let Login { tokens, age, also, .. } = &self.login;
        for path in tokens.iter().chain(also).chain([age]) {
            let value = settings::get(from, path).filter(|it| it.is_string() || it.is_number());
            if let Some(value) = value {
                settings::set(&mut file, &path.split('.').collect::<Vec<_>>(), value.clone());
            }
        }
        Ok(serde_json::to_vec_pretty(&file)?)
    }

    /// The run's copy, if it has tokens that should have gone back.
    pub fn unreturned(&self, home: &Dir) -> Option<Value> {
        let own = parse(home.open_file(self.login.file.as_ref()), MAX_LOGIN)?;
        (self.writes_back && self.digest(&own).is_some_and(|it| Some(it) != self.shared))
            .then_some(own)
    }

    /// Gives whichever side is behind the other's tokens.
    pub fn sync(&mut self, home: &Dir) -> io::Result<()> {
        let (own_path, real_path) = (PathBuf::from(&self.login.file), self.real().to_owned());
        let _lock = match lock(real_path.parent().unwrap_or(&real_path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            lock => lock?,
        };
        let (before, own) = (fs::read(&real_path), parse(home.open_file(&own_path), MAX_LOGIN));
        let before = match before {
            // That is a log-out.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            bytes => bytes?,
        };
        let real = parse(Ok(&before[..]), MAX_LOGIN)
            .ok_or(io::Error::other("the real file is not JSON"))?;
        let (own_digest, real_digest) =
            (own.as_ref().and_then(|it| self.digest(it)), self.digest(&real));
        let (own_moved, real_moved) = (own_digest != self.shared, real_digest != self.shared);
        if own_digest == real_digest {
            self.shared = own_digest.or(self.shared.take());
            return Ok(());
        } else if !self.is_one_account(home) {
            return Ok(());
        }
        let is_refreshed = |own: &&Value| {
            let (own_age, real_age) = (self.age(own), self.age(&real));
            let is_newer =
                real_digest.is_none() || own_age > real_age || own_age == real_age && !real_moved;
            own_moved && own_digest.is_some() && is_newer
        };
        match own.as_ref().filter(is_refreshed) {
            Some(own) if self.writes_back => {
                write_back(&real_path, &before, &self.with_tokens_of(real, own)?)?;
                self.shared = own_digest;
            }
            None if real_digest.is_some() && (own.is_some() || real_moved) => {
                let content = self.with_tokens_of(own.unwrap_or(self.first_copy.clone()), &real)?;
                home.replace_file(&own_path, &content)?;
                self.shared = real_digest;
            }
            _ => {}
        }
        Ok(())
    }
}

/// Locks the directory, since the file itself is replaced.
fn lock(dir: &Path) -> io::Result<File> {
    let (dir, deadline) = (File::open(dir)?, Instant::now() + LOCK_TIMEOUT);
    loop {
        match dir.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2))
            }
            locked => return locked.map(|()| dir).map_err(Into::into),
        }
    }
}

fn write_back(real: &Path, before: &[u8], content: &[u8]) -> io::Result<()> {
    let (dir, owner) = (real.parent().unwrap_or(real), real.metadata()?);
    let mut previous = real.as_os_str().to_owned();
    previous.push(".stockade-previous");
    for (path, content) in [(Path::new(&previous), before), (real, content)] {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(content)?;
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
        }
        file.as_file().sync_all()?;
        // The CLI itself does not take the lock.
        if fs::read(real)? != before {
            return Err(io::Error::other("the real file changed meanwhile"));
        }
        match file.persist(path).map_err(|failure| failure.error) {
            // A file that is mounted into a container cannot be replaced.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => fs::write(path, content)?,
            result => drop(result?),
        }
    }
    File::open(dir)?.sync_all()
}
