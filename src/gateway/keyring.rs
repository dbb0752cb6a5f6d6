//! The real keys while a run lasts: running the helpers that print them, asking the login for its
//! access token, and putting each in place of its token.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use subtle::ConstantTimeEq;
use tracing::{debug, warn};

use super::lock;
use crate::error::{Code, Result};
use crate::plan::keys::{Keys, Secret, split_scheme};
use crate::plan::logins::Delivery;
use crate::plan::model::{Model, Route};
use crate::plan::outside::Outside;
use crate::session::login::HeldLogin;
use crate::session::outside::{Dialogue, Output};

/// Where the protocols carry a key. In any other header, a provider might quote it in an error.
const USUAL_HEADERS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];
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

fn run(helper: &[Secret], place: &Outside) -> Result<Secret, String> {
    let failed = |why: &dyn std::fmt::Display| format!("the key helper failed: {why}");
    let command = place.command(&helper.iter().map(|word| &word.0).collect::<Vec<_>>());
    let dialogue = Dialogue { max_output: MAX_KEY, ..Dialogue::default() };
    let Output { status, text } = dialogue.run(command).map_err(|why| failed(&why))?;
    let key = text.trim().to_owned();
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
    place: Outside,
    subscription: Option<Arc<HeldLogin>>,
    /// When the helpers are due. It is held while they run.
    due: tokio::sync::Mutex<Instant>,
}

impl Keyring {
    pub fn new(model: &Model, logins: &[Arc<HeldLogin>]) -> Self {
        Self {
            keys: Mutex::new(Arc::new(model.keys.clone())),
            place: model.helper_place.clone(),
            subscription: logins.iter().find(|login| login.delivery().is_some()).cloned(),
            due: (Instant::now() + HELPER_TTL).into(),
        }
    }

    /// The provider turned down a request that had this `Authorization` header. Once this returns,
    /// the CLI's next try has a better key, if one is to be had.
    pub async fn expire(&self, authorization: Option<HeaderValue>) {
        *self.due.lock().await = Instant::now();
        if let (Some(login), Some(header)) = (self.subscription.clone(), authorization) {
            let reject = move || login.reject(split_scheme(header.to_str().unwrap_or_default()).1);
            let _ = tokio::task::spawn_blocking(reject).await;
        }
    }

    pub async fn current(&self) -> Arc<Keys> {
        let mut keys = self.with_fresh_helpers().await;
        if let Some(login) = self.subscription.clone()
            && let Some(&Delivery::StandIn { key }) = login.delivery()
            && let Ok(Some(token)) =
                tokio::task::spawn_blocking(move || login.current_token()).await
        {
            Arc::make_mut(&mut keys).keys[key].value = Secret(token);
        }
        keys
    }

    /// The keys, with the helpers' refreshed if they are due. One whose helper fails stays as it was.
    async fn with_fresh_helpers(&self) -> Arc<Keys> {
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
            // The key of a login has no value once the user has logged out.
            .filter(|key| !key.value.0.is_empty())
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
