//! What some layers of settings say of a sandbox that they turn on.

use serde_json::Value;

use super::layers::Layer;
use crate::harness::inner_sandbox::{InnerSandbox, Limits, Setting};
use crate::harness::invocation::Invocation;

pub struct Reading<'a> {
    pub sandbox: &'a InnerSandbox,
    pub keys: &'a Limits,
    layers: Vec<&'a Layer>,
    /// The chosen mode, and then those that it extends. An empty one stands for no choice.
    pub modes: Vec<&'a str>,
}

/// One item of a list.
pub struct Entry<'a> {
    pub text: String,
    pub layer: &'a Layer,
    pub setting: &'a Setting,
}

impl<'a> Reading<'a> {
    /// `None` if these layers leave the sandbox off.
    pub fn new(call: &'a Invocation, keys: &'a Limits, layers: Vec<&'a Layer>) -> Option<Self> {
        let sandbox = &call.harness.inner_sandbox;
        let first = |paths: &[String], mode: &str| {
            let mut in_order = layers.iter().flat_map(|it| paths.iter().map(|at| (*it, at)));
            in_order.find_map(|(layer, at)| values_at(&layer.settings, at, mode).pop())
        };
        if keys.enabled_by.is_some() && first(keys.enabled_by.as_slice(), "") != Some(&true.into())
        {
            return None;
        }
        let flag = call.args.items.iter().rfind(|item| item.is_flag(&sandbox.flags));
        let chosen =
            flag.and_then(|flag| flag.text()).or_else(|| first(&sandbox.keys, "")?.as_str());
        let mut mode = chosen.unwrap_or_default();
        if keys.open_modes.iter().any(|open| open == mode) {
            return None;
        }
        let mut modes = vec![mode];
        while let Some(extended) = first(keys.extends.as_slice(), mode).and_then(Value::as_str)
            && !modes.contains(&extended)
        {
            modes.push(extended);
            mode = extended;
        }
        Some(Self { sandbox, keys, layers, modes })
    }

    /// The strongest value of these switches.
    pub fn switch(&self, settings: &'a [Setting]) -> Option<(bool, &'a Layer)> {
        let mut values = self.values(settings).into_iter();
        values.find_map(|(value, layer, _)| Some((value.as_bool()?, layer)))
    }

    /// What the arguments give these settings, whatever the mode.
    pub fn given(&self, settings: &'a [Setting]) -> Vec<&'a Value> {
        let mut found = Vec::new();
        for layer in self.layers.iter().filter(|layer| layer.is_given) {
            for setting in settings.iter().filter(|setting| setting.form.is_none()) {
                found.extend(values_at(&layer.settings, &setting.at, self.modes[0]));
            }
        }
        found
    }

    /// The first of these settings that has a value.
    pub fn first_set(&self, settings: &'a [Setting]) -> Option<&'a Setting> {
        self.values(settings).first().map(|(.., setting)| *setting)
    }

    /// The items of these lists in every layer, since the CLIs join them.
    pub fn entries(&self, settings: &'a [Setting]) -> Vec<Entry<'a>> {
        let mut entries = Vec::new();
        for (value, layer, setting) in self.values(settings) {
            for text in texts(value, &setting.marked) {
                if let Some(text) = unwrapped(&text, setting.form.as_deref()) {
                    entries.push(Entry { text: text.to_owned(), layer, setting });
                }
            }
        }
        entries
    }

    fn values(&self, settings: &'a [Setting]) -> Vec<(&'a Value, &'a Layer, &'a Setting)> {
        let applies = |setting: &&Setting| {
            setting.modes.is_empty() || setting.modes.iter().any(|mode| mode == self.modes[0])
        };
        let mut found = Vec::new();
        for setting in settings.iter().filter(applies) {
            let modes = if setting.at.contains("$mode") { &self.modes[..] } else { &[""] };
            for mode in modes {
                for &layer in &self.layers {
                    let values = values_at(&layer.settings, &setting.at, mode);
                    found.extend(values.into_iter().map(|value| (value, layer, setting)));
                }
            }
        }
        found
    }
}

pub fn values_at<'a>(settings: &'a Value, at: &str, mode: &str) -> Vec<&'a Value> {
    let mut found = vec![settings];
    for key in at.split('.') {
        let inner = |value: &'a Value| match (key, value) {
            ("*", Value::Array(items)) => items.iter().collect(),
            ("*", Value::Object(members)) => members.values().collect(),
            ("$mode", _) => Vec::from_iter(value.get(mode)),
            _ => Vec::from_iter(value.get(key)),
        };
        found = found.into_iter().flat_map(inner).filter(|value| !value.is_null()).collect();
    }
    found
}

/// A list's strings, or a table's marked keys. A key in an inner table continues the outer one.
fn texts(value: &Value, marks: &[String]) -> Vec<String> {
    match value {
        Value::String(text) if marks.is_empty() => vec![text.clone()],
        Value::Array(items) => items.iter().flat_map(|item| texts(item, marks)).collect(),
        Value::Object(members) => {
            let mut found = Vec::new();
            for (key, inner) in members {
                if marks.iter().any(|mark| inner == mark) {
                    found.push(key.clone());
                } else if inner.is_object() {
                    found.extend(texts(inner, marks).iter().map(|rest| format!("{key}/{rest}")));
                }
            }
            found
        }
        _ => Vec::new(),
    }
}

fn unwrapped<'t>(text: &'t str, form: Option<&str>) -> Option<&'t str> {
    let (before, after) = form.and_then(|form| form.split_once('*')).unwrap_or_default();
    text.strip_prefix(before)?.strip_suffix(after)
}
