//! The chosen model and the like. A choice holds until the user changes that setting themselves.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::documents::{Documents, put};
use crate::harness::glob::matches_name;
use crate::harness::remember::{Preferences, Remember};
use crate::plan::carry::{Carried, How};
use crate::plan::sources::entries_at;

const MAX_CHOICES: usize = 100;
const MAX_WORD: usize = 256;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    file: String,
    at: Vec<String>,
    /// What the user's own file had when this was chosen. `None` is no value.
    in_place_of: Option<String>,
    value: Option<String>,
}

type Words = Vec<(Vec<String>, String)>;

pub type Given = BTreeMap<String, GivenFile>;

#[derive(Serialize, Deserialize)]
pub struct GivenFile {
    keys: Vec<String>,
    users: Words,
    at_start: Words,
}

fn is_word(text: &str) -> bool {
    text.len() <= MAX_WORD
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/@[]+".contains(&byte))
}

fn words(document: Option<Value>, keys: &[String]) -> Words {
    let Some(document) = document else { return Words::new() };
    let entries = keys.iter().flat_map(|key| entries_at(&document, key));
    entries.filter_map(|(at, value)| Some((at, value.as_str()?.to_owned()))).collect()
}

fn word_at(words: &Words, at: &[String]) -> Option<String> {
    words.iter().find(|(keys, _)| keys == at).map(|(_, word)| word.clone())
}

pub fn deliver(
    remember: &Remember,
    choices: &[&Choice],
    carried: &[Carried],
    documents: &Documents,
) -> io::Result<Given> {
    let mut given = Given::new();
    for Preferences { file: pattern, keys } in &remember.settings {
        let copies = || carried.iter().filter(|file| file.how == How::Copy);
        let mut files = vec![pattern.as_str()];
        if pattern.contains('*') {
            files = copies().filter_map(|file| file.path.to_str()).collect();
            files.retain(|file| matches_name(pattern, file));
        }
        for file in files {
            let original = copies().find(|copy| copy.path == Path::new(file));
            let users = words(original.and_then(Carried::parse), keys);
            let holds =
                |it: &&&Choice| it.file == file && it.in_place_of == word_at(&users, &it.at);
            documents.edit_settings(file, |document| {
                for choice in choices.iter().filter(holds) {
                    put(document, &choice.at, choice.value.clone().map(Value::from));
                }
            })?;
            let at_start = words(documents.settings(file), keys);
            given.insert(file.to_owned(), GivenFile { keys: keys.clone(), users, at_start });
        }
    }
    Ok(given)
}

pub fn collect(given: &Given, documents: &Documents, choices: &mut Vec<Choice>) {
    for (file, GivenFile { keys, users, at_start }) in given {
        let Some(document) = documents.settings(file) else { continue };
        let mut at_end = words(Some(document), keys);
        at_end.truncate(MAX_CHOICES);
        for (at, _) in at_start.iter().chain(&at_end) {
            let value = word_at(&at_end, at);
            if value == word_at(at_start, at) || !at.iter().chain(&value).all(|it| is_word(it)) {
                continue;
            }
            choices.retain(|known| (&known.file, &known.at) != (file, at));
            let in_place_of = word_at(users, at);
            choices.push(Choice { file: file.clone(), at: at.clone(), in_place_of, value });
        }
    }
    choices.drain(..choices.len().saturating_sub(MAX_CHOICES));
}
