//! What a login's file holds: finding its refresh tokens, and reading a JWT.

use std::path::Path;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;

use crate::input;

/// A login's file without what could renew or revoke the login.
pub struct Stripped {
    pub content: Vec<u8>,
    pub removed: Vec<String>,
}

fn renews(name: &str) -> bool {
    let name = name.to_lowercase().replace(['_', '-'], "");
    name == "refresh" || name.ends_with("refreshtoken") || name.ends_with("clientsecret")
}

/// `None` for a file that is neither JSON nor a file of variables, in which they cannot be found.
pub fn strip(path: &Path, bytes: &[u8]) -> Option<Stripped> {
    let source = input::decode(bytes)?;
    let mut removed = Vec::new();
    let content = if path.ends_with(".env") {
        strip_variables(&source, &mut removed)
    } else {
        let mut document: Value = serde_json::from_str(&source).ok()?;
        strip_members(&mut document, &mut removed);
        document.to_string()
    };
    let content = if removed.is_empty() { bytes.to_vec() } else { content.into() };
    Some(Stripped { content, removed })
}

/// Only refresh tokens go: a client's secret in a variable may be some tool's only credential.
fn strip_variables(source: &str, removed: &mut Vec<String>) -> String {
    let mut kept = String::new();
    for line in source.split_inclusive('\n') {
        match line.split_once('=') {
            Some((name, value)) if name.trim().to_uppercase().ends_with("REFRESH_TOKEN") => {
                removed.push(value.trim().trim_matches(['"', '\'']).into());
            }
            _ => kept.push_str(line),
        }
    }
    kept
}

/// Each becomes an empty string, since some CLIs refuse a file that lacks the field.
fn strip_members(value: &mut Value, removed: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            for item in items {
                strip_members(item, removed);
            }
        }
        Value::Object(members) => {
            // A provider whose token never expires has the same one under both names.
            let access = members.get("access").cloned();
            for (name, member) in members {
                if access.as_ref() == Some(member) && member.is_string() {
                    continue;
                }
                match member {
                    Value::String(token) if renews(name) && !token.is_empty() => {
                        removed.push(std::mem::take(token));
                    }
                    _ => strip_members(member, removed),
                }
            }
        }
        _ => {}
    }
}

pub fn claims(jwt: &str) -> Option<Value> {
    let payload = jwt.split('.').nth(1)?.trim_end_matches('=');
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()
}

/// A JWT with the same claims, which no server would accept.
pub fn unsigned(jwt: &str) -> String {
    let parts = [r#"{"alg":"none"}"#, &claims(jwt).unwrap_or_default().to_string(), "stand-in"];
    parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")
}
