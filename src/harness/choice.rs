//! The limits that a user can choose in a CLI's arguments, such as its permission mode, and how
//! strict each choice is.

use serde_json::Value;

use super::argv::Item;
use super::definition::Choice;
use super::settings;

/// Some of a call's arguments, and the settings that they give.
pub struct Said<'a> {
    pub items: &'a [Item],
    pub settings: Value,
}

impl Said<'_> {
    fn value_of(&self, name: &str) -> Option<String> {
        if name.starts_with('-') {
            let item = self.items.iter().rfind(|item| item.flag.as_deref() == Some(name))?;
            return Some(item.text().unwrap_or_default().to_owned());
        }
        let value = settings::get(&self.settings, name)?;
        Some(value.as_str().map_or_else(|| value.to_string(), Into::into))
    }

    fn holds(&self, condition: &str) -> bool {
        match condition.split_once('=') {
            Some((name, value)) => self.value_of(name).is_some_and(|found| found == value),
            None => self.value_of(condition).is_some(),
        }
    }
}

impl Choice {
    /// A value that the contract does not list is taken for the strictest if the user chose it,
    /// and for the loosest if it would be added.
    pub fn is_loosened(&self, chosen: &Said, added: &Said) -> bool {
        let (Some(chosen), Some(added)) = (self.value_in(chosen), self.value_in(added)) else {
            return false;
        };
        chosen != added && self.rank(&added).unwrap_or(usize::MAX) > self.rank(&chosen).unwrap_or(0)
    }

    fn rank(&self, value: &str) -> Option<usize> {
        self.values.iter().position(|known| known == value)
    }

    fn value_in(&self, said: &Said) -> Option<String> {
        let implied = self.implied_by.iter().filter(|(condition, _)| said.holds(condition));
        let loosest = implied.map(|(_, value)| value).max_by_key(|value| self.rank(value));
        self.set_by.iter().find_map(|name| said.value_of(name)).or(loosest.cloned())
    }
}
