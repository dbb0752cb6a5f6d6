//! Keeps the limits that the user chose in the CLI's own arguments, such as a permission mode,
//! from being loosened by `--unattended` or by a policy's arguments.

use std::ffi::OsString;

use super::pins::Given;
use super::policy::Rules;
use crate::contract::path::Base;
use crate::error::Result;
use crate::harness::Harness;
use crate::harness::argv::Args;
use crate::harness::choice::Said;
use crate::harness::invocation::{Invocation, Mode};

/// Takes out of `rules` whatever would loosen one.
pub fn keep(
    harness: Option<&Harness>,
    command: &[OsString],
    rules: &mut Rules,
    base: Base,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let Some(harness) = harness else { return Ok(()) };
    let call = Invocation::new(harness, command);
    let adds = rules.unattended == Some(true) || rules.args.contains_key(&harness.name);
    if !adds || harness.choices.is_empty() || call.mode() == Mode::Utility {
        return Ok(());
    }
    call.check_complete()?;
    let chosen =
        Said { items: &call.args.items, settings: Given::read(&call, base)?.settings.into() };
    let loosens = |added: &Said| harness.choices.iter().any(|it| it.is_loosened(&chosen, added));

    let flags = Args::parse(&harness.syntax, &harness.unattended.args);
    if loosens(&Said { items: &flags.items, settings: harness.unattended.settings.clone().into() })
    {
        rules.unattended = None;
    }

    let Some(from_policy) = rules.args.get_mut(&harness.name) else { return Ok(()) };
    let mut args = Args::parse(&harness.syntax, from_policy);
    for item in std::mem::take(&mut args.items) {
        let mut alone = Invocation { args: Args::default(), ..call.clone() };
        alone.args.items.push(item.clone());
        alone.check_complete()?;
        let settings = Given::read(&alone, base)?.settings.into();
        if loosens(&Said { items: &alone.args.items, settings }) {
            warnings.push(format!(
                "the policy's argument `{}` is left out, since the CLI's own arguments are stricter",
                item.flag.unwrap_or_default()
            ));
        } else {
            args.items.push(item);
        }
    }
    *from_policy = args.to_vec().iter().map(|arg| arg.to_string_lossy().into_owned()).collect();
    Ok(())
}
