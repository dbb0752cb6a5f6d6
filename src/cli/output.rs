//! Writes to standard output and standard error. Text may come from the agent, so each line is
//! made printable here, and a reader that has gone away is not an error.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;

use crate::error::{Code, Error, Result};
use crate::plan::host::Host;
use crate::session::stored;
use crate::text::printable;

static READER_HAS_GONE: AtomicBool = AtomicBool::new(false);

/// For commands that could print for ever. The others go on, to give their own exit code.
pub fn reader_has_gone() -> bool {
    READER_HAS_GONE.load(Ordering::Relaxed)
}

/// Prints text that is already safe.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            READER_HAS_GONE.store(true, Ordering::Relaxed);
            Ok(())
        }
        Err(error) => Err(unwritten(&error)),
    }
}

fn unwritten(error: &io::Error) -> Error {
    Code::StoreFailure.error(format!("cannot write the output: {error}"), "Check where it goes.")
}

pub fn lines<S: AsRef<str>>(lines: impl IntoIterator<Item = S>) -> Result<()> {
    print(&lines.into_iter().map(|line| printable(line.as_ref()) + "\n").collect::<String>())
}

/// The values are a terminal's codes for them.
#[derive(Clone, Copy)]
pub enum Colour {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

pub fn has_colour(host: &Host) -> bool {
    let is_wanted =
        host.var("NO_COLOR").is_none() && host.var("TERM").is_none_or(|it| it != "dumb");
    is_wanted && io::stdout().is_terminal()
}

/// Prints one line, each part in its colour.
pub fn coloured(parts: &[(Colour, &str)], has_colour: bool) -> Result<()> {
    if !has_colour {
        return lines([parts.iter().map(|part| part.1).collect::<String>().trim_end()]);
    }
    let paint = |&(colour, text): &(Colour, &str)| {
        format!("\x1b[{}m{}\x1b[0m", colour as u8, printable(text))
    };
    print(&(parts.iter().map(paint).collect::<String>() + "\n"))
}

pub fn json(value: &impl Serialize) -> Result<()> {
    json_text(&stored::to_json(value).map_err(|error| unwritten(&error))?)
}

/// A report, in the form that was asked for.
pub fn either(as_json: bool, report: &impl Serialize, text: &[String]) -> Result<()> {
    if as_json { json(report) } else { lines(text) }
}

pub fn json_text(json: &str) -> Result<()> {
    print(&safe_json(json))
}

/// JSON escapes C0 controls itself. These can only be inside strings, where an escape is equivalent.
fn safe_json(json: &str) -> String {
    let escape = |c: char| match c {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", c as u32),
        _ => c.to_string(),
    };
    let has_controls = json.contains(|c| matches!(c, '\u{7f}'..='\u{9f}'));
    let json = if has_controls { json.chars().map(escape).collect() } else { json.to_owned() };
    json.replace("##[", "#\\u0023[").replace("##vso[", "#\\u0023vso[")
}

/// Prints rows in aligned columns.
pub fn table(rows: &[Vec<String>]) -> Result<()> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    lines(rows.iter().map(|row| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    }))
}

pub fn note<S: AsRef<str>>(lines: impl IntoIterator<Item = S>) {
    let text: String = lines.into_iter().map(|line| printable(line.as_ref()) + "\n").collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

pub fn warning(text: &str) {
    note([format!("stockade: warning: {text}")]);
}

pub fn error(error: &Error) {
    note([format!("stockade: {error}").as_str()].into_iter().chain(error.remedy.lines()));
}
