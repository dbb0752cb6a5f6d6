//! The real keys while a run lasts: running the helpers that print them, and putting each in
//! place of its token.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use subtle::ConstantTimeEq;
use tracing::{debug, warn};

use super::lock;
use crate::error::{Code, Result};
use crate::plan::keys::{Keys, Secret, split_scheme};
use crate::plan::model::{Model, Route};

/// Where the protocols carry a key. In any other header, a provider might quote it in an error.
const USUAL_HEADERS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
const HELPER_TTL: Duration = Duration::from_secs(300);
const MAX_KEY: usize = 16 << 10;

/// Runs the helpers of the keys that the routes use.
pub fn fetch(model: &mut Model) -> Result<()> {
    for binding in model.routes.iter().flat_map(|route| &route.keys) {
        let key = &mut model.keys.keys[binding.key];
        if let Some(helper) = &key.helper {
            key.value = run(helper, &model.helper_place).map_err(|why| {
                Code::KeyHelperFailed.error(why, "Run it by hand from your HOME to see why.")
            })?;
        }
    }
    Ok(())
}

fn run(helper: &[Secret], (dir, search): &(PathBuf, OsString)) -> Result<Secret, String> {
    let failed = |why: &dyn std::fmt::Display| format!("the key helper failed: {why}");
    let mut command = Command::new(&helper[0].0);
    command
        .args(helper[1..].iter().map(|word| &word.0))
        .current_dir(dir)
        .env("PWD", dir)
        .env("PATH", search);
    stockade_keeper::sys::signals::unblock_for(&mut command);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().map_err(|it| failed(&it))?;
    let (deadline, mut output) = (Instant::now() + HELPER_TIMEOUT, Vec::new());
    let status = loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() || output.len() > MAX_KEY {
            let _ = child.kill().and_then(|()| child.wait());
            return Err(failed(&"it took over a minute, or printed over 16 KiB"));
        }
        let Some(pipe) = &mut child.stdout else {
            match child.try_wait().map_err(|it| failed(&it))? {
                Some(status) => break status,
                None => std::thread::sleep(Duration::from_millis(1)),
            }
            continue;
        };
        let mut buffer = [0; 4096];
        if poll(
            &mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)],
            PollTimeout::try_from(left).unwrap_or(PollTimeout::ZERO),
        ) == Ok(1)
        {
            match pipe.read(&mut buffer) {
                Ok(read @ 1..) => output.extend(&buffer[..read]),
                _ => child.stdout = None,
            }
        }
    };
    let key = String::from_utf8_lossy(&output).trim().to_owned();
    if !status.success() {
        return Err(failed(&status));
    }
    if key.is_empty() || HeaderValue::from_str(&key).is_err() {
        return Err(failed(&"it did not print one line"));
    }
    Ok(Secret(key))
}

pub struct Keyring {
    keys: Mutex<Arc<Keys>>,
    place: (PathBuf, OsString),
    /// When the helpers are due. It is held while they run.
    due: tokio::sync::Mutex<Instant>,
}

impl Keyring {
    pub fn new(model: &Model) -> Self {
        Self {
            keys: Mutex::new(Arc::new(model.keys.clone())),
            place: model.helper_place.clone(),
            due: (Instant::now() + HELPER_TTL).into(),
        }
    }

    /// The provider turned a key down, so its helper should be asked again.
    pub async fn expire(&self) {
        *self.due.lock().await = Instant::now();
    }

    /// The keys, with the helpers' refreshed if they are due. One whose helper fails stays as it was.
    pub async fn current(&self) -> Arc<Keys> {
        let mut due = self.due.lock().await;
        let keys = Arc::clone(&lock(&self.keys));
        if Instant::now() < *due || keys.keys.iter().all(|key| key.helper.is_none()) {
            return keys;
        }
        debug!("asking the key helpers again");
        let (mut fresh, place) = (Keys::clone(&keys), self.place.clone());
        let refreshed = tokio::task::spawn_blocking(move || {
            for key in fresh.keys.iter_mut().filter(|key| !key.value.0.is_empty()) {
                let Some(helper) = &key.helper else { continue };
                match run(helper, &place) {
                    Ok(value) => key.value = value,
                    Err(why) => warn!(why, "the earlier key stays in use"),
                }
            }
            fresh
        });
        let keys = refreshed.await.map_or(keys, Arc::new);
        (*due, *lock(&self.keys)) = (Instant::now() + HELPER_TTL, Arc::clone(&keys));
        keys
    }
}

/// Puts the route's keys in place of their tokens, and returns whether the request may go on.
/// A route that needs a token passes no other credential, which could lead to another account.
pub fn swap(headers: &mut HeaderMap, route: &Route, keys: &Keys) -> bool {
    let own = route.keys.iter().filter_map(|binding| binding.header.as_deref());
    let names: std::collections::BTreeSet<_> = own.chain(USUAL_HEADERS).collect();
    let mut has_token = false;
    for name in names {
        let Some(given) = headers.get(name).cloned() else { continue };
        let (scheme, credential) = split_scheme(given.to_str().unwrap_or_default());
        let here = route.keys.iter().filter(|binding| match &binding.header {
            Some(header) => header == name,
            None => USUAL_HEADERS.contains(&name),
        });
        let key = here
            .map(|binding| &keys.keys[binding.key])
            .find(|key| key.token.0.as_bytes().ct_eq(credential.as_bytes()).into());
        let real =
            key.and_then(|key| HeaderValue::from_str(&format!("{scheme}{}", key.value.0)).ok());
        has_token |= real.is_some();
        headers.remove(name);
        let onward = if route.open { real.or(Some(given)) } else { real };
        if let Some(value) = onward
            && let Ok(name) = name.parse::<HeaderName>()
        {
            headers.insert(name, value);
        }
    }
    has_token || route.open
}
