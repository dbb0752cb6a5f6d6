//! Reads what the first release stored of logins, which it wrote back to the user's HOME.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::policy::{Rules, login_for};
use crate::harness::Harness;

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
