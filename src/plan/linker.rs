//! Keeps the agent's libraries out of the programs that can read a shielded login.
//! The script that shields a command is itself started with the run's variables.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::environment::Env;
use super::not_carried::{NotCarried, Omissions};
use super::trust::Trust;

/// The dynamic linker's variables, each with the bytes that part its entries.
const VARIABLES: [(&str, &[u8]); 2] = [("LD_LIBRARY_PATH", b":;"), ("LD_PRELOAD", b": ")];

/// Takes out the entries that the agent could fill, unless the user asked for the variable.
pub fn narrow(env: &mut Env, requested: &Env, trust: &Trust, omissions: &mut Omissions) {
    let is_safe = |entry: &&[u8]| {
        let path = Path::new(OsStr::from_bytes(entry));
        path.is_absolute() && trust.derive(path).is_some_and(|real| !trust.is_writable(&real))
    };
    for (name, separators) in VARIABLES {
        if requested.contains_key(name) {
            continue;
        }
        let Some(value) = env.get_mut(name) else { continue };
        let entries = value.as_bytes().split(|byte| separators.contains(byte));
        let (kept, dropped): (Vec<_>, Vec<_>) = entries.partition(is_safe);
        // An empty entry is the current directory, and nearly always a slip.
        for entry in dropped.into_iter().filter(|entry| !entry.is_empty()) {
            let path = Path::new(OsStr::from_bytes(entry));
            let omitted = NotCarried::new(
                format!("{} in {name}", path.display()),
                "a library that the agent put there could read your login",
                format!("Set it in the command that needs it, or add `--env {name}`."),
            );
            if path.is_relative() || path.exists() || trust.is_writable(path) {
                omissions.announce(omitted);
            } else {
                omissions.record(omitted);
            }
        }
        *value = OsStr::from_bytes(&kept.join(&b':')).to_owned();
    }
}
