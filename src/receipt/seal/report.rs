//! What `verify` found in one run.

use std::path::Path;

use serde::Serialize;

use crate::text;

const MAX_LISTED: usize = 100;

/// The later, the worse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Intact,
    Unsealed,
    Untrusted,
    Altered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Changed,
    Missing,
    Added,
    Unreadable,
    Replaced,
    ChainBroken,
    PreviousRunChanged,
    BadSignature,
    Unsigned,
    UntrustedSigner,
    Unsealed,
    UnsupportedVersion,
}

/// What there is of a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Original,
    Redacted,
    LeftOut,
}

#[derive(Serialize)]
pub struct Problem {
    pub code: Fault,
    /// Relative to the run's directory.
    pub file: String,
    pub message: String,
}

#[derive(Serialize)]
pub struct Signature {
    /// The key's fingerprint.
    pub key: String,
    /// Whose it is, by the signers file.
    pub principal: Option<String>,
}

/// A number of files, and the first of their names.
#[derive(Default, Serialize)]
pub struct Files {
    pub count: u64,
    pub names: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct RunReport {
    pub run: u32,
    pub status: Status,
    pub signature: Option<Signature>,
    pub recovered: bool,
    /// How many files are here as the run left them.
    pub originals: u64,
    pub redacted: Files,
    pub left_out: Files,
    pub not_sealed: Vec<String>,
    pub problems: Vec<Problem>,
    pub problems_omitted: u64,
}

fn name(path: &Path) -> String {
    text::clip(&path.to_string_lossy(), 500)
}

impl RunReport {
    /// `what` continues a sentence that begins with the file's name.
    pub fn fault(&mut self, code: Fault, file: impl AsRef<Path>, what: impl AsRef<str>) {
        self.status = self.status.max(match code {
            Fault::Unsealed | Fault::UnsupportedVersion => Status::Unsealed,
            Fault::Unsigned | Fault::UntrustedSigner => Status::Untrusted,
            _ => Status::Altered,
        });
        let file = name(file.as_ref());
        // A file that could not be read, or was not as imported, then seems to be gone.
        let is_known = code == Fault::Missing && self.problems.iter().any(|it| it.file == file);
        if self.problems.len() == MAX_LISTED {
            self.problems_omitted += 1;
        } else if !is_known {
            let message = format!("{file} {}", text::clip(what.as_ref(), 300));
            self.problems.push(Problem { code, file, message });
        }
    }

    pub fn count(&mut self, path: &Path, form: Form) {
        let files = match form {
            Form::Original => return self.originals += 1,
            Form::Redacted => &mut self.redacted,
            Form::LeftOut => &mut self.left_out,
        };
        files.count += 1;
        if files.names.len() < MAX_LISTED {
            files.names.push(name(path));
        }
    }
}
