//! Takes secrets out of what is shown or exported: the values that a session is known to have
//! had, and anything in the shape of a token.

mod assignments;
pub mod given;
mod key_blocks;
pub mod known;
mod logins;
mod shapes;
mod splice;
pub mod stored;
mod structure;
#[cfg(test)]
mod tests;
mod view;

use std::borrow::Cow;
use std::io::{self, BufRead, Read, Write};
use std::ops::Range;

use serde_json::Value;

use crate::error::{Code, Result};
use crate::session::Session;
use known::Known;
use splice::Splice;
use stored::Stored;
use view::View;

pub const MARK: &str = "[redacted]";
/// What `text::clip` leaves where it cut a text, perhaps in the middle of a secret.
const CUT: &[u8] = "…".as_bytes();
/// The longest secret that is taken out whole.
const LONGEST: usize = 16 << 10;
/// How far `copy` sees on both sides of what it writes. Escapes make a secret longer.
const MARGIN: usize = 4 * LONGEST;
const WINDOW: usize = 16 * MARGIN;

type Span = Range<usize>;

pub struct Redactor(Scope);

/// What is taken out.
enum Scope {
    Nothing,
    Secrets(Known),
    /// Every text that is long enough to hold a known value.
    Everything,
}

impl Redactor {
    /// Knows the common shapes of tokens and the secret values of all the session's runs, since
    /// one run's transcript holds the text of others. Fails if some of those are lost.
    pub fn of(session: &Session) -> Result<Self> {
        let Stored { known, is_partial, .. } = Stored::of(session);
        if is_partial {
            return Err(Code::StoreFailure.error(
                format!("a secrets.json of {} is damaged or gone", session.id),
                "`show`, `logs`, `diff` and `export` take --unredacted, and may then print secrets.",
            ));
        }
        Ok(Self::knowing(known))
    }

    pub fn knowing(known: Known) -> Self {
        Self(Scope::Secrets(known))
    }

    /// Changes nothing, for `--unredacted`.
    pub fn none() -> Self {
        Self(Scope::Nothing)
    }

    /// For a session whose secrets are no longer known.
    pub fn withholding() -> Self {
        Self(Scope::Everything)
    }

    pub fn is_withholding(&self) -> bool {
        matches!(self.0, Scope::Everything)
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.whole(text, false).map_or(Cow::Borrowed(text), Cow::Owned)
    }

    /// Redacts every string in `value`.
    pub fn json(&self, value: &mut Value) {
        // A path that is not UTF-8 is a list of bytes, where no secret would be seen.
        crate::os_text::spell_out(value, &|path| self.text(path) != path);
        if self.is_withholding() {
            return self.each_string("", value);
        }
        // As one text, so that a value is judged with its name, and a key block with all its lines.
        if let Some(redacted) = self.whole(&value.to_string(), true) {
            *value = serde_json::from_str(&redacted).unwrap_or_else(|_| MARK.into());
        }
    }

    /// As [`Self::json`], for a record that is text already, and whose layout stays if it can.
    pub fn record<'a>(&self, record: &'a str) -> Cow<'a, str> {
        if self.is_withholding() || record.contains("\"bytes\":") {
            let original = serde_json::from_str::<Value>(record).unwrap_or_else(|_| record.into());
            let mut value = original.clone();
            self.json(&mut value);
            return if value == original { record.into() } else { format!("{value}\n").into() };
        }
        self.whole(record, true).map_or(Cow::Borrowed(record), Cow::Owned)
    }

    /// As [`Self::json`], and each file of a diff says so if its patch was changed.
    pub fn diff(&self, diff: &mut Value) {
        let original = diff.clone();
        self.json(diff);
        mark_patches(&original, diff);
    }

    /// Says where the first known secret in `bytes` came from. They need not be text. Shapes do not
    /// count, since tests and manuals are full of them.
    pub fn known_in(&self, bytes: &[u8]) -> Option<String> {
        let Scope::Secrets(known) = &self.0 else { return None };
        let in_text = |text: &[u8]| {
            let found = known.find(text).into_iter().chain(known.find_in_urls(text));
            let first = found.into_iter().find(|it| !it.is_cut)?;
            Some(first.source.unwrap_or("a key, a login or a credential of yours").to_owned())
        };
        (0..bytes.len()).step_by(WINDOW - MARGIN).find_map(|start| {
            let window = &bytes[start..bytes.len().min(start + WINDOW)];
            // UTF-16 and UTF-32 spell ASCII with zeros in between.
            let narrow: Vec<u8> = window.iter().copied().filter(|&byte| byte != 0).collect();
            in_text(&narrow).or_else(|| in_text(&View::unescaped(&narrow).text))
        })
    }

    fn each_string(&self, key: &str, value: &mut Value) {
        match value {
            Value::String(text) if structure::is_own_value(key, text) => {}
            Value::String(text) => *text = self.text(text).into_owned(),
            Value::Array(items) => items.iter_mut().for_each(|item| self.each_string("", item)),
            Value::Object(members) => {
                members.iter_mut().for_each(|(key, item)| self.each_string(key, item));
            }
            _ => {}
        }
    }

    /// Copies a file in bounded memory, and returns how many secrets it took out. JSON stays JSON.
    pub fn copy(&self, mut from: impl BufRead, to: &mut dyn Write) -> io::Result<u64> {
        let (mut window, mut out, mut splice) = (Vec::new(), Vec::new(), None);
        let mut written = 0;
        loop {
            (&mut from).take((WINDOW - window.len()) as u64).read_to_end(&mut window)?;
            let is_last = window.len() < WINDOW;
            let splice = splice.get_or_insert_with(|| Splice::new(splice::is_json(&window)));
            let part = written..if is_last { window.len() } else { WINDOW - MARGIN };
            let secrets = self.find(&window, splice.is_json);
            written = splice.write(&window, part, &secrets, &mut out);
            to.write_all(&out)?;
            if is_last {
                return Ok(splice.count);
            }
            out.clear();
            window.drain(..written - MARGIN);
            written = MARGIN;
        }
    }

    /// `None` if `text` holds no secret.
    fn whole(&self, text: &str, is_json: bool) -> Option<String> {
        let spans = self.find(text.as_bytes(), is_json);
        if spans.is_empty() {
            return None;
        }
        let mut out = Vec::new();
        Splice::new(is_json).write(text.as_bytes(), 0..text.len(), &spans, &mut out);
        Some(String::from_utf8_lossy(&out).into_owned())
    }

    /// Where the secrets are, in order and apart.
    fn find(&self, raw: &[u8], is_json: bool) -> Vec<Span> {
        let known = match &self.0 {
            Scope::Secrets(known) => known,
            Scope::Everything if known::could_be_known(raw) => {
                return Vec::from_iter(Some(0..raw.len()));
            }
            Scope::Everything | Scope::Nothing => return Vec::new(),
        };
        let plain = View::unescaped(raw);
        let mut spans = secrets(known, &plain.text);
        // The text is searched with its colours too, since one can be all that parts two words.
        if let Some(uncoloured) = View::uncoloured(&plain.text) {
            spans.extend(uncoloured.sources(secrets(known, &uncoloured.text)));
        }
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            last.end = if touches { last.end.max(next.end) } else { last.end };
            touches
        });
        plain.sources(spans).filter(|span| !structure::covers(raw, span, is_json)).collect()
    }
}

fn mark_patches(original: &Value, redacted: &mut Value) {
    const NOTE: &str = "redacted, so this is not the exact patch";
    match redacted {
        Value::Object(file) if file.get("patch").is_some_and(|it| *it != original["patch"]) => {
            let earlier = file.get("note").and_then(Value::as_str);
            let note = earlier.map_or(NOTE.into(), |note| format!("{note}; {NOTE}"));
            file.insert("note".into(), note.into());
        }
        Value::Object(members) => {
            members.iter_mut().for_each(|(key, inner)| mark_patches(&original[key], inner));
        }
        Value::Array(items) => {
            items.iter_mut().enumerate().for_each(|(at, item)| mark_patches(&original[at], item));
        }
        _ => {}
    }
}

/// The secrets in a text that has no escapes, in any order.
fn secrets(known: &Known, text: &[u8]) -> Vec<Span> {
    let found = known.find(text).into_iter().chain(known.find_in_urls(text));
    let mut spans: Vec<_> = found.map(|it| it.span).collect();
    shapes::find(text, &mut spans);
    key_blocks::find(text, &mut spans);
    assignments::find(text, &mut spans);
    logins::find(text, &mut spans);
    spans
}

/// The bytes from `start` that `belongs` accepts, up to the longest secret or a cut.
fn run_of(text: &[u8], start: usize, belongs: impl Fn(u8) -> bool) -> Span {
    let goes_on = |&at: &usize| {
        // Past the limit, only the rest of a character.
        let has_room =
            at - start < LONGEST || is_continuation(text[at]) && at - start < LONGEST + 3;
        has_room && belongs(text[at]) && !is_cut(text, at)
    };
    start..start + (start..text.len()).take_while(goes_on).count()
}

fn is_cut(text: &[u8], at: usize) -> bool {
    text.get(at) == CUT.first() && text[at..].starts_with(CUT)
}

fn is_continuation(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}
