//! The variables that the user declares to be secrets, or to be none.

use std::ffi::OsString;

use super::environment::{self, Env};
use super::host::Host;
use crate::error::{Code, Result};
use crate::harness::glob::matches_name;

/// The names and values that `pattern` means, in the caller's environment and in the `env` rules.
pub fn values_of(pattern: &str, env: &[OsString], host: &Host) -> Vec<(String, OsString)> {
    let own: Env = environment::asked_for(&[pattern.into()], host);
    let mut set = environment::asked_for(env, host);
    set.retain(|name, _| matches_name(pattern, name));
    own.into_iter().chain(set).collect()
}

/// An entry that is no name may be the secret itself, so the error does not quote it.
pub fn check_names(names: &[String], field: &str, code: Code) -> Result<()> {
    let is_name = |name: &String| matches!(environment::split(name.as_ref()), Some((_, None)));
    match names.iter().position(|name| !is_name(name)) {
        Some(at) => Err(code.error(
            format!("{field}: entry {} is not a variable's name", at + 1),
            "Give the name alone, such as DEPLOY_KEY. It may hold one `*`.",
        )),
        None => Ok(()),
    }
}

/// A misspelt name would hide nothing, so one that this launch has `given` has to be set. Among
/// `all` are also a policy's, which serves many machines and gets a warning.
pub fn check_set(
    given: &[String],
    all: &[String],
    env: &[OsString],
    host: &Host,
) -> Result<Vec<String>> {
    let is_unset = |name: &String| !name.contains('*') && values_of(name, env, host).is_empty();
    if let Some(at) = given.iter().position(is_unset) {
        let name = &given[at];
        // `--secret "$TOKEN"` gives the value in place of the name.
        let is_a_value = host.env.values().any(|value| value == name.as_str());
        let is_capitals = !name.contains(char::is_lowercase);
        let shown = if is_capitals && !is_a_value { name } else { &format!("entry {}", at + 1) };
        return Err(Code::InvalidArguments.error(
            format!("--secret: {shown} names no variable that is set, so it would hide nothing"),
            "Give the variable's name, and not its value. An empty variable is accepted.",
        ));
    }
    let unset = all.iter().filter(|name| is_unset(name));
    Ok(unset.map(|name| format!("secret: {name} is not set, so it hides nothing new")).collect())
}
