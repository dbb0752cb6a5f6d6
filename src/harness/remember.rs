//! The keys of a harness contract that say what passes from one session of a workspace to the next.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::additions::Additions;

/// Files are named by their path under HOME.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Remember {
    /// Files with one JSON object a line, such as the prompts that were typed.
    pub history: Vec<String>,
    pub settings: Vec<Preferences>,
    pub memory: Option<Memory>,
    /// The CLI's picker lists the sessions whose files are put into its stores.
    pub picker: bool,
    /// The files in which it lists them, and which it makes again if they are gone. A name may have one `*`.
    pub picker_index: Vec<String>,
    pub answers: Vec<Question>,
}

/// Settings whose value is one word and allows nothing, such as the model.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Preferences {
    /// With a `*`, it stands for each carried file that matches.
    pub file: String,
    /// Dotted paths, in which `*` stands for every key.
    pub keys: Vec<String>,
}

/// A directory of Markdown files in which the model keeps notes for itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    /// `{project}` is the repository's path, spelt as Claude Code names its directories.
    pub dir: String,
    /// Globs of the files in it that mean nothing in another HOME.
    pub left_out: Vec<String>,
    /// References to settings that must be on for the CLI to keep notes.
    pub when: Vec<String>,
    /// References to settings that name another directory. The first with a value holds.
    pub moved_by: Vec<String>,
    /// Has the CLI use the directory `{memory}`.
    pub pin: Additions,
    /// Turns the memory off, where a link in it could lead the CLI to a shielded login.
    pub off: Additions,
}

/// Something that the CLI asks the user once. The answer allows something, and the agent could
/// forge it, so it outlasts the session only through `stockade trust`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Question {
    /// What an answer does, in words for the user.
    pub means: String,
    /// The file that holds the answers.
    pub file: String,
    /// The dotted path of a list of answers, or of the one in `value`. `$project` is the repository.
    pub at: Option<String>,
    pub value: Option<Value>,
    /// In place of `at`, for a text file: the form of a line that is an answer, with one `*`.
    pub line: Option<String>,
    /// A protected file in the repository, where the CLI tries to save the answers instead.
    pub saved_in: Option<String>,
}

/// Claude Code's name for a project's directory. It counts in UTF-16, as JavaScript does.
pub fn project_name(path: &str) -> String {
    const MAX_LENGTH: usize = 200;
    const RADIX: u32 = 36;
    let spell = |unit| match char::from_u32(u32::from(unit)) {
        Some(letter) if letter.is_ascii_alphanumeric() => letter,
        _ => '-',
    };
    let name: String = path.encode_utf16().map(spell).collect();
    if name.len() <= MAX_LENGTH {
        return name;
    }
    let add = |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(i32::from(unit));
    let mut rest = path.encode_utf16().fold(0, add).unsigned_abs();
    let mut digits = String::new();
    while rest > 0 || digits.is_empty() {
        digits.insert(0, char::from_digit(rest % RADIX, RADIX).unwrap_or('0'));
        rest /= RADIX;
    }
    format!("{}-{digits}", &name[..MAX_LENGTH])
}
