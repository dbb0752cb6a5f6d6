//! A login while a run lasts. The real one is only ever read, and refreshed by the user's own CLI.
//! The run gets a copy without a refresh token, and nothing is taken from that copy.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::Value;
use tracing::{debug, info, info_span, warn};

use super::refresh::Turn;
use crate::files::dir::Dir;
use crate::harness::login::{Call, Keyring, Refresh};
use crate::harness::{Harness, settings};
use crate::input;
use crate::plan::carry::{self, How};
use crate::plan::host::Host;
use crate::plan::keys::Keys;
use crate::plan::logins::{Delivery, Subscription};
use crate::plan::{Plan, tokens};
use stockade_keeper::sys::lock;

/// The CLIs refresh a token that has under five minutes left.
const MARGIN_MS: i64 = 4 * 60 * 1000;
/// The pause after a refresh that failed. A request that is turned down meanwhile tries again.
const EXPIRING_PAUSE: Duration = Duration::from_secs(120);
/// The least time between two refreshes that the agent's requests set off.
const REJECTED_PAUSE: Duration = Duration::from_secs(20);

pub struct HeldLogin {
    /// Relative to HOME.
    pub path: PathBuf,
    /// Where the CLI looks for it.
    pub real: PathBuf,
    /// `None` for a file that the contract does not describe.
    subscription: Option<Subscription>,
    /// Whether the copy changes when the real file does.
    is_followed: bool,
    keys: Keys,
    state_dir: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The real login as it was last read whole; `None` after a log-out.
    content: Option<Vec<u8>>,
    /// The account that the run began with.
    account: Option<Value>,
    /// The directory that has the run's copy, and the copy's path in it.
    copy: Option<(Dir, PathBuf)>,
    tried_expiring: Option<Instant>,
    tried_rejected: Option<Instant>,
    /// Why the latest refresh failed, if it did.
    failure: Option<String>,
}

fn parse(content: &[u8]) -> Option<Value> {
    serde_json::from_str(&input::decode(content)?).ok()
}

fn set(document: &mut Value, path: &str, value: Value) {
    settings::set(document, &path.split('.').collect::<Vec<_>>(), value);
}

fn has_waited(since: Option<Instant>, pause: Duration) -> bool {
    since.is_none_or(|at| at.elapsed() >= pause)
}

impl HeldLogin {
    /// Reads the run's logins, and has one that is about to expire refreshed first.
    pub fn load_all(plan: &Plan, harness: &Harness, host: &Host) -> Vec<Self> {
        let subscription = plan.model.subscription.as_ref();
        let files = plan.carried.iter().filter(|file| file.how == How::Login);
        let mut paths: Vec<_> = files.map(|file| file.path.as_path()).collect();
        if let Some(Subscription { login, .. }) = subscription
            && !paths.contains(&login.file.as_ref())
        {
            paths.push(login.file.as_ref());
        }
        let load = |path: &Path| {
            let subscription = subscription.filter(|it| Path::new(&it.login.file) == path);
            let is_followed = match subscription {
                Some(it) => !matches!(it.delivery, Delivery::StandIn { .. }),
                // A log-in during the run would put a token there that nothing keeps from it.
                None => !carry::is_described(harness, path),
            };
            let held = Self {
                path: path.to_owned(),
                real: carry::original(harness, host, path),
                subscription: subscription.cloned(),
                is_followed,
                keys: plan.model.keys.clone(),
                state_dir: host.state_dir.clone(),
                state: Mutex::default(),
            };
            held.start();
            held
        };
        paths.into_iter().map(load).collect()
    }

    fn start(&self) {
        if let Some((subscription, keyring)) = self.keyring() {
            let mut state = lock(&self.state);
            let read = Turn::take(&self.real)
                .and_then(|turn| self.read_keyring(&turn, subscription, keyring, &mut state));
            state.failure = read.err();
        }
        self.current_token();
    }

    pub fn delivery(&self) -> Option<&Delivery> {
        Some(&self.subscription.as_ref()?.delivery)
    }

    /// Whether there is anything to do for it while the run lasts.
    pub fn needs_watching(&self) -> bool {
        self.is_followed || self.subscription.is_some()
    }

    /// Puts the run's copy at `path` in `dir`.
    pub fn deliver(&self, dir: Dir, path: &Path) -> io::Result<()> {
        let mut state = lock(&self.state);
        state.copy = Some((dir, path.to_owned()));
        self.write_copy(&state)
    }

    /// The tokens that no record of the run may show.
    pub fn secrets(&self) -> Vec<String> {
        let state = lock(&self.state);
        let stripped = state.content.as_ref().and_then(|it| tokens::strip(&self.path, it));
        let renewing = stripped.map(|it| it.removed).unwrap_or_default();
        renewing.into_iter().chain(self.token(&state)).collect()
    }

    pub fn warning(&self) -> Option<String> {
        let why = lock(&self.state).failure.clone()?;
        Some(format!(
            "your login could not be refreshed: {why}. Use the CLI outside stockade, and log in again if it asks"
        ))
    }

    /// Waits for a refresh that is under way, and leaves the copy alone from then on.
    pub fn release(&self) {
        lock(&self.state).copy = None;
    }

    /// The access token, refreshed if it is about to expire. The run's copy is brought up to date.
    pub fn current_token(&self) -> Option<String> {
        let mut state = lock(&self.state);
        self.read_file(&mut state);
        if let Some(subscription) = &self.subscription
            && subscription.is_used
            && self.is_expiring(&state)
            && has_waited(state.tried_expiring, EXPIRING_PAUSE)
        {
            let call = subscription.login.refresh.expiring.as_ref();
            self.refresh(subscription, call, &mut state, &|state| self.is_expiring(state));
            state.tried_expiring = state.failure.as_ref().map(|_| Instant::now());
        }
        self.token(&state)
    }

    /// The provider has turned `token` down. That counts only if it is the login's present one.
    pub fn reject(&self, token: &str) {
        let mut state = lock(&self.state);
        self.read_file(&mut state);
        let is_present = |state: &State| self.token(state).as_deref() == Some(token);
        if let Some(subscription) = &self.subscription
            && is_present(&state)
            && has_waited(state.tried_rejected, REJECTED_PAUSE)
        {
            let Refresh { expiring, rejected, .. } = &subscription.login.refresh;
            let call = if self.is_expiring(&state) { expiring } else { rejected };
            self.refresh(subscription, call.as_ref(), &mut state, &is_present);
            state.tried_rejected = Some(Instant::now());
        }
    }

    fn refresh(
        &self,
        subscription: &Subscription,
        call: Option<&Call>,
        state: &mut State,
        is_needed: &dyn Fn(&State) -> bool,
    ) {
        let _span = info_span!("refresh", login = ?self.path).entered();
        let mut attempt = || {
            let cli = subscription.cli.as_ref()?;
            let call = call.ok_or("the harness contract has no way to refresh it")?;
            let turn = Turn::take(&self.real)?;
            self.read_again(&turn, state)?;
            if !is_needed(state) {
                debug!("another run, or the CLI itself, has refreshed it");
                return Ok(());
            }
            let before = self.token(state);
            // A CLI may save the new token and then fail at something else.
            let called = turn.call(cli, call, &self.state_dir);
            self.read_again(&turn, state)?;
            match self.token(state) {
                after @ Some(_) if after != before => Ok(()),
                _ => called.and(Err(format!("{} got no new token", cli.program.display()))),
            }
        };
        state.failure = attempt().err();
        match &state.failure {
            None => info!("the login is fresh"),
            Some(why) => warn!(why, "the login was not refreshed"),
        }
    }

    fn keyring(&self) -> Option<(&Subscription, &Keyring)> {
        let subscription = self.subscription.as_ref().filter(|it| it.in_keyring)?;
        Some((subscription, subscription.login.keyring.as_ref()?))
    }

    fn read_again(&self, turn: &Turn, state: &mut State) -> Result<(), String> {
        if let Some((subscription, keyring)) = self.keyring() {
            return self.read_keyring(turn, subscription, keyring, state);
        }
        self.read_file(state);
        Ok(())
    }

    fn read_file(&self, state: &mut State) {
        if self.keyring().is_some() {
            return;
        }
        match std::fs::read(&self.real) {
            Ok(content) if tokens::strip(&self.path, &content).is_some() => {
                self.accept(Some(content), state);
            }
            Err(error) if error.kind() == ErrorKind::NotFound => self.accept(None, state),
            // Some CLIs rewrite the file in place, so it may be half written.
            _ => debug!(login = ?self.path, "it cannot be read now, and stays as it was"),
        }
    }

    /// Makes of the CLI's answer the file that the CLI would have written.
    fn read_keyring(
        &self,
        turn: &Turn,
        subscription: &Subscription,
        keyring: &Keyring,
        state: &mut State,
    ) -> Result<(), String> {
        const NONE: &str = "the keyring is locked, or holds no subscription login";
        let answer = turn.call(subscription.cli.as_ref()?, &keyring.read, &self.state_dir)?;
        let answer = parse(answer.as_bytes()).ok_or(NONE)?;
        let token = settings::get(&answer, &keyring.token).and_then(Value::as_str).ok_or(NONE)?;
        let claims = tokens::claims(token).ok_or(NONE)?;

        let (login, mut document) = (&subscription.login, Value::Null);
        let jwts = login.stand_in.iter().flat_map(|it| &it.unsigned);
        for path in jwts.chain([&login.access_token]) {
            set(&mut document, path, token.into());
        }
        for (path, value) in &keyring.set {
            set(&mut document, path, value.clone());
        }
        for (path, pointer) in &keyring.claims {
            set(&mut document, path, claims.pointer(pointer).ok_or(NONE)?.clone());
        }
        self.accept(Some(document.to_string().into()), state);
        Ok(())
    }

    fn accept(&self, mut content: Option<Vec<u8>>, state: &mut State) {
        let account = content.as_deref().and_then(|it| self.account_in(it));
        if state.account.is_none() {
            state.account = account;
        } else if account != state.account {
            debug!(login = ?self.path, "it is no longer the account that the run began with");
            content = None;
        }
        if content == state.content {
            return;
        }
        if state.content.is_some() {
            // The user has renewed it, or has logged out.
            state.failure = None;
        }
        state.content = content;
        if self.is_followed
            && let Err(error) = self.write_copy(state)
        {
            state.failure = Some(format!("the run's copy cannot be written: {error}"));
        }
    }

    fn account_in(&self, content: &[u8]) -> Option<Value> {
        let (file, path) = self.subscription.as_ref()?.login.account()?;
        if file != self.path {
            return None;
        }
        settings::get(&parse(content)?, path).cloned()
    }

    fn token(&self, state: &State) -> Option<String> {
        let document = parse(state.content.as_ref()?)?;
        let token = settings::get(&document, &self.subscription.as_ref()?.login.access_token)?;
        token.as_str().filter(|token| !token.is_empty()).map(Into::into)
    }

    /// In milliseconds since 1970.
    fn expiry(&self, state: &State) -> Option<i64> {
        let token = self.token(state)?;
        match &self.subscription.as_ref()?.login.expires {
            Some(path) => settings::get(&parse(state.content.as_ref()?)?, path)?.as_i64(),
            None => tokens::claims(&token)?["exp"].as_i64()?.checked_mul(1000),
        }
    }

    fn is_expiring(&self, state: &State) -> bool {
        let soon = jiff::Timestamp::now().as_millisecond() + MARGIN_MS;
        self.expiry(state).is_some_and(|expiry| expiry < soon)
    }

    fn write_copy(&self, state: &State) -> io::Result<()> {
        let Some((dir, path)) = &state.copy else { return Ok(()) };
        let stripped = state.content.as_ref().and_then(|it| tokens::strip(&self.path, it));
        let Some(tokens::Stripped { mut content, .. }) = stripped else {
            return dir.remove_path(path);
        };
        if let Some(subscription) = &self.subscription {
            content = self.stand_in(subscription, &content).to_string().into();
        }
        let content = self.keys.mask_file(&self.path, false, &content)?.unwrap_or(content);
        dir.replace_file(path, &content)
    }

    /// The login as the contract has the run see it.
    fn stand_in(&self, subscription: &Subscription, content: &[u8]) -> Value {
        let (login, mut document) = (&subscription.login, parse(content).unwrap_or_default());
        let Some(stand_in) = &login.stand_in else { return document };
        if subscription.is_used {
            for (path, value) in &stand_in.set {
                set(&mut document, path, value.clone());
            }
        }
        for path in &stand_in.unsigned {
            if let Some(Value::String(jwt)) = settings::get(&document, path) {
                let unsigned = tokens::unsigned(jwt);
                set(&mut document, path, unsigned.into());
            }
        }
        if let Delivery::StandIn { key } = subscription.delivery {
            set(&mut document, &login.access_token, self.keys.keys[key].token.0.clone().into());
        }
        document
    }
}
