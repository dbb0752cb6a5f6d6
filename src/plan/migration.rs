//! Reads what the first release stored of logins, which it wrote back to the user's HOME.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::policy::Rules;
use crate::harness::Harness;

/// `login` for a stored `login_writeback`. Turned on, that brought the login in even without the
/// settings. Turned off, it left the choice to `carry_settings`, as `login` does when it is not set.
pub fn login_for(login_writeback: Option<bool>) -> Option<bool> {
    match login_writeback {
        Some(true) => Some(true),
        Some(false) | None => None,
    }
}

pub fn rules<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Rules, D::Error> {
    let stored = Value::deserialize(deserializer)?;
    let mut rules = Rules::deserialize(&stored).map_err(D::Error::custom)?;
    rules.login = rules.login.or(login_for(stored["login_writeback"].as_bool()));
    Ok(rules)
}

/// The harness contract in a run's record. Nothing that reads a record needs its logins, whose
/// keys were others then.
pub fn harness<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Harness>, D::Error> {
    let mut stored = Value::deserialize(deserializer)?;
    if let Some(Value::Array(logins)) = stored.pointer_mut("/gateway/logins") {
        logins.retain(|login| login.get("access_token").is_some());
    }
    Option::deserialize(stored).map_err(D::Error::custom)
}
