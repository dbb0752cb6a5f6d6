//! Points out an option of stockade's that was put after the CLI's name, where the CLI gets it.

use std::ffi::OsString;

use crate::harness::Harness;
use crate::harness::invocation::{Invocation, Mode};

/// Many CLIs have switches of these names, and a contract lists only the flags that take a value.
const COMMON: &[&str] = &["--json", "--quiet"];

/// `own` gives the command that has stockade's options.
pub fn hints(
    harness: &Harness,
    command: &[OsString],
    own: impl Fn() -> clap::Command,
) -> Vec<String> {
    let (call, syntax) = (Invocation::new(harness, command), &harness.syntax);
    let known =
        [&syntax.value_flags, &syntax.optional_value_flags, &syntax.list_flags, &syntax.headless];
    let items =
        call.args.items.iter().filter(|item| !known.iter().any(|flags| item.is_flag(flags)));
    let flags = items.filter_map(|item| item.flag.as_deref());
    let unknown: Vec<_> =
        flags.filter(|flag| flag.starts_with("--") && !COMMON.contains(flag)).collect();
    // A subcommand such as `mcp add` has flags of its own.
    if unknown.is_empty() || call.mode() == Mode::Utility {
        return Vec::new();
    }
    let (own, name) = (own(), &harness.name);
    let mut hints = Vec::new();
    for option in own.get_arguments() {
        let Some(flag) = unknown.iter().find(|flag| flag.strip_prefix("--") == option.get_long())
        else {
            continue;
        };
        let value = if option.get_action().takes_values() { " ..." } else { "" };
        hints.push(format!(
            "`{flag}` comes after `{name}`, so it goes to the CLI; stockade's own options come \
             first: `stockade {flag}{value} {name}`"
        ));
    }
    hints
}
