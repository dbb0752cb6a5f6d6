//! Reads the settings that the user gave a CLI, over which stockade pins its own.

use std::path::{Path, PathBuf};

use super::carry::Carried;
use super::enforcement;
use crate::contract::path::Base;
use crate::error::{Code, Result};
use crate::harness::argv::Item;
use crate::harness::invocation::Invocation;
use crate::harness::settings::{self, Style};
use crate::harness::{Harness, Object};
use crate::input;

/// The settings that the user gave on the command line.
#[derive(Default)]
pub struct Given {
    pub settings: Object,
    pub file: Option<PathBuf>,
}

impl Given {
    pub fn read(call: &Invocation, base: Base) -> Result<Self> {
        let channel = &call.harness.settings;
        let mut items = call.args.items.iter().filter(|item| item.is_flag(&channel.flags));
        let mut given = Self::default();
        match channel.style {
            Style::KeyValue => {
                for setting in items.filter_map(|item| settings::parse_key_value(item.text()?)) {
                    settings::merge(&mut given.settings, setting);
                }
            }
            Style::Json => {
                if let Some(item) = items.next_back() {
                    given = Self::json(item, base)?;
                }
            }
        }
        Ok(given)
    }

    fn json(item: &Item, base: Base) -> Result<Self> {
        let (flag, value) =
            (item.flag.clone().unwrap_or_default(), item.value.clone().unwrap_or_default());
        let inline = item.text().filter(|text| text.trim_start().starts_with('{'));
        let (source, file) = match inline {
            Some(text) => (text.to_owned(), None),
            None => {
                let file = base.grant(value.as_ref(), &flag)?;
                (input::read_file(&file, Code::InvalidArguments)?, Some(file))
            }
        };
        let settings = serde_json::from_str(&source).map_err(|error| {
            let origin =
                if inline.is_some() { flag } else { format!("{flag} {}", value.display()) };
            Code::InvalidArguments.error(
                format!("{origin}: {error}"),
                "Give a JSON object, or a file that holds one.",
            )
        })?;
        Ok(Self { settings, file })
    }
}

/// Removes the user's choice of the CLI's sandbox, and says whether it was read-only.
pub fn take_inner_sandbox(call: &mut Invocation, given: &Object, files: &[Object]) -> Result<bool> {
    let inner = &call.harness.inner_sandbox;
    if let Some(at) = call.args.find(&inner.needed_by) {
        let flag = call.args.items[at].flag.as_deref().unwrap_or_default();
        let what =
            format!("`{flag}` needs the CLI's own sandbox, which cannot start inside stockade's");
        return Err(enforcement::unavailable(what, "Remove it, or use --unattended."));
    }
    let flags = call.args.take(&inner.flags);
    let setting = |from| inner.keys.iter().find_map(|key| settings::strings_at(from, key).pop());
    let chosen = match flags.last() {
        Some(flag) => flag.text(),
        None if call.args.find(&inner.off).is_some() => return Ok(false),
        None => setting(given),
    };
    let is_read_only = |mode: &str| inner.read_only.iter().any(|name| name == mode);
    // Whether the CLI would trust a project's file is not known here, so any file can narrow.
    Ok(chosen.map_or_else(|| files.iter().filter_map(setting).any(is_read_only), is_read_only))
}

pub fn profile_file(call: &Invocation) -> Option<String> {
    let channel = &call.harness.settings;
    let chosen = call.args.items.iter().rfind(|item| item.is_flag(&channel.profile_flags))?;
    Some(channel.profile_file.as_ref()?.replace("{profile}", chosen.text()?))
}

/// The user's settings file with their chosen profile over it, as far as those are carried in.
pub fn user_settings(harness: &Harness, profile: Option<&String>, carried: &[Carried]) -> Object {
    let mut merged = Object::new();
    for name in harness.settings.file.iter().chain(profile) {
        if let Some(file) = carried.iter().find(|file| file.path == Path::new(name)) {
            settings::merge(&mut merged, harness.settings.read(name, &file.from));
        }
    }
    merged
}
