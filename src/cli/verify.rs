//! `verify`: whether a session's or a bundle's evidence is as its runs left it.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::args::Target;
use super::output;
use crate::bundle::verify::{self, Checked, Demand, Report, Unpacked};
use crate::error::{Code, Error, Result};
use crate::input;
use crate::plan::host::Host;
use crate::receipt::seal::report::{Files, RunReport, Signature, Status};
use crate::run::recover;
use crate::session::stored::{self, VERSION};
use crate::text::name_of;

/// Of the files that a run has redacted, or left out.
const MAX_LISTED: usize = 10;

#[derive(clap::Args)]
pub struct Verify {
    /// A session's id or a unique prefix of one, or a bundle's file [default: this workspace's latest]
    #[arg(value_name = "SESSION|BUNDLE")]
    subject: Option<PathBuf>,
    /// The workspace [default: the current directory]
    #[arg(short = 'C', value_name = "DIR")]
    workspace: Option<PathBuf>,
    #[command(flatten)]
    demands: Demands,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

// What `verify` and `import` ask of the evidence.
#[derive(clap::Args)]
pub struct Demands {
    /// Demand that a key in this allowed-signers file has signed every run
    #[arg(long, value_name = "FILE")]
    signers: Option<PathBuf>,
    /// With --signers, accept a redacted bundle, in which some files are not the signed ones
    #[arg(long, requires = "signers")]
    accept_redacted: bool,
    /// The most that a bundle may hold once unpacked
    #[arg(long, value_name = "SIZE", default_value = crate::bundle::MAX_SIZE, value_parser = super::args::size)]
    pub max_size: u64,
}

impl Demands {
    pub fn read(&self) -> Result<Demand> {
        let signers =
            self.signers.as_ref().map(|file| input::read_file(file, Code::InvalidArguments));
        Ok(Demand { signers: signers.transpose()?, accepts_redacted: self.accept_redacted })
    }
}

pub fn open(bundle: &Path) -> Result<File> {
    let file =
        if bundle.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { File::open(bundle) };
    file.map_err(|error| {
        let what = format!("cannot read {}: {error}", bundle.display());
        Code::InvalidArguments.error(what, "Name a file from `stockade export --format bundle`.")
    })
}

pub fn about(bundle: &Path, error: Error) -> Error {
    Error { message: format!("{}: {}", bundle.display(), error.message), ..error }
}

/// Told by its form alone, or a file that an agent named after a session would stand in for it.
fn as_session(subject: &Path) -> Option<&str> {
    let is_hex = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    subject.to_str().filter(|name| is_hex(name.strip_prefix("ses_").unwrap_or(name)))
}

impl Verify {
    pub fn execute(self, host: &Host) -> Result<u8> {
        let demand = self.demands.read()?;
        let report = match self.subject.as_deref().filter(|it| as_session(it).is_none()) {
            None => self.of_session(&demand, host)?,
            Some(path) => {
                match Unpacked::read(open(path)?, &std::env::temp_dir(), self.demands.max_size) {
                    Ok(unpacked) => verify::session(&unpacked.session, &demand)?,
                    Err(error) if error.code == Code::StoreFailure => return Err(error),
                    Err(error) => {
                        let error = about(path, error);
                        output::error(&error);
                        let report =
                            json!({"version": VERSION, "status": "invalid", "error": error});
                        return output::either(self.json, &report, &[]).map(|()| 1);
                    }
                }
            }
        };
        output::either(self.json, &stored::stamp(&report), &lines(&report))?;
        Ok(u8::from(report.status != Status::Intact))
    }

    fn of_session(&self, demand: &Demand, host: &Host) -> Result<Report> {
        let session = self.subject.as_deref().and_then(as_session).map(Into::into);
        let (session, state) = Target { session, workspace: self.workspace.clone() }.find(host)?;
        // A run that is too damaged to be recovered shows in the report.
        let recovered = recover::look(&session, &state);
        match (verify::session(&session, demand)?, recovered) {
            (_, Err(error)) if error.code == Code::SessionBusy => Err(error),
            (report, _) if report.runs.is_empty() => Err(Code::SessionBusy.error(
                format!("{} is running and has no receipt yet", session.id),
                "Verify it once it has ended.",
            )),
            (report, _) => Ok(report),
        }
    }
}

fn lines(report: &Report) -> Vec<String> {
    let checked = match report.checked {
        Checked::Originals => "the original files",
        Checked::Redacted => "redacted files, against the bundle's manifest",
    };
    let mut lines =
        vec![format!("{}: {}; checked {checked}", report.session, name_of(&report.status))];
    lines.extend(report.runs.iter().flat_map(run_lines));
    lines
        .extend(report.running.map(|number| format!("  run {number}  still running, not checked")));
    if report.status != Status::Intact {
        return lines;
    }
    let all = |holds: fn(&Signature) -> bool| {
        report.runs.iter().all(|run| run.signature.as_ref().is_some_and(holds))
    };
    lines.push(if all(|it| it.principal.is_some()) {
        "The unchanged files are as they were when a key that you trust signed for them."
    } else if all(|_| true) {
        "Anyone can sign with a key of their own: compare the fingerprint, or pass --signers."
    } else {
        "An unsigned chain shows damage and partial edits; it does not show who wrote it, and whoever can write these files can forge all of it."
    }.into());
    if report.checked == Checked::Redacted {
        lines.push("The original digests, and any signature, hold for the unchanged files; redacted ones and the diff rest on the unsigned manifest.".into());
    }
    lines
}

fn run_lines(run: &RunReport) -> Vec<String> {
    let signed = match &run.signature {
        Some(Signature { key, principal: Some(name) }) => format!("signed by {name} ({key})"),
        Some(Signature { key, principal: None }) => format!("signed with {key}"),
        None => "no signature checked".into(),
    };
    let recovered = if run.recovered { ", sealed after a crash" } else { "" };
    let mut lines = vec![match run.status {
        Status::Intact => format!(
            "  run {}  intact: {} files unchanged, {signed}{recovered}",
            run.run, run.originals
        ),
        status => format!("  run {}  {}", run.run, name_of(&status)),
    }];
    let mut add = |label: &str, text: &str| lines.push(format!("    {label:<11} {text}"));
    for (label, Files { count, names }) in
        [("redacted", &run.redacted), ("left out", &run.left_out)]
    {
        for name in names.iter().take(MAX_LISTED) {
            add(label, name);
        }
        let more = count.saturating_sub(MAX_LISTED as _);
        if more > 0 {
            add(label, &format!("and {more} more"));
        }
    }
    for name in &run.not_sealed {
        add("not sealed", name);
    }
    for problem in &run.problems {
        add("problem", &problem.message);
    }
    if run.problems_omitted > 0 {
        add("problem", &format!("and {} more", run.problems_omitted));
    }
    lines
}
