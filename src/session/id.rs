//! Session ids. They are public, and are not the CLI's native ids.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::{random, text};

const PREFIX: &str = "ses_";

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SessionId(String);

impl SessionId {
    pub fn mint() -> Result<Self> {
        Ok(Self(format!("{PREFIX}{}", text::hex(&random::bytes::<16>().step("get random bytes")?))))
    }

    /// Enough of it to name the session in a command.
    pub fn short(&self) -> &str {
        &self.as_str()[..12]
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the id starts with `prefix`, which may leave out `ses_`.
    pub fn has_prefix(&self, prefix: &str) -> bool {
        !prefix.is_empty()
            && (self.0.starts_with(prefix) || self.0[PREFIX.len()..].starts_with(prefix))
    }
}

impl TryFrom<String> for SessionId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let digits = text.strip_prefix(PREFIX).unwrap_or_default();
        let valid =
            digits.len() == 32 && digits.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        if valid { Ok(Self(text)) } else { Err("not a session id") }
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
