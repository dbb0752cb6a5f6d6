//! A run's events with their texts whole and redacted. The log decides which events there are,
//! and the captured files only complete what it cut, so earlier runs' records never come in.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::Path;

use serde_json::Value;

use crate::error::{Context, Result};
use crate::harness::Store;
use crate::redact::Redactor;
use crate::session::RunDir;
use crate::text;
use crate::transcript::event::{self, Event, LoggedEvent, MAX_TEXT, Origin};
use crate::transcript::replay::replay;

const MAX_EVENTS: usize = 100_000;
/// How much text is fetched from the captured files in all.
const MAX_FETCHED: usize = 64 << 20;

/// Which texts a format shows.
#[derive(Clone, Copy, PartialEq)]
pub enum Texts {
    None,
    FinalMessage,
    ForReading,
    Whole,
}

impl Texts {
    fn limit(self) -> usize {
        if self == Self::Whole { 4 << 20 } else { 64 << 10 }
    }
}

/// An event that was read from a transcript.
pub struct Item {
    pub at: String,
    pub event: Event,
    pub origin: Origin,
}

/// The events whose logged text is the same, and the latest whole texts that start with it.
#[derive(Default)]
struct Wanted {
    items: Vec<usize>,
    found: VecDeque<(String, bool)>,
}

/// In this order, a cut text sorts just before the whole texts that start with it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TextKey {
    kind: TextKind,
    /// The event's id or role.
    label: String,
    text: String,
}

type Wants = BTreeMap<TextKey, Wanted>;

pub fn load(
    dir: &RunDir,
    stores: &[Store],
    redactor: &Redactor,
    texts: Texts,
    notes: &mut Vec<String>,
) -> Result<Vec<Item>> {
    let mut items = read_log(dir, texts, notes)?;
    let mut files = BTreeMap::<String, Wants>::new();
    let mut uncut = HashSet::new();
    for (index, Item { event, origin, .. }) in items.iter_mut().enumerate() {
        let kind = kind(event);
        let Some((label, text)) = event.text_mut() else { continue };
        if origin.cut && texts != Texts::None {
            let key = TextKey {
                kind,
                label: label.to_owned(),
                text: text.trim_end_matches('…').to_owned(),
            };
            files.entry(origin.file.clone()).or_default().entry(key).or_default().items.push(index);
        } else if kind == TextKind::Message {
            uncut.insert(text.clone());
        }
    }
    for item in &mut items {
        redact(item, redactor);
    }

    let mut room = MAX_FETCHED;
    for (file, mut wants) in files {
        let consider = |mut event: Event| {
            let kind = kind(&event);
            let Some((label, text)) = event.text_mut() else { return };
            let key = TextKey { kind, label: label.to_owned(), text: std::mem::take(text) };
            let Some((start, wanted)) = wants.range_mut(..=&key).next_back() else { return };
            let is_it =
                start.kind == kind && start.label == key.label && key.text.starts_with(&start.text);
            if !is_it || uncut.contains(&key.text) {
                return;
            }
            // Redaction moves offsets, so they are no guide. This run's records are a file's last.
            if wanted.found.len() == wanted.items.len() {
                room += wanted.found.pop_front().map_or(0, |(text, _)| text.len());
            }
            let (whole, limit) = (redact_text(&key.text, kind, redactor), texts.limit().min(room));
            let kept = text::clip(&whole, limit.max(MAX_TEXT));
            room = room.saturating_sub(kept.len());
            let is_cut = kept != whole;
            wanted.found.push_back((kept, is_cut));
        };
        let read = replay(dir, stores, Path::new(&file), consider);
        // With some missing, nothing says which text is whose. They stay cut, and are counted.
        let complete = |wanted: &Wanted| read.is_ok() && wanted.found.len() == wanted.items.len();
        for wanted in wants.into_values().filter(complete) {
            for (index, (whole, is_cut)) in wanted.items.into_iter().zip(wanted.found) {
                if let Some((_, text)) = items[index].event.text_mut() {
                    (*text, items[index].origin.cut) = (whole, is_cut);
                }
            }
        }
    }
    let cut = items.iter().filter(|item| item.origin.cut).count();
    if cut > 0 && texts != Texts::None {
        notes.push(format!(
            "Texts cut short: {cut}. Each is over {} KiB, past {} MiB in all, or not in the captured files.",
            texts.limit() >> 10,
            MAX_FETCHED >> 20
        ));
    }
    Ok(items)
}

fn read_log(dir: &RunDir, texts: Texts, notes: &mut Vec<String>) -> Result<Vec<Item>> {
    let (mut items, mut dropped, mut unreadable) = (VecDeque::new(), 0, 0);
    let visit = |entry: Option<LoggedEvent>| {
        unreadable += u64::from(entry.is_none());
        let Some(LoggedEvent { at, event, origin: Some(origin), .. }) = entry else { return };
        if texts == Texts::FinalMessage {
            if origin.sub_agent
                || !matches!(&event, Event::Message { role, .. } if role == "assistant")
            {
                return;
            }
            items.clear();
        } else if items.len() == MAX_EVENTS {
            dropped += u64::from(items.pop_front().is_some());
        }
        items.push_back(Item { at, event, origin });
    };
    event::each(&dir.events(), visit).store("read", &dir.events())?;
    if dropped > 0 {
        notes.push(format!(
            "The first {dropped} events are left out, since an export holds {MAX_EVENTS}. The totals count them."
        ));
    }
    if unreadable > 0 {
        notes.push(format!("Lines of the event log that cannot be read: {unreadable}."));
    }
    Ok(items.into())
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TextKind {
    Message,
    ToolInput,
    ToolOutput,
}

fn kind(event: &Event) -> TextKind {
    match event {
        Event::Message { .. } => TextKind::Message,
        Event::ToolCall { .. } => TextKind::ToolInput,
        _ => TextKind::ToolOutput,
    }
}

fn redact(item: &mut Item, redactor: &Redactor) {
    let kind = kind(&item.event);
    if let Some((_, text)) = item.event.text_mut() {
        *text = redact_text(text, kind, redactor);
    }
    let names = match &mut item.event {
        Event::Message { role: name, .. } | Event::ToolResult { id: name, .. } => vec![name],
        Event::ToolCall { id, name, .. } | Event::ModelResponse { id, model: name, .. } => {
            vec![id, name]
        }
        _ => Vec::new(),
    };
    for name in names {
        *name = redactor.text(name).into_owned();
    }
}

/// In a call's arguments, JSON's escapes could hide a secret.
fn redact_text(text: &str, kind: TextKind, redactor: &Redactor) -> String {
    if kind == TextKind::ToolInput
        && let Ok(mut arguments @ Value::Object(_)) = serde_json::from_str(text)
    {
        redactor.json(&mut arguments);
        return arguments.to_string();
    }
    redactor.text(text).into_owned()
}
