//! `diff`: what a run changed, as a patch.

use std::path::{Path, PathBuf};

use super::args::{AnyRun, Secrets};
use super::output;
use super::save::{save, written};
use crate::changes::diff::exact::Top;
use crate::changes::diff::{self, FileDiff, Part};
use crate::changes::unobserved;
use crate::error::Result;
use crate::export::patch::Patch;
use crate::plan::host::Host;
use crate::redact::Redactor;
use crate::service::history::redacted_diff;
use crate::session::RunDir;
use crate::text::{self, printable};

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    choice: AnyRun,
    /// Only what this step changed
    #[arg(long, value_name = "N")]
    step: Option<usize>,
    /// One line a file
    #[arg(long, group = "form")]
    stat: bool,
    /// Print JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Write the patch unredacted and with binary files, for `git apply`; `-` is standard output
    #[arg(short, long, group = "form", value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    secrets: Secrets,
    /// Only these files and directories, relative to the workspace
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

impl Diff {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, run) = self.choice.find(host)?;
        let redactor = self.secrets.redactor(&session);
        let part = Part { step: self.step, paths: self.paths };
        if self.json {
            let diff = diff::Diff::of_part(&run, &part)?.ok_or_else(|| unobserved(&run))?;
            return output::json(&redacted_diff(&diff, &redactor)?);
        }
        if let Some(path) = &self.output {
            return write_patch(&run, &part, path, &redactor);
        }
        let (coloured, mut files, mut altered) = (output::has_colour(host), 0, 0);
        let rest = diff::Diff::each(&run, &part, |file| {
            files += 1;
            if self.stat {
                return output::lines([redactor.text(&headline(&file))]);
            }
            let note = file.note.iter().map(|_| format!("# {}\n", printable(&headline(&file))));
            let text = note.collect::<String>() + &file.patch;
            let shown = redactor.text(&text);
            altered += usize::from(safe(&shown, false) != text);
            output::print(&safe(&shown, coloured))
        })?;
        let rest = rest.ok_or_else(|| unobserved(&run))?;
        let mut notes: Vec<_> =
            rest.left_out.iter().map(|it| format!("left out: {}", it.describe())).collect();
        if altered > 0 {
            notes.push(
                "this is redacted or escaped for reading; `diff -o FILE` writes the exact patch"
                    .into(),
            );
        }
        if rest.files_omitted > 0 {
            notes.push(format!("{} more files are not in the bundle", rest.files_omitted));
        } else if files == 0 && notes.is_empty() {
            let who =
                part.step.map_or(format!("run {}", run.number), |step| format!("step {step}"));
            let place = if part.paths.is_empty() { "" } else { " there" };
            notes.push(format!("{who} changed nothing{place} that a diff shows"));
        }
        if !run.receipt().exists() {
            notes.push(format!("run {} is still going on", run.number));
        }
        output::note(notes.iter().map(|note| format!("stockade: {}", redactor.text(note))));
        Ok(())
    }
}

fn write_patch(run: &RunDir, part: &Part, path: &Path, redactor: &Redactor) -> Result<()> {
    let patch = Patch::make(run, part, Top::Workspace, &Redactor::none())?;
    // Where the run took place, the files are there to make up for what the notes name.
    if run.manifest().exists() {
        patch.check_exact(redactor)?;
    }
    save(path, false, |out| written(patch.write_to(out), path))?;
    let faults = patch.remarks.faults.iter().map(|it| format!("the patch is not exact: {it}"));
    let left_out = patch.remarks.left_out.iter().map(|it| format!("not in the patch: {it}"));
    let mut notes: Vec<_> = faults.chain(left_out).collect();
    if patch.is_empty && notes.is_empty() {
        notes.push("the patch is empty".into());
    }
    if !run.receipt().exists() {
        notes.push(format!("run {} is still going on", run.number));
    }
    output::note(notes.iter().map(|note| format!("stockade: {}", redactor.text(note))));
    Ok(())
}

fn headline(file: &FileDiff) -> String {
    let from = file.renamed_from.iter().map(|from| format!("{} -> ", from.display()));
    let mut line = format!(
        "{:<9}{}{}",
        text::name_of(&file.kind),
        from.collect::<String>(),
        file.path.display()
    );
    if file.lines_added + file.lines_removed > 0 {
        line += &format!("  +{} -{}", file.lines_added, file.lines_removed);
    }
    line + &file.note.as_ref().map_or(String::new(), |note| format!("  ({note})"))
}

/// The patch with its tabs and line ends, and no other control.
fn safe(patch: &str, coloured: bool) -> String {
    let line = |line: &str| {
        let (body, end) = line.strip_suffix('\r').map_or((line, "\n"), |body| (body, "\r\n"));
        let body = body.split('\t').map(printable).collect::<Vec<_>>().join("\t");
        let colour = match line.as_bytes().first() {
            _ if !coloured => return body + end,
            Some(b'+') => "32",
            Some(b'-') => "31",
            Some(b'@') => "36",
            Some(b' ' | b'\\') => "0",
            _ => "1",
        };
        format!("\x1b[{colour}m{body}\x1b[0m{end}")
    };
    patch.split_terminator('\n').map(line).collect()
}
