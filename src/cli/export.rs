//! `export`: a run as a page, a summary, a trajectory, spans or a patch, or a session as a bundle.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use super::args::{EndedRun, Secrets};
use super::save::{save, written};
use super::{output, summary};
use crate::bundle;
use crate::changes::diff::Part;
use crate::changes::diff::exact::Top;
use crate::error::{Code, Result};
use crate::export::patch::Patch;
use crate::export::{Run, Texts, Wording, atif, html, markdown, otlp};
use crate::plan::host::Host;
use crate::receipt::Receipt;
use crate::redact::Redactor;
use crate::session::{RunDir, Session};

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    choice: EndedRun,
    /// The format [default: what the name of the output file says]
    #[arg(long)]
    format: Option<Format>,
    /// Write this file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    secrets: Secrets,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// An ATIF 1.8 trajectory (.atif.json)
    Atif,
    /// OpenTelemetry spans as JSON (.otlp.json)
    Otlp,
    /// One page that needs nothing else (.html)
    Html,
    /// A summary for a CI job (.md)
    Markdown,
    /// The run's changes exactly, for `git apply` (.patch, .diff)
    Patch,
    /// All of the session's runs, for `import` and `verify` (.bundle, .tar.zst)
    Bundle,
}

const ENDINGS: [(&str, Format); 11] = [
    ("atif.json", Format::Atif),
    ("trajectory.json", Format::Atif),
    ("otlp.json", Format::Otlp),
    (".html", Format::Html),
    (".htm", Format::Html),
    (".md", Format::Markdown),
    (".markdown", Format::Markdown),
    (".patch", Format::Patch),
    (".diff", Format::Patch),
    (".bundle", Format::Bundle),
    (".tar.zst", Format::Bundle),
];

impl Export {
    pub fn execute(self, host: &Host) -> Result<()> {
        let path = self.output.as_deref().filter(|path| *path != Path::new("-"));
        let (format, redacted) = (self.format(path)?, !self.secrets.unredacted);
        let (session, dir) = self.choice.find(host)?;
        let load = |texts| Run::load(&session, &dir, redacted, texts);
        let worded =
            |run: Run, render: fn(&Run, &Wording) -> String| render(&run, &wording(&run.receipt));
        let text = match format {
            Format::Atif => format!("{:#}\n", atif::render(&load(Texts::Whole)?)),
            Format::Otlp => otlp::render(&load(Texts::None)?),
            Format::Html => worded(load(Texts::ForReading)?, html::render),
            Format::Markdown => worded(load(Texts::FinalMessage)?, markdown::render),
            Format::Patch => return patch(&session, &dir, redacted, path),
            Format::Bundle => {
                let write = |out: &mut dyn Write| bundle::write(&session, redacted, out);
                return save(path.unwrap_or(Path::new("-")), redacted, write);
            }
        };
        match (path, format) {
            (Some(path), _) => {
                save(path, redacted, |out| written(out.write_all(text.as_bytes()), path))
            }
            (None, Format::Atif | Format::Otlp) => output::json_text(&text),
            (None, _) => output::print(&text),
        }
    }

    fn format(&self, path: Option<&Path>) -> Result<Format> {
        let name = path.map(|path| path.to_string_lossy().to_lowercase()).unwrap_or_default();
        let implied = ENDINGS.iter().find(|(ending, _)| name.ends_with(ending)).map(|it| it.1);
        let refuse = |what, remedy| Err(Code::InvalidArguments.error(what, remedy));
        match self.format.or(implied) {
            None => refuse(
                "no format is named",
                "Add --format atif, otlp, html, markdown, patch or bundle.",
            ),
            Some(Format::Bundle) if self.choice.run.is_some() => {
                refuse("a bundle holds all of a session's runs", "Leave --run out.")
            }
            Some(Format::Bundle) if path.is_none() && io::stdout().is_terminal() => {
                refuse("a bundle is not text, and the output is a terminal", "Name a file with -o.")
            }
            Some(Format::Patch) if path.is_none() && io::stdout().is_terminal() => refuse(
                "a patch is not safe to show as it is",
                "Name a file with -o, or use `diff`.",
            ),
            Some(format) => Ok(format),
        }
    }
}

fn patch(session: &Session, run: &RunDir, redacted: bool, path: Option<&Path>) -> Result<()> {
    let redactor = if redacted { Redactor::of(session)? } else { Redactor::none() };
    let patch = Patch::make(run, &Part::default(), Top::Repository, &redactor)?;
    patch.check_exact(&redactor)?;
    let path = path.unwrap_or(Path::new("-"));
    save(path, redacted, |out| written(patch.write_to(out), path))?;
    let left_out = patch.remarks.left_out.iter();
    output::note(left_out.map(|it| format!("stockade: not in the patch: {}", redactor.text(it))));
    if let Some(warning) = patch.warning() {
        output::warning(&warning);
    }
    Ok(())
}

fn wording(receipt: &Receipt) -> Wording {
    let problems = receipt.figures.evidence.iter().flat_map(|evidence| &evidence.problems);
    Wording {
        ending: summary::ending(&receipt.ending),
        tokens: receipt.figures.usage.as_ref().map(summary::tokens),
        enforcement: summary::enforcement(&receipt.enforcement),
        problems: summary::causes(problems),
        denials: receipt.effects.denials.iter().flatten().map(summary::denial).collect(),
    }
}
