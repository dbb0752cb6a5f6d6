//! `diff`: what a run changed, as a patch.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use super::output;
use super::show::EndedRun;
use crate::error::{Code, Context, Error, Result};
use crate::evidence::redact::Redactor;
use crate::evidence::undo::diff::{self, FileDiff};
use crate::plan::host::Host;
use crate::session::RunDir;
use crate::text::{self, printable};

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    choice: EndedRun,
    /// One line a file
    #[arg(long, group = "form")]
    stat: bool,
    /// Print JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Write the exact patch, unredacted, for `git apply`
    #[arg(short, long, group = "form", value_name = "FILE")]
    output: Option<PathBuf>,
    /// Show secrets too
    #[arg(long)]
    unredacted: bool,
}

pub fn unobserved(run: &RunDir) -> Error {
    let what = format!("the changes of run {} were not recorded", run.number);
    Code::UndoUnavailable
        .error(what, "They are with `--enforcement full`; `stockade show` has the run's warnings.")
}

impl Diff {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, run) = self.choice.find(host)?;
        let redactor =
            if self.unredacted { Redactor::none() } else { Redactor::of(&session, &run)? };
        if self.json {
            let diff = diff::Diff::of(&run)?.ok_or_else(|| unobserved(&run))?;
            let mut json = serde_json::to_value(diff).step("write JSON")?;
            redactor.json(&mut json);
            return output::json(&json);
        }
        let path = self.output.as_ref().map(|path| host.cwd.join(path));
        let unwritable = |error| {
            Code::InvalidArguments
                .error(format!("cannot write the patch: {error}"), "Check the path after -o.")
        };
        let beside =
            |path: &PathBuf| tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path));
        let mut exact = path.as_ref().map(beside).transpose().map_err(unwritable)?;
        let coloured = std::io::stdout().is_terminal() && host.var("NO_COLOR").is_none();
        let mut files = 0;
        let rest = diff::Diff::each(&run, |file| {
            files += 1;
            let note = file.note.iter().map(|_| format!("# {}\n", printable(&headline(&file))));
            let text = note.collect::<String>() + &file.patch;
            match &mut exact {
                Some(exact) => exact.write_all(text.as_bytes()).map_err(unwritable),
                None if self.stat => output::lines([redactor.text(&headline(&file))]),
                None => output::print(&safe(&redactor.text(&text), coloured)),
            }
        })?;
        let rest = rest.ok_or_else(|| unobserved(&run))?;
        exact
            .zip(path)
            .map(|(file, path)| file.persist(path))
            .transpose()
            .map_err(|it| unwritable(it.error))?;
        let mut notes: Vec<_> =
            rest.left_out.iter().map(|it| format!("left out: {}", it.describe())).collect();
        if rest.files_omitted > 0 {
            notes.push(format!("{} more files are not in the bundle", rest.files_omitted));
        } else if files == 0 && notes.is_empty() {
            notes.push(format!("run {} changed nothing", run.number));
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
