//! A run's changes as a patch for `git apply`. Redaction would make it another patch, so one that
//! holds a known secret is withheld.

use std::fs::File;
use std::io::{self, Seek, Write};

use crate::changes::diff::Part;
use crate::changes::diff::exact::{self, Piece, Remarks, Top};
use crate::error::{Code, Context, Result};
use crate::redact::Redactor;
use crate::session::RunDir;

/// `git apply` refuses a patch of a gibibyte or so.
const MAX_PATCH: usize = 1000 << 20;
/// How many files a message names.
const MAX_NAMED: usize = 5;

/// It is made whole before any of it is handed over.
pub struct Patch {
    spool: File,
    pub is_empty: bool,
    pub remarks: Remarks,
    /// The files whose part has something in the shape of a secret.
    suspects: Vec<String>,
}

impl Patch {
    pub fn make(run: &RunDir, part: &Part, top: Top, redactor: &Redactor) -> Result<Self> {
        let temp = std::env::temp_dir();
        let mut spool = tempfile::tempfile().store("write in", &temp)?;
        let (mut size, mut secrets, mut suspects) = (0, Vec::new(), Vec::new());
        let remarks = exact::each(run, part, top, |piece| {
            let name = redactor.text(&piece.path.to_string_lossy()).into_owned();
            if let Some(secret) = known_secret(&piece, redactor) {
                secrets.push(format!("{name} ({secret})"));
            } else if piece.encoded.is_empty()
                && redactor
                    .copy(piece.text.as_bytes(), &mut io::sink())
                    .is_ok_and(|found| found > 0)
            {
                suspects.push(name);
            }
            size += piece.text.len();
            if size > MAX_PATCH {
                let what = format!("the patch is over {} MiB", MAX_PATCH >> 20);
                return Err(Code::PatchUnavailable.error(what, "Have git ignore what is built."));
            }
            spool.write_all(piece.text.as_bytes()).store("write in", &temp)
        })?;
        if !secrets.is_empty() {
            return Err(Code::PatchWithheld.error(
                format!("the patch holds a secret, in {}", some_of(&secrets)),
                "Keep the secret out of the files. If a variable holds none, run again with \
                 `--not-secret NAME`. `stockade export --unredacted` gives the patch as it is.",
            ));
        }
        Ok(Self { spool, is_empty: size == 0, remarks, suspects })
    }

    /// Fails unless applying it gives just what the run left.
    pub fn check_exact(&self, redactor: &Redactor) -> Result<()> {
        if self.remarks.faults.is_empty() {
            return Ok(());
        }
        Err(Code::PatchUnavailable.error(
            format!(
                "no exact patch can be made: {}",
                redactor.text(&some_of(&self.remarks.faults))
            ),
            "Export the patch where the run took place, before its files change again; the \
             action does. `stockade diff` shows what there is.",
        ))
    }

    pub fn warning(&self) -> Option<String> {
        let what = "the patch is not redacted, and has text that looks like a secret";
        (!self.suspects.is_empty()).then(|| format!("{what}, in {}", some_of(&self.suspects)))
    }

    pub fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        (&self.spool).rewind()?;
        io::copy(&mut &self.spool, out).map(drop)
    }
}

fn known_secret(piece: &Piece, redactor: &Redactor) -> Option<String> {
    // A secret of several lines is whole again once each line has lost its mark.
    let side = |other: char| {
        let lines = piece.text.split_inclusive('\n').filter(|line| !line.starts_with(other));
        lines.filter_map(|line| line.get(1..)).collect::<String>()
    };
    if piece.encoded.is_empty() {
        let texts = [&piece.text, &side('-'), &side('+')];
        return texts.into_iter().find_map(|text| redactor.known_in(text.as_bytes()));
    }
    // The encoded lines are noise, in which a short secret would turn up by chance.
    let mut parts = piece.text.split("\nGIT binary patch\n");
    let head = parts.next().unwrap_or_default();
    let tail = parts.next().and_then(|body| body.split_once("\n\n")).unwrap_or_default().1;
    [head.as_bytes(), tail.as_bytes(), &piece.encoded]
        .into_iter()
        .find_map(|it| redactor.known_in(it))
}

fn some_of(items: &[String]) -> String {
    match items.len().saturating_sub(MAX_NAMED) {
        0 => items.join(", "),
        more => format!("{}, and {more} more", items[..MAX_NAMED].join(", ")),
    }
}
