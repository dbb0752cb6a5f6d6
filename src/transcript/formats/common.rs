//! What several formats have in common: content blocks, errors, and how files are named.

use std::hash::Hash;
use std::path::Path;

use serde_json::Result;

use super::Header;
use super::fields::Fields;
use crate::receipt::usage::Tokens;
use crate::receipt::{Ending, EndingKind, ProblemCode};
use crate::transcript::dedup::Out;

/// The header of a file that is named after its session.
pub fn named_by_file(path: &Path) -> Header {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    Header { session: name.into_owned(), is_main: true, ..Header::default() }
}

/// For a format whose first lines add nothing to its header.
pub fn no_refinement(_: &mut Header, _: &[u8]) -> bool {
    false
}

/// For counts in which the output leaves the reasoning out.
pub fn with_reasoning(tokens: Tokens) -> Tokens {
    Tokens { output: tokens.output.saturating_add(tokens.reasoning), ..tokens }
}

/// For counts in which the input includes the cached tokens.
pub fn without_cached(tokens: Tokens) -> Tokens {
    Tokens { input: tokens.input.saturating_sub(tokens.cache_read), ..tokens }
}

/// Without a `status`, one is taken from the start of the message or of what follows its label.
pub fn provider_error(message: &str, status: Option<u16>) -> Ending {
    let leading = |text: &str| {
        let digits = text.split(|letter: char| !letter.is_ascii_digit()).next()?;
        digits.parse().ok().filter(|status| (400..600).contains(status))
    };
    let http_status = status.or(leading(message)).or_else(|| leading(message.split_once(": ")?.1));
    Ending { http_status, ..EndingKind::ProviderError.because(message) }
}

/// Reports a response whose usage the CLI never learned.
pub fn unpaid(out: &mut Out) {
    out.problem(ProblemCode::ResponseUnfinished, out.offset);
}

/// Passes over a kind of record that the reader does not know, unless there is usage in it.
pub fn unknown(record: &Fields, out: &mut Out) -> bool {
    if record.object("usage").is_ok() || record.object("tokens").is_ok() {
        unread_usage(out);
    }
    false
}

pub fn unread_usage(out: &mut Out) {
    out.problem_because(ProblemCode::UnsupportedFormat, "a record of a new kind has usage");
}

/// Whether `json` has a count of a model's input or output, at any depth. Inside a string, a
/// quote follows a backslash, so text that only mentions such a count does not match.
pub fn mentions_usage(json: &[u8]) -> bool {
    const SIDES: [&[u8]; 4] = [b"input", b"output", b"prompt", b"completion"];
    const ENDING: &[u8] = b"okens\"";
    memchr::memmem::find_iter(json, ENDING).any(|at| {
        let name = json[..at].strip_suffix(b"_t").or(json[..at].strip_suffix(b"T"));
        let value = json[at + ENDING.len()..].trim_ascii_start().strip_prefix(b":");
        let first = value.and_then(|value| value.trim_ascii_start().first());
        name.is_some_and(|name| SIDES.iter().any(|side| name.ends_with(side)))
            && matches!(first, Some(b'1'..=b'9'))
    })
}

/// Whether the texts of the record that `identity` names are wanted and not yet logged.
pub fn wants_text(out: &mut Out, identity: impl Hash) -> bool {
    let key = out.key(identity);
    out.wants_text(Some(&format!("{key:?}")))
}

/// Reports a message's `content`: its text, its tool calls and the results of others.
/// `identity` names the message wherever it is repeated.
pub fn content(message: &Fields, role: &str, identity: impl Hash, out: &mut Out) -> Result<()> {
    let logged = wants_text(out, (&identity, message.raw("content").map(|it| it.get().len())));
    if logged {
        out.message(role, &message.text("content"));
    }
    if message.raw("content").is_none_or(|content| content.get().starts_with('"')) {
        return Ok(());
    }
    for (index, block) in message.each("content")?.enumerate() {
        let block = block?;
        match &*block.name("type") {
            "tool_use" | "toolCall" => {
                let input = || block.text("input") + &block.text("arguments");
                let key = out.key(("call", &identity, index));
                out.tool_call(key, &block.name("id"), &block.name("name"), input);
            }
            "tool_result" if logged => {
                let id = block.name_or(&["tool_use_id", "toolUseID"], "");
                let text = block.text("content") + &block.text("run");
                out.tool_result(&id, block.get("is_error"), &text);
            }
            _ => {}
        }
    }
    Ok(())
}

/// As much of a text as is the same once its row has grown so long that its strings are cut.
pub fn lasting_part(text: &str) -> String {
    crate::text::clip(text, 600)
}
