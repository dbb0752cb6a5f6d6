//! A session's context: a small JSON store through which an orchestrator and its agent pass state.
//! It is one file, which each write replaces and syncs before it returns.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Session, canonical, stored};
use crate::error::{Code, Context, Error, Result};
use crate::input;
use crate::plan::host::Host;
use crate::text;

const MAX_NAME: usize = 128;
const MAX_DEPTH: usize = 64;
const MAX_CACHED: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContextEntry {
    pub namespace: String,
    pub key: String,
    pub value: Box<RawValue>,
    pub bytes: u64,
    pub updated_at: String,
}

/// By namespace, then key.
pub type Entries = BTreeMap<(String, String), ContextEntry>;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    entries: Vec<T>,
}

pub struct Contexts {
    max_entries: u64,
    max_bytes: u64,
    /// Each file is held open, so that its inode cannot come back as another's.
    cache: Mutex<HashMap<PathBuf, Cached>>,
}

struct Cached {
    _file: File,
    stamp: Stamp,
    entries: Arc<Entries>,
}

/// Tells one state of a file from another.
#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    length: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

fn stamp(found: &Metadata) -> Stamp {
    Stamp {
        inode: found.ino(),
        length: found.len(),
        changed_seconds: found.ctime(),
        changed_nanoseconds: found.ctime_nsec(),
    }
}

pub fn total_bytes(entries: &Entries) -> u64 {
    entries.values().map(|entry| entry.bytes).sum()
}

pub fn check_name(name: &str) -> Result<()> {
    if name.trim().is_empty()
        || name.encode_utf16().count() > MAX_NAME
        || name.contains(char::is_control)
    {
        let what = format!(
            "a namespace or key is blank, over {MAX_NAME} characters, or has a control character"
        );
        return Err(Code::InvalidArguments.error(what, "Choose another."));
    }
    Ok(())
}

fn canonical(value: &RawValue) -> Result<Box<RawValue>> {
    input::check_depth(value.get().as_bytes(), MAX_DEPTH, "the value")?;
    let form = canonical::of(value)
        .and_then(|form| RawValue::from_string(form).map_err(|it| it.to_string()));
    form.map_err(|why| {
        Code::InvalidArguments
            .error(format!("the value cannot be stored: {why}"), "Give strict JSON.")
    })
}

impl Contexts {
    pub fn new(host: &Host) -> Result<Self> {
        let limit = |name: &str, default| match host.var(name) {
            None => Ok(default),
            Some(text) => text.to_str().and_then(|it| it.parse().ok()).ok_or_else(|| {
                Code::InvalidArguments
                    .error(format!("{name} is not a whole number"), "Correct it, or unset it.")
            }),
        };
        Ok(Self {
            max_entries: limit("STOCKADE_CONTEXT_MAX_ENTRIES", 256)?,
            max_bytes: limit("STOCKADE_CONTEXT_MAX_BYTES", 1 << 20)?,
            cache: Mutex::default(),
        })
    }

    fn check_quota(&self, entries: &Entries) -> Result<()> {
        let Self { max_entries, max_bytes, .. } = self;
        let (count, bytes) = (entries.len() as u64, total_bytes(entries));
        if count > *max_entries || bytes > *max_bytes {
            let what = format!(
                "{count} entries of {bytes} bytes are over the limit of {max_entries} entries or {max_bytes} bytes"
            );
            return Err(Code::ContextQuota.error(
                what,
                "Store less, or raise STOCKADE_CONTEXT_MAX_ENTRIES or STOCKADE_CONTEXT_MAX_BYTES.",
            ));
        }
        Ok(())
    }

    pub fn load(&self, session: &Session) -> Result<Arc<Entries>> {
        let path = session.context_path();
        let mut file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Arc::default()),
            file => file.store("read", &path)?,
        };
        let now = stamp(&file.metadata().store("read", &path)?);
        let cache = || stockade_keeper::sys::lock(&self.cache);
        if let Some(cached) = cache().get(&path)
            && cached.stamp == now
        {
            return Ok(Arc::clone(&cached.entries));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).store("read", &path)?;
        let mut entries = Entries::new();
        for entry in stored::parse::<Stored<ContextEntry>>(&path, &bytes)?.entries {
            let is_sound = check_name(&entry.namespace)
                .and(check_name(&entry.key))
                .and(canonical(&entry.value));
            let value = is_sound.ok().filter(|value| value.get().len() as u64 == entry.bytes);
            let name = (entry.namespace.clone(), entry.key.clone());
            if value
                .is_none_or(|value| entries.insert(name, ContextEntry { value, ..entry }).is_some())
            {
                return Err(damaged(&path));
            }
        }
        self.check_quota(&entries)?;
        let (entries, mut cache) = (Arc::new(entries), cache());
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        cache.insert(path, Cached { _file: file, stamp: now, entries: Arc::clone(&entries) });
        Ok(entries)
    }

    fn save(&self, session: &Session, entries: &Entries) -> Result<()> {
        self.check_quota(entries)?;
        stored::write_synced(
            &session.context_path(),
            &Stored { entries: entries.values().collect() },
        )
    }

    fn change<T>(&self, session: &Session, edit: impl FnOnce(&mut Entries) -> T) -> Result<T> {
        let _turn = session.take_turn()?;
        let mut entries = Entries::clone(&*self.load(session)?);
        let outcome = edit(&mut entries);
        self.save(session, &entries).map(|()| outcome)
    }

    pub fn set(
        &self,
        session: &Session,
        (namespace, key): (String, String),
        value: &RawValue,
    ) -> Result<ContextEntry> {
        let value = canonical(value)?;
        let entry = ContextEntry {
            namespace,
            key,
            bytes: value.get().len() as u64,
            value,
            updated_at: text::now(),
        };
        self.change(session, |entries| {
            entries.insert((entry.namespace.clone(), entry.key.clone()), entry.clone())
        })?;
        Ok(entry)
    }

    /// Returns whether there was such an entry.
    pub fn delete(&self, session: &Session, name: &(String, String)) -> Result<bool> {
        self.change(session, |entries| entries.remove(name).is_some())
    }

    /// This reads nothing, so it works on a store that is damaged or too large.
    pub fn replace(&self, session: &Session, entries: &Entries) -> Result<()> {
        let _turn = session.take_turn()?;
        self.save(session, entries)
    }

    pub fn fork(&self, from: &Session, onto: &Session) -> Result<()> {
        if from.id == onto.id {
            return Err(Code::InvalidArguments
                .error("a context cannot be forked onto itself", "Name another session."));
        }
        self.replace(onto, &*self.load(from)?)
    }
}

fn damaged(path: &std::path::Path) -> Error {
    let what =
        format!("{} is damaged: an entry is malformed, repeated or miscounted", path.display());
    Code::StoreFailure
        .error(what, "Restore the file, or move it to another directory to start an empty context.")
}
