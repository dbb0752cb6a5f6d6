//! Shell commands that share one confined run, each with the outcome that it must have.

use super::Fixture;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Works,
    /// It fails, and prints this: an errno's message, or its name if the command is `probe`.
    Fails(&'static str),
}

pub use Outcome::{Fails, Works};

pub const DENIED: Outcome = Fails("Permission denied");
pub const NOT_PERMITTED: Outcome = Fails("Operation not permitted");
pub const CROSS_DEVICE: Outcome = Fails("Invalid cross-device link");

const END_OF_ROW: &str = "end of row, status ";

/// Runs the commands in order, and asserts each one's outcome.
///
/// A refusal shows nothing if the run can do nothing, so a table must have a row that works: give
/// each kind of refused command its allowed twin. Give a refused command's preparation a row of
/// its own, or an error in the preparation could pass for the refusal.
#[track_caller]
pub fn table(f: &Fixture, options: &[&str], rows: &[(&str, Outcome)]) {
    assert!(rows.iter().any(|(_, outcome)| *outcome == Works), "the table has no allowed twin");
    let mut script = String::new();
    for (command, _) in rows {
        script += &format!("({command}) 2>&1; echo \"{END_OF_ROW}$?\"\n");
    }
    let out = f.sh(options, &script).ok();

    let mut mismatches = String::new();
    let mut unread = out.stdout.as_str();
    for (command, outcome) in rows {
        let (printed, rest) = unread.split_once(END_OF_ROW).unwrap();
        let (status, rest) = rest.split_once('\n').unwrap();
        unread = rest;
        let matches = match outcome {
            Works => status == "0",
            // The shell's own statuses are for a command that it could not start.
            Fails(error) => !["0", "126", "127"].contains(&status) && printed.contains(error),
        };
        if !matches {
            mismatches += &format!("`{command}`: not {outcome:?}, but {status} and {printed:?}\n");
        }
    }
    assert!(mismatches.is_empty(), "with {options:?}:\n{mismatches}{}", out.stderr);
}
