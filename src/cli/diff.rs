//! `diff`: what a run changed, as a patch.

use std::path::PathBuf;

use super::args::{AnyRun, Secrets};
use super::output;
use super::save::{save, written};
use crate::changes::diff::{self, FileDiff, Part};
use crate::changes::unobserved;
use crate::error::Result;
use crate::plan::host::Host;
use crate::service::history::redacted;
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
    /// Write the patch unredacted and unescaped, for `git apply`; `-` is standard output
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
            return output::json(&redacted(&diff, &redactor)?);
        }
        let (mut files, mut unpatched) = (0, Vec::new());
        let mut each = |write: &mut dyn FnMut(&FileDiff, String) -> Result<()>| {
            let rest = diff::Diff::each(&run, &part, |file| {
                files += 1;
                let note = file.note.iter().map(|_| format!("# {}\n", printable(&headline(&file))));
                write(&file, note.collect::<String>() + &file.patch)
            });
            rest?.ok_or_else(|| unobserved(&run))
        };
        let mut rest = diff::Diff::default();
        if let Some(path) = &self.output {
            save(path, false, |out| {
                rest = each(&mut |file, text| {
                    // Git would take a path outside the workspace for one inside it.
                    let is_outside =
                        file.renamed_from.iter().chain([&file.path]).any(|it| it.is_absolute());
                    if is_outside || file.patch.is_empty() {
                        unpatched.push(headline(file));
                    }
                    if is_outside { Ok(()) } else { written(out.write_all(text.as_bytes()), path) }
                })?;
                Ok(())
            })?;
        } else {
            let coloured = output::has_colour(host);
            rest = each(&mut |file, text| match self.stat {
                true => output::lines([redactor.text(&headline(file))]),
                false => output::print(&safe(&redactor.text(&text), coloured)),
            })?;
        }
        let mut notes: Vec<_> =
            rest.left_out.iter().map(|it| format!("left out: {}", it.describe())).collect();
        notes.extend(unpatched.iter().map(|line| format!("not in the patch: {line}")));
        if self.output.is_some() && run.path.join(diff::RENDERED).exists() {
            notes.push(
                "this patch is from a redacted bundle, and has [redacted] for any secret".into(),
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
