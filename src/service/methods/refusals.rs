//! The methods that turn a refusal into a next step: the operator allows, and the model is told.

use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::Call;
use crate::error::{Code, Result};
use crate::plan::asked::Asked;
use crate::run::allow::Latest;
use crate::service::{Caller, Json, invalid, json as raw};

pub fn allow(call: &Call) -> Result<Json> {
    if !matches!(call.caller, Caller::Operator(None)) {
        let remedy = "Run `stockade allow` yourself.";
        return Err(Code::Unauthorized.error("a caller with a ceiling cannot allow more", remedy));
    }
    let mut fields = Map::new();
    for name in
        call.params.0.keys().filter(|it| !["token", "session", "save"].contains(&it.as_str()))
    {
        match call.params.optional(name)? {
            Some(list @ Value::Array(_)) => fields.insert(name.clone(), list),
            one => fields.insert(name.clone(), one.into_iter().collect()),
        };
    }
    let asked: Asked = serde_json::from_value(fields.into()).map_err(invalid)?;
    let latest = Latest::of(call.session()?, &call.service.state)?;
    raw(&latest.allow(asked, call.params.optional("save")?.unwrap_or(false), &call.service.host)?)
}

pub fn notes(call: &Call) -> Result<Json> {
    let denied: Vec<PathBuf> = call.params.optional("denied")?.unwrap_or_default();
    let note = match (&call.service.notes, call.params.optional::<Vec<PathBuf>>("will_write")?) {
        (Some(notes), Some(writes)) => notes.before_call(&writes)?,
        (Some(notes), None) => notes.after_call(&denied)?,
        (None, _) => None,
    };
    raw(&json!({"note": note}))
}
